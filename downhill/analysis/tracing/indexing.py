"""Axes through reading and writing by index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from ..axes import Axes, Axis, Value, broadcast, unify
from .trace import (
    Trace,
    axis_of,
    constant,
    traces,
    use_positions,
)


@traces("ARange")
def _range(trace: Trace, node: Any, start: Value, stop: Value, step: Value) -> Value:
    plain = constant(node.inputs[0]) == 0 and constant(node.inputs[2]) == 1
    if plain and stop.sizes and stop.sizes[0] is not None:
        axis = axis_of(stop.sizes[0])
        return Value((axis,), positions=(axis,))
    return Value((Axis(ordered=True),), args=[start, stop, step])


@traces("Nonzero")
def _nonzero(trace: Trace, node: Any, mask: Value) -> list[Value]:
    picked = Axis(sources=mask.axes, selected=True)
    if node.outputs[0].ndim == 2:  # Theano stacks them
        return [Value((Axis(), picked), args=[mask], positions=mask.axes)]
    return [Value((picked,), args=[mask], positions=(axis,)) for axis in mask.axes]


@traces("Subtensor AdvancedSubtensor AdvancedSubtensor1 AdvancedBooleanSubtensor")
def _read(trace: Trace, node: Any, x: Value, *rest: Value) -> Value:
    index = _index(trace, node, rest)
    first = index[0] if len(index) == 1 else None
    if isinstance(first, int) and x.positions and len(x.axes) == 2:
        return Value(x.axes[1:], args=[x], positions=(x.positions[first],))
    use_positions(trace, [x])
    result = Value(_select(trace, x.axes, index), "multiply", [x, *_as_factors(trace, rest)])
    if x.sizes is not None and isinstance(first, int):
        result.sizes = [x.sizes[first]]
    elif x.sizes is not None and isinstance(first, slice):
        bounds = (first.start, first.stop, first.step)
        result.sizes = None if any(isinstance(b, Value) for b in bounds) else x.sizes[first]
    return result


@traces("IncSubtensor AdvancedIncSubtensor AdvancedIncSubtensor1 AdvancedBooleanIncSubtensor")
def _write(trace: Trace, node: Any, x: Value, values: Value, *rest: Value) -> Value:
    index = _index(trace, node, rest)
    broadcast(_select(trace, x.axes, index), values.axes)
    for entry in index:  # rows that are written to a place of their choice can meet there
        if isinstance(entry, Value) and not entry.positions and entry.axes:
            kept = {axis.root for axis in x.axes if axis}
            if not any(axis.root.selected for axis in entry.axes if axis):
                trace.fix(axis for axis in entry.axes if axis and axis.root not in kept)
    return Value(x.axes, args=[x, values, *rest])


def _as_factors(trace: Trace, indices: Iterable[Value]) -> list[Value]:
    """Indices as arguments that their result isn't linear in."""
    factors = [Value(x.axes, args=[x], trained=x.trained, number=x) for x in indices if x.axes]
    trace.order += factors
    return factors


def _index(trace: Trace, node: Any, values: Sequence[Value]) -> list[Any]:
    """A node's index, with a `Value` for each part that isn't a constant number."""
    variables = node.inputs[len(node.inputs) - len(values) :]
    known = dict(zip(variables, values))

    def entry(x: Any) -> Any:
        plain = constant(x)
        if isinstance(plain, slice):
            return slice(entry(plain.start), entry(plain.stop), entry(plain.step))
        if plain is None or isinstance(plain, int):
            return plain
        value = known.get(x, Value(()))
        if x.dtype == "bool":
            picked = Axis(sources=value.axes, selected=True)
            return [Value((picked,), positions=(axis,)) for axis in value.axes]
        return value

    entries = map(entry, trace.library.index(node, variables))
    return list(chain.from_iterable(e if isinstance(e, list) else [e] for e in entries))


def _select(trace: Trace, axes: Axes, index: list[Any]) -> Axes:
    """The axes of what NumPy's indexing picks."""
    old, kept, arrays, places = list(axes), [], [], []
    for i, entry in enumerate(index):
        axis = None if entry is None else old.pop(0)
        if entry is None or (isinstance(entry, slice) and _takes_all(entry, axis)):
            kept.append(axis)
        elif isinstance(entry, slice):
            kept.append(trace.derived(axis))
        else:
            places.append((i, len(kept)))
            arrays.append(entry.axes if isinstance(entry, Value) else ())
            if isinstance(entry, Value) and entry.positions and not (axis and axis.root.ordered):
                unify(axis, entry.positions[0])
            else:
                trace.fix([axis, *getattr(entry, "positions", ())])
    # The index arrays' axes replace them if they are neighbours, and otherwise come first.
    first = places[0][1] if places and places[-1][0] - places[0][0] == len(places) - 1 else 0
    return (*kept[:first], *broadcast(*arrays), *kept[first:], *old)


def _takes_all(part: slice, axis: Axis | None) -> bool:
    size = part.stop.sizes[0] if isinstance(part.stop, Value) and part.stop.sizes else None
    lengths = [factor.root for factor in size or () if isinstance(factor, Axis)]
    to_the_end = part.stop is None or (axis and len(size or ()) == 1 and lengths == [axis.root])
    return part.start in (None, 0) and part.step in (None, 1) and bool(to_the_end)
