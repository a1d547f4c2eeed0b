"""The models. Each loss is written once, for any array module ``m``."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SMALL = np.float32(1e-5)


class Indices(NamedTuple):
    """An input of integers below `limit`. A plain tuple is the shape of a row of floats."""

    limit: int
    shape: tuple[int, ...] = ()


class Model(NamedTuple):
    """`loss` takes the module, the parameters and a batch."""

    loss: Callable
    batch: int
    params: list[tuple[int, ...]]
    inputs: list

    def arrays(self, steps: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The first parameters, and the data of an epoch."""
        rng, rows = np.random.default_rng(0), steps * self.batch

        def column(kind):
            if isinstance(kind, Indices):
                return rng.integers(kind.limit, size=(rows, *kind.shape), dtype="int32")
            return rng.standard_normal((rows, *kind), "float32")

        params = [rng.standard_normal(s, "float32") * s[0] ** -0.5 for s in self.params]
        return params, list(map(column, self.inputs))


MODELS: dict[str, Model] = {}


def model(batch: int, params: list, inputs: list) -> Callable:
    return lambda loss: MODELS.setdefault(loss.__name__, Model(loss, batch, params, inputs))


def _cross_entropy(m, logits, y):
    return -m.log_softmax(logits, axis=-1)[m.arange(y.shape[0]), y].mean()


def _normalized(m, h, axis):
    centred = h - h.mean(axis=axis, keepdims=True)
    return centred / m.sqrt((centred * centred).mean(axis=axis, keepdims=True) + SMALL)


@model(64, [(500,), (1,)], [(500,), ()])
def linear(m, p, x, y):
    return ((x @ p[0] + p[1][0] - y) ** 2).mean()


@model(1024, [(200,)], [(200,), ()])
def logistic(m, p, x, y):
    return m.softplus(-y * (x @ p[0])).mean()


@model(512, [(30,), (1,)], [(30,), Indices(9)])
def counts(m, p, x, y):
    """Negative binomial regression."""
    mean, k, y = m.exp(x @ p[0]), m.exp(p[1][0]), y.astype("float32")
    return (m.gammaln(k) - m.gammaln(y + k) + (y + k) * m.log(mean + k) - y * m.log(mean)).mean()


@model(1000, [(3,)], [(), ()])
def power_law(m, p, x, y):
    return ((p[0][0] * (abs(x) + 1) ** p[0][1] + p[0][2] - y) ** 2).mean()


@model(20_000, [(100,), (2,)], [Indices(100), ()])
def hierarchical(m, p, group, y):
    return ((p[0][group] - y) ** 2).mean() * m.exp(p[1][0]) + ((p[0] - p[1][1]) ** 2).mean()


@model(256, [(20, 8), (20, 8), (20,)], [(8,)])
def mixture(m, p, x):
    distances = (((x[:, None] - p[0]) * m.exp(-p[1])) ** 2).sum(axis=2)
    logits = p[2] - distances / 2 - p[1].sum(axis=1)
    top = logits.max(axis=1, keepdims=True)
    return -(m.log(m.exp(logits - top).sum(axis=1)) + top[:, 0]).mean()


@model(500, [(500, 2)], [(500,)])
def distances(m, p, given):
    found = m.sqrt(((p[0][:, None] - p[0][None]) ** 2).sum(axis=2) + SMALL)
    return ((found - abs(given)) ** 2).mean()


@model(600, [(600, 20), (20, 400)], [(400,)])
def low_rank(m, p, x):
    return ((p[0] @ p[1] - x) ** 2).mean() + abs(p[0]).mean()


@model(128, [(100, 200), (200,), (200,), (200, 10)], [(100,), Indices(10)])
def batch_norm(m, p, x, y):
    return _cross_entropy(m, m.maximum(_normalized(m, x @ p[0], 0) * p[1] + p[2], 0) @ p[3], y)


@model(128, [(100, 200), (200,), (200,), (200, 10)], [(100,), Indices(10)])
def layer_norm_gelu(m, p, x, y):
    h = _normalized(m, x @ p[0], 1) * p[1] + p[2]
    return _cross_entropy(m, (h * (1 + m.erf(h))) @ p[3], y)


@model(16, [(64, 64), (64, 64), (64, 64), (64, 10)], [(32, 64), Indices(10)])
def attention(m, p, x, y):
    queries, keys, values = (x @ w for w in p[:3])
    weights = m.softmax(queries @ keys.swapaxes(1, 2) / 8, axis=-1)
    return _cross_entropy(m, _normalized(m, weights @ values + x, -1).mean(axis=1) @ p[3], y)


@model(100, [(784, 100), (100,), (784,)], [(784,)])
def tied_autoencoder(m, p, x):
    return ((m.sigmoid(m.sigmoid(x @ p[0] + p[1]) @ p[0].T + p[2]) - x) ** 2).mean()


@model(256, [(2, 64), (64, 64), (64,)], [(2,), ()])
def sine_network(m, p, x, y):
    return ((m.sin(m.sin(x @ p[0]) @ p[1]) @ p[2] - y) ** 2).mean()


@model(256, [(5000, 64), (5000, 64)], [Indices(5000), Indices(5000, (6,))])
def skip_gram(m, p, word, others):
    return m.softplus((p[0][word][:, None] * p[1][others]).sum(axis=2)).mean()


@model(64, [(2000, 50), (50, 5)], [Indices(2000, (40,)), Indices(5)])
def bag_of_words(m, p, words, y):
    return _cross_entropy(m, p[0][words].mean(axis=1) @ p[1], y)


@model(64, [(64, 10_000), (10_000,)], [(64,), Indices(10_000)])
def many_classes(m, p, x, y):
    return _cross_entropy(m, x @ p[0] + p[1], y)


@model(1, [(256, 256), (256, 10)], [(256,), Indices(10)])
def batch_of_one(m, p, x, y):
    return _cross_entropy(m, m.tanh(x @ p[0]) @ p[1], y)


@model(8192, [(16, 32), (32,), (32, 3)], [(16,), Indices(3)])
def large_batch(m, p, x, y):
    return _cross_entropy(m, m.tanh(x @ p[0] + p[1]) @ p[2], y)
