"""What the training loop asks of a method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ..data.batches import Batches
from ..data.feeds import Feed
from ..data.values import Tree
from ..updates.rule import RuleContext
from .fit import Fit
from .pacing import Runner
from .snapshot import Snapshot


class Ending(NamedTuple):
    """Why a method can't go on.

    Attributes:
        message: What to warn of. If the loss or gradient wasn't finite, the loop works that out.
        batch: The batch on which that happened.
        at_gradient: Whether it is known to have been the gradient.
    """

    reason: str
    message: str | None = None
    batch: Batches | None = None
    at_gradient: bool = False


class Method(ABC):
    """Attributes:
    steps: The parameter updates made in this run.
    batches: The batches that went into them.
    rate: The learning rate, or the length, of the latest step.
    loss: The latest training loss that was finite.
    ending: Set once the method has stopped by itself.
    under_way: Whether an epoch has begun and not ended.
    engine: The engine that runs it.
    measures_all_data: Whether it knows the loss on all of the data, with no validation.
    monotone: Whether a lower loss is always better. It isn't while constraints are violated.
    unaveraged: Where training stood, if `leave_model` left something else in the variables.
    """

    steps: int
    batches = 0
    rate: float | None = None
    loss: float | None = None
    ending: Ending | None = None
    under_way = False
    monotone = True
    measures_all_data = False
    engine: str | None = None

    def __init__(self, runner: Runner) -> None:
        self.runner, self.problem, self.ranks = runner, runner.problem, runner.ranks
        self.unaveraged = Snapshot()

    def __getstate__(self) -> dict:
        return {**vars(self), "feed": None}

    @abstractmethod
    def adopt(self, context: RuleContext) -> None:
        """Work with these options from now on. State that keeps its name keeps its value."""

    def suited(self, feed: Feed) -> Feed:
        """The form of `feed` that this method reads."""
        return feed

    def start(self, feed: Feed) -> None:
        """Begin a run on `feed`."""
        self.feed, self.batches, self.rate, self.loss, self.ending = feed, 0, None, None, None

    def begin_afresh(self) -> None:  # noqa: B027
        """After `start`, unless the run resumes from a checkpoint."""

    @abstractmethod
    def advance(self, steps: float, epochs: float) -> np.ndarray | Sequence[list[float]]:
        """Work for a moment, within these limits.

        Returns a row for each epoch that has ended: its training monitors, and then the rate.
        """

    @property
    def out_of_data(self) -> bool:
        """Whether a stream has run out for good."""
        return self.feed.ended

    def cut_short(self) -> list[list[float]]:
        """End the epoch that is under way, and return it as `advance` would."""
        return []

    def monitors_so_far(self) -> list[float] | None:
        """The training monitors of the epoch that is under way."""
        return None

    def finish(self) -> bool:
        """Make any update that is still due as the run ends, and say if there was one."""
        return False

    def recover(self) -> None:
        """Go on after diverging, from parameters that have been put back."""
        self.ending = None
        self.remeasure()

    def current_monitors(self) -> list[float]:
        """If it `measures_all_data`, the training monitors at the present parameters."""
        return []

    def remeasure(self) -> None:  # noqa: B027
        """Forget any values of the loss that were kept, because the objective has changed."""

    def fit(self) -> Fit | None:
        """What a solver knows of the point that the parameters are at."""
        return None

    def has_broken_state(self) -> bool:
        """Whether the optimizer's state has stopped being finite."""
        return False

    def model_in_place(self) -> AbstractContextManager:
        """For a while, put what is to be validated in the shared variables."""
        return nullcontext()

    def leave_model(self) -> None:  # noqa: B027
        """The same for good, as the run ends."""

    @abstractmethod
    def reset(self, untrained: Callable[[], RuleContext]) -> None:
        """Forget the state that lasts between runs. `untrained` builds a step with fresh state."""

    @abstractmethod
    def saved_state(self) -> Tree:
        """That state's arrays by name. They are borrowed, so write them before training goes on."""

    @abstractmethod
    def load_state(self, values: Tree) -> None:
        """Take what `saved_state` gave. Other options may have added or dropped some state."""

    def state_dict(self) -> Tree:
        """Where this run stands."""
        converged = bool(self.ending and self.ending.reason == "converged")
        return {"batches": self.batches, "under_way": None, "converged": converged}

    def load_state_dict(self, state: Tree) -> None:
        self.batches = state["batches"]
        self.ending = Ending("converged") if state["converged"] else None
