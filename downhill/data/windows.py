"""The unit of work that engines take: a run of batches of one size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import cut


class Windows(NamedTuple):
    """One batch for each of `starts`: `size` rows from there, along each array's axis.

    With an `order`, the rows are ``order[start:start + size]``. Without `axes`, every batch is
    the whole arrays, which then have exactly the inputs' types.
    """

    arrays: Sequence[Any]
    axes: Sequence[int] | None
    starts: np.ndarray
    size: int
    order: np.ndarray | None = None

    def batches(self, casts: Sequence[Callable[[Any], Any]]) -> Iterator[Sequence[Any]]:
        """Each batch in turn, with its arrays converted by `casts`."""
        for start in self.starts.tolist():
            if self.axes is None:
                yield self.arrays
                continue
            window = slice(start, start + self.size)
            rows = window if self.order is None else self.order[window]
            yield [
                cast(cut(array, axis, rows))
                for cast, array, axis in zip(casts, self.arrays, self.axes)
            ]
