"""Where a fit starts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression

from .. import graph
from ..data.values import assign
from ..graph import Variable
from .arguments import next_seed
from .density import Density, Point, as_tensors, shapes_of


def initial_point(density: Density, start: Any, rng: Any, jittered: Collection[str] = ()) -> Point:
    """PyMC's. An earlier result may be the `start`, so deterministics in it are passed over."""
    model = density.model
    if not isinstance(start, (Mapping, type(None))):
        raise TypeError(f"start must be a dict of values by name, found {type(start).__name__}")
    given = {getattr(key, "name", key): value for key, value in (start or {}).items()}
    priors = {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}
    known = {*priors, *density.variables, *(variable.name for variable in model.deterministics)}
    if unknown := [str(name) for name in given if name not in known]:
        raise ValueError(
            f"start: {', '.join(unknown)} isn't a free variable; choose from {', '.join(priors)}"
        )
    # Where both are given, the unconstrained value has the more digits.
    names = [value if value in given else name for name, value in priors.items()]
    overrides = {name: given[name] for name in names if name in given}
    seed = next_seed(rng)
    point = density.kept("start", lambda: _starter(density, {}))(seed)
    point = _start_with(density, overrides, point, seed) if overrides else point
    for name in jittered:
        point[name] += rng.uniform(-1, 1, point[name].shape)
    return point


def _start_with(density: Density, overrides: Mapping[str, Any], usual: Point, seed: int) -> Point:
    """Numbers go in shared variables, so that other numbers need no new function."""
    if any(isinstance(x, str) or graph.is_variable(x) for x in overrides.values()):
        return _starter(density, overrides)(seed)
    arrays, examples = {}, density.values_at(usual)
    for name, value in overrides.items():
        shape = examples[name].shape
        if np.shape(value) not in (shape, ()):
            raise ValueError(f"start: {name} has the shape {np.shape(value)}, not {shape}")
        arrays[name] = np.full(shape, value, examples[name].dtype)

    def make() -> tuple[dict[str, Variable], Callable[[int], Point]]:
        library = density.library
        like = {name: library.constant(x, x.dtype.name) for name, x in arrays.items()}
        holders = {name: library.shared(x, like=like[name]) for name, x in arrays.items()}
        return holders, _starter(density, holders)

    holders, starter = density.kept(("start", *arrays, shapes_of(arrays)), make)
    assign(holders, arrays)
    return starter(seed)


def _starter(density: Density, overrides: Mapping[str, Any]) -> Callable[[int], Point]:
    """PyMC's own function for this would wait for a C compiler, in some models."""
    model = density.model
    strategies = {**model.rvs_to_initial_values, **convert_str_to_rv_dict(model, overrides)}
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=strategies,
        return_transformed=True,
    )
    outputs = graph.rebuild(as_tensors(expressions), {}, _without_mark)
    compute = density.seeded([], outputs)
    return lambda seed: dict(zip(density.variables, compute(seed)))


def explain_bad_start(density: Density, point: Point) -> None:
    """Raise PyMC's own error, which lists the terms, if the density isn't finite there."""
    with np.errstate(all="ignore"):
        density.model.check_start_vals(point, mode="FAST_COMPILE")


def _without_mark(node: Any) -> Variable | None:
    return node.inputs[0] if type(node.op).__name__ == "InitialPoint" else None
