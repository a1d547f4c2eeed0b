"""Shor's r-algorithm (1971), which needs no curvature and so follows a kink to its lowest point."""

from __future__ import annotations

from math import isfinite, sqrt

import numpy as np

from .models import sizes_of
from .solver import Memory, Objective, Point, Solver
from .verdict import STALLED, judged

_SHRINK = 3  # of the steps across a kink, each time that it is crossed
_FIRST_LENGTH = 0.01  # as a fraction of the parameters' sizes
_SEARCHES_PER_STEP = 10
_MOST_SEARCHES = 100  # in a round, for each parameter; about 20 usually do
_MOST_TRIALS = 100
_MOST_ROUNDS = 8
_NUMBERS = _LENGTH, _SEARCHES, _QUIET, _WALL, _ROUND, _MARK = range(6)


class Dilation(Solver):
    """Each search goes just past the lowest point on its line, and the metric then shrinks along
    the change of the gradient. So the search may rise, and `point` is the best that it has met.

    A round ends when the gradient has promised no more than rounding hides, for as many searches as
    there are parameters. The next starts with a new metric, and the search has converged when one
    comes back to the same loss.

    Args:
        origin: Where the whole fit began.
    """

    def __init__(self, objective: Objective, memory: Memory, origin: np.ndarray) -> None:
        super().__init__(objective, memory)
        size, self._origin = objective.size, origin
        storage = memory.array("dilation", len(_NUMBERS) + (2 + size) * size)
        self._numbers, rows = storage[: len(_NUMBERS)], storage[len(_NUMBERS) :].reshape(-1, size)
        self._searcher, self._steepest, self._axes = rows[0], rows[1], rows[2:]

    def start(self, x: np.ndarray) -> None:
        super().start(x)
        if self._numbers[_ROUND]:
            self._here = self._measure(self._searcher.copy())
        else:
            self._begin_round()

    def step(self) -> float:
        numbers, before, patience = self._numbers, self.point, self.objective.size + 5
        for _ in range(_SEARCHES_PER_STEP):
            numbers[_SEARCHES] += 1
            numbers[_QUIET] = 0 if self._search() > self._rounding() else numbers[_QUIET] + 1
            settled = numbers[_QUIET] >= patience
            if settled or numbers[_SEARCHES] > _MOST_SEARCHES * patience:
                # Steps also shrink to nothing against a wall, beyond which the loss isn't finite.
                self._end_round(settled and numbers[_WALL] <= numbers[_SEARCHES] - patience)
            self.outcome = self.runaway() or self.outcome
            if self.outcome:
                break
        self._searcher[:] = self._here.x
        return float(np.linalg.norm(self.point.x - before.x))

    def _search(self) -> float:
        """Returns the fall that the gradient promised, unless the step was all rounding."""
        from scipy.linalg import blas

        numbers, axes, start = self._numbers, self._axes, self._here
        np.maximum(self._steepest, abs(start.gradient), out=self._steepest)
        slopes = axes.dot(start.gradient)
        if not (slope := blas.dnrm2(slopes)):
            return 0.0
        direction, length, gone = (slopes / slope).dot(axes), numbers.item(_LENGTH), 0.0
        for trial in range(_MOST_TRIALS):
            there = self._measure(start.x - (gone + length) * direction)
            if not (isfinite(there.loss) and isfinite(there.gradient.sum())):
                length, numbers[_WALL] = length / 4, numbers[_SEARCHES]
                continue
            last, self._here, gone = self._here, there, gone + length
            if there.gradient.dot(direction) <= 0 or (
                there.loss > last.loss and there.loss > last.loss + 100 * self._rounding()
            ):
                break
            length *= 1 if trial < 2 else 1.2 if trial < 10 else 2
        numbers[_LENGTH] = length if trial else 0.95 * length
        change = axes.dot(self._here.gradient - start.gradient)
        if size := blas.dnrm2(change):
            change /= size
            blas.dger(1 / _SHRINK - 1, change.dot(axes), change, a=axes.T, overwrite_a=True)
        last_bits = abs(gone * direction) <= 30 * self.objective.precision * abs(start.x)
        return 0.0 if last_bits.all() else gone * slope

    def _rounding(self) -> float:
        """Of the loss itself, and what that of the parameters does to it."""
        here, precision = self._here, self.objective.precision
        sizes = abs(here.x) + precision * abs(self._origin)
        return precision * (abs(self.point.loss) + 4 * abs(here.gradient).dot(sizes))

    def _measure(self, x: np.ndarray) -> Point:
        """The loss is mirrored at each bound, which makes that one more kink."""
        inside, signs = (x, 1) if self.objective.box is None else self.objective.box.mirror(x)
        point = self.objective(inside)
        if point.loss < self.point.loss and isfinite(point.gradient.sum()):
            self.point = point
        return Point(x, point.loss, signs * point.gradient)

    def _begin_round(self) -> None:
        """Rounds take turns to scale parameters by their values and by their effect on the loss."""
        numbers, best, steepest = self._numbers, self.point, self._steepest
        sizes = sizes_of(best.x)
        if numbers[_ROUND] % 2 and best.loss:
            np.divide(abs(best.loss), steepest, out=sizes, where=steepest > 0)
        self._axes[:] = np.diag(np.maximum(abs(best.x), sizes))
        numbers[:] = _FIRST_LENGTH, 0, 0, 0, numbers[_ROUND] + 1, best.loss
        self._here, self._searcher[:], steepest[:] = best, best.x, 0

    def _end_round(self, settled: bool) -> None:
        numbers, best = self._numbers, self.point
        slight = self.objective.precision**0.75 * abs(best.loss) + 10 * self._rounding()
        same = max(self._here.loss, numbers[_MARK]) <= best.loss + slight
        if settled and same and numbers[_ROUND] > 1:
            self._land()
            self.outcome = judged(self.objective, self.point, self._origin, None)
        elif numbers[_ROUND] >= _MOST_ROUNDS:
            self.outcome = STALLED
        else:
            self._begin_round()

    def _land(self) -> None:
        """Put the parameters that are within rounding of 0 or of a bound exactly on it."""
        objective, x = self.objective, self.point.x
        near = sqrt(objective.precision) * abs(x).max()
        for place in (0, *(objective.box or ())):
            x = np.where(abs(x - place) < near, place, x)
        landed = objective(objective.inside(x))
        if landed.loss <= self.point.loss + self._rounding() and isfinite(landed.gradient.sum()):
            self.point = landed
