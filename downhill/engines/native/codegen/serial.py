"""The assembly of a whole loop whose state is in registers."""

from __future__ import annotations

from collections.abc import Iterable

from .. import tensor as t
from ..planning.registers import SerialKernel
from ..tensor import INDEX, Tensor
from .assembly import Function, Integer, Value
from .formulas import Point


def write_serial(kernel: SerialKernel) -> Function:
    f, body = Function(len(kernel.cells)), kernel.body
    point = Point(f)

    def compute(roots: Iterable[Tensor]) -> None:
        for x in t.in_order(roots):
            if x not in point.values:
                point.compute(x)

    def store(pairs: list[tuple[Tensor, Tensor]]) -> None:
        for place, value in pairs:
            compute([*place.args, value])
            point.store(place, point.values[value])

    def step(i: Integer, carried: list[Value]) -> list[Value]:
        position = Value(str(f.linear(first, (i, kernel.step))), INDEX, 1)
        point.values.update(zip(body.registers, [position, *carried]))
        compute(body.following)
        store(body.stores)
        return [point.values[x] for x in body.following]

    def run() -> None:
        f.loop(0, count, step, [point.values[x] for x in body.initial])
        store(body.at_the_end)

    changing = set(body.registers)
    order = t.in_order([*body.following, *(value for _, value in body.stores)])
    changing.update(x for x in order if changing.intersection(x.args))
    compute([*body.initial, *(x for x in order if x not in changing)])
    first, stop = (f.load(pointer, INDEX).name for pointer in f.pointers[:2])
    count = f.linear(0, (stop, kernel.step), (first, -kernel.step))
    f.if_less(0, count, run)
    return f
