"""What `minimize` returns."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from .history import History

Monitors = dict[str, float]


class Result(tuple):
    """The pair ``(train_monitors, valid_monitors)``, and more about the run.

    Attributes:
        stop_reason: ``'patience'``, ``'max_updates'``, ``'max_steps'``, ``'max_seconds'``,
            ``'converged'``, ``'diverged'``, ``'interrupted'`` or ``'callback'``.
        engine: The engine that ran the training steps.
        best_epoch: The epoch after which the validation loss was lowest; 0 is the start.
        best_loss: That loss.
    """

    stop_reason: str
    engine: str
    best_epoch: int
    best_loss: float
    _history: History

    def __new__(cls, pair: tuple[Monitors, Monitors], **attributes: Any) -> Result:
        result = super().__new__(cls, pair)
        vars(result).update(attributes)
        return result

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """A dict for each epoch. Validation monitors are NaN where there was no validation."""
        return [self._history.record(row) for row in self._history.table().tolist()]

    def plot(self, ax: Any = None) -> Any:
        """Draw the losses against the epoch, with the best point marked. Returns the axes."""
        from .plot import plot

        return plot(self, ax)
