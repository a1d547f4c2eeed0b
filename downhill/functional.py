"""Rules as plain functions, for libraries that have a training loop of their own."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from . import graph
from .base import build, rule_named
from .graph import Variable
from .updates.options import warn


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
        optimizer._problem.gradients = gradients
        if any(given.get("lazy") for given in (options, *optimizer._restrictions.options)):
            warn(
                "lazy has no effect on a list of gradients, which hides the lookups; give the loss"
            )
    return OrderedDict(optimizer._step_updates({}))  # Theano warns of a plain dict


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
