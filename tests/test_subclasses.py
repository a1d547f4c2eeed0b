"""Users' own rules, in each of the ways that one can be written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import PLAIN, T, bowl, build, function, lib, path, regression, shared, stream, train

import downhill
from downhill.util import as_float, find_inputs_and_params, shared_like


class Smoothed(downhill.Optimizer):
    """Written with the hooks."""

    def _prepare(self, smoothing=0.5, **kwargs):
        self.smoothing = as_float(smoothing)
        super()._prepare(**kwargs)

    def _get_updates_for(self, param, grad):
        mean = shared_like(param, "mean")
        new_mean = self.smoothing * mean + (1 - self.smoothing) * grad
        yield mean, new_mean
        yield param, self.learning_rate * new_mean


class Drifting(downhill.SGD):
    """Alters what its base class yields."""

    def get_updates(self, drift=0.0, **kwargs):
        for variable, value in super().get_updates(**kwargs):
            yield variable, value - drift if variable in self._params else value


class Differentiating(downhill.Optimizer):
    """Overrides only get_updates, and takes the gradients that the base class offers."""

    def get_updates(self, **kwargs):
        self._prepare(**kwargs)
        return [(p, p - self.learning_rate * g) for p, g in self._differentiate()]


class FromScratch(downhill.Optimizer):
    """Overrides only get_updates, and does everything itself."""

    def get_updates(self, size=0.1, **kwargs):
        return {p: p - size * lib.grad(self._loss, p) for p in self._params}


def smoothed(steps, smoothing, mu=0.0):
    p, m, v, points = 5.0, 0.0, 0.0, []
    for _ in range(steps):
        m = smoothing * m + (1 - smoothing) * 2 * p
        v = mu * v - 0.1 * m
        p += v
        points.append([p])
    return points


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hooks_give_options_state_and_momentum(engine, dtype):
    w = shared([5.0], "w", dtype)
    optimizer = build((w * w).sum(), "SMOOTHED", **engine)
    found = path(optimizer, w, max_updates=6, learning_rate=0.1, smoothing=0.25, momentum=0.5)
    assert found.dtype == dtype
    assert_allclose(found, smoothed(6, 0.25, 0.5), rtol=1e-5)


def test_own_state_outlasts_a_change_of_own_options_until_reset():
    w, loss = bowl()
    optimizer = Smoothed(loss, mode=PLAIN, learning_rate=0.1, progress=False)
    epochs = optimizer.iterate()
    next(epochs)  # the mean is 5 and w is 4.5
    optimizer.smoothing = 1
    next(epochs)
    assert_allclose(w.get_value(), [4.0])
    optimizer.reset()
    next(epochs)
    assert_allclose(w.get_value(), [4.0])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "rule, options, expected",
    [
        (Drifting, {"learning_rate": 0.1, "drift": 0.5}, [3.5, 2.3, 2]),
        (Differentiating, {"learning_rate": 0.2, "max_gradient_elem": 8}, [3.4, 2.04, 2]),
        (FromScratch, {"size": 0.1, "learning_rate": 0.1, "weight_decay": 1}, [3.5, 2.45, 2]),
    ],
)
def test_overriding_get_updates_keeps_the_shared_stages(engine, rule, options, expected):
    w, loss = bowl()
    optimizer = rule(loss, bounds={w: (2, None)}, progress=False, **engine)
    assert_allclose(path(optimizer, w, max_updates=3, **options)[:, 0], expected)

    w.set_value(np.array([5.0]))
    step = function([], [], optimizer.get_updates(**options))
    assert_allclose([(step(), w.get_value()[0])[1] for _ in range(3)], expected)


def test_a_rule_with_its_own_gradients_is_told_what_it_misses():
    optimizer = FromScratch(bowl()[1])
    with pytest.warns(UserWarning, match="max_global_norm has no effect"):
        optimizer.get_updates(max_global_norm=1)
    with pytest.raises(ValueError, match="accumulate needs"):
        optimizer.get_updates(accumulate=2)


def test_an_option_that_a_subclass_converts_is_converted_in_every_run():
    class Doubled(downhill.SGD):
        def _prepare(self, learning_rate=1, **kwargs):
            super()._prepare(learning_rate=2 * learning_rate, **kwargs)

    w = shared(0.0)
    optimizer = Doubled(1 * w, mode=PLAIN, progress=False)
    optimizer.minimize(max_updates=1, learning_rate=1)
    optimizer.minimize(max_updates=1, learning_rate=10)
    assert w.get_value() == -22


@pytest.mark.filterwarnings("error::UserWarning")
def test_minimize_passes_a_constructor_its_keywords():
    class Scaled(downhill.Optimizer):
        def __init__(self, *args, scale=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

        def _get_updates_for(self, param, grad):
            yield param, self.scale * grad

    w, loss = bowl()
    train(loss, algo=Scaled, scale=0.25, max_updates=1, mode=PLAIN)
    assert w.get_value() == 2.5


def test_minimize_runs_an_overridden_iterate():
    seen = []

    class Watched(downhill.SGD):
        def iterate(self, *args, **kwargs):
            for pair in super().iterate(*args, **kwargs):
                seen.append(pair)
                yield pair

    _, loss, data = regression()
    assert train(loss, data, algo="watched", max_updates=3, mode=PLAIN).stop_reason == "max_updates"
    assert len(seen) == 3


def test_a_rule_without_a_hook_says_which_to_define():
    with pytest.raises(NotImplementedError, match="_get_updates_for"):
        downhill.Optimizer(bowl()[1]).get_updates()


def test_shared_like_copies_the_shape_and_the_dtype():
    state = shared_like(shared(np.ones((2, 3)), "w", "float32"), "sum", 4)
    assert (state.name, state.dtype) == ("w_sum", "float32")
    assert state.get_value().tolist() == [[4] * 3] * 2


def test_as_float_takes_numbers_and_symbols():
    values = [as_float(3), as_float(shared(3, dtype="int32"))]
    assert {value.dtype for value in values} == {lib.config.floatX}
    assert function([], values)() == [3, 3]


def test_inputs_and_params_are_found_in_order_of_creation():
    y, b, x, a = T.dvector(), shared(1.0), T.dvector(), shared(2.0)
    noise, count = stream().normal(size=x.shape), shared(3, dtype="int64")
    assert find_inputs_and_params((a * x + b * y + noise).sum() / count) == ([y, x], [b, a])


class DecaysFirst(downhill.SGD):
    def _prepare(self, weight_decay=0.5, **kwargs):
        self.weight_decay = weight_decay
        super()._prepare(**kwargs)

    def _get_updates_for(self, param, grad):
        yield param, self.learning_rate * (grad + self.weight_decay * param)


class DecaysLast(DecaysFirst):
    def _prepare(self, weight_decay=0.5, **kwargs):
        super()._prepare(**kwargs)
        self.weight_decay = weight_decay


class DecaysFromTheStart(downhill.SGD):
    def __init__(self, *args, weight_decay=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight_decay = weight_decay

    _get_updates_for = DecaysFirst._get_updates_for


@pytest.mark.parametrize("rule", [DecaysFirst, DecaysLast, DecaysFromTheStart])
def test_a_rule_with_its_own_weight_decay_decays_once(rule):
    w, loss = bowl(1.0)
    optimizer = build(loss, rule, learning_rate=0.1, weight_decay=1, mode=PLAIN)
    assert_allclose(path(optimizer, w, max_updates=1), [0.7])


def test_a_rule_may_keep_its_random_stream_in_rng():
    class Langevin(downhill.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rng = stream()

        def _get_updates_for(self, param, grad):
            yield param, self.rng.uniform(size=(1,))

    w, loss = bowl()
    steps = np.diff(path(build(loss, Langevin, mode=PLAIN), w, max_updates=4, rng=0)[:, 0])
    assert len(set(steps)) == 3


def test_a_rule_may_set_its_own_early_stopping():
    class Hasty(downhill.SGD):
        def _prepare(self, **kwargs):
            super()._prepare(**kwargs)
            self.patience, self.validate_every = 1, 2

    assert len(train(bowl()[1], algo=Hasty, learning_rate=0, mode=PLAIN).history) == 4


def test_validation_goes_through_an_overridden_evaluate():
    class Contrary(downhill.SGD):
        def evaluate(self, dataset):
            return {"extra": 1.0, "loss": -super().evaluate(dataset)["loss"]}

    w, loss, data = regression()
    result = train(loss, data, algo=Contrary, learning_rate=0.1, max_updates=3, mode=PLAIN)
    assert result[1] == {"extra": 1.0, "loss": pytest.approx(-np.mean(data[1] ** 2))}
    assert not w.get_value().any()


def test_an_option_taken_from_the_keywords_is_known(engine, recwarn):
    class Scaled(downhill.SGD):
        def _prepare(self, **kwargs):
            self.gain = kwargs.pop("gain", 1)
            super()._prepare(**kwargs)

        def _get_updates_for(self, param, grad):
            yield param, self.gain * self.learning_rate * grad

    w, loss = bowl()
    optimizer = build(loss, Scaled, learning_rate=0.1, **engine)
    assert_allclose(path(optimizer, w, gain=2, max_updates=1), [[3]])
    assert not recwarn.list
    with pytest.warns(UserWarning, match="gian"):
        optimizer.minimize(gian=2, max_updates=1)
