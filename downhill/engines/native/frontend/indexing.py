"""NumPy's indexing, as gathers and scatters whose every position is in range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, Walk, apply
from .context import Context
from .ordering import nonzero
from .values import Extent, Padded, as_tensor, extents_of, filled, is_inside, padded, unpadded
from .zeros import placed_among_zeros


class Selection(NamedTuple):
    walks: list[Walk | None]
    shape: t.Shape
    indices: list[Tensor]


def read(context: Context, node: Any, x: Any, *index: Any) -> Any:
    whole, entries = as_tensor(unpadded(x)), _index_of(context, node, index)
    is_last = len(entries) == 1 and isinstance(entries[0], np.ndarray) and entries[0].tolist() == -1
    if is_last and whole in context.finals and context.finals[whole].ndim < whole.ndim:
        return padded(context.finals[whole], extents_of(x)[1:])
    selection, extents = _select(context, whole.shape, extents_of(x), entries)
    if starts := t.corner(selection.walks, selection.shape):
        while whole.op == "scatter" and _is_apart(whole, starts, selection.shape):
            whole = whole.args[0]
        if whole in context.crops:
            return padded(context.crops[whole](starts, selection.shape), extents)
    found = t.gather(whole, *selection)
    if found in context.finals and context.finals[found].ndim == found.ndim:
        found = context.finals[found]
    return padded(found, extents)


def _is_apart(scatter: Tensor, starts: Sequence[int], shape: t.Shape) -> bool:
    """Whether a scatter leaves a part of its base as it was."""
    sizes = scatter.args[1].shape
    written = t.corner(scatter.attr[1], sizes) or ()
    return any(a >= b + n or b >= a + m for a, m, b, n in zip(starts, shape, written, sizes))


def sliced(context: Context, x: Any, axis: int, start: Tensor, stop: Tensor) -> Any:
    whole, index = as_tensor(unpadded(x)), [*[slice(None)] * axis, slice(start, stop)]
    selection, extents = _select(context, whole.shape, extents_of(x), index)
    return padded(t.gather(whole, *selection), extents)


def write(context: Context, node: Any, x: Any, values: Any, *index: Any) -> Any:
    if getattr(node.op, "ignore_duplicates", False) and not node.op.set_instead_of_inc:
        raise Unsupported("an increment that ignores duplicates")
    base, mode = as_tensor(unpadded(x)), "set" if node.op.set_instead_of_inc else "add"
    entries = _index_of(context, node, index)
    (walks, shape, indices), extents = _select(context, base.shape, extents_of(x), entries)
    if any(extents) or isinstance(values, Padded):
        place, declared = padded(t.fill(0, bool, shape), extents), node.inputs[1].type.broadcastable
        for axis, stretches in enumerate(declared):
            if not stretches:
                values, place = context.aligned(
                    [values, place], [axis, axis + len(shape) - len(declared)]
                )
        shape, extents = unpadded(place).shape, list(extents_of(place))
        indices = [
            t.gather(i, t.walks_from(i.ndim, 0, 0), np.minimum(i.shape, shape).tolist())
            for i in indices
        ]
    values = t.broadcast(as_tensor(unpadded(values), base.dtype), shape)
    if any(extents):
        written = _write_inside(mode, base, values, walks, indices, is_inside(shape, extents))
    else:
        joined = None if indices else placed_among_zeros(base, values, walks)
        written = joined or t.scatter(mode, base, values, walks, indices)
    return padded(written, extents_of(x))


def _write_inside(
    mode: str, base: Tensor, values: Tensor, walks: list, indices: list[Tensor], inside: Tensor
) -> Tensor:
    if mode == "add" or not indices:
        unchanged = 0 if mode == "add" else t.gather(base, walks, values.shape)
        return t.scatter(mode, base, t.where(inside, values, unchanged), walks, indices)
    # The padding might be set over real values, so it goes to a spare row.
    axis = walks.index(None)
    size = base.shape[axis]
    spare = t.concatenate([base, t.part(base, axis, 0, 1)], axis)
    indices = [t.where(inside, indices[0], size), *indices[1:]]
    return t.part(t.scatter(mode, spare, values, walks, indices), axis, 0, size)


def _index_of(context: Context, node: Any, values: tuple) -> list[Any]:
    variables = node.inputs[len(node.inputs) - len(values) :]
    lookup = dict(zip(variables, values))

    def value(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(value(entry.start), value(entry.stop), value(entry.step))
        return np.asarray(entry) if isinstance(entry, int) else lookup.get(entry, entry)

    return [value(entry) for entry in context.library.index(node, variables)]


def select(context: Context, shape: t.Shape, index: list[Any]) -> Selection:
    """What `index` picks from an array of this `shape`. Its entries are slices, None or arrays."""
    return _select(context, shape, [None] * len(shape), index)[0]


def _select(
    context: Context, shape: t.Shape, given: Sequence[Extent], index: list[Any]
) -> tuple[Selection, list[Extent]]:
    index = _without_masks(context, shape, given, index)
    index = index + [slice(None)] * (len(shape) - sum(entry is not None for entry in index))
    places = [i for i, entry in enumerate(index) if not isinstance(entry, (slice, type(None)))]
    block, block_extents = _block(context, index, places)
    # The index arrays' axes replace them if they are neighbours, and otherwise come first.
    first = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
    ndim = len(index) - len(places) + len(block)

    sizes: list[int] = []
    extents: list[Extent] = []
    walks: list[Walk | None] = []
    indices = []
    for i, entry in enumerate(index):
        if i == first:
            sizes.extend(block)
            extents.extend(block_extents)
        if entry is None:
            sizes.append(1)
            extents.append(None)
            continue
        axis = len(walks)
        if isinstance(entry, slice):
            start, step, room, extent = _range(context, entry, shape[axis], given[axis])
            sizes.append(room)
            extents.append(extent)
            if isinstance(start, int):
                walks.append(Walk(start, step, len(sizes) - 1))
                continue
            steps = t.positions([*sizes, *[1] * (ndim - len(sizes))], len(sizes) - 1) * step
            rows = apply("minimum", apply("maximum", steps + start, 0), shape[axis] - 1)
        else:
            entry = filled(entry, 0)
            own = (1,) * (len(block) - entry.ndim) + entry.shape
            placed = (1,) * first + own + (1,) * (ndim - first - len(block))
            rows = _in_range(context, entry, placed, given[axis] or shape[axis], axis)
        walks.append(t.as_walk(rows))
        if walks[-1] is None:
            indices.append(rows)
    return Selection(walks, tuple(sizes), indices), extents


def _without_masks(context: Context, shape: t.Shape, extents: Sequence, index: list) -> list:
    """`index` with the positions where each boolean mask is true in place of that mask."""
    entries: list[Any] = []
    for entry in index:
        if getattr(unpadded(entry), "dtype", None) != t.BOOL:
            entries.append(entry)
            continue
        first, ndim = sum(e is not None for e in entries), unpadded(entry).ndim
        if not ndim:
            raise Unsupported("indexing by a boolean scalar")
        covered = padded(
            t.fill(0, bool, shape[first : first + ndim]), extents[first : first + ndim]
        )
        for axis in range(ndim):
            entry, covered = context.aligned([entry, covered], [axis, axis])
        if unpadded(entry).shape != unpadded(covered).shape:
            raise IndexError(f"a mask of shape {entry.shape} doesn't fit an array of shape {shape}")
        entries += (
            entry.nonzero() if isinstance(entry, np.ndarray) else nonzero(context, None, entry)
        )
    return entries


def _block(context: Context, index: list, places: list[int]) -> tuple[t.Shape, list[Extent]]:
    """The shape that the index arrays broadcast to. Padded ones are aligned, in place."""
    extents: list[Extent] = []
    for back in range(max((unpadded(index[i]).ndim for i in places), default=0), 0, -1):
        having = [i for i in places if unpadded(index[i]).ndim >= back]
        long = [
            i for i in having if extents_of(index[i])[-back] or unpadded(index[i]).shape[-back] != 1
        ]
        axes = [unpadded(index[i]).ndim - back for i in long]
        for i, entry in zip(long, context.aligned([index[i] for i in long], axes)):
            index[i] = entry
        extents.append(extents_of(index[long[0]])[-back] if long else None)
    try:
        return np.broadcast_shapes(*(unpadded(index[i]).shape for i in places)), extents
    except ValueError as error:
        raise IndexError(f"the index arrays don't match: {error}") from None


def _range(context: Context, entry: slice, room: int, extent: Extent) -> tuple:
    """A slice's start, its step, the room that its result needs, and the result's extent."""
    step = 1 if entry.step is None else context.known(entry.step)
    ends = [None if x is None else context.elements(x).item() for x in (entry.start, entry.stop)]
    if not extent and all(x is None or x.op == "fill" for x in ends):
        first, last = (x and int(x.value) for x in ends)
        steps = range(room)[first:last:step]
        return steps.start, step, len(steps), None
    size = extent or t.fill(room, t.INDEX)
    low, high = (t.fill(0, t.INDEX), size) if step > 0 else (t.fill(-1, t.INDEX), size - 1)

    def position(end: Tensor | None, default: Tensor) -> Tensor:
        if end is None or end is size:
            return default if end is None else high
        end = t.cast(end, t.INDEX)
        if step > 0 and end.op == "fill" and end.value >= 0 and default is low:
            return end  # beyond the extent it only makes the slice empty
        return apply("minimum", apply("maximum", t.where(end < 0, end + size, end), low), high)

    start, stop = map(position, ends, (low, high) if step > 0 else (high, low))
    length = size
    if any(ends) or abs(step) > 1:
        span = stop - start if step > 0 else start - stop
        length = span if span is size and step == 1 else apply("maximum", span + (abs(step) - 1), 0)
        length = length if abs(step) == 1 else apply("quotient", length, abs(step))
    # With ends that depend on values, only the whole axis is sure to be enough.
    grows = context.pads_batches or all(x is None or x.op == "fill" for x in ends)
    largest = context.largest(length) if grows else None
    most = len(range(room)[int(start.value) :: step] if start.op == "fill" else range(room)[::step])
    if largest is None:
        context.ranges.setdefault(length, (0, most))
    elif largest < most:
        context.assume(length <= largest)
        most = largest
    return int(start.value) if start.op == "fill" else start, step, most, length


def _in_range(context: Context, index: Any, shape: t.Shape, size: Any, axis: int) -> Tensor:
    """`index` in the given shape, counted from the front. If it strays, the step is refused."""
    is_fixed = isinstance(size, int)
    error = IndexError(
        f"an index is out of bounds for axis {axis}" + f" with size {size}" * is_fixed
    )
    if is_fixed and not isinstance(index, Tensor):
        index = np.asarray(index).astype(t.INDEX).reshape(shape)
        if ((index < -size) | (index >= size)).any():
            raise error
        return t.constant(np.where(index < 0, index + size, index))
    if index.size and not size:
        raise error
    signed, index = index.dtype.kind == "i", as_tensor(index, t.INDEX)
    if signed:
        index = t.where(index < 0, index + size, index)
    strays = (index < 0) | (index >= size)
    context.forbid(strays, error)
    return t.reshape(t.where(strays, 0, index), shape)
