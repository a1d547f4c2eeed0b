"""Sparse matrices, in products with dense ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, Walk
from . import operations
from .context import Context, Translation, translates
from .values import Sparse, as_tensor

SPARSE: dict[str, Translation] = {"Shape": operations.shape_of, "Shape_i": operations.length_of}


def _as_sparse(x: Any) -> Sparse:
    if isinstance(x, Sparse):
        return x
    entries = x.tocoo()
    rows, columns = (as_tensor(index, t.INDEX) for index in (entries.row, entries.col))
    return Sparse(x.shape, rows, columns, as_tensor(entries.data), t.fill(x.nnz, t.INDEX))


def _real(x: Sparse, values: Tensor) -> Tensor:
    """`values` has a row for each entry. Those for the padding become zero."""
    if x.count.value == x.data.size:
        return values
    return t.where(t.positions(values.shape, 0) < x.count, values, 0)


@translates("Transpose", SPARSE)
def _transpose(context: Context, node: Any, x: Any) -> Sparse:
    x = _as_sparse(x)
    return replace(x, shape=x.shape[::-1], rows=x.columns, columns=x.rows)


@translates("Cast", SPARSE)
def _cast(context: Context, node: Any, x: Any) -> Sparse:
    x = _as_sparse(x)
    return replace(x, data=t.cast(x.data, node.outputs[0].dtype))


@translates("DenseFromSparse", SPARSE)
def _dense(context: Context, node: Any, x: Any) -> Tensor:
    x = _as_sparse(x)
    zeros = t.fill(0, x.data.dtype, x.shape)
    return t.scatter("add", zeros, _real(x, x.data), [None, None], [x.rows, x.columns])


@translates("Dot StructuredDot", SPARSE)
def _dot(context: Context, node: Any, a: Any, b: Any) -> Tensor:
    left, right = map(context.library.is_sparse, node.inputs)
    if left and right:
        raise Unsupported("a product of two sparse matrices")
    dtype = node.outputs[0].dtype
    if left:
        return _times_dense(_as_sparse(a), as_tensor(b, dtype))
    turned = lambda x: t.transpose(x, range(x.ndim)[::-1])  # noqa: E731
    return turned(_times_dense(_transpose(context, node, b), turned(as_tensor(a, dtype))))


def _times_dense(a: Sparse, b: Tensor) -> Tensor:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"can't multiply matrices of shapes {a.shape} and {b.shape}")
    walks = [None, Walk(0, 1, 1)][: b.ndim]
    rows, columns, data = (t.transpose(x, [0, None][: b.ndim]) for x in (a.rows, a.columns, a.data))
    terms = t.cast(data, b.dtype) * t.gather(b, walks, (data.size, *b.shape[1:]), [columns])
    zeros = t.fill(0, b.dtype, (a.shape[0], *b.shape[1:]))
    return t.scatter("add", zeros, _real(a, terms), walks, [rows])
