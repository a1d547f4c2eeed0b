"""`exp`, `log` and their relatives as plain arithmetic, which vectorises.

Each is within 4 units in the last place (`erf` and `erfc`: 5), and treats NaN and infinity
as C does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .. import tensor as t
from ..tensor import Tensor, apply, where

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2 = {
    "float32": (0.693359375, -2.1219444005469057e-4),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}
# The same for π, in three parts, of which two are short.
_PI = (3.1415926534682512, 1.21542009963449e-10, 1.6667485837041758e-19)


def fma(a: Any, b: Any, c: Any) -> Tensor:
    return apply("fma", a, b, c)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """With the constant term first. The even and odd parts of a long one run side by side."""
    if len(coefficients) > 8:
        even, odd = (polynomial(x * x, coefficients[first::2]) for first in range(2))
        return fma(odd, x, even)
    total = t.fill(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _bits(x: Tensor) -> Tensor:
    return apply("bitcast", x, dtype=f"int{8 * x.dtype.itemsize}")


def _reduce_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """An integer n and a small p, such that exp(x) = 2ⁿ (1 + p)."""
    high, low = _LN2[x.dtype.name]
    # Adding this much rounds to an integer, and leaves it in the lowest bits.
    large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, 1 / math.log(2), large)
    n = shifted - large
    r = fma(n, -low, fma(n, -high, x))
    degree = 7 if x.dtype == "float32" else 13
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return _bits(shifted) - int(x.dtype.type(large).view(f"i{x.dtype.itemsize}")), fma(
        r * r, series, r
    )


def _power_of_two(n: Tensor, dtype: np.dtype) -> Tensor:
    info = np.finfo(dtype)
    return apply("bitcast", (n + (info.maxexp - 1)) << info.nmant, dtype=dtype)


def _exp(x: Tensor) -> Tensor:
    limit = (np.finfo(x.dtype).maxexp + 64) * math.log(2)
    n, p = _reduce_exponent(t.clamp(x, -limit, limit))
    half = n >> 1  # 2ⁿ itself may be out of range
    scale = _power_of_two(half, x.dtype)
    return fma(p, scale, scale) * _power_of_two(n - half, x.dtype)


def _sigmoid(x: Tensor) -> Tensor:
    """Written so that the sigmoids of x and of -x share all but the last step."""
    lowest = (1 - np.finfo(x.dtype).maxexp) * math.log(2)  # where the power of two becomes 0
    size = abs(x.args[0] if x.op == "negative" else x)
    n, p = _reduce_exponent(apply("maximum", -size, lowest))
    small = fma(p, _power_of_two(n, x.dtype), _power_of_two(n, x.dtype))
    large = 1 / (1 + small)
    return where(x < 0, small * large, large)


def _moderate_expm1(x: Tensor) -> Tensor:
    n, p = _reduce_exponent(x)
    scale = _power_of_two(n, x.dtype)
    return fma(p, scale, scale - 1)


def _expm1(x: Tensor) -> Tensor:
    return where(x > 40, _exp(x), _moderate_expm1(t.clamp(x, -40, 40)))


def _tanh(x: Tensor) -> Tensor:
    grown = _moderate_expm1(apply("minimum", abs(x + x), 40))
    return apply("copysign", grown / (grown + 2), x)


def log(x: Tensor) -> Tensor:
    info = np.finfo(x.dtype)
    subnormal = x < info.tiny
    bits = _bits(where(subnormal, x * 2.0**64, x))
    # x = 2ⁿ m, with m between √½ and √2.
    n = (bits - int(x.dtype.type(math.sqrt(0.5)).view(bits.dtype))) >> info.nmant
    m = apply("bitcast", bits - (n << info.nmant), dtype=x.dtype)
    count = t.cast(t.cast(n, "int32"), x.dtype)
    count = where(subnormal, count - 64, count)
    s = (m - 1) / (m + 1)  # log m = 2 atanh s
    series = polynomial(s * s, [2 / k for k in range(3, 11 if x.dtype == "float32" else 23, 2)])
    high, low = _LN2[x.dtype.name]
    result = fma(count, high, fma(s, 2, fma(s * (s * s), series, count * low)))
    special = where(t.equal(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Tensor) -> Tensor:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + where(t.is_nan(correction), 0, correction)


def _softplus(x: Tensor) -> Tensor:
    small = _exp(-abs(x))
    s = small / (small * 0.5 + 1)  # log(1 + small) = 2 atanh(s / 2)
    odd = range(3, 17 if x.dtype == "float32" else 35, 2)
    series = polynomial(s * s, [1 / (k * 2 ** (k - 1)) for k in odd])
    return apply("maximum", x, 0) + fma(s * (s * s), series, s)


def or_libm(usual: Tensor, value: Tensor, name: str, *args: Tensor) -> Tensor:
    """`value` if the arguments are `usual`, and otherwise what C's function makes of them."""
    return Tensor("rare_libm", (usual, value, *args), (), value.dtype, name)


def _log_to_base(base: int, x: Tensor) -> Tensor:
    """C's function is exact at the powers of the base, so it decides near them."""
    value = log(x) / math.log(base)
    apart = abs(value - apply("rint", value)) > abs(value) * (8 * np.finfo(x.dtype).eps)
    return or_libm(apart, value, f"log{base}", x)


def sine_ratio(r: Tensor) -> Tensor:
    """sin r / r, up to π / 2."""
    odd = range(1, 15 if r.dtype == "float32" else 23, 2)
    return polynomial(r * r, [(-1) ** (k // 2) / math.factorial(k) for k in odd])


def _sine(name: str, x: Tensor) -> Tensor:
    """With x = (n + shift) π + r, both ``sin`` and ``cos`` are ± sin r."""
    shift, wide, large = -0.5 * (name == "cos"), t.cast(x, "float64"), 1.5 * 2.0**52
    shifted = fma(wide, 1 / math.pi, -shift) + large
    for part in _PI:
        wide = fma(shifted - large + shift, -part, wide)
    r = t.cast(wide, x.dtype)
    sine = r * sine_ratio(r)
    sign = t.cast(_bits(shifted), _bits(x).dtype) << (8 * x.dtype.itemsize - 1)
    return or_libm(abs(x) < 1e6, apply("bitcast", _bits(sine) ^ sign, dtype=x.dtype), name, x)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != "float32":  # it would need a logarithm with more digits than float64 has
        return apply("libm", x, y, attr="pow")
    value = t.cast(_exp(t.cast(y, "float64") * log(t.cast(x, "float64"))), x.dtype)
    return or_libm((x > 0) & (x < math.inf) & (abs(y) < math.inf), value, "pow", x, y)


@cache
def _erf_coefficients() -> list[float]:
    """Of the polynomial P with erf(x) = tanh(x P(x²)), fitted where float32 can tell."""
    x = np.linspace(0.01, 4, 400)
    erf = np.array([math.erf(value) for value in x])
    weights = x * (1 - erf * erf) / erf + 1e-6
    return np.polynomial.polynomial.polyfit(x * x, np.arctanh(erf) / x, 7, w=weights).tolist()


def _erf(x: Tensor) -> Tensor:
    if x.dtype != "float32":
        return apply("libm", x, attr="erf")
    near = t.clamp(x, -4, 4)
    return _tanh(near * polynomial(near * near, _erf_coefficients()))


@cache
def _erfc_coefficients() -> list[float]:
    """Of the P with erfc(x) = exp(-x²) P((x - 2) / (x + 2)) / (x + 2), until float32 underflows."""
    u = np.linspace(-1, 0.7, 400)
    x = 2 * (1 + u) / (1 - u)
    exact = np.array([math.erfc(value) for value in x]) * np.exp(x * x) * (x + 2)
    return np.polynomial.polynomial.polyfit(u, exact, 9, w=1 / exact).tolist()


def _erfc(x: Tensor) -> Tensor:
    """The libraries make this of the 1 + erf in a GELU."""
    if x.dtype != "float32":
        return apply("libm", x, attr="erfc")
    size = apply("minimum", abs(x), 11)
    square = t.cast(size, "float64") * t.cast(size, "float64")
    lost = t.cast(t.cast(size * size, "float64") - square, x.dtype)  # which exp would magnify
    ratio = polynomial((size - 2) / (size + 2), _erfc_coefficients()) / (size + 2)
    tail = _exp(-(size * size)) * fma(ratio, lost, ratio)
    return where(x < 0, 2 - tail, tail)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": log,
    "log1p": log1p,
    "log2": partial(_log_to_base, 2),
    "log10": partial(_log_to_base, 10),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sin": partial(_sine, "sin"),
    "cos": partial(_sine, "cos"),
    "power": _power,
    "erf": _erf,
    "erfc": _erfc,
}
