"""Walking a library's graph, and translating each node."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .... import graph
from ....graph import Library, Variable
from ...program import Step, Unsupported
from .. import tensor as t
from ..tensor import Tensor
from .context import Context, as_tensor, is_supported
from .draws import Generator, draw
from .operations import TRANSLATIONS

Values = dict[Variable, Any]
_NEVER_FOLDED = ("AllocEmpty", "MakeSlice", "Shape")
_FILLS = ("Alloc", "Second")
_FACTORIZATIONS = ("Eigh", "QR", "QRFull", "SVD", "Cholesky")


class Translator:
    """Translates one step, for any number of shapes.

    The library simplifies and stabilizes the model's part of the graph, once. The rule's part is
    taken as written, which is quicker and keeps its order of operations.
    """

    def __init__(self, step: Step) -> None:
        self.library = library = step.library
        self.outputs = list(step.outputs)
        self.updates = {v: new for v, new in step.updates.items() if not library.is_generator(v)}
        self.leaves = graph.leaves([*self.outputs, *self.updates, *self.updates.values()])
        self._model = [*step.outputs, *step.estimates]
        self._has_rule = bool(step.estimates)
        self._inputs = set(step.inputs)
        self._simplified: Any = None

    def check_types(self) -> None:
        for leaf in self.leaves:
            if not self.library.is_generator(leaf):
                if not self.library.is_dense(leaf):
                    raise Unsupported(f"{leaf}, which is a {leaf.type}")
                if not is_supported(leaf.dtype):
                    raise Unsupported(f"{leaf}, whose dtype is {leaf.dtype}")

    def translate(
        self, leaves: Values
    ) -> tuple[list[Tensor], list[Tensor], dict[Tensor, Exception]]:
        """The outputs, the new values for `updates`, and the checks, given the leaves' values."""
        if self._simplified is None:
            self._simplify()
        context = Context(self.library)
        used, (inputs, outputs) = self._simplified
        model = _walk(context, outputs, {v: leaves[leaf] for v, leaf in zip(inputs, used)})
        values = {**leaves, **dict(zip(self._model, model))}
        new = _walk(context, list(self.updates.values()), values)
        return (
            [as_tensor(x) for x in model[: len(self.outputs)]],
            list(map(as_tensor, new)),
            context.checks,
        )

    def _simplify(self) -> None:
        boundary = set(self._model)
        for node in graph.nodes([*self._model, *self.updates.values()]):
            if self.library.operation(node) == "Scan":  # don't spend time on a lost cause
                raise Unsupported("scan")
        for new in self.updates.values():
            if not self._has_rule or self._inputs.intersection(graph.leaves([new], boundary)):
                self._model.append(new)
        self._simplified = self.library.simplify(self._model)


def _walk(context: Context, outputs: Sequence[Variable], values: Values) -> list[Any]:
    def value(variable: Variable) -> Any:
        if variable not in values:
            data = variable.data
            values[variable] = np.asarray(data) if isinstance(data, np.generic) else data
        return values[variable]

    library = context.library
    nodes = graph.nodes(outputs, values)
    postponed = _only_in_branches(library, nodes, outputs)
    for node in nodes:
        if node in postponed:
            continue
        if library.operation(node) == "IfElse":
            results = _choose(context, node, postponed, value, values)
            if context.checks and not postponed:  # one could fail in the branch that isn't taken
                raise Unsupported("ifelse together with lookups or checks")
        else:
            try:
                results = _translate(context, node, [value(x) for x in node.inputs])
            except (ArithmeticError, AssertionError, IndexError, ValueError) as error:
                if any(library.operation(other) == "IfElse" for other in nodes):
                    raise Unsupported(f"an ifelse with a branch that may fail: {error}") from None
                raise
        for variable, result in zip(node.outputs, results):
            values.setdefault(variable, result)
    return [value(output) for output in outputs]


def _translate(context: Context, node: Any, args: list[Any]) -> list[Any]:
    library = context.library
    name = library.operation(node)
    random = library.draw(node)
    if random is not None:
        given = dict(zip(node.inputs, args))
        parameters = [
            given[p] if p in given else _walk(context, [p], given)[0] for p in random.parameters
        ]
        size = None if random.shape is None else given[random.shape]
        return draw(random.distribution, args[0], size, parameters, node.outputs[-1])
    inner = None if name in TRANSLATIONS else library.inner_graph(node)
    if inner is not None:
        return _walk(context, inner.outputs, dict(zip(inner.inputs, args)))
    name = name.rpartition(".")[2] if name.endswith(".CheckParameterValue") else name  # PyMC's
    symbolic = any(isinstance(x, (Tensor, Generator)) for x in args)
    ours = "." not in name and all(hasattr(x.type, "dtype") for x in node.outputs)
    # A fill is cheaper than its values, but shapes may be computed from one of integers.
    lazy = name in _NEVER_FOLDED or (name in _FILLS and "int" not in node.outputs[0].dtype)
    if not symbolic and ours and not lazy:
        with np.errstate(all="ignore"):
            return library.perform(node, args)
    if name not in TRANSLATIONS:
        raise Unsupported(name)
    for output in node.outputs:
        if hasattr(output.type, "dtype") and not is_supported(output.dtype):
            raise Unsupported(f"{name} with dtype {output.dtype}")
    results = TRANSLATIONS[name](context, node, *args)
    return results if isinstance(results, list) else [results]


def _only_in_branches(library: Library, nodes: list[Any], outputs: Sequence[Variable]) -> set[Any]:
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
    factorizes = any(
        type(getattr(n.op, "core_op", n.op)).__name__ in _FACTORIZATIONS for n in optional
    )
    return optional if factorizes else set()


def _choose(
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
        values.update(zip(node.outputs, library.perform(node, [values[x] for x in node.inputs])))
    return values[output]
