"""Running a graph on the native engine and on the graph library, to compare them."""

import numpy as np
from support import PLAIN, THEANO, T, lib, old_style

from downhill import graph
from downhill.data.batches import Batches
from downhill.engines import Step
from downhill.engines.native import NativeProgram
from downhill.engines.native.runtime.compiler import compiler

TARGETS = ["host", "avx2", "generic", "wide"]

if THEANO:
    MODE = PLAIN
else:  # the gradient of a loop needs this linker, which here runs no compiler either
    MODE = lib.compile.mode.Mode(lib.link.vm.VMLinker(use_cloop=False, c_thunks=False), None)


def function(inputs, outputs):
    return lib.function(inputs, outputs, mode=MODE, on_unused_input="ignore")


def run(step, arrays, steps=1):
    return NativeProgram(step).run(Batches(arrays, None, np.zeros(steps, np.int64), 1))


def natively(inputs, outputs, arrays, calls=False):
    """`calls` says whether any operation is expected to run in Python. None is for either."""
    program = NativeProgram(Step(graph.library_of(*outputs), inputs, [], arrays=outputs))
    program.run(Batches(arrays, None, np.zeros(1, np.int64), 1))
    assert calls in (None, bool(program.calls)), program.calls
    return program.arrays


def loop(*args, **options):
    """The outputs of the library's `scan`, whose own evaluation then needs no compiler."""
    with old_style():
        return lib.scan(*args, **options, mode=MODE)[0]


def compare(build, *arrays, **options):
    """`build` makes outputs from a variable for each array."""
    inputs = list(map(variable_for, arrays))
    assert_same_as_library(inputs, build(*inputs), arrays, **options)


def with_gradients(build, order=1):
    """Adds to `build`'s outputs the gradients of a function of them, and theirs up to `order`."""

    def extended(*inputs):
        latest = build(*inputs)
        outputs = latest = list(latest) if isinstance(latest, (list, tuple)) else [latest]
        floats = [x for x in inputs if "float" in x.dtype]
        for _ in range(order):
            loss = sum(T.sin(x + 1).sum() for x in latest if "float" in x.dtype)
            latest = lib.grad(loss, floats, disconnected_inputs="ignore")
            outputs = outputs + latest
        return outputs

    return extended


def assert_same_as_library(inputs, outputs, arrays, tolerance=None, calls=False):
    with np.errstate(all="ignore"):
        expected = function(inputs, outputs)(*arrays)
    found = natively(inputs, outputs, arrays, calls)
    if tolerance is None:
        tolerance = 2e-4 if any(array.dtype == "float32" for array in arrays) else 1e-9
    for output, ours, theirs in zip(outputs, found, expected):
        assert (ours.dtype, ours.shape) == (output.dtype, np.shape(theirs))
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.1)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * min(scale, 100))


def aim_at(monkeypatch, target):
    """Compile for the host, for a lesser processor, or with the tiles and vectors of AVX-512."""
    if target == "generic" or (target == "avx2" and compiler().vector_bytes >= 32):
        monkeypatch.setenv("DOWNHILL_CPU", target)
    elif target == "wide":  # on a narrower processor, LLVM splits each vector
        monkeypatch.setattr(compiler(), "vector_bytes", 64)
        monkeypatch.setattr(compiler(), "registers", 32)


def variable_for(array):
    library = graph.library_of(lib.shared(np.zeros(1)))
    return library.tensor.TensorType(array.dtype.name, (False,) * array.ndim)()


def in_odd_layout(array, rng):
    """The same values, laid out in memory in one of the ways that users' arrays are."""
    choice = rng.randint(5) if array.ndim else 0
    if choice == 1:
        array = np.asfortranarray(array)
    elif choice == 2:
        array = np.repeat(array, 2, axis=-1)[..., ::2]
    elif choice == 3:
        array = array[::-1].copy()[::-1]
    elif choice == 4:
        array = array.copy()
        array.flags.writeable = False
    return array
