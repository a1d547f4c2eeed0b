"""Adam and its close relatives."""

from __future__ import annotations

from typing import Any

from ..graph import Variable
from ..updates.rule import Pairs, context_of
from .moments import Moments, Scaled, _AdamLike, _Decaying, blend, with_defaults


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

    def _prepare(
        self,
        beta1_halflife: float = 7,
        beta2_halflife: float = 69,
        beta1_decay: float = 1,
        learning_rate: Any = 1e-4,
        **options: Any,
    ) -> None:
        self.beta1_decay = beta1_decay
        options.update(beta1_halflife=beta1_halflife, beta2_halflife=beta2_halflife)
        super()._prepare(learning_rate=learning_rate, **options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        context, beta1 = moments.context, self.beta1
        if self.beta1_decay != 1:
            decay = context.hyper("beta1_decay", self.beta1_decay)
            beta1 = context.scalar(beta1 * decay ** context.builder.step())
        return moments.pairs(
            moments.step(moments.mean(grad, beta1), moments.root_mean_square(grad))
        )


class AdamW(_AdamLike):
    r"""Adam with weight decay that bypasses the adaptive scaling.

    .. math::
        p \leftarrow p - \alpha \left(\frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda p\right)

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8, `weight_decay` 0.01.

    Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, weight_decay=0.01))


class Adamax(_AdamLike):
    r"""Adam with a fading maximum in place of the root mean square.

    .. math::
        u \leftarrow \max(\beta_2 u, |g| + \epsilon), \qquad p \leftarrow p - \alpha \hat m / u

    Defaults: `learning_rate` 2e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", Algorithm 2.
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=2e-3))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        mean, largest = moments.mean(grad), moments.state("largest")
        new_largest = moments.tensor.maximum(self.beta2 * largest, abs(grad) + self.epsilon)
        return moments.pairs(moments.step(mean, Scaled(moments.keep(largest, new_largest))))


class NAdam(_AdamLike):
    r"""Adam with Nesterov's momentum: the mean is taken one step further on.

    .. math::
        \hat m = \frac{\beta_1 m}{1 - \beta_1^{t+1}} + \frac{(1 - \beta_1) g}{1 - \beta_1^t},
        \qquad p \leftarrow p - \alpha \frac{\hat m}{\sqrt{\hat v} + \epsilon}

    Defaults: `learning_rate` 2e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Dozat (2016), "Incorporating Nesterov Momentum into Adam", with a constant momentum.
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=2e-3))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        mean = moments.nesterov_mean(grad, self.beta1)
        return moments.pairs(moments.step(mean, moments.root_mean_square(grad)))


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

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        tensor, filled = moments.tensor, moments.filled(self.beta2)
        limit = 2 / moments.filled(self.beta2, 1) - 1
        length = limit - 2 * moments.count * (1 - filled) / filled
        ratio = (limit - 4) * (limit - 2) * length / ((length - 4) * (length - 2) * limit)
        mean, (spread, factor), ready = (
            moments.mean(grad),
            moments.root_mean_square(grad),
            length >= 5,
        )
        factor = tensor.switch(ready, factor * tensor.sqrt(abs(ratio)), 1)
        return moments.pairs(moments.step(mean, Scaled(tensor.switch(ready, spread, 1), factor)))


class AdaBelief(_AdamLike):
    r"""Adam scaled by how far gradients stray from their mean, and not by their size.

    .. math:: v \leftarrow \beta_2 v + (1 - \beta_2)(g - m)^2 + \epsilon

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, and `epsilon` 1e-16 as in Optax.

    Zhuang et al. (2020), "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, rms_regularizer=1e-16))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        mean, squares = moments.mean(grad), moments.state("squares")
        surprise = grad - mean.array
        new_squares = blend(self.beta2, squares, surprise * surprise) + self.epsilon
        return moments.pairs(moments.step(mean, moments.root(moments.keep(squares, new_squares))))


class Yogi(_AdamLike):
    r"""Adam whose :math:`v` changes by addition, so that it can't fall quickly. It starts at 1e-6.

    .. math:: v \leftarrow v - (1 - \beta_2) \operatorname{sign}(v - g^2) g^2

    Defaults: `learning_rate` 1e-2, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-3.

    Zaheer, Reddi, Sachan, Kale and Kumar (2018), "Adaptive Methods for Nonconvex Optimization".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=1e-2, rms_regularizer=1e-3))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        mean, squares, square = moments.mean(grad), moments.state("squares", 1e-6), grad * grad
        change = (1 - self.beta2) * moments.context.library.sign(squares - square) * square
        return moments.pairs(
            moments.step(mean, moments.root(moments.keep(squares, squares - change)))
        )


class Lion(_Decaying):
    r"""Steps of one size, by the sign of a mean gradient. It keeps half as much state as Adam.

    .. math::
        p \leftarrow p - \alpha \operatorname{sign}(\beta_1 m + (1 - \beta_1) g), \qquad
        m \leftarrow \beta_2 m + (1 - \beta_2) g

    Defaults: `learning_rate` 1e-4, `beta1` 0.9, `beta2` 0.99.

    Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=1e-4, beta2=0.99))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        context = context_of(self)
        mean = context.state(param, "mean")
        yield mean, blend(self.beta2, mean, grad)
        yield param, self.learning_rate * context.library.sign(blend(self.beta1, mean, grad))
