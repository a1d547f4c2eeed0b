"""A case from each area on the graph library's own default compiler, as users have it."""

import numpy as np
from numpy.testing import assert_allclose
from support import PLAIN, T, build, dropout, lib, regression, shared, train

LIBRARY = {"engine": "library"}


def test_a_rule_with_its_stages_resumes_from_a_checkpoint(tmp_path):
    found = []
    for engine, stops in ({"mode": PLAIN}, [4]), (LIBRARY, [2, 4]):
        for epochs in stops:
            w, loss, data = regression()
            options = {"algo": "nag", "momentum": 0.5, "learning_rate": 0.05, "accumulate": 2}
            options.update(bounds={w: (-1, 5)}, checkpoint=tmp_path / f"{len(stops)}", rng=0)
            train(loss, data, max_updates=epochs, **options, **engine)
        found.append(w.get_value())
    assert_allclose(*found, rtol=1e-10)


def test_a_solver_and_its_errors():
    y = np.random.RandomState(0).randn(50)
    mean = shared(1, "mean")
    result = train(((y - mean) ** 2).sum(), algo="lm", **LIBRARY)
    assert_allclose(mean.get_value(), y.mean())
    assert_allclose(result.standard_errors("least_squares")["mean"], y.std(ddof=1) / 50**0.5)


def test_evaluating_leaves_the_draws_alone():
    x, w = T.dvector("x"), shared(2, "w")
    optimizer = build((dropout(x) * w).mean(), **LIBRARY)
    first, again = (optimizer.evaluate([[np.ones(1000)]])["loss"] for _ in range(2))
    assert first == again
    assert 1.7 < first < 2.3


def test_get_updates_in_the_users_own_function():
    w = shared([1.0, -2.0])
    updates = build((w * w).sum(), "momentum").get_updates(learning_rate=0.1)
    step = lib.function([], [], updates=updates)
    step(), step()
    assert_allclose(w.get_value(), [0.46, -0.92])
