"""Where a run stands, and how validations change that."""

from __future__ import annotations

from collections import OrderedDict
from math import inf, isfinite, nan
from time import perf_counter
from typing import TYPE_CHECKING

from ..data.batches import Batches
from .diagnosis import are_finite, bad_data, bad_rate
from .feeds import Feed
from .history import History
from .parallel import team_of
from .result import Monitors, Result
from .stopping import Patience

if TYPE_CHECKING:
    from ..base import Optimizer

_GRACE_SECONDS = 0.4  # for the last validation, after Ctrl-C


class Standing:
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
        premature: Whether all batches since the one before are still waiting for their update.
        best_loss: The lowest validation loss.
        best_epoch: The epoch that it followed.
    """

    def __init__(self, optimizer: Optimizer, train: Feed, valid: Feed) -> None:
        self.optimizer = optimizer
        self.trainer = trainer = optimizer._trainer
        self.team = team_of(trainer)
        self.options = optimizer._run_options
        self.train_feed, self.valid_feed = train, valid
        self.epoch = 0
        self.batches = 0
        self.learning_rate: float | None = None
        self.train: Monitors = OrderedDict()
        self.valid: Monitors = OrderedDict()
        self.validated = self.premature = False
        self._judged_at = 0  # batches
        self.best_valid: Monitors = OrderedDict()
        self.best_loss = inf
        self.best_epoch = 0
        self.patience = Patience()
        self.history = History(trainer.train_names, trainer.valid_names)
        self.stop_reason: str | None = None
        self._measured = valid  # what validation reads
        #: Whether to validate through the optimizer's `evaluate`, which a subclass has overridden.
        self.asks_optimizer = False

    @property
    def step(self) -> int:
        return self.batches // self.trainer.builder.accumulate

    @property
    def seconds(self) -> float:
        return self.team.seconds()

    def stop(self) -> None:
        """End the run after this epoch."""
        self.stop_reason = self.stop_reason or "callback"

    def result(self) -> Result:
        program = self.trainer._programs.get("training")  # Ctrl-C may have come before it
        return Result(
            (self.train, self.valid),
            stop_reason=self.stop_reason,
            engine=program and program.program.engine,
            best_epoch=self.best_epoch,
            best_loss=self.best_loss,
            _history=self.history,
        )

    def _add_to_history(self) -> None:
        names = self.trainer.valid_names
        valid = map(self.valid.__getitem__, names) if self.validated else [nan] * len(names)
        rate = nan if self.learning_rate is None else self.learning_rate
        self.history.add([self.epoch, self.step, self.seconds, rate, *self.train.values(), *valid])

    def _validate(self, deadline: float | None = None) -> None:
        trainer = self.trainer
        with trainer.averages_in_place():
            if self.asks_optimizer:
                self.valid = self.optimizer.evaluate(self.valid_feed)
            else:
                skip = trainer.builder.skip_nonfinite
                self.valid = trainer.measure(self._measured, skip, deadline)
        self.validated = True

    def _judge(self) -> None:
        """Let the latest validation count for early stopping and for the best parameters."""
        loss, best = self.valid["loss"], self.trainer.best
        improved = self.best_valid and loss < self.best_loss
        broken = self.team.agree(best.has_broken()) if best and improved else False
        if broken:
            loss = self.valid["loss"] = nan  # a loss can hide a NaN, as switch(x > 0, x, 0) does
        if not isfinite(loss) and not self.trainer.builder.skip_nonfinite:
            if self.stop_reason != "diverged":
                self._diverge(None)
            return
        before, self._judged_at = self._judged_at, self.batches
        self.premature = self.step * self.trainer.builder.accumulate <= before < self.batches
        if not self.premature:
            self.patience.observe(loss if isfinite(loss) else inf, self.options.min_improvement)
        if -inf < loss < self.best_loss:
            with self.trainer.averages_in_place():
                self.trainer.keep_as_best()
            self.best_loss, self.best_epoch, self.best_valid = loss, self.epoch, self.valid

    def _leave_best(self) -> None:
        trainer = self.trainer
        # Validation can miss a broken parameter, such as a row that it never looks up.
        failed = self.stop_reason == "diverged" and not are_finite(trainer.builder.params)
        if not (self.validated or failed):
            interrupted = self.stop_reason == "interrupted"
            try:
                self._validate(perf_counter() + _GRACE_SECONDS if interrupted else None)
            except (TimeoutError, KeyboardInterrupt):  # no time to compare, so keep the work
                if self.stop_reason != "diverged":
                    trainer.leave_averages()
                    return
                failed = True
        if self.valid is not self.best_valid and not failed:
            self._judge()
        trainer.leave_averages()
        failed = failed or not isfinite(self.valid["loss"])
        if failed or (self.options.restore_best and self.valid is not self.best_valid):
            assert trainer.best is not None
            trainer.best.restore()
            self.valid = self.best_valid

    def _diverge(self, batch: Batches | None) -> None:
        """The loss isn't finite on this training `batch`, or with None, on validation."""
        self.stop_reason = "diverged"
        if batch is None:
            where, cause = f"on validation after step {self.step}", None
        else:
            where, cause = f"at step {self.step + 1}", self._bad_data(self.train_feed, batch)
            if not cause and not self.batches:
                assert self.trainer.best is not None
                self.trainer.best.restore()
                self.optimizer.reset()
                raise FloatingPointError(
                    "the training loss isn't finite at the start: check the initial parameters"
                )
        cause = cause or bad_rate(self.learning_rate)
        self._failure = f"the loss stopped being finite {where}: {cause}"

    def _bad_data(self, feed: Feed, batch: Batches | None = None) -> str | None:
        return self.team.agree(bad_data(self.trainer.binding, feed, batch))
