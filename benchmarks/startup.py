"""Seconds from a cold start, with every compilation cache empty."""

from __future__ import annotations

import importlib
import os
import tempfile
import time
from dataclasses import replace

from . import harness
from .runners import interface, symbolic
from .workloads import WORKLOADS

DEPTHS = (2, 10, 25, 50)
SMALL = WORKLOADS["small-relu"]


def _epochs(graph: symbolic.Graph, ours: bool):
    if ours:
        return interface.iterate(graph, interface.dataset(graph.work), progress=False)
    return symbolic.train_by_hand(graph)


def train(library: str, ours: bool) -> None:
    epochs = _epochs(symbolic.Graph(SMALL, library), ours)
    for _ in range(10):
        next(epochs)


def first_step(library: str, layers: int) -> float:
    """Seconds from a built graph to the end of one step, including the first validation."""
    work = replace(SMALL, sizes=(64, *[128] * (layers - 1), 10), steps=1)
    graph = symbolic.Graph(work, library)
    start = time.perf_counter()
    next(_epochs(graph, ours=True))
    return time.perf_counter() - start


def import_time(library: str) -> float:
    importlib.import_module(f"{library}.tensor")
    start = time.perf_counter()
    importlib.import_module("downhill")
    return time.perf_counter() - start


def call_cold(python: str, function, *args) -> tuple[float, object]:
    """Return the life of a process that starts with empty caches, and its result."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"NUMBA_CACHE_DIR": cache, "XDG_CACHE_HOME": cache}
        for flags in ("THEANO_FLAGS", "PYTENSOR_FLAGS"):
            env[flags] = f"{os.environ.get(flags, '')},base_compiledir={cache}"
        start = time.perf_counter()
        result = harness.call(python, function, *args, env=env)
        return time.perf_counter() - start, result


def main() -> None:
    args = harness.make_library_parser(__doc__).parse_args()
    library, python = args.library, harness.interpreter(args, args.library)
    imported = min(harness.call(python, import_time, library) for _ in range(3))
    ours, by_hand = (call_cold(python, train, library, flag)[0] for flag in (True, False))
    harness.print_table(
        [
            ["", "measured", "target"],
            ["import downhill", f"{imported:.3f} s", "under 0.1 s"],
            ["whole process, ours", f"{ours:.2f} s", ""],
            [f"whole process, {library} by hand", f"{by_hand:.2f} s", ""],
            ["ratio", f"{by_hand / ours:.2f}x", "5x"],
        ]
    )
    table = [["layers", "graph to first step", "per layer", "target"]]
    for layers in DEPTHS:
        _, seconds = call_cold(python, first_step, library, layers)
        target = "under 1 s" if layers == DEPTHS[0] else "linear"
        table.append([str(layers), f"{seconds:.2f} s", f"{seconds / layers:.3f} s", target])
    harness.print_table(table)


if __name__ == "__main__":
    main()
