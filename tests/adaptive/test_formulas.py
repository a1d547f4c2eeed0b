"""Every rule follows its published formula, step for step."""

import numpy as np
import pytest
from formulas import FORMULAS, Quartic, half
from numpy.testing import assert_allclose

STEPS = 14
ADAM = {"learning_rate": 0.1, "beta1": 0.7, "beta2": 0.8, "epsilon": 0.01, "weight_decay": 0.1}
RELATIVES = ["adam", "adamw", "adamax", "nadam", "radam", "adabelief", "yogi", "lamb"]
OPTIONS = {
    "rprop": {
        "learning_rate": 0.3,
        "rprop_increase": 1.2,
        "rprop_decrease": 0.5,
        "rprop_min_step": 0.05,
        "rprop_max_step": 0.5,
    },
    "adagrad": {"learning_rate": 0.3, "rms_regularizer": 0.5},
    "rmsprop": {"learning_rate": 0.02, "rms_halflife": 5, "rms_regularizer": 0.1, "momentum": 0.5},
    "adadelta": {"learning_rate": 5, "rms_halflife": 5, "rms_regularizer": 1e-3},
    **{algo: {**ADAM, "amsgrad": True} for algo in RELATIVES},
    "lion": {"learning_rate": 0.1, "beta1": 0.7, "beta2": 0.8, "weight_decay": 0.1},
    "lars": {"learning_rate": 2, "momentum": 0.5, "trust_coefficient": 0.02, "weight_decay": 0.1},
    "adafactor": {"learning_rate": 0.25, "epsilon": 0.01, "weight_decay": 0.1},
    "muon": {"learning_rate": 0.1, "beta1": 0.8, "weight_decay": 0.1, "newton_schulz_steps": 3},
    "soap": {"learning_rate": 0.1, "beta1": 0.7, "beta2": 0.8, "precondition_every": 3},
    "schedulefree": {"learning_rate": 0.1, "beta1": 0.7, "beta2": 0.8, "weight_decay": 0.1},
    "relativeadam": {"learning_rate": 0.3, "beta1": 0.7, "beta2": 0.8, "average": None},
    "prodigy": {"learning_rate": 0.9, "beta1": 0.7, "beta2": 0.8, "weight_decay": 0.1},
}


def check(algo, shapes, engine=None, **options):
    problem = Quartic(shapes)
    expected = problem.expected(FORMULAS[algo], STEPS, **options)
    # In SOAP's first basis the gradient is diagonal, so rounding errors get divided by epsilon.
    tolerance = 1e-5 if algo == "soap" else 1e-9
    assert_allclose(problem.path(algo, STEPS, engine, **options), expected, rtol=0, atol=tolerance)


# A null space of two dimensions would leave SOAP's eigenvectors undetermined.
SHAPES = [(3, 4), (2,), ()]


@pytest.mark.parametrize("algo", FORMULAS)
def test_defaults_through_get_updates(algo):
    check(algo, SHAPES)


@pytest.mark.parametrize("algo", FORMULAS)
def test_other_options_on_each_engine(algo, engine):
    check(algo, SHAPES, engine, **OPTIONS[algo])


@pytest.mark.parametrize("algo", ["adafactor", "muon", "soap"])
def test_tall_matrices_and_arrays_of_three_axes(algo, engine):
    check(algo, [(4, 3), (5, 2, 2)], engine, **OPTIONS[algo])


@pytest.mark.parametrize("shape", [(3, 9), (9, 3)])
def test_soap_leaves_a_long_side_unrotated(shape):
    check("soap", [shape], max_precondition_size=4, **OPTIONS["soap"])


def test_beta1_decay():
    check("adam", [(3,)], beta1_decay=0.9, **ADAM)


def test_schedule_free_weights_its_average_by_a_warm_up_from_zero():
    check("schedulefree", [(3,)], learning_rate=lambda step: step / 256.0)


@pytest.mark.parametrize("algo", ["adam", "adamw"])
def test_half_lives_and_the_older_spelling_of_epsilon(algo):
    problem = Quartic([(3,)])
    path = problem.path(algo, STEPS, beta1_halflife=3, beta2_halflife=20, rms_regularizer=0.1)
    expected = problem.expected(FORMULAS[algo], STEPS, beta1=half(3), beta2=half(20), epsilon=0.1)
    assert_allclose(path, expected, rtol=1e-10)


@pytest.mark.parametrize("algo", ["lamb", "lars", "adafactor"])
def test_relative_steps_leave_zero(algo):
    problem = Quartic([(2, 3), ()])
    problem.start = [np.zeros_like(value) for value in problem.start]
    path = problem.path(algo, 5)
    assert path.all()
    assert_allclose(path, problem.expected(FORMULAS[algo], 5), rtol=1e-10)
