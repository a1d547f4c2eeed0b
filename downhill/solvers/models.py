"""Quadratic models of the loss around a point, and their minima within a radius.

Lengths are measured after each parameter has been multiplied by its `scale`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, isfinite, sqrt
from typing import NamedTuple

import numpy as np

from .solver import Objective, Point

#: The curvature times each row of a matrix.
Products = Callable[[np.ndarray], np.ndarray]
MOST_DENSE = 500  # parameters, for a model that holds a whole matrix


class Step(NamedTuple):
    """A move of the parameters, its scaled length, and the fall in the loss that it promises."""

    move: np.ndarray
    length: float
    fall: float


def exact_products(objective: Objective, point: Point, whole: bool = False) -> Products:
    """Differences stand in where the graph's second derivatives are missing or aren't finite."""

    def products(directions: np.ndarray) -> np.ndarray:
        found = objective.products(point.x, directions, whole)
        if found is None:
            return differences(objective, point)(directions)
        if not isfinite(found.sum()):  # as on a bound where a root is 0, which needn't matter
            broken = ~np.isfinite(found)
            if (broken & directions.any(axis=0)).any():
                return differences(objective, point)(directions)
            found[broken] = 0
        return found

    return products


def sizes_of(x: np.ndarray) -> np.ndarray:
    """What to measure a move of each parameter against, even of one that is 0."""
    return np.maximum(abs(x), 1e-3 * abs(x).max() or 1.0)


def differences(objective: Objective, point: Point) -> Products:
    """Hessian products from the change in the gradient over a short step. They compile nothing."""
    x, root = point.x, sqrt(objective.precision)
    sizes = sizes_of(x)

    def product(direction: np.ndarray) -> np.ndarray:
        length = root / (abs(direction) / sizes).max()
        if (
            objective.box is not None
            and not objective.box.allows(x, direction)[direction != 0].all()
        ):
            length = -length
        return (
            objective(objective.inside(x + length * direction)).gradient - point.gradient
        ) / length

    return lambda directions: np.nan_to_num([product(d) for d in directions], posinf=0, neginf=0)


def by_curvature(diagonal: np.ndarray) -> np.ndarray:
    """A scale that takes out the parameters' units."""
    return np.sqrt(np.where(diagonal != 0, abs(diagonal), abs(diagonal).max() or 1))


def eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues from the lowest up, and the eigenvectors as rows."""
    from scipy.linalg import lapack  # on first use, which keeps our own import short

    values, vectors, _ = lapack.dsyevd(matrix, lower=1)  # NumPy's wrapper takes longer than this
    return values, vectors.T


def refined(products: Products, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenpairs, measured again along the rough eigenvectors in the rows of `basis`.

    Forming a curvature matrix squares the data's condition number, which drowns its small
    eigenvalues in rounding. Along their own directions they are measured apart from the large ones.
    """
    from scipy.linalg import lapack

    matrix = products(basis) @ basis.T
    # Of two mirrored entries, the one from the weaker direction's product has the smaller error.
    matrix = np.triu(matrix) + np.triu(matrix, 1).T
    rough, turn = eigenpairs(matrix)
    if rough[0] < -1e-13 * rough[-1]:
        return rough, turn @ basis
    # Pivoting takes the strongest direction first, so rounding in the weakest can't disturb it.
    factor, order, rank, _ = lapack.dpstrf(matrix, tol=0)
    root = np.zeros_like(matrix)
    root[:rank, order - 1] = np.triu(factor)[:rank]
    _, roots, turn = np.linalg.svd(root)
    return roots[::-1] ** 2, turn[::-1] @ basis


class DenseModel:
    """The model in its eigenvectors.

    Args:
        free: Which parameters may move, or None for all.
        scale_for: Gives the scale, from the curvature's diagonal.

    Attributes:
        directions: In each row, the move of the parameters along one eigenvector.
        newton: The step to the model's minimum, where flat directions count as barely curved.
        convex: Whether no direction curves downwards.
        condition: The ratio of the largest eigenvalue to the smallest.
    """

    def __init__(
        self,
        products: Products,
        point: Point,
        free: np.ndarray | None,
        scale_for: Callable[[np.ndarray], np.ndarray],
        precision: float,
        refine: bool = True,
    ) -> None:
        units = np.eye(len(point.x))
        if free is None:
            matrix = products(units)
            self.scale = own = scale_for(matrix.diagonal())
        else:
            units = units[free]
            matrix = products(units)[:, free]
            self.scale = scale_for(matrix.diagonal() @ units)
            own = self.scale[free]
        values, vectors = eigenpairs(matrix / own / own[:, None])
        directions = vectors / own if free is None else vectors / own @ units
        lowest, highest = values.item(0), values.item(-1)
        if refine and abs(values).min() < sqrt(precision) * highest:
            values, directions = refined(products, directions)
            lowest, highest = values.item(0), values.item(-1)
        self.condition = highest / lowest if lowest > 0 else inf
        self.convex = lowest >= -sqrt(precision) * highest
        slopes = directions.dot(point.gradient)
        flattest = max((30 * precision) ** 2 * max(highest, -lowest), 1e-290)
        if lowest <= flattest:
            rounding = 30 * precision * sqrt(max(highest, 0) * abs(point.loss))
            slopes[(abs(values) <= flattest) & (abs(slopes) <= rounding)] = 0
            values = np.maximum(abs(values), flattest) * (1 if self.convex else np.sign(values))
        self.values, self.directions, self.slopes = values, directions, slopes
        self.newton = self._step(-slopes / values) if self.convex else None

    def within(self, radius: float) -> Step:
        """The minimum within `radius`, to 10% of it (Moré and Sorensen, 1983)."""
        if self.newton and self.newton.length <= 1.1 * radius:
            return self.newton
        slopes, lowest = self.slopes, min(0.0, self.values.min())
        values = self.values - lowest
        shift = max((abs(slopes) / radius - values).max(), -1e-12 * lowest, 1e-300)
        for _ in range(50):  # Newton's method on 1 / length, which closes in from below
            shifted = values + shift
            parts = slopes / shifted / radius
            length = sqrt(parts.dot(parts))
            if not length > 1.1:
                break
            shift += (length - 1) * length**2 / parts.dot(parts / shifted)
        if lowest < 0 and length < 0.9:  # near a saddle, so the slope says nothing of the way down
            parts[0] += np.copysign(sqrt(1 - length**2), parts[0])
        return self._step(-radius * parts)

    def fall_for(self, move: np.ndarray) -> float:
        return self._step(self.parts_of(move)).fall

    def parts_of(self, move: np.ndarray) -> np.ndarray:
        """How much of each direction is in `move`."""
        return self.directions.dot(move * self.scale * self.scale)

    def _step(self, parts: np.ndarray) -> Step:
        fall = -parts.dot(self.slopes + 0.5 * self.values * parts)
        return Step(parts.dot(self.directions), sqrt(parts.dot(parts)), float(fall))


class IterativeModel:
    """The model through products alone, by conjugate gradients (Steihaug, 1983).

    Args:
        tolerance: The fraction of the gradient that a step may leave.
        most_products: For one step.
    """

    convex = True

    def __init__(
        self,
        products: Products,
        point: Point,
        free: np.ndarray | None,
        tolerance: float,
        most_products: int,
    ) -> None:
        self._mask = 1 if free is None else free
        self._products, self._gradient = products, point.gradient * self._mask
        self._tolerance, self._most = tolerance, most_products
        self.scale = np.ones(len(point.x))
        #: The step to the model's minimum, once `within` has come upon it.
        self.newton: Step | None = None

    def within(self, radius: float) -> Step:
        size = abs(self._gradient).max() or 1.0  # so that its square stays in range
        gradient = self._gradient / size
        move, residual, direction = np.zeros_like(gradient), gradient, -gradient
        squares = first = residual.dot(residual)
        inside = True
        for _ in range(self._most if first else 0):
            product = self._product(direction) / size
            curvature = direction.dot(product)
            length = squares / curvature if curvature > 0 else inf
            if not np.linalg.norm(move + length * direction) < radius:
                a, b = direction.dot(direction), move.dot(direction) / radius
                length = radius * (sqrt(b * b + a * (1 - move.dot(move) / radius / radius)) - b) / a
                inside = False
            move, residual = move + length * direction, residual + length * product
            squares, before = residual.dot(residual), squares
            if not inside or squares <= self._tolerance**2 * first:
                break
            direction = squares / before * direction - residual
        step = Step(move, float(np.linalg.norm(move)), -0.5 * size * move.dot(gradient + residual))
        self.newton = step if inside else self.newton
        return step

    def fall_for(self, move: np.ndarray) -> float:
        return float(-move.dot(self._gradient + 0.5 * self._product(move)))

    def _product(self, direction: np.ndarray) -> np.ndarray:
        return self._products(direction[None])[0] * self._mask
