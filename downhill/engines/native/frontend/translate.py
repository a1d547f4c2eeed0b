"""Walking a library's graph, and translating each node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .... import graph
from ....graph import Variable
from ...program import Step, Unsupported
from ..tensor import Tensor
from .branches import choose, only_in_branches
from .context import Context, Values, as_tensor, is_supported
from .draws import Generator, draw
from .operations import TRANSLATIONS
from .plain import is_plain

_NEVER_FOLDED = ("AllocEmpty", "MakeSlice", "Shape")
_FILLS = ("Alloc", "Second")
_FAILURES = (ArithmeticError, AssertionError, IndexError, ValueError)


class Translator:
    """Translates one step, for any number of shapes.

    The library simplifies and stabilizes the model's part of the graph, once, unless that has only
    plain operations. The rule's part is taken as written, which keeps its order of operations.
    """

    def __init__(self, step: Step) -> None:
        self.library = library = step.library
        self.outputs = [*step.outputs, *step.arrays]
        self.updates = {v: new for v, new in step.updates.items() if not library.is_generator(v)}
        self.leaves = graph.leaves([*self.outputs, *self.updates, *self.updates.values()])
        self._model = [*self.outputs, *step.estimates]
        boundary, inputs = set(self._model), set(step.inputs)
        for new in self.updates.values():
            if not step.estimates or inputs.intersection(graph.leaves([new], boundary)):
                self._model.append(new)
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
        context, model = self._translate_model(leaves)
        context.plain_only = False
        values = {**leaves, **dict(zip(self._model, model))}
        new = _walk(context, list(self.updates.values()), values)
        return (
            [as_tensor(x) for x in model[: len(self.outputs)]],
            list(map(as_tensor, new)),
            context.checks,
        )

    def _translate_model(self, leaves: Values) -> tuple[Context, list[Any]]:
        library = self.library
        if self._simplified is None:
            context = Context(library, plain_only=True)
            with suppress(Unsupported, *_FAILURES):  # simplifying may remove the cause
                return context, _walk(context, self._model, dict(leaves))
            for node in graph.nodes([*self._model, *self.updates.values()]):
                if library.operation(node) == "Scan":  # don't spend time on a lost cause
                    raise Unsupported("scan")
            self._simplified = library.simplify(self._model)
        context = Context(library)
        return context, _walk(context, self._simplified, dict(leaves))


def _walk(context: Context, outputs: Sequence[Variable], values: Values) -> list[Any]:
    def value(variable: Variable) -> Any:
        if variable not in values:
            data = variable.data
            values[variable] = np.asarray(data) if isinstance(data, np.generic) else data
        return values[variable]

    library = context.library
    nodes = graph.nodes(outputs, values)
    postponed = only_in_branches(library, nodes, outputs)
    for node in nodes:
        if node in postponed:
            continue
        if library.operation(node) == "IfElse":
            results = choose(context, node, postponed, value, values)
            if context.checks and not postponed:  # one could fail in the branch that isn't taken
                raise Unsupported("ifelse together with lookups or checks")
        else:
            try:
                results = _translate(context, node, [value(x) for x in node.inputs])
            except _FAILURES as error:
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
        return draw(context, random.distribution, args[0], size, parameters, node.outputs[-1])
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
    if name not in TRANSLATIONS or (context.plain_only and not is_plain(library, node, args)):
        raise Unsupported(name)
    for output in node.outputs:
        if hasattr(output.type, "dtype") and not is_supported(output.dtype):
            raise Unsupported(f"{name} with dtype {output.dtype}")
    results = TRANSLATIONS[name](context, node, *args)
    return results if isinstance(results, list) else [results]
