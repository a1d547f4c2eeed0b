"""Equalities and inequalities, by the augmented Lagrangian of Hestenes, Powell and Rockafellar."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from .solver import Memory, Objective, Outcome, Point, Solver

_MOST_GROWTH = 1e14  # of a penalty, before its condition counts as impossible
_MOST_ROUNDS = 200


class Constrained(Objective):
    """The loss, plus ``penalty * miss**2 / 2 - multiplier * miss`` for each condition.

    An equality's miss is its value. An inequality's is that or ``multiplier / penalty``, whichever
    is less. Where a penalty is 0 its condition is left out.

    Attributes:
        is_equality: For each condition.
    """

    is_equality: np.ndarray

    @abstractmethod
    def weigh(self, multipliers: np.ndarray, penalties: np.ndarray) -> None: ...

    @abstractmethod
    def condition_name(self, index: int) -> str: ...


class Lagrangian(Solver):
    """Has an inner solver minimize that, moves the multipliers, and raises the penalties of the
    conditions that lag, until all hold."""

    objective: Constrained
    monotone = False

    def __init__(
        self, objective: Constrained, memory: Memory, inner: Callable[[Objective, Memory], Solver]
    ) -> None:
        super().__init__(objective, memory)
        self._inner = inner(objective, memory)
        count, size = len(objective.is_equality), objective.size
        self._rounds = memory.array("rounds", 1)
        self._x, self._round_start = memory.array("places", 2 * size).reshape(2, size)
        parts = memory.array("conditions", 5 * count).reshape(5, count)
        self._multipliers, self._penalties, self._first_penalties, self._sizes, self._misses = parts

    def start(self, x: np.ndarray) -> None:
        x, self.outcome = self.objective.inside(x), None
        if not (self._rounds[0] and np.array_equal(x, self._x)):
            self._begin(x)
        self.objective.weigh(self._multipliers, self._penalties)
        self._inner.start(x)
        self.point, self._x[:] = self._inner.point, x

    def step(self) -> float:
        inner = self._inner
        length = inner.step()
        self.point = inner.point
        if inner.outcome:
            self._end_round(inner.outcome)
        self._x[:] = self.point.x
        return length

    def _begin(self, x: np.ndarray) -> None:
        """Measure the loss and each condition against how much they vary around `x`."""
        self._multipliers[:] = self._penalties[:] = 0
        self.objective.weigh(self._multipliers, self._penalties)
        point = self.objective(x)
        reach = np.where(x != 0, abs(x), abs(x).max() or 1)
        self._sizes[:] = self._variation(point, reach)
        self._sizes[self._sizes == 0] = 1
        loss = max(abs(point.loss), abs(point.gradient).dot(reach)) or 1
        self._penalties[:] = self._first_penalties[:] = 100 * loss / self._sizes**2
        self._rounds[0], self._misses[:], self._round_start[:] = 1, np.inf, x

    def _variation(self, point: Point, reach: np.ndarray) -> np.ndarray:
        moves = np.random.RandomState(0).uniform(-0.1, 0.1, (4, len(reach))) * reach
        nearby = [
            self.objective(self.objective.inside(point.x + move)).conditions for move in moves
        ]
        changes = 20 * abs(np.array(nearby) - point.conditions)
        return np.nan_to_num([*changes, abs(point.conditions)], posinf=0).max(axis=0)

    def _end_round(self, outcome: Outcome) -> None:
        objective, values, penalties = self.objective, self.point.conditions, self._penalties
        misses = np.where(
            objective.is_equality, values, np.minimum(values, self._multipliers / penalties)
        )
        sizes = np.minimum(self._sizes, self._variation(self.point, abs(self.point.x)))
        relative = abs(misses) / np.maximum(sizes, 1e-3 * self._sizes)
        lagging = relative > objective.precision**0.7
        exhausted = (penalties > _MOST_GROWTH * self._first_penalties).any()
        exhausted |= self._rounds[0] >= _MOST_ROUNDS
        if outcome.reason == "diverged" and not exhausted:  # the penalties couldn't hold it
            penalties *= 1000
        elif outcome.reason == "diverged" or not lagging.any():
            self.outcome = outcome
        elif exhausted:
            worst = int(relative.argmax())
            message = (
                "the constraints can't all be met from this start: "
                f"{objective.condition_name(worst)} is violated by {abs(misses[worst]):.3g}; "
                "check that they agree with each other and with the bounds"
            )
            met = relative[worst] < objective.precision**0.4
            self.outcome = outcome if met else Outcome("infeasible", message)
        else:
            self._multipliers -= penalties * misses
            penalties[lagging & (abs(misses) > 0.1 * self._misses)] *= 10
            self._misses[:], self._round_start[:] = abs(misses), self.point.x
        self._rounds[0] = 0 if self.outcome else self._rounds[0] + 1
        if not self.outcome:
            objective.weigh(self._multipliers, penalties)
            self._inner.start(self._round_start.copy())
            self.point = self._inner.point
