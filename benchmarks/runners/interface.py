"""Training through the public interface, which downhill shares with the original."""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from ..harness import ROOT
from ..workloads import MOMENTUM, Workload, batch_source, make_batches, make_data
from .symbolic import Graph, function_loop

NEVER = 10**9


def build(graph: Graph):
    import downhill

    return downhill.build(
        graph.work.algo,
        graph.loss,
        params=graph.params,
        inputs=graph.inputs,
        updates=graph.updates,
        monitor_gradients=graph.work.streamed,
    )


def rule_options(work: Workload) -> dict:
    options = {"learning_rate": work.rate}
    if work.algo == "nag":
        options["momentum"] = MOMENTUM
    if work.streamed:
        options["max_gradient_norm"] = 1
    return options


def dataset(work: Workload, data=None, shuffle=False):
    import downhill

    if work.streamed:
        return downhill.Dataset(batch_source(work), iteration_size=work.steps)
    return downhill.Dataset(data or make_data(work), batch_size=work.batch, shuffle=shuffle)


class _EngineCheck(logging.Handler):
    """Reads what downhill says of each program that it compiles."""

    confirmed = False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "native engine, which covers all its operations" in message:
            self.confirmed = True
        elif " runs on the " in message:
            raise RuntimeError(f"this was meant to time the native engine, but {message}")


_CHECK = _EngineCheck()


def require_native_engine() -> None:
    """From now on, a step that isn't all native is an error."""
    logger = logging.getLogger("downhill")
    logger.setLevel(logging.INFO)
    logger.addHandler(_CHECK)


def confirm_native_engine() -> None:
    if not _CHECK.confirmed:
        raise RuntimeError("downhill didn't say that any step ran on the native engine")


def losses(epochs: Iterator) -> Iterator[float]:
    return (monitors["loss"] for monitors, _ in epochs)


def iterate(graph: Graph, data, **options) -> Iterator[float]:
    options = {"validate_every": NEVER, **rule_options(graph.work), **options}
    yield from losses(build(graph).iterate(data, **options))


def ours(work: Workload, library: str) -> Iterator[float]:
    require_native_engine()
    graph = Graph(work, library)
    if graph.inputs:
        return iterate(graph, dataset(work), progress=False)
    optimizer = build(graph)
    options = {"validate_every": NEVER, "progress": False, "restore_best": False}
    return (
        optimizer.minimize(None, max_updates=work.steps, **options, **rule_options(work))[0]["loss"]
        for _ in itertools.count()
    )


def get_updates(work: Workload, library: str) -> Iterator[float]:
    graph = Graph(work, library)
    updates = dict(build(graph).get_updates(**rule_options(work)))
    return function_loop(graph, updates.items())


def original(work: Workload) -> Iterator[float]:
    # This repository's package has the same name and would be found first.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    import downhill

    if not hasattr(downhill, "Dataset") or hasattr(downhill, "Momentum"):
        raise ImportError("the original runner needs an interpreter with downhill 0.4.0")
    graph = Graph(work, "theano")
    if not graph.inputs:
        return itertools.islice(iterate(graph, [[]]), work.steps - 1, None, work.steps)
    # Its Dataset always shuffles, so it gets a list of batches.
    return iterate(graph, dataset(work) if work.streamed else make_batches(work))
