"""Whether a run is still improving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, sqrt

_RECENT = 10  # epochs
_LEAST_BATCHES = 1000  # in a stretch of training whose mean loss is judged
_LEAST_SHARE = 0.1  # of all batches so far, so that slower progress still shows


@dataclass
class Patience:
    """Counts validations in a row that fail to beat the loss of the last one that didn't."""

    mark: float = inf
    failures: int = 0

    def observe(self, loss: float, min_improvement: float, noise: float = 0) -> None:
        """If `loss` passes, the next must beat it by its `noise` too."""
        if self.mark == inf or self.mark - loss > min_improvement * abs(self.mark):
            self.mark, self.failures = loss - noise, 0
        else:
            self.failures += 1


@dataclass
class Trend:
    """The training loss, for runs in which a validation would be mostly noise.

    Attributes:
        recent: The losses of the latest few epochs.
        ceiling: The lowest that the highest of them has been.
        total, squares, epochs: Of the losses in the stretch under way.
        error: The standard error of the last stretch's mean.
        start: The batches before that stretch.
    """

    recent: list[float] = field(default_factory=list)
    ceiling: float = inf
    total: float = 0.0
    squares: float = 0.0
    error: float = 0.0
    epochs: int = 0
    start: int = 0
    _unseen: int = 0

    def add(self, losses: Sequence[float]) -> None:
        for loss in losses:
            self.total += loss
            self.squares += loss * loss
        self.epochs, self._unseen = self.epochs + len(losses), self._unseen + len(losses)
        self.recent = [*self.recent, *losses[-_RECENT:]][-_RECENT:]

    @property
    def has_risen(self) -> bool:
        """Whether every recent epoch was worse than every one of some earlier few."""
        return bool(self.recent) and min(self.recent) > self.ceiling

    def is_sound(self) -> bool:
        """Whether these are parameters to fall back on. That is asked anew every few epochs."""
        if self._unseen < _RECENT:
            return False
        self._unseen, self.ceiling = 0, min(self.ceiling, max(self.recent))
        return self.recent[-1] <= self.ceiling

    def mean_of_stretch(self, batches: int) -> float | None:
        """If the stretch is long enough for noise to have averaged out, end it."""
        if not self.epochs or batches - self.start < max(_LEAST_BATCHES, _LEAST_SHARE * batches):
            return None
        mean = self.total / self.epochs
        self.error = sqrt(max(0, self.squares / self.epochs - mean * mean) / self.epochs)
        self.total, self.squares, self.epochs, self.start = 0.0, 0.0, 0, batches
        return mean
