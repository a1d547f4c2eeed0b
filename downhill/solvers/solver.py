"""What a solver is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FARTHEST = 1e140  # a search that never turns upwards ends beyond this


class Box(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, self.low), self.high)

    def mirror(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`x` reflected at the bounds until it is within them, and the derivative of that."""
        nearest, width = self.clip(x), self.high - self.low
        depth = np.where(width > 0, abs(x - nearest) % (2 * width), 0)
        returning = depth > width
        depth = np.where(returning, 2 * width - depth, depth)
        signs = np.where((x == nearest) | returning, 1, -1) * (width > 0)
        return self.clip(nearest + np.sign(nearest - x) * depth), signs

    def allows(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Which elements of `x` can move that way."""
        return np.where(direction > 0, x < self.high, x > self.low)


class Point(NamedTuple):
    """Flat parameters, and what was measured there.

    Attributes:
        loss: What is minimized. With constraints, it isn't the user's loss.
        conditions: The values of the equalities, and then of the inequalities.
        orthant: If there are kinks at 0, bounds that also keep a step from crossing those.
    """

    x: np.ndarray
    loss: float
    gradient: np.ndarray
    monitors: Sequence[float] = ()
    conditions: np.ndarray = np.zeros(0)
    orthant: Box | None = None


class Objective(ABC):
    """Attributes:
    size: The number of parameters.
    box: Their bounds, if they have any.
    dtype: The narrowest that the loss is computed in.
    evaluations: How many points have been measured.
    gauss_newton: Whether its curvature is only the Gauss-Newton part of the Hessian.
    smooth: Whether it has none of the operations that are known for kinks.
    """

    size: int
    box: Box | None = None
    dtype: np.dtype = np.dtype("float64")
    evaluations = 0
    gauss_newton = False
    smooth = True

    @property
    def precision(self) -> float:
        """The relative rounding error of the loss."""
        return 2.0**-52 if self.dtype.itemsize == 8 else float(np.finfo(self.dtype).eps)

    @abstractmethod
    def __call__(self, x: np.ndarray) -> Point: ...

    @abstractmethod
    def products(self, x: np.ndarray, directions: np.ndarray, whole: bool) -> np.ndarray | None:
        """The curvature at `x` times each row of `directions`, or None if the graph has none.

        `whole` asks for the Hessian in any case.
        """

    def name(self, index: int) -> str:
        """What the user calls one of the parameters."""
        return f"parameter {index}"

    def inside(self, x: np.ndarray) -> np.ndarray:
        return x if self.box is None else self.box.clip(x)

    def free(self, point: Point) -> np.ndarray | None:
        """Which parameters no bound holds back, or None if all are free."""
        box = point.orthant or self.box
        if box is None:
            return None
        free = box.allows(point.x, -point.gradient)
        free |= (point.gradient == 0) & (box.low < box.high)
        return None if free.all() else free


class Outcome(NamedTuple):
    """A stop reason, and what to warn of."""

    reason: str
    message: str | None = None


CONVERGED = Outcome("converged")


class Memory(dict):
    """A solver's state between iterations, as named flat arrays. Checkpoints save it."""

    def array(self, name: str, length: int) -> np.ndarray:
        """The array of this name. It starts as zeros, and is changed in place."""
        if name not in self or len(self[name]) != length:
            self[name] = np.zeros(length)
        return self[name]


class Solver(ABC):
    """All that its next iteration depends on must be in `point` and `memory`.

    Attributes:
        point: The latest accepted point.
        outcome: Set once it has stopped.
        monotone: Whether each point is better than the last by the user's loss alone.
    """

    point: Point
    outcome: Outcome | None = None
    monotone = True

    def __init__(self, objective: Objective, memory: Memory) -> None:
        self.objective, self.memory = objective, memory

    def start(self, x: np.ndarray) -> None:
        """Begin at `x`. If that is where `memory` left off, go on as if there had been no pause."""
        self.point, self.outcome = self.objective(self.objective.inside(x)), None

    @abstractmethod
    def step(self) -> float:
        """Move `point` by one iteration or set `outcome`, and return the length of the step."""

    def runaway(self) -> Outcome | None:
        """Progress also ends where the range of floats does, which is no minimum."""
        point = self.point
        if point.loss < 0:
            lowest = -(float(np.finfo(self.objective.dtype).max) ** 0.9)
            if point.loss < lowest or abs(point.x).max() > _FARTHEST:
                return Outcome(
                    "diverged", "the loss falls without limit: check its sign, or add bounds"
                )
        return None
