"""Working directly in the arrays that shared variables hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from operator import is_, itemgetter
from typing import Any

import numpy as np

from ....graph import Variable
from ..planning.machine import ALIGNMENT
from .arena import aligned_empty

_first = itemgetter(0)
_MRG_MODULUS = 2**31 - 1


class SharedArrays:
    """The arrays of some shared variables, made fit to be overwritten if they are `written`."""

    def __init__(self, variables: Sequence[Variable], written: Collection[Variable]) -> None:
        self.variables = variables
        self._written = written
        self.read_only = [variable for variable in variables if variable not in written]
        self._holders = [variable.container.storage for variable in variables]
        self.arrays: list[Any] = [None] * len(variables)
        self.addresses = [0] * len(variables)

    def read_only_arrays(self) -> list[np.ndarray]:
        return [x for v, x in zip(self.variables, self.arrays) if v not in self._written]

    def unchanged(self) -> bool:
        return all(map(is_, map(_first, self._holders), self.arrays))

    def refresh(self) -> None:
        """Take up the arrays that `set_value`, or another function, has put in place."""
        for i, (variable, holder) in enumerate(zip(self.variables, self._holders)):
            if holder[0] is not self.arrays[i]:
                self.arrays[i] = None  # let go of the old one first
                self._take(i, np.asarray(holder[0], variable.dtype))
                if variable in self._written and not self._fit_for_writing(i):
                    self._take_copy(i)
        # Of variables that share memory, one that is written must have its own.
        reach, owner = 0, 0
        for (start, stop), i in sorted((self._extent(i), i) for i in range(len(self.arrays))):
            if start < reach:
                for j in (i, owner):
                    if self.variables[j] in self._written:
                        self._take_copy(j)
            if stop > reach:
                reach, owner = stop, i

    def _fit_for_writing(self, i: int) -> bool:
        array = self.arrays[i]
        well_placed = array.nbytes < ALIGNMENT or self.addresses[i] % ALIGNMENT == 0
        return well_placed and array.flags.c_contiguous and array.flags.writeable

    def _extent(self, i: int) -> tuple[int, int]:
        array, address = self.arrays[i], self.addresses[i]
        if array.flags.c_contiguous:
            return address, address + array.nbytes
        spans = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
        low = sum(span for span in spans if span < 0)
        return address + low, address + sum(spans) - low + array.itemsize

    def _take_copy(self, i: int) -> None:
        copy = aligned_empty(self.arrays[i].shape, self.arrays[i].dtype)
        copy[...] = self.arrays[i]
        self._take(i, copy)

    def _take(self, i: int, array: np.ndarray) -> None:
        self._holders[i][0] = self.arrays[i] = array
        self.addresses[i] = array.ctypes.data


def draw_keys(generator: Variable, count: int, advance: bool) -> np.ndarray:
    """A key for each of `count` steps. How the steps are grouped makes no difference."""
    state = generator.container.storage[0]
    if not advance:
        state, count = deepcopy(state), 1
    if not isinstance(state, np.ndarray):
        return state.random(count).view(np.uint64)
    # Theano's MRG generator is an array of integers. Its first serves as a counter.
    counts = (int(state[0, 0]) + np.arange(1, count + 1)) % _MRG_MODULUS
    state[0, 0] = counts[-1]
    return (counts + (int(state[0, 1]) << 32)).astype(np.uint64)
