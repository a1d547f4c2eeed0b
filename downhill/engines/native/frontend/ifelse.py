"""`ifelse`. A branch that is costly, or may fail, is a loop of one step or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .... import graph
from ....graph import Library, Variable
from ...program import Unsupported
from .. import tensor as t
from ..kinds import Kind
from ..loops import Loop
from ..rebuilding import substitute
from ..tensor import Tensor
from .context import FAILURES, Context
from .plain import NotPlain
from .values import Values, as_tensor

_CHEAP = (Kind.ELEMENTWISE, Kind.COMPUTED)


def only_in_branches(library: Library, nodes: list[Any], outputs: Sequence[Variable]) -> set[Any]:
    """The nodes that only branches of an `ifelse` need."""
    if not any(library.operation(node) == "IfElse" for node in nodes):
        return set()
    needed = {output.owner for output in outputs}
    for node in reversed(nodes):
        if node in needed:
            parents = node.inputs[:1] if library.operation(node) == "IfElse" else node.inputs
            needed.update(x.owner for x in parents)
    return set(nodes) - needed


def choose(context: Context, node: Any, values: Values) -> list[Any]:
    if context.plain_only:
        raise NotPlain
    count = len(node.outputs)
    branches = node.inputs[1 : 1 + count], node.inputs[1 + count :]
    condition = as_tensor(context.walk(context, node.inputs[:1], values)[0], bool)
    condition = t.reshape(condition, ())
    if condition.op != "fill":
        conditions = condition, condition ^ True
        first, second = (_Branch(context, *pair, values) for pair in zip(conditions, branches))
        if first.fits(second):
            return first.over(second.over(None))
    return context.walk(context, branches[not context.known(condition)], values)


class _Branch:
    def __init__(self, context: Context, taken: Tensor, outputs: list, values: Values) -> None:
        self.context, self.taken = context, taken
        self.loop = loop = Loop(1, t.cast(taken, t.INDEX), lazy=True)
        self.inner = context.inside(loop)
        self.given: dict[Tensor, Tensor] = {}
        self.inner.sound = self._inside(context.sound)
        used = [*outputs, *(x for node in graph.nodes(outputs, values) for x in node.inputs)]
        inputs = {x: values[x] for x in used if x in values}
        inputs.update({v: self._inside(x) for v, x in inputs.items() if isinstance(x, Tensor)})
        try:
            self.results: Any = context.walk(self.inner, outputs, inputs)
        except FAILURES:
            self.results = None  # it can't be taken with these shapes

    def _inside(self, x: Tensor) -> Tensor:
        """`x` as a value of the loop's, so that no work on it is done before the loop."""
        sequence = t.with_rank(x, x.ndim + 1)
        row = Tensor("row", (sequence, self.loop.position), x.shape, x.dtype)
        self.given[row] = x
        return x if x.op == "fill" and x.dtype != bool else row

    def fits(self, other: _Branch) -> bool:
        try:
            shapes = [[as_tensor(x).shape for x in b.results or ()] for b in (self, other)]
        except Unsupported:
            return False
        return shapes[0] == shapes[1] != []

    def over(self, otherwise: list[Tensor] | None) -> list[Tensor]:
        """The results if this branch is taken. If it isn't, `otherwise`, or else anything."""
        loop, results = self.loop, list(map(as_tensor, self.results))
        body = t.in_order(results, lambda x: x.args if loop.varies(x) else ())
        work = [
            x for x in body if loop.varies(x) and x not in self.given and x is not loop.position
        ]
        if not self.inner.checks and all(x.kind in _CHEAP for x in work):
            results = substitute(results, dict(self.given), None, loop.varies)
            return [t.where(self.taken, *pair) for pair in zip(results, otherwise or results)]
        otherwise = otherwise or [t.empty(x.shape, x.dtype) for x in results]
        carries = list(map(loop.carry, otherwise))
        loop.close(dict(zip(carries, results)), None, self.inner.checks)
        self.context.leave(self.inner)
        return list(map(loop.final, carries))
