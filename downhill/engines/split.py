"""A step in two halves: the graph library computes the gradients, and another engine the rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import graph
from ..data.batches import ONCE, Batches
from ..data.binding import Binding
from ..graph import Variable
from .program import Program, Step


class SplitProgram(Program):
    """For models that only the library can run. A rule is quicker on the native engine anyway."""

    engine = "library"

    def __init__(self, step: Step, compile_rule: Callable[[Step], Program]) -> None:
        library = step.library
        own = {
            v: new
            for v, new in step.updates.items()
            if not library.is_dense(v) or library.is_generator(v)
        }
        updates = {v: new for v, new in step.updates.items() if v not in own}
        roots = [*step.outputs, *updates.values()]
        crossing = _model_results(step, roots)
        stand_ins = [variable.type() for variable in crossing]
        roots = graph.rebuild(roots, dict(zip(crossing, stand_ins)))
        count = len(step.outputs)
        updates = dict(zip(updates, roots[count:]))
        self._rule = compile_rule(
            Step(library, stand_ins, roots[:count], updates, stand_ins, step.guarded)
        )
        self._model = library.function(step.inputs, crossing, own)
        self._casts = Binding(library, step.inputs).casts
        self._step = step

    def run(self, batches: Batches) -> np.ndarray:
        return self._step.gather(map(self._run_batch, batches.each(self._casts)))

    def _run_batch(self, batch: Sequence[Any]) -> list[float]:
        results = list(map(np.asarray, self._model(*batch)))
        return self._rule.run(Batches(results, None, ONCE, 1)).tolist()[0]


def _model_results(step: Step, roots: list[Variable]) -> list[Variable]:
    """The values that `roots` take from the model's half of the graph."""
    from_estimates = set(step.estimates)
    model = {*step.inputs, *filter(step.library.is_generator, graph.leaves(roots))}
    measured = set(graph.nodes([*step.outputs, *step.estimates]))
    needed_by_estimates = set(graph.nodes(step.estimates))
    for node in graph.nodes(roots):
        if node not in needed_by_estimates and from_estimates.intersection(node.inputs):
            from_estimates.update(node.outputs)
        elif node in measured or model.intersection(node.inputs):
            model.update(node.outputs)
    used = [*roots, *(x for node in graph.nodes(roots, model) for x in node.inputs)]
    return [x for x in dict.fromkeys(used) if x in model]
