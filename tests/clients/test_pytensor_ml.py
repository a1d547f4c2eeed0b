"""Networks from the real pytensor-ml, trained from nothing but the loss and the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from support import PLAIN, T, cross_entropy, lib

import downhill

layers = pytest.importorskip("pytensor_ml.layers")
IMAGES, LABELS = load_digits(n_class=4, return_X_y=True)
IMAGES = IMAGES.reshape(-1, 8, 8) / 16


def convolutional(x):
    x = layers.Conv2D(in_channels=1, out_channels=6, kernel_size=3)(x[..., None])
    x = layers.MaxPool2D()(T.maximum(layers.BatchNorm(n_in=6)(x), 0))
    return layers.Linear(n_in=54, n_out=4)(layers.Dropout(p=0.2, random_state=0)(layers.Flatten(x)))


def recurrent(x):
    return layers.Linear(n_in=12, n_out=4)(layers.LSTM(n_in=8, n_hidden=12)(x)[:, -1])


def transformer(x):
    x = layers.TransformerBlock(d_model=8, n_head=2, mlp_ratio=2, dropout=0.1)(x)
    return layers.Linear(n_in=64, n_out=4)(layers.Flatten(x))


@pytest.mark.parametrize("network", [convolutional, recurrent, transformer])
def test_it_trains_natively_and_predicts_as_the_library_does(network, capsys):
    from pytensor_ml.pytensorf import rewrite_for_prediction

    x, y = layers.Input("x", (None, 8, 8)), T.lvector("y")
    logits = network(x)
    order = np.argsort(LABELS)  # which only works if rows are dealt into new batches
    data = {x: IMAGES[order], y: LABELS[order]}
    result = downhill.minimize(cross_entropy(logits, y), data, batch_size=32, max_updates=15, rng=0)
    expected = lib.function([x], rewrite_for_prediction([logits]), mode=PLAIN)(IMAGES[:100])[0]
    assert result.engine == "native"
    assert "shuffle='rows'" in capsys.readouterr().err
    assert_allclose(result.optimizer.predict(logits, IMAGES)[:100], expected, atol=1e-9)
    assert (expected.argmax(axis=1) == LABELS[:100]).mean() > 0.95
