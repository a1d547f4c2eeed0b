"""Rules that precondition a weight matrix as a matrix, and not element by element."""

from __future__ import annotations

from math import prod, sqrt
from typing import Any

import numpy as np

from ..graph import Variable
from ..updates.builder import Updates
from ..updates.rule import Pairs
from .moments import _AdamLike, whole
from .rms import blend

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

    _betas = (0.95, 0.999)
    _usual = {"learning_rate": 0.02}

    def _prepare(self, newton_schulz_steps: int = 5, adam_beta1: Any = 0.9, **options: Any) -> None:
        self.newton_schulz_steps = whole("newton_schulz_steps", newton_schulz_steps, 1)
        self.adam_beta1 = self._fraction("adam_beta1", adam_beta1)
        super()._prepare(**options)

    def _numerator(self, param: Variable, grad: Variable, state: dict) -> tuple[Variable, int]:
        return self._nesterov_mean(param, grad, state, self.adam_beta1), 1

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        if param.ndim < 2:
            return super()._get_updates_for(param, grad)
        state: Updates = {}
        rows, columns = _matrix_shape(param)
        mean = _as_matrix(self._nesterov_mean(param, grad, state, self.beta1), param)
        x = self._orthogonalized(mean, param.dtype, wide=rows <= columns)
        scale = self._library.constant(sqrt(max(1, columns / max(1, rows))), param.dtype)
        state[param] = (self.learning_rate * scale) * _as_param(x, param)
        return state.items()

    def _orthogonalized(self, x: Variable, dtype: str, wide: bool) -> Variable:
        tensor, dot = self._tensor, self._tensor.dot
        a, b, c = (self._library.constant(k, dtype) for k in _NEWTON_SCHULZ)
        x = tensor.cast(x / (tensor.sqrt((x * x).sum()) + self.epsilon), dtype)
        for _ in range(self.newton_schulz_steps):
            gram = dot(x, x.T) if wide else dot(x.T, x)  # the smaller of the two
            terms = b * gram + c * dot(gram, gram)
            x = a * x + (dot(terms, x) if wide else dot(x, terms))
        return x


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

    _betas = (0.95, 0.95)
    _usual = {"learning_rate": 3e-3}

    def _prepare(
        self, precondition_every: int = 10, max_precondition_size: int = 256, **options: Any
    ) -> None:
        self.precondition_every = whole("precondition_every", precondition_every, 1)
        self.max_precondition_size = whole("max_precondition_size", max_precondition_size, 0)
        super()._prepare(**options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        if not self._sides(param):
            return super()._get_updates_for(param, grad)
        state: Updates = {}
        bases = {side: self._basis(param, grad, side, state) for side in self._sides(param)}

        def rotated(x: Variable, back: bool = False) -> Variable:
            x = _as_matrix(self._tensor.cast(x, param.dtype), param)
            for side, basis in bases.items():
                basis = basis.T if back else basis
                x = self._tensor.dot(x, basis) if side else self._tensor.dot(basis.T, x)
            return _as_param(x, param)

        grad = self._tensor.switch(self._builder.step() > 0, grad, 0)
        mean, mean_factor = self._numerator(param, grad, state)
        spread, spread_factor = self._denominator(param, rotated(grad), state)
        rate = self._scalar(self.learning_rate * mean_factor / spread_factor)
        state[param] = rate * rotated(rotated(mean) / spread, back=True)
        return state.items()

    def _sides(self, param: Variable) -> list[int]:
        """The axes of its matrix that are rotated."""
        shape = _matrix_shape(param) if param.ndim > 1 else ()
        return [side for side, size in enumerate(shape) if 1 < size <= self.max_precondition_size]

    def _count(self) -> Variable:
        if self._sides(self._current):
            return self._tensor.maximum(self._builder.step(), 1)
        return super()._count()

    def _basis(self, param: Variable, grad: Variable, side: int, state: Updates) -> Variable:
        """This step's eigenvectors for one side, from the gradients before it."""
        library, dot, step = self._library, self._tensor.dot, self._builder.step()
        name = f"{self._problem.names[param]}_{('left', 'right')[side]}"
        identity = np.eye(_matrix_shape(param)[side], dtype=param.dtype)
        gram = self._builder.state(f"{name}_gram", 0 * identity)
        basis = self._builder.state(f"{name}_basis", identity)
        grad = _as_matrix(grad, param)
        state[gram] = blend(self.beta2, gram, dot(grad.T, grad) if side else dot(grad, grad.T))

        eq = self._tensor.eq
        due = eq((step - 1) % self.precondition_every, 0) & (step > 1)
        refreshed = library.ifelse(due, library.linalg.qr(dot(gram, basis))[0], basis)
        # Some libraries compute both branches, and their eigh raises if a run diverges.
        finite = self._tensor.switch(abs(gram) <= np.finfo(param.dtype).max, gram, 0)
        # Power iteration needs the largest eigenvalue first.
        state[basis] = library.ifelse(eq(step, 1), library.linalg.eigh(-finite)[1], refreshed)
        return state[basis]
