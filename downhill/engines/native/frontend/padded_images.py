"""Layers of convolution and pooling, on batches of images or series whose sizes vary.

Each is the usual translation on the whole room, with zeros as the padding that it might meet.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor
from ..windows import Windows, resized, with_margins
from .context import Context, translates
from .convolution import ML_LAYERS, layer_windows, theano_windows
from .padding import PADDED, rooms_for, usual
from .pooling import pooling_windows
from .values import Padded, as_tensor, extents_of, filled, padded, sizes_of, unpadded


def _result_sizes(context: Context, x: Any, windows: Windows) -> list[Tensor]:
    sizes = sizes_of(x)
    if any(extent for axis, extent in enumerate(extents_of(x)) if axis and axis not in windows):
        raise Unsupported("a number of channels that varies")
    for axis, w in windows.items():
        spare = sizes[axis] + (w.before + w.after - w.dilation * (w.taps - 1) - 1)
        context.assume(spare >= 0)
        sizes[axis] = t.apply("quotient", spare, w.stride) + 1
    return sizes


def _forward(context: Context, node: Any, windows: Windows, x: Any, *rest: Any) -> Any:
    _require_exact(*rest)
    is_maximum = getattr(node.op, "mode", None) == "max"
    found = usual(context, node, filled(x, -np.inf if is_maximum else 0), *rest)
    return padded(
        found, (None if n.op == "fill" else n for n in _result_sizes(context, x, windows))
    )


def _as_result(context: Context, y: Any, x: Any, windows: Windows) -> Tensor:
    """`y`, which has a value for each window of `x`, in the room that those windows need."""
    wanted, shape = _result_sizes(context, x, windows), resized(unpadded(x), windows, "number")
    for axis, size in enumerate(sizes_of(y)):
        if axis == 0 or axis in windows:
            context.assume(t.equal(size, wanted[axis]))
        elif size.op != "fill":
            raise Unsupported("a number of channels that varies")
        else:
            shape[axis] = int(size.value)
    return with_margins(as_tensor(filled(y, 0)), [0] * len(shape), shape, 0)


def _require_exact(*weights: Any) -> None:
    if any(isinstance(x, Padded) for x in weights):
        raise Unsupported("weights whose shape varies")


@translates(f"{ML_LAYERS}ConvLayer {ML_LAYERS}PoolLayer", PADDED)
def _ml_layer(context: Context, node: Any, x: Any, *rest: Any) -> Any:
    return _forward(context, node, layer_windows(node.op, unpadded(x).shape[1:-1]), x, *rest)


@translates(f"{ML_LAYERS}ConvLayerGrad {ML_LAYERS}PoolLayerGrad", PADDED)
def _ml_gradients(context: Context, node: Any, x: Any, *rest: Any) -> list[Any]:
    *weights, y = rest
    _require_exact(*weights)
    y = _as_result(context, y, x, layer_windows(node.op, unpadded(x).shape[1:-1]))
    found = usual(context, node, filled(x, 0), *weights, y)
    first, *others = found if isinstance(found, list) else [found]
    is_for_input = getattr(node.op, "compute_dX", True)
    return [padded(first, extents_of(x)) if is_for_input else first, *others]


@translates("AbstractConv2d AbstractConv3d", PADDED)
def _theano_layer(context: Context, node: Any, x: Any, weights: Any) -> Any:
    windows = _after_channels(node.op, x, unpadded(weights).shape[2:])
    return _forward(context, node, windows, x, weights)


def _after_channels(op: Any, x: Any, taps: Sequence[int]) -> Windows:
    return {i + 1: w for i, w in theano_windows(op, unpadded(x).shape[2:], taps).items()}


@translates("AbstractConv2d_gradInputs AbstractConv3d_gradInputs", PADDED)
def _theano_for_inputs(context: Context, node: Any, weights: Any, y: Any, sizes: Any) -> Any:
    _require_exact(weights)
    rooms, extents = rooms_for(context, [sizes])
    shape, extents = (unpadded(y).shape[0], 1, *rooms), [extents_of(y)[0], None, *extents]
    x = padded(t.fill(0, bool, shape), extents)
    y = _as_result(context, y, x, _after_channels(node.op, x, weights.shape[2:]))
    return padded(usual(context, node, weights, y, np.array(rooms)), extents)


@translates("AbstractConv2d_gradWeights AbstractConv3d_gradWeights", PADDED)
def _theano_for_weights(context: Context, node: Any, x: Any, y: Any, taps: Any) -> Tensor:
    y = _as_result(context, y, x, _after_channels(node.op, x, context.known(taps)))
    return usual(context, node, filled(x, 0), y, taps)


def _pooling_windows(context: Context, op: Any, x: Any, geometry: Sequence[Any]) -> Windows:
    if not op.ignore_border or op.mode == "average_exc_pad" and any(context.known(geometry[2])):
        raise Unsupported("windows that are cut off where the size varies")
    return pooling_windows(context, op, unpadded(x), geometry)


@translates("Pool", PADDED)
def _theano_pool(context: Context, node: Any, x: Any, *geometry: Any) -> Any:
    return _forward(context, node, _pooling_windows(context, node.op, x, geometry), x, *geometry)


@translates("MaxPoolGrad AveragePoolGrad", PADDED)
def _theano_pool_gradient(context: Context, node: Any, x: Any, *rest: Any) -> Any:
    windows = _pooling_windows(context, node.op, x, rest[-3:])
    pooled = (_as_result(context, y, x, windows) for y in rest[:-3])
    return padded(usual(context, node, x, *pooled, *rest[-3:]), extents_of(x))
