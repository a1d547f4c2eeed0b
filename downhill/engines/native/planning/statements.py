"""Which tensors are stored, and each stored one as a scalar formula in a loop.

In a formula, a ``load`` reads a stored tensor or a source: its `attr` is that tensor and a `Walk`,
`Strides` or None for each axis, as for a gather. An ``iota`` counts along the loop's axes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Union

import numpy as np

from .. import tensor as t
from ..kinds import Kind
from ..tensor import Tensor, Walk
from . import elementary, gamma

Position = tuple[Union[Walk, Tensor], ...]
_FUNCTIONS = {**elementary.FUNCTIONS, **gamma.FUNCTIONS}
_CHEAP = frozenset(["add", "subtract", "multiply", "negative", "cast"])
_COSTS = {**dict.fromkeys([*_CHEAP, "maximum", "minimum"], 1), "divide": 4}
_LARGE, _MOST_COST, _MOST_REPEATS = 100_000, 8, 8
WIDE = 32  # columns, with which an array may as well be row-major
PRODUCTS = ("dot", "contraction")
_DEEPEST = 48  # operations in a row, which bounds the recursion


class Strides(NamedTuple):
    """A position that moves along several of the loop's axes, as that in a window does."""

    start: int
    steps: tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Statement:
    """``target = value`` at each point of a loop, or with `combine`, ``target += value`` etc.

    `target` is a load. `reduced` holds the loop's axes along which it stays put in a reduction.
    """

    loop: t.Shape
    target: Tensor
    value: Tensor
    combine: str | None = None
    reduced: tuple[int, ...] = ()
    #: Each tensor that is read, and whether only ever at the loop's own position.
    reads: dict[Tensor, bool] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = {}
        for load in t.in_order([self.value, *self.target.args]):
            if load.op == "load":
                x = load.attr[0]
                self.reads[x] = self.reads.get(x, True) and is_aligned(load, self.loop)

    @property
    def tensor(self) -> Tensor:
        return self.target.attr[0]


def is_aligned(load: Tensor, loop: t.Shape) -> bool:
    x, walks = load.attr
    return loop_over(x.shape) == (loop, walks)


def loop_over(shape: t.Shape) -> tuple[t.Shape, Position]:
    """The loop that visits an array, which skips axes of size 1, and the position in the array."""
    long_axes = [axis for axis, n in enumerate(shape) if n != 1]
    position = tuple(
        Walk(0, 1, long_axes.index(axis)) if n != 1 else Walk(0) for axis, n in enumerate(shape)
    )
    return tuple(shape[axis] for axis in long_axes), position


def choose_stored(roots: Sequence[Tensor]) -> set[Tensor]:
    """Store what can't be computed on the fly, and what would otherwise be computed repeatedly."""
    order = t.in_order(roots)
    stored = {x for x in order if x.kind is Kind.STORED or x.op == "copy"}
    for x in order:
        for arg in x.args if x.op in PRODUCTS else ():
            while _is_in_place(arg):
                arg = arg.args[0]
            stored.update([arg] if arg.kind is not Kind.PLACED else [])
        if x.op == "reshape":
            stored.add(x.args[0])
        if x.op == "block":
            read = (arg for arg, place in zip(x.args, x.attr.places) if place.op == "alias")
            stored.update(arg for arg in read if arg.kind is not Kind.PLACED)
    quick = _quicker_than_memory(order, stored)
    evaluations = Counter({root: root.size for root in roots})
    depth: Counter[Tensor] = Counter()
    for x in reversed(order):
        allowed = x.size * (_MOST_REPEATS if x in quick else 1)
        wasteful = evaluations[x] > allowed and not _is_free(x)
        if x.args and x.op != "source" and (wasteful or depth[x] > _DEEPEST):
            stored.add(x)
        for i, arg in enumerate(x.args):
            if x not in stored:
                count, depth[arg] = evaluations[x], max(depth[arg], depth[x] + 1)
            elif x.op == "scatter" and i:
                count = x.args[1].size
            else:
                count = x.size if x.is_elementwise or x.op == "gather" else arg.size
            evaluations[arg] += count * (arg not in x.args[:i])
    return stored


def _quicker_than_memory(order: Sequence[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """Large arrays that are a few operations on one other: a bias, a scale, a rectifier."""
    origins: dict[Tensor, tuple[Tensor, int]] = {}  # that array, and the cost
    for x in (x for x in order if x.size >= _LARGE):
        large = {arg for arg in x.args if 8 * arg.size > x.size}
        if x in stored or x.kind is Kind.PLACED:
            origins[x] = x, 0
        elif (x.is_view or x.op in _COSTS) and large <= origins.keys():
            arrays = {origins[arg][0] for arg in large}
            cost = _COSTS.get(x.op, 0) + sum(origins[arg][1] for arg in large)
            if len(arrays) == 1 and cost <= _MOST_COST and x.dtype.itemsize >= 4:
                origins[x] = arrays.pop(), cost
    return set(origins)


def _is_in_place(x: Tensor) -> bool:
    """Whether `x` is a view, windows, or moved by a number in memory, as a loop's row is."""
    if x.op != "gather" or x.is_view:
        return x.is_view
    indices = (index.args[0] if index.is_view else index for index in x.args[1:])
    return all(i.op == "iota" or (i.op == "source" and not i.ndim and not i.args) for i in indices)


def is_at_hand(x: Tensor) -> bool:
    """Whether `x` can be read where it lies, with no kernel before it."""
    while _is_in_place(x):
        x = x.args[0]
    return x.kind is Kind.PLACED


def _is_free(x: Tensor) -> bool:
    """Whether computing `x` again costs no more than reading it."""
    arrays = [arg for arg in x.args if arg.size > 1]
    cheap = x.op in _CHEAP and len(arrays) == 1 and arrays[0].kind is Kind.PLACED
    return cheap or _is_in_place(x)


class Formulas:
    """`homes` holds the sources that some of the `stored` tensors are written to."""

    def __init__(self, stored: set[Tensor], homes: dict[Tensor, Tensor]) -> None:
        self.stored, self.homes = stored, homes
        self._known: dict[tuple[Tensor, Position], Tensor] = {}

    def assignment(self, target: Tensor, x: Tensor) -> Statement:
        loop, position = loop_over(x.shape)
        return Statement(loop, self.load(target, position), self.read(x, position))

    def definition(self, x: Tensor) -> Statement:
        """The statement that computes an elementwise `x`, a lookup or a reduction."""
        if x.op != "reduce":
            loop, position = loop_over(x.shape)
            return Statement(loop, self.load(x, position), self._compute(x, position))
        op, axes = x.attr
        loop, position = loop_over(x.args[0].shape)
        reduced = tuple(position[axis].axis for axis in axes)  # type: ignore[union-attr]
        target = self.load(x, _broadcast(x, position))
        return Statement(loop, target, self.read(x.args[0], position), op, reduced)  # type: ignore[arg-type]

    def scattering(self, target: Tensor, x: Tensor) -> Statement:
        """The statement that puts a scatter's values in `target`, which holds its base."""
        (_, values, *indices), (mode, walks) = x.args, x.attr
        loop, position = loop_over(values.shape)
        place = self.load(target, self._follow(walks, indices, position))
        return Statement(loop, place, self.read(values, position), "add" if mode == "add" else None)

    def read(self, x: Tensor, position: Position) -> Tensor:
        position = _broadcast(x, position)
        if (x, position) not in self._known:
            in_memory = x in self.stored or x.kind is Kind.PLACED
            self._known[x, position] = (self.load if in_memory else self._compute)(x, position)
        return self._known[x, position]

    def load(self, x: Tensor, position: Position) -> Tensor:
        walks = tuple(
            p if isinstance(p, Walk) else Strides(*p.attr) if p.op == "iota" else None
            for p in position
        )
        args = [p for p, walk in zip(position, walks) if isinstance(p, Tensor) and not walk]
        place = self.homes.get(x.args[0] if x.op == "reshape" else x, x)
        if place.op == "source":
            args += [self.read(arg, ()) for arg in place.args]
        return Tensor("load", args, (), x.dtype, (x, walks))

    def _compute(self, x: Tensor, position: Position) -> Tensor:
        if x.op == "fill":
            return t.fill(x.value, x.dtype)
        if x.op == "iota":
            return _linear(x.attr[0], zip(x.attr[1], position), x.dtype)
        if x.op == "gather":
            return self.read(x.args[0], self._follow(x.attr, x.args[1:], position))
        args = [self.read(arg, position) for arg in x.args]
        if x.op in _FUNCTIONS:
            return _FUNCTIONS[x.op](*args)
        return args[0] if x.op in ("broadcast", "copy") else Tensor(x.op, args, (), x.dtype, x.attr)

    def _follow(
        self, walks: Iterable[Walk | None], indices: Iterable[Tensor], position: Position
    ) -> Position:
        lookups = iter(indices)
        followed: list[Walk | Tensor] = []
        for walk in walks:
            if walk is None:
                followed.append(self.read(next(lookups), position))
            elif walk.axis is None:
                followed.append(walk)
            elif isinstance(outer := position[walk.axis], Walk):
                followed.append(walk.after(outer))
            else:
                followed.append(_linear(walk.start, [(walk.step, outer)], outer.dtype))
        return tuple(followed)


def _broadcast(x: Tensor, position: Position) -> Position:
    return tuple(p if n != 1 else Walk(0) for n, p in zip(x.shape, position))


def _linear(offset: int, terms: Iterable[tuple[int, Walk | Tensor]], dtype: np.dtype) -> Tensor:
    """`offset` plus multiples of positions, with as much as can be in one ``iota``."""
    steps: Counter[int] = Counter()
    looked_up = t.fill(0, dtype)
    for factor, p in (term for term in terms if term[0]):
        if isinstance(p, Tensor) and p.op != "iota":
            looked_up = looked_up + t.cast(p, dtype) * factor
        else:
            start, own = p.attr if isinstance(p, Tensor) else (p.start, p.steps)
            offset += factor * start
            for axis, step in own:
                steps[axis] += factor * step
    if not steps and looked_up.op != "fill":
        return looked_up + offset
    return Tensor("iota", (), (), dtype, (offset, tuple(sorted(steps.items())))) + looked_up
