"""A step on the native engine: compiled for each shape of batch as it first appears."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ....data.batches import ONCE, Batches
from ....data.binding import Binding
from ...library import LibraryProgram
from ...program import Program, Step, Unsupported
from .. import tensor as t
from ..frontend.context import is_supported
from ..frontend.draws import Generator
from ..frontend.translate import Translator
from ..planning.rewrites import rewrite
from ..tensor import Cell, Memory, Tensor
from .arena import aligned_empty
from .compiler import compiler
from .driver import Control, Driver, driver_for
from .executable import Executable
from .shared import SharedArrays, draw_keys

MOST_SHAPES = 32
# Indexed by an array's id / 8, this reads its first field, which is the address of its data.
# Asking `array.ctypes` takes as long as a small step.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


class _Slot(Cell):
    """The address of an outside array."""

    def __init__(self) -> None:
        super().__init__()
        self.address = ctypes.c_int64()

    def hold(self, array: np.ndarray) -> None:
        self.array = array
        self.address.value = _FIRST_FIELDS[id(array) >> 3]


class _Variant(NamedTuple):
    executable: Executable
    errors: list[Exception]
    arrays: list[np.ndarray]


class NativeProgram(Program):
    engine = "native"

    def __init__(self, step: Step) -> None:
        self._step = step
        self._translator = translator = Translator(step)
        self._casts = Binding(step.library, step.inputs).casts
        shared = [v for v in translator.leaves if v not in step.inputs]
        self._generators = {v: _Slot() for v in shared if step.library.is_generator(v)}
        arrays = [v for v in shared if v not in self._generators and step.library.is_dense(v)]
        self._shared = SharedArrays(arrays, step.updates)
        self._shared_slots = [_Slot() for _ in arrays]
        self._input_slots = [_Slot() for _ in step.inputs]
        self._order, self._starts, self._log = _Slot(), _Slot(), _Slot()
        self._counter, self._failure = _Slot(), _Slot()
        self._control = Control()
        self._counter.address.value = ctypes.addressof(self._control) + Control.step.offset
        self._failure.hold(np.zeros((), np.int32))
        self._order.array = ONCE
        self._make_room(1)

        self._variants: dict[Any, _Variant] = {}
        self._fallback: Program | None = None
        #: The arrays last given, and the variants for their like by batch size and by ordering.
        self._arrays: Sequence[Any] | None = None
        self._likeness: list[Any] = []
        self._recent: dict[tuple[int, bool], _Variant] = {}
        self._bind_shared()  # now, since any copies are best made before a snapshot takes memory

    def run(self, batches: Batches) -> np.ndarray:
        arrays, axes, starts, size, order = batches
        if not self._shared.unchanged():
            self._bind_shared()
        if arrays is not self._arrays:
            if axes and not all(type(a) is np.ndarray and is_supported(a.dtype) for a in arrays):
                return self._run_converted(batches)
            self._arrays = arrays
            likeness: list[Any] = [axes]
            for slot, array in zip(self._input_slots, arrays):
                if isinstance(array, np.ndarray):
                    slot.hold(array)
                    likeness += array.shape, array.strides, array.dtype
            if likeness != self._likeness:
                self._likeness, self._recent = likeness, {}
        variant = self._recent.get((size, order is None)) or self._variant(batches)
        if variant is None:
            return self._run_on_library(batches)

        steps = len(starts)
        if steps > len(self._starts.array):
            self._make_room(steps)
        if axes:
            self._starts.array[:steps] = starts
            if order is not None and order is not self._order.array:
                self._order.hold(order)
        for generator, slot in self._generators.items():
            slot.array[:steps] = draw_keys(generator, steps, self._step.advances(generator))
        self.arrays = variant.arrays
        done = self._execute(variant, steps)
        return (self._first_row if done == 1 else self._log.array[:done]).copy()

    def _execute(self, variant: _Variant, steps: int) -> int:
        """Run the steps, and return how many have outputs."""
        executable, control = variant.executable, self._control
        executable.take_arena()
        control.resume = control.first = executable.first
        control.end, control.step, control.steps = executable.end, 0, steps
        start = perf_counter()
        while control.resume:
            paused = self._driver.run(control, executable.tuner.threads)
            if not paused:
                if executable.parts > 1:
                    executable.tuner.observe(perf_counter() - start, steps)
                return steps
            control.resume = executable.serve(paused)
        if self._failure.array:
            error = variant.errors[self._failure.array - 1]
            raise type(error)(*error.args)
        return control.step + 1

    def _run_converted(self, batches: Batches) -> np.ndarray:
        """For data that can't be read in place, such as a sparse matrix given to a dense input."""
        singles = (Batches(b, None, ONCE, batches.size) for b in batches.each(self._casts))
        return self._step.gather(self.run(batch)[0] for batch in singles)

    def _run_on_library(self, batches: Batches) -> np.ndarray:
        if self._fallback is None:
            logging.getLogger("downhill").info(
                "batches have come in %d shapes; further ones run on the library engine",
                MOST_SHAPES,
            )
            self._fallback = LibraryProgram(self._step)
        rows = self._fallback.run(batches)
        self.arrays = self._fallback.arrays
        return rows

    def _make_room(self, steps: int) -> None:
        self._starts.hold(np.zeros(steps, np.int64))
        self._log.hold(np.zeros((steps, len(self._step.outputs))))
        self._first_row = self._log.array[:1]
        for slot in self._generators.values():
            slot.hold(np.zeros(steps, np.uint64))

    def _bind_shared(self) -> None:
        self._shared.refresh()
        for slot, address in zip(self._shared_slots, self._shared.addresses):
            slot.address.value = address
        self._layout = str([(array.shape, array.strides) for array in self._shared.arrays])
        self._recent = {}

    def _variant(self, batches: Batches) -> _Variant | None:
        arrays, axes, _, size, order = batches
        if not self._variants:
            self._translator.check_types()
        layouts = [
            (_batch_shape(batches, i) if axes else a.shape, a.strides, a.dtype)
            for i, a in enumerate(arrays)
        ]
        key = (self._layout, axes and tuple(axes), order is None, *layouts)
        if key not in self._variants:
            if len(self._variants) >= MOST_SHAPES:
                return None
            with t.scope():
                self._variants[key] = self._compile(batches)
        variant = self._recent[size, order is None] = self._variants[key]
        return variant

    def _compile(self, batches: Batches) -> _Variant:
        step = t.source(Memory(self._counter, ()), (), t.INDEX)

        def per_step(slot: _Slot, dtype: Any, width: int = 1, column: int = 0) -> Tensor:
            return t.source(Memory(slot, (), 8 * column, 8 * width), (), dtype, step)

        leaves: dict[Any, Any] = {
            variable: t.source(Memory(slot, array.strides), array.shape, array.dtype)
            for variable, slot, array in zip(
                self._shared.variables, self._shared_slots, self._shared.arrays
            )
        }
        for variable, slot in self._generators.items():
            leaves[variable] = Generator(per_step(slot, "uint64"))
        for i, variable in enumerate(self._step.inputs):
            batch = self._batch(batches, i, per_step(self._starts, t.INDEX))
            leaves[variable] = t.cast(batch, variable.dtype)

        results, values, checks = self._translator.translate(leaves)
        updates = {leaves[v]: new for v, new in zip(self._translator.updates, values)}
        if any(old.shape != new.shape for old, new in updates.items()):
            raise Unsupported("an update that changes the shape of its variable")
        failure = t.fill(0, "int32")
        for number, condition in enumerate(checks, 1):
            failure = t.where(condition, number, failure)
        (failure, *results), updates = rewrite([failure, *results], updates)

        width = len(self._step.outputs)
        outputs = {
            per_step(self._log, "float64", width, i): t.cast(result, "float64")
            for i, result in enumerate(results[:width])
        }
        arrays = [aligned_empty(x.shape, x.dtype) for x in results[width:]]
        for array, x in zip(arrays, results[width:]):
            if x.size:
                outputs[t.source(Memory(Cell(array), array.strides), x.shape, x.dtype)] = x
        outputs[t.source(Memory(self._failure, ()), (), "int32")] = failure
        halt = failure > 0
        if self._step.guarded:
            halt = halt | ((abs(t.cast(results[0], "float64")) < np.inf) ^ True)
        self._driver: Driver = driver_for(compiler())
        executable = Executable(compiler(), outputs, halt, updates, _address_of)
        return _Variant(executable, list(checks.values()), arrays)

    def _batch(self, batches: Batches, i: int, start: Tensor) -> Tensor:
        """The `i`-th array of the batch at `start`, read where it lies."""
        array, shape = batches.arrays[i], _batch_shape(batches, i)
        memory = Memory(self._input_slots[i], array.strides)
        if batches.axes is None:
            return t.source(memory, shape, array.dtype)
        axis = batches.axes[i]
        if batches.order is None:
            return t.source(memory._replace(shift=array.strides[axis]), shape, array.dtype, start)
        placed = [n if j == axis else 1 for j, n in enumerate(shape)]
        rows = t.source(Memory(self._order, (8,), 0, 8), (batches.size,), t.INDEX, start)
        walks = [None if j == axis else t.Walk(0, 1, j) for j in range(array.ndim)]
        # Rows aren't checked against its length, so any above 1 will do.
        whole = t.source(memory, (*shape[:axis], 2**40, *shape[axis + 1 :]), array.dtype)
        return t.gather(whole, walks, shape, [t.reshape(rows, placed)])


def _batch_shape(batches: Batches, i: int) -> t.Shape:
    shape = batches.arrays[i].shape
    if batches.axes is None:
        return shape
    return (*shape[: batches.axes[i]], batches.size, *shape[batches.axes[i] + 1 :])


def _address_of(slot: Any) -> int:
    return ctypes.addressof(slot.address)
