"""One row of numbers for each epoch, in bounded memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_ROWS = 10_000
_MOST_WAITING = 30_000


class History:
    """When it grows past `MOST_ROWS`, it keeps only every second epoch, then every fourth..."""

    def __init__(self, train: Sequence[str], valid: Sequence[str]) -> None:
        self.train_names, self.valid_names = train, valid
        self.columns = [
            *("epoch", "step", "seconds", "learning_rate"),
            *(f"train_{name}" for name in train),
            *(f"valid_{name}" for name in valid),
        ]
        self.stride = 1
        self.values = array("d")
        #: The latest row, which is always reported.
        self.last: list[float] = []
        self._waiting: list[tuple[np.ndarray, tuple]] = []

    def add(self, row: list[float]) -> None:
        """A second row for one epoch takes the place of the first."""
        if self.last and self.last[0] == row[0] and row[0] % self.stride == 0:
            del self.values[-len(row) :]
        self.last = row
        if row[0] % self.stride == 0:
            self.values.fromlist(row)
            if row[0] > 2 * MOST_ROWS * self.stride:
                self._thin(row[0])

    def add_steps(
        self, epoch: int, batches: int, accumulate: int, seconds: float, outputs: np.ndarray
    ) -> None:
        """Add the one-step epochs after `epoch`, from each step's monitors and learning rate.

        They wait as they are, since making rows of them takes longer than a small step.
        """
        if not len(outputs):
            return
        self._waiting.append((outputs, (len(outputs), epoch, batches, accumulate, seconds)))
        if epoch - self._waiting[0][1][1] > _MOST_WAITING:
            self._thin(epoch)

    def table(self) -> np.ndarray:
        self._thin(self.last[0] if self.last else 0)
        rows = self._rows()
        if self.last and self.last[0] % self.stride:
            rows = np.vstack([rows, self.last])
        return rows

    def record(self, row: Sequence[float]) -> dict[str, float]:
        return {**dict(zip(self.columns, row)), "epoch": int(row[0]), "step": int(row[1])}

    def state_dict(self) -> dict[str, Any]:
        rows = self.table()
        return {"columns": self.columns, "stride": self.stride, "rows": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stride, rows = state["stride"], state["rows"]
        rows = rows[:, list(map(state["columns"].index, self.columns))]
        self.last = rows[-1].tolist() if len(rows) else []
        self._keep(rows)

    def _rows(self) -> np.ndarray:
        return np.array(self.values).reshape(-1, len(self.columns))

    def _keep(self, rows: np.ndarray) -> None:
        self.values = array("d", rows[rows[:, 0] % self.stride == 0].astype(float).tobytes())

    def _thin(self, epoch: float) -> None:
        while epoch > MOST_ROWS * self.stride:
            self.stride *= 2
        rows = np.vstack([self._rows(), *self._waiting_rows()])
        self._keep(rows[rows[:, 0].argsort(kind="stable")])

    def _waiting_rows(self) -> list[np.ndarray]:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return []
        outputs = np.concatenate([outputs for outputs, _ in waiting])
        facts = np.array([facts for _, facts in waiting])
        counts = facts[:, 0].astype(int)
        burst = np.arange(len(counts)).repeat(counts)
        done = np.arange(1, len(outputs) + 1) - (counts.cumsum() - counts)[burst]
        kept = (facts[:, 1].astype(int)[burst] + done) % self.stride == 0
        kept[-1] = True
        _, epoch, batches, accumulate, seconds = facts[burst[kept]].T
        done, outputs = done[kept], outputs[kept]
        rows = np.full((len(done), len(self.columns)), np.nan)
        rows[:, :4] = np.c_[epoch + done, (batches + done) // accumulate, seconds, outputs[:, -1]]
        rows[:, 4 : 3 + outputs.shape[1]] = outputs[:, :-1]
        self.last = max(self.last, rows[-1].tolist())
        return [rows]
