"""L-BFGS, with its answer checked by second derivatives."""

from __future__ import annotations

import numpy as np

from .lbfgs import Descent
from .models import MOST_DENSE, DenseModel, IterativeModel, by_curvature, differences
from .solver import Memory, Objective, Outcome, Solver
from .trust_region import TrustRegion
from .verdict import STALLED, is_negligible, is_on_a_plateau, judged

_FEW = 32  # parameters, for which a whole Hessian costs less than two more restarts
_WELL_CONDITIONED = 1e-2  # times the inverse of the differences' relative error


class CheckedDescent(Solver):
    """L-BFGS can't tell a minimum from a narrow valley in which it has got stuck.

    So where it stops, differences of the gradient measure the curvature. If they leave any doubt
    and the problem is small, Newton's method takes over.
    """

    def __init__(self, objective: Objective, memory: Memory, pairs: int) -> None:
        super().__init__(objective, memory)
        size = objective.size
        storage = memory.array("memory", Descent.length(size, pairs))
        self._descent = Descent(storage, size, pairs, objective, objective.box, objective.precision)
        self._origin = memory.array("origin", size)
        self._iterations = memory.array("iterations", 1)
        self._newton: TrustRegion | None = None

    def start(self, x: np.ndarray) -> None:
        self.outcome = self._newton = None
        if "trust_region" in self.memory:  # which had taken over
            newton = TrustRegion(self.objective, self.memory)
            if newton.stands_at(x):
                newton.start(x)
                self._newton, self.point = newton, newton.point
                return
            del self.memory["trust_region"]
        if self._descent.start_at(x):
            self._origin[:], self._iterations[:] = self._descent.x, 0
        self.point = self._descent.point

    def step(self) -> float:
        if self._newton:
            length = self._newton.step()
            self.point, self.outcome = self._newton.point, self._newton.outcome
            return length
        descent, restarts = self._descent, self._descent.restarts
        length, self.point = descent.iterate(), descent.point
        self.outcome = self.runaway()
        early = descent.restarts == 1 > restarts and self.objective.size <= _FEW
        if not self.outcome and (early or descent.stuck):
            self.outcome = self._check()
        if self.outcome:
            descent.give_up()
        elif descent.stuck or self._is_crawling():
            descent.give_up()
            self._newton = TrustRegion(self.objective, self.memory)
            self._newton.start_afresh(self.point, self._origin)
        return length

    def _is_crawling(self) -> bool:
        """Whether it has cost as much as some tens of Newton's iterations would."""
        self._iterations += 1
        size = self.objective.size
        return size <= MOST_DENSE and self._iterations.item() > 300 + 20 * size

    def _check(self) -> Outcome | None:
        """None means that it isn't settled."""
        objective, point = self.objective, self.point
        free, products = objective.free(point), differences(objective, point)
        if not (point.gradient if free is None else point.gradient[free]).any() and not point.loss:
            return judged(objective, point, self._origin, None)
        if free is not None and not free.any():
            return judged(objective, point, self._origin, None)
        small = objective.size <= MOST_DENSE
        model: DenseModel | IterativeModel
        if objective.size <= _FEW or (small and objective.evaluations > 2 * objective.size):
            model = DenseModel(products, point, free, by_curvature, objective.precision, False)
            clear = model.condition < _WELL_CONDITIONED / objective.precision**0.5
            clear = clear and not is_on_a_plateau(objective, point, model)
        else:  # a search that was short for its size met no narrow valley
            model = IterativeModel(products, point, free, 1e-3, 5 + objective.evaluations // 10)
            model.within(1e150)
            clear = True
        if clear and is_negligible(objective, point, model):
            return judged(objective, point, self._origin, model)
        return None if small else STALLED
