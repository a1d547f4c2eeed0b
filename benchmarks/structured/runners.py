"""A model of `kinds`, trained with Adam. Each runner yields the mean loss of each epoch.

It does its imports before it returns, so that the wait for the first step leaves them out.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ..runners.interface import NEVER, losses, require_native_engine
from ..workloads import BETA1, BETA2, EPSILON, Workload
from . import modules
from .kinds import MODELS


def ours(work: Workload, name: str) -> Iterator[float]:
    import downhill

    library, module = importlib.import_module(name), getattr(modules, f"for_{name}")()
    values, data = MODELS[work.model].start(work, module)
    library.config.floatX = work.dtype
    require_native_engine()

    def epochs() -> Iterator[float]:
        params = list(map(library.shared, values))
        inputs = [library.tensor.TensorType(x.dtype.name, [False] * x.ndim)() for x in data]
        loss = MODELS[work.model].loss(module, work.sizes, params, *inputs)
        options = {"progress": False, "validate_every": NEVER, "learning_rate": work.rate}
        optimizer = downhill.build("adam", loss, params, inputs)
        dataset = downhill.Dataset(data, batch_size=work.batch, shuffle=False)
        yield from losses(optimizer.iterate(dataset, **options))

    return epochs()


def with_optax(work: Workload, scanned: bool = True) -> Iterator[float]:
    import jax
    import optax

    jax.config.update("jax_enable_x64", work.dtype == "float64")
    module = modules.for_jax()
    loss = partial(MODELS[work.model].loss, module, work.sizes)
    rule = optax.adam(work.rate, BETA1, BETA2, EPSILON)
    params, data = MODELS[work.model].start(work, module)
    params, data = jax.device_put(
        (params, [x.reshape(work.steps, work.batch, *x.shape[1:]) for x in data])
    )

    def step(carry, batch):
        value, gradients = jax.value_and_grad(loss)(carry[0], *batch)
        updates, state = rule.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    def epochs() -> Iterator[float]:
        epoch = jax.jit(lambda carry, data: jax.lax.scan(step, carry, data), donate_argnums=0)
        carry = params, rule.init(params)
        while True:
            carry, values = jax.block_until_ready(epoch(carry, data))
            yield np.asarray(values).mean()

    def stepwise() -> Iterator[float]:
        """XLA runs large products and convolutions faster outside a loop."""
        jitted, carry = jax.jit(step, donate_argnums=0), (params, rule.init(params))
        while True:
            values = []
            for batch in batches:
                carry, value = jitted(carry, batch)
                values.append(value)
            jax.block_until_ready(carry)
            yield np.mean(jax.device_get(values))

    batches = [] if scanned else list(zip(*data))
    return epochs() if scanned else stepwise()


def with_torch(work: Workload) -> Iterator[float]:
    import torch

    from ..runners.with_torch import RULES

    torch.set_flush_denormal(True)
    module = modules.for_torch()
    loss = partial(MODELS[work.model].loss, module, work.sizes)
    values, data = MODELS[work.model].start(work, module)

    def tensor(array: np.ndarray) -> torch.Tensor:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.tensor(array).to(memory_format=layout)

    params = [tensor(value).requires_grad_() for value in values]
    rule = RULES["adam"](params, work.rate)
    batches = list(zip(*(tensor(x).split(work.batch) for x in data)))

    def step(batch) -> float:
        rule.zero_grad()
        value = loss(params, *batch)
        value.backward()
        rule.step()
        return value.item()

    return iter(lambda: np.mean(list(map(step, batches))), None)


def variants(work: Workload, framework: str) -> Iterable[Iterator[float]]:
    """The ways to train with a framework. The fastest counts."""
    if framework == "optax":
        # In `lax.scan`, a step with convolutions takes many times as long.
        has_images = work.model in ("small_cnn", "wide_cnn", "residual_net")
        ways = [False] if has_images else [True, False] if work.steps <= 20 else [True]
        return (with_optax(work, scanned) for scanned in ways)
    return [with_torch(work) if framework == "torch" else ours(work, framework)]
