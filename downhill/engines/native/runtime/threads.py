"""How many threads to use, and when."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import Any

from ....cores import core_count

MOST_THREADS = 16
_SAMPLE_SECONDS = 0.005
_PATIENCE = 50  # times as long as a lost trial cost, before the next
_CROWDED = 0.75  # of a core; a thread that gets less is taking turns with others
_MEMORY_SECONDS = 0.15  # over which that is averaged: many turns, and many ticks of Windows' clock


def thread_count() -> int:
    """As many as there are cores to use, unless one of the usual variables says fewer."""
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    settings = [os.environ.get(name, "").partition(",")[0] for name in names]
    return min(core_count(), MOST_THREADS, *(int(n) for n in settings if n.isdigit() and int(n)))


def side_by_side(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`map`, with a new thread for each item. Ctrl-C ends only the wait for them."""
    results: list[Any] = [None] * len(items)

    def work(i: int) -> None:
        try:
            results[i] = function(items[i])
        except Exception as error:
            results[i] = error

    helpers = []
    for i in range(len(items)):
        helper = threading.Thread(target=work, args=[i], daemon=False)
        try:
            helper.start()
            helpers.append(helper)
        except RuntimeError:  # at a limit on threads, or in Python 3.12 once the main one has ended
            work(i)
    for helper in helpers:
        helper.join()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


class ThreadTuner:
    """Finds out whether a step's threads pay, by now and then trying the other way.

    They may not: cores can be far apart, and other programs can take them. While even the calling
    thread lacks a whole core, more threads could gain only at the cost of the other programs.
    """

    def __init__(self, parts: int) -> None:
        self.threads, self._other = parts, 1
        self._seconds, self._busy, self._steps = 0.0, 0.0, 0
        self._share = 1.0  # of a core, that the calling thread has had of late
        self._rival = float("inf")  # the other way's seconds a step, when last seen
        self._on_trial = False
        self._wait = _PATIENCE * _SAMPLE_SECONDS

    def start(self) -> None:
        self._started = perf_counter(), thread_time()

    def stop(self, steps: int) -> None:
        """After `steps` steps have run since `start`."""
        self._busy += thread_time() - self._started[1]
        self._seconds += perf_counter() - self._started[0]
        self._steps += steps
        if self._seconds < _SAMPLE_SECONDS:
            return
        pace = self._seconds / self._steps
        self._wait -= self._seconds
        weight = self._seconds / (self._seconds + _MEMORY_SECONDS)
        self._share += weight * (self._busy / self._seconds - self._share)
        if self._share < _CROWDED:
            self.threads, self._other = sorted([self.threads, self._other])
            change, self._on_trial, self._rival = False, False, float("inf")
        elif self._on_trial:
            lost = self._seconds - self._rival * self._steps
            self._wait = _PATIENCE * max(lost, _SAMPLE_SECONDS / 2)
            change, self._on_trial = lost > 0, False
        else:
            change = self._on_trial = self._wait <= 0 or pace > 1.25 * self._rival
        if change:
            self.threads, self._other, self._rival = self._other, self.threads, pace
        self._seconds, self._busy, self._steps = 0.0, 0.0, 0
