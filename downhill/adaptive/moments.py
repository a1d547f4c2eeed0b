"""What the rules that keep running means of the gradient have in common."""

from __future__ import annotations

from numbers import Integral
from typing import Any, ClassVar

from ..graph import Variable
from ..updates.rule import Pairs
from .rms import _Regularized, blend


def whole(name: str, value: Any, least: int) -> int:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number from {least} up, found {value!r}")
    return int(value)


class _Decaying(_Regularized):
    """A rule with `beta1` and `beta2`. A subclass lists the defaults in which it differs."""

    _betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    _usual: ClassVar[dict[str, float]] = {"learning_rate": 1e-3}

    def _prepare(
        self,
        beta1: Any = None,
        beta2: Any = None,
        beta1_halflife: float | None = None,
        beta2_halflife: float | None = None,
        **options: Any,
    ) -> None:
        if beta1 is None and beta1_halflife is None:
            beta1 = self._betas[0]
        if beta2 is None and beta2_halflife is None:
            beta2 = self._betas[1]
        self.beta1 = self._decay("beta1", beta1, "beta1_halflife", beta1_halflife)
        self.beta2 = self._decay("beta2", beta2, "beta2_halflife", beta2_halflife)
        super()._prepare(**{**self._usual, **options})

    def _count(self) -> Variable:
        """This step's number, from 1."""
        return self._builder.step() + 1

    def _filled(self, decay: Variable, count: Variable = None) -> Variable:
        """The bias correction 1 - decay ** count, in float64: the power is often close to 1."""
        return 1 - self._tensor.cast(decay, "float64") ** (
            self._count() if count is None else count
        )

    def _scalar(self, value: Variable) -> Variable:
        """A scalar in the parameters' dtype, so that arithmetic on arrays stays in it."""
        return self._tensor.cast(value, self._builder.dtype)


class _AdamLike(_Decaying):
    """Adam in three parts, each of which a relative may replace.

    A part puts the new values of its state in `state`.
    """

    def _prepare(self, amsgrad: bool = False, **options: Any) -> None:
        self.amsgrad = amsgrad
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        state: dict[Variable, Variable] = {}
        state[param] = self._adam_step(param, grad, state, self.learning_rate)
        return state.items()

    def _adam_step(self, param: Variable, grad: Variable, state: dict, rate: Any) -> Variable:
        # The corrections are folded into scalars, which leaves one root and one division.
        mean, mean_factor = self._numerator(param, grad, state)
        spread, spread_factor = self._denominator(param, grad, state)
        return self._scalar(rate * mean_factor / spread_factor) * mean / spread

    def _numerator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, Variable]:
        """An array and a scalar whose product is the corrected mean."""
        return self._mean(param, grad, state, self.beta1), 1 / self._filled(self.beta1)

    def _denominator(
        self, param: Variable, grad: Variable, state: dict
    ) -> tuple[Variable, Variable]:
        """The same for the corrected root mean square, with epsilon added."""
        root = self._tensor.sqrt(self._filled(self.beta2))
        # For lazy tables, torch's SparseAdam adds epsilon before the correction.
        lazy = self._builder.lookups(param)
        epsilon = self.epsilon if lazy else self._scalar(self.epsilon * root)
        return self._tensor.sqrt(self._squares(param, grad, state)) + epsilon, 1 / root

    def _mean(self, param: Variable, grad: Variable, state: dict, decay: Variable) -> Variable:
        mean = self._state(param, "mean")
        state[mean] = blend(decay, mean, grad)
        return state[mean]

    def _squares(self, param: Variable, grad: Variable, state: dict) -> Variable:
        squares = self._state(param, "squares")
        state[squares] = blend(self.beta2, squares, grad * grad)
        return self._peak(param, state[squares], state)

    def _peak(self, param: Variable, value: Variable, state: dict) -> Variable:
        """`value`, or with `amsgrad` the largest that it has been."""
        if not self.amsgrad:
            return value
        peak = self._state(param, "peak")
        state[peak] = self._tensor.maximum(peak, value)
        return state[peak]

    def _nesterov_mean(
        self, param: Variable, grad: Variable, state: dict, decay: Variable
    ) -> Variable:
        """The corrected mean as it would be after one more step with the same gradient."""
        of_mean = self._scalar(decay / self._filled(decay, self._count() + 1))
        of_grad = self._scalar((1 - decay) / self._filled(decay))
        return of_mean * self._mean(param, grad, state, decay) + of_grad * grad
