"""The models in JAX, trained by Optax."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..workloads import (
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    Workload,
    batch_source,
    epoch_loss,
    initial_params,
    make_batches,
    make_data,
)


def mlp(work, key, params, x, y):
    *hidden, (w_out, b_out) = zip(params[::2], params[1::2])
    for i, (w, b) in enumerate(hidden):
        x = getattr(jax.nn, work.activation)(x @ w + b)
        if work.dropout:
            keep = 1 - work.dropout
            x = x * jax.random.bernoulli(jax.random.fold_in(key, i), keep, x.shape) / keep
    return optax.softmax_cross_entropy_with_integer_labels(x @ w_out + b_out, y).mean()


def factor(work, key, params, i, j, rating):
    u, v = params
    return (((u[i] * v[j]).sum(axis=1) - rating) ** 2).mean()


def knowledge(work, key, params, head, relation, tail, wrong):
    entities, relations = params
    guess = entities[head] + relations[relation]
    near, far = (((guess - entities[k]) ** 2).sum(axis=1) for k in (tail, wrong))
    return jax.nn.relu(1 + near - far).mean()


def rosenbrock(work, key, params):
    (x,) = params
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


MODELS = {model.__name__: model for model in (mlp, factor, knowledge, rosenbrock)}
RULES = {
    "sgd": optax.sgd,
    "nag": lambda rate: optax.sgd(rate, MOMENTUM, nesterov=True),
    "adagrad": lambda rate: optax.adagrad(rate, 0.0, EPSILON),
    "adam": lambda rate: optax.adam(rate, BETA1, BETA2, EPSILON),
}


def _prepare(work: Workload):
    """Return the step function and the state that it starts from."""
    jax.config.update("jax_enable_x64", work.dtype == "float64")
    rule = RULES[work.algo](work.rate)

    def step(carry, batch):
        params, state, key = carry
        key, draw = jax.random.split(key) if work.dropout else (key, None)
        loss, grads = jax.value_and_grad(MODELS[work.model], 2)(work, draw, params, *batch)
        norms = []
        if work.streamed:
            norms = [(g * g).sum() for g in grads]
            grads = [g / jnp.maximum(jnp.sqrt(n), 1) for g, n in zip(grads, norms)]
        updates, state = rule.update(grads, state, params)
        return (optax.apply_updates(params, updates), state, key), (loss, norms)

    params = [jnp.array(p) for p in initial_params(work)]
    return step, (params, rule.init(params), jax.random.key(0))


def scanned(work: Workload) -> Iterator[float]:
    """The whole epoch in one ``lax.scan``."""
    step, carry = _prepare(work)
    epoch = jax.jit(lambda c, data: jax.lax.scan(step, c, data, work.steps), donate_argnums=0)
    data = [jnp.array(a.reshape(work.steps, work.batch, *a.shape[1:])) for a in make_data(work)]
    source = batch_source(work)
    while True:
        if work.streamed:
            data = [np.stack(column) for column in zip(*(source() for _ in range(work.steps)))]
        carry, (losses, _) = jax.block_until_ready(epoch(carry, data))
        yield epoch_loss(work, np.asarray(losses))


def stepped(work: Workload) -> Iterator[float]:
    """One jitted call for each batch, which XLA runs faster when the products are large."""
    step, carry = _prepare(work)
    step = jax.jit(step, donate_argnums=0)
    batches = make_batches(work, jnp.array)
    while True:
        losses = []
        for batch in batches:
            carry, (loss, _) = step(carry, batch)
            losses.append(loss)
        jax.block_until_ready(carry)
        yield epoch_loss(work, jax.device_get(losses))
