"""Better forms of sums: as contractions, and in stages that threads can share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .. import tensor as t
from ..rebuilding import rebuilt
from ..tensor import Tensor, Walk

_LEAST_PRODUCTS, _LEAST_STAGED = 4096, 32768  # terms in all
_FEWEST_IN_A_STAGE = 16


class _Sum(NamedTuple):
    terms: Tensor
    axes: Sequence[int]


def _as_sum(x: Tensor) -> _Sum | None:
    """What `t.reduce` was given, if `x` is its result for a sum of floats."""
    is_narrowed = x.op == "cast" and x.dtype == "float32"
    total = x.args[0] if is_narrowed else x
    if total.op != "reduce" or total.attr[0] != "add" or x.dtype.kind != "f":
        return None
    (terms,) = total.args
    terms = terms.args[0] if is_narrowed and terms.op == "cast" else terms
    return _Sum(terms, total.attr[1]) if terms.dtype == x.dtype else None


def with_better_sums(roots: Sequence[Tensor]) -> list[Tensor]:
    order = t.in_order(roots)
    users = t.count_uses(roots, order)
    new: dict[Tensor, Tensor] = {}
    for x in order:
        new[x] = rebuilt(x, [new[arg] for arg in x.args])
        if x.op == "dot" and 1 in (*x.shape[1:], x.args[0].shape[2]):
            # A product with a vector is limited by memory, and gains more from sharing a loop.
            new[x] = t.broadcast(t.summed_products(*new[x].args), x.shape)
        elif found := _as_sum(x):
            (terms, axes), walks = _merged(found, users)
            if users[terms] == 1 and (total := _sum_of_stack(new[terms], axes)):
                new[x] = total
                continue
            better = _contraction(new[terms], axes) or _in_stages(new[terms], axes)
            new[x] = t.gather(better, walks, x.shape) if better else new[x]
    return [new[root] for root in roots]


def _merged(outer: _Sum, users: Counter) -> tuple[_Sum, Sequence[Walk]]:
    """A sum of sums of products as one, and the view of it that equals `outer`.

    That is how channels are mixed after PyTensor's convolution.
    """
    x = outer.terms
    walks = unchanged = t.walks_from(x.ndim, 0, 0)
    if users[x] == 1 and _only_reorders(x):
        x, walks = x.args[0], x.attr
    inner = _as_sum(x) if users[x] == 1 else None
    if not (inner and _is_product(inner.terms)):
        return outer, unchanged
    more = [i for i, walk in enumerate(walks) if walk.axis in outer.axes]
    kept = [Walk(0) if i in more else walk for i, walk in enumerate(walks)]
    return _Sum(inner.terms, sorted([*inner.axes, *more])), kept


def _sum_of_stack(terms: Tensor, axes: Sequence[int]) -> Tensor | None:
    """The sum of a stack of products, without the stack. A weight's gradient may be such a sum."""
    product = terms.args[0] if terms.op == "reshape" else t.whole(terms)
    if product.op != "dot" or product.shape[1:] != terms.shape[-2:]:
        return None
    if list(axes) != [axis for axis, n in enumerate(terms.shape[:-2]) if n > 1]:
        return None
    a, b = product.args
    found = _contraction(t.transpose(a, [0, 1, 2, None]) * t.transpose(b, [0, None, 1, 2]), [0, 2])
    return found and t.reshape(found, (*[1] * (terms.ndim - 2), *terms.shape[-2:]))


def _only_reorders(x: Tensor) -> bool:
    if x.op != "gather" or not x.is_view:
        return False
    moved = [1 if walk.axis is None else x.shape[walk.axis] for walk in x.attr]
    return tuple(moved) == x.args[0].shape and x.size == x.args[0].size


def _is_product(x: Tensor) -> bool:
    """Whether `x` multiplies two arrays, each element of which is used several times."""
    is_large = x.op == "multiply" and x.size >= _LEAST_PRODUCTS
    return is_large and all(arg.size < x.size for arg in x.args)


def _contraction(terms: Tensor, axes: Sequence[int]) -> Tensor | None:
    if not _is_product(terms):
        return None
    shape = [1 if axis in axes else n for axis, n in enumerate(terms.shape)]
    rows, columns = (prod(n for n, own in zip(shape, x.shape) if own == 1) for x in terms.args)
    if min(rows, columns) < 2 or rows * columns < 16:
        return None
    return Tensor("contraction", terms.args, shape, terms.dtype, tuple(axes))


def _in_stages(terms: Tensor, axes: Sequence[int]) -> Tensor | None:
    """A sum for each channel of a batch, as one along each row and then one over the rows.

    The first stage reads memory in order, on any number of threads, and needs no wider type.
    """
    sizes = [terms.shape[axis] for axis in axes]
    if len(axes) < 2 or not _LEAST_STAGED <= terms.size > prod(sizes):
        return None
    rest = next((i for i in range(len(axes))[::-1] if prod(sizes[i:]) >= _FEWEST_IN_A_STAGE), 0)
    if prod(terms.shape[: axes[0]]) > 1 or not rest:
        return None
    return t.reduce("add", t.reduce("add", terms, axes[rest:]), axes[:rest])
