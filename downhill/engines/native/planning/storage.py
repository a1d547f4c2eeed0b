"""Where tensors live: their layouts, and their places in one arena that is allocated once."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from .. import tensor as t
from ..tensor import Cell, Memory, Tensor
from .fusion import Schedule
from .machine import ALIGNMENT


class Address(NamedTuple):
    """In bytes from the kernel's `pointer`-th array: `offset`, plus `steps` for each loop axis,
    plus `factors` times the load's arguments."""

    pointer: int
    offset: int
    steps: tuple[tuple[int, int], ...]
    factors: tuple[int, ...]


class Storage:
    """The layouts within a step, or within a loop's body. `aliases` are for those outside it."""

    def __init__(self, schedule: Schedule, aliases: dict[Tensor, Memory]) -> None:
        self._hosts, self._aliases = schedule.hosts, aliases
        self._memory: dict[Tensor, Memory] = {x: home.attr for x, home in schedule.homes.items()}

    def has(self, x: Tensor) -> bool:
        return x.op in ("source", "scatter") or x in self._memory

    def lay_out(self, x: Tensor, order: Sequence[int], gap: int = 0) -> None:
        """Give `x` memory, with its axes in this order from the outermost, and a `gap` of so many
        elements after each row."""
        sizes = [x.shape[axis] + gap * (axis == order[-1]) for axis in order]
        cell = (
            self._memory[x].cell if x in self._memory else Cell(size=prod(sizes) * x.dtype.itemsize)
        )
        strides = dict(zip(order, t.row_major(sizes, x.dtype.itemsize)))
        self._memory[x] = Memory(cell, tuple(strides[axis] for axis in range(x.ndim)))

    def overwrite(self, x: Tensor, old: Tensor) -> bool:
        """Put `x` in the memory of `old`, if their elements would lie in the same places."""
        alike = x.shape == old.shape and x.dtype.itemsize == old.dtype.itemsize
        if not (
            alike and old in self._memory and self._memory[old].strides == self._memory[x].strides
        ):
            return False
        self._memory[x] = self._memory[old]
        return True

    def memory(self, x: Tensor) -> Memory:
        while x.op == "scatter":
            x = self._hosts[x]
        if x.op in ("source", "result"):
            return x.attr
        if x.op == "alias":
            return self._aliases[x]
        if x.op == "reshape":
            return self.memory(x.args[0])._replace(strides=t.row_major(x.shape, x.dtype.itemsize))
        if x not in self._memory:
            self.lay_out(x, range(x.ndim))
        return self._memory[x]

    def view(self, x: Tensor) -> Memory:
        """Where a view of an alias or of a source is."""
        if not x.is_view:
            return self.memory(x)
        (base,) = x.args
        stretched = [t.Walk(0, int(n > 1), axis) for axis, n in enumerate(base.shape)]
        return t.viewed(self.view(base), stretched if x.op == "broadcast" else x.attr, x.ndim)

    def steps(self, load: Tensor) -> dict[int, int]:
        """The bytes that a load moves by for a step along each of the loop's axes."""
        x, walks = load.attr
        steps: Counter[int] = Counter()
        for walk, stride in zip(walks, self.memory(x).strides):
            for axis, step in walk.steps if walk else ():
                steps[axis] += step * stride
        return steps

    def addressed(self, formulas: Iterable[Tensor], cells: list[Cell]) -> dict[Tensor, Tensor]:
        """Each part of `formulas` with addresses in its loads. Adds what they use to `cells`."""
        new: dict[Tensor, Tensor] = {}
        for x in t.in_order(formulas):
            attr = self._address(x, cells) if x.op == "load" else x.attr
            new[x] = Tensor(x.op, [new[arg] for arg in x.args], (), x.dtype, attr)
        return new

    def _address(self, load: Tensor, cells: list[Cell]) -> Address:
        x, walks = load.attr
        cell, strides, offset, shift = self.memory(x)
        if cell not in cells:
            cells.append(cell)
        offset += sum(walk.start * stride for walk, stride in zip(walks, strides) if walk)
        factors = [stride for walk, stride in zip(walks, strides) if walk is None] + [shift]
        steps = tuple(sorted(item for item in self.steps(load).items() if item[1]))
        return Address(cells.index(cell), offset, steps, tuple(factors[: len(load.args)]))


def pack(used: Sequence[Iterable[Cell]]) -> tuple[dict[Cell, int], int]:
    """Offsets in the arena, and its size. Cells share a place if their lives don't overlap.

    `used` lists the cells of each entry in turn.
    """
    stages = [[cell for cell in cells if cell.size] for cells in used]
    last = {cell: i for i, cells in enumerate(stages) for cell in cells}
    extents: dict[Cell, tuple[int, int]] = {}
    live: list[tuple[int, int]] = []  # in order
    for i, cells in enumerate(stages):
        for cell in (cell for cell in cells if cell not in extents):
            offset, size = 0, -(-cell.size // ALIGNMENT) * ALIGNMENT
            for start, stop in live:
                if offset + size <= start:
                    break
                offset = stop
            extents[cell] = offset, offset + size
            insort(live, extents[cell])
        for cell in {cell for cell in cells if last[cell] == i}:
            del live[bisect_left(live, extents[cell])]
    offsets = {cell: start for cell, (start, _) in extents.items()}
    return offsets, max((stop for _, stop in extents.values()), default=0)
