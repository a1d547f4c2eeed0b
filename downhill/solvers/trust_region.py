"""Steps to the minimum of a quadratic model, within a radius in which the model has held.

With the Hessian this is Newton's method, and with its Gauss-Newton part it is Levenberg and
Marquardt's, in the form of Moré (1978).
"""

from __future__ import annotations

from math import inf, isfinite, sqrt
from typing import Union

import numpy as np

from .models import MOST_DENSE, DenseModel, IterativeModel, exact_products
from .solver import CONVERGED, Memory, Objective, Outcome, Point, Solver
from .verdict import (
    STALLED,
    down_the_valley,
    is_negligible,
    is_on_a_plateau,
    judged,
    off_the_plateau,
)

Model = Union[DenseModel, IterativeModel]
_FIRST_RADIUS = 1.0
_FEW = 50  # parameters, for which a failed search is repeated from the start in another metric
_ATTEMPTS = 3
_STRETCH = 50  # iterations, after which a crawling least-squares search changes its curvature
_NUMBERS = _RADIUS, _ATTEMPT, _STEEPEST, _LOSS, _UNDER_WAY, _WHOLE, _COUNT, _MARK = range(8)


class TrustRegion(Solver):
    """A parameter's scale is first the root of the most curvature that it has had. If that search
    fails, the scale becomes the inverse of its size, and then 1.

    Where residuals stay large, Gauss-Newton's part of the Hessian fails, so all of it is used.
    """

    def __init__(self, objective: Objective, memory: Memory) -> None:
        super().__init__(objective, memory)
        size = objective.size
        storage = memory.array("trust_region", len(_NUMBERS) + 4 * size)
        self._numbers, vectors = storage[: len(_NUMBERS)], storage[len(_NUMBERS) :]
        self._x, self._scale, self._origin, self._searcher = vectors.reshape(4, size)
        self._attempts = _ATTEMPTS if size <= _FEW else 1
        self._precision = objective.precision
        self._underflow = float(np.finfo(objective.dtype).tiny) ** 0.75

    def start(self, x: np.ndarray) -> None:
        super().start(x)
        point, numbers = self.point, self._numbers
        if not (numbers[_LOSS] == point.loss and self.stands_at(point.x)):
            self.start_afresh(point, point.x)
        same = not numbers[_ATTEMPT] or (self._searcher == point.x).all()
        self._here = point if same else self.objective(self._searcher.copy())

    def stands_at(self, x: np.ndarray) -> bool:
        """Whether a search is under way, and has reached `x`."""
        return bool(self._numbers[_UNDER_WAY] and (self._x == x).all())

    def start_afresh(self, point: Point, origin: np.ndarray) -> None:
        """Begin at `point`, which a search from `origin` has led to."""
        self.point = self._here = point
        self._numbers[:] = 0, 0, 0, point.loss, 1, 0, 0, point.loss
        self._x[:], self._scale[:], self._origin[:] = point.x, 0, origin

    def step(self) -> float:
        here, free = self._here, self.objective.free(self._here)
        vanished = (
            0 <= here.loss < self._underflow and abs(here.gradient).max() ** 2 < self._underflow
        )
        if vanished:  # no other attempt could do better
            self.point, self._numbers[_UNDER_WAY] = here, 0
            self.outcome = judged(self.objective, here, self._origin, None)
            return 0.0
        if free is not None and not free.any():
            return self._end(judged(self.objective, here, self._origin, None))
        model = self._model(free)
        radius = self._numbers.item(_RADIUS) or self._first_radius(model)
        while True:
            step = model.within(radius)
            if step is model.newton and self._is_last(model):
                return self._take_last(model)
            x, fall = here.x + step.move, step.fall
            if (box := here.orthant or self.objective.box) is not None:
                blocked = ~box.allows(here.x, step.move) & (step.move != 0)
                free = np.ones(len(x), bool) if free is None else free
                if blocked.any() and (free & ~blocked).any():  # on a bound, and pushed at it
                    step = self._model(free & ~blocked).within(radius)
                x = box.clip(here.x + step.move)
                fall = model.fall_for(x - here.x)
            if not (step.fall > self._precision * abs(here.loss) and (x != here.x).any()):
                return self._end(self._verdict(model), model)
            trial = self.objective(x) if fall > 0 else here
            ratio = (here.loss - trial.loss) / fall if fall > 0 else -1
            if not (isfinite(ratio) and isfinite(trial.gradient.sum())):
                ratio = -inf
            radius = _next_radius(radius, step.length, ratio)
            if ratio > 1e-4:
                self._numbers[_RADIUS] = radius
                self._move_to(trial)
                self._count_iteration()
                self.outcome = self.runaway()
                return step.length

    def _count_iteration(self) -> None:
        numbers, loss = self._numbers, self._here.loss
        numbers[_COUNT] += 1
        if numbers[_COUNT] >= _STRETCH:
            if self.objective.gauss_newton and numbers[_MARK] - loss < 0.1 * abs(loss):
                numbers[_WHOLE] = not numbers[_WHOLE]
            numbers[_COUNT], numbers[_MARK] = 0, loss

    def _model(self, free: np.ndarray | None) -> Model:
        here = self._here
        products = exact_products(self.objective, here, bool(self._numbers[_WHOLE]))
        if self.objective.size <= MOST_DENSE:
            return DenseModel(products, here, free, self._scale_for, self._precision)
        # Solve more exactly as the gradient shrinks, which keeps the convergence fast.
        size = float(np.linalg.norm(here.gradient if free is None else here.gradient[free]))
        first = self._numbers[_STEEPEST] = max(self._numbers[_STEEPEST], size, 1e-300)
        tolerance = min(0.1, max(sqrt(size / first), sqrt(self._precision)))
        return IterativeModel(products, here, free, tolerance, min(self.objective.size, 1000))

    def _scale_for(self, diagonal: np.ndarray) -> np.ndarray:
        attempt, scale = self._numbers.item(_ATTEMPT), self._scale
        if not attempt:
            np.maximum(scale, np.sqrt(abs(diagonal)), out=scale)
            return scale.copy() if scale.all() else np.where(scale > 0, scale, scale.max() or 1)
        if attempt == 1:
            sizes = np.maximum(abs(self._here.x), 0.01 * abs(self._origin))
            return 1 / np.where(self._origin != 0, sizes, np.maximum(sizes, 1))
        return np.ones(len(scale))

    def _first_radius(self, model: Model) -> float:
        length = float(np.linalg.norm(model.scale * self._here.x))
        if isinstance(model, DenseModel) and not self._numbers[_ATTEMPT]:
            length = max(length, sqrt(abs(self._here.loss)))  # which has the same units here
        return _FIRST_RADIUS * (length or 1)

    def _is_last(self, model: Model) -> bool:
        """Whether the model's minimum is as near as the loss or the parameters can tell."""
        here, newton, precision = self._here, model.newton, self._precision
        assert newton is not None
        if newton.fall <= 4 * precision * abs(here.loss):
            return True
        return bool((abs(newton.move) <= 100 * precision * abs(here.x)).all())

    def _take_last(self, model: Model) -> float:
        """The loss can't judge this step, but the gradient that gave it is more exact."""
        here, newton = self._here, model.newton
        assert newton is not None
        trial = self.objective(self.objective.inside(here.x + newton.move))
        if trial.loss <= here.loss + 16 * self._precision * abs(here.loss):
            self._move_to(trial)
        self._end(judged(self.objective, self._here, self._origin, model), model)
        return newton.length

    def _verdict(self, model: Model) -> Outcome:
        if isinstance(model, IterativeModel) and model.newton is None:
            model.within(1e150)
        if not is_negligible(self.objective, self._here, model):
            explained = judged(self.objective, self._here, self._origin, None)
            return STALLED if explained is CONVERGED else explained
        return judged(self.objective, self._here, self._origin, model)

    def _needs_whole_hessian(self, outcome: Outcome, model: Model | None) -> bool:
        """Where the Gauss-Newton part is singular, it can't tell a minimum from a saddle."""
        if not self.objective.gauss_newton or self._numbers[_WHOLE]:
            return False
        singular = isinstance(model, DenseModel) and model.condition > self._precision**-1.75
        return outcome is STALLED or (singular and self._here.loss > 0)

    def _move_to(self, point: Point) -> None:
        """A later attempt shows only once it has done as well as the earlier ones."""
        if self._here is self.point or point.loss <= self.point.loss:
            self.point, self._x[:], self._numbers[_LOSS] = point, point.x, point.loss
        self._here, self._searcher[:] = point, point.x

    def _hidden_from(self, model: Model | None) -> Point | None:
        """A better point that the model doesn't show."""
        here, slight = self._here, sqrt(self._precision)
        if lower := off_the_plateau(self.objective, here, model):
            return lower
        lower = down_the_valley(self.objective, here, model, slight)
        # Where the parameters and the loss vanish together, there is always a better one.
        first = abs(self._origin)
        sizes = np.maximum(abs(here.x), np.where(first > 0, first, first.max()))
        if not (lower and (abs(lower.x - here.x) > slight * sizes).any()):
            return None
        self._scale[:] = 0
        return lower

    def _end(self, outcome: Outcome, model: Model | None = None) -> float:
        """End this attempt, and with it the search unless there is a doubt and another to make."""
        numbers, best, here = self._numbers, self.point, self._here
        if self._needs_whole_hessian(outcome, model):
            numbers[[_WHOLE, _COUNT, _RADIUS]] = 1, 0, 0
            return 0.0
        if lower := self._hidden_from(model):
            numbers[_RADIUS] = 0
            self._move_to(lower)
            return 0.0
        as_good = here.loss <= best.loss + self._precision**0.75 * abs(best.loss)
        sure = as_good and outcome is CONVERGED and not is_on_a_plateau(self.objective, here, model)
        numbers[_RADIUS] = 0
        if not sure and numbers[_ATTEMPT] + 1 < self._attempts:
            numbers[_ATTEMPT] += 1
            self._here, self._searcher[:] = self.objective(self._origin.copy()), self._origin
            numbers[[_WHOLE, _COUNT, _MARK]] = 0, 0, self._here.loss
            return 0.0
        if sure:
            self.point = here
        elif here is not best:
            self._here, numbers[_ATTEMPT], free = best, 0, self.objective.free(best)
            numbers[_WHOLE] = 1
            outcome = self._verdict(self._model(free)) if free is None or free.any() else CONVERGED
        self.outcome, numbers[_UNDER_WAY] = outcome, 0
        return 0.0


def _next_radius(radius: float, length: float, ratio: float) -> float:
    """`ratio` is the fall in the loss over the fall that the model promised."""
    if ratio < 0.25:
        return min(radius, length) * (0.5 if ratio > 0 else 0.25 if ratio > -10 else 0.1)
    if ratio > 0.75:
        return min(max(radius, length * (100 if abs(ratio - 1) < 1e-6 else 2)), 1e150)
    return radius
