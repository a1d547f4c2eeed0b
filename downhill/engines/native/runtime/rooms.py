"""Batches of ever-changing shapes share steps that are compiled with room to spare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import tensor as t
from ..frontend.values import padded
from ..tensor import Cell, Memory, Tensor

_LEAST_ROOM = 32


class ShapeHistory:
    """Which axes of some arrays have changed in size, and which of those always change together."""

    def __init__(self) -> None:
        self._first: list[int] = []
        self._groups: list[int | None] = []

    def rooms(self, shapes: Sequence[t.Shape]) -> tuple[tuple[int | None, int], ...]:
        """Note these shapes. For each axis, returns its group if it changes, and room for it."""
        sizes = [n for shape in shapes for n in shape]
        if not self._first:
            self._first, self._groups = sizes, [None] * len(sizes)
        numbers: dict[tuple, int] = {}
        self._groups = [
            None
            if group is None and n == first
            else numbers.setdefault((group, first, n), len(numbers))
            for group, first, n in zip(self._groups, self._first, sizes)
        ]
        return tuple(
            (group, n if group is None else max(_LEAST_ROOM, 1 << (n - 1).bit_length()))
            for group, n in zip(self._groups, sizes)
        )


class PaddedCopies:
    """Buffers with these `rooms`, for arrays like these."""

    def __init__(
        self, arrays: Sequence[np.ndarray], rooms: Sequence[tuple[int | None, int]]
    ) -> None:
        axes = iter(rooms)
        self._axes = [[next(axes) for _ in array.shape] for array in arrays]
        self._extents = np.zeros(len(rooms), np.int64)
        self._buffers = {
            i: np.zeros([room for _, room in own], arrays[i].dtype)
            for i, own in enumerate(self._axes)
            if any(group is not None for group, _ in own)
        }

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for i, buffer in self._buffers.items():
            buffer[tuple(map(slice, arrays[i].shape))] = arrays[i]
            for (group, _), n in zip(self._axes[i], arrays[i].shape):
                if group is not None:
                    self._extents[group] = n

    def values(self) -> tuple[dict[int, Any], dict[Tensor, tuple[int, int]]]:
        """What each buffer stands for, by the number of its array, and the extents' ranges."""
        cell, values, ranges = Cell(self._extents), {}, {}
        for i, buffer in self._buffers.items():
            extents = [
                None if group is None else t.source(Memory(cell, (), 8 * group), (), t.INDEX)
                for group, _ in self._axes[i]
            ]
            ranges.update({x: (1, room) for x, room in zip(extents, buffer.shape) if x})
            whole = t.source(Memory(Cell(buffer), buffer.strides), buffer.shape, buffer.dtype)
            values[i] = padded(whole, extents)
        return values, ranges
