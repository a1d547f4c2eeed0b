"""One call of `iterate` or `minimize`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from math import ceil, inf, isfinite, nan
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from ..data.arrays import all_finite
from ..data.windows import Windows
from ..updates.options import warn
from .feeds import ArrayFeed, Feed
from .history import History
from .pacing import Mean
from .progress import Silent, display_for
from .result import Monitors, Result
from .stopping import Patience

if TYPE_CHECKING:
    from ..base import Optimizer

_GRACE_SECONDS = 0.4  # for the last validation, after Ctrl-C


class Run:
    """The state of a run, which is what callbacks are given.

    Attributes:
        optimizer: The optimizer at work.
        epoch: Epochs done.
        step: Parameter updates made.
        seconds: Time since the run began.
        learning_rate: The rate of the latest step.
        train: The training monitors of the latest epoch.
        valid: The monitors of the latest validation.
        validated: Whether that validation followed the latest epoch.
        best_loss: The lowest validation loss.
        best_epoch: The epoch that it followed.
    """

    def __init__(self, optimizer: Optimizer, train: Feed, valid: Feed) -> None:
        self.optimizer = optimizer
        self.trainer = trainer = optimizer._trainer
        self.options = optimizer._run_options
        self.train_feed, self.valid_feed = train, valid
        self.epoch = 0
        self.batches = 0
        self.learning_rate: float | None = None
        self.train: Monitors = OrderedDict()
        self.valid: Monitors = OrderedDict()
        self.validated = False
        self.best_valid: Monitors = OrderedDict()
        self.best_loss = inf
        self.best_epoch = 0
        self.patience = Patience()
        self.history = History(trainer.train_names, trainer.valid_names)
        self.stop_reason: str | None = None
        self._started = perf_counter()
        self._display = Silent(self)
        self._mean: Mean | None = None  # of the epoch under way
        self._unrecorded = False

    @property
    def step(self) -> int:
        return self.batches // self.trainer.builder.accumulate

    @property
    def seconds(self) -> float:
        return perf_counter() - self._started

    def stop(self) -> None:
        """End the run after this epoch."""
        self.stop_reason = self.stop_reason or "callback"

    def epochs(self, watched: bool) -> Iterator[tuple[Monitors, Monitors]]:
        """Train, yielding after each epoch if `watched`, and otherwise whenever convenient."""
        self._started = perf_counter()
        self._display = display_for(self, self.options.progress)
        try:
            try:
                self._begin()
                while not self._stopping():
                    self._train(watched or bool(self.options.callbacks))
                    if self._unrecorded:
                        yield self.train, self.valid
                        self._conclude_epoch()
            except KeyboardInterrupt:
                self.stop_reason = "interrupted"
            except GeneratorExit:
                self._record()
                raise
            self._end()
        finally:
            self._display.close()

    def result(self) -> Result:
        return Result(
            (self.train, self.valid),
            stop_reason=self.stop_reason,
            engine=self.trainer.program("training").program.engine,
            best_epoch=self.best_epoch,
            best_loss=self.best_loss,
            _history=self.history,
        )

    def _begin(self) -> None:
        trainer = self.trainer
        names, params = trainer.problem.names, trainer.builder.params
        listed = [f"{names[p]} {p.get_value(borrow=True).shape}" for p in params]
        self._display.say(f"{type(self.optimizer).__name__} trains {', '.join(listed)}")
        trainer.program("training")
        trainer.pick_up_averages()
        trainer.settle_shuffling(self.train_feed)
        self._validate()
        if not isfinite(self.valid["loss"]):
            cause = self._bad_data(self.valid_feed) or "check the data and the initial parameters"
            raise FloatingPointError(f"the loss is {self.valid['loss']} before training: {cause}")
        self._judge()
        if not trainer.builder.restrictions.satisfied():
            self.best_loss = self.patience.mark = inf  # only a point within bounds can be best

    def _stopping(self) -> bool:
        options = self.options
        if self.stop_reason is None:
            if options.max_updates is not None and self.epoch >= options.max_updates:
                self.stop_reason = "max_updates"
            elif self.train_feed.ended:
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
        if options.max_seconds is not None and self.batches and self.seconds >= options.max_seconds:
            return "max_seconds"
        return None

    def _allowance(self) -> int:
        """How many batches the next burst may take."""
        limit = self.trainer.program("training").limit(self.train_feed.size)
        if self.options.max_steps is None:
            return limit
        left = self.options.max_steps * self.trainer.builder.accumulate - self.batches
        return ceil(min(limit, left))

    def _train(self, one_epoch: bool) -> None:
        self.optimizer._apply_assignments()
        self.validated = False
        try:
            if self.train_feed.constant and self.trainer.program("training").step.guarded:
                self._train_on_one_batch(self.train_feed.constant, one_epoch)
            else:
                self._train_epoch()
        except (IndexError, TypeError, ValueError):
            if not self.epoch and self.trainer.best:  # bad data: leave things as they were
                self.trainer.best.restore()
                self.optimizer.reset()
            raise

    def _train_epoch(self) -> None:
        feed, program = self.train_feed, self.trainer.program("training")
        guarded = program.step.guarded
        mean = self._mean = self._mean or Mean(len(program.step.outputs), not guarded)
        row = None
        while windows := feed.take(self._allowance()):
            rows = program.run(windows)
            row = rows[-1].tolist()
            if guarded and not isfinite(row[0]):
                self.batches += len(rows) - 1
                self._diverge(windows._replace(starts=windows.starts[len(rows) - 1 :][:1]))
                return
            self.batches += mean.add(rows, windows.size)
            self.learning_rate = row[-1]
            self._display.update()
            if self._limit_reached():
                break
        self._mean = None
        if row is not None:
            self._count_epochs(1, mean.values)
        elif not (feed.ended and self.epoch):
            raise ValueError(f"{feed.name} is empty; give it at least one batch")

    def _train_on_one_batch(self, batch: Windows, one_epoch: bool) -> None:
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
        if len(rows) > 1:
            self._record_many(rows[:-1])
        if not isfinite(last[0]):
            self._diverge(batch)
            return
        self.batches += 1
        self.learning_rate = last[-1]
        self._count_epochs(1, last)

    def _count_epochs(self, count: int, monitors: list[float]) -> None:
        self.epoch += count
        self.train = OrderedDict(zip(self.trainer.train_names, monitors))
        self._unrecorded = True

    def _record_many(self, rows: np.ndarray) -> None:
        count, width = rows.shape
        table = np.full((count, len(self.history.columns)), nan)
        done = np.arange(1, count + 1)
        table[:, 0] = self.epoch + done
        table[:, 1] = (self.batches + done) // self.trainer.builder.accumulate
        table[:, 2] = self.seconds
        table[:, 3] = rows[:, -1]
        table[:, 4 : 3 + width] = rows[:, :-1]
        self.history.add_many(table)
        self.batches += count
        self._count_epochs(count, rows[-1].tolist())
        self._unrecorded = False

    def _conclude_epoch(self) -> None:
        if self.epoch % self.options.validate_every == 0:
            self._validate()
            self._judge()
        elif self._stopping():
            self._validate()
        self._record()

    def _record(self) -> None:
        self._unrecorded = False
        valid = self.valid.values() if self.validated else [nan] * len(self.valid)
        rate = nan if self.learning_rate is None else self.learning_rate
        self.history.add([self.epoch, self.step, self.seconds, rate, *self.train.values(), *valid])
        for callback in self.options.callbacks:
            if callback(self) is True:
                self.stop()
        self._display.update()

    def _validate(self, deadline: float | None = None) -> None:
        trainer = self.trainer
        with trainer.averages_in_place():
            self.valid = trainer.measure(self.valid_feed, trainer.builder.skip_nonfinite, deadline)
        self.validated = True

    def _judge(self) -> None:
        """Let the latest validation count for early stopping and for the best parameters."""
        loss = self.valid["loss"]
        if not isfinite(loss) and not self.trainer.builder.skip_nonfinite:
            if self.stop_reason != "diverged":
                self._diverge(None)
            return
        self.patience.observe(loss if isfinite(loss) else inf, self.options.min_improvement)
        if loss < self.best_loss:
            with self.trainer.averages_in_place():
                self.trainer.keep_as_best()
            self.best_loss, self.best_epoch, self.best_valid = loss, self.epoch, self.valid

    def _diverge(self, batch: Windows | None) -> None:
        """The loss isn't finite on this training `batch`, or with None, on validation."""
        self.stop_reason = "diverged"
        if batch is None:
            where, cause = f"on validation after step {self.step}", None
        else:
            arrays = next(batch.batches(self.trainer.binding.casts))
            where, cause = (
                f"at step {self.step + 1}",
                self._bad_arrays(arrays, self.train_feed.name),
            )
            if not cause and not self.batches:
                raise FloatingPointError(
                    "the training loss isn't finite at the start: check the initial parameters"
                )
        cause = cause or f"the learning_rate ({self.learning_rate:.3g}) is probably too high"
        self._failure = f"the loss stopped being finite {where}: {cause}"

    def _bad_data(self, feed: Feed) -> str | None:
        if isinstance(feed, ArrayFeed):
            return self._bad_arrays(feed.arrays, feed.name)
        return None

    def _bad_arrays(self, arrays: Sequence, name: str) -> str | None:
        for variable, array in zip(self.trainer.problem.inputs, arrays):
            if not all_finite(array):
                return f"the data for input {variable} in {name} holds NaN or inf; clean it"
        return None

    def _end(self) -> None:
        trainer = self.trainer
        if not self.best_valid:  # interrupted before anything was trained
            return
        if not self.validated:
            interrupted = self.stop_reason == "interrupted"
            try:
                self._validate(perf_counter() + _GRACE_SECONDS if interrupted else None)
            except TimeoutError:  # no time to compare, so keep the work
                trainer.leave_averages()
                return
        if self.valid is not self.best_valid:
            self._judge()
        trainer.leave_averages()
        failed = not isfinite(self.valid["loss"])
        if self.valid is not self.best_valid and (self.options.restore_best or failed):
            assert trainer.best is not None
            trainer.best.restore()
            self.valid = self.best_valid
        if self.stop_reason == "diverged":
            self.optimizer.reset()
            if self.optimizer.on_nonfinite == "raise":
                raise FloatingPointError(self._failure)
            warn(f"{self._failure}. Stopped with the best finite parameters.", RuntimeWarning)
        self._display.say(f"stopped after {self.epoch} epochs: {self.stop_reason}")
