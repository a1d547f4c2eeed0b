"""A plan as machine code, with the tables through which the driver runs it."""

from __future__ import annotations

import ctypes
import logging
from math import prod
from threading import get_ident
from typing import Any

import numpy as np

from ....cores import blas_limit, blas_threads_for
from ..planning.machine import Machine
from ..planning.plan import Jump, Pause, plan
from ..planning.routines import RoutineKernel
from ..tensor import Cell, Tensor
from .arena import Arena
from .compiler import compiler
from .driver import JUMP, Control, driver_for
from .inputs import Slot
from .threads import ThreadTuner, thread_count

_log = logging.getLogger("downhill.plans")


class Executable:
    """Writes `outputs`, stops if `halt` is true, and otherwise writes `updates`."""

    def __init__(
        self, outputs: dict[Tensor, Tensor], halt: Tensor, updates: dict[Tensor, Tensor]
    ) -> None:
        llvm = compiler()
        machine = Machine(llvm.vector_bytes, llvm.registers, thread_count())
        self.plan = plan(outputs, halt, updates, machine)
        _log.debug("the plan of a step:\n%s", self.plan)
        self._driver = driver_for(llvm)
        self._arena_address = self._thread = 0

        entries = self.plan.entries
        self._addresses = {cell: _address_for(cell) for e in entries for cell in e.cells}
        self._tables = [
            (ctypes.c_int64 * len(e.cells))(
                *(ctypes.addressof(self._addresses[c]) for c in e.cells)
            )
            for e in entries
        ]
        kernels = [e for e in entries if not isinstance(e, (Pause, Jump))]
        code = dict(zip(kernels, llvm.kernels(kernels, self)))
        self._entries = np.zeros((len(entries), 3), np.int64)
        self._first, self._stride = self._entries.ctypes.data, self._entries.strides[0]
        self._end = self._first + self._entries.nbytes
        for i, (entry, table) in enumerate(zip(entries, map(ctypes.addressof, self._tables))):
            if isinstance(entry, Jump):
                destination = self._first + (i + entry.distance) * self._stride
                self._entries[i] = destination, table, JUMP + entry.step
            elif isinstance(entry, Pause):
                self._entries[i] = 0, table, 0
            else:
                self._entries[i] = code[entry], table, entry.parts
        self._parts = max((k.parts for k in kernels), default=1)
        self._tuner = ThreadTuner(self._parts)
        self._calls_python = any(isinstance(e, Pause) and e.call for e in entries)
        handed_out = max(map(_elements_for_blas, entries), default=0)
        self._blas_threads = handed_out and blas_threads_for(handed_out)

    def run(self, control: Control, steps: int) -> bool:
        """Run from ``control.step`` up to `steps`. False if a step halted before that."""
        if not self._blas_threads:
            return self._run(control, steps)
        with blas_limit(self._blas_threads):
            return self._run(control, steps)

    def _run(self, control: Control, steps: int) -> bool:
        if self._thread != get_ident() or self._arena.address != self._arena_address:
            self._take_arena()
        control.resume = control.first = self._first
        control.end, control.steps = self._end, steps
        first = control.step
        if self._parts > 1:
            self._tuner.start()
        while paused := self._driver.run(control, self._tuner.threads):
            pause: Any = self.plan.entries[(paused - self._first) // self._stride]
            if pause.call is None:
                return False
            self._call(pause)
            control.resume = paused + self._stride
        if self._parts > 1:
            self._tuner.stop(steps - first)
        return True

    def _take_arena(self) -> None:
        # Code that is called in the middle of a step may itself run another program.
        size = self.plan.size
        self._arena: Arena = Arena(size) if self._calls_python else Arena.of_at_least(size)
        for cell, offset in self.plan.offsets.items():
            self._addresses[cell].value = self._arena.address + offset
        self._arena_address, self._thread = self._arena.address, get_ident()
        self._views: dict[Pause, list[np.ndarray]] = {}

    def _call(self, pause: Pause) -> None:
        assert pause.call
        if pause not in self._views:
            self._views[pause] = [
                np.ndarray(x.shape, x.dtype, self._arena.array, self.plan.offsets[x.attr.cell])
                for x in pause.operands[1:]
            ]
        views = self._views[pause]
        count = len(views) - len(pause.call.results)
        args = [view.copy() for view in views[:count]]  # the operation may keep them
        with np.errstate(all="ignore"):
            for view, result in zip(views[count:], pause.call.function(*args)):
                view[...] = result


def _address_for(cell: Cell) -> ctypes.c_int64:
    if isinstance(cell, Slot):
        return cell.address
    return ctypes.c_int64(0 if cell.array is None else cell.array.ctypes.data)


def _elements_for_blas(entry: Any) -> int:
    """How many an entry hands to code that may use BLAS."""
    if isinstance(entry, Pause) and entry.call:
        return sum(x.size for x in entry.operands[: len(entry.operands) - len(entry.call.results)])
    if isinstance(entry, RoutineKernel) and entry.routine.name in ("lu", "lapack"):
        return prod(entry.operands[0].shape[1:]) if entry.routine.option else 0
    return 0
