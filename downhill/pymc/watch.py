"""When ADVI stops."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..base import trainer_of
from ..data.values import assign, values_of
from ..training.state import RunState
from .anchor import Anchor
from .family import Family, deviations

_TOLERANCE = 0.04  # of a deviation; a mean may move twice as far
_LEAST_STEPS = 4000
_SPACING = 1.18  # between two looks, as a ratio of steps
# Means can drift for ever along a direction that the ELBO hardly depends on, as in a factor model.
_STEPS_FOR_DRIFT, _NEGLIGIBLE_GAIN = 100_000, 0.005  # the latter for each unknown


class Mark(NamedTuple):
    step: int
    mean: np.ndarray
    deviation: np.ndarray


class Watch:
    """A callback that stops the run once the fit has stood still for the last half of it.

    It also keeps the family's units and the anchor near the fit.

    Attributes:
        change: How far the fit moved in that half, in deviations.
        skipped: The share of draws at which the loss or its gradient wasn't finite.
        runaways: Which deviations grow without limit.
    """

    changes_nothing = True  # that the loss's expectation depends on

    def __init__(self, family: Family, anchor: Anchor | None, epoch: int, stops: bool) -> None:
        self._family, self._anchor, self._epoch, self._stops = family, anchor, epoch, stops
        self._untrained = {v.name: v for x in (family, anchor) if x for v in x.untrained}
        self._marks: list[Mark] = []
        self.change, self.skipped, self.runaways = inf, 0.0, family.runaways()

    def state_dict(self) -> dict[str, Any]:
        """A run that resumes doesn't itself restore what isn't trained."""
        return {"marks": list(map(list, self._marks)), "untrained": values_of(self._untrained)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marks = [Mark(*mark) for mark in state["marks"]]
        assign(self._untrained, state["untrained"])

    def __call__(self, run: RunState) -> None:
        method, draws = trainer_of(run.optimizer).method, run.epoch * self._epoch
        if not run.stop_reason:  # or the last epoch may be a short one
            self.skipped = 1 - method.batches / draws
        self.runaways = self._family.runaways()
        if self.runaways.any() or (self.skipped > 0.5 and draws >= _LEAST_STEPS):
            run.stop_reason = "stalled"
            return
        self._family.rescale(getattr(method, "averages", {}))
        if self._marks and run.step < _SPACING * self._marks[-1].step:
            return
        with method.model_in_place():
            mean, root = self._family.moments()
        if self._anchor:
            self._anchor.move_to(mean)
        early = [mark for mark in self._marks if mark.step <= run.step / 2][-1:]
        late = [mark for mark in self._marks if mark.step > run.step / 2]
        self._marks = [*early, *late, Mark(run.step, mean, deviations(root))]
        if early and self._has_settled(run) and self._stops and run.step >= _LEAST_STEPS:
            run.stop_reason = "converged"

    def _has_settled(self, run: RunState) -> bool:
        *marks, now = self._marks
        of_means = max(abs((x.mean - now.mean) / now.deviation).max() for x in marks)
        of_deviations = max(abs(np.log(x.deviation / now.deviation)).max() for x in marks)
        self.change = max(of_means, of_deviations)
        if of_deviations < _TOLERANCE and of_means < 2 * _TOLERANCE:
            return True
        if of_deviations > 2 * _TOLERANCE or run.step < _STEPS_FOR_DRIFT:
            return False
        losses = run.history.table()[:, run.history.columns.index("train_loss")]
        _, before, *after = np.array_split(losses, min(4, len(losses)))
        negligible = _NEGLIGIBLE_GAIN * max(20, len(now.mean))
        return bool(after) and before.mean() - np.concatenate(after).mean() < negligible
