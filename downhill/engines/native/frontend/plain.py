"""Operations that give the libraries' rewrites nothing to stabilize.

Those rewrites take longer than all the rest of translating. They matter around exponentials,
logarithms, roots, quotients, switches, factors of zero, integers that may overflow and parts of
products. Elsewhere they only reorder the arithmetic, or cancel terms.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ....graph import Library, Variable
from ..tensor import Tensor
from .values import SYMBOLIC, unpadded

_ARITHMETIC = "Add Sub Neg Abs Sgn Sign Sqr Tanh Sin Cos Maximum Minimum Clip Softmax LogSoftmax"
_SIGMOIDS = "Sigmoid ScalarSigmoid"  # translating 1 - sigmoid(x) stabilizes it
_TESTS = "LT GT LE GE EQ NEQ AND OR Invert"
_REDUCTIONS = "Sum Max Min Argmax MaxAndArgmax Any All"
_MOVES = (
    "Identity Cast Second Alloc DimShuffle Reshape Join Split Shape Shape_i SpecifyShape Flatten"
)
_AROUND_LOOPS = "Scan AllocEmpty Rebroadcast MakeVector ScalarFromTensor TensorFromScalar"
_FUSED = "SoftmaxGrad CrossentropySoftmaxArgmax1HotWithBias CrossentropySoftmax1HotWithBiasDx"
_PLAIN = frozenset(
    f"{_FUSED} {_AROUND_LOOPS} {_ARITHMETIC} {_SIGMOIDS} {_TESTS} {_REDUCTIONS} {_MOVES}".split()
)
_UNKNOWN, _NOT_NEGATIVE, _POSITIVE = range(3)
_TINY, _DEEPEST = 1e-13, 16  # a square of what is larger doesn't underflow


class NotPlain(Exception):
    """The graph must be simplified by the library before it is translated."""


def is_plain(library: Library, node: Any, args: list[Any], in_loop: bool) -> bool:
    name = library.core_operation(node)
    dtype = getattr(node.outputs[0].type, "dtype", "")
    if all(map(_may_be_size, (*node.inputs, *node.outputs))) and dtype != "int8":
        return True
    if "Conv" in name or "Pool" in name:
        return True
    if name in ("Add", "Sub", "Neg", "Sqr", "Mul", "Pow") and "int" in dtype:
        return False
    if "Subtensor" in name:
        if "Inc" in name or in_loop or _takes_all(library, node, *args):
            return True
        return not _comes_from_product(library, node.inputs[0])
    if name == "Sqrt":
        return _sign(unpadded(args[0])) == _POSITIVE
    if name not in ("Mul", "Dot", "BatchedDot", "TrueDiv", "Pow"):
        return name in _PLAIN
    values = [getattr(unpadded(x), "value", None) if isinstance(x, SYMBOLIC) else x for x in args]
    if name == "Pow":
        return values[1] is not None and bool(np.isin(values[1], range(1, 17)).all())
    has_zero = any(value is not None and not np.any(value) for value in values)
    return not has_zero and (
        name != "TrueDiv" or values[1] is not None or _sign(unpadded(args[1])) == _POSITIVE
    )


def _sign(x: Any, depth: int = _DEEPEST) -> int:
    """What the graph proves of `x`. A variance plus a small constant is safe to divide by."""
    if not isinstance(x, Tensor) or x.dtype.kind != "f" or not depth:
        return _UNKNOWN
    if x.op == "fill":
        return _POSITIVE if x.value > _TINY else _NOT_NEGATIVE if x.value >= 0 else _UNKNOWN
    if x.op in ("gather", "broadcast", "reshape", "cast", "reduce", "sqrt"):
        return _sign(x.args[0], depth - 1)
    if x.op not in ("add", "multiply", "divide"):
        return _UNKNOWN
    a, b = (_sign(arg, depth - 1) for arg in x.args)
    if x.op == "add":
        return max(a, b) if min(a, b) else _UNKNOWN
    if x.op == "divide":
        return min(a, _NOT_NEGATIVE) if b == _POSITIVE else _UNKNOWN
    return max(min(a, b), _NOT_NEGATIVE * (x.args[0] is x.args[1]))


def _takes_all(library: Library, node: Any, x: Any, *bounds: Any) -> bool:
    is_fixed = isinstance(x, Tensor) and all(isinstance(n, np.ndarray) for n in bounds)
    if library.operation(node) != "Subtensor" or not is_fixed:
        return False
    index = library.index(node, list(map(int, bounds)))
    return all(isinstance(i, slice) and range(n)[i] == range(n) for i, n in zip(index, x.shape))


def _may_be_size(x: Variable) -> bool:
    return getattr(x.type, "dtype", "") in ("int8", "int64", "bool") and x.type.ndim <= 1


def _comes_from_product(library: Library, x: Variable) -> bool:
    """Whether `x` is an elementwise function of a product, of which a part needs only a part."""
    pending, seen = [x.owner], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if library.operation(node) == "Dot":
                return True
            if type(node.op).__name__ in ("Elemwise", "DimShuffle"):
                pending += [parent.owner for parent in node.inputs]
    return False
