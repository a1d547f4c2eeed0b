"""Draw the ratios in a file saved by ``benchmarks.speed --json``."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .speed import fastest_peer, speedup
from .workloads import WORKLOADS


def ratios(results: dict) -> list[tuple[str, float, float]]:
    """The label, ratio and target of each workload that has all three."""
    bars = []
    for name, row in results.items():
        work = WORKLOADS[name]
        peer = fastest_peer(work, row)
        ratio = speedup(row, "ours", peer)
        if ratio and work.target:
            bars.append((f"{name} (vs {peer})", ratio, work.target))
    return bars


def draw(bars: list[tuple[str, float, float]]) -> Figure:
    labels, values, targets = zip(*bars)
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colors = ["#3b7cb5" if value >= 1 else "#d1603d" for value in values]
    axes.barh(labels, values, height=0.62, color=colors)
    axes.scatter(targets, labels, marker="|", s=220, color="black", label="target", zorder=3)
    for row, value in enumerate(values):
        axes.text(1.01, row, f"{value:.2f}×", transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="0.6", linewidth=1, linestyle="--", label="same speed", zorder=0)
    axes.set_xlim(0, 1.03 * max(*values, *targets))
    axes.set_xlabel("Speed of a step, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    bars = ratios(json.loads(args.results.read_text()))
    if not bars:
        parser.error(f"no workload in {args.results} has times for both downhill and a peer")
    draw(bars).savefig(args.image, dpi=150)


if __name__ == "__main__":
    main()
