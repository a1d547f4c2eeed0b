"""Peak memory against what training has to hold, and how memory and time scale. Linux only."""

from __future__ import annotations

import gc
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import harness
from .runners import interface
from .runners.symbolic import Graph
from .structured import runners as structured
from .workloads import WORKLOADS, Workload, make_data

SMALL = WORKLOADS["small-relu"]
# Each is large enough that the compiler's own memory hardly shows.
CASES = {
    "wide layers": replace(SMALL, sizes=(2048, 4096, 2048, 10), batch=128, steps=4),
    "large batches": replace(SMALL, sizes=(64, 1024, 1024, 10), batch=16_384, steps=2),
    "large tables": WORKLOADS["factor-10x"],
}
STATE_COPIES = {"sgd": 0, "adam": 2}


def resident_mb(field: str = "VmRSS") -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def needed_mb(work: Workload, params: int) -> float:
    """Parameters, their state, the best snapshot, and one batch's values and gradients."""
    if work.model == "mlp":
        working = 2 * work.batch * sum(work.sizes) + params
    else:
        working = 4 * work.batch * work.sizes[-1]
    numbers = params * (2 + STATE_COPIES[work.algo]) + working
    return numbers * np.dtype(work.dtype).itemsize / 2**20


def peak(name: str, library: str) -> list[float]:
    """Megabytes used above the data and the imports, and megabytes needed."""
    next(interface.ours(SMALL, library))  # loads whatever is imported on first use
    work = CASES[name]
    data = make_data(work)
    gc.collect()
    before = resident_mb()
    graph = Graph(work, library)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    interface.build(graph).minimize(
        interface.dataset(work, data, shuffle="auto"),
        max_updates=3,
        validate_every=1,
        progress=False,
        **interface.rule_options(work),
    )
    used = resident_mb("VmHWM") - before
    return [used, needed_mb(work, sum(p.get_value(borrow=True).size for p in graph.params))]


def peak_of_convolutions(library: str) -> list[float]:
    """The same for the wide CNN, whose data is counted in both."""
    next(structured.ours(WORKLOADS["cnn-small"], library))
    work = replace(WORKLOADS["cnn-wide"], batch=512)
    side, *widths = work.sizes
    values = side * side * 3
    for i, width in enumerate(widths):
        pooled = i % 2
        values += side * side * width * (1 + pooled / 4)
        side >>= pooled
    gc.collect()
    before = resident_mb()
    epochs = structured.ours(work, library)
    Path("/proc/self/clear_refs").write_text("5")
    next(epochs)
    data = work.steps * work.batch * work.sizes[0] ** 2 * 3
    return [resident_mb("VmHWM") - before, (2 * work.batch * values + data) * 4 / 2**20]


def long_run(library: str, marks: list[int]) -> list[float]:
    """Resident megabytes after each of the given epochs."""
    work = replace(SMALL, steps=4)
    options = {"progress": False, "validate_every": 10, "patience": None}
    epochs = interface.iterate(Graph(work, library), interface.dataset(work), **options)
    return [resident_mb() for n, _ in zip(range(1, max(marks) + 1), epochs) if n in marks]


def step_time(library: str, steps: int) -> float:
    work = replace(SMALL, steps=steps)
    dataset = interface.dataset(work, shuffle="auto")
    epochs = interface.iterate(Graph(work, library), dataset, progress=False)
    return harness.measure(epochs, steps)["us"]


def main() -> None:
    args = harness.make_library_parser(__doc__).parse_args()
    library, python = args.library, harness.interpreter(args, args.library)

    table = [["peak", "used MB", "needed MB", "ratio", "at most"]]
    jobs = {name: (peak, name) for name in CASES}
    for name, job in {**jobs, "convolutions": (peak_of_convolutions,)}.items():
        used, needed = harness.call(python, *job, library)
        table.append([name, f"{used:.0f}", f"{needed:.0f}", f"{used / needed:.2f}x", "1.25x"])
    harness.print_table(table)

    marks = [100, 1000, 10_000]
    sizes = harness.call(python, long_run, library, marks)
    rows = [[str(epochs), f"{size:.1f}"] for epochs, size in zip(marks, sizes)]
    harness.print_table([["epochs", "resident MB"], *rows])

    table = [["rows", "us a step"]]
    for steps in (2000, 20_000):
        micros = harness.call(python, step_time, library, steps)
        table.append([str(steps * SMALL.batch), f"{micros:.2f}"])
    harness.print_table(table)


if __name__ == "__main__":
    main()
