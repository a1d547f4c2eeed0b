"""SGD, Momentum, NAG and WeightDecay against their formulas, written out in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import PLAIN, bowl, build, function, path, shared

import downhill

START, CURVATURE = np.array([1.5, -0.5, 1.0]), np.array([1.0, 3.0, 0.2])


def model():
    """A loss that isn't quadratic, so that where the gradient is taken matters."""
    w = shared(START, "w")
    return w, (CURVATURE * w**2 + w**4 / 4).sum()


def slope(p):
    return 2 * CURVATURE * p + p**3


def formula(steps, rate=0.05, mu=0.0, ahead=False, rho=0.0, decay=0.0):
    p, v, points = START, 0.0, []
    for _ in range(steps):
        v = mu * v - rate * slope(p + mu * v if ahead else p) - rho * p
        p = p + v - rate * decay * p
        points.append(p)
    return np.array(points)


CASES = [
    ("sgd", {}, {}),
    ("sgd", {"momentum": 0.5, "nesterov": True}, {"mu": 0.5, "ahead": True}),
    ("momentum", {}, {"mu": 0.9}),
    ("momentum", {"momentum": 0.3, "weight_decay": 0.2}, {"mu": 0.3, "decay": 0.2}),
    ("nag", {}, {}),
    ("nag", {"momentum": 0.9, "nesterov": False}, {"mu": 0.9, "ahead": True}),
    ("weightdecay", {}, {"rho": 1e-4}),
    ("weightdecay", {"decay_rate": 0.1, "momentum": 0.5}, {"rho": 0.1, "mu": 0.5}),
    ("weightdecay", {"weight_decay": 0.2}, {"decay": 0.2}),
]


def by_hand(optimizer, param, steps, **options):
    step = function([], [], optimizer.get_updates(**options))
    return np.array([(step(), param.get_value())[1] for _ in range(steps)])


@pytest.mark.parametrize("algo, options, terms", CASES)
def test_get_updates_follows_the_formula(algo, options, terms):
    w, loss = model()
    found = by_hand(build(loss, algo), w, 12, learning_rate=0.05, **options)
    assert_allclose(found, formula(12, **terms), rtol=1e-10)


@pytest.mark.parametrize("algo, options, terms", CASES)
def test_iterate_follows_the_formula(engine, algo, options, terms):
    w, loss = model()
    found = path(build(loss, algo, **engine), w, max_updates=12, learning_rate=0.05, **options)
    assert_allclose(found, formula(12, **terms), rtol=1e-10)


@given(st.floats(0, 0.08), st.floats(0, 0.95), st.floats(0, 0.2), st.booleans())
def test_any_settings_follow_the_formula(rate, mu, rho, ahead):
    w, loss = model()
    options = {"learning_rate": rate, "momentum": mu, "decay_rate": rho, "nesterov": ahead}
    found = by_hand(downhill.WeightDecay(loss), w, 4, **options)
    assert_allclose(found, formula(4, rate, mu, ahead, rho), rtol=1e-9, atol=1e-12)


def test_nag_measures_training_monitors_at_the_look_ahead_point(engine):
    w, loss = bowl([1.0])
    optimizer = build(loss, "nag", monitors={"w": w.sum()}, **engine)
    epochs = optimizer.iterate(max_updates=2, learning_rate=0.1, momentum=0.5)
    assert [train["w"] for train, _ in epochs] == pytest.approx([1, 0.8 + 0.5 * -0.2])


def test_a_weight_without_gradient_decays_geometrically(engine):
    w = shared([1.0, 2.0])
    found = path(build(w[0] ** 2, "weightdecay", **engine), w, max_updates=5, decay_rate=0.1)
    assert_allclose(found[:, 1], 2 * 0.9 ** np.arange(1, 6))


@pytest.mark.parametrize(
    "options, clipped",
    [
        ({"max_gradient_norm": 2}, [1.2, -1.6, 1]),
        ({"max_gradient_elem": 2}, [2, -2, 1]),
        ({"max_gradient_clip": 2}, [2, -2, 1]),
        ({"gradient_clip": 2, "max_gradient_norm": 0.1}, [2, -2, 1]),
        ({"max_gradient_norm": 50}, [3, -4, 1]),
    ],
)
def test_clipping_treats_each_parameter_apart(engine, options, clipped):
    a, b = shared([0, 0]), shared(0)
    loss = (a * np.array([3.0, -4.0])).sum() + b
    next(build(loss, **engine).iterate(learning_rate=1, **options))
    assert_allclose([*-a.get_value(), -b.get_value()], clipped)


def test_clipping_leaves_a_zero_gradient_and_tames_one_whose_square_overflows(engine):
    a, b = shared([0, 0], dtype="float32"), shared([0, 0], dtype="float32")
    loss = (a * np.float32([3e30, 4e30])).sum() + (b * b).sum()
    next(build(loss, **engine).iterate(learning_rate=1, max_gradient_norm=1))
    assert_allclose([a.get_value(), b.get_value()], [[-0.6, -0.8], [0, 0]], rtol=1e-6)


def test_the_rate_and_the_momentum_may_be_shared_variables(engine):
    w, loss = bowl([1.0])
    rate, momentum = shared(0.1), shared(0.0, dtype="float32")
    epochs = build(loss, **engine).iterate(learning_rate=rate, momentum=momentum)
    next(epochs)
    rate.set_value(np.array(0.25))
    momentum.set_value(np.array(0.5, "float32"))
    next(epochs)
    assert_allclose(w.get_value(), [0.8 + 0.5 * -0.2 - 0.25 * 1.6])


def test_options_are_readable_as_attributes():
    optimizer = build(bowl()[1], mode=PLAIN)
    defaults = {"momentum": 0, "nesterov": False, "patience": 5, "validate_every": 10}
    defaults.update(min_improvement=0, max_gradient_norm=0, max_gradient_elem=0)
    optimizer.get_updates()
    assert {name: getattr(optimizer, name) for name in defaults} == defaults
    assert function([], optimizer.learning_rate)() == 1e-4
    chosen = dict(zip(defaults, [0.5, True, 2, 3, 0.1, 7, 8]))
    next(optimizer.iterate(learning_rate=0.25, **chosen))
    assert {name: getattr(optimizer, name) for name in chosen} == chosen
    assert optimizer.learning_rate.eval() == 0.25


def test_an_odd_momentum_runs_with_a_warning():
    optimizer = build(bowl()[1], mode=PLAIN)
    with pytest.warns(UserWarning, match="momentum=10"):
        next(optimizer.iterate(momentum=10))
    assert optimizer.momentum == 10


@pytest.mark.parametrize("name", ["sgd", "Nag", "MOMENTUM", "weightDecay"])
def test_rules_are_named_in_any_letter_case(name):
    optimizer = build(bowl()[1], name)
    assert type(optimizer).__name__.lower() == name.lower()
    assert isinstance(optimizer, downhill.first_order.SGD)
