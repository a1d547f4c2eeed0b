"""Kernels: stages with their memory layouts, loop orders and vector axes decided.

In a kernel's formulas, a ``load`` has an `Address` as its `attr`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from .. import tensor as t
from ..tensor import Cell, Tensor
from .fusion import LoopNest, Schedule, Stage, reads_of
from .machine import WORTH_A_THREAD, Machine
from .statements import is_aligned
from .storage import Address, Storage

_CYCLES = {"divide": 4, "sqrt": 5, "libm": 160, "quotient": 80, "fill": 0}
_BAND_ROWS, _BAND_ELEMENTS, _CACHED_ELEMENTS = 8, 2048, 32768
MOST_PIECES = 16
PIECE = -1  # as an axis


class Level(NamedTuple):
    """One loop of a nest. It counts along `axis`, which may stand for several merged ones."""

    axis: int
    size: int
    reduced: bool


class Store(NamedTuple):
    target: Tensor
    value: Tensor
    combine: str | None
    reduces: bool


@dataclass(eq=False)
class LoopKernel:
    """`levels` go from the outermost inwards. The vectors run along the axis `vector`.

    With a `band`, the whole nest runs once for each that many steps of the innermost level. With
    several `pieces`, the outermost is cut into so many, and each stores its totals along `PIECE`.
    """

    cells: list[Cell]
    stores: list[Store]
    levels: list[Level]
    vector: int | None
    lanes: int
    unroll: int
    parts: int
    band: int | None = None
    pieces: int = 1

    def __str__(self) -> str:
        sizes = " x ".join(f"{level.size}{' summed' * level.reduced}" for level in self.levels)
        work = len(t.in_order(store.value for store in self.stores))
        return f"loop over {sizes or 1}: {work} operations, {len(self.stores)} stores"

    @property
    def has_rest(self) -> bool:
        """Whether the outermost level ends with less than a full turn: a piece of its own."""
        first = self.levels[0]
        return first.axis == self.vector and first.size % (self.lanes * self.unroll) > 0


class LoopPlanner:
    """Plans a schedule's loops, each after the stages before it have chosen their layouts."""

    def __init__(self, schedule: Schedule, storage: Storage) -> None:
        self._storage = storage
        self._readers: dict[Tensor, list[Stage]] = {}
        for stage in schedule.stages:
            for x in dict.fromkeys(reads_of(stage)):
                self._readers.setdefault(x, []).append(stage)
        self._kept = {*schedule.hosts.values(), *schedule.homes}
        self.row_major = {host for x, host in schedule.hosts.items() if x.op == "reshape"}
        self.row_major.update(schedule.homes)

    def reading_order(self, x: Tensor) -> list[int]:
        """The axes of `x` in the order of the last loop that reads it, from the outermost."""
        loops = (stage for stage in self._readers.get(x, ()) if isinstance(stage, LoopNest))
        values = [s.value for loop in loops for s in loop.statements if x in s.reads]
        loads = (y for y in t.in_order(values[-1:]) if y.op == "load" and y.attr[0] is x)
        walks = next((load.attr[1] for load in loads), [None] * x.ndim)
        outermost = [walk.steps[:1] if walk else () for walk in walks]
        return sorted(range(x.ndim), key=outermost.__getitem__)

    def kernels(self, loop: LoopNest, machine: Machine) -> list[LoopKernel]:
        needed = {
            s.tensor
            for s in loop.statements
            if s.tensor.op in ("source", "scatter")
            or s.tensor in self._kept
            or any(stage is not loop for stage in self._readers.get(s.tensor, ()))
        }
        if not needed:  # an index into an axis that is only broadcast is never read
            return []
        spent = [
            x
            for x in dict.fromkeys(reads_of(loop))
            if self._readers[x][-1] is loop
            and x not in self._kept
            and all(s.reads.get(x, True) and s.tensor is not x for s in loop.statements)
        ]
        return _plan_loop(loop, needed, spent, self.row_major, self._storage, machine)


def _plan_loop(
    loop: LoopNest,
    needed: set[Tensor],
    spent: list[Tensor],
    row_major: set[Tensor],
    storage: Storage,
    machine: Machine,
) -> list[LoopKernel]:
    """Try each axis as the one for vectors. New arrays are laid out to suit the best.

    They overwrite `spent` ones where they can: those read only in place here, and never again.
    """
    stores = _forward(loop, needed)
    formulas = t.in_order(x for store in stores for x in (store.target, store.value))
    loads = [x for x in formulas if x.op == "load"]
    fresh = {s.target.attr[0]: s.target for s in stores if not storage.has(s.target.attr[0])}
    lanes = machine.vector_bytes // min(8, max(4, min(x.dtype.itemsize for x in loads)))
    work = sum(_CYCLES.get(x.op, 0.4) for x in formulas)

    def lay_out(order: Sequence[int]) -> None:
        for x, load in fresh.items():
            is_fixed = x in row_major or x.attr is t.ROW_MAJOR
            rank = [-1 if w.axis is None or is_fixed else order.index(w.axis) for w in load.attr[1]]
            storage.lay_out(x, sorted(range(x.ndim), key=rank.__getitem__))

    def attempt(order: Sequence[int]) -> tuple[float, list[Level]]:
        lay_out(order)
        steps = [storage.steps(x) for x in loads] + [
            dict(x.attr[1]) for x in formulas if x.op == "iota"
        ]
        levels = _merge(
            [Level(axis, loop.shape[axis], axis in loop.reduced) for axis in order], steps
        )
        if not levels:
            return work, levels
        axis, size, reduced = levels[-1]
        moving = _moving_along(formulas, storage, axis)
        scattered = [
            x
            for x, step in zip(loads, steps)
            if step.get(axis, 0) not in (0, x.dtype.itemsize) or moving.intersection(x.args)
        ]
        # Idle lanes count extra, since the kernels that follow inherit the layout.
        cycles = ceil(size / lanes) * (work + 2) + size * len(scattered) + 8 * reduced
        return cycles * prod(loop.shape) / size, levels

    axes = list(range(len(loop.shape)))
    orders = [[*axes[:i], *axes[i + 1 :], i] for i in reversed(axes)]
    order = (
        axes if loop.scatters or not orders else min(orders, key=lambda order: attempt(order)[0])
    )
    cycles, levels = attempt(order)
    for x in (x for x in fresh if x.op != "reduce" and not loop.scatters):
        taken = next((old for old in spent if storage.overwrite(x, old)), None)
        spent = [old for old in spent if old is not taken]

    vector = levels[-1] if levels else None
    levels.sort(key=lambda level: level.reduced)
    unroll = 1 if work > 24 or loop.scatters else 4 if loop.reduced and work < 6 else 2
    units = 1
    if levels and not loop.scatters:
        units = levels[0].size // (lanes * unroll if levels[0] is vector else 1)
    lanes = min(lanes, 1 << (vector.size - 1).bit_length()) if vector else 1

    cells: list[Cell] = []
    addressed = storage.addressed(
        [x for store in stores for x in (store.target, store.value)], cells
    )
    stores = [s._replace(target=addressed[s.target], value=addressed[s.value]) for s in stores]
    parts, band = machine.parts(cycles, units), _band(levels, vector, lanes * unroll)
    kernel = LoopKernel(cells, stores, levels, vector and vector.axis, lanes, unroll, parts, band)
    if not (levels and levels[0].reduced):
        return [kernel]
    # The pieces decide the order of a sum, so their number mustn't depend on the threads.
    pieces = machine._replace(threads=MOST_PIECES, worth_a_thread=WORTH_A_THREAD).parts(
        cycles, units
    )
    pieces = 1 << (pieces.bit_length() - 1)
    kernel.parts = min(parts, pieces)
    return [kernel] if pieces == 1 else _in_pieces(kernel, pieces)


def _in_pieces(kernel: LoopKernel, pieces: int) -> list[LoopKernel]:
    """A loop that reduces to scalars, as pieces for threads to share and a loop that joins them."""
    cells, stores, joins = list(kernel.cells), [], []
    count = pieces + kernel.has_rest
    for store in kernel.stores:
        if store.reduces:
            dtype = store.value.dtype
            address = Address(len(cells), 0, ((PIECE, dtype.itemsize),), ())
            cells.append(Cell(size=count * dtype.itemsize))
            totals = Tensor("load", (), (), dtype, address)
            joins.append(store._replace(value=totals))
            store = store._replace(target=totals)
        stores.append(store)
    return [
        replace(kernel, cells=cells, stores=stores, pieces=pieces),
        LoopKernel(cells, joins, [Level(PIECE, count, True)], None, 1, 1, 1),
    ]


def sum_of_pieces(
    totals: Cell, pieces: int, target: Cell, dtype: np.dtype, machine: Machine
) -> LoopKernel:
    """Adds up arrays that lie one after another, each laid out as the target is."""
    item = dtype.itemsize
    size = target.size // item
    steps = (0, item), (1, size * item)
    place, value = (
        Tensor("load", (), (), dtype, Address(i, 0, steps[: i + 1], ())) for i in range(2)
    )
    lanes, levels = (
        machine.vector_bytes // item,
        [Level(0, size, False), Level(1, pieces, True)],
    )
    parts = machine.parts(size * pieces / lanes * 4, size // (4 * lanes))
    return LoopKernel(
        [target, totals], [Store(place, value, "add", True)], levels, 0, lanes, 4, parts
    )


def _band(levels: list[Level], vector: Level | None, width: int) -> int | None:
    """Sums down the columns of a large matrix take a few rows at a time, to read memory in runs."""
    if not vector or vector.size <= width or [x for x in levels if x.reduced] != levels[-1:]:
        return None
    down, band = levels[-1], max(_BAND_ROWS, _BAND_ELEMENTS // vector.size)
    large = down is not vector and down.size > band and down.size * vector.size > _CACHED_ELEMENTS
    return band if large else None


def _forward(loop: LoopNest, needed: set[Tensor]) -> list[Store]:
    """Pass values from one statement to the next in registers, and store only those `needed`."""
    held: dict[Tensor, Tensor] = {}
    new: dict[Tensor, Tensor] = {}
    stores = []
    for s in loop.statements:
        for x in t.in_order([s.value, *s.target.args], lambda x: () if x in new else x.args):
            if x.op == "load" and x.attr[0] in held and is_aligned(x, s.loop):
                new[x] = held[x.attr[0]]
            elif x not in new:
                new[x] = x.with_args(new[arg] for arg in x.args)
        if s.tensor.op != "source":
            held[s.tensor] = new[s.value]
        if s.tensor in needed:
            target = s.target.with_args(new[arg] for arg in s.target.args)
            stores.append(Store(target, new[s.value], s.combine, bool(s.reduced)))
    return stores


def _merge(levels: list[Level], steps: list[dict[int, int]]) -> list[Level]:
    """Make one loop of neighbours that every access walks through evenly."""
    merged: list[Level] = []
    for level in levels:
        outer = merged[-1] if merged else None
        if (
            outer
            and outer.reduced == level.reduced
            and all(s.get(outer.axis, 0) == s.get(level.axis, 0) * level.size for s in steps)
        ):
            merged[-1] = level._replace(size=outer.size * level.size)
        else:
            merged.append(level)
    return merged


def _moving_along(formulas: list[Tensor], storage: Storage, axis: int) -> set[Tensor]:
    moving: set[Tensor] = set()
    for x in formulas:
        steps = storage.steps(x) if x.op == "load" else dict(x.attr[1]) if x.op == "iota" else {}
        if steps.get(axis) or moving.intersection(x.args):
            moving.add(x)
    return moving
