"""Cumulative sums and products, sorting, searching, and the positions of what is true."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..calls import Routine, call
from ..loops import Loop
from ..tensor import INDEX, Tensor, Walk, apply
from .context import Context, translates
from .values import Padded, as_tensor, filled

_UNROLLED = 6  # the longest axis that is accumulated without a loop


def _moved(x: Tensor, axis: int, to: int) -> Tensor:
    order = [i for i in range(x.ndim) if i != axis % x.ndim]
    order.insert(to % x.ndim, axis % x.ndim)
    return t.transpose(x, order)


def cumulative(op: str, x: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    if length <= _UNROLLED:
        terms = (t.part(x, axis, i, 1) for i in range(length))
        return t.concatenate([*accumulate(terms, lambda a, b: apply(op, a, b))] or [x], axis)
    loop, rows = Loop(length), _moved(x, axis, 0)
    total = loop.carry(t.fill(op == "multiply", x.dtype, rows.shape[1:]))
    loop.close({total: apply(op, total, loop.row(rows))})
    return _moved(t.part(loop.history(total), 0, 1, length), 0, axis)


@translates("CumOp")
def _cumulative(context: Context, node: Any, x: Any) -> Tensor:
    x, axis = as_tensor(x, node.outputs[0].dtype), node.op.axis
    x, axis = (t.reshape(x, [x.size]), 0) if axis is None else (x, axis % x.ndim)
    return cumulative("add" if node.op.mode == "add" else "multiply", x, axis)


def _keys(x: Tensor) -> Tensor:
    """Integers in the order in which NumPy sorts the values, which puts NaN last."""
    if x.dtype.kind != "f":
        return t.cast(x, INDEX) ^ (-(2**63) if x.dtype == "uint64" else 0)
    bits = apply("bitcast", abs(t.cast(x, "float64")), dtype=INDEX)
    return t.where(t.is_nan(x), 2**63 - 1, t.where(x < 0, -bits, bits))


@translates("SortOp ArgSortOp")
def _sort(context: Context, node: Any, x: Any, *axis: Any) -> Tensor:
    x, along = as_tensor(x), context.known(axis[0]) if axis else node.op.axis
    rows = _moved(x, along, -1)
    length = rows.shape[-1]
    order = t.broadcast(t.positions(rows.shape, x.ndim - 1), rows.shape)
    if length > 1 and x.size:
        keys = t.reshape(_keys(rows), (x.size // length, 1, length))
        spare = t.empty((x.size // length, 2, length), INDEX)
        order = t.reshape(t.part(call(Routine("argsort"), [keys, spare])[1], 1, 0, 1), rows.shape)
    if context.library.operation(node) == "SortOp":
        walks = [*(Walk(0, 1, i) for i in range(x.ndim - 1)), None]
        order = t.gather(rows, walks, rows.shape, [order])
    return t.cast(_moved(order, -1, along), node.outputs[0].dtype)


@translates("SearchsortedOp")
def _search(context: Context, node: Any, ordered: Any, wanted: Any, *sorter: Any) -> Tensor:
    common = np.promote_types(ordered.dtype, wanted.dtype)
    ordered, wanted = (_keys(as_tensor(x, common)) for x in (ordered, wanted))
    size = ordered.size
    for order in sorter:
        order = t.clamp(as_tensor(order, INDEX), 0, size - 1)
        ordered = t.gather(ordered, [None], order.shape, [order])
    before = t.fill(0, INDEX, wanted.shape)  # by bisection, how many are known to come before it
    for bit in reversed(range(size.bit_length())):
        more = apply("minimum", before + (1 << bit), size)
        last = t.gather(ordered, [None], wanted.shape, [more - 1])
        before = t.where(last < wanted if node.op.side == "left" else last <= wanted, more, before)
    return t.cast(before, node.outputs[0].dtype)


@translates("Nonzero")
def nonzero(context: Context, node: Any, x: Any) -> list[Any]:
    mask = as_tensor(filled(x, 0), bool)
    size, flat = mask.size, t.reshape(mask, [mask.size])
    if not size:
        raise Unsupported("the positions in an empty mask")
    counts = cumulative("add", t.cast(flat, INDEX), 0)
    count = t.gather(counts, [Walk(size - 1)], ())
    context.ranges[count] = 0, size
    places = [t.where(flat, counts - 1, size)]  # what is false goes to a spare place
    found = []
    for axis in range(mask.ndim):
        values = t.reshape(t.broadcast(t.positions(mask.shape, axis), mask.shape), [size])
        packed = t.scatter("set", t.fill(0, INDEX, [size + 1]), values, [None], places)
        found.append(Padded(t.part(packed, 0, 0, size), (count,)))
    if node and node.outputs[0].ndim == 2:  # Theano gives them as the rows of one matrix
        rows = [t.with_rank(x.tensor, 2) for x in found]
        return [Padded(t.concatenate(rows, 0), (None, count))]
    return found
