import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import optimize, stats
from support import lib, old_style

import downhill

pm = pytest.importorskip("pymc")
cloudpickle = pytest.importorskip("cloudpickle")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

Y = np.random.RandomState(0).normal(3, 2, 400)
EFFECTS, ERRORS = [8.0, 8, -3, 7, -1, 1, 8, 12], [15, 10, 16, 11, 9, 11, 10, 18]


def find_MAP(*args, **options):
    return downhill.pymc.find_MAP(*args, progressbar=False, **options)


def scipys_mode(y):
    def loss(x):
        prior = stats.norm.logpdf(x[0], 0, 10) + stats.halfnorm.logpdf(x[1], 0, 5)
        return -prior - stats.norm.logpdf(y, *x).sum()

    return optimize.minimize(loss, [y.mean(), y.std()], method="Nelder-Mead", tol=1e-10).x


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        mean, scale = pm.Normal("mean", 0, 10), pm.HalfNormal("scale", 5)
        pm.Deterministic("ends", mean + scale * np.array([-1, 1]))
        pm.Normal("y", mean, scale, observed=pm.Data("data", Y))
    return model


def test_it_returns_what_pymc_does(model):
    with model, old_style(), lib.config.change_flags(mode="FAST_COMPILE"):
        expected = pm.find_MAP(progressbar=False)
    with model:
        found = find_MAP()
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (type(found[name]), found[name].dtype) == (np.ndarray, value.dtype)
        np.testing.assert_allclose(found[name], value, rtol=1e-4, strict=True)
    assert list(find_MAP(model, include_transformed=False)) == ["mean", "scale", "ends"]
    posterior = find_MAP(model, return_inferencedata=True).posterior
    np.testing.assert_array_equal(posterior["ends"], [[found["ends"]]])


def test_it_follows_new_data_and_compiles_nothing(model, compiled):
    earlier = find_MAP(model, find_MAP(model))
    compiled.clear()
    pm.set_data({"data": 2 * Y}, model=model)
    found = find_MAP(model, earlier, method="L-BFGS-B")
    np.testing.assert_array_equal(model["data"].get_value(), 2 * Y)
    pm.set_data({"data": Y}, model=model)
    np.testing.assert_allclose([found["mean"], found["scale"]], scipys_mode(2 * Y), rtol=1e-6)
    assert not compiled


def test_it_follows_new_variables_and_new_sizes():
    with pm.Model(coords={"group": [0, 1]}) as model:
        x = pm.Normal("x", pm.Data("centre", [1.0, 2.0], dims="group"), dims="group")
        np.testing.assert_allclose(find_MAP()["x"], [1, 2])
        pm.set_data({"centre": [2.0, 4.0, 6.0]}, coords={"group": [0, 1, 2]})
        pm.Normal("y", x, observed=np.zeros(3))
    np.testing.assert_allclose(find_MAP(model)["x"], [1, 2, 3])
    pm.set_data({"centre": [4.0, 4.0, 4.0]}, model=model)
    np.testing.assert_allclose(find_MAP(pickle.loads(cloudpickle.dumps(model)))["x"], 2)


def test_the_start_chooses_the_mode():
    with pm.Model():
        pm.Flat("unused")
        pm.Deterministic("twice", 2 * pm.Normal("x", 0, 100, initval=1))
        pm.Normal("y", pm.modelcontext(None)["x"] ** 2, 0.01, observed=4)
        assert find_MAP()["x"] == pytest.approx(2)
        other = find_MAP(start={"x": -1})
        assert other["x"] == pytest.approx(-2)
        assert find_MAP(initvals=other)["twice"] == pytest.approx(-4)


def test_only_the_chosen_variables_move(model):
    found = find_MAP(model, {"scale": 20}, vars=[model["mean"]])
    assert (found["mean"], found["scale"]) == pytest.approx((Y.sum() / (len(Y) + 4), 20))


def test_minibatches_are_taken_whole():
    with pm.Model():
        data = pm.Minibatch(pm.Data("data", Y), batch_size=10)
        mean, scale = pm.Normal("mean", 0, 10, initval=1), pm.HalfNormal("scale", 5)
        pm.Deterministic("errors", data - mean)
        pm.Normal("y", mean, scale, observed=data, total_size=len(Y))
        find_MAP()
        pm.set_data({"data": -Y})
        found = find_MAP()
        np.testing.assert_allclose([found["mean"], found["scale"]], scipys_mode(-Y), rtol=1e-6)
        np.testing.assert_allclose(found["errors"], -Y - found["mean"])
        pm.Potential("unscaled", -(data * mean).sum())
        with pytest.raises(ValueError, match="has no total_size"):
            find_MAP()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_funnel_is_reported(offset):
    with pm.Model():
        mean, spread = pm.Normal("mean", offset, 5), pm.HalfCauchy("spread", 5)
        effects = pm.Normal("effects", mean, spread, shape=8)
        pm.Normal("y", effects, ERRORS, observed=np.add(EFFECTS, offset))
        with pytest.warns(RuntimeWarning, match="no maximum.*spread_log__") as caught:
            _, result = find_MAP(return_raw=True)
    assert (len(caught), result.stop_reason) == (1, "diverged")
    assert len(result.history) < 500


def test_a_mode_on_a_bound_is_no_fault():
    with pm.Model():
        effects = pm.Normal("mean", 0, 5) + pm.HalfCauchy("its sd", 5) * pm.Normal("z", shape=8)
        pm.Normal("y", effects, ERRORS, observed=EFFECTS)
        found, result = find_MAP(return_raw=True)
    assert found["its sd"] < 1e-3 and result.stop_reason == "converged"


def test_a_start_at_which_the_gradient_is_undefined():
    with pm.Model():
        x = pm.Normal("x", 0, 1, shape=2)
        pm.Normal("distance", pm.math.sqrt((x**2).sum()), 1, observed=4)
        assert np.linalg.norm(find_MAP()["x"]) == pytest.approx(2)


def test_a_tiny_scale_is_no_funnel(model):
    pm.set_data({"data": Y * 1e-8}, model=model)
    found = find_MAP(model)
    pm.set_data({"data": Y}, model=model)
    assert found["scale"] * 1e8 == pytest.approx(Y.std())


def test_a_long_way_in_a_linear_transform_is_no_funnel():
    with pm.Model():
        pm.Normal("y", pm.ZeroSumNormal("x", 1e9, shape=3), observed=[1e3, 2e3, -3e3])
        np.testing.assert_allclose(find_MAP()["x"], [1e3, 2e3, -3e3])


def test_a_prior_that_is_infinite_at_its_bound_is_reported():
    with pm.Model(), pytest.warns(RuntimeWarning, match="no maximum.*p_logodds__"):
        pm.Bernoulli("y", pm.Beta("p", 0.5, 0.5), observed=[1, 1, 1])
        pm.Normal("other", np.arange(10), np.logspace(-1, 1, 10), initval=np.zeros(10))
        found = find_MAP()
    assert found["p"] == pytest.approx(1)
    np.testing.assert_allclose(found["other"], np.arange(10), atol=1e-3)


def test_a_conditional_autoregression():
    """Its density sums a scalar over its last axis."""
    W, y = 1 - np.eye(3), np.array([1.0, 2, -4])
    with pm.Model():
        pm.Normal("y", pm.CAR("x", np.zeros(3), W, 0.5, 2), observed=y)
        found = find_MAP()["x"]
    np.testing.assert_allclose((2 * (2 * np.eye(3) - W / 2) + np.eye(3)) @ found, y, rtol=1e-6)


def test_an_interpolated_prior_needs_no_call_of_scipy(caplog):
    """Below 4 it is proportional to x, so at the mode 1 / x = x - 1."""
    with pm.Model(), caplog.at_level("INFO", "downhill"):
        x = pm.Interpolated("x", np.array([0.0, 1, 4, 5]), np.array([0.0, 1, 4, 0]), initval=3)
        pm.Normal("y", x, observed=1)
        assert find_MAP()["x"] == pytest.approx((1 + 5**0.5) / 2)
    assert "native engine" in caplog.text and "calls the library" not in caplog.text


def test_the_start_of_a_covariance_draws_nothing(caplog):
    """Its shape is that of a draw, which would take a loop that PyTensor has to compile."""
    with pm.Model(), caplog.at_level("INFO", "downhill"):
        factor, *_ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", np.zeros(2), chol=factor, observed=Y.reshape(-1, 2))
        find_MAP()
    assert "native engine" in caplog.text and "calls the library" not in caplog.text


def test_a_discrete_variable_is_named():
    with pm.Model():
        x = pm.Normal("x", pm.Poisson("count", 3))
        with pytest.raises(ValueError, match="count is discrete"):
            find_MAP()
        assert find_MAP(start={"x": 0}, vars=[x])["x"] == pytest.approx(3)


def test_an_impossible_start_names_its_term():
    with pm.Model():
        pm.Uniform("y", 0, pm.Normal("top", 1), observed=[5.0])
        with pytest.raises(pm.exceptions.SamplingError, match="'y': .*-inf"):
            find_MAP()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"start": {"men": 0}}, ValueError, "men isn't a free variable; choose from mean, scale"),
        ({"start": [0, 1]}, TypeError, "start must be a dict"),
        ({"start": {"mean": [0, 1]}}, ValueError, r"start: mean has the shape \(2,\)"),
        ({"method": "Powell"}, TypeError, "algo='lbfgs'"),
        ({"maxeval": 1, "max_updates": 1}, TypeError, "given twice"),
        ({"model": "L-BFGS-B"}, TypeError, "must be a PyMC model"),
    ],
)
def test_bad_arguments(model, options, error, message):
    with pytest.raises(error, match=message):
        find_MAP(**{"model": model, **options})


def test_pymc_is_imported_only_by_a_call():
    script = (
        "import sys, downhill; assert 'pymc' not in sys.modules; sys.modules['pymc'] = None; "
        "downhill.pymc.fit()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: downhill.pymc needs pymc" in done.stderr
