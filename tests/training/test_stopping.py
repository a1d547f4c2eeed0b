"""Validation, early stopping, limits, and what a run leaves and returns."""

import logging
import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, bowl, build, path, regression, shared, train

import downhill
from downhill.callbacks import ReduceOnPlateau


def walker(engine, target=3.0, **options):
    """w grows by one at each step, and the validation loss is its squared distance to `target`."""
    w = shared(0.0, "w")
    return w, build(-w, valid_loss=(w - target) ** 2, learning_rate=1, **engine, **options)


def test_validation_runs_first_and_then_every_few_epochs(engine):
    _, optimizer = walker(engine, 100)
    pairs = list(optimizer.iterate(max_updates=7, validate_every=3))
    assert [t["loss"] for t, _ in pairs] == [0, -1, -2, -3, -4, -5, -6]
    assert [v["loss"] for _, v in pairs] == [100**2] * 3 + [97**2] * 3 + [94**2]


@pytest.mark.parametrize("patience", [0, 2])
def test_a_run_stops_at_one_failure_more_than_patience_with_the_best(engine, patience):
    w, optimizer = walker(engine)
    result = optimizer.minimize(validate_every=1, patience=patience)
    assert (result.stop_reason, len(result.history)) == ("patience", 3 + patience + 1)
    assert (w.get_value(), result[1]["loss"], result.best_epoch) == (3, 0, 3)


def test_an_improvement_resets_the_count_of_failures():
    w = shared(0.0)
    losses = T.as_tensor_variable(np.array([9.0, 9, 8, 9, 7, 9, 9, 0]))
    options = {"learning_rate": 1, "validate_every": 1, "patience": 1, "mode": PLAIN}
    result = train(-w, valid_loss=losses[T.cast(w, "int64")], **options)
    assert (len(result.history), w.get_value()) == (6, 4)


@pytest.mark.parametrize("offset", [-10, 0, 10])
def test_min_improvement_is_relative_to_the_size_of_the_best_loss(engine, offset):
    _, loss = bowl([1.0])
    options = {"learning_rate": 0.25, "validate_every": 1, "patience": 0, "max_updates": 9}
    result = train(loss + offset, min_improvement=0.01, **options, **engine)
    # The loss falls by 0.75, 0.19, 0.05...
    assert len(result.history) == (3 if offset else 9)


@pytest.mark.parametrize(
    "limit, steps", [({"max_updates": 5}, 20), ({"max_steps": 6}, 6), ({"max_seconds": 0}, 1)]
)
def test_a_short_run_keeps_its_work_and_reports_it(engine, limit, steps):
    w, loss, (X, y) = regression()
    result = train(loss, [X, y], learning_rate=0.05, **limit, **engine)
    assert [result.stop_reason, result.history[-1]["step"]] == [*limit, steps]
    assert result[1]["loss"] == pytest.approx(((X @ w.get_value() - y) ** 2).mean())
    assert result[1]["loss"] < (y**2).mean()


def test_no_epochs_change_nothing():
    w, loss = bowl()
    assert train(loss, max_updates=0, mode=PLAIN)[1]["loss"] == 25
    assert w.get_value() == 5


def test_restore_best_and_patience_can_be_turned_off(engine):
    w, optimizer = walker(engine)
    result = optimizer.minimize(max_updates=20, validate_every=1, patience=None, restore_best=False)
    assert (w.get_value(), result[1]["loss"]) == (20, 17**2)
    optimizer.set_params("best")
    assert w.get_value() == 3


def test_a_break_leaves_the_current_parameters(engine):
    w, optimizer = walker(engine)
    for epoch, _ in enumerate(optimizer.iterate(validate_every=1), 1):
        if epoch == 5:
            break
    assert w.get_value() == 5
    optimizer.set_params()
    assert w.get_value() == 3


def test_values_set_between_epochs_take_effect(engine):
    w, optimizer = walker(engine)
    epochs = optimizer.iterate()
    next(epochs)
    w.set_value(np.array(40.0))
    next(epochs)
    assert w.get_value() == 41
    optimizer.set_params(value for value in [7])
    next(epochs)
    assert w.get_value() == 8
    with pytest.raises(ValueError, match=r"targets .* shapes \[\(\)\], found \[\(2,\)\]"):
        optimizer.set_params([np.zeros(2)])


def test_the_best_includes_the_models_own_state(engine):
    count = shared(0, "count", "int64")
    _, optimizer = walker(engine, updates={count: count + 1})
    optimizer.minimize(validate_every=1)
    assert count.get_value() == 3


def test_a_second_run_continues_the_first_without_compiling(engine, compiled):
    options = {"algo": "adam", "learning_rate": 0.01, "momentum": 0.5, **engine}
    w, loss, data = regression()
    whole = path(build(loss, **options), w, downhill.Dataset(data, rng=0), max_updates=20)
    w, loss, data = regression()
    optimizer, dataset = build(loss, **options), downhill.Dataset(data, rng=0)
    first = path(optimizer, w, dataset, max_updates=10)
    compiled.clear()
    assert_array_equal([*first, *path(optimizer, w, dataset, max_updates=10, patience=3)], whole)
    assert not compiled


def test_a_parameter_may_change_its_shape_between_runs(engine):
    w, loss = bowl([1.0, 2.0])
    optimizer = build(loss, learning_rate=0.25, momentum=0.5, max_updates=1, **engine)
    optimizer.minimize()
    w.set_value(np.ones(3))
    optimizer.minimize()
    assert w.get_value().tolist() == [0.5] * 3


def test_early_stopping_starts_afresh_in_each_run(engine):
    w, optimizer = walker(engine)
    optimizer.minimize(validate_every=1, patience=0)
    w.set_value(np.array(-4.0))
    result = optimizer.minimize(validate_every=1, patience=0, max_updates=2)
    assert (w.get_value(), result[1]["loss"]) == (-2, 25)


def test_ctrl_c_keeps_the_progress(engine):
    w, loss, data = regression()
    calls = iter(range(10**6))

    def batch():
        if next(calls) == 150:
            signal.raise_signal(signal.SIGINT)
        return data

    result = train(loss, batch, data, learning_rate=0.1, **engine)
    assert result.stop_reason == "interrupted"
    assert_allclose(w.get_value(), [1, -2, 3], rtol=1e-3)
    assert result[1]["loss"] < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_divergence_stops_with_the_best_finite_parameters(engine, dtype):
    w = shared([2.0], dtype=dtype)
    with pytest.warns(RuntimeWarning, match=r"step \d+: the learning_rate"):
        result = train((w**4).sum(), learning_rate=1, **engine)
    assert (result.stop_reason, result[1]["loss"], w.get_value()) == ("diverged", 16, 2)
    assert len(result.history) < 10


def test_a_nan_that_the_loss_hides_is_divergence_too():
    w = shared([1.0, 0.0])
    with pytest.warns(RuntimeWarning, match="stopped being finite"):
        result = train(T.switch(w > 0, T.sqrt(w), 0).sum(), max_updates=30, mode=PLAIN)
    assert (result.stop_reason, w.get_value().tolist()) == ("diverged", [1, 0])


def with_bad_row():
    w, loss, (X, y) = regression()
    spoilt = y.copy()
    spoilt[70] = np.nan
    return w, loss, [X, spoilt], [X, y]


def test_nan_in_the_data_is_named_as_the_cause(engine):
    w, loss, bad, good = with_bad_row()
    with pytest.warns(RuntimeWarning, match="step 3: the data for input y"):
        assert train(loss, bad, good, shuffle=False, **engine).stop_reason == "diverged"
    assert np.isfinite(w.get_value()).all()
    with pytest.raises(FloatingPointError, match="step 3"):
        train(loss, bad, good, shuffle=False, on_nonfinite="raise", **engine)
    assert np.isfinite(w.get_value()).all()


def test_a_loss_that_is_not_finite_at_the_start_raises(engine):
    w, loss, bad, _ = with_bad_row()
    with pytest.raises(FloatingPointError, match="before training.*input y"):
        train(loss, bad, **engine)
    assert not w.get_value().any()


def test_nan_that_the_loss_masks_is_legitimate(engine):
    y, w = T.dvector("y"), shared(0.0)
    loss = T.switch(T.isnan(y), 0, (T.switch(T.isnan(y), 0, y) - w) ** 2).sum()
    train(loss, [np.array([1, np.nan, 3])], learning_rate=0.1, max_updates=50, **engine)
    assert w.get_value() == pytest.approx(2)


def test_a_mask_outside_the_error_keeps_nan_out_of_the_gradient():
    y, w = T.dvector("y"), shared(0.0)
    loss = T.switch(T.isnan(y), 0, (y - w) ** 2).sum()
    train(loss, [np.array([1, np.nan, 3])], learning_rate=0.1, max_updates=50)
    assert w.get_value() == pytest.approx(2)


def test_the_result_is_a_pair_with_a_history(engine):
    _, loss, data = regression()
    result = train(loss, data, monitors={"twice": 2 * loss}, max_updates=3, **engine)
    training, validation = result
    assert list(training) == list(validation) == ["loss", "twice"]
    assert result.engine == engine.get("engine", "library")
    table = pd.DataFrame(result.history)
    assert table["epoch"].tolist() == [1, 2, 3] and table["step"].tolist() == [4, 8, 12]
    assert table.iloc[-1][["train_loss", "valid_twice"]].tolist() == [
        training["loss"],
        validation["twice"],
    ]


def test_progress_lists_what_is_trained_unless_it_is_off(capsys):
    w, data = shared([0.0], "w"), shared([1.0, 2.0], "targets")
    loss = ((w.sum() - data) ** 2).sum()
    train(loss, max_updates=1, mode=PLAIN)
    assert capsys.readouterr() == ("", "")
    downhill.minimize(loss, max_updates=1, mode=PLAIN)
    out, err = capsys.readouterr()
    assert not out and "w (1,), targets (2,)" in err and "epoch 1" in err


def test_a_program_that_logs_sees_each_line_once(capsys, caplog):
    assert downhill.base.logging is logging.getLogger("downhill")
    with caplog.at_level(20, "downhill"):
        downhill.minimize(bowl()[1], max_updates=1, mode=PLAIN)
    assert sum(line.startswith("epoch 1") for line in caplog.messages) == 1
    assert "epoch 1" not in capsys.readouterr().err


def test_validations_between_two_updates_use_up_no_patience(engine):
    w, optimizer = walker(engine, accumulate=100, callbacks=ReduceOnPlateau(patience=4))
    result = optimizer.minimize(patience=5)
    assert (w.get_value(), result.stop_reason) == (3, "patience")
    assert result.history[-1]["step"] == 9  # the best, and then six failures
