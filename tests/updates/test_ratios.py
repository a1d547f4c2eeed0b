"""However the rows are cut into batches, means equal the value on all rows at once."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import PLAIN, T, build, function, lib, shared, train

from downhill import Dataset

RNG = np.random.RandomState(0)
Y = RNG.randn(11, 4)
MASK = RNG.rand(11, 4) * (RNG.rand(11, 4) < 0.5)
MASK[4:6] = 0  # a whole batch of two

LOSSES = {
    "masked": lambda e, m, w: (m * e).sum() / m.sum(),
    "with a penalty": lambda e, m, w: -(-m * e).sum() / m.sum() / 2 + (w**2).sum(),
    "two denominators": lambda e, m, w: (
        (m * e).sum() / m.sum() + e.mean() + e.sum() / (m + 1).sum()
    ),
    "guarded": lambda e, m, w: ((m > 0) * e).sum() / T.maximum((m > 0).sum(), 1),
    "with an epsilon": lambda e, m, w: (m * e).sum() / (m.sum() + 1e-12),
    "ratio of means": lambda e, m, w: (m * e).mean() / m.mean(),
    "normalized weights": lambda e, m, w: (m / m.sum() * e).sum(),
    "picked": lambda e, m, w: e[(m > 0).nonzero()].mean(),
    "by row": lambda e, m, w: (((m + 1) * e).sum(axis=1) / (m + 1).sum(axis=1)).mean(),
}


def model(name):
    y, m, w = T.dmatrix("y"), T.dmatrix("m"), shared([0.5, -1, 0, 2], "w")
    loss = LOSSES[name]((w - y) ** 2, m, w)
    return w, loss, function([y, m], [loss, lib.grad(loss, w)])(Y, MASK)


@pytest.mark.parametrize("name", LOSSES)
def test_evaluate_an_epoch_and_accumulate(name):
    w, loss, (value, gradient) = model(name)
    start, data = w.get_value(), Dataset([Y, MASK], batch_size=2, shuffle=False)
    optimizer = build(loss, monitors={"twice": 2 * loss}, mode=PLAIN)
    assert_allclose(list(optimizer.evaluate(data).values()), [value, 2 * value])
    options = {"learning_rate": 1, "accumulate": 6, "max_updates": 1, "restore_best": False}
    assert_allclose(optimizer.minimize(data, **options)[0]["loss"], value)
    assert_allclose(start - w.get_value(), gradient)


@settings(max_examples=5)
@given(st.sets(st.integers(1, 10), max_size=5))
def test_any_list_of_batches(cuts):
    _, loss, (value, _) = model("two denominators")
    batches = list(zip(np.split(Y, sorted(cuts)), np.split(MASK, sorted(cuts))))
    assert_allclose(build(loss, engine="native").evaluate(batches)["loss"], value)


@pytest.mark.parametrize("algo", ["lbfgs", "lm", "newton"])
def test_a_solver_given_a_batch_size(algo):
    w, loss, _ = model("masked")
    train(loss, [Y, MASK], algo=algo, batch_size=2, mode=PLAIN)
    assert_allclose(w.get_value(), (MASK * Y).sum(0) / MASK.sum(0), rtol=1e-6)


def test_a_batch_that_is_all_masked_is_no_divergence(engine):
    _, loss, _ = model("masked")
    result = train(loss, [Y, MASK], batch_size=2, shuffle=False, max_updates=2, **engine)
    assert result.stop_reason == "max_updates"


def test_a_first_input_that_is_not_the_rows_gives_no_weight():
    scale, y, w = T.dvector("scale"), T.dmatrix("y"), shared(np.zeros(4))
    optimizer = build((((w * scale - y) ** 2).sum(axis=1)).mean(), mode=PLAIN)
    found = optimizer.evaluate([[np.ones(4), Y[:10]], [np.ones(4), Y[10:]]])
    assert_allclose(found["loss"], (Y**2).sum(axis=1).mean())


def test_a_mean_over_batches_of_changing_width_counts_elements():
    y, w = T.dmatrix("y"), shared(0)
    found = build(((w - y) ** 2).mean(), mode=PLAIN).evaluate([[Y[:, :1]], [Y[:, 1:]]])
    assert_allclose(found["loss"], (Y**2).mean())


@pytest.mark.parametrize("limit", [{"max_updates": 1}, {"max_updates": 1, "validate_every": 1}])
def test_batches_still_accumulated_make_a_last_update(engine, limit):
    y, w = T.dvector("y"), shared(0)
    options = {"learning_rate": 0.5, "accumulate": 5, "batch_size": 4, **limit, **engine}
    result = train(((w - y) ** 2).mean(), [Y[:, 0] + 9], **options)
    assert_allclose(w.get_value(), Y[:, 0].mean() + 9)
    assert [row["step"] for row in result.history] == [1]
    assert_allclose([result[1]["loss"], result.history[0]["valid_loss"]], Y[:, 0].var())


def test_a_solver_takes_all_rows_unless_it_is_given_a_batch_size(engine):
    series = np.sin(np.arange(100) / 3) + np.random.RandomState(0).normal(0, 0.3, 100)
    s, w = T.dvector("s"), shared(0)
    loss = ((s[1:] - w * s[:-1]) ** 2).sum() + 5 * w**2
    right = series[1:] @ series[:-1] / (series[:-1] @ series[:-1] + 5)
    for data in ([series], Dataset(series)):
        w.set_value(np.array(0.0))
        train(loss, data, algo="lbfgs", **engine)
        assert_allclose(w.get_value(), right)
    with pytest.warns(UserWarning, match="isn't its value on all rows"):
        train(loss, [series], algo="lbfgs", batch_size=32, **engine)
