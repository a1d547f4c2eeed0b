"""Validating a run, and deciding from that what its best parameters are."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict
from math import inf, isfinite, isnan
from typing import Any

import numpy as np

from ..data.feeds import ArrayFeed, Feed, StreamFeed
from ..data.values import Tree, values_of
from ..graph import Variable
from ..methods.evaluation import Monitors
from .state import RunState
from .stopping import Patience, Trend
from .trainer import Trainer

_FAILURES_PER_CUT = 3


class Judge:
    """Losses are only compared under one objective: if it may have changed, the best parameters
    are measured again. Every validation makes the same random draws.

    Args:
        held_out: The validation data, unless that is the training data.
        evaluate: What validates, if a subclass has overridden that.

    Attributes:
        feed: What validation reads.
        trend: The training loss, if that is what is judged: when there is no held-out data, and
            the loss is random or its batches come and go.
        annealed: What `anneal` has multiplied the rate by in this run.
        watched: Whether the user's code runs between epochs, and so may change anything.
    """

    def __init__(
        self,
        state: RunState,
        trainer: Trainer,
        train: Feed,
        held_out: Feed | None,
        evaluate: Callable[[Feed], Monitors] | None,
    ) -> None:
        self._state, self._trainer, self._evaluate = state, trainer, evaluate
        self._method, self._best, problem = trainer.method, trainer.best, trainer.problem
        self.feed = (held_out or train).for_measuring(also_trained=held_out is None)
        self.patience, self.watched = Patience(), False
        self._draws = values_of(problem.named_generators, borrow=False)
        self.is_random = bool(self._draws) and problem.is_random(problem.validation.values["loss"])
        plain = held_out is None and evaluate is None
        stream = train.stream if isinstance(train, StreamFeed) else None
        #: Batches that are gone can't show how other parameters would have done on them.
        self._passing = bool(plain and stream and stream.is_spent_by_reading)
        drawn = bool(stream and callable(stream.source) and not problem.has_twin)
        self._from_method = plain and not problem.has_twin and self._method.measures_all_data
        noisy = self.is_random or self._passing or (drawn and not self._from_method)
        self.trend = Trend() if plain and noisy and state.options.stop_on is None else None
        self._score = self._best_score = inf
        self._judged_at = 0  # batches
        self._rate: float | None = None  # at the last judgement
        self._fingerprint: list[int] | None = None
        self._untrained_under: tuple[Any, list[Variable]] = None, []
        self._best_is_stale = False
        self._probe: float | None = None
        self.annealed = 1.0

    def validate(self, between: Callable[[], None] | None = None) -> None:
        """`between` is called between bursts of batches, and may raise."""
        state = self._state
        self.notice_changes()
        with self._method.model_in_place():
            state.valid = self._measure(self.feed, between)
            self._score = self._score_of(state.valid)
        state.validated = True

    def notice_changes(self) -> None:
        """Look for a change in the values that the loss reads and training doesn't learn."""
        if self.watched or self._trainer.problem.settings:
            old, self._fingerprint = self._fingerprint, list(map(_checksum, self._untrained()))
            if self._trainer.ranks.agree(old is not None and old != self._fingerprint):
                self._best_is_stale = True
                self._method.remeasure()
        elif self._trainer.ranks.size > 1:
            self._trainer.ranks.agree(False)  # the user's code may run on another rank

    def judge(self, last: bool = False) -> bool:
        """Let the latest validation count. False means that it wasn't finite."""
        state, method, options = self._state, self._method, self._state.options
        ranks, loss = self._trainer.ranks, state.valid["loss"]
        if not isfinite(loss) and options.on_nonfinite != "skip":
            return False
        decisive = (
            last or options.patience is not None and self.patience.failures >= options.patience
        )
        # The user may have changed the arrays in place, which only a measurement can show.
        unsure = decisive and self.watched and self.feed.repeatable and not self._from_method
        if ranks.agree(bool(state.best_valid and (self._best_is_stale or unsure))):
            self._measure_best_again()
        score = self._score if isfinite(loss) and not isnan(self._score) else inf
        better = self._is_best(score, last)
        if better and state.best_valid and ranks.agree(self._best.has_broken()):
            state.valid["loss"] = np.nan  # a loss can hide a NaN, as switch(x > 0, x, 0) does
            return False
        self._count(score)
        if better:
            with method.model_in_place():
                self._best.take(self._trainer.learnt(self._best.values if state.best_valid else ()))
                if options.checkpoint is not None and self._moves_on:
                    self._probe = self._measure(self.feed.for_measuring(True))["loss"]
            state.best_valid, state.best_loss, state.best_epoch = state.valid, loss, state.epoch
            self._best_score = score
        return True

    def cut_rate(self, factor: float) -> None:
        self._state.scale_rate(factor)
        self.annealed *= factor

    def restore_best(self) -> None:
        state = self._state
        if self._best_is_stale:
            self._measure_best_again()
        self._best.restore()
        state.valid = state.best_valid

    def state_dict(self) -> Tree:
        return {
            "patience": asdict(self.patience),
            "judged_at": self._judged_at,
            "score": self._score,
            "best_score": self._best_score,
            "judged_rate": self._rate,
            "trend": self.trend and asdict(self.trend),
            "probe": self._probe,
            "annealed": self.annealed,
            "draws": self._draws,
        }

    def load_state_dict(self, saved: Tree) -> None:
        """The data, the graph or an untrained value may not be what they were."""
        state, problem = self._state, self._trainer.problem
        self.patience = Patience(**saved["patience"])
        self._judged_at, self._rate = saved.get("judged_at", 0), saved.get("judged_rate")
        self._score = saved.get("score", state.valid["loss"])
        self._best_score = saved.get("best_score", state.best_loss)
        self._draws, self._probe = saved.get("draws", self._draws), saved.get("probe")
        self.annealed = saved.get("annealed", 1.0)
        if self.trend:
            self.trend = Trend(**(saved.get("trend") or {"start": self._method.batches}))
            self.patience = self.patience if saved.get("trend") else Patience()
        kept = {v: x for v, x in self._best.values.items() if v not in problem.settings}
        self._best.values = {v: kept[v] for v in self._trainer.learnt(()) if v in kept}
        self._best.extend(self._trainer.learnt(()))
        self.notice_changes()
        if self._moves_on:
            with self._best.in_place():
                probe = self._measure(self.feed.for_measuring(True))["loss"]
            if self._probe in (None, probe):
                return
            self._probe = probe
        self._method.current_monitors()  # a solver starts from the parameters as they stand
        changed = self._measure_best_again()
        state.validated &= not changed
        if changed and not problem.settings:
            self.patience.failures, self._method.ending = 0, None
            self.patience.mark = inf if self.trend else self._best_score
            self.trend = self.trend and Trend(start=self._method.batches)

    @property
    def _moves_on(self) -> bool:
        """Whether each validation reads the next part of some arrays."""
        return isinstance(self.feed, ArrayFeed) and not self.feed.repeatable

    def _is_best(self, score: float, last: bool) -> bool:
        if not isfinite(self._state.valid["loss"]):
            return False
        if not self._state.best_valid or not self._method.monotone:
            return True
        if self.trend:
            return self._passing or self.trend.is_sound() or (last and not self.trend.has_risen)
        # A solver never goes uphill, but its last and best step may be lost in the rounding.
        return score < self._best_score or self._from_method and self._state.options.stop_on is None

    def _count(self, score: float | None) -> None:
        """Count a validation towards early stopping, unless it has nothing new to tell."""
        state, method, options = self._state, self._method, self._state.options
        before, self._judged_at = self._judged_at, method.batches
        if self.trend:
            score = self.trend.mean_of_stretch(method.batches)
        waiting = method.steps * options.accumulate <= before < method.batches
        state.premature = score is None or waiting and not self.trend
        if score is None or state.premature or not method.monotone:
            return
        if self._from_method and not options.min_improvement and options.stop_on is None:
            return  # a solver knows best when to stop
        rate, self._rate = self._rate, state.learning_rate
        # Each cut of the rate gains a little, so annealing would never end if any gain counted.
        noise = 2 * self.trend.error if self.trend and options.anneal else 0
        self.patience.observe(score, options.min_improvement, noise)
        limited = (options.max_updates, options.max_steps, options.max_seconds) != (None,) * 3
        failures = self.patience.failures
        if options.anneal:
            if failures and not failures % _FAILURES_PER_CUT:
                self.cut_rate(options.anneal)
        elif self.trend and limited and rate is not None and (self._rate or 0) < rate:
            self.patience.failures = 0  # a falling rate is yet to take the noise out

    def _measure_best_again(self) -> bool:
        """Returns whether its loss has changed."""
        state, self._best_is_stale = self._state, False
        with self._best.in_place():
            monitors = self._measure(self.feed)
            score = self._score_of(monitors)
        if monitors["loss"] == state.best_loss and score == self._best_score:
            return False
        score = inf if isnan(score) else score
        shift = score - self._best_score
        self.patience.mark = self.patience.mark + shift if isfinite(shift) else inf
        if self.trend:
            self.trend.ceiling = inf
        state.best_valid, state.best_loss, self._best_score = monitors, monitors["loss"], score
        return True

    def _measure(self, feed: Feed, between: Callable[[], None] | None = None) -> Monitors:
        trainer = self._trainer
        if self._from_method:
            return OrderedDict(
                zip(trainer.problem.validation.names, self._method.current_monitors())
            )
        with trainer.evaluator.draws_taken_back(self._draws):
            if self._evaluate:
                return self._evaluate(feed)
            skip = self._state.options.on_nonfinite == "skip"
            return trainer.evaluator.measure(feed, skip, between)

    def _score_of(self, monitors: Monitors) -> float:
        """What `stop_on` makes of a validation. Lower is better."""
        state, criterion = self._state, self._state.options.stop_on
        if criterion is None:
            return monitors["loss"]
        what, way = criterion if isinstance(criterion, (tuple, list)) else (criterion, "min")
        if callable(what):
            latest, state.valid = state.valid, monitors
            try:
                (value,) = self._trainer.ranks.agree([float(what(state))])
            finally:
                state.valid = latest
        elif what in monitors:
            value = monitors[what]
        else:
            raise ValueError(
                f"stop_on: there is no monitor {what!r}; choose from {', '.join(monitors)}"
            )
        return -value if way == "max" else value

    def _untrained(self) -> list[Variable]:
        trainer = self._trainer
        if self._untrained_under[0] is not trainer.config.restrictions:
            read, learnt = trainer.problem.validation_reads, set(trainer.learnt(()))
            found = [v for v in (*read, *self.feed.shared) if v not in learnt]
            self._untrained_under = trainer.config.restrictions, found
        return self._untrained_under[1]


def _checksum(variable: Variable) -> int:
    value: Any = variable.get_value(borrow=True)
    return zlib.crc32(np.ascontiguousarray(value.data if hasattr(value, "tocsr") else value))  # type: ignore[arg-type]
