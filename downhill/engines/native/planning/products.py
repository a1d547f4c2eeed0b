"""Cutting a matrix product into tiles that fit the registers and blocks that fit the caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, gcd
from typing import NamedTuple

import numpy as np

from ..tensor import Cell, Tensor
from .fusion import Product
from .machine import ALIGNMENT, Machine
from .storage import Storage

_LEVEL_1_BYTES = 32 * 1024
_PACKED_BYTES = 128 * 1024  # a block of the right operand, which should stay in the level-2 cache
_SHARED_BYTES = 1 << 20  # an operand that each thread can keep whole in its own cache
_DEPTH = 256


class Operand(NamedTuple):
    """`first` loads the first element. The steps are in bytes; `outer` is by row or by column."""

    first: Tensor
    stack: int
    outer: int
    inner: int


@dataclass(eq=False)
class ProductKernel:
    """``result[s, i, j] = Σₖ left[s, i, k] right[s, k, j]``, with vectors along j.

    A tile is `height` rows (or one fewer) by a panel of `width` columns.
    The sum runs in blocks of `depth`. Operands marked as packed are first copied, block by block,
    into the order in which they are read: `panels_per_block` panels, or all the part's tiles.
    The last cell holds, for each part, `scratch` bytes for those copies. The sum starts from the
    `addend`, if there is one, whose `inner` step is from column to column.

    A right operand that a loop uses at every step is packed whole, before the loop, by a kernel
    that `only_packs`. The copy is then in the last cell but one.
    """

    cells: list[Cell]
    dtype: np.dtype
    left: Operand
    right: Operand
    addend: Operand | None
    target: Tensor
    shape: tuple[int, int, int, int]  # stack, rows, inner, columns
    lanes: int
    tiles: int
    height: int
    panels: int
    width: int
    depth: int
    panels_per_block: int
    pack_left: bool
    pack_right: bool
    scratch: int
    split: str  # "stack", "rows" or "columns"
    parts: int
    prepacked: bool = False
    only_packs: bool = False

    def __str__(self) -> str:
        stack, rows, inner, columns = self.shape
        what = "packing for" if self.only_packs else "product"
        return f"{what} {stack} x ({rows} x {inner}) by ({inner} x {columns})"


def packed_beforehand(kernel: ProductKernel) -> list[ProductKernel]:
    """The kernel that must run first, if any. It is given only the cells that it uses."""
    if not kernel.prepacked:
        return []
    used = (kernel.right.first.attr.pointer, len(kernel.cells) - 2)
    cells = [cell if i in used else kernel.cells[-2] for i, cell in enumerate(kernel.cells)]
    parts = min(kernel.parts, kernel.panels)
    return [replace(kernel, cells=cells, only_packs=True, split="columns", parts=parts)]


def plan_product(
    product: Product, storage: Storage, machine: Machine, may_turn: bool, constant: Sequence[bool]
) -> ProductKernel:
    """`constant` tells of each operand whether a loop around the product leaves it unchanged."""
    result = product.result
    stack, rows, columns = result.shape
    inner, item = result.args[0].shape[2] // (result.attr or 1), result.dtype.itemsize
    lanes = machine.vector_bytes // item

    cells: list[Cell] = []
    addressed = storage.addressed(product.operands, cells)
    a, b, *more = (storage.steps(load) for load in product.operands)
    addend = next((Operand(addressed[product.operands[2]], c[0], c[1], c[2]) for c in more), None)
    left = Operand(addressed[product.operands[0]], a[0], a[1], a[2])
    right = Operand(addressed[product.operands[1]], b[0], b[2], b[1])

    if result.attr:
        left, right = (x._replace(stack=inner * x.inner) for x in (left, right))

    def cycles(rows: int, columns: int, right: Operand, constant: bool) -> float:
        turning = 0 if right.outer == item or constant else 0.5 if right.inner == item else 1.5
        return inner * (rows * ceil(columns / lanes) / 2 + columns * turning)

    # The transposed product may fill the vectors better, but others may have to turn its result.
    straight = cycles(rows, columns, right, constant[1])
    turned = may_turn and cycles(columns, rows, left, constant[0]) + rows * columns < straight
    if turned:
        left, right, rows, columns = right, left, columns, rows
    if not storage.has(result):
        storage.lay_out(result, [0, 2, 1] if turned else [0, 1, 2])
    target = storage.addressed([product.target], cells)[product.target]
    prepacked = constant[not turned] and stack == 1

    vectors = min(ceil(columns / lanes), machine.registers // 8)
    if ceil(columns / lanes) == 3:
        vectors = 3
    tiles = ceil(rows / min(12, (machine.registers - vectors - 1) // vectors))
    height, width = ceil(rows / tiles), vectors * lanes
    panels = ceil(columns / width)
    depth = inner if inner <= 1.5 * _DEPTH else ceil(inner / ceil(inner / _DEPTH) / lanes) * lanes
    spread = depth * abs(right.inner) > _LEVEL_1_BYTES and columns > width
    pack_right = right.outer != item or (spread and tiles > 2) or prepacked
    # At a step that is a multiple of a large power of two, the lines evict each other.
    crowded = depth * gcd(left.inner, 4096) > _LEVEL_1_BYTES
    pack_left = left.outer == item and crowded and panels > 2
    per_block = min(panels, max(1, _PACKED_BYTES // (depth * width * item)))

    units = {"stack": stack, "rows": tiles, "columns": panels}
    split = "stack" if stack >= machine.threads else "columns" if columns > rows else "rows"
    if prepacked and tiles >= machine.threads and inner * columns * item <= _SHARED_BYTES:
        split = "rows"  # as the elementwise work around it is, so no thread reads another's rows
    parts = machine.parts(stack * cycles(rows, columns, right, prepacked), units[split])
    if split == "rows":  # the same number of tiles for each part
        tiles = min(rows, ceil(tiles / parts) * parts)
        height = ceil(rows / tiles)
    own_tiles = ceil(tiles / parts) if split == "rows" else tiles
    packed = per_block * width * (pack_right and not prepacked) + own_tiles * height * pack_left
    scratch = ceil(depth * packed * item / ALIGNMENT) * ALIGNMENT
    if prepacked:
        cells.append(Cell(size=ceil(inner / depth) * depth * panels * width * item))
    cells.append(Cell(size=max(1, scratch * parts)))
    return ProductKernel(
        cells,
        result.dtype,
        left,
        right,
        addend,
        target,
        (stack, rows, inner, columns),
        lanes,
        tiles,
        height,
        panels,
        width,
        depth,
        per_block,
        pack_left,
        pack_right,
        scratch,
        split,
        parts,
        prepacked,
    )
