"""What `minimize` returns."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..methods.fit import Fit
from .history import History
from .plot import plot
from .state import RunState


class Result(tuple):
    """The pair ``(train_monitors, valid_monitors)``, and more about the run.

    Attributes:
        stop_reason: Why it ended. See :doc:`stopping`.
        algo: The name of the method that trained.
        engine: The engine that ran the training steps.
        best_epoch: The epoch after which the validation loss was lowest; 0 is the start.
        best_loss: That loss.
        params: The values that the run left in the parameters, by name. To save memory, those over
            4 MB may be read-only.
        optimizer: The optimizer, which can go on training, evaluate and predict. It is left out
            when a result is pickled.
    """

    stop_reason: str
    algo: str
    engine: str
    best_epoch: int
    best_loss: float
    params: dict[str, np.ndarray]
    optimizer: Any = None
    _history: History
    _fit: Fit | None = None

    @classmethod
    def of(
        cls,
        state: RunState,
        engine: str | None,
        algo: str,
        params: Mapping[str, np.ndarray],
        fit: Fit | None,
    ) -> Result:
        result = cls((state.train, state.valid))
        copied = ("stop_reason", "best_epoch", "best_loss", "optimizer")
        vars(result).update({name: getattr(state, name) for name in copied})
        vars(result).update(
            engine=engine, algo=algo, params=params, _history=state.history, _fit=fit
        )
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "optimizer": None, "_fit": None}

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """A dict for each epoch. Validation monitors are NaN where there was no validation."""
        return [self._history.record(row) for row in self._history.table().tolist()]

    def plot(self, ax: Any = None) -> Any:
        """Draw the losses against the epoch, with the best point marked. Returns the axes."""
        return plot(self.history, self.best_epoch, self.best_loss, ax)

    @property
    def gradient_norm(self) -> float | None:
        """From a full-batch solver, that of the parameters which no bound holds back."""
        return self._fit.gradient_norm if self._fit else None

    def covariance(self, kind: str) -> np.ndarray:
        """Of the flattened parameters, in the order of `params`, after a full-batch solver.

        Args:
            kind: ``'least_squares'`` estimates the noise from the residuals. ``'likelihood'``
                takes the loss as the total negative log-likelihood.
        """
        return self._solved().covariance(kind)

    def standard_errors(self, kind: str) -> dict[str, Any]:
        """The roots of the covariance's diagonal, by name and in the parameters' shapes."""
        return self._solved().standard_errors(kind)

    def summary(self, kind: str) -> str:
        """A table of the estimates, their errors and their 95% intervals."""
        return self._solved().summary(kind)

    def _solved(self) -> Fit:
        if self._fit is None:
            raise ValueError(
                f"errors need the exact minimum, and this result is from {self.algo} or was "
                "pickled; fit with algo='lm', 'newton' or 'lbfgs', and ask before pickling"
            )
        return self._fit
