from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from support import (
    PLAIN,
    THEANO,
    T,
    bowl,
    cross_entropy,
    dropout,
    function,
    lib,
    old_style,
    regression,
    shared,
    stream,
)

import downhill
from downhill.engines import Unsupported

jax = pytest.importorskip("jax")
if THEANO:
    pytest.skip("the jax engine runs PyTensor graphs", allow_module_level=True)

from downhill.engines import jax as jax_engine  # noqa: E402

JAX, LIBRARY = {"engine": "jax"}, {"mode": PLAIN}
QUIET = {"progress": False, "restore_best": False, "rng": 0}


def classifier(dtype="float64", wrap=lambda hidden: hidden):
    rng = np.random.RandomState(0)
    x, y = T.matrix("x", dtype=dtype), T.ivector("y")
    params = [shared(rng.randn(*shape), dtype=dtype) for shape in ((4, 6), (6, 3))]
    logits = wrap(T.tanh(x @ params[0])) @ params[1]
    return params, cross_entropy(logits, y), [rng.randn(50, 4), rng.randint(3, size=50)]


def embedding():
    rng = np.random.RandomState(0)
    rows, table = T.lvector("rows"), shared(rng.randn(30, 2), "table")
    return [table], (table[rows] ** 2).mean(), [rng.randint(-30, 30, size=50)]


def recurrent():
    rng = np.random.RandomState(0)
    words, table = T.lmatrix("words"), shared(rng.randn(9, 2), "table")
    states = old_style()(lib.scan)(
        lambda word, state: T.tanh(state + table[word]),
        sequences=words.T,
        outputs_info=T.zeros((words.shape[0], 2), "float64"),
        return_updates=False,
        mode="FAST_COMPILE",
    )
    return [table], (states[-1] ** 2).mean(), [rng.randint(9, size=(32, 3))]


def trained(model, engine, convert=lambda array: array, **options):
    params, loss, data = model()
    options = {"algo": "adam", "learning_rate": 0.05, "max_updates": 3, **QUIET, **options}
    options = {"batch_size": 16, "shuffle": "rows", **options}
    result = downhill.minimize(loss, [convert(data[0]), *data[1:]], **options, **engine)
    values = [param.get_value(borrow=True) for param in params]
    assert all(type(v) is np.ndarray and v.dtype == p.dtype for p, v in zip(params, values))
    losses = [row["train_loss"] for row in result.history]
    return np.concatenate([losses, [result[1]["loss"]], *map(np.ravel, values)])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (classifier, {"algo": "nag", "momentum": 0.9, "shuffle": "auto"}),
        (classifier, {"average": 0.9, "accumulate": 2, "max_global_norm": 1, "shuffle": False}),
        (embedding, {"lazy": True, "learning_rate": downhill.schedules.cosine(0.1, 9)}),
        (recurrent, {}),
    ],
)
def test_float64_matches_the_library_engine(model, options):
    expected = trained(model, LIBRARY, **options)
    np.testing.assert_allclose(trained(model, JAX, **options), expected, rtol=1e-10)


def test_float32_matches_each_other_engine(engine):
    ours, expected = (
        trained(lambda: classifier("float32"), e, batch_size=25) for e in (JAX, engine)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_data_that_does_not_fit_is_streamed(monkeypatch):
    expected = trained(classifier, LIBRARY, batch_size=5)
    monkeypatch.setattr(jax_engine, "_PIECE_BYTES", 500)
    sparse = trained(classifier, JAX, scipy.sparse.csr_matrix, batch_size=5)
    monkeypatch.setattr(jax_engine, "_room", lambda: 0)
    np.testing.assert_allclose([sparse, trained(classifier, JAX, batch_size=5)], [expected] * 2)


def test_float64_survives_a_32_bit_jax():
    w, _ = bowl([1 + 2**-40])
    with jax.enable_x64(False):
        assert downhill.build("sgd", w.sum(), **JAX).evaluate()["loss"] == 1 + 2**-40


def test_a_long_run_compiles_once_and_leaves_state_on_the_device(monkeypatch):
    w, loss = bowl()
    optimizer = downhill.build("sgd", loss, learning_rate=1e-4, validate_every=5000, **JAX)
    sent, send = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda value: sent.append(value) or send(value))
    result = optimizer.minimize(max_updates=5000, **QUIET)
    assert result.engine == "jax"
    assert w.get_value() == pytest.approx(5 * (1 - 2e-4) ** 5000)
    assert downhill.base.trainer_of(optimizer).method.paced.program._compiled._cache_size() == 1
    assert sum(value.shape == (1,) for value in sent) <= 3  # at the start, and after a snapshot


@pytest.mark.parametrize("way", ["iterate", "callback", "stream"])
def test_the_users_code_sees_and_changes_current_values(way):
    def run(engine):
        w, loss, (X, y) = regression(8)
        read, seen = function([], w), []

        def meddle(*_):
            seen.append(read().copy())
            w.get_value(borrow=True)[0] += 1
            y[3] += 1
            return [X, y]

        optimizer = downhill.build(
            "momentum", loss, learning_rate=0.1, max_updates=3, **QUIET, **engine
        )
        data = downhill.Dataset([X, y], batch_size=4, shuffle=False)
        if way == "iterate":
            list(map(meddle, optimizer.iterate(data)))
        elif way == "callback":
            optimizer.minimize(data, callbacks=[meddle])
        else:
            optimizer.minimize(data, downhill.Dataset(meddle, iteration_size=2))
        return [*seen, read()]

    np.testing.assert_allclose(run(JAX), run(LIBRARY))


def test_two_optimizers_share_parameters():
    w, loss = bowl()
    options = {"max_updates": 3, "learning_rate": 0.25, **QUIET}
    for _ in zip(
        *(downhill.build("sgd", loss, **e).iterate(**options) for e in (JAX, LIBRARY, JAX))
    ):
        pass
    assert w.get_value() == 5 / 2**9


def test_draws_are_fresh_and_do_not_depend_on_how_steps_are_grouped():
    def run(watched):
        w = shared(np.zeros(500))
        optimizer = downhill.build("sgd", dropout(w).sum(), learning_rate=0.5, **JAX, **QUIET)
        optimizer.minimize(max_updates=20, callbacks=[lambda run: None] * watched)
        return -w.get_value()

    kept = run(False)
    np.testing.assert_array_equal(kept, run(True))
    assert kept.mean() == pytest.approx(10, abs=0.5) and kept.var() == pytest.approx(5, abs=1)


@pytest.mark.parametrize(
    ("model", "index"), [(classifier, 3), (embedding, -31), (embedding, 2**32), (recurrent, 9)]
)
def test_an_index_out_of_range_raises(model, index):
    params, loss, good = model()
    before, bad = params[0].get_value(), [array.copy() for array in good]
    bad[-1][20] = index
    with pytest.raises(IndexError, match="out of range"):
        downhill.minimize(loss, bad, good, batch_size=-1, max_updates=1, **QUIET, **JAX)
    np.testing.assert_array_equal(params[0].get_value(), before)


def test_divergence_stops_at_the_same_step():
    def run(engine):
        with pytest.warns(RuntimeWarning, match="stopped being finite") as caught:
            downhill.minimize(
                bowl()[1], algo="sgd", learning_rate=1e3, validate_every=1000, **QUIET, **engine
            )
        return str(caught[-1].message)

    assert run(JAX) == run(LIBRARY)


def test_an_assertion_in_the_graph_is_kept():
    from pytensor.raise_op import Assert

    w, loss = bowl()
    with pytest.raises(ValueError, match="w is small"):
        downhill.minimize(
            Assert("w is small")(loss, w[0] > 1), algo="sgd", learning_rate=0.25, **QUIET, **JAX
        )


def test_a_wrong_width_and_an_impossible_graph_are_named():
    w, loss, (X, y) = regression()
    with pytest.raises(ValueError, match="input x of shape"):
        downhill.minimize(loss, [X[:, :2], y], shuffle=False, **QUIET, **JAX)
    with pytest.raises(Unsupported, match="can't run (AdvancedSubtensor|Nonzero)"):
        downhill.minimize(T.exp(w[w > 0]).prod(), **QUIET, **JAX)


def test_sgd_changes_only_the_rows_that_are_looked_up():
    i, j, table = T.lvector("i"), T.lvector("j"), shared(np.ones((5, 2)))
    rate, gradient = T.dscalar(), lib.grad((table[i] ** 2).sum() + 3 * table[j, 1].sum(), table)
    step = downhill.function([i, j, rate], None, {table: table - rate * gradient}, **JAX)
    step([0, 0, -1], [2, 0], 0.125)
    assert table.get_value().tolist() == [[0.5, 0.125], [1, 1], [1, 0.625], [1, 1], [0.75, 0.75]]
    if lib.__version__.startswith(("2.", "3.0.")):
        pytest.skip("older versions rewrite this graph into a form that is updated densely")
    step([0, 0, 0], [0, 0], np.nan)
    assert np.isnan(table.get_value()).any(1).tolist() == [True, False, False, False, False]


def test_the_steps_before_a_bad_index_are_kept():
    i, w, indices = T.lvector("i"), shared(np.ones(3)), np.zeros(500, int)
    indices[400] = 7
    options = {"algo": "sgd", "learning_rate": 1e-3, "batch_size": 1, "shuffle": False}
    with pytest.raises(IndexError):
        downhill.minimize((w[i] ** 2).sum(), [indices], [indices[:1]], **options, **QUIET, **JAX)
    np.testing.assert_allclose(w.get_value(), [0.998**400, 1, 1])


@pytest.mark.parametrize("algo", ["lbfgs", "newton", "lm"])
def test_solvers_fit_a_loop_and_predict(algo):
    y, w, series = T.dvector("y"), shared([0.5, 0.1]), 3 * (1 - 0.8 ** np.arange(1, 21))
    states = old_style()(lib.scan)(
        lambda _, h: w[0] * h + w[1], y, T.zeros((), "float64"), return_updates=False
    )
    optimizer = downhill.build(algo, ((states - y) ** 2).sum(), progress=False, **JAX)
    assert optimizer.minimize([series]).engine == "jax"
    np.testing.assert_allclose(w.get_value(), [0.8, 0.6], rtol=1e-4)
    np.testing.assert_allclose(optimizer.predict(states, [series]), series, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_powers_are_exact(dtype):
    x, k = T.matrix(dtype=dtype), np.arange(11)
    logs = downhill.function([x], T.stack([T.log2(x[0]), T.log10(x[1])]), **JAX)
    powers = np.array([2.0 ** (3 * k - 1), 10.0**k], dtype)
    np.testing.assert_array_equal(logs(powers), [3 * k - 1, k])
    np.testing.assert_allclose(logs(powers * 1.5)[1], k + np.log10(1.5), rtol=1e-6)


def test_a_sum_honours_its_dtype():
    x = T.fvector()
    assert downhill.function([x], x.sum(dtype="float64"), **JAX)([1e8, 1, -1e8]) == 1


def test_draws_refuse_impossible_parameters():
    x, draws = T.dvector(), stream()
    outputs = [draws.normal(0, x[0]), draws.binomial(n=1, p=x[1]), draws.uniform(0, x[2])]
    draw = downhill.function([x], outputs, **JAX)
    draw([1, 1, 1])
    for bad, message in ([-1, 1, 1], "scale < 0"), ([1, 2, 1], "p > 1"), ([1, 1, -1], "low > high"):
        with pytest.raises(ValueError, match=message):
            draw(bad)


def test_a_tiny_probability_is_not_rounded_up():
    hits = stream().binomial(n=1, p=np.float32(1e-12), size=(2**22,)).sum()
    count = downhill.function([], hits, **JAX)
    assert not any(count() for _ in range(12))  # at 2 ** -23 there would be 6


def test_a_forked_process_is_refused_rather_than_left_to_hang(monkeypatch):
    x = T.dscalar()
    double = downhill.function([x], 2 * x, **JAX)
    assert double(1) == 2
    monkeypatch.setattr(jax_engine, "os", SimpleNamespace(getpid=lambda: -1))
    with pytest.raises(RuntimeError, match="spawn"):
        double(1)
