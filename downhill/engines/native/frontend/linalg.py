"""Factorizations, solves, inverses and determinants, of a matrix or of a stack of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..calls import Routine, call
from ..tensor import Tensor, Walk, apply
from .context import Context, translates
from .scipy_functions import lapack_address
from .values import as_tensor

_LARGEST_OWN_LU = 12  # rows; LAPACK is quicker beyond

#: Each takes the context, the operation and stacks of rank 3, and returns stacks.
ON_MATRICES: dict[str, Callable[..., Any]] = {}


def on_stacks(context: Context, node: Any, *args: Any) -> list[Tensor]:
    op = getattr(node.op, "core_op", node.op)
    rank = node.op.batch_ndim(node) if op is not node.op else 0
    dtype = next(x.dtype for x in node.outputs)
    stack = np.broadcast_shapes(*(x.shape[:rank] for x in args))
    rows = args[0].shape[rank]
    if "float" not in dtype or any(not x.size or x.ndim == rank for x in args):
        raise Unsupported(f"{op} of empty arrays")
    if args[0].shape[rank:] != (rows, rows) or args[-1].shape[rank] != rows:
        shapes = " and ".join(str(x.shape) for x in args)
        raise ValueError(
            f"{op} needs a square matrix, and as many rows in the rest; found {shapes}"
        )
    whole = (t.broadcast(as_tensor(x, dtype), stack + x.shape[rank:]) for x in args)
    stacks = (t.reshape(x, (math.prod(stack), rows, math.prod(x.shape[rank + 1 :]))) for x in whole)
    results = ON_MATRICES[type(op).__name__](context, op, *stacks)
    return [
        t.cast(t.reshape(x, stack + x.shape[1 : 1 + output.ndim - rank]), output.dtype)
        for x, output in zip(results if isinstance(results, list) else [results], node.outputs)
    ]


def _transposed(x: Tensor) -> Tensor:
    return t.transpose(x, [0, 2, 1])


def _diagonal(x: Tensor) -> Tensor:
    return t.gather(x, [Walk(0, 1, 0), Walk(0, 1, 1), Walk(0, 1, 1)], (*x.shape[:2], 1))


def _is_upper(x: Tensor) -> Tensor:
    return t.positions(x.shape, 1, "int32") <= t.positions(x.shape, 2, "int32")


def _unless(context: Context, failed: Tensor, x: Tensor, problem: str, raises: bool) -> Tensor:
    """`x`, with NaN for each matrix that has `failed` anywhere, or else an error."""
    if raises:
        context.forbid(failed, np.linalg.LinAlgError(problem))
        return x
    return t.where(t.reduce("maximum", failed, [1]), math.nan, x)


def _unless_singular(context: Context, factor: Tensor, x: Tensor, raises: bool = False) -> Tensor:
    raises = raises or context.library.name == "theano"
    return _unless(context, t.equal(_diagonal(factor), 0), x, "singular matrix", raises)


def _substitute(a: Tensor, b: Tensor, lower: bool, unit: bool = False) -> Tensor:
    if a.shape[1] == 1:
        return b if unit else b / a
    if not lower:
        return t.flip(_substitute(t.flip(t.flip(a, 1), 2), t.flip(b, 1), True, unit), 1)
    return call(Routine("solve", 1, unit), [a, b])[0]


@translates("Cholesky", ON_MATRICES)
def _cholesky(context: Context, op: Any, a: Tensor) -> Tensor:
    a = _transposed(a) if op.lower else a
    upper = call(Routine("cholesky"), [a])[0] if a.shape[1] > 1 else apply("sqrt", a)
    failed, raises = (_diagonal(upper) > 0) ^ True, getattr(op, "on_error", "nan") == "raise"
    upper = t.where(_is_upper(upper), upper, 0)
    upper = _unless(context, failed, upper, "the matrix isn't positive definite", raises)
    return _transposed(upper) if op.lower else upper


@translates("SolveTriangular", ON_MATRICES)
def _solve_triangular(context: Context, op: Any, a: Tensor, b: Tensor) -> Tensor:
    x = _substitute(a, b, op.lower, op.unit_diagonal)
    return x if op.unit_diagonal else _unless_singular(context, a, x)


@translates("CholeskySolve", ON_MATRICES)
def _solve_by_factor(context: Context, op: Any, factor: Tensor, b: Tensor) -> Tensor:
    lower = factor if op.lower else _transposed(factor)
    return _substitute(_transposed(lower), _substitute(lower, b, True), False)


def _lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both factors in one matrix, the row that each step swapped in, and the order of the rows."""
    stack, rows, _ = a.shape
    if rows == 1:
        return a, t.fill(0, "int32", a.shape), t.fill(0, "int32", a.shape)
    lapack = lapack_address("getrf", a.dtype) if rows > _LARGEST_OWN_LU else None
    spare = t.empty((stack, 1, rows), "int32")
    results = call(Routine("lu", 0, lapack), [_transposed(a), spare, spare])
    factors, pivots, order = map(_transposed, results)
    return factors, pivots - 1, order


def _solve_by_lu(context: Context, a: Tensor, b: Tensor, raises: bool = False) -> Tensor:
    factors, _, order = _lu(a)
    b = t.gather(b, [Walk(0, 1, 0), None, Walk(0, 1, 2)], b.shape, [t.cast(order, t.INDEX)])
    x = _substitute(factors, _substitute(factors, b, True, unit=True), False)
    return _unless_singular(context, factors, x, raises)


@translates("Solve", ON_MATRICES)
def _solve(context: Context, op: Any, a: Tensor, b: Tensor) -> Tensor:
    form = getattr(op, "assume_a", None) or op.A_structure
    if form.endswith("_triangular"):
        return _unless_singular(context, a, _substitute(a, b, form.startswith("lower")))
    if form == "pos":
        return _solve_by_factor(context, op, _cholesky(context, op, a), b)
    if form in ("sym", "her"):  # only one triangle counts
        a = _transposed(a) if op.lower else a
        a = t.where(_is_upper(a), a, _transposed(a))
    elif form != "gen" and hasattr(op, "assume_a"):
        raise Unsupported(f"solving with a {form} matrix")
    return _solve_by_lu(context, a, b)


@translates("MatrixInverse", ON_MATRICES)
def _inverse(context: Context, op: Any, a: Tensor) -> Tensor:
    identity = t.equal(t.positions(a.shape, 1, "int32"), t.positions(a.shape, 2, "int32"))
    return _solve_by_lu(context, a, t.broadcast(t.cast(identity, a.dtype), a.shape), raises=True)


@translates("LUFactor", ON_MATRICES)
def _lu_factor(context: Context, op: Any, a: Tensor) -> list[Tensor]:
    factors, pivots, _ = _lu(a)
    return [_unless_singular(context, factors, factors), pivots]


@translates("Det SLogDet", ON_MATRICES)
def _determinant(context: Context, op: Any, a: Tensor) -> Any:
    """By way of logarithms, as in NumPy, so that no partial product overflows."""
    factors, pivots, _ = _lu(a)
    diagonal = _diagonal(factors)
    signs = t.where(diagonal < 0, -1, t.cast(diagonal > 0, a.dtype))
    signs = t.where(t.equal(pivots, t.positions(pivots.shape, 1, "int32")), signs, -signs)
    sign = t.reduce("multiply", signs, [1])
    logarithm = t.reduce("add", apply("log", abs(t.cast(diagonal, "float64"))), [1])
    if type(op).__name__ == "SLogDet":
        return [sign, logarithm]
    return t.cast(sign, "float64") * apply("exp", logarithm)


translates(" ".join(ON_MATRICES))(on_stacks)
