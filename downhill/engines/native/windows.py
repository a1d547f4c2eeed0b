"""The windows that slide over an array, as a view of it. Pooling and convolution are built on it.

Gradients are written as lookups, since scatters can't be shared among threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from . import tensor as t
from .tensor import Tensor, Walk

_FEW_TERMS = 16  # which are quicker spelled out than looped over


class Window(NamedTuple):
    """A `number` of windows along an axis of this `size`.

    Tap k of window i is at ``stride * i + dilation * k - before``.
    """

    size: int
    number: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @staticmethod
    def fitted(
        size: int, taps: int, stride: int = 1, dilation: int = 1, margins: Sequence[int] = (0, 0)
    ) -> Window:
        """As many windows as fit an axis and the padding around it."""
        room, span = size + sum(margins), dilation * (taps - 1) + 1
        if not 0 < span <= room:
            raise ValueError(f"a window of {span} elements doesn't fit an axis of {room}")
        return Window(size, (room - span) // stride + 1, taps, stride, dilation, *margins)

    @property
    def reach(self) -> int:
        return self.stride * (self.number - 1) + self.dilation * (self.taps - 1) + 1

    def swapped(self) -> Window:
        """The same places, with a window for each tap."""
        return Window(self.size, self.taps, self.number, self.dilation, self.stride, self.before)


#: The windows along some of an array's axes.
Windows = dict[int, Window]


def table(values: Any, ndim: int, *axes: int) -> Tensor:
    """Constants that vary along these axes."""
    sizes = dict(zip(axes, np.shape(values)))
    return t.constant(np.reshape(values, [sizes.get(axis, 1) for axis in range(ndim)]))


def _look_up(x: Tensor, indices: dict[int, Tensor], shape: Sequence[int]) -> Tensor:
    """`x` at these `indices`, with its other axes where they were."""
    walks = [None if axis in indices else Walk(0, 1, axis) for axis in range(x.ndim)]
    return t.gather(x, walks, shape, [indices[axis] for axis in sorted(indices)])


def with_margins(x: Tensor, before: Sequence[int], shape: Sequence[int], filling: Any) -> Tensor:
    """An array of `shape` that has `x` after so many elements, or the part of `x` that fits."""
    inside, indices = t.fill(True, bool), {}
    for axis, (start, size) in enumerate(zip(before, shape)):
        if start <= 0 and size - start <= x.shape[axis]:
            x = t.part(x, axis, -start, size)
        else:
            places = np.arange(size) - start
            nearest = places.clip(0, x.shape[axis] - 1)
            indices[axis] = table(nearest, x.ndim, axis)
            here = table(nearest == places, x.ndim, axis)
            inside = here if inside.value else inside & here
    return t.where(inside, _look_up(x, indices, shape), filling) if indices else x


def within_zeros(x: Tensor) -> dict[int, range]:
    """For the axes along which `x` has margins of zeros, the positions between them."""
    if x.op != "where" or x.args[2].value != 0:
        return {}
    found = {}
    for mask in t.in_order(x.args[:1], lambda y: y.args if y.op == "bitwise_and" else ()):
        if (values := t.values_of(mask)) is not None and mask.size in mask.shape:
            inside = np.flatnonzero(values)
            found[mask.shape.index(mask.size)] = range(inside[0], inside[-1] + 1)
    return found


def patches(x: Tensor, windows: Windows, filling: Any = 0) -> Tensor:
    """`x` with a window in place of each position, and their taps along new last axes."""
    before = [windows[axis].before if axis in windows else 0 for axis in range(x.ndim)]
    x = with_margins(x, before, resized(x, windows, "reach"), filling)
    shape = (*resized(x, windows, "number"), *(window.taps for window in windows.values()))
    places = {}
    for tap, (axis, window) in enumerate(windows.items(), x.ndim):
        steps = {axis: window.stride, tap: window.dilation}
        places[axis] = t.linear(steps, shape)
    return _look_up(x, places, shape)


def resized(x: Tensor, windows: Windows, field: str) -> list[int]:
    return [getattr(windows[i], field) if i in windows else n for i, n in enumerate(x.shape)]


def over_taps(op: str, x: Tensor, ndim: int) -> Tensor:
    """Reduce the axes after the first `ndim`, and drop them."""
    if prod(x.shape[ndim:]) > _FEW_TERMS or x.dtype == bool:
        return t.transpose(t.reduce(op, x, range(ndim, x.ndim)), range(ndim))
    kept = t.walks_from(ndim, 0, 0)
    taps = np.ndindex(x.shape[ndim:])
    terms = (t.gather(x, [*kept, *map(Walk, tap)], x.shape[:ndim]) for tap in taps)
    return reduce(partial(t.apply, op), terms)


def spread(
    windows: Windows, shape: t.Shape, term: Callable[[Callable, list[Tensor]], Tensor]
) -> Tensor:
    """For each position in an array of `shape`, a sum over the windows that cover it.

    `term` has a further axis for each of `windows`. It is given a function that looks up each
    window's element of an array, and the taps that fall on the position, which are also looked up
    if the array has axes for them.
    """
    ndim = len(shape) + len(windows)
    covered, numbers, taps, choices = t.fill(True, bool), {}, [], []
    for extra, (axis, w) in enumerate(windows.items(), len(shape)):
        place = np.arange(w.size)[:, None] + w.before
        choices.append(min(w.number, w.dilation * (w.taps - 1) // w.stride + 1))
        number = np.minimum(place // w.stride, w.number - 1) - np.arange(choices[-1])
        tap, between = divmod(place - number * w.stride, w.dilation)
        real = table((number >= 0) & (tap < w.taps) & (between == 0), ndim, axis, extra)
        covered = real if covered.value else covered & real
        numbers[axis] = table(number.clip(0), ndim, axis, extra)
        taps.append(table(tap.clip(0, w.taps - 1), ndim, axis, extra))

    def at_window(x: Tensor) -> Tensor:
        indices = {**numbers, **dict(zip(range(len(shape), x.ndim), taps))}
        return _look_up(x, indices, (*shape, *choices))

    terms = t.broadcast(t.where(covered, term(at_window, taps), 0), (*shape, *choices))
    return over_taps("add", terms, len(shape))
