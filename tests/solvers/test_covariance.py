"""Standard errors, against certified values and closed forms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from support import T, regression, shared, softplus, train

# Longley (1967), with the values that NIST's Statistical Reference Datasets certify.
LONGLEY = np.fromstring(
    """
    60323 83.0 234289 2356 1590 107608 1947         61122 88.5 259426 2325 1456 108632 1948
    60171 88.2 258054 3682 1616 109773 1949         61187 89.5 284599 3351 1650 110929 1950
    63221 96.2 328975 2099 3099 112075 1951         63639 98.1 346999 1932 3594 113270 1952
    64989 99.0 365385 1870 3547 115094 1953         63761 100.0 363112 3578 3350 116219 1954
    66019 101.2 397469 2904 3048 117388 1955        67857 104.6 419180 2822 2857 118734 1956
    68169 108.4 442769 2936 2798 120445 1957        66513 110.8 444546 4681 2637 121950 1958
    68655 112.6 482704 3813 2552 123366 1959        69564 114.2 502601 3931 2514 125368 1960
    69331 115.7 518173 4806 2572 127852 1961        70551 116.9 554894 4007 2827 130081 1962
    """,
    sep=" ",
).reshape(16, 7)
ESTIMATES = [-3482258.635, 15.06187227, -0.03581917929, -2.020229804, -1.033226867, -0.05110410565]
ERRORS = [890420.3836, 84.91492577, 0.03349100777, 0.4883996817, 0.2142741632, 0.2260732001]


def linear_fit(X, y, algo="lm", total=T.sum, **options):
    x, target, w = T.dmatrix("x"), T.dvector("y"), shared(np.zeros(X.shape[1]), "w")
    return train(total((T.dot(x, w) - target) ** 2), [X, y], algo=algo, **options)


def logit(X, y, total=T.sum):
    x, target, w = T.dmatrix("x"), T.dvector("y"), shared(np.zeros(X.shape[1]), "w")
    return total(softplus((1 - 2 * target) * T.dot(x, w))), [X, y]


def labelled(rows=200):
    rng = np.random.RandomState(0)
    X = rng.randn(rows, 3) * [1, 1000, 0.001]
    return X, (rng.rand(rows) < special.expit(X @ [1, 0.001, -500])).astype(float)


@pytest.mark.parametrize("total", [T.sum, T.mean])
@pytest.mark.parametrize("algo", ["lm", "newton", "lbfgs"])
def test_longley(algo, total):
    result = linear_fit(np.c_[np.ones(16), LONGLEY[:, 1:]], LONGLEY[:, 0], algo, total)
    assert result.stop_reason == "converged"
    assert_allclose(result.params["w"], [*ESTIMATES, 1829.151465], rtol=1e-6)
    errors = result.standard_errors("least_squares")["w"]
    assert_allclose(errors, [*ERRORS, 455.4784991], rtol=1e-6)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_a_polynomial_in_the_calendar_year(degree):
    year = np.arange(1950.0, 2021)
    y = np.sin((year - 1950) / 25) + 0.05 * np.random.RandomState(0).randn(len(year))
    result = linear_fit(np.vander(year, degree + 1), y)
    # The highest coefficient doesn't change when the years are centred, which is well conditioned.
    centred, covariance = np.polyfit(year - 1985, y, degree, cov=True)
    assert result.stop_reason == "converged"
    assert result.params["w"][0] == pytest.approx(centred[0], rel=1e-5)
    assert result.covariance("least_squares")[0, 0] == pytest.approx(covariance[0, 0], rel=1e-5)


def test_a_weighted_curve_matches_curve_fit(engine):
    t, sigma = np.linspace(0, 4, 30), np.linspace(0.05, 0.3, 30)
    y = 3 * np.exp(-0.8 * t) + sigma * np.random.RandomState(0).randn(30)
    _, expected = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y, sigma=sigma)
    a, k = shared(1, "a"), shared(1, "k")
    result = train(((a * T.exp(-k * t) - y) ** 2 / sigma**2).sum(), algo="lm", **engine)
    assert_allclose(result.covariance("least_squares"), expected, rtol=1e-4)
    assert result.summary("least_squares").splitlines()[1].split()[:3] == [
        "a",
        f"{a.get_value():.6g}",
        f"{result.standard_errors('least_squares')['a']:.6g}",
    ]


@pytest.mark.parametrize("algo", ["newton", "lbfgs"])
def test_a_logit_has_the_inverse_information(algo, engine):
    X, y = labelled()
    result = train(*logit(X, y), algo=algo, **engine)
    p = special.expit(X @ result.params["w"])
    assert_allclose(result.covariance("likelihood"), np.linalg.inv(X.T * p * (1 - p) @ X), 1e-8)


@pytest.mark.parametrize("total", [T.mean, lambda x: x.sum() / 200, lambda x: 0.005 * x.sum()])
def test_a_mean_is_not_taken_for_a_likelihood(total):
    result = train(*logit(*labelled(), total), algo="newton")
    with pytest.raises(ValueError, match=r"is a mean.*use \.sum\(\)"):
        result.standard_errors("likelihood")


def test_collinear_columns_are_named_and_the_rest_keep_their_errors():
    rng = np.random.RandomState(0)
    X, y = rng.randn(40, 2), 1e5 * rng.randn(40)
    expected = linear_fit(X, y).standard_errors("least_squares")["w"][0]
    result = linear_fit(np.c_[X, 3 * X[:, 1]], y)
    assert result.stop_reason == "converged"
    with pytest.warns(RuntimeWarning, match=r"w\[1\], w\[2\]: the Hessian is singular"):
        errors = result.standard_errors("least_squares")["w"]
    assert_allclose(errors, [expected, np.nan, np.nan])
    assert result.summary("least_squares").count("undetermined") == 2


def test_a_parameter_at_a_bound_is_named():
    w, loss, (X, y) = regression()
    result = train(loss, [X, y], algo="lm", bounds={w: (0, None)})
    with pytest.warns(RuntimeWarning, match=r"w\[1\]: at a bound"):
        errors = result.standard_errors("least_squares")["w"]
    free = linear_fit(X[:, [0, 2]], y).standard_errors("least_squares")["w"]
    assert_allclose(errors, [free[0], np.nan, free[1]])


def test_errors_need_a_solver_and_a_kind():
    _, loss, data = regression()
    with pytest.raises(ValueError, match="fit with algo='lm'"):
        train(loss, data, max_updates=1).summary("likelihood")
    result = train(loss, data, algo="lm")
    with pytest.raises(ValueError, match="kind must be"):
        result.covariance("ols")
    with pytest.raises(ValueError, match="before pickling"):
        pickle.loads(pickle.dumps(result)).covariance("least_squares")
