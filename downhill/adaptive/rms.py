"""Rules that divide the gradient by a root of summed or averaged squares."""

from __future__ import annotations

from typing import Any

from ..graph import Variable
from ..updates.arguments import Updates
from ..updates.rule import Pairs, RuleContext, context_of
from .moments import _Regularized, blend, decay_option


class ADAGRAD(_Regularized):
    r"""Steps that shrink with the sum of all squared gradients so far.

    .. math:: a \leftarrow a + g^2, \qquad p \leftarrow p - \alpha g / \sqrt{a + \epsilon}

    Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and
    Stochastic Optimization".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        total = context_of(self).state(param, "squares")
        new_total = total + grad * grad
        yield total, new_total
        yield (
            param,
            self.learning_rate * grad / context_of(self).tensor.sqrt(new_total + self.epsilon),
        )


class _Averaging(_Regularized):
    """A rule whose running means decay by `beta2`, or else by half in `rms_halflife` steps."""

    def _prepare(self, rms_halflife: float = 14, beta2: Any = None, **options: Any) -> None:
        self.ewma = self.beta2 = decay_option(self, "beta2", beta2, "rms_halflife", rms_halflife)
        super()._prepare(**options)


class RMSProp(_Averaging):
    r"""Steps scaled by the gradient's recent standard deviation.

    With :math:`m` and :math:`v` the running means of :math:`g` and :math:`g^2`:

    .. math:: p \leftarrow p - \alpha g / \sqrt{v - m^2 + \epsilon}

    Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.5; this centred
    form is from Graves (2013), "Generating Sequences With Recurrent Neural Networks".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        mean, variance = (context_of(self).state(param, name) for name in ("mean", "variance"))
        # Keeping v - m² itself avoids a cancellation that turns it negative.
        surprise = grad - mean
        new_variance = self.ewma * (variance + (1 - self.ewma) * (surprise * surprise))
        yield mean, mean + (1 - self.ewma) * surprise
        yield variance, new_variance
        yield (
            param,
            self.learning_rate * grad / context_of(self).tensor.sqrt(new_variance + self.epsilon),
        )


class ADADELTA(_Averaging):
    r"""Steps scaled by the ratio of recent steps to recent gradients. It ignores the rate.

    With :math:`v` the running mean of :math:`g^2`, and :math:`x` that of :math:`d^2` until now:

    .. math:: d = g \sqrt{x + \epsilon} / \sqrt{v + \epsilon}, \qquad p \leftarrow p - d

    Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        squares, steps = (context_of(self).state(param, x) for x in ("squares", "squared_steps"))
        new_squares = blend(self.ewma, squares, grad * grad)
        step = grad * context_of(self).tensor.sqrt(
            (steps + self.epsilon) / (new_squares + self.epsilon)
        )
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

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        context = context_of(self)
        product = context.once("curvature", lambda: _curvature(context, self.hv_method))[param]
        squares = context.state(param, "squares")
        new_squares = blend(self.ewma, squares, product * product)
        yield squares, new_squares
        yield param, self.learning_rate * grad / (context.tensor.sqrt(new_squares) + self.epsilon)


def _curvature(context: RuleContext, method: str) -> Updates:
    """The Hessian times random vectors. It comes from the gradients before any clipping."""
    library, params, seed = context.library, context.builder.params, context.seed()
    probes = [library.normal(param, seed + i) for i, param in enumerate(params)]

    def products(gradients: Updates) -> Updates:
        slopes = list(gradients.values())
        if method == "grad":
            constant = library.module.gradient.disconnected_grad
            slope = sum((g * constant(r)).sum() for g, r in zip(slopes, probes))
            found = library.gradients(slope, params)
        else:
            derive = library.pushforward if method == "rop" else library.pullback
            found = derive(slopes, params, probes)
        return {p: p.zeros_like() if hr is None else hr for p, hr in zip(params, found)}

    return context.builder.estimate("curvature", products)
