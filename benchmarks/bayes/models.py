"""PyMC models of the usual kinds, on simulated data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt


def radon_data():
    """919 homes in 85 counties, as in Gelman and Hill's radon study."""
    rng = np.random.default_rng(0)
    county, floor = rng.integers(85, size=919), rng.binomial(1, 0.2, 919).astype(float)
    return county, floor, rng.normal(1.5, 0.3, 85)[county] - 0.7 * floor + rng.normal(0, 0.7, 919)


def hierarchical(rng):
    county, floor, y = radon_data()
    mean, spread = pm.Normal("mean", 0, 10), pm.HalfNormal("spread", 1)
    level = pm.Deterministic("level", mean + spread * pm.Normal("z", shape=85))
    slope, noise = pm.Normal("slope", 0, 10), pm.HalfNormal("noise", 1)
    pm.Normal("y", level[county] + slope * floor, noise, observed=y)


def linear(rng):
    X = rng.normal(size=(1000, 10))
    y = X @ rng.normal(size=10) + rng.normal(size=1000)
    mean = pm.Normal("intercept", 0, 10) + X @ pm.Normal("slopes", 0, 10, shape=10)
    pm.Normal("y", mean, pm.HalfNormal("noise", 1), observed=y)


def logistic_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 30))
    return X, (X @ rng.normal(0, 0.3, 30) + rng.logistic(size=10_000) > 0).astype(float)


def logistic(rng):
    X, y = logistic_data()
    pm.Bernoulli("y", logit_p=X @ pm.Normal("slopes", shape=30), observed=y)


def minibatches(rng):
    X, y = pm.Minibatch(*logistic_data(), batch_size=100)
    pm.Bernoulli("y", logit_p=X @ pm.Normal("slopes", shape=30), observed=y, total_size=10_000)


def counts(rng):
    X = rng.normal(size=(2000, 4))
    y = rng.poisson(np.exp(1 + X @ [0.5, -0.3, 0, 0.2]) * rng.gamma(3, 1 / 3, 2000))
    rate = pt.exp(pm.Normal("intercept", 0, 5) + X @ pm.Normal("slopes", shape=4))
    pm.NegativeBinomial("y", mu=rate, alpha=pm.Exponential("alpha", 0.1), observed=y)


def mixture(rng):
    y = rng.normal(rng.choice([-4, 0, 5], 1000, p=[0.2, 0.5, 0.3]))
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", 0, 10, shape=3, transform=ordered, initval=[-2, 0, 2])
    weights = pm.Dirichlet("weights", np.ones(3))
    pm.NormalMixture("y", weights, means, pm.HalfNormal("scales", 2, shape=3), observed=y)


def survival(rng):
    X = rng.normal(size=(500, 3))
    times = np.exp(X @ [0.5, -0.5, 0]) * rng.weibull(1.5, 500)
    scale = pt.exp(X @ pm.Normal("slopes", shape=3))
    life = pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale)
    pm.Censored("y", life, lower=None, upper=2, observed=np.minimum(times, 2))


def covariance(rng):
    y = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 4))
    factor, *_ = pm.LKJCholeskyCov("factor", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mean", shape=4), chol=factor, observed=y)


def gaussian_process(rng):
    x = np.sort(rng.uniform(0, 10, 100))
    kernel = pm.HalfNormal("height", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1))
    y, noise = np.sin(x) + rng.normal(0, 0.3, 100), pm.HalfNormal("noise", 1)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=noise)


def volatility(rng):
    y = rng.normal(0, np.exp(np.cumsum(rng.normal(0, 0.1, 500))))
    walk = pm.GaussianRandomWalk("walk", sigma=0.1, init_dist=pm.Normal.dist(), shape=500)
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), sigma=pt.exp(walk), observed=y)


KINDS = [linear, logistic, counts, hierarchical, mixture, survival, covariance]
KINDS = {kind.__name__: kind for kind in [*KINDS, gaussian_process, volatility]}


def build(name):
    with pm.Model() as model:
        {**KINDS, "minibatches": minibatches}[name](np.random.default_rng(0))
    return model
