"""One row of numbers for each epoch, in bounded memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

MOST_ROWS = 10_000


class History:
    """When it grows past `MOST_ROWS`, it keeps only every second epoch, then every fourth..."""

    def __init__(self, train: Sequence[str], valid: Sequence[str]) -> None:
        self.columns = [
            *("epoch", "step", "seconds", "learning_rate"),
            *(f"train_{name}" for name in train),
            *(f"valid_{name}" for name in valid),
        ]
        self.stride = 1
        self.values = array("d")
        #: The latest row, which is always reported.
        self.last: list[float] = []

    def add(self, row: list[float]) -> None:
        self.last = row
        if row[0] % self.stride == 0:
            self.values.extend(row)
            if len(self.values) > MOST_ROWS * len(row):
                self._thin()

    def add_many(self, rows: np.ndarray) -> None:
        """Add the rows of consecutive epochs."""
        self.values.frombytes(rows[int(-rows[0, 0] % self.stride) :: self.stride].tobytes())
        self._thin()

    def table(self) -> np.ndarray:
        rows = np.array(self.values).reshape(-1, len(self.columns))
        if self.last and self.last[0] % self.stride:
            rows = np.vstack([rows, self.last])
        return rows

    def record(self, row: Sequence[float]) -> dict[str, float]:
        return {**dict(zip(self.columns, row)), "epoch": int(row[0]), "step": int(row[1])}

    def _thin(self) -> None:
        while len(self.values) > MOST_ROWS * len(self.columns):
            self.stride *= 2
            rows = np.array(self.values).reshape(-1, len(self.columns))
            self.values = array("d", rows[rows[:, 0] % self.stride == 0].tobytes())
