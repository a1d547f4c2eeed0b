"""Tuning and timing of one rule on one task, in a process of its own."""

from __future__ import annotations

import pickle
import warnings
from math import inf, isfinite
from pathlib import Path
from statistics import median
from time import perf_counter

from .runners import Runner, for_downhill, for_optax
from .tasks import TASKS, Task

PEER = "optax-adam"
#: Each rule's default rate. Optax has none, so it gets the paper's.
RATES = {
    PEER: 1e-3,
    "relativeadam": 0.07,
    "adamw": 1e-3,
    "schedulefree": 2.5e-3,
    "prodigy": 1.0,
    "muon": 0.02,
    "soap": 3e-3,
}
FACTORS = (1, 3, 10, 0.3, 0.1)  # of the default rate: the same budget for all
TUNING_SEED, SEEDS = 0, (1, 2, 3)


def attempt(run: Runner, task: Task, rate: float, seed: int, most: float) -> tuple[float, float]:
    """The epochs and seconds to the target, both infinite if `most` epochs don't reach it."""
    losses: list[float] = []

    def done(loss: float) -> bool:
        losses.append(loss)
        return loss <= task.target or len(losses) >= most or not isfinite(loss)

    start = perf_counter()
    run(rate, seed, done)
    reached = losses and losses[-1] <= task.target
    return (len(losses), perf_counter() - start) if reached else (inf, inf)


def tune(run: Runner, task: Task, default: float) -> float:
    """The rate that takes the fewest epochs. No clock is involved."""
    best, fewest = default, task.epochs
    for factor in FACTORS:
        epochs, _ = attempt(run, task, factor * default, TUNING_SEED, fewest)
        if epochs < fewest:
            best, fewest = factor * default, int(epochs)
    return best


def measure(task_name: str, data_file: str, rule: str, rate: float | None) -> dict:
    """Seconds to compile, and medians over the seeds at the default and at the tuned `rate`."""
    warnings.simplefilter("ignore", RuntimeWarning)  # some rates diverge
    task, default = TASKS[task_name], RATES[rule]
    data = pickle.loads(Path(data_file).read_bytes())
    build = for_optax("adam") if rule == PEER else for_downhill(rule)

    start = perf_counter()
    run = build(task, *data)
    run(default, TUNING_SEED, lambda loss: True)
    first = perf_counter()
    run(default, TUNING_SEED, lambda loss: True)
    compiling = (first - start) - (perf_counter() - first)

    rate = rate or tune(run, task, default)
    found = {}
    for value in {default, rate}:
        epochs, seconds = zip(*(attempt(run, task, value, seed, task.epochs) for seed in SEEDS))
        found[value] = {
            "rate": value,
            "epochs": median(epochs),
            "seconds": median(seconds),
            "reached": sum(map(isfinite, epochs)),
        }
    return {"compile": compiling, "default": found[default], "tuned": found[rate]}


def medians(rounds: list) -> dict | float:
    """Of each figure, over several results of `measure`."""
    if not isinstance(rounds[0], dict):
        return median(rounds)
    return {key: medians([found[key] for found in rounds]) for key in rounds[0]}
