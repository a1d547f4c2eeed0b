"""Time per step away from the main path: other types, data, rules and ways of calling."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from . import harness
from .runners import interface, symbolic
from .workloads import WORKLOADS, Workload, make_data

SMALL = WORKLOADS["small-relu"]
RULES = ["sgd", "momentum", "nag", "weightdecay"]
RULES += ["rprop", "adagrad", "rmsprop", "adadelta", "esgd", "adam"]
RULES += ["adamw", "adamax", "nadam", "radam", "adabelief", "yogi", "lion", "lamb", "lars"]
RULES += ["adafactor", "muon", "soap", "schedulefree", "prodigy"]


def train(work: Workload, library: str, data=None, shuffle=False, progress=False) -> Iterator:
    dataset = interface.dataset(work, data, shuffle)
    return interface.iterate(symbolic.Graph(work, library), dataset, progress=progress)


def evaluate(work: Workload, library: str) -> Iterator:
    optimizer, dataset = interface.build(symbolic.Graph(work, library)), interface.dataset(work)
    while True:
        yield optimizer.evaluate(dataset)["loss"]


def from_pandas(work: Workload, library: str) -> Iterator:
    import pandas as pd

    x, y = make_data(work)
    return train(work, library, [pd.DataFrame(x), pd.Series(y)])


def from_memory_map(work: Workload, library: str) -> Iterator:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("x.npy", "y.npy")]
        for path, array in zip(paths, make_data(work)):
            np.save(path, array)
        yield from train(work, library, [np.load(path, mmap_mode="r") for path in paths])


def on_a_terminal(work: Workload, library: str) -> Iterator:
    screen, terminal = os.openpty()

    def drain():
        while os.read(screen, 65536):
            pass

    threading.Thread(target=drain, daemon=True).start()
    os.dup2(terminal, sys.stderr.fileno())
    return train(work, library, progress="auto")


ONE_STEP = replace(SMALL, steps=1)
MANY_PARAMS = replace(SMALL, sizes=(8,) * 41, activation="tanh")
CASES = {
    "baseline": (SMALL, train),
    "float64": (replace(SMALL, dtype="float64"), train),
    "default-shuffle": (SMALL, partial(train, shuffle="auto")),
    "row-shuffle": (SMALL, partial(train, shuffle="rows")),
    "evaluate": (SMALL, evaluate),
    "one-step-epochs": (ONE_STEP, train),
    "pandas": (SMALL, from_pandas),
    "memory-map": (SMALL, from_memory_map),
    "80-parameters": (MANY_PARAMS, train),
    "progress-bar": (SMALL, on_a_terminal),
    "progress-bar-one-step": (ONE_STEP, on_a_terminal),
    **{rule: (replace(SMALL, algo=rule), train) for rule in RULES},
}


def time_case(name: str, library: str) -> float:
    work, runner = CASES[name]
    return harness.measure(runner(work, library), work.steps)["us"]


def time_updates(name: str, library: str) -> list[float]:
    work = WORKLOADS[name]
    by_hand = symbolic.look_ahead_by_hand if work.algo == "nag" else symbolic.by_hand
    runners = interface.get_updates, by_hand
    return [harness.measure(runner(work, library), work.steps)["us"] for runner in runners]


def step_times(name: str, library: str, seconds: float, start_at: float = 0) -> list[float]:
    """Microseconds a step in each epoch of a run that begins, warm, at a time of day."""
    work = WORKLOADS[name]
    epochs = harness.epoch_times(interface.ours(work, library))
    next(epochs)
    time.sleep(max(0, start_at - time.time()))
    end = time.time() + seconds
    run = itertools.takewhile(lambda _: time.time() < end, epochs)
    return [1e6 * taken / work.steps for taken, _ in itertools.chain([next(epochs)], run)]


def _compare(header: list[str], pairs: dict[str, list[float]]) -> None:
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}x"] for name, (a, b) in pairs.items()]
    harness.print_table([[*header, "ratio"], *rows])


def cases(python: str, library: str, names=CASES) -> None:
    times = {n: harness.call(python, time_case, n, library) for n in {"baseline", *names}}
    pairs = {name: [times[name], times["baseline"]] for name in names}
    _compare([f"{SMALL.name}, us a step", "case", "baseline"], pairs)


def updates(python: str, library: str) -> None:
    names = "softmax", "small-relu", "medium-adam"
    pairs = {name: harness.call(python, time_updates, name, library) for name in names}
    _compare(["us a step", "get_updates", "by hand"], pairs)


def two_jobs(python: str, library: str) -> None:
    pairs = {}
    for name in ("small-relu", "medium-adam", "large"):
        job = partial(harness.call, python, step_times, name, library, 2)
        began = time.time()
        alone = np.mean(job())
        start_at = time.time() + 1.5 * (time.time() - began - 2)  # when both will have compiled
        with ThreadPoolExecutor(2) as pool:
            together = max(np.mean(times) for times in pool.map(job, [start_at] * 2))
        pairs[name] = [together, alone]
    _compare(["mean us a step", "two at once", "alone"], pairs)


def creep(python: str, library: str) -> None:
    pairs = {}
    for name in ("small-relu", "medium-nag", "knowledge"):
        parts = np.array_split(harness.call(python, step_times, name, library, 10), 10)
        pairs[name] = [median(parts[-1]), median(parts[0])]
    _compare(["us a step over 10 s", "last tenth", "first tenth"], pairs)


SECTIONS = {"cases": cases, "updates": updates, "two-jobs": two_jobs, "creep": creep}


def main() -> None:
    parser = harness.make_library_parser(__doc__)
    names = harness.names_from([*SECTIONS, *CASES])
    parser.add_argument("--only", type=names, default=list(SECTIONS), metavar="NAME,...")
    args = parser.parse_args()
    python = harness.interpreter(args, args.library)
    if chosen := [name for name in args.only if name in CASES]:
        cases(python, args.library, chosen)
    for name, section in SECTIONS.items():
        if name in args.only:
            section(python, args.library)


if __name__ == "__main__":
    main()
