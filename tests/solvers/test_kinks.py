"""Losses whose minimum lies on kinks, against linear programs, scikit-learn and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn import datasets, linear_model, svm
from support import T, shared, train

import downhill

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:support")


def fit(make, X, y, algo="auto", start=0, **options):
    """The coefficients that minimize `make(predictions, targets, coefficients)`."""
    x, t, w = T.dmatrix("x"), T.dvector("t"), shared(np.full(X.shape[1], start), "w")
    result = train(make(T.dot(x, w), t, w), [X, y], inputs=[x, t], algo=algo, **options)
    assert result.stop_reason == "converged"
    return w.get_value()


def noisy(rows, columns, seed=0):
    rng = np.random.RandomState(seed)
    X = rng.randn(rows, columns) + rng.randn(rows, 1)
    return X, X[:, :3] @ [2.0, -1, 3] + rng.standard_t(3, rows)


def least_quantile_loss(X, y, level, bounds=(None, None), total=None):
    rows, columns = X.shape
    matrix, sides = np.c_[X, np.eye(rows), -np.eye(rows)], y
    if total is not None:
        matrix, sides = np.r_[matrix, [np.arange(columns + 2 * rows) < columns]], [*y, total]
    costs = np.r_[np.zeros(columns), np.full(rows, level), np.full(rows, 1 - level)]
    limits = [bounds] * columns + [(0, None)] * 2 * rows
    return optimize.linprog(costs, A_eq=matrix, b_eq=sides, bounds=limits, method="highs").x[
        :columns
    ]


def absolute_error(p, y, w):
    return abs(p - y).sum()


@pytest.mark.parametrize(
    "algo, columns", [("auto", 20), ("newton", 20), ("auto", 200), ("lbfgs", 1500)]
)
def test_a_lasso_has_exact_zeros(algo, columns):
    X, y = noisy(100, columns)
    expected = linear_model.Lasso(0.3, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(X, y)
    found = fit(lambda p, y, w: ((p - y) ** 2).mean() / 2 + 0.3 * abs(w).sum(), X, y, algo)
    assert_array_equal(found == 0, expected.coef_ == 0)
    assert_allclose(found, expected.coef_, atol=1e-6)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w, a: (a * abs(w[1:])).sum(),
        lambda w, a: abs(w[1:] * a).sum(),
        lambda w, a: (
            abs(w[np.array([1, 2, 3, 3])] - 0) / (1 / a[[0, 1, 2, 2]] * [1, 1, 2, 2])
        ).sum(),
    ],
)
@pytest.mark.parametrize("start", [0, 5])
def test_weighted_absolute_values_shrink_each_parameter(penalty, start, engine):
    targets, weights = np.array([0.1, -3, 0.5, -2]), np.array([1.0, 1, 4])
    w = shared(np.full(4, start))
    result = train(((w - targets) ** 2).sum() / 2 + penalty(w, weights), algo="auto", **engine)
    assert result.stop_reason == "converged"
    assert_allclose(w.get_value(), [0.1, -2, 0, 0], rtol=1e-9)


def test_a_parameter_that_a_lasso_drops_has_no_standard_error():
    w = shared(np.zeros(2), "w")
    result = train(((w - np.array([3, 0.5])) ** 2).sum() / 18 + abs(w).sum() / 9, algo="auto")
    with pytest.warns(RuntimeWarning, match=r"no standard error for w\[1\]"):
        assert_allclose(result.standard_errors("likelihood")["w"], [3, np.nan])


def test_errors_at_a_kink_come_with_a_warning():
    w = shared(0.0, "w")
    result = train(abs(w - 1) + w**2 / 4, algo="auto")
    assert_allclose(w.get_value(), 1)
    with pytest.warns(RuntimeWarning, match="on a kink.*bootstrap"):
        result.standard_errors("likelihood")


@pytest.mark.parametrize(
    "check",
    [
        lambda r: T.maximum(0.9 * r, -0.1 * r),
        lambda r: r * (0.9 - (r < 0)),
        lambda r: T.switch(r > 0, 0.9 * r, -0.1 * r),
    ],
)
def test_quantile_regression_on_raw_columns(check):
    X, y = datasets.load_diabetes(return_X_y=True)
    X = np.c_[(X + 0.3) * np.logspace(0, 3, 10), np.ones(len(X))]
    found = fit(lambda p, y, w: check(y - p).mean(), X, y)
    assert_allclose(found, least_quantile_loss(X, y, 0.9), rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_least_absolute_errors_in_any_units(seed):
    rng = np.random.RandomState(seed)
    X, y = noisy(60, rng.randint(3, 12), seed)
    units, factor = 10 ** rng.uniform(-3, 3, X.shape[1]), 10 ** rng.uniform(-12, 12)
    algo = ["lbfgs", "newton"][seed % 2]
    found = fit(lambda *parts: factor * absolute_error(*parts), X * units, y, algo)
    assert_allclose(found * units, least_quantile_loss(X, y, 0.5), atol=1e-6)


@pytest.mark.parametrize("bounds, total", [((0, None), None), ((0, 1), None), ((None, None), 1)])
def test_bounds_and_constraints(bounds, total):
    (X, y), w = noisy(60, 6), shared(np.zeros(6))
    equalities = [w.sum() - total] if total else []
    limits = None if total else {w: bounds}
    result = train(abs(T.dot(X, w) - y).sum(), algo="auto", bounds=limits, equalities=equalities)
    assert result.stop_reason == "converged"
    assert_allclose(w.get_value(), least_quantile_loss(X, y, 0.5, bounds, total), atol=1e-6)


def test_an_exact_fit():
    X, _ = noisy(30, 4)
    assert_allclose(fit(absolute_error, X, X @ [1.0, 2, 3, 4]), [1, 2, 3, 4], rtol=1e-9)


def test_a_support_vector_machine():
    X, y = noisy(100, 5)
    y = np.sign(y)
    expected = svm.LinearSVC(loss="hinge", dual=True, fit_intercept=False, tol=1e-9, max_iter=10**6)
    found = fit(lambda p, y, w: T.maximum(0, 1 - y * p).sum() + (w * w).sum() / 2, X, y)
    assert_allclose(found, expected.fit(X, y).coef_[0], atol=1e-5)


def test_the_line_with_the_least_greatest_error():
    """Chebyshev's for x² on [0, 1] is x - 1/8."""
    x = np.linspace(0, 1, 21)
    found = fit(lambda p, y, w: abs(p - y).max(), np.c_[x, np.ones(21)], x**2)
    assert_allclose(found, [1, -1 / 8], rtol=1e-9)


def test_a_group_penalty_drops_a_whole_group():
    targets, w = np.array([[3.0, 4], [0.3, -0.4]]), shared(np.ones((2, 2)))
    loss = ((w - targets) ** 2).sum() / 2 + T.sqrt((w * w).sum(axis=1)).sum()
    assert train(loss, algo="auto").stop_reason == "converged"
    assert_allclose(w.get_value(), [[2.4, 3.2], [0, 0]], atol=1e-6)


def test_a_jump_is_no_minimum():
    w = shared([0.0, 0.0])
    loss = ((w - 2) ** 2).sum() + T.switch(w.sum() > 1, 100, 0)
    with pytest.warns(RuntimeWarning, match="no step lowers"):
        assert train(loss, algo="auto").stop_reason == "stalled"


def test_many_parameters_on_kinks_are_not_said_to_have_converged():
    w = shared(np.full(1001, 0.1))
    loss = abs(w[0] - 2 * w[1]) + ((w - 1) ** 2).sum() / 100
    with pytest.warns(RuntimeWarning, match="no step lowers"):
        assert train(loss, algo="lbfgs").stop_reason == "stalled"


def test_the_default_limit_of_iterations_is_said(monkeypatch):
    for module in (downhill.second_order, downhill.training.ending):
        monkeypatch.setattr(module, "MOST_ITERATIONS", 5)
    w = shared([-1.2, 1])
    with pytest.warns(RuntimeWarning, match="hasn't converged in 5 iterations"):
        train(100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2, algo="auto")


def test_a_run_resumes_among_the_kinks(tmp_path):
    X, y = noisy(60, 6)

    def run(**options):
        w = shared(np.zeros(6), "w")
        loss = abs(T.dot(X, w) - y).sum()
        return train(loss, algo="lbfgs", **options).history, w.get_value()

    history, expected = run()
    run(checkpoint=tmp_path / "run", max_updates=len(history) - 15)
    resumed, found = run(checkpoint=tmp_path / "run")
    assert len(resumed) == len(history)
    assert_array_equal(found, expected)
