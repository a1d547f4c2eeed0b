"""Adam and its close relatives."""

from __future__ import annotations

from typing import Any

from ..graph import Variable
from ..updates.rule import Pairs
from .moments import _AdamLike, _Decaying
from .rms import blend


class Adam(_AdamLike):
    r"""Adaptive moment estimation.

    With :math:`m` and :math:`v` the running means of :math:`g` and :math:`g^2`, at step :math:`t`:

    .. math::
        \hat m = \frac{m}{1 - \beta_1^t}, \qquad \hat v = \frac{v}{1 - \beta_2^t}, \qquad
        p \leftarrow p - \alpha \frac{\hat m}{\sqrt{\hat v} + \epsilon}

    The decays are `beta1` and `beta2`, or else `beta1_halflife` (7) and `beta2_halflife` (69).
    `beta1_decay` multiplies :math:`\beta_1` after each step. With `amsgrad`, here and in Adam's
    relatives, the largest :math:`v` so far stands in for :math:`v`.

    Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", Algorithm 1; Reddi, Kale
    and Kumar (2018), "On the Convergence of Adam and Beyond".
    """

    _usual = {"learning_rate": 1e-4}

    def _prepare(
        self,
        beta1_halflife: float = 7,
        beta2_halflife: float = 69,
        beta1_decay: float = 1,
        **options: Any,
    ) -> None:
        self.beta1_decay = beta1_decay
        super()._prepare(beta1_halflife=beta1_halflife, beta2_halflife=beta2_halflife, **options)

    def _numerator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, Variable]:
        beta1 = self.beta1
        if self.beta1_decay != 1:
            decay = self._hyper("beta1_decay", self.beta1_decay)
            beta1 = self._scalar(beta1 * decay ** self._builder.step())
        return self._mean(param, grad, state, beta1), 1 / self._filled(self.beta1)


class AdamW(_AdamLike):
    r"""Adam with weight decay that bypasses the adaptive scaling.

    .. math::
        p \leftarrow p - \alpha \left(\frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda p\right)

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8, `weight_decay` 0.01.

    Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """

    _usual = {"learning_rate": 1e-3, "weight_decay": 0.01}


class Adamax(_AdamLike):
    r"""Adam with a fading maximum in place of the root mean square.

    .. math::
        u \leftarrow \max(\beta_2 u, |g| + \epsilon), \qquad p \leftarrow p - \alpha \hat m / u

    Defaults: `learning_rate` 2e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", Algorithm 2.
    """

    _usual = {"learning_rate": 2e-3}

    def _denominator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, int]:
        largest = self._state(param, "largest")
        state[largest] = self._tensor.maximum(self.beta2 * largest, abs(grad) + self.epsilon)
        return self._peak(param, state[largest], state), 1


class NAdam(_AdamLike):
    r"""Adam with Nesterov's momentum: the mean is taken one step further on.

    .. math::
        \hat m = \frac{\beta_1 m}{1 - \beta_1^{t+1}} + \frac{(1 - \beta_1) g}{1 - \beta_1^t},
        \qquad p \leftarrow p - \alpha \frac{\hat m}{\sqrt{\hat v} + \epsilon}

    Defaults: `learning_rate` 2e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Dozat (2016), "Incorporating Nesterov Momentum into Adam", with a constant momentum.
    """

    _usual = {"learning_rate": 2e-3}

    def _numerator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, int]:
        return self._nesterov_mean(param, grad, state, self.beta1), 1


class RAdam(_AdamLike):
    r"""Rectified Adam: smaller steps while :math:`v` rests on few gradients, in place of a warm-up.

    With :math:`\rho_\infty = 2 / (1 - \beta_2) - 1` and
    :math:`\rho = \rho_\infty - 2 t \beta_2^t / (1 - \beta_2^t)`, Adam's step is multiplied by

    .. math::
        r = \sqrt{\frac{(\rho - 4)(\rho - 2)\rho_\infty}{(\rho_\infty - 4)(\rho_\infty - 2)\rho}}

    Until :math:`\rho` reaches 5 the step is :math:`\alpha \hat m`.

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
    """

    def _denominator(
        self, param: Variable, grad: Variable, state: dict
    ) -> tuple[Variable, Variable]:
        tensor, filled = self._tensor, self._filled(self.beta2)
        limit = 2 / self._filled(self.beta2, 1) - 1
        length = limit - 2 * self._count() * (1 - filled) / filled
        ratio = (limit - 4) * (limit - 2) * length / ((length - 4) * (length - 2) * limit)
        spread, factor = super()._denominator(param, grad, state)
        ready = length >= 5
        return (
            tensor.switch(ready, spread, 1),
            tensor.switch(ready, factor * tensor.sqrt(abs(ratio)), 1),
        )


class AdaBelief(_AdamLike):
    r"""Adam scaled by how far gradients stray from their mean, and not by their size.

    .. math:: v \leftarrow \beta_2 v + (1 - \beta_2)(g - m)^2 + \epsilon

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, and `epsilon` 1e-16 as in Optax.

    Zhuang et al. (2020), "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients".
    """

    _usual = {"learning_rate": 1e-3, "rms_regularizer": 1e-16}

    def _squares(self, param: Variable, grad: Variable, state: dict) -> Variable:
        squares, surprise = self._state(param, "squares"), grad - state[self._state(param, "mean")]
        state[squares] = blend(self.beta2, squares, surprise * surprise) + self.epsilon
        return self._peak(param, state[squares], state)


class Yogi(_AdamLike):
    r"""Adam whose :math:`v` changes by addition, so that it can't fall quickly. It starts at 1e-6.

    .. math:: v \leftarrow v - (1 - \beta_2) \operatorname{sign}(v - g^2) g^2

    Defaults: `learning_rate` 1e-2, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-3.

    Zaheer, Reddi, Sachan, Kale and Kumar (2018), "Adaptive Methods for Nonconvex Optimization".
    """

    _usual = {"learning_rate": 1e-2, "rms_regularizer": 1e-3}

    def _squares(self, param: Variable, grad: Variable, state: dict) -> Variable:
        squares, square = self._state(param, "squares", 1e-6), grad * grad
        state[squares] = squares - (1 - self.beta2) * self._library.sign(squares - square) * square
        return self._peak(param, state[squares], state)


class Lion(_Decaying):
    r"""Steps of one size, by the sign of a mean gradient. It keeps half as much state as Adam.

    .. math::
        p \leftarrow p - \alpha \operatorname{sign}(\beta_1 m + (1 - \beta_1) g), \qquad
        m \leftarrow \beta_2 m + (1 - \beta_2) g

    Defaults: `learning_rate` 1e-4, `beta1` 0.9, `beta2` 0.99.

    Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".
    """

    _betas = (0.9, 0.99)
    _usual = {"learning_rate": 1e-4}

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        mean = self._state(param, "mean")
        yield mean, blend(self.beta2, mean, grad)
        yield param, self.learning_rate * self._library.sign(blend(self.beta1, mean, grad))
