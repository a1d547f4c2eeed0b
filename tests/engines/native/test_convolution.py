"""Convolution and pooling with two orders of gradients, against the libraries and torch."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
from running import (
    MODE,
    TARGETS,
    aim_at,
    compare,
    in_odd_layout,
    loop,
    natively,
    variable_for,
    with_gradients,
)
from support import THEANO, T, lib, mend_theanos_convolution, old_style
from test_changing_shapes import assert_same_on_each

from downhill import graph
from downhill.engines.native.runtime import executable

CASES = range(int(os.environ.get("DOWNHILL_TEST_GRAPHS", 60)) // 5)
theano_only = pytest.mark.skipif(not THEANO, reason="Theano's operations")
pytensor_only = pytest.mark.skipif(THEANO, reason="PyTensor's operations")
needs_layers = pytest.mark.skipif(not find_spec("pytensor_ml"), reason="needs pytensor-ml")


@pytest.fixture(autouse=True)
def quick_reference(monkeypatch):
    """PyTensor would compile inner graphs."""
    if THEANO:
        mend_theanos_convolution(monkeypatch)
        yield
    else:
        with lib.config.change_flags(mode=MODE, cxx=""):
            yield


class Case:
    def __init__(self, seed, monkeypatch):
        aim_at(monkeypatch, TARGETS[seed % 4])
        self.rng = np.random.RandomState(seed)
        self.dtype, self.order = ("float32", 1) if seed % 3 else ("float64", 2)

    def pick(self, *options):
        return options[self.rng.randint(len(options))]

    def each(self, ndim, *options):
        return tuple(self.pick(*options) for _ in range(ndim))

    def floats(self, *shape, scale=1):
        return in_odd_layout((self.rng.randn(*shape) * scale).astype(self.dtype), self.rng)

    def weights(self, *shape):
        return self.floats(*shape, scale=np.prod(shape) ** -0.5)

    def with_ties(self, *shape):
        return np.round(self.floats(*shape, scale=2)) / 2

    def check(self, build, *arrays, order=None):
        with old_style():
            compare(with_gradients(build, order or self.order), *arrays)


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    return Case(request.param, monkeypatch)


@theano_only
def test_theanos_convolution(case):
    ndim, groups = case.pick(2, 2, 2, 3), case.pick(1, 1, 2, 3)
    channels, filters = case.pick(1, 2, 5), case.pick(1, 4, 19)
    uneven = ((2, 0), 1) if ndim == 2 else 1
    options = {
        "border_mode": case.pick("valid", "half", "full", uneven, 4),
        "subsample": case.each(ndim, 1, 1, 2, 3),
        "filter_dilation": case.each(ndim, 1, 1, 2),
        "filter_flip": case.pick(True, False),
        "num_groups": groups,
    }
    convolve = T.nnet.conv2d if ndim == 2 else T.nnet.conv3d
    x = case.floats(case.pick(1, 3), groups * channels, *case.each(ndim, 5, 6, 9))
    w = case.weights(groups * filters, channels, *case.each(ndim, 1, 2, 3))
    case.check(lambda x, w: convolve(x, w, **options), x, w)


@theano_only
def test_theanos_transposed_convolution():
    rng = np.random.RandomState(0)

    def build(y, w):
        shape = (None, 7, 10, 9)
        return T.nnet.conv2d_transpose(y, w, shape, border_mode="half", input_dilation=(2, 3))

    compare(with_gradients(build), rng.randn(2, 6, 5, 3), rng.randn(6, 7, 3, 5) / 9)


@theano_only
def test_theanos_older_convolution(case):
    x, w = case.floats(2, 3, *case.each(2, 6, 7)), case.weights(5, 3, *case.each(2, 1, 2, 3))
    mode, stride = case.pick(("valid", 1), ("full", 1), ("full", 2))

    def build(images, weights):
        return T.nnet.conv.conv2d(images, weights, x.shape, w.shape, mode, (stride, stride))

    case.check(build, x, w, order=1)


@theano_only
def test_theanos_pooling(case):
    from theano.tensor.signal.pool import pool_2d

    mode = case.pick("max", "max", "sum", "average_inc_pad", "average_exc_pad")
    whole = case.pick(True, False)
    # Theano's Python code is wrong for the gradients of other modes with padding.
    margins = case.each(2, 0, 1) if whole and mode in ("sum", "average_inc_pad") else (0, 0)
    options = case.each(2, 2, 3, 5), whole, case.pick(None, case.each(2, 1, 2, 4)), margins, mode
    x = case.with_ties(2, case.pick(1, 19), *case.each(2, 5, 8, 11))
    case.check(lambda x: pool_2d(x, *options), x)


@theano_only
@pytest.mark.parametrize("mode", ["max", "average_exc_pad"])
def test_padding_that_takes_no_part_in_pooling(mode):
    from theano.tensor.signal.pool import pool_2d

    data, x = np.random.RandomState(0).randn(5, 6) - 3, T.dmatrix()
    pooled = pool_2d(x, (3, 3), True, (2, 2), (1, 1), mode)
    values, slopes = natively([x], [pooled, lib.grad(pooled.sum(), x)], [data])
    expected = np.zeros_like(data)
    for i, j in np.ndindex(3, 3):
        window = np.s_[max(0, 2 * i - 1) : 2 * i + 2, max(0, 2 * j - 1) : 2 * j + 2]
        part = data[window]
        np.testing.assert_allclose(values[i, j], part.max() if mode == "max" else part.mean())
        expected[window] += part == part.max() if mode == "max" else 1 / part.size
    np.testing.assert_allclose(slopes, expected)


@pytensor_only
def test_pytensors_convolutions(case):
    from pytensor.tensor.signal import convolve1d, convolve2d

    ndim, mode = case.pick(1, 2), case.pick("valid", "full", "same")
    convolve = convolve1d if ndim == 1 else convolve2d
    x, w = case.floats(3, 4, *case.each(ndim, 6, 17)), case.weights(9, 4, *case.each(ndim, 1, 3, 4))
    build = case.pick(
        lambda x, w: convolve(x[:, None], w[None], mode=mode).sum(2),
        lambda x, w: convolve(x[:, None], w[None], mode=mode).sum(2),
        lambda x, w: convolve(x, w[0], mode=mode),
        lambda x, w: convolve(w[0, 0], x[0, 0], mode=mode),
    )
    case.check(build, x, w, order=1)


@needs_layers
def test_layers_of_convolution(case):
    from pytensor_ml import layers

    ndim, transposed = case.pick(1, 2, 2), case.pick(False, False, True)
    channels = case.pick(1, 3, 18)
    options = {"padding": case.pick("valid", "same", 2)}
    options["padding_mode"] = case.pick("constant", "constant", "reflect", "edge")
    layer = getattr(layers, f"Conv{'Transpose' * transposed}{ndim}D")(
        in_channels=channels,
        out_channels=case.pick(1, 5, 37, 70),
        kernel_size=case.each(ndim, 1, 2, 3),
        stride=case.each(ndim, 1, 1, 2, 3),
        dilation=case.each(ndim, 1, 1, 2),
        **({"padding": case.pick(0, 1)} if transposed else options),
    )

    def build(x, w, b):
        layer.W, layer.b = w, b
        return layer(x)

    x = case.floats(case.pick(1, 4), *case.each(ndim, 5, 8, 13), channels)
    case.check(build, x, *(case.weights(*p.get_value().shape) for p in (layer.W, layer.b)))


@needs_layers
def test_layers_of_pooling_padding_and_upsampling(case):
    from pytensor_ml import layers

    ndim = case.pick(1, 2, 2)
    pool = getattr(layers, f"{case.pick('Max', 'Max', 'Avg')}Pool{ndim}D")(
        kernel_size=case.each(ndim, 2, 3, 5),
        stride=case.pick(None, case.each(ndim, 1, 2, 4)),
        dilation=case.each(ndim, 1, 1, 2),
        padding=case.pick("valid", "same"),
    )
    kind = case.pick("Zero", "Reflection", "Replication")
    pad = getattr(layers, f"{kind}Pad{ndim}D")(padding=[(1, 2)] * ndim)
    mode = case.pick("nearest", "linear" if ndim == 1 else "bilinear")
    upsample = getattr(layers, f"Upsample{ndim}D")(scale_factor=2, mode=mode)
    x = case.with_ties(2, *case.each(ndim, 6, 8, 11), case.pick(1, 19))
    case.check(lambda x: upsample(pool(pad(x))), x)


def layer_of_the_library(x, w, stride=1):
    """Channels come second, and the weights are (filter, channel, *taps)."""
    if THEANO:
        return T.nnet.conv2d(x, w, subsample=(stride, stride), filter_flip=False)
    from pytensor.tensor.signal import convolve2d

    mixed = convolve2d(x[:, None], w[None, :, :, ::-1, ::-1], mode="valid").sum(2)
    return mixed[:, :, ::stride, ::stride]


@pytest.mark.parametrize("shape", [(9, 3, 30, 21), (3, 33, 14, 85), (2, 200, 17, 128)], ids=str)
def test_sizes_that_need_blocks_pieces_and_threads(shape, plans):
    """Against torch if it is there, and else against NumPy's windows."""
    batch, channels, size, filters = shape
    rng = np.random.RandomState(0)
    shapes = (batch, channels, size, size), (filters, channels, 3, 3)
    x, w, dy = (rng.randn(*s) for s in (*shapes, (batch, filters, size - 2, size - 2)))
    if find_spec("torch"):
        import torch

        given = [torch.tensor(a, requires_grad=True) for a in (x, w)]
        y = torch.conv2d(*given)
        expected = [y.detach(), *torch.autograd.grad(y, given, torch.tensor(dy))]
    else:
        view = np.lib.stride_tricks.sliding_window_view
        around = view(np.pad(dy, [(0, 0), (0, 0), (2, 2), (2, 2)]), (3, 3), (2, 3))
        expected = [
            np.einsum("ncijab,kcab->nkij", view(x, (3, 3), (2, 3)), w, optimize=True),
            np.einsum("nkijab,kcab->ncij", around, w[:, :, ::-1, ::-1], optimize=True),
            np.einsum("ncijab,nkij->kcab", view(x, (3, 3), (2, 3)), dy, optimize=True),
        ]
    arrays = [a.astype("float32") for a in (x, w, dy)]
    inputs = list(map(variable_for, arrays))
    y = layer_of_the_library(*inputs[:2])
    found = natively(inputs, [y, *lib.grad((y * inputs[2]).sum(), inputs[:2])], arrays)
    for ours, theirs in zip(found, map(np.asarray, expected)):
        np.testing.assert_allclose(ours, theirs, atol=3e-5 * theirs.std())
    # No copy of all the windows, which would take nine times the input.
    assert str(plans[0]).count("contraction") == 3
    assert plans[0].size < 2 * sum(a.nbytes for a in arrays) + 2**20


def test_batch_normalization_needs_no_rewrites(monkeypatch):
    def build(x, gain):
        centred = x - x.mean((0, 1, 2))
        scaled = centred / T.sqrt((centred**2).mean((0, 1, 2)) + 1e-5) * gain
        return T.maximum(scaled + 0.1, 0)[:, ::2]

    monkeypatch.setattr(type(graph.library_of(T.dvector())), "simplify", None)
    rng = np.random.RandomState(0)
    compare(with_gradients(build), rng.randn(9, 20, 19, 37), rng.randn(37))


def test_threads_change_no_bit(monkeypatch, plans):
    rng = np.random.RandomState(0)
    arrays = [rng.randn(*shape).astype("float32") for shape in [(7, 9, 20, 20), (24, 9, 3, 3)]]
    inputs = list(map(variable_for, arrays))
    outputs, found = with_gradients(layer_of_the_library)(*inputs), []
    for threads in (1, 3, 4):
        monkeypatch.setattr(executable, "thread_count", lambda n=threads: n)
        found.append([x.tobytes() for x in natively(inputs, outputs, arrays)])
    assert found[0] == found[1] == found[2] and "in 4 parts" in str(plans[-1])


def test_a_convolution_in_a_loop():
    rng = np.random.RandomState(0)

    def build(frames, w):
        def step(x, h):
            return T.tanh(layer_of_the_library(x + h.mean(), w) + h)

        return loop(step, frames, T.zeros_like(frames[0, :, :, 2:, 2:]))

    compare(with_gradients(build), rng.randn(3, 2, 5, 7, 8), rng.randn(5, 5, 3, 3) / 9)


@pytest.mark.skipif(not (THEANO or find_spec("pytensor_ml")), reason="needs pytensor-ml")
@pytest.mark.parametrize("mode", ["max", "mean"])
def test_images_of_many_sizes_share_a_few_plans(mode, plans):
    def layers(x, w):
        if THEANO:
            from theano.tensor.signal.pool import pool_2d

            x, kind = x.transpose(0, 3, 1, 2), "max" if mode == "max" else "average_inc_pad"
            y = T.nnet.conv2d(x, w.transpose(3, 2, 0, 1), border_mode=(2, 1), subsample=(2, 1))
            return pool_2d(y, (2, 3), True, (2, 2), (0, 1) if kind != "max" else (0, 0), kind)
        from pytensor_ml.layers.conv import ConvLayer, PoolLayer

        y = ConvLayer((3, 3), (2, 1), (1, 1))(T.pad(x, [(0, 0), (2, 2), (1, 1), (0, 0)]), w)
        return PoolLayer((2, 3), (2, 2), (1, 1), mode)(y)

    rng, inputs = np.random.RandomState(0), [T.dtensor4(), T.dtensor4()]
    w = rng.randn(3, 3, 2, 5) / 4
    batches = [[rng.randn(1 + n % 3, n, 3 + n % 5, 2), w] for n in (5, 6, 7, 2, 32, 9, 4, 17, 31)]
    assert_same_on_each(inputs, with_gradients(layers)(*inputs), batches)
    assert len(plans) == 4


def test_weights_for_other_channels_are_refused():
    arrays = [np.ones((2, 3, 5, 5)), np.ones((4, 2, 3, 3))]
    inputs = list(map(variable_for, arrays))
    with pytest.raises(ValueError, match=r"channels|shape"):
        natively(inputs, [layer_of_the_library(*inputs)], arrays)


@theano_only
def test_an_empty_batch():
    x, w = inputs = T.dtensor4(), T.dtensor4()
    y = T.nnet.conv2d(x, w, subsample=(2, 1))
    arrays = [np.ones((0, 2, 5, 5)), np.ones((3, 2, 3, 3))]
    found = natively(inputs, [y, *lib.grad(T.sin(y).sum(), inputs)], arrays)
    assert [z.shape for z in found] == [(0, 3, 2, 3), (0, 2, 5, 5), (3, 2, 3, 3)]
    assert not found[2].any()
