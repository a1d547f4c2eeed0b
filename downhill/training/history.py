"""One row of numbers for each epoch, in bounded memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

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

    def add_steps(
        self, epoch: int, batches: int, accumulate: int, seconds: float, outputs: np.ndarray
    ) -> None:
        """Add the one-step epochs after `epoch`, from each step's monitors and learning rate."""
        first = -(epoch + 1) % self.stride
        kept = outputs[first :: self.stride]
        if not len(kept):
            return
        done = np.arange(first + 1, len(outputs) + 1, self.stride)
        rows = np.full((len(kept), len(self.columns)), np.nan)
        rows[:, 0], rows[:, 1] = epoch + done, (batches + done) // accumulate
        rows[:, 2], rows[:, 3] = seconds, kept[:, -1]
        rows[:, 4 : 3 + kept.shape[1]] = kept[:, :-1]
        self.values.frombytes(rows.tobytes())
        self.last = rows[-1].tolist()
        self._thin()

    def table(self) -> np.ndarray:
        rows = self._rows()
        if self.last and self.last[0] % self.stride:
            rows = np.vstack([rows, self.last])
        return rows

    def record(self, row: Sequence[float]) -> dict[str, float]:
        return {**dict(zip(self.columns, row)), "epoch": int(row[0]), "step": int(row[1])}

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.columns, "stride": self.stride, "rows": self.table()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stride, rows = state["stride"], state["rows"]
        self.last = rows[-1].tolist() if len(rows) else []
        self._keep(rows)

    def _rows(self) -> np.ndarray:
        return np.array(self.values).reshape(-1, len(self.columns))

    def _keep(self, rows: np.ndarray) -> None:
        self.values = array("d", rows[rows[:, 0] % self.stride == 0].astype(float).tobytes())

    def _thin(self) -> None:
        while len(self.values) > MOST_ROWS * len(self.columns):
            self.stride *= 2
            self._keep(self._rows())
