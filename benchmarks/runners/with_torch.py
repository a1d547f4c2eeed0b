"""The models in torch, with fused updates for dense layers and sparse ones for tables."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import functional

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
)


def _rows(table, index):
    return functional.embedding(index, table, sparse=True)


def mlp(work, params, x, y):
    *hidden, (w_out, b_out) = zip(params[::2], params[1::2])
    for w, b in hidden:
        x = getattr(functional, work.activation)(torch.addmm(b, x, w))
        if work.dropout:
            x = functional.dropout(x, work.dropout)
    return functional.cross_entropy(torch.addmm(b_out, x, w_out), y)


def factor(work, params, i, j, rating):
    u, v = params
    return functional.mse_loss((_rows(u, i) * _rows(v, j)).sum(dim=1), rating)


def knowledge(work, params, head, relation, tail, wrong):
    entities, relations = params
    guess = _rows(entities, head) + _rows(relations, relation)
    near, far = ((guess - _rows(entities, k)).square().sum(dim=1) for k in (tail, wrong))
    return (1 + near - far).relu().mean()


def rosenbrock(work, params):
    (x,) = params
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


MODELS = {model.__name__: model for model in (mlp, factor, knowledge, rosenbrock)}
RULES = {
    "sgd": torch.optim.SGD,
    "nag": lambda p, rate: torch.optim.SGD(p, rate, MOMENTUM, nesterov=True, fused=True),
    # Starting the sum at epsilon puts it under the root.
    "adagrad": lambda p, rate: torch.optim.Adagrad(
        p, rate, initial_accumulator_value=EPSILON, eps=0
    ),
    "adam": lambda p, rate: torch.optim.Adam(p, rate, (BETA1, BETA2), EPSILON, fused=True),
}


def _tensor(array):
    tensor = torch.from_numpy(array)
    return tensor if tensor.is_floating_point() else tensor.long()


def train(work: Workload) -> Iterator[float]:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    params = [torch.tensor(p, requires_grad=True) for p in initial_params(work)]
    model, rule = MODELS[work.model], RULES[work.algo](params, work.rate)
    batches, source = make_batches(work, _tensor), batch_source(work)
    while True:
        if work.streamed:
            batches = [map(_tensor, source()) for _ in range(work.steps)]
        losses = []
        for batch in batches:
            rule.zero_grad()
            loss = model(work, params, *batch)
            loss.backward()
            if work.streamed:
                for p in params:
                    p.grad = p.grad.coalesce()
                    p.grad.values().div_(max(p.grad.values().norm().item(), 1))
            rule.step()
            losses.append(loss.item())
        yield epoch_loss(work, losses)
