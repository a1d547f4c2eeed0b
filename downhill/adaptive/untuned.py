"""Rules that do without a schedule, or without a learning rate."""

from __future__ import annotations

import numpy as np

from ..graph import Variable
from ..updates.builder import Updates
from ..updates.rule import Pairs
from .moments import _AdamLike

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

    _usual = {"learning_rate": 2.5e-3}

    def _gradient_point(self, param: Variable) -> Variable:
        # The state is z - p, so that z follows whoever sets or restores the parameter.
        return param + (1 - self.beta1) * self._state(param, "lead")

    def _numerator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, int]:
        return grad, 1

    def _decay_for(self, param: Variable) -> None:
        return None

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        state: Updates = {}
        lead, decay = self._state(param, "lead"), self._optional("weight_decay")
        ahead = lead - self._adam_step(param, grad, state, self.learning_rate)
        if decay is not None:
            ahead -= (self.learning_rate * decay) * self._gradient_point(param)
        if param in self._restrictions.bounds:
            ahead = self._restrictions.bound(param, param + ahead) - param
        share = self._share(param, state)
        state[lead], state[param] = (1 - share) * ahead, -share * ahead
        return state.items()

    def _share(self, param: Variable, state: Updates) -> Variable:
        """This step's weight in the average."""
        tensor, group = self._tensor, self._restrictions.group_of.get(param, "")
        weight = self._builder.state(f"weight{group}", np.float64(0))
        total = self._builder.state(f"total_weight{group}", np.float64(0))
        state[weight] = tensor.maximum(weight, tensor.cast(self.learning_rate, "float64") ** 2)
        state[total] = total + state[weight]
        return self._scalar(tensor.switch(state[total] > 0, state[weight] / state[total], 0))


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

    _usual = {"learning_rate": 1.0}

    def _decay_for(self, param: Variable) -> None:
        return None

    def _get_updates_for_all(self, gradients: Updates) -> Pairs:
        tensor, sqrt = self._tensor, self._tensor.sqrt
        distance = self._builder.state("distance", np.float64(_FIRST_DISTANCE))
        progress = self._builder.state("progress", np.float64(0))
        new_progress, norm = sqrt(self.beta2) * progress, 0
        for param in self._each_param():
            grad, total = gradients[param], self._state(param, "total")
            # The common factor keeps s within the range of float32.
            weight = self._rate(distance) * distance / _FIRST_DISTANCE
            new_total = sqrt(self.beta2) * total + self._scalar(weight) * grad
            new_progress += weight * (grad * self._state(param, "travel")).sum()
            norm += abs(new_total).sum()
            yield total, new_total
        estimate = tensor.switch(norm > 0, new_progress / norm, 0)
        new_distance = tensor.maximum(distance, estimate)
        yield progress, new_progress
        yield distance, new_distance
        for param in self._each_param():
            yield from self._step(param, gradients[param], distance, new_distance)

    def _rate(self, distance: Variable) -> Variable:
        correction = self._tensor.sqrt(self._filled(self.beta2)) / self._filled(self.beta1)
        return self.learning_rate * distance * correction

    def _step(self, param: Variable, grad: Variable, old: Variable, new: Variable) -> Pairs:
        """The step at the distance estimated before (`old`) and with (`new`) this gradient."""
        state: Updates = {}
        grad, decay = self._scalar(old) * grad, self._optional("weight_decay")
        spread = self._tensor.sqrt(self._squares(param, grad, state))
        spread += self._scalar(new * self.epsilon)
        direction = self._mean(param, grad, state, self.beta1) / spread
        if decay is not None:
            direction += decay * param
        state[param] = step = self._scalar(self._rate(old)) * direction
        if param in self._restrictions.bounds or param in self._restrictions.constraints:
            step = param - self._restrictions.project(param, param - step)
        # Summed steps, and not p0 - p: the first ones are too small to change a float32 weight.
        travel = self._state(param, "travel")
        state[travel] = travel + step
        return state.items()
