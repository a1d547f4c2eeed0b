"""Copies of expressions: with parts replaced, or element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

import numpy as np

from . import tensor as t
from .tensor import Tensor, Walk


def substitute(
    roots: Sequence[Tensor],
    new: dict[Tensor, Tensor],
    rewrite: Callable[[Tensor], Tensor] | None = None,
    within: Callable[[Tensor], object] | None = None,
) -> list[Tensor]:
    """`roots` with the replacements in `new`, which gains all that is visited.

    `rewrite` may replace each copy. Only the arguments of what is `within` are visited.
    """

    def args_of(x: Tensor) -> Sequence[Tensor]:
        return () if x in new or (within and not within(x)) else x.args

    for x in t.in_order(roots, args_of):
        if x not in new:
            y = rebuilt(x, [new[arg] for arg in x.args]) if args_of(x) else x
            new[x] = rewrite(y) if rewrite else y
    return [new[root] for root in roots]


def rebuilt(x: Tensor, args: Sequence[Tensor]) -> Tensor:
    """The operation of `x` on other arguments of the same shapes, simplified anew."""
    if tuple(args) == x.args:
        return x
    if x.op == "gather":
        return t.gather(args[0], x.attr, x.shape, args[1:])
    if x.op == "reshape":
        return t.reshape(args[0], x.shape)
    if x.is_elementwise and x.op != "copy":
        return t.broadcast(elementwise(x, args), x.shape)
    return x.with_args(args)


def elementwise(x: Tensor, args: Sequence[Tensor]) -> Tensor:
    """The elementwise operation of `x` on arguments of any shapes."""
    return args[0] if x.op == "broadcast" else t.apply(x.op, *args, dtype=x.dtype, attr=x.attr)


class Elements:
    """Small tensors as formulas of scalars.

    What `is_whole`, or can't be taken apart, stays as it is, and its elements are views of it.
    """

    def __init__(self, is_whole: Callable[[Tensor], bool]) -> None:
        self.is_whole = is_whole
        self.known: dict[Tensor, np.ndarray] = {}

    def of(self, root: Tensor) -> np.ndarray:
        """An array of tensors of rank 0."""
        for x in t.in_order([root], lambda x: x.args if self._is_pending(x) else ()):
            if self._is_pending(x):
                self.known[x] = self._take_apart(x)
        return self._all(root)

    def _is_pending(self, x: Tensor) -> bool:
        if x in self.known or self.is_whole(x):
            return False
        if x.op == "scatter":
            return len(x.args) == 2
        return x.is_elementwise or x.op in ("gather", "iota", "join", "reshape", "reduce", "dot")

    def _all(self, x: Tensor) -> np.ndarray:
        return self.known[x] if x in self.known else _tabulate(x.shape, partial(self._at, x))

    def _at(self, x: Tensor, index: Iterable[int]) -> Tensor:
        index = tuple(i if n > 1 else 0 for i, n in zip(index, x.shape))
        return self.known[x][index] if x in self.known else t.gather(x, list(map(Walk, index)), ())

    def _take_apart(self, x: Tensor) -> np.ndarray:
        if x.op == "join":
            return np.concatenate(list(map(self._all, x.args)), x.attr)
        if x.op == "reshape":
            return self._all(x.args[0]).reshape(x.shape)
        if x.op == "scatter":
            (mode, walks), found = x.attr, self._all(x.args[0]).copy()
            for index, value in np.ndenumerate(self._all(x.args[1])):
                place = tuple(walk.at(index) for walk in walks)
                found[place] = found[place] + value if mode == "add" else value
            return found
        return _tabulate(x.shape, partial(self._element, x))

    def _element(self, x: Tensor, index: tuple[int, ...]) -> Tensor:
        if x.op == "iota":
            return t.fill(x.attr[0] + sum(i * k for i, k in zip(index, x.attr[1])), x.dtype)
        if x.op == "gather" and x.is_view:
            return self._at(x.args[0], [walk.at(index) for walk in x.attr])
        if x.op == "gather":
            walks = [walk and Walk(walk.at(index)) for walk in x.attr]
            return t.gather(x.args[0], walks, (), [self._at(arg, index) for arg in x.args[1:]])
        if x.op == "reduce":
            op, axes = x.attr
            terms = self._all(x.args[0])[
                tuple(slice(None) if axis in axes else i for axis, i in enumerate(index))
            ]
            return reduce(partial(t.apply, op), terms.flat)
        if x.op == "dot":
            (a, b), (s, i, j) = x.args, index
            products = (self._at(a, (s, i, k)) * self._at(b, (s, k, j)) for k in range(a.shape[2]))
            return reduce(partial(t.apply, "add"), products)
        return elementwise(x, [self._at(arg, index) for arg in x.args])


def _tabulate(shape: t.Shape, element: Callable[[tuple[int, ...]], Tensor]) -> np.ndarray:
    table = np.empty(shape, object)
    for index in np.ndindex(shape):
        table[index] = element(index)
    return table
