"""Least-squares problems from Moré, Garbow and Hillstrom (1981), "Testing Unconstrained
Optimization Software".

Each is a function of a vector and of NumPy or a graph library's tensor module. It returns a list
of residuals or arrays of them.
"""

from typing import Callable, NamedTuple

import numpy as np


class Problem(NamedTuple):
    residuals: Callable
    start: np.ndarray
    minima: tuple  # the published values of the loss, local minima included

    def loss(self, x, m=np):
        return sum((r * r).sum() for r in self.residuals(x, m))

    def loss_and_gradient(self, x):
        """By complex steps, which are exact to rounding."""
        with np.errstate(all="ignore"):
            values = [self.loss(x + step) for step in 1e-100j * np.eye(len(x))]
            return float(self.loss(x)), np.imag(values) * 1e100

    def solved(self, loss):
        return any(loss < 1e-12 if not low else abs(loss / low - 1) < 1e-5 for low in self.minima)


PROBLEMS = {}


def problem(start, *minima):
    def register(residuals):
        PROBLEMS[residuals.__name__] = Problem(residuals, np.array(start, float), minima)

    return register


def upto(count):
    return np.arange(1.0, count + 1)


def numbers(text):
    return np.array(text.split(), float)


@problem([-1.2, 1], 0)
def rosenbrock(x, m):
    return [10 * (x[1] - x[0] ** 2), 1 - x[0]]


@problem([0.5, -2], 0, 48.9842537)
def freudenstein_roth(x, m):
    a, b = x[0], x[1]
    return [-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b]


@problem([0, 1], 0)
def powell_badly_scaled(x, m):
    return [1e4 * x[0] * x[1] - 1, m.exp(-x[0]) + m.exp(-x[1]) - 1.0001]


@problem([1, 1], 0)
def brown_badly_scaled(x, m):
    return [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]


@problem([1, 1], 0)
def beale(x, m):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x, m):
    i = upto(10)
    return [m.exp(x[0] * i) + m.exp(x[1] * i) - 2 - 2 * i]


@problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x, m):
    y = numbers(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
    u = upto(15)
    return [x[0] + (x[1] * (16 - u) + x[2] * np.minimum(u, 16 - u)) ** -1 * u - y]


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x, m):
    half = numbers(".0009 .0044 .0175 .0540 .1295 .2420 .3521")
    y = np.hstack([half, 0.3989, half[::-1]])
    return [x[0] * m.exp(-x[1] * (x[2] - (8 - upto(15)) / 2) ** 2 / 2) - y]


@problem([0.02, 4000, 250], 87.9458)
def meyer(x, m):
    y = numbers(
        "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    )
    return [x[0] * m.exp(x[1] / (x[2] + 45 + 5 * upto(16))) - y]


@problem([5, 2.5, 0.15], 0)
def gulf(x, m):
    t = upto(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return [m.exp(-(((x[1] - y) ** 2) ** (x[2] / 2)) / x[0]) - t]


@problem([0, 10, 20], 0)
def box(x, m):
    t = upto(10) / 10
    return [m.exp(-x[0] * t) - m.exp(-x[1] * t) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


@problem([3, -1, 0, 1], 0)
def powell_singular(x, m):
    a, b, c, d = (x[i] for i in range(4))
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@problem([-3, -1, -3, -1], 0)
def wood(x, m):
    a, b, c, d = (x[i] for i in range(4))
    pairs = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return [*pairs, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x, m):
    y = numbers(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = numbers("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return [x[0] * (x[1] * u + u**2) / (x[2] * u + x[3] + u**2) - y]


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x, m):
    t = upto(20) / 5
    return [(x[0] + x[1] * t - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne(x, m):
    y = numbers(
        ".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580 "
        ".558 .538 .522 .506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"
    )
    t = 10 * (upto(33) - 1)
    return [x[0] + x[1] * m.exp(-x[3] * t) + x[2] * m.exp(-x[4] * t) - y]


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs(x, m):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * m.exp(-x[0] * t) - x[3] * m.exp(-x[1] * t) + x[5] * m.exp(-x[4] * t) - y]


@problem(np.zeros(9), 1.39976e-6)
def watson(x, m):
    t, j = upto(29)[:, None] / 29, np.arange(9)
    return [m.dot(j * t ** (j - 1), x) - m.dot(t**j, x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1]


@problem(upto(10), 7.08765e-5)
def penalty_1(x, m):
    return [1e-5**0.5 * (x - 1), (x * x).sum() - 0.25]


@problem(np.full(4, 0.5), 9.37629e-6)
def penalty_2(x, m):
    e, i, a = m.exp(x / 10), upto(4), 1e-5**0.5
    y = np.exp(i[1:] / 10) + np.exp(i[:-1] / 10)
    last = (x * x * (5 - i)).sum() - 1
    return [x[0] - 0.2, a * (e[1:] + e[:-1] - y), a * (e[1:] - np.exp(-0.1)), last]


@problem(1 - upto(10) / 10, 0)
def variably_dimensioned(x, m):
    total = ((x - 1) * upto(10)).sum()
    return [x - 1, total, total**2]


@problem(np.full(10, 0.1), 0, 2.79506e-5)
def trigonometric(x, m):
    return [10 - m.cos(x).sum() + (1 - m.cos(x)) * upto(10) - m.sin(x)]


@problem([-1, 0, 0], 0)
def helical_valley(x, m):
    turns = m.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return [10 * (x[2] - 10 * turns), 10 * (m.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x, m):
    y = numbers(
        """1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602
        .626 .651 .724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .5 .423 .395 .375 .372 .391
        .396 .405 .428 .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559 .597 .625
        .739 .71 .729 .72 .636 .581 .428 .292 .162 .098 .054"""
    )
    t = np.arange(65) / 10
    peaks = sum(x[i] * m.exp(-((x[i + 7] - t) ** 2) * x[i + 4]) for i in (1, 2, 3))
    return [x[0] * m.exp(-x[4] * t) + peaks - y]


@problem([-1.2, 1] * 5, 0)
def extended_rosenbrock(x, m):
    return [10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]]


@problem([3, -1, 0, 1] * 3, 0)
def extended_powell(x, m):
    a, b, c, d = (x[i::4] for i in range(4))
    return [a + 10 * b, (c - d) * 5**0.5, (b - 2 * c) ** 2, (a - d) ** 2 * 10**0.5]


@problem(np.full(10, 0.5), 0, 1)
def brown_almost_linear(x, m):
    return [x[:-1] + x.sum() - 11, x.prod() - 1]


GRID = upto(10) / 11
BELOW, ABOVE = np.eye(10, k=-1), np.eye(10, k=1)


@problem(GRID * (GRID - 1), 0)
def discrete_boundary_value(x, m):
    return [2 * x - m.dot(BELOW + ABOVE, x) + (x + GRID + 1) ** 3 / 242]


@problem(GRID * (GRID - 1), 0)
def discrete_integral_equation(x, m):
    kernel = np.minimum.outer(GRID, GRID) * (1 - np.maximum.outer(GRID, GRID))
    return [x + m.dot(kernel / 22, (x + GRID + 1) ** 3)]


@problem(np.full(10, -1), 0)
def broyden_tridiagonal(x, m):
    return [(3 - 2 * x) * x - m.dot(BELOW + 2 * ABOVE, x) + 1]


@problem(np.full(10, -1), 0)
def broyden_banded(x, m):
    band = sum(np.eye(10, k=k) for k in (-5, -4, -3, -2, -1, 1))
    return [x * (2 + 5 * x**2) + 1 - m.dot(band, x * (1 + x))]


@problem(np.ones(5), 5)
def linear_full_rank(x, m):
    return [m.dot(np.eye(10, 5) - 0.2, x) - 1]


@problem(np.ones(5), 90 / 42)
def linear_rank_1(x, m):
    return [m.dot(np.outer(upto(10), upto(5)), x) - 1]


@problem(np.ones(5), 124 / 34)
def linear_rank_1_with_zeros(x, m):
    return [m.dot(np.outer([*range(9), 0], [0.0, 2, 3, 4, 0]), x) - 1]


@problem(upto(8) / 9, 3.51687e-3)
def chebyquad(x, m):
    polynomials = [1, 2 * x - 1]
    for _ in range(7):
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    integrals = [0 if i % 2 else -1 / (i * i - 1) for i in range(1, 9)]
    return [p.sum() / 8 - integral for p, integral in zip(polynomials[1:], integrals)]
