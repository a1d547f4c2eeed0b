"""Drawing a run's losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..extras import require


def plot(history: list[dict[str, float]], best_epoch: int, best_loss: float, ax: Any = None) -> Any:
    """Draw the losses by epoch on Matplotlib axes, new ones by default, and return the axes."""
    if ax is None:
        require("matplotlib", "plot")
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(layout="constrained")
    drawn = [best_loss] if np.isfinite(best_loss) else []
    for column, label in (("train_loss", "training"), ("valid_loss", "validation")):
        rows = [row for row in history if np.isfinite(row[column])]
        losses = [row[column] for row in rows]
        marker = "." if len(rows) <= 50 else None
        ax.plot([row["epoch"] for row in rows], losses, marker=marker, label=label)
        drawn += losses
    best = f"best: {best_loss:.4g} at epoch {best_epoch}"
    ax.plot([best_epoch], [best_loss], "k*", markersize=12, label=best)
    if drawn and 0 < 10 * min(drawn) < max(drawn):
        ax.set_yscale("log")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch", ylabel="loss")
    ax.legend()
    return ax
