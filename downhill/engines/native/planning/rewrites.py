"""Replacing tensors by equal ones that make better kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from .. import tensor as t
from ..tensor import Tensor, Walk
from .pieces import in_pieces
from .sparsity import Rows
from .statements import WIDE, is_at_hand
from .sums import with_better_sums

_LEAST_HALVED = 16384  # elements of a weight matrix


def rewrite(
    outputs: Sequence[Tensor], updates: dict[Tensor, Tensor], in_loop: bool
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    roots = with_better_sums([*outputs, *updates.values()])
    roots = in_pieces(roots) if in_loop else roots
    outputs, updates = roots[: len(outputs)], dict(zip(updates, roots[len(outputs) :]))
    rows = Rows()
    new: dict[Tensor, Tensor] = {}
    for x in t.in_order([*outputs, *updates.values()]):
        y = x.with_args(new[arg] for arg in x.args) if x.args else x
        if x.op == "reduce" and x.attr == ("add", (1,)) and _is_one_per_row(_terms(x)):
            y = t.cast(t.reshape(new[_terms(x).args[1]], x.shape), x.dtype)
        elif _is_one_per_row(x):
            y = _one_hot(y)
        elif x.op == "scatter" and x.attr[0] == "add" and 2 * x.args[1].size > x.size:
            y = _padded_sum(y)
        elif x.op == "dot" and not in_loop:
            y = _halved(y)
        new[x] = rows.visit(y)
    roots = [*(new[x] for x in outputs), *(rows.update(old, new[x]) for old, x in updates.items())]
    roots = _with_addends(roots)
    return roots[: len(outputs)], dict(zip(updates, roots[len(outputs) :]))


def _with_addends(roots: Sequence[Tensor]) -> list[Tensor]:
    """A product adds an array that is at hand, such as a bias, as it writes its result."""
    order = t.in_order(roots)
    users = t.count_uses(roots, order)
    new: dict[Tensor, Tensor] = {}
    for x in order:
        new[x] = x.with_args(new[arg] for arg in x.args) if x.args else x
        for term, other in permutations(x.args) if x.op == "add" else ():
            path = [term]
            while path[-1].op == "reshape" or t.whole(path[-1]) is not path[-1]:
                path.append(path[-1].args[0])
            product = new[path[-1]]
            is_plain = product.op == "dot" and not product.attr and len(product.args) == 2
            if not (is_plain and term.shape == x.shape and all(users[y] == 1 for y in path)):
                continue
            shapes = {x.size: product.shape, product.shape[2]: (1, 1, product.shape[2])}
            if other.size in shapes and other.shape[-1] == product.shape[2] >= WIDE:
                addend = t.broadcast(t.reshape(new[other], shapes[other.size]), product.shape)
                if is_at_hand(addend):
                    new[x] = t.reshape(product.with_args([*product.args, addend]), x.shape)
    return [new[root] for root in roots]


def _terms(total: Tensor) -> Tensor:
    """What a sum adds up, before any widening."""
    (x,) = total.args
    return x.args[0] if x.op == "cast" and x.dtype == "float64" else x


def _is_one_per_row(x: Tensor) -> bool:
    """Whether `x` is zero but for one value in each row, as the gradient of picking labels is."""
    return (
        x.op == "scatter"
        and x.attr[1] == (Walk(0, 1, 0), None)
        and x.args[0].value == 0
        and x.args[1].shape == x.shape[:1]
        and x.shape[1] < 2**31
    )


def _one_hot(x: Tensor) -> Tensor:
    values, columns = (t.transpose(arg, [0, None]) for arg in x.args[1:])
    chosen = t.equal(t.positions(x.shape, 1, "int32"), t.cast(columns, "int32"))
    return t.broadcast(t.where(chosen, values, 0), x.shape)


def _padded_sum(x: Tensor) -> Tensor:
    """An increment of most of an array as a sum with zeros around it, which fuses with others."""
    (base, values, *_), (_, walks) = x.args, x.attr
    if not t.corner(walks, values.shape):
        return x
    for axis, walk in enumerate(walks):
        margins = walk.start, x.shape[axis] - values.shape[axis] - walk.start
        before, after = (
            [t.fill(0, x.dtype, (*values.shape[:axis], n, *values.shape[axis + 1 :]))] * (n > 0)
            for n in margins
        )
        values = t.concatenate([*before, values, *after], axis)
    return base + values


def _halved(x: Tensor) -> Tensor:
    """A product with a large weight matrix as the sum of those with its two halves.

    Each thread then reads the rows of the matrix that it also updates, and they stay in its cache.
    The number of threads plays no part, so that it changes no result.
    """
    (a, b), (stack, rows, columns) = x.args, x.shape
    inner = a.shape[2]
    transposed = b.op == "gather" and b.attr[-1] is not None and b.attr[-1].axis == 1
    if stack > 1 or transposed or inner < 2 * rows or inner * columns < _LEAST_HALVED:
        return x
    halves = Tensor("dot", x.args, (2, rows, columns), x.dtype, 2)
    total = t.part(halves, 0, 0, 1) + t.part(halves, 0, 1, 1)
    return total + t.part(a, 2, inner - 1, 1) * t.part(b, 1, inner - 1, 1) if inner % 2 else total
