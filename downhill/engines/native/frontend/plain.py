"""Operations that give the libraries' rewrites nothing to stabilize.

Those rewrites take longer than all the rest of translating. They change results by more than
rounding only around exponentials, logarithms, roots, quotients, switches and factors of zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..tensor import Tensor

_ARITHMETIC = "Add Sub Neg Abs Sgn Sign Sqr Tanh Sin Cos Maximum Minimum Clip Softmax LogSoftmax"
_TESTS = "LT GT LE GE EQ NEQ AND OR Invert"
_REDUCTIONS = "Sum Max Min Argmax MaxAndArgmax Any All Dot"
_MOVES = "Identity Cast Second Alloc DimShuffle Reshape Join Split Shape Shape_i SpecifyShape"
_PLAIN = frozenset(f"{_ARITHMETIC} {_TESTS} {_REDUCTIONS} {_MOVES}".split())


def is_plain(name: str, args: list[Any]) -> bool:
    if name not in ("Mul", "TrueDiv", "Pow"):
        return name in _PLAIN or "Subtensor" in name
    values = [x.value if isinstance(x, Tensor) else x for x in args]
    if name == "Pow":
        return values[1] is not None and bool(np.isin(values[1], range(1, 17)).all())
    has_zero = any(value is not None and not np.any(value) for value in values)
    return not has_zero and (name == "Mul" or values[1] is not None)
