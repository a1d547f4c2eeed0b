"""Walking a library's graph, and translating each node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .... import graph
from ....graph import Variable
from ...program import Step, Unsupported
from ..tensor import Tensor
from . import padded_images, scan, stacks  # noqa: F401  # for their entries in TRANSLATIONS
from .context import FAILURES, TRANSLATIONS, Context, NeedsExactShapes
from .draws import translate_draw
from .ifelse import choose, only_in_branches
from .padding import PADDED, padded_translation
from .plain import NotPlain, is_plain
from .python import call_in_python, from_python
from .sparse import SPARSE
from .values import SYMBOLIC, Generator, Opaque, Padded, Sparse, Values, as_tensor, is_supported

_NEVER_FOLDED = ("AllocEmpty", "MakeSlice", "Shape", "Scan")
# Operations from outside the library's core that are translated all the same.
_FOREIGN = (".CheckParameterValue", ".XTensorFromTensor", ".TensorFromXTensor")
_FILLS = ("Alloc", "Second")


class Translated(NamedTuple):
    outputs: list[Tensor | Padded | Opaque]
    updates: list[Tensor]
    checks: dict[Tensor, Exception]
    calls: list[str]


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
        self.misses: Counter = Counter()
        self._model = [*self.outputs, *step.estimates]
        boundary, inputs = set(self._model), set(step.inputs)
        for new in self.updates.values():
            if not step.estimates or inputs.intersection(graph.leaves([new], boundary)):
                self._model.append(new)
        # The rule may read a test that the outputs hold too, such as whether the loss is finite.
        made = {x for node in graph.nodes(self._model) for x in node.outputs}
        read = (x for node in graph.nodes(self.updates.values(), made) for x in node.inputs)
        self._model += dict.fromkeys(
            x for x in read if x in made and getattr(x, "dtype", "") == "bool"
        )
        self._simplified: list[Variable] | None = None
        self._bodies: dict = {}

    def translate(
        self, leaves: Values, ranges: dict[Tensor, tuple[int, int]], evaluate: Callable
    ) -> Translated:
        """`ranges` is for the extents of padded `leaves`, and `evaluate` as in `Context`."""

        def start(plain_only: bool) -> Context:
            shared = self.misses, self._bodies, dict(ranges), bool(ranges)
            return Context(self.library, _walk, evaluate, *shared, plain_only)

        model = None
        if self._simplified is None:
            with suppress(NotPlain, *FAILURES):  # simplifying may remove the cause
                model = _walk(context := start(True), self._model, dict(leaves))
        if model is None:
            self._simplified = self._simplified or self.library.simplify(self._model)
            model = _walk(context := start(False), self._simplified, dict(leaves))
        context.plain_only = False
        values = {**leaves, **dict(zip(self._model, model))}
        updates = []
        for variable, new in zip(self.updates, _walk(context, [*self.updates.values()], values)):
            old = leaves[variable]
            if isinstance(new, Opaque):
                new = from_python(context, new, old.shape, old.dtype)
            for axis in range(old.ndim if isinstance(new, Padded) else 0):
                context.node = variable
                new, _ = context.aligned([new, old], [axis, axis])
            updates.append(as_tensor(new))
            if new.shape != old.shape:
                raise Unsupported("an update that changes the shape of its variable")
        outputs = list(map(partial(_output, context), model, self.outputs))
        return Translated(outputs, updates, context.checks, context.calls)


def _output(context: Context, value: Any, variable: Variable) -> Tensor | Padded | Opaque:
    if isinstance(value, Opaque) and not variable.ndim and is_supported(variable.dtype):
        return from_python(context, value, (), variable.dtype)
    return value if isinstance(value, (Padded, Opaque)) else as_tensor(value)


def _walk(context: Context, outputs: Sequence[Variable], values: Values) -> list[Any]:
    def value(variable: Variable) -> Any:
        if variable not in values:
            data = variable.data
            values[variable] = np.asarray(data) if isinstance(data, np.generic) else data
        return values[variable]

    nodes = graph.nodes(outputs, values)
    postponed = only_in_branches(context.library, nodes, outputs)
    caller = context.node
    for node in (node for node in nodes if node not in postponed):
        context.node = node
        if context.library.operation(node) == "IfElse":
            results = choose(context, node, values)
        else:
            results = _translate(context, node, [value(x) for x in node.inputs])
        for variable, result in zip(node.outputs, results):
            values.setdefault(variable, result)
    context.node = caller
    return [value(output) for output in outputs]


def _translate(context: Context, node: Any, args: list[Any]) -> list[Any]:
    """Natively if that can be done, and otherwise as a call."""
    library = context.library
    name = library.operation(node)
    name = name.rpartition(".")[2] if name.endswith(_FOREIGN) else name
    if name not in PADDED and (inner := library.inner_graph(node)) is not None:
        if name in TRANSLATIONS and not any(isinstance(x, (Padded, Opaque)) for x in args):
            with suppress(Unsupported):
                return _natively(context, node, TRANSLATIONS[name], args, (Sparse,))
        return _walk(context, inner.outputs, dict(zip(inner.inputs, args)))
    ours = "." not in name and all(hasattr(x.type, "dtype") for x in node.outputs)
    # A fill is cheaper than its values, but shapes may be computed from one of integers.
    lazy = name in _NEVER_FOLDED or (name in _FILLS and "int" not in node.outputs[0].dtype)
    if ours and not lazy and not any(isinstance(x, SYMBOLIC) for x in args):
        with np.errstate(all="ignore"), suppress(NotImplementedError):
            return library.perform(node, args)
    if context.plain_only and not is_plain(library, node, args, context.loop is not None):
        raise NotPlain
    if (translation := padded_translation(context, node, name, args)) is not False:
        with suppress(Unsupported):
            return _natively(context, node, translation, args, (Opaque, Sparse))
        if context.pads_batches:
            raise NeedsExactShapes
        with suppress(Unsupported):
            args = list(map(context.exact, args))
    with suppress(Unsupported):
        if any(map(library.is_sparse, node.inputs)):
            translation = SPARSE.get(name.rpartition(".")[2] if ".sparse." in name else name)
            return _natively(context, node, translation, args, (Opaque, Padded))
        if library.draw(node):
            return _natively(context, node, translate_draw, args, (Opaque, Padded))
        refused = (Opaque, Padded) if name == "Scan" else (Opaque, Padded, Generator)
        return _natively(context, node, TRANSLATIONS.get(name), args, refused)
    return call_in_python(context, node, args)


def _natively(context: Context, node: Any, translation: Any, args: list, refused: tuple) -> list:
    dtypes = [x.type.dtype for x in node.outputs if hasattr(x.type, "dtype")]
    fits = all(map(is_supported, dtypes)) and not any(isinstance(x, refused) for x in args)
    if translation is None or not fits:
        raise Unsupported(context.library.operation(node))
    results = translation(context, node, *args)
    return results if isinstance(results, list) else [results]
