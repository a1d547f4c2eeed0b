"""Running a program over a feed in short bursts, and averaging its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from math import nan
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..data.batches import Batches
from ..data.feeds import Feed, StreamFeed, batch_shape
from ..engines import Engine, Step
from ..engines.residence import resident
from ..process.clock import Clock
from ..process.ranks import Ranks
from ..updates.problem import Problem

BURST_SECONDS = 0.05  # how long Ctrl-C and the time limit may wait
_LONGEST_BURST = 16384
_FEW_ROWS = 8  # which Python adds sooner than NumPy
_NOTHING = nullcontext()


class Runner(NamedTuple):
    """What all the programs of one optimizer have in common."""

    problem: Problem
    engine: Engine
    ranks: Ranks

    def paced(self, step: Step, purpose: str) -> Paced:
        return Paced(step, purpose, self.engine, self.ranks.clock)

    @property
    def has_device(self) -> bool:
        return self.engine.name == "jax"

    def on_device(self, *feeds: Feed) -> AbstractContextManager:
        """Around a block that reads `feeds` and calls no callback: state may stay on a GPU."""
        if not self.has_device or any(isinstance(feed, StreamFeed) for feed in feeds):
            return _NOTHING  # a stream is the user's code, which must see current values
        return resident()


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
    """A step that is compiled on first use, and knows how many batches make one burst."""

    def __init__(self, step: Step, purpose: str, engine: Engine, clock: Clock) -> None:
        self.step, self._purpose, self._engine, self._clock = step, purpose, engine, clock
        self.program: Any = None
        self._limits: dict[int, int] = {}
        self._shapes: set[Any] = set()

    def __reduce__(self) -> tuple:
        return Paced, (self.step, self._purpose, self._engine, self._clock)

    def limit(self, size: int) -> int:
        return self._limits.get(size, 1)

    def make_program(self) -> None:
        if self.program is None:
            with self._clock.stopped(f"compiling {self._purpose}"):
                self.program = self._engine.compile(self.step, self._purpose)

    def run(self, batches: Batches) -> np.ndarray:
        arrays, axes, starts, size, order = batches
        cut = axes is not None or not arrays
        shape = (size, order is None) if cut else (*[array.shape for array in arrays],)
        start = perf_counter()
        try:
            if shape in self._shapes:
                rows = self.program.run(batches)
            else:
                self.make_program()
                with self._clock.stopped(f"compiling {self._purpose}"):
                    rows = self.program.run(batches)
                self._shapes.add(shape)
        except (IndexError, ValueError, AssertionError) as error:
            raise self._explain(error, batches) from error
        if cut:
            fits = len(rows) * BURST_SECONDS / (perf_counter() - start + 1e-9)
            limit = self._limits.get(size, 1)
            if len(rows) >= limit or fits < limit:  # a short burst underestimates
                self._limits[size] = max(1, min(int(fits), _LONGEST_BURST))
        return rows

    def epoch(
        self, feed: Feed, between: Callable[[], None] | None = None
    ) -> Iterator[tuple[np.ndarray, int]]:
        """The outputs of each burst in one epoch of `feed`, and the size of its batches.

        A step that gives arrays takes one batch at a time. `between` is called before each further
        burst, and may raise.
        """
        empty = True
        while batches := feed.take(1 if self.step.arrays else self.limit(feed.size)):
            yield self.run(batches), batches.size
            empty = False
            if between and not feed.epoch_done:
                between()
        if empty:
            raise ValueError(f"{feed.name} is empty; give it at least one batch")

    def _explain(self, error: Exception, batches: Batches) -> Exception:
        """An engine's `error` in terms of the user's inputs."""
        reason = str(error).partition("\n")[0]  # the libraries append pages about the graph
        inputs = []
        for i, (variable, array) in enumerate(zip(self.step.inputs, batches.arrays)):
            shape = batch_shape(array, batches.axes[i] if batches.axes else None, batches.size)
            inputs.append(f"input {variable} of shape {shape}")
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
