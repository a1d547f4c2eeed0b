"""The models. Each loss is written once, for any module ``m`` of `modules`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..workloads import Workload


class Model(NamedTuple):
    """`arrays` takes a generator, a number of rows and the sizes, and gives parameters and data."""

    loss: Callable
    arrays: Callable

    def start(self, work: Workload, m) -> tuple[list[np.ndarray], list[np.ndarray]]:
        params, data = self.arrays(np.random.default_rng(0), work.steps * work.batch, *work.sizes)
        typed = [
            [x.astype(work.dtype) if x.dtype.kind == "f" else x for x in xs]
            for xs in (params, data)
        ]
        if m.space == (2, 3):
            for xs, order in zip(typed, [(3, 2, 0, 1), (0, 3, 1, 2)]):
                xs[:] = [x.transpose(order).copy() if x.ndim == 4 else x for x in xs]
        return typed[0], typed[1]


MODELS: dict[str, Model] = {}


def model(arrays: Callable) -> Callable:
    return lambda loss: MODELS.setdefault(loss.__name__, Model(loss, arrays)).loss


def _weights(rng, *shape):
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))


def cross_entropy(m, logits, y):
    return -m.log_softmax(logits)[m.arange(y.shape[0]), y].mean()


def _recurrent(gates: int) -> Callable:
    def arrays(rng, rows, length, features, units):
        shapes = (features, gates * units), (units, gates * units), (units, 10)
        params = [*(_weights(rng, *shape) for shape in shapes), np.zeros(gates * units)]
        return params, [rng.standard_normal((rows, length, features)), rng.integers(10, size=rows)]

    return arrays


@model(_recurrent(4))
def lstm(m, sizes, p, x, y):
    (w, u, out, b), n = p, sizes[-1]

    def step(x, h, c):
        z = x + h @ u
        i, f, g, o = (z[:, k * n : (k + 1) * n] for k in range(4))
        c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
        return m.sigmoid(o) * m.tanh(c), c

    if hasattr(m, "fused_lstm"):
        return cross_entropy(m, m.fused_lstm(x, w, u, b) @ out, y)
    zeros = m.zeros((x.shape[0], n), x)
    h, _ = m.fold(step, m.dot(x.swapaxes(0, 1), w) + b, [zeros, zeros])
    return cross_entropy(m, h @ out, y)


@model(_recurrent(3))
def gru(m, sizes, p, x, y):
    (w, u, out, b), n = p, sizes[-1]

    def step(x, h):
        z = h @ u
        gates = m.sigmoid(x[:, : 2 * n] + z[:, : 2 * n])
        new = m.tanh(x[:, 2 * n :] + gates[:, :n] * z[:, 2 * n :])
        return [new + gates[:, n:] * (h - new)]

    (h,) = m.fold(step, m.dot(x.swapaxes(0, 1), w) + b, [m.zeros((x.shape[0], n), x)])
    return cross_entropy(m, h @ out, y)


def _state_space(rng, rows, length, states, observed):
    params = [_weights(rng, states, states) / 2, _weights(rng, observed, states)]
    params += [np.zeros(states), np.zeros(observed)]
    return params, [rng.standard_normal((rows, length, observed))]


@model(_state_space)
def kalman(m, sizes, p, series):
    (a, c, q, r), (length, states, observed) = p, sizes
    noise, error = m.eye(states, a) * m.exp(q), m.eye(observed, a) * m.exp(r)

    def step(y, mean, variance, loss):
        mean, variance = a @ mean, a @ variance @ a.T + noise
        factor = m.cholesky(c @ variance @ c.T + error)
        surprise, gain = (m.solve_lower(factor, b) for b in (y - c @ mean, c @ variance))
        loss = loss + (surprise * surprise).sum() / 2 + m.log(factor.diagonal()).sum()
        return mean + gain.T @ surprise, variance - gain.T @ gain, loss

    return m.fold(step, series[0], [m.zeros((states,), a), noise, m.zeros((), a)])[2] / length


def _markov(rng, rows, length, states):
    params = [_weights(rng, states, states), rng.standard_normal(states), np.zeros(states)]
    return params, [rng.standard_normal((rows, length))]


@model(_markov)
def hmm(m, sizes, p, series):
    transitions, (length, states) = m.log_softmax(p[0]), sizes

    def step(y, belief):
        emission = -(((y - p[1]) * m.exp(-p[2])) ** 2) / 2 - p[2]
        return [m.logsumexp(belief[:, None] + transitions) + emission]

    return -m.logsumexp(m.fold(step, series[0], [m.zeros((states,), p[0])])[0]) / length


def _points(rng, rows, features):
    x = rng.standard_normal((rows, features))
    return [np.zeros(features), np.zeros(2)], [x, np.sin(x.sum(1)) + rng.standard_normal(rows) / 5]


@model(_points)
def gaussian_process(m, sizes, p, x, y):
    x = x * m.exp(p[0])
    lengths = (x * x).sum(1)
    similarity = m.exp(p[1][0] + x @ x.T - lengths[:, None] / 2 - lengths / 2)
    factor = m.cholesky(similarity + m.eye(y.shape[0], x) * m.exp(p[1][1]))
    return (m.solve_lower(factor, y) ** 2 / 2 + m.log(factor.diagonal())).mean()


def _populations(rng, rows, length):
    return [np.array([1.0, 0.6, 0.9, 0.4])], [1 + rng.random((rows, length))]


@model(_populations)
def ode(m, sizes, p, series):
    """Lotka and Volterra's, by Euler's method."""
    a, b, c, d = (p[0][i] / 100 for i in range(4))

    def step(y, prey, hunters, loss):
        prey, hunters = prey + prey * (a - b * hunters), hunters + hunters * (d * prey - c)
        return prey, hunters, loss + (prey - y) ** 2

    zero = m.zeros((), series)
    return m.fold(step, series[0], [zero + 1, zero + 1, zero])[2] / sizes[0]


def _image_arrays(rng, rows, size, shapes):
    params = [x for shape in shapes for x in (_weights(rng, *shape), np.zeros(shape[-1]))]
    images = rng.standard_normal((rows, size, size, shapes[0][2]), "float32")
    return params, [images, rng.integers(10, size=rows)]


def _digits(rng, rows, size, taps, first, second):
    left = ((size - taps + 1) // 2 - taps + 1) // 2
    shapes = (taps, taps, 1, first), (taps, taps, first, second), (left * left * second, 10)
    return _image_arrays(rng, rows, size, shapes)


@model(_digits)
def small_cnn(m, sizes, p, x, y):
    for w, b in (p[:2], p[2:4]):
        x = m.max_pool(m.relu(m.convolve(x, w, b, 0)))
    return cross_entropy(m, m.flat(x) @ p[4] + p[5], y)


def _stages(rng, rows, size, *widths):
    shapes = [(3, 3, a, b) for a, b in zip((3, *widths), widths)]
    left = size >> (len(widths) // 2)
    return _image_arrays(rng, rows, size, [*shapes, (left * left * widths[-1], 10)])


@model(_stages)
def wide_cnn(m, sizes, p, x, y):
    """Pooling follows every second convolution."""
    for i in range(len(sizes) - 1):
        x = m.relu(m.convolve(x, *p[2 * i : 2 * i + 2], 1))
        x = m.max_pool(x) if i % 2 else x
    return cross_entropy(m, m.flat(x) @ p[-2] + p[-1], y)


def _blocks(rng, rows, size, *widths):
    shapes = [(3, 3, c, b) for a, b in zip((3, *widths), widths) for c in (a, b, b)]
    params, data = _image_arrays(rng, rows, size, [*shapes, (widths[-1], 10)])
    return [*params, *(np.ones(shape[-1]) for shape in shapes)], data


@model(_blocks)
def residual_net(m, sizes, p, x, y):
    """Each stage is a convolution, with a stride after the first, and a residual block."""
    count = 3 * (len(sizes) - 1)

    def layer(x, i, stride=1):
        return m.batch_norm(m.convolve(x, p[2 * i], None, 1, stride), p[i - count], p[2 * i + 1])

    for i in range(0, count, 3):
        x = m.relu(layer(x, i, 2 if i else 1))
        x = m.relu(x + layer(m.relu(layer(x, i + 1)), i + 2))
    return cross_entropy(m, x.mean(m.space) @ p[2 * count] + p[2 * count + 1], y)


def _tokens(rng, rows, length, width, heads):
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width), (width, 10)]
    params = [*(_weights(rng, *shape) for shape in shapes), np.zeros(4 * width)]
    params += [np.ones(width), np.zeros(width), np.ones(width), np.zeros(width)]
    return params, [rng.standard_normal((rows, length, width)), rng.integers(10, size=rows)]


@model(_tokens)
def transformer(m, sizes, p, x, y):
    length, width, heads = sizes
    h = m.layer_norm(x, *p[8:10])
    split = (m.dot(h, w).reshape((-1, length, heads, width // heads)) for w in p[:3])
    mixed = m.attend(*(z.swapaxes(1, 2) for z in split), (width // heads) ** -0.5)
    x = x + m.dot(mixed.swapaxes(1, 2).reshape((-1, length, width)), p[3])
    x = x + m.dot(m.relu(m.dot(m.layer_norm(x, *p[10:]), p[4]) + p[7]), p[5])
    return cross_entropy(m, x.mean(1) @ p[6], y)
