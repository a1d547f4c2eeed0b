"""The results as a reStructuredText table and as a chart."""

from __future__ import annotations

from math import isfinite

from matplotlib.figure import Figure

from .measure import PEER, SEEDS

SETTINGS = ("tuned", "default")


def total(result: dict, setting: str) -> float:
    return result["compile"] + result[setting]["seconds"]


def table(results: dict) -> str:
    lines = [
        ".. csv-table::",
        "   :header: Task, Rule, Compiling, Tuned rate, Epochs, Training, Speed, "
        "Epochs untuned, Training untuned, Speed untuned",
        "",
    ]
    for task, row in results.items():
        for rule, result in row.items():
            cells = [task, rule, f"{result['compile']:.2f} s", f"{result['tuned']['rate']:.2g}"]
            for setting in SETTINGS:
                run, speed = result[setting], total(row[PEER], "tuned") / total(result, setting)
                mark = "" if run["reached"] == len(SEEDS) else "*"
                figures = [f"{run['epochs']}{mark}", f"{run['seconds']:.2f} s", f"{speed:.1f}×"]
                cells += figures if isfinite(run["seconds"]) else ["missed", "", ""]
            lines.append(f"   {', '.join(cells)}".rstrip())
    return "\n".join(lines) + "\n"


def chart(results: dict) -> Figure:
    figure = Figure(figsize=(3.4 * len(results) + 1, 5.2), layout="constrained")
    grid = figure.subplots(2, len(results), sharex="col", sharey=True, squeeze=False)
    for panels, setting in zip(grid, SETTINGS):
        panels[0].set_ylabel(f"{setting} rate")
        for axes, (task, row) in zip(panels, results.items()):
            for place, (rule, result) in enumerate(row.items()):
                seconds, compiling = total(result, setting), result["compile"]
                if isfinite(seconds):
                    color = "#d1603d" if rule == PEER else "#3b7cb5"
                    axes.barh(place, seconds - compiling, 0.62, compiling, color=color)
                    axes.barh(place, compiling, 0.62, color="0.8")
                text, end = (f"{seconds:.2f}", seconds) if isfinite(seconds) else ("missed", 0)
                axes.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center")
            if isfinite(peer := total(row[PEER], "tuned")):
                axes.axvline(peer, color="0.6", linewidth=1, linestyle="--", zorder=0)
            axes.set(title=task * (setting == SETTINGS[0]), ylim=(len(row) - 0.5, -0.5))
            axes.set_yticks(range(len(row)), list(row))
            axes.margins(x=0.2)
            axes.tick_params(left=False)
            axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supxlabel(
        "Seconds to the target. Grey is compiling; the dashed line is Optax's tuned Adam.",
        fontsize="medium",
    )
    return figure
