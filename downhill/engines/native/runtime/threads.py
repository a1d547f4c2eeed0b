"""How many threads to use, and when."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ....cores import core_count

MOST_THREADS = 16
_SAMPLE_SECONDS = 0.005
_PATIENCE = 50  # times as long as a lost trial cost, before the next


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

    They may not: other programs can take the cores, and cores can be far apart.
    """

    def __init__(self, parts: int) -> None:
        self.threads, self._other = parts, 1
        self._seconds, self._steps = 0.0, 0
        self._rival = float("inf")  # the other way's seconds a step, when last seen
        self._on_trial = False
        self._wait = _PATIENCE * _SAMPLE_SECONDS

    def observe(self, seconds: float, steps: int) -> None:
        self._seconds += seconds
        self._steps += steps
        if self._seconds < _SAMPLE_SECONDS:
            return
        pace = self._seconds / self._steps
        self._wait -= self._seconds
        if self._on_trial:
            lost = self._seconds - self._rival * self._steps
            self._wait = _PATIENCE * max(lost, _SAMPLE_SECONDS / 2)
            change, self._on_trial = lost > 0, False
        else:
            change = self._on_trial = self._wait <= 0 or pace > 1.25 * self._rival
        if change:
            self.threads, self._other, self._rival = self._other, self.threads, pace
        self._seconds, self._steps = 0.0, 0
