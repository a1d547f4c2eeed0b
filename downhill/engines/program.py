"""What an engine is given, and what it gives back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import numpy as np

from ..data.batches import Batches
from ..graph import Library, Variable


class Unsupported(NotImplementedError):
    """An engine can't run this graph. The message names the operation."""

    #: The outputs of the steps that a run took before it found out.
    rows: Any = ()


@dataclass(eq=False)
class Step:
    """For one batch of `inputs`: compute the scalar `outputs`, then apply all `updates` at once.

    Attributes:
        estimates: The gradients and the like, where the model's part of the graph ends and the
            rule's begins.
        guarded: Whether to stop at a batch whose first output isn't finite.
        arrays: Values of any shape and dtype, computed with the outputs. See `Program.arrays`.
    """

    library: Library
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    updates: dict[Variable, Variable] = field(default_factory=dict)
    estimates: Sequence[Variable] = ()
    guarded: bool = False
    arrays: Sequence[Variable] = ()

    def advances(self, generator: Variable) -> bool:
        """Whether the next step gets new draws from `generator`."""
        return self.updates.get(generator, generator) is not generator

    def gather(self, batches: Batches, casts: Sequence[Callable], run: Callable) -> np.ndarray:
        """The outputs that `run` gives for each batch, for as long as the guard allows."""
        taken = []
        with np.errstate(all="ignore"):
            for row in map(run, batches.each(casts)):
                taken.append(row)
                if self.guarded and not isfinite(row[0]):
                    break
        return np.array(taken)


class Program(ABC):
    """A compiled step. The shared variables are up to date whenever it isn't running."""

    engine: str
    #: The values of the step's `arrays` on the last batch. The next `run` may overwrite them.
    arrays: Sequence[np.ndarray] = ()
    #: The operations for which the native engine calls the library.
    calls: Sequence[str] = ()

    @abstractmethod
    def run(self, batches: Batches) -> np.ndarray:
        """Run the step on each batch, and return a new float64 row of outputs for each.

        If the step is guarded, a row that doesn't start with a finite value is the last.
        """

    def run_alike(self, batch: Sequence[Any]) -> Sequence[np.ndarray] | None:
        """A quicker way to run one unchecked batch that is laid out just as the last one was.

        Returns the step's `arrays`, or None if it has changed nothing and `run` must be used.
        """
        return None
