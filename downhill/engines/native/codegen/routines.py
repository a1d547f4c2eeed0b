"""The assembly of the routines. Each works in place, on one matrix of a stack at a time.

============  ====================================================================================
``cholesky``  Overwrites the upper triangle of A with U, such that UᵀU = A. The rest is spoilt.
``solve``     Overwrites B with X, such that LX = B. Its option says that L's diagonal is all ones.
``lu``        LAPACK's ``getrf`` on a column-major A, giving its pivots and their permutation. The
              option is the address of LAPACK's own, to use in place of plain loops.
``lapack``    Any of LAPACK's. Each operand is one row. The option is the address, and for each
              argument its operand and its column there.
``argsort``   Given a row of integers, puts their stable order in the first of two more rows.
============  ====================================================================================
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..planning.routines import Matrices, RoutineKernel
from ..tensor import BOOL, INDEX
from .arithmetic import convert, operate
from .assembly import Function, Integer, Value, literal


class _Matrix:
    def __init__(self, f: Function, pointer: str, operand: Matrices) -> None:
        self.f, self.pointer, self.dtype = f, pointer, operand.dtype
        (_, self.rows, self.columns), self.strides = operand.shape, operand.strides[1:]

    def at(self, i: Integer, j: Integer) -> str:
        return self.f.offset(self.pointer, 0, *zip((i, j), self.strides))

    def get(self, i: Integer, j: Integer) -> Value:
        return self.f.load(self.at(i, j), self.dtype)

    def set(self, i: Integer, j: Integer, value: Value) -> None:
        self.f.store(self.at(i, j), value)

    def swap(self, first: tuple[Integer, Integer], second: tuple[Integer, Integer]) -> None:
        a, b = self.get(*first), self.get(*second)
        self.set(*first, b)
        self.set(*second, a)


def write_routine(kernel: RoutineKernel) -> Function:
    f = Function(len(kernel.cells))

    def one(s: Integer, _: Any) -> None:
        matrices = [
            _Matrix(f, f.offset(pointer, x.offset, (s, x.strides[0])), x)
            for pointer, x in zip(f.pointers, kernel.operands)
        ]
        _ROUTINES[kernel.routine.name](f, kernel, *matrices)

    f.loop(*f.share(kernel.operands[-1].shape[0], 1 if kernel.by_panel else kernel.parts), one)
    return f


def _index(i: Integer) -> Value:
    return Value(str(i), INDEX, 1)


def _each(f: Function, start: Integer, stop: Integer, body: Callable[[Integer], Any]) -> None:
    """A loop that may have no steps."""

    def step(i: Integer, _: Any) -> None:
        body(i)

    f.loop_if_any(start, stop, step, [])


def _substitute(f: Function, kernel: RoutineKernel, *matrices: _Matrix) -> None:
    """Forward substitution, on tiles of a few rows by a panel that stay in registers.

    A Cholesky factor is the solution for its own transpose, found one panel after another.
    """
    factoring, x, lanes = len(matrices) == 1, matrices[-1], kernel.lanes
    height = min(x.rows, kernel.width if factoring else 8, 4 if kernel.width > lanes else 8)
    vector_bytes = lanes * x.dtype.itemsize

    def negated(i: Integer, k: Integer) -> Value:
        coefficient = x.get(k, i) if factoring else matrices[0].get(i, k)
        return f.splat(operate(f, "negative", [coefficient]), lanes)

    def tile(left: Integer, valid: list[int], top: Integer, height: int) -> None:
        rows = [f.linear(r, (top, 1)) for r in range(height)]

        def load(i: Integer) -> list[Value]:
            start = x.at(i, left)
            places = (f.offset(start, v * vector_bytes) for v in range(len(valid)))
            return [f.load(place, x.dtype, lanes, n) for place, n in zip(places, valid)]

        def store(i: Integer, vectors: list[Value]) -> None:
            start = x.at(i, left)
            for v, (vector, n) in enumerate(zip(vectors, valid)):
                f.store(f.offset(start, v * vector_bytes), vector, n)

        def less(i: Integer, k: Integer, solved: list[Value], totals: list[Value]) -> list[Value]:
            factor = negated(i, k)
            return [f.intrinsic("fmuladd", [factor, *pair]) for pair in zip(solved, totals)]

        def by_row(flat: list[Value]) -> list[list[Value]]:
            return [flat[i : i + len(valid)] for i in range(0, len(flat), len(valid))]

        def eliminate(k: Integer, flat: list[Value]) -> list[Value]:
            solved = load(k)
            return [y for i, row in zip(rows, by_row(flat)) for y in less(i, k, solved, row)]

        totals = by_row(f.loop_if_any(0, top, eliminate, [y for i in rows for y in load(i)]))
        for r, i in enumerate(rows):
            if not kernel.routine.option:
                if factoring:
                    store(i, totals[r])
                diagonal = matrices[0].get(i, i)
                if factoring:
                    above = operate(f, "less", [_index(i), _index(left)])
                    diagonal = operate(
                        f, "where", [above, diagonal, operate(f, "sqrt", [diagonal])]
                    )
                inverse = operate(f, "divide", [literal([1], x.dtype), diagonal])
                totals[r] = [
                    operate(f, "multiply", [y, f.splat(inverse, lanes)]) for y in totals[r]
                ]
            store(i, totals[r])
            for below in range(r + 1, height):
                totals[below] = less(rows[below], i, totals[r], totals[below])

    def panel(left: Integer, width: int, is_last: bool) -> None:
        valid = [min(lanes, width - i) for i in range(0, width, lanes)]
        whole, rest = x.rows - x.rows % height, x.rows % height
        stop = f.linear(width, (left, 1)) if factoring and not is_last else whole
        f.loop(0, stop, lambda top, _: tile(left, valid, top, height), step=height)
        if rest and (is_last or not factoring):
            tile(left, valid, whole, rest)

    count = -(-x.columns // kernel.width)
    last = (count - 1) * kernel.width

    def either(p: Integer, _: Any) -> None:
        usual = partial(panel, f.linear(0, (p, kernel.width)), kernel.width, False)
        f.if_less(p, count - 1, usual, partial(panel, last, x.columns - last, True))

    f.loop(*f.share(count, kernel.parts if kernel.by_panel else 1), either)


def _lu(f: Function, kernel: RoutineKernel, a: _Matrix, pivots: _Matrix, order: _Matrix) -> None:
    n, one = a.rows, literal([1], pivots.dtype)

    def column(k: Integer) -> None:
        def larger(i: Integer, best: list[Value]) -> list[Value]:
            size = operate(f, "abs", [a.get(k, i)])
            wins = operate(f, "less", [best[0], size])
            return [operate(f, "where", [wins, *pair]) for pair in zip([size, _index(i)], best)]

        size, best = f.loop(k, n, larger, [literal([0], a.dtype), _index(k)])
        pivots.set(0, k, operate(f, "add", [convert(f, "cast", best, pivots.dtype), one]))
        _each(f, 0, n, lambda j: a.swap((j, k), (j, best.name)))
        is_zero = operate(f, "equal", [size, literal([0], a.dtype)])
        pivot = operate(f, "where", [is_zero, literal([1], a.dtype), a.get(k, k)])
        below = f.linear(1, (k, 1))

        def row(i: Integer) -> None:
            factor = operate(f, "divide", [a.get(k, i), pivot])
            a.set(k, i, factor)
            factor = operate(f, "negative", [factor])
            less = lambda j: f.intrinsic("fmuladd", [factor, a.get(j, k), a.get(j, i)])  # noqa: E731
            _each(f, below, n, lambda j: a.set(j, i, less(j)))

        _each(f, below, n, row)

    if kernel.routine.option:
        # Fortran takes numbers by address. `order` isn't needed yet, so they go there.
        for j, number in enumerate([n, a.strides[0] // a.dtype.itemsize]):
            order.set(0, j, literal([number], order.dtype))
        size, stride, info = (order.at(0, j) for j in range(3))
        pointers = [size, size, a.pointer, stride, pivots.pointer, info]
        f.call_address(kernel.routine.option, "void", [f"i8* {p}" for p in pointers])
    else:
        _each(f, 0, n, column)

    def exchange(k: Integer) -> None:
        other = convert(f, "cast", operate(f, "subtract", [pivots.get(0, k), one]), INDEX)
        order.swap((0, k), (0, other.name))

    _each(f, 0, n, lambda k: order.set(0, k, convert(f, "cast", _index(k), order.dtype)))
    _each(f, 0, n, exchange)


def _lapack(f: Function, kernel: RoutineKernel, *rows: _Matrix) -> None:
    address, places = kernel.routine.option
    f.call_address(address, "void", [f"i8* {rows[i].at(0, j)}" for i, j in places])


def _argsort(f: Function, kernel: RoutineKernel, keys: _Matrix, orders: _Matrix) -> None:
    """A merge sort from the bottom up, with no branch that depends on the keys."""
    n = keys.columns
    passes = (n - 1).bit_length()

    def one_pass(p: Integer, _: Any) -> None:
        length = f.emit(f"shl i64 1, {p}")
        source = f.emit(f"and i64 {f.linear(passes, (p, 1))}, 1")
        target = f.linear(1, (source, -1))

        def merge(run: Integer, _: Any) -> None:
            start = f.emit(f"mul i64 {f.linear(0, (run, 2))}, {length}")
            middle, stop = (f.smaller(f.linear(start, (length, k)), n) for k in (1, 2))

            def take(k: Integer, heads: list[Value]) -> list[Value]:
                a, b = (orders.get(source, f.smaller(head.name, n - 1)) for head in heads)
                in_order = operate(f, "less_equal", [keys.get(0, a.name), keys.get(0, b.name)])
                has_first = operate(f, "less", [heads[0], _index(middle)])
                no_second = operate(f, "less_equal", [_index(stop), heads[1]])
                wins = operate(f, "bitwise_or", [no_second, in_order])
                first = operate(f, "bitwise_and", [has_first, wins])
                orders.set(target, k, operate(f, "where", [first, a, b]))
                second = operate(f, "bitwise_xor", [first, literal([True], BOOL)])
                moves = (convert(f, "cast", flag, INDEX) for flag in (first, second))
                return [operate(f, "add", pair) for pair in zip(heads, moves)]

            f.loop(start, stop, take, [_index(start), _index(middle)])

        f.loop(0, f.linear(1, (f.emit(f"lshr i64 {(n - 1) // 2}, {p}"), 1)), merge)

    _each(f, 0, n, lambda k: orders.set(passes % 2, k, _index(k)))
    f.loop(0, passes, one_pass)


_ROUTINES: dict[str, Callable[..., None]] = {
    "cholesky": _substitute,
    "solve": _substitute,
    "lu": _lu,
    "lapack": _lapack,
    "argsort": _argsort,
}
