"""`ifelse`, and the factorizations that it lets run in Python on an occasional step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .... import graph
from ....graph import Library, Variable
from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor
from .context import Context, Values, as_tensor

_FACTORIZATIONS = ("Eigh", "QR", "QRFull", "SVD", "Cholesky")


def only_in_branches(library: Library, nodes: list[Any], outputs: Sequence[Variable]) -> set[Any]:
    """The nodes that only an `ifelse` with a factorization in its first branch needs."""
    if not any(library.operation(node) == "IfElse" for node in nodes):
        return set()
    needed = {output.owner for output in outputs}
    for node in reversed(nodes):
        if node in needed:
            first = (
                node.inputs[1 : 1 + len(node.outputs)]
                if library.operation(node) == "IfElse"
                else []
            )
            rest = [node.inputs[0], *node.inputs[1 + len(first) :]] if first else node.inputs
            needed.update(x.owner for x in rest)
    optional = {node for node in nodes if node not in needed}
    return optional if any(_core_name(node) in _FACTORIZATIONS for node in optional) else set()


def choose(
    context: Context, node: Any, postponed: set[Any], value: Any, values: Values
) -> list[Tensor]:
    """An `ifelse`. Both branches are computed, unless the first is postponed: then it is run in
    Python, on the steps that take it."""
    condition = as_tensor(value(node.inputs[0]), bool)
    count = len(node.outputs)
    results = []
    for first, second in zip(node.inputs[1 : 1 + count], node.inputs[1 + count :]):
        otherwise = as_tensor(value(second))
        if first.owner in postponed:
            branch = graph.nodes([first], values)
            given = [x for n in branch for x in n.inputs if x.owner not in postponed]
            fixed = {x: value(x) for x in given if not isinstance(value(x), Tensor)}
            varying = [x for x in dict.fromkeys(given) if x not in fixed]
            function = partial(_perform, context.library, branch, fixed, varying, first)
            args = [condition, *map(value, varying)]
            chosen = Tensor("host", args, otherwise.shape, otherwise.dtype, function)
        else:
            chosen = as_tensor(value(first))
        if chosen.shape != otherwise.shape:
            raise Unsupported("an ifelse whose branches differ in shape")
        results.append(t.where(condition, chosen, otherwise))
    return results


def _perform(
    library: Library,
    nodes: list[Any],
    fixed: Values,
    inputs: list[Variable],
    output: Variable,
    *arrays: np.ndarray,
) -> np.ndarray:
    values = {**fixed, **dict(zip(inputs, arrays))}
    for node in nodes:
        args = [values[x] for x in node.inputs]
        values.update(zip(node.outputs, _in_numpy(node, args) or library.perform(node, args)))
    return values[output]


def _in_numpy(node: Any, args: list[np.ndarray]) -> Sequence[np.ndarray] | None:
    """PyTensor would import SciPy for these, which takes as long as compiling the step."""
    name, op = _core_name(node), getattr(node.op, "core_op", node.op)
    if len(args) == 1 and args[0].dtype.kind == "f" and len(node.outputs) == 2:
        if name == "QR" and op.mode == "full":
            return np.linalg.qr(args[0], "complete")
        if name == "Eigh" and getattr(op, "lower", False):
            return np.linalg.eigh(args[0])
    return None


def _core_name(node: Any) -> str:
    return type(getattr(node.op, "core_op", node.op)).__name__
