"""`scan`, and the loops that some elementwise gradients have."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from .... import graph
from ....graph.library import Subgraph
from ...program import Unsupported
from .. import tensor as t
from ..loops import Loop, row_at
from ..tensor import Tensor
from .context import Context, translates
from .draws import stream_key
from .padding import PADDED
from .plain import NotPlain
from .values import SYMBOLIC, Generator, Padded, as_tensor, extents_of, padded, unpadded


@translates("Scan")
@translates("Scan", PADDED)
def _scan(context: Context, node: Any, *args: Any) -> list[Any]:
    library, bodies = context.library, context.bodies
    if node not in bodies:
        bodies[node] = library.loop(node), True
    scan, may_be_plain = bodies[node]
    if may_be_plain:
        with suppress(NotPlain):
            return _Scan(context, scan, args, plain_only=True).results()
        simpler = Subgraph(scan.body.inputs, library.simplify(scan.body.outputs))
        scan, _ = bodies[node] = scan._replace(body=simpler), False
    return _Scan(context, scan, args, plain_only=False).results()


def _runs_backwards(x: Tensor) -> bool:
    return x.op == "gather" and any(w and w.axis == 0 and w.step < 0 for w in x.attr)


class _Scan:
    """A buffer that the body reads and writes a few rows of is a carried value for each row."""

    def __init__(
        self, context: Context, scan: graph.Loop, args: Sequence, plain_only: bool
    ) -> None:
        self.context, self.scan = context, scan
        given = iter(args)
        self.length, self.count = context.room_for(next(given))
        if self.length < 0:
            raise IndexError(f"a scan was asked to run for {self.length} steps")
        sequences, self.buffers, self.states, self.lengths = (
            list(islice(given, n))
            for n in (scan.sequences, len(scan.taps), scan.states, scan.collected)
        )
        # A gradient goes through its sequences from the end. Counting down keeps them in order.
        self.fixed = not self.count and not scan.until
        backward = self.fixed and any(_runs_backwards(as_tensor(unpadded(x))) for x in sequences)
        # A count that is out of range is only refused after the loop has run.
        count = self.count and t.clamp(self.count, 0, self.length)
        self.loop = loop = Loop(self.length, count, backward)
        inner = context.inside(loop, plain_only)

        inputs = [self._row(x, 0) for x in sequences]
        self.windows = [self._window(x, *taps) for x, taps in zip(self.buffers, scan.taps)]
        inputs += [window[i] for window, (reads, _) in zip(self.windows, scan.taps) for i in reads]
        self.carried = [self._carry(x) for x in self.states]
        inputs += [*self.carried, *given]
        outputs = iter(context.walk(inner, scan.body.outputs, dict(zip(scan.body.inputs, inputs))))

        following: dict[Tensor, Tensor] = {}

        def follow(carry: Any, value: Any) -> None:
            for axis in range(len(extents_of(carry))):
                carry, value = inner.aligned([carry, value], [axis, axis])
            carry, value = unpadded(carry), as_tensor(unpadded(value))
            if carry.op != "carry" or carry.shape != value.shape:
                raise Unsupported("a scan whose state changes its shape")
            following[carry] = t.cast(value, carry.dtype)

        self.leaving = []  # the row of each buffer that a step is the last to touch
        for window, (_, writes) in zip(self.windows, scan.taps):
            written = {**dict(enumerate(window)), **dict(zip(writes, outputs))}
            self.leaving.append(as_tensor(unpadded(written[0]), unpadded(window[0]).dtype))
            for i, carry in enumerate(window[:-1]):
                follow(carry, written[i + 1])
        self.collected = [
            x if isinstance(x, Padded) else as_tensor(x) for x in islice(outputs, scan.collected)
        ]
        for carry, value in zip(self.carried, outputs):
            if not isinstance(carry, Generator):
                follow(carry, value)
        until = t.reshape(as_tensor(next(outputs), bool), ()) if scan.until else None
        if any(loop.varies(e) for x in self.collected for e in extents_of(x) if e):
            raise Unsupported("a scan whose output changes its shape")
        others = [*self.leaving, *map(unpadded, self.collected), *inner.checks]
        loop.close(following, until, others, context.closed_loops)
        context.closed_loops.append(loop)
        context.leave(inner)
        if scan.until:
            context.ranges[loop.count] = min(1, self.length), self.length

    def _in_order(self, rows: Tensor) -> Tensor:
        """From the order of the steps to that of the loop's positions, or back."""
        return t.flip(rows, 0) if self.loop.backward else rows

    def _row(self, sequence: Any, offset: int) -> Any:
        rows, (extent, *extents) = as_tensor(unpadded(sequence)), extents_of(sequence)
        short = self.length + offset - rows.shape[0]
        if extent or self.count:
            steps = self.count or t.fill(self.length, t.INDEX)
            self.context.assume(steps + offset <= (extent or rows.shape[0]))
            rows = _lengthened(rows, short)
        elif short > 0:
            raise ValueError(f"a scan of {self.length} steps has a sequence of shape {rows.shape}")
        return padded(self.loop.row(self._in_order(t.part(rows, 0, offset, self.length))), extents)

    def _window(self, buffer: Any, reads: list[int], writes: list[int]) -> list[Any]:
        """The rows of a buffer that a step can see. All but the last come from earlier steps."""
        span, rows = max(*reads, *writes), as_tensor(unpadded(buffer))
        if rows.shape[0] < self.length + span and not self.count:
            raise Unsupported("a scan that keeps only its last steps")
        firsts = [padded(_row_number(rows, i), extents_of(buffer)[1:]) for i in range(span)]
        return [*map(self._carry, firsts), self._row(buffer, span)]

    def _carry(self, value: Any) -> Any:
        if isinstance(value, Generator):
            return Generator(stream_key(value, self.loop.position))
        if isinstance(value, SYMBOLIC) and not isinstance(value, Padded):
            value = as_tensor(value)
        return padded(self.loop.carry(as_tensor(unpadded(value))), extents_of(value))

    def results(self) -> list[Any]:
        loop = self.loop
        results = list(map(self._buffer, range(len(self.buffers))))
        for value, length in zip(self.collected, self.lengths):
            rows = self._in_order(loop.trace(unpadded(value)))
            room, extent = self.context.room_for(length)
            if self.fixed and room < self.length:
                raise Unsupported("a scan that keeps only its last steps")
            rows = _lengthened(rows, room - self.length)
            if self.count and extent is not self.count and not self.scan.until:
                rows = t.where(t.positions(rows.shape, 0) < loop.count, rows, 0)
            results.append(padded(rows, [self._shortened(extent, room), *extents_of(value)]))
        for state, carry in zip(self.states, self.carried):
            if isinstance(state, Generator):
                results.append(Generator(state.key, state.draws + 1))
            else:
                results.append(padded(loop.final(unpadded(carry)), extents_of(carry)))
        return results

    def _shortened(self, extent: Tensor | None, room: int) -> Tensor | None:
        """A result lacks a row for each step that `until` saved."""
        if not self.scan.until:
            return extent
        return (extent or room) - (self.count or self.length) + self.loop.count

    def _buffer(self, i: int) -> Any:
        loop, buffer, (_, writes) = self.loop, self.buffers[i], self.scan.taps[i]
        carries = list(map(unpadded, self.windows[i][:-1]))
        old, (extent, *extents) = as_tensor(unpadded(buffer)), extents_of(buffer)
        room, span = old.shape[0], len(carries)
        finals = [t.with_rank(loop.final(carry), old.ndim) for carry in carries]
        is_history = 0 not in writes and span > 0
        done = self._in_order(
            loop.history(carries[0]) if is_history else loop.trace(self.leaving[i])
        )
        if i >= self.scan.rewritten:  # the library clears the rows that no step reaches
            old = t.fill(0, old.dtype, old.shape)
        is_whole = is_history and span == 1 and room == self.length + 1
        if is_whole:
            if self.count or extent:
                self.context.assume(t.equal((self.count or self.length) + 1, extent or room))
            rows = done
            self.context.finals[rows] = loop.final(carries[0])
            if self.fixed:
                self.context.finals[_row_number(rows, self.length)] = loop.final(carries[0])
        elif self.fixed:
            rest = t.part(old, 0, self.length + span, room - self.length - span)
            rows = t.concatenate([done, *finals[is_history:], rest], 0)
        else:
            at = t.positions(old.shape, 0) - loop.count
            done = t.part(_lengthened(done, room - done.shape[0]), 0, 0, room)
            rows = t.where(at < 0, done, old)
            for k, final in enumerate(finals):
                rows = t.where(t.equal(at, k), final, rows)
        return padded(rows, [self._shortened(extent, room), *extents])


def _row_number(rows: Tensor, i: int) -> Tensor:
    return row_at(rows, t.fill(i, t.INDEX))


def _lengthened(rows: Tensor, more: int) -> Tensor:
    return t.concatenate([rows, t.fill(0, rows.dtype, (max(0, more), *rows.shape[1:]))], 0)


@translates("ScalarLoop Grad2F1Loop")
def _scalar_loop(context: Context, node: Any, steps: Any, *args: Any) -> list[Tensor]:
    """All elements go round together, and each keeps its values once it has finished."""
    op = node.op.scalar_op
    shape = t.apply("add", *(t.fill(0, bool, x.shape) for x in (steps, *args))).shape
    limit = t.broadcast(as_tensor(steps, t.INDEX), shape)
    longest = t.reshape(t.reduce("maximum", limit, range(len(shape))), ())
    loop = Loop(1, t.apply("maximum", longest, 0), lazy=True)
    count = len(op.outputs) - op.is_while
    carries = [loop.carry(t.broadcast(as_tensor(x), shape)) for x in args[:count]]
    ended = loop.carry(t.fill(False, bool, shape))
    inner = context.inside(loop)
    inputs = dict(zip(op.inputs, [*carries, *map(as_tensor, args[count:])]))
    outputs = list(map(as_tensor, context.walk(inner, op.outputs, inputs)))
    if inner.checks:
        raise Unsupported("a check in an elementwise loop")
    stays = ended | (loop.position >= limit)
    following = {c: t.where(stays, c, t.cast(x, c.dtype)) for c, x in zip(carries, outputs)}
    following[ended] = t.where(stays, ended, outputs[-1]) if op.is_while else ended
    everywhere = t.reduce("minimum", following[ended] | stays, range(len(shape)))
    loop.close(following, t.reshape(everywhere, ()))
    return list(map(loop.final, following))[: len(node.outputs)]
