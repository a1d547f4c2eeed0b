"""Putting statements in order, and into as few loops as is safe.

A step first computes its outputs, then may halt, and only after that changes any state.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod
from typing import Union

from .. import tensor as t
from ..tensor import Cell, Tensor
from .statements import PRODUCTS, WIDE, Formulas, Statement, choose_stored

_MOST_STATEMENTS = 24
_CACHED = 32768  # elements


@dataclass(eq=False)
class LoopNest:
    """Statements that run in one loop nest. One that `scatters` is alone, and in order."""

    statements: list[Statement]
    scatters: bool = False

    @property
    def shape(self) -> t.Shape:
        return self.statements[0].loop

    @property
    def reduced(self) -> tuple[int, ...]:
        return max(statement.reduced for statement in self.statements)

    def welcomes(self, new: Statement) -> bool:
        if self.scatters or new.loop != self.shape or len(self.statements) >= _MOST_STATEMENTS:
            return False
        return not new.reduced or self.reduced in ((), new.reduced)


@dataclass(eq=False)
class Product:
    """A ``dot`` or a ``contraction``. Its operands are loads, in a loop over their own axes."""

    result: Tensor
    operands: list[Tensor]
    target: Tensor


@dataclass(eq=False)
class Halt:
    """The end of the run, if `flag` is set."""

    flag: Tensor


Stage = Union[LoopNest, Product, Halt, Tensor]  # a tensor is a block


def reads_of(stage: Stage) -> list[Tensor]:
    if isinstance(stage, LoopNest):
        return [x for statement in stage.statements for x in statement.reads]
    if isinstance(stage, Product):
        return [load.attr[0] for load in stage.operands]
    if isinstance(stage, Halt):
        return [stage.flag]
    return [x for x, place in zip(stage.args, stage.attr.places) if place.op == "alias"]


@dataclass
class Schedule:
    stages: list[Stage] = field(default_factory=list)
    #: Tensors that live in another's memory: a scatter in its base's, a reshape in its argument's.
    hosts: dict[Tensor, Tensor] = field(default_factory=dict)
    #: Tensors that are computed where an output wants them, each with a source for that place.
    homes: dict[Tensor, Tensor] = field(default_factory=dict)


def schedule(
    outputs: dict[Tensor, Tensor], halts: list[Tensor], updates: dict[Tensor, Tensor]
) -> Schedule:
    """`outputs` and `updates` map sources to what is written to them. `halts` are booleans."""
    return _Scheduler(outputs, halts, updates).result


def _copy(x: Tensor) -> Tensor:
    return Tensor("copy", (x,), x.shape, x.dtype)


def _with_copies(roots: list[Tensor]) -> list[Tensor]:
    """Give each operation that takes over its argument's memory its own, and spell out joins."""
    order = t.in_order(roots)
    users = t.count_uses(roots, order)
    new: dict[Tensor, Tensor] = {}
    for x in order:
        args = [new[arg] for arg in x.args]
        if x.op in ("scatter", "reshape"):
            base = x.args[0]
            if x.op == "reshape":
                is_new = base.op == "dot" or (base.is_elementwise and not base.is_view)
                # A stack of products is seldom better turned, however narrow it is.
                is_stack = base.op == "dot" and base.shape[0] > 2 and base.shape[-1] >= WIDE // 2
                in_place = is_stack or (is_new and base.shape[-1] >= WIDE)
            else:
                in_place = base.op in ("scatter", "empty", "join") and users[base] == 1
            if not in_place:
                args[0] = Tensor("copy", args[:1], base.shape, base.dtype, object())
        new[x] = x.with_args(args) if args else x
        if x.op == "join":  # these scatters never meet, so they may run in any order
            joined = t.empty(x.shape, x.dtype)
            for start, piece in t.pieces(new[x]):
                joined = t.scatter("join", joined, piece, t.walks_from(x.ndim, x.attr, start))
            new[x] = joined
    return [new[root] for root in roots]


class _Scheduler:
    def __init__(
        self, outputs: dict[Tensor, Tensor], halts: list[Tensor], updates: dict[Tensor, Tensor]
    ) -> None:
        self.result = Schedule()
        self.stages = self.result.stages
        self.made_in: dict[Tensor, int] = {}
        self.partial: set[Tensor] = set()  # not complete until their stage has ended
        #: For each array, the first stage that may overwrite it.
        self.free_from: dict[Cell, int] = {}
        #: The loops that read or write each tensor. Those with no axes are also under None.
        self.touching: defaultdict[Tensor | None, set[int]] = defaultdict(set)
        self.barrier = 0  # no stage before this one takes further statements

        # New values go through copies, so that all are computed before any is written. Where that
        # is needless, the copy ends up in the same loop as the write and is never stored.
        updates = {old: new for old, new in updates.items() if new is not old and new.size}
        in_place = {old: x for old, x in updates.items() if x.op == "scatter" and x.args[0] is old}
        needed = {old: new.args[1:] if old in in_place else (new,) for old, new in updates.items()}
        roots = [*outputs.values(), *map(_copy, halts)]
        count = len(roots)
        roots += [_copy(x) for xs in needed.values() for x in xs]
        roots = _with_copies(roots)
        self.stored = choose_stored(roots)
        self.formulas = Formulas(self.stored, self.result.homes)
        results, news = roots[:count], roots[count:]

        # A block reads its arguments where they are, and can't follow a place that moves.
        fixed = {t.whole(arg) for x in self.stored if x.op == "block" for arg in x.args}
        fixed.update([x.args[0] for x in fixed if x.op == "reshape"])
        pairs = zip(outputs, results)
        copied = [(to, x) for to, x in pairs if t.whole(x) in fixed or not self._settle(to, x)]
        self._define(results)
        for target, x in copied:
            self._place(self.formulas.assignment(target, x))
        for flag in results[len(outputs) :]:
            self._append(Halt(flag))
        order = [x for x in t.in_order(news) if x in self.stored]
        # The last layer's products first, after which its activations are spent.
        self._define([x for x in t.in_order(reversed(news)) if x.op in PRODUCTS])
        self._define([x for x in order if not x.is_elementwise and x.op != "gather"])
        # A block's reads aren't noted, so nothing is written until the last one has run.
        blocks = (i + 1 for i, stage in enumerate(self.stages) if isinstance(stage, Tensor))
        self.barrier = len(self.stages) if halts else max(blocks, default=0)
        self._define(sorted(order, key=lambda x: x.size))  # scalars before the loops that use them

        copies = iter(news)
        for old, new in updates.items():
            args = [next(copies) for _ in needed[old]]
            if old in in_place:
                self._append(
                    LoopNest([self.formulas.scattering(old, new.with_args([old, *args]))], True)
                )
            else:
                self._place(
                    self.formulas.assignment(old, args[0]), self.free_from.get(old.attr.cell, 0)
                )

    def _settle(self, target: Tensor, x: Tensor) -> bool:
        """Have `x` computed in `target`, if it is stored anyway and may as well be row-major."""
        x = t.whole(x)
        chain = [x]
        while chain[-1].op == "scatter":
            chain.append(chain[-1].args[0])
        is_new = chain[-1].op in ("empty", "dot") or chain[-1].is_elementwise
        if not (is_new and x in self.stored and x.shape and x.shape[-1] >= WIDE):
            return False
        home = t.reshaped_source(target, x.shape)
        if not home or x.op == "copy" or not self.result.homes.keys().isdisjoint(chain):
            return False
        self.result.homes.update(dict.fromkeys(chain, home))
        return True

    def _define(self, roots: list[Tensor]) -> None:
        for x in t.in_order(roots, lambda x: () if x in self.made_in else x.args):
            if x in self.stored and x not in self.made_in:
                self.made_in[x] = self._stage_for(x)
                if x.op in ("reduce", "reshape"):
                    self.partial.add(x)

    def _stage_for(self, x: Tensor) -> int:
        if x.op in ("scatter", "reshape"):
            self.result.hosts[x] = x.args[0]
        if x.op == "empty":
            return -1
        if x.op in ("reshape", "result"):
            return self.made_in[x.args[0]]
        if x.op == "scatter" and x.attr[0] == "join":
            self.partial.add(x)
            return max(self.made_in[x.args[0]], self._place(self.formulas.scattering(x, x)))
        if x.op == "scatter":
            return self._append(LoopNest([self.formulas.scattering(x, x)], scatters=True))
        if x.op == "block":
            for arg, place in zip(x.args, x.attr.places):
                if place.op != "alias":
                    self._place(self.formulas.assignment(place, arg))
            return self._append(x)
        if x.op in PRODUCTS:
            position = tuple(t.walks_from(x.ndim, 0, 0))
            operands = [self.formulas.read(arg, position) for arg in x.args]
            return self._append(Product(x, operands, self.formulas.load(x, position)))
        return self._place(self.formulas.definition(x))

    def _place(self, statement: Statement, earliest: int = 0) -> int:
        """Add `statement` to the first loop that it can join, or else to a new one."""
        earliest = max(earliest, self.barrier)
        for x, aligned in statement.reads.items():
            if x in self.made_in:
                earliest = max(earliest, self.made_in[x] + (not aligned or x in self.partial))
        # Sharing a loop pays if it saves reading a whole array, or if there is no loop to run.
        shared: list = [x for x in statement.reads if x.size >= prod(statement.loop)]
        loops = {i for x in (shared if statement.loop else [None]) for i in self.touching[x]}
        if statement.loop and statement.loop[-1] >= WIDE and prod(statement.loop) <= _CACHED:
            loops.add(len(self.stages) - 1)  # it may compute the same, and threads meet less often
        for index in sorted(i for i in loops if i >= earliest):
            stage = self.stages[index]
            if isinstance(stage, LoopNest) and stage.welcomes(statement):
                stage.statements.append(statement)
                self._note_statement(index, statement)
                return index
        if not statement.loop:
            self.touching[None].add(len(self.stages))
        return self._append(LoopNest([statement]))

    def _append(self, stage: Stage) -> int:
        self.stages.append(stage)
        index = len(self.stages) - 1
        if isinstance(stage, LoopNest):
            self._note_statement(index, stage.statements[0])
        elif isinstance(stage, Product):
            self._note_reads(index, {load.attr[0]: False for load in stage.operands})
        return index

    def _note_statement(self, index: int, statement: Statement) -> None:
        self._note_reads(index, statement.reads)
        for x in (statement.tensor, *statement.reads):
            self.touching[x].add(index)

    def _note_reads(self, index: int, reads: dict[Tensor, bool]) -> None:
        for x, aligned in reads.items():
            if x.op == "source":
                cell = x.attr.cell
                self.free_from[cell] = max(self.free_from.get(cell, 0), index + (not aligned))
