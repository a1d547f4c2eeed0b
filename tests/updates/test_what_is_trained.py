"""Only parameters are trained, and every assignment takes effect or raises."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, bowl, build, lib, shared, train

import downhill


@pytest.mark.parametrize(
    "use",
    [lib.gradient.zero_grad, lib.gradient.disconnected_grad, T.floor, lambda x: x > 0, T.ones_like],
)
def test_what_gets_no_gradient_is_not_decayed(use):
    table, w = shared([1, 2], "table"), shared([0, 0], "w")
    result = train(((w - use(table)) ** 2).sum(), weight_decay=9, max_updates=2, mode=PLAIN)
    assert list(result.params) == ["w"]
    assert_array_equal(table.get_value(), [1, 2])


@pytest.mark.parametrize("dtype", ["int64", "complex128"])
def test_a_start_that_is_not_a_float(dtype):
    w, offset = shared(1, "w"), shared(300, "offset", dtype)
    loss = (w - abs(2 * offset)) ** 2
    with pytest.raises(TypeError, match=r"offset.*shared\(1.0\).*params="):
        train(loss, algo="lbfgs", mode=PLAIN)
    with pytest.warns(UserWarning, match="offset"):
        train(loss, max_updates=1, mode=PLAIN)
    train(loss, params=[w], algo="lbfgs", mode=PLAIN)
    assert_allclose(w.get_value(), 600)


@pytest.mark.filterwarnings("error::UserWarning")
def test_integers_that_index_or_count_are_no_cause_for_complaint():
    w, rows, count = shared([0, 0]), shared([0, 1, 1], dtype="int64"), shared(3, dtype="int64")
    train(((w[rows][:count] - 1) ** 2).sum() / count, algo="lbfgs", mode=PLAIN)
    assert_allclose(w.get_value(), 1)


def test_unfreezing_keeps_the_state_of_the_rest(engine):
    a, b = shared(0, "a"), shared(0, "b")
    optimizer = build(-a - b, groups=[{"params": b, "frozen": True}], momentum=0.5, **engine)
    epochs = optimizer.iterate(learning_rate=1)
    next(epochs)
    optimizer.groups = []
    next(epochs)
    optimizer.bounds = {b: (None, 2)}
    next(epochs)
    assert (a.get_value(), b.get_value()) == (1 + 1.5 + 1.75, 2)


@pytest.mark.parametrize("name", ["lr", "learning_rte", "engine", "params", "batch_size"])
def test_an_assignment_that_would_do_nothing_raises(name):
    optimizer = build(bowl()[1])
    with pytest.raises(AttributeError, match=name):
        setattr(optimizer, name, 1)
    optimizer.label = "the user's own"


@pytest.mark.parametrize("algo", sorted(set(downhill.adaptive.__all__) | {"NAG", "LBFGS", "LM"}))
def test_a_subclass_may_use_any_private_name_but_the_hooks(algo):
    rule = getattr(downhill, algo)
    optimizer = rule(bowl([[1.0, 2.0]] * 2)[1], mode=PLAIN, progress=False)
    optimizer.minimize(max_updates=1)
    private = {name for name in dir(optimizer) if name[0] == "_" and not name.endswith("__")}
    hooks = {"_prepare", "_get_updates_for", "_differentiate"}
    assert private == hooks | {"_loss", "_params", "_inputs"}
