"""The normal distribution that has a density's mode, and its curvature there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..solvers.covariance import MOST_PARAMETERS
from .approximation import Approximation
from .curvature import Slope, corrected, curvature_along
from .density import Density, Point, flat
from .mode import find_mode

_PASSES = 4
_TOLERANCE = 0.01  # between the curvatures over two widths


def laplace(
    density: Density, start: Point, rng: np.random.Generator, options: Mapping[str, Any]
) -> Approximation:
    whole = density.on_all_rows("the Laplace approximation")
    if (unknowns := len(flat(start))) > MOST_PARAMETERS:
        raise ValueError(
            f"a covariance matrix of {unknowns} unknowns is too large (the most is "
            f"{MOST_PARAMETERS}); use method='advi'"
        )
    mode, result = find_mode(whole, start, list(start), True, options)
    gradient, mean = whole.gradient(mode, options.get("engine", "auto")), flat(mode)
    step = max(float(np.finfo(x.dtype).eps) for x in mode.values()) ** 0.25
    with np.errstate(all="ignore"):
        axes, blame = _axes(lambda move: gradient(mean + move)[1], unknowns, step)
    if blame.any():
        names = density.names_where(blame >= blame.max() / 4, mode)
        raise ValueError(
            f"at the point that was found, the density is flat, has a kink or is a saddle along "
            f"{names}, so it has no Laplace approximation; use proper and smooth priors, try "
            "another start, or use method='advi'"
        )
    return Approximation(density.model, mode, mean, axes.T, result, rng)


def _axes(slope: Slope, unknowns: int, step: float) -> tuple[np.ndarray, np.ndarray]:
    """A root of the covariance; and if none is found, each unknown's share in the failure.

    A true curvature is the same over twice the width. That of a kink or a flat valley isn't.
    """
    units = np.array([_deviation(slope, axis, step) for axis in np.eye(unknowns)])
    axes = np.diag(units)
    curvature = curvature_along(axes, slope, step)
    for _ in range(_PASSES):
        if not np.isfinite(curvature).all() or _errors(curvature).max() < _TOLERANCE / 100:
            break
        axes = corrected(axes, curvature)[0]
        curvature = curvature_along(axes, slope, step)
    errors = _errors(curvature_along(axes, slope, 2 * step))
    return axes, abs(axes[errors.argmax()] / units) * (errors.max() > _TOLERANCE)


def _errors(curvature: np.ndarray) -> np.ndarray:
    return np.nan_to_num(abs(curvature - np.eye(len(curvature))), nan=np.inf).max(axis=1)


def _deviation(slope: Slope, axis: np.ndarray, step: float) -> float:
    """Roughly, along one unknown with the others held. It sets the width of the differences."""
    deviation = 1.0
    for _ in range(12):
        curvature = abs(curvature_along(deviation * axis[None], slope, step).item())
        factor = np.clip(np.nan_to_num(curvature**-0.5 if curvature else np.inf), 1e-3, 1e3)
        deviation *= factor
        if 0.1 < factor < 10:
            break
    return deviation
