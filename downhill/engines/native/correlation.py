"""Correlations, as sums of products of windows and weights, and their gradients.

Planning finds such sums, and gives them a kernel that reads the windows where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import gcd

import numpy as np

from . import tensor as t
from .tensor import INDEX, Tensor, Walk
from .windows import Window, Windows, patches, resized, table


def correlate(x: Tensor, weights: Tensor, windows: Windows, summed: Sequence[int] = ()) -> Tensor:
    """Each window of `x` times `weights`, summed over its taps and over the axes `summed`.

    `weights` has the taps where `x` has the positions. The other axes broadcast.
    """
    others = [axis for axis, n in enumerate(weights.shape) if n > 1 and axis not in windows]
    if others and all(x.shape[axis] > 1 for axis in others) and 16 * weights.size < x.size:
        weights = t.in_row_major(weights)  # one filter for a channel, which no kernel will pack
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
            met = t.gather(weights, walks, resized(weights, along, "taps"))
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
    return t.gather(joined, [None, *others], resized(phases[0], windows, "size"), [phase, *indices])
