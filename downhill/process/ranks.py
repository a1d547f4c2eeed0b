"""The processes that train one model together. This is the case of one; `mpi` has several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from ..graph import Variable
from .clock import Clock
from .signals import Signals

Value = TypeVar("Value")


class Ranks:
    """With several ranks, all must call every method but `seconds` together."""

    rank = 0
    size = 1

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def running(
        self, signals: Signals, facts: Callable[[], Mapping[str, Any]]
    ) -> AbstractContextManager[None]:
        """Entered for the length of a run. `facts` gives what must be the same on all ranks."""
        return nullcontext()

    def set_clock(self, seconds: float) -> None:
        self.clock.set(seconds)

    def seconds(self) -> float:
        """The time on a clock that reads the same on every rank."""
        return self.clock.seconds()

    def copy_from_first(self, variables: Sequence[Variable]) -> None:
        """Give every rank the values that rank 0 has."""

    def draw_differently(self, generators: Sequence[Variable]) -> None:
        """Reseed each generator that is in the same state on an earlier rank."""

    def agree(self, opinion: Value) -> Value:
        """The opinion of the first rank that has one."""
        return opinion

    def anyone_leaves(self, leaving: bool) -> bool:
        """Whether the user's loop has been left on any rank, by ``break`` or by an error."""
        return leaving

    def left_together(self) -> bool:
        """After that: whether all ranks are here, and can still act as one."""
        return True

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over the ranks of a flat array."""
        return values

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value."""
        return [value]

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its value or raise its error on every rank."""
        return function()
