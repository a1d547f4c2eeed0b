import numpy as np
import pytest
from support import lib, old_style, shared

import downhill

pm = pytest.importorskip("pymc")

Y = np.random.RandomState(0).normal(3, 2, 400)


@pytest.fixture(autouse=True)
def no_compiler():
    with lib.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.mark.parametrize(
    ("algo", "options"), [("adam", {}), ("rmsprop", {"momentum": 0.5, "nesterov": True})]
)
def test_minibatch_advi_finds_the_exact_posterior(algo, options):
    rule = downhill.rule(algo, learning_rate=downhill.schedules.cosine(0.1, 1000), **options)
    with pm.Model():
        mean = pm.Normal("mean", 0, 10)
        pm.Normal("y", mean, 2, observed=pm.Minibatch(Y, batch_size=200), total_size=len(Y))
        fit = pm.fit(1000, obj_optimizer=rule, random_seed=0, progressbar=False)
    variance = 1 / (1 / 100 + len(Y) / 4)
    assert fit.mean.eval()[0] == pytest.approx(variance * Y.sum() / 4, abs=0.05)
    assert fit.std.eval()[0] == pytest.approx(variance**0.5, rel=0.25)


@pytest.mark.parametrize("algo", ["adam", "lbfgs"])
def test_a_map_fit_agrees_with_find_map(algo, engine):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 10), pm.HalfNormal("scale", 5), observed=Y)
        with old_style():
            expected = pm.find_MAP(progressbar=False, jitter=False, return_inferencedata=False)
    params = {name: shared(value, name) for name, value in model.initial_point().items()}
    loss = lib.graph.replace.graph_replace(
        -model.logp(jacobian=False), {v: params[v.name] for v in model.value_vars}
    )
    downhill.minimize(
        loss,
        algo=algo,
        learning_rate=0.1,
        max_updates=400,
        patience=None,
        progress=False,
        **engine,
    )
    for name, param in params.items():
        assert param.get_value() == pytest.approx(float(expected[name]), abs=1e-3)
