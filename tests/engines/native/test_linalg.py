"""Linear algebra, ordering and special functions, against the library's own evaluation."""

import numpy as np
import pytest
import scipy.sparse
from running import TARGETS, aim_at, compare, loop, natively, with_gradients
from support import THEANO, T, lib, shared

from downhill import graph
from downhill.data.batches import Batches
from downhill.engines import Step
from downhill.engines.native import NativeProgram

pytensor_only = pytest.mark.skipif(THEANO, reason="Theano lacks this")
if THEANO:
    from theano import sparse
    from theano.tensor.nlinalg import det
    from theano.tensor.nlinalg import matrix_inverse as inv
    from theano.tensor.slinalg import (
        Cholesky,
        solve,
        solve_lower_triangular,
        solve_upper_triangular,
    )

    def cholesky(a, lower=True):
        return Cholesky(lower=lower)(a)

    def solve_triangular(a, b, lower):
        return (solve_lower_triangular if lower else solve_upper_triangular)(a, b)
else:
    from pytensor import sparse
    from pytensor.tensor.linalg import cholesky, det, inv, solve, solve_triangular


def matrices(n, columns, dtype="float64", stack=()):
    """One that is positive definite, but not quite symmetric, and a right-hand side."""
    rng = np.random.RandomState(n)
    a = rng.randn(*stack, n, n) / n**0.5
    a = a @ np.swapaxes(a, -1, -2) / 2 + np.eye(n) + a / 20
    return a.astype(dtype), rng.randn(*stack, n, *columns).astype(dtype)


def everything(a, b):
    mixed = a[..., ::-1, :]  # so that rows must be swapped
    triangular = [solve_triangular(a, b, lower=lower) for lower in (True, False)]
    return [
        cholesky(a),
        cholesky(a, lower=False),
        *triangular,
        solve(mixed, b),
        inv(mixed),
        T.log(abs(det(mixed))),
    ]


@pytest.mark.parametrize(
    "n, columns, dtype, target",
    [
        (1, (2,), "float64", "host"),
        (2, (), "float32", "generic"),
        (5, (3,), "float64", "avx2"),
        (13, (), "float64", "host"),
        (37, (70,), "float32", "avx2"),
        (70, (37,), "float64", "wide"),
    ],
)
def test_values_and_gradients(n, columns, dtype, target, monkeypatch):
    aim_at(monkeypatch, target)
    compare(with_gradients(everything), *matrices(n, columns, dtype))


@pytest.mark.parametrize("target", TARGETS)
def test_a_factor_that_fills_its_panels(target, monkeypatch):
    aim_at(monkeypatch, target)
    compare(lambda a, b: [cholesky(a), solve_triangular(a, b, lower=True)], *matrices(64, (64,)))


def test_second_derivatives():
    compare(with_gradients(lambda a, b: [solve(cholesky(a), b), det(a + 1)], 2), *matrices(4, (2,)))


@pytensor_only
def test_stacks_and_structured_solves():
    def build(a, b):
        structured = [solve(a + a.mT, b, assume_a=form) for form in ("pos", "sym")]
        unit = solve_triangular(a[0], b, lower=True, unit_diagonal=True)
        by_factor = T.linalg.cho_solve((cholesky(a), True), b)
        return [*everything(a, b), det(a[:, :, ::-1]), *structured, unit, by_factor]

    compare(build, *matrices(6, (3,), stack=(2, 5)))


@pytensor_only
@pytest.mark.parametrize("stack", [(40,), (5, 8), (1, 40)], ids=str)
def test_one_matrix_for_a_stack_needs_no_stack_of_gradients(stack, plans):
    rng = np.random.RandomState(0)
    x, w = rng.randn(*stack, 3, 70), rng.randn(70, 90) / 9
    compare(with_gradients(lambda x, w: x @ w), x, w)
    assert plans[-1].size < 10 * w.nbytes


def test_a_kalman_filter():
    def build(a, observed):
        def step(y, mean, variance):
            variance = T.dot(T.dot(a, variance), a.T) / 9 + T.eye(3)
            gain = solve(variance + T.eye(3), variance).T
            error = y - T.dot(a, mean) / 3
            loss = T.dot(error, solve(variance, error)) + T.log(det(variance))
            return y - T.dot(gain, error), variance - T.dot(gain, variance), loss

        return loop(step, observed.T, [observed[:, 0], a, None])[2].sum()

    compare(with_gradients(build), *matrices(3, (8,)))


@pytest.mark.parametrize("n", [2, 40])
def test_a_matrix_that_is_not_positive_definite(n):
    a, values = T.dmatrix(), np.diag([1.0] * (n - 1) + [-1])
    if THEANO:
        with pytest.raises(np.linalg.LinAlgError):
            natively([a], [cholesky(a)], [values])
    else:
        assert np.isnan(natively([a], [cholesky(a)], [values])).all()
    with pytest.raises(np.linalg.LinAlgError):
        natively([a], [inv(a)], [np.ones((n, n))])
    assert natively([a], [det(a)], [np.ones((n, n))]) == [0]


@pytest.mark.parametrize("shape", [(1, 3), (4, 9), (33, 100)])
def test_accumulating_and_sorting(shape):
    def build(x):
        sums = [T.cumsum(x, axis) for axis in (0, 1, None)]
        return [*sums, T.cumprod(1 + x / 9, 1), T.sort(x, 0), T.sort(x, -1), T.argsort(x, 1)]

    compare(with_gradients(build), np.random.RandomState(0).randn(*shape))


def test_sorting_is_stable_and_puts_nan_last():
    values = np.array([2, np.nan, -0.0, np.inf, 0.0, -np.inf, 2, -3, np.nan, 2])
    search = T.extra_ops.searchsorted

    def build(x):
        ordered = T.sort(x)
        found = [search(ordered, x + shift, side) for side in ("left", "right") for shift in (0, 1)]
        return [T.argsort(x, kind="mergesort"), ordered, T.sort(T.cast(x > 0, "int8")), *found]

    compare(build, values)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions(dtype):
    def build(x, y):
        values = [
            T.erfcx(y),
            T.erfinv(x),
            T.erfcinv(x),
            T.j0(y),
            T.j1(y),
            T.i0(y),
            T.i1(y),
            T.psi(y),
        ]
        return [*values, T.iv(2, y), T.jv(1.5, y), T.gammaln(y)]

    rng = np.random.RandomState(0)
    compare(
        with_gradients(build), rng.rand(11).astype(dtype), (4 * rng.rand(11) + 0.2).astype(dtype)
    )


@pytensor_only
def test_special_functions_whose_gradients_are_series():
    def build(x, a):
        incomplete = [T.gammainc(a, 3 * x), T.gammaincc(a, 9 * x), T.betainc(a, 2 * a, x)]
        return [*incomplete, T.owens_t(x, a), T.hyp2f1(a, 1.5, 2 * a, x / 2)]

    compare(
        with_gradients(build), np.array([0.1, 0.5, 0.9]), np.array([0.7, 2.0, 4.5]), tolerance=1e-7
    )


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_products_with_sparse_batches(format, shuffled):
    rng = np.random.RandomState(0)
    matrix = scipy.sparse.random(40, 300, 0.03, format, random_state=0)
    x, w, v = (
        sparse.matrix(format, dtype="float64"),
        shared(rng.randn(300, 5)),
        shared(rng.randn(300)),
    )
    fixed = lib.shared(matrix)
    loss = T.sin(sparse.structured_dot(x, w)).sum() + T.sin(sparse.dot(fixed, v)).sum()
    expected, order = w.get_value(), rng.permutation(40)
    step = Step(graph.library_of(x), [x], [loss], {w: w - lib.grad(loss, w)})
    program = NativeProgram(step)
    rows = program.run(
        Batches([matrix], [0], np.array([20, 0, 30]), 10, order if shuffled else None)
    )
    for row, start in zip(rows, (20, 0, 30)):
        batch = matrix.toarray()[order if shuffled else slice(None)][start : start + 10]
        value = np.sin(batch @ expected).sum() + np.sin(matrix @ v.get_value()).sum()
        np.testing.assert_allclose(row, value)
        expected = expected - batch.T @ np.cos(batch @ expected)
    np.testing.assert_allclose(w.get_value(), expected)
    assert not program.calls
