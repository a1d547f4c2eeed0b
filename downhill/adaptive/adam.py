"""Adam and its close relatives."""

from __future__ import annotations

from typing import Any

from ..graph import Variable
from ..updates.rule import Pairs
from .rms import _Regularized, blend


class Adam(_Regularized):
    r"""Adaptive moment estimation.

    With :math:`m` and :math:`v` the running means of :math:`g` and :math:`g^2`, at step :math:`t`:

    .. math::
        \hat m = \frac{m}{1 - \beta_1^t}, \qquad \hat v = \frac{v}{1 - \beta_2^t}, \qquad
        p \leftarrow p - \alpha \frac{\hat m}{\sqrt{\hat v} + \epsilon}

    The decays are `beta1` and `beta2`, or else `beta1_halflife` (7) and `beta2_halflife` (69).
    `beta1_decay` multiplies :math:`\beta_1` after each step.

    Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", Algorithm 1.
    """

    def _prepare(
        self,
        beta1: Any = None,
        beta2: Any = None,
        beta1_halflife: float = 7,
        beta2_halflife: float = 69,
        beta1_decay: float = 1,
        **options: Any,
    ) -> None:
        self.beta1 = self._decay("beta1", beta1, "beta1_halflife", beta1_halflife)
        self.beta2 = self._decay("beta2", beta2, "beta2_halflife", beta2_halflife)
        self.beta1_decay = beta1_decay
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        sqrt = self._tensor.sqrt
        mean, squares = self._state(param, "mean"), self._state(param, "squares")
        beta1 = self.beta1
        if self.beta1_decay != 1:
            beta1 = beta1 * self._power(self._hyper("beta1_decay", self.beta1_decay), 0)
        new_mean = blend(self._scalar(beta1), mean, grad)
        new_squares = blend(self.beta2, squares, grad * grad)
        # The corrections are folded into scalars, which leaves one root and one division.
        root = sqrt(1 - self._power(self.beta2))
        rate = self._scalar(self.learning_rate * root / (1 - self._power(self.beta1)))
        # For lazy tables, torch's SparseAdam adds epsilon before the correction.
        epsilon = (
            self.epsilon if self._builder.lookups(param) else self._scalar(self.epsilon * root)
        )
        yield mean, new_mean
        yield squares, new_squares
        yield param, rate * new_mean / (sqrt(new_squares) + epsilon)

    def _power(self, decay: Variable, ahead: int = 1) -> Variable:
        """`decay` to the power of this step's number, in float64: it is often close to 1."""
        return self._tensor.cast(decay, "float64") ** (self._builder.step() + ahead)

    def _scalar(self, value: Variable) -> Variable:
        return self._tensor.cast(value, self._builder.dtype)
