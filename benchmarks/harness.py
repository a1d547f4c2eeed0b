"""Runs a measurement in a fresh process, times epochs and prints tables."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INTERPRETERS = ("pytensor", "theano", "optax", "torch", "original")
CHECKED_EPOCHS = 2

_WORKER = (
    "import json, sys; from {module} import {function} as f; "
    "print('\\n' + json.dumps(f(*json.loads(sys.argv[1]))))"
)


class Failed(Exception):
    """A measuring process ended with an error."""


def make_parser(description: str, interpreters: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for name in interpreters:
        variable = f"BENCH_{name.upper()}"
        parser.add_argument(
            f"--{name}-python",
            metavar="PATH",
            default=os.environ.get(variable, sys.executable),
            help=f"default: ${variable}, else this interpreter",
        )
    return parser


def make_library_parser(description: str) -> argparse.ArgumentParser:
    """A parser for commands that measure one graph library at a time."""
    parser = make_parser(description, INTERPRETERS[:2])
    parser.add_argument("--library", choices=INTERPRETERS[:2], default="pytensor")
    return parser


def names_from(known: Iterable[str]) -> Callable[[str], list[str]]:
    """An argparse type: a comma-separated choice of names."""

    def parse(text: str) -> list[str]:
        names = text.split(",")
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
        return names

    return parse


def interpreter(args: argparse.Namespace, name: str) -> str:
    return getattr(args, f"{name}_python")


def call(python: str, function: Callable, *args, env: dict[str, str] | None = None):
    """Return ``function(*args)`` as computed by a new process of the given interpreter."""
    module = sys.modules[function.__module__].__spec__.name
    code = _WORKER.format(module=module, function=function.__name__)
    # Settings that hold OpenBLAS back would handicap some runners and not others.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    done = subprocess.run(
        [python, "-c", code, json.dumps(args)],
        cwd=ROOT,
        env={**inherited, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise Failed(f"{function.__name__}{args} exited {done.returncode}\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def epoch_times(epochs: Iterator) -> Iterator[tuple[float, float]]:
    """Yield the seconds that each epoch took, and its loss."""
    while True:
        start = time.perf_counter()
        loss = next(epochs)
        yield time.perf_counter() - start, loss


def measure(epochs: Iterator[float], steps: int, seconds: float = 0.5) -> dict:
    """Microseconds a step in the best warm epoch, the first epochs' losses, and the wait."""
    losses, warm, spent, first = [], [], 0.0, 0.0
    for taken, loss in epoch_times(epochs):
        first = first or taken
        if losses:
            warm.append(taken)
            spent += taken
        losses.append(float(loss))
        if (len(warm) >= 5 and spent > seconds) or (len(warm) >= 2 and spent > 4 * seconds):
            break
    wait = first - min(warm)
    return {"us": 1e6 * min(warm) / steps, "wait": wait, "losses": losses[:CHECKED_EPOCHS]}


def fastest(calls: dict[str, tuple], rounds: int) -> dict:
    """Each `call`'s quickest result. They take turns, so that a slow spell hits all alike."""
    found = [{name: call(*job) for name, job in calls.items()} for _ in range(rounds)]
    return {name: min((f[name] for f in found), key=itemgetter("us")) for name in calls}


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3, help="of processes; the best counts")


def print_table(rows: list[list[str]]) -> None:
    """Print a header and its rows, with the first column to the left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for name, *cells in rows:
        right = (cell.rjust(width) for cell, width in zip(cells, widths[1:]))
        print("  ".join([name.ljust(widths[0]), *right]).rstrip())
    print(flush=True)
