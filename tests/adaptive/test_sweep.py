"""What holds for every adaptive rule."""

import numpy as np
import pytest
from formulas import FORMULAS, Quartic, flat
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from support import PLAIN, T, bowl, function, regression, shared

import downhill
from downhill import graph

RULES = [name.lower() for name in downhill.adaptive.__all__]
QUIET = {"progress": False, "rng": 0}
SHAPES = [(2, 3), (1,), ()]


def values(params):
    return flat(param.get_value() for param in params)


def test_every_rule_has_a_formula_to_be_tested_against():
    assert set(RULES) == {*FORMULAS, "esgd"}


@pytest.mark.parametrize("algo", RULES)
def test_defaults_make_progress_in_float32(algo):
    problem = Quartic(SHAPES)
    params, loss = problem.symbolic("float32")
    result = downhill.minimize(loss, algo=algo, max_updates=10, mode=PLAIN, **QUIET)
    assert result.stop_reason == "max_updates"
    for param, start in zip(params, problem.start):
        assert (param.get_value().dtype, param.get_value().shape) == ("float32", start.shape)
        assert (param.get_value() != start.astype("float32")).any()
    assert problem.loss([param.get_value() for param in params]) < problem.loss(problem.start)


@pytest.mark.parametrize("algo", FORMULAS)
def test_float32_arrays_are_never_widened(algo):
    params, loss = Quartic(SHAPES).symbolic("float32")
    updates = dict(downhill.build(algo, loss).get_updates(weight_decay=0.1))
    arrays = [x for node in graph.nodes(updates.values()) for x in node.outputs]
    assert not [x for x in arrays if x.dtype == "float64" and not all(x.broadcastable)]


@pytest.mark.parametrize("algo", RULES)
def test_converges_in_float32_on_the_native_engine(algo):
    problem = Quartic([(2, 2), ()])
    # Steps in proportion to a scalar never take it across zero.
    problem.start = [abs(value) * np.sign(t) for value, t in zip(problem.start, problem.targets)]
    params, loss = problem.symbolic("float32")
    top = {"adagrad": 1, "prodigy": 1, "lars": 10, "schedulefree": 0.5}.get(algo, 0.1)
    options = {"learning_rate": lambda step: top * (1 - step / 300), "engine": "native"}
    options.update({"adadelta": {"epsilon": 1e-4}, "rprop": {"rprop_decrease": 0.5}}.get(algo, {}))
    downhill.minimize(loss, algo=algo, max_updates=300, patience=None, **options, **QUIET)
    lowest = minimize(lambda x: problem.loss([x[:4].reshape(2, 2), x[4]]), np.zeros(5)).fun
    gap = problem.loss([param.get_value() for param in params]) - lowest
    assert gap < 1e-3 * (problem.loss(problem.start) - lowest)


@pytest.mark.parametrize("algo", RULES)
def test_a_checkpoint_resumes_bit_for_bit(algo, tmp_path):
    def run(epochs, **options):
        params, loss = Quartic([(2, 3)]).symbolic()
        options.update(QUIET, restore_best=False, max_updates=epochs, mode=PLAIN)
        downhill.minimize(loss, algo=algo, **options)
        return values(params)

    run(5, checkpoint=tmp_path / "run.npz")
    assert_array_equal(run(14, checkpoint=tmp_path / "run.npz"), run(14))


@pytest.mark.parametrize("algo", RULES)
def test_mixed_dtypes_and_a_zero_gradient(algo):
    params = [shared(np.zeros((2, 3)), dtype="float32"), shared(0, dtype="float64")]
    loss = sum((param * param).sum() for param in params)
    step = function([], [], downhill.build(algo, loss).get_updates())
    with np.errstate(all="ignore"):
        for _ in range(12):
            step()
    assert not values(params).any()
    assert [param.get_value().dtype for param in params] == ["float32", "float64"]


@pytest.mark.parametrize("algo", ["adamw", "soap", "muon", "schedulefree", "prodigy", "lamb"])
def test_a_group_has_its_own_rate(algo):
    problem = Quartic([(2, 2), (2, 2)])
    params, loss = problem.symbolic()
    groups = [{"params": params[0], "learning_rate": 0}]
    downhill.minimize(loss, algo=algo, groups=groups, max_updates=5, mode=PLAIN, **QUIET)
    assert_array_equal(params[0].get_value(), problem.start[0])
    assert (params[1].get_value() != problem.start[1]).all()


def test_an_overflow_that_reaches_soaps_factorization_is_a_divergence(engine):
    w = shared([[1, 2], [3, 5]], dtype="float32")
    with pytest.warns(RuntimeWarning, match="finite"):
        options = {"learning_rate": 2, "max_updates": 500, **QUIET, **engine}
        result = downhill.minimize(-T.exp(w).sum(), algo="soap", **options)
    assert result.stop_reason == "diverged"


def test_schedule_free_validates_and_returns_its_average(engine):
    problem = Quartic([(3,)])
    params, loss = problem.symbolic()
    result = downhill.minimize(loss, algo="schedulefree", max_updates=15, **QUIET, **engine)
    average = problem.expected(FORMULAS["schedulefree"], 15)[-1]
    assert_allclose(values(params), average)
    assert result[1]["loss"] == pytest.approx(problem.loss([average]))


def test_schedule_free_leaves_a_bound_as_soon_as_the_gradient_turns():
    w, slope = shared(0.0), T.dscalar()
    optimizer = downhill.ScheduleFree(slope * w, bounds={w: (0, None)})
    step = function([slope], [], optimizer.get_updates())
    for value in [1] * 50 + [-1]:
        step(value)
    assert w.get_value() > 0


def test_prodigy_finds_a_rate_when_its_first_steps_are_lost_to_rounding():
    w = shared([1000.0], dtype="float32")
    downhill.minimize(((w - 900) ** 2).sum(), algo="prodigy", max_updates=150, mode=PLAIN, **QUIET)
    assert abs(w.get_value() - 900) < 5


def test_prodigy_needs_no_rate(engine):
    w, loss, data = regression()
    downhill.minimize(loss, data, algo="prodigy", max_updates=60, **QUIET, **engine)
    assert_allclose(w.get_value(), [1, -2, 3], atol=0.01)


@pytest.mark.parametrize(
    "algo, name, value",
    [
        ("adam", "beta1", 1),
        ("lion", "beta2", -0.1),
        ("rmsprop", "beta2", 1.5),
        ("adamw", "epsilon", -1),
        ("muon", "adam_beta1", 1),
        ("muon", "newton_schulz_steps", 0),
        ("soap", "precondition_every", 0.5),
        ("soap", "max_precondition_size", -1),
    ],
)
def test_bad_options_are_named(algo, name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        downhill.build(algo, bowl()[1]).get_updates(**{name: value})
