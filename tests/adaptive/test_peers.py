"""The NumPy formulas, which the rules are tested against, agree with Optax and torch."""

from operator import attrgetter

import numpy as np
import pytest
from formulas import FORMULAS, Quartic, flat
from numpy.testing import assert_allclose

STEPS = 25
BETAS = {"beta1": 0.7, "beta2": 0.8}
B = {"b1": 0.7, "b2": 0.8}
DECAY = {"weight_decay": 0.1}

# The peer's name and options, and then ours.
OPTAX = {
    "adamw": ("adamw", {**B, **DECAY}, {**BETAS, **DECAY}),
    "adamax": ("adamax", {}, {}),
    "nadam": ("nadam", {}, {}),
    "radam": ("radam", {}, {}),
    "adabelief": ("adabelief", {}, {}),
    "yogi": ("yogi", {}, {}),
    "lion": ("lion", DECAY, DECAY),
    "lamb": ("lamb", DECAY, DECAY),
    "lars": ("lars", DECAY, DECAY),
    "adafactor": ("adafactor", {"min_dim_size_to_factor": 0}, {}),
    "muon": ("contrib.muon", {}, {}),
    "schedulefree": ("contrib.schedule_free_adamw", DECAY, DECAY),
    "prodigy": ("contrib.prodigy", DECAY, DECAY),
}
TORCH = {
    "adam": ("Adam", {"betas": (0.7, 0.8), "amsgrad": True}, {**BETAS, "amsgrad": True}),
    "adamw": ("AdamW", {}, {}),
    "adamax": ("Adamax", {}, {}),
    "adafactor": ("Adafactor", DECAY, DECAY),
    "rprop": (
        "Rprop",
        {"step_sizes": (0, 100)},
        {"rprop_increase": 1.2, "rprop_decrease": 0.5},
    ),
}


@pytest.mark.parametrize("algo", OPTAX)
def test_optax(algo):
    optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")
    name, theirs, ours = OPTAX[algo]
    problem, path, rate = Quartic([(3, 4), (2,)]), [], 1.0 if algo == "prodigy" else 0.1
    with jax.enable_x64():
        rule = attrgetter(name)(optax)(learning_rate=rate, **theirs)
        params, update = problem.start, jax.jit(rule.update)
        state = rule.init([jax.numpy.asarray(p) for p in params])
        for _ in range(STEPS):
            steps, state = update(problem.gradients(params), state, params)
            params = shown = [p + np.asarray(step) for p, step in zip(params, steps)]
            if algo == "schedulefree":
                shown = optax.contrib.schedule_free_eval_params(state, params)
            path.append(flat(shown))
    expected = problem.expected(FORMULAS[algo], STEPS, learning_rate=rate, **ours)
    # Optax keeps Adafactor's decay in float32.
    assert_allclose(path, expected, rtol=0, atol=1e-6 if algo == "adafactor" else 1e-9)


@pytest.mark.parametrize("algo", TORCH)
def test_torch(algo):
    torch = pytest.importorskip("torch")
    name, theirs, ours = TORCH[algo]
    problem, path = Quartic(), []
    params = [torch.tensor(value) for value in problem.start]
    rule = getattr(torch.optim, name)(params, lr=0.25, **theirs)
    for _ in range(STEPS):
        for param, grad in zip(params, problem.gradients([p.numpy() for p in params])):
            param.grad = torch.tensor(grad)
        rule.step()
        path.append(flat(p.numpy() for p in params))
    expected = problem.expected(FORMULAS[algo], STEPS, learning_rate=0.25, **ours)
    assert_allclose(path, expected, rtol=0, atol=1e-9)
