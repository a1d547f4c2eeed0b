"""Telling a density without a maximum from one whose mode is far off, or on a bound."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..graph import Variable
from ..training.state import RunState

# Distances from the start in the unconstrained space, where each unit is a factor of e.
_FAR, _TOO_FAR, _BACK = 12, 30, 3
_STEEP = 0.05  # a change of the log density


class Unbounded:
    """A callback that ends a run in which the density is still rising, far out towards a bound.

    Args:
        params: Each parameter, by name.
        transformed: The names of those that stand for constrained variables.
        jacobian_slopes: Gives the gradient of the log Jacobian of one of those.

    Attributes:
        name: The parameters that ran away, if any did.
    """

    changes_nothing = True

    def __init__(
        self,
        params: Mapping[str, Variable],
        transformed: set[str],
        jacobian_slopes: Callable[[str], np.ndarray],
    ) -> None:
        self._params, self._jacobian_slopes = params, jacobian_slopes
        self._origins = {k: param.get_value() for k, param in params.items() if k in transformed}
        self._limit: float = _TOO_FAR
        self.name: str | None = None

    def __call__(self, run: RunState) -> None:
        if back := self._beyond(self._limit):
            self._judge(run.optimizer, back)
            self._limit *= 2
        elif run.epoch % 100 == 0:
            self.look(run.optimizer, False)
        if self.name:
            run.stop_reason = "callback"

    def look(self, optimizer: Any, is_stuck: bool) -> None:
        """A solver may also get stuck on the way, or run out of digits."""
        back = None if self.name else self._beyond(_FAR)
        if back and (is_stuck or self._is_rounding(optimizer)):
            self._judge(optimizer, back)

    def bounds(self) -> dict[Variable, tuple[np.ndarray, np.ndarray]]:
        """That hold the elements which have run away, and keep others from going much further."""
        found, held = {}, self._beyond(_FAR)
        for name, origin in self._origins.items():
            param = self._params[name]
            value, is_held = param.get_value(), held.get(name, 0) != 0
            reach = np.where(self._jacobian_slopes(name) == 0, np.inf, _TOO_FAR)
            low, high = np.minimum(value, origin - reach), np.maximum(value, origin + reach)
            found[param] = np.where(is_held, value, low), np.where(is_held, value, high)
        return found

    def _beyond(self, limit: float) -> dict[str, np.ndarray]:
        """For each parameter with elements that have gone so far towards a bound, the way back."""
        found = {}
        for name, origin in self._origins.items():
            moved = self._params[name].get_value(borrow=True) - origin
            if (far := abs(moved) > limit).any():
                # Some transforms are linear in some elements, which may go as far as they like.
                far &= self._jacobian_slopes(name) * np.sign(moved) < -0.25
                if far.any():
                    found[name] = -_BACK * np.sign(moved) * far
        return found

    def _judge(self, optimizer: Any, back: Mapping[str, np.ndarray]) -> None:
        if self._rise(optimizer, lambda name, value: value + back.get(name, 0)) > _STEEP:
            self.name = ", ".join(back)

    def _is_rounding(self, optimizer: Any) -> bool:
        rng = np.random.default_rng(0)

        def nudged(name: str, value: np.ndarray) -> np.ndarray:
            return value + np.spacing(value) * rng.integers(-8, 9, value.shape)

        return abs(self._rise(optimizer, nudged)) > _STEEP

    def _rise(self, optimizer: Any, move: Callable[[str, np.ndarray], np.ndarray]) -> float:
        here = {name: param.get_value() for name, param in self._params.items()}
        loss = optimizer.evaluate()["loss"]
        try:
            for name, param in self._params.items():
                param.set_value(np.asarray(move(name, here[name]), param.dtype))
            return optimizer.evaluate()["loss"] - loss
        finally:
            for name, param in self._params.items():
                param.set_value(here[name])
