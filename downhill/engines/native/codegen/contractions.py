"""The assembly of a contraction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from ..planning.contractions import Axis, ContractionKernel, Margin
from .assembly import Function, Integer, Value
from .tiles import Panel, Panels, first_element, tall_or_short

_Pointers = Sequence[str]  # into the left operand, the right one and the result


def write_contraction(kernel: ContractionKernel) -> Function:
    return _Contraction(kernel).f


class _Contraction:
    """Loops, from the outside in: the stack, blocks of the sum, panels of columns, tiles of rows,
    and the sum within a block, whose totals stay in registers."""

    def __init__(self, kernel: ContractionKernel) -> None:
        self.k = k = kernel
        self.f = f = Function(len(kernel.cells))
        self.places: dict[int, Integer] = {}  # the latest position along each axis
        self.packed = f.offset(f.pointers[-1], 0, ("%part", k.scratch * (k.parts > 1)))
        stack_part, row_part = f.divide("%part", k.row_parts)
        self.tiles = f.share(k.rows.chunks, k.row_parts, row_part)
        start = first_element(f, k.left), first_element(f, k.right), f.pointers[-2]

        def matrix(i: Integer, _: Any) -> None:
            pieces = k.stack[0].size
            self.blocks = f.share(k.terms.chunks, pieces, f.divide(i, count // pieces)[0])
            f.loop(*self.blocks, partial(self._block, self._moved(start, i, k.stack)))

        count = prod(axis.size for axis in k.stack)
        f.loop(*f.share(count, k.parts // k.row_parts, stack_part), matrix)

    def _moved(self, pointers: _Pointers, number: Integer, axes: Sequence[Axis]) -> _Pointers:
        """The pointers at a position along `axes`, counted in row-major order."""
        for i, axis in reversed(list(enumerate(axes))):
            number, place = self.f.divide(number, axis.size) if i else (0, number)
            self.places[axis.number] = place
            pointers = [self.f.offset(p, 0, (place, k)) for p, k in zip(pointers, axis[1:])]
        return pointers

    def _block(self, pointers: _Pointers, block: Integer, _: Any) -> None:
        f, k, terms = self.f, self.k, self.k.terms
        outer, chunk = f.divide(block, terms.across)
        first = f.linear(0, (chunk, terms.length))
        pointers = self._moved(self._moved(pointers, outer, terms.outer), first, [terms.axis])
        self.block = block
        self.length: Integer = terms.length
        if terms.axis.size % terms.length:
            self.length = f.smaller(terms.length, f.linear(terms.axis.size, (first, -1)))

        def each_tile(number: Integer, panel: Panel) -> None:
            corner = self._moved(pointers, f.linear(0, (number, k.width)), [k.columns])

            def pack(at: _Pointers, _: Any) -> None:
                panel.pack(at[1], k.columns.right, at[2])

            self._each_term(corner, panel, pack, [], [])
            f.loop(*self.tiles, partial(self._tile, corner, panel))

        panels = Panels(f, k.dtype, k.lanes, k.columns.size, k.width)
        panels.each(0, -(-k.columns.size // k.width), each_tile)

    def _each_term(
        self,
        start: _Pointers,
        panel: Panel,
        body: Callable,
        totals: list,
        margins: Sequence[Margin],
    ) -> list:
        """`body` takes pointers into the two operands and the packed panel, and the totals."""
        k = self.k
        axes: list[Axis] = []
        step = len(panel.valid) * k.lanes * k.dtype.itemsize
        for axis in reversed([k.terms.axis, *k.terms.inner]):
            axes.insert(0, axis._replace(result=step))
            step *= axis.size

        def nest(depth: int, at: _Pointers, totals: list[Value]) -> list[Value]:
            if depth == len(axes):
                return body(at, totals)

            def inside(i: Integer, totals: list[Value]) -> list[Value]:
                return nest(depth + 1, self._moved(at, i, [axes[depth]]), totals)

            whole = 0, axes[depth].size if depth else self.length
            return self.f.loop(*ranges.get(axes[depth].number, whole), inside, totals)

        sizes = {axis.number: axis.size for axis in axes}
        ranges = {margin.term: self._within(margin, sizes[margin.term]) for margin in margins}
        return nest(0, (*start[:2], self.packed), totals)

    def _within(self, margin: Margin, terms: int) -> tuple[Integer, Integer]:
        """The terms that aren't zero in this tile's rows, or at least one."""
        f = self.f

        def first_from(position: int, least: Integer, most: int) -> Integer:
            gap = f.linear(
                position + margin.dilation - 1, (self.places[margin.row], -margin.stride)
            )
            return f.larger(f.smaller(f.divide(f.larger(gap, 0), margin.dilation)[0], most), least)

        first = first_from(margin.inside.start, 0, terms - 1)
        return first, first_from(margin.inside.stop, f.linear(1, (first, 1)), terms)

    def _tile(self, pointers: _Pointers, panel: Panel, tile: Integer, _: Any) -> None:
        f, rows = self.f, self.k.rows
        outer, chunk = f.divide(tile, rows.across)
        pointers = self._moved(pointers, outer, rows.outer)

        def multiply(first: Integer, length: int) -> None:
            corner, lefts, results = self._moved(pointers, first, [rows.axis]), [0], [0]
            for axis in (rows.axis._replace(size=length), *rows.inner):
                lefts = [x + i * axis.left for x in lefts for i in range(axis.size)]
                results = [x + i * axis.result for x in results for i in range(axis.size)]

            def accumulate(at: _Pointers, totals: list[Value]) -> list[Value]:
                return panel.add_products(at[0], lefts, panel.load(at[2]), totals)

            totals = self._each_term(
                corner, panel, accumulate, panel.zeros(len(lefts)), self.k.margins
            )
            later, first_block = (
                partial(x, corner[2], results, totals) for x in (panel.add_to, panel.store)
            )
            f.if_less(self.blocks[0], self.block, later, first_block)

        tall_or_short(f, chunk, rows.across, rows.axis.size, multiply)
