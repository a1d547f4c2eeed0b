"""Eigenvectors, exponentials and the like, against the library's own evaluation."""

import numpy as np
import pytest
import scipy.linalg
from running import compare, loop, natively, variable_for, with_gradients
from support import THEANO, T, lib

pytensor_only = pytest.mark.skipif(THEANO, reason="Theano lacks this")
if THEANO:
    from theano.tensor.nlinalg import eigh
    from theano.tensor.slinalg import eigvalsh, expm
else:
    from pytensor.tensor.linalg import block_diag, eigh, eigvalsh, expm, solve_discrete_lyapunov


def normal(*shape):
    return np.random.RandomState(0).randn(*shape)


def found_for(build, array):
    x = variable_for(array)
    return natively([x], [build(x)], [array])[0]


@pytest.mark.parametrize("n, dtype", [(1, "float64"), (3, "float32"), (9, "float64")])
def test_eigenvectors_and_their_gradient(n, dtype):
    def build(a):
        values, vectors = eigh(a)
        return [values, vectors * vectors[0]]  # whatever their signs

    compare(with_gradients(build), normal(n, n).astype(dtype))  # only one triangle is read


def test_eigenvalues_alone():
    a, absent = normal(4, 4), None if lib.__version__ >= "3" else T.type_other.NoneConst
    found = found_for(lambda a: eigvalsh(a, absent, lower=False), a)
    np.testing.assert_allclose(found, np.linalg.eigvalsh(a, "U"))


@pytensor_only
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results():
    stack = normal(3, 4, 4)
    stack[1, 2, 0] = np.inf
    values = found_for(lambda a: T.vectorize(eigh, "(n,n)->(n),(n,n)")(a)[0], stack)
    np.testing.assert_allclose(values[::2], np.linalg.eigvalsh(stack[::2]))
    assert np.isnan(values[1]).all() and np.isnan(found_for(expm, stack)[1]).all()


@pytest.mark.parametrize(
    "a",
    [
        np.zeros((2, 2)),
        normal(5, 5) / 100,
        normal(5, 5) * 5,
        np.array([[-60.0, 0], [60, -50]]),  # its elements decay, and must keep their digits
        np.array([[0.3, 1e9], [0, -0.2]]),
    ],
)
def test_an_exponential(a):
    np.testing.assert_allclose(found_for(expm, a), scipy.linalg.expm(a), rtol=1e-10)


@pytensor_only
def test_each_exponential_of_a_stack_is_scaled_for_itself():
    stack = normal(3, 4, 4) * np.array([1e-3, 1, 30])[:, None, None]
    np.testing.assert_allclose(found_for(expm, stack), scipy.linalg.expm(stack), rtol=1e-10)


@pytensor_only
def test_a_stationary_covariance():
    a, noise = normal(4, 4) / 4, np.cov(normal(4, 9))
    found = found_for(lambda a: solve_discrete_lyapunov(a, noise), a)
    np.testing.assert_allclose(found, a @ found @ a.T + noise, atol=1e-12)


@pytensor_only
def test_blocks_along_a_diagonal():
    compare(with_gradients(block_diag), normal(2, 3), normal(1, 1), normal(3, 2))


@pytensor_only
def test_a_loop_for_each_of_a_stack():
    def smoothed(row, rate):
        return loop(lambda x, total, rate: x + rate * total, [row], [row[0] * 0], [rate])

    rows, rates = normal(3, 2), np.array([0.2, 0.5, 0.9])
    x, rate = variable_for(rows), variable_for(rates)
    y = T.vectorize(smoothed, "(t),()->(t)")(x, rate)
    found, slopes = natively([x, rate], [y, lib.grad(y.sum(), rate)], [rows, rates])
    np.testing.assert_allclose(found, np.c_[rows[:, 0], rows[:, 1] + rates * rows[:, 0]])
    np.testing.assert_allclose(slopes, rows[:, 0])
