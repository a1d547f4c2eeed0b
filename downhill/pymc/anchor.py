"""Less noise from minibatches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..graph import Variable
from .density import Density, Point, flat


class Anchor:
    """Takes most of the minibatches' noise out of the loss, and leaves its expectation.

    Near a point whose loss and gradient on all rows are known, a minibatch errs as it does at that
    point. Johnson and Zhang (2013), "Accelerating Stochastic Gradient Descent using Predictive
    Variance Reduction".
    """

    def __init__(self, density: Density, like: Point, on_all_rows: Callable[..., list]) -> None:
        self._density, self._like, self._on_all_rows = density, like, on_all_rows
        zeros = {"anchor": 0 * flat(like), "anchor_loss": 0.0, "anchor_gradient": 0 * flat(like)}
        self.untrained = [density.library.shared(value, name) for name, value in zeros.items()]

    def move_to(self, x: np.ndarray) -> None:
        for variable, value in zip(self.untrained, [x, *self._on_all_rows(x)]):
            variable.set_value(np.asarray(value, "float64"))

    def error_at(self, draw: Variable) -> Variable:
        x, whole_loss, whole_gradient = self.untrained
        loss, gradient = self._density.with_gradient(x, self._like)
        return loss - whole_loss + ((draw - x) * (gradient - whole_gradient)).sum()
