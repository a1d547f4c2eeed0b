"""Sums of products over several axes, such as convolutions, in the tiles of a matrix product.

Axes that only the left operand moves along are rows. One that only the right operand moves along
holds the vectors. The left operand is read where it lies, and the right a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import ceil, gcd, prod
from typing import NamedTuple

import numpy as np

from .. import tensor as t
from ..tensor import Cell, Tensor
from ..windows import within_zeros
from .fusion import Product
from .kernels import MOST_PIECES, LoopKernel, sum_of_pieces
from .machine import ALIGNMENT, Machine
from .storage import Storage

# A block of the right operand should stay in the first cache if the rows are few, and else in the
# second: with fewer blocks, the result is read and written less often.
_SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 32 * 1024, 384 * 1024
_PIECES_BYTES = 128 * 1024


class Axis(NamedTuple):
    """The steps are in bytes. `number` is its place among the operands' axes."""

    size: int
    left: int
    right: int
    result: int = 0
    number: int = -1


class Margin(NamedTuple):
    """The left operand is zero unless ``stride * row + dilation * term`` is `inside` this range.

    `row` and `term` are the numbers of two axes.
    """

    row: int
    term: int
    stride: int
    dilation: int
    inside: range


class Cut(NamedTuple):
    """Axes in chunks. Each has one position along the `outer` axes, up to `length` along `axis`,
    and all along the `inner` axes."""

    outer: Sequence[Axis]
    axis: Axis
    length: int
    inner: Sequence[Axis]

    @property
    def across(self) -> int:
        return ceil(self.axis.size / self.length)

    @property
    def chunks(self) -> int:
        return _size(self.outer) * self.across

    @property
    def most(self) -> int:
        return self.length * _size(self.inner)


@dataclass(eq=False)
class ContractionKernel:
    """`left` and `right` load the operands' first elements.

    A tile is a chunk of `rows` by a panel of `width` columns, and a block is a chunk of `terms`.
    The blocks fall into pieces, each with a result of its own, along the first axis of `stack`.
    The last two cells hold the result and, for each part, `scratch` bytes for a block's panel.
    """

    cells: list[Cell]
    dtype: np.dtype
    left: Tensor
    right: Tensor
    stack: list[Axis]
    rows: Cut
    terms: Cut
    margins: list[Margin]
    columns: Axis
    lanes: int
    width: int
    scratch: int
    row_parts: int  # of the parts, how many share each position in the stack
    parts: int

    def __str__(self) -> str:
        rows, terms = (
            " x ".join(str(axis.size) for axis in (*cut.outer, cut.axis, *cut.inner))
            for cut in (self.rows, self.terms)
        )
        shape = f"{_size(self.stack)} x ({rows}) by {self.columns.size}, summing {terms}"
        return f"contraction {shape}, in tiles of {self.rows.most} x {self.width}"


def _size(axes: Sequence[Axis]) -> int:
    return prod(axis.size for axis in axes)


def _has_windows(load: Tensor) -> bool:
    return any(walk and len(walk.steps) > 1 for walk in load.attr[1])


def _margins(left: Tensor, summed: Sequence[int]) -> Iterator[Margin]:
    base, walks = left.attr
    for axis, inside in within_zeros(base).items():
        steps = walks[axis].steps if walks[axis] else ()
        for (row, stride), (term, dilation) in permutations(steps) if len(steps) == 2 else ():
            if term in summed and row not in summed and dilation > 0:
                start = walks[axis].start
                moved = range(inside.start - start, inside.stop - start)
                yield Margin(row, term, stride, dilation, moved)


def _cut(axes: Sequence[Axis], most: int) -> Cut:
    """Even chunks of at most so many elements, which are near each other in the left operand."""
    axes = sorted(axes, key=lambda axis: -abs(axis.left)) or [Axis(1, 0, 0)]
    i = next(i for i in range(len(axes)) if _size(axes[i + 1 :]) <= max(1, most // 2))
    across = ceil(axes[i].size / (most // _size(axes[i + 1 :])))
    return Cut(axes[:i], axes[i], ceil(axes[i].size / across), axes[i + 1 :])


class _Tiling(NamedTuple):
    cycles: float  # for one term of the sum
    turned: bool  # whether the second operand is the left one
    column: int
    vectors: int
    height: int


class _Planner:
    def __init__(self, product: Product, storage: Storage, machine: Machine) -> None:
        self.product, self.storage, self.machine = product, storage, machine
        self.result, self.item = product.result, product.result.dtype.itemsize
        self.shape = t.joint_shape(*(x.shape for x in self.result.args))
        self.kept = [i for i, n in enumerate(self.result.shape) if n > 1]
        self.depth = prod(self.shape[i] for i in self.result.attr)
        self.steps = [storage.steps(load) for load in product.operands]
        self.margins = [list(_margins(load, self.result.attr)) for load in product.operands]

    def axis(self, i: int, turned: bool, stride: int = 0) -> Axis:
        return Axis(self.shape[i], self.steps[turned][i], self.steps[not turned][i], stride, i)

    def lanes(self, column: int) -> int:
        return min(
            self.machine.vector_bytes // self.item, 1 << (self.shape[column] - 1).bit_length()
        )

    def tilings(self, turned: bool, column: int) -> Iterator[_Tiling]:
        axes = (self.axis(i, turned) for i in self.kept if i != column)
        rows, columns = [axis for axis in axes if not axis.right], self.axis(column, turned)
        stack = self.result.size // columns.size // _size(rows)
        needed = ceil(columns.size / self.lanes(column))
        packing = needed if columns.right == self.item else columns.size
        # With vectors along the positions, the layers after this one must turn its result.
        turning = (
            2 * _has_windows(self.product.operands[not turned]) * self.result.size / self.depth
        )
        nearest = min(rows, key=lambda axis: abs(axis.left), default=columns)
        for vectors in range(1, min(needed, self.machine.registers // 5) + 1):
            most = (self.machine.registers - vectors - 1) // vectors
            panels = [min(vectors, needed - first) for first in range(0, needed, vectors)]
            for cut in (_cut(rows, most), _cut(rows, min(most, nearest.size))):
                height = _size(rows) / cut.chunks
                # Arithmetic, loads, the latency of a sum, or the second cache may set the pace.
                tile = sum(
                    max(height * n / 2, 0.6 * (height + n), 4.5, 2.2 * n) + 0.3 for n in panels
                )
                tile *= prod(map(self.share_inside, self.skipped(turned, cut)))
                cycles = stack * (cut.chunks * tile + packing) + turning
                yield _Tiling(cycles, turned, column, vectors, cut.most)

    def skipped(self, turned: bool, rows: Cut) -> list[Margin]:
        """The margins that a whole tile is in or out of."""
        return [m for m in self.margins[turned] if any(x.number == m.row for x in rows.outer)]

    def share_inside(self, margin: Margin) -> float:
        rows, terms = (np.arange(self.shape[i]) for i in margin[:2])
        places = np.add.outer(rows * margin.stride, terms * margin.dilation)
        return ((margin.inside.start <= places) & (places < margin.inside.stop)).mean()

    def kernels(self, order: Sequence[int]) -> list[ContractionKernel | LoopKernel]:
        result, machine, operands = self.result, self.machine, self.product.operands
        cycles, turned, column, vectors, height = min(
            tiling
            for turned in (False, True)
            for column in self.kept
            if not self.steps[turned][column]
            for tiling in self.tilings(turned, column)
        )
        # An update may read a weight's gradient down its columns, which mustn't evict each other.
        is_gradient = result.attr[0] < self.kept[0]
        is_crowded = is_gradient and self.shape[column] * self.item % 512 == 0
        order = sorted(order if is_gradient else range(result.ndim), key=lambda i: i == column)
        self.storage.lay_out(result, order, is_crowded * ALIGNMENT // self.item)
        memory = self.storage.memory(result)
        size = memory.cell.size
        others = [self.axis(i, turned, memory.strides[i]) for i in self.kept if i != column]
        stack, rows = [x for x in others if x.right], [x for x in others if not x.right]

        is_deep, row_bytes = self.depth > 2 * _size(rows), vectors * machine.vector_bytes
        block_bytes = _SMALL_BLOCK_BYTES if is_deep else _LARGE_BLOCK_BYTES
        terms = _cut([self.axis(i, turned) for i in result.attr], block_bytes // row_bytes)
        whole = [axis.number for axis in (*[terms.axis] * (terms.across == 1), *terms.inner)]
        # The pieces decide the order of a sum, so their number mustn't depend on the threads.
        pieces = min(terms.chunks, MOST_PIECES, max(2, _PIECES_BYTES // size)) if is_deep else 1
        pieces = 1 << (pieces.bit_length() - 1)
        stack.insert(0, Axis(pieces, 0, 0, size))
        tiles = _cut(rows, height)
        parts = machine.parts(cycles * self.depth, _size(stack) * tiles.chunks)
        # Rows and pieces are made of whole images, so a thread reads those that it has written.
        by_image = pieces >= parts or (not is_deep and tiles.chunks >= 8 * parts)
        shared = pieces if by_image else _size(stack)
        stack_parts = parts if shared >= 4 * parts else gcd(shared, parts)
        row_parts = min(parts // stack_parts, tiles.chunks)

        cells: list[Cell] = []
        addressed = self.storage.addressed(operands, cells)
        scratch = terms.most * row_bytes
        totals = memory.cell if pieces == 1 else Cell(size=pieces * size)
        kernel = ContractionKernel(
            [*cells, totals, Cell(size=scratch * stack_parts * row_parts)],
            result.dtype,
            addressed[operands[turned]],
            addressed[operands[not turned]],
            stack,
            tiles,
            terms,
            [margin for margin in self.skipped(turned, tiles) if margin.term in whole],
            self.axis(column, turned, self.item),
            self.lanes(column),
            vectors * self.lanes(column),
            scratch,
            row_parts,
            stack_parts * row_parts,
        )
        if pieces == 1:
            return [kernel]
        return [kernel, sum_of_pieces(totals, pieces, memory.cell, result.dtype, machine)]


def plan_contraction(
    product: Product, storage: Storage, machine: Machine, order: Sequence[int]
) -> list[ContractionKernel | LoopKernel]:
    """`order` is that in which the result's axes will be read."""
    return _Planner(product, storage, machine).kernels(order)
