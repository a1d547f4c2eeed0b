"""Other processors and operating systems, and systems where the native engine can't work."""

import subprocess
import sys
import textwrap

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite.binding import ffi
from running import compare, loop, with_gradients
from support import PLAIN, T, bowl, train
from test_linalg import cholesky, det, matrices, solve_triangular

from downhill import graph
from downhill.engines import Unsupported
from downhill.engines.native import codegen
from downhill.engines.native.frontend import elementwise
from downhill.engines.native.runtime import compiler, driver, executable
from downhill.engines.native.runtime.compiler import Processor

MACH_O, ELF = b"\xcf\xfa\xed\xfe", b"\x7fELF"
#: With the bytes in a vector, the registers, the start of an object file, and how to give way.
SYSTEMS = {
    "macOS": (
        Processor("arm64-apple-darwin23.0.0", "apple-m1", ""),
        16,
        32,
        MACH_O,
        b"sched_yield",
    ),
    "Graviton": (Processor("aarch64-unknown-linux-gnu", "neoverse-v1", ""), 16, 32, ELF, b"sched_"),
    # On Windows llvmlite asks for ELF, since LLVM loads nothing else there.
    "Windows": (Processor("x86_64-pc-windows-msvc-elf", "haswell", ""), 32, 16, ELF, b"SwitchTo"),
}


def every_kind(a, b):
    wide = loop(lambda row, h: T.tanh(T.dot(h, a) + row), [b.T], [T.zeros_like(b.T)])
    tiny = loop(lambda x, h: T.sin(h) * x, [b[0]], [a[0, 0]])
    contracted = (a[:, :, None] * b).sum(1)
    with_slopes = with_gradients(lambda *_: [wide[-1], tiny])(a, b)
    solved = solve_triangular(cholesky(a), b, lower=True)
    return [*with_slopes, solved, det(a[::-1]), contracted, T.tan(b).max(0), T.sort(b, 1)]


@pytest.mark.parametrize("system", SYSTEMS)
def test_kernels_and_the_driver_compile_for(system, monkeypatch, plans):
    processor, vector_bytes, registers, start, give_way = SYSTEMS[system]
    start = ELF if sys.platform == "win32" else start
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        processor.target().close()
    except RuntimeError:
        pytest.skip("this llvmlite was built without that target")
    monkeypatch.setattr(compiler.compiler(), "vector_bytes", vector_bytes)
    monkeypatch.setattr(compiler.compiler(), "registers", registers)
    monkeypatch.setattr(executable, "thread_count", lambda: 3)
    compare(every_kind, *matrices(37, (21,)), calls=None)

    kernels = [entry for plan in plans for entry in plan.entries if type(entry) in codegen._WRITERS]
    assert set(map(type, kernels)) == set(codegen._WRITERS) and any(k.parts > 1 for k in kernels)
    kernels = list({compiler._key(kernel): kernel for kernel in kernels}.values())
    for module in compiler._modules(kernels, [f"kernel_{i}" for i in range(len(kernels))]):
        code = processor.compile(module)
        assert code.startswith(start) and b"kernel_" in code
    code = processor.compile(driver.assembly_for(processor))
    assert code.startswith(start) and give_way in code
    assert b"__aarch64_" not in code  # atomics by a helper, which a process needn't have


@pytest.mark.parametrize("fault", ["private call", "C function"])
def test_auto_says_why_a_kernel_cannot_be_loaded_and_trains_all_the_same(fault, monkeypatch):
    function = graph.Library.function
    monkeypatch.setattr(graph.Library, "function", lambda *args: function(*args[:4], PLAIN))
    driver.driver_for(compiler.compiler())
    if fault == "private call":
        reason = "llvmlite .*_cfn"
        monkeypatch.setattr(compiler, "ffi", without_private_call())
    else:
        reason = "the C library has no lost_cosh"
        monkeypatch.setitem(elementwise.ARITHMETIC, "Cosh", elementwise._libm("lost_cosh"))
    w, _ = bowl(np.ones(131))
    loss, options = T.cosh(w).sum(), {"learning_rate": 0.5, "max_updates": 1}
    with pytest.raises(Unsupported, match=f"this system.*{reason}.*engine='auto'"):
        train(loss, engine="native", **options)
    with pytest.warns(RuntimeWarning, match=f"this system.*{reason}.*library engine"):
        result = train(loss, **options)
    assert result.engine == "library"
    np.testing.assert_allclose(w.get_value(), 1 - np.sinh(1) / 2)


def without_private_call():
    """llvmlite's `ffi`, as it would be if its functions were no longer wrapped."""

    class Changed:
        OutputString = ffi.OutputString

        class lib:
            LLVMPY_TargetMachineEmitToMemory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn

    return Changed


BREAKAGES = {
    # Linux's switch for "memory that was writable never becomes executable", as SELinux may demand.
    "executable memory": """
        import ctypes, sys
        if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
            sys.exit(77)""",
    "llvmlite": "import sys; sys.modules['llvmlite'] = None",
}


@pytest.mark.parametrize("missing", BREAKAGES)
def test_training_on_a_system_without(missing):
    script = """
        import downhill
        from support import bowl, lib
        lib.config.cxx = ""  # to spare the wait
        w, loss = bowl([4.0])
        result = downhill.minimize(loss, algo="sgd", learning_rate=0.25, max_updates=2)
        print(result.engine, w.get_value())"""
    code = "\n".join(map(textwrap.dedent, [BREAKAGES[missing], script]))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert done.stdout.splitlines()[-1:] == ["library [1.]"], done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "can't run on this system" in line]
    assert missing in warning and "on the native engine" not in done.stdout + done.stderr
