"""Loops over a few scalars, as one kernel that keeps its state in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import tensor as t
from ..kinds import Kind
from ..rebuilding import Elements, rebuilt, substitute
from ..tensor import INDEX, Cell, Tensor
from .statements import Formulas
from .storage import Storage

_MOST_ELEMENTS, _MOST_INSTRUCTIONS = 600, 700


class Registers(NamedTuple):
    """Formulas of scalars. The loop's position is the first register, and the others carry."""

    registers: list[Tensor]
    initial: list[Tensor]
    following: list[Tensor]
    stores: list[tuple[Tensor, Tensor]]  # at each step, a load and the value to put there
    at_the_end: list[tuple[Tensor, Tensor]]


@dataclass(eq=False)
class SerialKernel:
    """The first two cells hold the first position, and the one to stop at."""

    cells: list[Cell]
    step: int
    body: Registers
    parts: int = 1

    def __str__(self) -> str:
        work = len(t.in_order([*self.body.following, *(x for _, x in self.body.stores)]))
        return f"whole loop in {len(self.body.initial)} registers: {work} operations"


def in_registers(
    position: Tensor,
    starts: dict[Tensor, Tensor],
    following: dict[Tensor, Tensor],
    outputs: dict[Tensor, Tensor],
    written_back: Sequence[Tensor],
) -> Registers | None:
    """`starts` and `following` are by carried value. None if the body is too large or not plain."""
    roots = [*following.values(), *outputs.values()]

    def is_in_memory(x: Tensor) -> bool:
        while x.is_view:
            x = x.args[0]
        return x.kind is Kind.PLACED and x not in starts and x is not position

    order = [x for x in t.in_order(roots) if not is_in_memory(x)]
    size = sum(x.size * (x.args[0].shape[2] if x.op == "dot" else 1) for x in order)
    if size > _MOST_ELEMENTS or any(x.kind is Kind.ABSTRACT for x in order):
        return None
    elements, formulas = Elements(is_in_memory), Formulas(set(), {})

    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [element for x in tensors for element in elements.of(x).flat]

    initial, homes, places = (flat([*xs]) for xs in (starts.values(), written_back, outputs))
    registers = [Tensor("register", (), (), INDEX, 0)]
    for carry in starts:
        held = elements.of(carry).copy()
        for i in range(carry.size):
            held.flat[i] = Tensor("register", (), (), carry.dtype, len(registers))
            registers.append(held.flat[i])
        elements.known[carry] = held
    news, values = flat([following[carry] for carry in starts]), flat([*outputs.values()])
    finals = flat([following[carry] for carry in written_back])
    # A lookup in a carried value, or a scatter by index, needs memory.
    order = t.in_order([*news, *values])
    if any(x.kind is Kind.STORED or x in starts for x in order):
        return None

    if not any(x.op in ("maximum", "minimum", "where") for x in order):
        contracted = _contracted([*news, *values, *finals])
        news, values, finals = ([contracted[x] for x in xs] for xs in (news, values, finals))
    moved = {position: registers[0]}

    def read(scalars: list[Tensor]) -> list[Tensor]:
        scalars = substitute(scalars, moved)
        for x in t.in_order(scalars):  # in order, so that no recursion is deep
            if not x.ndim:
                formulas.read(x, ())
        return [formulas.read(x, ()) for x in scalars]

    stores, ends = list(zip(read(places), read(values))), list(zip(read(homes), read(finals)))
    if len(t.in_order(read([*news, *values]))) > _MOST_INSTRUCTIONS:
        return None
    return Registers(registers, read(initial), read(news), stores, ends)


def _contracted(roots: list[Tensor]) -> dict[Tensor, Tensor]:
    """Each product that only a sum uses joins it in one instruction, which shortens the wait.

    That changes the last bit, so it isn't done where a gradient may test values for equality.
    """
    order = t.in_order(roots)
    users = t.count_uses(set(roots), order)
    new: dict[Tensor, Tensor] = {}
    for x in order:
        new[x] = rebuilt(x, [new[arg] for arg in x.args])
        if x.op in ("add", "subtract") and x.dtype.kind == "f":
            for i in (
                i for i, arg in enumerate(x.args) if arg.op == "multiply" and users[arg] == 1
            ):
                (a, b), other = (new[arg] for arg in x.args[i].args), new[x.args[1 - i]]
                if x.op == "subtract":
                    a, other = (-a, other) if i else (a, -other)
                new[x] = t.apply("fma", a, b, other)
    return new


def plan_serial(cells: list[Cell], step: int, body: Registers, storage: Storage) -> SerialKernel:
    pairs = [x for pair in (*body.stores, *body.at_the_end) for x in pair]
    new = storage.addressed([*body.registers, *body.initial, *body.following, *pairs], cells)
    registers, initial, following = ([new[x] for x in xs] for xs in body[:3])
    stores, ends = ([(new[a], new[b]) for a, b in xs] for xs in (body.stores, body.at_the_end))
    return SerialKernel(cells, step, Registers(registers, initial, following, stores, ends))
