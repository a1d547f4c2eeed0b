"""Models that use the rest of PyMC: transforms, Gaussian processes, named axes and so on."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.sparse
from distributions import NEIGHBOURS, covariance, positive, real, share, vector, weights
from pymc.distributions import transforms
from pytensor.graph.op import Op

X = np.linspace(0.1, 4, 12)[:, None]
Y = np.sin(2 * X[:, 0]) + np.cos(17 * X[:, 0]) / 4
GROUPS = np.arange(12) % 4
CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def observe(mean):
    pm.Normal("y", mean, positive(), observed=Y)


def transformed(transform, start):
    pm.Normal("x", real(), shape=3, transform=transform, initval=start)


for name, (transform, start) in {
    "log": (transforms.log, [1, 2, 3]),
    "log_exp_m1": (transforms.log_exp_m1, [1, 2, 3]),
    "logodds": (transforms.logodds, [0.1, 0.2, 0.7]),
    "interval": (transforms.Interval(-1, 4), [1, 2, 3]),
    "upper bound": (transforms.Interval(None, 4), [1, 2, 3]),
    "ordered": (transforms.ordered, [1, 2, 3]),
    "simplex": (transforms.simplex, [0.1, 0.2, 0.7]),
    "sum to 1": (transforms.SumTo1(), [0.1, 0.2, 0.7]),
    "circular": (transforms.circular, [1, 2, 3]),
    "zero sum": (transforms.ZeroSumTransform([-1]), [1, 2, -3]),
    "chain": (transforms.Chain([transforms.log, transforms.ordered]), [1, 2, 3]),
}.items():
    CASES[f"transform {name}"] = partial(transformed, transform, start)


@case
def flat_priors():
    pm.Normal("y", pm.Flat("mean", shape=4)[GROUPS], pm.HalfFlat("scale"), observed=Y)


@case
def cholesky_prior():
    factor, *_ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    effects = pm.Deterministic("effects", (factor @ pm.Normal("z", shape=(3, 4))).T)
    observe(effects[GROUPS, 0] + effects[GROUPS, 1] * X[:, 0])
    pm.MvNormal("more", vector(), chol=factor, observed=Y.reshape(4, 3))


@case
def stacked_covariances():
    stack = pt.stack([covariance(), covariance()])
    pm.MvNormal("y", vector(), stack, observed=Y.reshape(2, 2, 3))


@case
def intrinsic_autoregression():
    observe(pm.ICAR("x", W=NEIGHBOURS, sigma=positive())[GROUPS])


@case
def sparse_autoregression():
    W = scipy.sparse.csr_matrix(NEIGHBOURS.astype(float))
    observe(pm.CAR("x", np.zeros(4), W, share(), positive())[GROUPS])


@case
def sparse_design():
    from pytensor import sparse

    design = sparse.as_sparse_variable(scipy.sparse.csr_matrix(np.eye(4)[GROUPS]))
    observe(sparse.structured_dot(design, real(np.ones((4, 1))))[:, 0])


@case
def imputed_values():
    x = pm.Gamma("x", positive(), positive(), observed=np.where(GROUPS == 1, np.nan, X[:, 0]))
    pm.Normal("y", real() * x, observed=np.where(GROUPS == 2, np.nan, Y))


@case
def imputed_vectors():
    data = np.where(np.arange(12) % 5 == 1, np.nan, Y).reshape(4, 3)
    pm.MvNormal("y", vector(), covariance(), observed=data)


@case
def shared_data():
    pm.modelcontext(None).add_coord("group", list("abcd"))
    x, groups, y = pm.Data("x", X[:, 0]), pm.Data("groups", GROUPS), pm.Data("data", Y)
    mean = pm.ZeroSumNormal("level", dims="group")[groups] + real() * (x - x.mean()) / x.std()
    pm.StudentT("y", positive(4), mean, observed=y, shape=x.shape)
    pm.Potential("masked", -(mean[y > 0] ** 2).sum())


@case
def stick_breaking():
    parts = pm.Beta("parts", 1, positive(), shape=5)
    w = parts * pt.concatenate([[1], pt.cumprod(1 - parts)[:-1]])
    pm.NormalMixture("y", w / w.sum(), real(np.arange(5)), observed=Y)


@case
def change_points():
    before = pm.math.sigmoid(4 * (pm.Uniform("when", 0, 4) - X[:, 0]))
    observe(pm.math.switch(X[:, 0] > 1, before * real(), pm.math.invprobit(real())))


@case
def sorted_and_interpolated():
    heights = pt.sort(real(np.arange(5)))
    observe(pt.interp(X[:, 0] * share(), np.arange(5.0), heights) + heights.max())


@case
def carried_over():
    decay = share() ** np.arange(4)
    observe(pt.signal.convolve1d(X[:, 0], decay / decay.sum(), mode="full")[:12])


@case
def matrix_functions():
    A = covariance()
    terms = [pt.linalg.expm(-A), pt.linalg.pinv(A), pt.linalg.matrix_power(A, 3) / 99]
    observe(sum(terms).sum() + pt.linalg.slogdet(A)[1] + pt.linalg.eigh(A)[0][0])


@case
def derived_densities():
    def shifted(mean, scale, size):
        return pt.exp(pm.Normal.dist(mean, scale, size=size)) - 2

    def largest(rate, size):
        return pm.Exponential.dist(rate, size=3).max()

    pm.CustomDist("y", real(), positive(), dist=shifted, observed=Y)
    pm.CustomDist("top", positive(), dist=largest, observed=2.0)
    pm.CustomDist("own", real(), logp=lambda y, mean: -pt.log(pt.cosh(y - mean)), observed=Y)


@case
def differential_equation():
    def step(prey, hunters, a, b):
        return prey * (1 + a * (1 - hunters) / 9), hunters * (1 + b * (prey - 1) / 9)

    states, settings = [positive(), positive()], [positive(), positive()]
    (prey, _) = pytensor.scan(step, None, states, settings, 12, return_updates=False)
    observe(pt.log(prey))


@case
def hidden_markov_chain():
    moves = pt.log(pm.Dirichlet("moves", np.ones((3, 3))))
    emitted = pm.logp(pm.Normal.dist(vector(), positive()), Y[:, None])

    def step(row, state, moves):
        return row + pm.math.logsumexp(state[:, None] + moves, axis=0, keepdims=False)

    states = pytensor.scan(step, emitted, pt.log(weights()), moves, return_updates=False)
    pm.Potential("y", pm.math.logsumexp(states[-1]))


# Gaussian processes.


def marginal(kernel):
    process = pm.gp.Marginal(mean_func=pm.gp.mean.Linear(real([0.1])), cov_func=kernel(pm.gp.cov))
    process.marginal_likelihood("y", X, Y, sigma=positive())


def smooth():
    return positive() * pm.gp.cov.Matern52(1, positive())


for name, kernel in {
    **{
        name: lambda cov, name=name: getattr(cov, name)(1, positive())
        for name in ("ExpQuad", "Matern12", "Matern32", "Matern52", "Exponential", "Cosine")
    },
    "RatQuad": lambda cov: cov.RatQuad(1, positive(), positive()),
    "Periodic": lambda cov: cov.Periodic(1, positive(), positive()),
    "WrappedPeriodic": lambda cov: cov.WrappedPeriodic(cov.ExpQuad(1, positive()), positive()),
    "Polynomial": lambda cov: cov.Polynomial(1, real(), 2, positive()),
    "sum": lambda cov: cov.Linear(1, real()) + cov.WhiteNoise(positive()) + cov.Constant(share()),
    "Gibbs": lambda cov: cov.Gibbs(1, lambda x, a: a + x, args=(positive(),)),
    "WarpedInput": lambda cov: cov.WarpedInput(1, smooth(), lambda x, a: x**a, args=positive()),
    "ScaledCov": lambda cov: cov.ScaledCov(1, smooth(), lambda x, a: x**a, args=share()),
}.items():
    CASES[f"gp {name}"] = partial(marginal, kernel)


def approximate(method):
    process = pm.gp.MarginalApprox(cov_func=smooth(), approx=method)
    process.marginal_likelihood("y", X, X[::3] + 0.05, Y, sigma=positive())


CASES.update({f"gp {method}": partial(approximate, method) for method in ("FITC", "VFE", "DTC")})


@case
def gp_latent():
    observe(pm.gp.Latent(cov_func=smooth()).prior("f", X))


@case
def gp_centred():
    observe(pm.gp.Latent(cov_func=smooth()).prior("f", X, reparameterize=False))


@case
def gp_student():
    observe(pm.gp.TP(scale_func=smooth(), nu=positive(4)).prior("f", X))


@case
def gp_hilbert():
    observe(pm.gp.HSGP([9], c=1.5, cov_func=smooth()).prior("f", pm.Data("x", X)))


@case
def gp_hilbert_in_two_dimensions():
    kernel = positive() * pm.gp.cov.ExpQuad(2, positive([1, 2]))
    observe(pm.gp.HSGP([4, 4], c=2, cov_func=kernel).prior("f", np.c_[X, GROUPS]))


@case
def gp_hilbert_periodic():
    kernel = pm.gp.cov.Periodic(1, 3, positive())
    observe(pm.gp.HSGPPeriodic(6, positive(), cov_func=kernel).prior("f", X))


@case
def gp_kronecker():
    grid = [X[:4], X[:3]]
    observe(pm.gp.LatentKron(cov_funcs=[smooth(), smooth()]).prior("f", grid))
    process = pm.gp.MarginalKron(cov_funcs=[smooth(), smooth()])
    process.marginal_likelihood("more", grid, Y, sigma=positive())


@case
def gp_coregion():
    outputs = pm.gp.cov.Coregion(2, real(np.ones((4, 2))), positive(np.ones(4)), active_dims=[1])
    kernel = pm.gp.cov.ExpQuad(2, positive(), active_dims=[0]) * outputs
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", np.c_[X, GROUPS], Y, sigma=positive())


# Other packages' parts.


@case
def named_axes():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"group": range(4), "row": range(12), "kind": range(3)})
    groups, y = pmd.Data("groups", GROUPS, dims="row"), pmd.Data("data", Y, dims="row")
    level = pmd.ZeroSumNormal("level", core_dims="group", dims=("kind", "group"))
    shares = pmd.Dirichlet("shares", pmd.as_xtensor(np.ones(3), dims=["kind"]), core_dims="kind")
    mean = pmd.Deterministic("mean", (level * shares).sum("kind").isel(group=groups))
    pmd.Normal("y", mean + pmd.Normal("base"), pmd.HalfNormal("noise"), observed=y, dims="row")


class Cube(Op):
    __props__ = ()
    itypes = otypes = [pt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 3

    def L_op(self, inputs, outputs, slopes):
        return [3 * inputs[0] ** 2 * slopes[0]]


@case
def custom_operation():
    observe(Cube()(real() * X[:, 0]))


@case
def extras_state_space():
    from pymc_extras.statespace import structural

    parts = structural.LevelTrend(order=2, innovations_order=1) + structural.MeasurementError("e")
    space = (parts + structural.Autoregressive(order=1, name="ar")).build(verbose=False)
    pm.modelcontext(None).add_coords(space.coords)
    for name, info in space.param_info.items():
        if name == "P0":
            pm.Deterministic(name, positive() * pt.eye(space.k_states))
        else:
            pm.Beta(name, 2, 2, shape=info["shape"])
    space.build_statespace_graph(Y[:, None])


@case
def extras_distributions():
    from pymc_extras import distributions as extra

    extra.GenExtreme("extreme", real(), positive(3), share(0.1), observed=Y)
    extra.GeneralizedPoisson("counts", positive(), share(), observed=GROUPS)
    extra.BetaNegativeBinomial("tries", positive(3), positive(), positive(), observed=GROUPS)
    extra.Skellam("margin", positive(), positive(), observed=GROUPS - 2)
    extra.Maxwell("speed", positive(), observed=X[:, 0])
