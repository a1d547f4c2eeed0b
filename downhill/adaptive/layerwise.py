"""Rules whose steps are in proportion to the size of each parameter array."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..base import Optimizer
from ..graph import Variable
from ..updates.rule import Pairs, RuleContext, context_of
from .moments import Moments, _AdamLike, _Regularized, blend, with_defaults


def _trusted(
    context: RuleContext, param: Variable, direction: Variable, coefficient: Any = 1
) -> Variable:
    """The direction with the weight decay added, both scaled by a trust ratio."""
    decay = context.optional("weight_decay")
    if decay is not None:
        direction = direction + decay * param
    size, length = map(context.builder.norm, (param, direction))
    either_is_zero = context.tensor.eq(size, 0) | context.tensor.eq(length, 0)
    ratio = context.tensor.switch(either_is_zero, 1, coefficient * size / length)
    return (context.settings.learning_rate * ratio) * direction


class LARS(Optimizer):
    r"""Layer-wise adaptive rate scaling: momentum for very large batches.

    .. math::
        u = g + \lambda p, \qquad
        v \leftarrow \mu v - \alpha \eta \frac{\|p\|}{\|u\|} u, \qquad p \leftarrow p + v

    Where a norm is zero, 1 stands for :math:`\eta \|p\| / \|u\|`. `weight_decay`
    (:math:`\lambda`) is scaled with the gradient, as the formula shows.

    Defaults: `learning_rate` 0.1, `momentum` 0.9, `trust_coefficient` (:math:`\eta`) 1e-3.

    You, Gitman and Ginsburg (2017), "Large Batch Training of Convolutional Networks".
    """

    def _prepare(self, trust_coefficient: float = 1e-3, **options: Any) -> None:
        context_of(self).applies_decay = True
        self.trust_coefficient = context_of(self).hyper("trust_coefficient", trust_coefficient)
        super()._prepare(**{"learning_rate": 0.1, "momentum": 0.9, **options})

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        yield param, _trusted(context_of(self), param, grad, self.trust_coefficient)


class LAMB(_AdamLike):
    r"""Adam's direction, at a length in proportion to the parameter's norm.

    .. math::
        u = \frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda p, \qquad
        p \leftarrow p - \alpha \frac{\|p\|}{\|u\|} u

    Where a norm is zero the ratio is 1. `weight_decay` (:math:`\lambda`) is inside the scaling.

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-6.

    You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, rms_regularizer=1e-6))
        context_of(self).applies_decay = True

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        direction = moments.step(moments.mean(grad), moments.root_mean_square(grad), 1)
        return moments.pairs(_trusted(moments.context, param, direction))


class Adafactor(_Regularized):
    r"""Adaptive steps with almost no state: a matrix keeps one number for each row and column.

    :math:`R` and :math:`C` are running means of the row and column means of
    :math:`g^2 + \epsilon`, with the decay :math:`1 - t^{-0.8}`:

    .. math::
        u = \frac{g}{\sqrt{R C^T / \operatorname{mean}(R)}}, \qquad
        p \leftarrow p - \min(\alpha, t^{-1/2}) \max(10^{-3}, \operatorname{RMS}(p))
        \frac{u}{\max(1, \operatorname{RMS}(u))}

    Vectors and scalars keep the whole running mean. Larger arrays are factored over their last two
    axes. Defaults: `learning_rate` 1e-2, `epsilon` 1e-30.

    Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=1e-2, rms_regularizer=1e-30))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        context = context_of(self)
        tensor, sqrt, builder = context.tensor, context.tensor.sqrt, context.builder
        count = tensor.cast(builder.step() + 1, "float64")
        decay = tensor.cast(1 - count ** context.library.constant(-0.8, "float64"), param.dtype)
        if param.ndim < 2:
            squares = context.state(param, "squares")
            new_squares = blend(decay, squares, grad * grad + self.epsilon)
            yield squares, new_squares
            direction = grad / sqrt(new_squares)
        else:
            means = []
            for name, axis in (("rows", param.ndim - 1), ("columns", param.ndim - 2)):
                zeros = np.zeros(np.delete(param.get_value(borrow=True).shape, axis), param.dtype)
                mean = builder.state(f"{builder.problem.names[param]}_{name}", zeros)
                means.append(blend(decay, mean, (grad * grad).mean(axis) + self.epsilon))
                yield mean, means[-1]
            rows, columns = means
            by_row = sqrt(rows.mean(-1, keepdims=True)) / sqrt(rows)
            direction = grad * tensor.shape_padright(by_row)
            direction *= tensor.shape_padaxis(sqrt(1 / columns), -2)
        size, length = (sqrt((x * x).mean()) for x in (param, direction))
        size = tensor.maximum(size, context.library.constant(1e-3, param.dtype))
        rate = tensor.minimum(self.learning_rate, 1 / sqrt(count)) * size
        yield param, tensor.cast(rate / tensor.maximum(1, length), param.dtype) * direction
