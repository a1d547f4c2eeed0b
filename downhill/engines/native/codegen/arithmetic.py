"""Elementwise operations as instructions.

No instruction has fast-math flags, so NaN, infinity and rounding are as IEEE 754 has them, and a
formula gives the same bits in every kernel that computes it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..tensor import neutral
from .assembly import Function, Value, literal, type_of

# For floats, signed integers, and unsigned integers or booleans.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "left_shift": ("", "shl", "shl"),
    "right_shift": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{"abs": "fabs", "fma": "fmuladd"},
}


def operate(f: Function, op: str, args: Sequence[Value]) -> Value:
    """An operation whose arguments have the same number of lanes."""
    a, b = args[0], args[-1]
    floating = a.dtype.kind == "f"
    if op.startswith("less") and a.dtype.kind == "i" and a.is_constant != b.is_constant:
        # LLVM 14 takes the wrong side of a select on the sign of a value that it knows, such
        # as `x & 1`. It knows nothing of a frozen value, and freezing takes no instruction.
        a, b = (x if x.is_constant else f.value(f"freeze {x}", x) for x in (a, b))
    if op in _INSTRUCTIONS:
        instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        return f.value(f"{instruction} {a}, {b.name}", a, bool if "cmp" in instruction else None)
    if op == "where":
        return f.value(f"select {a}, {args[1]}, {b}", b)
    if op in ("maximum", "minimum"):
        a, b = (b, a) if a.is_constant else (a, b)
        beaten = operate(f, "less", [a, b] if op == "maximum" else [b, a])
        # A NaN in either wins. A constant one may have either sign.
        if floating and (not b.is_constant or "0x7ff8" in b.name or "0xfff8" in b.name):
            beaten = operate(f, "bitwise_or", [beaten, operate(f, "not_equal", [b, b])])
        return operate(f, "where", [beaten, b, a])
    if op == "negative":
        return f.value(f"fneg {a}" if floating else f"sub {a.type} zeroinitializer, {a.name}", a)
    if op == "abs" and not floating:
        return operate(f, "maximum", [a, operate(f, "negative", [a])]) if a.dtype.kind == "i" else a
    return f.intrinsic(_INTRINSICS[op], args)


def convert(f: Function, op: str, x: Value, dtype: np.dtype) -> Value:
    """A ``cast`` or a ``bitcast``."""
    kind, signed = type_of(dtype, x.lanes), x.dtype.kind == "i"
    wider = dtype.itemsize > x.dtype.itemsize or x.dtype == bool
    if kind == x.type:
        return x._replace(dtype=dtype)
    if op == "bitcast":
        instruction = "bitcast"
    elif dtype.kind == "f":
        instruction = (
            ("fpext" if wider else "fptrunc")
            if x.dtype.kind == "f"
            else "sitofp"
            if signed
            else "uitofp"
        )
    elif x.dtype.kind == "f":
        # Out of range the result is arbitrary; `freeze` makes it one value, which can be checked.
        converted = f.value(
            f"{'fptosi' if dtype.kind == 'i' else 'fptoui'} {x} to {kind}", x, dtype
        )
        return f.value(f"freeze {converted}", converted)
    else:
        instruction = ("sext" if signed else "zext") if wider else "trunc"
    return f.value(f"{instruction} {x} to {kind}", x, dtype)


def identity(op: str, dtype: np.dtype, lanes: int) -> Value:
    """What a reduction starts from."""
    return literal([neutral(op, dtype)] * lanes, dtype)
