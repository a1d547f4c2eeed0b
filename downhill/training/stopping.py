"""Early stopping, and the best parameters seen."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf, isnan

import numpy as np

from ..graph import Variable


class Patience:
    """Counts validations in a row that fail to beat the loss of the last one that didn't."""

    def __init__(self) -> None:
        self.mark = inf
        self.failures = 0

    def observe(self, loss: float, min_improvement: float) -> None:
        if self.mark == inf or self.mark - loss > min_improvement * abs(self.mark):
            self.mark, self.failures = loss, 0
        else:
            self.failures += 1


class Snapshot:
    """Copies of shared variables. Taking and restoring them needs no further memory."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.values = {variable: variable.get_value() for variable in variables}

    def retake(self) -> None:
        for variable, kept in self.values.items():
            self.values[variable] = _copy_over(kept, variable.get_value(borrow=True))

    def has_broken(self) -> bool:
        """Whether a variable holds NaN now, and didn't when the copies were taken."""
        return any(
            _has_nan(variable.get_value(borrow=True)) and not _has_nan(kept)
            for variable, kept in self.values.items()
        )

    def restore(self) -> None:
        for variable, kept in self.values.items():
            variable.set_value(_copy_over(variable.get_value(borrow=True), kept), borrow=True)


def _has_nan(values: np.ndarray) -> bool:
    return bool(values.size) and isnan(values.max())


def _copy_over(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    if type(target) is np.ndarray and target.shape == source.shape and target.flags.writeable:
        target[...] = source
        return target
    return source.copy()
