"""Factorizations, solves and other functions of a matrix, or of a stack of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..calls import Routine, call
from ..loops import Loop
from ..tensor import Tensor, Walk, apply
from .context import Context, translates
from .scipy_functions import lapack_address
from .values import as_tensor

_LARGEST_OWN_LU = 12  # rows; LAPACK is quicker beyond
_MOST_SQUARINGS = 256  # beyond that norm, a fourth power overflows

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


def _identity(x: Tensor) -> Tensor:
    on_diagonal = t.equal(t.positions(x.shape, 1, "int32"), t.positions(x.shape, 2, "int32"))
    return t.broadcast(t.cast(on_diagonal, x.dtype), x.shape)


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


def _upper_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky's, with anything below the diagonal; and the rows at which it failed."""
    upper = call(Routine("cholesky"), [a])[0] if a.shape[1] > 1 else apply("sqrt", a)
    return upper, (_diagonal(upper) > 0) ^ True


@translates("pymc.distributions.multivariate.PosDefMatrix")
def _is_positive_definite(context: Context, node: Any, a: Any) -> Tensor:
    _, failed = _upper_factor(t.with_rank(as_tensor(a, "float64"), 3))
    return t.reshape(t.reduce("maximum", failed, [1]), ()) ^ True


@translates("Cholesky", ON_MATRICES)
def _cholesky(context: Context, op: Any, a: Tensor) -> Tensor:
    upper, failed = _upper_factor(_transposed(a) if op.lower else a)
    raises = getattr(op, "on_error", "nan") == "raise"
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
    return _solve_by_lu(context, a, _identity(a), raises=True)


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


@translates("Expm", ON_MATRICES)
def _exponential(context: Context, op: Any, given: Tensor) -> Tensor:
    """Twenty terms of the series for a / 2ˢ, squared s times.

    The norms of powers choose s, as in Al-Mohy and Higham (2009), "A New Scaling and Squaring
    Algorithm for the Matrix Exponential". That of `a` would ask too many of a gradient's matrix.
    """
    a = t.cast(given, "float64")
    powers = [_identity(a), a]
    for _ in range(4):
        powers.append(t.dot(powers[-1], a))
    norms = (t.reduce("maximum", t.reduce("add", abs(x), [1]), [2]) for x in powers[4:])
    bits = apply("maximum", *(apply("log2", norm) / k for k, norm in enumerate(norms, 4)))
    failed = (bits < _MOST_SQUARINGS) ^ True
    squarings = t.where(failed | (bits < 0), 0, apply("ceil", bits))
    scaled = [x * apply("libm", -k * squarings, attr="exp2") for k, x in enumerate(powers[:5])]

    def four_terms(first: int) -> Any:
        return sum(x * (1 / math.factorial(k)) for k, x in enumerate(scaled[:4], first))

    series = four_terms(16)
    for first in (12, 8, 4, 0):
        series = t.dot(series, scaled[4]) + four_terms(first)
    squarings = t.cast(squarings, t.INDEX)
    loop = Loop(_MOST_SQUARINGS, t.reshape(t.reduce("maximum", squarings, [0]), ()), lazy=True)
    x = loop.carry(series)
    loop.close({x: t.where(loop.position < squarings, t.dot(x, x), x)})
    return t.where(failed, math.nan, loop.final(x))


def _lapack(name: str, *arguments: Any) -> list[Tensor]:
    """What a routine leaves in those of its `arguments` that are stacks, in row-major order.

    The others are letters and integers, without the last one, which is the status. Where that
    isn't 0, or a matrix isn't finite, the results are NaN. The routine isn't given such a matrix,
    since its iterations might not end.
    """
    stacks = [x for x in arguments if isinstance(x, Tensor)]
    count, failed = stacks[0].shape[0], t.fill(False, bool)
    rows: list[Tensor] = []
    numbers: list[int] = []
    places = []
    for x in [*arguments, 0]:
        if not isinstance(x, Tensor):
            places.append((len(stacks), len(numbers)))
            numbers.append(ord(x) if isinstance(x, str) else x)
            continue
        places.append((len(rows), 0))
        row = x if x.op == "empty" else t.reshape(_transposed(x), (count, 1, x.size // count))
        if x.op != "empty":
            is_bad = (abs(row) < math.inf) ^ True
            row, failed = t.where(is_bad, 0, row), failed | t.reduce("maximum", is_bad, [2])
        rows.append(row)
    settings = t.broadcast(t.constant(np.array([[numbers]], "int32")), (count, 1, len(numbers)))
    routine = Routine("lapack", 0, (lapack_address(name, stacks[0].dtype), tuple(places)))
    *results, settings = call(routine, [*rows, settings])
    failed = failed | t.cast(t.part(settings, 2, len(numbers) - 1, 1), bool)
    return [t.where(failed, math.nan, x) if x.dtype.kind == "f" else x for x in results]


def _room(like: Tensor, length: int, dtype: Any = None) -> Tensor:
    return t.empty((like.shape[0], 1, length), dtype or like.dtype)


def _from_columns(row: Tensor, shape: t.Shape) -> Tensor:
    return _transposed(t.reshape(row, (shape[0], shape[2], shape[1])))


@translates("Eigh", ON_MATRICES)
def _eigen(context: Context, op: Any, a: Tensor, *other: Tensor) -> list[Tensor]:
    """By the routine that the library would choose, since the vectors' signs depend on that."""
    if other:
        raise Unsupported("a generalized eigenproblem")
    n, is_lower = a.shape[1], op.lower if hasattr(op, "lower") else op.UPLO == "L"
    problem = "L" if is_lower else "U", n, a, n
    room = 2 * n * n + 70 * n
    work = _room(a, room), room, _room(a, 10 * n, "int32"), 10 * n
    if getattr(op, "driver", "evd") == "evd":
        vectors, values, *_ = _lapack("syevd", "V", *problem, _room(a, n), *work)
    else:
        zero = t.fill(0, a.dtype, (a.shape[0], 1, 1))
        results = _room(a, n), _room(a, n * n), n, _room(a, 2 * n, "int32")
        found = _lapack("syevr", "V", "A", *problem, zero, zero, 1, n, zero, 0, *results, *work)
        values, vectors = found[4:6]
    return [_transposed(values), _from_columns(vectors, a.shape)]


@translates("Eigvalsh", ON_MATRICES)
def _eigenvalues(context: Context, op: Any, *matrices: Tensor) -> Tensor:
    return _eigen(context, op, *matrices)[0]


@translates("EighGrad", ON_MATRICES)
def _eigen_gradient(context: Context, op: Any, a: Tensor, *args: Tensor) -> Tensor:
    values, vectors, by_values, by_vectors = args
    on_diagonal = t.cast(_identity(a), bool)
    turns = t.dot(_transposed(vectors), by_vectors) / (_transposed(values) - values)
    whole = t.dot(t.dot(vectors, t.where(on_diagonal, by_values, turns)), _transposed(vectors))
    folded = t.where(_is_upper(a), t.where(on_diagonal, whole, whole + _transposed(whole)), 0)
    return _transposed(folded) if op.UPLO == "L" else folded


@translates("Schur", ON_MATRICES)
def _schur(context: Context, op: Any, a: Tensor) -> list[Tensor]:
    if op.sort is not None:
        raise Unsupported("a sorted Schur form")
    n = a.shape[1]
    results = _room(a, n), _room(a, n), _room(a, n * n), n
    work = _room(a, 70 * n), 70 * n, _room(a, n, "int32")
    form, _, _, vectors, *_ = _lapack("gees", "V", "N", 0, n, a, n, 0, *results, *work)
    return [_from_columns(form, a.shape), _from_columns(vectors, a.shape)]


translates(" ".join(ON_MATRICES))(on_stacks)


@translates("TRSYL")
def _triangular_sylvester(context: Context, node: Any, *args: Any) -> Tensor:
    a, b, c = (t.with_rank(as_tensor(x, node.outputs[0].dtype), 3) for x in args)
    _, m, n = c.shape
    if (a.shape[1:], b.shape[1:]) != ((m, m), (n, n)) or not c.size:
        raise Unsupported("a Sylvester equation with these shapes")
    _, _, x, scale = _lapack("trsyl", "N", "N", 1, m, n, a, m, b, n, c, m, _room(c, 1))
    return t.reshape(_from_columns(x / scale, c.shape), (m, n))


@translates("BlockDiagonal")
def _block_diagonal(context: Context, node: Any, *blocks: Any) -> Tensor:
    dtype, left = node.outputs[0].dtype, 0
    width, bands = sum(block.shape[1] for block in blocks), []
    for block in blocks:
        rows, columns = block.shape
        before, after = (t.fill(0, dtype, (rows, n)) for n in (left, width - left - columns))
        bands.append(t.concatenate([before, as_tensor(block, dtype), after], 1))
        left += columns
    return t.concatenate(bands, 0)
