"""The full-batch solvers against SciPy's.

- Small and long curve fits, repeated, against least_squares and L-BFGS-B on NumPy functions.
- A lasso and a quantile regression, against scikit-learn.
- Other losses, against L-BFGS-B on a PyTensor function whose compiled code is cached. Its
  tolerances are off, so both run until they make no progress.
- Moré, Garbow and Hillstrom's problems from far starts, against least_squares.

SciPy gets one BLAS thread or all, whichever is faster.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from time import perf_counter
from timeit import repeat

import numpy as np

from .harness import call, interpreter, make_parser, names_from, print_table

START = np.array([50, 1, 10, 4, 1.0])


def curve(m, p, t):
    """A peak on a decaying background."""
    return p[0] * m.exp(-p[1] * t) + p[2] * m.exp(-(((t - p[3]) / p[4]) ** 2))


def peak_data(points: int) -> tuple[np.ndarray, np.ndarray]:
    t = np.linspace(0, 10, points)
    return t, curve(np, [80, 0.4, 30, 5, 0.7], t) + np.random.RandomState(0).randn(points)


def rosenbrock(pt):
    start = np.tile([-1.2, 1], 50)
    return start, lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def logistic(pt):
    """The MAP estimate of a logistic regression on scikit-learn's breast cancer data."""
    from sklearn.datasets import load_breast_cancer

    return _logistic(pt, *load_breast_cancer(return_X_y=True))


def _logistic(pt, x, y):
    signed = (x - x.mean(0)) / x.std(0) * (1 - 2 * y[:, None])
    return np.zeros(x.shape[1]), lambda w: pt.softplus(pt.dot(signed, w)).sum() + (w * w).sum() / 20


def wide_logistic(pt):
    """The same estimate from 20,000 made-up rows of 300 correlated features."""
    rng = np.random.RandomState(0)
    x = rng.randn(20_000, 300) + rng.randn(20_000, 1)
    return _logistic(pt, x, x @ rng.randn(300) + 10 * rng.randn(len(x)) > 0)


def smoothing(pt):
    """Denoising a 200 by 200 image, with a smoothed total variation."""
    noisy = np.add.outer(*[np.arange(200) > 90] * 2) + 0.3 * np.random.RandomState(0).randn(
        200, 200
    )

    def loss(flat):
        x = flat.reshape(noisy.shape)
        steps = x[1:] - x[:-1], x[:, 1:] - x[:, :-1]
        return ((x - noisy) ** 2).sum() + sum(pt.sqrt(d * d + 0.01).sum() for d in steps) / 2

    return noisy.ravel(), loss


PROBLEMS = {p.__name__: p for p in (rosenbrock, logistic, wide_logistic, smoothing)}


def measure(name: str, solver: str) -> dict:
    import pytensor
    import pytensor.tensor as pt
    import scipy.optimize

    import downhill

    start, loss_of = PROBLEMS[name](pt)
    began = perf_counter()
    if solver == "scipy":
        x = pt.dvector()
        loss = loss_of(x)
        function = pytensor.function([x], [loss, pytensor.grad(loss, x)], trust_input=True)

        def solve() -> float:
            options = {"ftol": 0, "gtol": 0}
            return scipy.optimize.minimize(
                function, start, jac=True, method="L-BFGS-B", options=options
            ).fun
    else:
        x = pytensor.shared(start)
        optimizer = downhill.Auto(loss_of(x), progress=False)

        def solve() -> float:
            x.set_value(start)
            return optimizer.minimize()[1]["loss"]

    lowest = float(solve())
    return {"loss": lowest, "first": perf_counter() - began, "again": fastest(solve, 5)}


def fastest(function, repeats: int) -> float:
    from threadpoolctl import threadpool_limits

    times = []
    for threads in (1, None):
        with threadpool_limits(threads):
            times += repeat(function, number=1, repeat=repeats)
    return min(times)


def refits(points: int) -> list[float]:
    """Seconds for a curve fit: on one optimizer, by `minimize`, and by SciPy's two solvers."""
    import pytensor
    import pytensor.tensor as pt
    from scipy import optimize

    import downhill

    t, y = peak_data(points)
    p, inputs = pytensor.shared(START.copy()), [pt.dvector(), pt.dvector()]
    loss = ((curve(pt, p, inputs[0]) - inputs[1]) ** 2).sum()
    optimizer = downhill.Auto(loss, progress=False)

    def residuals(p):
        return curve(np, p, t) - y

    def ours(fit):
        p.set_value(START)
        return fit()[1]["loss"]

    fits = [
        lambda: ours(lambda: optimizer.minimize([t, y])),
        lambda: ours(lambda: downhill.minimize(loss, [t, y], progress=False)),
        lambda: 2 * optimize.least_squares(residuals, START).cost,
        lambda: (
            optimize.minimize(lambda p: (residuals(p) ** 2).sum(), START, method="L-BFGS-B").fun
        ),
    ]
    losses = [fit() for fit in fits]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)
    return [fastest(fit, 100 if points < 10_000 else 3) for fit in fits]


def kinked(name: str) -> list[float]:
    """Seconds for our first fit, for a later one and for scikit-learn's, to the same minimum."""
    import pytensor
    import pytensor.tensor as pt
    from sklearn import linear_model

    import downhill

    rng = np.random.RandomState(0)
    rows, columns = (300, 2000) if name == "lasso" else (5000, 20)
    x = rng.randn(rows, columns) + rng.randn(rows, 1)
    y = x[:, :10] @ rng.randn(10) + rng.standard_t(3, rows)
    w = pytensor.shared(np.zeros(columns))
    errors = y - pt.dot(x, w)
    if name == "lasso":
        loss = (errors**2).mean() / 2 + 0.2 * abs(w).sum()
        peer = linear_model.Lasso(0.2, fit_intercept=False, tol=1e-10, max_iter=10**5)
    else:
        loss = pt.maximum(0.9 * errors, -0.1 * errors).mean()
        peer = linear_model.QuantileRegressor(quantile=0.9, alpha=0, fit_intercept=False)

    def ours() -> None:
        w.set_value(np.zeros(columns))
        downhill.minimize(loss, progress=False)

    times = [
        *repeat(ours, number=1, repeat=1),
        fastest(ours, 3),
        fastest(lambda: peer.fit(x, y), 2),
    ]
    np.testing.assert_allclose(w.get_value(), peer.coef_, atol=1e-6)
    return times


def far_starts(solver: str) -> list[int]:
    """How many are solved from 1, 10 and 100 times the standard start."""
    import pytensor
    import pytensor.tensor as pt
    from scipy import optimize

    import downhill
    from tests.solvers.mgh import PROBLEMS

    def solve(problem, x, loss, start) -> float:
        if solver in ("trf", "minpack"):
            return (
                2
                * optimize.least_squares(
                    lambda x: np.hstack(problem.residuals(x, np)),
                    start,
                    method="trf" if solver == "trf" else "lm",
                    max_nfev=20_000,
                    **dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15),
                ).cost
            )
        x.set_value(start)
        return downhill.minimize(loss, algo=solver, max_updates=20_000, progress=False)[1]["loss"]

    warnings.simplefilter("ignore", RuntimeWarning)
    solved = {1: 0, 10: 0, 100: 0}
    for problem in PROBLEMS.values():
        x = pytensor.shared(problem.start)
        loss = problem.loss(x, pt)
        for far in solved:
            start = far * problem.start + (far if far > 1 and not problem.start.any() else 0)
            with suppress(FloatingPointError, ValueError):  # the start may overflow
                solved[far] += problem.solved(solve(problem, x, loss, start))
    return list(solved.values())


def main() -> None:
    parser = make_parser(__doc__, ["pytensor"])
    parser.add_argument("--only", type=names_from(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--far", action="store_true", help="count far starts, and time nothing")
    args = parser.parse_args()
    python = interpreter(args, "pytensor")
    if args.far:
        solvers = ("lm", "newton", "lbfgs", "trf", "minpack")
        counts = [[solver, *map(str, call(python, far_starts, solver))] for solver in solvers]
        return print_table([["solver", "1", "10", "100"], *counts])
    rows = [["points", "one optimizer, ms", "minimize", "least_squares", "L-BFGS-B"]]
    for points in (200, 100_000):
        rows.append([str(points), *(f"{1e3 * x:.2f}" for x in call(python, refits, points))])
    print_table(rows)
    rows = [["kinks", "with compiling, ms", "compiled", "scikit-learn"]]
    for name in ("lasso", "quantiles"):
        rows.append([name, *(f"{1e3 * x:.0f}" for x in call(python, kinked, name))])
    print_table(rows)
    rows = [["problem", "solver", "loss", "with compiling, s", "compiled, ms"]]
    for name in args.only:
        call(python, measure, name, "scipy")  # fills the cache
        for solver in ("scipy", "downhill"):
            found = call(python, measure, name, solver)
            figures = f"{found['loss']:.8g} {found['first']:.2f} {1e3 * found['again']:.2f}"
            rows.append([name, solver, *figures.split()])
    print_table(rows)


if __name__ == "__main__":
    main()
