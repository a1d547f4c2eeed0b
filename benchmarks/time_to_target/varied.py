"""Varied problems for judging `algo='auto'`. Its settings were chosen without `HELD_OUT`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from sklearn import datasets

from .tasks import mnist, photograph


class Model(NamedTuple):
    """`epochs` is what Adam is given, and `twin` the loss without its noise.

    Unless it `validates`, it is judged on the training rows. On a few held-out rows, a linear
    model's lowest loss is luck.
    """

    loss: Any
    inputs: list
    arrays: list[np.ndarray]
    batch: int
    epochs: int
    twin: Any = None
    validates: bool = True


def weights(rng, *shape, scale=None, dtype="float32"):
    scale = shape[0] ** -0.5 if scale is None else scale
    return pytensor.shared(np.asarray(scale * rng.randn(*shape), dtype))


def dense(rng, x, *widths, activation=pt.tanh):
    for i, (fan_in, fan_out) in enumerate(zip(widths, widths[1:])):
        x = activation(x) if i else x
        x = x @ weights(rng, fan_in, fan_out) + weights(rng, fan_out, scale=0)
    return x


def linear(rng, x, width):
    return x @ weights(rng, width, scale=0, dtype=x.dtype) + weights(rng, scale=0, dtype=x.dtype)


def relu(x):
    return pt.maximum(x, 0)


def cross_entropy(logits, y):
    return -pt.special.log_softmax(logits, axis=1)[pt.arange(y.shape[0]), y].mean()


def normal(shape):
    generator = pytensor.shared(np.random.default_rng(0))
    return pt.random.normal(size=shape, rng=generator, return_next_rng=True)[1].astype("float32")


def on(*arrays):
    return [pt.tensor(dtype=a.dtype, shape=[None] * a.ndim) for a in arrays], list(arrays)


def digits():
    images, labels = datasets.load_digits(return_X_y=True)
    return (images / 16).astype("float32"), labels


def classifier(rng):
    (x, y), arrays = on(*mnist())
    return Model(cross_entropy(dense(rng, x, 784, 128, 64, 10), y), [x, y], arrays, 128, 30)


def autoencoder(rng):
    (x,), arrays = on(digits()[0])
    loss = ((dense(rng, x, 64, 64, 32, 8, 32, 64, 64) - x) ** 2).mean()
    return Model(loss, [x], arrays, 128, 700)


def factorization(rng):
    (row, column, value), arrays = on(*photograph())
    u, v = (weights(rng, length, 24, scale=0.1) for length in (427, 640))
    loss = (((u[row] * v[column]).sum(axis=1) - value) ** 2).mean()
    return Model(loss, [row, column, value], arrays, 1024, 40)


def softmax_regression(rng):
    (x, y), arrays = on(*digits())
    w = weights(rng, 64, 10, scale=0)
    loss = cross_entropy(x @ w + weights(rng, 10, scale=0), y) + 1e-4 * (w * w).sum()
    return Model(loss, [x, y], arrays, 32, 300, validates=False)


def raw_diabetes(rng):
    """A linear regression on columns in their own units."""
    (x, y), arrays = on(*datasets.load_diabetes(return_X_y=True, scaled=False))
    return Model(((linear(rng, x, 10) - y) ** 2).mean(), [x, y], arrays, 32, 1000, validates=False)


def poisson(rng):
    """Half the deviance, on columns whose sizes differ ten thousandfold."""
    sizes = np.logspace(-2, 2, 8)
    columns = (rng.randn(20_000, 8) + 1) * sizes
    counts = rng.poisson(np.exp(2 + columns @ (0.3 * rng.randn(8) / sizes)))
    (x, y), arrays = on(columns, counts.astype(float))
    rate = linear(rng, x, 8)
    loss = (pt.exp(rate) - y + y * (pt.log(y + 1e-9) - rate)).mean()
    return Model(loss, [x, y], arrays, 32, 100)


def network_regression(rng):
    columns, targets = datasets.make_friedman1(10_000, noise=0.5, random_state=0)
    (x, y), arrays = on(columns.astype("float32"), targets.astype("float32"))
    loss = ((dense(rng, x, 10, 64, 64, 1, activation=relu)[:, 0] - y) ** 2).mean()
    return Model(loss, [x, y], arrays, 32, 100)


def noisy_inputs(rng):
    (x, y), arrays = on(*digits())
    noise = 0.3 * normal(x.shape)
    noisy = x + noise
    loss = cross_entropy(dense(rng, noisy, 64, 200, 10, activation=relu), y)
    return Model(loss, [x, y], arrays, 32, 200, graph_replace(loss, {noise: 0 * x}))


def variational(rng):
    """The divergence of a Gaussian from one whose scales differ a hundredfold, from one draw."""
    sizes, centres = np.logspace(-1, 1, 30), 10 * rng.randn(30)
    mean, spread = weights(rng, 30, scale=0), weights(rng, 30, scale=0)
    draw = mean + pt.exp(spread) * normal((30,))
    entropy = (spread - np.log(sizes)).sum()
    loss = (((draw - centres) / sizes) ** 2).sum() / 2 - entropy
    exact = (((mean - centres) ** 2 + pt.exp(2 * spread)) / sizes**2).sum() / 2 - entropy
    return Model(loss, [], [], 0, 20_000, exact)


def raw_logistic(rng):
    (x, y), arrays = on(*datasets.load_breast_cancer(return_X_y=True))
    loss = pt.softplus((1 - 2 * y) * linear(rng, x, 30)).mean()
    return Model(loss, [x, y], arrays, 32, 1000, validates=False)


def prices(rng):
    """A quantile regression of targets in the hundreds of thousands."""
    columns = rng.lognormal(size=(20_000, 6))
    (x, y), arrays = on(columns, 2e5 + columns @ (3e4 * rng.randn(6)) + 2e4 * rng.randn(20_000))
    miss = y - linear(rng, x, 6)
    return Model(pt.maximum(0.9 * miss, -0.1 * miss).mean(), [x, y], arrays, 32, 100)


def deep_network(rng):
    columns, labels = datasets.make_classification(
        20_000, 30, n_informative=15, n_classes=5, n_clusters_per_class=4, random_state=0
    )
    (x, y), arrays = on(columns.astype("float32"), labels)
    logits = dense(rng, x, 30, *[96] * 5, 5, activation=relu)
    return Model(cross_entropy(logits, y), [x, y], arrays, 64, 40)


def ratings(rng):
    """A summed loss on a few entries of a table of low rank."""
    users, items = rng.randint(2000, size=200_000), rng.randint(500, size=200_000)
    truth = (rng.randn(2000, 5)[users] * rng.randn(500, 5)[items]).sum(axis=1) / 2
    stars = (3 + truth + 0.5 * rng.randn(len(truth))).astype("float32")
    (user, item, y), arrays = on(users, items, stars)
    u, v = (weights(rng, length, 8, scale=0.1) for length in (2000, 500))
    loss = (((u[user] * v[item]).sum(axis=1) + weights(rng, scale=0) - y) ** 2).sum()
    return Model(loss, [user, item, y], arrays, 256, 30)


def variational_autoencoder(rng):
    (x,), arrays = on(digits()[0])
    code = dense(rng, x, 64, 100, 16)
    mean, spread = code[:, :8], code[:, 8:]
    decoded = dense(rng, mean + pt.exp(spread) * normal(mean.shape), 8, 100, 64)
    divergence = (mean**2 + pt.exp(2 * spread) - 1) / 2 - spread
    loss = (((decoded - x) / 0.1) ** 2).sum(axis=1) / 2 + divergence.sum(axis=1)
    return Model(loss.mean(), [x], arrays, 32, 300)


def recurrent(rng):
    """A plain recurrent net that reads a digit row by row."""
    (x, y), arrays = on(*digits())
    hidden = weights(rng, 48, 48)
    rows = x.reshape((-1, 8, 8)).transpose(1, 0, 2) @ weights(rng, 8, 48)
    states = pytensor.scan(
        lambda row, h: pt.tanh(row + h @ hidden), rows, pt.zeros_like(rows[0]), return_updates=False
    )
    return Model(cross_entropy(dense(rng, states[-1], 48, 10), y), [x, y], arrays, 32, 100)


HELD_OUT = [raw_logistic, prices, deep_network, ratings, variational_autoencoder, recurrent]
MODELS = {
    model.__name__: model
    for model in (
        *(classifier, autoencoder, factorization, softmax_regression, raw_diabetes, poisson),
        *(network_regression, noisy_inputs, variational, *HELD_OUT),
    )
}
