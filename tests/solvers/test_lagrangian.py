"""Equalities, inequalities and projections under the full-batch solvers."""

import numpy as np
import pytest
from hock import PROBLEMS
from numpy.testing import assert_allclose
from scipy import optimize
from support import T, bowl, regression, shared, train

from downhill import constraints


@pytest.mark.parametrize("algo", ["lbfgs", "newton"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_published_problems(name, algo):
    function, start, minimum, bounds = PROBLEMS[name]
    x = shared(start, "x")
    loss, equalities, inequalities = function(x, T)
    result = train(
        loss,
        algo=algo,
        equalities=equalities,
        inequalities=inequalities,
        bounds=bounds and {x: bounds},
    )
    loss, equalities, inequalities = function(x.get_value(), np)
    assert result.stop_reason == "converged"
    assert loss == pytest.approx(minimum, rel=1e-7, abs=1e-9)
    assert result[1]["loss"] == pytest.approx(loss)
    assert max(map(abs, equalities), default=0) < 1e-7
    assert min(inequalities, default=0) > -1e-9 * max(1, abs(x.get_value()).max() ** 2)


@pytest.mark.parametrize("algo", ["lbfgs", "newton", "lm"])
def test_a_regression_on_the_simplex_matches_slsqp(algo, engine):
    w, loss, (X, _) = regression()
    y = X @ [0.7, 0.5, -0.4]
    expected = optimize.minimize(
        lambda w: ((X @ w - y) ** 2).mean(),
        np.ones(3) / 3,
        method="SLSQP",
        bounds=[(0, None)] * 3,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-15,
    )
    train(loss, [X, y], algo=algo, constraints={w: constraints.simplex()}, **engine)
    assert_allclose(w.get_value(), expected.x, atol=1e-7)


def test_a_unit_vector_finds_the_lowest_eigenvalue():
    A = np.cov(np.random.RandomState(0).randn(5, 9))
    w = shared(np.ones(5))
    result = train(T.dot(w, T.dot(A, w)), algo="lbfgs", constraints={w: constraints.unit_norm()})
    assert result[1]["loss"] == pytest.approx(np.linalg.eigvalsh(A)[0], rel=1e-8)


@pytest.mark.parametrize("algo", ["lbfgs", "newton", "lm"])
def test_constraints_that_disagree_are_reported_with_the_violation(algo):
    w, loss = bowl([5.0, 1.0])
    with pytest.warns(RuntimeWarning, match=r"inequality \d is violated by 0\.\d"):
        result = train(loss, algo=algo, inequalities=[w[0] - 2, 1 - w[0]])
    assert result.stop_reason == "infeasible"


def test_a_rule_refuses_equalities():
    w, loss = bowl()
    with pytest.raises(ValueError, match="need a full-batch solver"):
        train(loss, algo="adam", equalities=[w.sum() - 1])
