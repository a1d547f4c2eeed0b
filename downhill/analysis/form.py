"""What kind of function of its parameters a loss is."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .. import graph
from ..graph import Variable
from .variables import same_graph

_LINEAR = "Add Sub Neg Cast Identity Sum DimShuffle Reshape Flatten Join MakeVector SpecifyShape"
_SCALING = "Mul Neg Cast Identity DimShuffle Reshape Flatten SpecifyShape"
_INDEXING = "Subtensor AdvancedSubtensor AdvancedSubtensor1"
_GRADIENT_ONLY = "ZeroGrad DisconnectedGrad ConsiderConstant GradClip GradScale"
_KINKED = "Abs Maximum Minimum Clip Switch Max Min MaxAndArgmax SortOp Pool Sgn Sign Floor Ceil"


class Square(NamedTuple):
    """`output` is `rebuilt(residual)`: the residual's square, times what has no parameter."""

    output: Variable
    residual: Variable
    rebuilt: Callable[[Variable], Variable]


def find_squares(loss: Variable, params: Collection[Variable]) -> list[Square] | None:
    """The squares that `loss` is a weighted sum of, or None if it is anything else."""
    library, trained = graph.library_of(loss), depending_on(loss, params)
    squares, pending, seen = [], [loss], set()
    while pending:
        x = pending.pop()
        if x in seen or x not in trained:
            continue
        seen.add(x)
        if x.owner is None:
            return None
        name, inputs = library.operation(x.owner), x.owner.inputs
        moving = [parent for parent in inputs if parent in trained]
        if square := _as_square(x, trained):
            squares.append(square)
        elif (
            name in _LINEAR.split()
            or (name in ("Mul", "Dot") and len(moving) == 1)
            or (name == "Switch" and inputs[0] not in trained)
            or ((name == "TrueDiv" or name.endswith("Subtensor")) and moving == inputs[:1])
        ):
            pending += moving
        else:
            return None
    return squares


def scaled_sums(loss: Variable, params: Collection[Variable]) -> list[tuple[Variable, Variable]]:
    """For each sum among the loss's terms that has a factor: a count of what it adds up, and the
    inverse of that factor. In a mean the two are equal."""
    library, trained = graph.library_of(loss), depending_on(loss, params)
    pairs = []
    pending: list[tuple[Variable, Any]] = [(loss, None)]
    while pending:
        x, divisor = pending.pop()
        name = library.operation(x.owner) if x.owner else None
        inputs = x.owner.inputs if x.owner else []
        moving = [parent for parent in inputs if parent in trained]
        fixed = [parent for parent in inputs if parent not in trained]
        scales = name == "Mul" and len(moving) == 1 or name == "TrueDiv" and moving == inputs[:1]
        if scales and all(all(parent.broadcastable) for parent in fixed):
            for parent in fixed:
                factor = abs(parent.sum()).astype("float64") if parent.ndim else abs(parent)
                factor = factor if name == "TrueDiv" else 1 / factor.astype("float64")
                divisor = factor if divisor is None else divisor * factor
        elif name in ("Sum", "Dot") and divisor is not None:
            counts = inputs[0].size / x.size, inputs[0].shape[0], 2 * inputs[0].shape[0]
            pairs += [(count, divisor) for count in counts]
        elif name not in ("Add", "Sub", "Neg", "Cast", "Sum"):
            continue
        pending += [(parent, divisor) for parent in moving]
    return pairs


def is_smooth(loss: Variable, params: Collection[Variable]) -> bool:
    """Whether no operation on the parameters has a kink or a jump."""
    library, trained = graph.library_of(loss), depending_on(loss, params)
    for node in graph.nodes([loss]):
        name = library.operation(node)
        inputs = node.inputs[:1] if name == "Switch" else node.inputs
        if name in _KINKED.split() and not trained.isdisjoint(inputs):
            return False
    return True


def absolute_parameters(loss: Variable, params: Collection[Variable]) -> list[Variable]:
    """The absolute values in `loss` of a parameter's own elements, times what has no parameter."""
    library, trained = graph.library_of(loss), depending_on(loss, params)

    def is_own(x: Variable) -> bool:
        while x.owner:
            name, inputs = library.operation(x.owner), x.owner.inputs
            moving = [parent for parent in inputs if parent in trained]
            if len(moving) != 1 or not (
                name in _SCALING.split()
                or ((name == "TrueDiv" or name in _INDEXING.split()) and moving == inputs[:1])
                or (name in ("Add", "Sub") and all(_equals(y, 0) for y in {*inputs} - trained))
            ):
                return False
            (x,) = moving
        return x in trained

    nodes = (node for node in graph.nodes([loss]) if library.operation(node) == "Abs")
    return [node.outputs[0] for node in nodes if is_own(node.inputs[0])]


def alters_gradient(loss: Variable, params: Collection[Variable]) -> bool:
    """Whether its gradient may not be its derivative, as with a straight-through estimator.

    The maximum that is taken out of a softmax doesn't count, since it cancels.
    """
    library, trained = graph.library_of(loss), depending_on(loss, params)
    for node in graph.nodes([loss]):
        if library.operation(node) in _GRADIENT_ONLY.split() and (x := node.inputs[0]) in trained:
            while x.owner and library.operation(x.owner) == "DimShuffle":
                x = x.owner.inputs[0]
            if not (x.owner and library.operation(x.owner) in ("Max", "MaxAndArgmax")):
                return True
    return False


def multiplies_parameters(loss: Variable, params: Collection[Variable]) -> bool:
    """Whether a product joins two different parameters, as a network or a factorization does."""
    library, sources = graph.library_of(loss), {param: {param} for param in params}
    trained = depending_on(loss, params)
    for node in graph.nodes([loss]):
        factors = [sources[x] for x in node.inputs if x in trained]
        # Anything that isn't elementwise or a rearrangement may be a product, as a layer is.
        name, elementwise = library.operation(node), type(node.op).__name__ == "Elemwise"
        is_product = name == "Mul" if elementwise else name not in _LINEAR.split()
        is_product = is_product and not name.endswith("Subtensor")
        if is_product and any(factor != factors[0] for factor in factors):
            return True
        sources.update(dict.fromkeys(node.outputs, set().union(*factors)))
    return False


def depending_on(loss: Variable, params: Collection[Variable]) -> set[Variable]:
    """The variables in `loss` whose values, and not merely shapes, depend on `params`."""
    library, found = graph.library_of(loss), set(params)
    for node in graph.nodes([loss]):
        name = library.operation(node)
        if not name.startswith("Shape") and not found.isdisjoint(node.inputs[name == "Second" :]):
            found.update(node.outputs)
    return found


def _as_square(x: Variable, trained: set[Variable]) -> Square | None:
    node, library = x.owner, graph.library_of(x)
    name, first = library.operation(node), node.inputs[0]
    if name == "Sqr" or (name == "Pow" and _equals(node.inputs[1], 2)):
        if first.owner and library.operation(first.owner) == "Abs":
            first = first.owner.inputs[0]
        return Square(x, first, lambda r: r * r)
    if name == "Dot" and first.ndim == 1 and same_graph([first], node.inputs[1:], {}):
        return Square(x, first, lambda r: (r * r).sum())
    if name != "Mul":
        return None
    factors, fixed = list(node.inputs), []
    while factors:
        fixed += [factor for factor in factors if factor not in trained]
        factors = [factor for factor in factors if factor in trained]
        if len(factors) == 2 and same_graph(factors[:1], factors[1:], {}):
            return Square(x, factors[0], partial(_weighted, fixed))
        product = next(
            (f for f in factors if f.owner and library.operation(f.owner) == "Mul"), None
        )
        if product is None or len(factors) != 2:
            return None
        factors.remove(product)
        factors += product.owner.inputs
    return None


def _weighted(weights: list[Variable], residual: Variable) -> Variable:
    return reduce(mul, weights, residual * residual)


def _equals(x: Any, number: int) -> bool:
    while x.owner and graph.library_of(x).operation(x.owner) in ("DimShuffle", "Cast"):
        x = x.owner.inputs[0]
    return hasattr(x, "data") and bool(np.all(x.data == number))
