"""The numerical method, on NumPy functions."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from mgh import PROBLEMS
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from downhill.solvers.inverse_hessian import InverseHessian
from downhill.solvers.lbfgs import Descent
from downhill.solvers.solver import Box, Point

seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, SciPy's tiny BLAS calls spend minutes waiting for each other's threads."""
    with threadpool_limits(1):
        yield


def descend(function, start, box=None):
    def evaluate(x):
        return Point(x, *function(x), [])

    size = len(start)
    storage = np.zeros(Descent.length(size, 20))
    descent = Descent(storage, size, 20, evaluate, box, np.finfo(float).eps)
    with np.errstate(all="ignore"):
        descent.start_at(start)
        for _ in range(5000):
            descent.iterate()
            if descent.stuck:
                return descent.point
    raise AssertionError("no convergence")


def scipy_loss(function, start, bounds=None):
    options = {"ftol": 0, "gtol": 0, "maxfun": 2000}
    return scipy.optimize.minimize(
        function, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).fun


@given(seeds, st.integers(1, 4), st.integers(1, 9))
def test_direction_is_that_of_bfgs_on_the_latest_pairs(seed, memory, count):
    rng = np.random.RandomState(seed)
    root, shape, gradient = rng.randn(5, 5), rng.uniform(0.5, 2, 5), rng.randn(5)
    pairs = [(s, s + root @ root.T @ s) for s in rng.randn(count, 5)]
    curvature = InverseHessian(np.zeros(InverseHessian.length(5, memory)), 5, memory)
    curvature.forget(shape)
    for s, y in pairs:
        curvature.add(s, y)
        curvature.add(s, -y)  # negative curvature is left out
    inverse = np.diag(shape) * (s @ y) / (y @ (shape * y))
    for s, y in pairs[-memory:]:
        v = np.eye(5) - np.outer(y, s) / (s @ y)
        inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
    assert_allclose(curvature.direction(gradient), -inverse @ gradient, atol=1e-10)


@pytest.mark.parametrize("name", PROBLEMS)
def test_reaches_the_published_minimum(name):
    problem = PROBLEMS[name]
    assert problem.solved(descend(problem.loss_and_gradient, problem.start).loss)


def test_solves_more_than_scipy_with_parameters_in_arbitrary_units():
    rng = np.random.RandomState(0)
    ours = theirs = 0
    for problem in (p for p in PROBLEMS.values() if len(p.start) <= 3):
        units = 10 ** rng.uniform(-5, 5, len(problem.start))

        def function(x, problem=problem, units=units):
            loss, gradient = problem.loss_and_gradient(x * units)
            return loss, gradient * units

        ours += problem.solved(descend(function, problem.start / units).loss)
        theirs += problem.solved(scipy_loss(function, problem.start / units))
    assert ours > theirs > 0


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**-40, 2.0**600])
@pytest.mark.parametrize("name", ["bard", "jennrich_sampson"])
def test_the_scale_of_the_loss_changes_no_bit(name, scale):
    function, start = PROBLEMS[name].loss_and_gradient, PROBLEMS[name].start
    scaled = descend(lambda x: [scale * part for part in function(x)], start)
    assert_array_equal(scaled.x, descend(function, start).x)


@pytest.mark.parametrize("start", [[1e-30, 5], [1e-9, 1e-9], [1e6, -1e-6]])
def test_a_start_of_the_wrong_size_is_no_obstacle(start):
    point = descend(lambda x: (((x - 2) ** 2).sum(), 2 * (x - 2)), np.array(start))
    assert_allclose(point.x, 2)


def test_a_large_constant_in_the_loss_is_no_obstacle():
    def function(x):
        loss, gradient = PROBLEMS["rosenbrock"].loss_and_gradient(x)
        return loss + 1e10, gradient

    assert_allclose(descend(function, np.array([-1.2, 1])).x, 1, atol=1e-4)


@given(seeds)
def test_bounded_least_squares(seed):
    rng = np.random.RandomState(seed)
    a, b = rng.randn(30, 12) * 10 ** rng.uniform(-1, 1, 12), 5 * rng.randn(30)
    box = Box(rng.choice([-np.inf, -0.3, 0], 12), rng.choice([np.inf, 0.3], 12))
    point = descend(lambda x: (((a @ x - b) ** 2).sum(), 2 * (a @ x - b) @ a), rng.randn(12), box)
    assert_allclose(point.x, scipy.optimize.lsq_linear(a, b, box, "bvls").x, atol=1e-6)


@pytest.mark.parametrize("name", ["rosenbrock", "wood", "meyer", "kowalik_osborne", "box"])
def test_is_as_good_as_scipy_when_a_bound_cuts_off_the_minimum(name):
    function, start = PROBLEMS[name].loss_and_gradient, PROBLEMS[name].start
    best = descend(function, start).x
    box = Box(np.full(len(start), -np.inf), np.full(len(start), np.inf))
    box[int(best[0] > start[0])][0] = (best[0] + start[0]) / 2
    theirs = scipy_loss(function, start, list(zip(*box)))
    assert descend(function, start, box).loss <= theirs * (1 + 1e-9)


def test_few_evaluations_are_spent_at_the_minimum():
    rng = np.random.RandomState(0)
    a, b, losses = rng.randn(3000, 20), rng.randn(3000), []

    def function(x):
        residuals = a @ x - b
        losses.append(np.cumsum(residuals**2)[-1])  # a plain sum, with its rounding noise
        return losses[-1], 2 * residuals @ a

    descend(function, np.ones(20))
    arrival = np.argmax(np.array(losses) < min(losses) * (1 + 1e-13))
    assert len(losses) - arrival <= 50


@pytest.mark.parametrize("stiffness", [1e4, 1e18, 1e30])
def test_a_penalty_wall_just_ahead_is_reached(stiffness):
    def function(x):
        beyond = np.maximum(x - 1.01, 0)
        return ((x - 3) ** 2 + stiffness * beyond**2).sum(), 2 * (x - 3 + stiffness * beyond)

    assert_allclose(descend(function, np.ones(1)).x, (3 + 1.01 * stiffness) / (1 + stiffness))


@given(seeds, st.sampled_from(["kowalik_osborne", "biggs", "meyer"]))
def test_rounding_noise_cannot_keep_a_run_going(seed, name):
    problem = PROBLEMS[name]
    start = problem.start * (1 + 1e-13 * np.random.RandomState(seed).randn(len(problem.start)))
    assert problem.solved(descend(problem.loss_and_gradient, start).loss)
