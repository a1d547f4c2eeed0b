"""What a step costs when there are twice as many jobs as cores, against its fair share.

A job's fair share is half a core: twice the time that it takes alone on one thread. The slowest job
counts. Jobs are forked from one that has compiled its step, so this needs Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from . import harness
from .mpi import ONE_THREAD
from .runners import interface, symbolic
from .structured import runners as structured
from .structured.kinds import MODELS as STRUCTURED
from .workloads import WORKLOADS, make_data

JOBS_PER_CORE, TARGET = 2, 1.3


def _matrix_function(name: str) -> Iterator[float]:
    """Our products beside LAPACK, which both call from machine code."""
    import pytensor
    import pytensor.tensor as pt

    import downhill

    w = pytensor.shared(np.random.default_rng(0).standard_normal((300, 300)) / 20)
    square = w @ w.T + np.eye(300)
    loss = pt.linalg.slogdet(square)[1] if name == "det" else pt.linalg.eigh(square)[0].max()
    options = {"validate_every": interface.NEVER, "learning_rate": 1e-4, "progress": False}
    return interface.losses(downhill.build("adam", loss).iterate(**options))


def _lbfgs(name: str) -> Iterator[float]:
    """Our threads for the gradient, and NumPy's BLAS for the direction."""
    import downhill

    work = replace(WORKLOADS["medium-adam"], steps=4, activation="tanh", dtype="float64")
    graph = symbolic.Graph(work, "pytensor")
    optimizer = downhill.build("lbfgs", graph.loss, graph.params, graph.inputs)
    data, start = make_data(work), [param.get_value() for param in graph.params]
    while True:
        for param, value in zip(graph.params, start):
            param.set_value(value)
        yield optimizer.minimize(data, max_updates=10, progress=False)[0]["loss"]


WITH_BLAS = {"det": _matrix_function, "eigh": _matrix_function, "lbfgs": _lbfgs}
DEFAULT = "small-relu,medium-adam,large,lstm-128,gp-500,cnn-small," + ",".join(WITH_BLAS)


def _epochs(name: str) -> Iterator[float]:
    if name in WITH_BLAS:
        return WITH_BLAS[name](name)
    work = WORKLOADS[name]
    return (structured.ours if work.model in STRUCTURED else interface.ours)(work, "pytensor")


def epoch_seconds(name: str, seconds: float, counts: list[int]) -> list[float]:
    """For each count of jobs at once, the mean time of the slowest one's epochs."""
    epochs, context = _epochs(name), multiprocessing.get_context("fork")
    next(epochs)

    def job(barrier, times, number: int) -> None:
        next(epochs)  # copies the pages that it writes
        barrier.wait()
        start, done = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            next(epochs)
            done += 1
        times[number] = elapsed / done
        while not all(times):  # the others must have company to the end
            next(epochs)

    def slowest(count: int) -> float:
        shared = context.Barrier(count), context.Array("d", count)
        jobs = [context.Process(target=job, args=(*shared, i)) for i in range(count)]
        for process in jobs:
            process.start()
        for process in jobs:
            process.join()
        return max(shared[1])

    return list(map(slowest, counts))


def main() -> None:
    from downhill.cores import core_count

    parser = argparse.ArgumentParser(description=__doc__)
    known = harness.names_from([*WORKLOADS, *WITH_BLAS])
    parser.add_argument("--workloads", type=known, default=DEFAULT)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    args = parser.parse_args()
    jobs = JOBS_PER_CORE * core_count()
    ways = [f"{count}{threads}" for threads in (", one thread", "") for count in ("alone", jobs)]
    rows = [["ms an epoch", *ways, f"over fair share (under {TARGET})"]]
    for name in args.workloads:
        job = sys.executable, epoch_seconds, name, args.seconds, [1, jobs]
        times = [*harness.call(*job, env=ONE_THREAD), *harness.call(*job)]
        ratio = times[-1] / (JOBS_PER_CORE * times[0])
        rows.append([name, *(f"{1e3 * x:.1f}" for x in times), f"{ratio:.2f}"])
    harness.print_table(rows)


if __name__ == "__main__":
    main()
