"""The memory for a step's intermediate arrays."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ..planning.machine import ALIGNMENT

_local = threading.local()


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    raw = np.empty(prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


class Arena:
    """Nothing in it outlasts a step, so the programs that a thread runs can share one."""

    def __init__(self, size: int = 0) -> None:
        self.allocate(size)

    @staticmethod
    def of_at_least(size: int) -> Arena:
        """This thread's arena. It is freed once no program holds it."""
        arena = _local.arena() if hasattr(_local, "arena") else None
        if arena is None:
            arena = Arena()
            _local.arena = weakref.ref(arena)
        if arena.array.size < size:
            arena.allocate(size)
        return arena

    def allocate(self, size: int) -> None:
        self.array = aligned_empty([size], np.uint8)
        self.address = self.array.ctypes.data
