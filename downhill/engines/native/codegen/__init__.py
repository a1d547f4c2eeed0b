"""From a kernel to LLVM assembly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..planning.contractions import ContractionKernel
from ..planning.kernels import LoopKernel
from ..planning.plan import Kernel
from ..planning.products import ProductKernel
from ..planning.registers import SerialKernel
from ..planning.routines import RoutineKernel
from .assembly import Function
from .contractions import write_contraction
from .loops import write_loop
from .products import write_product
from .routines import write_routine
from .serial import write_serial

_WRITERS: dict[type, Callable[[Any], Function]] = {
    LoopKernel: write_loop,
    ProductKernel: write_product,
    ContractionKernel: write_contraction,
    RoutineKernel: write_routine,
    SerialKernel: write_serial,
}


def write(kernel: Kernel) -> Function:
    return _WRITERS[type(kernel)](kernel)
