"""A step on the native engine: compiled for each shape of batch as it first appears."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....data.arrays import is_sparse
from ....data.batches import ONCE, Batches
from ....data.binding import Binding
from ...program import Program, Step, Unsupported
from .. import tensor as t
from ..frontend.context import FAILURES, NeedsExactShapes, WrongAssumption
from ..frontend.draws import as_state
from ..frontend.translate import Translator
from ..frontend.values import Generator, is_supported
from ..tensor import Memory
from .driver import Control
from .inputs import Cursor, Slot, SparseInput, batch_shape, dense_batch
from .rooms import PaddedCopies, ShapeHistory
from .shared import SharedArrays, draw_keys
from .variant import Variant

KEPT_VARIANTS = 256
# The first few shapes are compiled for at once. Later ones are padded until they have run so many
# steps that compiling for them costs little more.
EXACT_SHAPES, STEPS_BEFORE_EXACT = 3, 1000
_STEPS_OF_A_GOOD_ASSUMPTION = 100


class NativeProgram(Program):
    engine = "native"

    def __init__(self, step: Step) -> None:
        self._step, library = step, step.library
        self._translator = Translator(step)
        self._casts = Binding(library, step.inputs).casts
        inputs = set(step.inputs)
        shared = [v for v in self._translator.leaves if v not in inputs]
        self._generators = {v: Slot() for v in shared if library.is_generator(v)}
        shared = [v for v in shared if v not in self._generators]
        for variable in (*step.inputs, *shared):
            if not is_supported(getattr(variable.type, "dtype", object)):
                raise Unsupported(f"{variable}, which is a {variable.type}")
            if library.is_sparse(variable) and variable in step.updates:
                raise Unsupported(f"an update of the sparse matrix {variable}")
        sparse = filter(library.is_sparse, (*step.inputs, *shared))
        self._sparse = {v: SparseInput(v.dtype) for v in sparse}
        self._shared = SharedArrays([v for v in shared if v not in self._sparse], step.updates)
        self._shared_slots = [Slot() for _ in self._shared.variables]
        self._input_slots = [Slot() for _ in step.inputs]
        self._control = Control()
        self._cursor, self._log = Cursor(self._control), Slot()
        self._make_room(1)

        self._variants: dict[Any, Any] = {}  # the most recently used comes last
        #: The arrays last given, and the variants for their like by batch size and by ordering.
        self._arrays: Sequence[Any] | None = None
        self._likeness: list[Any] = []
        self._layout = ""  # of the shared arrays
        self._recent: dict[tuple[int, bool], Variant] = {}
        self._history: ShapeHistory | None = None if self._sparse else ShapeHistory()
        self._steps_by_shape: Counter = Counter()
        self._bind_shared()  # now, since any copies are best made before a snapshot takes memory

    def run(self, batches: Batches) -> np.ndarray:
        arrays, axes, starts, size, order = batches
        if not self._shared.unchanged():
            self._bind_shared()
        if arrays is not self._arrays and not self._hold(batches):
            return self._run_singly(batches, self.run)
        variant = self._recent.get((size, order is None))
        if variant is None and self._is_better_padded(batches):
            return self._run_padded(batches)
        return self._run_exactly(batches, variant)

    def run_alike(self, batch: Sequence[Any]) -> Sequence[np.ndarray] | None:
        variant = self._recent.get((1, True))
        if variant is None or variant.calls or not self._shared.unchanged():
            return None
        likeness: list[Any] = [None]
        for array in batch:
            if type(array) is not np.ndarray:
                return None
            likeness += array.shape, array.strides, array.dtype
        if likeness != self._likeness or self._sparse:
            return None
        for slot, array in zip(self._input_slots, batch):
            slot.hold(array)
        self._arrays = batch
        variant.steps += 1
        return variant.arrays() if variant.executable.run(self._control, self._start(1)) else None

    def _run_exactly(self, batches: Batches, variant: Variant | None = None) -> np.ndarray:
        _, axes, starts, _, order = batches
        steps = self._start(len(starts))
        if axes:
            self._cursor.starts.array[:steps] = starts
            if order is not None and order is not self._cursor.order.array:
                self._cursor.order.hold(order)
        while True:
            try:
                return self._finish(variant := variant or self._exact_variant(batches), steps)
            except WrongAssumption as wrong:
                lasted = variant and variant.steps >= _STEPS_OF_A_GOOD_ASSUMPTION
                self._translator.misses.update(() if lasted else wrong.args)
                self._variants.pop(self._key(batches), None)
                self._recent, variant = {}, None
            except Unsupported as obstacle:
                obstacle.rows = self._log.array[: self._control.step].copy()
                raise

    def _start(self, steps: int) -> int:
        if steps > len(self._log.array):
            self._make_room(steps)
        for generator, slot in self._generators.items():
            slot.array[:steps] = draw_keys(generator, steps, self._step.advances(generator))
        self._control.step = 0
        return steps

    def _finish(self, variant: Variant, steps: int) -> np.ndarray:
        if not variant.executable.run(self._control, steps):
            variant.raise_failure()
            steps = self._control.step + 1
        variant.steps += steps
        self.arrays = variant.arrays()
        self.calls = variant.calls
        return (self._first_row if steps == 1 else self._log.array[:steps]).copy()

    def _run_singly(self, batches: Batches, run: Callable[[Batches], np.ndarray]) -> np.ndarray:
        """With each batch converted to exactly the inputs' types."""
        return self._step.gather(
            batches, self._casts, lambda batch: run(Batches(batch, None, ONCE, batches.size))[0]
        )

    # The arrays that a step reads.

    def _hold(self, batches: Batches) -> bool:
        """Take up other arrays. False if they can't be read in place."""
        arrays, axes = batches[:2]
        likeness: list[Any] = [axes]
        self._arrays = None
        for i, (slot, array) in enumerate(zip(self._input_slots, arrays)):
            if self._sparse and (variable := self._step.inputs[i]) in self._sparse:
                if not is_sparse(array):
                    return False
                axis = axes[i] if axes else None
                likeness.append(self._sparse[variable].hold(array, axis, batches))
            elif axes and not (type(array) is np.ndarray and is_supported(array.dtype)):
                return False
            else:
                slot.hold(array)
                likeness += array.shape, array.strides, array.dtype
        for variable in (v for v in self._sparse if v not in self._step.inputs):
            likeness.append(self._sparse[variable].hold(variable.container.value, None, batches))
        self._arrays = None if self._sparse else arrays  # their entries depend on the batches
        if likeness != self._likeness:
            self._likeness, self._recent = likeness, {}
        return True

    def _bind_shared(self) -> None:
        self._shared.refresh()
        for slot, address in zip(self._shared_slots, self._shared.addresses):
            slot.address.value = address
        layout = str([(array.shape, array.strides) for array in self._shared.arrays])
        if layout != self._layout:
            self._layout, self._recent = layout, {}

    def _make_room(self, steps: int) -> None:
        self._cursor.starts.hold(np.zeros(steps, np.int64))
        self._log.hold(np.zeros((steps, len(self._step.outputs))))
        self._first_row = self._log.array[:1]
        for slot in self._generators.values():
            slot.hold(np.zeros(steps, np.uint64))

    # Variants.

    def _key(self, batches: Batches) -> tuple:
        layouts = [
            (batch_shape(batches, i), x.strides, x.dtype)
            for i, x in enumerate(batches.arrays)
            if not is_sparse(x)
        ]
        layouts += [matrix.form for matrix in self._sparse.values()]
        return self._layout, batches.axes and tuple(batches.axes), batches.order is None, *layouts

    def _remembered(self, key: tuple, make: Callable[[], Any]) -> Any:
        self._variants[key] = self._variants.pop(key, None) or make()
        if len(self._variants) > KEPT_VARIANTS:
            oldest = next(iter(self._variants))
            self._steps_by_shape[oldest] = 0
            del self._variants[oldest]
        return self._variants[key]

    def _exact_variant(self, batches: Batches) -> Variant:
        variant = self._remembered(self._key(batches), lambda: self._compile(batches))
        self._recent[batches.size, batches.order is None] = variant
        return variant

    def _compile(self, batches: Batches, copies: PaddedCopies | None = None) -> Variant:
        step, cursor = self._step, self._cursor
        with t.scope():
            leaves: dict[Any, Any] = {v: matrix.value(cursor) for v, matrix in self._sparse.items()}
            for v, slot, array in zip(
                self._shared.variables, self._shared_slots, self._shared.arrays
            ):
                leaves[v] = t.source(Memory(slot, array.strides), array.shape, array.dtype)
            for v, slot in self._generators.items():
                key = cursor.per_step(slot, "uint64")
                leaves[v] = as_state(key) if step.library.is_dense(v) else Generator(key)
            for i, (v, slot) in enumerate(zip(step.inputs, self._input_slots)):
                if v not in self._sparse:
                    leaves[v] = t.cast(dense_batch(batches, i, slot, cursor), v.dtype)
            values, ranges = copies.values() if copies else ({}, {})
            readable = [*step.inputs, *self._shared.read_only]
            leaves.update({readable[i]: value for i, value in values.items()})
            width = len(step.outputs)
            log = [cursor.per_step(self._log, "float64", width, i) for i in range(width)]
            return Variant(step, self._translator, leaves, ranges, log, self._control)

    # Batches whose shapes keep changing.

    def _is_better_padded(self, batches: Batches) -> bool:
        key = self._key(batches)
        if self._history is None or key in self._variants:
            return False
        shapes = [batch_shape(batches, i) for i in range(len(batches.arrays))]
        shapes += [array.shape for array in self._shared.read_only_arrays()]
        changes = any(group is not None for group, _ in self._history.rooms(shapes))
        self._steps_by_shape[key] += len(batches.starts)
        is_rare = self._steps_by_shape[key] < STEPS_BEFORE_EXACT
        is_late = len(self._steps_by_shape) > EXACT_SHAPES
        return changes and is_late and is_rare and not any(0 in shape for shape in shapes)

    def _run_padded(self, batches: Batches) -> np.ndarray:
        if batches.axes is not None:
            if batches.order is not None or np.ptp(batches.starts):
                return self._run_singly(batches, self._run_padded)
            batches = Batches(next(batches.each(self._casts)), None, batches.starts, batches.size)
        self._hold(batches)
        if self._history is None:
            return self._run_exactly(batches)
        arrays = [*batches.arrays, *self._shared.read_only_arrays()]
        rooms = self._history.rooms([array.shape for array in arrays])

        def make() -> tuple[PaddedCopies, Variant]:
            return (copies := PaddedCopies(arrays, rooms)), self._compile(batches, copies)

        axes = iter(rooms)  # arrays that aren't copied are read with their own strides
        fixed = [x.strides for x in arrays if all([next(axes)[0] is None for _ in x.shape])]  # noqa: C419
        written = [
            x.shape
            for v, x in zip(self._shared.variables, self._shared.arrays)
            if v in self._step.updates
        ]
        try:
            copies, variant = self._remembered((rooms, *fixed, *written), make)
        except (NeedsExactShapes, Unsupported, *FAILURES):
            self._history = None
            return self._run_exactly(batches)
        copies.fill(arrays)
        try:
            return self._finish(variant, self._start(len(batches.starts)))
        except WrongAssumption:
            done = self._log.array[: self._control.step].copy()
            rest = batches._replace(starts=batches.starts[len(done) :])
            return np.concatenate([done, self._run_exactly(rest)])
