"""The ranks of an MPI communicator, which decide everything together."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ...extras import require
from ..feeds import Feed
from ..saving.archive import CheckpointError
from ..saving.state import rule_variables
from .alone import Alone, Value
from .step import JoinedFeed

if TYPE_CHECKING:
    from ..run import Run
    from ..signals import Signals

PATIENCE_SECONDS = 5.0  # how long a rank that has left the user's loop waits for the others
_STILL_IN_USE: list[Any] = []  # requests that nobody waits for, whose buffers MPI may yet write
_MUST_MATCH = (
    *("max_updates", "max_steps", "max_seconds", "patience", "validate_every"),
    *("min_improvement", "restore_best"),
)


def checked(comm: Any) -> Any:
    require("mpi4py", "comm=", "mpi")
    from mpi4py import MPI

    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm is a {type(comm).__name__}; give one such as MPI.COMM_WORLD")
    return comm


class Team(Alone):
    #: The numbers at the end of each buffer that `add_up` uses for the clock and for signals.
    NEWS = 3

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        super().__init__()
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self._in_place = MPI.IN_PLACE
        self._signals: Signals | None = None
        self._unanswered: list[Any] = []
        _abort_on_uncaught_errors()

    @contextmanager
    def running(self, run: Run) -> Iterator[None]:
        from mpi4py.run import set_abort_status

        self._compare(run)
        self.set_clock(0)
        self._signals = run._signals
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

    def start_alike(self, trainer: Any) -> None:
        variables = [*trainer.problem.params, *trainer.statistics]
        for variable in (*variables, *rule_variables(trainer).values()):
            value = self.comm.bcast(variable.get_value(borrow=True) if self.rank == 0 else None)
            if self.rank:
                variable.set_value(value, borrow=True)

    def joined(self, feed: Feed, trainer: Any) -> Feed:
        return JoinedFeed(feed, trainer)

    def add_up(self, buffer: np.ndarray) -> None:
        """Sum `buffer` over the ranks, in place. Rank 0's time and any signal ride along."""
        caught = self._signals.caught if self._signals else 0
        now = super().seconds() if self.rank == 0 else 0
        buffer[-self.NEWS :] = now, caught == signal.SIGINT, caught == signal.SIGTERM
        self.comm.Allreduce(self._in_place, buffer)
        self._seconds, interrupted, terminated = buffer[-self.NEWS :].tolist()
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

    def mean(self, values: np.ndarray, weight: float) -> np.ndarray:
        buffer = np.concatenate([values * weight, [weight], np.zeros(self.NEWS)])
        self.add_up(buffer)
        return buffer[: len(values)] / buffer[len(values)]

    def gather(self, value: Any) -> list[Any]:
        return self.comm.gather(value) or []

    def on_first(self, function: Callable[[], Value]) -> Value:
        value: Any = None
        if self.rank == 0:
            try:
                value = function()
            except (OSError, CheckpointError) as error:
                self.comm.bcast(error)
                raise
        found = self.comm.bcast(value)
        if isinstance(found, Exception):
            raise found
        return value if self.rank == 0 else found

    def _vote(self, yes: bool) -> tuple[Any, np.ndarray]:
        """Start to count, on a communicator where it can't be taken for a call of the user's."""
        count = np.array([yes], np.int32)
        return self._votes.Iallreduce(self._in_place, count), count

    def _compare(self, run: Run) -> None:
        """Ranks that differ in these would wait for each other forever."""
        problem = run.trainer.problem
        mine = {
            "the rule": type(run.optimizer).__name__,
            "the shapes of params": [p.get_value(borrow=True).shape for p in problem.params],
            "monitors": run.history.columns[4:],
            "accumulate": run.trainer.builder.accumulate,
            "the use of checkpoint": run.options.checkpoint is not None,
            **{name: getattr(run.options, name) for name in _MUST_MATCH},
        }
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
