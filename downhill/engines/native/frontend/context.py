"""What the translations of operations share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....graph import Library, Variable
from ...program import Unsupported
from .. import tensor as t
from ..kinds import Kind
from ..loops import Loop
from ..rebuilding import Elements, substitute
from ..tensor import Tensor
from .values import Extent, Opaque, Padded, Values, as_tensor, extents_of, padded, unpadded

#: Takes the context, the library's node and its inputs' values, and returns its outputs' values.
Translation = Callable[..., Any]
TRANSLATIONS: dict[str, Translation] = {}
#: What translating raises if the shapes don't suit the graph.
FAILURES = (ArithmeticError, AssertionError, IndexError, ValueError)
MOST_MISSES = 2  # wrong assumptions about one node, after which it runs in Python


def translates(names: str, table: dict = TRANSLATIONS) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


class WrongAssumption(Exception):
    """A size isn't what the step was compiled for. The argument is the library's node."""


class NeedsExactShapes(Exception):
    """The graph has an operation that can't work on batches that are padded."""


@dataclass(eq=False)
class Context:
    """One translation of a step, or of the body of a loop in it.

    Attributes:
        walk: Translates a graph in a context, given the values of its inputs.
        evaluate: Computes tensors for the batch at hand.
        misses: How often an assumption about each node has failed. It outlasts the translation.
        bodies: The graph inside each loop or stack, simplified if that was needed. So does this.
        ranges: The least and the greatest value of each extent.
        pads_batches: Whether some of those extents are the batch's own.
        plain_only: Whether to refuse an operation that the library might stabilize.
        checks: Each condition that must not arise while running, and the error that it means.
        sound: Whether the assumptions so far hold. If not, no call may run.
        calls: The operations that run in Python.
        finals: For the history of a carried value, and for its last row, a cheaper equal of that.
        crops: For some tensors, what computes only a part, given its corner and its shape.
    """

    library: Library
    walk: Callable[[Context, Sequence[Variable], Values], list[Any]]
    evaluate: Callable[[Sequence[Tensor]], list[np.ndarray]]
    misses: Counter
    bodies: dict
    ranges: dict[Tensor, tuple[int, int]]
    pads_batches: bool
    plain_only: bool = False
    node: Any = None
    loop: Loop | None = None
    outer: Context | None = None
    closed_loops: list[Loop] = field(default_factory=list)
    checks: dict[Tensor, Exception] = field(default_factory=dict)
    sound: Tensor = field(default_factory=lambda: t.fill(True, bool))
    calls: list[str] = field(default_factory=list)
    finals: dict[Tensor, Tensor] = field(default_factory=dict)
    crops: dict[Tensor, Callable[..., Tensor]] = field(default_factory=dict)

    def inside(self, loop: Loop, plain_only: bool = False) -> Context:
        return replace(
            self, loop=loop, outer=self, plain_only=plain_only, closed_loops=[], checks={}
        )

    def leave(self, inner: Context) -> None:
        """Take over the checks of a loop that has been closed."""
        assert inner.loop
        for condition, error in inner.checks.items():
            self.forbid(inner.loop.ever(condition), error)

    def forbid(self, condition: Tensor, error: Exception) -> None:
        if not condition.size or condition.value == 0:
            return
        if condition.value and not isinstance(error, WrongAssumption):
            raise error
        anywhere = t.reshape(t.reduce("maximum", condition, range(condition.ndim)), ())
        self.checks.setdefault(anywhere, error)
        if isinstance(error, WrongAssumption):
            self.sound = t.where(anywhere, False, self.sound)

    # Sizes.

    def assume(self, holds: Tensor) -> None:
        """Compile as if a condition on sizes `holds`. A step where it doesn't is compiled anew."""
        if not holds.value:
            self.require_predictable()
            self.forbid(holds ^ True, WrongAssumption(self.node))

    def require_predictable(self) -> None:
        if self.misses[self.node] >= MOST_MISSES:
            raise Unsupported("a shape that depends on values")

    def now(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """Their values for the batch at hand, and at the first step of any loop."""
        if self.pads_batches:
            raise NeedsExactShapes
        self.require_predictable()
        if self.loop and self.outer:
            return self.outer.now(self.loop.at_first_step(tensors))
        return self.evaluate(tensors)

    def known(self, value: Any) -> Any:
        """A value that shapes depend on, as Python numbers. If it isn't constant, it is assumed."""
        if isinstance(value, (Padded, Opaque)):
            raise Unsupported("a shape that depends on values")
        if isinstance(value, Tensor):
            elements = self.elements(value)
            if all(x.op == "fill" for x in elements.flat):
                return np.reshape([x.value for x in elements.flat], value.shape).tolist()
            (found,) = self.now([value])
            self.assume(t.equal(value, t.constant(found)))
            value = found
        return None if value is None else np.asarray(value).tolist()

    def elements(self, value: Any) -> np.ndarray:
        """A few integers, each as a tensor, and each a fill if it is constant."""

        def is_whole(x: Tensor) -> bool:
            return x in self.ranges or x.size > 64 or x.kind is Kind.ABSTRACT

        if isinstance(value, np.ndarray):
            return np.reshape([t.fill(x, value.dtype) for x in value.flat], value.shape)  # type: ignore[arg-type]
        return Elements(is_whole).of(as_tensor(value))

    def largest(self, size: Tensor) -> int | None:
        """A guess at the most that a size can be, if it follows from extents. Check it."""
        found = []
        for pick in (min, max, lambda low, high: min(low + 1, high)):
            fills = {x: t.fill(pick(*limits), x.dtype) for x, limits in self.ranges.items()}
            found += substitute([size], fills, None, lambda x: x.size == 1)
        return max(int(x.value) for x in found) if all(x.op == "fill" for x in found) else None

    def room_for(self, size: Any) -> tuple[int, Extent]:
        """How much room an axis of this size needs, and its extent unless it fills that."""
        (size,) = self.elements(size).flat
        size = t.cast(size, t.INDEX)
        room = None if size.op == "fill" else self.largest(size)
        if room is None:
            return self.known(size), None
        self.assume((size >= 0) & (size <= room))
        return room, size

    def aligned(self, values: Sequence[Any], axes: Sequence[int]) -> list[Any]:
        """`values` with the same room and the same extent, each along its own one of `axes`."""
        rooms = [unpadded(x).shape[axis] for x, axis in zip(values, axes)]
        extents = [extents_of(x)[axis] for x, axis in zip(values, axes)]
        if not any(extents):
            return list(values)
        if any(not extent and room > min(rooms) for extent, room in zip(extents, rooms)):
            raise Unsupported("arrays whose shapes don't match")
        common = extents[0] if all(extents) else None
        for extent in (x for x in dict.fromkeys(extents) if x and x is not common):
            self.assume(t.equal(extent, common or min(rooms)))
        return [
            padded(
                t.part(as_tensor(unpadded(x)), axis, 0, min(rooms)),
                (common if i == axis else extent for i, extent in enumerate(extents_of(x))),
            )
            for x, axis in zip(values, axes)
        ]

    def exact(self, value: Any) -> Any:
        """A padded value as a plain one, whose shape is assumed to stay as it is now."""
        for axis, extent in enumerate(value.extents if isinstance(value, Padded) else ()):
            if extent:
                value = t.part(unpadded(value), axis, 0, self.known(extent))
        return value
