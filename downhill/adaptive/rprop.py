"""Steps that use only the gradient's sign."""

from __future__ import annotations

from typing import Any

from ..base import Optimizer
from ..graph import Variable
from ..messages import warn
from ..updates.options import is_number
from ..updates.rule import Pairs, context_of


class RProp(Optimizer):
    r"""Resilient backpropagation (iRprop−), for full batches.

    Each element has its own step :math:`s`, which starts at the learning rate. It is multiplied by
    `rprop_increase` when the gradient keeps its sign and by `rprop_decrease` when the sign changes,
    then raised to `rprop_min_step` and cut to `rprop_max_step`. After a change of sign the gradient
    counts as zero.

    .. math:: p \leftarrow p - s \operatorname{sign}(g)

    Riedmiller and Braun (1993), "A direct adaptive method for faster backpropagation learning";
    Igel and Hüsken (2000), "Improving the Rprop learning algorithm".
    """

    def _prepare(
        self,
        rprop_increase: float = 1.01,
        rprop_decrease: float = 0.99,
        rprop_min_step: float = 0,
        rprop_max_step: float = 100,
        **options: Any,
    ) -> None:
        self.rprop_increase, self.rprop_decrease = rprop_increase, rprop_decrease
        self.rprop_min_step, self.rprop_max_step = rprop_min_step, rprop_max_step
        hyper = context_of(self).hyper
        self.step_increase = hyper("rprop_increase", rprop_increase)
        self.step_decrease = hyper("rprop_decrease", rprop_decrease)
        self.min_step = hyper("rprop_min_step", rprop_min_step)
        self.max_step = hyper("rprop_max_step", rprop_max_step)
        if (
            is_number(rprop_min_step)
            and is_number(rprop_max_step)
            and rprop_max_step < rprop_min_step
        ):
            warn("rprop_max_step is below rprop_min_step, so every step will be rprop_max_step")
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        context = context_of(self)
        tensor, sign = context.tensor, context.library.sign
        last_grad, last_step = context.state(param, "grad"), context.state(param, "step")
        # Signs, because a product of two small gradients underflows.
        agreement = sign(grad) * sign(last_grad)
        step = tensor.switch(context.builder.step() > 0, last_step, self.learning_rate)
        step = tensor.switch(agreement > 0, step * self.step_increase, step)
        step = tensor.switch(agreement < 0, step * self.step_decrease, step)
        step = tensor.minimum(self.max_step, tensor.maximum(self.min_step, step))
        grad = tensor.switch(agreement < 0, 0, grad)
        yield last_grad, grad
        yield last_step, step
        yield param, sign(grad) * step
