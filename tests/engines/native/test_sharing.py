"""Giving way to other programs, and keeping BLAS's threads from ours."""

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads its own BLAS)
from running import natively
from support import T, lib
from test_linalg import det
from threadpoolctl import threadpool_info, threadpool_limits

from downhill import cores
from downhill.engines.native.runtime import driver, threads


def simulated(monkeypatch):
    """A function that runs steps by a made-up clock, and says what fraction of them had threads."""
    tuner, clocks = threads.ThreadTuner(4), [0.0, 0.0]
    monkeypatch.setattr(threads, "perf_counter", lambda: clocks[0])
    monkeypatch.setattr(threads, "thread_time", lambda: clocks[1])

    def run(speedup, share):
        threaded = []
        for _ in range(2000):
            threaded.append(tuner.threads > 1)
            busy = 0.002 / (speedup if threaded[-1] else 1)
            tuner.start()
            clocks[:] = clocks[0] + busy / share, clocks[1] + busy
            tuner.stop(1)
            clocks[0] += 0.01  # waiting for data, which is no sign of a busy machine
        return np.mean(threaded[1000:])

    return run


def test_threads_are_used_only_while_they_pay_and_cores_are_free(monkeypatch):
    run = simulated(monkeypatch)
    assert run(speedup=3, share=1) > 0.95
    assert run(speedup=3, share=0.5) == 0
    assert run(speedup=3, share=1) > 0.95
    assert run(speedup=0.7, share=1) < 0.1


@pytest.mark.parametrize("operation", ["in Python", "in LAPACK"])
@pytest.mark.parametrize("large", [False, True])
def test_blas_has_threads_only_for_large_calls(operation, large, monkeypatch):
    def blas_threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    seen, run, x = [], driver.Driver.run, T.dmatrix()
    double = lib.compile.ops.FromFunctionOp(lambda a: 2 * a, [x.type], [x.type], lambda *a: a[-1])
    monkeypatch.setattr(driver.Driver, "run", lambda *a: seen.append(blas_threads()) or run(*a))
    monkeypatch.setattr(cores, "core_count", lambda: 2)
    monkeypatch.setattr(cores, "WORTH_BLAS_THREADS", 1000)
    with threadpool_limits(3, "blas"):
        if blas_threads() != {3}:
            pytest.skip("this BLAS has no threads to set")
        output = det(x) if operation == "in LAPACK" else double(x)
        natively([x], [output], [np.eye(40 if large else 20)], calls=None)
        assert (seen[-1], blas_threads()) == ({2 if large else 1}, {3})
