"""The translation of each operation of Theano and PyTensor, by its name."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from .. import tensor as t
from ..tensor import Tensor, apply
from . import elementwise, indexing
from .context import TRANSLATIONS, Context, translates
from .values import as_tensor

READS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "AdvancedBooleanSubtensor")
WRITES = tuple(name.replace("Subtensor", "IncSubtensor") for name in READS)
IDENTITIES = """
    ViewOp ZeroGrad DisconnectedGrad UndefinedGrad ConsiderConstant GradClip GradScale DeepCopyOp
    Rebroadcast ScalarFromTensor TensorFromScalar CpuContiguous SpecifyAssumptions
    XTensorFromTensor TensorFromXTensor
"""
CHECKS = "Assert CheckAndRaise CheckParameterValue"

TRANSLATIONS.update(dict.fromkeys(elementwise.NAMES, elementwise.translate))
TRANSLATIONS.update(dict.fromkeys(READS, indexing.read))
TRANSLATIONS.update(dict.fromkeys(WRITES, indexing.write))


# Shapes and layout.


@translates(IDENTITIES)
def _identity(context: Context, node: Any, x: Any) -> Any:
    return x


@translates("Shape")
def shape_of(context: Context, node: Any, x: Any) -> np.ndarray:
    return np.array(x.shape, t.INDEX)


@translates("Shape_i")
def length_of(context: Context, node: Any, x: Any) -> np.ndarray:
    return np.array(x.shape[node.op.i], t.INDEX)


@translates("SpecifyShape")
def _specify_shape(context: Context, node: Any, x: Any, *sizes: Any) -> Any:
    wanted = np.ravel([context.known(size) for size in sizes])
    if any(size is not None and size != n for size, n in zip(wanted, x.shape)):
        raise ValueError(f"found shape {x.shape} where {tuple(wanted.tolist())} is declared")
    return x


@translates(CHECKS)
def _check(context: Context, node: Any, x: Any, *conditions: Any) -> Any:
    error = getattr(node.op, "exc_type", AssertionError)(node.op.msg)
    for condition in conditions:
        context.forbid(t.equal(as_tensor(condition), 0), error)
    return x


@translates("MakeSlice")
def _slice(context: Context, node: Any, *bounds: Any) -> slice:
    return slice(*bounds)


@translates("DimShuffle")
def _dimshuffle(context: Context, node: Any, x: Tensor) -> Tensor:
    return t.transpose(x, [None if axis == "x" else int(axis) for axis in node.op.new_order])


@translates("Reshape")
def _reshape(context: Context, node: Any, x: Any, *shape: Any) -> Tensor:
    sizes = [n for size in shape for n in np.ravel(context.known(size)).tolist()]
    rest = x.size // max(1, prod(n for n in sizes if n != -1))
    return t.reshape(as_tensor(x), [rest if n == -1 else n for n in sizes])


@translates("Flatten")
def _flatten(context: Context, node: Any, x: Tensor) -> Tensor:
    kept = node.outputs[0].ndim - 1
    return t.reshape(x, [*x.shape[:kept], prod(x.shape[kept:])])


@translates("JoinDims")
def _join_axes(context: Context, node: Any, x: Tensor) -> Tensor:
    start, stop = node.op.start_axis, node.op.start_axis + node.op.n_axes
    return t.reshape(x, [*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]])


@translates("SplitDims")
def _split_axis(context: Context, node: Any, x: Any, sizes: Any) -> Tensor:
    axis = node.op.axis
    return _reshape(
        context, node, x, [*x.shape[:axis], *context.known(sizes), *x.shape[axis + 1 :]]
    )


@translates("Alloc")
def _alloc(context: Context, node: Any, x: Any, *shape: Any) -> Tensor:
    return t.broadcast(as_tensor(x), [context.known(size) for size in shape])


@translates("AllocEmpty")
def _alloc_empty(context: Context, node: Any, *shape: Any) -> Tensor:
    return t.fill(0, node.outputs[0].dtype, [context.known(size) for size in shape])


@translates("ARange")
def _arange(context: Context, node: Any, *args: Any) -> np.ndarray:
    return np.arange(*map(context.known, args), dtype=node.outputs[0].dtype)


@translates("Eye Tri")
def _eye(context: Context, node: Any, rows: Any, columns: Any, offset: Any) -> Tensor:
    shape = context.known(rows), context.known(columns)
    above = t.positions(shape, 1) - t.positions(shape, 0) - as_tensor(offset, t.INDEX)
    chosen = t.equal(above, 0) if context.library.operation(node) == "Eye" else above <= 0
    return t.broadcast(t.cast(chosen, node.outputs[0].dtype), shape)


@translates("MakeVector")
def _make_vector(context: Context, node: Any, *items: Any) -> Tensor:
    return t.concatenate([t.reshape(as_tensor(x, node.outputs[0].dtype), [1]) for x in items], 0)


@translates("Join")
def _join(context: Context, node: Any, *parts: Any) -> Tensor:
    output = node.outputs[0]
    axis, parts = (
        (node.op.axis, parts) if hasattr(node.op, "axis") else (context.known(parts[0]), parts[1:])
    )
    return t.concatenate([as_tensor(x, output.dtype) for x in parts], axis % output.ndim)


@translates("Split")
def _split(context: Context, node: Any, x: Any, *where: Any) -> list[Tensor]:
    axis = (node.op.axis if hasattr(node.op, "axis") else context.known(where[0])) % x.ndim
    lengths = context.known(where[-1])
    if sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ValueError(f"can't split an axis of size {x.shape[axis]} into {lengths}")
    starts = accumulate(lengths, initial=0)
    return [t.part(as_tensor(x), axis, start, n) for start, n in zip(starts, lengths)]


@translates("Repeat RepeatOp")
def _repeat(context: Context, node: Any, x: Any, counts: Any) -> Tensor:
    x, axis = as_tensor(x), node.op.axis
    x, axis = (t.reshape(x, [x.size]), 0) if axis is None else (x, axis % x.ndim)
    index = [*[slice(None)] * axis, np.repeat(np.arange(x.shape[axis]), context.known(counts))]
    return t.gather(x, *indexing.select(context, x.shape, index))


@translates("DiffOp")
def _differences(context: Context, node: Any, x: Tensor) -> Tensor:
    axis = node.op.axis % x.ndim
    for _ in range(node.op.n):
        length = max(0, x.shape[axis] - 1)
        x = t.part(x, axis, 1, length) - t.part(x, axis, 0, length)
    return x


@translates("ExtractDiag")
def _diagonal(context: Context, node: Any, x: Tensor) -> Tensor:
    return t.gather(x, *_along_diagonal(x.shape, node.op.offset, node.op.axis1, node.op.axis2))


@translates("AllocDiag")
def _diagonal_matrix(context: Context, node: Any, x: Any) -> Tensor:
    x, offset = as_tensor(x), getattr(node.op, "offset", 0)
    axes = sorted([getattr(node.op, "axis1", 0), getattr(node.op, "axis2", 1)])
    shape = list(x.shape[:-1])
    for axis in axes:
        shape.insert(axis, x.shape[-1] + abs(offset))
    walks, _ = _along_diagonal(shape, offset, *axes)
    return t.scatter("set", t.fill(0, x.dtype, shape), x, walks)


@translates("FillDiagonal")
def _fill_diagonal(context: Context, node: Any, x: Any, value: Any) -> Tensor:
    x = as_tensor(x)
    values = t.broadcast(as_tensor(value, x.dtype), [min(x.shape)])
    return t.scatter("set", x, values, [t.Walk(0, 1, 0)] * x.ndim)


def _along_diagonal(
    shape: Sequence[int], offset: int, rows: int, columns: int
) -> tuple[list[t.Walk], list[int]]:
    """The walks to a diagonal, and its shape. It comes after the other axes."""
    starts = {rows % len(shape): max(0, -offset), columns % len(shape): max(0, offset)}
    others = [axis for axis in range(len(shape)) if axis not in starts]
    length = max(0, min(shape[axis] - start for axis, start in starts.items()))
    walks = [
        t.Walk(starts.get(axis, 0), 1, others.index(axis) if axis in others else len(others))
        for axis in range(len(shape))
    ]
    return walks, [*(shape[axis] for axis in others), length]


# Reductions.


def axes_of(node: Any, x: Tensor) -> Sequence[int]:
    axis = getattr(node.op, "axis", -1)
    return range(x.ndim) if axis is None else [int(i) % x.ndim for i in np.ravel(axis)]


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return t.transpose(x, [axis for axis in range(x.ndim) if axis not in axes])


REDUCTIONS = {
    **{"Sum": "add", "Prod": "multiply", "ProdWithoutZeros": "multiply"},
    **{"Max": "maximum", "Any": "maximum", "Min": "minimum", "All": "minimum"},
}


@translates(" ".join(REDUCTIONS))
def _reduce(context: Context, node: Any, x: Tensor) -> Tensor:
    name, axes = context.library.operation(node), axes_of(node, x)
    dtype = node.outputs[0].dtype
    if not x.dtype == dtype == "float32":  # for which `t.reduce` decides by the length
        x = t.cast(x, getattr(node.op, "acc_dtype", None) or dtype)
    if name == "ProdWithoutZeros":  # which is 0 if there are only zeros
        nonzero = t.cast(x, bool)
        product = t.reduce("multiply", t.where(nonzero, x, 1), axes)
        total = t.where(t.reduce("maximum", nonzero, axes), product, 0)
    elif getattr(node.op, "initial", False) and not x.size:
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        total = t.fill(node.op.initial_value(dtype), dtype, shape)
    else:
        total = t.reduce(REDUCTIONS[name], x, axes)
    is_count = name == "Sum" and x.op == "cast" and x.args[0].dtype == t.BOOL and "int" in dtype
    if is_count and total.size == 1:
        context.ranges[total] = 0, x.size
    return t.cast(_without(total, axes), dtype)


@translates("Argmax")
def _argmax(context: Context, node: Any, x: Tensor) -> Tensor:
    axes = sorted(axes_of(node, x))
    steps = dict(zip(axes, t.row_major([x.shape[axis] for axis in axes])))
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    dtype = "int32" if prod(shape) < 2**31 else t.INDEX
    place = Tensor("iota", (), shape, dtype, (0, tuple(steps.get(i, 0) for i in range(x.ndim))))
    best = t.equal(x, t.reduce("maximum", x, axes)) | t.is_nan(x)
    return _without(
        t.cast(t.reduce("minimum", t.where(best, place, prod(shape)), axes), t.INDEX), axes
    )


@translates("MaxAndArgmax")
def _max_and_argmax(context: Context, node: Any, x: Tensor) -> list[Tensor]:
    axes = axes_of(node, x)
    return [_without(t.reduce("maximum", x, axes), axes), _argmax(context, node, x)]


@translates("Softmax LogSoftmax SoftmaxWithBias")
def _softmax(context: Context, node: Any, x: Any, bias: Any = 0) -> Tensor:
    dtype = node.outputs[0].dtype
    x = as_tensor(x, dtype) + as_tensor(bias, dtype)
    if not x.size:
        return x
    axes = axes_of(node, x)
    shifted = x - t.reduce("maximum", x, axes)
    total = t.reduce("add", apply("exp", shifted), axes)
    if context.library.operation(node) == "LogSoftmax":
        return shifted - apply("log", total)
    return apply("exp", shifted) * (1 / total)


@translates("SoftmaxGrad")
def _softmax_gradient(context: Context, node: Any, *args: Any) -> Tensor:
    slope, softmax = (as_tensor(x, node.outputs[0].dtype) for x in args)
    return slope * softmax - t.reduce("add", slope * softmax, [-1]) * softmax


@translates("CrossentropyCategorical1Hot")
def _cross_entropy(context: Context, node: Any, p: Any, labels: Any) -> Tensor:
    return -apply("log", t.gather(as_tensor(p), *_labelled(context, p, labels)))


@translates("CrossentropyCategorical1HotGrad")
def _cross_entropy_gradient(context: Context, node: Any, slope: Any, p: Any, labels: Any) -> Tensor:
    p = as_tensor(p)
    walks, shape, indices = _labelled(context, p, labels)
    values = -as_tensor(slope, p.dtype) / t.gather(p, walks, shape, indices)
    return t.scatter("add", t.fill(0, p.dtype, p.shape), values, walks, indices)


@translates("CrossentropySoftmaxArgmax1HotWithBias")
def _softmax_cross_entropy(context: Context, node: Any, x: Any, bias: Any, y: Any) -> list[Tensor]:
    logits = as_tensor(x, node.outputs[0].dtype) + as_tensor(bias, node.outputs[0].dtype)
    shifted = logits - t.reduce("maximum", logits, [1])
    total = t.reduce("add", apply("exp", shifted), [1])
    losses = t.gather(apply("log", total) - shifted, *_labelled(context, logits, y))
    best = t.cast(_argmax(context, node, logits), node.outputs[2].dtype)
    return [losses, apply("exp", shifted) * (1 / total), best]


@translates("CrossentropySoftmax1HotWithBiasDx")
def _softmax_cross_entropy_gradient(
    context: Context, node: Any, slope: Any, p: Any, labels: Any
) -> Tensor:
    p = as_tensor(p)
    walks, shape, indices = _labelled(context, p, labels)
    slope = t.broadcast(as_tensor(slope, p.dtype), shape)
    at_labels = t.scatter("add", t.fill(0, p.dtype, p.shape), slope, walks, indices)
    return p * t.transpose(slope, [0, None]) - at_labels


def _labelled(context: Context, p: Any, labels: Any) -> indexing.Selection:
    return indexing.select(context, p.shape, [np.arange(p.shape[0]), labels])


# Products.


@translates("Dot Dot22")
def _dot(context: Context, node: Any, *args: Any) -> Tensor:
    a, b = (as_tensor(x, node.outputs[0].dtype) for x in args)
    product = t.dot(t.with_rank(a, 3), t.transpose(b, [None, 0, 1 if b.ndim == 2 else None]))
    return t.reshape(product, a.shape[:-1] + b.shape[1:])


@translates("BatchedDot")
def _batched_dot(context: Context, node: Any, *args: Any) -> Tensor:
    a, b = (as_tensor(x, node.outputs[0].dtype) for x in args)
    left = a if a.ndim == 3 else t.transpose(a, [0, None, 1])
    right = b if b.ndim == 3 else t.transpose(b, [0, 1, None])
    return t.reshape(t.dot(left, right), a.shape[:-1] + b.shape[2:])
