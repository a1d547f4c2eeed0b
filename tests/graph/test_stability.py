"""Values and gradients at extreme arguments, against closed forms."""

import numpy as np
import pytest
from scipy import special
from support import PLAIN, THEANO, T, function, lib, scan, shared, sigmoid, softmax

from downhill import graph
from downhill.data.batches import ONCE, Batches
from downhill.engines import Engine, Step

LIBRARY = graph.library_of(lib.shared(0.0))
pytensor_only = pytest.mark.skipif(THEANO, reason="Theano lacks this")

#: A formula, an argument, and there its value and its slope.
FORMULAS = [
    (lambda x: T.log(1 + T.exp(x)), 800, 800, 1),
    (lambda x: T.log1p(T.exp(x)), 800, 800, 1),
    (lambda x: T.log(sigmoid(x)), -800, -800, 1),
    (lambda x: T.log(1 - sigmoid(x)), 800, -800, -1),
    (lambda x: T.log1p(-sigmoid(x)), 40, -40, -1),
    (lambda x: T.log(1 / (1 + T.exp(-x))), -800, -800, 1),
    (lambda x: T.log(1 - 1 / (1 + T.exp(-x))), 40, -40, -1),
    (lambda x: T.exp(x) / (1 + T.exp(x)), 800, 1, 0),
    (lambda x: sigmoid(-x) * T.exp(x), 800, 1, 0),
    (lambda x: 1 - sigmoid(x), 40, np.exp(-40), -np.exp(-40)),
    (lambda x: T.log(1 + x), 1e-20, 1e-20, 1),
    (lambda x: T.exp(x) - 1, 1e-20, 1e-20, 1),
    (lambda x: 1 - T.erf(x), 10, 2.0884875837625446e-45, -4.1976562313544169e-44),
    (lambda x: T.log(T.erfc(x)), 30, -903.9741171106439, -60.03329639),
    (lambda x: T.log(T.exp(x) + T.exp(x - 900)), 800, 800, 1),
    (lambda x: T.log(T.exp(T.stack([x, -x])).sum()), 800, 800, 1),
    (lambda x: T.log(softmax(T.stack([x, -x]).reshape((1, 2))))[0, 1], 800, -1600, -2),
    *[
        pytest.param(*case, marks=pytensor_only)
        for case in [
            (lambda x: T.exp(2 * x) / T.exp(2 * x - 1) * x, 800, 800 * np.e, np.e),
            (lambda x: T.exp(x) * T.exp(1 - x) * x, 800, 800 * np.e, np.e),
            (lambda x: T.log(T.exp(x)), 800, 800, 1),
            (lambda x: T.log(1 - T.exp(x)), -1e-20, np.log(1e-20), -1e20),
            (lambda x: T.log(T.exp(x) - T.exp(x - 900)), 800, 800, 1),
            (lambda x: T.log(T.prod(T.exp(T.stack([x, x])))), 400, 800, 2),
        ]
    ],
]


def natively(outputs):
    program = Engine("native").compile(Step(LIBRARY, [], [], arrays=outputs), "a test")
    program.run(Batches([], None, ONCE, 1))
    return program.arrays


@pytest.mark.parametrize("formula, argument, value, slope", FORMULAS)
def test_a_formula_at_an_extreme_argument(formula, argument, value, slope):
    x = shared([argument])
    (stable,) = LIBRARY.stabilize([formula(x[0])])
    found = natively([stable, lib.grad(stable, x)[0]])
    np.testing.assert_allclose(found, [value, slope], rtol=1e-6)


@pytensor_only
@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_the_slope_of_a_log_sum_exp_is_the_softmax(axis):
    values = (np.random.RandomState(0).randn(2, 3, 4) + 1e4).astype("float32")
    values[0, 0, 0], values[1, 1, :2] = -np.inf, 1e4 + 5
    x = shared(values, dtype="float32")
    (total,) = LIBRARY.stabilize([T.logsumexp(x, axis=axis).sum()])
    (slopes,) = natively([lib.grad(total, x)])
    np.testing.assert_allclose(slopes, special.softmax(values.astype(float), axis), rtol=1e-5)


def test_formulas_inside_a_loop():
    x = shared([800.0, -800.0])
    (total,) = LIBRARY.stabilize([scan(lambda row: T.log(1 + T.exp(row)), x).sum()])
    np.testing.assert_allclose(function([], lib.grad(total, x))(), [1, 0])


def test_what_alters_gradients_survives():
    x = shared([1.0])
    clipped, held = lib.gradient.grad_clip(x, -0.1, 0.1), lib.gradient.disconnected_grad(x)
    (loss,) = LIBRARY.stabilize([(T.log(1 + T.exp(clipped)) + T.log(sigmoid(held))).sum()])
    np.testing.assert_allclose(function([], lib.grad(loss, x))(), [0.1])


def test_a_graph_with_nothing_to_gain_stays_as_written():
    x = shared([1.0])
    loss = (T.log(2 + x * T.exp(x)) + x / x).sum()
    assert LIBRARY.stabilize([loss]) == [loss]


def test_a_long_product_is_simplified_in_parts():
    h = x = shared([0.3, -0.2])
    for _ in range(15):
        h = sigmoid(h * 3) + x * x
    outputs = [lib.grad(T.log(h).sum(), x)]
    np.testing.assert_allclose(natively(outputs), function([], outputs)())


@pytensor_only
def test_a_recurrence_that_is_written_out():
    x = shared(0.5)
    h, value, slope = x, 0.5, 1.0
    for _ in range(40):
        h, new = T.sqrt(1 + x * h**2), (1 + 0.5 * value**2) ** 0.5
        value, slope = new, (value**2 + value * slope) / (2 * new)
    np.testing.assert_allclose(natively([h, lib.grad(h, x)]), [value, slope])


def test_a_failed_parameter_check_means_no_density():
    pm = pytest.importorskip("pymc")
    (loss,) = LIBRARY.stabilize([-pm.logp(pm.Normal.dist(0, shared(-1.0)), np.ones(2)).sum()])
    assert function([], loss)() == natively([loss])[0] == np.inf


@pytensor_only
def test_axes_with_names():
    xt = pytest.importorskip("pytensor.xtensor")
    weights, w = xt.as_xtensor(T.constant([1.0, 2.0]), dims=["a"]), shared([3.0, 4.0])
    assert natively([(xt.as_xtensor(w, dims=["a"]) * (2 * weights)).sum().values]) == [22]


@pytest.mark.parametrize(
    "flags", [{"optimizer": "None"}, {"optimizer_excluding": "stabilize"}, {"warn_float64": "warn"}]
)
def test_settings_that_only_the_library_honours(flags, monkeypatch):
    assert Engine().planned(LIBRARY) == "native"
    assert Engine(mode=PLAIN).planned(LIBRARY) == "library"
    settings = {n: getattr(lib.config, n) for n in dir(lib.config) if n.startswith(_SETTINGS)}
    monkeypatch.setattr(lib, "config", type("Config", (), {**settings, **flags}))
    assert Engine().planned(LIBRARY) == "library"


_SETTINGS = ("mode", "optimizer", "warn_float64", "linker", "device")
