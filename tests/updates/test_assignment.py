"""Assigning to an optimizer's options while it runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import PLAIN, bowl, build, function, shared


def moves(optimizer, w, *changes, **options):
    """How far w moves in the first epoch, and in one more after each dict of `changes`."""
    epochs, points = optimizer.iterate(**options), [float(w.get_value())]
    for change in ({}, *changes):
        for name, value in change.items():
            setattr(optimizer, name, value)
        next(epochs)
        points.append(float(w.get_value()))
    return np.diff(points)


def test_numbers_take_effect_without_compiling(engine, compiled):
    w = shared(0.0)
    optimizer = build(-w, learning_rate=1, momentum=0.5, gradient_clip=2, **engine)
    changes = [{"learning_rate": 2}, {"momentum": 0}, {"gradient_clip": 0.25}, {"learning_rate": 0}]
    assert_allclose(moves(optimizer, w, *changes), [1, 2.5, 2, 0.5, 0])
    assert sorted(compiled) == ["evaluation", "training"]


def test_the_rate_can_be_scaled_and_a_schedule_replaced(engine, compiled):
    w = shared(0.0)
    optimizer = build(-w, learning_rate=lambda step: 8.0 + step, **engine)
    epochs = optimizer.iterate()
    next(epochs)
    optimizer.learning_rate = 4
    next(epochs)
    optimizer.learning_rate *= 0.5
    next(epochs)
    assert w.get_value() == 8 + 4 + 2
    assert compiled.count("training") == 1


def test_turning_a_stage_on_or_off_keeps_the_state(engine):
    w = shared(0.0)
    optimizer = build(-w, learning_rate=1, momentum=0.5, **engine)
    changes = [{"max_gradient_norm": 0.25}, {"max_gradient_norm": 0}]
    assert_allclose(moves(optimizer, w, *changes), [1, 0.75, 1.375])


def test_a_decay_given_as_a_half_life_is_assigned_as_a_decay(compiled):
    w = shared(0.0)
    optimizer = build(-w, "rmsprop", learning_rate=1, mode=PLAIN)
    found = moves(optimizer, w, {"ewma": 0, "epsilon": 0.25})
    assert found[1] == pytest.approx(1 / np.sqrt(0.25))
    assert compiled.count("training") == 1


def test_a_group_keeps_its_own_value(compiled):
    w, own = shared(0.0), shared(0.0)
    groups = [{"params": [own], "learning_rate": 5, "momentum": 0}]
    optimizer = build(-w - own, groups=groups, learning_rate=1, momentum=0.5, mode=PLAIN)
    assert_allclose(moves(optimizer, w, {"learning_rate": 2, "momentum": 0.25}), [1, 2.25])
    assert own.get_value() == 10
    assert compiled.count("training") == 1


def test_limits_can_change_in_mid_run():
    optimizer = build(bowl()[1], mode=PLAIN)
    epochs = optimizer.iterate(max_updates=9)
    next(epochs)
    optimizer.max_updates = 3
    assert len(list(epochs)) == 2


def test_an_assignment_is_the_default_of_later_runs(compiled):
    w = shared(0.0)
    optimizer = build(-w, mode=PLAIN)
    optimizer.learning_rate = 3
    assert [*moves(optimizer, w), *moves(optimizer, w, learning_rate=1)] == [3, 1]
    assert moves(optimizer, w) == 3
    assert compiled.count("training") == 1


def test_a_later_run_leaves_a_users_shared_rate_alone():
    w, rate = shared(0.0), shared(2.0)
    optimizer = build(-w, mode=PLAIN)
    assert moves(optimizer, w, learning_rate=rate) == 2
    assert moves(optimizer, w, learning_rate=1) == 1
    assert rate.get_value() == 2


def test_an_assignment_reaches_a_function_made_from_get_updates():
    w = shared(0.0)
    optimizer = build(-w)
    step = function([], [], optimizer.get_updates(learning_rate=1))
    optimizer.learning_rate = 7
    step()
    assert w.get_value() == 7


@pytest.mark.parametrize(
    "name, value", [("learning_rate", -1), ("average", 2), ("validate_every", 0)]
)
def test_a_bad_value_is_refused_at_once(name, value):
    optimizer = build(bowl()[1], average=0.5, mode=PLAIN)
    next(optimizer.iterate())
    with pytest.raises(ValueError, match=name):
        setattr(optimizer, name, value)


def test_a_call_overrides_a_default_under_its_other_spelling():
    w, loss = bowl(5.0)
    optimizer = build(loss, learning_rate=1, max_gradient_elem=3, mode=PLAIN)
    assert_allclose(moves(optimizer, w, gradient_clip=1), [-1])


@pytest.mark.parametrize("algo", ["sgd", "momentum", "adamw"])
def test_an_omitted_option_returns_to_its_default_without_compiling(algo, compiled):
    def second_run(forget):
        w, loss = bowl(5.0)
        optimizer = build(loss, algo, mode=PLAIN)
        moves(optimizer, w, learning_rate=0.1, momentum=0.5, patience=1)
        if forget:
            optimizer.get_updates()
        compiled.clear()
        return moves(optimizer, w, {}, {}), optimizer.patience, list(compiled)

    (expected, _, rebuilt), (found, patience, reused) = second_run(True), second_run(False)
    assert (rebuilt, reused, patience) == ([], [], 5)
    assert_allclose(found, expected)
