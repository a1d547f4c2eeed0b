"""Networks from the real Lasagne, as far as its release works with Theano's last one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from support import T, function, lib, mend_theanos_convolution

import downhill

IMAGES, LABELS = load_digits(n_class=4, return_X_y=True)
IMAGES = IMAGES.reshape(-1, 8, 8) / 16


@pytest.fixture
def layers(monkeypatch):
    theano = pytest.importorskip("theano")
    from theano.tensor.signal import pool

    # Lasagne 0.1 knows pooling by an older name.
    monkeypatch.setattr(theano.tensor.signal, "downsample", pool, raising=False)
    monkeypatch.setattr(pool, "max_pool_2d", pool.pool_2d, raising=False)
    mend_theanos_convolution(monkeypatch)
    np.random.seed(0)
    with theano.change_flags(cxx=""):
        yield pytest.importorskip("lasagne").layers


def batch_norm(layers, x):
    """The release has no such layer, so its users wrote their own."""

    class BatchNorm(layers.Layer):
        def __init__(self, incoming):
            super().__init__(incoming)
            size = self.input_shape[1]
            self.gain, self.bias, self.mean, self.variance = (
                self.add_param(np.full(size, start), (size,), trainable=i < 2)
                for i, start in enumerate([1.0, 0.0, 0.0, 1.0])
            )

        def get_output_for(self, x, deterministic=False, **_):
            statistics = [self.mean, self.variance]
            if not deterministic:
                for i, seen in enumerate([x.mean((0, 2, 3)), x.var((0, 2, 3))]):
                    # A twin with the same storage has the update, so that only this graph makes it.
                    twin = lib.clone(statistics[i], share_inputs=False)
                    twin.default_update = 0.9 * twin + 0.1 * seen
                    statistics[i] = seen + 0 * twin
            mean, variance, gain, bias = (
                v.dimshuffle(0, "x", "x") for v in (*statistics, self.gain, self.bias)
            )
            return (x - mean) / T.sqrt(variance + 1e-4) * gain + bias

    return BatchNorm(x)


def attention(layers, x):
    class Attention(layers.Layer):
        """Two heads, whose queries, keys and values lie side by side."""

        def get_output_shape_for(self, shape):
            return (*shape[:2], 8)

        def get_output_for(self, x, **_):
            q, k, v = (
                part.reshape((-1, 8, 2, 4)).transpose(0, 2, 1, 3).reshape((-1, 8, 4))
                for part in (x[:, :, i : i + 8] for i in (0, 8, 16))
            )
            scores = T.batched_dot(q, k.transpose(0, 2, 1)) / 2
            weights = T.nnet.softmax(scores.reshape((-1, 8))).reshape(scores.shape)
            mixed = T.batched_dot(weights, v).reshape((-1, 2, 8, 4))
            return mixed.transpose(0, 2, 1, 3).reshape((-1, 8, 8))

    return Attention(at_each_position(layers, x, 24, nonlinearity=None))


def at_each_position(layers, x, size, **options):
    rows = layers.ReshapeLayer(x, (-1, x.output_shape[2]))
    return layers.ReshapeLayer(layers.DenseLayer(rows, size, **options), (-1, 8, size))


def transformer(layers, x):
    def layer_norm(x):
        return (x - x.mean(2, keepdims=True)) / T.sqrt(x.var(2, keepdims=True) + 1e-4)

    def added(x, change):
        total = layers.ElemwiseSumLayer([x, layers.DropoutLayer(change, 0.1)])
        return layers.NonlinearityLayer(total, layer_norm)

    x = added(x, attention(layers, x))
    return added(x, at_each_position(layers, at_each_position(layers, x, 16), 8, nonlinearity=None))


def convolutional(layers, x):
    x = layers.Conv2DLayer(layers.ReshapeLayer(x, (-1, 1, 8, 8)), 6, 3, nonlinearity=None)
    x = layers.NonlinearityLayer(batch_norm(layers, x))
    return layers.DropoutLayer(layers.MaxPool2DLayer(x, 2), 0.2)


def recurrent(layers, x):
    return layers.SliceLayer(layers.LSTMLayer(x, 12), -1, 1)


@pytest.mark.parametrize("network", [convolutional, recurrent, transformer])
def test_it_trains_natively_and_predicts_as_the_library_does(layers, network):
    first, y = layers.InputLayer((None, 8, 8)), T.lvector("y")
    last = layers.DenseLayer(network(layers, first), 4, nonlinearity=T.nnet.softmax)
    noisy, plain = (layers.get_output(last, deterministic=flag) for flag in (False, True))
    loss, twin = (T.nnet.categorical_crossentropy(p, y).mean() for p in (noisy, plain))
    options = {"batch_size": 32, "max_updates": 15, "rng": 0, "progress": False}
    result = downhill.minimize(loss, [IMAGES, LABELS], valid_loss=twin, **options)
    expected = function([first.input_var], plain)(IMAGES[:40])
    assert result.engine == "native"
    assert_allclose(result.optimizer.predict(plain, IMAGES)[:40], expected, atol=1e-9)
    assert (expected.argmax(axis=1) == LABELS[:40]).mean() > 0.9


def test_running_statistics_follow_the_batches(layers):
    first = layers.InputLayer((None, 2, 4, 8))
    norm, images = batch_norm(layers, first), IMAGES[:64].reshape(-1, 2, 4, 8)
    loss, twin = ((layers.get_output(norm, deterministic=d) ** 2).mean() for d in (False, True))
    options = {"batch_size": 64, "max_updates": 5, "restore_best": False, "progress": False}
    downhill.minimize(loss, [images], valid_loss=twin, algo="sgd", **options)
    left = 0.9**5
    assert_allclose(norm.mean.get_value(), (1 - left) * images.mean((0, 2, 3)))
    assert_allclose(norm.variance.get_value(), left + (1 - left) * images.var((0, 2, 3)))
