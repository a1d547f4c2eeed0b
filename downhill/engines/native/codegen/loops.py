"""The assembly of a loop nest: elementwise work, reductions and scatters."""

from __future__ import annotations

from functools import partial

from .. import tensor as t
from ..planning.kernels import PIECE, Level, LoopKernel
from ..tensor import BOOL, Tensor
from .arithmetic import identity, operate
from .assembly import Function, Integer, Value, literal
from .formulas import Point


def write_loop(kernel: LoopKernel) -> Function:
    return _Nest(kernel).f


class _Nest:
    """Several vectors go through the inner loops side by side, each as a `Point`.

    `totals` holds the reductions' running values: those of the first vector, then the second's...
    """

    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel = kernel
        self.f = Function(len(kernel.cells))
        self.reductions = [store for store in kernel.stores if store.reduces]
        self.formulas = t.in_order(x for s in kernel.stores for x in (*s.target.args, s.value))
        looped = {level.axis for level in kernel.levels}
        self.axes: dict[Tensor, set[int]] = {}
        for x in self.formulas:
            steps = x.attr.steps if x.op == "load" else x.attr[1] if x.op == "iota" else ()
            own = {axis for axis, _ in steps if axis in looped}
            self.axes[x] = own.union(*(self.axes[arg] for arg in x.args))
        self.band_start: Integer = 0
        self.piece: Integer | None = None
        if kernel.pieces > 1:
            self.f.loop(*self.f.share(kernel.pieces, kernel.parts), self._run_piece)
            if kernel.has_rest:
                self.f.if_less("%part", 1, partial(self._run_piece, kernel.pieces))
        else:
            rows = kernel.levels[-1].size if kernel.band else 1
            self.f.loop(0, rows, self._run_band, step=kernel.band or 1)

    def _run_piece(self, piece: Integer, _: object = None) -> None:
        self.piece = piece
        point = Point(self.f, self.kernel.vector, self.kernel.lanes)
        self._enter(0, [point.inside(PIECE, piece)], [])

    def _run_band(self, start: Integer, _: object) -> None:
        self.band_start = start
        self._enter(0, [Point(self.f, self.kernel.vector, self.kernel.lanes)], [])

    def _share(self, depth: int, count: int) -> tuple[Integer, Integer]:
        """The steps of a loop that fall to this piece, or else to this part."""
        if depth == 0 and self.piece is not None:
            return self.f.share(count, self.kernel.pieces, self.piece)
        return self.f.share(count, self.kernel.parts if depth == 0 else 1)

    def _enter(self, depth: int, points: list[Point], totals: list[Value]) -> list[Value]:
        # Each value is computed as far out as its counters allow.
        for x in self.formulas:
            for point in points:
                if x not in point.values and self.axes[x] <= point.counters.keys():
                    point.compute(x)
        levels = self.kernel.levels
        if depth == len(levels):
            return self._innermost(points, totals)
        if levels[depth].reduced and self.reductions and not totals:
            self._reduce(depth, points)
            return []
        return self._loop(depth, points, totals)

    def _loop(self, depth: int, points: list[Point], totals: list[Value]) -> list[Value]:
        f, kernel = self.f, self.kernel
        level = kernel.levels[depth]
        if level.axis != kernel.vector:

            def body(i: Integer, totals: list[Value]) -> list[Value]:
                return self._enter(depth + 1, [p.inside(level.axis, i) for p in points], totals)

            if kernel.band and level.reduced:
                stop = f.smaller(f.linear(kernel.band, (self.band_start, 1)), level.size)
                return f.loop(self.band_start, stop, body, totals)
            return f.loop(*self._share(depth, level.size), body, totals)

        def group(
            index: Integer, totals: list[Value], length: int = kernel.lanes * kernel.unroll
        ) -> list[Value]:
            first = f.linear(0, (index, kernel.lanes * kernel.unroll))
            vectors = [
                points[0].inside(
                    level.axis, f.linear(start, (first, 1)), min(kernel.lanes, length - start)
                )
                for start in range(0, length, kernel.lanes)
            ]
            return self._enter(depth + 1, vectors, totals)

        whole, rest = divmod(level.size, kernel.lanes * kernel.unroll)
        if depth == 0 and self.piece is not None:
            if self.piece == kernel.pieces:
                return group(whole, totals, rest)
            return f.loop(*self._share(depth, whole), group, totals)
        if whole:
            totals = f.loop(*self._share(depth, whole), group, totals)
        if rest and depth == 0 and kernel.parts > 1:
            f.if_less("%part", 1, lambda: group(whole, [], rest))
        elif rest:
            totals = group(whole, totals, rest)
        return totals

    def _innermost(self, points: list[Point], totals: list[Value]) -> list[Value]:
        totals = list(totals)
        across = any(
            level.reduced and level.axis == self.kernel.vector for level in self.kernel.levels
        )
        for i, point in enumerate(points):
            for store in self.kernel.stores:
                if not store.reduces:
                    point.store(store.target, point.vector_of(store.value), store.combine)
            for j, store in enumerate(self.reductions, i * len(self.reductions)):
                total = operate(
                    self.f, store.combine or "", [totals[j], point.vector_of(store.value)]
                )
                if across and point.valid < point.lanes:
                    counted = literal([lane < point.valid for lane in range(point.lanes)], BOOL)
                    total = operate(self.f, "where", [counted, total, totals[j]])
                totals[j] = total
        return totals

    def _reduce(self, depth: int, points: list[Point]) -> None:
        f, kernel = self.f, self.kernel
        last: Level = kernel.levels[-1]
        across = last.axis == kernel.vector
        count = min(kernel.unroll, -(-last.size // kernel.lanes)) if across else len(points)
        starts = [identity(s.combine or "", s.value.dtype, kernel.lanes) for s in self.reductions]
        totals = self._loop(depth, points, starts * count)
        for j, store in enumerate(self.reductions):
            own, op = totals[j :: len(self.reductions)], store.combine or ""
            if across:
                total = own[0]
                for other in own[1:]:
                    total = operate(f, op, [total, other])
                while total.lanes > 1:
                    half = total.lanes // 2
                    total = operate(
                        f, op, [f.shuffle(total, range(i, i + half)) for i in (0, half)]
                    )
                own = [total]
            f.if_less(
                self.band_start,
                1,
                partial(_store, points, store.target, own, None),
                partial(_store, points, store.target, own, op),
            )


def _store(points: list[Point], target: Tensor, values: list[Value], combine: str | None) -> None:
    for point, value in zip(points, values):
        point.store(target, value, combine)
