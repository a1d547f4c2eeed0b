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
