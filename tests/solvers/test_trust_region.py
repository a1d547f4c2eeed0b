"""Newton and Levenberg-Marquardt, and what each solver says of the point where it stops."""

import numpy as np
import pytest
from mgh import PROBLEMS
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from support import THEANO, T, build, regression, shared, softplus, train

SOLVERS = ["lm", "newton", "lbfgs"]


def model(name, factor=1):
    x = shared(factor * PROBLEMS[name].start, "x")
    return x, PROBLEMS[name].loss(x, T)


@pytest.mark.parametrize("name", PROBLEMS)
def test_published_problems(name):
    x, loss = model(name)
    assert train(loss, algo="lm").stop_reason == "converged"
    assert PROBLEMS[name].solved(PROBLEMS[name].loss(x.get_value()))


@pytest.mark.parametrize("name", ["rosenbrock", "brown_badly_scaled", "meyer", "wood"])
def test_newton(name, engine):
    x, loss = model(name)
    assert train(loss, algo="newton", **engine).stop_reason == "converged"
    assert PROBLEMS[name].solved(PROBLEMS[name].loss(x.get_value()))


@pytest.mark.parametrize("algo", SOLVERS)
@pytest.mark.parametrize("name", ["gulf", "box"])
def test_a_start_with_no_gradient_is_left(name, algo):
    x, loss = model(name, 100)
    assert train(loss, algo=algo).stop_reason == "converged"
    assert PROBLEMS[name].solved(PROBLEMS[name].loss(x.get_value()))


@pytest.mark.parametrize("algo", SOLVERS)
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_loss_does_not_matter(algo, scale):
    x, loss = model("rosenbrock")
    assert train(scale * loss, algo=algo).stop_reason == "converged"
    assert_allclose(x.get_value(), 1, rtol=1e-7)


@pytest.mark.parametrize("algo", ["newton", "lbfgs"])
@pytest.mark.parametrize("partly", [False, True])
def test_a_separated_logit_has_not_converged(algo, partly):
    rng = np.random.RandomState(0)
    X = np.c_[rng.randn(60), np.arange(60) < 9]
    y = (rng.rand(60) < 0.5) | (X[:, 1] > 0) if partly else X[:, 0] > 0
    w = shared(np.zeros(2), "w")
    with pytest.warns(RuntimeWarning, match=rf"no minimum.*w\[{int(partly)}\]"):
        result = train(softplus((1 - 2 * y) * T.dot(X, w)).sum(), algo=algo)
    assert result.stop_reason == "stalled"


@pytest.mark.parametrize("algo", ["lm", "newton"])
@pytest.mark.filterwarnings("ignore:.*ran off", "ignore:no step lowers")
def test_a_valley_that_bends_and_never_ends_has_not_converged(algo):
    _, loss = model("beale", 100)
    result = train(loss, algo=algo)
    assert (result.stop_reason == "converged") == PROBLEMS["beale"].solved(result.best_loss)


@pytest.mark.parametrize("algo", SOLVERS)
@pytest.mark.filterwarnings("ignore:.*ran off")
def test_a_peak_that_leaves_the_data_has_not_converged(algo):
    x, b = np.linspace(400, 500, 35), shared([1, 10, 500])
    y = 0.38 * np.exp(-(((x - 451.5) / 4) ** 2) / 2) + np.random.RandomState(0).rand(35) / 200
    peak = b[0] / b[1] * T.exp(-(((x - b[2]) / b[1]) ** 2) / 2)
    result = train(((peak - y) ** 2).sum(), algo=algo)
    assert (result.stop_reason == "converged") == (result.best_loss < 1e-3)


@pytest.mark.skipif(THEANO, reason="it has no gradient of gammainc")
def test_an_operation_without_a_second_derivative():
    w = shared(1.0, "w")
    result = train(T.gammainc(w, 2.0) + (w - 2) ** 2, algo="auto")
    expected = optimize.minimize_scalar(lambda w: special.gammainc(w, 2) + (w - 2) ** 2, (1, 3))
    assert (result.algo, result.stop_reason) == ("newton", "converged")
    assert_allclose(w.get_value(), expected.x, rtol=1e-6)


@pytest.mark.parametrize("algo", SOLVERS)
def test_a_saddle_is_left(algo):
    w = shared([0.0, 0.0])
    assert train(w[0] ** 2 + (w[1] ** 2 - 1) ** 2, algo=algo).best_loss < 1e-20
    w.set_value(np.zeros(2))
    assert train((w[0] * w[1] - 3) ** 2, algo=algo).best_loss < 1e-20


@pytest.mark.parametrize("algo", SOLVERS)
def test_a_large_saddle_has_not_converged(algo):
    u, v = shared(np.zeros(300)), shared(np.zeros(300))
    with pytest.warns(RuntimeWarning, match="saddle"):
        assert train(((u * v - 1) ** 2).sum(), algo=algo).stop_reason == "stalled"


@pytest.mark.parametrize("algo", SOLVERS)
def test_a_converged_checkpoint_goes_on_with_other_data(algo, tmp_path):
    w, loss, (X, y) = regression()
    train(loss, [X, y], algo=algo, checkpoint=tmp_path / "run")
    train(loss, [-X, y], algo=algo, checkpoint=tmp_path / "run")  # the same loss at the start
    assert_allclose(w.get_value(), [-1, 2, -3])


@pytest.mark.parametrize("algo", ["lm", "newton"])
def test_bounds_match_scipy(algo, engine):
    w, loss, (X, y) = regression()
    train(loss, [X, y], algo=algo, bounds={w: (-1, 2)}, **engine)
    assert_allclose(w.get_value(), optimize.lsq_linear(X, y, (-1, 2), "bvls").x, rtol=1e-9)


@pytest.mark.parametrize("algo", ["lm", "newton"])
def test_many_parameters_need_no_matrix(algo):
    noisy = np.random.RandomState(0).randn(20_000)
    x = shared(np.zeros_like(noisy))
    result = train(((x - noisy) ** 2).sum() + 9 * ((x[1:] - x[:-1]) ** 2).sum(), algo=algo)
    found = x.get_value()
    assert result.stop_reason == "converged"
    assert_allclose(found - 9 * np.diff(np.r_[found[0], found, found[-1]], 2), noisy, atol=1e-6)


@pytest.mark.parametrize("algo", ["lm", "newton"])
def test_batches_and_frozen_groups(algo, engine):
    w, _, (X, y) = regression(rows=101)
    x, target, b = T.dmatrix(), T.dvector(), shared(2, "b")
    loss = ((T.dot(x, w) + b - target) ** 2).mean()
    groups = [{"params": [b], "frozen": True}]
    train(loss, [X, y], algo=algo, batch_size=30, groups=groups, **engine)
    assert_allclose(w.get_value(), np.linalg.lstsq(X, y - 2, rcond=None)[0], rtol=1e-9)
    assert b.get_value() == 2


def test_residuals_stand_in_for_a_loss_that_hides_its_squares():
    x = shared(PROBLEMS["bard"].start)
    residuals = PROBLEMS["bard"].residuals(x, T)
    loss = T.log(PROBLEMS["bard"].loss(x, T))
    with pytest.raises(ValueError, match="give residuals="):
        train(loss, algo="lm")
    result = train(loss, algo="lm", residuals=residuals)
    assert PROBLEMS["bard"].solved(np.exp(result[1]["loss"]))


@pytest.mark.parametrize("algo", ["lm", "newton"])
def test_a_resumed_run_takes_the_same_steps(algo, tmp_path):
    x, loss = model("rosenbrock")
    whole = train(loss, algo=algo)
    y, loss = model("rosenbrock")
    train(loss, algo=algo, checkpoint=tmp_path / "run", max_updates=5)
    y, loss = model("rosenbrock")
    resumed = train(loss, algo=algo, checkpoint=tmp_path / "run")
    assert_array_equal(x.get_value(), y.get_value())
    assert [row["train_loss"] for row in resumed.history] == [
        r["train_loss"] for r in whole.history
    ]


@pytest.mark.parametrize("algo", SOLVERS)
def test_further_fits_compile_nothing(algo, compiled):
    w, loss, (X, y) = regression()
    optimizer = build(loss, algo)
    optimizer.minimize([X, y])
    compiled.clear()
    optimizer.minimize([X, 2 * y])
    assert_allclose(w.get_value(), [2, -4, 6])
    train(loss, [X[:50], -y[:50]], algo=algo)
    assert_allclose(w.get_value(), [-1, 2, -3])
    assert not compiled
