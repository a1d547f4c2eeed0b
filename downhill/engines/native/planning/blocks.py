"""Turning loops and calls into blocks, which have buffers of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import tensor as t
from ..calls import PythonCall, results_of
from ..kinds import LOOP_RESULTS, Kind
from ..loops import Loop, row_at
from ..rebuilding import rebuilt, substitute
from ..tensor import BOOL, INDEX, Cell, Memory, Tensor
from .machine import ALIGNMENT
from .registers import Registers, in_registers


class Repeat(NamedTuple):
    """Until `position`, moved by `step` each time, reaches `stop`: write `outputs` and `updates`.

    Those map sources to values, as for a whole step.
    """

    position: Tensor
    stop: Tensor
    step: int
    outputs: dict[Tensor, Tensor]
    updates: dict[Tensor, Tensor]


class Serial(NamedTuple):
    """The same, for a body so small that one kernel runs the whole loop."""

    position: Tensor
    stop: Tensor
    step: int
    body: Registers


@dataclass(eq=False)
class Block:
    """Before its `work`, each argument is copied to its place, or is read there as an alias.

    `operands` are what a call or a routine is given. `buffers` must last throughout.
    """

    work: Any = None
    args: list[Tensor] = field(default_factory=list)
    places: list[Tensor] = field(default_factory=list)
    operands: list[Tensor] = field(default_factory=list)
    buffers: list[Cell] = field(default_factory=list)

    def buffer(self, shape: t.Shape, dtype: Any, padded: bool = False) -> Tensor:
        """A source. If `padded`, long rows are aligned, and spread over the sets of the cache."""
        strides = t.row_major(shape, np.dtype(dtype).itemsize)
        if padded and shape[-2] > 1 and strides[-2] > 2 * ALIGNMENT:
            row = (-(-strides[-2] // ALIGNMENT) | 1) * ALIGNMENT
            strides = (*t.row_major(shape[:-1], row), strides[-1])
        size = shape[0] * strides[0] if shape else np.dtype(dtype).itemsize
        self.buffers.append(Cell(size=max(1, size)))
        return t.source(Memory(self.buffers[-1], strides), shape, dtype)

    def put(self, place: Tensor, value: Tensor) -> Tensor:
        if value.size and value.op != "empty":
            self.args.append(value)
            self.places.append(place)
        return place

    def refer(self, x: Tensor, may_move: bool = True) -> Tensor:
        """`x` as the work can read it: the same views, of an alias for what they show."""
        if x.is_view:
            return x.with_args([self.refer(x.args[0], may_move)])
        if not may_move and (x.op in ("fill", "iota") or (x.op == "source" and x.args)):
            x = Tensor("copy", (x,), x.shape, x.dtype)
        if x.kind is Kind.PLACED or x.op in ("fill", "iota", "empty"):
            return x
        if x not in self.args or self.places[self.args.index(x)].op != "alias":
            self.args.insert(0, x)
            self.places.insert(0, Tensor("alias", (), x.shape, x.dtype, object()))
        return self.places[self.args.index(x)]

    def result(self, buffer: Tensor) -> Tensor:
        node = Tensor("block", self.args, (), BOOL, self)
        return Tensor("result", (node,), buffer.shape, buffer.dtype, buffer.attr)


def with_blocks(roots: Sequence[Tensor]) -> list[Tensor]:
    """`roots` with blocks for the calls and the outermost loops. A body keeps its inner loops."""
    wanted: defaultdict[Loop, list[Tensor]] = defaultdict(list)
    for x in t.in_order(roots):
        if x.op in LOOP_RESULTS and not x.loops:
            wanted[x.attr].append(x)

    def args_of(x: Tensor) -> Sequence[Tensor]:
        if x.op in LOOP_RESULTS and not x.loops:
            return [arg for other in wanted[x.attr] for arg in other.args]
        return x.args

    new: dict[Tensor, Tensor] = {}
    outputs: dict[Tensor, list[Tensor]] = {}
    for x in t.in_order(roots, args_of):
        if x.loops or x in new:
            continue
        if x.op in LOOP_RESULTS:
            new.update(_loop_results(x.attr, wanted[x.attr], new))
        elif x.op == "call":
            outputs[x] = _call_outputs(x, [new[arg] for arg in x.args])
        elif x.op == "output":
            new[x] = outputs[x.args[0]][x.attr]
        else:
            new[x] = rebuilt(x, [new[arg] for arg in x.args])
    return [new[root] for root in roots]


def _call_outputs(node: Tensor, args: list[Tensor]) -> list[Tensor]:
    block = Block(node.attr)
    if isinstance(node.attr, PythonCall):
        given = [block.put(block.buffer(x.shape, x.dtype), x) for x in args]
        written = [block.buffer(*form) for form in results_of(node)]
    else:
        count = node.attr.read_only
        written = [block.put(block.buffer(x.shape, x.dtype, True), x) for x in args[count:]]
        given = [block.refer(x, may_move=False) for x in args[:count]]
    block.operands = [*given, *written]
    return [block.result(x) if x.size else t.fill(0, x.dtype, x.shape) for x in written]


def _loop_results(
    loop: Loop, results: list[Tensor], outer: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    block = Block()
    count, _, *until = results[0].args[1].args
    recurrences = {r.args[0]: r.args[1:] for x in results for r in x.args[2:]}
    recurrences = {carry: pair for carry, pair in recurrences.items() if carry.size}
    count = outer[count]
    first, last = (count - 1, t.fill(-1, INDEX)) if loop.backward else (t.fill(0, INDEX), count)
    position, stop = (block.put(block.buffer((), INDEX), x) for x in (first, last))

    def row(buffer: Tensor, offset: int, moves: bool = True) -> Tensor:
        step, *strides = buffer.attr.strides
        memory = Memory(buffer.attr.cell, tuple(strides), offset * step, step * moves)
        return t.source(memory, buffer.shape[1:], buffer.dtype, position if moves else None)

    # A carried value lives in its history, if that is wanted, and otherwise in a buffer.
    kept = {x.args[0] for x in results if x.op == "history"}
    ahead = int(not loop.backward)
    homes, inside, start, writes = {}, {loop.position: position}, {}, {}
    for carry, (initial, following) in recurrences.items():
        if carry in kept:
            homes[carry] = home = block.buffer((loop.length + 1, *carry.shape), carry.dtype)
            start[carry] = row(home, loop.length * loop.backward, moves=False)
            inside[carry], writes[row(home, ahead)] = row(home, 1 - ahead), following
        else:
            homes[carry] = inside[carry] = start[carry] = block.buffer(carry.shape, carry.dtype)
        block.put(start[carry], outer[initial])
    traces = {x: block.buffer(x.shape, x.dtype) for x in results if x.op == "trace" and x.size}
    writes.update({row(buffer, 0): x.args[0] for x, buffer in traces.items()})

    def rewrite(x: Tensor) -> Tensor:
        return row_at(*x.args) if x.op == "row" and not x.loops else x

    roots = [*writes.values(), *(following for _, following in recurrences.values()), *until]
    for x in t.in_order(roots, lambda x: x.args if x.loops else ()):
        if not x.loops:
            inside[x] = block.refer(outer[x])
        elif not x.size:
            inside[x] = t.fill(0, x.dtype, x.shape)
    body = dict(zip(roots, substitute(roots, inside, rewrite)))
    outputs = {place: body[x] for place, x in writes.items()}
    nexts = {inside[c]: body[x] for c, (_, x) in recurrences.items()}
    updates = {inside[c]: nexts[inside[c]] for c in recurrences if c not in kept}
    for condition in until:
        updates[stop] = t.where(body[condition], position + 1, stop)
    block.work = Repeat(position, stop, -1 if loop.backward else 1, outputs, updates)
    if not until:
        starts = {inside[carry]: start[carry] for carry in recurrences}
        found = in_registers(position, starts, nexts, outputs, list(updates))
        if found is not None:
            block.work = Serial(position, stop, block.work.step, found)

    def value(x: Tensor) -> Tensor:
        if not x.size:
            return t.fill(0, x.dtype, x.shape)
        if x.op in ("steps", "trace"):
            return block.result(traces.get(x, stop))
        home = block.result(homes[x.args[0]])
        if x.op == "history" or x.args[0] not in kept:
            return home
        end = t.fill(0, INDEX) if loop.backward else block.result(stop) if until else count
        return row_at(home, end)

    return {x: value(x) for x in results}
