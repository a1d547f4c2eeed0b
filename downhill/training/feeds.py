"""Data in any form, served as `Batches` for a model's inputs."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import graph
from ..data.arrays import current, is_array, is_sparse
from ..data.batches import ONCE, Batches
from ..data.binding import Binding
from ..data.stream import Stream
from ..dataset import Dataset

_SAMPLE = 10  # batches of a one-shot training stream that stand in for a validation set
_MOST_KEPT = 10_000  # batches of a one-shot validation stream


class Feed(ABC):
    """Attributes:
    size: The rows in a full batch, if that is known.
    ended: Whether a stream has run out for good.
    constant: The batch, if every epoch is the same single one.
    """

    name: str
    size = 0
    ended = False
    constant: Batches | None = None
    batch_axis = 0

    @abstractmethod
    def take(self, limit: int) -> Batches | None:
        """Up to `limit` more batches. None ends an epoch, and the next call begins another."""

    @property
    @abstractmethod
    def epoch_done(self) -> bool:
        """Whether `take` is known to have nothing more in this epoch."""

    @abstractmethod
    def for_measuring(self, also_trained: bool) -> Feed:
        """A feed of this data that can be read again and again without disturbing training."""


class ArrayFeed(Feed):
    """Whole arrays. `taken` counts this epoch's batches; the deck keeps the place in them."""

    def __init__(self, dataset: Dataset, binding: Binding) -> None:
        self.dataset, self.binding, self.name = dataset, binding, dataset.name
        self._positions = binding.positions(dataset.keys, len(dataset.arrays), self.name)
        self.axes = [dataset.axes[i] for i in self._positions]
        self.batch_axis = self.axes[0]
        self.shuffling = dataset.shuffling
        self.taken = 0
        self._live = any(map(graph.is_shared, dataset.arrays))
        #: Whether this feed has a deck of its own, whose windows are the same in each epoch.
        self._sample = False
        self._admit()

    def _admit(self) -> None:
        self.deck, self.length = self.dataset.deck, self.dataset.iteration_size or 0
        if self._sample:
            self.deck = self.deck.sample(self.length)
            self.length = self.deck.count
        self.size = self.deck.size
        self._batch_size = self.dataset.batch_size
        self.arrays = []
        for slot, position, axis in zip(self.binding.slots, self._positions, self.axes):
            label = f"array {position} of {self.name}"
            array = slot.admit(current(self.dataset.arrays[position]), label)
            for size in (self.size, self.deck.length % self.size or self.size):
                slot.check_shape((*array.shape[:axis], size, *array.shape[axis + 1 :]), label)
            self.arrays.append(array.tocsr() if is_sparse(array) and not axis else array)
        one_batch = self.deck.length == self.size and self.length == 1
        steady = one_batch and self.shuffling != "rows" and not self._live
        self.constant = Batches(self.arrays, self.axes, ONCE, self.size) if steady else None

    @property
    def epoch_done(self) -> bool:
        return self.taken >= self.length

    def take(self, limit: int) -> Batches | None:
        if self.taken >= self.length:
            self.taken = 0
            return None
        if not self.taken and (self._live or self._batch_size != self.dataset.batch_size):
            self._admit()
        deck, by_rows = self.deck, self.shuffling == "rows"
        if self._sample:
            deck.position %= deck.count
        elif deck.spent or by_rows == (deck.order is None):  # or it was dealt for another loss
            deck.deal((by_rows or deck.count > 1) and self.shuffling, self.dataset.rng)
        starts, size = deck.take(min(limit, self.length - self.taken))
        self.taken += len(starts)
        return Batches(self.arrays, self.axes, starts, size, deck.order)

    def for_measuring(self, also_trained: bool) -> Feed:
        whole = self.length == self.deck.count
        if not (whole or also_trained):
            return self
        twin = copy.copy(self)
        twin.taken, twin._sample = 0, True
        twin._admit()
        return twin


class StreamFeed(Feed):
    """Batches that come one at a time. None is read ahead: it may depend on the parameters."""

    epoch_done = False

    def __init__(self, stream: Stream, binding: Binding, name: str, axis: Any = 0) -> None:
        self.stream, self.binding, self.name = stream, binding, name
        self._axis = axis
        self._batched = next((i for i, slot in enumerate(binding.slots) if slot.ndim), None)
        self.batch_axis = axis[self._batched or 0] if isinstance(axis, Sequence) else axis
        self._epoch: Iterator[Any] | None = None

    @property
    def ended(self) -> bool:
        return self.stream.ended

    def take(self, limit: int) -> Batches | None:
        self._epoch = self._epoch or self.stream.epoch()
        for batch in self._epoch:
            arrays = self.binding.batch(batch, self.name)
            size = 1 if self._batched is None else arrays[self._batched].shape[self.batch_axis]
            if size:
                return Batches(arrays, None, ONCE, size)
        self._epoch = None
        return None

    def for_measuring(self, also_trained: bool) -> Feed:
        stream = self.stream
        if also_trained and (
            stream.one_shot or getattr(stream.source, "__name__", "") == "__next__"
        ):
            stream = Stream(stream.peek(_SAMPLE), None)
        elif stream.one_shot:
            stream = Stream(stream.peek(_MOST_KEPT + 1), None)
            if len(stream.source) > _MOST_KEPT:
                raise ValueError(
                    f"{self.name} is a generator of over {_MOST_KEPT} batches, too many to keep "
                    "for every validation; pass a function that returns a batch, like gen.__next__"
                )
        elif also_trained:
            stream = Stream(stream.source, stream.length)
        return StreamFeed(stream, self.binding, self.name, self._axis)


class NoData(Feed):
    """For a loss with no inputs, where an epoch is one step."""

    size = 1
    constant = Batches((), None, ONCE, 1)
    epoch_done = False

    def __init__(self, name: str) -> None:
        self.name = name

    def take(self, limit: int) -> Batches | None:
        self.epoch_done = not self.epoch_done
        return self.constant if self.epoch_done else None

    def for_measuring(self, also_trained: bool) -> Feed:
        return NoData(self.name)


class _OwnBatches:
    """What a subclass of Dataset yields, which may be more than slices of its arrays."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        keys = self.dataset.keys
        return (dict(zip(keys, batch)) if keys else batch for batch in self.dataset)


def feed_for(data: Any, binding: Binding, name: str, one_pass: bool = False) -> Feed:
    """A feed of what `iterate` and `evaluate` take: a Dataset, batches, one batch or None.

    With `one_pass`, an epoch is all of a one-shot generator.
    """
    if isinstance(data, Feed):
        return data
    if not binding.slots and has_no_arrays(data):
        return NoData(name)
    if data is None:
        inputs = ", ".join(str(slot.variable) for slot in binding.slots)
        raise ValueError(f"{name} is None, but the model has inputs ({inputs}); give data for them")
    if is_array(data) or isinstance(data, Mapping):
        data = [data]
    if isinstance(data, Dataset):
        if (type(data).iterate, type(data).__iter__) != (Dataset.iterate, Dataset.__iter__):
            return StreamFeed(Stream(_OwnBatches(data), None), binding, data.name, data.axis)
        if data.stream:
            return StreamFeed(data.stream, binding, data.name, data.axis)
        return ArrayFeed(data, binding)
    if not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(f"{name} is a {type(data).__name__}; give a Dataset or a list of batches")
    stream = Stream(data, None)
    if one_pass and stream.one_shot:
        stream.length, stream.one_shot = None, False
    return StreamFeed(stream, binding, name)


def has_no_arrays(data: Any) -> bool:
    if isinstance(data, Dataset):  # the loss may read its shared arrays by itself
        return not data.stream and all(map(graph.is_shared, data.arrays))
    return data is None or (
        isinstance(data, (list, tuple))
        and len(data) <= 1
        and all(isinstance(batch, (list, tuple)) and not batch for batch in data)
    )
