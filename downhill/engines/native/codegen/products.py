"""The assembly of a matrix product."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..planning.products import Operand, ProductKernel
from .arithmetic import identity
from .assembly import Function, Integer, Value
from .tiles import Panel, Panels, first_element, tall_or_short

_STRIP = 8


def write_product(kernel: ProductKernel) -> Function:
    return _Product(kernel).f


class _Product:
    """Loops, from the outside in: the stack, blocks of the sum, blocks of columns, tiles of rows,
    panels of columns, and the sum within a block, whose totals stay in registers."""

    def __init__(self, kernel: ProductKernel) -> None:
        self.k = k = kernel
        self.f = f = Function(len(kernel.cells))
        self.item = k.dtype.itemsize
        stack, self.rows, self.inner, self.columns = k.shape
        right = first_element(f, k.right.first)
        loads = k.left.first, k.target, k.addend.first if k.addend else k.target
        left, result, addend = (right if k.only_packs else first_element(f, x) for x in loads)
        self.packed_right = f.offset(f.pointers[-1], 0, ("%part", k.scratch * (k.parts > 1)))
        self.panel_bytes = k.depth * k.width * self.item
        self.packed_left = f.offset(
            self.packed_right,
            k.panels_per_block * self.panel_bytes * (k.pack_right and not k.prepacked),
        )
        self.tiles, self.panels = self._share("rows", k.tiles), self._share("columns", k.panels)

        def matrix(s: Integer, _: Any) -> None:
            self.left = f.offset(left, 0, (s, k.left.stack))
            self.right = f.offset(right, 0, (s, k.right.stack))
            self.result = f.offset(result, 0, (s, self.rows * self.columns * self.item))
            self.addend = f.offset(addend, 0, (s, k.addend.stack if k.addend else 0))
            f.loop(0, self.inner, self._sum_block, step=k.depth)

        f.loop(*self._share("stack", stack), matrix)

    def _share(self, what: str, count: int) -> tuple[Integer, Integer]:
        return self.f.share(count, self.k.parts if self.k.split == what else 1)

    def _sum_block(self, start: Integer, _: Any) -> None:
        f, k = self.f, self.k
        self.start, self.depth = start, f.smaller(k.depth, f.linear(self.inner, (start, -1)))
        if k.pack_left and not k.only_packs:
            self._in_strips(
                lambda first, stop: self._each_tile(partial(self._pack_tile, first, stop))
            )
        f.loop(*self.panels, self._column_block, step=k.panels_per_block)

    def _column_block(self, first: Integer, _: Any) -> None:
        f, k = self.f, self.k
        self.block = first, f.smaller(f.linear(k.panels_per_block, (first, 1)), self.panels[1])
        packs = k.only_packs or (k.pack_right and not k.prepacked)
        if packs and k.right.outer == self.item:
            self._in_strips(
                lambda first, stop: self._each_panel(partial(self._pack_panel, first, stop))
            )
        elif packs:
            self._each_panel(partial(self._pack_panel, 0, self.depth))
        if not k.only_packs:
            self._each_tile(lambda *tile: self._each_panel(partial(self._multiply, *tile)))

    def _in_strips(self, body: Callable[[Integer, Integer], None]) -> None:
        """Cover the block of the sum a few steps at a time, so that memory is read in runs."""
        f = self.f
        f.loop(
            0,
            self.depth,
            lambda i, _: body(i, f.smaller(f.linear(_STRIP, (i, 1)), self.depth)),
            step=_STRIP,
        )

    def _each_tile(self, body: Callable[[Integer, Integer, int], None]) -> None:
        """Call `body` with the number, the first row and the height of each tile."""

        def either(tile: Integer, _: Any) -> None:
            tall_or_short(self.f, tile, self.k.tiles, self.rows, partial(body, tile))

        self.f.loop(*self.tiles, either)

    def _each_panel(self, body: Callable[[Integer, Panel], None]) -> None:
        k = self.k
        Panels(self.f, k.dtype, k.lanes, self.columns, k.width).each(*self.block, body)

    def _panel(self, panel: Integer, packed: bool) -> str:
        k = self.k
        if packed and k.prepacked:
            row_bytes = k.panels * k.width * self.item
            terms = (panel, self.panel_bytes), (self.start, row_bytes)
            return self.f.offset(self.f.pointers[-2], 0, *terms)
        if packed:
            return self.f.offset(
                self.packed_right, 0, (panel, self.panel_bytes), (self.block[0], -self.panel_bytes)
            )
        return self.f.offset(
            self.right, 0, (panel, k.width * k.right.outer), (self.start, k.right.inner)
        )

    def _pack_panel(self, first: Integer, stop: Integer, number: Integer, panel: Panel) -> None:
        f, k, (_, _, outer, inner) = self.f, self.k, self.k.right
        source, target = self._panel(number, False), self._panel(number, True)
        row_bytes = k.width * self.item

        def one_row(i: Integer, _: Any) -> None:
            panel.pack(f.offset(source, 0, (i, inner)), outer, f.offset(target, 0, (i, row_bytes)))

        def square(i: Integer, _: Any) -> None:
            # The last square overlaps the one before it, rather than run past the end.
            i = f.smaller(i, f.linear(-k.lanes, (self.depth, 1)))
            corner = f.offset(source, 0, (i, inner))
            for v, valid in enumerate(panel.valid):
                columns = [
                    f.load(f.offset(corner, (v * k.lanes + j) * outer), k.dtype, k.lanes)
                    for j in range(valid)
                ]
                columns += [identity("add", k.dtype, k.lanes)] * (k.lanes - valid)
                for row, vector in enumerate(self._transpose(columns)):
                    place = row * row_bytes + v * k.lanes * self.item
                    f.store(f.offset(target, place, (i, row_bytes)), vector)

        if inner == self.item != outer and (self.inner % k.depth or k.depth) >= k.lanes:
            f.loop(first, stop, square, step=k.lanes)
        else:
            f.loop(first, stop, one_row)

    def _transpose(self, vectors: list[Value]) -> list[Value]:
        """Swap the off-diagonal halves, then the quarters within each half, and so on."""
        n = len(vectors)
        for size in (n >> shift for shift in range(1, n.bit_length())):
            low = [n + j - size if j & size else j for j in range(n)]
            high = [j + size for j in low]
            vectors = [
                self.f.shuffle(vectors[i & ~size], high if i & size else low, vectors[i | size])
                for i in range(n)
            ]
        return vectors

    def _rows(self, tile: Integer, row: Integer, packed: bool) -> tuple[str, Operand]:
        f, k = self.f, self.k
        if packed:
            step = k.height * self.item
            size = k.depth * step
            pointer = f.offset(self.packed_left, 0, (tile, size), (self.tiles[0], -size))
            return pointer, k.left._replace(inner=step)
        return f.offset(self.left, 0, (row, k.left.outer), (self.start, k.left.inner)), k.left

    def _pack_tile(
        self, first: Integer, stop: Integer, tile: Integer, row: Integer, height: int
    ) -> None:
        f, k = self.f, self.k
        (source, left), (target, packed) = (self._rows(tile, row, flag) for flag in (False, True))

        def one_column(i: Integer, _: Any) -> None:
            column = f.offset(source, 0, (i, left.inner))
            f.store(f.offset(target, 0, (i, packed.inner)), f.load(column, k.dtype, height))

        f.loop(first, stop, one_column)

    def _multiply(
        self, tile: Integer, row: Integer, height: int, number: Integer, panel: Panel
    ) -> None:
        f, k = self.f, self.k
        rows, left = self._rows(tile, row, k.pack_left)
        row_bytes = self.columns * self.item
        corner = f.offset(self.result, 0, (row, row_bytes), (number, k.width * self.item))
        columns = self._panel(number, k.pack_right)
        column_step = k.width * self.item if k.pack_right else k.right.inner

        def accumulate(i: Integer, totals: list[Value]) -> list[Value]:
            a, b = f.offset(rows, 0, (i, left.inner)), f.offset(columns, 0, (i, column_step))
            right = panel.load(b, None if k.pack_right else self.item)
            return panel.add_products(a, [r * left.outer for r in range(height)], right, totals)

        totals = f.loop(0, self.depth, accumulate, panel.zeros(height))
        places = [r * row_bytes for r in range(height)]

        def first() -> None:
            sums = totals
            if k.addend:
                _, _, down, across = k.addend
                start = f.offset(self.addend, 0, (row, down), (number, k.width * across))
                sums = panel.add(totals, start, [r * down for r in range(height)], across)
            panel.store(corner, places, sums)

        f.if_less(self.start, 1, first, partial(panel.add_to, corner, places, totals))
