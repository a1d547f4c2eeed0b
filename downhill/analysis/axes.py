"""The axes of a graph's arrays, and which of them are one and the same."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Optional, Union


class Axis:
    """An axis that any number of arrays share. Use `root` to compare two.

    Attributes:
        length: Its length, if that is known.
        ordered: Whether something treats one position along it differently from another.
        parts: The axes that a reshape merged into it.
        sources: The axes that it was cut, joined or otherwise made from.
        selected: Whether a mask picked it out, so that its length depends on the data.
    """

    def __init__(
        self,
        length: int | None = None,
        ordered: bool = False,
        parts: Sequence[Axis] = (),
        sources: Iterable[Axis | None] = (),
        selected: bool = False,
    ) -> None:
        self.length, self.ordered, self.selected = length, ordered, selected
        self.parts = tuple(parts)
        self.sources = [*parts, *filter(None, sources)]
        self.merged_into: Axis | None = None

    @property
    def root(self) -> Axis:
        root = self
        while root.merged_into:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root


#: The axes of an array. None is an axis of length 1, along which it broadcasts.
Axes = tuple[Optional[Axis], ...]
#: An integer, as a product of constants and of the lengths of axes. None is any other integer.
Size = Optional[tuple[Union[Axis, int], ...]]


@dataclass(eq=False)
class Value:
    """What is known of one variable.

    Attributes:
        form: How it is made of `args`: ``'add'`` (linear in all), ``'multiply'`` (linear in
            each), ``'divide'`` or ``'other'``.
        summed: The axes that it adds up.
        sizes: For a shape or a length, each of its elements.
        positions: For an array that lists positions, such as `arange` gives, the axis of each row.
        trained: Whether it depends on a parameter.
        number: The same for two variables that are computed in the same way.
    """

    axes: Axes
    form: str = "other"
    args: Sequence[Value] = ()
    summed: Axes = ()
    sizes: list[Size] | None = None
    positions: Axes = ()
    trained: bool = False
    number: Any = None


def unify(a: Axis | None, b: Axis | None) -> Axis | None:
    """Record that two axes are one, because an operation pairs their elements."""
    if a is None or b is None:
        return a or b
    a, b = a.root, b.root
    if a is not b:
        b.merged_into = a
        a.length = b.length if a.length is None else a.length
        a.ordered, a.selected = a.ordered or b.ordered, a.selected or b.selected
        a.sources += b.sources
        parts, a.parts = a.parts, a.parts or b.parts
        if parts and b.parts and len(parts) != len(b.parts):
            a.ordered = True
        for pair in zip(parts, b.parts):
            unify(*pair)
    return a.root


def broadcast(*shapes: Axes) -> Axes:
    joint: list[Axis | None] = [None] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, axis in enumerate(shape, len(joint) - len(shape)):
            joint[i] = unify(joint[i], axis)
    return tuple(joint)


def merged(axes: Iterable[Axis | None]) -> Axis | None:
    """The one axis that runs through all of these in row-major order."""
    parts = _unmerged(axes)
    if len(parts) < 2:
        return next(iter(parts), None)
    return Axis(length_of(parts), parts=parts)


def length_of(factors: Iterable[Axis | int]) -> int | None:
    lengths: list[Any] = [x.root.length if isinstance(x, Axis) else x for x in factors]
    return None if None in lengths else prod(lengths)


def regrouped(axes: Axes, sizes: Sequence[Size]) -> tuple[dict[int, Axis | None], list[Axis]]:
    """The axes of a reshaped array that are proved to be old ones, by their place; and the old
    axes that remain, whose elements the other places share out."""
    rest = _unmerged(axes)
    found: dict[int, Axis | None] = {i: None for i, size in enumerate(sizes) if size == (1,)}
    places = [i for i in range(len(sizes)) if i not in found]
    for end in (0, -1):
        while len(places) > 1:
            spans = (rest[-n:] if end else rest[:n] for n in range(1, len(rest) + 1))
            span = next((s for s in spans if _as_long(s, sizes[places[end]])), None)
            if span is None:
                break
            found[places.pop(end)] = merged(span)
            rest = rest[: -len(span)] if end else rest[len(span) :]
    if len(places) > 1:  # the first axis is kept if the later ones only share out the others
        later: list[Any] = [sizes[i] for i in places[1:]]
        if None not in later and rest and _as_long(rest[1:], sum(later, ())):
            found[places[0]] = rest.pop(0)
    elif places:
        found[places[0]], rest = merged(rest), []
    return found, rest


def _unmerged(axes: Iterable[Axis | None]) -> list[Axis]:
    return [part.root for axis in filter(None, axes) for part in axis.root.parts or [axis]]


def _as_long(axes: Sequence[Axis], size: Size) -> bool:
    if size is None:
        return False
    factors: list[Any] = [y for x in size for y in (_unmerged([x]) if isinstance(x, Axis) else [x])]
    unmatched = []
    for axis in axes:
        if axis in factors:
            factors.remove(axis)
        else:
            unmatched.append(axis)
    length = length_of(unmatched)
    return length is not None and length == length_of(factors)
