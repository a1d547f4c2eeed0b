"""State, memory, draws and threads on the native engine."""

import gc
import logging
import multiprocessing
import os
import threading

import numpy as np
import pytest
import scipy.stats
from llvmlite.binding import ffi
from running import natively, run
from support import PLAIN, THEANO, T, cross_entropy, lib, shared, stream

import downhill
from downhill import graph
from downhill.data.batches import ONCE, Batches
from downhill.engines import Engine, Step, Unsupported
from downhill.engines.native.runtime import compiler, executable


def step_of(updates, inputs=(), output=None):
    library = graph.library_of(*updates)
    updates = {v: library.conform(new, v) for v, new in updates.items()}
    output = library.constant(0, "float64") if output is None else output
    return Step(library, list(inputs), [output], updates, guarded=True)


def test_updates_happen_at_once():
    start = np.arange(400.0).reshape(20, 20)
    a, b, c = shared(start), shared(-start), shared(start)
    run(step_of({a: b + a.T, b: a, c: c[::-1] + a.sum(0)}), [])
    np.testing.assert_array_equal(a.get_value(), start.T - start)
    np.testing.assert_array_equal(b.get_value(), start)
    np.testing.assert_array_equal(c.get_value(), start[::-1] + start.sum(0))


def test_aliased_strided_and_read_only_values():
    memory, frozen = np.arange(6.0), np.ones(3)
    frozen.flags.writeable = False
    a, b, c, d = (lib.shared(x, borrow=True) for x in (memory[:3], memory[:3], memory[::2], frozen))
    run(step_of({a: a + b, c: c + 1, d: d * 2}), [], steps=2)
    found = [v.get_value().tolist() for v in (a, b, c, d)]
    assert found == [[0, 3, 6], [0, 1, 2], [2, 4, 6], [4, 4, 4]]
    assert frozen.tolist() == [1, 1, 1]


def test_a_failing_step_changes_nothing():
    w, i = shared([1.0, 2.0]), T.lvector()
    with pytest.raises(IndexError):
        run(step_of({w: w + 1}, [i], w[i].sum()), [np.array([2])])
    rows = run(step_of({w: w - 1}, [], T.log(w[0])), [], steps=5)
    assert rows[:, 0].tolist() == [0, -np.inf]
    assert w.get_value().tolist() == [0, 1]


def train(engine, algo, steps=4, **options):
    """Three lookups in one large table, with repeated rows."""
    rng = np.random.RandomState(0)
    table, bias = shared(rng.randn(300, 5), "table"), shared(np.zeros(300), "bias")
    i, j = T.lvector("i"), T.lmatrix("j")
    loss = T.sin((table[i] * table[j].sum(1)).sum(1) + bias[i] + table[i, 2]).mean()
    batches = [[rng.randint(-4, 9, 7), rng.randint(0, 300, (7, 2))] for _ in range(steps)]
    optimizer = downhill.build(algo, loss, monitor_gradients=True, **engine)
    options.update(learning_rate=0.1, max_updates=2, progress=False, restore_best=False)
    monitors, _ = optimizer.minimize(batches, **options)
    return optimizer, np.r_[table.get_value().ravel(), bias.get_value(), list(monitors.values())]


@pytest.mark.parametrize(
    "algo, options, by_row",
    [
        ("sgd", {}, True),
        ("sgd", {"max_global_norm": 0.1}, True),
        ("sgd", {"max_gradient_elem": 0.01, "on_nonfinite": "skip"}, True),
        ("adagrad", {"max_gradient_norm": 0.1}, True),
        ("adam", {"lazy": True}, True),
        ("nag", {"lazy": True, "momentum": 0.9}, True),
        ("adam", {}, False),
        ("nag", {"momentum": 0.9}, False),
        ("sgd", {"weight_decay": 0.1}, False),
    ],
)
def test_row_updates_equal_dense_ones(algo, options, by_row, plans):
    _, found = train({"engine": "native"}, algo, **options)
    np.testing.assert_allclose(found, train({"mode": PLAIN}, algo, **options)[1], atol=1e-10)
    loops = [getattr(kernel, "levels", []) for plan in plans for kernel in plan.entries]
    assert by_row == all(level.size < 300 for levels in loops for level in levels)


def drawn(make, seed=0):
    """Two steps' draws."""
    draws = make(stream(seed))
    library = graph.library_of(draws)
    kept = [shared(np.zeros(20000)), shared(np.zeros(20000))]
    step = step_of({kept[0]: kept[1], kept[1]: draws})
    step.updates.update(library.implicit_updates([draws]))
    run(step, [], steps=2)
    return [variable.get_value() for variable in kept]


def test_draws_follow_their_distributions():
    size = (20000,)
    uniform = drawn(
        lambda s: s.uniform(size=size, low=2, high=5) if THEANO else s.uniform(2, 5, size=size)
    )
    normal = drawn(lambda s: s.normal(size, 1, 3) if THEANO else s.normal(1, 3, size=size))
    for (first, second), law in (
        (uniform, scipy.stats.uniform(2, 3)),
        (normal, scipy.stats.norm(1, 3)),
    ):
        assert scipy.stats.kstest(first, law.cdf).pvalue > 1e-3
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
        assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.03
    coins, _ = drawn(lambda s: s.binomial(n=1, p=0.2, size=size))
    assert set(coins) == {0, 1} and abs(coins.mean() - 0.2) < 0.01
    dice, _ = drawn(
        lambda s: s.random_integers(size, 1, 6) if THEANO else s.integers(1, 7, size=size)
    )
    assert (
        scipy.stats.chisquare(np.bincount(dice.astype(int))[1:]).pvalue > 1e-3 and dice.max() == 6
    )


def test_the_seed_decides_the_draws():
    first, again, other = (drawn(lambda s: s.normal(size=(20000,)), seed)[0] for seed in (1, 1, 2))
    assert (first == again).all() and abs(np.corrcoef(first, other)[0, 1]) < 0.03


@pytest.mark.skipif(not THEANO, reason="only Theano has MRG streams")
def test_mrg_draws():
    from theano.sandbox.rng_mrg import MRG_RandomStreams

    first, second = drawn(lambda _: MRG_RandomStreams(1).normal((20000,), nstreams=4))
    assert scipy.stats.kstest(first, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def wide_model():
    rng = np.random.RandomState(0)
    x, y = T.fmatrix("x"), T.lvector("y")
    w, v = (shared(rng.randn(*shape) / 20, dtype="float32") for shape in ((301, 203), (203, 11)))
    loss = cross_entropy(T.dot(T.tanh(T.dot(x, w)), v), y)
    data = [rng.randn(150, 301), rng.randint(0, 11, 150)]
    dataset = downhill.Dataset(data, batch_size=50, shuffle="rows", rng=0)
    optimizer = downhill.build("adam", loss, engine="native")
    optimizer.minimize(dataset, max_updates=1, progress=False)
    return lambda: (optimizer.minimize(dataset, max_updates=20, progress=False), w.get_value())[1]


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr("downhill.engines.native.runtime.executable.thread_count", lambda: 1)
    alone = wide_model()()
    monkeypatch.setattr("downhill.engines.native.runtime.executable.thread_count", lambda: 3)
    jobs, results = [wide_model(), wide_model()], []
    threads = [threading.Thread(target=lambda job=job: results.append(job())) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(results, [alone, alone])


def test_threads_change_no_bit_of_a_long_sum(monkeypatch):
    x, values, sums = T.dvector(), np.random.RandomState(0).randn(300_007), set()
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(executable, "thread_count", lambda count=count: count)
        sums.add(float(natively([x], [T.exp(x).sum()], [values])[0]))
    assert list(sums) == [pytest.approx(np.exp(values).sum(), rel=1e-13)]


def test_ctrl_c_cannot_land_inside_llvm():
    callers, x = set(), T.dvector()
    callbacks = lambda: callers.add(threading.current_thread()), lambda: None
    gc.collect()  # or Numba's garbage might call it
    ffi.register_lock_callback(*callbacks)
    try:
        assert natively([x], [x * 0.31415], [np.ones(1)]) == [0.31415]
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert callers and threading.main_thread() not in callers


def test_it_works_when_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    x = T.dvector()
    (total,) = natively([x], [T.tanh(x * 0.27182).sum()], [np.ones(200_000)])
    assert total == pytest.approx(200_000 * np.tanh(0.27182))


def test_auto_says_which_engine_and_why(caplog, monkeypatch):
    function = graph.Library.function
    monkeypatch.setattr(graph.Library, "function", lambda *args: function(*args[:4], PLAIN))
    w, a = shared([3.0, 1.0]), shared(np.eye(2))
    library = graph.library_of(w)
    grows = step_of({w: T.concatenate([w, w])})
    with caplog.at_level(logging.INFO, "downhill"):
        for step in (step_of({w: w * w}), step_of({a: library.linalg.pinv(a)}), grows):
            program = Engine().compile(step, "a test")
            program.run(Batches([], None, ONCE, 1))
            assert program.engine == ("library" if step is grows else "native")
    for text in (
        "native engine, which covers",
        "calls the library for",
        "MatrixPinv",
        "changes the shape",
    ):
        assert text in caplog.text
    with pytest.raises(Unsupported, match="shape.*engine='auto'"):
        Engine("native").compile(grows, "a test").run(Batches([], None, ONCE, 1))


def test_a_deep_graph_needs_no_deep_recursion():
    x = y = T.dvector()
    expected = start = np.array([0.3, 1.0])
    for _ in range(400):
        y, expected = T.sin(y), np.sin(expected)
    np.testing.assert_allclose(natively([x], [y], [start])[0], expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda s, x: s.normal((2,), 0, -x) if THEANO else s.normal(0, -x, size=2),
        lambda s, x: s.binomial(n=1, p=x, size=(2,)),
        lambda s, x: s.uniform((2,), x, 0) if THEANO else s.uniform(x, 0, size=2),
    ],
)
def test_draws_refuse_impossible_parameters(draw):
    x = T.dscalar()
    with pytest.raises(ValueError, match="can't draw"):
        natively([x], [draw(stream(), x)], [np.array(1.5)])


def test_a_tiny_probability_is_not_rounded_up():
    hits = stream().binomial(n=1, p=1e-12, size=(2**20,)).sum()
    step = step_of({shared(0.0): hits}, output=hits)
    step.updates.update(step.library.implicit_updates([hits]))
    assert not run(step, [], steps=128).any()  # at 2 ** -24 there would be 8


def test_code_is_freed_with_its_program(monkeypatch):
    monkeypatch.setattr(compiler, "_SPARE_UNITS", 1)
    x, counts = T.dvector(), []
    for size in range(1000, 1005):
        natively([x], [x + 1], [np.ones(size)])
        gc.collect()
        counts.append(len(compiler.compiler()._units))
    assert counts[-1] <= counts[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles():
    def compile_for(*sizes):
        x = T.dvector()
        for size in sizes:
            natively([x], [T.tanh(x)], [np.ones(size)])

    compile_for(2000)
    thread = threading.Thread(target=compile_for, args=range(2001, 2016))
    thread.start()
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=compile_for, args=[99], daemon=True) for _ in range(3)]
    for child in children:
        thread.join(0.03)
        child.start()
    for job in (thread, *children):
        job.join(30)
    assert [child.exitcode for child in children] == [0, 0, 0]
