"""Copies of shared variables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import isnan

import numpy as np

from ..data.values import Tree
from ..graph import Variable

_LARGE = 1 << 22  # bytes


class Snapshot:
    """Taking and restoring the copies needs no further memory. It is false while it is empty."""

    def __init__(self) -> None:
        self.values: dict[Variable, np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self.values)

    def take(self, variables: Iterable[Variable]) -> None:
        """Copy these variables, and forget any others."""
        old = self.values
        self.values = {v: _copy_over(old.pop(v, None), v.get_value(borrow=True)) for v in variables}

    def extend(self, variables: Iterable[Variable]) -> None:
        """Add those that it lacks, which must not have changed since the others were copied."""
        self.values.update({v: v.get_value() for v in variables if v not in self.values})

    def lasting_value(self, variable: Variable) -> np.ndarray:
        """Its present value, which no later run will change.

        A large one is this snapshot's copy, made read-only, if the two are equal.
        """
        value, kept = variable.get_value(borrow=True), self.values.get(variable)
        if kept is not None and value.nbytes > _LARGE and kept.shape == value.shape:
            pieces = (np.array_split(x.ravel(), 64) for x in (value, kept))
            if all(map(np.array_equal, *pieces)):
                kept.flags.writeable = False
                return kept
        return value.copy()

    def has_broken(self) -> bool:
        """Whether a variable holds NaN now, and didn't when the copies were taken."""
        return any(
            _has_nan(variable.get_value(borrow=True)) and not _has_nan(kept)
            for variable, kept in self.values.items()
        )

    def restore(self) -> None:
        for variable, kept in self.values.items():
            variable.set_value(_copy_over(variable.get_value(borrow=True), kept), borrow=True)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the copies in the variables for a while."""
        present = {variable: variable.get_value(borrow=True) for variable in self.values}
        try:
            for variable, kept in self.values.items():
                variable.set_value(kept, borrow=True)
            yield
        finally:
            for variable, value in present.items():
                variable.set_value(value, borrow=True)

    def state_dict(self, names: Mapping[Variable, str]) -> Tree | None:
        return {names[v]: np.asarray(value) for v, value in self.values.items()} or None

    def load_state_dict(self, state: Tree | None, names: Mapping[Variable, str]) -> None:
        saved = state or {}
        self.values = {v: saved[name] for v, name in names.items() if name in saved}


def _has_nan(values: np.ndarray) -> bool:
    return bool(values.size) and isnan(values.max())


def _copy_over(target: np.ndarray | None, source: np.ndarray) -> np.ndarray:
    if type(target) is np.ndarray and target.shape == source.shape and target.flags.writeable:
        target[...] = source
        return target
    return source.copy()
