"""Gradient descent, and its variants with momentum and with weight decay."""

from __future__ import annotations

from typing import Any

from .base import Optimizer
from .graph import Variable
from .updates.rule import Pairs, context_of


class SGD(Optimizer):
    r"""Stochastic gradient descent: :math:`p \leftarrow p - \alpha \nabla L(p)`.

    Robbins and Monro (1951), "A Stochastic Approximation Method".
    """

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        yield param, self.learning_rate * _whole(self, grad)


def _whole(rule: Optimizer, grad: Variable) -> Variable:
    """A step along the whole gradient, projected afterwards, is exact under any constraint."""
    return context_of(rule).builder.unconstrained.get(grad, grad)


class Momentum(SGD):
    r"""Gradient descent with a velocity. `momentum` defaults to 0.9.

    .. math::
        v \leftarrow \mu v - \alpha \nabla L(p), \qquad p \leftarrow p + v

    In a narrow valley the gradient points mostly across it, and flips at every step. The velocity
    is a fading sum of gradients, so those flips cancel, which damps the oscillation, while the
    small, steady slope along the valley adds up to steps :math:`1 / (1 - \mu)` times as long.

    Reed and Marks (1999), *Neural Smithing*, section 5.4.1.
    """

    def get_updates(self, **options: Any) -> Pairs:
        return super().get_updates(**{"momentum": 0.9, **options})


class NAG(SGD):
    r"""Nesterov's accelerated gradient. `momentum` defaults to 0.

    .. math::
        v \leftarrow \mu v - \alpha \nabla L(p + \mu v), \qquad p \leftarrow p + v

    The move by :math:`\mu v` will happen whatever the gradient says, so the gradient is taken where
    that move lands. If it overshoots the minimum, the gradient there already points back, and
    corrects it in the same step. Plain momentum finds out one step later.

    The shared variables hold :math:`p`. Training monitors are measured at :math:`p + \mu v`.

    Nesterov (1983), "A method of solving a convex programming problem with convergence rate
    O(1/k²)"; Sutskever, Martens, Dahl and Hinton (2013), "On the importance of initialization and
    momentum in deep learning".
    """

    def get_updates(self, **options: Any) -> Pairs:
        return super().get_updates(**{**options, "nesterov": True})


class WeightDecay(SGD):
    r"""Gradient descent in which every weight also shrinks by the fraction `decay_rate`.

    .. math::
        \Delta w(t) = -\alpha \nabla L(w) - \rho w + \mu \Delta w(t - 1)

    A weight that the loss needs is held up by its gradient. One that it doesn't need has nothing to
    oppose the decay, and fades as :math:`(1 - \rho)^t`, which leaves a simpler model.

    `decay_rate` (:math:`\rho`) defaults to 1e-4, or to 0 when `weight_decay` is given.

    Reed and Marks (1999), *Neural Smithing*, section 5.4.2.
    """

    def get_updates(self, **options: Any) -> Pairs:
        default = 0 if "weight_decay" in options else 1e-4
        return super().get_updates(**{"decay_rate": default, **options})

    def _prepare(self, decay_rate: Any = 0, **options: Any) -> None:
        self.decay_rate = decay_rate
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        step = self.learning_rate * _whole(self, grad)
        decay = context_of(self).optional("decay_rate", self.decay_rate)
        yield param, step if decay is None else step + decay * param
