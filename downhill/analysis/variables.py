"""What a graph does with its shared variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import graph
from ..graph import Variable

_NO_GRADIENT = frozenset(
    [
        "ZeroGrad",
        "DisconnectedGrad",
        "ConsiderConstant",
        "Floor",
        "Ceil",
        "Trunc",
        "Sgn",
        "Sign",
        "RoundHalfToEven",
        "RoundHalfAwayFromZero",
        "IntDiv",
    ]
)


def reached_by_gradient(loss: Variable) -> set[Variable]:
    """The variables that have a path to `loss` on which nothing sets the gradient to zero."""
    library, reached = graph.library_of(loss), {loss}
    for node in reversed(graph.nodes([loss])):
        name = library.operation(node)
        carries = any(x in reached and _is_inexact(x) for x in node.outputs)
        # A draw's gradient is undefined, and not zero, which deserves an error of its own.
        if (carries and name not in _NO_GRADIENT) or library.draw(node):
            reached.update(node.inputs[name in ("Second", "Switch") :])
    return reached


def only_in_float_arithmetic(loss: Variable, variables: Sequence[Variable]) -> list[Variable]:
    """Those of `variables` that `loss` uses as it would a float: never to count, index or test."""
    library = graph.library_of(loss)
    made_of = {variable: {variable} for variable in variables}
    in_floats, in_others = set(), set()
    for node in graph.nodes([loss]) if variables else ():
        used = {variable for x in node.inputs for variable in made_of.get(x, ())}
        name = library.operation(node)
        elementwise = type(node.op).__name__ == "Elemwise" and name not in ("Cast", "Switch")
        if not used or name in ("Shape", "Shape_i"):
            continue
        if (elementwise or name == "Dot") and _is_inexact(node.outputs[0]):
            in_floats |= used
        elif (
            name in ("Add", "Sub", "Mul", "Neg", "Pow", "Sqr", "Abs", "Dot", "DimShuffle", "Sum")
            or "Subtensor" in name
            and not any(x in made_of for x in node.inputs[1:])
        ):
            made_of[node.outputs[0]] = used
        else:
            in_others |= used
    in_floats |= made_of.get(loss, set())
    return [variable for variable in variables if variable in in_floats - in_others]


def same_graph(
    old: Sequence[Variable], new: Sequence[Variable], twins: Mapping[Variable, Variable]
) -> bool:
    """Whether `new` computes what `old` does, with each key of `twins` standing for its value."""
    pending, seen = list(zip(old, new)), set()
    while pending:
        pair = a, b = pending.pop()
        if a is twins.get(b, b) or pair in seen:
            continue
        seen.add(pair)
        if a.owner and b.owner:
            alike = a.owner.op == b.owner.op and len(a.owner.inputs) == len(b.owner.inputs)
            if not (alike and a.index == b.index):
                return False
            pending += zip(a.owner.inputs, b.owner.inputs)
        elif not (hasattr(a, "data") and hasattr(b, "data") and a.equals(b)):
            return False
    return len(old) == len(new)


def _is_inexact(variable: Variable) -> bool:
    return str(getattr(variable.type, "dtype", "float")).startswith(("float", "complex"))
