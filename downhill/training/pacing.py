"""Running a program over a feed in short bursts, and averaging its outputs."""

from __future__ import annotations

from math import nan
from time import perf_counter

import numpy as np

from ..data.batches import Batches
from ..engines import Program, Step
from .feeds import Feed

BURST_SECONDS = 0.05  # how long Ctrl-C and the time limit may wait
_LONGEST_BURST = 16384
_FEW_ROWS = 8  # which Python adds sooner than NumPy


class Mean:
    """The mean of rows of outputs, weighted by batch size, leaving out rows that aren't finite
    if told to. Rows are added strictly in order, so how they were grouped changes no bit."""

    def __init__(self, width: int, skip_nonfinite: bool = False) -> None:
        self.totals = [0.0] * width
        self.weight = 0
        self._skip = skip_nonfinite

    def add(self, rows: np.ndarray, size: int) -> int:
        """Add `rows`, each from a batch of `size`, and return how many of them counted."""
        if self._skip:
            rows = rows[np.isfinite(rows[:, 0])]
        if len(rows) <= _FEW_ROWS:
            for row in rows.tolist():
                self.totals = [total + value * size for total, value in zip(self.totals, row)]
        else:
            with np.errstate(all="ignore"):
                rows = rows * size
                rows[0] += self.totals
                self.totals = np.add.accumulate(rows)[-1].tolist()
        self.weight += size * len(rows)
        return len(rows)

    @property
    def values(self) -> list[float]:
        return [total / self.weight if self.weight else nan for total in self.totals]


class Paced:
    """A program that knows how many batches it gets through in one burst."""

    def __init__(self, program: Program, step: Step) -> None:
        self.program = program
        self.step = step
        self._limits: dict[int, int] = {}

    def limit(self, size: int) -> int:
        return self._limits.get(size, 1)

    def run(self, windows: Batches) -> np.ndarray:
        start = perf_counter()
        try:
            rows = self.program.run(windows)
        except (IndexError, ValueError, AssertionError) as error:
            raise self._explain(error, windows) from error
        if windows.axes is not None or not windows.arrays:
            fits = len(rows) * BURST_SECONDS / (perf_counter() - start + 1e-9)
            limit = self._limits.get(windows.size, 1)
            if len(rows) >= limit or fits < limit:  # a short burst underestimates
                self._limits[windows.size] = max(1, min(int(fits), _LONGEST_BURST))
        return rows

    def mean(self, feed: Feed, skip_nonfinite: bool = False, deadline: float | None = None) -> Mean:
        """The outputs over one epoch of `feed`. Past the `deadline`, raises TimeoutError."""
        mean = Mean(len(self.step.outputs), skip_nonfinite)
        empty = True
        while windows := feed.take(self.limit(feed.size)):
            mean.add(self.run(windows), windows.size)
            empty = False
            if deadline is not None and perf_counter() > deadline and not feed.epoch_done:
                raise TimeoutError
        if empty:
            raise ValueError(f"{feed.name} is empty; give it at least one batch")
        return mean

    def _explain(self, error: Exception, windows: Batches) -> Exception:
        """An engine's `error` in terms of the user's inputs."""
        reason = str(error).partition("\n")[0]  # the libraries append pages about the graph
        inputs = []
        for i, (variable, array) in enumerate(zip(self.step.inputs, windows.arrays)):
            shape = list(array.shape)
            if windows.axes is not None:
                shape[windows.axes[i]] = windows.size
            inputs.append(f"input {variable} of shape {tuple(shape)}")
            if "int" in variable.dtype and array.size:
                inputs[-1] += f" with values from {array.min()} to {array.max()}"
        given = f" for {' and '.join(inputs)}" if inputs else ""
        if isinstance(error, IndexError) or "out of bounds" in reason:
            return IndexError(
                f"a label or row index is out of range{given} ({reason}); indices count from 0 "
                "and must be less than the size of what they index"
            )
        return ValueError(
            f"the model can't be computed{given} ({reason}); check the shapes of the data and the "
            "parameters, and the order of the arrays"
        )
