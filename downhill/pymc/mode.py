"""The mode of a density."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..analysis import reached_by_gradient
from ..graph import Variable
from ..messages import warn
from ..shortcuts import minimize
from ..training.result import Result
from .arguments import with_callback
from .density import Density, Point
from .unbounded import Unbounded

# A mode on the bound of a constrained variable is infinitely far away, and that is no fault.
_ON_A_BOUND = r"the loss has no minimum: it only levels out as (\S+__(\[[\d, ]+\])?,? )+move"
# Among kinks, the density can creep up for ever. PyMC stops at this many iterations too, and far
# sooner for want of progress.
_LIMITS = {"max_updates": 15_000, "min_improvement": 1e-7, "patience": 20}
_WITHOUT_LIMIT = "the loss falls without limit"
_NO_MAXIMUM = (
    "the density has no maximum: it grows without limit along {}, as it does in the funnel "
    "of a centred hierarchy; write that in non-centred form, choose a prior that vanishes at the "
    "bound, or use fit(method='advi')"
)


def find_mode(
    density: Density, start: Point, free: Sequence[str], jacobian: bool, options: Mapping[str, Any]
) -> tuple[Point, Result]:
    """With `jacobian`, the mode of the unconstrained values; without, that of the user's."""
    values, loss = density.kept(("mode", jacobian), lambda: _problem(density, start, jacobian))
    for name, value in values.items():
        value.set_value(start[name])
    params = {name: values[name] for name in free}
    unbounded = Unbounded(params, density.transformed, partial(density.jacobian_slopes, values))
    limits = {} if jacobian or options.get("algo", "lbfgs") != "lbfgs" else _LIMITS
    given = {"algo": "lbfgs", **limits, **with_callback(options, unbounded)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            result = minimize(loss, params=list(params.values()), **given)
        except FloatingPointError:
            density.explain_bad_start(start)
            raise
    unbounded.look(result.optimizer, result.stop_reason in ("stalled", "diverged", "patience"))
    mode, runaway = {name: value.get_value() for name, value in values.items()}, unbounded.name
    if not runaway and any(_WITHOUT_LIMIT in str(warning.message) for warning in caught):
        runaway = max(free, key=lambda name: abs(mode[name] - start[name]).max(initial=0))
    if runaway:
        result.stop_reason = "diverged"
        if jacobian:
            raise ValueError(_NO_MAXIMUM.format(runaway))
        warn(_NO_MAXIMUM.format(runaway), RuntimeWarning)
    elif result.stop_reason == "max_updates" and "max_updates" not in options:
        warn("the density is still rising after many iterations; raise max_updates", RuntimeWarning)
    for warning in caught:
        explained = runaway and warning.category is RuntimeWarning
        if not explained and not re.match(_ON_A_BOUND, str(warning.message)):
            warn(str(warning.message), warning.category)
    return mode, result


def _problem(density: Density, start: Point, jacobian: bool) -> tuple[dict, Variable]:
    values = {
        name: density.library.shared(start[name].copy(), name, like=variable)
        for name, variable in density.variables.items()
    }
    loss = density.loss(values, jacobian)
    # One with a flat prior that nothing depends on stays at its start.
    reached = reached_by_gradient(loss)
    loss = sum((0 * x.sum() for x in values.values() if x not in reached), loss)
    # A density is a total even if a term is a mean, so `covariance` mustn't look inside for one.
    return values, loss.copy()
