"""The mean loss and gradient over all of the data."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from math import isfinite, nan

import numpy as np

from ..data.batches import Batches
from ..graph import Variable
from ..training.feeds import ArrayFeed, Feed, StreamFeed
from ..training.pacing import Paced
from ..training.parallel.alone import Alone
from .search import Point

_FEW_BATCHES = 16


def whole_feed(feed: Feed) -> Feed:
    """All of the data, in the same batches each time."""
    if isinstance(feed, StreamFeed) and feed.stream.one_shot:
        raise ValueError(f"lbfgs reads {feed.name} many times; give a list, and not a generator")
    if isinstance(feed, ArrayFeed):
        feed = copy.copy(feed)
        feed.dataset = copy.copy(feed.dataset)
        feed.dataset.iteration_size, feed.length = None, feed.deck.count
        feed.shuffling = False
    return feed.for_measuring(also_trained=True)


class Objective:
    """Runs a `program` that adds each batch's share at the vector `trial` to the vector `total`."""

    def __init__(
        self, program: Paced, trial: Variable, total: Variable, feed: Feed, team: Alone
    ) -> None:
        self.program, self._trial, self._total = program, trial, total
        self._feed, self._team = feed, team
        # With little data, asking the feed would take longer than the arithmetic.
        self._kept = [feed.constant] if feed.constant else None
        if isinstance(feed, ArrayFeed) and feed.length <= _FEW_BATCHES and not feed._live:
            self._kept = list(iter(lambda: feed.take(_FEW_BATCHES), None))

    def __call__(self, x: np.ndarray) -> Point:
        self._trial.get_value(borrow=True)[:] = x
        self._total.get_value(borrow=True).fill(0)
        finite = True
        for windows in self._kept or self._bursts():
            finite &= isfinite(self.program.run(windows).item(-1, 0))
        total = self._total.get_value(borrow=True)
        rows = total.item(-1) if finite else nan  # an engine may drop a batch that isn't finite
        if not rows:
            raise ValueError(f"{self._feed.name} is empty; give it at least one batch")
        mean = self._team.mean(total / rows, rows)
        monitors = mean[len(x) : -1].tolist()
        return Point(x, monitors[0], mean[: len(x)], monitors)

    def _bursts(self) -> Iterator[Batches]:
        while windows := self._feed.take(self.program.limit(self._feed.size)):
            yield windows
