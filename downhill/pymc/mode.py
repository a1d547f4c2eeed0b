"""The mode of a density."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..analysis import reached_by_gradient
from ..graph import Variable
from ..messages import warn
from ..shortcuts import minimize
from ..training.result import Result
from .arguments import with_callback
from .density import Density, Point
from .start import explain_bad_start
from .unbounded import Unbounded

# A mode on the bound of a constrained variable is infinitely far away, and that is no fault.
_ON_A_BOUND = r"the loss has no minimum: it only levels out as ([^,]+__(\[[\d, ]+\])?,? )+move"
# Among kinks, the density can creep up for ever. PyMC stops at this many iterations too, and far
# sooner for want of progress.
_LIMITS = {"max_updates": 15_000, "min_improvement": 1e-7, "patience": 20}
_LAST_UPDATES = 200  # for the other unknowns, once some have run away
_WITHOUT_LIMIT = "the loss falls without limit"
_NO_MAXIMUM = (
    "the density has no maximum: it grows without limit along {}, as it does in the funnel of a "
    "centred hierarchy, or where a prior is infinite at its bound; use the non-centred form, a "
    "prior that vanishes at the bound, or fit(method='advi')"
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
    descend = partial(minimize, loss, params=list(params.values()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            result = descend(**given)
        except FloatingPointError:
            explain_bad_start(density, start)
            _nudge(params, start)
            result = descend(**given)
        unbounded.look(result.optimizer, result.stop_reason in ("stalled", "diverged", "patience"))
        if unbounded.name and not jacobian and options.keys() <= {"progress", "engine"}:
            held = {"progress": False, "max_updates": _LAST_UPDATES, "bounds": unbounded.bounds()}
            last = descend(**{**options, "algo": "lbfgs", **held})
            result.params, result.best_loss = last.params, last.best_loss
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
        if runaway and warning.category is RuntimeWarning:
            continue
        if re.match(_ON_A_BOUND, str(warning.message)):
            result.stop_reason = "converged"
        else:
            warn(str(warning.message), warning.category)
    return mode, result


def _nudge(params: Mapping[str, Variable], start: Point) -> None:
    """A default start may be just where a gradient is 0 / 0, as it is at equal eigenvalues."""
    rng = np.random.default_rng(0)
    for name, param in params.items():
        moved = start[name] + rng.uniform(-1e-3, 1e-3, start[name].shape)
        param.set_value(np.asarray(moved, param.dtype))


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
