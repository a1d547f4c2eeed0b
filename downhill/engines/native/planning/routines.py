"""Kernels for factorizations, triangular solves and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from ..calls import Routine
from ..tensor import Cell, Shape, Tensor
from .machine import Machine
from .storage import Storage


class Matrices(NamedTuple):
    """A stack in the cell of the same number. The distances are in bytes."""

    shape: Shape
    dtype: np.dtype
    offset: int
    strides: Shape


@dataclass(eq=False)
class RoutineKernel:
    """Columns are taken in panels of `width`. Threads share those if `by_panel`, else the stack."""

    cells: list[Cell]
    routine: Routine
    operands: list[Matrices]
    lanes: int
    width: int
    by_panel: bool
    parts: int

    def __str__(self) -> str:
        return f"{self.routine.name} of {' x '.join(map(str, self.operands[-1].shape))}"


def plan_routine(
    routine: Routine, operands: Sequence[Tensor], storage: Storage, machine: Machine
) -> RoutineKernel:
    memories = list(map(storage.view, operands))
    matrices = [Matrices(x.shape, x.dtype, m.offset, m.strides) for x, m in zip(operands, memories)]
    (stack, rows, columns), dtype, _, _ = matrices[routine.read_only]
    lanes = min(machine.vector_bytes // dtype.itemsize, 1 << (columns - 1).bit_length())
    width = lanes * min(machine.registers // 8, ceil(columns / lanes))
    by_panel = routine.name == "solve" and stack < machine.threads
    cycles = stack * rows * (rows * ceil(columns / lanes) / 4 + 20)
    if routine.name == "argsort":
        cycles = stack * columns * columns.bit_length() * 8
    parts = machine.parts(cycles, ceil(columns / width) if by_panel else stack)
    cells = [memory.cell for memory in memories]
    return RoutineKernel(cells, routine, matrices, lanes, width, by_panel, parts)
