"""LLVM, by way of llvmlite. Programs share the code of equal kernels.

llvmlite is only called on threads of our own: Ctrl-C inside it would leave its lock held.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ...system import Unloadable
from ..codegen import write
from ..planning.plan import Kernel
from ..tensor import Tensor, in_order
from .threads import side_by_side, thread_count

_FEATURES = {"generic": "", "avx2": "+avx2,+fma"}
_C_FUNCTION = re.compile(r"declare \w+ @(\w+)\(")  # the names of LLVM's own have dots
_KERNELS_PER_THREAD = 2  # at least, or starting the thread's compiler doesn't pay
_SPARE_UNITS = 8  # kept though unused, since a sweep builds the same model again and again

# A child that is forked while another thread compiles would find LLVM's locks held for ever.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def _as_unloadable() -> Iterator[None]:
    """Around calls of llvmlite. Some are private, so a later version may fail in any way."""
    try:
        yield
    except (AttributeError, OSError, RuntimeError, TypeError, ctypes.ArgumentError) as error:
        reason = str(error).partition("\n")[0]
        raise Unloadable(f"llvmlite {llvmlite.__version__}: {reason}") from error


def _in_llvm(function: Callable[..., Any], *args: Any) -> Any:
    def locked(args: tuple) -> Any:
        with _lock:
            return function(*args)

    return side_by_side(locked, [args])[0]


class Processor(NamedTuple):
    """A processor and its operating system, as LLVM names them."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def target(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def compile(self, assembly: str) -> bytes:
        """An object file."""
        with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.verify()
            with self.target() as target:
                module.triple, module.data_layout = self.triple, str(target.target_data)
                return _machine_code(target, module)


class _Unit:
    """Functions that were compiled together, and are freed together."""

    def __init__(self, engine: llvm.ExecutionEngine, addresses: dict[Any, int]) -> None:
        self.engine, self.addresses = engine, addresses
        self.users: list[weakref.ref] = []


class Compiler:
    """Compiles for this processor, or for the one that LLVM calls `cpu`."""

    def __init__(self, cpu: str | None) -> None:
        if sys.maxsize < 1 << 32 or sys.byteorder != "little":
            raise Unloadable("it needs a 64-bit, little-endian processor")
        with _as_unloadable():
            llvm.check_jit_execution()
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            name, features = _host()
            if cpu == "avx2" and "+avx2" not in features:
                raise ValueError("DOWNHILL_CPU is avx2, which this processor lacks; unset it")
            if cpu:
                name, features = "generic", _FEATURES[cpu]
            self.processor = Processor(llvm.get_process_triple(), name, features)
            if self.processor.is_arm and llvm.llvm_version_info[0] == 20:
                # That pass aborts the process on some long kernels that call C functions.
                llvm.set_option("downhill", "-disable-copyprop")
        wide = "+avx512f" in features
        self.vector_bytes = 64 if wide else 32 if "+avx2" in features else 16
        self.registers = 16 if self.processor.is_x86 and not wide else 32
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

    @_as_unloadable()
    def _link(self, modules: Sequence[str], names: dict[Any, str]) -> _Unit:
        codes = side_by_side(self.processor.compile, modules)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self.processor.target())
        # LLVM would link a function that it can't find as a null pointer.
        for name in sorted({name for module in modules for name in _C_FUNCTION.findall(module)}):
            if not llvm.address_of_symbol(name):
                raise Unloadable(f"the C library has no {name}")
        for code in codes:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return _Unit(engine, {key: engine.get_function_address(n) for key, n in names.items()})


def _host() -> tuple[str, str]:
    """The name of this processor, and its features."""
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on Apple's, LLVM knows them only from the name
        return llvm.get_host_cpu_name(), ""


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
