"""Against posteriors, and best approximations of them, that are known in closed form."""

import warnings

import numpy as np
import pytest
from scipy import special

import downhill

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

METHODS = ["advi", "fullrank_advi", "laplace"]


def fit(*args, **options):
    return downhill.pymc.fit(*args, **{"random_seed": 0, "progress": False, **options})


def regression(rows, batch_size=None):
    """Correlated slopes whose scales differ a millionfold; their mean and their precision."""
    rng, units = np.random.RandomState(0), np.logspace(-3, 3, 4)
    X = (rng.randn(rows, 4) + 3 * rng.randn(rows, 1)) * units
    Y = X @ (100 / units) + rng.randn(rows)
    with pm.Model(coords={"column": list("abcd")}) as model:
        x, y = pm.Minibatch(X, Y, batch_size=batch_size) if batch_size else (X, Y)
        slopes = pm.Normal("slopes", 0, 1000 / units, dims="column")
        pm.Deterministic("total", slopes.sum())
        pm.Normal("y", x @ slopes, observed=y, total_size=rows if batch_size else None)
    precision = X.T @ X + np.diag((units / 1000) ** 2)
    return model, np.linalg.solve(precision, X.T @ Y), precision


@pytest.fixture(scope="module")
def small():
    return regression(50)


def assert_near(found, name, mean, deviation):
    np.testing.assert_allclose((found.mean[name] - mean) / deviation, 0, atol=0.2)
    np.testing.assert_allclose(found.std[name], deviation, rtol=0.1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("minibatches", [False, True])
def test_a_normal_posterior(small, method, minibatches):
    model, mean, precision = regression(20_000, 20) if minibatches else small
    found, covariance = fit(model, method), np.linalg.inv(precision)
    if method == "advi":
        covariance = np.diag(1 / precision.diagonal())
    deviation = covariance.diagonal() ** 0.5
    assert_near(found, "slopes", mean, deviation)
    units = np.outer(deviation, deviation)
    np.testing.assert_allclose(found.covariance / units, covariance / units, atol=0.2)
    assert (found.result.stop_reason, found.result.engine) == ("converged", "native")


@pytest.mark.parametrize("method", METHODS)
def test_a_skewed_posterior(method):
    """The logarithm of a Gamma(a, b) variable. Its mode is log(a / b), and ADVI's mean is lower."""
    a, b = np.array([1.0, 2.0, 50.0]), np.array([1e3, 1.0, 1e-3])
    with pm.Model():
        pm.Gamma("x", a, b)
        found = fit(method=method)
    assert_near(found, "x_log__", np.log(a / b) - (method != "laplace") / (2 * a), a**-0.5)
    if method != "laplace":
        elbo = (a - 0.5) * np.log(a) - a - special.gammaln(a) + np.log(2 * np.pi) / 2
        losses = [row["train_loss"] for row in found.result.history]
        assert -np.mean(losses[2:]) == pytest.approx(elbo.sum(), abs=0.1)


def test_minibatches_that_the_user_scales():
    Y = np.random.RandomState(0).normal(1000, 1, 500)
    with pm.Model():
        errors = pm.Minibatch(Y, batch_size=50) - pm.Flat("mean")
        pm.Potential("fit", -len(Y) * (errors**2).mean() / 2)
        assert_near(fit(), "mean", Y.mean(), len(Y) ** -0.5)


def test_minibatches_whose_size_is_written_into_the_model():
    Y = np.random.RandomState(0).normal(3, 1, 100)
    with pm.Model():
        mean = pm.Flat("mean") * np.ones(10)
        pm.Normal("y", mean, observed=pm.Minibatch(Y, batch_size=10), total_size=len(Y))
        assert_near(fit(), "mean", Y.mean(), 0.1)


def test_a_term_may_be_a_mean():
    with pm.Model():
        pm.Potential("fit", -((np.arange(9) - pm.Flat("x")) ** 2).mean() / 2)
        assert_near(fit(method="laplace"), "x", 4, 1)


def test_laplace_needs_no_second_derivative():
    """PyMC has none for the Bessel function I₀, the logarithm of which has the slope I₁ / I₀."""
    angles = np.random.RandomState(0).vonmises(0, 3, 200)
    with pm.Model():
        pm.VonMises("y", 0, pm.Flat("kappa", initval=1), observed=angles)
        found = fit(method="laplace")
    kappa = found.mean["kappa"]
    ratio = special.i1(kappa) / special.i0(kappa)
    assert ratio == pytest.approx(np.cos(angles).mean())
    assert found.std["kappa"] ** -2 == pytest.approx(200 * (1 - ratio / kappa - ratio**2))


@pytest.mark.parametrize(
    "term", [lambda x: -((x.prod() - 1) ** 2), lambda x: -abs(x - 0.3).sum() - (x**2).sum()]
)
def test_laplace_names_a_flat_valley_or_a_kink(term):
    with pm.Model(), pytest.raises(ValueError, match="along odd, so it has no Laplace"):
        pm.Normal("plain"), pm.Potential("term", term(pm.Flat("odd", initval=[1, 2], shape=2)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the solver may have remarks of its own
            fit(method="laplace")


def test_steep_tails_leave_the_other_unknowns_alone():
    """Rates with a vague prior and no events. Given the rest, exp(effect) is Gamma(25, b)."""
    with pm.Model():
        rates, effect = pm.Gamma("rates", 0.01, 0.01, shape=10), pm.Flat("effect")
        pm.Poisson("y", pm.math.exp(effect) * (1 + rates), observed=[0] * 10)
        pm.Poisson("more", 100 * pm.math.exp(effect), observed=25)
        found = fit(max_steps=30_000)
    assert_near(found, "effect", np.log(25 / 110) - 0.02, 0.2)


def test_a_funnel_has_a_mean_field_but_no_mode():
    """Neal's. The best mean field has means of 0, and a variance of 1 / (1/9 + 10/2) for v."""
    with pm.Model():
        v = pm.LogNormal("v", 0, 3)
        pm.Normal("x", 0, v**0.5, shape=10)
        found = fit()
    assert abs(found.mean["v_log__"]) < 0.1 * 3  # a tenth of the true deviation
    assert found.std["v_log__"] == pytest.approx((1 / 9 + 5) ** -0.5, rel=0.1)
    with pm.Model(), pytest.raises(ValueError, match="no maximum.*s_log__"):
        pm.Normal("x", 0, pm.HalfNormal("s"), shape=10)
        fit(method="laplace")


def test_draws_are_what_arviz_and_pymc_expect(small):
    model, mean, precision = small
    found = fit(model, "laplace")
    data = found.sample(4000, random_seed=1)
    slopes = data.posterior["slopes"]
    assert slopes.dims == ("chain", "draw", "column") and list(slopes["column"]) == list("abcd")
    np.testing.assert_allclose(data.posterior["total"], slopes.sum("column"))
    white = (slopes.values[0] - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.T @ white / 4000, np.eye(4), atol=0.1)
    trace = found.sample(3, random_seed=1, return_inferencedata=False)
    np.testing.assert_allclose(trace["slopes"], slopes[0, :3])
    predicted = pm.sample_posterior_predictive(
        found.sample(50), model, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    errors = predicted.posterior_predictive["y"] - data.observed_data["y"]
    assert 1 < errors.std() < 2
    with pytest.raises(ValueError, match="draws must be a whole number"):
        found.sample(0)


def test_a_seed_repeats_a_fit_and_a_checkpoint_resumes_it(tmp_path):
    model, _, _ = regression(200, 20)
    fit(model, max_steps=2000, checkpoint=tmp_path / "run")
    resumed, whole = fit(model, checkpoint=tmp_path / "run", random_seed=7), fit(model)
    assert len(resumed.result.history) == len(whole.result.history)
    np.testing.assert_array_equal(
        resumed.sample(2, random_seed=0).posterior["slopes"],
        whole.sample(2, random_seed=0).posterior["slopes"],
    )
    assert (fit(model, random_seed=1).mean["slopes"] != whole.mean["slopes"]).all()


def test_the_options_of_minimize(small):
    model, mean, precision = small
    rates, schedule = [], downhill.schedules.linear(0.02, 0, steps=6000)
    found = fit(
        model,
        algo="rmsprop",
        learning_rate=schedule,
        max_steps=6000,
        patience=None,
        callbacks=lambda run: rates.append(run.learning_rate),
    )
    assert (found.result.algo, found.result.stop_reason) == ("rmsprop", "max_steps")
    np.testing.assert_allclose(rates, np.linspace(0.02, 0, 13)[1:], atol=1e-5)
    assert_near(found, "slopes", mean, precision.diagonal() ** -0.5)


def test_an_improper_posterior_is_named():
    with pm.Model(), pytest.raises(ValueError, match="deviation of anything grows without limit"):
        pm.Normal("x"), pm.Flat("anything")
        fit()


def test_draws_that_the_model_rules_out_are_reported():
    with pm.Model(), pytest.warns(RuntimeWarning, match=r"zero or undefined at \d+% of the draws"):
        pm.Uniform("y", 0, pm.Uniform("top", 0, 100), observed=[3.0, 17.0, 12.0])
        assert fit().result.history[-1]["epoch"] < 100


def test_bad_arguments(small):
    with pytest.raises(ValueError, match="method must be one of 'advi'"):
        fit(small[0], "svgd")
    with pytest.raises(TypeError, match="must be a PyMC model, found 10000"):
        fit(10_000)
    with pm.Model(), pytest.raises(ValueError, match="count is discrete"):
        pm.Poisson("count", 3)
        fit()
