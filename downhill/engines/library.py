"""The graph library's own compiled function, in a lean loop. It runs any graph."""

from __future__ import annotations

from math import isfinite
from typing import Any

import numpy as np

from ..data.binding import Binding
from ..data.windows import Windows
from .program import Program, Step


class LibraryProgram(Program):
    engine = "library"

    def __init__(self, step: Step, mode: Any = None) -> None:
        self._function = step.library.function(step.inputs, step.outputs, step.updates, mode)
        self._casts = Binding(step.library, step.inputs).casts
        self._guarded = step.guarded

    def run(self, windows: Windows) -> np.ndarray:
        rows = []
        function, guarded = self._function, self._guarded
        with np.errstate(all="ignore"):
            for batch in windows.batches(self._casts):
                rows.append(list(map(float, function(*batch))))
                if guarded and not isfinite(rows[-1][0]):
                    break
        return np.array(rows)
