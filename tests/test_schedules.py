import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import T, function, shared

import downhill
from downhill import schedules as s

STEPS = np.arange(60)
#: A schedule, and its values at some steps, worked out by hand.
KNOWN = [
    (s.linear(1, 0.2, 8), {0: 1, 2: 0.8, 8: 0.2, 50: 0.2}),
    (s.polynomial(1, 0.2, 8, power=2), {0: 1, 4: 0.4, 8: 0.2, 50: 0.2}),
    (s.exponential(0.8, 0.25, every=10), {0: 0.8, 5: 0.4, 20: 0.05}),
    (s.step(0.8, 0.5, every=7), {0: 0.8, 6: 0.8, 7: 0.4, 48: 0.8 / 64, 49: 0.8 / 128}),
    (s.cosine(1, 12, end=0.2), {0: 1, 4: 0.8, 6: 0.6, 12: 0.2, 50: 0.2}),
    (s.warm_restarts(1, 6), {0: 1, 3: 0.5, 6: 1, 8: 0.75}),
    (s.warm_restarts(1, 4, growth=3), {2: 0.5, 4: 1, 10: 0.5, 16: 1, 34: 0.5, 52: 1}),
    (s.one_cycle(1, 20), {0: 0.04, 3: 0.52, 6: 1, 20: 4e-6, 50: 4e-6}),
    (s.cyclic(0.2, 1, 2, 4, factor=0.5), {0: 0.2, 1: 0.6, 2: 1, 5: 0.4, 6: 0.2, 8: 0.6}),
    (s.warmup(0.8, 4), {0: 0, 1: 0.2, 4: 0.8, 50: 0.8}),
    (s.warmup(s.linear(1, 0, 10), 4, start=0.2), {0: 0.2, 2: 0.6, 4: 1, 9: 0.5}),
    (s.join([0.3, s.linear(1, 0, 10), 0.1], [5, 12]), {4: 0.3, 5: 1, 11: 0.4, 12: 0.1}),
]
each_known = pytest.mark.parametrize(("schedule", "values"), KNOWN, ids=lambda x: type(x).__name__)


@each_known
def test_numbers_and_symbols_give_the_known_values(schedule, values):
    schedule = pickle.loads(pickle.dumps(schedule))
    step = T.lscalar()
    symbolic = function([step], schedule(step))
    for at, value in values.items():
        assert isinstance(schedule(at), float)
        assert schedule(at) == pytest.approx(value, abs=1e-12)
        assert symbolic(at) == pytest.approx(value, abs=1e-12)


@each_known
def test_training_takes_each_steps_rate(schedule, values, engine):
    w = shared(0.0, "w")
    result = downhill.minimize(
        w, algo="sgd", learning_rate=schedule, max_steps=60, progress=False, **engine
    )
    rates = [row["learning_rate"] for row in result.history]
    np.testing.assert_allclose(rates, schedule(STEPS), atol=1e-12)
    assert w.get_value() == pytest.approx(-schedule(STEPS).sum())


def test_values_match_optax():
    optax = pytest.importorskip("optax")
    line, wave = optax.linear_schedule(0.5, 0.1, 17), optax.cosine_decay_schedule(0.5, 23, 0.2)
    for ours, theirs in [
        (s.linear(0.5, 0.1, 17), line),
        (s.cosine(0.5, 23, 0.1), wave),
        (s.polynomial(0.5, 0.1, 33, 0.7), optax.polynomial_schedule(0.5, 0.1, 0.7, 33)),
        (s.exponential(0.5, 0.3, 11), optax.exponential_decay(0.5, 11, 0.3)),
        (s.step(0.5, 0.3, 11), optax.exponential_decay(0.5, 11, 0.3, staircase=True)),
        (s.one_cycle(0.5, 47), optax.cosine_onecycle_schedule(47, 0.5)),
        (s.warmup(s.cosine(0.5, 40), 9), optax.warmup_cosine_decay_schedule(0, 0.5, 9, 49)),
        (
            s.join([s.linear(0.5, 0.1, 17), s.cosine(0.5, 23, 0.1)], [13]),
            optax.join_schedules([line, wave], [13]),
        ),
    ]:
        np.testing.assert_allclose(
            ours(STEPS), list(map(theirs, STEPS)), atol=1e-6, err_msg=repr(ours)
        )


def test_values_match_torch():
    torch = pytest.importorskip("torch")
    for ours, name, arguments in [
        (s.warm_restarts(1, 7, 1, 0.1), "CosineAnnealingWarmRestarts", (7, 1, 0.1)),
        (s.warm_restarts(1, 3, 2, 0.1), "CosineAnnealingWarmRestarts", (3, 2, 0.1)),
        (s.cyclic(0.1, 1, 5, 8), "CyclicLR", (0.1, 1, 5, 8)),
        (s.cyclic(0.1, 1, 6, factor=0.5), "CyclicLR", (0.1, 1, 6, None, "triangular2")),
        (s.step(1, 0.3, 11), "StepLR", (11, 0.3)),
    ]:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        theirs = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments)
        for step in STEPS:
            assert ours(step) == pytest.approx(theirs.get_last_lr()[0]), (ours, step)
            optimizer.step()
            theirs.step()


@given(st.integers(2, 5000), st.integers(1, 10), st.integers(1, 7))
def test_restarts_fall_on_their_exact_step(period, growth, count):
    restart = sum(period * growth**i for i in range(count))
    schedule = s.warm_restarts(1, period, growth)
    assert schedule(restart) == pytest.approx(1)
    assert schedule(restart - 1) < 0.51


def test_a_joined_function_gets_its_own_whole_steps():
    assert s.join([0, lambda step: step & 3], [2])(np.arange(7)).tolist() == [0, 0, 0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (s.linear, (1, 0, 0), "steps"),
        (s.cosine, (1, 0.01), "steps"),
        (s.cosine, (np.nan, 10), "start"),
        (s.cosine, (None, 10), "start"),
        (s.linear, (1, -1, 10), "end"),
        (s.step, (1, 0, 10), "factor"),
        (s.one_cycle, (1, 10, 10), "steps"),
        (s.warmup, ("cosine", 10), "schedule"),
        (s.join, ([1, 2], []), "boundaries"),
        (s.join, ([1, 2], 5), "boundaries"),
        (s.join, ([1, 2, 3], [5, 5]), "boundaries"),
    ],
)
def test_a_bad_setting_is_named(kind, arguments, name):
    with pytest.raises(ValueError, match=f"{kind.__name__}: {name} must"):
        kind(*arguments)
