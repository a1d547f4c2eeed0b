"""The logarithm of the gamma function and its first two derivatives, as plain arithmetic.

Each is within 8 units in the last place. For a negative argument, digamma is the difference of two
terms, and the units are those of the larger one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache

import numpy as np

from .. import tensor as t
from ..tensor import Tensor, apply, where
from .elementary import fma, log, log1p, or_libm, polynomial, sine_ratio

_BERNOULLI = {  # those of even index
    2 * k: Fraction(number)
    for k, number in enumerate(
        ["1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6", "-3617/510", "43867/798"], 1
    )
}
_STIRLING = [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]
# The steps of the recurrence that bring any x to where so many terms of the series are exact.
_STEPS, _TERMS = {"float32": 4, "float64": 8}, {"float32": 4, "float64": 9}
_ROOT = Fraction("1.461632144968362341262659542325721328468")  # of digamma


def _long_log_gamma(x: Decimal) -> Decimal:
    """To 25 digits, but for an added constant."""
    far, recurrence = x + 30, math.prod((x + k for k in range(30)), start=Decimal(1))
    series = sum(c.numerator / far ** (2 * k + 1) / c.denominator for k, c in enumerate(_STIRLING))
    return (far - Decimal("0.5")) * far.ln() - far + series - recurrence.ln()


@cache
def _log_gamma_coefficients(count: int) -> list[float]:
    """Of the P with log Γ(x) = (x - 1) (x - 2) P((x - 2) / (x + 2)), for x from ½ to 8."""
    with localcontext(Context(prec=40)):  # a fit in float64 would spoil the last digits
        u = np.array(list(map(Decimal, 0.6 * np.polynomial.chebyshev.chebpts1(count))))
        x, at_one = 2 * (1 + u) / (1 - u), _long_log_gamma(Decimal(1))
        c = (np.array(list(map(_long_log_gamma, x))) - at_one) / ((x - 1) * (x - 2))
        for k in range(1, count):  # Newton's divided differences
            c[k:] = (c[k:] - c[k - 1]) / (u[k:] - u[k - 1])
        for k in reversed(range(count - 1)):  # his form, multiplied out
            c[k:-1] -= u[k] * c[k + 1 :]
    return list(map(float, c))


def _log_gamma(x: Tensor) -> Tensor:
    """Below ½ it is log Γ(x + 1) - log x, and from 8 on Stirling's series."""
    small, logarithm, inverse = x < 0.5, log(x), 1 / x
    below = where(small, x - 1, x - 2)
    fitted = _log_gamma_coefficients(16 if x.dtype == "float32" else 34)
    ratio = polynomial(below / (below + 4), fitted)
    near = fma(where(small, x, x - 1) * below, ratio, where(small, -logarithm, 0))
    series = polynomial(inverse * inverse, list(map(float, _STIRLING[: _TERMS[x.dtype.name]])))
    far = fma(x - 0.5, logarithm - 1, fma(series, inverse, math.log(2 * math.pi) / 2 - 0.5))
    value = where(x < 8, near, far)
    return or_libm((x >= 0) | t.is_nan(x), value, "lgamma", x)


def _pi_cotangent(x: Tensor) -> Tensor:
    """π cot πx, which the reflection of a negative x brings in."""
    fraction = x - apply("rint", x)
    complement = (0.5 - abs(fraction)) * math.pi
    return complement * sine_ratio(complement) / (fraction * sine_ratio(fraction * math.pi))


def _digamma(x: Tensor) -> Tensor:
    """As ψ(x) - ψ(root), in which x - root is a factor of every term, so that none cancel."""
    steps, root = _STEPS[x.dtype.name], float(_ROOT)
    y = where(x < 0, 1 - x, x)
    rounded = float(x.dtype.type(root))
    distance = y - rounded - float(_ROOT - Fraction(rounded))
    # With w = 1 / z, ψ(z) = log z - series(w). Dividing by w - w₀ takes out the same factor.
    series = [0, 0.5]
    for n in list(_BERNOULLI)[: _TERMS[x.dtype.name]]:
        series += [float(_BERNOULLI[n] / n), 0]
    bounded = apply("minimum", y, 1e18)  # beyond which only the logarithm changes
    w, w0 = 1 / (bounded + steps), 1 / (root + steps)
    quotient, _ = np.polynomial.polynomial.polydiv(series, [-w0, 1])
    total = w * polynomial(w, np.multiply(w0, quotient).tolist())
    for k in reversed(range(steps)):
        total = total + 1 / (root + k) / (bounded + k)
    value = fma(apply("minimum", distance, 1e18), total, log1p(distance * w0))
    reflected = where(t.equal(x, apply("rint", x)), math.nan, value - _pi_cotangent(x))
    return where(x < 0, reflected, value)


def _trigamma(x: Tensor) -> Tensor:
    steps, y = _STEPS[x.dtype.name], where(x < 0, 1 - x, x)
    w = 1 / (y + steps)
    series = polynomial(w * w, list(map(float, _BERNOULLI.values()))[: _TERMS[x.dtype.name]])
    value = fma(w * w, fma(w, series, 0.5), w)
    for k in reversed(range(steps)):
        value = fma(1 / (y + k), 1 / (y + k), value)
    cotangent = _pi_cotangent(x)
    return where(x < 0, fma(cotangent, cotangent, math.pi**2 - value), value)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "log_gamma": _log_gamma,
    "digamma": _digamma,
    "trigamma": _trigamma,
}
