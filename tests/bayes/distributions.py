"""Each of PyMC's distributions, with parameters that are unknowns of a model, or else constants."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms

NEIGHBOURS = np.array([[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]])
_known = []


def _unknown(value, make):
    """A new variable of the model that starts at `value`; or `value`, while data is being drawn."""
    if _known:
        return pt.as_tensor(np.asarray(value, float))
    return make(f"p{len(pm.modelcontext(None).free_RVs)}", np.asarray(value, float))


def real(value=0.3):
    return _unknown(value, lambda name, x: pm.Normal(name, x))


def positive(value=1.5):
    return _unknown(value, lambda name, x: pm.LogNormal(name, np.log(x), initval=x))


def share(value=0.4):
    return _unknown(value, lambda name, x: pm.Beta(name, 9 * x, 9 * (1 - x)))


def weights(count=3):
    return _unknown(np.ones(count) / count, lambda name, x: pm.Dirichlet(name, 9 * x))


def cuts():
    order = {"transform": transforms.ordered}
    return _unknown([-1, 0, 1], lambda name, x: pm.Normal(name, x, initval=x, **order))


def covariance(size=3):
    factor = real(np.linspace(-1, 1, size * size).reshape(size, size) ** 3)
    return factor @ factor.T + positive() * pt.eye(size)


def vector():
    return real([0.1, -0.2, 0.3])


def first():
    return pm.Normal.dist(0, 1)


CONTINUOUS = {
    "AsymmetricLaplace": lambda: {"kappa": positive(), "mu": real(), "b": positive()},
    "Beta": lambda: {"alpha": positive(), "beta": positive()},
    "Beta mu": lambda: {"mu": share(), "nu": positive(9)},
    "Cauchy": lambda: {"alpha": real(), "beta": positive()},
    "ChiSquared": lambda: {"nu": positive(3)},
    "ExGaussian": lambda: {"mu": real(), "sigma": positive(), "nu": positive()},
    "Exponential": lambda: {"lam": positive()},
    "Gamma": lambda: {"alpha": positive(), "beta": positive()},
    "Gamma mu": lambda: {"mu": positive(), "sigma": positive()},
    "Gumbel": lambda: {"mu": real(), "beta": positive()},
    "HalfCauchy": lambda: {"beta": positive()},
    "HalfNormal": lambda: {"sigma": positive()},
    "HalfStudentT": lambda: {"nu": positive(4), "sigma": positive()},
    "Interpolated": lambda: {"x_points": np.arange(4.0), "pdf_points": np.array([1, 3, 4, 1.0])},
    "InverseGamma": lambda: {"alpha": positive(3), "beta": positive()},
    "Kumaraswamy": lambda: {"a": positive(), "b": positive()},
    "Laplace": lambda: {"mu": real(), "b": positive()},
    "Logistic": lambda: {"mu": real(), "s": positive()},
    "LogitNormal": lambda: {"mu": real(), "sigma": positive()},
    "LogNormal": lambda: {"mu": real(), "sigma": positive()},
    "Moyal": lambda: {"mu": real(), "sigma": positive()},
    "Normal": lambda: {"mu": real(), "sigma": positive()},
    "Normal tau": lambda: {"mu": real(), "tau": positive()},
    "Pareto": lambda: {"alpha": positive(3), "m": 1.0},
    "Rice": lambda: {"nu": positive(), "sigma": positive()},
    "SkewNormal": lambda: {"alpha": real(2), "mu": real(), "sigma": positive()},
    "SkewStudentT": lambda: {"a": positive(3), "b": positive(2), "mu": real(), "sigma": positive()},
    "StudentT": lambda: {"nu": positive(4), "mu": real(), "sigma": positive()},
    "Triangular": lambda: {"lower": 0.0, "upper": 1.0, "c": share()},
    "TruncatedNormal": lambda: {"mu": real(), "sigma": positive(), "lower": -1, "upper": 2},
    "TruncatedNormal below": lambda: {"mu": real(), "sigma": positive(), "lower": 5},
    "TruncatedNormal above": lambda: {"mu": real(), "sigma": positive(), "upper": -1},
    "Uniform": lambda: {"lower": -1, "upper": positive(3)},
    "VonMises": lambda: {"mu": real(), "kappa": positive()},
    "Wald": lambda: {"mu": positive(), "lam": positive()},
    "Weibull": lambda: {"alpha": positive(), "beta": positive()},
    "NormalMixture": lambda: {"w": weights(), "mu": vector(), "sigma": positive()},
    "Mixture": lambda: {
        "w": weights(2),
        "comp_dists": [pm.Normal.dist(real()), pm.StudentT.dist(positive(4))],
    },
    "Mixture positive": lambda: {
        "w": weights(),
        "comp_dists": pm.Gamma.dist(positive([1, 2, 3]), 1),
    },
}
MULTIVARIATE = {
    "CAR": lambda: {"mu": real(np.zeros(4)), "W": NEIGHBOURS, "alpha": share(), "tau": positive()},
    "Dirichlet": lambda: {"a": positive([1, 2, 3])},
    "KroneckerNormal": lambda: {
        "mu": np.zeros(6),
        "covs": [covariance(), covariance(2)],
        "sigma": positive(),
    },
    "LKJCorr": lambda: {"n": 3, "eta": 2.0},
    "MatrixNormal": lambda: {
        "mu": real(np.zeros((3, 2))),
        "rowcov": covariance(),
        "colcov": covariance(2),
    },
    "MvNormal": lambda: {"mu": vector(), "cov": covariance()},
    "MvNormal chol": lambda: {"mu": vector(), "chol": pt.linalg.cholesky(covariance())},
    "MvNormal tau": lambda: {"mu": vector(), "tau": covariance()},
    "MvStudentT": lambda: {"nu": positive(4), "mu": vector(), "scale": covariance()},
    "StickBreakingWeights": lambda: {"alpha": positive(), "K": 4},
    "Wishart": lambda: {"nu": 5, "V": np.eye(3) + 0.2},
    "ZeroSumNormal": lambda: {"sigma": positive(), "support_shape": (4,)},
    "ZeroSumNormal two": lambda: {
        "sigma": positive(),
        "support_shape": (3, 4),
        "n_zerosum_axes": 2,
    },
    "Mixture multivariate": lambda: {
        "w": weights(2),
        "comp_dists": [pm.MvNormal.dist(vector(), covariance()) for _ in "ab"],
    },
    "AR": lambda: {
        "rho": real([0.1, 0.5, -0.2]),
        "constant": True,
        "sigma": positive(),
        "init_dist": first(),
        "steps": 8,
    },
    "EulerMaruyama": lambda: {
        "dt": 0.1,
        "sde_fn": lambda x, a, b: (a * x, b),
        "sde_pars": (real(), positive()),
        "init_dist": first(),
        "steps": 8,
    },
    "GARCH11": lambda: {
        "omega": positive(),
        "alpha_1": share(),
        "beta_1": share(),
        "initial_vol": positive(),
        "steps": 8,
    },
    "GaussianRandomWalk": lambda: {
        "mu": real(),
        "sigma": positive(),
        "init_dist": first(),
        "steps": 8,
    },
    "RandomWalk": lambda: {
        "init_dist": first(),
        "innovation_dist": pm.StudentT.dist(positive(4)),
        "steps": 8,
    },
    "MvGaussianRandomWalk": lambda: {
        "mu": vector(),
        "cov": covariance(),
        "init_dist": pm.MvNormal.dist(np.zeros(3), np.eye(3)),
        "steps": 4,
    },
    "MvStudentTRandomWalk": lambda: {
        "nu": positive(4),
        "mu": vector(),
        "scale": covariance(),
        "init_dist": pm.MvNormal.dist(np.zeros(3), np.eye(3)),
        "steps": 4,
    },
}
#: These can only be observed.
DISCRETE = {
    "Bernoulli": lambda: {"p": share()},
    "Bernoulli logit": lambda: {"logit_p": real()},
    "BetaBinomial": lambda: {"n": 9, "alpha": positive(), "beta": positive()},
    "Binomial": lambda: {"n": 9, "p": share()},
    "Binomial logit": lambda: {"n": 9, "logit_p": real()},
    "Categorical": lambda: {"p": weights()},
    "Categorical logit": lambda: {"logit_p": vector()},
    "DiracDelta": lambda: {"c": 2},
    "DirichletMultinomial": lambda: {"n": 9, "a": positive([1, 2, 3])},
    "DiscreteUniform": lambda: {"lower": 0, "upper": 9},
    "DiscreteWeibull": lambda: {"q": share(0.7), "beta": positive()},
    "Geometric": lambda: {"p": share()},
    "HurdleGamma": lambda: {"psi": share(), "alpha": positive(), "beta": positive()},
    "HurdleLogNormal": lambda: {"psi": share(), "mu": real(), "sigma": positive()},
    "HurdleNegativeBinomial": lambda: {"psi": share(), "mu": positive(4), "alpha": positive()},
    "HurdlePoisson": lambda: {"psi": share(), "mu": positive(4)},
    "HyperGeometric": lambda: {"N": 20, "k": 9, "n": 5},
    "Multinomial": lambda: {"n": 9, "p": weights()},
    "NegativeBinomial": lambda: {"mu": positive(4), "alpha": positive()},
    "NegativeBinomial p": lambda: {"n": positive(4), "p": share()},
    "OrderedLogistic": lambda: {"eta": real(), "cutpoints": cuts()},
    "OrderedMultinomial": lambda: {"eta": real(), "cutpoints": cuts(), "n": 9},
    "OrderedProbit": lambda: {"eta": real(), "cutpoints": cuts(), "sigma": positive()},
    "Poisson": lambda: {"mu": positive(4)},
    "ZeroInflatedBinomial": lambda: {"psi": share(), "n": 9, "p": share()},
    "ZeroInflatedNegativeBinomial": lambda: {
        "psi": share(),
        "mu": positive(4),
        "alpha": positive(),
    },
    "ZeroInflatedPoisson": lambda: {"psi": share(), "mu": positive(4)},
    "Mixture discrete": lambda: {
        "w": weights(),
        "comp_dists": pm.Poisson.dist(positive([1, 4, 9])),
    },
}
ALL = {**CONTINUOUS, **MULTIVARIATE, **DISCRETE}
#: These have a distribution function, so they can be censored and truncated.
CUT = """
    Beta Cauchy Exponential Gamma Gumbel HalfCauchy HalfNormal InverseGamma Kumaraswamy Laplace
    Logistic LogNormal Moyal Normal Pareto StudentT Triangular Wald Weibull
    Binomial Geometric NegativeBinomial Poisson
""".split()  # noqa: SIM905


def _kind(name):
    return getattr(pm, name.split()[0])


def _data(name, rows=9):
    _known.append(True)
    try:
        return pm.draw(_kind(name).dist(**ALL[name]()), rows, random_seed=0, mode="FAST_COMPILE")
    finally:
        _known.clear()


def as_prior(name):
    size = {"size": 3} if name in CONTINUOUS else {}
    _kind(name)("x", **ALL[name](), **size)


def as_likelihood(name):
    real()  # some have no parameter that could be an unknown
    _kind(name)("y", **ALL[name](), observed=_data(name))


def _middle(name):
    data = np.sort(_data(name, 21))
    return data, data[4], data[-5]


def censored(name):
    data, low, high = _middle(name)
    pm.Censored("y", _kind(name).dist(**ALL[name]()), low, high, observed=data.clip(low, high))


def truncated(name):
    data, low, high = _middle(name)
    pm.Truncated("y", _kind(name).dist(**ALL[name]()), low, high, observed=data[5:-5])
