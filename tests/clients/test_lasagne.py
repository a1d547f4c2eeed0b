"""Networks from the real Lasagne, as far as its release works with Theano's last one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from support import T, function, mend_theanos_convolution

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


def convolutional(layers, x):
    x = layers.Conv2DLayer(layers.ReshapeLayer(x, (-1, 1, 8, 8)), 6, 3)
    return layers.DropoutLayer(layers.MaxPool2DLayer(x, 2), 0.2)


def recurrent(layers, x):
    return layers.SliceLayer(layers.LSTMLayer(x, 12), -1, 1)


@pytest.mark.parametrize("network", [convolutional, recurrent])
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
