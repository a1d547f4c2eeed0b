"""When a run is saved, and how it is resumed."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ... import graph
from ...updates.options import RUN_OPTIONS, overlaid, warn
from ..pacing import Mean
from ..signals import Interruptible
from . import archive, state
from .archive import CheckpointError, Tree
from .places import has_place, place_of, return_to

if TYPE_CHECKING:
    from ..run import Run

SHORTEST_GAP = 1.0  # seconds between saves
GAP_PER_COST = 40  # so that saving takes at most 1/40 of the time
_COUNTS = ("epoch", "batches", "learning_rate", "validated", "best_loss", "best_epoch")
_MONITORS = ("train", "valid", "best_valid")


class Checkpoint:
    """The file of one run. Under MPI, every method is collective."""

    def __init__(self, run: Run) -> None:
        self.run, self.path = run, state.resolved(run.options.checkpoint, "checkpoint")
        # A validation that is left halfway is repeated, so it mustn't have moved anything.
        feed = run.valid_feed
        may_leave = run.team.size == 1 and not has_place(feed)
        self.valid_feed: Any = Interruptible(feed, run._signals) if may_leave else feed
        #: What the user asked for, as opposed to what callbacks and assignments have made of it.
        self._options = self._current_options()
        self._asked = {name: asked for name, (_, asked) in state.hypers(run.optimizer).items()}
        self._due = 0.0
        self._open = False  # whether the run's state is whole, and not yet saved for the last time
        self._complete = False  # whether the file lacks only the outcome
        self._failing = False

    def resume(self) -> bool:
        """Put the run where the file has it, if there is a file."""
        run, optimizer = self.run, self.run.optimizer
        if not run.team.on_first(lambda: os.path.exists(self.path)):
            return False
        tree = state.read(optimizer, self.path)
        tree = state.own_part(optimizer, archive.merged(tree, tree.get("resume", {})))
        state.check_state(optimizer, self.path, tree)
        if "run" not in tree:  # written by `save`: a new run starts from it
            state.take_up(optimizer, self.path, tree)
            return False
        self._check_run(tree)
        state.restore_model(optimizer, tree)
        optimizer._loaded = None
        first_asked = {name: hyper["asked"] for name, hyper in tree["hypers"].items()}
        if tree.get("stop_reason") == "diverged" and not self._asked.items() <= first_asked.items():
            assert run.trainer.best is not None
            run.trainer.best.restore()  # new settings deserve a sound start
            optimizer.reset()
        else:
            self._repeat_assignments(tree["run"]["assigned"])
            state.restore_state(optimizer, tree, self._asked)
        self._restore_run(tree)
        self._open, self._due = True, run.seconds + SHORTEST_GAP
        return True

    def save_first(self) -> None:
        """A path that can't be written is an error now, while no work is at stake."""
        self._save()
        self._open = True

    def save_if_due(self) -> None:
        if self._open and self.run.seconds >= self._due:
            self._attempt(self._save)

    def save_last(self) -> None:
        """Only the first call counts. A run that diverged keeps its earlier, finite state."""
        if self._open and not self.run._signals.forced:
            self._open = False
            self._complete = self.run.stop_reason == "diverged" or self._attempt(self._save)

    def add_outcome(self) -> None:
        """Make the file give the model that the run leaves, and keep the rest for resuming."""
        if self._complete:
            self._attempt(self._amend)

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
        run, start = self.run, perf_counter()
        tree = {
            **self._capture_optimizer(),
            "run": self._capture_run(),
            "data": {"train": place_of(run.train_feed), "valid": place_of(run.valid_feed)},
            "callbacks": [[type(c).__name__, c.state_dict()] for c in self._stateful_callbacks()],
        }
        try:
            state.write(run.optimizer, self.path, tree)
        finally:
            cost = run.team.on_first(lambda: perf_counter() - start)
            self._due = run.seconds + cost + max(SHORTEST_GAP, GAP_PER_COST * cost)

    def _amend(self) -> None:
        run = self.run
        outcome = state.joined(run.optimizer, self._capture_optimizer())

        def rewrite() -> None:
            tree = archive.read(self.path, lambda outline: None)
            tree = archive.merged(tree, tree.pop("resume", {}))
            tree.pop("stop_reason", None)
            left = archive.merged(tree, outcome)
            ending = {"resume": archive.changes(left, tree), "stop_reason": run.stop_reason}
            archive.write(self.path, {**left, **ending})

        run.team.on_first(rewrite)

    def _capture_optimizer(self) -> Tree:
        tree = state.capture(self.run.optimizer)
        for name, hyper in tree["hypers"].items():
            hyper["asked"] = self._asked.get(name, hyper["asked"])
        return tree

    def _capture_run(self) -> Tree:
        run, mean = self.run, self.run._mean
        return {
            **{name: getattr(run, name) for name in (*_COUNTS, *_MONITORS)},
            "valid_is_best": run.valid is run.best_valid,
            "seconds": run.seconds,
            "patience": {"mark": run.patience.mark, "failures": run.patience.failures},
            "judged_at": run._judged_at,
            "under_way": mean and {"totals": mean.totals, "rows": mean.weight, "taken": run._taken},
            "unconcluded": run._unrecorded,
            "converged": run.stop_reason == "converged",
            "assigned": {
                name: {"asked": self._options.get(name), "value": value}
                for name, value in self._current_options().items()
                if value != self._options.get(name) and value != "symbolic"
            },
            "history": run.history.state_dict(),
        }

    def _restore_run(self, tree: Tree) -> None:
        run, saved = self.run, tree["run"]
        for name in _COUNTS:
            setattr(run, name, saved[name])
        for name in _MONITORS:
            setattr(run, name, OrderedDict(saved[name]))
        if saved["valid_is_best"]:
            run.valid = run.best_valid
        run.team.set_clock(saved["seconds"])
        run.patience.mark = saved["patience"]["mark"]
        run.patience.failures = saved["patience"]["failures"]
        run._judged_at = saved.get("judged_at", 0)
        run.history.load_state_dict(saved["history"])
        run._unrecorded = saved["unconcluded"]
        run.stop_reason = "converged" if saved["converged"] else None
        if epoch := saved["under_way"]:
            run._mean = Mean(len(epoch["totals"]), run.trainer.builder.skip_nonfinite)
            run._mean.totals, run._mean.weight = epoch["totals"], epoch["rows"]
            run._taken = epoch["taken"]
        return_to(run.train_feed, tree["data"]["train"], run._taken)
        return_to(run.valid_feed, tree["data"]["valid"])
        states = list(tree["callbacks"])
        for callback in self._stateful_callbacks():
            names = [name for name, _ in states]
            if type(callback).__name__ in names:
                callback.load_state_dict(states.pop(names.index(type(callback).__name__))[1])

    def _check_run(self, tree: Tree) -> None:
        ranks, columns = 1 + len(tree["ranks"]), tree["run"]["history"]["columns"]
        if ranks != self.run.team.size:
            there, here = f"{ranks} ranks", str(self.run.team.size)
        elif columns != self.run.history.columns:
            there = f"the monitors {', '.join(columns[4:])}"
            here = ", ".join(self.run.history.columns[4:])
        else:
            return
        raise CheckpointError(
            f"{self.path} is the checkpoint of a run with {there}, and this run has {here}; to "
            "start a new run from it, call load() and give checkpoint= another path"
        )

    def _repeat_assignments(self, assigned: Tree) -> None:
        """Assignments such as ``opt.momentum = 0.9`` hold, unless the user now asks otherwise."""
        optimizer = self.run.optimizer
        for name, option in assigned.items():
            if option["asked"] == self._options.get(name):
                setattr(optimizer, name, option["value"])
        optimizer._apply_assignments()

    def _current_options(self) -> Tree:
        optimizer = self.run.optimizer
        options = overlaid(optimizer._compiled_for or {}, optimizer._assigned)
        return {
            name: "symbolic" if graph.is_shared(value) else state.plain(value)
            for name, value in options.items()
            if name in optimizer._known and name not in RUN_OPTIONS
        }

    def _stateful_callbacks(self) -> list[Any]:
        return [c for c in self.run.options.callbacks if hasattr(c, "state_dict")]
