"""One call of `iterate` or `minimize`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from math import ceil, inf, isfinite
from typing import TYPE_CHECKING

import numpy as np

from ..data.batches import Batches
from ..updates.options import warn
from .feeds import Feed
from .pacing import Mean
from .progress import Silent, display_for
from .result import Monitors
from .signals import Signals
from .standing import Standing

if TYPE_CHECKING:
    from ..base import Optimizer
    from .saving import Checkpoint


class Run(Standing):
    """The loop: it trains in bursts, concludes each epoch, and stops at the first limit."""

    def __init__(self, optimizer: Optimizer, train: Feed, valid: Feed) -> None:
        super().__init__(optimizer, train, valid)
        self._feed = self.team.joined(train, self.trainer)
        self._signals = Signals(self.team.size == 1)
        self._checkpoint: Checkpoint | None = None
        if self.options.checkpoint is not None:
            from . import saving

            self._checkpoint = saving.Checkpoint(self)
            self._measured = self._checkpoint.valid_feed
        self._display = Silent(self)
        self._mean: Mean | None = None  # of the epoch under way
        self._taken = 0  # its batches so far
        self._unrecorded = False  # whether an epoch is trained but not yet concluded
        self._continues = self.trainer.best is not None  # whether there is state from earlier runs

    def epochs(self, watched: bool) -> Iterator[tuple[Monitors, Monitors]]:
        """Train, yielding after each epoch if `watched`."""
        signals, team = self._signals, self.team
        with ExitStack() as held, ExitStack() as opened:
            opened.callback(self._close)
            try:
                held.enter_context(team.running(self))
                if team.size > 1:
                    held.enter_context(signals)
                if not (watched or self.options.callbacks):
                    held.enter_context(self.trainer.on_device(self.train_feed, self.valid_feed))
                self._begin()
                if self._checkpoint and team.size == 1:  # not before: compiling can take long
                    held.enter_context(signals)
                while self._train_next(watched):
                    if watched:
                        signals.eager = team.size == 1
                        yield self.train.copy(), self.valid.copy()  # the user may edit them
                        signals.eager = False
                    if team.anyone_leaves(False):
                        self._leave()
                        return
                    self._conclude_epoch()
            except KeyboardInterrupt:
                if team.size > 1 and (signals.forced or not signals.acted):
                    raise  # the other ranks know nothing of it
                self._interrupt()
            except GeneratorExit:
                signals.eager = False
                team.anyone_leaves(True)
                self._leave()
                raise
            self._end()

    # Beginning and ending.

    def _begin(self) -> None:
        trainer = self.trainer
        resumed = bool(self._checkpoint and self._checkpoint.resume())
        self._display = display_for(self, self.team.rank == 0 and self.options.progress)
        names, params = trainer.problem.names, trainer.builder.params
        listed = [f"{names[p]} {p.get_value(borrow=True).shape}" for p in params]
        self._display.say(f"{type(self.optimizer).__name__} trains {', '.join(listed)}")
        if not resumed:
            if self.optimizer._loaded:
                from . import saving

                saving.take_up_loaded(self.optimizer)
            self.team.start_alike(trainer)
            trainer.pick_up_averages()
        trainer.program("training")
        trainer.settle_shuffling(self.train_feed)
        if resumed:
            self._display.say(f"resumes from {self.options.checkpoint} after epoch {self.epoch}")
            return
        self._validate()
        if not isfinite(self.valid["loss"]):
            cause = self._bad_data(self.valid_feed) or "check the data and the initial parameters"
            raise FloatingPointError(f"the loss is {self.valid['loss']} before training: {cause}")
        self._judge()
        if not trainer.builder.restrictions.satisfied():
            self.best_loss = self.patience.mark = inf  # only a point within bounds can be best
        if self._checkpoint:
            self._checkpoint.save_first()

    def _interrupt(self) -> None:
        self._signals.eager = False
        self.stop_reason = self.stop_reason if self.stop_reason == "diverged" else "interrupted"
        self._save_last()
        # A validation may have been cut short, and the next mustn't read only the rest.
        self._measured = self.valid_feed.for_measuring(also_trained=True)
        if self._unrecorded:
            self._add_to_history()
        elif self._mean and not self.train:
            self.train = OrderedDict(zip(self.trainer.train_names, self._mean.values))

    def _leave(self) -> None:
        """End without a validation, and keep the current parameters."""
        together = self.team.left_together()
        if self.optimizer._run is self:  # or this is a forgotten iterator, being collected
            if together:
                self._save_last()
            elif self._checkpoint and self.team.rank == 0:
                warn("the ranks left the loop too far apart to save; the last checkpoint is kept")
            self._record()

    def _end(self) -> None:
        if not self.best_valid:  # interrupted before anything was trained
            return
        self._save_last()
        self._leave_best()
        if self.stop_reason == "diverged":
            self.optimizer.reset()
        if self._checkpoint:
            self._checkpoint.add_outcome()
        if self.stop_reason == "diverged":
            if self.optimizer.on_nonfinite == "raise":
                raise FloatingPointError(self._failure)
            warn(f"{self._failure}. Stopped with the best finite parameters.", RuntimeWarning)

    def _save_last(self) -> None:
        """Save before doing anything that a longer run wouldn't do at this point."""
        if self._checkpoint:
            self._checkpoint.save_last()

    def _close(self) -> None:
        with ExitStack() as stack:  # all are closed even if one raises
            for part in (self._display, *self.options.callbacks):
                if hasattr(part, "close"):
                    stack.callback(part.close)

    # Limits.

    def _stopping(self) -> bool:
        options = self.options
        if self.stop_reason is None:
            if options.max_updates is not None and self.epoch >= options.max_updates:
                self.stop_reason = "max_updates"
            elif self._feed.ended:
                self.stop_reason = "max_steps"
            elif options.patience is not None and self.patience.failures > options.patience:
                self.stop_reason = "patience"
            else:
                self.stop_reason = self._limit_reached()
        return self.stop_reason is not None

    def _limit_reached(self) -> str | None:
        options = self.options
        if options.max_steps is not None and self.step >= options.max_steps:
            return "max_steps"
        begun = self.batches or self.epoch
        if options.max_seconds is not None and begun and self.seconds >= options.max_seconds:
            return "max_seconds"
        return None

    def _allowance(self) -> int:
        """How many batches the next burst may take."""
        limit = self.trainer.program("training").limit(self._feed.size)
        if self.options.max_steps is None:
            return limit
        left = self.options.max_steps * self.trainer.builder.accumulate - self.batches
        return max(1, ceil(min(limit, left)))

    def _rest(self) -> None:
        """Between two bursts, where the run can be saved or stopped."""
        self._signals.check()
        if self._checkpoint:
            self._checkpoint.save_if_due()

    # Training.

    def _train_next(self, watched: bool) -> bool:
        """Train until there is an epoch to conclude. False means that the run is over."""
        if self._unrecorded:  # it was saved in this state
            self._conclude_epoch()
        while not self._unrecorded:
            if self._stopping() and not self._mean:
                return False
            self._rest()
            self._train(watched or bool(self.options.callbacks))
        return True

    def _train(self, one_epoch: bool) -> None:
        self.optimizer._apply_assignments()
        self.validated = False
        try:
            with self.trainer.on_device(self.train_feed):
                if self._feed.constant and self.trainer.program("training").step.guarded:
                    self._train_on_one_batch(self._feed.constant, one_epoch)
                else:
                    self._train_epoch()
        except (IndexError, TypeError, ValueError):
            if not self.epoch and self.trainer.best:  # bad data: leave things as they were
                self.trainer.best.restore()
                if not self._continues:
                    self.optimizer.reset()
            raise

    def _train_epoch(self) -> None:
        feed, program = self._feed, self.trainer.program("training")
        guarded = program.step.guarded
        if self._mean is None:
            self._mean, self._taken = Mean(len(program.step.outputs), not guarded), 0
        mean = self._mean
        while not (self._taken and self._limit_reached()):
            windows = feed.take(self._allowance())
            if windows is None:
                break
            rows = program.run(windows)
            row = rows[-1].tolist()
            self.learning_rate = row[-1]
            if guarded and not isfinite(row[0]):
                self.batches += len(rows) - 1
                self._mean = None
                self._diverge(windows._replace(starts=windows.starts[len(rows) - 1 :][:1]))
                return
            self.batches += mean.add(rows, windows.size)
            self._taken += len(rows)
            self._display.update()
            self._rest()
        else:
            self._save_last()
        self._mean = None
        if self._taken:
            self._count_epochs(1, mean.values)
        elif not (feed.ended and self.epoch):
            raise ValueError(f"{feed.name} is empty; give it at least one batch")

    def _train_on_one_batch(self, batch: Batches, one_epoch: bool) -> None:
        """Where an epoch is always the same single step, run many in one burst."""
        if not one_epoch:
            options = self.options
            count = min(
                self._allowance(),
                options.validate_every - self.epoch % options.validate_every,
                inf if options.max_updates is None else options.max_updates - self.epoch,
            )
            batch = batch._replace(starts=np.zeros(ceil(count), np.int64))
        rows = self.trainer.program("training").run(batch)
        last = rows[-1].tolist()
        self.learning_rate = last[-1]
        if len(rows) > 1:
            self._record_many(rows[:-1])
        if isfinite(last[0]):
            self.batches += 1
            self._count_epochs(1, last)
        else:
            self._diverge(batch)

    def _record_many(self, rows: np.ndarray) -> None:
        """Count one-step epochs that need no validation and no callback, from their outputs."""
        accumulate = self.trainer.builder.accumulate
        self.history.add_steps(self.epoch, self.batches, accumulate, self.seconds, rows)
        self.batches += len(rows)
        self._count_epochs(len(rows), rows[-1].tolist())
        self._unrecorded = False

    def _count_epochs(self, count: int, monitors: list[float]) -> None:
        self.epoch += count
        self.train = OrderedDict(zip(self.trainer.train_names, monitors))
        self._unrecorded = True

    # After an epoch.

    def _conclude_epoch(self) -> None:
        if self.epoch % self.options.validate_every == 0:
            self._validate()
            self._judge()
        elif self._stopping():
            self._save_last()
            self._validate()
        self._record()
        self.stop_reason = self.team.agree(self.stop_reason)

    def _record(self) -> None:
        self._unrecorded = False
        self._add_to_history()
        for callback in self.options.callbacks:
            answer = callback(self)
            if answer is True or answer is np.True_:
                self.stop()
        self._display.update()
