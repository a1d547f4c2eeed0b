"""Monitors and `evaluate`."""

from collections import OrderedDict

import numpy as np
import pytest
from support import PLAIN, T, bowl, build, dropout, regression, shared, train

from downhill import Dataset

LOSSES = np.r_[np.zeros(32), 100]


def test_means_are_weighted_by_batch_size(engine):
    x, w = T.dvector("x"), shared(1.0)
    optimizer = build((w * x).mean(), learning_rate=0, **engine)
    for data in (Dataset(LOSSES), [[LOSSES[:32]], [LOSSES[32:]], [LOSSES[:0]]]):
        assert optimizer.evaluate(data)["loss"] == pytest.approx(100 / 33)
        assert [m["loss"] for m in next(optimizer.iterate(data))] == pytest.approx([100 / 33] * 2)


def test_time_major_batches_are_weighted_by_their_rows(engine):
    x, w = T.dmatrix("x"), shared(1.0)
    optimizer, series = build((w * x).mean(), **engine), np.tile(LOSSES, (5, 1))
    for data in (series, iter([series[:, :32], series[:, 32:]])):
        assert optimizer.evaluate(Dataset(data, axis=1))["loss"] == pytest.approx(100 / 33)


@pytest.mark.parametrize("form", [list, dict, iter])
def test_monitors_and_updates_come_as_pairs_or_dicts(form):
    (w, loss), count = bowl([1.0, 2.0]), shared(0, dtype="int32")
    monitors, updates = form([("z", w.max()), ("a", w.min())]), form([(count, count + 1)])
    optimizer = build(
        loss, params={"w": w}.values(), monitors=monitors, updates=updates, mode=PLAIN
    )
    assert optimizer.evaluate() == OrderedDict(loss=5, z=2, a=1)
    optimizer.minimize(max_updates=3)
    assert count.get_value() == 3


def test_monitors_of_any_type_are_reported_as_floats(engine):
    (w, loss), extra = bowl([1.0, 2.0]), T.lvector("extra")
    monitors = {"vector": w, "truth": w[0] > 0, "extra": extra.sum(), "matrix": T.outer(w, w) > 1}
    found = build(loss, monitors=monitors, **engine).evaluate([[np.arange(4)]])
    assert found == {"loss": 5, "vector": 1.5, "truth": 1, "extra": 6, "matrix": 0.75}
    assert isinstance(found, OrderedDict) and {type(value) for value in found.values()} == {float}


def test_gradient_monitors_are_squared_norms_before_clipping(engine):
    a, b, c = shared([1, 2], "w"), shared(3), shared(1, "w")
    optimizer = build((a * a).sum() + b * b + c * c, monitor_gradients=True, **engine)
    expected = {"loss": 15, "grad(w)": 20, "grad(unnamed1)": 36, "grad(w#2)": 4}
    assert next(optimizer.iterate(max_gradient_norm=0.1)) == (expected, expected)


def test_training_monitors_are_measured_before_each_update(engine):
    x, w = T.dvector("x"), shared(0.0)
    training, _ = train(
        -w * x.mean(), np.ones(4), batch_size=1, learning_rate=1, max_updates=1, **engine
    )
    assert training["loss"] == -(0 + 1 + 2 + 3) / 4


def test_validation_uses_its_own_loss_and_monitors(engine):
    w, loss = bowl()
    twins = {"valid_loss": loss + 1, "valid_monitors": {"w": w}}
    optimizer = build(loss, monitors={"twice": 2 * w}, **twins, **engine)
    assert optimizer.evaluate() == {"loss": 26, "w": 5}
    assert next(optimizer.iterate()) == ({"loss": 25, "twice": 10}, {"loss": 26, "w": 5})


@pytest.mark.filterwarnings("ignore:.*default_update")
def test_evaluate_leaves_the_model_as_it_was(engine):
    x, w, mean, calls = T.dvector("x"), shared(1.0), shared(0.0), shared(0.0)
    calls.default_update = calls + 1
    optimizer = build((w * x).mean() + mean + calls, updates={mean: mean + x.mean()}, **engine)
    assert optimizer.evaluate(Dataset(np.ones(99)))["loss"] == 1
    assert (w.get_value(), mean.get_value(), calls.get_value()) == (1, 0, 0)
    optimizer.minimize(Dataset(np.ones(64)), max_updates=1, restore_best=False)
    assert (mean.get_value(), calls.get_value()) == (2, 2)


def test_how_often_a_run_validates_changes_no_draw(engine):
    def weights(validate_every):
        w, _, (X, y) = regression()
        x = T.dmatrix("x")
        loss = (T.dot(dropout(x), w) ** 2).mean() - w.sum()
        options = {"max_updates": 3, "restore_best": False, "rng": 0, **engine}
        train(loss, X, validate_every=validate_every, **options)
        return w.get_value().tolist()

    assert weights(1) == weights(10)


def test_editing_the_yielded_monitors_leaves_the_run_alone():
    w, loss = bowl()
    seen = []
    optimizer = build(loss, learning_rate=0.1, callbacks=[seen.append], mode=PLAIN)
    for training, validation in optimizer.iterate(max_updates=2):
        training["epoch"] = validation["loss"] = -1
    assert seen[-1].history.table()[:, 4] == pytest.approx([25, 16])
    assert w.get_value() == pytest.approx(3.2)
    assert list(seen[-1].train) == ["loss"]
