"""Functions to give to `callbacks=`. Each is called with the run's state after every epoch."""

from __future__ import annotations

import csv
import io
import os
import time
from math import inf, isfinite, isnan
from pathlib import Path
from typing import Any, TextIO

from .extras import require
from .messages import warn
from .training.state import RunState
from .training.stopping import Patience
from .updates.options import is_number

__all__ = ["CSVLog", "ReduceOnPlateau", "TensorBoard"]


class ReduceOnPlateau:
    """Multiply the learning rate by `factor` when validation stops improving.

    The rates of groups, and schedules, are scaled alike. Like early stopping, the count starts
    afresh with each run.

    Args:
        factor: Between 0 and 1.
        patience: Failed validations in a row to put up with; the next one cuts the rate. Keep it
            under the run's own `patience`, or the run stops first.
        min_improvement: The fraction by which a validation must beat the best, or it fails.
        cooldown: Validations after a cut whose failures don't count.
        min_rate: The rate isn't cut below this.
        monitor: The validation monitor to watch. Lower is better.
    """

    changes_nothing = True

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 2,
        min_improvement: float = 1e-4,
        cooldown: int = 0,
        min_rate: float = 0,
        monitor: str = "loss",
    ) -> None:
        if not (is_number(factor) and 0 < factor < 1):
            raise ValueError(f"factor must be between 0 and 1, found {factor!r}")
        self.patience, self.min_improvement = patience, min_improvement
        self.cooldown, self.min_rate = cooldown, min_rate
        for name, value in vars(self).items():
            if not (is_number(value) and value >= 0):
                raise ValueError(f"{name} must be a number from 0 up, found {value!r}")
        self.factor, self.monitor = factor, monitor
        self._plateau, self._cooling = Patience(), 0

    def __call__(self, run: RunState) -> None:
        if run.epoch == 1:
            self._begin(run)
        if not run.validated or run.premature or run.epoch % run.options.validate_every:
            return
        value, plateau = run.valid[self.monitor], self._plateau
        plateau.observe(value if isfinite(value) else inf, self.min_improvement)
        if self._cooling > 0:
            plateau.failures, self._cooling = 0, self._cooling - 1
        if plateau.failures > self.patience:
            plateau.failures, self._cooling = 0, self.cooldown
            self._cut(run)

    def state_dict(self) -> dict[str, Any]:
        mark = None if self._plateau.mark == inf else self._plateau.mark
        return {"mark": mark, "failures": self._plateau.failures, "cooling": self._cooling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plateau.mark = inf if state["mark"] is None else state["mark"]
        self._plateau.failures, self._cooling = state["failures"], state["cooling"]

    def _begin(self, run: RunState) -> None:
        if self.monitor not in run.valid:
            raise ValueError(
                f"ReduceOnPlateau: there is no monitor {self.monitor!r}; "
                f"choose from {', '.join(run.valid)}"
            )
        if run.options.patience is not None and run.options.patience <= self.patience:
            warn(
                f"the run's patience={run.options.patience} may stop it before ReduceOnPlateau"
                f"(patience={self.patience}) has any effect; raise the first or lower the second"
            )
        self._plateau, self._cooling = Patience(), 0

    def _cut(self, run: RunState) -> None:
        factor = self.factor
        if self.min_rate:
            factor = max(factor, self.min_rate / max(run.learning_rate or 0, self.min_rate))
        run.scale_rate(factor)


class CSVLog:
    """Write a row of the history to `path` after each epoch, with blanks where nothing is measured.

    An existing file is replaced, unless `append` is set. A run that resumes from a checkpoint
    takes the file back to where the checkpoint was saved, so each epoch appears once.
    """

    changes_nothing = True

    def __init__(self, path: str | os.PathLike, append: bool = False) -> None:
        self.path = Path(path)
        if self.path.is_dir():
            raise IsADirectoryError(f"CSVLog: {path} is a directory; give the path of a file")
        #: How many bytes of the file to keep when it is next opened; None keeps all.
        self._keep: int | None = None if append else 0
        self._file: TextIO | None = None

    def __call__(self, run: RunState) -> None:
        file = self._file or self._open(run.history.columns)
        row = run.history.record(run.history.last).values()
        file.write(",".join("" if isnan(x) else str(x) for x in row) + "\n")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def state_dict(self) -> dict[str, Any]:
        return {"bytes": self._size() if self._keep is None else self._keep}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._keep = int(state["bytes"])

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _open(self, columns: list[str]) -> TextIO:
        keep = self.state_dict()["bytes"]
        if keep > self._size():
            warn(f"CSVLog: {self.path} has lost rows since the checkpoint was saved")
            keep = self._size() and self.path.read_bytes().rfind(b"\n") + 1
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if keep:
            with self.path.open(newline="", encoding="utf-8", errors="replace") as old:
                if next(csv.reader(old)) != columns:
                    raise ValueError(f"CSVLog: {self.path} has other columns; give another path")
        # Line-buffered, so that a row is on file before any checkpoint counts it.
        file = self.path.open("a", buffering=1, newline="", encoding="utf-8")
        file.truncate(keep)
        if not keep:
            header = io.StringIO()
            csv.writer(header).writerow(columns)  # which quotes only what could end its own lines
            file.write(header.getvalue().removesuffix("\r\n") + "\n")
        self._file, self._keep = file, None
        return file


class TensorBoard:
    """Log the rate and the monitors against the epoch, for ``tensorboard --logdir directory``.

    A run that resumes from a checkpoint hides the epochs that it repeats.
    """

    changes_nothing = True

    def __init__(self, directory: str | os.PathLike) -> None:
        require("tensorboardX", "TensorBoard")
        self.directory = os.fspath(directory)
        self._writer: Any = None

    def __call__(self, run: RunState) -> None:
        if self._writer is None:
            from tensorboardX import SummaryWriter

            # Without the suffix, two writers made in one second would share a file.
            self._writer = SummaryWriter(
                self.directory, purge_step=run.epoch, filename_suffix=f".{time.time_ns()}"
            )
        self._writer.add_scalar("learning_rate", run.learning_rate, run.epoch)
        for name, value in run.train.items():
            self._writer.add_scalar(f"train/{name}", value, run.epoch)
        for name, value in run.valid.items() if run.validated else ():
            self._writer.add_scalar(f"valid/{name}", value, run.epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
