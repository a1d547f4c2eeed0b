"""The full-batch solvers, for losses that give the same value each time: no rate to tune."""

from __future__ import annotations

from functools import partial
from typing import Any

from .base import Optimizer
from .messages import warn
from .methods.full_batch import MOST_ITERATIONS, SolverChoice
from .solvers.checked import CheckedDescent
from .solvers.trust_region import TrustRegion
from .updates.options import OPTIONS, Kind, is_on, whole
from .updates.rule import RuleContext, context_of


def lbfgs(memory: int = 20) -> SolverChoice:
    return SolverChoice("lbfgs", partial(CheckedDescent, pairs=memory))


NEWTON = SolverChoice("newton", TrustRegion)
LEVENBERG_MARQUARDT = SolverChoice("lm", TrustRegion, least_squares=True)


def use_solver(context: RuleContext, choice: SolverChoice) -> None:
    """For a `_prepare`, after it has passed its options on."""
    context.solver, settings = choice, context.settings
    if is_on(settings.weight_decay):
        raise ValueError(f"{choice.name} can't take weight_decay; add the penalty to the loss")
    for name, option in OPTIONS.items():
        if (option.kind is Kind.LIMIT or name == "momentum") and is_on(getattr(settings, name)):
            warn(f"{choice.name} ignores {name}: it chooses its own steps")
    settings.accumulate = 1
    if settings.on_nonfinite == "skip":
        settings.on_nonfinite = "stop"
    if settings.max_updates is None:
        settings.max_updates = MOST_ITERATIONS


class LBFGS(Optimizer):
    r"""Limited-memory BFGS, for any number of parameters.

    The inverse Hessian :math:`H` is estimated from the last `memory` (20) steps :math:`s` and the
    changes :math:`y` of the gradient over them. A line search finds :math:`\alpha`:

    .. math::
        H \leftarrow \left(I - \frac{s y^T}{y^T s}\right) H \left(I - \frac{y s^T}{y^T s}\right)
        + \frac{s s^T}{y^T s}, \qquad p \leftarrow p - \alpha H \nabla L(p)

    If it gets stuck short of the minimum of a small problem, :class:`Newton` takes over.

    Liu and Nocedal (1989), "On the limited memory BFGS method for large scale optimization".
    """

    full_batch = True

    def _prepare(self, memory: int = 20, **options: Any) -> None:
        self.memory = whole("memory", memory, 1)
        super()._prepare(**options)
        use_solver(context_of(self), lbfgs(self.memory))


class Newton(Optimizer):
    r"""Newton's method in a trust region, with the exact Hessian :math:`H`.

    .. math:: p \leftarrow p + \arg\min_{\|D s\| \le \Delta} \; g^T s + s^T H s / 2

    The radius :math:`\Delta` grows while that model predicts the loss, and shrinks when it doesn't.
    :math:`D` takes out the parameters' units. Above 500 parameters, conjugate gradients find the
    step from products with :math:`H`, which is never formed.

    Moré and Sorensen (1983), "Computing a trust region step"; Steihaug (1983), "The conjugate
    gradient method and trust regions in large scale optimization".
    """

    full_batch = True

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**options)
        use_solver(context_of(self), NEWTON)


class LM(Optimizer):
    r"""Levenberg-Marquardt, for a sum or a mean of squares, with any weights.

    It is :class:`Newton` with :math:`2 J^T J` in place of the Hessian, where :math:`J` is the
    Jacobian of the residuals. That is found a column at a time, so :math:`J` is never held.

    Moré (1978), "The Levenberg-Marquardt algorithm: implementation and theory".
    """

    full_batch = True

    def _prepare(self, **options: Any) -> None:
        super()._prepare(**options)
        use_solver(context_of(self), LEVENBERG_MARQUARDT)
