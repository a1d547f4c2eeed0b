"""Operations that give the libraries' rewrites nothing to stabilize.

Those rewrites take longer than all the rest of translating. They matter around exponentials,
logarithms, roots, quotients, switches, factors of zero, integers that may overflow and parts of
products. Elsewhere they only reorder the arithmetic, or cancel terms.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ....graph import Library, Variable
from .values import SYMBOLIC, unpadded

_ARITHMETIC = "Add Sub Neg Abs Sgn Sign Sqr Tanh Sin Cos Maximum Minimum Clip Softmax LogSoftmax"
_SIGMOIDS = "Sigmoid ScalarSigmoid"  # translating 1 - sigmoid(x) stabilizes it
_TESTS = "LT GT LE GE EQ NEQ AND OR Invert"
_REDUCTIONS = "Sum Max Min Argmax MaxAndArgmax Any All"
_MOVES = (
    "Identity Cast Second Alloc DimShuffle Reshape Join Split Shape Shape_i SpecifyShape Flatten"
)
_AROUND_LOOPS = "Scan AllocEmpty Rebroadcast MakeVector ScalarFromTensor TensorFromScalar"
_PLAIN = frozenset(
    f"{_AROUND_LOOPS} {_ARITHMETIC} {_SIGMOIDS} {_TESTS} {_REDUCTIONS} {_MOVES}".split()
)


class NotPlain(Exception):
    """The graph must be simplified by the library before it is translated."""


def is_plain(library: Library, node: Any, args: list[Any], in_loop: bool) -> bool:
    name = library.operation(node)
    dtype = getattr(node.outputs[0].type, "dtype", "")
    if all(map(_may_be_size, (*node.inputs, *node.outputs))) and dtype != "int8":
        return True
    if "Conv" in name or "Pool" in name:
        return True
    if name in ("Add", "Sub", "Neg", "Sqr", "Mul", "Pow") and "int" in dtype:
        return False
    if "Subtensor" in name:
        return "Inc" in name or in_loop or not _comes_from_product(library, node.inputs[0])
    if name not in ("Mul", "Dot", "TrueDiv", "Pow"):
        return name in _PLAIN
    values = [getattr(unpadded(x), "value", None) if isinstance(x, SYMBOLIC) else x for x in args]
    if name == "Pow":
        return values[1] is not None and bool(np.isin(values[1], range(1, 17)).all())
    has_zero = any(value is not None and not np.any(value) for value in values)
    return not has_zero and (name != "TrueDiv" or values[1] is not None)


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
