"""The iterations of L-BFGS, on flat arrays."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .inverse_hessian import InverseHessian
from .line_search import line_search
from .solver import Box, Point

_NOISE = 4  # a change of the loss within this many rounding errors is no progress
_MOST_STALLS = 3  # iterations in a row without progress, before a restart
_MOST_RESTARTS = 2  # in a row without progress: one with each shape
# Up to this many parameters, their first values are taken for guesses of their sizes. More are
# likely to be random weights, whose sizes mean nothing.
_FEW = 16


class Descent:
    """Minimizes until no progress can be made at the precision of the arithmetic.

    There is no tolerance, so the scale of the loss doesn't matter. Where progress stops, the
    curvature is forgotten and descent starts again: first with each parameter measured against its
    own size, which frees those that bad scaling had left behind, and then without.

    All that the next iteration depends on is in `storage`, which starts as zeros.

    Args:
        evaluate: The loss and gradient at flat parameters.
        precision: The relative rounding error of the loss.
    """

    def __init__(
        self,
        storage: np.ndarray,
        size: int,
        memory: int,
        evaluate: Callable[[np.ndarray], Point],
        box: Box | None,
        precision: float,
    ) -> None:
        self.storage = storage
        self._counts, self.x = storage[:3], storage[3 : 3 + size]
        self._curvature = InverseHessian(storage[3 + size :], size, memory)
        self._evaluate, self._box, self._noise = evaluate, box, _NOISE * precision

    @staticmethod
    def length(size: int, memory: int) -> int:
        return 3 + size + InverseHessian.length(size, memory)

    def start_at(self, x: np.ndarray) -> bool:
        """Evaluate `x`. Unless that is where descent stood, start afresh and return True."""
        self.point = self._evaluate(x if self._box is None else self._box.clip(x))
        moved = not (self._curvature.shape.any() and np.array_equal(self.point.x, self.x))
        afresh = moved or self.stuck
        if afresh:
            self._counts[:] = 0, 0, self.point.loss
            self.x[:] = self.point.x
            self._forget(relative=len(x) <= _FEW)
        return afresh

    @property
    def restarts(self) -> float:
        """How many there have been since the last progress."""
        return self._counts.item(1)

    @property
    def stuck(self) -> bool:
        return self.restarts > _MOST_RESTARTS

    def give_up(self) -> None:
        self._counts[1] = _MOST_RESTARTS + 1

    def iterate(self) -> float:
        """Move `point` by one line search, and return the length of the step."""
        start, box = self.point, self.point.orthant or self._box
        if box is None:
            direction = self._curvature.direction(start.gradient)
        else:
            free = box.allows(start.x, -start.gradient)
            direction = self._curvature.direction(start.gradient * free)
            direction *= free & box.allows(start.x, direction)
        noise = self._noise * abs(start.loss)
        found = line_search(self._evaluate, start, direction, box, noise)
        if found is None:
            self._restart()
            return 0.0
        length, point = found
        change = point.gradient - start.gradient
        if start.orthant:  # where a parameter lands on a kink, the gradient's jump is no curvature
            free &= point.x != 0
        self._curvature.add(point.x - start.x, change if box is None else change * free)
        self.point, self.x[:] = point, point.x
        counts = self._counts  # stalls, restarts, and the loss after the latest progress
        if point.loss < counts.item(2) - noise:
            counts[0], counts[1], counts[2] = 0, 0, point.loss
        else:
            counts[0] += 1
            if counts[0] >= _MOST_STALLS:
                self._restart()
        return length

    def _restart(self) -> None:
        counts = self._counts
        counts[0], counts[1] = 0, counts[1] + 1
        self._forget(relative=counts[1] == 1)
        # Only a change of shared data may raise the mark, or noise could pass for progress forever.
        loss, self.point = self.point.loss, self._evaluate(self.point.x)
        if abs(self.point.loss - loss) > 2 * self._noise * abs(loss):
            counts[2] = self.point.loss

    def _forget(self, relative: bool) -> None:
        """Start again, with each parameter measured against its own size if `relative`."""
        squares = self.x * self.x
        self._curvature.forget(np.where(squares > 0, squares, 1) if relative else 1)
