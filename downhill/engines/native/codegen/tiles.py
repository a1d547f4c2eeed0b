"""What matrix products and contractions share: a tile of the result, summed in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import tensor as t
from ..tensor import Tensor
from .arithmetic import identity, operate
from .assembly import Function, Integer, Value
from .formulas import Point


def first_element(f: Function, load: Tensor) -> str:
    point = Point(f)
    for x in t.in_order(load.args):
        point.compute(x)
    return point.pointers(load)[0]


def tall_or_short(
    f: Function, tile: Integer, tiles: int, rows: int, body: Callable[[Integer, int], None]
) -> None:
    """Call `body` with a tile's first row and its height. Heights differ by at most one.

    The tall ones are spread evenly, so that threads get the rows that they get in other kernels.
    """
    low = rows // tiles
    if rows == low * tiles:
        return body(f.linear(0, (tile, low)), low)
    first, rest = f.divide(f.linear(0, (tile, rows)), tiles)
    short, tall = (partial(body, first, height) for height in (low, low + 1))
    f.if_less(rest, tiles - rows % tiles, short, tall)


class Panels(NamedTuple):
    """So many `columns`, in panels of `width`."""

    f: Function
    dtype: np.dtype
    lanes: int
    columns: int
    width: int

    def each(self, first: Integer, stop: Integer, body: Callable[[Integer, Panel], None]) -> None:
        whole, rest = divmod(self.columns, self.width)

        def variant(number: Integer, width: int) -> None:
            valid = [min(self.lanes, width - i) for i in range(0, width, self.lanes)]
            body(number, Panel(self.f, self.dtype, self.lanes, valid))

        def either(i: Integer, _: Any) -> None:
            if whole and rest:
                self.f.if_less(i, whole, lambda: variant(i, self.width), lambda: variant(i, rest))
            else:
                variant(i, rest or self.width)

        self.f.loop(first, stop, either)


class Panel(NamedTuple):
    """A few vectors side by side, each with so many `valid` lanes. Distances are in bytes."""

    f: Function
    dtype: np.dtype
    lanes: int
    valid: list[int]

    def zeros(self, rows: int) -> list[Value]:
        return [identity("add", self.dtype, self.lanes)] * (rows * len(self.valid))

    def load(self, pointer: str, step: int | None = None) -> list[Value]:
        """A row whose elements are `step` apart, or by default a packed one of whole vectors."""
        f, dtype, lanes, valid = self
        spacing = dtype.itemsize if step is None else step
        starts = [f.offset(pointer, v * lanes * spacing) for v in range(len(valid))]
        if spacing == dtype.itemsize:
            return [f.load(start, dtype, lanes, step and n) for start, n in zip(starts, valid)]
        return [
            f.from_lanes([f.load(f.offset(start, j * spacing), dtype) for j in range(n)], lanes)
            for start, n in zip(starts, valid)
        ]

    def pack(self, source: str, step: int, target: str) -> None:
        for v, vector in enumerate(self.load(source, step)):
            self.f.store(self.f.offset(target, v * self.lanes * self.dtype.itemsize), vector)

    def add_products(
        self, left: str, rows: Sequence[int], right: list[Value], totals: list[Value]
    ) -> list[Value]:
        f = self.f
        new: list[Value] = []
        for row in rows:
            factor = f.splat(f.load(f.offset(left, row), self.dtype), self.lanes)
            for vector in right:
                new.append(f.intrinsic("fmuladd", [factor, vector, totals[len(new)]]))
        return new

    def add(self, totals: list[Value], corner: str, rows: Sequence[int], step: int) -> list[Value]:
        loaded = {row: self.load(self.f.offset(corner, row), step) for row in dict.fromkeys(rows)}
        others = (vector for row in rows for vector in loaded[row])
        return [operate(self.f, "add", pair) for pair in zip(totals, others)]

    def store(self, corner: str, rows: Sequence[int], totals: list[Value]) -> None:
        f, dtype, lanes, valid = self
        for i, total in enumerate(totals):
            row, v = divmod(i, len(valid))
            f.store(f.offset(corner, rows[row] + v * lanes * dtype.itemsize), total, valid[v])

    def add_to(self, corner: str, rows: Sequence[int], totals: list[Value]) -> None:
        self.store(corner, rows, self.add(totals, corner, rows, self.dtype.itemsize))
