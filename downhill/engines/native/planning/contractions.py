"""Sums of products over several axes, such as convolutions, in the tiles of a matrix product.

Axes that only the left operand moves along are rows. One that only the right operand moves along
holds the vectors. The left operand is read where it lies, and the right a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, gcd, prod
from typing import NamedTuple

import numpy as np

from .. import tensor as t
from ..tensor import Cell, Tensor
from .fusion import Product
from .kernels import MOST_PIECES, LoopKernel, sum_of_pieces
from .machine import Machine
from .storage import Storage

# A block of the right operand should stay in the first cache if the rows are few, and else in the
# second: with fewer blocks, the result is read and written less often.
_SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 32 * 1024, 384 * 1024
_PIECES_BYTES = 128 * 1024


class Axis(NamedTuple):
    """The steps are in bytes."""

    size: int
    left: int
    right: int
    result: int = 0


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
    The blocks fall into `pieces`, each with a result of its own: they are the last axis of `stack`.
    The last two cells hold the result and, for each part, `scratch` bytes for a block's panel.
    """

    cells: list[Cell]
    dtype: np.dtype
    left: Tensor
    right: Tensor
    stack: list[Axis]
    rows: Cut
    terms: Cut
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


def _cut(axes: Sequence[Axis], most: int) -> Cut:
    """Even chunks of at most so many elements, which are near each other in the left operand."""
    axes = sorted(axes, key=lambda axis: -abs(axis.left)) or [Axis(1, 0, 0)]
    i = next(i for i in range(len(axes)) if _size(axes[i + 1 :]) <= most)
    across = ceil(axes[i].size / (most // _size(axes[i + 1 :])))
    return Cut(axes[:i], axes[i], ceil(axes[i].size / across), axes[i + 1 :])


def _tilings(
    rows: Sequence[Axis], columns: Axis, lanes: int, item: int, machine: Machine
) -> Iterator[tuple[float, int, int]]:
    """For each shape of tile: the cycles for one term of the sum, its vectors and its height."""
    needed = ceil(columns.size / lanes)
    packing = needed if columns.right == item else columns.size
    for vectors in range(1, min(needed, machine.registers // 5) + 1):
        cut = _cut(rows, (machine.registers - vectors - 1) // vectors)
        height = _size(rows) / cut.chunks
        panels = [min(vectors, needed - first) for first in range(0, needed, vectors)]
        # Arithmetic, loads, the latency of a sum, or the second cache may set the pace.
        cycles = sum(max(height * n / 2, 0.6 * (height + n), 4.5, 2.2 * n) + 0.3 for n in panels)
        yield cut.chunks * cycles + packing, vectors, cut.most


def plan_contraction(
    product: Product, storage: Storage, machine: Machine
) -> list[ContractionKernel | LoopKernel]:
    result, item = product.result, product.result.dtype.itemsize
    shape = t.joint_shape(*(x.shape for x in result.args))
    kept = [i for i, n in enumerate(result.shape) if n > 1]
    steps = [storage.steps(load) for load in product.operands]

    def axis(i: int, turned: bool, stride: int = 0) -> Axis:
        return Axis(shape[i], steps[turned][i], steps[not turned][i], stride)

    def lanes_for(size: int) -> int:
        return min(machine.vector_bytes // item, 1 << (size - 1).bit_length())

    def options() -> Iterator[tuple[float, bool, int, int, int]]:
        for turned in (False, True):
            for column in (i for i in kept if not steps[turned][i]):
                rows = [axis(i, turned) for i in kept if i != column and not steps[not turned][i]]
                stack, columns = result.size // shape[column] // _size(rows), axis(column, turned)
                for cycles, *tile in _tilings(
                    rows, columns, lanes_for(columns.size), item, machine
                ):
                    yield stack * cycles, turned, column, *tile  # type: ignore[misc]

    cycles, turned, column, vectors, height = min(options())
    storage.lay_out(result, sorted(range(result.ndim), key=lambda i: i == column))
    memory = storage.memory(result)
    others = [axis(i, turned, memory.strides[i]) for i in kept if i != column]
    stack, rows = [x for x in others if x.right], [x for x in others if not x.right]
    summed = [axis(i, turned) for i in result.attr]
    lanes = lanes_for(shape[column])

    is_deep = _size(summed) > _size(rows)
    block_bytes = _SMALL_BLOCK_BYTES if is_deep else _LARGE_BLOCK_BYTES
    terms = _cut(summed, block_bytes // (vectors * machine.vector_bytes))
    # The pieces decide the order of a sum, so their number mustn't depend on the threads.
    affordable = max(2, _PIECES_BYTES // (result.size * item))
    pieces = min(terms.chunks, MOST_PIECES, affordable) if is_deep else 1
    pieces = 1 << (pieces.bit_length() - 1)
    stack.append(Axis(pieces, 0, 0, result.size * item))
    tiles = _cut(rows, height)
    parts = machine.parts(cycles * _size(summed), _size(stack) * tiles.chunks)
    stack_parts = parts if _size(stack) >= 4 * parts else gcd(_size(stack), parts)
    row_parts = min(parts // stack_parts, tiles.chunks)

    cells: list[Cell] = []
    addressed = storage.addressed(product.operands, cells)
    scratch = terms.most * vectors * machine.vector_bytes
    totals = memory.cell if pieces == 1 else Cell(size=pieces * result.size * item)
    kernel = ContractionKernel(
        [*cells, totals, Cell(size=scratch * stack_parts * row_parts)],
        result.dtype,
        addressed[product.operands[turned]],
        addressed[product.operands[not turned]],
        stack,
        tiles,
        terms,
        axis(column, turned, item),
        lanes,
        vectors * lanes,
        scratch,
        row_parts,
        stack_parts * row_parts,
    )
    if pieces == 1:
        return [kernel]
    return [kernel, sum_of_pieces(totals, pieces, memory.cell, result, machine)]
