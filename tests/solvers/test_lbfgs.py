"""L-BFGS through the public interface."""

import itertools
import pickle

import numpy as np
import pytest
from mgh import PROBLEMS
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, bowl, dropout, regression, shared

import downhill

QUIET = {"progress": False}


def minimize(loss, train=None, **options):
    return downhill.minimize(loss, train, algo="lbfgs", **QUIET, **options)


def model(name="rosenbrock"):
    x = shared(PROBLEMS[name].start, "x")
    return x, PROBLEMS[name].loss(x, T)


def noisy_regression():
    w, loss, (X, y) = regression(rows=101)
    y = y + np.random.RandomState(1).randn(len(y))
    return w, loss, [X, y], np.linalg.lstsq(X, y, rcond=None)[0]


@pytest.mark.parametrize(
    "name", ["rosenbrock", "brown_badly_scaled", "powell_badly_scaled", "bard"]
)
def test_published_problems(name, engine):
    x, loss = model(name)
    result = minimize(loss, **engine)
    assert result.stop_reason == "converged"
    assert PROBLEMS[name].solved(result[1]["loss"])
    assert PROBLEMS[name].solved(PROBLEMS[name].loss(x.get_value()))


@pytest.mark.parametrize(
    "batching", [{"batch_size": 0}, {}, {"batch_size": 5}, {"train_batches": 2, "shuffle": "rows"}]
)
def test_the_loss_is_over_all_rows_however_they_are_batched(batching, engine):
    w, loss, (X, y), best = noisy_regression()
    result = minimize(loss, [X, y], **batching, **engine)
    assert_allclose(w.get_value(), best, rtol=1e-7)
    assert result[1]["loss"] == pytest.approx(((X @ best - y) ** 2).mean())


def test_a_list_of_unequal_batches(engine):
    w, loss, (X, y), best = noisy_regression()
    batches = [[X[:90], y[:90]], [X[90:], y[90:]]]
    downhill.LBFGS(loss, **engine).minimize(batches, **QUIET)
    assert_allclose(w.get_value(), best, rtol=1e-7)


def test_parameters_keep_their_shapes_and_dtypes(engine):
    params = [
        shared(np.zeros(shape), dtype=dtype)
        for shape, dtype in [((), "float32"), ((1,), "float64"), ((2, 3, 2), "float32")]
    ]
    targets = [np.random.RandomState(0).uniform(1, 2, p.get_value().shape) for p in params]
    loss = sum((T.exp(p) - p * t).sum() for p, t in zip(params, targets))
    assert minimize(loss, **engine).stop_reason == "converged"
    for param, target in zip(params, targets):
        assert param.get_value().dtype == param.dtype
        assert param.get_value().shape == target.shape
        assert_allclose(param.get_value(), np.log(target), atol=1e-3)


def test_bounds_hold_at_every_epoch_from_a_start_outside_them(engine):
    x, loss = model()
    optimizer = downhill.LBFGS(loss, bounds={x: ([-1, -np.inf], 0.5)}, **engine)
    for _ in optimizer.iterate(**QUIET):
        assert -1 <= x.get_value()[0] <= 0.5 and x.get_value()[1] <= 0.5
    assert_allclose(x.get_value(), [0.5, 0.25], rtol=1e-7)


def test_frozen_parameters_stay():
    a, b = shared(0, "a"), shared(2, "b")
    minimize((a - b) ** 2, groups=[{"params": "b", "frozen": True}], mode=PLAIN)
    assert (a.get_value(), b.get_value()) == pytest.approx((2, 2))


def test_backs_off_from_where_the_loss_is_not_finite(engine):
    w, x = shared(1e-3), T.dvector()  # the loss looks linear, so trials overshoot to below zero
    result = minimize((w * x - T.log(w)).mean(), [np.linspace(0, 2e6, 100)], **engine)
    assert result.stop_reason == "converged"
    assert w.get_value() == pytest.approx(1e-6, rel=1e-7)


def test_a_start_at_the_minimum(engine):
    w, loss = bowl([0.0, 0.0])
    result = minimize(loss, **engine)
    assert (result.stop_reason, result[0]["loss"], result[1]["loss"]) == ("converged", 0, 0)


def test_a_loss_without_a_floor_is_not_called_converged():
    w = shared(1.0)
    with pytest.warns(RuntimeWarning, match="without limit"):
        assert minimize(-w, mode=PLAIN).stop_reason == "diverged"
    assert np.isfinite(w.get_value())


def test_iterate_and_minimize_take_the_same_falling_steps(engine):
    x, loss = model()
    epochs = downhill.LBFGS(loss, monitors={"x0": x[0]}, **engine).iterate(max_updates=23, **QUIET)
    seen = [(train["loss"], train["x0"], x.get_value()) for train, _ in epochs]
    losses, firsts, points = map(np.array, zip(*seen))
    assert_allclose(losses[1:], [PROBLEMS["rosenbrock"].loss(p) for p in points[:-1]])
    assert_array_equal(firsts[1:], points[:-1, 0])
    assert (np.diff(losses) < 0).all()

    x, loss = model()
    result = minimize(loss, max_steps=23, **engine)
    assert result.stop_reason == "max_steps"
    assert_allclose([row["train_loss"] for row in result.history], losses, rtol=1e-6)


def test_a_validation_set_is_measured_apart():
    w, loss, (X, y), _ = noisy_regression()
    result = minimize(loss, [X[:20], y[:20]], valid=[X[20:], y[20:]], mode=PLAIN)
    assert result[1]["loss"] == pytest.approx(((X[20:] @ w.get_value() - y[20:]) ** 2).mean())


def test_setting_the_parameters_between_epochs_takes_effect(engine):
    w = shared(3.0)
    for epoch, _ in enumerate(downhill.LBFGS((w * w - 1) ** 2, **engine).iterate(**QUIET)):
        if epoch == 2:
            w.set_value(-3.0)
    assert w.get_value() == pytest.approx(-1)


@pytest.mark.parametrize("pause", ["second run", "checkpoint", "save", "pickle"])
def test_a_paused_run_goes_on_bit_for_bit(pause, engine, tmp_path):
    x, loss = model()
    minimize(loss, max_updates=20, **engine)
    whole = x.get_value()

    x, loss = model()
    path = tmp_path / "run.npz"
    optimizer = downhill.LBFGS(loss, **QUIET, **engine)
    optimizer.minimize(max_updates=7, checkpoint=path if pause == "checkpoint" else None)
    if pause == "pickle":
        x, optimizer = pickle.loads(pickle.dumps((x, optimizer)))
    elif pause != "second run":
        if pause == "save":
            optimizer.save(path)
        x, loss = model()
        optimizer = downhill.LBFGS(loss, **QUIET, **engine)
    if pause == "save":
        optimizer.load(path)
    if pause == "checkpoint":
        optimizer.minimize(max_updates=20, checkpoint=path)
    else:
        optimizer.minimize(max_updates=13)
    assert_array_equal(x.get_value(), whole)


def test_reset_forgets_the_curvature():
    x, loss = model()
    optimizer = downhill.LBFGS(loss, mode=PLAIN, **QUIET)
    optimizer.minimize(max_updates=5)
    twin, loss = model()
    twin.set_value(x.get_value())
    optimizer.reset()
    optimizer.minimize(max_updates=5)
    minimize(loss, max_updates=5, mode=PLAIN)
    assert_array_equal(x.get_value(), twin.get_value())


def test_ctrl_c_in_a_line_search_keeps_the_progress():
    w, loss, data, _ = noisy_regression()
    calls = itertools.count()

    def batch():
        if next(calls) == 4:
            raise KeyboardInterrupt
        return data

    result = minimize(loss, batch, train_batches=1, mode=PLAIN)
    assert result.stop_reason == "interrupted"
    assert result[1]["loss"] == pytest.approx(((data[0] @ w.get_value() - data[1]) ** 2).mean())
    assert result[1]["loss"] < (data[1] ** 2).mean()


def test_a_random_loss_is_refused():
    w, _ = bowl([1.0, 2.0])
    with pytest.raises(ValueError, match="deterministic.*random draws"):
        minimize(dropout(w * w).sum(), mode=PLAIN)


def test_data_that_changes_is_refused():
    w, loss, (X, y) = regression()
    rng = np.random.RandomState(0)
    with pytest.raises(ValueError, match="deterministic.*same data"):
        minimize(loss, lambda: [X, y + rng.randn(100)], train_batches=1, mode=PLAIN)
    with pytest.raises(ValueError, match="generator"):
        downhill.LBFGS(loss, mode=PLAIN).minimize(iter([[X, y]]), **QUIET)
    assert not w.get_value().any()


@pytest.mark.parametrize(
    "options",
    [{"memory": 0}, {"memory": 2.5}, {"weight_decay": 0.1}, {"constraints": {"w": abs}}],
    ids=str,
)
def test_options_that_cannot_be_honoured(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        minimize(bowl()[1], mode=PLAIN, **options)


def test_the_models_own_updates_are_refused():
    count = shared(0, "count")
    with pytest.raises(ValueError, match="updates of count"):
        minimize(bowl()[1], updates={count: count + 1}, mode=PLAIN)


def test_options_about_steps_are_ignored_with_a_warning():
    w, loss = bowl()
    with pytest.warns(UserWarning, match="ignores momentum"):
        minimize(loss, momentum=0.9, mode=PLAIN)
    assert w.get_value() == pytest.approx(0)


def test_a_start_that_is_not_finite():
    w = shared(0.0)
    with pytest.raises(FloatingPointError, match="loss is .* before training"):
        minimize(T.log(w), mode=PLAIN)
    with pytest.raises(FloatingPointError, match="gradient"):
        minimize(T.sqrt(w), mode=PLAIN)


def test_there_is_no_graph_of_a_step():
    with pytest.raises(TypeError, match="minimize or iterate"):
        downhill.LBFGS(bowl()[1]).get_updates()
