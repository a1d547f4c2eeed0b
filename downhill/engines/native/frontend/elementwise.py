"""The libraries' elementwise operations, by the names of their scalar operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, apply, where
from .context import Context
from .scipy_functions import special_address
from .values import as_tensor
from .zeros import joined_sum


def _op(name: str) -> Callable[..., Tensor]:
    return partial(apply, name)


def _libm(name: str) -> Callable[..., Tensor]:
    return partial(apply, "libm", attr=name)


def _special(name: str) -> Callable[..., Tensor]:
    def function(*args: Tensor) -> Tensor:
        wide = (t.cast(x, "float64") for x in args)
        return apply("libm", *wide, attr=special_address(name, len(args)))

    return function


def _combine(op: str, a: Tensor, b: Tensor) -> Tensor:
    return (op == "add" and joined_sum(a, b)) or apply(op, a, b)


def _variadic(name: str, for_booleans: str) -> Callable[..., Tensor]:
    def combine(*args: Tensor) -> Tensor:
        op = for_booleans if args[0].dtype == t.BOOL else name
        # Smallest first, so that scalars meet each other before they meet arrays.
        return reduce(partial(_combine, op), sorted(args, key=lambda x: (x.op != "fill") * x.size))

    return combine


def _rounding(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(name, x) if x.dtype.kind == "f" else x


def _power(x: Tensor, y: Tensor) -> Tensor:
    n, floating = y.value, x.dtype.kind == "f"
    shape = np.broadcast_shapes(x.shape, y.shape)
    if n is not None and abs(n) <= 16 and n * 2 % 1 == 0 and (floating or n >= 0):
        result = apply("sqrt", x) if n % 1 else t.fill(1, x.dtype)
        for bit in reversed(f"{int(abs(n)):b}"):
            result, x = result * x if bit == "1" else result, x * x
        return t.broadcast(1 / result if n < 0 else result, shape)
    if not floating:  # by squaring; only 0 and ±1 have higher powers that don't overflow
        result, small = t.fill(1, x.dtype), where(y > 63, 62 + (y & 1), y)
        for place in range(6):
            result, x = where(t.cast(small & (1 << place), bool), result * x, result), x * x
        return result
    return apply("power", x, y)


def _remainder(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """C's, with the sign of `x`, and whether Python's differs, which has that of `y`."""
    if x.dtype.kind == "f":
        rest = apply("libm", x, y, attr="fmod")
    else:
        rest = x - _truncated_quotient(x, y) * y
    return rest, apply("not_equal", rest, 0) & ((rest < 0) ^ (y < 0))


def _modulo(x: Tensor, y: Tensor) -> Tensor:
    rest, differs = _remainder(x, y)
    return where(differs, rest + y, rest)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    (rest, differs), floating = _remainder(x, y), x.dtype.kind == "f"
    whole = apply("rint", (x - rest) / y) if floating else _truncated_quotient(x, y)
    whole = where(differs, whole - 1, whole)
    return where(t.equal(y, 0), x / y, whole) if floating else whole


def _truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    # The processor traps on x / 0, and on the lowest integer / -1.
    negates = t.equal(y, -1) & (y < 0)
    return where(negates, -x, apply("quotient", x, where(t.equal(y, 0) | negates, 1, y)))


def _sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def _log1mexp(x: Tensor) -> Tensor:
    far = apply("log1p", -apply("exp", x))
    return where(x < -math.log(2), far, apply("log", -apply("expm1", x)))


def _polygamma(order: Tensor, x: Tensor) -> Tensor:
    if order.value not in (0, 1):
        raise Unsupported("PolyGamma")
    return apply("trigamma" if order.value else "digamma", x)


def _x_log_y(x: Tensor, y: Tensor) -> Tensor:
    return where(t.equal(x, 0), 0, x * apply("log", y))


def _subtract(x: Tensor, y: Tensor) -> Tensor:
    if x.value == 1 and y.op == "sigmoid":
        return apply("sigmoid", -y.args[0])
    return x - y


_OWN_NAMES = (
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Log2",
    "Log10",
    "Tanh",
    "Sin",
    "Cos",
    "Erf",
    "Erfc",
    "Sqrt",
)
_C_NAMES = {
    **{name: name.lower() for name in ("Tan", "Sinh", "Cosh")},
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{"ArcTan2": "atan2", "Exp2": "exp2", "Gamma": "tgamma"},
}
_SCIPY_NAMES = """
    Erfcx Erfinv Erfcinv Owens_t GammaInc GammaIncC GammaIncInv GammaIncCInv BetaInc BetaIncInv
    J0 J1 Jv I0 I1 Iv Ive Kve Hyp2F1
""".split()  # noqa: SIM905

#: These take their arguments in the dtype of their result.
ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    **{name: _libm(c_name) for name, c_name in _C_NAMES.items()},
    **{name: _op(name.lower()) for name in _OWN_NAMES},
    **{name: _special(name.lower()) for name in _SCIPY_NAMES},
    **{f"pymc.distributions.dist_math.{name}": _special(name.lower()) for name in ("I0e", "I1e")},
    **{name: _rounding(name.lower()) for name in ("Floor", "Ceil", "Trunc")},
    **dict.fromkeys(["Identity", "Cast", "Real", "Conj"], lambda x: x),
    **dict.fromkeys(["Sgn", "Sign"], _sign),
    **dict.fromkeys(["Inv", "Reciprocal"], lambda x: 1 / x),
    **dict.fromkeys(["Sigmoid", "ScalarSigmoid"], _op("sigmoid")),
    **dict.fromkeys(["Softplus", "ScalarSoftplus"], _op("softplus")),
    "Add": _variadic("add", "bitwise_or"),
    "Mul": _variadic("multiply", "bitwise_and"),
    "Maximum": _variadic("maximum", "bitwise_or"),
    "Minimum": _variadic("minimum", "bitwise_and"),
    "AND": _variadic("bitwise_and", "bitwise_and"),
    "OR": _variadic("bitwise_or", "bitwise_or"),
    "XOR": operator.xor,
    "Invert": lambda x: x ^ -1,
    "Sub": _subtract,
    "TrueDiv": operator.truediv,
    "IntDiv": _floor_divide,
    "Mod": _modulo,
    "Pow": _power,
    "Neg": operator.neg,
    "Abs": abs,
    "Sqr": lambda x: x * x,
    "Clip": lambda x, low, high: where(x < low, low, where(x > high, high, x)),
    "RoundHalfToEven": _rounding("rint"),
    "RoundHalfAwayFromZero": lambda x: apply("libm", x, attr="round"),
    "Log1mexp": _log1mexp,
    "GammaLn": _op("log_gamma"),
    "Psi": _op("digamma"),
    "TriGamma": _op("trigamma"),
    "PolyGamma": _polygamma,
    "NdtriExp": _special("ndtri_exp"),
    "Chi2SF": lambda x, k: _special("chdtrc")(k, x),
    "XlogX": lambda x: _x_log_y(x, x),
    "XlogY0": _x_log_y,
    "BNComposite": lambda x, mean, deviation, gain, bias: (x - mean) / deviation * gain + bias,
    "Deg2Rad": lambda x: x * (math.pi / 180),
    "Rad2Deg": lambda x: x * (180 / math.pi),
    "ScalarSoftsign": lambda x: x / (1 + abs(x)),
}

#: These take their arguments in a dtype that holds them all.
TESTS: dict[str, Callable[..., Tensor]] = {
    "LT": operator.lt,
    "GT": operator.gt,
    "LE": operator.le,
    "GE": operator.ge,
    "EQ": t.equal,
    "NEQ": _op("not_equal"),
    "IsNan": t.is_nan,
    "IsInf": lambda x: t.equal(abs(t.cast(x, np.promote_types(x.dtype, "float32"))), math.inf),
}

NAMES = {*ARITHMETIC, *TESTS, "Switch", "Second"}


def translate(context: Context, node: Any, *values: Any) -> Tensor:
    name, dtype = context.library.operation(node), np.dtype(node.outputs[0].dtype)
    shape = _joint_shape(node, [value.shape for value in values])
    if name == "Second":
        result = as_tensor(values[1], dtype)
    elif name == "Switch":
        result = where(as_tensor(values[0], bool), *(as_tensor(x, dtype) for x in values[1:]))
    elif name in TESTS:
        common = reduce(np.promote_types, [x.dtype for x in values])
        result = TESTS[name](*(as_tensor(x, common) for x in values))
    else:
        args = [as_tensor(x, dtype) for x in values]
        if name in ("IntDiv", "Mod") and dtype.kind != "f":
            context.forbid(t.equal(args[1], 0), ZeroDivisionError("integer division by zero"))
        result = ARITHMETIC[name](*args)
    return t.broadcast(t.cast(result, dtype), shape)


def _joint_shape(node: Any, shapes: list[t.Shape]) -> t.Shape:
    """Only axes declared broadcastable may stretch: the gradient doesn't sum over the others."""
    if type(node.op).__name__ != "Elemwise":
        return np.broadcast_shapes(
            *shapes
        )  # a scalar operation, in the body of an elementwise loop
    joint = []
    for axis, sizes in enumerate(zip(*shapes)):
        fixed = {n for n, x in zip(sizes, node.inputs) if not x.type.broadcastable[axis]}
        if len(fixed) > 1:
            raise ValueError(f"the shapes {', '.join(map(str, shapes))} don't match in {node}")
        joint.append(fixed.pop() if fixed else 1)
    return tuple(joint)
