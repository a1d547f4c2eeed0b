"""Where ADVI starts: at the optimum of an ELBO that is estimated from a few fixed draws.

That is a deterministic loss, so L-BFGS minimizes it however badly the model is scaled. Unlike the
mode, its optimum exists in a funnel too. Giordano, Ingram and Broderick (2024), "Black Box
Variational Inference with a Deterministic Objective".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

from ..solvers.lbfgs import Descent
from ..solvers.solver import Point

_PAIRS = 4  # of opposite draws, which make the mean of a normal posterior exact
_MEMORY = 20
_ROUNDS, _ITERATIONS = 12, 40
_NEGLIGIBLE = 1e-3  # a gain in the ELBO


class FirstGuess:
    """Args:
        gradient: Gives the negative log density at a vector, and its gradient.

    Attributes:
        mean, deviation: The guess.
    """

    def __init__(
        self, gradient: Callable[..., list], start: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._gradient, self.mean = gradient, start
        draws = rng.standard_normal((_PAIRS, len(start)))
        self._draws = np.vstack([draws, -draws]) / np.sqrt((draws * draws).mean(axis=0))
        # Narrow enough that the draws are about as likely as the start.
        self.deviation, limit = np.full(len(start), 0.1), gradient(start)[0] + len(start)
        for _ in range(12):
            if self._average(start, self.deviation)[0] <= limit:
                break
            self.deviation /= 10

    def improve(self, evaluations: float, seconds: float) -> None:
        """Each round measures the means in the deviations that the last one found."""
        size, deadline = len(self.mean), perf_counter() + seconds
        self._left = evaluations
        for _ in range(_ROUNDS):
            evaluate = partial(self._negative_elbo, self.mean, self.deviation)
            storage = np.zeros(Descent.length(2 * size, _MEMORY))
            descent = Descent(storage, 2 * size, _MEMORY, evaluate, None, 2.0**-52)
            descent.start_at(np.zeros(2 * size))
            first = descent.point.loss
            for _ in range(_ITERATIONS):
                if descent.stuck or self._left <= 0 or perf_counter() > deadline:
                    break
                before = descent.point.loss
                descent.iterate()
                if before - descent.point.loss < _NEGLIGIBLE**3:
                    break
            self.mean, self.deviation = _moved(self.mean, self.deviation, descent.point.x)
            if not first - descent.point.loss > _NEGLIGIBLE:
                break

    def covariance_root(self) -> np.ndarray:
        """A triangular root of the inverse of the mean curvature, by differences of the gradient.

        They span a good part of a deviation, which smooths over kinks.
        """
        mean, deviation = self.mean, self.deviation
        here = self._average(mean, deviation)[1]
        rows = [self._average(mean + move, deviation)[1] - here for move in np.diag(deviation / 10)]
        curvature = 10 * np.array(rows) * deviation
        if not np.isfinite(curvature).all():
            return np.diag(deviation)
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        # What the differences' asymmetry shows to be error isn't taken for a flat direction.
        error = np.linalg.norm((curvature - curvature.T) @ vectors, axis=0)
        root = vectors / np.sqrt(np.maximum(abs(values), np.maximum(error, 1e-12)))
        triangle = np.linalg.qr(root.T, mode="r").T
        return deviation[:, None] * triangle * np.sign(triangle.diagonal())

    def _average(self, mean: np.ndarray, deviation: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The mean loss at the draws, and its gradients for the mean and the log deviation."""
        offsets = deviation * self._draws
        losses, gradients = map(np.array, zip(*map(self._gradient, mean + offsets)))
        return float(losses.mean()), gradients.mean(axis=0), (gradients * offsets).mean(axis=0)

    def _negative_elbo(self, origin: np.ndarray, unit: np.ndarray, x: np.ndarray) -> Point:
        self._left -= len(self._draws)
        loss, of_mean, of_log = self._average(*_moved(origin, unit, x))
        entropy = x[len(origin) :].sum()
        return Point(x, loss - entropy, np.concatenate([of_mean * unit, of_log - 1]))


def _moved(origin: np.ndarray, unit: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shift, growth = np.split(x, 2)
    return origin + unit * shift, unit * np.exp(growth)
