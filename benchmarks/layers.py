"""Recurrent layers as their libraries build them, and batches of many lengths."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from . import harness
from .runners.interface import NEVER, confirm_native_engine, losses, require_native_engine

BATCH, LENGTH, FEATURES, UNITS, STEPS = 32, 40, 32, 64, 10
CELLS = ("RNN", "GRU", "LSTM")
LENGTHS, BATCHES = range(10, 210), 1000


def _pytensor_ml(cell: str):
    import pytensor
    from pytensor_ml import layers

    pytensor.config.floatX = "float32"
    x = pytensor.tensor.tensor("x", shape=(None, None, FEATURES))
    return x, getattr(layers, cell)(n_in=FEATURES, n_hidden=UNITS)(x)


def _lasagne(cell: str):
    import theano
    from theano.tensor import signal

    theano.config.floatX = "float32"
    signal.downsample = None  # Lasagne 0.1 imports it, for its pooling
    from lasagne import layers

    first = layers.InputLayer((None, None, FEATURES))
    layer = getattr(layers, "RecurrentLayer" if cell == "RNN" else f"{cell}Layer")(first, UNITS)
    return first.input_var, layers.get_output(layer)


def _theanets(cell: str):
    import theano

    theano.config.floatX = "float32"
    sys.modules.setdefault("climate", SimpleNamespace(get_logger=logging.getLogger))
    import theanets

    net = theanets.recurrent.Regressor([FEATURES, (UNITS, cell.lower()), 1], rng=1)
    return net.variables[0], net.build_graph()[0]["hid1:out"]


LIBRARIES = {
    "pytensor-ml": ("pytensor", _pytensor_ml),
    "Lasagne": ("theano", _lasagne),
    "theanets": ("theano", _theanets),
}


def _train(loss, data, **options) -> Iterator[float]:
    import downhill

    optimizer = downhill.build("adam", loss, progress=False, validate_every=NEVER)
    yield from losses(optimizer.iterate(downhill.Dataset(data, **options), learning_rate=1e-3))


def epochs_of_layer(library: str, cell: str) -> Iterator[float]:
    x, states = LIBRARIES[library][1](cell)
    data = np.random.default_rng(0).standard_normal((STEPS * BATCH, LENGTH, FEATURES), "float32")
    require_native_engine()
    loss = ((states[:, :-1, :FEATURES] - x[:, 1:]) ** 2).mean()
    return _train(loss, [data], batch_size=BATCH)


def time_layer(library: str, cell: str) -> dict:
    found = harness.measure(epochs_of_layer(library, cell), STEPS)
    confirm_native_engine()
    return found


def time_lengths(lengths: list[int]) -> float:
    """Seconds for an attention model to train on batches of these lengths, compiling included."""
    import pytensor
    import pytensor.tensor as pt

    rng = np.random.default_rng(0)
    batches = [[rng.standard_normal((16, n, 64), "float32")] for n in lengths]
    x, stream = pt.ftensor3(), iter(batches[i] for i in rng.integers(len(batches), size=10**5))
    weights = [pytensor.shared(rng.standard_normal((64, 64), "float32") / 8) for _ in range(3)]
    queries, keys, values = (x @ w for w in weights)
    loss = ((pt.special.softmax(queries @ keys.mT / 8, axis=-1) @ values - x) ** 2).mean()
    require_native_engine()
    start = time.perf_counter()
    next(_train(loss, lambda: next(stream), iteration_size=BATCHES))
    return time.perf_counter() - start


def main() -> None:
    args = harness.make_parser(__doc__, harness.INTERPRETERS[:2]).parse_args()
    print(f"{UNITS} units, {LENGTH} steps, batches of {BATCH}")
    rows = [["us a step (wait)", *CELLS]]
    for library, (needed, _) in LIBRARIES.items():
        python = harness.interpreter(args, needed)
        found = [harness.call(python, time_layer, library, cell) for cell in CELLS]
        rows.append([library, *(f"{x['us']:.0f} ({x['wait']:.1f} s)" for x in found)])
    harness.print_table(rows)
    python, middle = harness.interpreter(args, "pytensor"), LENGTHS[len(LENGTHS) // 2]
    one, many = (harness.call(python, time_lengths, list(x)) for x in ([middle], LENGTHS))
    print(
        f"{BATCHES} batches through attention: {one:.1f} s at one length, {many:.1f} s at "
        f"{len(LENGTHS)} lengths, which is {many / one:.1f}x (target: under 10x)"
    )


if __name__ == "__main__":
    main()
