"""Where tensors live: their layouts, and their places in one arena that is allocated once."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .. import tensor as t
from ..tensor import Cell, Memory, Tensor

ALIGNMENT = 64


class Address(NamedTuple):
    """In bytes from the kernel's `pointer`-th array: `offset`, plus `steps` for each loop axis,
    plus `factors` times the load's arguments."""

    pointer: int
    offset: int
    steps: tuple[tuple[int, int], ...]
    factors: tuple[int, ...]


class Storage:
    def __init__(self, hosts: dict[Tensor, Tensor]) -> None:
        self._hosts = hosts
        self._memory: dict[Tensor, Memory] = {}
        self.sizes: dict[Cell, int] = {}

    def has(self, x: Tensor) -> bool:
        return x.op in ("source", "scatter") or x in self._memory

    def scratch(self, size: int) -> Cell:
        cell = Cell()
        self.sizes[cell] = -(-size // ALIGNMENT) * ALIGNMENT
        return cell

    def lay_out(self, x: Tensor, order: Sequence[int]) -> None:
        """Give `x` memory, with its axes in this order from the outermost."""
        cell = (
            self._memory[x].cell if x in self._memory else self.scratch(x.size * x.dtype.itemsize)
        )
        strides = dict(zip(order, t.row_major([x.shape[axis] for axis in order], x.dtype.itemsize)))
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
        if x.op == "source":
            return x.attr
        if x.op == "reshape":
            return Memory(self.memory(x.args[0]).cell, t.row_major(x.shape, x.dtype.itemsize))
        if x not in self._memory:
            self.lay_out(x, range(x.ndim))
        return self._memory[x]

    def steps(self, load: Tensor) -> dict[int, int]:
        """The bytes that a load moves by for a step along each of the loop's axes."""
        x, walks = load.attr
        steps: Counter[int] = Counter()
        for walk, stride in zip(walks, self.memory(x).strides):
            if walk and walk.axis is not None:
                steps[walk.axis] += walk.step * stride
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

    def pack(self, used: Sequence[Iterable[Cell]]) -> tuple[dict[Cell, int], int]:
        """Offsets in the arena, and its size. Cells share a place if their lives don't overlap.

        `used` lists the cells of each stage in turn.
        """
        stages = [[cell for cell in cells if cell in self.sizes] for cells in used]
        last = {cell: i for i, cells in enumerate(stages) for cell in cells}
        offsets: dict[Cell, int] = {}
        live: list[tuple[int, int]] = []  # the extents in use, in order
        for i, cells in enumerate(stages):
            for cell in (cell for cell in cells if cell not in offsets):
                offset = 0
                for start, stop in live:
                    if offset + self.sizes[cell] <= start:
                        break
                    offset = stop
                offsets[cell] = offset
                insort(live, (offset, offset + self.sizes[cell]))
            for cell in {cell for cell in cells if last[cell] == i}:
                del live[bisect_left(live, (offsets[cell], offsets[cell] + self.sizes[cell]))]
        return offsets, max((offsets[cell] + self.sizes[cell] for cell in offsets), default=0)
