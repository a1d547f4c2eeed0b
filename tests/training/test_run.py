"""The training loop: limits, early stopping, divergence, interruptions and history."""

import signal
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PLAIN, T, bowl, regression, shared

import downhill
from downhill.training import history

QUIET = {"progress": False, "patience": None}


def sgd(loss, data=None, **options):
    options = {"algo": "sgd", "learning_rate": 0.1, **QUIET, **options}
    return downhill.minimize(loss, data, **options)


def column(result, name):
    return [row[name] for row in result.history]


def at_epoch(epoch, action):
    return lambda run: action(run) if run.epoch == epoch else None


@pytest.mark.parametrize("callbacks", [[], [lambda run: None]], ids=["bursts", "one by one"])
def test_one_step_epochs_follow_the_closed_form(engine, callbacks):
    w, loss = bowl()
    result = sgd(loss, max_updates=23, validate_every=7, callbacks=callbacks, **engine)
    assert column(result, "epoch") == column(result, "step") == list(range(1, 24))
    np.testing.assert_allclose(column(result, "train_loss"), 25 * 0.64 ** np.arange(23))
    valid = {r["epoch"]: r["valid_loss"] for r in result.history if not np.isnan(r["valid_loss"])}
    assert valid == pytest.approx({n: 25 * 0.64**n for n in (7, 14, 21, 23)})
    assert w.get_value() == pytest.approx(5 * 0.8**23)
    assert (result.stop_reason, result.best_epoch) == ("max_updates", 23)


@pytest.mark.parametrize("limit", ["max_updates", "max_steps"])
def test_a_limit_of_zero_trains_nothing(limit):
    w, loss = bowl()
    result = sgd(loss, mode=PLAIN, **{limit: 0})
    assert (w.get_value(), result[1]["loss"]) == (5, 25)
    assert (result.stop_reason, result.history) == (limit, [])


@pytest.mark.parametrize(("steps", "accumulate"), [(1, 1), (4, 1), (6, 1), (3, 3)])
def test_max_steps_counts_updates(engine, steps, accumulate):
    w = shared(0, "w")
    loss = (T.dvector("x") * w).mean()
    options = {"max_steps": steps, "accumulate": accumulate, "learning_rate": 1, **engine}
    result = sgd(loss, np.ones(8), batch_size=2, **options)
    assert w.get_value() == result[1]["loss"] == -steps
    assert (result.stop_reason, result.history[-1]["step"]) == ("max_steps", steps)
    assert len(result.history) == -(-steps * accumulate // 4)


def test_max_seconds_ends_an_endless_run_after_at_least_one_step(engine):
    w, loss = bowl()
    result = sgd(loss, max_seconds=0, **engine)
    assert (result.stop_reason, w.get_value()) == ("max_seconds", 4)


def test_max_seconds_ends_a_run_whose_steps_are_all_skipped():
    w = shared(1, "w")
    loss = (T.dvector("x") * w).mean()
    options = {"on_nonfinite": "skip", "max_seconds": 0, "mode": PLAIN}
    result = sgd(loss, np.full(4, np.nan), valid=np.ones(4), **options)
    assert (result.stop_reason, w.get_value()) == ("max_seconds", 1)


@pytest.mark.parametrize("restore_best", [True, False])
def test_patience_and_what_is_left(engine, restore_best):
    w = shared(0, "w")  # walks up in steps of 1, past the best point of the validation loss
    options = {"learning_rate": 1, "validate_every": 1, "patience": 2, **engine}
    result = sgd(-w, valid_loss=(w - 3) ** 2, restore_best=restore_best, **options)
    assert (result.stop_reason, len(result.history), result.best_epoch) == ("patience", 6, 3)
    assert (w.get_value(), result[1]["loss"]) == ((3, 0) if restore_best else (6, 9))


def test_break_keeps_the_current_parameters_and_the_next_call_goes_on(engine):
    w = shared(0, "w")
    opt = downhill.build("sgd", -w, valid_loss=w**2, learning_rate=1, **QUIET, **engine)
    for expected in (3, 6):
        for epoch, _ in enumerate(opt.iterate(validate_every=1), 1):
            if epoch == 3:
                break
        assert (w.get_value(), opt.stop_reason) == (expected, None)


@pytest.mark.parametrize("answer", [True, np.True_])
def test_a_callback_stops_the_run_which_validates_its_last_state(answer):
    w, loss = bowl()
    result = sgd(loss, callbacks=[lambda run: 1, at_epoch(3, lambda run: answer)], mode=PLAIN)
    assert (result.stop_reason, len(result.history)) == ("callback", 3)
    assert result[1]["loss"] == pytest.approx(25 * 0.64**3) == w.get_value() ** 2


@pytest.mark.parametrize("ending", ["limit", "break", "error"])
def test_callbacks_are_closed_however_the_run_ends(ending):
    class Callback:
        closed = 0

        def __call__(self, run):
            if ending == "error":
                raise KeyError

        def close(self):
            self.closed += 1

    callback = Callback()
    opt = downhill.build("sgd", bowl()[1], mode=PLAIN, callbacks=[callback], **QUIET)
    epochs = opt.iterate(max_updates=2)
    next(epochs)
    assert callback.closed == 0
    if ending == "error":
        pytest.raises(KeyError, list, epochs)
    elif ending == "break":
        epochs.close()
    else:
        list(epochs)
    assert callback.closed == 1


class TestDivergence:
    def test_it_stops_with_the_best_and_names_the_step_and_the_rate(self, engine):
        w, loss = bowl([1.0])  # w is multiplied by about -1e40 at each step
        with pytest.warns(RuntimeWarning, match=r"step 5: the learning_rate \(5e\+39\)"):
            result = sgd(loss, learning_rate=5e39, restore_best=False, **engine)
        assert (result.stop_reason, w.get_value(), result[1]["loss"]) == ("diverged", 1, 1)
        assert column(result, "epoch") == [1, 2, 3, 4]

    def test_it_can_raise(self, engine):
        w, loss = bowl([1.0])
        with pytest.raises(FloatingPointError, match="step 5"):
            sgd(loss, learning_rate=5e39, on_nonfinite="raise", **engine)
        assert w.get_value() == 1

    def test_nan_in_a_batch_is_blamed_on_the_data(self, engine):
        w, loss, (X, Y) = regression()
        bad = Y.copy()
        bad[70] = np.nan
        with pytest.warns(RuntimeWarning, match="step 3: the data for input y"):
            sgd(loss, [X, bad], valid=[X, Y], shuffle=False, **engine)
        assert np.isfinite(w.get_value()).all()

    def test_a_broken_row_that_validation_never_reads_is_not_kept(self, engine):
        table, rows, y = shared([1.0, 1.0], "table"), T.lvector("rows"), T.dvector("y")
        loss = ((table[rows] - y) ** 2).mean()
        train, valid = [np.arange(2), np.array([0, np.nan])], [np.array([0]), np.zeros(1)]
        with pytest.warns(RuntimeWarning):
            sgd(loss, train, valid=valid, batch_size=1, shuffle=False, **engine)
        assert np.isfinite(table.get_value()).all()

    @pytest.mark.parametrize("valid", ["nan", "finite"])
    def test_a_bad_start_raises_and_changes_nothing(self, engine, valid):
        w = shared(-1, "w")
        with pytest.raises(FloatingPointError, match="initial parameters"):
            sgd(T.sqrt(w), valid_loss=w if valid == "finite" else None, **engine)
        assert w.get_value() == -1


class TestCtrlC:
    def test_after_an_epoch(self, engine):
        w, loss = bowl()
        press = at_epoch(3, lambda run: signal.raise_signal(signal.SIGINT))
        result = sgd(loss, callbacks=[press], **engine)
        assert (result.stop_reason, len(result.history)) == ("interrupted", 3)
        assert result[1]["loss"] == pytest.approx(25 * 0.64**3) == w.get_value() ** 2

    def test_within_the_first_epoch(self, engine):
        w, x = shared(0, "w"), T.dvector("x")

        def batches():
            yield from [[np.ones(2)]] * 3
            raise KeyboardInterrupt

        opt = downhill.build("sgd", (x * w).mean(), learning_rate=1, **QUIET, **engine)
        result = opt.minimize(batches(), [[np.ones(2)]])
        assert (result.stop_reason, w.get_value()) == ("interrupted", -3)
        assert (result[0]["loss"], result[1]["loss"]) == (-1, -3)

    def test_within_a_validation_which_then_starts_over(self):
        w, x, read = shared(0, "w"), T.dvector("x"), iter(range(99))

        class Batches:
            def __iter__(self):
                for value in (1.0, 2.0, 6.0):
                    if next(read) == 4:
                        raise KeyboardInterrupt
                    yield [np.array([value])]

        opt = downhill.build("sgd", (x * w).mean(), learning_rate=1, mode=PLAIN, **QUIET)
        result = opt.minimize([[np.ones(1)]], Batches(), validate_every=1)
        assert (result.stop_reason, w.get_value(), result[1]["loss"]) == ("interrupted", -1, -3)

    @pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
    def test_from_outside_an_endless_run(self, engine):
        w = shared(0, "w")
        press = threading.Timer(
            0.01, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]
        )
        result = sgd(w, callbacks=[at_epoch(2, lambda run: press.start())], **engine)
        assert result.stop_reason == "interrupted"
        assert result[1]["loss"] == w.get_value() <= -0.2


class TestHistory:
    @given(st.lists(st.integers(1, 150), min_size=1, max_size=30))
    def test_it_holds_evenly_spaced_epochs_and_the_last(self, bursts):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(history, "MOST_ROWS", 20)
            kept, epoch = history.History(["loss"], ["loss"]), 0
            for count in bursts:
                outputs = np.stack([-(epoch + 1.0 + np.arange(count)), np.ones(count)], axis=1)
                kept.add_steps(epoch, epoch, 1, 0.0, outputs[:-1])
                epoch += count
                kept.add([epoch, epoch, 0.0, 1.0, -epoch, 0.0])
            table = kept.table()
        assert min(epoch, 10) <= len(table) <= 21
        assert table[:, 0].tolist() == sorted({*range(kept.stride, epoch, kept.stride), epoch})
        assert (table[:, 4] == -table[:, 0]).all()

    def test_it_is_bounded_over_a_million_epochs(self):
        w = shared(0, "w")
        options = {"learning_rate": 1, "validate_every": 1000, "engine": "native"}
        result = sgd(w, max_updates=1_000_001, **options)
        assert history.MOST_ROWS / 2 < len(result.history) <= history.MOST_ROWS + 1
        assert column(result, "train_loss") == [1 - epoch for epoch in column(result, "epoch")]
        assert result.history[-1]["valid_loss"] == -1_000_001


@pytest.mark.parametrize("size", [3, 600_000])
def test_a_results_params_outlast_later_runs(size, engine):
    w, loss = bowl(np.ones(size))
    optimizer = downhill.build("sgd", loss, learning_rate=0.25, max_updates=1, **engine)
    results = [optimizer.minimize(), optimizer.minimize()]
    optimizer.set_params("best")
    results.append(optimizer.minimize())
    assert [np.unique(r.params["w"]).tolist() for r in results] == [[0.5], [0.25], [0.125]]
