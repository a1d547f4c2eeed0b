"""Where a run stands."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, nan
from typing import Any

from ..data.values import Tree
from ..methods.evaluation import Monitors
from .history import History

_NUMBERS = ("epoch", "learning_rate", "validated", "best_loss", "best_epoch")
_MONITORS = ("train", "valid", "best_valid")


@dataclass(eq=False)
class RunState:
    """What callbacks are given.

    Attributes:
        optimizer: The optimizer at work.
        options: Its options, as attributes.
        scale_rate: Multiplies the learning rate, those of groups and schedules too.
        epoch: Epochs done.
        step: Parameter updates made.
        learning_rate: The rate of the latest step.
        train: The training monitors of the latest epoch.
        valid: The monitors of the latest validation.
        validated: Whether that validation followed the latest epoch.
        premature: Whether too little has happened since the one before for it to count.
        best_valid: The monitors of the best parameters.
        best_loss: Their validation loss.
        best_epoch: The epoch that they followed.
    """

    optimizer: Any
    options: Any
    history: History
    clock: Callable[[], float]
    scale_rate: Callable[[float], None]
    epoch: int = 0
    step: int = 0
    learning_rate: float | None = None
    train: Monitors = field(default_factory=OrderedDict)
    valid: Monitors = field(default_factory=OrderedDict)
    validated: bool = False
    premature: bool = False
    best_valid: Monitors = field(default_factory=OrderedDict)
    best_loss: float = inf
    best_epoch: int = 0
    stop_reason: str | None = None

    @property
    def seconds(self) -> float:
        """The time spent on the run, apart from compiling."""
        return self.clock()

    def stop(self) -> None:
        """End the run after this epoch."""
        self.stop_reason = self.stop_reason or "callback"

    def add_to_history(self) -> None:
        names = self.history.valid_names
        valid = map(self.valid.__getitem__, names) if self.validated else [nan] * len(names)
        rate = nan if self.learning_rate is None else self.learning_rate
        self.history.add([self.epoch, self.step, self.clock(), rate, *self.train.values(), *valid])

    def state_dict(self) -> Tree:
        return {
            **{name: getattr(self, name) for name in (*_NUMBERS, *_MONITORS)},
            "valid_is_best": self.valid is self.best_valid,
            "seconds": self.seconds,
            "history": self.history.state_dict(),
        }

    def load_state_dict(self, state: Tree) -> None:
        vars(self).update({name: state[name] for name in _NUMBERS})
        vars(self).update({name: OrderedDict(state[name]) for name in _MONITORS})
        self.train = OrderedDict((k, self.train[k]) for k in self.history.train_names if self.train)
        if state["valid_is_best"]:
            self.valid = self.best_valid
        self.history.load_state_dict(state["history"])
