"""For programs that have a training loop of their own."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from . import graph
from .base import build, rule_named, trainer_of
from .data.batches import ONCE, Batches
from .data.binding import Binding
from .engines import Engine, Step
from .graph import Variable
from .messages import warn
from .methods.pacing import Paced
from .process.clock import Clock
from .updates.arguments import check_inputs, checked_updates, stand_in_for
from .util import find_inputs_and_params


def rule(algo: str, **options: Any) -> Callable[..., dict[Variable, Variable]]:
    """The rule named `algo`, as a function ``(loss_or_grads, params) -> updates``.

    That is the convention of Lasagne and of ``pymc.fit(obj_optimizer=...)``. `loss_or_grads` is a
    scalar loss, or a list of one gradient for each parameter. Each call makes new state.

    Args:
        algo: The name of the rule.
        options: Those of the rule, and `groups`, `bounds` and `constraints`.
    """
    rule_named(algo)
    return partial(_updates, algo, **options)


def function(
    inputs: Sequence[Variable], outputs: Any = None, updates: Any = (), engine: str = "auto"
) -> Callable[..., Any]:
    """Like the graph library's `function`, on downhill's engines. It returns new NumPy arrays.

    Args:
        inputs: The placeholders that it takes arguments for, in order or by name.
        outputs: An expression, or a list or a dict of them.
        updates: New values for shared variables, such as those from `get_updates`.
    """
    inputs = list(inputs)
    shaped: Callable[[list], Any]
    single = not (outputs is None or isinstance(outputs, (Mapping, list, tuple)))
    if isinstance(outputs, Mapping):
        values, shaped = list(outputs.values()), lambda found: dict(zip(outputs, found))
    else:
        values, shaped = [outputs] if single else list(outputs or ()), list
    step = _step_of(inputs, values, updates)
    paced = Paced(step, "the function", Engine(engine), Clock())
    binding = Binding(step.library, step.inputs)

    def call(*arrays: Any, **named: Any) -> Any:
        found = None if named or not paced.program else paced.program.run_alike(arrays)
        if found is None:
            given = {**dict(zip(inputs, arrays)), **named} if named else arrays
            paced.run(Batches(binding.batch(given, "the call"), None, ONCE, 1))
            found = paced.program.arrays
        return found[0].copy() if single else shaped([array.copy() for array in found])

    return call


def _updates(
    algo: str, loss_or_grads: Any, params: Sequence[Variable], **options: Any
) -> dict[Variable, Variable]:
    if not isinstance(loss_or_grads, (list, tuple)):
        optimizer = build(algo, loss_or_grads, params, **options)
    else:
        gradients = _paired(list(params), loss_or_grads)
        held = graph.library_of(*gradients).module.gradient.disconnected_grad
        stand_in = sum((param * held(gradient)).sum() for param, gradient in gradients.items())
        optimizer = build(algo, stand_in, list(gradients), **options)
        # The stand-in has these gradients, but not their curvature.
        restrictions = trainer_of(optimizer).config.restrictions
        restrictions.problem.gradients = gradients
        if any(given.get("lazy") for given in (options, *restrictions.options)):
            warn(
                "lazy has no effect on a list of gradients, which hides the lookups; give the loss"
            )
    return OrderedDict(optimizer.get_updates())  # Theano warns of a plain dict


def _step_of(inputs: list[Variable], outputs: list[Variable], updates: Any) -> Step:
    written = checked_updates(updates, [*inputs, *outputs])
    library = graph.library_of(*inputs, *outputs, *written)
    stand_ins = {x: stand_in_for(x) for x in inputs if x.owner}
    roots = library.stabilize(graph.rebuild([*outputs, *written.values()], dict(stand_ins)))
    written = {**library.implicit_updates(roots), **dict(zip(written, roots[len(outputs) :]))}
    inputs = [stand_ins.get(x, x) for x in inputs]
    check_inputs(inputs, find_inputs_and_params(roots)[0] if roots else [])
    return Step(library, inputs, [], written, arrays=roots[: len(outputs)])


def _paired(params: list[Variable], gradients: Sequence[Any]) -> dict[Variable, Variable]:
    if not params or not len(gradients) == len(params) == len(set(params)):
        raise ValueError(
            f"loss_or_grads has {len(gradients)} gradients for {len(set(params))} params; "
            "give one for each"
        )
    library = graph.library_of(*params, *gradients)
    for param, gradient in zip(params, gradients):
        if gradient.ndim != param.ndim:
            raise ValueError(
                f"loss_or_grads: the gradient for {param} has {gradient.ndim} axes, not "
                f"{param.ndim}; list them in the order of params"
            )
    return {param: library.conform(g, param) for param, g in zip(params, gradients)}
