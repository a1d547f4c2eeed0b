"""How a graph uses the rows of its data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from .. import graph
from ..graph import Variable
from .axes import Axis, Value, unify
from .tracing import Trace, fresh_axes


class Role(Enum):
    NONE = "doesn't depend on the values in the rows"
    EACH = "has an element for each row"
    TOTAL = "is linear in sums over the rows"
    COUNT = "is another function of such sums, and of no parameter"


class Use(NamedTuple):
    """Attributes:
    degree: The power of the number of rows that the value grows with: 1 for a sum, 0 for a
        mean, and None for a mixture.
    divided: Whether it has been divided by a sum over the rows, as a weighted mean is.
    coupled: Whether a statistic of the batch went into it in some other way.
    """

    role: Role = Role.NONE
    degree: int | None = 0
    divided: bool = False
    coupled: bool = False


class Rows:
    """What a loss does with rows, which is decided from its graph alone.

    Args:
        updates: The model's own updates.
        shapes: For each input that is cut into batches, the axis that it is cut along and a
            batch's shape. Without it, the axis that looks most like rows is taken for them.
    """

    def __init__(
        self,
        loss: Variable,
        inputs: Sequence[Variable],
        params: Collection[Variable],
        updates: Mapping[Variable, Variable],
        shapes: Mapping[Variable, tuple[int | None, Sequence[int]]] | None = None,
    ) -> None:
        self._trace = trace = Trace(graph.library_of(loss), params)
        rows = None
        for variable in inputs:
            axes = fresh_axes(variable)
            trace.values[variable] = Value(axes, number=variable)
            along, shape = (shapes or {}).get(variable, (None, ()))
            for i, (axis, length) in enumerate(zip(axes, shape)):
                if axis:
                    axis.length, axis.ordered = length, i != along
                    rows = unify(rows, axis) if i == along else rows
        self._inputs = [(x, i, axis) for x in inputs for i, axis in self._axes_of(x)]
        (self._loss,) = trace.follow([loss])
        self._in_loss = list(trace.order)
        read = set(graph.leaves([loss]))
        for variable, new in updates.items():
            trace.follow([new], binding=variable in read)
        self._in_updates = [trace.values[new] for new in updates.values()]
        for old, new_axis in trace.reshapes:
            if new_axis.root is not old[0].root:  # the loss never showed them to be equally long
                old[0].root.ordered = True
                new_axis.root.sources += old
        #: The input and the axis that give the number of rows, if there are any.
        self.place = self.place_near(0)
        if shapes is None and self.place:
            rows = trace.values[self.place[0]].axes[self.place[1]]
        self._rows = rows and rows.root
        self._related: dict[Axis, bool] = {}
        self._uses: dict[Value, Use] = {}

    def place_near(self, wanted: int | Sequence[int]) -> tuple[Variable, int] | None:
        """The input and the axis of the rows, preferring the `wanted` one of each input.

        0 may be a mere default, so it gives way to an axis that is more like rows.
        """
        inputs = list(dict.fromkeys(x for x, _, _ in self._inputs))
        summed = {a.root for value in self._in_loss for a in value.summed if a}
        summed |= {source.root for axis in summed for source in axis.sources}

        def unlikeliness(entry: tuple[Variable, int, Axis]) -> tuple[bool, ...]:
            x, i, axis = entry
            own = wanted[inputs.index(x) % len(wanted)] if isinstance(wanted, Sequence) else wanted
            root, other = axis.root, i != own % x.ndim
            asked = other and wanted != 0
            return asked, root.length is not None, root not in summed, other, root.ordered

        return min(self._inputs, key=unlikeliness)[:2] if self._inputs else None

    @cached_property
    def may_be_dealt(self) -> bool:
        """Whether any rows can share a batch, in any order, without changing what is learnt."""
        if not self._positions_are_alike:
            return False
        if not self._use(self._loss).coupled:
            return True
        # Batch normalization wants random batches. It shows itself by keeping running statistics.
        running = {x.args[0].number for x in _ancestors(self._in_updates) if self._sums_rows(x)}
        return any(x.args[0].number in running for x in self._in_loss if self._sums_rows(x))

    @property
    def is_mean(self) -> bool:
        """Whether the weighted mean of the batches' losses is the loss on all rows at once."""
        use = self._use(self._loss)
        return self._positions_are_alike and not use.coupled and use.degree == 0

    @property
    def is_sum_with_penalty(self) -> bool:
        """Whether the loss adds a sum over the rows to a term of the parameters alone."""
        sums = (x for x in self._in_loss if x.form == "add" and self._use(x).degree == 1)
        terms = (term for x in sums for term in x.args)
        has_penalty = any(x.trained and self._use(x).role is Role.NONE for x in terms)
        return has_penalty and self._use(self._loss).degree == 1

    def use(self, variable: Variable) -> Use:
        """`variable` may be any expression of the same inputs."""
        return self._use(self._trace.follow([variable], binding=False)[0])

    def is_trained(self, variable: Variable) -> bool:
        """Whether its value depends on a parameter. A shape doesn't."""
        return self._trace.follow([variable], binding=False)[0].trained

    def keeps_rows(self, variable: Variable) -> int | None:
        """The axis of `variable` that has one element for each row, in order, if it has one."""
        axes = self._trace.follow([variable], binding=False)[0].axes
        return next((i for i, axis in enumerate(axes) if axis and axis.root is self._rows), None)

    def varies_in_length(self, size: Variable) -> bool:
        """Whether `size` counts along an axis other than the rows that batches may differ in."""
        (value,) = self._trace.follow([size], binding=False)
        factors = value.sizes[0] if value.sizes and len(value.sizes) == 1 else None
        own = {axis.root for _, _, axis in self._inputs} - {self._rows}
        axes = [x.root for x in factors or () if isinstance(x, Axis)]
        return any(
            part.root in own and part.root.length is None for x in axes for part in x.parts or [x]
        )

    def _axes_of(self, variable: Variable) -> list[tuple[int, Axis]]:
        return [(i, axis) for i, axis in enumerate(self._trace.values[variable].axes) if axis]

    @cached_property
    def _positions_are_alike(self) -> bool:
        if self._rows is None or self._rows.ordered:
            return False
        for value in self._in_loss:
            axes = [axis.root for axis in value.axes if self._is_rows(axis)]  # type: ignore[union-attr]
            if len(axes) > 1 or any(axis.ordered for axis in axes):
                return False
        return True

    def _is_rows(self, axis: Axis | None) -> bool:
        """Whether `axis` is the rows, or was made from them."""
        if axis is None:
            return False
        if axis.root not in self._related:
            found, pending = {axis.root}, [axis.root]
            while pending:
                new = {source.root for source in pending.pop().sources} - found
                found |= new
                pending += new
            self._related[axis.root] = self._rows in found
        return self._related[axis.root]

    def _sums_rows(self, value: Value) -> bool:
        return any(map(self._is_rows, value.summed))

    def _use(self, value: Value) -> Use:
        for x in self._trace.order[len(self._uses) :]:
            self._uses[x] = self._work_out(x)
        return self._uses.get(value) or self._work_out(value)

    def _work_out(self, value: Value) -> Use:
        args = [self._uses.get(x) or self._work_out(x) for x in value.args]
        if value.sizes is not None and len(value.sizes) == 1 and value.sizes[0] is not None:
            axes = [x for x in value.sizes[0] if isinstance(x, Axis) and self._is_rows(x)]
            counted = any(axis.root.selected for axis in axes)
            return Use(Role.TOTAL if counted else Role.NONE, len(axes))
        coupled, divided = any(x.coupled for x in args), any(x.divided for x in args)
        degree = _degree(value.form, args)
        if value.form == "divide" and args[1].role in (Role.TOTAL, Role.COUNT):
            if value.args[1].trained or args[1].divided:
                return Use(args[0].role, None, coupled=True)
            divided, args = True, args[:1]
        roles = [x.role for x in args if x.role is not Role.NONE]
        sums = [x for x in args if x.role in (Role.TOTAL, Role.COUNT) or x.divided]
        linear = Role.COUNT not in roles and not (Role.EACH in roles and Role.TOTAL in roles)
        if value.form == "multiply":
            linear = linear and len(sums) == 1
        elif value.form != "add":
            linear = linear and value.form == "divide" and sums == args[:1]
        if self._sums_rows(value):
            role, degree = Role.TOTAL, None if degree is None else degree + 1
        elif any(map(self._is_rows, value.axes)):
            role = Role.EACH
        else:
            role = Role.TOTAL if roles else Role.NONE
        if sums and not linear:
            if role is Role.TOTAL and not (value.trained or divided):
                return Use(Role.COUNT, sums[0].degree, coupled=coupled)
            coupled = True
        return Use(role, degree, divided, coupled)


def _degree(form: str, args: list[Use]) -> int | None:
    degrees = [x.degree for x in args]
    known = [degree for degree in degrees if degree is not None]
    if len(known) < len(degrees):
        return None
    if form == "multiply":
        return sum(known)
    if form == "divide":
        return known[0] - known[1]
    # A term with no rows in it, such as a penalty, is the same in every batch.
    found = {x.degree for x in args if x.role is not Role.NONE or x.degree}
    if len(found) > 1 or (form == "other" and any(found)):
        return None
    return next(iter(found), 0)


def _ancestors(values: Sequence[Value]) -> set[Value]:
    found, pending = set(values), list(values)
    while pending:
        new = set(pending.pop().args) - found
        found |= new
        pending += new
    return found
