"""NumPy's indexing, as gathers and scatters whose every position is in range."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, Walk
from .context import Context, as_tensor, known


class Selection(NamedTuple):
    walks: list[Walk | None]
    shape: t.Shape
    indices: list[Tensor]


def read(context: Context, node: Any, x: Any, *index: Any) -> Tensor:
    x = as_tensor(x)
    return t.gather(x, *select(context, x.shape, _index_of(context, node, index)))


def write(context: Context, node: Any, x: Any, values: Any, *index: Any) -> Tensor:
    if getattr(node.op, "ignore_duplicates", False) and not node.op.set_instead_of_inc:
        raise Unsupported("an increment that ignores duplicates")
    x = as_tensor(x)
    walks, shape, indices = select(context, x.shape, _index_of(context, node, index))
    mode = "set" if node.op.set_instead_of_inc else "add"
    return t.scatter(mode, x, t.broadcast(as_tensor(values), shape), walks, indices)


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
    index = index + [slice(None)] * (len(shape) - sum(entry is not None for entry in index))
    places = [i for i, entry in enumerate(index) if not isinstance(entry, (slice, type(None)))]
    if any(np.dtype(index[i].dtype).kind == "b" for i in places):
        raise Unsupported("indexing by a boolean mask")
    try:
        block = np.broadcast_shapes(*(index[i].shape for i in places))
    except ValueError as error:
        raise IndexError(f"the index arrays don't match: {error}") from None
    # The index arrays' axes replace them if they are neighbours, and otherwise come first.
    first = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
    ndim = len(index) - len(places) + len(block)

    sizes: list[int] = []
    walks: list[Walk | None] = []
    indices = []
    for i, entry in enumerate(index):
        if i == first:
            sizes.extend(block)
        if entry is None:
            sizes.append(1)
        elif isinstance(entry, slice):
            bounds = slice(known(entry.start), known(entry.stop), known(entry.step))
            steps = range(shape[len(walks)])[bounds]
            walks.append(Walk(steps.start, steps.step, len(sizes)))
            sizes.append(len(steps))
        else:
            own = t.with_rank(as_tensor(entry), len(block)).shape
            placed = (1,) * first + own + (1,) * (ndim - first - len(block))
            rows = _in_range(context, entry, placed, shape[len(walks)], len(walks))
            walks.append(_as_walk(rows))
            if walks[-1] is None:
                indices.append(rows)
    return Selection(walks, tuple(sizes), indices)


def _in_range(context: Context, index: Any, shape: t.Shape, size: int, axis: int) -> Tensor:
    """`index` in the given shape, counted from the front. If it strays, the step is refused."""
    error = IndexError(f"an index is out of bounds for axis {axis} with size {size}")
    if not isinstance(index, Tensor):
        index = np.asarray(index).astype(t.INDEX).reshape(shape)
        if ((index < -size) | (index >= size)).any():
            raise error
        return t.constant(np.where(index < 0, index + size, index))
    if index.size and not size:
        raise error
    signed, index = index.dtype.kind == "i", t.cast(index, t.INDEX)
    if signed:
        index = t.where(index < 0, index + size, index)
    strays = (index < 0) | (index >= size)
    context.forbid(strays, error)
    return t.reshape(t.where(strays, 0, index), shape)


def _as_walk(index: Tensor) -> Walk | None:
    if index.op == "fill":
        return Walk(int(index.value))
    if index.op != "iota":
        return None
    start, steps = index.attr
    axis = next(axis for axis, step in enumerate(steps) if step)
    return Walk(start, steps[axis], axis)
