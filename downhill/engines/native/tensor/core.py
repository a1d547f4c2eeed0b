"""The node itself, its sources, elementwise operations and views."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..kinds import KINDS, LOOP_RESULTS, Kind

Shape = tuple[int, ...]
COMPARISONS = frozenset(["less", "less_equal", "equal", "not_equal"])
_OUTSIDE: frozenset = frozenset()
_LARGEST_COMPARED = 4096  # elements of a constant, for which an equal one is looked for
ROW_MAJOR = "row-major"
BOOL, INDEX = np.dtype(bool), np.dtype("int64")


class Cell:
    """Holds the address of an array, which may change between runs.

    It may name its `array`, or ask for `size` bytes that last no longer than a step.
    """

    def __init__(self, array: np.ndarray | None = None, size: int = 0) -> None:
        self.array: Any = array
        self.size = size


class Constant(Cell):
    """Holds an array that never changes."""


class Memory(NamedTuple):
    """Where a source is. Distances are in bytes; `shift` is per unit of the source's argument."""

    cell: Cell
    strides: Shape
    offset: int = 0
    shift: int = 0


class Walk(NamedTuple):
    """A position that is `start`, plus `step` for each step along the result's `axis`."""

    start: int
    step: int = 0
    axis: int | None = None

    def at(self, index: Sequence[int]) -> int:
        return self.start if self.axis is None else self.start + self.step * index[self.axis]

    def after(self, outer: Walk) -> Walk:
        """This walk, when the position along its axis is itself given by `outer`."""
        return Walk(self.start + self.step * outer.start, self.step * outer.step, outer.axis)

    @property
    def steps(self) -> tuple[tuple[int, int], ...]:
        return () if self.axis is None else ((self.axis, self.step),)


def _operator(op: str, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda a, b: apply(op, a, b))


class _Scope(threading.local):
    def __init__(self) -> None:
        self.tensors: dict[tuple, Tensor] = {}


_scope = _Scope()


@contextmanager
def scope() -> Iterator[None]:
    """Around the making of one step, after which the table of equal tensors is dropped.

    A weak table would need no scope, but Ctrl-C is lost if it lands in one's callbacks.
    """
    outer, _scope.tensors = _scope.tensors, {}
    try:
        yield
    finally:
        _scope.tensors = outer


class Tensor:
    __slots__ = ("args", "attr", "dtype", "kind", "loops", "op", "shape", "size")

    op: str
    args: tuple[Tensor, ...]
    shape: Shape
    size: int
    dtype: np.dtype
    attr: Any
    kind: Kind
    loops: frozenset  # those that it is inside of, because it depends on their positions

    def __new__(
        cls, op: str, args: Iterable[Tensor], shape: Iterable[int], dtype: Any, attr: Any = None
    ) -> Tensor:
        key = (op, tuple(args), tuple(shape), np.dtype(dtype), attr)
        self = _scope.tensors.get(key)
        if self is None:
            self = _scope.tensors[key] = super().__new__(cls)
            self.op, self.args, self.shape, self.dtype, self.attr = key
            self.size, self.kind = prod(self.shape), KINDS[op]
            self.loops = frozenset([attr]) if op == "position" else _OUTSIDE
            for arg in self.args:
                if arg.loops:
                    self.loops |= arg.loops
            if op in LOOP_RESULTS:
                self.loops -= {attr}
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> Any:
        """A fill's value, and otherwise None."""
        return np.frombuffer(self.attr, self.dtype)[0] if self.op == "fill" else None

    @property
    def is_elementwise(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @property
    def is_view(self) -> bool:
        return self.op == "broadcast" or (self.op == "gather" and len(self.args) == 1)

    def with_args(self, args: Iterable[Tensor]) -> Tensor:
        return Tensor(self.op, args, self.shape, self.dtype, self.attr)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")


def in_order(
    roots: Iterable[Tensor], args_of: Callable[[Tensor], Sequence[Tensor]] = attrgetter("args")
) -> list[Tensor]:
    """All that `roots` are made of, each after its arguments."""
    order: dict[Tensor, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, ready = stack.pop()
        if ready:
            order[x] = None
        elif x not in order:
            stack.append((x, True))
            stack.extend((arg, False) for arg in reversed(args_of(x)))
    return list(order)


def count_uses(roots: Iterable[Tensor], order: Iterable[Tensor]) -> Counter[Tensor]:
    """How often each tensor is one of `roots`, or an argument of something in `order`."""
    return Counter([*roots, *(arg for x in order for arg in x.args)])


def row_major(shape: Sequence[int], itemsize: int = 1) -> Shape:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def source(memory: Memory, shape: Shape, dtype: Any, moved_by: Tensor | None = None) -> Tensor:
    return Tensor("source", () if moved_by is None else (moved_by,), shape, dtype, memory)


def fill(value: Any, dtype: Any, shape: Sequence[int] = ()) -> Tensor:
    return Tensor("fill", (), shape, dtype, np.asarray(value).astype(dtype).tobytes())


def in_row_major(x: Tensor) -> Tensor:
    return Tensor("copy", (x,), x.shape, x.dtype, ROW_MAJOR)


def empty(shape: Sequence[int], dtype: Any) -> Tensor:
    return Tensor("empty", (), shape, dtype, object())


def positions(shape: Sequence[int], axis: int, dtype: Any = INDEX) -> Tensor:
    """Each element's position along `axis`, with size 1 on the other axes."""
    along = tuple(int(i == axis) for i in range(len(shape)))
    return Tensor("iota", (), (n if i else 1 for n, i in zip(shape, along)), dtype, (0, along))


def linear(steps: dict[int, int], shape: Sequence[int]) -> Tensor:
    """The sum of each element's positions along some axes, times their `steps`."""
    along = tuple(steps.get(axis, 0) * (n > 1) for axis, n in enumerate(shape))
    sizes = [n if step else 1 for n, step in zip(shape, along)]
    return Tensor("iota", (), sizes, INDEX, (0, along)) if any(along) else fill(0, INDEX, sizes)


def constant(array: np.ndarray) -> Tensor:
    first = array.flat[0] if array.size else 0
    if (array == first).all() or array.size == 1:
        return fill(first, array.dtype, array.shape)
    if array.dtype.kind == "i" and array.size in array.shape:
        steps = np.diff(array.ravel().astype(INDEX))
        if (steps == steps[0]).all():
            along = tuple(int(steps[0]) * (n > 1) for n in array.shape)
            return Tensor("iota", (), array.shape, array.dtype, (int(first), along))
    found = source(Memory(Constant(array), array.strides), array.shape, array.dtype)
    if array.size > _LARGEST_COMPARED:
        return found
    return _scope.tensors.setdefault((array.tobytes(), array.shape, array.dtype), found)


def values_of(x: Tensor) -> np.ndarray | None:
    """Those of a constant that isn't a fill."""
    is_constant = x.op == "source" and isinstance(x.attr.cell, Constant)
    return x.attr.cell.array.reshape(x.shape) if is_constant else None


def joint_shape(*shapes: Shape) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


def apply(op: str, *operands: Any, dtype: Any = None, attr: Any = None) -> Tensor:
    """An elementwise operation. Plain numbers take the dtype of the tensors."""
    typed = operands[1:] if op == "where" else operands
    common = next((x.dtype for x in typed if isinstance(x, Tensor)), dtype)
    args = [x if isinstance(x, Tensor) else fill(x, common) for x in operands]
    shape = joint_shape(*(x.shape for x in args))
    dtype = dtype or (BOOL if op in COMPARISONS else common)
    if 0 in shape:
        return fill(0, dtype, shape)
    if shape:  # compute at the smallest shape, and broadcast afterwards
        args = [compact(with_rank(x, len(shape))) for x in args]
    simpler = _simplify(op, args, np.dtype(dtype))
    if simpler is None:
        smallest = map(max, zip(*(x.shape for x in args)))
        simpler = Tensor(op, args, smallest, dtype, attr)
    return broadcast(simpler, shape)


def compact(x: Tensor) -> Tensor:
    if x.op == "fill":
        return Tensor("fill", (), (1,) * x.ndim, x.dtype, x.attr)
    return x.args[0] if x.op == "broadcast" else x


IDENTITIES = {"add": 0, "multiply": 1, "bitwise_or": 0}
_RIGHT_IDENTITIES = {**IDENTITIES, "subtract": 0, "divide": 1}


def _simplify(op: str, args: list[Tensor], dtype: np.dtype) -> Tensor | None:
    values = [x.value for x in args]
    if op == "where" and (values[0] is not None or args[1] is args[2]):
        return args[1] if values[0] else args[2]
    if values[-1] is not None and values[-1] == _RIGHT_IDENTITIES.get(op):
        return args[0]
    if values[0] is not None and values[0] == IDENTITIES.get(op):
        return args[1]
    if op == "quotient" and None not in values and values[1] > 0:
        return fill((values[0] - np.fmod(*values)) // values[1], dtype)
    if op in ("equal", "less_equal") and args[0] is args[1] and args[0].dtype.kind != "f":
        return fill(True, dtype)
    if all(value is not None for value in values) and (op == "cast" or hasattr(np, op)):
        with np.errstate(all="ignore"):
            return fill(values[0] if op == "cast" else getattr(np, op)(*values), dtype)
    return None


def cast(x: Tensor, dtype: Any) -> Tensor:
    if x.dtype == dtype:
        return x
    return apply("not_equal", x, 0) if dtype == BOOL else apply("cast", x, dtype=dtype)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return apply("where", condition, a, b)


def equal(a: Any, b: Any) -> Tensor:
    return apply("equal", a, b)


def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)


def is_nan(x: Tensor) -> Tensor:
    return apply("not_equal", x, x)


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading axes of size 1 added."""
    return x if x.ndim == ndim else transpose(x, [None] * (ndim - x.ndim) + list(range(x.ndim)))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"an array of shape {x.shape} doesn't broadcast to {shape}")
    if x.op == "fill":
        return Tensor("fill", (), shape, x.dtype, x.attr)
    x = compact(with_rank(x, len(shape)))
    return x if x.shape == shape else Tensor("broadcast", (x,), shape, x.dtype)


def gather(
    x: Tensor, walks: Sequence[Walk | None], shape: Sequence[int], indices: Sequence[Tensor] = ()
) -> Tensor:
    """`indices` must be in range, and have the result's rank."""
    shape = tuple(shape)
    if x.op == "fill" or 0 in shape:
        return fill(x.value if x.op == "fill" else 0, x.dtype, shape)
    if indices:
        given = iter(indices)
        walks = [w or as_walk(next(given)) for w in walks]
        indices = [index for index in indices if not as_walk(index)]
    if x.op == "gather" and x.is_view and not indices:
        outer: Any = walks
        walks = [w if w.axis is None else w.after(outer[w.axis]) for w in x.attr]
        x = x.args[0]
    walks = tuple(
        w if w is None or (w.axis is not None and shape[w.axis] > 1) else Walk(w.start)
        for w in walks
    )
    if x.op == "join" and (walk := walks[x.attr]) is not None:
        ends = walk.start, walk.at([n - 1 for n in shape])
        for start, piece in pieces(x):
            if start <= min(ends) and max(ends) < start + piece.shape[x.attr]:
                moved = walk._replace(start=walk.start - start)
                return gather(
                    piece, (*walks[: x.attr], moved, *walks[x.attr + 1 :]), shape, indices
                )
    if shape == x.shape and all(
        w == (Walk(0, 1, i) if shape[i] > 1 else Walk(0)) for i, w in enumerate(walks)
    ):
        return x
    return Tensor("gather", (x, *indices), shape, x.dtype, walks)


def as_walk(index: Tensor) -> Walk | None:
    if index.op == "fill":
        return Walk(int(index.value))
    if index.op != "iota":
        return None
    start, steps = index.attr
    axes = [axis for axis, step in enumerate(steps) if step]
    return Walk(start, steps[axes[0]], axes[0]) if len(axes) == 1 else None


def transpose(x: Tensor, order: Sequence[int | None]) -> Tensor:
    """Reorder axes. None adds an axis of size 1, and axes left out must have size 1."""
    order = list(order)
    if any(n != 1 for axis, n in enumerate(x.shape) if axis not in order):
        raise ValueError(f"can't drop an axis longer than 1 from shape {x.shape}")
    shape = [1 if axis is None else x.shape[axis] for axis in order]
    if x.op == "broadcast":
        return broadcast(transpose(x.args[0], order), shape)
    walks = [Walk(0, 1, order.index(axis)) if axis in order else Walk(0) for axis in range(x.ndim)]
    return gather(x, walks, shape)


def pieces(join: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Where each argument of a join starts, and the argument."""
    return zip(accumulate((x.shape[join.attr] for x in join.args), initial=0), join.args)
