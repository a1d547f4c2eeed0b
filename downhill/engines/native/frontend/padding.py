"""Operations on arrays whose shapes are found while running.

Each is the usual translation on the whole room, with the padding kept out of the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, Walk, apply
from . import elementwise, indexing, operations
from .context import TRANSLATIONS, Context, Translation, translates
from .draws import translate_draw
from .ordering import nonzero
from .values import Extent, Padded, as_tensor, extents_of, filled, padded, sizes_of, unpadded

#: These work on padded arrays as they are.
PADDED: dict[str, Translation] = {
    "Nonzero": nonzero,
    **dict.fromkeys(operations.READS, indexing.read),
    **dict.fromkeys(operations.WRITES, indexing.write),
    **{name: TRANSLATIONS[name] for name in f"{operations.IDENTITIES} {operations.CHECKS}".split()},
}
#: From which argument on these are given sizes.
_SIZES_FROM = {
    "Alloc": 1,
    "AllocEmpty": 0,
    "ARange": 0,
    "Reshape": 1,
    "Split": -1,
    "Eye": 0,
    "Tri": 0,
    "AbstractConv2d_gradInputs": 2,
    "AbstractConv3d_gradInputs": 2,
}


def padded_translation(context: Context, node: Any, name: str, args: Sequence) -> Any:
    """How to translate a node that takes or may give a padded array. False if it does neither."""
    draw = context.library.draw(node)
    sizes = args[1:2] if draw else args[_SIZES_FROM.get(name, len(args)) :]
    if any(isinstance(x, Padded) for x in args) or any(isinstance(x, Tensor) for x in sizes):
        return _draw if draw else PADDED.get(name)
    return False


def usual(context: Context, node: Any, *args: Any) -> Any:
    return TRANSLATIONS[context.library.operation(node)](context, node, *map(unpadded, args))


def _align(context: Context, args: list[Any], members: Iterable[tuple[int, int]]) -> Extent:
    """Align, in place, the arguments that have these numbers along these axes."""
    members = list(members)
    values = context.aligned([args[i] for i, _ in members], [axis for _, axis in members])
    for (i, _), value in zip(members, values):
        args[i] = value
    return extents_of(values[0])[members[0][1]] if members else None


def _broadcast_axis(context: Context, node: Any, args: list[Any], axis: int) -> Extent:
    long = [i for i, x in enumerate(node.inputs) if not x.type.broadcastable[axis]]
    return _align(context, args, [(i, axis) for i in long])


def rooms_for(context: Context, sizes: Iterable[Any]) -> tuple[list[int], list[Extent]]:
    pairs = [context.room_for(n) for size in sizes for n in context.elements(size).flat]
    return [room for room, _ in pairs], [extent for _, extent in pairs]


@translates(" ".join(elementwise.NAMES), PADDED)
def _elementwise(context: Context, node: Any, *given: Any) -> Any:
    args = list(given)
    extents = [_broadcast_axis(context, node, args, axis) for axis in range(node.outputs[0].ndim)]
    if context.library.operation(node) in ("IntDiv", "Mod"):
        args[1] = filled(args[1], 1)
    return padded(usual(context, node, *args), extents)


# Shapes and layout.


@translates("Shape", PADDED)
def _shape(context: Context, node: Any, x: Padded) -> Tensor:
    return t.concatenate([t.reshape(size, [1]) for size in sizes_of(x)], 0)


@translates("Shape_i", PADDED)
def _length(context: Context, node: Any, x: Padded) -> Any:
    return x.extents[node.op.i] or np.array(x.tensor.shape[node.op.i], t.INDEX)


@translates("SpecifyShape", PADDED)
def _specify_shape(context: Context, node: Any, x: Any, *sizes: Any) -> Any:
    each = [n for size in sizes for n in ([None] if size is None else context.elements(size).flat)]
    for axis, size in enumerate(each):
        if size is not None:
            room, extent = context.room_for(size)
            x, _ = context.aligned([x, padded(t.fill(0, bool, [room]), [extent])], [axis, 0])
            if unpadded(x).shape[axis] != room and not extent:
                raise Unsupported("a shape that isn't the declared one")
    return x


@translates("DimShuffle", PADDED)
def _dimshuffle(context: Context, node: Any, x: Padded) -> Any:
    extents = [None if axis == "x" else x.extents[axis] for axis in node.op.new_order]
    return padded(usual(context, node, x), extents)


@translates("Alloc", PADDED)
def _alloc(context: Context, node: Any, x: Any, *sizes: Any) -> Any:
    rooms, extents = rooms_for(context, sizes)
    args, declared = [x, padded(t.fill(0, bool, rooms), extents)], node.inputs[0].type.broadcastable
    for axis in (axis for axis, stretches in enumerate(declared) if not stretches):
        _align(context, args, [(0, axis), (1, axis + len(rooms) - len(declared))])
    value, place = args
    return padded(t.broadcast(as_tensor(unpadded(value)), unpadded(place).shape), extents_of(place))


@translates("AllocEmpty", PADDED)
def _alloc_empty(context: Context, node: Any, *sizes: Any) -> Any:
    rooms, extents = rooms_for(context, sizes)
    return padded(t.fill(0, node.outputs[0].dtype, rooms), extents)


@translates("ARange", PADDED)
def _arange(context: Context, node: Any, start: Any, stop: Any, step: Any) -> Any:
    if any(x.dtype.kind == "f" for x in (start, stop, step)):
        return usual(context, node, start, stop, step)
    start, stop, step = as_tensor(start, t.INDEX), as_tensor(stop, t.INDEX), context.known(step)
    span = stop - start if step > 0 else start - stop
    length = span if span in context.ranges else apply("maximum", span + (abs(step) - 1), 0)
    room, extent = context.room_for(
        apply("quotient", length, abs(step)) if abs(step) > 1 else length
    )
    values = t.positions([room], 0) * step + start if room else t.fill(0, t.INDEX, [0])
    return padded(t.cast(values, node.outputs[0].dtype), [extent])


@translates("Eye Tri", PADDED)
def _eye(context: Context, node: Any, rows: Any, columns: Any, offset: Any) -> Any:
    rooms, extents = rooms_for(context, [rows, columns])
    return padded(usual(context, node, *map(np.array, rooms), offset), extents)


@translates("Reshape Flatten JoinDims SplitDims", PADDED)
def _reshape(context: Context, node: Any, x: Any, *shape: Any) -> Any:
    name, whole, old = context.library.operation(node), as_tensor(unpadded(x)), sizes_of(x)
    one = t.fill(1, t.INDEX)
    new = [t.cast(n, t.INDEX) for size in shape for n in context.elements(size).flat]
    if name == "SplitDims":
        new = [*old[: node.op.axis], *new, *old[node.op.axis + 1 :]]
    elif name != "Reshape":
        start = node.op.start_axis if name == "JoinDims" else node.outputs[0].ndim - 1
        stop = start + len(old) - node.outputs[0].ndim + 1
        new = [*old[:start], reduce(mul, old[start:stop], one), *old[stop:]]
    if any(n.value == -1 for n in new):
        new = [_rest(old, [m for m in new if m.value != -1]) if n.value == -1 else n for n in new]
    context.assume(t.equal(reduce(mul, old, one), reduce(mul, new, one)))
    rooms, extents = rooms_for(context, new)

    # The axes that match at either end stay as they are.
    same = lambda i: old[i] is new[i] and whole.shape[i] == rooms[i]  # noqa: E731
    count = min(len(old), len(new))
    head = next((i for i in range(count) if not same(i)), count)
    tail = next((i for i in range(count - head) if not same(-1 - i)), count - head)
    before, after = range(head, len(old) - tail), range(head, len(new) - tail)
    inner = [*(extents_of(x)[i] for i in before[1:]), *(extents[i] for i in after[1:])]
    if not any(inner) and prod(rooms) == whole.size:
        return padded(t.reshape(whole, rooms), extents)
    flat = t.fill(0, t.INDEX, [1] * len(new))
    indices: list[Tensor] = []
    for axis in after:
        flat = flat * new[axis] + t.positions(rooms, axis)
    for axis in reversed(before):
        size = apply("maximum", old[axis], 1)
        above = apply("quotient", flat, size) if axis > head else t.fill(0, t.INDEX)
        indices.insert(0, t.clamp(flat - above * size, 0, whole.shape[axis] - 1))
        flat = above
    kept = [Walk(0, 1, axis) for axis in range(len(new))]
    walks = [*kept[:head], *[None] * len(before), *kept[len(new) - tail :]]
    return padded(t.gather(whole, walks, rooms, indices), extents)


def _rest(sizes: list[Tensor], others: list[Tensor]) -> Tensor:
    """The size that -1 stands for."""
    sizes, divisor = list(sizes), t.fill(1, t.INDEX)
    for other in others:
        if other in sizes:
            sizes.remove(other)
        else:
            divisor = divisor * other
    product = reduce(mul, sizes, t.fill(1, t.INDEX))
    return (
        product if divisor.value == 1 else apply("quotient", product, apply("maximum", divisor, 1))
    )


@translates("Join", PADDED)
def _join(context: Context, node: Any, *given: Any) -> Any:
    output, has_axis = node.outputs[0], hasattr(node.op, "axis")
    axis = (node.op.axis if has_axis else context.known(given[0])) % output.ndim
    args = list(given if has_axis else given[1:])
    extents = [
        None if other == axis else _align(context, args, [(i, other) for i in range(len(args))])
        for other in range(output.ndim)
    ]
    joined = t.concatenate([as_tensor(unpadded(x), output.dtype) for x in args], axis)
    sizes = [sizes_of(x)[axis] for x in args]
    if any(extents_of(x)[axis] for x in args):
        extents[axis] = reduce(Tensor.__add__, sizes)
    if any(extents_of(x)[axis] for x in args[:-1]):  # skip the padding between the parts
        place = index = t.positions(joined.shape, axis)
        end = t.fill(0, t.INDEX)
        for x, size in zip(args[:-1], sizes):
            end = end + size
            index = index + t.where(place >= end, unpadded(x).shape[axis] - size, 0)
        walks = [None if i == axis else Walk(0, 1, i) for i in range(output.ndim)]
        index = t.clamp(index, 0, joined.shape[axis] - 1)
        joined = t.gather(joined, walks, joined.shape, [index])
    return padded(joined, extents)


@translates("Split", PADDED)
def _split(context: Context, node: Any, x: Any, *where: Any) -> list[Any]:
    axis = node.op.axis if hasattr(node.op, "axis") else context.known(where[0])
    axis, lengths = axis % node.outputs[0].ndim, context.elements(where[-1]).flat
    ends = list(accumulate((t.cast(n, t.INDEX) for n in lengths), initial=t.fill(0, t.INDEX)))
    context.assume(t.equal(ends[-1], sizes_of(x)[axis]))
    return [indexing.sliced(context, x, axis, *pair) for pair in zip(ends, ends[1:])]


@translates("CumOp", PADDED)
def _cumulative(context: Context, node: Any, x: Padded) -> Any:
    if node.op.axis is None and len(x.extents) > 1:
        raise Unsupported("flattening an array whose shape varies")
    return padded(usual(context, node, x), x.extents)


def _draw(context: Context, node: Any, generator: Any, size: Any, *parameters: Any) -> list[Any]:
    if size is None or isinstance(size, Padded) or any(isinstance(x, Padded) for x in parameters):
        raise Unsupported("draws whose parameters vary in shape")
    rooms, extents = rooms_for(context, [size])
    following, values = translate_draw(context, node, generator, np.array(rooms, int), *parameters)
    return [following, padded(values, extents)]


# Reductions and products.


@translates("Sum Prod Max Min Any All Argmax MaxAndArgmax", PADDED)
def _reduce(context: Context, node: Any, x: Padded) -> list[Any]:
    name, axes = context.library.operation(node), operations.axes_of(node, x.tensor)
    if "Argmax" in name and any(x.extents[axis] for axis in sorted(axes)[1:]):
        raise Unsupported("a position among several axes whose sizes vary")
    if name in ("Any", "All"):
        x = Padded(t.cast(x.tensor, bool), x.extents)
    elif name not in ("Sum", "Prod") and not getattr(node.op, "initial", False):
        for extent in filter(None, (x.extents[axis] for axis in axes)):
            context.assume(extent > 0)
    neutral = t.neutral(operations.REDUCTIONS.get(name, "maximum"), x.tensor.dtype)
    results = usual(context, node, filled(x, neutral, axes))
    extents = [extent for axis, extent in enumerate(x.extents) if axis not in axes]
    return [padded(y, extents) for y in (results if isinstance(results, list) else [results])]


@translates("Softmax LogSoftmax", PADDED)
def _softmax(context: Context, node: Any, x: Padded) -> Any:
    x = Padded(t.cast(x.tensor, node.outputs[0].dtype), x.extents)
    logits = filled(x, -np.inf, operations.axes_of(node, x.tensor))
    return padded(usual(context, node, logits), x.extents)


@translates("SoftmaxGrad", PADDED)
def _softmax_gradient(context: Context, node: Any, *given: Any) -> Any:
    args = list(given)
    extents = [_broadcast_axis(context, node, args, axis) for axis in range(2)]
    return padded(usual(context, node, *(filled(x, 0, [1]) for x in args)), extents)


@translates("CrossentropyCategorical1Hot CrossentropyCategorical1HotGrad", PADDED)
@translates("CrossentropySoftmaxArgmax1HotWithBias CrossentropySoftmax1HotWithBiasDx", PADDED)
def _row_by_row(context: Context, node: Any, *given: Any) -> list[Any]:
    args, has_bias = list(given), "Argmax" in context.library.operation(node)
    rows = [i for i, x in enumerate(node.inputs) if x.ndim and not (has_bias and i == 1)]
    if any(
        isinstance(x, Padded) and (i not in rows or any(x.extents[1:])) for i, x in enumerate(args)
    ):
        raise Unsupported("a number of classes that varies")
    extent = _align(context, args, [(i, 0) for i in rows])
    results = usual(context, node, *args[:-1], filled(args[-1], 0))
    results = results if isinstance(results, list) else [results]
    return [padded(x, [extent, None][: x.ndim]) for x in results]


@translates("Dot Dot22 BatchedDot Blockwise", PADDED)
def _dot(context: Context, node: Any, *given: Any) -> Any:
    name, args = context.library.core_operation(node), list(given)
    if "Dot" not in name:
        raise Unsupported(f"{name} of arrays whose shapes vary")
    ranks = [x.ndim for x in node.inputs]
    stack = 1 if name == "BatchedDot" else max(0, ranks[0] - 2)
    extents = [_broadcast_axis(context, node, args, axis) for axis in range(stack)]
    _align(context, args, [(0, ranks[0] - 1), (1, stack)])
    a, b = args
    product = usual(context, node, filled(a, 0, [ranks[0] - 1]), filled(b, 0, [stack]))
    return padded(product, [*extents, *extents_of(a)[stack:-1], *extents_of(b)[stack + 1 :]])
