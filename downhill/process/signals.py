"""Holding back Ctrl-C and SIGTERM until a run is at a point that it can be resumed from."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class Signals:
    """While entered, the first signal is only noted. A second one acts at once.

    On exit, a signal gets the effect that it would have had, unless it is a Ctrl-C that `check`
    has already turned into KeyboardInterrupt.

    Attributes:
        caught: The signal that this process got, or 0.
        pending: The signal that `check` will act on. MPI ranks agree on it first.
        eager: Whether Ctrl-C acts at once, as it must in the body of the user's loop.
        acted: Whether `check` has raised KeyboardInterrupt.
        forced: Whether a signal has acted at once, perhaps halfway through a step.
    """

    def __init__(self, alone: bool) -> None:
        self.caught = self.pending = 0
        self.eager = self.forced = False
        self._alone = alone
        self.acted = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._catch)

    def __exit__(self, *error: object) -> None:
        self._release()
        number = self.caught
        usual = self._previous.get(number) is signal.default_int_handler
        if number and not self.forced and not (usual and self.acted):
            signal.raise_signal(number)

    def propose(self, number: int) -> None:
        """Have `check` act on this signal, which may have reached only another rank."""
        if number and not self.acted:
            self.pending = self.caught = max(number, self.caught)

    def check(self) -> None:
        if self.pending:
            self.pending, self.acted = 0, True
            raise KeyboardInterrupt

    def _catch(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if self.eager and number == signal.SIGINT and callable(previous):
            previous(number, frame)
        elif self.caught:
            self.forced = True
            self._release()
            signal.raise_signal(number)
        else:
            self.caught = number
            if self._alone:
                self.pending = number

    def _release(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._catch:
                    signal.signal(number, previous)
