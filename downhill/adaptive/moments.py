"""Running means of the gradient, which many rules keep."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..base import Optimizer
from ..graph import Variable
from ..updates.arguments import Updates
from ..updates.options import fraction, non_negative, overlaid
from ..updates.rule import Pairs, context_of


def blend(decay: Variable, mean: Variable, value: Variable) -> Variable:
    """A running mean after one more value."""
    return decay * mean + (1 - decay) * value


def decay_option(
    rule: Optimizer, name: str, decay: Any, halflife_name: str, halflife: Any
) -> Variable:
    """The decay of a running mean, given as such or else as a half-life in steps."""
    setattr(rule, halflife_name, halflife)
    if decay is None:
        return context_of(rule).hyper(halflife_name, halflife)
    return context_of(rule).hyper(name, decay, fraction)


class _Regularized(Optimizer):
    """A rule with an :math:`\\epsilon`, spelt `epsilon` or `rms_regularizer`."""

    def _prepare(self, rms_regularizer: float = 1e-8, epsilon: Any = None, **options: Any) -> None:
        name, value = (
            ("rms_regularizer", rms_regularizer) if epsilon is None else ("epsilon", epsilon)
        )
        self.epsilon, self.rms_regularizer = (
            context_of(self).hyper(name, value, non_negative),
            value,
        )
        super()._prepare(**options)


class _Decaying(_Regularized):
    """A rule with `beta1` and `beta2`."""

    def _prepare(
        self,
        beta1: Any = None,
        beta2: Any = None,
        beta1_halflife: float | None = None,
        beta2_halflife: float | None = None,
        learning_rate: Any = 1e-3,
        **options: Any,
    ) -> None:
        beta1 = 0.9 if beta1 is None and beta1_halflife is None else beta1
        beta2 = 0.999 if beta2 is None and beta2_halflife is None else beta2
        self.beta1 = decay_option(self, "beta1", beta1, "beta1_halflife", beta1_halflife)
        self.beta2 = decay_option(self, "beta2", beta2, "beta2_halflife", beta2_halflife)
        super()._prepare(learning_rate=learning_rate, **options)


class _AdamLike(_Decaying):
    """Adam itself, unless a subclass puts its step together from other parts of `Moments`."""

    def _prepare(self, amsgrad: bool = False, **options: Any) -> None:
        self.amsgrad = amsgrad
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        return moments.pairs(moments.step(moments.mean(grad), moments.root_mean_square(grad)))


def with_defaults(options: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return overlaid(defaults, options)


class Scaled(NamedTuple):
    """An array times a scalar. Kept apart, the scalars of a step cost nothing for each element."""

    array: Variable
    factor: Any = 1


class Moments:
    """The parts of Adam for one parameter. Each puts the new values of its state in `updates`.

    Attributes:
        count: This step's number, from 1.
    """

    def __init__(self, rule: _AdamLike, param: Variable) -> None:
        self.rule, self.param, self.context = rule, param, context_of(rule)
        self.tensor = self.context.tensor
        self.count = self.context.builder.step() + 1
        self.updates: Updates = {}

    def state(self, suffix: str, init: Any = 0) -> Variable:
        return self.context.state(self.param, suffix, init)

    def pairs(self, amount: Variable) -> Pairs:
        """What `_get_updates_for` returns, when this `amount` is to be subtracted."""
        return [*self.updates.items(), (self.param, amount)]

    def step(self, top: Scaled, bottom: Scaled, rate: Any = None) -> Variable:
        rate = self.rule.learning_rate if rate is None else rate
        return self.context.scalar(rate * top.factor / bottom.factor) * top.array / bottom.array

    def filled(self, decay: Variable, count: Any = None) -> Variable:
        """The bias correction 1 - decay ** count, in float64: the power is often close to 1."""
        return 1 - self.tensor.cast(decay, "float64") ** (self.count if count is None else count)

    def mean(self, grad: Variable, decay: Variable = None) -> Scaled:
        """The corrected running mean."""
        mean = self.state("mean")
        self.updates[mean] = blend(self.rule.beta1 if decay is None else decay, mean, grad)
        return Scaled(self.updates[mean], 1 / self.filled(self.rule.beta1))

    def nesterov_mean(self, grad: Variable, decay: Variable) -> Scaled:
        """The same as it would be after one more step with the same gradient."""
        of_mean = self.context.scalar(decay / self.filled(decay, self.count + 1))
        of_grad = self.context.scalar((1 - decay) / self.filled(decay))
        return Scaled(of_mean * self.mean(grad, decay).array + of_grad * grad)

    def squares(self, grad: Variable) -> Variable:
        """The running mean of the squares, not corrected."""
        squares = self.state("squares")
        return self.keep(squares, blend(self.rule.beta2, squares, grad * grad))

    def keep(self, variable: Variable, new: Variable) -> Variable:
        """Update `variable`, and return `new`, or with `amsgrad` the largest so far."""
        self.updates[variable] = new
        if not self.rule.amsgrad:
            return new
        peak = self.state("peak")
        self.updates[peak] = self.tensor.maximum(peak, new)
        return self.updates[peak]

    def root(self, squares: Variable) -> Scaled:
        """The corrected root of a running mean of squares, with epsilon added."""
        root, epsilon = self.tensor.sqrt(self.filled(self.rule.beta2)), self.rule.epsilon
        # For lazy tables, torch's SparseAdam adds epsilon before the correction.
        lazy = self.context.builder.lookups(self.param)
        epsilon = epsilon if lazy else self.context.scalar(epsilon * root)
        return Scaled(self.tensor.sqrt(squares) + epsilon, 1 / root)

    def root_mean_square(self, grad: Variable) -> Scaled:
        return self.root(self.squares(grad))
