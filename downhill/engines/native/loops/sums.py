"""Sums over a loop's steps, such as a weight's gradient, taken after the loop."""

from __future__ import annotations

from collections.abc import Callable

from .. import tensor as t
from ..rebuilding import rebuilt
from ..tensor import Tensor
from .stacking import later


def increment(carry: Tensor, following: Tensor, uses: Callable[[Tensor], bool]) -> Tensor | None:
    """What a step adds to `carry`, if that is all it does. `uses` tells what depends on `carry`."""
    path = [following]
    while (x := path[-1]) is not carry:
        using = [i for i, arg in enumerate(x.args) if uses(arg)]
        first_only = x.op == "subtract" or (x.op == "scatter" and x.attr[0] == "add")
        if len(using) != 1 or not (x.op == "add" or (first_only and using == [0])):
            return None
        path.append(x.args[using[0]])
    rest = t.fill(0, carry.dtype, carry.shape)
    for x, inner in reversed(list(zip(path, path[1:]))):
        rest = rebuilt(x, [rest if arg is inner else arg for arg in x.args])
    return rest


def total(x: Tensor, varies: Callable[[Tensor], bool], at_each_step: Callable) -> Tensor:
    """The sum of `x` over the steps, with no array that holds every step's product or scatter.

    `at_each_step` stacks a value, with zeros for steps that don't run.
    """

    def summed_args(y: Tensor) -> tuple[Tensor, ...]:
        """The arguments that `y` is linear in, if it is cheaper to sum those."""
        if not varies(y):
            return ()
        if y.op in ("add", "subtract", "negative", "reshape", "join"):
            return y.args
        if y.op == "scatter" and y.attr[0] == "add":
            return y.args[:1] if any(map(varies, y.args[2:])) else y.args[:2]
        return y.args if y.is_view and y.args[0].size <= y.size else ()

    sums: dict[Tensor, Tensor] = {}
    for y in t.in_order([x], summed_args):
        linear = summed_args(y)
        if y.value == 0:
            sums[y] = y
        elif y.op == "scatter" and len(linear) == 1:
            values, *indices = map(at_each_step, y.args[1:])
            sums[y] = t.scatter("add", sums[y.args[0]], values, later(y.attr[1]), indices)
        elif linear:
            sums[y] = rebuilt(y, [*map(sums.__getitem__, linear), *y.args[len(linear) :]])
        elif factors := _factors(y):
            a, b = (at_each_step(factor) for factor in factors)
            a, b = (t.reshape(z, (1, z.shape[0] * z.shape[1], z.shape[2])) for z in (a, b))
            sums[y] = t.reshape(t.dot(t.transpose(a, [0, 2, 1]), b), y.shape)
        else:
            sums[y] = t.reshape(t.reduce("add", at_each_step(y), [0]), y.shape)
    return sums[x]


def _factors(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Matrices such that `x` is the transpose of the first times the second."""
    if x.op == "dot" and x.shape[0] == 1:
        return t.transpose(x.args[0], [2, 1]), t.transpose(x.args[1], [1, 2])
    if x.op == "multiply" and x.ndim == 2 and 1 not in x.shape:
        column, row = sorted(x.args, key=lambda arg: arg.shape[1])
        if column.shape[1] == row.shape[0] == 1:
            return t.transpose(column, [1, 0]), row
    return None
