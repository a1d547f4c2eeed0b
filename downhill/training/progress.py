"""Showing a run: a bar on a terminal or in a notebook, and otherwise occasional lines."""

from __future__ import annotations

import sys
import warnings
from math import inf
from time import perf_counter

from ..messages import logging_is_on, say
from ..methods.method import Method
from .state import RunState


class Silent:
    """The base of the displays. `update` is called very often, so it only looks at the clock."""

    interval = inf

    def __init__(self, run: RunState, method: Method) -> None:
        self.run, self.method = run, method
        self.due = perf_counter() + min(self.interval, 1e9)

    def update(self) -> None:
        now = perf_counter()
        if now >= self.due:
            self.due = now + self.interval
            self.show()

    def say(self, line: str) -> None: ...

    def show(self) -> None: ...

    def close(self) -> None: ...

    def conclude(self) -> None:
        run = self.run
        if run.stop_reason and run.best_valid:
            best = f"best loss {run.best_loss:.6g} at epoch {run.best_epoch}"
            self.say(f"stopped at epoch {run.epoch} ({run.stop_reason}); {best}")

    def figures(self) -> str:
        run = self.run
        so_far = self.method.monitors_so_far()
        figures = {
            "rate": run.learning_rate,
            "loss": so_far[0] if so_far else run.train.get("loss"),
            "valid": run.valid.get("loss"),
            "best": run.best_loss if run.best_valid else None,
        }
        return " ".join(f"{name}={_short(x)}" for name, x in figures.items() if x is not None)


class Lines(Silent):
    interval = 2.0

    def say(self, line: str) -> None:
        say(line)

    def show(self) -> None:
        self.say(f"epoch {self.run.epoch} {self.figures()} time={self.run.seconds:.1f}s")

    def close(self) -> None:
        self.show()
        self.conclude()


class Bar(Silent):
    interval = 0.1

    def __init__(self, run: RunState, method: Method) -> None:
        with warnings.catch_warnings():  # without ipywidgets a notebook gets a bar of text
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm

        super().__init__(run, method)
        limit = run.options.max_updates
        total = max(limit, run.epoch) if limit and limit < inf else None
        layout = "epoch {n}/{total:.0f} {bar} {desc} {elapsed}<{remaining}"
        self.bar = tqdm(
            total=total,
            initial=run.epoch,
            dynamic_ncols=True,
            bar_format=layout if total else "epoch {n} {desc} {elapsed}",
        )

    def say(self, line: str) -> None:
        self.bar.write(f"downhill: {line}", file=sys.stderr)

    def show(self) -> None:
        self.bar.n = self.run.epoch
        if self.bar.total:  # max_updates can be raised during the run
            self.bar.total = max(self.bar.total, self.run.epoch)
        self.bar.set_description_str(self.figures())

    def close(self) -> None:
        if self.bar.total and self.run.stop_reason not in (None, "diverged", "interrupted"):
            self.bar.total = self.run.epoch or 1  # or a notebook shows early stopping as a failure
        self.show()
        self.bar.close()
        self.conclude()


def display_for(run: RunState, method: Method, progress: bool | str) -> Silent:
    if progress == "auto":
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return Bar(run, method) if watched and not logging_is_on() else Lines(run, method)
    return Bar(run, method) if progress else Silent(run, method)


def _short(number: float) -> str:
    """Four of these must fit on a line of 80 columns."""
    text = f"{number:.4g}"
    return f"{number:.3g}" if "e" in text else text
