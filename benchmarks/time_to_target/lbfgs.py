"""downhill's L-BFGS against SciPy's L-BFGS-B driving a PyTensor function.

SciPy's tolerances are off, so both run until they make no progress. It gets one BLAS thread or
all, whichever is faster. Both start in a new process; PyTensor's cache of compiled code is warm.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from ..harness import call, interpreter, make_parser, names_from, print_table


def peak(pt, points=200):
    """A curve fit: a peak on a decaying background, with five parameters."""
    t = np.linspace(0, 10, points)

    def curve(m, p, t):
        return p[0] * m.exp(-p[1] * t) + p[2] * m.exp(-(((t - p[3]) / p[4]) ** 2))

    y = curve(np, [80, 0.4, 30, 5, 0.7], t) + np.random.RandomState(0).randn(len(t))
    return np.array([50, 1, 10, 4, 1.0]), lambda p: ((curve(pt, p, t) - y) ** 2).mean()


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


def long_peak(pt):
    return peak(pt, 100_000)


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


PROBLEMS = {
    problem.__name__: problem
    for problem in (peak, rosenbrock, logistic, long_peak, wide_logistic, smoothing)
}


def measure(name: str, solver: str) -> dict:
    import pytensor
    import pytensor.tensor as pt
    import scipy.optimize
    from threadpoolctl import threadpool_limits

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
        optimizer = downhill.LBFGS(loss_of(x), progress=False)

        def solve() -> float:
            x.set_value(start)
            return optimizer.minimize()[1]["loss"]

    lowest = float(solve())
    first, again = perf_counter() - began, []
    for threads in (1, None):
        with threadpool_limits(threads):
            for _ in range(5):
                began = perf_counter()
                solve()
                again.append(perf_counter() - began)
    return {"loss": lowest, "first": first, "again": min(again)}


def main() -> None:
    parser = make_parser(__doc__, ["pytensor"])
    parser.add_argument("--only", type=names_from(PROBLEMS), default=list(PROBLEMS))
    args = parser.parse_args()
    python = interpreter(args, "pytensor")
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
