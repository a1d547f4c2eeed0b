"""The real theanets, on top of this package."""

import logging
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import mend_theanos_convolution

import downhill

pytestmark = pytest.mark.filterwarnings("error:.*ignores the option")
X = np.random.RandomState(0).randn(96, 4)


@pytest.fixture
def theanets(monkeypatch):
    theano = pytest.importorskip("theano")
    monkeypatch.setitem(sys.modules, "climate", types.SimpleNamespace(get_logger=logging.getLogger))
    mend_theanos_convolution(monkeypatch)
    with theano.change_flags(cxx=""):  # what falls to the library engine then needs no compiler
        yield pytest.importorskip("theanets")


def test_a_classifier(theanets):
    labels = (X[:, 0] + X[:, 1] > 0).astype("int32")
    net = theanets.Classifier([4, 8, 2], rng=1)
    keywords = {"input_noise": 0.1, "weight_l2": 1e-4, "monitors": {"hid1:out": (0.1, 0.5)}}
    _, valid = net.train(
        [X, labels],
        algo="nag",
        learning_rate=0.1,
        momentum=0.9,
        batch_size=16,
        max_updates=15,
        monitor_gradients=True,
        **keywords,
    )
    assert net.score(X, labels) > 0.95
    assert {"loss", "err", "acc", "hid1:out<0.1", "grad(hid1.w)"} <= valid.keys()


def test_an_autoencoder(theanets):
    flat = X[:, :2] @ X[:2]
    net = theanets.Autoencoder([4, (2, "linear"), 4], rng=1)
    net.train([flat], algo="adam", learning_rate=0.05, max_updates=100, train_batches=3)
    assert ((net.predict(flat) - flat) ** 2).mean() < 0.01 * flat.var()


def test_a_recurrent_net(theanets):
    series = X.reshape(-1, 4, 1)
    delayed = np.concatenate([0 * series[:, :1], series[:, :-1]], axis=1)
    net = theanets.recurrent.Regressor([1, (4, "rnn", "linear"), 1], rng=1)
    net.train([series, delayed], algo="adam", learning_rate=0.05, max_updates=40)
    assert ((net.predict(series) - delayed) ** 2).mean() < 0.1 * delayed.var()


@pytest.mark.parametrize("decay", [0.5, {"weight": 0.5}])
def test_weight_decay_is_applied_once(theanets, decay):
    def weights(**regularizer):
        net = theanets.Regressor([4, 1], rng=1)
        net.train([X, X[:, :1]], algo="sgd", learning_rate=0.1, max_updates=3, **regularizer)
        return net.find("out", "w").get_value()

    assert_allclose(weights(weight_decay=decay), weights(weight_l2=0.5))


@pytest.mark.parametrize(
    "layer", [(6, "lstm"), (6, "gru"), {"form": "conv1", "size": 6, "filter_size": 1}]
)
def test_its_sequence_layers_train_natively(theanets, layer):
    series = X.reshape(-1, 4, 2)
    net = theanets.recurrent.Regressor([2, layer, 1], rng=1)
    result = downhill.minimize(
        net.loss(), [series, series[..., :1]], inputs=net.variables, batch_size=8, max_updates=200
    )
    assert result.engine == "native"
    assert ((net.predict(series) - series[..., :1]) ** 2).mean() == pytest.approx(result.best_loss)
    assert result.best_loss < 0.02


@pytest.mark.parametrize(
    "hidden",
    [
        {"form": "conv1", "size": 5, "filter_size": 3, "border_mode": "full"},
        {"form": "bidirectional", "size": 6, "worker": "mut1"},
    ],
    ids=lambda layer: layer["form"],
)
def test_with_dropout_it_predicts_as_the_library_does(theanets, hidden):
    """It has no batch normalization, pooling or attention."""
    series = X.reshape(-1, 4, 2)
    net = theanets.recurrent.Regressor([2, hidden, 1], rng=1)
    wanted = np.ones((len(series), 6 if hidden["form"] == "conv1" else 4, 1))
    noisy = net.loss(hidden_dropout=0.5)  # it scales rightly only at this rate
    options = {"inputs": net.variables, "batch_size": 8, "max_updates": 60, "rng": 0}
    result = downhill.minimize(noisy, [series, wanted], valid_loss=net.loss(), **options)
    outputs, _ = net.build_graph()
    assert result.engine == "native"
    assert result.best_loss < 0.05
    assert_allclose(result.optimizer.predict(outputs["out:out"], series), net.predict(series))
