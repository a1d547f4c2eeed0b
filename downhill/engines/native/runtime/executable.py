"""A step compiled for one set of shapes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import Any

import numpy as np

from ..planning.fusion import Pause, schedule
from ..planning.kernels import plan_kernels
from ..planning.machine import Machine
from ..planning.storage import Storage
from ..tensor import Cell, Tensor
from .arena import Arena
from .compiler import Compiler
from .threads import ThreadTuner, thread_count


class Executable:
    """The driver's entries for a step.

    `address_of` tells where the address of an outside array is kept.
    """

    def __init__(
        self,
        compiler: Compiler,
        outputs: dict[Tensor, Tensor],
        halt: Tensor,
        updates: dict[Tensor, Tensor],
        address_of: Callable[[Cell], int],
    ) -> None:
        stages = schedule(outputs, halt, updates)
        self._storage = storage = Storage(stages.hosts)
        machine = Machine(compiler.vector_bytes, compiler.registers, thread_count())
        self.kernels = kernels = plan_kernels(stages, storage, machine)
        used = [self._cells_of(k) if isinstance(k, Pause) else k.cells for k in kernels]
        self._offsets, self._arena_size = storage.pack(used)
        self._arena_address = self._thread = 0

        self._own = {
            cell: ctypes.c_int64(0 if cell.constant is None else cell.constant.ctypes.data)
            for cells in used
            for cell in cells
            if cell in self._offsets or cell.constant is not None
        }
        self._tables = [
            (ctypes.c_int64 * len(cells))(
                *(
                    ctypes.addressof(self._own[c]) if c in self._own else address_of(c)
                    for c in cells
                )
            )
            for cells in used
        ]
        compiled = [k for k in kernels if not isinstance(k, Pause)]
        code = dict(zip(compiled, compiler.kernels(compiled, self)))
        entries = [
            (0, table, 0) if isinstance(k, Pause) else (code[k], table, k.parts)
            for k, table in zip(kernels, map(ctypes.addressof, self._tables))
        ]
        self._entries = np.array(entries, np.int64)
        self.first = self._entries.ctypes.data
        self.end = self.first + self._entries.nbytes
        self.parts = max((k.parts for k in compiled), default=1)
        self.tuner = ThreadTuner(self.parts)

    def take_arena(self) -> None:
        """Get ready to run, on this thread."""
        if self._thread == get_ident() and self._arena.address == self._arena_address:
            return
        self._arena: Arena = Arena.of_at_least(self._arena_size)
        for cell, offset in self._offsets.items():
            self._own[cell].value = self._arena.address + offset
        self._arena_address, self._thread = self._arena.address, get_ident()

    def serve(self, entry: int) -> int:
        """Do what the driver paused for. Return the entry to resume at, or 0 if the step halted."""
        pause = self.kernels[(entry - self.first) // self._entries.strides[0]]
        assert isinstance(pause, Pause)
        if pause.host is None:
            return 0
        args = [self._view(x).copy() for x in pause.host.args[1:]]
        # BLAS threads would spin on, and crowd out ours.
        with _blas("scipy.linalg" in sys.modules).limit(limits=1), np.errstate(all="ignore"):
            self._view(pause.host)[...] = pause.host.attr(*args)
        return entry + self._entries.strides[0]

    def _cells_of(self, pause: Pause) -> list[Cell]:
        tensors = [pause.flag] if pause.host is None else [*pause.host.args, pause.host]
        return [self._storage.memory(x).cell for x in tensors]

    def _view(self, x: Tensor) -> np.ndarray:
        memory = self._storage.memory(x)
        return np.ndarray(
            x.shape, x.dtype, self._arena.array, self._offsets[memory.cell], memory.strides
        )


@cache
def _blas(with_scipy: bool) -> Any:
    """The libraries that are loaded. SciPy brings one of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
