"""Rules whose steps are in proportion to the size of each parameter array."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..base import Optimizer
from ..graph import Variable
from ..updates.builder import Updates
from ..updates.rule import Pairs
from .moments import _AdamLike
from .rms import _Regularized, blend


class _Trusting(Optimizer):
    """A rule that adds the weight decay to its direction, and scales both by a trust ratio."""

    def _trusted(self, param: Variable, direction: Variable, coefficient: Any = 1) -> Variable:
        tensor, decay = self._tensor, self._optional("weight_decay")
        if decay is not None:
            direction = direction + decay * param
        size, length = (tensor.sqrt((x * x).sum()) for x in (param, direction))
        ratio = tensor.switch((size > 0) & (length > 0), coefficient * size / length, 1)
        return (self.learning_rate * ratio) * direction

    def _decay_for(self, param: Variable) -> None:
        return None


class LARS(_Trusting):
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
        self.trust_coefficient = self._hyper("trust_coefficient", trust_coefficient)
        super()._prepare(**{"learning_rate": 0.1, "momentum": 0.9, **options})

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        yield param, self._trusted(param, grad, self.trust_coefficient)


class LAMB(_Trusting, _AdamLike):
    r"""Adam's direction, at a length in proportion to the parameter's norm.

    .. math::
        u = \frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda p, \qquad
        p \leftarrow p - \alpha \frac{\|p\|}{\|u\|} u

    Where a norm is zero the ratio is 1. `weight_decay` (:math:`\lambda`) is inside the scaling.

    Defaults: `learning_rate` 1e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-6.

    You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
    """

    _usual = {"learning_rate": 1e-3, "rms_regularizer": 1e-6}

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        state: Updates = {}
        state[param] = self._trusted(param, self._adam_step(param, grad, state, 1))
        return state.items()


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
        super()._prepare(**{"learning_rate": 1e-2, "rms_regularizer": 1e-30, **options})

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        tensor, sqrt = self._tensor, self._tensor.sqrt
        count = tensor.cast(self._builder.step() + 1, "float64")
        decay = tensor.cast(1 - count ** self._library.constant(-0.8, "float64"), param.dtype)
        if param.ndim < 2:
            squares = self._state(param, "squares")
            new_squares = blend(decay, squares, grad * grad + self.epsilon)
            yield squares, new_squares
            direction = grad / sqrt(new_squares)
        else:
            means = []
            for name, axis in (("rows", param.ndim - 1), ("columns", param.ndim - 2)):
                zeros = np.zeros(np.delete(param.get_value(borrow=True).shape, axis), param.dtype)
                mean = self._builder.state(f"{self._problem.names[param]}_{name}", zeros)
                means.append(blend(decay, mean, (grad * grad).mean(axis) + self.epsilon))
                yield mean, means[-1]
            rows, columns = means
            by_row = sqrt(rows.mean(-1, keepdims=True)) / sqrt(rows)
            direction = grad * tensor.shape_padright(by_row)
            direction *= tensor.shape_padaxis(sqrt(1 / columns), -2)
        size, length = (sqrt((x * x).mean()) for x in (param, direction))
        size = tensor.maximum(size, self._library.constant(1e-3, param.dtype))
        rate = tensor.minimum(self.learning_rate, 1 / sqrt(count)) * size
        yield param, tensor.cast(rate / tensor.maximum(1, length), param.dtype) * direction
