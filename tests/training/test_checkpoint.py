"""A run that is stopped and started again ends, bit for bit, where an unbroken one does."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resumable import outcome, train
from support import ENGINES, PLAIN, THEANO, T, bowl, generator, normal, regression, shared

import downhill
from downhill.callbacks import CSVLog, ReduceOnPlateau
from downhill.methods import pacing
from downhill.training.saving import checkpoint

QUIET = {"progress": False, "patience": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.fixture
def save_always(monkeypatch):
    """One step to a burst, and a save after each."""
    monkeypatch.setattr(checkpoint, "SHORTEST_GAP", -np.inf)
    monkeypatch.setattr(checkpoint, "GAP_PER_COST", -np.inf)
    monkeypatch.setattr(pacing, "BURST_SECONDS", 0)


class Crash(Exception):
    pass


def at_epoch(epoch, action):
    return lambda run: action(run) if run.epoch == epoch else None


def crash(run):
    raise Crash


SETTINGS = {
    "adam": {},
    "look-ahead": {"algo": "nag", "momentum": 0.9, "weight_decay": 0.1},
    "own draws": {"algo": "esgd", "learning_rate": 0.001},
    "average": {"average": 0.9, "accumulate": 3},
    "schedule": {"learning_rate": lambda step: 0.1 / (1 + step), "on_nonfinite": "skip"},
    "parts of the data": {"train_batches": 3, "valid_batches": 2, "shuffle": "batches"},
    "one batch": {"batch_size": 0},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "library") for name in SETTINGS), ("own draws", "native"), ("average", "native")],
)
def test_raising_the_limits_equals_an_unbroken_run(path, name, kind):
    options = {**SETTINGS[name], **ENGINES[kind]}
    for limit in ({"max_steps": 2}, {"max_updates": 4}, {"max_updates": 7}):
        resumed = train(checkpoint=path, **limit, **options)
    assert resumed == train(max_updates=7, **options)


@settings(max_examples=5)
@given(st.integers(0, 22), st.integers(0, 22))
def test_any_step_is_a_place_to_stop(tmp_path_factory, first, second):
    path = tmp_path_factory.mktemp("run") / "run.npz"
    options = {"checkpoint": path, "shuffle": "rows", "mode": PLAIN}
    train(max_steps=min(first, second), **options)
    resumed = train(max_steps=max(first, second), **options)
    assert resumed == train(max_steps=max(first, second), **{**options, "checkpoint": None})


@pytest.mark.parametrize("limit", [{"max_updates": 4}, {"max_steps": 7}, {"patience": 0}])
def test_a_finished_run_gives_the_same_answer_again(path, limit):
    options = {"mode": PLAIN, "learning_rate": 1.0, **limit}
    assert (
        train(checkpoint=path, **options) == train(checkpoint=path, **options) == train(**options)
    )


def test_a_crash_loses_nothing_that_was_saved_and_the_log_has_each_epoch_once(path, save_always):
    def run(log, **options):
        plateau = ReduceOnPlateau(0.5, patience=0, min_improvement=0.5)
        callbacks = [plateau, CSVLog(log), *options.pop("callbacks", ())]
        return train(max_updates=13, callbacks=callbacks, mode=PLAIN, **options)

    log = path.with_name("log.csv")
    with pytest.raises(Crash):
        run(log, checkpoint=path, callbacks=[at_epoch(7, crash)])
    first = []
    resumed = run(log, checkpoint=path, callbacks=[lambda run: first.append(run.epoch)])
    assert first[0] == 7
    assert resumed == run(path.with_name("other.csv"))
    assert np.genfromtxt(log, delimiter=",")[1:, 0].tolist() == list(range(1, 14))


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
def test_other_generators_resume(engine, path, kind):
    """For the order of the rows, and in the model Theano's MRG or a draw with no update."""

    def run(**options):
        w, loss, data = regression(20)
        if THEANO:
            from theano.sandbox.rng_mrg import MRG_RandomStreams

            noise = MRG_RandomStreams(1).uniform((3,), nstreams=3)
        else:
            _, noise = normal(generator(1), (3,))
        options.update(rng=np.random.Generator(kind(0)), shuffle="rows", **QUIET, **engine)
        return outcome(downhill.minimize(loss + w.dot(noise), data, batch_size=6, **options), [w])

    run(max_steps=6, checkpoint=path)
    assert run(max_steps=13, checkpoint=path) == run(max_steps=13)


def test_lbfgs_keeps_its_memory(engine, path):
    def run(**options):
        w = shared([-1.2, 1.0], "w")
        loss = 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2
        return outcome(downhill.minimize(loss, algo="lbfgs", **QUIET, **engine, **options), [w])

    run(max_updates=13, checkpoint=path)
    assert run(checkpoint=path) == run(checkpoint=path) == run()


def test_a_list_of_batches_resumes_within_an_epoch(path):
    def run(**options):
        w, loss, (X, Y) = regression(10)
        opt = downhill.build("adam", loss, mode=PLAIN, learning_rate=0.1, **QUIET)
        return outcome(opt.minimize(list(zip(np.split(X, 5), np.split(Y, 5))), **options), [w])

    run(max_steps=7, checkpoint=path)
    assert run(max_steps=13, checkpoint=path) == run(max_steps=13)


@pytest.mark.parametrize("stop", [2, 3])
def test_a_loop_that_is_left_by_break_resumes_with_the_next_epoch(path, stop):
    def losses(stop=None, **options):
        opt = downhill.build("adam", bowl()[1], mode=PLAIN, validate_every=3, **QUIET)
        for epoch, (trained, valid) in enumerate(opt.iterate(max_updates=7, **options), 1):
            yield trained["loss"], valid["loss"]
            if epoch == stop:
                break

    assert [*losses(stop, checkpoint=path), *losses(checkpoint=path)] == [*losses()]


def test_time_counts_from_the_first_start(path):
    options = {"algo": "rmsprop", "mode": PLAIN, "checkpoint": path, **QUIET}
    first = downhill.minimize(bowl()[1], max_seconds=0.05, **options)
    again = downhill.minimize(bowl()[1], max_seconds=0.05, **options)
    assert (again.stop_reason, len(again.history)) == ("max_seconds", len(first.history))


@pytest.mark.parametrize(("asked", "rate"), [(0.1, 0.01), (0.2, 0.2)])
def test_a_changed_rate_holds_unless_another_is_asked_for(path, asked, rate):
    options = {"algo": "sgd", "mode": PLAIN, "checkpoint": path, **QUIET}
    cut = at_epoch(1, lambda run: setattr(run.optimizer, "learning_rate", 0.01))
    downhill.minimize(bowl()[1], learning_rate=0.1, max_updates=2, callbacks=[cut], **options)
    for epochs in (3, 4):
        result = downhill.minimize(bowl()[1], learning_rate=asked, max_updates=epochs, **options)
        assert result.history[-1]["learning_rate"] == rate


def test_an_assignment_that_changes_the_graph_holds(path):
    turn_on = at_epoch(2, lambda run: setattr(run.optimizer, "momentum", 0.5))
    options = {"algo": "sgd", "mode": PLAIN, "callbacks": [turn_on]}
    for epochs in (4, 5, 7):
        resumed = train(max_updates=epochs, checkpoint=path, **options)
    assert resumed == train(max_updates=7, **options)


def test_an_average_that_is_new_starts_at_the_resumed_parameters(path):
    options = {"algo": "adam", "learning_rate": 0.5, "mode": PLAIN, "checkpoint": path, **QUIET}
    downhill.minimize(bowl()[1], max_updates=4, **options)
    before, (w, loss) = np.load(path)["model/w"], bowl()
    downhill.minimize(loss, max_updates=5, average=0.9, restore_best=False, **options)
    assert w.get_value() < before


def test_after_divergence_a_new_rate_starts_from_the_best(path, save_always):
    options = {"algo": "sgd", "mode": PLAIN, "checkpoint": path, **QUIET}
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="step 5"):
            downhill.minimize(bowl([1.0])[1], learning_rate=5e39, **options)
        assert np.load(path)["model/w"] == 1
    w, loss = bowl([7.0])
    downhill.minimize(loss, learning_rate=0.25, max_updates=5, **options)
    assert w.get_value() == 0.5


def test_another_batch_size_begins_a_new_pass(path):
    train(max_steps=2, checkpoint=path, mode=PLAIN)
    with pytest.warns(UserWarning, match="batches of 8, and train has 37 in batches of 20"):
        resumed = train(max_updates=2, batch_size=20, checkpoint=path, mode=PLAIN)
    assert resumed["steps"] == [2 + 2, 2 + 4]


class TestSaveAndLoad:
    def build(self, engine, **options):
        w, loss, data = regression()
        opt = downhill.build("adam", loss, learning_rate=0.1, **options, **QUIET, **engine)
        return w, opt, [data]

    @pytest.mark.parametrize("options", [{}, {"average": 0.9}])
    def test_training_goes_on_as_if_in_one_process(self, engine, path, options):
        w, opt, data = self.build(engine, **options)
        opt.minimize(data, max_updates=5, momentum=0.5)
        opt.save(path)
        opt.minimize(data, max_updates=5, momentum=0.5)
        loaded, twin, _ = self.build(engine, **options)
        twin.load(path)
        twin.save(path)  # what waits for the next run is not dropped
        twin.load(path)
        twin.minimize(data, max_updates=5, momentum=0.5)
        assert loaded.get_value().tobytes() == w.get_value().tobytes()

    def test_load_takes_effect_within_a_loop(self, engine, path):
        w, opt, data = self.build(engine)
        seen = []
        for epoch, _ in enumerate(opt.iterate(data, max_updates=6), 1):
            seen.append(w.get_value().tobytes())
            if epoch in (2, 4):
                opt.save(path) if epoch == 2 else opt.load(path)
        assert seen[2:4] == seen[4:6]

    def test_reset_forgets_the_loaded_state(self, path):
        w, opt, data = self.build(ENGINES["library"])
        opt.minimize(data, max_updates=5)
        opt.save(path)
        opt.load(path)
        opt.reset()
        before = w.get_value()
        opt.minimize(data, max_updates=1)
        np.testing.assert_allclose(abs(w.get_value() - before), 0.1)  # Adam's first step

    @pytest.mark.parametrize(("restore_best", "left"), [(True, 3), (False, 5)])
    def test_load_gives_what_the_run_left(self, path, restore_best, left):
        w = shared(0, "w")
        opt = downhill.build("sgd", -w, valid_loss=(w - 3) ** 2, mode=PLAIN, **QUIET)
        options = {"learning_rate": 1, "validate_every": 3, "restore_best": restore_best}
        opt.minimize(max_updates=5, checkpoint=path, **options)
        w.set_value(np.array(9.0))
        opt.load(path)
        assert w.get_value() == np.load(path)["model/w"] == left
        opt.set_params("best")
        assert w.get_value() == 3

    def test_a_run_can_start_from_a_saved_optimizer(self, path):
        w, opt, data = self.build(ENGINES["library"])
        opt.minimize(data, max_updates=3)
        opt.save(path)
        opt.minimize(data, max_updates=3)
        loaded, twin, _ = self.build(ENGINES["library"])
        twin.minimize(data, max_updates=3, checkpoint=path)
        assert loaded.get_value().tobytes() == w.get_value().tobytes()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
class TestSignals:
    def interrupted(self, path, presses):
        """Ctrl-C arrives while the third batch is being read."""
        w, count = shared(0, "w"), iter(range(99))

        def batch():
            for _ in range(presses if next(count) == 2 else 0):
                signal.raise_signal(signal.SIGINT)
            return [np.ones(2)]

        opt = downhill.build("sgd", (T.dvector("x") * w).mean(), mode=PLAIN, **QUIET)
        result = opt.minimize(batch, [[np.ones(2)]], learning_rate=1, checkpoint=path)
        assert result.stop_reason == "interrupted"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        return w.get_value(), np.load(path)["model/w"]

    def test_ctrl_c_waits_for_the_step_and_saves(self, path):
        assert self.interrupted(path, presses=1) == (-3, -3)

    def test_a_second_ctrl_c_acts_at_once_and_saves_nothing(self, path):
        assert self.interrupted(path, presses=2) == (-2, 0)

    def test_ctrl_c_in_the_body_of_the_loop_is_the_users_and_saves(self, path):
        w, loss = bowl()
        opt = downhill.build("sgd", loss, mode=PLAIN, learning_rate=0.25, **QUIET)
        with pytest.raises(KeyboardInterrupt):
            for _ in opt.iterate(checkpoint=path):
                signal.raise_signal(signal.SIGINT)
                pytest.fail("Ctrl-C was held back")
        assert np.load(path)["model/w"] == w.get_value() == 2.5

    def test_ctrl_c_leaves_a_validation_which_is_then_repeated(self, path):
        def run(press_at=None, **options):
            w, loss, data = regression()
            read = iter(range(999))

            class Batches:
                def __iter__(self):
                    for _ in range(5):
                        if next(read) == press_at:
                            signal.raise_signal(signal.SIGINT)
                        yield data

            opt = downhill.build("adam", loss, mode=PLAIN, validate_every=2, **QUIET)
            return outcome(opt.minimize([data], Batches(), 5, **options), [w])

        assert run(press_at=7, checkpoint=path)["steps"] == [1, 2]
        assert run(checkpoint=path) == run()

    def start(self, path, engine_name):
        script = os.path.join(os.path.dirname(__file__), "resumable.py")
        command = [sys.executable, script, str(path), engine_name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    @pytest.mark.parametrize("name", ENGINES)
    def test_real_kills_at_any_moment(self, path, name):
        """The process saves all the time, so most kills land in the middle of a save."""
        kills = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL][: 3 if name == "native" else 1]
        for number, delay in zip(kills, np.random.RandomState(0).uniform(0, 0.03, 3)):
            with self.start(path, name) as process, contextlib.ExitStack() as stack:
                stack.callback(process.kill)
                process.stdout.readline()
                epoch = int(process.stdout.readline())
                time.sleep(delay)
                process.send_signal(number)
                assert process.wait(60) == -number
        options = {"max_updates": epoch + 30, **ENGINES[name]}
        assert epoch > len(kills)
        assert train(checkpoint=path, **options) == train(**options)
        assert os.listdir(path.parent) == [path.name]

    def test_sigterm_saves_and_then_does_what_it_would_have(self, path):
        w, loss = bowl()
        seen = []
        previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(np.load(path)["model/w"]))
        try:
            term = at_epoch(2, lambda run: signal.raise_signal(signal.SIGTERM))
            options = {"learning_rate": 0.25, "callbacks": [term], "mode": PLAIN, **QUIET}
            downhill.minimize(loss, algo="sgd", checkpoint=path, **options)
        finally:
            signal.signal(signal.SIGTERM, previous)
        assert seen == [1.25]
