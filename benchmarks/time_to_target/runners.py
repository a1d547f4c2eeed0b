"""A runner compiles once, and then trains any number of times."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from .tasks import Task

Done = Callable[[float], bool]  # is given the validation loss after each epoch
Runner = Callable[[float, int, Done], None]  # trains at a rate, from a seed, until done


def _module(arrays, **own) -> SimpleNamespace:
    common = ("dot", "tanh", "arange", "maximum")
    return SimpleNamespace(**{name: getattr(arrays, name) for name in common}, **own)


def for_downhill(algo: str) -> Callable[[Task, list, list], Runner]:
    """Make the imports, which aren't timed."""
    import pytensor
    import pytensor.tensor as pt
    from pytensor_ml.layers import ConvLayer

    import downhill

    module = _module(
        pt,
        log_softmax=pt.special.log_softmax,
        halving_convolution=lambda x, w: ConvLayer((3, 3), (2, 2), (1, 1))(x, w),
        fold=lambda step, rows, start: pytensor.scan(step, rows, start, return_updates=False)[-1],
    )

    def build(task: Task, train: list, valid: list) -> Runner:
        params = [pytensor.shared(value) for value in task.start(0)]
        inputs = [pt.tensor(dtype=a.dtype, shape=[None] * a.ndim) for a in train]
        loss = task.loss(module, params, *inputs)
        optimizer = downhill.build(algo, loss, params, inputs, progress=False, patience=None)

        def run(rate: float, seed: int, done: Done) -> None:
            optimizer.reset()
            optimizer.set_params(task.start(seed))
            optimizer.minimize(
                downhill.Dataset(train, batch_size=task.batch, rng=seed, shuffle="rows"),
                downhill.Dataset(valid, batch_size=0),
                learning_rate=rate,
                validate_every=1,
                callbacks=[lambda state: done(state.valid["loss"])],
            )

        return run

    return build


def for_optax(algo: str) -> Callable[[Task, list, list], Runner]:
    """The same for Optax. Gathering the batches, all steps and validation are one jitted call."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.devices()
    module = _module(
        jnp,
        log_softmax=jax.nn.log_softmax,
        halving_convolution=lambda x, w: jax.lax.conv_general_dilated(
            x, w, (2, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        fold=lambda step, rows, start: jax.lax.scan(lambda h, x: (step(x, h), None), start, rows)[
            0
        ],
    )

    def build(task: Task, train: list, valid: list) -> Runner:
        rule = getattr(optax, algo)
        data = jax.device_put((train, valid))

        def epoch(carry, rate, order, train, valid):
            def step(carry, rows):
                params, state = carry
                grads = jax.grad(task.loss, 1)(module, params, *(a[rows] for a in train))
                updates, state = rule(rate).update(grads, state)
                return (optax.apply_updates(params, updates), state), None

            carry, _ = jax.lax.scan(step, carry, order.reshape(-1, task.batch))
            return carry, task.loss(module, carry[0], *valid)

        epoch, init = jax.jit(epoch, donate_argnums=0), jax.jit(rule(1.0).init)

        def run(rate: float, seed: int, done: Done) -> None:
            params, rng = jax.device_put(task.start(seed)), np.random.RandomState(seed)
            carry = params, init(params)
            while True:
                carry, loss = epoch(carry, rate, rng.permutation(len(train[0])), *data)
                if done(float(loss)):
                    return

        return run

    return build
