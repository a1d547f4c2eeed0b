"""A rule whose steps take their size from the parameters, so that one rate suits most models."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph import Variable
from ..updates.rule import Pairs
from .moments import Moments, _AdamLike, with_defaults

_FIRST_SIZE = 1e-3
_USUAL_WEIGHT = 0.1


class RelativeAdam(_AdamLike):
    r""":class:`NAdam` with each step multiplied by a size :math:`s`, and with its path averaged.

    .. math:: p \leftarrow p - \alpha s \frac{\hat m}{\sqrt{\hat v} + \epsilon}

    Each element of a vector has its own :math:`s`: 1.5 times the farthest that it has been from its
    start, and at least 0.001. So a coefficient of any magnitude is reached in a few hundred steps.

    A matrix has one :math:`s`, which starts as its root mean square, or if that is under 0.1 as up
    to three times as much. It then grows with the root of the matrix's growth, or in proportion to
    it for one that starts at zero.

    Defaults: `learning_rate` 0.07, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-12, and an `average`
    that spans the last tenth of the steps.

    After Shazeer and Stern (2018), "Adafactor", and Ivgi, Hinder and Carmon (2023), "DoG is SGD's
    Best Friend".
    """

    def _prepare(self, **options: Any) -> None:
        defaults = {"learning_rate": 0.07, "epsilon": 1e-12, "average": _last_tenth}
        super()._prepare(**with_defaults(options, **defaults))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        step = moments.step(moments.nesterov_mean(grad, self.beta1), moments.root_mean_square(grad))
        return moments.pairs((_by_element if param.ndim < 2 else _by_matrix)(moments, step))


def _last_tenth(step: Variable) -> Variable:
    return 1 - 10 / (step + 11.0)


def _by_element(moments: Moments, step: Variable) -> Variable:
    travel, size = moments.state("travel"), moments.state("size", _FIRST_SIZE)
    factor = moments.context.library.constant(1.5, size.dtype)
    moments.updates[size] = moments.tensor.maximum(size, factor * abs(travel))
    moments.updates[travel] = travel + size * step
    return size * step


def _by_matrix(moments: Moments, step: Variable) -> Variable:
    param, tensor, builder = moments.param, moments.tensor, moments.context.builder
    first, most = (
        builder.state(f"{builder.problem.names[param]}_{name}", np.float64(0))
        for name in ("first_size", "most_size")
    )
    now = tensor.sqrt((param * param).mean()).astype("float64")
    start = moments.updates[first] = tensor.switch(tensor.eq(moments.count, 1), now, first)
    peak = moments.updates[most] = tensor.maximum(most, tensor.maximum(now, _FIRST_SIZE))
    usual = tensor.maximum(start, tensor.minimum(_USUAL_WEIGHT, 3 * start))
    size = tensor.switch(start > _FIRST_SIZE, usual * tensor.sqrt(peak / start), 1.5 * peak)
    return size.astype(param.dtype) * step
