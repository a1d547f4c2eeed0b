"""Operations on whole arrays: cutting, joining, reshaping, reducing and multiplying."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from .core import (
    BOOL,
    IDENTITIES,
    Memory,
    Shape,
    Tensor,
    Walk,
    broadcast,
    cast,
    compact,
    fill,
    gather,
    row_major,
    source,
    transpose,
)


def without_repeats(x: Tensor, axes: Iterable[int]) -> Tensor:
    """`x` with size 1 along those of `axes` where it is only broadcast."""
    least = compact(x).shape
    shape = [least[axis] if axis in axes else n for axis, n in enumerate(x.shape)]
    return broadcast(compact(x), shape)


def scatter(
    mode: str,
    x: Tensor,
    values: Tensor,
    walks: Sequence[Walk | None],
    indices: Sequence[Tensor] = (),
) -> Tensor:
    """`mode` is ``'add'`` or ``'set'``. Elements are taken in row-major order, so the last wins."""
    if not values.size:
        return x
    return Tensor(
        "scatter", (x, cast(values, x.dtype), *indices), x.shape, x.dtype, (mode, tuple(walks))
    )


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if prod(shape) != x.size:
        raise ValueError(f"can't reshape an array of shape {x.shape} to {shape}")
    if x.op == "fill" or not x.size:
        return fill(x.value if x.op == "fill" else 0, x.dtype, shape)
    long_axes = [axis for axis, n in enumerate(x.shape) if n != 1]
    if [x.shape[axis] for axis in long_axes] == [n for n in shape if n != 1]:
        return transpose(x, [None if n == 1 else long_axes.pop(0) for n in shape])
    if x.op == "source" and (found := reshaped_source(x, shape)):
        return found
    base = x.args[0] if x.op == "gather" and x.is_view else x
    if base.op == "result":
        memory = base.attr if base is x else viewed(base.attr, x.attr, x.ndim)
        steps = zip(memory.strides, row_major(x.shape, x.dtype.itemsize), x.shape)
        if all(found == wanted or n == 1 for found, wanted, n in steps):
            memory = memory._replace(strides=row_major(shape, x.dtype.itemsize))
            return Tensor("result", base.args, shape, x.dtype, memory)
    if x.op == "reshape" or whole(x) is not x:
        return reshape(x.args[0], shape)
    if shape[-2:] == x.shape[-2:] and _has_turned_matrices(x):  # which are slow to copy
        return _turned(reshape(_turned(x), (*shape[:-2], shape[-1], shape[-2])))
    return Tensor("reshape", (x,), shape, x.dtype)


def _has_turned_matrices(x: Tensor) -> bool:
    """Whether `x` is a view whose last axis but one runs along the last of what it shows."""
    return x.op == "gather" and x.is_view and x.attr[-1].axis == x.ndim - 2


def _turned(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def reshaped_source(x: Tensor, shape: Shape) -> Tensor | None:
    if x.attr.strides != row_major(x.shape, x.dtype.itemsize):
        return None
    memory = x.attr._replace(strides=row_major(shape, x.dtype.itemsize))
    return source(memory, shape, x.dtype, *x.args)


def whole(x: Tensor) -> Tensor:
    """What `x` is a view of, if it only adds or drops axes of size 1, and otherwise `x`."""
    if x.op != "gather" or not x.is_view or x.size != x.args[0].size:
        return x
    moving = [walk for walk in x.attr if walk.axis is not None]
    in_order = moving == [Walk(0, 1, axis) for axis, n in enumerate(x.shape) if n > 1]
    return x.args[0] if in_order else x


def viewed(memory: Memory, walks: Sequence[Walk], ndim: int) -> Memory:
    """Where a view of an array in this `memory` is."""
    pairs = list(zip(walks, memory.strides))
    strides = [sum(w.step * k for w, k in pairs if w.axis == axis) for axis in range(ndim)]
    offset = memory.offset + sum(w.start * k for w, k in pairs)
    return memory._replace(strides=tuple(strides), offset=offset)


def flip(x: Tensor, axis: int) -> Tensor:
    walks = [Walk(n - 1, -1, i) if i == axis else Walk(0, 1, i) for i, n in enumerate(x.shape)]
    return gather(x, walks, x.shape)


def part(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    shape = [length if i == axis else n for i, n in enumerate(x.shape)]
    return gather(x, walks_from(x.ndim, axis, start), shape)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ValueError(f"can't join arrays of shapes {[x.shape for x in parts]} on axis {axis}")
    shape, dtype = list(parts[0].shape), parts[0].dtype
    shape[axis] = sum(x.shape[axis] for x in parts)
    flat = (x.args if x.op == "join" and x.attr == axis else [x] for x in parts)
    parts = _with_fills_merged([x for some in flat for x in some if x.shape[axis]], axis)
    if 0 in shape:
        return fill(0, dtype, shape)
    return parts[0] if len(parts) == 1 else Tensor("join", parts, shape, dtype, axis)


def _with_fills_merged(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    merged: list[Tensor] = []
    for x in parts:
        if merged and x.op == merged[-1].op == "fill" and x.attr == merged[-1].attr:
            length = merged.pop().shape[axis] + x.shape[axis]
            x = fill(x.value, x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        merged.append(x)
    return merged


def corner(walks: Sequence[Walk | None], shape: Shape) -> list[int] | None:
    """Where a part of this `shape` starts, if the walks take a plain run along each axis."""
    steps = (
        walk is not None and (walk[1:] == (1, axis) or (n == 1 and walk.axis in (None, axis)))
        for axis, (walk, n) in enumerate(zip(walks, shape))
    )
    is_run = len(walks) == len(shape) and 0 not in shape and all(steps)
    return [walk.start for walk in walks if walk] if is_run else None


def walks_from(ndim: int, axis: int, start: int) -> list[Walk]:
    return [Walk(start * (i == axis), 1, i) for i in range(ndim)]


def neutral(op: str, dtype: np.dtype) -> Any:
    """The value that leaves a reduction by `op` as it is."""
    if op in ("add", "multiply") or dtype == BOOL:
        return int(op in ("multiply", "minimum"))
    if dtype.kind == "f":
        return -np.inf if op == "maximum" else np.inf
    return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max


# Longer ones are taken in float64. The libraries do that for sums, but leave products to BLAS.
LONGEST_SUM, LONGEST_DOT = 512, 4096


def reduce(op: str, x: Tensor, axes: Iterable[int], longest: int = LONGEST_SUM) -> Tensor:
    """Combine along `axes` by ``add``, ``multiply``, ``maximum`` or ``minimum``, keeping them."""
    axes = tuple(sorted({axis % x.ndim for axis in axes if x.shape[axis] != 1}))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    if not axes:
        return x
    if not x.size:
        if op not in IDENTITIES and x.dtype != BOOL and 0 not in shape:
            raise ValueError(f"an array of shape {x.shape} has no {op}")
        return fill(neutral(op, x.dtype), x.dtype, shape)
    wide = x.dtype
    long = x.size // prod(shape) > longest
    if x.dtype == BOOL:
        wide = np.dtype("int32")
    elif x.dtype == "float32" and (op == "multiply" or (op == "add" and long)):
        wide = np.dtype("float64")
    return cast(Tensor("reduce", (cast(x, wide),), shape, wide, (op, axes)), x.dtype)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Stacked matrix products of arrays of rank 3."""
    (_, rows, inner), (_, other, columns) = a.shape, b.shape
    if inner != other:
        raise ValueError(f"can't multiply matrices of shapes {a.shape[1:]} and {b.shape[1:]}")
    (count,) = np.broadcast_shapes(a.shape[:1], b.shape[:1])
    if a.dtype.kind != "f" or 0 in (count, rows, inner, columns):
        return summed_products(a, b)
    stacks = broadcast(a, (count, rows, inner)), broadcast(b, (count, inner, columns))
    return Tensor("dot", stacks, (count, rows, columns), a.dtype)


def summed_products(a: Tensor, b: Tensor) -> Tensor:
    """What `dot` gives, as elementwise work and a sum."""
    products = transpose(a, [0, 1, 2, None]) * transpose(b, [0, None, 1, 2])
    return transpose(reduce("add", products, [2], LONGEST_DOT), [0, 1, 3])
