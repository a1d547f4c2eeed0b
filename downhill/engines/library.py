"""The graph library's own compiled function, in a lean loop. It runs any graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.batches import Batches
from ..data.binding import Binding
from .program import Program, Step


class LibraryProgram(Program):
    engine = "library"

    def __init__(self, step: Step, mode: Any = None) -> None:
        results = [*step.outputs, *step.arrays]
        self._function = step.library.function(step.inputs, results, step.updates, mode)
        self._casts = Binding(step.library, step.inputs).casts
        self._step = step

    def run(self, batches: Batches) -> np.ndarray:
        return self._step.gather(batches, self._casts, self._run_batch)

    def _run_batch(self, batch: Sequence[Any]) -> list[float]:
        results, count = self._function(*batch), len(self._step.outputs)
        self.arrays = list(map(np.asarray, results[count:]))
        return list(map(float, results[:count]))
