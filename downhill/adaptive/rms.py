"""Rules that divide the gradient by a root of summed or averaged squares."""

from __future__ import annotations

from typing import Any

from ..base import Optimizer
from ..graph import Variable
from ..updates.builder import Updates
from ..updates.hyper import is_number
from ..updates.rule import Pairs


def blend(decay: Variable, mean: Variable, value: Variable) -> Variable:
    """A running mean after one more value."""
    return decay * mean + (1 - decay) * value


class _Regularized(Optimizer):
    """A rule with an :math:`\\epsilon`, spelt `epsilon` or `rms_regularizer`."""

    def _prepare(self, rms_regularizer: float = 1e-8, epsilon: Any = None, **options: Any) -> None:
        name, value = (
            ("rms_regularizer", rms_regularizer) if epsilon is None else ("epsilon", epsilon)
        )
        if is_number(value) and value < 0:
            raise ValueError(f"{name} must be a non-negative number, found {value}")
        self.epsilon, self.rms_regularizer = self._hyper(name, value), value
        super()._prepare(**options)

    def _decay(self, name: str, decay: Any, halflife_name: str, halflife: Any) -> Variable:
        """The decay of a running mean, given as such or else as a half-life in steps."""
        setattr(self, halflife_name, halflife)
        if decay is None:
            return self._hyper(halflife_name, halflife)
        return self._fraction(name, decay)

    def _fraction(self, name: str, value: Any) -> Variable:
        if is_number(value) and not 0 <= value < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, found {value}")
        return self._hyper(name, value)


class ADAGRAD(_Regularized):
    r"""Steps that shrink with the sum of all squared gradients so far.

    .. math:: a \leftarrow a + g^2, \qquad p \leftarrow p - \alpha g / \sqrt{a + \epsilon}

    Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and
    Stochastic Optimization".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        total = self._state(param, "squares")
        new_total = total + grad * grad
        yield total, new_total
        yield param, self.learning_rate * grad / self._tensor.sqrt(new_total + self.epsilon)


class _Averaging(_Regularized):
    """A rule whose running means decay by `beta2`, or else by half in `rms_halflife` steps."""

    def _prepare(self, rms_halflife: float = 14, beta2: Any = None, **options: Any) -> None:
        self.ewma = self.beta2 = self._decay("beta2", beta2, "rms_halflife", rms_halflife)
        super()._prepare(**options)


class RMSProp(_Averaging):
    r"""Steps scaled by the gradient's recent standard deviation.

    With :math:`m` and :math:`v` the running means of :math:`g` and :math:`g^2`:

    .. math:: p \leftarrow p - \alpha g / \sqrt{v - m^2 + \epsilon}

    Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.5; this centred
    form is from Graves (2013), "Generating Sequences With Recurrent Neural Networks".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        mean, variance = self._state(param, "mean"), self._state(param, "variance")
        # Keeping v - m² itself avoids a cancellation that turns it negative.
        surprise = grad - mean
        new_variance = self.ewma * (variance + (1 - self.ewma) * (surprise * surprise))
        yield mean, mean + (1 - self.ewma) * surprise
        yield variance, new_variance
        yield param, self.learning_rate * grad / self._tensor.sqrt(new_variance + self.epsilon)


class ADADELTA(_Averaging):
    r"""Steps scaled by the ratio of recent steps to recent gradients. It ignores the rate.

    With :math:`v` the running mean of :math:`g^2`, and :math:`x` that of :math:`d^2` until now:

    .. math:: d = g \sqrt{x + \epsilon} / \sqrt{v + \epsilon}, \qquad p \leftarrow p - d

    Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        squares, steps = self._state(param, "squares"), self._state(param, "squared_steps")
        new_squares = blend(self.ewma, squares, grad * grad)
        step = grad * self._tensor.sqrt((steps + self.epsilon) / (new_squares + self.epsilon))
        yield squares, new_squares
        yield steps, blend(self.ewma, steps, step * step)
        yield param, step


class ESGD(_Averaging):
    r"""Equilibrated SGD: steps scaled by the norms of the Hessian's rows.

    With :math:`D` the running mean of :math:`(Hr)^2`, for fresh :math:`r \sim N(0, 1)`:

    .. math:: p \leftarrow p - \alpha g / (\sqrt{D} + \epsilon)

    `hv_method` says how :math:`Hr` is derived: ``'rop'``, ``'lop'`` or ``'grad'``.

    Dauphin, de Vries and Bengio (2015), "Equilibrated adaptive learning rates for non-convex
    optimization".
    """

    def __init__(self, *args: Any, hv_method: str = "rop", **kwargs: Any) -> None:
        self.hv_method = hv_method.lower()
        if self.hv_method not in ("rop", "lop", "grad"):
            raise ValueError(f"hv_method must be 'rop', 'lop' or 'grad', found {hv_method!r}")
        super().__init__(*args, **kwargs)

    def _get_updates_for_all(self, gradients: Updates) -> Pairs:
        products = self._builder.estimate("curvature", self._hessian_products())
        for param in self._each_param():
            squares = self._state(param, "squares")
            new_squares = blend(self.ewma, squares, products[param] * products[param])
            yield squares, new_squares
            scale = self._tensor.sqrt(new_squares) + self.epsilon
            yield param, self.learning_rate * gradients[param] / scale

    def _hessian_products(self) -> Updates:
        library, params = self._library, self._params
        unclipped = [self._problem.gradients[param] for param in params]
        seed = self._seed()
        probes = [library.normal(param, seed + i) for i, param in enumerate(params)]
        if self.hv_method == "grad":
            constant = library.module.gradient.disconnected_grad
            slope = sum((g * constant(r)).sum() for g, r in zip(unclipped, probes))
            products = library.gradients(slope, params)
        else:
            derive = library.pushforward if self.hv_method == "rop" else library.pullback
            products = derive(unclipped, params, probes)
        return {p: p.zeros_like() if hr is None else hr for p, hr in zip(params, products)}
