"""Data in batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from .arrays import check_indexes, current, cut, is_array, sliceable
from .order import RowOrder
from .stream import Stream
from .values import as_rng

_numbers = itertools.count()


class _Default(int):
    """A number that can be told from the same number given by the user."""


DEFAULT_BATCH_SIZE = _Default(32)


def is_default(batch_size: int) -> bool:
    return isinstance(batch_size, _Default)


class Dataset:
    """Cuts arrays into batches, or takes batches from a callable or an iterable.

    Args:
        inputs: One whole array per input of the loss, in a list or in a dict keyed by input or by
            name; a callable that returns one batch per call; or another iterable of batches.
        name: What messages call this dataset.
        batch_size: Rows in a batch. Zero or less makes one batch of everything, and so does
            the default for a full-batch solver.
        iteration_size: Batches in an epoch. The dataset wraps around and keeps its place. The
            default is all of them; for a callable its ``len()``, or else 100.
        axis: The axis that holds the rows, or one such axis per array.
        rng: A seed, ``RandomState`` or ``Generator`` for the order of the batches.
        shuffle: ``'rows'`` deals new batches each pass, ``'batches'`` reorders fixed ones, and
            False keeps the order. ``'auto'`` is ``'rows'`` if the loss being trained allows it,
            and otherwise ``'batches'``.
    """

    def __init__(
        self,
        inputs: Any,
        name: str | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        iteration_size: int | None = None,
        axis: int | Sequence[int] = 0,
        rng: Any = None,
        shuffle: str | bool = "auto",
    ) -> None:
        self.name: str = name or f"dataset{next(_numbers)}"
        if not isinstance(batch_size, Integral):
            raise TypeError(f"batch_size must be a whole number, found {batch_size!r}")
        if iteration_size and not (isinstance(iteration_size, Integral) and iteration_size > 0):
            raise ValueError(
                f"{self.name}: the number of batches in an epoch (iteration_size) must be a "
                f"positive whole number, found {iteration_size!r}"
            )
        if shuffle not in ("auto", "rows", "batches", True, False):
            raise ValueError(f"shuffle must be 'auto', 'rows', 'batches' or False, not {shuffle!r}")
        self.batch_size: int = batch_size
        self.axis: Any = axis
        if rng is not None:
            self.rng = as_rng(rng)
        self.seeded: bool = rng is not None
        self.shuffling: str | bool = "rows" if shuffle is True else shuffle
        self.keys: list[Any] | None = None
        self.stream: Stream | None = None
        self.arrays: list[Any] = []
        #: For each array, the axis that it is cut along. A scalar has none.
        self.axes: list[int | None] = []
        self._ordered_for: tuple | None = None
        self._iteration_size: int | None = iteration_size or None

        if is_array(inputs):
            self._hold([inputs])
        elif isinstance(inputs, Mapping):
            self.keys = list(inputs)
            self._hold(list(inputs.values()))
        elif isinstance(inputs, (list, tuple)):
            self._hold([inputs] if inputs and all(map(np.isscalar, inputs)) else inputs)
        elif callable(inputs) or (isinstance(inputs, Iterable) and not isinstance(inputs, str)):
            self.stream = Stream(inputs, self._iteration_size)
        else:
            raise TypeError(
                f"{self.name} is a {type(inputs).__name__}; give arrays, a callable or batches"
            )

    @cached_property
    def rng(self) -> Any:
        """Made on first use, since seeding it takes a good part of a small fit's time."""
        return as_rng(None)

    @property
    def iteration_size(self) -> int | None:
        if self.stream:
            return self.stream.length
        return self._iteration_size or self.row_order.count

    @iteration_size.setter
    def iteration_size(self, count: int | None) -> None:
        self._iteration_size = count
        if self.stream:
            self.stream.length = count

    @property
    def row_order(self) -> RowOrder:
        """The current pass. It starts over if `batch_size` or a shared array's length changed."""
        cut_along = [
            (array, axis) for array, axis in zip(self.arrays, self.axes) if axis is not None
        ]
        lengths = [current(array).shape[axis] for array, axis in cut_along] or [1] * len(self.axes)
        if (lengths, self.batch_size) != self._ordered_for:
            if len(set(lengths)) > 1 and self.batch_size > 0:
                raise ValueError(
                    f"{self.name}: the arrays have {lengths} rows along axis {self.axis}; they "
                    "must be equally long (for time-major data, give one axis per array), "
                    "unless batch_size=0 makes one batch of them"
                )
            if not lengths or not max(lengths):
                raise ValueError(f"{self.name} is empty; give it at least one row")
            self._row_order = RowOrder(max(lengths), self.batch_size)
            self._ordered_for = (lengths, self.batch_size)
        return self._row_order

    @property
    def ragged(self) -> bool:
        """Whether the arrays differ in length, so that they can only be one whole batch."""
        return len(set(self._ordered_for[0])) > 1 if self._ordered_for else False

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def shuffle(self) -> None:
        """Begin a new pass in a new order."""
        if not self.stream:
            self.row_order.begin_pass(self.shuffling or "batches", self.rng)

    def iterate(self, shuffle: bool = True) -> Iterator[Any]:
        """Yield one epoch of batches. With `shuffle` off, a new pass repeats the last order."""
        if self.stream:
            yield from self.stream.epoch()
            return
        rows = self.row_order
        count = self.iteration_size or rows.count
        if count == rows.count:  # a whole pass has no place to keep, and is safe to abandon
            if shuffle:
                rows.begin_pass(self.shuffling, self.rng)
            starts, order = rows.starts, rows.order
            yield from (self._batch(start, rows.size, order) for start in starts)
            return
        for _ in range(count):
            if rows.spent and shuffle:
                rows.begin_pass(self.shuffling, self.rng)
            rows.position %= rows.count
            (start,), size = rows.take(1)
            yield self._batch(start, size, rows.order)

    def _batch(self, start: int, size: int, order: np.ndarray | None) -> list[Any]:
        window = slice(start, start + size)
        rows = window if order is None else order[window]
        return [
            current(array) if axis is None or self.ragged else cut(current(array), axis, rows)
            for array, axis in zip(self.arrays, self.axes)
        ]

    def _hold(self, arrays: Sequence[Any]) -> None:
        for batch in arrays[:1]:
            if (
                isinstance(batch, (list, tuple))
                and len({getattr(a, "shape", 0) for a in batch}) > 1
            ):
                raise TypeError(
                    f"{self.name} seems to be a list of batches; give one whole array per input "
                    "here, or give the batches to the optimizer's own minimize or iterate"
                )
        self.arrays = [sliceable(a, f"array {i} of {self.name}") for i, a in enumerate(arrays)]
        axes = list(self.axis) if isinstance(self.axis, Sequence) else [self.axis] * len(arrays)
        if len(axes) != len(arrays):
            raise ValueError(
                f"axis has {len(axes)} entries for {len(arrays)} arrays; give one each"
            )
        for i, (array, axis) in enumerate(zip(self.arrays, axes)):
            shape = current(array).shape
            if shape and not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"array {i} of {self.name} has shape {tuple(shape)}, so no axis {axis} to cut "
                    "batches along; reshape it, or give one axis per array, as in axis=(1, 0)"
                )
            self.axes.append(axis % len(shape) if shape else None)
        check_indexes(self.arrays, self.name)
        _ = self.row_order  # checks the lengths
