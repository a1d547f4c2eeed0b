"""Values that change with the step, for `learning_rate`, `momentum` or `weight_decay`.

Steps are parameter updates, counted from 0. Any function of the symbolic step is a schedule.
Those here also take a plain number or a NumPy array, and can be pickled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite, log, pi
from numbers import Real
from typing import Any

import numpy as np

from . import graph

__all__ = [
    "cosine",
    "cyclic",
    "exponential",
    "join",
    "linear",
    "one_cycle",
    "polynomial",
    "step",
    "warm_restarts",
    "warmup",
]

_LENGTHS = ("steps", "every", "period", "growth", "rise", "fall")
_POSITIVE = ("factor", "power")


class _Schedule:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._check(name, value)

    def __call__(self, step: Any) -> Any:
        if graph.is_variable(step):
            return self._at(step.astype("float64"), graph.library_of(step).tensor)
        return np.asarray(self._at(np.asarray(step, float), np), float)[()]

    def _at(self, t: Any, xp: Any) -> Any:
        """The value at step `t`, a float. `xp` is NumPy or the graph library's tensor module."""
        raise NotImplementedError

    def _check(self, name: str, value: Any) -> None:
        if value is None and getattr(type(self), name, 0) is None:  # an optional setting
            return
        number = isinstance(value, Real) and isfinite(value)
        if name == "schedule":
            self._require(number or callable(value), name, "a number or a function", value)
        elif name in _LENGTHS:
            whole = number and value >= 1 and value % 1 == 0
            self._require(whole, name, "a whole number from 1 up", value)
        elif name in _POSITIVE:
            self._require(number and value > 0, name, "a positive number", value)
        else:
            self._require(number and value >= 0, name, "a non-negative number", value)

    def _require(self, holds: Any, name: str, wanted: str, found: Any) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {name} must be {wanted}, found {found!r}")


@dataclass(frozen=True)
class polynomial(_Schedule):
    """``end + (start - end) * (1 - t / steps) ** power``, and `end` after `steps`."""

    start: float
    end: float
    steps: int
    power: float = 2

    def _at(self, t: Any, xp: Any) -> Any:
        return self.end + (self.start - self.end) * _left(t, self.steps, xp) ** self.power


@dataclass(frozen=True)
class linear(_Schedule):
    """A straight line from `start` to `end` over `steps`, and `end` after that."""

    start: float
    end: float
    steps: int

    def _at(self, t: Any, xp: Any) -> Any:
        return self.end + (self.start - self.end) * _left(t, self.steps, xp)


@dataclass(frozen=True)
class exponential(_Schedule):
    """``start * factor ** (t / every)``: a smooth change by `factor` in `every` steps."""

    start: float
    factor: float
    every: int = 1

    def _at(self, t: Any, xp: Any) -> Any:
        return self.start * xp.exp(log(self.factor) * t / self.every)


@dataclass(frozen=True)
class step(_Schedule):
    """`start`, multiplied by `factor` after each `every` steps."""

    start: float
    factor: float
    every: int

    def _at(self, t: Any, xp: Any) -> Any:
        return self.start * xp.exp(log(self.factor) * _cycles(t, self.every, xp))


@dataclass(frozen=True)
class cosine(_Schedule):
    """Half a cosine wave from `start` to `end` over `steps`, and `end` after that."""

    start: float
    steps: int
    end: float = 0

    def _at(self, t: Any, xp: Any) -> Any:
        return _wave(self.start, self.end, _left(t, self.steps, xp), xp)


@dataclass(frozen=True)
class warm_restarts(_Schedule):
    """`cosine` again and again. The first lasts `period` steps, and each `growth` times the last.

    Loshchilov and Hutter (2017), "SGDR: Stochastic Gradient Descent with Warm Restarts".
    """

    start: float
    period: int
    growth: int = 1
    end: float = 0

    def _at(self, t: Any, xp: Any) -> Any:
        period, growth = self.period, self.growth
        if growth == 1:
            began, length = period * _cycles(t, period, xp), period
        else:  # the lengths are a geometric series
            unit = np.array(log(growth))  # as an array, it is never rounded to floatX
            done = xp.floor(xp.log1p((t + 0.5) * (growth - 1) / period) / unit)
            length = period * growth**done
            began = (length - period) / (growth - 1)
        return _wave(self.start, self.end, _left(t - began, length, xp), xp)


@dataclass(frozen=True)
class one_cycle(_Schedule):
    """Cosine waves up from `start` to `peak` over `rise` steps, then down to `end` at `steps`.

    `rise` defaults to 30% of `steps`, `start` to ``peak / 25`` and `end` to ``start / 1e4``.

    Smith and Topin (2019), "Super-Convergence".
    """

    peak: float
    steps: int
    rise: int | None = None
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self._rise < self.steps, "steps", f"over rise ({self._rise})", self.steps)

    @property
    def _rise(self) -> int:
        return self.rise or max(1, int(0.3 * self.steps))

    def _at(self, t: Any, xp: Any) -> Any:
        start = self.peak / 25 if self.start is None else self.start
        end = start / 1e4 if self.end is None else self.end
        up = _wave(start, self.peak, _left(t, self._rise, xp), xp)
        down = _wave(self.peak, end, _left(t - self._rise, self.steps - self._rise, xp), xp)
        return xp.where(t < self._rise, up, down)


@dataclass(frozen=True)
class cyclic(_Schedule):
    """Triangles: from `low` to `high` over `rise` steps, and back over `fall` (default `rise`).

    Each triangle is `factor` times as tall as the last.

    Smith (2017), "Cyclical Learning Rates for Training Neural Networks".
    """

    low: float
    high: float
    rise: int
    fall: int | None = None
    factor: float = 1

    def _at(self, t: Any, xp: Any) -> Any:
        fall = self.fall or self.rise
        period = self.rise + fall
        done = _cycles(t, period, xp)
        t = t - period * done
        height = xp.minimum(t / self.rise, (period - t) / fall) * xp.exp(log(self.factor) * done)
        return self.low + (self.high - self.low) * height


@dataclass(frozen=True)
class warmup(_Schedule):
    """A straight line from `start` over `steps`, and then `schedule`, which may be a number.

    The line ends at the first value of `schedule`, whose own steps count from there.
    """

    schedule: float | Callable[[Any], Any]
    steps: int
    start: float = 0

    def _at(self, t: Any, xp: Any) -> Any:
        value = _delayed(self.schedule, self.steps, t, xp)
        return value + (self.start - value) * _left(t, self.steps, xp)


@dataclass(frozen=True)
class join(_Schedule):
    """Each of `schedules` (or numbers) in turn, changing at the steps in `boundaries`.

    Each one's own steps count from its boundary.
    """

    schedules: Sequence[float | Callable[[Any], Any]]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._require(np.iterable(value) and hasattr(value, "__len__"), name, "a list", value)
        for schedule in self.schedules:
            self._check("schedule", schedule)
        edges, count = list(self.boundaries), len(self.schedules) - 1
        rising = all(
            isinstance(b, Real) and a < b and b % 1 == 0 for a, b in zip([0, *edges], edges)
        )
        wanted = f"rising steps from 1 up, one between each two schedules ({count} in all)"
        self._require(rising and len(edges) == count, "boundaries", wanted, edges)

    def _at(self, t: Any, xp: Any) -> Any:
        value = _delayed(self.schedules[0], 0, t, xp)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:]):
            value = xp.where(t < boundary, value, _delayed(schedule, boundary, t, xp))
        return value


def _left(t: Any, steps: Any, xp: Any) -> Any:
    """The fraction of `steps` that is still to come."""
    return xp.maximum((steps - t) / steps, 0)


def _wave(start: float, end: float, left: Any, xp: Any) -> Any:
    return end + (start - end) * (1 - xp.cos(pi * left)) / 2


def _cycles(t: Any, period: int, xp: Any) -> Any:
    """Whole periods done. The half step keeps rounding from moving a boundary."""
    return xp.floor((t + 0.5) / period)


def _delayed(schedule: Any, delay: int, t: Any, xp: Any) -> Any:
    if callable(schedule):
        return schedule(xp.maximum(t - delay, 0).astype("int64"))
    return schedule + 0 * t
