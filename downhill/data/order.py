"""The order in which rows are visited, and the place reached in it."""

from __future__ import annotations

from typing import Any

import numpy as np


class RowOrder:
    """One pass over `length` rows, in batches of `size`; the batch at the end may be short.

    A batch is the rows from one of `starts` on, as they lie or else as listed in `order`.
    """

    def __init__(self, length: int, batch_size: int) -> None:
        self.length = length
        self.size = min(int(batch_size), length) if batch_size > 0 else length
        self.count = -(-length // self.size)
        self._in_order = np.arange(0, length, self.size, dtype=np.int64)
        self.arrange(self._in_order, None, self.count)

    @property
    def spent(self) -> bool:
        return self.position == self.count

    def arrange(self, starts: np.ndarray, order: np.ndarray | None, position: int = 0) -> None:
        self.starts = starts
        self.order = order
        self.position = position
        self._short = int(starts.argmax()) if self.length % self.size else len(starts)
        self.count = len(starts)

    def begin_pass(self, shuffle: str | bool, rng: Any) -> None:
        """Begin a new pass, with new batches (``'rows'``), the same ones reordered, or as is."""
        if shuffle == "rows":
            self.arrange(self._in_order, rng.permutation(self.length).astype(np.int64, copy=False))
        else:
            self.arrange(rng.permutation(self._in_order) if shuffle else self._in_order, None)

    def sample(self, count: int) -> RowOrder:
        """A new order of `count` evenly spread full batches, or of all batches, in order."""
        sample = RowOrder(self.length, self.size)
        if count < sample.count:
            chosen = np.linspace(0, sample.length // sample.size - 1, count).round().astype(int)
            sample.length -= sample.length % sample.size
            sample.arrange(sample.starts[chosen], None)
        return sample

    def take(self, limit: int) -> tuple[np.ndarray, int]:
        """The starts of up to `limit` further batches of one size, and that size."""
        first = self.position
        if first == self._short:
            self.position += 1
            return self.starts[first : first + 1], self.length % self.size
        self.position = min(first + limit, self._short if first < self._short else self.count)
        return self.starts[first : self.position], self.size
