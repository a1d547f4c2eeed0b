"""Training is never thrown away: not for noise, nor for a loss under another objective."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import PLAIN, T, bowl, build, dropout, regression, shared, stream, train

import downhill
from downhill.engines import Engine
from downhill.process import clock

NATIVE = {"engine": "native"}


def test_an_annealed_weight_is_not_part_of_the_best(engine):
    w, weight = shared(0, "w"), shared(0, "weight")
    loss = w**2 + weight * (w - 2) ** 2
    updates = {weight: T.minimum(1, weight + 0.05)}
    result = train(loss, updates=updates, learning_rate=0.1, **engine)
    assert_allclose([w.get_value(), weight.get_value(), result[1]["loss"]], [1, 1, 2], rtol=1e-6)


@pytest.mark.parametrize("change", ["setting", "shared data", "array in place"])
def test_an_objective_that_the_user_changes_between_epochs(engine, change):
    y, w, shift, targets = T.dvector("y"), shared(0, "w"), shared(0, "shift"), np.zeros(4)
    held = shared(targets)
    data = downhill.Dataset([held if change == "shared data" else targets])
    optimizer = build(((w - y - shift) ** 2).mean() + w**2, params=[w], **engine)
    for epoch, _ in enumerate(optimizer.iterate(data, learning_rate=0.1, max_updates=200), 1):
        if epoch == 15:
            shift.set_value(np.array(4.0 * (change == "setting")))
            held.set_value(np.full(4, 4.0))
            targets[:] = 4 * (change == "array in place")
    assert_allclose(w.get_value(), 2, rtol=1e-6)


@pytest.mark.parametrize("options", [{"learning_rate": 0.1}, {"algo": "lbfgs"}, {"algo": "lm"}])
@pytest.mark.parametrize("valid_batches", [None, 2])
def test_a_finished_checkpoint_with_other_data(tmp_path, options, valid_batches):
    def fit(sign):
        w, loss, (X, y) = regression()
        data = [X, sign * y + np.sin(np.arange(100)) * (sign < 0) / 10]
        more = {"valid_batches": valid_batches, "max_updates": 20 if sign > 0 else 60}
        result = train(loss, data, checkpoint=tmp_path / "c.npz", **more, **options, **NATIVE)
        return w.get_value(), result

    fit(1)
    values, result = fit(-1)
    assert_allclose(values, [-1, 2, -3], atol=0.05)
    assert 1e-3 < result[1]["loss"] < 1e-2


def elbo():
    """The best approximation of N(3, 0.5²), from one draw a step."""
    mean, log_spread = shared(0, "mean"), shared(0, "log_spread")
    draw = mean + T.exp(log_spread) * stream().normal(size=(1,))[0]
    return mean, log_spread, 2 * (draw - 3) ** 2 - log_spread


def test_noise_does_not_end_a_run_whose_rate_is_still_falling(capsys):
    mean, log_spread, loss = elbo()
    rate = downhill.schedules.cosine(0.05, 20_000)
    result = train(loss, algo="adam", learning_rate=rate, max_steps=20_000, progress="auto")
    assert (result.stop_reason, result.best_epoch) == ("max_steps", 20_000)
    assert_allclose([mean.get_value(), np.exp(log_spread.get_value())], [3, 0.5], rtol=0.05)
    assert capsys.readouterr().err.count("validation is random") == 1


def test_a_noisy_run_ends_by_itself_once_it_has_levelled_off():
    mean, _, loss = elbo()
    result = train(loss, algo="adam", learning_rate=0.001)
    assert result.stop_reason == "patience"
    assert_allclose(mean.get_value(), 3, atol=0.1)


def test_a_noisy_run_that_blows_up_keeps_what_came_before():
    mean, _, loss = elbo()
    rate = downhill.schedules.join([0.01, 0.6], [1000])
    train(loss, params=[mean], learning_rate=rate, max_steps=1100)
    assert_allclose(mean.get_value(), 3, atol=1)


def test_held_out_data_is_validated_with_the_same_draws(engine):
    x, w = T.dvector("x"), shared(1)
    data = [np.random.RandomState(0).rand(40)]  # so that no two masks give one sum
    options = {"learning_rate": 0, "validate_every": 1, "max_updates": 4, **engine}
    history = train((w * dropout(x)).mean(), data, list(data), **options).history
    assert len({row["valid_loss"] for row in history}) == 1
    assert len({row["train_loss"] for row in history}) == 4


def test_a_sorted_stream_is_not_judged_by_its_start(engine):
    y, w = T.dvector("y"), shared(0)
    batches = ([np.full(2, float(i % 100 >= 10))] for i in range(3000))
    result = train(((w - y) ** 2).mean(), batches, learning_rate=0.001, **engine)
    assert_allclose(w.get_value(), 0.9, atol=0.02)
    assert result[1]["loss"] < 0.2


def test_putting_back_the_start_is_said():
    w = shared(0)
    with pytest.warns(RuntimeWarning, match="never improved on the start.*restore_best=False"):
        train(-w, valid_loss=w**2, learning_rate=1, mode=PLAIN)


def test_averaged_weights_have_statistics_of_their_own(engine):
    x, w, mean = T.dvector("x"), shared(0, "w"), shared(0, "mean")
    h = (w * x) ** 2
    options = {"updates": {mean: h.mean()}, "valid_loss": mean - w, "restore_best": False}
    train(
        -w + 0 * h.mean(),
        [np.ones(2)],
        learning_rate=1,
        average=0.99,
        max_updates=200,
        patience=None,
        **options,
        **engine,
    )
    assert_allclose(mean.get_value(), w.get_value() ** 2, rtol=0.02)


@pytest.mark.parametrize(
    "algo, options, dtype, size",
    [
        ("adam", {}, "float32", 1e21),
        ("adagrad", {}, "float32", 1e21),
        ("lars", {}, "float32", 1e21),
        ("sgd", {"max_gradient_norm": 1}, "float64", 1e200),
    ],
)
def test_an_overflow_is_blamed_on_the_gradient(engine, algo, options, dtype, size):
    x, w = T.vector("x", dtype=dtype), shared([1, 1], dtype=dtype)
    batches = [[np.array([value], dtype)] for value in (size, 1, 1)]
    optimizer = build((w - 1).sum() * x.sum(), algo, **options, **engine)
    with pytest.warns(RuntimeWarning, match="a gradient was"):
        assert optimizer.minimize(batches, batches[1:], max_updates=3).stop_reason == "diverged"


def test_a_nan_gradient_is_not_blamed_on_the_rate(engine):
    w = shared([0.0, 0.0])
    with pytest.warns(RuntimeWarning, match="a gradient was") as said:
        train(T.sqrt((w**2).sum()) - w.sum(), max_updates=3, **engine)
    assert "learning_rate" not in str(said[0].message)


def test_compiling_is_announced_and_is_not_training_time(monkeypatch, capsys):
    compile_ = Engine.compile
    monkeypatch.setattr(Engine, "compile", lambda *args: time.sleep(0.3) or compile_(*args))
    monkeypatch.setattr(clock, "LONG_WAIT", 0.01)
    result = train(bowl()[1], max_seconds=0.5, max_updates=3, progress="auto", mode=PLAIN)
    assert result.stop_reason == "max_updates"
    assert "still compiling training" in capsys.readouterr().err


def test_ctrl_c_is_not_silent():
    def press(run):
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning, match="cut short after step 1"):
        train(bowl()[1], callbacks=[press], mode=PLAIN)


@pytest.mark.parametrize("stop_on", ["gap", ("score", "max"), lambda run: run.valid["gap"]])
def test_stop_on_judges_something_other_than_the_loss(engine, stop_on):
    w = shared(0)
    monitors = {"gap": abs(w - 4), "score": -abs(w - 4)}
    options = {"learning_rate": 1, "validate_every": 1, "patience": 1, **engine}
    result = train(-w, monitors=monitors, stop_on=stop_on, **options)
    assert (w.get_value(), result.best_loss, result.stop_reason) == (4, -4, "patience")
    assert [row["valid_loss"] for row in result.history] == [-1, -2, -3, -4, -5, -6]
