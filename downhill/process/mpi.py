"""The ranks of an MPI communicator, which decide everything together."""

from __future__ import annotations

import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ..data.values import reseed
from ..extras import require
from ..graph import Variable
from ..messages import CheckpointError
from .clock import Clock
from .ranks import Ranks, Value
from .signals import Signals

PATIENCE_SECONDS = 5.0  # how long a rank that has left the user's loop waits for the others
_STILL_IN_USE: list[Any] = []  # requests that nobody waits for, whose buffers MPI may yet write


def ranks_of(comm: Any, clock: Clock) -> Ranks:
    if comm is None:
        return Ranks(clock)
    require("mpi4py", "comm=")
    from mpi4py import MPI

    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm is a {type(comm).__name__}; give one such as MPI.COMM_WORLD")
    return MPIRanks(comm, clock) if comm.size > 1 else Ranks(clock)


class MPIRanks(Ranks):
    #: How many numbers at the end of a buffer `add_up` uses for the clock and for signals.
    RESERVED = 3

    def __init__(self, comm: Any, clock: Clock) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        super().__init__(clock)
        self._seconds = 0.0
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self._large = pkl5.Intracomm(comm)  # which can send more than 2 GiB
        self._in_place = MPI.IN_PLACE
        self._signals: Signals | None = None
        self._unanswered: list[Any] = []
        _abort_on_uncaught_errors()

    @contextmanager
    def running(self, signals: Signals, facts: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
        from mpi4py.run import set_abort_status

        self._compare(facts())
        self._signals = signals
        self._votes = votes = self.comm.Dup()
        try:
            yield
        except (FloatingPointError, CheckpointError, GeneratorExit):  # on all ranks alike
            raise
        except BaseException as error:
            # Even if it is caught, the others still wait for this rank. MPI_Finalize would hang.
            print(f"downhill: rank {self.rank} has left the run: {error!r}", file=sys.stderr)
            set_abort_status(1)
            raise
        finally:
            self._signals = None
            votes.Free()

    def set_clock(self, seconds: float) -> None:
        super().set_clock(seconds)
        self._seconds = seconds

    def seconds(self) -> float:
        return self._seconds

    def copy_from_first(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            value = self._large.bcast(variable.get_value(borrow=True) if self.rank == 0 else None)
            if self.rank:
                variable.set_value(value, borrow=True)

    def draw_differently(self, generators: Sequence[Variable]) -> None:
        for generator in generators:
            state = generator.get_value()
            mark = pickle.dumps(state) if isinstance(state, np.ndarray) else state.bytes(16)
            if mark in self.comm.allgather(mark)[: self.rank]:
                reseed(generator, self.rank)

    def add_up(self, buffer: np.ndarray) -> None:
        """Sum `buffer` over the ranks, in place. Rank 0's time and any signal ride along."""
        caught = self._signals.caught if self._signals else 0
        now = super().seconds() if self.rank == 0 else 0
        buffer[-self.RESERVED :] = now, caught == signal.SIGINT, caught == signal.SIGTERM
        self.comm.Allreduce(self._in_place, buffer)
        self._seconds, interrupted, terminated = buffer[-self.RESERVED :].tolist()
        if self._signals and (interrupted or terminated):
            self._signals.propose(signal.SIGTERM if terminated else signal.SIGINT)

    def agree(self, opinion: Value) -> Value:
        return next(filter(None, self.comm.allgather(opinion)), opinion)

    def anyone_leaves(self, leaving: bool) -> bool:
        # A rank that an error has thrown out of the loop can't tell that from a break. It mustn't
        # wait for long, because the others may be stuck in a collective call of the loop's body.
        request, count = self._vote(leaving)
        if not leaving:
            request.Wait()
            return bool(count[0])
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not request.Test():
            if time.monotonic() > deadline:
                self._unanswered.append((request, count))
                break
            time.sleep(0.001)
        return True

    def left_together(self) -> bool:
        request, gave_up = self._vote(bool(self._unanswered))
        if self._unanswered:
            _STILL_IN_USE.extend([*self._unanswered, (request, gave_up)])
            self._unanswered = []
            return False
        request.Wait()
        return not gave_up[0]

    def total(self, values: np.ndarray) -> np.ndarray:
        buffer = np.concatenate([values, np.zeros(self.RESERVED)])
        self.add_up(buffer)
        return buffer[: len(values)]

    def gather(self, value: Any) -> list[Any]:
        return self._large.gather(value) or []

    def on_first(self, function: Callable[[], Value]) -> Value:
        value: Any = None
        if self.rank == 0:
            try:
                value = function()
            except (OSError, CheckpointError) as error:
                self._large.bcast(error)
                raise
        found = self._large.bcast(value)
        if isinstance(found, Exception):
            raise found
        return value if self.rank == 0 else found

    def _vote(self, yes: bool) -> tuple[Any, np.ndarray]:
        """Start to count, on a communicator where it can't be taken for a call of the user's."""
        count = np.array([yes], np.int32)
        return self._votes.Iallreduce(self._in_place, count), count

    def _compare(self, mine: Mapping[str, Any]) -> None:
        """Ranks that differ in these would wait for each other forever."""
        first, *others = self.comm.allgather(mine)
        for rank, theirs in enumerate(others, 1):
            for name in mine:
                if theirs[name] != first[name]:
                    raise ValueError(
                        f"comm: {name} is {first[name]} on rank 0 and {theirs[name]} on rank "
                        f"{rank}; it must be the same on all"
                    )


@cache
def _abort_on_uncaught_errors() -> None:
    """End the whole job when one rank dies of an error, as ``python -m mpi4py`` does."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        set_abort_status(1)
        report(*error)

    sys.excepthook = report_and_abort
