"""Losses with kinks, as absolute values, maxima and norms have. A minimum often lies on one."""

from __future__ import annotations

from collections.abc import Callable
from math import isfinite, sqrt

import numpy as np

from .dilation import Dilation
from .models import sizes_of
from .solver import CONVERGED, Box, Memory, Objective, Point, Solver
from .verdict import STALLED

_MOST_DILATED = 1000  # parameters; the time grows with their cube


def with_kinks_at_zero(point: Point, weights: np.ndarray, box: Box | None) -> Point:
    """For a loss that rises by `weights` times ``abs(x)`` on either side of 0, as a lasso's does.

    At 0 the gradient becomes the least that either side allows, and a step may take a parameter to
    0 but not across it (Andrew and Gao, 2007). So it lands there exactly.
    """
    x, slopes, kinked = point.x, point.gradient, weights > 0
    shrunk = np.where(abs(slopes) > weights, slopes - np.copysign(weights, slopes), 0)
    gradient = np.where(kinked & (x == 0), shrunk, slopes)
    side = np.where(x == 0, -gradient, x)
    low = np.where(kinked & (side >= 0), 0, -np.inf)
    high = np.where(kinked & (side <= 0), 0, np.inf)
    orthant = Box(box.clip(low), box.clip(high)) if box else Box(low, high)
    return point._replace(gradient=gradient, orthant=orthant)


class KinkAware(Solver):
    """Runs a solver for smooth losses. If that stalls or crawls at a kink and the problem is small,
    `Dilation` takes over."""

    def __init__(
        self, smooth: Callable[[Objective, Memory], Solver], objective: Objective, memory: Memory
    ) -> None:
        super().__init__(objective, memory)
        self._smooth = smooth(objective, memory)
        storage = memory.array("kinks", 1 + 2 * objective.size)
        self._count, (self._origin, self._x) = storage[:1], storage[1:].reshape(2, -1)

    def start(self, x: np.ndarray) -> None:
        resumed = self._count[0] and (self._x == x).all()
        if not resumed:
            self.memory.pop("dilation", None)
            self._count[0], self._origin[:] = 0, self.objective.inside(x)
        self._solver = self._dilation() if "dilation" in self.memory else self._smooth
        self._solver.start(x)
        self.point, self.outcome = self._solver.point, None

    def step(self) -> float:
        solver = self._solver
        length = solver.step()
        self.point, self.outcome = solver.point, solver.outcome
        self._count += 1
        if solver is self._smooth and self._is_stuck():
            if self.objective.size <= _MOST_DILATED:
                self._solver, self.outcome = self._dilation(), None
                self._solver.start(self.point.x)
            elif self.outcome:
                self.outcome = STALLED
        self._x[:] = self.point.x
        if self.outcome:
            self._count[0] = 0
        return length

    def _dilation(self) -> Dilation:
        return Dilation(self.objective, self.memory, self._origin)

    def _is_stuck(self) -> bool:
        objective, outcome = self.objective, self.outcome
        if outcome is STALLED and not objective.smooth:
            return True
        if outcome is None:
            doubt = not self._count.item() % (200 + 5 * objective.size)
        else:  # differences across a kink pass for a steep curvature, and so for a minimum
            doubt = outcome is STALLED or (outcome is CONVERGED and not objective.smooth)
        return doubt and _is_at_a_kink(objective, self.point)


def _is_at_a_kink(objective: Objective, point: Point) -> bool:
    """Whether the slope jumps at the lowest point along the gradient."""
    x, precision = point.x, objective.precision
    sizes = sizes_of(x)
    direction = -point.gradient * sizes
    if not direction.any():
        return False
    direction *= sizes / abs(direction).max()
    short, long, box = 0.0, precision**0.4, point.orthant or objective.box
    if box:
        direction[box.clip(x + long * direction) != x + long * direction] = 0

    def slope(length: float) -> float:
        there = x + length * direction
        inside = box.clip(there) if box else there
        # What has reached a bound keeps its slope, or the bound would pass for a kink.
        return np.where(inside == there, objective(inside).gradient, point.gradient).dot(direction)

    while (last := slope(long)) < 0 and long < 1:
        long *= 4
    first = point.gradient.dot(direction)
    if not (isfinite(last) and first < 0 <= last):
        return False
    whole, narrowing = last - first, 1.0
    while narrowing > precision**0.4:
        middle, narrowing = (short + long) / 2, narrowing / 2
        if (found := slope(middle)) < 0:
            short, first = middle, found
        else:
            long, last = middle, found
    return last - first > sqrt(narrowing) * whole
