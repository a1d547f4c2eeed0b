"""When a run is saved, and how it is resumed."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Protocol

from ...data.values import Tree
from ...messages import CheckpointError, warn
from ..trainer import Trainer
from . import archive, files
from .migration import upgraded

SHORTEST_GAP = 1.0  # seconds between saves
GAP_PER_COST = 40  # so that saving takes at most 1/40 of the time


class Resumable(Protocol):
    def state_dict(self) -> Tree: ...

    def check(self, tree: Tree) -> None: ...

    def load_state_dict(self, tree: Tree) -> None: ...


class Checkpoint:
    """The file of one run. Under MPI, all ranks call each method together."""

    def __init__(self, path: Any, trainer: Trainer, run: Resumable) -> None:
        self._path, self._trainer, self._run = files.resolved(path, "checkpoint"), trainer, run
        self._ranks, config = trainer.ranks, trainer.config
        #: What the user asked for, as opposed to what callbacks and assignments have made of it.
        self._options = config.rule_options()
        self._asked = {name: hyper.state_dict()["asked"] for name, hyper in config.hypers.items()}
        self._lock: Any = None
        self._due = 0.0
        self._open = False  # whether the run's state is whole, and not yet saved for the last time
        self._complete = False  # whether the file lacks only the outcome
        self._failing = False

    def resume(self) -> bool:
        """Claim the path, and put the run where the file has it, if there is a file."""
        trainer = self._trainer
        if not self._ranks.on_first(self._claim):
            return False
        tree = files.read(trainer, self._path)
        tree = files.own_part(trainer, archive.merged(tree, tree.get("resume", {})))
        with files.blaming(self._path):
            if "run" not in tree:  # written by `save`: a new run starts from it
                trainer.load_state_dict(tree, with_fixed=False)
                return False
            self._run.check(tree)
            first_asked = {name: hyper["asked"] for name, hyper in tree["hypers"].items()}
            # After divergence, new settings deserve a sound start.
            afresh = (
                tree.get("stop_reason") == "diverged"
                and not self._asked.items() <= first_asked.items()
            )
            if not afresh:
                self._repeat_assignments(tree["run"]["assigned"])
            trainer.load_state_dict(tree, with_fixed=False, first_asked=self._asked)
        if afresh:
            trainer.best.restore()
            trainer.reset()
        self._run.load_state_dict(tree)
        self._open, self._due = True, self._ranks.seconds() + SHORTEST_GAP
        return True

    def save_first(self) -> None:
        """A path that can't be written is an error now, while no work is at stake."""
        self._save()
        self._open = True

    def save_if_due(self) -> None:
        if self._open and self._ranks.seconds() >= self._due:
            self._attempt(self._save)

    def save_last(self, diverged: bool) -> None:
        """Only the first call counts. A run that diverged keeps its earlier, finite state."""
        if self._open:
            self._open = False
            self._complete = diverged or self._attempt(self._save)

    def add_outcome(self, stop_reason: str | None) -> None:
        """Make the file give the model that the run leaves, and keep the rest for resuming."""
        if self._complete:
            self._attempt(lambda: self._amend(stop_reason))

    def close(self) -> None:
        """Write no more, and let another job have the path."""
        lock, self._lock, self._open, self._complete = self._lock, None, False, False
        if lock:
            with suppress(OSError):
                os.remove(lock.lock_file)
            lock.release()

    def _claim(self) -> bool:
        """Lock the path for this job, and say if there is a file."""
        import filelock

        folder, name = os.path.split(self._path)
        lock = filelock.FileLock(os.path.join(folder, f".{name}.lock"), thread_local=False)
        try:
            os.makedirs(folder, exist_ok=True)
            lock.acquire(blocking=False)
            self._lock = lock
        except filelock.Timeout:
            raise CheckpointError(
                f"{self._path} is the checkpoint of a job that is still running; give each its own"
            ) from None
        except OSError:
            pass  # nobody can write there, which the first save reports
        return os.path.exists(self._path)

    def _attempt(self, write: Callable[[], None]) -> bool:
        """A failed save leaves the previous file, and is no reason to lose the run."""
        try:
            write()
        except OSError as error:
            if not self._failing or not self._open:
                warn(f"{error}; the previous checkpoint is kept", RuntimeWarning)
            self._failing = True
        else:
            self._failing = False
        return not self._failing

    def _save(self) -> None:
        start, tree = perf_counter(), {**self._trainer_state(), **self._run.state_dict()}
        tree["run"]["assigned"] = {
            name: {"asked": self._options.get(name), "value": value}
            for name, value in self._trainer.config.rule_options().items()
            if value != self._options.get(name) and value != "symbolic"
        }
        try:
            files.write(self._trainer, self._path, tree)
        finally:
            cost = self._ranks.on_first(lambda: perf_counter() - start)
            self._due = self._ranks.seconds() + cost + max(SHORTEST_GAP, GAP_PER_COST * cost)

    def _amend(self, stop_reason: str | None) -> None:
        outcome = files.joined(self._trainer, self._trainer_state())

        def rewrite() -> None:
            tree = archive.read(
                self._path, lambda outline: upgraded(outline, self._trainer.problem)
            )
            tree = archive.merged(tree, tree.pop("resume", {}))
            tree.pop("stop_reason", None)
            left = archive.merged(tree, outcome)
            ending = {"resume": archive.changes(left, tree), "stop_reason": stop_reason}
            archive.write(self._path, {**left, **ending})

        self._ranks.on_first(rewrite)

    def _trainer_state(self) -> Tree:
        tree = self._trainer.state_dict()
        for name, hyper in tree["hypers"].items():
            hyper["asked"] = self._asked.get(name, hyper["asked"])
        return tree

    def _repeat_assignments(self, assigned: Tree) -> None:
        """Assignments such as ``opt.momentum = 0.9`` hold, unless the user now asks otherwise."""
        for name, option in assigned.items():
            if option["asked"] == self._options.get(name):
                self._trainer.config.assign(name, option["value"])
        self._trainer.refresh()
