"""LLVM, by way of llvmlite. Equal kernels are compiled once in a process."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from ..codegen.assembly import Function


class Compiler:
    """Compiles for this processor, or for the one that LLVM calls `cpu`."""

    def __init__(self, cpu: str | None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        self.is_x86 = triple.startswith("x86_64")
        features = _FEATURES[cpu] if cpu else llvm.get_host_cpu_features().flatten()
        wide = "+avx512f" in features
        self.vector_bytes = 64 if wide else 32 if "+avx2" in features else 16
        self.registers = 16 if self.is_x86 and not wide else 32
        target = llvm.Target.from_triple(triple).create_target_machine(
            cpu="generic" if cpu else llvm.get_host_cpu_name(), features=features, opt=2, jit=True
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()

    def module(self, assembly: str, names: Sequence[str]) -> list[int]:
        """Compile `assembly`, and return the addresses of the named functions."""
        module = llvm.parse_assembly(assembly)
        module.verify()
        self._engine.add_module(module)
        self._engine.finalize_object()
        return [self._engine.get_function_address(name) for name in names]

    def kernels(self, functions: Sequence[Function]) -> list[int]:
        bodies = [function.body() for function in functions]
        with self._lock:
            new = [body for body in dict.fromkeys(bodies) if body not in self._addresses]
            names = [f"downhill_{len(self._addresses) + i}" for i in range(len(new))]
            texts = [
                f"define void @{name}(i8*** %cells, i64 %part) nounwind {{\n{body}\n}}"
                for name, body in zip(names, new)
            ]
            declarations = set().union(*(function.declarations for function in functions))
            if new:
                self._addresses.update(
                    zip(new, self.module("\n".join([*declarations, *texts]), names))
                )
        return [self._addresses[body] for body in bodies]


_FEATURES = {"generic": "", "avx2": "+avx2,+fma"}


@cache
def _compiler(cpu: str | None) -> Compiler:
    if cpu and cpu not in _FEATURES:
        raise ValueError(f"DOWNHILL_CPU must be {' or '.join(_FEATURES)}, or unset; found {cpu!r}")
    return Compiler(cpu)


def compiler() -> Compiler:
    return _compiler(os.environ.get("DOWNHILL_CPU"))
