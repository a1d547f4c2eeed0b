"""Frames, scalars and whole arrays, as users hold them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import PLAIN, T, build, regression, shared, train

from downhill import Dataset


def framed():
    w, loss, (X, y) = regression()
    return w, loss, pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(y)


def test_columns_are_matched_by_name(tmp_path):
    w, loss, X, y = framed()
    swapped = X[["c", "a", "b"]]
    result = train(loss, [X, y], [swapped, y], algo="lbfgs", mode=PLAIN)
    assert result.best_loss < 1e-15
    result.optimizer.save(tmp_path / "m.npz")
    later = build(loss, "lbfgs", mode=PLAIN)
    later.load(tmp_path / "m.npz")
    assert later.evaluate([[swapped, y]])["loss"] < 1e-15
    with pytest.raises(ValueError, match=r"columns \['c', 'a', 'z'\].*to_numpy"):
        later.evaluate([swapped.rename(columns={"b": "z"}), y])


def test_indexes_in_different_orders_are_refused_and_others_are_not():
    _, loss, X, y = framed()
    with pytest.raises(ValueError, match="index.*different orders"):
        train(loss, [X[::-1], y], mode=PLAIN)
    with pytest.raises(ValueError, match="index.*different orders"):
        build(loss, mode=PLAIN).evaluate([[X[::-1], y]])
    train(loss, [X[::-1], y[::-1]], [X[50:], y[50:].reset_index(drop=True)], max_updates=1)


@pytest.mark.parametrize("wrap", [lambda frame: frame, Dataset])
def test_a_frame_supplies_inputs_by_name(wrap):
    y, x, w = T.dvector("y"), T.dvector("x"), shared(0)
    frame = pd.DataFrame({"note": list("abc"), "x": [1, 2, 3], "y": [2, 4, 6]})
    train(((w * x - y) ** 2).mean(), wrap(frame), algo="lbfgs", mode=PLAIN)
    assert_allclose(w.get_value(), 2)
    with pytest.raises(ValueError, match="no column for input y"):
        train(((w * x - y) ** 2).mean(), wrap(frame[["x"]]))


@pytest.mark.parametrize("options", [{"algo": "lbfgs"}, {"learning_rate": 0.1, "batch_size": 8}])
def test_a_scalar_is_an_input(engine, options):
    y, strength, w = T.dvector("y"), T.dscalar("strength"), shared(0)
    train(((w - y) ** 2).mean() + strength * w**2, [np.full(20, 6.0), 2], **options, **engine)
    assert_allclose(w.get_value(), 2, rtol=1e-6)


@pytest.mark.parametrize("options", [{"algo": "lm"}, {"learning_rate": 0.05, "batch_size": 0}])
def test_at_full_batch_arrays_may_differ_in_length(engine, options):
    a, b, w = T.dvector("a"), T.dvector("b"), shared(0)
    loss = ((w - a) ** 2).sum() + ((w - b) ** 2).sum()
    train(loss, [np.ones(2), np.full(3, 6.0)], **options, **engine)
    assert_allclose(w.get_value(), 4, rtol=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_methods_take_whole_arrays(engine):
    w, loss, (X, y) = regression()
    optimizer = build(loss, learning_rate=0.1, **engine)
    assert_allclose(optimizer.evaluate([X, y])["loss"], (y**2).mean())
    assert optimizer.minimize([X, y], max_updates=1).history[0]["step"] == 4
    assert (
        optimizer.minimize({"x": X, "y": y}, max_updates=1, batch_size=10).history[0]["step"] == 10
    )
    list(optimizer.iterate([X, y], [X[:9], y[:9]], batch_size=5, max_updates=9))
    assert_allclose(w.get_value(), [1, -2, 3])
