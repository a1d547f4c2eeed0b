"""Rules that do without a schedule, or without a learning rate."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph import Variable
from ..updates.arguments import Updates
from ..updates.rule import Pairs, RuleContext, context_of
from .moments import Moments, Scaled, _AdamLike, with_defaults

_FIRST_DISTANCE = 1e-6


class ScheduleFree(_AdamLike):
    r"""Schedule-free AdamW: averaging does the work of a decaying rate, whenever the run stops.

    The gradient is taken at :math:`y`, between a fast point :math:`z` and its average :math:`p`:

    .. math::
        y = \beta_1 p + (1 - \beta_1) z, \qquad
        z \leftarrow z - \alpha \left(\frac{g}{\sqrt{\hat v} + \epsilon} + \lambda y\right), \qquad
        p \leftarrow (1 - c) p + c z

    :math:`c` is :math:`1 / t` at a constant rate. Under a warm-up, each step is weighted by the
    square of the highest rate so far. The shared variables hold :math:`p`, so that is what is
    validated and returned. Training monitors are measured at :math:`y`.

    Defaults: `learning_rate` 2.5e-3, `beta1` 0.9, `beta2` 0.999, `epsilon` 1e-8.

    Defazio et al. (2024), "The Road Less Scheduled".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=2.5e-3))
        context = context_of(self)
        context.applies_decay, context.gradient_point = True, _between

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        context, restrictions = moments.context, moments.context.builder.restrictions
        lead, decay = moments.state("lead"), context.optional("weight_decay")
        if param in restrictions.constraints:  # it is z that they hold back
            whole = context.builder.unconstrained.get(grad, grad)
            grad = restrictions.allowed_part(param, param + lead, whole)
        ahead = lead - moments.step(Scaled(grad), moments.root_mean_square(grad))
        if decay is not None:
            ahead -= (self.learning_rate * decay) * _between(context, param)
        if param in restrictions.bounds or param in restrictions.constraints:
            ahead = restrictions.project(param, param + ahead) - param
        share = _share(moments)
        moments.updates[lead] = (1 - share) * ahead
        return moments.pairs(-share * ahead)


def _between(context: RuleContext, param: Variable) -> Variable:
    # The state is z - p, so that z follows whoever sets or restores the parameter.
    return param + (1 - context.rule.beta1) * context.state(param, "lead")


def _share(moments: Moments) -> Variable:
    """This step's weight in the average."""
    context, tensor, new = moments.context, moments.tensor, moments.updates
    group = "" if context.group is None else context.group
    weight = context.builder.state(f"weight{group}", np.float64(0))
    total = context.builder.state(f"total_weight{group}", np.float64(0))
    new[weight] = tensor.maximum(weight, tensor.cast(moments.rule.learning_rate, "float64") ** 2)
    new[total] = total + new[weight]
    return context.scalar(tensor.switch(new[total] > 0, new[weight] / new[total], 0))


class Prodigy(_AdamLike):
    r"""Adam that finds its own rate, from an estimate :math:`d` of the distance to the solution.

    :math:`m` and :math:`v` are running means of :math:`d g` and its square, :math:`d` starts at
    1e-6, and :math:`\gamma = \alpha d \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)`. Over all parameters:

    .. math::
        r \leftarrow \sqrt{\beta_2} r + \gamma d \langle g, p_0 - p \rangle, \qquad
        s \leftarrow \sqrt{\beta_2} s + \gamma d g, \qquad d \leftarrow \max(d, r / \|s\|_1)

    .. math:: p \leftarrow p - \gamma \left(\frac{m}{\sqrt{v} + d \epsilon} + \lambda p\right)

    Leave `learning_rate` at 1, or give it a schedule that falls from 1. Other defaults: `beta1`
    0.9, `beta2` 0.999, `epsilon` 1e-8.

    Mishchenko and Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
    """

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**with_defaults(options, learning_rate=1.0))
        context_of(self).applies_decay = True

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        context, restrictions = moments.context, moments.context.builder.restrictions
        shared = context.once("distance", lambda: _estimate_distance(context))
        old, total = context.builder.states["distance"], moments.state("total")
        own = {total, old, context.builder.states["progress"]}
        moments.updates.update(
            {variable: shared[variable] for variable in shared if variable in own}
        )
        # The step is at the distance estimated before this gradient, and epsilon at the new one.
        grad, decay = context.scalar(old) * grad, context.optional("weight_decay")
        spread = moments.tensor.sqrt(moments.squares(grad)) + context.scalar(
            shared[old] * self.epsilon
        )
        direction = moments.mean(grad).array / spread
        if decay is not None:
            direction += decay * param
        step = moved = context.scalar(_rate(moments, old)) * direction
        if param in restrictions.bounds or param in restrictions.constraints:
            moved = param - restrictions.project(param, param - step)
        # Summed steps, and not p0 - p: the first ones are too small to change a float32 weight.
        travel = moments.state("travel")
        moments.updates[travel] = travel + moved
        return moments.pairs(step)


def _rate(moments: Moments, distance: Variable) -> Variable:
    rule = moments.rule
    correction = moments.tensor.sqrt(moments.filled(rule.beta2)) / moments.filled(rule.beta1)
    return rule.learning_rate * distance * correction


def _estimate_distance(context: RuleContext) -> Updates:
    """The new values of d, of r and of each parameter's s."""
    tensor, builder = context.tensor, context.builder
    distance = builder.state("distance", np.float64(_FIRST_DISTANCE))
    progress = builder.state("progress", np.float64(0))
    new, norm = {progress: tensor.sqrt(context.common.rule.beta2) * progress}, 0
    for param, grad in builder.gradients.items():
        moments = Moments(context.of(param).rule, param)
        # The common factor keeps s within the range of float32.
        total, weight = (
            moments.state("total"),
            _rate(moments, distance) * distance / _FIRST_DISTANCE,
        )
        new[total] = tensor.sqrt(moments.rule.beta2) * total + context.scalar(weight) * grad
        new[progress] += weight * (grad * moments.state("travel")).sum()
        norm += abs(new[total]).sum()
    new[distance] = tensor.maximum(distance, tensor.switch(norm > 0, new[progress] / norm, 0))
    return new
