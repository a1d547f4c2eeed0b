"""ESGD's draws can be read back from its steps, since a quadratic's Hessian is known."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, function, regression, shared

import downhill

METHODS = ["rop", "lop", "grad"]
RATE, BETA, EPSILON = 1e-6, 0.5, 1e-3
OPTIONS = {"learning_rate": RATE, "beta2": BETA, "epsilon": EPSILON, "rng": 0}


def squared_products(hessian, method, steps, engine=None, **options):
    """(Hr)² at each step. The parameters are two arrays and a scalar."""
    size = len(hessian)
    params = [shared(np.ones(size // 2)), shared(np.ones(size - size // 2 - 1)), shared(1)]
    w = T.concatenate([params[0], params[1], params[2].dimshuffle("x")])
    loss = (T.dot(hessian, w) * w).sum() / 2 + 10 * w.sum()
    optimizer = downhill.ESGD(loss, params, hv_method=method, **(engine or {}))
    options = {**OPTIONS, **options}
    if engine:
        epochs = optimizer.iterate(progress=False, patience=None, **options)
    else:
        epochs = iter(function([], [], optimizer.get_updates(**options)), None)
    path = [np.ones(size)]
    path += [np.hstack([p.get_value() for p in params]) for _ in islice(epochs, steps)]
    gradients = np.minimum(path[:-1] @ hessian + 10, options.get("max_gradient_elem", np.inf))
    means = (RATE * gradients / -np.diff(path, axis=0) - EPSILON) ** 2
    return (means - BETA * np.vstack([np.zeros(size), means[:-1]])) / (1 - BETA)


def assert_fresh_standard_normal(squares):
    assert squares.mean() == pytest.approx(1, abs=0.1)
    assert squares.var() == pytest.approx(2, abs=0.5)
    half = squares.shape[1] // 2
    for a, b in [(squares[1:], squares[:-1]), (squares[:, :half], squares[:, half:-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_draws_are_fresh_through_get_updates(method):
    curvature = np.linspace(1, 5, 101)
    assert_fresh_standard_normal(squared_products(np.diag(curvature), method, 30) / curvature**2)


@pytest.mark.parametrize("method", METHODS)
def test_draws_are_fresh_on_each_engine(method, engine):
    curvature = np.linspace(1, 5, 101)
    squares = squared_products(np.diag(curvature), method, 30, engine)
    assert_fresh_standard_normal(squares / curvature**2)


def test_all_methods_multiply_by_the_whole_hessian():
    # For H = aa', Hr is a multiple of a whatever r is, which no diagonal or block part of H gives.
    a = np.arange(1.0, 6)
    rop, lop, grad = (squared_products(np.outer(a, a), method, 5) / a**2 for method in METHODS)
    assert_allclose(rop, rop[:, :1] * np.ones(5), rtol=1e-4)
    assert_allclose(lop, rop, rtol=1e-4)
    assert_allclose(grad, rop, rtol=1e-4)


def test_clipping_leaves_the_curvature_alone():
    clipped = squared_products(np.eye(5), "rop", 5, max_gradient_elem=1)
    assert_allclose(clipped, squared_products(np.eye(5), "rop", 5), atol=1e-6)


def test_the_seed_decides_the_draws(engine):
    first, again, other = (squared_products(np.eye(5), "rop", 3, engine, rng=s) for s in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("method", METHODS)
def test_regression(method, engine):
    w, loss, data = regression()
    options = {"learning_rate": 0.05, "max_updates": 40, "rng": 0, "progress": False}
    downhill.minimize(loss, data, algo="esgd", hv_method=method, **options, **engine)
    assert_allclose(w.get_value(), [1, -2, 3], atol=0.01)


def test_unknown_method():
    with pytest.raises(ValueError, match="hv_method.*'fd'"):
        downhill.ESGD(regression()[1], hv_method="fd", mode=PLAIN)
