"""The time spent on training, and what is said during other waits."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

LONG_WAIT = 3.0  # seconds


class Clock:
    """`say` is given a line when a wait gets long. With None, waits are silent."""

    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        self.say = say
        self.set(0)

    def __reduce__(self) -> tuple:
        return Clock, ()

    def set(self, seconds: float) -> None:
        self._started = perf_counter() - seconds

    def seconds(self) -> float:
        return perf_counter() - self._started

    @contextmanager
    def stopped(self, activity: str) -> Iterator[None]:
        """Around work that isn't training, such as compiling."""
        seconds = self.seconds()
        try:
            with self.announcing(activity):
                yield
        finally:
            self.set(seconds)

    @contextmanager
    def announcing(self, activity: str) -> Iterator[None]:
        """Around work that may take long and can't report its own progress."""
        timer = threading.Timer(LONG_WAIT, self.say or print, [f"still {activity}..."])
        timer.daemon = True
        if self.say:
            with suppress(RuntimeError):  # no thread is to be had
                timer.start()
        try:
            yield
        finally:
            timer.cancel()
