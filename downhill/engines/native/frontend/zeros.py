"""The gradient of a slice is that slice among zeros. Sums of those are joins, which need no sum."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from .. import tensor as t
from ..tensor import Tensor, Walk

_MOST_PIECES = 64


def placed_among_zeros(base: Tensor, values: Tensor, walks: Sequence[Walk | None]) -> Tensor | None:
    """`base` with `values` added, if they are a run along one axis where it has only zeros."""
    shape = [1 if w is None or w.axis is None else values.shape[w.axis] for w in walks]
    steps = [w for w, n in zip(walks, shape) if w and n > 1]
    axes = [w.axis for w in steps]
    short = [axis for axis, n in enumerate(shape) if n != base.shape[axis]]
    in_order = all(w.step == 1 for w in steps) and axes == sorted(set(axes))  # type: ignore[type-var]
    if not values.size or len(short) > 1 or not in_order or prod(shape) != values.size:
        return None
    values = t.reshape(values, shape)
    if not short:
        return values if base.value == 0 else None
    (axis,) = short
    start = walks[axis].start  # type: ignore[union-attr]
    return _merged(base, [(start, values)], axis)


def joined_sum(a: Tensor, b: Tensor) -> Tensor | None:
    """The sum of two joins, if each has zeros wherever the other has not."""
    if a.op == b.op == "join" and a.shape == b.shape and a.attr == b.attr:
        return _merged(a, _nonzero_pieces(b), b.attr)
    return None


def _nonzero_pieces(join: Tensor) -> list[tuple[int, Tensor]]:
    return [(start, piece) for start, piece in t.pieces(join) if piece.value != 0]


def _merged(base: Tensor, new: list[tuple[int, Tensor]], axis: int) -> Tensor | None:
    if base.value != 0 and (
        base.op != "join" or base.attr != axis or len(base.args) > _MOST_PIECES
    ):
        return None
    zeros = t.fill(0, base.dtype, base.shape)
    old = _nonzero_pieces(base) if base.op == "join" else []
    parts, reached = [], 0
    for start, piece in sorted([*old, *new], key=lambda pair: pair[0]):
        if start < reached:
            return None
        parts += [t.part(zeros, axis, reached, start - reached), piece]
        reached = start + piece.shape[axis]
    return t.concatenate([*parts, t.part(zeros, axis, reached, base.shape[axis] - reached)], axis)
