"""Axes through changes of shape and layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..axes import Axis, Size, Value, broadcast, length_of, regrouped
from .trace import (
    Trace,
    constant,
    shaped,
    traces,
    unknown,
    use_positions,
)


@traces("Shape Shape_i")
def _shape(trace: Trace, node: Any, x: Value) -> Value:
    sizes: list[Size] = [(axis or 1,) for axis in x.axes]
    if hasattr(node.op, "i"):
        return Value((), sizes=[sizes[node.op.i]])
    return Value((Axis(len(sizes)),), sizes=sizes)


@traces("MakeVector")
def _vector(trace: Trace, node: Any, *items: Value) -> Value:
    sizes = [item.sizes[0] if item.sizes else None for item in items]
    known = "int" in node.outputs[0].dtype
    return Value((Axis(len(items), ordered=True),), "add", items, sizes=sizes if known else None)


@traces("Alloc AllocEmpty")
def _alloc(trace: Trace, node: Any, *args: Value) -> Value:
    count = len(args) - node.outputs[0].ndim
    axes = shaped(node.outputs[0], [x.sizes[0] if x.sizes else None for x in args[count:]])
    return Value(broadcast(axes, *(x.axes for x in args[:count])), "add", args[:count])


@traces("DimShuffle")
def _transpose(trace: Trace, node: Any, x: Value) -> Value:
    axes = tuple(None if i == "x" else x.axes[i] for i in node.op.new_order)
    return Value(axes, "add", [x], sizes=x.sizes, positions=x.positions)


@traces("Reshape")
def _reshape(trace: Trace, node: Any, x: Value, *shape: Value) -> Value:
    sizes = [size for part in shape for size in part.sizes or ()]
    ndim = node.outputs[0].ndim
    return _regroup(trace, x, sizes if len(sizes) == ndim else [None] * ndim)


@traces("Flatten")
def _flatten(trace: Trace, node: Any, x: Value) -> Value:
    return _regroup(trace, x, [*((a or 1,) for a in x.axes[: node.outputs[0].ndim - 1]), None])


@traces("JoinDims SplitDims")
def _join_or_split_axes(trace: Trace, node: Any, x: Value, *shape: Value) -> Value:
    first = node.op.axis if shape else node.op.start_axis
    stop = first + (1 if shape else node.op.n_axes)
    count = node.outputs[0].ndim - len(x.axes) + stop - first
    sizes: list[Size] = [(axis or 1,) for axis in x.axes]
    sizes[first:stop] = (shape and shape[0].sizes) or [None] * count
    return _regroup(trace, x, sizes)


def _regroup(trace: Trace, x: Value, sizes: Sequence[Size]) -> Value:
    found, rest = regrouped(x.axes, sizes)
    others = [i for i in range(len(sizes)) if i not in found]
    for i in others:
        length = None if sizes[i] is None else length_of(sizes[i] or ())
        found[i] = Axis(length, sources=rest[1:] if i != others[0] else ())
    if others and rest:
        trace.fix(rest[1:])
        trace.reshapes.append((rest, found[others[0]]))  # type: ignore[arg-type]
    use_positions(trace, [x])
    return Value(tuple(found[i] for i in range(len(sizes))), "add", [x])


@traces("Join Split")
def _join_or_split(trace: Trace, node: Any, *args: Value) -> list[Value]:
    joins = trace.library.operation(node) == "Join"
    if hasattr(node.op, "axis"):
        place, parts = node.op.axis, args if joins else args[:1]
    else:
        place, parts = constant(node.inputs[not joins]), args[1:] if joins else args[:1]
    if not isinstance(place, int):
        return unknown(trace, node, *args)
    place %= len(parts[0].axes)
    axes = list(broadcast(*((*x.axes[:place], None, *x.axes[place + 1 :]) for x in parts)))
    sizes: list[Any] = [x.sizes for x in parts]
    results = []
    for _ in node.outputs:
        axes[place] = trace.derived(*(x.axes[place] for x in parts))
        known = joins and all(own is not None for own in sizes)
        results.append(Value(tuple(axes), "add", parts, sizes=sum(sizes, []) if known else None))
    return results
