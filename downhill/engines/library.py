"""The graph library's own compiled function, in a lean loop. It runs any graph."""

from __future__ import annotations

from itertools import starmap
from typing import Any

import numpy as np

from ..data.batches import Batches
from ..data.binding import Binding
from .program import Program, Step


class LibraryProgram(Program):
    engine = "library"

    def __init__(self, step: Step, mode: Any = None) -> None:
        self._function = step.library.function(step.inputs, step.outputs, step.updates, mode)
        self._casts = Binding(step.library, step.inputs).casts
        self._step = step

    def run(self, windows: Batches) -> np.ndarray:
        outputs = starmap(self._function, windows.each(self._casts))
        return self._step.gather(list(map(float, row)) for row in outputs)
