"""The choice of a method and its settings, for those who would rather not make it."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from typing import Any

from .adaptive import RelativeAdam, RMSProp
from .analysis import alters_gradient, find_squares, is_smooth, multiplies_parameters
from .base import Optimizer
from .constraints import Projection
from .methods.full_batch import SolverChoice
from .second_order import LEVENBERG_MARQUARDT, NEWTON, lbfgs, use_solver
from .updates.options import NAMES, RUN_OPTIONS, keywords
from .updates.rule import RuleContext, context_of

_MOST_FOR_LM = 50  # parameters; a Gauss-Newton matrix costs a pass over the data for each
_MOST_FOR_NEWTON = 20
_MOST_IN_A_NETWORK = 1000  # beyond which an exact minimum is neither near nor wanted
_MOST_WORK = 1e9  # parameters times rows
_STEPS_PER_VALIDATION = 100
_MOST_STEPS, _MOST_EPOCHS = 1_000_000, 1000  # a run may take whichever is longer
_RULE_OPTIONS = (NAMES.keys() - RUN_OPTIONS - {"on_nonfinite"}).union(
    ["anneal"], *(keywords(rule, "_prepare") for rule in (RelativeAdam, RMSProp))
)


class Auto(RelativeAdam):
    """A full-batch solver where one suits the loss and the data, and else :class:`RelativeAdam`.

    See :doc:`choosing`. It chooses anew for each run, and any option that is given wins.
    """

    def _prepare(self, **options: Any) -> None:
        context = context_of(self)
        if solver := context.once("solver", lambda: _solver_for(context, options)):
            Optimizer._prepare(self, **options)
            use_solver(context, solver)
        else:
            super()._prepare(**{**_stopping(context), **options})
        context.chosen = solver.name if solver else RelativeAdam.__name__.lower()


def has_rule_options(options: Mapping[str, Any]) -> bool:
    """Whether any of `options`, or of their groups', says how a rule is to make its steps."""
    groups = options.get("groups")
    groups = [groups] if isinstance(groups, Mapping) else groups or ()
    own = [group for group in groups if isinstance(group, Mapping)]
    return any(not _RULE_OPTIONS.isdisjoint(given) for given in (options, *own))


def _solver_for(context: RuleContext, options: Mapping[str, Any]) -> SolverChoice | None:
    problem, params = context.builder.problem, context.builder.params
    size = sum(param.get_value(borrow=True).size for param in params)
    if not (problem.residuals or problem.equalities or problem.inequalities):
        skips = options.get("on_nonfinite") == "skip"
        asks_for_a_rule = has_rule_options(options) or skips or options.get("stop_on")
        if asks_for_a_rule or not _suits_a_solver(context, size):
            return None
    if problem.residuals or size <= _MOST_FOR_LM and problem.ask(find_squares, params):
        return LEVENBERG_MARQUARDT
    return NEWTON if size <= _MOST_FOR_NEWTON and problem.ask(is_smooth, params) else lbfgs()


def _suits_a_solver(context: RuleContext, size: int) -> bool:
    problem, restrictions = context.builder.problem, context.builder.restrictions
    workload = context.builder.workload
    projections = [f for functions in restrictions.constraints.values() for f in functions]
    if (
        not workload.whole
        or workload.held_out
        or problem.state
        or problem.has_twin
        or problem.is_random(problem.loss)
        or problem.ask(alters_gradient, restrictions.trained)
        or any(map(has_rule_options, restrictions.options))
        or not all(isinstance(projection, Projection) for projection in projections)
    ):
        return False
    if workload.batches == 1:
        return True
    if size * workload.rows <= _MOST_WORK and (
        size <= _MOST_IN_A_NETWORK or not problem.ask(multiplies_parameters, restrictions.trained)
    ):
        return True
    # Every batch would pay the whole penalty, which moves the minimum.
    return problem.rows_for(workload.shapes).is_sum_with_penalty


def _stopping(context: RuleContext) -> dict[str, Any]:
    problem, workload = context.builder.problem, context.builder.workload
    batches = workload.batches or _STEPS_PER_VALIDATION
    return {
        "validate_every": ceil(_STEPS_PER_VALIDATION / batches),
        "anneal": 0.5,
        "patience": 10,
        "min_improvement": 0 if problem.is_random(problem.validation.values["loss"]) else 1e-3,
        "max_updates": max(_MOST_EPOCHS, _MOST_STEPS // batches),
    }
