"""Every form of data, on its way into a model."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, build, regression, shared, train

from downhill import Dataset

X = np.array([[1.0, 0], [0, 2], [3, 1], [1, 1], [0, 4]])
Y = np.array([1.0, 0, 2, 5, 3])


def model(dtype="float64"):
    x, y, w = T.matrix("x", dtype=dtype), T.vector("y", dtype=dtype), shared([0, 0], "w", dtype)
    return x, y, w, ((T.dot(x, w) - y) ** 2).mean()


def descend(*windows):
    w = np.zeros(2)
    for rows in windows:
        w = w - 0.01 * 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(Y[rows])
    return w


ONE_EPOCH = descend(slice(0, 2), slice(2, 4), slice(4, 5))
BATCHES = [[X[i : i + 2], Y[i : i + 2]] for i in (0, 2, 4)]
OPTIONS = {"learning_rate": 0.01, "max_updates": 1}


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Loader:
    def __iter__(self):
        return (tuple(batch) for batch in BATCHES)


WHOLE = {
    "float64": [X, Y],
    "integers": (X.astype("int64"), Y.astype("uint8")),
    "lists": [X.tolist(), Y.tolist()],
    "strided": [np.asfortranarray(X), np.repeat(Y, 2)[::2]],
    "read-only": [read_only(X.astype("float32")), read_only(Y)],
    "big-endian": [X.astype(">f4"), Y.astype(">f8")],
    "pandas": [pd.DataFrame(X), pd.Series(Y, index=[9, 8, 7, 6, 5])],
    "nullable": [pd.DataFrame(X).astype("Int64"), pd.Series(Y).astype("Int64")],
    "shared": [shared(X), shared(Y)],
    "cast shared": [shared(X), T.cast(shared(Y), "int32")],
    "by name": {"y": Y, "x": X},
    **{
        kind: [getattr(scipy.sparse, kind)(X), Y]
        for kind in ("csr_matrix", "csc_matrix", "coo_matrix", "lil_matrix", "dok_matrix")
        + ("csr_array", "coo_array")
        if hasattr(scipy.sparse, kind)
    },
}


def test_every_kind_of_array_trains_alike(engine):
    *_, w, loss = model("float32")
    optimizer = build(loss, **engine)
    for kind, arrays in WHOLE.items():
        for data in (Dataset(arrays, batch_size=2, shuffle=False), [arrays]):
            optimizer.set_params([np.zeros(2)])
            optimizer.minimize(data, **OPTIONS)
            expected = ONE_EPOCH if isinstance(data, Dataset) else descend(slice(None))
            assert_allclose(w.get_value(), expected, rtol=1e-5, err_msg=kind)


def test_every_source_of_batches_trains_alike(engine):
    x, y, w, loss = model()
    optimizer = build(loss, **engine)
    sources = {
        "list": BATCHES,
        "dicts": [{y: b, x: a} for a, b in BATCHES],
        "re-iterable": Loader(),
        "generator": iter(BATCHES),
        "callable": Dataset(itertools.cycle(BATCHES).__next__, iteration_size=3),
    }
    for kind, source in sources.items():
        optimizer.set_params([np.zeros(2)])
        optimizer.minimize(source, **OPTIONS)
        assert_allclose(w.get_value(), ONE_EPOCH, err_msg=kind)


def test_a_torch_loader_is_a_source_of_batches(engine):
    torch = pytest.importorskip("torch")
    *_, w, loss = model()
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    train(loss, torch.utils.data.DataLoader(rows, batch_size=2), **OPTIONS, **engine)
    assert_allclose(w.get_value(), ONE_EPOCH)


@pytest.mark.parametrize(
    "data",
    [X, [X], X.tolist(), [X.tolist()], lambda: X, lambda: X.tolist(), scipy.sparse.dok_matrix(X)],
)
def test_one_input_needs_no_list_around_its_array(data):
    x, w = T.dmatrix("x"), shared(0.0)
    train((x.mean() - w) ** 2, data, learning_rate=0.5, max_steps=1, mode=PLAIN)
    assert w.get_value() == pytest.approx(X.mean())


@pytest.mark.parametrize("data", [None, [], [[]], (), lambda: []])
def test_a_loss_without_inputs_needs_no_data(data):
    w = shared(0.0)
    train(-w, data, learning_rate=1, max_updates=3, train_batches=1, mode=PLAIN)
    assert w.get_value() == 3


@pytest.mark.parametrize("wrap", [iter, lambda stream: stream.__next__])
def test_a_run_ends_with_a_generator_and_uses_all_of_it(engine, wrap):
    x, w = T.dvector("x"), shared(0.0)
    stream = (np.full(2, float(i)) for i in range(250))
    result = train(-w * x.mean(), wrap(stream), learning_rate=1, **engine)
    assert (w.get_value(), result.history[-1]["step"]) == (sum(range(250)), 250)


def test_a_generator_serves_every_validation_and_all_of_an_evaluation():
    *_, w, loss = model()
    optimizer = build(loss, mode=PLAIN)
    _, valid = optimizer.minimize(BATCHES, iter(BATCHES), max_updates=3, validate_every=1)
    assert valid["loss"] == pytest.approx(((X @ w.get_value() - Y) ** 2).mean())
    assert optimizer.evaluate(iter([BATCHES[0]] * 100 + BATCHES[1:] * 100)) == pytest.approx(valid)


def test_train_batches_and_valid_batches_set_the_length_of_a_pass():
    *_, loss = model()
    calls = {"train": 0, "valid": 0}

    def source(name):
        return lambda: (calls.update({name: calls[name] + 1}), [X, Y])[1]

    options = {"train_batches": 3, "valid_batches": 2, "max_updates": 4, "mode": PLAIN}
    train(loss, source("train"), source("valid"), **options)
    assert calls == {"train": 12, "valid": 4}


def test_validating_on_the_training_data_leaves_its_place_alone(engine):
    *_, w, loss = model()
    options = {"batch_size": 2, "train_batches": 1, "shuffle": False, "validate_every": 1}
    train(loss, [X, Y], learning_rate=0.01, max_updates=3, restore_best=False, **options, **engine)
    assert_allclose(w.get_value(), ONE_EPOCH)


def test_shared_data_may_be_replaced_by_fewer_rows_between_epochs(engine):
    x, w, data = T.dvector("x"), shared(0.0), shared(np.ones(50))
    optimizer = build((x * w).mean(), monitors={"x": x}, validate_every=1, **engine)
    epochs = optimizer.iterate(Dataset([data], batch_size=8))
    next(epochs)
    data.set_value(np.arange(11.0))
    assert [monitors["x"] for monitors in next(epochs)] == pytest.approx([5, 5])


def test_shared_data_is_never_trained(engine):
    w, data = shared(0.0), shared(Y)
    train(((data - w) ** 2).mean(), [data], learning_rate=0.5, max_updates=1, **engine)
    assert_array_equal(data.get_value(), Y)
    assert w.get_value() == pytest.approx(Y.mean())


def test_inputs_take_data_in_order_of_creation_unless_listed():
    w, (a, b, c) = shared(1.0), (T.dvector(name) for name in "zyx")
    loss, batch = (w * (100 * c + a + 10 * b)).sum(), [np.array([n]) for n in (1.0, 2.0, 3.0)]
    assert build(loss, mode=PLAIN).evaluate([batch])["loss"] == 321
    assert build(loss, inputs=[c, b, a], mode=PLAIN).evaluate([batch])["loss"] == 123


def test_a_computed_variable_may_be_an_input(engine):
    doubled, w = 2 * T.dvector(), shared(1.0)
    optimizer = build((w * doubled).sum(), inputs=[doubled], **engine)
    assert optimizer.evaluate({doubled: Y})["loss"] == Y.sum()


def test_integer_inputs_take_any_whole_numbers_that_fit(engine):
    rows, w = T.ivector("rows"), shared([1.0, 2.0, 4.0])
    optimizer = build(w[rows].sum(), **engine)
    for values in (np.int64([0, 2]), np.uint64([0, 2]), np.float64([0, 2]), [0, 2]):
        assert optimizer.evaluate(Dataset([values]))["loss"] == 5
    for value in (0.5, 2**40, np.nan):
        with pytest.raises(ValueError, match=f"holds {value}, which input rows of dtype int32"):
            optimizer.evaluate(Dataset([np.array([0, value])]))


def test_time_major_inputs_go_beside_plain_targets(engine):
    x, y, w = T.dtensor3("x"), T.dvector("y"), shared(np.zeros(2))
    series = np.random.RandomState(0).randn(7, 45, 2)
    loss = ((T.dot(x.sum(axis=0), w) - y) ** 2).mean()
    data = [series, series.sum(axis=0) @ [1, -2]]
    result = train(loss, data, axis=(1, 0), learning_rate=0.03, max_updates=30, rng=0, **engine)
    assert_allclose(w.get_value(), [1, -2], rtol=1e-4)
    assert result.history[-1]["step"] == 60


def test_a_memory_mapped_file_is_not_copied(engine, tmp_path):
    data = np.memmap(tmp_path / "data", "float64", "w+", shape=(8000, 250))
    data[:] = 2
    data.flush()
    x, w = T.fmatrix("x"), shared(0.0, dtype="float32")
    optimizer = build((x.mean() - w) ** 2, learning_rate=0.25, max_updates=1, **engine)
    optimizer.minimize(Dataset(np.memmap(tmp_path / "data", "float64", "r", shape=(200, 250))))
    tracemalloc.start()
    optimizer.minimize(Dataset(np.memmap(tmp_path / "data", "float64", "r", shape=data.shape)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 4
    assert w.get_value() == pytest.approx(2)


@pytest.mark.parametrize("rng", [int, np.random.RandomState, np.random.default_rng])
def test_the_same_seed_gives_the_same_bits(rng):
    def weights(seed):
        w, loss, data = regression()
        train(loss, data, learning_rate=0.05, max_updates=2, rng=rng(seed), mode=PLAIN)
        return w.get_value().tolist()

    assert weights(1) == weights(1) != weights(2)


def test_a_numpy_integer_is_a_batch_size(engine):
    w, loss, data = regression()
    train(loss, data, batch_size=np.int64(8), learning_rate=0.1, max_updates=10, **engine)
    assert_allclose(w.get_value(), [1, -2, 3], atol=1e-3)


@pytest.mark.parametrize("method", ["iterate", "__iter__"])
def test_a_subclass_of_dataset_supplies_its_own_batches(engine, method):
    def negated(self):
        return ([-y, x] for y, x in Dataset.iterate(self))

    w, loss, (x, y) = regression()
    dataset = type("Negated", (Dataset,), {method: negated})({"y": y, "x": x}, rng=0)
    train(loss, dataset, learning_rate=0.1, max_updates=20, **engine)
    assert_allclose(w.get_value(), [-1, 2, -3], atol=1e-3)
