"""What becomes of the parameters when a run diverges or ends, and what the user is told."""

from __future__ import annotations

from collections.abc import Callable
from math import isfinite
from time import perf_counter
from typing import Any

from ..data.feeds import Feed
from ..messages import warn
from ..methods.full_batch import MOST_ITERATIONS
from ..methods.method import Ending
from .diagnosis import are_finite, bad_data, bad_step
from .judge import Judge
from .state import RunState
from .trainer import Trainer

_GRACE_SECONDS = 0.4  # for the last validation, after Ctrl-C
_LEAST_ANNEALED = 1e-6  # of the rate, below which a lower one won't cure a divergence


class RunEnding:
    """Attributes:
    complaint: What to warn of at the end.
    """

    def __init__(
        self,
        state: RunState,
        trainer: Trainer,
        judge: Judge,
        train: Feed,
        say: Callable[[str], None],
    ) -> None:
        self._state, self._trainer, self._judge, self._feed = state, trainer, judge, train
        self._method, self._ranks, self._say = trainer.method, trainer.ranks, say
        self.complaint: str | None = None
        self._finishing = False

    def judge_validation(self, last: bool = False) -> None:
        sound = self._judge.judge(last)
        if sound and self._judge.patience.failures:  # the cause may be state that has overflowed
            sound = not self._method.has_broken_state()
        if not sound and self._state.stop_reason != "diverged":
            self.diverge(Ending("diverged"))

    def diverge(self, ending: Ending) -> None:
        state, method = self._state, self._method
        state.stop_reason, self.complaint = ending[:2]
        if ending.message:
            return
        at_start = ending.batch or ending.at_gradient
        cause = self.bad_data(self._feed, ending.batch) if at_start else None
        if not method.batches and (ending.at_gradient or ending.batch and not cause):
            self._trainer.best.restore()
            self._trainer.reset()
            what = "gradient" if ending.at_gradient else "training loss"
            hint = "; a root or a norm has none at 0" * ending.at_gradient
            cause = cause or f"check the initial parameters{hint}"
            raise FloatingPointError(f"the {what} isn't finite at the start: {cause}")
        if not cause and self._starts_again():
            return
        broken = method.has_broken_state() or not self._params_are_finite()
        cause = cause or bad_step(broken, method.loss, state.best_loss, state.learning_rate)
        where = f"at step {state.step + 1}" if ending.batch else f"by step {state.step}"
        what = "rule's state" if not ending.batch and isfinite(state.valid["loss"]) else "loss"
        self.complaint = f"the {what} stopped being finite {where}: {cause}"

    def leave_best(self) -> None:
        state, method, judge = self._state, self._method, self._judge
        self._finishing, updated = True, self.finish_training()
        if state.stop_reason != "diverged" and method.has_broken_state():
            self.diverge(Ending("diverged"))
        # Validation can miss a broken parameter, such as a row that it never looks up.
        failed = state.stop_reason == "diverged" and not self._params_are_finite()
        # A callback may have changed the model since it was validated.
        stale = self._ranks.agree(bool(state.options.callbacks)) and judge.feed.repeatable
        if not failed and (stale or not state.validated):
            interrupted = state.stop_reason == "interrupted"
            try:
                judge.validate(_until(perf_counter() + _GRACE_SECONDS) if interrupted else None)
            except (TimeoutError, KeyboardInterrupt):  # no time to compare, so keep the work
                if state.stop_reason != "diverged":
                    method.leave_model()
                    return
                failed = True
        if updated and state.train:
            state.add_to_history()
        if state.valid is not state.best_valid and not failed:
            self.judge_validation(last=True)
        method.leave_model()
        last = state.valid["loss"]
        if (
            failed
            or not isfinite(last)
            or state.options.restore_best
            and state.valid is not state.best_valid
        ):
            judge.restore_best()
            if (
                state.step
                and not state.best_epoch
                and abs(last - state.best_loss) > 1e-6 * abs(last)
            ):
                self.complaint = self.complaint or (
                    f"training never improved on the start (validation loss {state.best_loss:.6g}, "
                    f"and {last:.6g} at the end), so the initial parameters were put back; "
                    "lower the rate, check the validation data, or pass restore_best=False"
                )

    def finish_training(self) -> bool:
        state = self._state
        if state.stop_reason == "diverged" or not self._method.finish():
            return False
        state.step, state.validated = self._method.steps, False
        return True

    def report(self) -> None:
        """Warn, or raise, if the run didn't end well."""
        state = self._state
        if state.stop_reason == "diverged":
            if state.options.on_nonfinite == "raise":
                raise FloatingPointError(self.complaint)
            left = "best finite" if state.best_epoch else "initial"
            warn(f"{self.complaint}. Stopped with the {left} parameters.", RuntimeWarning)
        elif state.stop_reason == "interrupted":
            warn(
                f"the run was cut short after step {state.step}; it hasn't finished", RuntimeWarning
            )
        elif self.complaint:
            warn(self.complaint, RuntimeWarning)
        elif (
            state.stop_reason == "max_updates"
            and self._method.measures_all_data
            and state.epoch >= MOST_ITERATIONS  # a lower limit is the user's own
        ):
            warn(
                f"the fit hasn't converged in {state.epoch} iterations; start nearer, smooth any "
                "kinks in the loss, or raise max_updates",
                RuntimeWarning,
            )

    def bad_data(self, feed: Feed, batch: Any = None) -> str | None:
        return self._ranks.agree(bad_data(self._trainer.binding, feed, batch))

    def _starts_again(self) -> bool:
        """With `anneal`, go on from the best parameters at a tenth of the rate."""
        state, judge = self._state, self._judge
        if not state.options.anneal or self._finishing or judge.annealed < _LEAST_ANNEALED:
            return False
        self._say(f"the loss wasn't finite by step {state.step}; going back, more slowly")
        judge.restore_best()
        if self._method.has_broken_state():
            self._trainer.reset()
        self._method.recover()
        judge.cut_rate(0.1)
        state.stop_reason = self.complaint = None
        return True

    def _params_are_finite(self) -> bool:
        return are_finite(self._trainer.config.restrictions.trained)


def _until(deadline: float) -> Callable[[], None]:
    def check() -> None:
        if perf_counter() > deadline:
            raise TimeoutError

    return check
