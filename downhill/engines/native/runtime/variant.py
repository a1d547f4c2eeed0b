"""A step compiled for one set of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...program import Step
from .. import tensor as t
from ..frontend.translate import Translator
from ..frontend.values import Opaque, Padded, Values, sizes_of, unpadded
from ..tensor import Cell, Memory, Tensor
from .arena import aligned_empty
from .driver import Control
from .executable import Executable


class Variant:
    """`log` holds the places of the step's scalar outputs, and `ranges` those of padded `leaves`.

    Attributes:
        calls: The operations that run in Python.
        steps: How many it has run.
    """

    def __init__(
        self,
        step: Step,
        translator: Translator,
        leaves: Values,
        ranges: dict[Tensor, tuple[int, int]],
        log: Sequence[Tensor],
        control: Control,
    ) -> None:
        found = translator.translate(leaves, ranges, partial(_evaluate, control))
        self.calls, self.steps = found.calls, 0
        self._errors = list(found.checks.values())
        failure = t.fill(0, "int32")
        for number, condition in reversed(list(enumerate(found.checks, 1))):
            failure = t.where(condition, number, failure)

        scalars, arrays = found.outputs[: len(log)], found.outputs[len(log) :]
        outputs = {place: t.cast(unpadded(x), "float64") for place, x in zip(log, scalars)}
        halt = failure > 0
        if step.guarded:
            halt = halt | ((abs(outputs[log[0]]) < np.inf) ^ True)
        self._failure = _receive(failure, outputs)
        self._boxes = {i: x.box for i, x in enumerate(arrays) if isinstance(x, Opaque)}
        self._sizes = {
            i: [_receive(size, outputs) for size in sizes_of(x)]
            for i, x in enumerate(arrays)
            if isinstance(x, Padded)
        }
        tensors = (x.token if isinstance(x, Opaque) else unpadded(x) for x in arrays)
        self._arrays = [_receive(x, outputs) for x in tensors]
        updates = {leaves[v]: new for v, new in zip(translator.updates, found.updates)}
        self.executable = Executable(outputs, halt, updates)

    def raise_failure(self) -> None:
        """After a halt, raise the error of the first check that failed, if one did."""
        if self._failure:
            error = self._errors[self._failure - 1]
            raise type(error)(*error.args)

    def arrays(self) -> list[np.ndarray]:
        """The values of the step's arrays, after a run."""
        if not (self._sizes or self._boxes):
            return self._arrays
        parts: list = [(*map(slice, self._sizes.get(i, ())), ...) for i in range(len(self._arrays))]
        found = [x[part] for x, part in zip(self._arrays, parts)]
        return [self._boxes[i][0] if i in self._boxes else x for i, x in enumerate(found)]


def _receive(x: Tensor, outputs: dict[Tensor, Tensor]) -> np.ndarray:
    """An array that will get the value of `x`, by way of a new entry in `outputs`."""
    array = aligned_empty(x.shape, x.dtype)
    if x.size:
        outputs[t.source(Memory(Cell(array), array.strides), x.shape, x.dtype)] = x
    return array


def _evaluate(control: Control, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Their values at the step that `control` is at."""
    outputs: dict[Tensor, Tensor] = {}
    arrays = [_receive(x, outputs) for x in tensors]
    Executable(outputs, t.fill(True, bool), {}).run(control, control.step + 1)
    return arrays
