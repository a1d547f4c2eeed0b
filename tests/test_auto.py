"""What `minimize` does when it is given no method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import THEANO, T, bowl, dropout, lib, regression, shared, softplus, stream

import downhill

QUIET = {"progress": False, "rng": 0}


def poisson(rows=500):
    rng = np.random.RandomState(0)
    X = np.c_[np.ones(rows), rng.uniform(20, 80, rows), 0.01 * rng.randn(rows)]
    y = rng.poisson(np.exp(X @ [1, 0.03, 20])).astype(float)
    best = np.linalg.lstsq(X, np.log(y + 0.5), rcond=None)[0]
    for _ in range(20):
        rate = np.exp(X @ best)
        best = best + np.linalg.solve(X.T * rate @ X, X.T @ (y - rate))
    x, counts, w = T.dmatrix("x"), T.dvector("y"), shared(np.zeros(3), "w")
    return w, (T.exp(T.dot(x, w)) - counts * T.dot(x, w)).mean(), [X, y], best


def network(total=T.mean, penalty=0):
    rng = np.random.RandomState(0)
    x, y = T.dmatrix("x"), T.dvector("y")
    W, v = shared(0.2 * rng.randn(30, 40), "W"), shared(0.1 * rng.randn(40), "v")
    loss = total(softplus(T.dot(T.tanh(T.dot(x, W)), v) * y))
    return loss + penalty * (W * W).sum() if penalty else loss, [rng.randn(99, 30), rng.randn(99)]


def chosen(loss, *data, **options):
    return downhill.minimize(loss, *data, max_updates=1, **QUIET, **options).algo


def test_a_poisson_regression_gets_its_exact_minimum(engine):
    w, loss, data, best = poisson()
    result = downhill.minimize(loss, data, **QUIET, **engine)
    assert (result.algo, result.stop_reason) == ("newton", "converged")
    assert_allclose(w.get_value(), best, rtol=1e-9)


def test_the_solver_follows_the_loss():
    w, loss, data = regression()
    assert chosen(loss, data) == "lm"
    assert chosen(loss + abs(w).sum(), data) == "lbfgs"
    assert chosen(bowl(np.ones(5000))[1]) == "lbfgs"
    assert chosen(loss, data, valid=[a.copy() for a in data], equalities=[w.sum()]) == "lm"


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 32},
        {"train_batches": 2},
        {"on_nonfinite": "skip"},
        {"valid": regression(seed=1)[2]},
        {"algo": "auto", "learning_rate": 0.01},
        {"constraints": {"w": lambda w: w / 2}},
    ],
)
def test_what_a_solver_would_ignore_gets_a_rule(options):
    assert chosen(*regression()[1:], **options) == "relativeadam"


def test_noise_state_and_networks_get_a_rule():
    w, loss, data = regression()
    count = shared(0)
    assert chosen(loss + dropout(w).sum(), data) == "relativeadam"
    assert chosen(loss, data, updates={count: count + 1}) == "relativeadam"
    assert chosen(*network()) == chosen(*network(T.sum)) == "relativeadam"
    assert chosen(*network(T.mean, 0.1)) == "relativeadam"
    x, W = T.dmatrix(), shared(np.ones((3, 400)))
    if not THEANO:
        assert chosen(T.tanh(x @ W @ shared(np.ones((400, 2)))).mean(), data[0]) == "relativeadam"
    assert chosen(softplus(T.dot(x, W) + shared(np.ones(400))).mean(), data[0]) == "lbfgs"


def test_a_gradient_that_is_not_the_derivative_gets_a_rule():
    w, held = shared([0.2, 0.4]), lib.gradient.disconnected_grad
    rounded = w + held(T.round(w) - w)
    assert downhill.minimize(((rounded - [3, -2]) ** 2).sum(), **QUIET).best_loss == 0
    shifted = w - held(w.max())
    assert chosen(T.log(T.exp(shifted).sum()) - shifted.mean()) == "lbfgs"


def test_a_sum_with_a_penalty_is_never_cut_into_batches():
    assert chosen(*network(T.sum, 0.1)) == "lbfgs"


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.1},
        {"momentum": 0.5},
        {"rms_halflife": 3},
        {"gradient_clip": 1},
        {"groups": [{"params": "w", "weight_decay": 0.1}]},
    ],
)
def test_an_option_of_a_rule_keeps_rmsprop(options):
    assert chosen(*regression()[1:], **options) == "rmsprop"


def test_groups_from_a_generator_are_kept():
    w, loss, data = regression()
    b = shared(1)
    downhill.minimize(loss + b * b, data, groups=({"params": p, "frozen": True} for p in [b]))
    assert b.get_value() == 1
    assert_allclose(w.get_value(), [1, -2, 3])


def test_a_run_that_rmsprop_began_is_resumed_by_it(tmp_path):
    assert chosen(*regression()[1:], algo="rmsprop", checkpoint=tmp_path / "run") == "rmsprop"
    assert chosen(*regression()[1:], checkpoint=tmp_path / "run") == "rmsprop"


def test_one_optimizer_chooses_for_each_run_and_says_so(capsys):
    _, loss, data = regression()
    optimizer = downhill.build("auto", loss, max_updates=2)
    assert optimizer.minimize(data).algo == "lm"
    assert optimizer.minimize([data[0], -data[1]], batch_size=10).algo == "relativeadam"
    assert optimizer.minimize(data).algo == "lm"
    assert "Auto chose relativeadam" in capsys.readouterr().err


def test_a_rate_that_is_assigned_during_a_solvers_run_is_not_ignored():
    optimizer = downhill.build("auto", poisson()[1], **QUIET)
    with pytest.raises(ValueError, match="name an algo"):
        for _ in optimizer.iterate(poisson()[2]):
            optimizer.learning_rate = 0.1


@pytest.mark.parametrize("size", [1e-4, 1, 1e6])
def test_batches_find_coefficients_of_any_size(size):
    w, loss, (X, y) = regression(rows=2000)
    y = size * (y + np.random.RandomState(1).randn(len(y)))
    result = downhill.minimize(loss, [X, y], batch_size=32, **QUIET)
    assert result.stop_reason == "patience"
    assert_allclose(w.get_value(), np.linalg.lstsq(X, y, rcond=None)[0], rtol=0.01)


def test_a_noisy_loss_settles_and_stops():
    mean, spread = shared(np.zeros(2)), shared(np.zeros(2))
    draw = mean + T.exp(spread) * stream().normal(size=(2,))
    centres, sizes = np.array([30, -0.2]), np.array([5, 0.05])
    result = downhill.minimize((((draw - centres) / sizes) ** 2 / 2 - spread).sum(), **QUIET)
    assert result.stop_reason == "patience"
    assert_allclose((mean.get_value() - centres) / sizes, 0, atol=0.1)
    assert_allclose(np.exp(spread.get_value()), sizes, rtol=0.05)


def scale_fit():
    x, sigma = T.dvector("x"), shared(1, "sigma")
    data = 0.003 * np.random.RandomState(0).randn(1000)
    return sigma, (T.log(sigma) + x * x / sigma**2 / 2).mean(), data


def test_a_step_out_of_the_domain_is_taken_back():
    sigma, loss, data = scale_fit()
    result = downhill.minimize(loss, data, batch_size=20, **QUIET)
    assert result.stop_reason == "patience"
    assert sigma.get_value() == pytest.approx(np.sqrt((data**2).mean()), rel=0.02)


def test_annealing_halves_the_rate_and_the_next_run_starts_over():
    optimizer = downhill.build("sgd", bowl([0.0])[1], learning_rate=0.1, anneal=0.5, **QUIET)
    for _ in range(2):
        history = optimizer.minimize(validate_every=1, patience=6).history
        assert [row["learning_rate"] for row in history] == [*[0.1] * 3, *[0.05] * 3, 0.025]


@pytest.mark.parametrize("batching", [{}, {"batch_size": 10}])
def test_a_resumed_run_ends_where_an_unbroken_one_does(batching, tmp_path):
    def fit(**options):
        w, loss, data, _ = poisson()
        return w, downhill.minimize(loss, data, **batching, **QUIET, **options)

    expected, whole = fit()
    fit(checkpoint=tmp_path / "run", max_updates=len(whole.history) * 4 // 5)
    found, resumed = fit(checkpoint=tmp_path / "run")
    assert len(resumed.history) == len(whole.history)
    assert_array_equal(found.get_value(), expected.get_value())
