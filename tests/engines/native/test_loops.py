"""`scan` and `ifelse`, with first and second derivatives, against the library's own evaluation."""

import numpy as np
import pytest
from running import TARGETS, aim_at, compare, function, loop, natively, run, with_gradients
from support import PLAIN, THEANO, T, lib, old_style, shared, sigmoid, stream

from downhill import graph
from downhill.engines import Step

if THEANO:
    from theano.scan_module import until
else:
    from pytensor.scan.utils import until

LIBRARY = graph.library_of(lib.shared(0.0))


def normal(*shapes, dtype="float64"):
    rng = np.random.RandomState(0)
    return [np.asarray(rng.randn(*shape) / 2, dtype) for shape in shapes]


def plain(x, h, w):
    return loop(lambda x, h: T.tanh(x + T.dot(h, w)), x, h)


def backwards(x, h, w):
    return loop(lambda x, h: T.tanh(x + T.dot(h, w)), x, h, go_backwards=True)[-1]


def truncated(x, h, w):
    return loop(lambda x, h: T.tanh(x + T.dot(h, w)), x, h, truncate_gradient=3)


def several_taps(x, h, w):
    start = {"initial": T.stack([h, h * h, -h]), "taps": [-3, -1]}

    def step(a, b, old, new):
        return T.tanh(a - b * old + T.dot(new, w))

    return loop(step, {"input": x, "taps": [-1, 1]}, start)


def collected_and_summed(x, h, w):
    def step(x, h, total):
        h = T.sin(x + T.dot(h, w))
        return h, total + (h * h).sum(), T.dot(h, w.T) * x

    _, totals, rows = loop(step, x, [h, T.zeros((), x.dtype), None])
    return totals[-1], rows


def states_that_swap(x, h, w):
    first, second = loop(lambda x, a, b: (b, T.tanh(T.dot(a, w) + x)), x, [h, 2 * h])
    return first[-1] + second[-2]


def no_sequence(x, h, w):
    return loop(lambda h: T.tanh(T.dot(h, w)), None, h, n_steps=4) * x[:4]


def no_state(x, h, w):
    return loop(lambda x, i: T.dot(x * h, w) / (i + 1), [x, T.arange(100, dtype=x.dtype)])


def nested(x, h, w):
    def step(x, h):
        return loop(lambda z: T.tanh(T.dot(z, w) + x), None, h, n_steps=3)[-1]

    return loop(step, x, h)


def masked(x, h, w):
    keep = T.shape_padright(x.max(axis=-1) > 0.2)
    return loop(lambda x, keep, h: T.switch(keep, sigmoid(x + T.dot(h, w)), h), [x, keep], h)


def with_lookups(x, h, w):
    rows = T.cast(abs(x[..., 0]) * 50, "int64") % w.shape[0]
    return loop(lambda row, h: T.tanh(h * w[row] + 0.3), rows, h)


def stopping_early(x, h, w):
    def step(x, i, h):
        return T.tanh(x + T.dot(h, w)), until(i + h.sum() * 1e-3 > 2.5)

    states = loop(step, [x, T.arange(100)], h)
    return states, states.mean(), states[-1]


def with_a_branch(x, h, w):
    return loop(lambda x, h: LIBRARY.ifelse(x.sum() > 0, T.tanh(T.dot(h, w)), h * x), x, h)


LOOPS = [
    *(plain, backwards, truncated, several_taps, collected_and_summed, states_that_swap),
    *(no_sequence, no_state, nested, masked, with_lookups, stopping_early, with_a_branch),
]


@pytest.mark.parametrize("model", LOOPS)
@pytest.mark.parametrize("state", [(2,), (9, 21)])
def test_values_and_gradients(model, state, monkeypatch):
    aim_at(monkeypatch, TARGETS[LOOPS.index(model) % 4])
    compare(with_gradients(model), *normal((7, *state), state, state[-1:] * 2))


@pytest.mark.parametrize("model", [plain, several_taps, collected_and_summed])
def test_second_derivatives(model):
    compare(with_gradients(model, 2), *normal((6, 3, 5), (3, 5), (5, 5)))


def test_one_step_and_none():
    compare(with_gradients(plain), *normal((1, 3), (3,), (3, 3)))
    x, h = T.dmatrix(), T.dvector()
    (found,) = natively([x, h], [loop(lambda x, h: x + h, x, h)], [np.ones((0, 3)), np.ones(3)])
    assert found.shape == (0, 3)


def lstm(x, w, u, b):
    n = u.shape[0]

    def step(x, h, c):
        z = T.dot(x, w) + T.dot(h, u) + b
        i, f, o = (sigmoid(z[:, k * n : (k + 1) * n]) for k in range(3))
        c = f * c + i * T.tanh(z[:, 3 * n :])
        return o * T.tanh(c), c

    zeros = T.zeros((x.shape[1], n), x.dtype)
    return loop(step, x, [zeros, zeros])[0]


def gru(x, w, u, b):
    n = u.shape[0]

    def step(x, h):
        z = T.dot(h, u)
        gates = sigmoid(x[:, : 2 * n] + z[:, : 2 * n])
        new = T.tanh(x[:, 2 * n :] + gates[:, :n] * z[:, 2 * n :])
        return new + gates[:, n:] * (h - new)

    return loop(step, T.dot(x, w) + b, T.zeros((x.shape[1], n), x.dtype))


@pytest.mark.parametrize("cell, gates, most_kernels", [(lstm, 4, 6), (gru, 3, 9)])
def test_wide_gates_share_a_few_kernels(cell, gates, most_kernels, plans):
    x, w, u, b = normal((4, 6, 7), (7, 35 * gates), (35, 35 * gates), (35 * gates,))
    compare(with_gradients(cell), x, w, u / 3, b)
    assert (
        sum(line.startswith(("  loop", "  product")) for line in plans[-1].lines()) <= most_kernels
    )


def test_only_the_recurrent_products_stay_in_the_loops(plans):
    arrays = normal((5, 13, 7), (7, 76), (19, 76), (76,), dtype="float32")
    compare(with_gradients(lstm), *arrays)
    inside = [line for line in plans[-1].lines() if line.startswith("  product")]
    assert len(inside) == 2


def test_a_loop_of_scalars_is_one_kernel(plans):
    def orbit(start, rate):
        return loop(
            lambda a, b: (a + rate * b, b - rate * a * b),
            None,
            [start[0, 0], start[1, 0]],
            n_steps=50,
        )

    compare(with_gradients(orbit), np.ones((2, 1)), np.array(0.02))
    assert "repeat" not in str(plans[-1]) and str(plans[-1]).count("whole loop") == 2


def test_memory_is_that_of_the_states(plans):
    x, h, w = normal((10_000, 100), (100,), (100, 100), dtype="float32")
    inputs = T.fmatrix(), T.fvector(), T.fmatrix()
    natively(inputs, [lib.grad(plain(*inputs).sum(), inputs[2])], [x, h, w / 10])
    assert plans[-1].size < 6 * x.nbytes


def test_arrays_that_are_alive_together_never_overlap(plans):
    compare(with_gradients(nested), *normal((4, 9, 21), (9, 21), (21, 21)))
    plan = plans[-1]
    uses = {
        cell: [i for i, e in enumerate(plan.entries) if cell in e.cells] for cell in plan.offsets
    }
    loops = [
        (i + e.distance, i) for i, e in enumerate(plan.entries) if getattr(e, "distance", 0) < 0
    ]
    lives = {}
    for cell, (first, *_, last) in ((cell, [used[0], *used]) for cell, used in uses.items()):
        lives[cell] = first, max([last, *(end for start, end in loops if first < start <= last)])
    for a, (first, last) in lives.items():
        for b, (other_first, other_last) in lives.items():
            if a is not b and first <= other_last and other_first <= last:
                start, other = plan.offsets[a], plan.offsets[b]
                assert start + a.size <= other or other + b.size <= start


def test_an_index_out_of_range_in_a_loop_changes_nothing():
    w, rows = shared([1.0, 2.0]), T.lvector()
    total = loop(lambda row, total: total * w[row], rows, T.ones((), "float64"))[-1]
    with pytest.raises(IndexError):
        run(Step(LIBRARY, [rows], [total], {w: w + total}), [np.array([0, 2, 1])])
    assert w.get_value().tolist() == [1, 2]


def test_updates_inside_a_loop():
    total, x = shared([1.0, 2.0]), T.dmatrix()
    with old_style():
        _, updates = lib.scan(lambda row: {total: total * row + 1}, x, mode=PLAIN)
    run(Step(LIBRARY, [x], [], dict(updates)), [np.full((3, 2), 2.0)])
    assert total.get_value().tolist() == [15, 23]


def mrg():
    from theano.sandbox.rng_mrg import MRG_RandomStreams

    return MRG_RandomStreams(1)


@pytest.mark.parametrize("source", [stream, *[mrg] * THEANO])
def test_draws_differ_at_every_step_of_a_loop(source):
    draws, kept = source(), [shared(np.zeros((40, 50))) for _ in range(2)]
    noise = loop(lambda: draws.uniform(size=(50,)), n_steps=40)
    updates = {kept[0]: kept[1], kept[1]: LIBRARY.conform(noise, kept[1])}
    run(Step(LIBRARY, [], [], {**updates, **LIBRARY.implicit_updates([noise])}), [], steps=2)
    values = np.array([x.get_value() for x in kept])
    assert len(np.unique(values)) > 3990 and abs(values.mean() - 0.5) < 0.02


@pytest.mark.skipif(not THEANO, reason="only MRG streams have a gradient through a loop")
def test_the_gradient_sees_the_draws_of_the_forward_pass():
    draws, w = mrg(), T.dvector()
    noise = loop(lambda: w * draws.uniform(size=(3,)), n_steps=5)
    values, gradient = natively([w], [noise, lib.grad(noise.sum(), w)], [np.ones(3)])
    np.testing.assert_allclose(gradient, values.sum(0), rtol=1e-6)


@pytest.mark.parametrize("size", [3, 7])
def test_a_branch_that_is_not_taken_cannot_fail(size):
    x, i = T.dvector(), T.lscalar()
    outputs = [LIBRARY.ifelse(x.shape[0] > 6, x[6], x[0]), LIBRARY.ifelse(i < x.size, x[i], -x[1])]
    outputs += [LIBRARY.ifelse(x[-1] > 5, x[6], x[0]), LIBRARY.ifelse(x[-1] > 5, x[1:], x[:1])]
    arrays = [np.arange(float(size)), np.array(5)]
    expected = [6, 5, 6, arrays[0][1:]] if size == 7 else [0, -1, 0, [0]]
    for found, value in zip(natively([x, i], outputs, arrays), expected):
        np.testing.assert_array_equal(found, value)


def test_a_number_of_steps_that_is_an_input():
    n, w = T.lscalar(), T.dscalar()
    powers = loop(lambda p: p * w, None, T.ones((), "float64"), n_steps=n)
    outputs = [powers[-1], lib.grad(powers[-1], w)]
    arrays = [np.array(5), np.array(2.0)]
    assert natively([n, w], outputs, arrays) == function([n, w], outputs)(*arrays) == [32, 80]
