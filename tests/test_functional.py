import importlib.util
import pickle
from functools import partial

import numpy as np
import pytest
from support import PLAIN, T, bowl, function, lib, regression, shared, stream

import downhill


@pytest.mark.parametrize("given", ["loss", "gradients"])
@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("adam", {"weight_decay": 0.1, "max_global_norm": 1}),
        ("nag", {"momentum": 0.9, "learning_rate": downhill.schedules.linear(0.1, 0, 8)}),
        ("momentum", {"accumulate": 2, "bounds": {"w": (-0.5, 0.5)}}),
        ("esgd", {"rng": 0}),
    ],
)
def test_a_rule_steps_as_minimize_does(algo, options, given):
    options = {"learning_rate": 0.1, **options}
    w, loss, data = regression(20)
    downhill.minimize(
        loss,
        data,
        algo=algo,
        max_updates=6,
        restore_best=False,
        progress=False,
        mode=PLAIN,
        shuffle=False,
        **options,
    )
    expected = w.get_value()
    w.set_value(np.zeros(3))
    rule = pickle.loads(pickle.dumps(downhill.rule(algo, **options)))
    updates = rule(loss if given == "loss" else lib.grad(loss, [w]), [w])
    step = function(downhill.util.find_inputs_and_params(loss)[0], [], updates)
    for _ in range(6):
        step(*data)
    np.testing.assert_allclose(w.get_value(), expected, rtol=1e-10)


def test_a_gradient_need_not_come_from_a_loss():
    w, _ = bowl([1, 2])
    function([], [], downhill.rule("sgd", learning_rate=0.5)([T.constant([2.0, -2.0])], [w]))()
    assert w.get_value().tolist() == [0, 3]


def test_draws_in_a_gradient_are_fresh_at_each_step():
    w = shared([0.0])
    step = function([], w, downhill.rule("sgd")([stream().normal(size=(1,))], [w]))
    assert len(set(np.diff([step()[0] for _ in range(5)]).round(12))) == 4


def test_bad_arguments_are_named():
    w, loss = bowl()
    with pytest.raises(ValueError, match="unknown algo"):
        downhill.rule("adamm")
    with pytest.raises(TypeError, match="line search"):
        downhill.rule("lbfgs")(loss, [w])
    with pytest.raises(ValueError, match="2 gradients for 1 params"):
        downhill.rule("adam")([w, w], [w])
    with pytest.raises(ValueError, match="gradient for w has 0 axes"):
        downhill.rule("adam")([loss], [w])


def test_lazy_warns_that_gradients_hide_the_lookups():
    w, loss = bowl()
    with pytest.warns(UserWarning, match="lazy has no effect"):
        downhill.rule("adam", lazy=True)([lib.grad(loss, w)], [w])


ENGINE_NAMES = ["native", "library", *(["jax"] if importlib.util.find_spec("jax") else [])]


@pytest.mark.parametrize("name", ENGINE_NAMES)
def test_function_steps_as_the_librarys_does(name):
    found = []
    for make in (function, partial(downhill.function, engine=name)):
        w, loss, data = regression(20)
        updates = downhill.build("adam", loss).get_updates(learning_rate=0.1)
        step = make(downhill.util.find_inputs_and_params(loss)[0], [loss, 2 * w], updates)
        found.append([np.r_[tuple(step(*data))] for _ in range(4)] + [np.r_[0, w.get_value()]])
    np.testing.assert_allclose(*found, rtol=1e-10)


def test_function_gives_new_arrays_in_the_form_of_its_outputs():
    x, y = T.dvector("x"), T.lscalar("y")
    one, named = downhill.function([x, y], x * y), downhill.function([x], {"top": x.argmax()})
    first, second = one([1, 2], 3), one(y=2, x=np.ones(3))
    assert (first.tolist(), second.tolist()) == ([3, 6], [2, 2, 2])
    assert named([1, 5, 2]) == {"top": 1}
    assert named([1, 5, 2])["top"].dtype == "int64"


def test_function_draws_afresh_and_follows_set_value():
    w = shared(0)
    draw = downhill.function([], w + stream().uniform(size=()))
    assert len({float(draw()) for _ in range(5)}) == 5
    w.set_value(10.0)
    assert 10 < draw() < 11


def test_function_checks_each_call_however_like_the_last_it_is():
    i, x, total = T.lvector("i"), T.dvector("x"), shared(0)
    add = downhill.function([i, x], x[i], {total: total + x[i].sum()})
    rows, values = np.array([0, 1]), np.arange(1.0, 7)
    for data in (values[:3], values[3:], values[::2], values[:3].astype("int64"), [7, 8, 9]):
        for _ in range(2):
            assert add(rows, data).tolist() == list(data[:2])
    add(rows, values[:3])
    before = total.get_value()
    with pytest.raises(IndexError, match="out of range"):
        add(rows + 2, values[:3])
    with pytest.raises(ValueError, match="for 2 input"):
        add(rows)
    assert total.get_value() == before == 2 * (3 + 9 + 4 + 3 + 15) + 3


def test_function_names_bad_input():
    x, y = T.dmatrix("x"), T.lvector("y")
    pick = downhill.function([x, y], x[T.arange(y.shape[0]), y])
    with pytest.raises(IndexError, match="input y .* values from 0 to 5"):
        pick(np.ones((2, 3)), [0, 5])
    with pytest.raises(ValueError, match="input x"):
        pick(np.ones(3), [0])
    with pytest.raises(ValueError, match="y"):
        downhill.function([x], x[y])
