"""Whole models, trained with neither ``params=`` nor ``inputs=``."""

import importlib
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    PLAIN,
    THEANO,
    T,
    build,
    cross_entropy,
    dropout,
    function,
    generator,
    lib,
    normal,
    path,
    regression,
    scan,
    shared,
    softmax,
    softplus,
    stream,
    train,
)

from downhill import Dataset

theano_only = pytest.mark.skipif(not THEANO, reason="Theano's own generator")
pytensor_only = pytest.mark.skipif(THEANO, reason="PyTensor's own generator")


def test_a_classifier_with_dropout_and_batch_statistics(engine):
    rng = np.random.RandomState(0)
    X = rng.randn(80, 2) + 3
    Y = (X[:, 0] > X[:, 1]).astype(int)
    x, y = T.fmatrix("x"), T.ivector("y")
    w1, w2, mean, variance = (
        shared(value, dtype="float32")
        for value in (rng.randn(2, 8), np.zeros((8, 2)), np.zeros(8), np.ones(8))
    )
    z = T.dot(x, w1)

    def hidden(centre, spread):
        return T.maximum((z - centre) / T.sqrt(spread + 1e-3), 0)

    logits = T.dot(hidden(mean, variance), w2)
    _, valid = train(
        cross_entropy(T.dot(dropout(hidden(z.mean(0), z.var(0)), 0.8), w2), y),
        [X, Y],
        updates={mean: 0.5 * mean + 0.5 * z.mean(0), variance: 0.5 * variance + 0.5 * z.var(0)},
        valid_loss=cross_entropy(logits, y),
        valid_monitors={"accuracy": T.eq(logits.argmax(axis=1), y)},
        **{"algo": "adam", "learning_rate": 0.02, "batch_size": 20, "max_updates": 12, "rng": 0},
        **engine,
    )
    assert valid["accuracy"] > 0.9
    assert_allclose(mean.get_value(), (X @ w1.get_value()).mean(0), rtol=0.2, atol=0.3)


def test_a_recurrent_net():
    series = np.random.RandomState(0).randn(4, 12)
    x, y, keep, gain = T.dmatrix("x"), T.dvector("y"), shared(0.1), shared(0.1)
    states = scan(lambda now, h: keep * h + gain * now, x, T.zeros_like(y))
    data = [series, 2 * 0.5 ** np.arange(3, -1, -1) @ series]
    options = {"learning_rate": 0.05, "momentum": 0.5, "batch_size": 6, "max_updates": 30, "rng": 0}
    train(((states[-1] - y) ** 2).mean(), data, axis=(1, 0), mode=PLAIN, **options)
    assert_allclose([keep.get_value(), gain.get_value()], [0.5, 2], atol=0.01)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_logistic_regression_on_a_sparse_matrix(form):
    sparse = importlib.import_module(f"{lib.__name__}.sparse")
    X = scipy.sparse.random(200, 10, 0.4, "coo", random_state=0)
    signs = np.where(X @ np.tile([1, -1], 5) > 0, 1, -1)
    x, y, w = sparse.matrix(form, "x", "float64"), T.dvector("y"), shared(np.zeros((10, 1)))
    loss = softplus(-y * sparse.structured_dot(x, w)[:, 0]).mean()
    train(loss, [X, signs], learning_rate=3, max_updates=10, rng=0, mode=PLAIN)
    assert (np.sign(X @ w.get_value()[:, 0]) == signs).mean() > 0.93


def test_a_factorization_with_row_lookups(engine):
    rng = np.random.RandomState(0)
    ratings = rng.randn(12, 2) @ rng.randn(2, 9)
    i, j, r = T.ivector("i"), T.ivector("j"), T.dvector("r")
    u, v = shared(rng.randn(12, 2) / 3), shared(rng.randn(9, 2) / 3)
    loss = (((u[i] * v[j]).sum(axis=1) - r) ** 2).mean()
    data = [*np.indices(ratings.shape).reshape(2, -1), ratings.ravel()]
    train(loss, data, algo="momentum", learning_rate=0.1, max_updates=60, rng=0, **engine)
    assert_allclose(u.get_value() @ v.get_value().T, ratings, atol=0.01)


def test_a_confident_wrong_softmax_has_a_finite_gradient(engine):
    w = shared([[1000, 0]], dtype="float32")
    train(-T.log(softmax(w)[0, 1]), learning_rate=1, max_updates=1, **engine)
    assert w.get_value().tolist() == [[999, 1]]


@pytest.mark.parametrize("floatX", ["float32", "float64"])
def test_parameters_of_any_shape_keep_their_dtypes(engine, floatX):
    with (lib if THEANO else lib.config).change_flags(floatX=floatX):
        params = [shared(np.ones(s), dtype=d) for s in [(), (1,), (1, 2)] for d in ("f4", "f8")]
        options = {"momentum": 0.5, "weight_decay": 0.1, "max_gradient_norm": 9, "average": 0.5}
        loss = sum((p * p).sum() for p in params)
        train(loss, algo="adam", learning_rate=0.1, max_updates=3, **options, **engine)
    values = [np.asarray(p.get_value()) for p in params]
    assert [v.dtype for v in values] == ["f4", "f8"] * 3
    assert [v.shape for v in values[::2]] == [(), (1,), (1, 2)]
    assert values[0] < 0.9
    assert_allclose(np.concatenate([v.ravel() for v in values]), values[0], rtol=1e-5)


def test_a_broadcasting_parameter_keeps_its_pattern(engine):
    pattern = {"broadcastable": (True, False)} if THEANO else {"shape": (1, None)}
    x, bias = T.dmatrix("x"), lib.shared(np.zeros((1, 2)), **pattern)
    loss = ((x - bias) ** 2).mean()
    train(loss, np.ones((5, 2)), algo="nag", momentum=0.5, learning_rate=1, max_updates=1, **engine)
    assert_allclose(bias.get_value(), [[1, 1]])


def test_counters_and_dropout_rates_are_not_parameters(engine):
    w, count, keep = shared(np.ones(50)), shared(3, dtype="int32"), shared(0.5)
    mask = stream().binomial(n=1, p=keep, size=w.shape)
    train(count * (w * mask / keep).sum(), learning_rate=1, max_updates=1, **engine)
    assert (count.get_value(), keep.get_value()) == (3, 0.5)
    assert set(w.get_value()) == {1, -5}


def mrg():
    return importlib.import_module("theano.sandbox.rng_mrg").MRG_RandomStreams(1)


def chained_draws(x):
    rng, first = normal(generator(), x.shape)
    return first + normal(rng, x.shape)[1]


def draws_in_scan(x, source):
    return scan(lambda row: source.normal(size=row.shape), x)


def draws_carried_by_scan(x):
    def step(row, rng):
        return normal(rng, row.shape)[::-1]

    return scan(step, x, [None, generator()])[0]


def minibatch(x):
    return pytest.importorskip("pymc").Minibatch(np.random.rand(1000), batch_size=3) * x


def assert_fresh(noise, **options):
    x, w = T.dmatrix("x"), shared(0.0)
    optimizer = build((w * noise(x)).sum(), "nag", learning_rate=1, momentum=1e-9, **options)
    runs = [
        path(optimizer, w, [[np.ones((2, 3))]], max_updates=3, restore_best=False) for _ in "ab"
    ]
    assert len(set(np.diff(np.r_[0, runs[0], runs[1]]).round(6))) == 6


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: stream().normal(size=x.shape),
        pytest.param(lambda x: mrg().uniform(x.shape), marks=theano_only),
        pytest.param(chained_draws, marks=pytensor_only),
    ],
)
def test_draws_are_fresh_at_every_step(engine, noise):
    assert_fresh(noise, **engine)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: draws_in_scan(x, stream()),
        pytest.param(lambda x: draws_in_scan(x, mrg()), marks=theano_only),
        pytest.param(draws_carried_by_scan, marks=pytensor_only),
        pytest.param(minibatch, marks=pytensor_only),
    ],
)
def test_draws_inside_other_operations_are_fresh_too(noise):
    assert_fresh(noise, mode=PLAIN)


@pytensor_only
def test_get_updates_advances_a_generator_that_has_no_default_update():
    w = shared(0.0)
    step = function([], [], build((w * chained_draws(T.ones(2))).sum()).get_updates())
    assert len(set(np.diff([(step(), w.get_value())[1] for _ in range(4)]).round(9))) == 3


@pytensor_only
def test_draws_in_a_loop_that_returns_no_state_are_fresh():
    w, rng = shared(0.0), generator()
    noisy = scan(lambda x: x * normal(rng)[1], T.ones(2))
    values = path(build((w * noisy).sum(), learning_rate=1, mode=PLAIN), w, max_updates=4)
    assert len(set(np.diff(values).round(9))) == 3


def test_a_pickled_optimizer_carries_on_as_the_original_does(engine):
    w, loss, data = regression()
    optimizer = build(loss, "adam", learning_rate=0.1, momentum=0.5, **engine)
    unused = pickle.dumps((optimizer, w))
    first = path(optimizer, w, [data], max_updates=3)
    used = pickle.dumps((optimizer, w))
    second = path(optimizer, w, [data], max_updates=3)
    assert_array_equal(path(*pickle.loads(unused), [data], max_updates=3), first)
    assert_array_equal(path(*pickle.loads(used), [data], max_updates=3), second)


def test_two_optimizers_take_turns_on_shared_parameters(engine):
    g, d = shared(1.0), shared(0.5)
    options = {"learning_rate": 0.1, "momentum": 0.5, "patience": None, **engine}
    critic = build(-g * d + d * d, params=[d], **options).iterate()
    generator = build(g * d, params=[g], **options).iterate()
    expected_g, expected_d, vg, vd = 1.0, 0.5, 0, 0
    for _ in range(25):
        next(critic), next(generator)
        vd = 0.5 * vd - 0.1 * (2 * expected_d - expected_g)
        expected_d += vd
        vg = 0.5 * vg - 0.1 * expected_d
        expected_g += vg
        assert_allclose([g.get_value(), d.get_value()], [expected_g, expected_d])


def test_a_dataset_left_in_mid_epoch_still_yields_every_row(engine):
    w, loss, data = regression()
    dataset = Dataset(data, rng=0)
    build(loss, **engine).minimize(dataset, max_steps=2)
    assert sorted(np.concatenate([y for _, y in dataset])) == sorted(data[1])


@pytest.mark.parametrize("labels", [[2, 0, 1], [-1, 0, -3], [1]])
def test_cross_entropy_picks_labels_as_indexing_does(engine, labels):
    logits, y = np.random.RandomState(0).randn(3, 3), T.lvector()
    w = shared(logits)
    optimizer = build(cross_entropy(w, y), learning_rate=1, **engine)
    (train_monitors, _), *_ = optimizer.iterate([[labels]], max_updates=1, restore_best=False)
    rows, p = np.arange(len(labels)), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_allclose(train_monitors["loss"], -np.log(p[rows, labels]).mean())
    logits[rows] -= (p[rows] - np.eye(3)[labels]) / len(labels)
    assert_allclose(w.get_value(), logits)
