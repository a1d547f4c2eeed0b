"""The inverse of the curvature at a minimum."""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

import numpy as np

from .models import eigenpairs, exact_products, refined
from .solver import Objective, Point

MOST_PARAMETERS = 5000


class Inverse(NamedTuple):
    """The rows and columns of parameters that are `at_bound` or `undetermined` hold NaN."""

    matrix: np.ndarray
    at_bound: np.ndarray
    undetermined: np.ndarray
    rank: int


def inverse_curvature(objective: Objective, point: Point) -> Inverse:
    size, box, precision = objective.size, point.orthant or objective.box, objective.precision
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"a covariance matrix of {size} parameters is too large (the most is "
            f"{MOST_PARAMETERS}); freeze those whose errors you don't need"
        )
    free = np.ones(size, bool) if box is None else (box.low < point.x) & (point.x < box.high)
    matrix, undetermined = np.full((size, size), np.nan), np.zeros(size, bool)
    if not free.any():
        return Inverse(matrix, ~free, undetermined, 0)
    products, units = exact_products(objective, point), np.eye(size)[free]
    rough = products(units)[:, free]
    scale = np.sqrt(abs(rough.diagonal()))
    scale[scale == 0] = 1
    values, vectors = eigenpairs(rough / scale / scale[:, None])
    directions = vectors / scale @ units
    if values[0] < sqrt(precision) * values[-1]:
        for _ in range(2):
            values, directions = refined(products, directions)
    flat = values <= (300 * precision) ** 2 * values[-1]
    faint = ~flat & (values < sqrt(precision) * values[-1])
    if faint.any():
        # Where only a product of two parameters matters, say, the Hessian has a faint curvature
        # that is made of what is left of the gradient. Unlike a real one, it changes with a nudge.
        nudge = np.random.RandomState(0).uniform(-1e3, 1e3, size) * precision * point.x * free
        nearby = exact_products(objective, objective(objective.inside(point.x + nudge)))
        again = (nearby(directions[faint]) * directions[faint]).sum(axis=1)
        flat[faint] = abs(again - values[faint]) > 0.1 * values[faint]
    undetermined[free] = (abs(directions[flat][:, free] * scale) > precision**0.25).any(axis=0)
    known, kept = free & ~undetermined, directions[~flat]
    matrix[np.ix_(known, known)] = (kept.T / values[~flat] @ kept)[np.ix_(known, known)]
    return Inverse(matrix, ~free, undetermined, len(kept))
