"""Mistakes get an error or a warning that names them, and leave the parameters alone."""

import numpy as np
import pytest
from support import (
    PLAIN,
    THEANO,
    T,
    bowl,
    build,
    cross_entropy,
    regression,
    scan,
    shared,
    stream,
    train,
)

import downhill

X, Y = regression()[2]


@pytest.mark.parametrize(
    "data, message",
    [
        (None, r"train is None, but the model has inputs \(x, y\)"),
        ([], "train is empty"),
        ([X[:0], Y[:0]], "train is empty"),
        (iter([]), "train is empty"),
        ([X, Y[1:]], r"train: the arrays have \[100, 99\] rows"),
        ([X], r"train has 1 array\(s\) for 2 input\(s\) \(x, y\)"),
        ([[X, Y], [X, Y]], "train seems to be a list of batches"),
        ([X, Y, Y], r"train has 3 array\(s\) for 2"),
        (lambda: X, r"train has 1 array\(s\) for 2"),
        ([Y, X], r"array 0 of train has shape \(100,\), but input x has ndim 2"),
        ([X, Y[:, None]], r"array 1 of train has shape \(100, 1\), but input y"),
        ([X[:, :2], Y], r"input x of shape \(32, 2\)"),
        (lambda: [X, Y[1:]], r"input y of shape \(99,\)"),
        (lambda: [X, Y[:1]], r"input y of shape \(1,\)"),
        ({"x": X}, "train has no array for input y"),
        ({"x": X, "z": Y}, r"train: 'z' must name exactly one input, once \(x, y\)"),
        ([X, Y + 1j], "array 1 of train holds"),
        ([X, T.dvector("y")], "array 1 of train is the symbolic variable y"),
    ],
)
def test_bad_data(engine, data, message):
    w, loss, _ = regression()
    with pytest.raises((TypeError, ValueError), match=message):
        train(loss, data, **engine)
    assert not w.get_value().any()


def test_shuffle_beside_a_dataset_is_not_ignored_in_silence():
    _, loss, data = regression()
    with pytest.warns(UserWarning, match="shuffle has no effect"):
        train(loss, downhill.Dataset(data), shuffle=False, max_updates=0, mode=PLAIN)


def test_a_vector_is_not_taken_for_a_matrix_of_one_row():
    x, w = T.dmatrix("x"), shared(0.0)
    with pytest.raises(ValueError, match=r"shape \(100,\), but input x has ndim 2"):
        train(((x - w) ** 2).mean(), [Y], mode=PLAIN)


def test_a_bad_batch_late_in_the_first_epoch_keeps_the_good_steps(engine):
    w, loss, good = regression()
    with pytest.raises(ValueError, match=r"input x of shape \(100, 2\)"):
        build(loss, **engine).minimize([good, good, [X[:, :2], Y]], [good])
    twin, loss, good = regression()
    build(loss, **engine).minimize([good, good], max_updates=1)
    assert (w.get_value() == twin.get_value()).all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"algo": "adamm"}, "unknown algo 'adamm'; choose from .*adam.*sgd"),
        ({"engine": "gpu"}, "engine must be one of"),
        ({"learning_rate": -1}, "learning_rate must be a non-negative number, found -1"),
        ({"learning_rate": np.nan}, "learning_rate .* found nan"),
        ({"learning_rate": np.inf}, "learning_rate .* found inf"),
        ({"learning_rate": "0.1"}, "learning_rate must be a number"),
        ({"learning_rate": shared(-1)}, "learning_rate .* found -1"),
        ({"learning_rate": shared([1, 2])}, "learning_rate must be a scalar"),
        ({"momentum": np.nan}, "momentum"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"max_gradient_norm": -1}, "max_gradient_norm"),
        ({"validate_every": 0}, "validate_every"),
        ({"patience": -1}, "patience"),
        ({"max_updates": -1}, "max_updates"),
        ({"min_improvement": np.nan}, "min_improvement"),
        ({"accumulate": 0}, "accumulate"),
        ({"average": 1}, "average"),
        ({"on_nonfinite": "ignore"}, "on_nonfinite"),
        ({"params": []}, "params is empty"),
        ({"params": [np.zeros(3)]}, "params holds a ndarray"),
        ({"params": [shared(0, "unused")]}, "params: the loss doesn't use unused"),
        ({"params": [shared(0, "count", "int32")]}, "params: count can't be trained"),
        ({"params": [T.dvector("v")]}, "params: v can't be trained"),
        ({"inputs": []}, "inputs lacks x, y"),
        ({"inputs": [shared(0, "s")]}, "inputs: s is shared"),
        ({"monitors": [("a", shared(0)), ("a", shared(1))]}, "monitors: the name 'a' is taken"),
        ({"monitors": {"loss": shared(0)}}, "monitors: the name 'loss' is taken"),
        ({"monitors": {"grad(w)": shared(0)}, "monitor_gradients": True}, r"'grad\(w\)'"),
        ({"monitors": {"a": 1.0}}, "monitors: 'a' is a float"),
        ({"monitors": [shared(0)]}, "monitors must be a dict or hold"),
        ({"updates": {T.dscalar("s"): 1}}, "updates: s can't be updated"),
        ({"updates": {shared(0, "s"): shared([0, 1])}}, "updates: s has 0 axes"),
        ({"valid_loss": shared([0, 1])}, "valid_loss must be a scalar"),
        ({"groups": [{"params": "b*"}]}, r"groups: 'b\*' matches no parameter; choose from w"),
        ({"groups": [{"momentum": 0}]}, "groups: each must be a dict"),
        ({"groups": [{"params": "w"}, {"params": "*"}]}, "groups: w is in two groups"),
        ({"groups": [{"params": "w", "accumulate": 2}]}, "groups: accumulate applies to the whole"),
        ({"groups": [{"params": "w", "frozen": True}]}, "every parameter is frozen"),
        ({"bounds": (0, 1)}, "bounds is a tuple"),
        ({"bounds": {"w": (1, 0)}}, "bounds for w: low must be at most high"),
        ({"bounds": {"w": ([0, 0], 1)}}, r"bounds for w .* broadcasts to \(3,\)"),
        ({"constraints": {"w": 1}}, "constraints: the entry for w must be a function"),
        ({"constraints": {"w": T.sum}}, "constraints: w has 1 axes"),
    ],
)
def test_bad_options(options, message):
    w, loss, data = regression()
    with pytest.raises((TypeError, ValueError), match=message):
        train(loss, data, mode=PLAIN, **options)
    assert not w.get_value().any()


@pytest.mark.parametrize(
    "loss, message",
    [
        (shared([1, 2]) ** 2, "loss must be a scalar"),
        (T.dvector().sum(), "loss has no parameter"),
        (lambda w: w**2, "loss is a function"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        downhill.build("sgd", loss)


def test_a_weight_behind_a_random_draw_is_not_quietly_left_out():
    (_, loss), chance = bowl(), shared([0.5], "chance")
    with pytest.raises(ValueError, match="the loss has no gradient for chance"):
        build(loss * stream().binomial(n=1, p=chance, size=(1,)).sum())


def test_variables_of_two_libraries_do_not_mix():
    other = type("Variable", (), {"__module__": "pytensor.graph" if THEANO else "theano.gof"})()
    with pytest.raises(TypeError, match="Theano and PyTensor are mixed"):
        build(bowl()[1], params=[other])


def label_loss(w, rows):
    return cross_entropy(T.outer(T.cast(rows, "float64"), w[0]), rows)


def lookups_in_a_loop(w, rows):
    return scan(lambda row: (w[row] ** 2).sum(), rows).sum()


def assert_out_of_range(model, **options):
    rows, w = T.lvector("rows"), shared(np.ones((3, 3)))
    optimizer = build(model(w, rows), max_updates=1, **options)
    twin = shared(np.ones((3, 3)))
    build(model(twin, rows), restore_best=False, **options).minimize(
        [[np.array([0, 1])]], max_updates=3
    )
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError, match=f"out of range for input rows .* {bad}"):
            optimizer.minimize([[np.array([0, 1])], [np.array([0, bad])]], [[np.array([0, -3])]])
    assert (w.get_value() == twin.get_value()).all()  # the good steps are kept


@pytest.mark.parametrize("model", [label_loss, lambda w, rows: (w[rows] ** 2).sum()])
def test_an_index_out_of_range(engine, model):
    assert_out_of_range(model, **engine)


def test_an_index_out_of_range_inside_scan():
    assert_out_of_range(lookups_in_a_loop, mode=PLAIN)


def test_an_index_out_of_range_in_the_librarys_compiled_code():
    rows, w = T.lvector("rows"), shared(np.ones(3))
    optimizer = build(w[rows].sum(), engine="library")
    assert optimizer.evaluate(np.array([-3, 2]))["loss"] == 2
    for bad in (3, -4):
        with pytest.raises(IndexError, match="out of range for input rows"):
            optimizer.evaluate(np.array([0, bad]))


@pytest.mark.parametrize(
    "stray, advice",
    [
        ("lr", "'learning_rate'"),
        ("min_improvment", "'min_improvement'"),
        ("batch_size", "to the Dataset"),
        ("monitors", "the constructor"),
    ],
)
def test_a_stray_option_is_ignored_with_one_warning(stray, advice):
    w, loss = bowl()
    with pytest.warns(UserWarning, match=f"'{stray}'.*{advice}") as caught:
        build(loss, mode=PLAIN).minimize(max_updates=1, **{stray: 0.1})
    assert [warning.filename for warning in caught] == [__file__]
    assert w.get_value() == pytest.approx(5 - 1e-4 * 10)


def test_a_bad_batch_in_a_later_run_keeps_the_optimizers_state(engine):
    def weights(bad_run):
        w, loss, (X, y) = regression()
        optimizer = build(loss, "adam", learning_rate=0.1, **engine)
        optimizer.minimize([[X, y]], max_updates=5)
        if bad_run:
            with pytest.raises(ValueError, match="can't be computed"):
                optimizer.minimize([[X[:, :2], y]], [[X, y]])
        optimizer.minimize([[X, y]], max_updates=5)
        return w.get_value().tolist()

    assert weights(bad_run=True) == weights(bad_run=False)
