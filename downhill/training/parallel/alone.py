"""What a run asks of its fellow ranks, answered for a run that has none."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..feeds import Feed

if TYPE_CHECKING:
    from ..run import Run
    from ..trainer import Trainer

Value = TypeVar("Value")


class Alone:
    """The base of `Team`, where every method but `seconds` is collective."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        self.set_clock(0)

    def running(self, run: Run) -> AbstractContextManager[None]:
        """Entered for the length of a run."""
        self.set_clock(0)
        return nullcontext()

    def set_clock(self, seconds: float) -> None:
        self._started = perf_counter() - seconds

    def seconds(self) -> float:
        """The time on a clock that reads the same on every rank."""
        return perf_counter() - self._started

    def start_alike(self, trainer: Trainer) -> None:
        """Give every rank the parameters and the optimizer's state of rank 0."""

    def joined(self, feed: Feed, trainer: Trainer) -> Feed:
        """The feed that the training program reads."""
        return feed

    def agree(self, opinion: Value) -> Value:
        """The opinion of the first rank that has one."""
        return opinion

    def anyone_leaves(self, leaving: bool) -> bool:
        """Whether the user's loop has been left on any rank, by ``break`` or by an error."""
        return leaving

    def left_together(self) -> bool:
        """After that: whether all ranks are here, and can still act as one."""
        return True

    def mean(self, values: np.ndarray, weight: float) -> np.ndarray:
        """The weighted mean over the ranks of a flat array."""
        return values

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value."""
        return [value]

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its value or raise its error on every rank."""
        return function()
