"""LLVM, by way of llvmlite. Equal kernels are compiled once in a process.

llvmlite is only called on threads of our own: Ctrl-C inside it would leave its lock held.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from functools import cache, partial

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ..codegen.loops import write_loop
from ..codegen.products import write_product
from ..planning.kernels import Kernel, LoopKernel
from .threads import side_by_side, thread_count

_FEATURES = {"generic": "", "avx2": "+avx2,+fma"}
_KERNELS_PER_THREAD = 2  # at least, or starting the thread's compiler doesn't pay


class Compiler:
    """Compiles for this processor, or for the one that LLVM calls `cpu`."""

    def __init__(self, cpu: str | None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._triple = llvm.get_process_triple()
        self._cpu = "generic" if cpu else llvm.get_host_cpu_name()
        self._features = _FEATURES[cpu] if cpu else llvm.get_host_cpu_features().flatten()
        self.is_x86 = self._triple.startswith("x86_64")
        wide = "+avx512f" in self._features
        self.vector_bytes = 64 if wide else 32 if "+avx2" in self._features else 16
        self.registers = 16 if self.is_x86 and not wide else 32
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target())
        self._addresses: dict[tuple, int] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def load(self, modules: Sequence[str], names: Sequence[str]) -> list[int]:
        """Compile `modules` side by side, and return the addresses of the named functions."""
        codes = side_by_side(self._compile, modules)
        return side_by_side(partial(self._link, codes), [names])[0]

    def _link(self, codes: Sequence[bytes], names: Sequence[str]) -> list[int]:
        for code in codes:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return [self._engine.get_function_address(name) for name in names]

    def kernels(self, kernels: Sequence[Kernel]) -> list[int]:
        """The address of each kernel's code."""
        keys = list(map(_key, kernels))
        with self._lock:
            new = {key: kernel for key, kernel in zip(keys, kernels) if key not in self._addresses}
            if new:
                names = [f"downhill_{next(self._numbers)}" for _ in new]
                self._addresses.update(zip(new, self.load(_modules(new.values(), names), names)))
        return [self._addresses[key] for key in keys]

    def _target(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self._triple)
        return target.create_target_machine(self._cpu, self._features, opt=2, jit=True)

    def _compile(self, assembly: str) -> bytes:
        with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.verify()
            with self._target() as target:
                module.triple, module.data_layout = self._triple, str(target.target_data)
                return _machine_code(target, module)


def _key(kernel: Kernel) -> tuple:
    """All that a kernel's code depends on: not which arrays it is given."""
    fields = {**vars(kernel), "cells": len(kernel.cells)}.values()
    return tuple(tuple(field) if isinstance(field, list) else field for field in fields)


def _modules(kernels: Iterable[Kernel], names: Sequence[str]) -> list[str]:
    """The kernels' assembly, in about equal shares for the threads."""
    functions = [write_loop(k) if isinstance(k, LoopKernel) else write_product(k) for k in kernels]
    declarations = set().union(*(function.declarations for function in functions))
    count = min(thread_count(), -(-len(functions) // _KERNELS_PER_THREAD))
    modules = [list(declarations) for _ in range(count)]
    for name, function in sorted(zip(names, functions), key=lambda pair: -len(pair[1].lines)):
        min(modules, key=len).extend(function.definition(name))
    return list(map("\n".join, modules))


def _machine_code(target: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """``target.emit_object(module)``, without the lock that llvmlite holds around every call.

    LLVM needs none while each thread has a target machine and a context of its own.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@cache
def _compiler(cpu: str | None) -> Compiler:
    if cpu and cpu not in _FEATURES:
        raise ValueError(f"DOWNHILL_CPU must be {' or '.join(_FEATURES)}, or unset; found {cpu!r}")
    return side_by_side(Compiler, [cpu])[0]


def compiler() -> Compiler:
    return _compiler(os.environ.get("DOWNHILL_CPU"))
