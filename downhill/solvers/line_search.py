"""How far to go along a direction."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, isfinite, sqrt

import numpy as np

from .solver import Box, Point

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of Wolfe's conditions
_MOST_TRIALS = 30
_LENIENCE = 8  # a long sum is noisier than one rounding


def line_search(
    evaluate: Callable[[np.ndarray], Point],
    start: Point,
    direction: np.ndarray,
    box: Box | None,
    noise: float,
) -> tuple[float, Point] | None:
    """A step length and its point, on the line or on its projection into `box`; or None.

    The point meets Wolfe's conditions if any trial does. Where the loss changes by little more
    than `noise`, the slope decides alone (Hager and Zhang, 2005).
    """
    first_slope = float(start.gradient.dot(direction))
    if not -inf < first_slope < 0:
        return None
    short, long = (0.0, start.loss, first_slope), (inf, inf, inf)  # length, loss, slope
    length, found, leap = 1.0, None, None
    may_leap = True
    for trial in range(_MOST_TRIALS):
        x = start.x + (length * direction if trial else direction)
        if box is None:
            point, promised = evaluate(x), length * first_slope
            slope = float(point.gradient.dot(direction))
        else:
            point = evaluate(box.clip(x))
            promised = min(0.0, float(start.gradient.dot(point.x - start.x)))
            slope = float(point.gradient.dot(direction * (point.x == x)))
        rise = point.loss - start.loss
        if not (isfinite(rise) and isfinite(slope)):
            long = (length, inf, inf)
        elif rise < _DECREASE * promised or (
            rise <= _LENIENCE * noise and slope <= -0.8 * first_slope
        ):
            if slope >= _CURVATURE * first_slope:
                return length, point
            if rise < 0:
                found = length, point
            elif long[0] < inf and slope == first_slope and not short[0]:
                if length != leap:
                    break  # too short to change the parameters
                # What looked like a parabola may be a wall, so retreat by steps after all.
                length, may_leap = _next_length(short, long, trial), False
                continue
            short = (length, point.loss, slope)
        else:
            long = (length, point.loss, slope)
        if short[0] > 0.99 * long[0]:
            break
        if may_leap and not short[0] and _is_parabola(short, long):
            length = leap = long[0] * first_slope / (first_slope - long[2])
        else:
            length = _next_length(short, long, trial)
    return found


def _is_parabola(start: tuple, end: tuple) -> bool:
    """Whether one fits the rise and both slopes. Its minimum is worth a try, however near."""
    rise = end[1] - start[1]
    return abs(end[0] * (start[2] + end[2]) / 2 - rise) < 0.1 * rise


def _next_length(short: tuple, long: tuple, trial: int) -> float:
    """A length between one that was too short and one that was too long."""
    (a, loss_a, slope_a), (b, loss_b, slope_b) = short, long
    if b == inf:
        return a * 4 * 2**trial
    if a and b > 20 * a:
        return sqrt(a) * sqrt(b)
    # Bad scaling can make the first trial too long by many powers of ten, so retreat ever faster.
    least = 0.1 if a else 0.1 * 0.5**trial
    if loss_b == inf:
        return a + (0.5 if a else least) * (b - a)
    # The minimum of the cubic through both ends, in units of the first slope.
    end = slope_b / slope_a
    middle = 1 + end - 3 * (loss_b - loss_a) / (b - a) / slope_a
    square = middle * middle - end
    divisor = middle + 1 + sqrt(square) if square >= 0 else 0
    fraction = 1 / divisor if divisor > 0 else 0.5
    return a + min(max(least, fraction), 0.9) * (b - a)
