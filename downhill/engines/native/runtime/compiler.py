"""LLVM, by way of llvmlite. Programs share the code of equal kernels.

llvmlite is only called on threads of our own: Ctrl-C inside it would leave its lock held.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ..codegen import write
from ..planning.plan import Kernel
from ..tensor import Tensor, in_order
from .threads import side_by_side, thread_count

_FEATURES = {"generic": "", "avx2": "+avx2,+fma"}
_KERNELS_PER_THREAD = 2  # at least, or starting the thread's compiler doesn't pay
_SPARE_UNITS = 8  # kept though unused, since a sweep builds the same model again and again

# A child that is forked while another thread compiles would find LLVM's locks held for ever.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _in_llvm(function: Callable[..., Any], *args: Any) -> Any:
    def locked(args: tuple) -> Any:
        with _lock:
            return function(*args)

    return side_by_side(locked, [args])[0]


class _Unit:
    """Functions that were compiled together, and are freed together."""

    def __init__(self, engine: llvm.ExecutionEngine, addresses: dict[Any, int]) -> None:
        self.engine, self.addresses = engine, addresses
        self.users: list[weakref.ref] = []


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
        self._units: list[_Unit] = []  # the most recently used comes last
        self._permanent: list[_Unit] = []

    def load(self, assembly: str, names: Sequence[str]) -> list[int]:
        """The addresses of the named functions, which are never freed."""
        unit = _in_llvm(self._link, [assembly], dict(zip(names, names)))
        self._permanent.append(unit)
        return list(unit.addresses.values())

    def kernels(self, kernels: Sequence[Kernel], user: object) -> list[int]:
        """The address of each kernel's code, which lasts as long as `user` does."""
        return _in_llvm(self._kernels, kernels, weakref.ref(user))

    def _kernels(self, kernels: Sequence[Kernel], user: weakref.ref) -> list[int]:
        keys = list(map(_key, kernels))
        new, addresses = dict(zip(keys, kernels)), {}
        used = [unit for unit in self._units if not new.keys().isdisjoint(unit.addresses)]
        for unit in used:
            addresses.update(unit.addresses)
        new = {key: kernel for key, kernel in new.items() if key not in addresses}
        if new:
            names = [f"downhill_{i}" for i in range(len(new))]
            used.append(self._link(_modules(new.values(), names), dict(zip(new, names))))
            addresses.update(used[-1].addresses)
        for unit in used:
            unit.users.append(user)
        self._units = [*(unit for unit in self._units if unit not in used), *used]
        self._free_unused()
        return [addresses[key] for key in keys]

    def _free_unused(self) -> None:
        for unit in self._units:
            unit.users = [user for user in unit.users if user() is not None]
        for unit in [unit for unit in self._units if not unit.users][:-_SPARE_UNITS]:
            self._units.remove(unit)
            unit.engine.close()

    def _link(self, modules: Sequence[str], names: dict[Any, str]) -> _Unit:
        codes = side_by_side(self._compile, modules)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target())
        for code in codes:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return _Unit(engine, {key: engine.get_function_address(n) for key, n in names.items()})

    def _target(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self._triple)
        return target.create_target_machine(self._cpu, self._features, opt=2, jit=True)

    def _compile(self, assembly: str) -> bytes:
        with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.verify()
            with self._target() as target:
                module.triple, module.data_layout = self._triple, str(target.target_data)
                return _machine_code(target, module)


def _key(kernel: Kernel) -> str:
    """All that a kernel's code depends on: not which arrays it is given."""
    numbers: dict[Tensor, int] = {}

    def spelled(field: Any) -> Any:
        if not isinstance(field, Tensor):
            return list(map(spelled, field)) if isinstance(field, (list, tuple)) else field
        order = in_order([field], lambda x: () if x in numbers else x.args)
        new = [x for x in order if x not in numbers]
        numbers.update(zip(new, range(len(numbers), len(numbers) + len(new))))
        parts = [(x.op, x.dtype.char, x.attr, [numbers[arg] for arg in x.args]) for x in new]
        return parts, numbers[field]

    return repr(spelled([*{**vars(kernel), "cells": len(kernel.cells)}.values()]))


def _modules(kernels: Iterable[Kernel], names: Sequence[str]) -> list[str]:
    """The kernels' assembly, in about equal shares for the threads."""
    functions = list(map(write, kernels))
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
    return _in_llvm(Compiler, cpu)


def compiler() -> Compiler:
    return _compiler(os.environ.get("DOWNHILL_CPU"))
