"""One call of `iterate` or `minimize`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from math import inf, isfinite
from typing import Any

import numpy as np

from ..data.feeds import Feed
from ..data.values import Tree
from ..messages import CheckpointError, warn
from ..methods.evaluation import Monitors
from ..process.clock import LONG_WAIT
from ..process.signals import Signals
from .ending import RunEnding
from .history import History
from .judge import Judge
from .opening import opening_lines
from .progress import Silent, display_for
from .result import Result
from .saving.checkpoint import Checkpoint
from .state import RunState
from .trainer import Trainer

_SAME_ON_ALL_RANKS = (
    *("max_updates", "max_steps", "max_seconds", "patience", "validate_every"),
    *("min_improvement", "restore_best", "accumulate", "anneal"),
)


class Run:
    """The loop: it has the method train in bursts, concludes each epoch, and stops at a limit."""

    def __init__(
        self,
        trainer: Trainer,
        train: Feed,
        held_out: Feed | None,
        evaluate: Callable[[Feed], Monitors] | None,
    ) -> None:
        self._trainer, self._method, self._ranks = trainer, trainer.method, trainer.ranks
        self._feed, config, problem = train, trainer.config, trainer.problem
        history = History(problem.training.names, problem.validation.names)
        self.state = RunState(
            config.rule, config.settings, history, self._ranks.seconds, config.scale_rate
        )
        self._judge = Judge(self.state, trainer, train, held_out, evaluate)
        self._signals = Signals(self._ranks.size == 1)
        path = self.state.options.checkpoint
        self._checkpoint = None if path is None else Checkpoint(path, trainer, self)
        self._display = Silent(self.state, self._method)
        self._unconcluded = False  # whether an epoch is trained, but not yet validated and recorded
        self._ending = RunEnding(self.state, trainer, self._judge, train, self._say)
        self.ended = False
        earlier, trainer.run = trainer.run, self
        if earlier:
            earlier.let_go()

    def epochs(self, watched: bool) -> Iterator[tuple[Monitors, Monitors]]:
        """Train, yielding after each epoch if `watched`."""
        state, signals, ranks = self.state, self._signals, self._ranks
        callbacks, own_code = state.options.callbacks, bool(watched or state.options.stop_on)
        self._judge.watched = own_code or not all(map(_changes_nothing, callbacks))
        with ExitStack() as held, ExitStack() as opened:
            opened.callback(self._close)
            try:
                held.enter_context(ranks.running(signals, self._facts))
                if ranks.size > 1:
                    held.enter_context(signals)
                if not (own_code or callbacks):
                    held.enter_context(self._trainer.runner.on_device(self._feed, self._judge.feed))
                self._begin()
                if self._checkpoint and ranks.size == 1:  # not before: compiling can take long
                    held.enter_context(signals)
                while self._train_next(watched):
                    if watched:
                        signals.eager = ranks.size == 1
                        yield state.train.copy(), state.valid.copy()  # the user may edit them
                        signals.eager = False
                    if ranks.anyone_leaves(False):
                        self._leave()
                        return
                    self._conclude_epoch()
            except KeyboardInterrupt:
                if ranks.size > 1 and (signals.forced or not signals.acted):
                    raise  # the other ranks know nothing of it
                self._interrupt()
            except GeneratorExit:
                signals.eager = False
                if self._trainer.run is self:  # or this is a forgotten iterator, being collected
                    ranks.anyone_leaves(True)
                    self._leave()
                raise
            self._end()

    def result(self) -> Result:
        trainer = self._trainer
        names, trained = trainer.problem.names, trainer.config.restrictions.trained
        params = {names[param]: trainer.best.lasting_value(param) for param in trained}
        return Result.of(
            self.state, self._method.engine, trainer.config.algo, params, self._method.fit()
        )

    def let_go(self) -> None:
        """Give up the checkpoint, to a later run or for good."""
        if self._checkpoint:
            self._checkpoint.close()

    # What a checkpoint holds of it.

    def state_dict(self) -> Tree:
        owners = (self.state, self._method, self._judge)
        run = {key: value for owner in owners for key, value in owner.state_dict().items()}
        return {
            "run": {**run, "unconcluded": self._unconcluded},
            "data": {"train": self._feed.state_dict(), "valid": self._judge.feed.state_dict()},
            "callbacks": [[type(c).__name__, c.state_dict()] for c in self._stateful_callbacks()],
        }

    def check(self, tree: Tree) -> None:
        ranks, columns = 1 + len(tree["ranks"]), tree["run"]["history"]["columns"]
        if ranks != self._ranks.size:
            there, here = f"{ranks} ranks", str(self._ranks.size)
        elif sorted(columns) != sorted(self.state.history.columns):
            there = f"the monitors {', '.join(columns[4:])}"
            here = ", ".join(self.state.history.columns[4:])
        else:
            return
        raise CheckpointError(
            f"is the checkpoint of a run with {there}, and this run has {here}; to start a new "
            "run from it, call load() first"
        )

    def load_state_dict(self, tree: Tree) -> None:
        state, saved = self.state, tree["run"]
        state.options = self._trainer.config.settings
        state.load_state_dict(saved)
        self._method.load_state_dict(saved)
        state.step, self._method.rate = self._method.steps, state.learning_rate
        self._feed.load_state_dict(
            tree["data"]["train"], (saved["under_way"] or {}).get("taken", 0)
        )
        self._judge.feed.load_state_dict(tree["data"]["valid"])
        self._judge.load_state_dict(saved)
        self._unconcluded = saved["unconcluded"]
        state.stop_reason = self._method.ending and self._method.ending.reason
        self._ranks.set_clock(saved["seconds"])
        states = list(tree["callbacks"])
        for callback in self._stateful_callbacks():
            names = [name for name, _ in states]
            if type(callback).__name__ in names:
                callback.load_state_dict(states.pop(names.index(type(callback).__name__))[1])

    def _stateful_callbacks(self) -> list[Any]:
        return [c for c in self.state.options.callbacks if hasattr(c, "state_dict")]

    # Beginning and ending.

    def _facts(self) -> dict[str, Any]:
        options, params = self.state.options, self._trainer.problem.params
        return {
            "the rule": self._trainer.config.algo,
            "the shapes of params": [p.get_value(borrow=True).shape for p in params],
            "monitors": self.state.history.columns[4:],
            "the use of checkpoint": options.checkpoint is not None,
            **{name: getattr(options, name) for name in _SAME_ON_ALL_RANKS},
        }

    def _begin(self) -> None:
        state, method, ranks = self.state, self._method, self._ranks
        ranks.set_clock(0)
        method.start(self._feed)
        self._display = display_for(state, method, ranks.rank == 0 and state.options.progress)
        ranks.clock.say = None if type(self._display) is Silent else self._display.say
        if ranks.clock.say:
            for line in opening_lines(self._trainer, self._feed, self._judge):
                self._say(line)
        if self._checkpoint and self._checkpoint.resume():
            self._display.say(f"resumes from {state.options.checkpoint} after epoch {state.epoch}")
            return
        self._trainer.take_up_waiting()
        method.begin_afresh()
        self._validate()
        if not isfinite(state.valid["loss"]):
            cause = (
                self._ending.bad_data(self._judge.feed)
                or "check the data and the initial parameters"
            )
            raise FloatingPointError(f"the loss is {state.valid['loss']} before training: {cause}")
        self._judge.judge()
        if self._checkpoint:
            self._checkpoint.save_first()

    def _say(self, line: str) -> None:
        self._display.say(line)

    def _interrupt(self) -> None:
        state, self._signals.eager = self.state, False
        state.stop_reason = state.stop_reason if state.stop_reason == "diverged" else "interrupted"
        self._save_last()
        # A validation may have been cut short, and the next mustn't read only the rest.
        self._judge.feed = self._judge.feed.for_measuring(also_trained=True)
        state.step = self._method.steps
        if self._unconcluded:
            state.add_to_history()
        elif not state.train and (monitors := self._method.monitors_so_far()):
            state.train = OrderedDict(zip(self._trainer.problem.training.names, monitors))

    def _leave(self) -> None:
        """End without a validation, and keep the current parameters."""
        if self._ranks.left_together():
            self._save_last()
        elif self._checkpoint and self._ranks.rank == 0:
            warn("the ranks left the loop too far apart to save; the last checkpoint is kept")
        self._record()

    def _end(self) -> None:
        state = self.state
        if state.best_valid:  # or it was interrupted before anything was trained
            self._save_last()
            self._ending.leave_best()
            if state.stop_reason == "diverged":
                self._trainer.reset()
            if self._checkpoint:
                self._checkpoint.add_outcome(state.stop_reason)
        self._ending.report()

    def _save_last(self) -> None:
        """Save before doing anything that a longer run wouldn't do at this point."""
        if self._checkpoint and not self._signals.forced:
            self._checkpoint.save_last(self.state.stop_reason == "diverged")

    def _close(self) -> None:
        self._ranks.clock.say, self.ended = None, True
        if self._judge.annealed != 1:  # the next run anneals for itself
            self._judge.cut_rate(1 / self._judge.annealed)
        with ExitStack() as stack:  # all are closed even if one raises
            stack.callback(self.let_go)
            for part in (self._display, *self.state.options.callbacks):
                if hasattr(part, "close"):
                    stack.callback(part.close)

    # Limits.

    def _stopping(self) -> bool:
        state = self.state
        options = state.options
        if state.stop_reason is None:
            if options.max_updates is not None and state.epoch >= options.max_updates:
                state.stop_reason = "max_updates"
            elif self._method.out_of_data:
                state.stop_reason = "max_steps"
            elif options.patience is not None and self._judge.patience.failures > options.patience:
                state.stop_reason = "patience"
            else:
                state.stop_reason = self._limit_reached()
        return state.stop_reason is not None

    def _limit_reached(self) -> str | None:
        state = self.state
        options = state.options
        if options.max_steps is not None and state.step >= options.max_steps:
            return "max_steps"
        begun = state.learning_rate is not None
        if options.max_seconds is not None and begun and state.seconds >= options.max_seconds:
            return "max_seconds"
        return None

    # Training.

    def _train_next(self, watched: bool) -> bool:
        """Train until there is an epoch to conclude. False means that the run is over."""
        if self._unconcluded:  # it was saved in this state
            self._conclude_epoch()
        trainer, method = self._trainer, self._method
        while not self._unconcluded:
            if self._stopping() and not method.under_way:
                return False
            self._rest()
            if trainer.config.stale:
                trainer.refresh()
                self.state.options = trainer.config.settings
                if trainer.method is not method:
                    raise ValueError(
                        "an option that was assigned needs another kind of method than this run "
                        "began with; give it at the start, or name an algo"
                    )
            if method.measures_all_data:
                self._judge.notice_changes()
            one_epoch = watched or bool(self.state.options.callbacks)
            if trainer.runner.has_device:  # even an empty `with` shows in a tiny step
                with trainer.runner.on_device(self._feed):
                    self._train(one_epoch)
            else:
                self._train(one_epoch)
        return True

    def _train(self, one_epoch: bool) -> None:
        """Train until an epoch or several have ended, or the method has."""
        state, method = self.state, self._method
        options, state.validated = state.options, False
        epochs = 1 if one_epoch else options.validate_every - state.epoch % options.validate_every
        if options.max_updates is not None:
            epochs = min(epochs, options.max_updates - state.epoch)
        while True:
            if method.under_way and self._limit_reached():
                self._save_last()
                rows: Any = method.cut_short()
            else:
                steps = inf if options.max_steps is None else options.max_steps - state.step
                rows = method.advance(steps, epochs)
            state.step, state.learning_rate = method.steps, method.rate
            if not method.under_way:
                break
            self._display.update()
            self._rest()
        if len(rows):
            self._count_epochs(rows)
        if method.ending and method.ending.reason == "diverged":
            self._unconcluded &= method.ending.batch is None
            if len(rows) and not self._unconcluded:
                state.add_to_history()
            self._ending.diverge(method.ending)
        elif method.ending:
            state.stop_reason, self._ending.complaint = method.ending[:2]

    def _count_epochs(self, rows: Any) -> None:
        """All but the last are single steps that needed no validation and no callback."""
        state, count = self.state, len(rows)
        if count > 1:
            rows, before = np.asarray(rows), self._method.batches - count
            state.history.add_steps(
                state.epoch, before, state.options.accumulate, state.seconds, rows[:-1]
            )
        if self._judge.trend:
            self._judge.trend.add(
                [loss for loss in np.asarray(rows)[:, 0].tolist() if isfinite(loss)]
            )
        last = rows[-1] if type(rows) is list else rows[-1].tolist()
        state.train = OrderedDict(zip(self._trainer.problem.training.names, last))
        state.epoch += count
        self._unconcluded = True

    def _rest(self) -> None:
        """Between two bursts, where the run can be saved or stopped."""
        self._signals.check()
        if self._checkpoint:
            self._checkpoint.save_if_due()

    # After an epoch.

    def _conclude_epoch(self) -> None:
        state = self.state
        if state.epoch % state.options.validate_every == 0:
            self._validate()
            self._ending.judge_validation()
        elif self._stopping():
            self._save_last()
            self._ending.finish_training()
            self._validate()
        self._record()
        state.stop_reason = self._ranks.agree(state.stop_reason)

    def _record(self) -> None:
        state, self._unconcluded = self.state, False
        state.add_to_history()
        for callback in state.options.callbacks:
            answer = callback(state)
            if answer is True or answer is np.True_:
                state.stop()
        self._display.update()

    def _validate(self) -> None:
        # One that is left halfway is repeated on resuming, so it mustn't have moved anything.
        may_leave = self._checkpoint and self._ranks.size == 1 and not self._judge.feed.state_dict()
        due = self._ranks.clock.seconds() + LONG_WAIT

        def between() -> None:
            nonlocal due
            if may_leave:
                self._signals.check()
            if self._ranks.clock.seconds() > due:
                due = inf
                self._display.say(f"still validating on {self._judge.feed.name}...")

        self._judge.validate(between)


def _changes_nothing(callback: Any) -> bool:
    """Whether it promises to leave the model and the data alone, which then needn't be checked."""
    return getattr(callback, "changes_nothing", False)
