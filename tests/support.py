"""One spelling for both graph libraries, whichever is installed, and small shared models."""

import importlib.util
import warnings
from contextlib import contextmanager

import numpy as np

import downhill

THEANO = importlib.util.find_spec("pytensor") is None

if THEANO:
    import theano as lib
    import theano.tensor as T
    from theano.tensor.nnet import logsoftmax as log_softmax
    from theano.tensor.nnet import sigmoid, softmax, softplus
    from theano.tensor.shared_randomstreams import RandomStreams as _Stream
else:
    import pytensor as lib
    import pytensor.tensor as T
    from pytensor.tensor import sigmoid, softplus
    from pytensor.tensor.random.utils import RandomStream as _Stream

    def softmax(x):
        return T.special.softmax(x, axis=-1)

    def log_softmax(x):
        return T.special.log_softmax(x, axis=-1)


__all__ = ["T", "lib", "log_softmax", "sigmoid", "softmax", "softplus"]

#: Runs a graph as written, in Python: no compiler, so no wait.
PLAIN = lib.compile.mode.Mode(linker="py", optimizer=None)
ENGINES = {"library": {"mode": PLAIN}, "native": {"engine": "native"}}


def shared(value, name=None, dtype="float64"):
    return lib.shared(np.array(value, dtype), name=name)


def function(inputs, outputs, updates=()):
    return lib.function(inputs, outputs, updates=updates, mode=PLAIN, on_unused_input="ignore")


@contextmanager
def old_style():
    """Around spellings that users' programs are full of, and that PyTensor now deprecates."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


@old_style()
def stream(seed=0):
    """A random stream whose generators carry default updates."""
    draws = _Stream(seed)
    draws.gen = old_style()(draws.gen)
    return draws


def generator(seed=0):
    """PyTensor's, with no default update."""
    return lib.shared(np.random.default_rng(seed))


@old_style()
def normal(rng, size=None):
    """The generator's next state, and the draws."""
    return T.random.normal(size=size, rng=rng).owner.outputs


def dropout(x, keep=0.5, seed=0):
    mask = stream(seed).binomial(n=1, p=keep, size=x.shape)
    return x * T.cast(mask, x.dtype) / np.array(keep, x.dtype)


def train(loss, *data, **options):
    """`downhill.minimize`, silent, with SGD unless `options` say otherwise."""
    return downhill.minimize(loss, *data, **{"algo": "sgd", "progress": False, **options})


def build(loss, algo="sgd", **options):
    """`downhill.build`, silent."""
    return downhill.build(algo, loss, **{"progress": False, **options})


def path(optimizer, param, *data, **options):
    """The value of `param` after each epoch."""
    return np.array([param.get_value() for _ in optimizer.iterate(*data, **options)])


@old_style()
def scan(step, sequences, initial=None):
    """The outputs of a loop whose body needs no compiler. Its updates are dropped."""
    return lib.scan(step, sequences, initial, mode=PLAIN if THEANO else "FAST_COMPILE")[0]


def mend_theanos_convolution(monkeypatch):
    """Its Python implementation looks for SciPy's code under names that are gone."""
    from scipy import signal
    from theano.tensor.nnet import abstract_conv, conv

    standins = {
        "imported_scipy_signal": True,
        "convolve": signal.convolve,
        "_valfrommode": str,
        "_bvalfromboundary": str,
        "_convolve2d": lambda x, w, flip, mode, *_: signal.convolve2d(x, w, mode),
    }
    for module in (abstract_conv, conv):
        for name, value in standins.items():
            monkeypatch.setattr(module, name, value, raising=False)


def cross_entropy(logits, labels):
    return -log_softmax(logits)[T.arange(labels.shape[0]), labels].mean()


def bowl(start=(5.0,)):
    """The parameter w and the loss sum(w²)."""
    w = shared(start, "w")
    return w, (w * w).sum()


def regression(rows=100, seed=0):
    """A parameter, the squared error of a linear model of inputs x and y, and data for them."""
    X = np.random.RandomState(seed).randn(rows, 3)
    x, y, w = T.dmatrix("x"), T.dvector("y"), shared(np.zeros(3), "w")
    return w, ((T.dot(x, w) - y) ** 2).mean(), [X, X @ [1.0, -2.0, 3.0]]
