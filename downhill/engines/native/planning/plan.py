"""A step's plan: a flat list of kernels, jumps and returns to Python, and a place for each array.

Making one touches no array and compiles nothing. Print it to see what a step does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Union

from ..calls import PythonCall
from ..kinds import Kind
from ..tensor import Cell, Memory, Tensor, in_order
from .blocks import Block, Repeat, Serial, with_blocks
from .contractions import ContractionKernel, plan_contraction
from .fusion import Halt, LoopNest, Product, reads_of, schedule
from .kernels import LoopKernel, LoopPlanner
from .machine import Machine
from .products import ProductKernel, packed_beforehand, plan_product
from .registers import SerialKernel, plan_serial
from .rewrites import rewrite
from .routines import RoutineKernel, plan_routine
from .storage import Storage, pack

Kernel = Union[LoopKernel, ProductKernel, ContractionKernel, SerialKernel, RoutineKernel]
# Inside a loop or after a shared kernel the threads are awake, and rows that one of them wrote are
# best read by it.
_WORTH_A_THREAD_IN_A_LOOP, _WORTH_A_THREAD_AFTER_SHARING = 1000, 4000


@dataclass(eq=False)
class Pause:
    """A return to Python if the first cell holds true: for a `call`, or with none to halt."""

    cells: list[Cell]
    call: PythonCall | None = None
    operands: Sequence[Tensor] = ()


@dataclass(eq=False)
class Jump:
    """The first two cells hold a loop's position and where it stops. The others must outlast this.

    With `step` 0, jump if the loop has no steps. Otherwise move on, and jump unless it is over.
    """

    cells: list[Cell]
    step: int
    distance: int


Entry = Union[Kernel, Pause, Jump]


@dataclass
class Plan:
    entries: list[Entry]
    offsets: dict[Cell, int]  # in the arena
    size: int

    def __str__(self) -> str:
        return "\n".join([*self.lines(), f"{self.size} bytes"])

    def lines(self) -> Iterator[str]:
        depth = 0
        for entry in self.entries:
            depth -= isinstance(entry, Jump) and entry.step != 0
            yield "  " * depth + _describe(entry)
            depth += isinstance(entry, Jump) and entry.step == 0


def _describe(entry: Entry) -> str:
    if isinstance(entry, Jump):
        return "end" if entry.step else "repeat"
    if isinstance(entry, Pause):
        return f"call {entry.call.name}" if entry.call else "halt if the step has failed"
    return str(entry) + (f", in {entry.parts} parts" if entry.parts > 1 else "")


def plan(
    outputs: dict[Tensor, Tensor], halt: Tensor, updates: dict[Tensor, Tensor], machine: Machine
) -> Plan:
    """`outputs` and `updates` map sources to what is written to them. `halt` is a boolean."""
    entries, _ = _entries(outputs, [halt], updates, machine, {}, None)
    return Plan(entries, *pack([entry.cells for entry in entries]))


def _entries(
    outputs: dict[Tensor, Tensor],
    halts: list[Tensor],
    updates: dict[Tensor, Tensor],
    machine: Machine,
    aliases: dict[Tensor, Memory],
    loop: Block | None,
) -> tuple[list[Entry], list[Entry]]:
    """The entries of a step or of the body of a `loop`, and those to run once before that loop."""
    count = len(outputs)
    roots = with_blocks([*outputs.values(), *halts, *updates.values()])
    updates = dict(zip(updates, roots[count + len(halts) :]))
    results, updates = rewrite(roots[: count + len(halts)], updates, in_loop=loop is not None)
    found = schedule(dict(zip(outputs, results)), results[count:], updates)
    storage = Storage(found, aliases)
    loops = LoopPlanner(found, storage)
    entries: list[Entry] = []
    before: list[Entry] = []
    for stage in found.stages:
        if isinstance(stage, LoopNest):
            awake = entries and getattr(entries[-1], "parts", 1) > 1
            entries += loops.kernels(stage, _after_sharing(machine) if awake else machine)
        elif isinstance(stage, Product) and stage.result.op == "contraction":
            entries += plan_contraction(stage, storage, machine, loops.reading_order(stage.result))
        elif isinstance(stage, Product):
            may_turn = stage.result not in loops.row_major and len(stage.operands) == 2
            kernel = plan_product(stage, storage, machine, may_turn, _constants(stage, loop))
            before += packed_beforehand(kernel)
            entries.append(kernel)
        elif isinstance(stage, Halt):
            entries.append(Pause([storage.memory(stage.flag).cell]))
        else:
            block = stage.attr
            pairs = zip(block.places, stage.args)
            aliases.update({place: storage.memory(x) for place, x in pairs if place.op == "alias"})
            entries += _block_entries(block, storage, machine, aliases)
    return entries, before


def _after_sharing(machine: Machine) -> Machine:
    worth = min(machine.worth_a_thread, _WORTH_A_THREAD_AFTER_SHARING)
    return machine._replace(worth_a_thread=worth)


def _constants(product: Product, loop: Block | None) -> list[bool]:
    """Whether each operand is the same at every step of the `loop`."""
    return [
        loop is not None
        and not load.args
        and (x.op == "alias" or (x.op == "source" and x.attr.cell not in loop.buffers))
        for load, x in zip(product.operands, reads_of(product))
    ]


def _block_entries(
    block: Block, storage: Storage, machine: Machine, aliases: dict[Tensor, Memory]
) -> list[Entry]:
    work = block.work
    if isinstance(work, PythonCall):
        return [Pause(block.buffers, work, block.operands)]
    if not isinstance(work, (Repeat, Serial)):
        return [plan_routine(work, block.operands, storage, machine)]
    control = [work.position.attr.cell, work.stop.attr.cell]
    if isinstance(work, Serial):
        return [plan_serial(control, work.step, work.body, storage)]
    machine = machine._replace(worth_a_thread=_WORTH_A_THREAD_IN_A_LOOP)
    body, before = _entries(work.outputs, [], work.updates, machine, aliases, block)
    # What the body reads from outside, and what it leaves there, is needed at every step.
    read = in_order([*work.outputs.values(), *work.updates.values()])
    outside = [storage.memory(x).cell for x in read if x.kind is Kind.PLACED]
    packed = [cell for entry in before for cell in entry.cells]
    cells = list(dict.fromkeys([*control, *block.buffers, *outside, *packed]))
    start = Jump(cells, 0, len(before) + len(body) + 2)
    return [start, *before, *body, replace(start, step=work.step, distance=-len(body))]
