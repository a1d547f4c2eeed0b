"""Projections for `constraints=`: each maps a parameter to the nearest value that is allowed.

They act on each vector along `axis`, which by default is each row of a matrix. `axis` may be a
tuple, or None for the whole array. With default settings the parentheses may be left out.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any, Union

import numpy as np

from . import graph
from .graph import Variable

__all__ = ["max_norm", "non_negative", "simplex", "unit_norm"]

Axis = Union[int, tuple[int, ...], None]


class Projection:
    """The base of those here."""

    axis: Axis = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and graph.is_variable(args[0]) and not kwargs:  # given without parentheses
            return cls()(*args)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "axis" and not (isinstance(value, Real) and 0 < float(value) < inf):
                raise ValueError(
                    f"{type(self).__name__}: {name} must be a positive number, found {value!r}"
                )

    def __call__(self, value: Variable) -> Variable:
        # In float64, where squares don't overflow and long sums stay accurate.
        x = value.astype("float64")
        return self._project(x, graph.library_of(value).tensor).astype(value.dtype)

    def conditions(self, x: Variable) -> tuple[list[Variable], list[Variable]]:
        """For full-batch solvers: what must be zero, and what mustn't be negative."""
        raise NotImplementedError

    def _project(self, x: Variable, tensor: Any) -> Variable:
        raise NotImplementedError

    def _axes(self, x: Variable) -> list[int]:
        if self.axis is None or (self.axis == -1 and not x.ndim):
            return list(range(x.ndim))
        axes = self.axis if isinstance(self.axis, (tuple, list)) else [self.axis]
        if not all(isinstance(axis, Integral) and -x.ndim <= axis < x.ndim for axis in axes):
            raise ValueError(
                f"{type(self).__name__}: axis={self.axis!r} doesn't fit a parameter with "
                f"{x.ndim} axes; give one of its axes, a tuple of them or None"
            )
        return sorted({axis % x.ndim for axis in axes})

    def _sum(self, x: Variable) -> Variable:
        return x.sum(self._axes(x), keepdims=True) if x.ndim else x


@dataclass(frozen=True)
class non_negative(Projection):
    """Negative elements become 0."""

    def __call__(self, value: Variable) -> Variable:
        return graph.library_of(value).tensor.maximum(value, 0)

    def conditions(self, x: Variable) -> tuple[list[Variable], list[Variable]]:
        return [], [x]


@dataclass(frozen=True)
class max_norm(Projection):
    """A vector whose Euclidean norm is over `limit` shrinks to it."""

    limit: float = 1
    axis: Axis = -1

    def conditions(self, x: Variable) -> tuple[list[Variable], list[Variable]]:
        return [], [np.array(self.limit**2, float) - self._sum(x * x)]

    def _project(self, x: Variable, tensor: Any) -> Variable:
        limit = np.array(self.limit, float)
        return x * (limit / tensor.maximum(tensor.sqrt(self._sum(x * x)), limit))


@dataclass(frozen=True)
class unit_norm(Projection):
    """Each vector is scaled to a Euclidean norm of 1. One of zeros has no direction, and stays."""

    axis: Axis = -1

    def conditions(self, x: Variable) -> tuple[list[Variable], list[Variable]]:
        return [self._sum(x * x) - 1], []

    def _project(self, x: Variable, tensor: Any) -> Variable:
        norm = tensor.sqrt(self._sum(x * x))
        return x / tensor.switch(norm > 0, norm, 1)


@dataclass(frozen=True)
class simplex(Projection):
    """Each vector becomes the nearest one that is non-negative and sums to `total`.

    That is ``maximum(x - threshold, 0)``, for a threshold that Newton's method finds exactly,
    with no sorting. Each of the `rounds` is a pass over the parameter, and either lands on the
    threshold or rules out more elements. So n rounds always suffice for n elements, and in
    practice 20 suffice for millions. With too few, the result is still on the simplex.

    Michelot (1986), "A finite algorithm for finding the projection of a point onto the canonical
    simplex of R^n".
    """

    total: float = 1
    axis: Axis = -1
    rounds: int = 20

    def conditions(self, x: Variable) -> tuple[list[Variable], list[Variable]]:
        return [self._sum(x) - np.array(self.total, float)], []  # its sign is left to a bound

    def _project(self, x: Variable, tensor: Any) -> Variable:
        total = np.array(self.total, float)
        x = x - (x.max(self._axes(x), keepdims=True) if x.ndim else x)
        threshold = -total  # at most the true one, which it then rises to
        for _ in range(int(self.rounds)):
            above = (x > threshold).astype("float64")
            threshold = (self._sum(tensor.switch(above, x, 0)) - total) / self._sum(above)
        x = tensor.maximum(x - threshold, 0)
        return x * (total / self._sum(x))

    def within(self, value: Variable, shape: tuple[int, ...], low: Any, high: Any) -> Variable:
        """The projection when each element also has bounds: ``clip(x - threshold, low, high)``.

        Each round narrows the threshold's range, and so pins more elements (Kiwiel, 2008).
        """
        tensor, x = graph.library_of(value).tensor, value.astype("float64")
        total = np.array(self.total, float)
        low = np.maximum(0.0 if low is None else low, 0.0)
        high = np.minimum(total if high is None else high, total)
        least, most = (np.broadcast_to(b, shape).sum(tuple(self._axes(x))) for b in (low, high))
        if (least > total * (1 + 1e-6)).any() or (most < total * (1 - 1e-6)).any():
            raise ValueError(
                f"bounds: no vector within them sums to {total}, as simplex asks; widen them"
            )
        below, above = np.array(-1e300), np.array(1e300)
        for _ in range(int(self.rounds)):
            at_low, at_high = x - below <= low, x - above >= high
            terms = tensor.switch(at_low, low, tensor.switch(at_high, high, x))
            free = self._sum((~(at_low | at_high)).astype("float64"))
            threshold = (self._sum(terms) - total) / tensor.maximum(free, 1)
            settled = tensor.switch(at_low, low, tensor.switch(at_high, high, x - threshold))
            point = tensor.minimum(tensor.maximum(settled, low), high)
            excess = self._sum(point - settled)
            below = tensor.switch(excess > 0, threshold, below)
            above = tensor.switch(excess < 0, threshold, above)
        return point.astype(value.dtype)
