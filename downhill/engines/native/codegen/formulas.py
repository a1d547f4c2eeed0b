"""Evaluating a kernel's formulas at one position of its loops, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..planning.storage import Address
from ..tensor import INDEX, Tensor
from .arithmetic import convert, operate
from .assembly import Function, Integer, Value, literal


class Point:
    """The loop counters so far, and the values computed there.

    Once inside the loop along the `vector` axis, what depends on it has `lanes` lanes, of which
    the first `valid` are within the arrays.
    """

    def __init__(self, f: Function, vector: int | None = None, lanes: int = 1) -> None:
        self.f, self.vector, self.lanes, self.valid = f, vector, lanes, lanes
        self.counters: dict[int, Integer] = {}
        self.values: dict[Tensor, Value] = {}

    def inside(self, axis: int, counter: Integer, valid: int | None = None) -> Point:
        point = Point(self.f, self.vector, self.lanes)
        point.valid = valid or self.valid
        point.counters = {**self.counters, axis: counter}
        point.values = dict(self.values)
        return point

    def vector_of(self, x: Tensor) -> Value:
        return self.f.splat(self.values[x], self.lanes)

    def compute(self, x: Tensor) -> None:
        """Compute `x`, whose arguments have been."""
        f, args = self.f, [self.values[arg] for arg in x.args]
        if x.op == "load":
            value = self.load(x)
        elif x.op == "fill":
            value = literal([x.value], x.dtype)
        elif x.op == "iota":
            value = self._count(x)
        elif x.op in ("cast", "bitcast"):
            value = convert(f, x.op, args[0], x.dtype)
        elif x.op in ("libm", "quotient"):  # no vector form, and a spare lane could trap
            value = self._lane_by_lane(x, args)
        elif x.op == "rare_libm":
            usual = f.splat(args[0], args[1].lanes)
            value = f.unless_all(
                f.shuffle(usual, range(min(usual.lanes, self.valid))),
                args[1],
                lambda: operate(f, "where", [usual, args[1], self._lane_by_lane(x, args[2:])]),
            )
        else:
            lanes = max(arg.lanes for arg in args)
            value = operate(f, x.op, [f.splat(arg, lanes) for arg in args])
        self.values[x] = value

    def load(self, x: Tensor) -> Value:
        f, pointers = self.f, self.pointers(x)
        if self._is_contiguous(x):
            return f.load(pointers[0], x.dtype, self.lanes, self.valid)
        return f.from_lanes(
            [f.load(p, x.dtype) for p in pointers], self.lanes if self._moves(x) else 1
        )

    def store(self, target: Tensor, value: Value, combine: str | None = None) -> None:
        """Write `value`, or `combine` it with what is there, lane by lane if they might clash."""
        f, pointers = self.f, self.pointers(target)
        if self._is_contiguous(target):
            parts = [value]
        else:
            parts = [f.lane(value, i) for i in range(min(value.lanes, self.valid))]
        for i, part in enumerate(parts):
            pointer, valid = pointers[i % len(pointers)], min(part.lanes, self.valid)
            if combine:
                part = operate(f, combine, [f.load(pointer, part.dtype, part.lanes, valid), part])
            f.store(pointer, part, valid)

    def pointers(self, x: Tensor) -> list[str]:
        """The address of a load: one for each lane, unless they are neighbours or all the same."""
        f, address = self.f, x.attr
        looked_up = [(self.values[arg], factor) for arg, factor in zip(x.args, address.factors)]
        terms = [*self._terms(address.steps), *((v.name, k) for v, k in looked_up if v.lanes == 1)]
        first = f.offset(f.offset(f.pointers[address.pointer], 0, *terms), address.offset)
        if self._is_contiguous(x) or not self._moves(x):
            return [first]
        step = self._step(address)
        return [
            f.offset(
                first, i * step, *((f.lane(v, i).name, k) for v, k in looked_up if v.lanes > 1)
            )
            for i in range(self.valid)
        ]

    def _lane_by_lane(self, x: Tensor, args: list[Value]) -> Value:
        lanes = max(arg.lanes for arg in args)
        each = [[self.f.lane(arg, i) for arg in args] for i in range(min(lanes, self.valid))]
        return self.f.from_lanes([self._scalar(x, scalars) for scalars in each], lanes)

    def _scalar(self, x: Tensor, args: list[Value]) -> Value:
        if isinstance(x.attr, int):  # one of SciPy's, which take a last argument for Cython
            name = self.f.call_address(x.attr, "double", [*map(str, args), "i32 0"])
            return Value(name, x.dtype, 1)
        if x.op != "quotient":
            return self.f.call(x.attr + "f" * (x.dtype == "float32"), args)
        return operate(self.f, x.op, args)

    def _terms(self, steps: Sequence[tuple[int, int]]) -> list[tuple[Integer, int]]:
        # An axis with no counter has been merged into a later one.
        return [(self.counters[axis], step) for axis, step in steps if axis in self.counters]

    def _step(self, address: Address) -> int:
        return dict(address.steps).get(self.vector, 0)  # type: ignore[arg-type]

    def _moves(self, x: Tensor) -> bool:
        return bool(self._step(x.attr)) or any(self.values[arg].lanes > 1 for arg in x.args)

    def _is_contiguous(self, x: Tensor) -> bool:
        return self._step(x.attr) == x.dtype.itemsize and all(
            self.values[a].lanes == 1 for a in x.args
        )

    def _count(self, x: Tensor) -> Value:
        f, (offset, steps) = self.f, x.attr
        first = f.linear(offset, *self._terms(steps))
        value = convert(f, "cast", Value(str(first), INDEX, 1), x.dtype)
        step = dict(steps).get(self.vector, 0)
        if not step:
            return value
        ramp = literal(np.arange(self.lanes) * step, x.dtype)
        return operate(f, "add", [f.splat(value, self.lanes), ramp])
