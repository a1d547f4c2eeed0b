"""The convolutions of Theano, PyTensor and pytensor-ml.

Those of layers are put in one form, with the axes (batch, *space, group, channel, filter).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..correlation import correlate, correlate_transposed
from ..tensor import Tensor, Walk
from ..windows import Window, Windows, with_margins
from .context import Context, translates
from .values import as_tensor

ML_LAYERS = "pytensor_ml.layers.conv."


def _tensors(node: Any, *args: Any) -> list[Tensor]:
    if (
        any(0 in x.shape[1:] or x.shape == (0,) for x in args)
        or "float" not in node.outputs[0].dtype
    ):
        raise Unsupported("a convolution of integers or of empty signals")
    return [as_tensor(x, node.outputs[0].dtype) for x in args]


def _flipped(x: Tensor, axes: Iterable[int]) -> Tensor:
    for axis in axes:
        x = t.flip(x, axis)
    return x


# Layers. Images have their channels last, and weights are (*taps, channel, filter).


def _in_groups(x: Tensor, groups: int, as_filters: bool) -> Tensor:
    *outer, channels = x.shape
    if channels % groups:
        raise ValueError(f"can't divide {channels} channels into {groups} groups")
    size, last = channels // groups, len(outer)
    shape = [*outer, groups, *([1, size] if as_filters else [size, 1])]
    channel = t.linear({last: size, last + 1 + as_filters: 1}, shape)
    return t.gather(x, [*t.walks_from(last, 0, 0), None], shape, [channel])


def _grouped_weights(weights: Tensor, groups: int) -> Tensor:
    split, taps = _in_groups(weights, groups, True), weights.ndim - 2
    return t.transpose(split, [None, *range(taps), taps + 1, taps, taps + 3])


def _without_groups(x: Tensor) -> Tensor:
    return t.reshape(x, (*x.shape[:-3], x.shape[-3] * x.shape[-2] * x.shape[-1]))


def _require(found: t.Shape, wanted: Sequence[int], what: str) -> None:
    if found != tuple(wanted):
        raise ValueError(f"a convolution needs {what} of {tuple(wanted)}, but found {found}")


def _layer(x: Tensor, weights: Tensor, windows: Windows, groups: int = 1) -> Tensor:
    _require(x.shape[-1:], [weights.shape[-2] * groups], "a number of channels")
    operands = _in_groups(x, groups, False), _grouped_weights(weights, groups)
    return _without_groups(correlate(*operands, windows, [x.ndim]))


def _for_inputs(y: Tensor, weights: Tensor, windows: Windows, groups: int = 1) -> Tensor:
    _require(y.shape[1:], [*(w.number for w in windows.values()), weights.shape[-1]], "outputs")
    operands = _in_groups(y, groups, True), _grouped_weights(weights, groups)
    return _without_groups(correlate_transposed(*operands, windows, [y.ndim + 1]))


def _for_weights(x: Tensor, y: Tensor, windows: Windows, groups: int = 1) -> Tensor:
    _require(y.shape[:-1], [x.shape[0], *(w.number for w in windows.values())], "outputs")
    operands = _in_groups(x, groups, False), _in_groups(y, groups, True)
    found = correlate(*operands, {axis: w.swapped() for axis, w in windows.items()}, [0])
    group = x.ndim - 1
    return _without_groups(t.transpose(found, [*windows, group + 1, group, None, group + 2]))


@translates("Pad")
def _pad(context: Context, node: Any, x: Any, widths: Any, *rest: Any) -> Tensor:
    """PyTensor's own graph for this would write each margin in turn."""
    if node.op.pad_mode != "constant" or rest[0].size != 1 or not x.size:
        raise Unsupported("padding that isn't one constant")
    before, after = np.broadcast_to(context.known(widths), (x.ndim, 2)).T.tolist()
    x, filling = (as_tensor(y, node.outputs[0].dtype) for y in (x, *rest))
    shape = list(map(sum, zip(before, x.shape, after)))
    return with_margins(x, before, shape, t.reshape(filling, ()))


def layer_windows(op: Any, sizes: Sequence[int]) -> Windows:
    """Those of an operation of pytensor-ml's, on images of these sizes."""
    return dict(enumerate(map(Window.fitted, sizes, op.kernel_size, op.stride, op.dilation), 1))


@translates(ML_LAYERS + "ConvLayer")
def _ml_layer(context: Context, node: Any, *args: Any) -> Tensor:
    x, weights, *bias = _tensors(node, *args)
    _require(weights.shape[:-2], node.op.kernel_size, "taps")
    y = _layer(x, weights, layer_windows(node.op, x.shape[1:-1]))
    return y + bias[0] if bias else y


@translates(ML_LAYERS + "ConvLayerGrad")
def _ml_gradients(context: Context, node: Any, *args: Any) -> list[Tensor]:
    if len({x.dtype for x in (*node.inputs, *node.outputs)}) > 1:
        args = tuple(as_tensor(x, "float64") for x in args)
    x, weights, y = (as_tensor(x) for x in args)
    _tensors(node, x, weights, y)
    windows, results = layer_windows(node.op, x.shape[1:-1]), []

    def cropped(starts: Sequence[int], shape: Sequence[int]) -> Tensor:
        """The layers pad their inputs, and no one wants the gradient of that padding."""
        inner = {i: w._replace(size=shape[i], before=starts[i]) for i, w in windows.items()}
        found = _for_inputs(y, weights, inner)
        for axis in (0, x.ndim - 1):
            found = t.part(found, axis, starts[axis], shape[axis])
        return t.cast(found, node.outputs[0].dtype)

    if node.op.compute_dX:
        results.append(cropped([0] * x.ndim, x.shape))
        context.crops[results[0]] = cropped
    if node.op.compute_dW:
        results.append(t.cast(_for_weights(x, y, windows), node.outputs[-1].dtype))
    return results


# Theano has images as (batch, channel, *space), and weights as (filter, channel, *taps).


def _channels_last(x: Tensor) -> Tensor:
    return t.transpose(x, [0, *range(2, x.ndim), 1])


def _channels_first(x: Tensor) -> Tensor:
    return t.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _taps_first(weights: Tensor, flip: bool) -> Tensor:
    taps = range(2, weights.ndim)
    return t.transpose(_flipped(weights, taps if flip else ()), [*taps, 1, 0])


def theano_windows(op: Any, sizes: Sequence[int], taps: Sequence[int]) -> Windows:
    if op.unshared:
        raise Unsupported("a convolution whose weights aren't shared")
    windows = {}
    for i, (size, n, stride, dilation) in enumerate(
        zip(sizes, taps, op.subsample, op.filter_dilation)
    ):
        span, mode = dilation * (n - 1) + 1, op.border_mode
        named = {"valid": 0, "half": span // 2, "full": span - 1}
        margin = named[mode] if isinstance(mode, str) else mode[i]
        margins = margin if isinstance(margin, tuple) else (margin, margin)
        windows[i + 1] = Window.fitted(size, n, stride, dilation, list(map(int, margins)))
    return windows


@translates("AbstractConv2d AbstractConv3d")
def _theano_layer(context: Context, node: Any, *args: Any) -> Tensor:
    op, (x, weights) = node.op, _tensors(node, *args)
    windows = theano_windows(op, x.shape[2:], weights.shape[2:])
    operands = _channels_last(x), _taps_first(weights, op.filter_flip)
    return _channels_first(_layer(*operands, windows, op.num_groups))


@translates("AbstractConv2d_gradInputs AbstractConv3d_gradInputs")
def _theano_for_inputs(context: Context, node: Any, weights: Any, y: Any, sizes: Any) -> Tensor:
    op, (weights, y) = node.op, _tensors(node, weights, y)
    windows = theano_windows(op, context.known(sizes), weights.shape[2:])
    operands = _channels_last(y), _taps_first(weights, op.filter_flip)
    return _channels_first(_for_inputs(*operands, windows, op.num_groups))


@translates("AbstractConv2d_gradWeights AbstractConv3d_gradWeights")
def _theano_for_weights(context: Context, node: Any, x: Any, y: Any, taps: Any) -> Tensor:
    op, (x, y) = node.op, _tensors(node, x, y)
    windows = theano_windows(op, x.shape[2:], context.known(taps))
    found = _for_weights(_channels_last(x), _channels_last(y), windows, op.num_groups)
    found = t.transpose(found, [x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)])
    return _flipped(found, range(2, x.ndim) if op.filter_flip else ())


@translates("ConvOp")
def _theano_older_layer(context: Context, node: Any, *args: Any) -> Tensor:
    op, (x, weights) = node.op, _tensors(node, *args)
    for array, declared in ((x, (op.bsize, *op.imshp)), (weights, (op.nkern, None, *op.kshp))):
        _require(array.shape, [n or found for n, found in zip(declared, array.shape)], "a shape")
    x = _among_zeros(x, op.imshp_logical[1:], True)
    weights = _among_zeros(weights, op.kshp_logical, op.kshp_logical_top_aligned)
    windows = {
        i: Window.fitted(size, taps, stride, 1, [(taps - 1) * (op.out_mode == "full")] * 2)
        for i, size, taps, stride in zip((1, 2), x.shape[2:], weights.shape[2:], (op.dx, op.dy))
    }
    return _channels_first(_layer(_channels_last(x), _taps_first(weights, True), windows))


def _among_zeros(x: Tensor, sizes: Sequence[int | None], from_top: bool) -> Tensor:
    """`x` stretched to the "logical" sizes, by which the older operation undoes a stride."""
    shape = (*x.shape[:2], *(int(size or n) for size, n in zip(sizes, x.shape[2:])))
    if shape == x.shape:
        return x
    walks = []
    for axis, (size, n) in enumerate(zip(shape, x.shape)):
        step = -(-size // n)
        walks.append(Walk(0 if from_top else (size - 1) % step, step, axis))
    return t.scatter("set", t.fill(0, x.dtype, shape), x, walks)


# PyTensor has signals, with any axes before them.


@translates("Convolve1d Convolve2d")
def convolve(context: Context, node: Any, first: Any, second: Any, full: Any) -> Tensor:
    ndim = getattr(node.op, "core_op", node.op).ndim
    modes = set(context.known(t.reshape(as_tensor(full), [full.size])))
    operands = _tensors(node, first, second)
    rank = operands[0].ndim - ndim
    stack = t.joint_shape(*(x.shape[:rank] for x in operands))
    weights, x = sorted(operands, key=lambda x: x.shape[rank:])
    if len(modes) > 1 or not stack == t.joint_shape(stack, full.shape):
        raise Unsupported("convolutions in different modes")
    windows = {
        axis: Window.fitted(x.shape[axis], taps, 1, 1, [(taps - 1) * max(modes)] * 2)
        for axis, taps in enumerate(weights.shape[rank:], rank)
    }
    x, weights = (t.without_repeats(y, range(rank)) for y in (x, weights))
    found = correlate(x, _flipped(weights, windows), windows)
    return t.broadcast(found, stack + found.shape[rank:])
