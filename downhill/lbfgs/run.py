"""The training loop's view of L-BFGS: an epoch is an iteration."""

from __future__ import annotations

from collections import OrderedDict
from math import ceil, inf, isfinite
from typing import TYPE_CHECKING

import numpy as np

from ..training.feeds import Feed
from ..training.run import Run
from .descent import Descent
from .objective import Objective, whole_feed

if TYPE_CHECKING:
    from .optimizer import LBFGS

_LONGEST_BURST = 10  # iterations; a count and not a time, so that MPI ranks agree
_FARTHEST = 1e140  # a line search that never turns upwards ends beyond this


class LBFGSRun(Run):
    optimizer: LBFGS
    _objective: Objective
    #: Whether validation would only repeat what the line search has measured.
    validates_itself = False

    def __init__(self, optimizer: LBFGS, train: Feed, valid: Feed) -> None:
        super().__init__(optimizer, whole_feed(train), valid)
        self._descent: Descent | None = None

    def _train(self, one_epoch: bool) -> None:
        self.optimizer._apply_assignments()
        self.validated = False
        descent, rows = self._current_descent(), []
        if not self.epoch and not np.isfinite(descent.point.gradient).all():
            cause = self._bad_data(self.train_feed) or "check the initial parameters"
            raise FloatingPointError(f"the gradient isn't finite before training: {cause}")
        try:
            with np.errstate(all="ignore"):
                for _ in range(1 if one_epoch else self._burst()):
                    rows.append([*descent.point.monitors, descent.iterate()])
                    if descent.converged:
                        self.stop_reason = "converged"
                        break
        finally:  # Ctrl-C loses only the iteration under way
            self.optimizer._layout.write(descent.x)
            if rows:
                self._count(rows)
        self._look_for_runaway(descent)

    def _look_for_runaway(self, descent: Descent) -> None:
        """Progress also ends where the range of floats does, which is no minimum."""
        overflowed = descent.converged and descent.point.loss < -(
            float(np.finfo(self.optimizer._loss.dtype).max) ** 0.9
        )
        if overflowed or abs(descent.x).max() > _FARTHEST:
            self.stop_reason = "diverged"
            self._failure = "the loss falls without limit: check its sign, or add bounds"

    def _burst(self) -> int:
        options = self.options
        if options.max_seconds is not None or self._checkpoint:
            return 1
        limits = [inf if n is None else n for n in (options.max_updates, options.max_steps)]
        to_validation = options.validate_every - self.epoch % options.validate_every
        return ceil(min(_LONGEST_BURST, to_validation, min(limits) - self.epoch))

    def _count(self, rows: list[list[float]]) -> None:
        if len(rows) > 1:
            self.history.add_steps(self.epoch, self.batches, 1, self.seconds, np.array(rows[:-1]))
        self.batches += len(rows)
        self.learning_rate = rows[-1][-1]
        self._count_epochs(len(rows), rows[-1])

    def _validate(self, deadline: float | None = None) -> None:
        if not self.validates_itself:
            super()._validate(deadline)
            return
        monitors = self._current_descent().point.monitors
        self.valid, self.validated = OrderedDict(zip(self.trainer.valid_names, monitors)), True

    def _current_descent(self) -> Descent:
        """The descent, at the parameters as they stand: users may set them between epochs."""
        optimizer, descent = self.optimizer, self._descent
        storage = optimizer._storage.get_value(borrow=True)
        program = self.trainer.program("training")
        if descent and descent.storage is storage and self._objective.program is program:
            if (x := optimizer._layout.read(descent.x)) is not None:
                self._start(descent, x)
            return descent
        layout, feed = optimizer._layout, self.train_feed
        self._objective = Objective(program, optimizer._trial, optimizer._total, feed, self.team)
        dtypes = [variable.dtype for variable in (optimizer._loss, *layout.places)]
        precision = max(float(np.finfo(dtype).eps) for dtype in dtypes)
        box = layout.box(optimizer._restrictions.bounds)
        descent = Descent(storage, layout.size, optimizer.memory, self._objective, box, precision)
        x = layout.read(descent.x)
        self._start(descent, descent.x.copy() if x is None else x)
        first, again = descent.point.loss, self._objective(descent.point.x).loss
        if isfinite(first) and abs(again - first) > precision**0.5 * abs(first):
            raise ValueError(
                f"lbfgs needs a deterministic loss, but two passes over {feed.name} gave {first} "
                f"and {again}; give the same data each time, or use an algo such as 'adam'"
            )
        self._descent = descent
        return descent

    def _start(self, descent: Descent, x: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            descent.start_at(x)
        if isfinite(descent.point.loss):
            self.optimizer._layout.write(descent.x)  # which has been moved within the bounds
