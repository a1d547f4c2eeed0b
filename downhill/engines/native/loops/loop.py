"""A loop whose body is ordinary tensors that depend on its position and on what it carries."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

from .. import tensor as t
from ..kinds import Kind
from ..rebuilding import rebuilt, substitute
from ..tensor import INDEX, Tensor, Walk
from .stacking import can_stack, in_time, made_safe, stacked
from .sums import increment, total

_numbers = itertools.count()  # so an inner loop has a higher one than those around it
_SMALL = 128  # elements at each step, which are better done for all steps in one kernel
# An array with a row for each step is affordable if it has few bytes, or few times the elements
# of the state.
_FEW_BYTES, _FEW_STATES = 1 << 25, 8


class _TooLarge(Exception):
    """Stacking a value would take more memory than the loop's gradient does."""


def row_at(sequence: Tensor, position: Tensor) -> Tensor:
    shape = sequence.shape[1:]
    walks = [None, *(Walk(0, 1, axis) for axis in range(len(shape)))]
    return t.gather(sequence, walks, shape, [t.with_rank(position, len(shape))])


class Loop:
    """Write the body with `position`, `row` and `carry`, then `close` it and ask for results.

    Sequences and traces have `length` rows, in the order of the positions. Those run from 0 to
    `count`, which is `length` by default, or from the last to 0 if `backward`.

    Work that needs no carried value moves before the loop, and work that no carried value needs
    moves after it, unless the loop is `lazy`.
    """

    def __init__(
        self, length: int, count: Tensor | None = None, backward: bool = False, lazy: bool = False
    ) -> None:
        self.length, self.backward, self.lazy = length, backward, lazy
        self.number = next(_numbers)
        self.position = Tensor("position", (), (), INDEX, self)
        self.count = t.fill(length, INDEX) if count is None else count
        self._initial: dict[Tensor, Tensor] = {}
        #: For sequences whose rows the body has, the tensors that are those rows.
        self.rows: dict[Tensor, Tensor] = {}
        #: The carried values that each tensor of the body depends on.
        self.carries_in: dict[Tensor, frozenset[Tensor]] = {}
        self._from_sequences: set[Tensor] = set()  # can be stacked with no help from the loop
        self._reused: dict[Tensor, Tensor] = {}
        self._hoisted: dict[Tensor, Tensor] = {}
        self._stacks: dict[Tensor, Tensor] = {}

    def row(self, sequence: Tensor) -> Tensor:
        if sequence.op == "fill" or not sequence.size:
            return t.fill(sequence.value or 0, sequence.dtype, sequence.shape[1:])
        row = Tensor("row", (sequence, self.position), sequence.shape[1:], sequence.dtype)
        self.rows.setdefault(sequence, row)
        return row

    def carry(self, initial: Tensor) -> Tensor:
        carry = Tensor("carry", (self.position,), initial.shape, initial.dtype, len(self._initial))
        self._initial[carry] = initial
        return carry

    def varies(self, x: Tensor) -> bool:
        return self in x.loops

    def at_first_step(self, values: Sequence[Tensor]) -> list[Tensor]:
        start = t.fill(self.length - 1 if self.backward else 0, INDEX)

        def rewrite(x: Tensor) -> Tensor:
            return row_at(*x.args) if x.op == "row" and x.args[1] is start else x

        return substitute(values, {**self._initial, self.position: start}, rewrite, self.varies)

    def close(
        self,
        following: dict[Tensor, Tensor],
        until: Tensor | None = None,
        others: Iterable[Tensor] = (),
        earlier: Sequence[Loop] = (),
    ) -> None:
        """`following` holds each carry's next value, and `others` all else that will be asked for.

        The loop stops after a step at which `until` is true. Products that an `earlier` loop
        computes too, as it does for its own gradient, are read from its trace.
        """
        ends = [] if until is None else [until]
        for loop in earlier:
            if loop.length == self.length > 1 and not self.lazy:
                self._reuse(loop, [*following.values(), *others])
        self._following = dict(zip(following, self._body(following.values())))
        self._until = self._body(ends)
        self._body([*following, *others])
        used = {c for other, x in self._following.items() for c in self._needs(x) - {other}}
        used.update(*map(self._needs, self._until))
        self._increments = {
            carry: step
            for carry, x in self._following.items()
            if carry not in used and not self.lazy and carry.dtype.kind == "f"
            if (step := increment(carry, x, partial(self._uses, carry))) is not None
        }
        recurrent = {c: x for c, x in self._following.items() if c not in self._increments}
        self._core = set(self._in_order([*recurrent.values(), *self._until]))
        self._state_size = max((x.size for x in (*recurrent, *self.rows.values())), default=1)
        self._duration = Tensor(
            "duration", [self.count, self.position, *self._hoist(self._until)], (), INDEX
        )
        if ends:
            self.count = self._result("steps", self.position, ())

    # Results.

    def trace(self, x: Tensor) -> Tensor:
        """The value of `x` at each step. Rows for steps that don't run hold anything."""
        (x,) = self._body([x])
        try:
            found = in_time(self._stack(x), self.length)
        except _TooLarge:
            found = self._stored_trace(x)
        self.rows.setdefault(found, x)
        return found

    def history(self, carry: Tensor) -> Tensor:
        """A carried value at the `length` + 1 boundaries of the steps."""
        found = self._result("history", carry, (self.length + 1, *carry.shape))
        self.rows[self._around(found, after=False)] = carry
        self.rows[self._around(found, after=True)] = self._following[carry]
        return found

    def final(self, carry: Tensor) -> Tensor:
        if carry in self._increments:
            (step,) = self._body([self._increments[carry]])
            try:
                return self._initial[carry] + total(step, self.varies, self._counted)
            except _TooLarge:
                pass
        return self._result("final", carry, carry.shape)

    def ever(self, condition: Tensor) -> Tensor:
        """Whether a scalar is true at any step."""
        return t.reshape(t.reduce("maximum", self._zero_after_end(self.trace(condition)), [0]), ())

    def _counted(self, x: Tensor) -> Tensor:
        return self._zero_after_end(in_time(self._stack(self._body([x])[0]), self.length))

    def _zero_after_end(self, rows: Tensor) -> Tensor:
        if self.count.value == self.length:
            return rows
        return t.where(t.positions(rows.shape, 0) < self.count, rows, 0)

    def _around(self, history: Tensor, after: bool) -> Tensor:
        return t.part(history, 0, int(after != self.backward), self.length)

    def _result(self, op: str, subject: Tensor, shape: t.Shape) -> Tensor:
        carries = set(self._needs(subject)).union(*map(self._needs, self._until))
        pending = list(carries)
        while pending:
            more = self._needs(self._following[pending.pop()]) - carries
            carries |= more
            pending += more
        recurrences = [
            Tensor("recurrence", (c, initial, *self._hoist([self._following[c]])), (), INDEX)
            for c, initial in self._initial.items()
            if c in carries
        ]
        args = [*self._hoist([subject]), self._duration, *recurrences]
        return Tensor(op, args, shape, subject.dtype, self)

    def _stored_trace(self, x: Tensor) -> Tensor:
        for carry, following in self._following.items():
            if x in (carry, following) and (x is carry or carry not in self._increments):
                return self._around(self.history(carry), after=x is not carry)
        return self._result("trace", x, (self.length, *x.shape))

    # The body.

    def _in_order(self, roots: Iterable[Tensor]) -> list[Tensor]:
        order = t.in_order(roots, lambda x: x.args if self.varies(x) else ())
        return list(filter(self.varies, order))

    def _needs(self, x: Tensor) -> frozenset[Tensor]:
        return self.carries_in.get(x, frozenset())

    def _uses(self, carry: Tensor, x: Tensor) -> bool:
        return carry in self._needs(x)

    def _is_stackable(self, x: Tensor) -> bool:
        return can_stack(x) and all(loop.number <= self.number for loop in x.loops)

    def _body(self, values: Iterable[Tensor]) -> list[Tensor]:
        """`values` with what earlier loops supply put in, and with their dependencies noted."""
        values = substitute(list(values), self._reused, None, self.varies)
        unseen = lambda x: self.varies(x) and x not in self.carries_in  # noqa: E731
        for x in filter(unseen, t.in_order(values, lambda x: x.args if unseen(x) else ())):
            self._reused.setdefault(x, x)
            own = frozenset([x] if x in self._initial else [])
            self.carries_in[x] = own.union(*map(self._needs, x.args))
            known = all(arg in self._from_sequences or not self.varies(arg) for arg in x.args)
            if self._is_given(x) or (known and self._is_stackable(x)):
                self._from_sequences.add(x)
        return values

    def _is_given(self, x: Tensor) -> bool:
        return x is self.position or (x.op == "row" and x.args[1] is self.position)

    def _reuse(self, loop: Loop, roots: Sequence[Tensor]) -> None:
        twins: dict[Tensor, Tensor] = {}
        costly: set[Tensor] = set()
        for x in self._in_order(roots):
            if x.op == "row" and self._is_given(x):
                if x.args[0] in loop.rows:
                    twins[x] = loop.rows[x.args[0]]
            elif x.args and all(arg in twins or not self.varies(arg) for arg in x.args):
                twins[x] = rebuilt(x, [twins.get(arg, arg) for arg in x.args])
                # Products pass through views and sums on their way to an activation.
                passes = x.is_view or x.op == "add"
                if x.op in ("dot", "reduce", "output") or (passes and costly & set(x.args)):
                    costly.add(x)
                if x in costly and twins[x] in loop.carries_in and not x.is_view:
                    self._reused.setdefault(x, self.row(loop.trace(twins[x])))

    def _hoist(self, values: Sequence[Tensor]) -> list[Tensor]:
        """`values` in terms of rows of what is better computed before the loop."""

        def args_of(x: Tensor) -> Sequence[Tensor]:
            if x not in self._hoisted and self._is_worth_hoisting(x):
                try:
                    self._hoisted[x] = self.row(in_time(self._stack(x), self.length))
                except _TooLarge:
                    return x.args
            return x.args if self.varies(x) and x not in self._hoisted else ()

        t.in_order(values, args_of)
        return substitute(values, self._hoisted, None, self.varies)

    def _is_worth_hoisting(self, x: Tensor) -> bool:
        if self.lazy or x not in self._from_sequences or self._is_given(x) or x.is_view:
            return False
        return x.size <= _SMALL or (x.op == "dot" and not all(map(self.varies, x.args)))

    def _stack(self, root: Tensor) -> Tensor:
        """`root` at each step, computed outside the loop as far as it can be."""

        def is_traced(x: Tensor) -> bool:
            if x in self._from_sequences:
                return self.lazy
            return self.lazy or not self._is_stackable(x) or (x in self._core and not x.is_view)

        def args_of(x: Tensor) -> Sequence[Tensor]:
            done = x in self._stacks or not self.varies(x) or self._is_given(x) or is_traced(x)
            return () if done else x.args

        for x in t.in_order([root], args_of):
            if x in self._stacks:
                continue
            if not self.varies(x):
                found = t.with_rank(x, x.ndim + 1)
            elif self._is_given(x):
                found = x.args[0] if x.args else t.positions([self.length], 0)
            elif (is_traced(x) or x.kind is Kind.STORED) and not self._is_affordable(x):
                raise _TooLarge
            elif is_traced(x):
                found = self._stored_trace(x)
            else:
                args = [self._stacks[arg] for arg in x.args]
                is_full = self.count.value == self.length and not self._until
                found = stacked(x, args if is_full else made_safe(x, args), self.length)
            self._stacks[x] = found
        return self._stacks[root]

    def _is_affordable(self, x: Tensor) -> bool:
        few_bytes = self.length * x.size * x.dtype.itemsize <= _FEW_BYTES
        return few_bytes or x.size <= _FEW_STATES * self._state_size
