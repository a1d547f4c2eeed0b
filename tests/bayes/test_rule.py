"""A rule as the optimizer of PyMC's own loop."""

import numpy as np
import pytest
from support import lib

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
