"""The estimate of the inverse Hessian."""

from __future__ import annotations

from math import inf, sqrt

import numpy as np

# Below 1, or a parameter measured against its own size would land on 0, which is often a saddle.
_FIRST_LENGTH = 0.3


class InverseHessian:
    """The latest steps s and changes of gradient y, in a ring, as a view of one flat array.

    The usual two loops over the pairs are back substitutions with R, the upper triangle of S Y'
    in order of age (Byrd, Nocedal and Schnabel, 1994). Keeping R's inverse turns each loop into
    matrix products, so that an iteration makes the same few NumPy calls whatever the memory.

    Attributes:
        shape: The diagonal that the estimate starts from, up to a factor.
    """

    def __init__(self, storage: np.ndarray, size: int, memory: int) -> None:
        self._storage = storage
        ends = np.cumsum([2, size, memory, memory * memory, memory * size])
        self._header, self.shape, self._products, inverse, steps, changes = np.split(storage, ends)
        self._inverse = inverse.reshape(memory, memory)
        self._steps, self._changes = steps.reshape(memory, size), changes.reshape(memory, size)

    @staticmethod
    def length(size: int, memory: int) -> int:
        return 2 + size + memory * (1 + memory + 2 * size)

    @property
    def empty(self) -> bool:
        return not self._header.item(0)

    def forget(self, shape: np.ndarray | float) -> None:
        self._storage.fill(0)
        self.shape[:] = shape

    def add(self, step: np.ndarray, change: np.ndarray) -> None:
        """Take a pair in place of the oldest, unless its curvature isn't positive."""
        product = float(step.dot(change))
        if not 0 < product < inf:
            return
        relative = change / product  # its square stays in range, at any scale of the loss
        factor = product * float(relative.dot(self.shape * relative))
        if not 0 < factor < inf:
            return
        count, inverse = self._header.item(0), self._inverse
        slot = int(count) % len(inverse)
        self._header[0], self._header[1] = count + 1, 1 / factor
        self._steps[slot], self._changes[slot], self._products[slot] = step, change, product
        inverse[slot] = 0  # the oldest pair has nothing in the other rows
        inverse[:, slot] = inverse.dot(self._steps.dot(-relative))
        inverse[slot, slot] = 1 / product

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """The quasi-Newton step. With no pairs yet, a short step in the metric `shape`."""
        if self.empty:
            unit = gradient / abs(gradient).max()
            return -_FIRST_LENGTH * self.shape * unit / sqrt(unit.dot(self.shape * unit))
        steps, changes, inverse = self._steps, self._changes, self._inverse
        first = inverse.dot(steps.dot(gradient))
        direction = (first.dot(changes) - gradient) * self.shape * self._header.item(1)
        second = (self._products * first + changes.dot(direction)).dot(inverse)
        return direction - second.dot(steps)
