"""Where ADVI starts: near the optimum of an ELBO that is estimated from a few fixed draws.

That is a deterministic loss, so L-BFGS minimizes it however badly the model is scaled. Unlike the
mode, its optimum exists in a funnel too. Giordano, Ingram and Broderick (2024), "Black Box
Variational Inference with a Deterministic Objective".
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

import numpy as np

from ..solvers.lbfgs import Descent
from ..solvers.solver import Box, Point
from .curvature import corrected, curvature_along, triangular_root

_PAIRS = 4  # of opposite draws, which make the mean of a normal posterior exact
_MEMORY = 30
_ROUNDS, _ITERATIONS, _PASSES = 8, 50, 4
_NEGLIGIBLE = 1e-2  # a round's gain in the ELBO
_MOST_NARROWINGS = 50


def steepest_slope(unknowns: int) -> float:
    """More than a normal posterior gives at any draw, in units of the fit's deviations."""
    return 300 + 5 * unknowns


class FirstGuess:
    """Args:
        gradient: Gives the negative log density at a vector, and its gradient.
        evaluations, seconds: Limits on `improve`.

    Attributes:
        mean, deviation: The guess.
    """

    def __init__(
        self,
        gradient: Callable[..., list],
        start: np.ndarray,
        rng: np.random.Generator,
        evaluations: float,
        seconds: float,
    ) -> None:
        self._gradient, self.mean, self._rng = gradient, start, rng
        self._left, self._deadline = evaluations, perf_counter() + seconds
        self._draw()
        # Narrow enough that the draws are about as likely as the start.
        self.deviation, limit = np.full(len(start), 0.1), gradient(start)[0] + len(start)
        for _ in range(12):
            if self._at_draws(start, self.deviation)[0] <= limit:
                break
            self.deviation /= 10

    def improve(self) -> None:
        """Far from the optimum, the deviations serve only as units for the means."""
        for _ in range(_ROUNDS):
            for _ in range(4):
                self._equilibrate(4)
            if not self._descend(0) > len(self.mean):
                break
        for _ in range(_ROUNDS):
            if not self._descend(2) > _NEGLIGIBLE:
                break
        self._narrow_for_new_draws()
        self._descend(0)

    def covariance_root(self) -> np.ndarray:
        """A triangular root of the inverse of the mean curvature, which differences measure.

        Each pass measures over the widths that the last one found, which smooths over kinks.
        """
        axes = np.diag(self.deviation)  # in rows

        def slope(move: np.ndarray) -> np.ndarray:
            return self._at_draws(self.mean + move, self.deviation)[1].mean(axis=0)

        for _ in range(_PASSES):
            curvature = curvature_along(axes, slope, 0.5)
            if not np.isfinite(curvature).all():
                axes /= 10
                continue
            axes, is_close = corrected(axes, curvature)
            if is_close:
                break
        return triangular_root(axes)

    def _draw(self) -> None:
        draws = self._rng.standard_normal((_PAIRS, len(self.mean)))
        self._draws = np.vstack([draws, -draws]) / np.sqrt((draws * draws).mean(axis=0))

    def _narrow_for_new_draws(self) -> None:
        """The deviations are overfitted to the old ones, which missed correlations and tails.

        A draw far up a steep tail, as an exponential has, makes other values' slopes steep too.
        So the values with the steepest slopes are narrowed first.
        """
        for _ in range(_MOST_NARROWINGS):
            self._draw()
            slopes = abs(self._at_draws(self.mean, self.deviation)[1]) * self.deviation
            slopes = np.nan_to_num(slopes).max(axis=0)
            if slopes.max() < steepest_slope(len(slopes)):
                break
            self.deviation = np.where(slopes > slopes.max() / 4, 0.7, 1) * self.deviation
        self._equilibrate(1)

    def _at_draws(self, mean: np.ndarray, deviation: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss, and each draw's gradient."""
        self._left -= len(self._draws)
        losses, gradients = zip(*map(self._gradient, mean + deviation * self._draws))
        return float(np.mean(losses)), np.array(gradients)

    def _equilibrate(self, most_growth: float) -> None:
        """Move the deviations towards those in which each row of the curvature has length 1."""
        ahead, behind = np.split(self._at_draws(self.mean, self.deviation)[1], 2)
        lengths = np.sqrt(((ahead - behind) ** 2).mean(axis=0)) / 2 * self.deviation
        factor = np.clip(np.nan_to_num(lengths**-0.5, nan=1), 1e-2, most_growth)
        for deviation in (self.deviation * factor, self.deviation * np.minimum(factor, 1)):
            loss, gradients = self._at_draws(self.mean, deviation)
            if np.isfinite(loss + gradients.sum()):
                self.deviation = deviation
                return

    def _descend(self, reach: float) -> float:
        """Raise the ELBO, with each log deviation kept within `reach`. Returns the gain."""
        origin, unit, size = self.mean, self.deviation, len(self.mean)

        def moved(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return origin + unit * x[:size], unit * np.exp(x[size:])

        def negative_elbo(x: np.ndarray) -> Point:
            mean, deviation = moved(x)
            loss, gradients = self._at_draws(mean, deviation)
            slopes = (
                gradients.mean(axis=0) * unit,
                (gradients * self._draws).mean(axis=0) * deviation - 1,
            )
            return Point(x, loss - x[size:].sum(), np.concatenate(slopes))

        limits = np.repeat([np.inf, reach], size)
        storage = np.zeros(Descent.length(2 * size, _MEMORY))
        descent = Descent(storage, 2 * size, _MEMORY, negative_elbo, Box(-limits, limits), 2.0**-52)
        descent.start_at(np.zeros(2 * size))
        losses = [descent.point.loss]
        while len(losses) <= _ITERATIONS and self._left > 0 and perf_counter() < self._deadline:
            descent.iterate()
            losses.append(descent.point.loss)
            if descent.stuck or (len(losses) > 5 and losses[-5] - losses[-1] < _NEGLIGIBLE**2):
                break
        self.mean, self.deviation = moved(descent.point.x)
        return losses[0] - losses[-1]
