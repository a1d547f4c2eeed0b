"""Shapes that depend on values, batches of many lengths, and operations that run in Python."""

import numpy as np
import pytest
from running import MODE, compare, function, loop, natively, with_gradients
from support import THEANO, T, cross_entropy, lib, shared, softmax, stream

from downhill import graph
from downhill.data.batches import ONCE, Batches
from downhill.engines import Step
from downhill.engines.native import NativeProgram

LIBRARY = graph.library_of(lib.shared(0.0))
Op = lib.Op if THEANO else lib.graph.op.Op
RNG = np.random.RandomState(0)


class Cube(Op):
    """A user's operation, with no word on its shape."""

    __props__ = ()
    itypes = otypes = [T.dvector]

    def perform(self, node, inputs, outputs):
        if (inputs[0] > 100).any():
            raise KeyError("too large")
        outputs[0][0] = inputs[0] ** 3

    def grad(self, inputs, slopes):
        return [3 * inputs[0] ** 2 * slopes[0]]

    if hasattr(Op, "pullback"):
        del grad

        def pullback(self, inputs, outputs, slopes):
            return [3 * inputs[0] ** 2 * slopes[0]]


class Positives(Op):
    __props__ = ()
    itypes = otypes = [T.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][inputs[0] > 0]


def assert_same_on_each(inputs, outputs, batches, calls=False):
    program, reference = (
        NativeProgram(Step(LIBRARY, inputs, [], arrays=outputs)),
        function(inputs, outputs),
    )
    for batch in batches:
        program.run(Batches(batch, None, ONCE, 1))
        for found, expected in zip(program.arrays, reference(*batch)):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert bool(program.calls) == calls


def test_a_users_operation():
    def build(x, w):
        inside = loop(lambda row, h: T.tanh(Cube()(h) + row), w, x)
        return [Cube()(T.dot(w, Cube()(x))), inside]

    compare(with_gradients(build), RNG.randn(3) / 2, RNG.randn(5, 3) / 2, calls=True)


def test_an_exception_reaches_the_user_with_the_state_untouched():
    w, count = shared([2.0]), shared(0.0)
    program = NativeProgram(Step(LIBRARY, [], [count], {count: count + 1, w: Cube()(w)}))
    with pytest.raises(KeyError, match="too large"):
        program.run(Batches([], None, np.zeros(5, np.int64), 1))
    assert (w.get_value(), count.get_value()) == (512, 2)


def test_so_does_one_in_a_loop_and_the_program_runs_again():
    w, x = shared([1.0]), T.dmatrix()
    last = loop(lambda row, h: Cube()(h) + row, x, w)[-1]
    program = NativeProgram(Step(LIBRARY, [x], [], {w: last}))
    with pytest.raises(KeyError, match="too large"):
        program.run(Batches([np.full((4, 1), 1.0)], None, ONCE, 1))
    assert w.get_value() == 1
    program.run(Batches([np.array([[1.0], [-7], [0], [2]])], None, ONCE, 1))
    assert w.get_value() == 3


def test_operations_of_the_librarys_with_no_translation():
    def build(a):
        vectors, values, _ = LIBRARY.linalg.svd(T.dot(a, a.T))
        return [values, abs(vectors), abs(T.cast(a, "complex128") * 1j + 1)]

    compare(build, RNG.randn(4, 4), calls=True)


def test_a_shape_that_changes_in_the_middle_of_a_run():
    x, total = T.dvector(), shared(0.0)
    kept = Positives()(x)
    loss = (kept * kept).mean() + (x * kept.sum()).max()
    program = NativeProgram(Step(LIBRARY, [x], [loss], {total: total + loss}))
    data = RNG.randn(12, 6) + 0.7
    rows = program.run(Batches([data.ravel()], [0], 6 * np.arange(12), 6))
    expected = list(map(function([x], loss), data))
    np.testing.assert_allclose(rows[:, 0], expected)
    np.testing.assert_allclose(total.get_value(), sum(expected))


def test_draws_from_other_distributions():
    draws = stream().poisson(lam=3.0, size=(4000,))
    program = NativeProgram(Step(LIBRARY, [], [draws.mean()], LIBRARY.implicit_updates([draws])))
    means = program.run(Batches([], None, np.zeros(3, np.int64), 1))
    assert len(np.unique(means)) == 3 and np.allclose(means, 3, atol=0.15)


def masks(x, y):
    keep = y > 0
    picked = x[keep] * y[keep][:, None]
    changed = T.set_subtensor(x[keep.nonzero()], T.sin(picked)) + T.inc_subtensor(x[x < 0.2], 1)
    return [picked, picked.mean(0), changed, x[x > 0].max(), y[keep.nonzero()][::-1][:2]]


def slices_by_value(x, y):
    n = T.cast(y > 0, "int64").sum()
    joined = T.concatenate([y[n:], y[:n][::2], y[:1]])
    return [T.dot(y[:n], x[:n]), x[n - 1 :, 1], joined, T.cumsum(y[-n:]), x[:n].T.flatten()]


@pytest.mark.parametrize("model", [masks, slices_by_value])
def test_shapes_that_depend_on_values_need_one_plan(model, plans):
    inputs = [T.dmatrix(), T.dvector()]
    batches = [[RNG.randn(9, 3), np.r_[1, RNG.randn(8)]] for _ in range(6)]
    assert_same_on_each(inputs, with_gradients(model)(*inputs), batches)
    assert len(plans) == 1


def test_a_mask_of_the_wrong_size_is_refused():
    x, y = T.dvector(), T.dvector()
    with pytest.raises(IndexError):
        natively([x, y], [x[y > 0].sum()], [np.ones(3), np.ones(4)])


def test_a_size_in_a_shared_variable_is_followed():
    n, x = lib.shared(3), T.dscalar()
    program = NativeProgram(Step(LIBRARY, [x], [(x * T.arange(n)).sum()]))
    for size in (3, 5, 2, 7, 4):
        n.set_value(size)
        assert program.run(Batches([np.array(2.0)], None, ONCE, 1)) == size * (size - 1)


def attention(x, w):
    length = x.shape[1]
    x = x + T.sin(T.arange(length) / 3.0)[:, None]
    scores = (T.dot(x, w).dimshuffle(0, 1, "x", 2) * x.dimshuffle(0, "x", 1, 2)).sum(3)
    causal = T.switch(T.tril(T.ones((length, length))), scores, -1e9)
    weights = softmax(causal.reshape((-1, length))).reshape(scores.shape)
    mixed = T.batched_dot(weights, x) if THEANO else weights @ x
    labels = x[:, 1:].reshape((-1, x.shape[2])).argmax(1)
    return [mixed.mean(1), cross_entropy(mixed[:, :-1].reshape((-1, x.shape[2])), labels), x.var(1)]


def recurrent(x, w):
    states = loop(lambda x, h: T.tanh(x + T.dot(h, w)), x.transpose(1, 0, 2), T.zeros_like(x[:, 0]))
    return [states[-1], states.max(0)]


def lagged(x, w):
    start = {"initial": x[0, :2], "taps": [-2, -1]}
    return loop(
        lambda x, a, b: (T.tanh(x + T.dot(a, w) - b), a.sum()),
        x[-1],
        [start, None],
        go_backwards=True,
    )


@pytest.mark.parametrize("model", [attention, recurrent, lagged])
def test_many_lengths_share_a_few_plans(model, plans):
    inputs, w = [T.dtensor3(), T.dmatrix()], RNG.randn(4, 4) / 2
    lengths = [5, 6, 7, 2, 32, 9, 3, 17, 31, 5]
    batches = [[RNG.randn(2 + n % 3, n, 4), w] for n in lengths]
    assert_same_on_each(inputs, with_gradients(model)(*inputs), batches)
    assert len(plans) == 4


@pytest.mark.parametrize(
    "of_row",
    [T.sort, lambda x: x[x > 0].sum(), lambda x: T.extra_ops.searchsorted(T.sort(x), x / 2) * x],
    ids=["sort", "mask", "search"],
)
def test_steps_that_do_not_run_look_nothing_up(of_row):
    x, rng = T.dmatrix(), np.random.RandomState(0)
    outputs = with_gradients(lambda x: loop(of_row, x))(x)
    assert_same_on_each([x], outputs, [[rng.randn(n, 9)] for n in (4, 1, 2, 9, 3)])


def test_a_loop_that_outgrows_its_room():
    x = T.dvector()
    steps = 1 + (x.shape[0] - 1) * (x.shape[0] - 2) * (32 - x.shape[0])
    states = loop(lambda h: T.sin(h + x.sum()), None, x[0], n_steps=steps)
    assert_same_on_each([x], [states], [[np.arange(1.0, n)] for n in (2, 3, 4, 21)])


def test_a_loop_that_only_the_library_can_run():
    x, shifts = T.dmatrix(), T.lvector()
    rolled = loop(lambda row, n: T.roll(row, n), [x, shifts])
    batches = [[np.arange(12.0).reshape(4, 3), np.roll([0, 1, 2, 1], i)] for i in range(3)]
    with lib.change_flags(cxx="") if THEANO else lib.config.change_flags(mode=MODE):
        assert_same_on_each([x, shifts], [rolled], batches, calls=True)


@pytest.mark.skipif(THEANO, reason="only PyTensor vectorizes graphs")
def test_vectorized_indexing():
    row, n, x, ends = T.dvector(), T.lscalar(), T.dmatrix(), T.lvector()
    last, total = lib.graph.vectorize_graph([row[n], row[:n].sum()], {row: x, n: ends})
    values = np.arange(12.0).reshape(3, 4)
    assert natively([x, ends], [last], [values, np.array([1, 2, 3])])[0].tolist() == [1, 6, 11]
    # The slices differ in length, which the library refuses and we once compiled for without end.
    with lib.config.change_flags(mode=MODE), pytest.raises(ValueError, match="shape|size"):
        natively([x, ends], [total], [values, np.array([2, 3, 1])], calls=None)


def test_an_empty_batch_in_a_loop():
    x, w = inputs = T.dmatrix(), T.dvector()
    start = {"initial": x[:2], "taps": [-2, -1]}
    states = loop(lambda row, a, b: row - w[0] * a - w[1] * b, x, start)
    outputs = [states, softmax(x[:1]), lib.grad(T.sin(states).sum(), w)]
    found = natively(inputs, outputs, [np.ones((5, 0)), np.ones(2)])
    assert [y.shape for y in found[:2]] == [(5, 0), (1, 0)] and found[2].tolist() == [0, 0]


def test_shared_data_of_many_sizes(plans):
    data, w = shared(np.ones(2)), shared(0.0)
    loss = ((data - w) ** 2).mean()
    program = NativeProgram(Step(LIBRARY, [], [loss], {w: w - lib.grad(loss, w) / 2}))
    for size in range(2, 20):
        data.set_value(RNG.randn(size))
        rows = program.run(Batches([], None, np.zeros(2, np.int64), 1))
        np.testing.assert_allclose(
            [rows[1, 0], w.get_value()], [data.get_value().var(), data.get_value().mean()]
        )
    assert len(plans) == 4


def test_what_cannot_be_padded_is_compiled_for_each_shape():
    x = T.dvector()
    assert_same_on_each([x], [T.sort(x)], [[RNG.randn(n)] for n in range(2, 8)])


def test_padded_batches_whose_lengths_disagree_are_refused():
    x, y = T.dvector(), T.dvector()
    program = NativeProgram(Step(LIBRARY, [x, y], [(x * y).sum()]))
    for n in range(2, 8):
        assert program.run(Batches([np.ones(n), np.ones(n)], None, ONCE, 1)) == n
    with pytest.raises(ValueError, match="don't match"):
        program.run(Batches([np.ones(9), np.ones(10)], None, ONCE, 1))
