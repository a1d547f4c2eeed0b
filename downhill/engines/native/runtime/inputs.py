"""A batch's arrays as tensors: dense ones where they lie, and sparse ones as lists of entries."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ....data.arrays import cut
from ....data.batches import Batches
from .. import tensor as t
from ..frontend.values import Sparse
from ..tensor import Cell, Memory, Tensor
from .driver import Control

# Indexed by an array's id / 8, this reads its first field, which is the address of its data.
# Asking `array.ctypes` takes as long as a small step.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


class Slot(Cell):
    """The address of an outside array, which may be another at each run."""

    def __init__(self) -> None:
        super().__init__()
        self.address = ctypes.c_int64()

    def hold(self, array: np.ndarray) -> None:
        self.array = array
        self.address.value = _FIRST_FIELDS[id(array) >> 3]


class Cursor:
    """Which step of a run it is, and which rows that step's batch has."""

    def __init__(self, control: Control) -> None:
        self.starts, self.order, self._counter = Slot(), Slot(), Slot()
        self._counter.address.value = ctypes.addressof(control) + Control.step.offset

    def per_step(self, slot: Slot, dtype: Any, width: int = 1, column: int = 0) -> Tensor:
        """This step's entry in a table of 8-byte numbers that has a row for each step."""
        step = t.source(Memory(self._counter, ()), (), t.INDEX)
        return t.source(Memory(slot, (), 8 * column, 8 * width), (), dtype, step)


def batch_shape(batches: Batches, i: int) -> t.Shape:
    shape = batches.arrays[i].shape
    if batches.axes is None:
        return shape
    return (*shape[: batches.axes[i]], batches.size, *shape[batches.axes[i] + 1 :])


def dense_batch(batches: Batches, i: int, slot: Slot, cursor: Cursor) -> Tensor:
    array, shape = batches.arrays[i], batch_shape(batches, i)
    memory = Memory(slot, array.strides)
    if batches.axes is None:
        return t.source(memory, shape, array.dtype)
    axis, start = batches.axes[i], cursor.per_step(cursor.starts, t.INDEX)
    if batches.order is None:
        return t.source(memory._replace(shift=array.strides[axis]), shape, array.dtype, start)
    placed = [n if j == axis else 1 for j, n in enumerate(shape)]
    rows = t.source(Memory(cursor.order, (8,), 0, 8), (batches.size,), t.INDEX, start)
    walks = [None if j == axis else t.Walk(0, 1, j) for j in range(array.ndim)]
    # Rows aren't checked against its length, so any above 1 will do.
    whole = t.source(memory, (*shape[:axis], 2**40, *shape[axis + 1 :]), array.dtype)
    return t.gather(whole, walks, shape, [t.reshape(rows, placed)])


class SparseInput:
    """The entries of all the batches of a run, one batch after another.

    A step is compiled with `room` for the fullest batch so far, and somewhat more.
    """

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self._rows, self._columns, self._data, self._spans = Slot(), Slot(), Slot(), Slot()
        self._whole: Any = None
        self.form: tuple = ()
        self._rooms: dict[t.Shape, int] = {}

    def hold(self, matrix: Any, axis: int | None, batches: Batches) -> tuple:
        """Returns their `form`: all that a step which reads them is compiled for."""
        steps, size = len(batches.starts), batches.size
        if axis is None and matrix is self._whole and steps <= len(self._spans.array):
            return self.form
        self._whole = matrix if axis is None else None
        self._turned = axis == 1 or (axis is None and matrix.format == "csc")
        if axis is not None:
            chosen = (batches.starts[:, None] + np.arange(size)).ravel()
            matrix = cut(matrix, axis, chosen if batches.order is None else batches.order[chosen])
        matrix = (matrix.T if self._turned else matrix).tocsr()
        height = matrix.shape[0] if axis is None else size
        ends = matrix.indptr[:: max(1, height)] if height else np.zeros(2, int)
        spans = np.empty((steps, 2), np.int64)
        spans[:, 0], spans[:, 1] = ends[:-1], np.diff(ends)
        most, self._shape = int(spans[:, 1].max()), (height, matrix.shape[1])
        if not most <= self._rooms.get(self._shape, -1) <= 4 * most + 64:
            self._rooms[self._shape] = most + most // 8 + 32
        self._room = self._rooms[self._shape]
        rows = np.repeat(np.arange(matrix.shape[0]) % max(1, height), np.diff(matrix.indptr))
        slots = self._rows, self._columns, self._data
        for slot, values, dtype in zip(slots, (rows, matrix.indices, matrix.data), self._dtypes()):
            slot.hold(np.zeros(len(rows) + self._room, dtype))
            slot.array[: len(rows)] = values[: len(rows)]
        self._spans.hold(spans)
        self.form = self._shape, self._room, self._turned
        return self.form

    def _dtypes(self) -> list[np.dtype]:
        return [t.INDEX, t.INDEX, np.dtype(self._dtype)]

    def value(self, cursor: Cursor) -> Sparse:
        start, count = (cursor.per_step(self._spans, t.INDEX, 2, column) for column in range(2))
        rows, columns, data = (
            t.source(
                Memory(slot, (dtype.itemsize,), 0, dtype.itemsize), (self._room,), dtype, start
            )
            for slot, dtype in zip((self._rows, self._columns, self._data), self._dtypes())
        )
        if self._turned:
            return Sparse(self._shape[::-1], columns, rows, data, count)
        return Sparse(self._shape, rows, columns, data, count)
