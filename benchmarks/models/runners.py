"""A model of `kinds`, trained with Adam by downhill or by Optax in ``lax.scan``."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

from ..harness import measure
from ..runners.interface import require_native_engine
from ..workloads import BETA1, BETA2, EPSILON
from .kinds import MODELS, Model

STEPS, RATE = 40, 1e-3
_FUNCTIONS = "arange sqrt exp log maximum tanh sin softplus sigmoid softmax log_softmax erf gammaln"


def _module(*sources) -> SimpleNamespace:
    """Each function, from the first source that has it."""
    names = _FUNCTIONS.split()
    return SimpleNamespace(
        **{name: getattr(s, name) for s in reversed(sources) for name in names if hasattr(s, name)}
    )


def _downhill(model: Model) -> Iterator[float]:
    import pytensor
    import pytensor.tensor as pt

    import downhill

    require_native_engine()
    values, data = model.arrays(STEPS)
    params = list(map(pytensor.shared, values))
    inputs = [pt.tensor(dtype=a.dtype, shape=[None] * a.ndim) for a in data]
    loss = model.loss(_module(pt, pt.special), params, *inputs)
    optimizer = downhill.build("adam", loss, params, inputs, progress=False, validate_every=10**9)
    dataset = downhill.Dataset(data, batch_size=model.batch, shuffle=False)
    return (monitors["loss"] for monitors, _ in optimizer.iterate(dataset, learning_rate=RATE))


def _optax(model: Model) -> Iterator[float]:
    import jax
    import jax.numpy as jnp
    import optax

    module, rule = _module(jnp, jax.nn, jax.scipy.special), optax.adam(RATE, BETA1, BETA2, EPSILON)

    def step(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(model.loss, 1)(module, params, *batch)
        updates, state = rule.update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    epoch = jax.jit(lambda carry, data: jax.lax.scan(step, carry, data), donate_argnums=0)
    params, data = jax.device_put(model.arrays(STEPS))
    data = [a.reshape(STEPS, model.batch, *a.shape[1:]) for a in data]
    carry = params, rule.init(params)
    while True:
        carry, losses = jax.block_until_ready(epoch(carry, data))
        yield np.asarray(losses).mean()


def run(runner: str, name: str) -> dict:
    return measure({"pytensor": _downhill, "optax": _optax}[runner](MODELS[name]), STEPS)
