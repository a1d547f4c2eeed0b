"""Batches that come one at a time, from a callable or an iterable."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

BATCHES_PER_EPOCH = 100


def is_one_shot(source: Any) -> bool:
    return isinstance(source, Iterator) and not callable(source)


class Stream:
    """`length` is the number of batches in an epoch, or None for one pass over the source."""

    def __init__(self, source: Any, length: int | None) -> None:
        self.source = source
        self.one_shot = is_one_shot(source)
        if length is None and (callable(source) or self.one_shot):
            length = len(source) if hasattr(source, "__len__") else BATCHES_PER_EPOCH
        self.length = length
        self.ended = False
        self._ahead: deque[Any] = deque()
        self._place: Iterator[Any] | None = None

    @property
    def is_spent_by_reading(self) -> bool:
        """Whether a batch that has been read can never be had again."""
        return self.one_shot or getattr(self.source, "__name__", "") == "__next__"

    def epoch(self) -> Iterator[Any]:
        if self.length is None:
            yield from self.source
            return
        for _ in range(self.length):
            try:
                yield self._ahead.popleft() if self._ahead else self._next()
            except StopIteration:
                self.ended = True
                return

    def peek(self, count: int) -> list[Any]:
        """Up to `count` of the coming batches, which stay in the stream."""
        try:
            while len(self._ahead) < count:
                self._ahead.append(copy.deepcopy(self._next()))  # a source may reuse its arrays
        except StopIteration:
            pass
        return list(self._ahead)[:count]

    def _next(self) -> Any:
        if callable(self.source):
            return self.source()
        try:
            return next(self._place or iter(()))
        except StopIteration:
            self._place = iter(self.source)
            return next(self._place)
