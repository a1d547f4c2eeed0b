"""PyTensor graphs on JAX, and so on GPUs. Many steps run in one compiled loop."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .. import graph
from ..data.arrays import cut, is_memory_mapped, is_sparse
from ..data.batches import Batches
from ..data.binding import Binding
from ..extras import require
from .program import Program, Step, Unsupported
from .residence import DeviceValues, resident

require("jax", "engine='jax'")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.experimental import checkify  # noqa: E402

# Steps in one call, with data and without. Buffers have this length, so it is compiled once.
_MOST_STEPS, _MOST_BARE_STEPS = 1024, 8192
_PIECE_BYTES = 1 << 24  # of data sent at a time, when it isn't all kept on the device
_HOST_BYTES = 1 << 30  # of data that may be copied, when the device is the host itself
_BAD_INDEX = -1  # as a fault's code; 0 is none, and assertions count from 1


class JaxProgram(Program):
    engine = "jax"

    def __init__(self, step: Step) -> None:
        library = step.library
        if library.name != "pytensor":
            raise Unsupported("engine='jax' runs only PyTensor graphs; use engine='auto'")
        from ..graph.to_jax import JaxGraph

        self._step = step
        self._slots = Binding(library, step.inputs).slots
        self._state = [v for v in step.updates if not library.is_generator(v)]
        roots = [*step.outputs, *step.arrays, *(step.updates[v] for v in self._state)]
        read = [v for v in graph.leaves(roots) if graph.is_shared(v) and v not in self._state]
        self._generators = [v for v in read if library.is_generator(v)]
        self._fixed = [v for v in read if not library.is_generator(v)]
        for variable in (*step.inputs, *self._state, *self._fixed):
            if not library.is_dense(variable):
                raise Unsupported(
                    f"the jax engine can't run {variable}, which isn't a dense array; "
                    "use engine='auto'"
                )
        self._graph = JaxGraph([*self._state, *self._fixed, *self._generators, *step.inputs], roots)
        self._most_steps = _MOST_STEPS if step.inputs else _MOST_BARE_STEPS
        self._messages: list[str] = []
        self._compiled = jax.jit(self._loop, static_argnums=(0, 1))

    def run(self, batches: Batches) -> np.ndarray:
        if _first_process() != os.getpid():
            raise RuntimeError(
                "JAX would hang in this process, which was forked after engine='jax' had run; "
                "start it with multiprocessing.get_context('spawn'), or use engine='auto'"
            )
        # By default JAX narrows float64, and on a GPU multiplies float32 with 10 bits.
        precision = jax.config.jax_default_matmul_precision or "highest"
        rows = []
        with jax.enable_x64(True), jax.default_matmul_precision(precision), resident() as device:
            for piece in self._pieces(batches, device):
                rows.append(self._run_piece(piece, device))
                if self._step.guarded and not np.isfinite(rows[-1][-1, 0]):
                    break
        return np.concatenate(rows)

    def _pieces(self, batches: Batches, device: DeviceValues) -> Iterator[Batches]:
        """`batches` in parts short enough for one call, with arrays of the inputs' own types."""
        arrays, axes, starts, size, order = batches
        if axes is not None:
            parts = list(zip(self._slots, arrays, axes))
            nbytes = sum(np.prod(array.shape) * slot.dtype.itemsize for slot, array, _ in parts)
            if nbytes > _room() or any(is_sparse(a) or is_memory_mapped(a) for a in arrays):
                yield from self._gathered(batches, nbytes // arrays[0].shape[axes[0]])
                return
            arrays = [
                device.data(array, (id(array), slot.dtype), partial(_send, slot, array))
                for slot, array, _ in parts
            ]
            if order is not None:
                order = device.data(order, "order", partial(jax.device_put, order))
        for i in range(0, len(starts), self._most_steps):
            yield Batches(arrays, axes, starts[i : i + self._most_steps], size, order)

    def _gathered(self, batches: Batches, row_bytes: int) -> Iterator[Batches]:
        """Pieces that hold only their own rows, all padded to one length."""
        arrays, axes, starts, size, order = batches
        assert axes is not None
        available = arrays[0].shape[axes[0]] // size
        count = max(1, min(_PIECE_BYTES // max(1, row_bytes * size), available, _MOST_STEPS))
        for i in range(0, len(starts), count):
            chosen = starts[i : i + count]
            rows = (np.resize(chosen, count)[:, None] + np.arange(size)).ravel()
            rows = rows if order is None else order[rows]
            parts = [s.cast(cut(a, axis, rows)) for s, a, axis in zip(self._slots, arrays, axes)]
            yield Batches(parts, axes, size * np.arange(len(chosen)), size)

    def _run_piece(self, piece: Batches, device: DeviceValues) -> np.ndarray:
        count = len(piece.starts)
        # One row for each step: where its batch starts, and a key for each generator.
        plan = np.zeros((self._most_steps, 1 + len(self._generators)), np.int64)
        plan[:count, 0] = piece.starts
        for column, variable in enumerate(self._generators, 1):
            plan[:count, column] = self._seeds(variable, count)
        state, fixed = (
            [device.value(variable, jax.device_put) for variable in variables]
            for variables in (self._state, self._fixed)
        )
        axes = None if piece.axes is None else tuple(piece.axes)
        given = axes, piece.size, state, fixed, list(piece.arrays), piece.order, plan
        try:
            state, arrays, *report = self._compiled(*given, count)
        except NotImplementedError as obstacle:
            raise Unsupported(f"the jax engine can't run {obstacle}; use engine='auto'") from None
        rows, (done, fault) = np.asarray(report[0]), report[1].tolist()
        if fault:
            # The good steps run again, since keeping each step's old state would slow them all.
            state = self._compiled(*given, done - 1)[0] if done > 1 else []
        for variable, value in zip(self._state, state):
            device.keep(variable, value)
        if fault == _BAD_INDEX:
            raise IndexError("in a lookup")
        if fault:
            raise ValueError(self._messages[fault - 1])
        self.arrays = list(map(np.asarray, arrays))
        return rows[:done]

    def _seeds(self, variable: graph.Variable, count: int) -> np.ndarray:
        """One for each step, from NumPy's generator, which so remains the whole random state."""
        advances = self._step.advances(variable)
        generator = variable.get_value(borrow=advances)
        return generator.integers(1 << 63, size=count if advances else None)

    def _loop(
        self,
        axes: Sequence[int] | None,
        size: int,
        state: list,
        fixed: list,
        arrays: list,
        order: Any,
        plan: Any,
        count: Any,
    ) -> tuple[list, list, Any, Any]:
        """The new state, the last arrays, the rows of outputs, and (steps done, a fault's code)."""

        def batch_at(start: Any) -> list:
            if axes is None:
                return arrays
            if order is None:
                return [_window(a, start, size, axis) for a, axis in zip(arrays, axes)]
            rows = _window(order, start, size, 0)
            return [jnp.take(a, rows, axis, mode="clip") for a, axis in zip(arrays, axes)]

        def step_at(state: list, done: Any) -> tuple[list, list, Any, Any]:
            start, *seeds = _window(plan, done, 1, 0)[0]
            keys = [lax.bitcast_convert_type(seed, jnp.uint32) for seed in seeds]
            return self._one_step([*state, *fixed, *keys, *batch_at(start)])

        def advance(carry: tuple) -> tuple:
            state, _, rows, done, _, _ = carry
            state, results, row, fault = step_at(state, done)
            going = (done + 1 < count) & (fault == 0)
            if self._step.guarded:
                going &= jnp.isfinite(row[0])
            rows = lax.dynamic_update_index_in_dim(rows, row, done, 0)
            return state, results, rows, done + 1, fault, going

        rows, zero = jnp.zeros((self._most_steps, len(self._step.outputs))), jnp.int32(0)
        shapes = jax.eval_shape(step_at, state, zero)[1] if self._step.arrays else []
        results = [jnp.zeros(x.shape, x.dtype) for x in shapes]
        state, results, rows, done, fault, _ = lax.while_loop(
            lambda carry: carry[-1], advance, (state, results, rows, zero, zero, jnp.bool_(True))
        )
        return state, results, rows, jnp.stack([done, fault])

    def _one_step(self, values: list) -> tuple[list, list, Any, Any]:
        def traced(values: list) -> tuple[list, Any]:
            results, assertions = self._graph(values)
            fault = jnp.int32(0)
            for message, holds in assertions:
                self._messages.append(message)
                fault = jnp.where(holds, fault, len(self._messages))
            return results, fault

        # Left alone, JAX moves an index that is out of range to the nearest row.
        errors, (results, fault) = checkify.checkify(traced, checkify.index_checks)(values)
        for leaf in jax.tree.leaves(errors):
            if jnp.result_type(leaf) == np.bool_:
                fault = jnp.where(leaf, _BAD_INDEX, fault)
        width = len(self._step.outputs)
        end = width + len(self._step.arrays)
        for variable, old, new in zip(self._state, values, results[end:]):
            if old.shape != new.shape:
                raise NotImplementedError(f"an update that changes the shape of {variable}")
        return results[end:], results[width:end], jnp.array(results[:width], jnp.float64), fault


@cache
def _first_process() -> int:
    """The one that started JAX's threads. Its forked children inherit this answer."""
    return os.getpid()


def _window(array: Any, start: Any, size: int, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _send(slot: Any, array: np.ndarray) -> Any:
    return jax.device_put(slot.cast(array))


def _room() -> int:
    """How many bytes one dataset may take. The rest is for the other, and for the model."""
    memory = jax.local_devices()[0].memory_stats()
    return memory["bytes_limit"] // 4 if memory else _HOST_BYTES
