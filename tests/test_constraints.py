import pickle

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import T, function, shared, train

import downhill
from downhill import constraints
from downhill import constraints as c


def by_sorting(x, total=1):
    """The projection onto the simplex of Held, Wolfe and Crowder."""
    falling = np.sort(x)[::-1]
    return np.maximum(x - ((falling.cumsum() - total) / np.arange(1, len(x) + 1)).max(), 0)


def norm(x, axis=-1):
    return np.sqrt((x * x).sum(axis, keepdims=True))


def apply(constraint, value):
    return function([], constraint(shared(value, dtype=value.dtype)))()


@pytest.fixture(scope="module")
def project():
    x = T.dvector()
    return function([x], c.simplex()(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("constraint", "nearest"),
    [
        (c.non_negative, lambda x: np.maximum(x, 0)),
        (c.max_norm(2.5), lambda x: x * np.minimum(1, 2.5 / norm(x))),
        (c.unit_norm(axis=None), lambda x: x / norm(x, None)),
        (c.simplex(2, axis=0), lambda x: np.apply_along_axis(by_sorting, 0, x, 2)),
    ],
    ids=["non_negative", "max_norm", "unit_norm", "simplex"],
)
def test_training_reaches_the_nearest_allowed_point(constraint, nearest, dtype, engine):
    target = np.random.RandomState(0).randn(5, 7).astype(dtype)
    w = shared(np.ones((5, 7)), "w", dtype)
    downhill.minimize(
        ((w - target) ** 2).sum(),
        algo="sgd",
        learning_rate=0.5,
        max_updates=2,
        constraints={w: pickle.loads(pickle.dumps(constraint))},
        progress=False,
        **engine,
    )
    assert w.get_value().dtype == dtype
    np.testing.assert_allclose(w.get_value(), nearest(target), atol=1e-6)


@given(st.lists(st.floats(-3, 3) | st.sampled_from([0.0, 1.0, -1e6]), min_size=1, max_size=60))
def test_simplex_equals_the_sorting_method(project, values):
    np.testing.assert_allclose(project(values), by_sorting(np.array(values)), atol=1e-9)


@pytest.mark.parametrize("power", [0.1, 0.5, 1, 3])
def test_simplex_is_exact_on_long_vectors(project, power):
    x = -(np.linspace(0, 1, 200_000) ** power)
    np.testing.assert_allclose(project(x), by_sorting(x), atol=1e-10)


def test_too_few_rounds_still_land_on_the_simplex():
    x = apply(c.simplex(rounds=1), np.linspace(0, 1, 100))
    assert x.min() >= 0 and x.sum() == pytest.approx(1)


def test_zeros_huge_values_and_scalars():
    x = np.array([[0, 0], [3e30, 4e30]], "float32")
    for constraint in (c.max_norm, c.unit_norm):
        np.testing.assert_allclose(apply(constraint, x), [[0, 0], [0.6, 0.8]], rtol=1e-6)
        assert apply(constraint, np.array(-3.0)) == -1
    np.testing.assert_allclose(apply(c.simplex, x), [[0.5, 0.5], [0, 1]])
    assert apply(c.simplex, np.array(-3.0)) == 1


def test_a_tuple_of_axes():
    x = np.random.RandomState(0).randn(2, 3, 4)
    np.testing.assert_allclose(apply(c.unit_norm((0, -1)), x), x / norm(x, (0, 2)))


def test_a_bad_setting_is_named():
    with pytest.raises(ValueError, match="limit must be a positive"):
        c.max_norm(0)
    with pytest.raises(ValueError, match="total must be a positive"):
        c.simplex(np.nan)
    with pytest.raises(ValueError, match="axis=2 doesn't fit"):
        c.unit_norm(axis=2)(T.dmatrix())


def portfolio(cap):
    """Weights, their variance, and its least value on a simplex by SciPy."""
    rng = np.random.RandomState(0)
    spread = np.cov((rng.randn(30, 7) * rng.uniform(0.3, 2, 7) + rng.randn(30, 1)).T)
    start, sums_to_one = np.ones(7) / 7, {"type": "eq", "fun": lambda w: w.sum() - 1}
    least = scipy.optimize.minimize(
        lambda w: w @ spread @ w, start, bounds=[(0, cap)] * 7, constraints=sums_to_one, tol=1e-14
    )
    w = shared(start, "w")
    return w, T.dot(w, T.dot(spread, w)), least.fun


@pytest.mark.parametrize("algo", ["sgd", "adam", "rmsprop", "schedulefree", "lbfgs", "newton"])
@pytest.mark.parametrize("cap", [None, 0.2])
def test_the_constrained_minimum_is_reached(algo, cap):
    w, loss, least = portfolio(cap)
    options = {"constraints": {w: constraints.simplex(rounds=7)}, "bounds": cap and {w: (0, cap)}}
    result = train(loss, algo=algo, learning_rate=1e-3, max_steps=20_000, **options)
    assert_allclose([w.get_value().sum(), result.best_loss], [1, least], rtol=1e-3)
    assert 0 <= w.get_value().min() <= w.get_value().max() <= (cap or 1)


@pytest.mark.parametrize("own", [True, False])
def test_adam_finds_a_principal_component(own):
    spread = np.array([[9.0, 2, 0.5], [2, 3, 0], [0.5, 0, 1]])
    w = shared([1.0, 1.0, 1.0])
    unit = (lambda x: x / T.sqrt((x**2).sum())) if own else constraints.unit_norm
    train(-T.dot(w, T.dot(spread, w)), algo="adam", learning_rate=0.01, constraints={w: unit})
    assert_allclose(w.get_value(), abs(np.linalg.eigh(spread)[1][:, -1]), atol=1e-3)


def test_a_norm_and_bounds_hold_together():
    w = shared([0.0, 0.0])
    options = {"constraints": {w: constraints.max_norm(1)}, "bounds": {w: (None, [0.6, 9])}}
    train(((w - np.array([3.0, 1.0])) ** 2).sum(), learning_rate=0.01, **options)
    assert_allclose(w.get_value(), [0.6, 0.8], atol=1e-4)


@given(st.integers(0, 999))
def test_the_simplex_within_bounds_is_exact(seed):
    rng, x = np.random.RandomState(seed), T.dvector()
    value, low, high = rng.randn(6), rng.uniform(0, 0.15, 6), rng.uniform(0.17, 0.6, 6)
    found = function([x], constraints.simplex(rounds=6).within(x, (6,), low, high))(value)
    shift = scipy.optimize.brentq(lambda t: np.clip(value - t, low, high).sum() - 1, -9, 9)
    assert_allclose(found, np.clip(value - shift, low, high), atol=1e-9)


@pytest.mark.parametrize("algo", ["adam", "lbfgs", "newton"])
def test_bounds_from_outside_in_float32_and_with_an_infinite_slope(engine, algo):
    a, b, c = shared(1, "a"), shared(0, "b", "float32"), shared(-1, "c")
    bounds = {a: (0, None), b: (None, 0.1), c: (0.1, 10)}
    loss = T.sqrt(a) - b + c - 2 * T.log(c)
    result = train(loss, algo=algo, learning_rate=0.05, bounds=bounds, **engine)
    assert result.stop_reason == ("patience" if algo == "adam" else "converged")
    assert a.get_value() == 0 and 0.1 - 1e-8 < float(b.get_value()) <= 0.1
    assert_allclose(c.get_value(), 2, rtol=1e-2)
