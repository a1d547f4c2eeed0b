"""`algo='auto'` with no options, against our own Adam at the best of nine rates.

Both get the same batches, and most are judged on a fifth of the rows, held out. The target is 5%
above the lowest loss that Adam reaches at any rate in its budget of epochs. Compiling isn't timed.
Needs mlxtend and scikit-learn.
"""

from __future__ import annotations

import argparse
import json
import warnings
from math import inf
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

import downhill

from ..harness import names_from, print_table
from .varied import HELD_OUT, MODELS

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 1, 100]
SEEDS = (1, 2, 3)


def fit(name: str, algo: str, seed: int, **options) -> list[dict]:
    """The history of a run."""
    model = MODELS[name](np.random.RandomState(0))
    data: list = [None, None]
    if model.arrays:
        order = np.random.RandomState(0).permutation(len(model.arrays[0]))
        parts = np.split(order, [int(0.8 * len(order))])
        train, valid = ([array[rows] for array in model.arrays] for rows in parts)
        data = [
            downhill.Dataset(train, batch_size=model.batch),
            downhill.Dataset(valid if model.validates else train, batch_size=0),
        ]
    if algo == "adam":
        every = max(1, model.epochs // 100)
        options.update(max_updates=model.epochs, validate_every=every, patience=None)
        options.update(beta1=0.9, beta2=0.999)
    options.update(inputs=model.inputs, valid_loss=model.twin, rng=seed, progress=False)
    return downhill.minimize(model.loss, *data, algo=algo, **options).history


def lowest(history: list[dict]) -> float:
    return float(np.nanmin([inf, *(row["valid_loss"] for row in history)]))


def seconds_to(target: float, history: list[dict]) -> float:
    return next((row["seconds"] for row in history if row["valid_loss"] <= target), inf)


def tuned_rate(name: str) -> float:
    return min(RATES, key=lambda rate: lowest(fit(name, "adam", 0, learning_rate=rate)))


def compare(name: str, rate: float) -> list[float]:
    """Medians over the seeds: both losses, the seconds to the target, and those in all."""
    figures = []
    for seed in SEEDS:
        runs = fit(name, "adam", seed, learning_rate=rate), fit(name, "auto", seed)
        target = 1.05 * lowest(runs[0])
        reached = [seconds_to(target, run) for run in runs]
        figures.append([*map(lowest, runs), *reached, *(run[-1]["seconds"] for run in runs)])
    return [median(column) for column in zip(*figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=names_from(MODELS), default=list(MODELS))
    parser.add_argument("--rates", type=Path, help="a .json that keeps Adam's tuned rates")
    args = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # some rates diverge
    rates = json.loads(args.rates.read_text()) if args.rates and args.rates.exists() else {}
    kinds = ("loss", "to the target, s", "whole run, s")
    rows = [["problem", "rate", *(f"{who} {what}" for what in kinds for who in ("Adam", "auto"))]]
    found = []
    for name in args.only:
        rates[name] = rates.get(name) or tuned_rate(name)
        found.append(compare(name, rates[name]))
        label = name + " (held out)" * (MODELS[name] in HELD_OUT)
        rows.append([label, f"{rates[name]:g}", *(f"{figure:.3g}" for figure in found[-1])])
    if args.rates:
        args.rates.write_text(json.dumps(rates, indent=1) + "\n")
    print_table(rows)
    met = [row for row in found if row[3] < inf]
    print(f"auto reached {len(met)} of {len(found)} targets, in geometric mean in")
    for column, what in (2, "time to the target"), (4, "whole run"):
        print(f"  {geometric_mean(row[3] / row[column] for row in met):.2f} of Adam's {what}")


if __name__ == "__main__":
    main()
