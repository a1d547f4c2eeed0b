"""Convolution and pooling, in terms of one view: the windows that slide over an array.

Pooling reduces that view, and a convolution sums its products with the weights. Planning finds
such sums and gives them a kernel that reads the windows where they lie. Gradients are written as
lookups, since scatters can't be shared among threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from . import tensor as t
from .tensor import INDEX, Tensor, Walk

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

    @staticmethod
    def fitted(
        size: int, taps: int, stride: int = 1, dilation: int = 1, margins: Sequence[int] = (0, 0)
    ) -> Window:
        """As many windows as fit an axis and the padding around it."""
        room, span = size + sum(margins), dilation * (taps - 1) + 1
        if not 0 < span <= room:
            raise ValueError(f"a window of {span} elements doesn't fit an axis of {room}")
        return Window(size, (room - span) // stride + 1, taps, stride, dilation, margins[0])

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


def patches(x: Tensor, windows: Windows, filling: Any = 0) -> Tensor:
    """`x` with a window in place of each position, and their taps along new last axes."""
    before = [windows[axis].before if axis in windows else 0 for axis in range(x.ndim)]
    x = with_margins(x, before, _resized(x, windows, "reach"), filling)
    shape = (*_resized(x, windows, "number"), *(window.taps for window in windows.values()))
    places = {}
    for tap, (axis, window) in enumerate(windows.items(), x.ndim):
        steps = {axis: window.stride, tap: window.dilation}
        places[axis] = t.linear(steps, shape)
    return _look_up(x, places, shape)


def _resized(x: Tensor, windows: Windows, field: str) -> list[int]:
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


def correlate(x: Tensor, weights: Tensor, windows: Windows, summed: Sequence[int] = ()) -> Tensor:
    """Each window of `x` times `weights`, summed over its taps and over the axes `summed`.

    `weights` has the taps where `x` has the positions. The other axes broadcast.
    """
    order = [*(None if axis in windows else axis for axis in range(x.ndim)), *windows]
    products = patches(x, windows) * t.transpose(weights, order)
    total = t.reduce("add", products, [*summed, *range(x.ndim, products.ndim)], t.LONGEST_DOT)
    return t.transpose(total, range(x.ndim))


def correlate_transposed(
    y: Tensor, weights: Tensor, windows: Windows, summed: Sequence[int] = ()
) -> Tensor:
    """The gradient for the `x` of `correlate`, given that for its result.

    Positions a stride apart meet the same taps, so each such phase is a plain correlation.
    """
    phases = []
    lengths = {axis: -(-w.size // w.stride) for axis, w in windows.items()}
    sizes = enumerate(zip(y.shape, weights.shape))
    shape = [lengths.get(axis, 1 if axis in summed else max(pair)) for axis, pair in sizes]
    for starts in product(*(range(w.stride) for w in windows.values())):
        walks, along = t.walks_from(y.ndim, 0, 0), {}
        for start, (axis, w) in zip(starts, windows.items()):
            place = start + w.before
            taps = [k for k in range(w.taps) if (place - k * w.dilation) % w.stride == 0]
            if taps:
                common = gcd(w.stride, w.dilation)
                walks[axis] = Walk(taps[-1], -w.stride // common, axis)
                before = (taps[-1] * w.dilation - place) // w.stride
                along[axis] = Window(
                    w.number, lengths[axis], len(taps), 1, w.dilation // common, before
                )
        if len(along) < len(windows):
            phases.append(t.fill(0, y.dtype, shape))
        else:
            met = t.gather(weights, walks, _resized(weights, along, "taps"))
            phases.append(correlate(y, met, along, summed))
    if len(phases) == 1:
        return phases[0]
    joined = t.concatenate([t.with_rank(phase, y.ndim + 1) for phase in phases], 0)
    phase, indices = t.fill(0, INDEX), []
    for axis, w in windows.items():
        quotient, rest = divmod(np.arange(w.size), w.stride)
        phase = phase * w.stride + table(rest, y.ndim, axis)
        indices.append(table(quotient, y.ndim, axis))
    others = [None if axis in windows else Walk(0, 1, axis) for axis in range(y.ndim)]
    return t.gather(
        joined, [None, *others], _resized(phases[0], windows, "size"), [phase, *indices]
    )
