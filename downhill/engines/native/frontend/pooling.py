"""The pooling of Theano and of pytensor-ml."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor
from ..windows import Window, Windows, over_taps, patches, spread, table
from .context import Context, translates
from .convolution import ML_LAYERS, layer_windows
from .values import as_tensor


def _floats(*args: Any) -> list[Tensor]:
    if not all(x.size and x.dtype.kind == "f" for x in args):
        raise Unsupported("pooling of integers or of empty arrays")
    return list(map(as_tensor, args))


def _largest(x: Tensor, windows: Windows) -> Tensor:
    return over_taps("maximum", patches(x, windows, -np.inf), x.ndim)


def _sum(x: Tensor, windows: Windows) -> Tensor:
    return over_taps("add", patches(x, windows), x.ndim)


def _with_taps(x: Tensor, windows: Windows) -> Tensor:
    return t.transpose(x, [*range(x.ndim), *[None] * len(windows)])


def _shared_out(y: Tensor, windows: Windows, shape: t.Shape) -> Tensor:
    return spread(windows, shape, lambda at_window, _: at_window(y))


# pytensor-ml gives the gradient of a maximum to the first tap that has it.


@translates(ML_LAYERS + "PoolLayer")
def _ml_pool(context: Context, node: Any, x: Any) -> Tensor:
    (x,) = _floats(x)
    windows = layer_windows(node.op, x.shape[1:-1])
    if node.op.reduction == "max":
        return _largest(x, windows)
    return _sum(x, windows) / prod(node.op.kernel_size)


@translates(ML_LAYERS + "PoolLayerGrad")
def _ml_pool_gradient(context: Context, node: Any, *args: Any) -> Tensor:
    x, y = _floats(*args)
    y, taps = t.cast(y, node.outputs[0].dtype), node.op.kernel_size
    windows = layer_windows(node.op, x.shape[1:-1])
    if node.op.reduction != "max":
        return _shared_out(y / prod(taps), windows, x.shape)
    values, steps = patches(x, windows, -np.inf), t.row_major(taps)
    wins = t.equal(values, _with_taps(_largest(x, windows), windows)) | t.is_nan(values)
    numbers = t.cast(t.linear(dict(enumerate(steps, x.ndim)), values.shape), "int32")
    first = over_taps("minimum", t.where(wins, numbers, prod(taps)), x.ndim)

    def term(at_window: Callable, places: list[Tensor]) -> Tensor:
        number = sum(t.cast(tap, "int32") * step for tap, step in zip(places, steps))
        return t.where(t.equal(at_window(first), number), at_window(y), 0)

    return spread(windows, x.shape, term)


@translates(ML_LAYERS + "Im2Col")
def _ml_patches(context: Context, node: Any, x: Any) -> Tensor:
    (x,) = _floats(x)
    found = patches(x, layer_windows(node.op, x.shape[1:-1]))
    return t.transpose(found, [*range(x.ndim - 1), *range(x.ndim, found.ndim), x.ndim - 1])


@translates(ML_LAYERS + "Col2Im")
def _ml_from_patches(context: Context, node: Any, y: Any, *sizes: Any) -> Tensor:
    (y,), taps = _floats(y), range(len(sizes) + 1, 2 * len(sizes) + 1)
    shape = (y.shape[0], *map(context.known, sizes), y.shape[-1])
    windows = layer_windows(node.op, shape[1:-1])
    if y.shape[1:-1] != (*(w.number for w in windows.values()), *node.op.kernel_size):
        raise ValueError(f"patches of shape {y.shape} don't make an array of shape {shape}")
    return _shared_out(t.transpose(y, [*range(taps[0]), y.ndim - 1, *taps]), windows, shape)


# Theano gives it to all that have it.


def pooling_windows(context: Context, op: Any, x: Tensor, geometry: Sequence[Any]) -> Windows:
    windows = {}
    for axis, (taps, stride, margin) in enumerate(zip(*map(context.known, geometry)), -op.ndim):
        size = x.shape[axis]
        count = (size + 2 * margin - taps) // stride + 1
        if not op.ignore_border:  # the last window may stick out
            count = min((size - 1) // stride, max(0, (size - 1 - taps + stride) // stride)) + 1
        if count < 1 or margin >= taps or (margin and not op.ignore_border):
            raise Unsupported("pooling with empty windows")
        windows[axis + x.ndim] = Window(size, count, taps, stride, 1, margin, margin)
    return windows


def _averaged(y: Tensor, windows: Windows, mode: str) -> Tensor:
    """`y` divided by the number of elements that count in each window."""
    if mode == "sum":
        return y
    counts = np.ones((), y.dtype)
    for w in windows.values():
        starts = np.arange(w.number) * w.stride - w.before
        margin = w.before * (mode == "average_inc_pad")
        inside = np.minimum(starts + w.taps, w.size + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, inside.astype(y.dtype))
    return y / table(counts, y.ndim, *windows)


@translates("Pool")
def _theano_pool(context: Context, node: Any, x: Any, *geometry: Any) -> Tensor:
    (x,) = _floats(x)
    windows = pooling_windows(context, node.op, x, geometry)
    if node.op.mode == "max":
        return _largest(x, windows)
    return _averaged(_sum(x, windows), windows, node.op.mode)


@translates("AveragePoolGrad")
def _theano_average_gradient(context: Context, node: Any, x: Any, y: Any, *geometry: Any) -> Tensor:
    x, y = _floats(x, y)
    windows = pooling_windows(context, node.op, x, geometry)
    return _shared_out(_averaged(t.cast(y, x.dtype), windows, node.op.mode), windows, x.shape)


@translates("MaxPoolGrad")
def _theano_max_gradient(context: Context, node: Any, *args: Any) -> Tensor:
    x, largest, y = _floats(*args[:3])
    windows = pooling_windows(context, node.op, x, args[3:])

    def term(at_window: Callable, _: Any) -> Tensor:
        wins = t.equal(_with_taps(x, windows), at_window(largest))
        return t.where(wins, at_window(t.cast(y, x.dtype)), 0)

    return spread(windows, x.shape, term)


@translates("DownsampleFactorMaxGradGrad")
def _theano_max_second_gradient(context: Context, node: Any, *args: Any) -> Tensor:
    x, largest, slope = _floats(*args[:3])
    windows = pooling_windows(context, node.op, x, args[3:])
    wins = t.equal(patches(x, windows, -np.inf), _with_taps(largest, windows))
    return over_taps("add", t.where(wins, patches(t.cast(slope, x.dtype), windows), 0), x.ndim)
