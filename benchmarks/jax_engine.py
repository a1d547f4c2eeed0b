"""Microseconds a step of engine='jax', beside Optax in lax.scan and, on a GPU, torch.

All run in this interpreter's environment, on JAX's default device, with full float32 products.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice

from .harness import add_rounds, call, fastest, names_from, print_table
from .workloads import WORKLOADS, Workload, epoch_loss, initial_params, make_batches

DEFAULT = "softmax,small-relu,medium-adam,large,factor,rosenbrock,dropout"
_MODELS = "mlp", "factor", "rosenbrock"
_SECONDS = 1.0  # that a timed stretch should take


def _optimizer(work: Workload):
    import downhill

    from .runners import interface, symbolic

    graph = symbolic.Graph(work, "pytensor")
    options = {"validate_every": interface.NEVER, "progress": False, "restore_best": False}
    options.update(interface.rule_options(work), engine="jax")
    optimizer = downhill.build(work.algo, graph.loss, None, graph.inputs, graph.updates, **options)
    return optimizer, interface.dataset(work) if work.batch else None


def _timed(train: Callable[[int], float], steps: int) -> dict:
    """The best of several long stretches. `train` runs some epochs and gives the last loss."""

    def seconds_each(epochs: int) -> float:
        start = time.perf_counter()
        train(epochs)
        return (time.perf_counter() - start) / epochs

    losses = [train(1) for _ in range(2)]
    epochs = max(20, int(_SECONDS / seconds_each(4)))
    return {"us": 1e6 * min(seconds_each(epochs) for _ in range(2)) / steps, "losses": losses}


def _timed_epochs(losses: Iterator[float], steps: int) -> dict:
    return _timed(lambda epochs: list(islice(losses, epochs))[-1], steps)


def _minimize(work: Workload) -> dict:
    """Whole calls, so the transfers and the validations at both ends are counted."""
    optimizer, data = _optimizer(work)
    each = 1 if work.batch else work.steps
    return _timed(lambda n: optimizer.minimize(data, max_updates=n * each)[0]["loss"], work.steps)


def _iterate(work: Workload) -> dict:
    optimizer, data = _optimizer(work)
    return _timed_epochs((monitors["loss"] for monitors, _ in optimizer.iterate(data)), work.steps)


def _optax(work: Workload) -> dict:
    import jax

    from .runners.with_optax import scanned

    with jax.default_matmul_precision("highest"):
        return _timed_epochs(scanned(work), work.steps)


def _torch(work: Workload) -> dict:
    return _timed_epochs(_torch_on_gpu(work), work.steps)


def _torch_on_gpu(work: Workload) -> Iterator[float]:
    """Eager steps that wait for the GPU once an epoch."""
    import torch

    from .runners.with_torch import MODELS, RULES, _tensor

    params = [torch.tensor(p, device="cuda", requires_grad=True) for p in initial_params(work)]
    rule = RULES[work.algo](params, work.rate)
    batches = make_batches(work, lambda array: _tensor(array).cuda())
    while True:
        losses = []
        for batch in batches:
            rule.zero_grad()
            loss = MODELS[work.model](work, params, *batch)
            loss.backward()
            rule.step()
            losses.append(loss.detach())
        yield epoch_loss(work, torch.stack(losses).tolist())


RUNNERS = {"minimize": _minimize, "iterate": _iterate, "optax": _optax, "torch": _torch}


def run(runner: str, name: str) -> dict:
    return RUNNERS[runner](WORKLOADS[name])


def device() -> str:
    import jax

    return jax.devices()[0].device_kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    dense = [n for n, work in WORKLOADS.items() if work.model in _MODELS]
    parser.add_argument("--workloads", type=names_from(dense), default=DEFAULT)
    add_rounds(parser)
    args = parser.parse_args()
    kind = call(sys.executable, device)
    runners = [runner for runner in RUNNERS if runner != "torch" or kind != "cpu"]
    rows = [[f"µs a step on {kind}", *runners, "losses after two epochs"]]
    for name in args.workloads:
        suited = [runner for runner in runners if WORKLOADS[name].batch or runner != "iterate"]
        found = fastest({r: (sys.executable, run, r, name) for r in suited}, args.rounds)
        results = list(map(found.get, runners))
        times = [f"{result['us']:.4g}" if result else "" for result in results]
        losses = " ".join(f"{result['losses'][-1]:.4g}" for result in results if result)
        rows.append([name, *times, losses])
    print_table(rows)


if __name__ == "__main__":
    main()
