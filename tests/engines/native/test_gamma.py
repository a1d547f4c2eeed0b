"""The logarithm of the gamma function and its derivatives, against SciPy."""

import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from running import aim_at, natively, variable_for
from scipy import special
from support import T, lib

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])
EXACT = [special.gammaln, special.psi, partial(special.polygamma, 1)]


def with_two_derivatives(values):
    x = variable_for(values)
    slope = lib.grad(T.gammaln(x).sum(), x)
    return natively([x], [T.gammaln(x), slope, lib.grad(slope.sum(), x)], [values])


def units(found, exact, scale):
    return (abs(found - exact) / np.spacing(abs(scale).astype(found.dtype))).max()


@pytest.mark.parametrize("target", ["host", "generic"])
def test_positive_arguments(dtype, target, monkeypatch):
    aim_at(monkeypatch, target)
    rng, largest = np.random.RandomState(0), np.log(np.finfo(dtype).max)
    root = 1.4616321449683623 + np.outer([-1, 1], np.logspace(-16, -1, 99)).ravel()
    spread = np.exp(rng.uniform(-0.49, 0.93, 3000) * largest)
    values = np.r_[rng.uniform(0, 12, 9000), spread, root, 0.5, 8].astype(dtype)
    x = values.astype(float)
    exact = [function(x) for function in EXACT]
    # SciPy loses the digits of log Γ near its zeros, so there they come from the integral of ψ.
    for zero in (1, 2):
        near, (nodes, weights) = abs(x - zero) < 0.3, special.roots_sh_legendre(9)
        distance = x[near] - zero
        exact[0][near] = distance * (special.psi(zero + np.outer(distance, nodes)) @ weights)
    for ours, theirs in zip(with_two_derivatives(values), exact):
        assert units(ours, theirs, theirs) <= (8 if dtype == "float32" else 16)  # with SciPy's


def test_next_to_the_zeros(dtype):
    steps = np.outer([-1, 1], np.finfo(dtype).eps * 2.0 ** np.arange(1, 9)).ravel()
    for zero in (1, 2):
        taylor = [special.polygamma(k, zero) / special.factorial(k + 1) for k in (2, 1, 0)]
        exact = steps * np.polyval(taylor, steps)
        assert units(with_two_derivatives((zero + steps).astype(dtype))[0], exact, exact) <= 8


def test_negative_arguments(dtype):
    rng = np.random.RandomState(0)
    poles = rng.randint(0, 9, 999) + rng.choice([-1, 1], 999) * 10 ** rng.uniform(-14, -1, 999)
    values = -abs(np.r_[rng.uniform(0, 40, 3000), poles]).astype(dtype)
    values = values[values % 1 != 0]
    x = values.astype(float)
    exact = [function(x) for function in EXACT]
    # SciPy loses the digits of ψ next to a pole, which the recurrence doesn't.
    exact[1] = np.array([special.psi(v + 50) - math.fsum(1 / (v + np.arange(50))) for v in x])
    for ours, theirs in zip(with_two_derivatives(values), exact):
        assert units(ours, theirs, abs(theirs) + 4) <= 16


def test_poles_and_extremes(dtype):
    tiny = np.finfo(dtype).tiny
    values = np.array([0, -0.0, 1, 2, -1, -6, -1e30, tiny / 64, tiny, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        exact = [function(values.astype(float)).astype(dtype) for function in EXACT]
    exact[0][7] = -math.log(values[7])  # SciPy overflows on its way there
    exact[1][:2] = -np.inf, np.inf  # old versions of SciPy give every pole one sign
    exact[1][4:7] = np.nan
    for ours, theirs in zip(with_two_derivatives(values), exact):
        assert_allclose(ours, theirs, rtol=8 * np.finfo(dtype).eps)
