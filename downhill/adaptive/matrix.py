"""Rules that precondition a weight matrix as a matrix, and not element by element."""

from __future__ import annotations

from math import prod, sqrt
from typing import Any

import numpy as np

from ..graph import Variable
from ..updates.options import fraction, whole
from ..updates.rule import Pairs, context_of
from .moments import Moments, _AdamLike, blend, with_defaults

# The quintic with the steepest slope at 0 that keeps singular values near 1, from Muon's authors.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def _matrix_shape(param: Variable) -> tuple[int, int]:
    """An array of more than two axes counts as a matrix with a row for each first index."""
    rows, *rest = param.get_value(borrow=True).shape
    return rows, prod(rest)


def _as_matrix(x: Variable, param: Variable) -> Variable:
    return x if param.ndim == 2 else x.reshape(_matrix_shape(param))


def _as_param(x: Variable, param: Variable) -> Variable:
    return x if param.ndim == 2 else x.reshape(param.get_value(borrow=True).shape)


class Muon(_AdamLike):
    r"""Momentum, orthogonalized: every singular value of a matrix's step is brought near 1.

    :math:`X` starts as NAdam's :math:`\hat m` over its Frobenius norm. For a matrix of :math:`r`
    rows and :math:`c` columns, after `newton_schulz_steps` (5) rounds of the first formula:

    .. math::
        X \leftarrow 3.4445 X - 4.775 (X X^T) X + 2.0315 (X X^T)^2 X, \qquad
        p \leftarrow p - \alpha \sqrt{\max(1, c / r)} X

    Axes after the second are merged with it. Vectors and scalars follow :class:`NAdam`, with
    `adam_beta1` (0.9). Defaults: `learning_rate` 0.02, `beta1` 0.95, `beta2` 0.999, `epsilon` 1e-8.

    Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
    """

    def _prepare(self, newton_schulz_steps: int = 5, adam_beta1: Any = 0.9, **options: Any) -> None:
        self.newton_schulz_steps = whole("newton_schulz_steps", newton_schulz_steps, 1)
        self.adam_beta1 = context_of(self).hyper("adam_beta1", adam_beta1, fraction)
        super()._prepare(**with_defaults(options, learning_rate=0.02, beta1=0.95))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        moments = Moments(self, param)
        if param.ndim < 2:
            mean = moments.nesterov_mean(grad, self.adam_beta1)
            return moments.pairs(moments.step(mean, moments.root_mean_square(grad)))
        context, dot, (rows, columns) = moments.context, moments.tensor.dot, _matrix_shape(param)
        a, b, c = (context.library.constant(k, param.dtype) for k in _NEWTON_SCHULZ)
        x = _as_matrix(moments.nesterov_mean(grad, self.beta1).array, param)
        x = moments.tensor.cast(x / (context.builder.norm(x) + self.epsilon), param.dtype)
        for _ in range(self.newton_schulz_steps):
            gram = dot(x, x.T) if rows <= columns else dot(x.T, x)  # the smaller of the two
            terms = b * gram + c * dot(gram, gram)
            x = a * x + (dot(terms, x) if rows <= columns else dot(x, terms))
        scale = context.library.constant(sqrt(max(1, columns / max(1, rows))), param.dtype)
        return moments.pairs((self.learning_rate * scale) * _as_param(x, param))


class SOAP(_AdamLike):
    r"""Adam in the eigenvectors of Shampoo's preconditioner.

    :math:`Q_L` and :math:`Q_R` are the eigenvectors of the running means of :math:`g g^T` and
    :math:`g^T g`, and :math:`v` is the running mean of :math:`(Q_L^T g Q_R)^2`:

    .. math::
        p \leftarrow p - \alpha Q_L \frac{Q_L^T \hat m Q_R}{\sqrt{\hat v} + \epsilon} Q_R^T

    A matrix's first gradient only serves to find the eigenvectors. After that, one power iteration
    refreshes them every `precondition_every` (10) steps. A side longer than `max_precondition_size`
    (256) is not rotated, because the work grows with its square. Axes after the second are merged
    with it. Vectors and scalars follow Adam.

    Defaults: `learning_rate` 3e-3, `beta1` 0.95, `beta2` 0.95, `epsilon` 1e-8.

    Vyas et al. (2024), "SOAP: Improving and Stabilizing Shampoo using Adam", Algorithm 3.
    """

    def _prepare(
        self, precondition_every: int = 10, max_precondition_size: int = 256, **options: Any
    ) -> None:
        self.precondition_every = whole("precondition_every", precondition_every, 1)
        self.max_precondition_size = whole("max_precondition_size", max_precondition_size, 0)
        super()._prepare(**with_defaults(options, learning_rate=3e-3, beta1=0.95, beta2=0.95))

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        shape = _matrix_shape(param) if param.ndim > 1 else ()
        sides = [side for side, size in enumerate(shape) if 1 < size <= self.max_precondition_size]
        if not sides:
            return super()._get_updates_for(param, grad)
        moments = Moments(self, param)
        tensor, step = moments.tensor, moments.context.builder.step()
        moments.count = tensor.maximum(step, 1)
        bases = {side: _basis(moments, grad, side, self.precondition_every) for side in sides}

        def rotated(x: Variable, back: bool = False) -> Variable:
            x = _as_matrix(tensor.cast(x, param.dtype), param)
            for side, basis in bases.items():
                basis = basis.T if back else basis
                x = tensor.dot(x, basis) if side else tensor.dot(basis.T, x)
            return _as_param(x, param)

        grad = tensor.switch(step > 0, grad, 0)
        mean, spread = moments.mean(grad), moments.root_mean_square(rotated(grad))
        rate = moments.context.scalar(self.learning_rate * mean.factor / spread.factor)
        return moments.pairs(rate * rotated(rotated(mean.array) / spread.array, back=True))


def _basis(moments: Moments, grad: Variable, side: int, every: int) -> Variable:
    """This step's eigenvectors for one side, from the gradients before it."""
    param, tensor, builder = moments.param, moments.tensor, moments.context.builder
    library, dot, step = builder.library, tensor.dot, builder.step()
    name = f"{builder.problem.names[param]}_{('left', 'right')[side]}"
    identity = np.eye(_matrix_shape(param)[side], dtype=param.dtype)
    gram, basis = (
        builder.state(f"{name}_gram", 0 * identity),
        builder.state(f"{name}_basis", identity),
    )
    grad = _as_matrix(grad, param)
    new_gram = dot(grad.T, grad) if side else dot(grad, grad.T)
    moments.updates[gram] = blend(moments.rule.beta2, gram, new_gram)

    due = tensor.eq((step - 1) % every, 0) & (step > 1)
    refreshed = library.ifelse(due, library.linalg.qr(dot(gram, basis))[0], basis)
    # Some libraries compute both branches, and their eigh raises if a run diverges.
    finite = tensor.switch(abs(gram) <= np.finfo(param.dtype).max, gram, 0)
    # Power iteration needs the largest eigenvalue first.
    first = library.linalg.eigh(-finite)[1]
    moments.updates[basis] = library.ifelse(tensor.eq(step, 1), first, refreshed)
    return moments.updates[basis]
