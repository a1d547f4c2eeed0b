"""The unit of work that engines take: a run of batches of one size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from .arrays import cut, is_sparse, row_windows

#: The `starts` of a single batch.
ONCE = np.zeros(1, np.int64)


class Batches(NamedTuple):
    """One batch for each of `starts`: `size` rows from there, along each array's axis.

    With an `order`, the rows are ``order[start:start + size]``. Without `axes`, every batch is
    the whole arrays, which then have exactly the inputs' types.
    """

    arrays: Sequence[Any]
    axes: Sequence[int] | None
    starts: np.ndarray
    size: int
    order: np.ndarray | None = None

    def each(self, casts: Sequence[Callable[[Any], Any]]) -> Iterator[Sequence[Any]]:
        """Each batch in turn, with its arrays converted by `casts`."""
        if self.axes is None:
            return repeat(self.arrays, len(self.starts))
        return zip(*map(map, casts, map(self._cuts, self.arrays, self.axes)))

    def _cuts(self, array: Any, axis: int) -> Iterator[Any]:
        size, order = self.size, self.order
        if is_sparse(array) and axis == 0 and len(self.starts) > 1:
            if order is None and array.format == "csr":
                return row_windows(array, self.starts.tolist(), size)
            rows = (self.starts[:, None] + np.arange(size)).ravel()
            block = array[rows if order is None else order[rows]].tocsr()
            return row_windows(block, range(0, len(rows), size), size)
        windows: Iterator[Any] = (slice(start, start + size) for start in self.starts.tolist())
        if order is not None:
            windows = map(order.__getitem__, windows)
        return map(array.__getitem__ if axis == 0 else partial(cut, array, axis), windows)
