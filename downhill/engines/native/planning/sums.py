"""Better forms of sums: as contractions, and in stages that threads can share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod

from .. import tensor as t
from ..rebuilding import rebuilt
from ..tensor import Tensor

_LEAST_PRODUCTS = 4096


def _is_sum(x: Tensor) -> bool:
    return x.op == "reduce" and x.attr[0] == "add" and x.dtype.kind == "f"


def terms_of(total: Tensor) -> Tensor:
    """What a sum adds up, before any widening."""
    (x,) = total.args
    return x.args[0] if x.op == "cast" and x.dtype == "float64" else x


def with_merged_sums(roots: Sequence[Tensor]) -> list[Tensor]:
    """Sums of sums of products as single ones. PyTensor's way to mix channels is such a sum."""
    order = t.in_order(roots)
    users = Counter([*roots, *(arg for x in order for arg in x.args)])
    new: dict[Tensor, Tensor] = {}
    for x in order:
        new[x] = rebuilt(x, [new[arg] for arg in x.args])
        if not _is_sum(x):
            continue
        (inner,), walks = x.args, t.walks_from(x.ndim, 0, 0)
        while users[inner] == 1 and inner.dtype.kind == "f" and _has_same_elements(inner):
            if inner.op == "gather":
                walks = [w if w.axis is None else w.after(walks[w.axis]) for w in inner.attr]
            inner = inner.args[0]
        if users[inner] == 1 and _is_sum(inner) and _is_product(terms_of(inner)):
            more = [i for i, walk in enumerate(walks) if walk.axis in x.attr[1]]
            total = t.reduce("add", new[terms_of(inner)], [*inner.attr[1], *more])
            walks = [t.Walk(0) if i in more else walk for i, walk in enumerate(walks)]
            new[x] = t.cast(t.gather(total, walks, x.shape), x.dtype)
    return [new[root] for root in roots]


def _has_same_elements(x: Tensor) -> bool:
    """Whether `x` is a cast, or a view that only reorders or flips axes."""
    if x.op != "gather" or not x.is_view:
        return x.op == "cast"
    moved = [1 if walk.axis is None else x.shape[walk.axis] for walk in x.attr]
    return tuple(moved) == x.args[0].shape and x.size == x.args[0].size


def _is_product(x: Tensor) -> bool:
    """Whether `x` multiplies two arrays, each element of which is used several times."""
    is_large = x.op == "multiply" and x.dtype.kind == "f" and x.size >= _LEAST_PRODUCTS
    return is_large and all(arg.size < x.size for arg in x.args)


def as_contraction(x: Tensor) -> Tensor:
    """`x`, or if it is like a matrix product, the same as a contraction."""
    if not _is_sum(x) or not _is_product(terms := terms_of(x)):
        return x
    rows, columns = (
        prod(n for n, other in zip(x.shape, arg.shape) if other == 1) for arg in terms.args
    )
    if min(rows, columns) < 2 or rows * columns < 16:
        return x
    return t.cast(Tensor("contraction", terms.args, x.shape, terms.dtype, x.attr[1]), x.dtype)
