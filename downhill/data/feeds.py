"""Data in any form, served as `Batches` for a model's inputs."""

from __future__ import annotations

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from .. import graph
from ..graph import Variable
from ..messages import warn
from .arrays import current, cut, is_array, is_sparse
from .batches import ONCE, Batches
from .binding import BatchShapes, Binding, RowPlace
from .dataset import Dataset, is_default
from .stream import Stream
from .values import Tree, kind, random_state, set_random_state

_FIRST_SAMPLE, _SAMPLE = 10, 32  # batches of a one-shot training stream that are measured
_MOST_KEPT = 10_000  # batches of a one-shot validation stream


class Workload(NamedTuple):
    """What a run is given to train on.

    Attributes:
        whole: Whether all rows may be one batch, since no other cut was asked for.
        batches: In an epoch, if that is known.
        shapes: Those of one batch.
    """

    whole: bool = False
    batches: int | None = None
    rows: int = 0
    shapes: BatchShapes | None = None
    held_out: bool = False


class Feed(ABC):
    """Attributes:
    size: The rows in a full batch, if that is known.
    ended: Whether a stream has run out for good.
    constant: The batch, if every epoch is the same single one.
    rows: Where a batch's rows are counted.
    repeatable: Whether every epoch is known to hold the same batches.
    shared: The shared variables that hold the data.
    """

    name: str
    size = 0
    ended = False
    constant: Batches | None = None
    rows: RowPlace | None = None
    repeatable = False
    shared: Sequence[Variable] = ()

    @abstractmethod
    def take(self, limit: int) -> Batches | None:
        """Up to `limit` more batches. None ends an epoch, and the next call begins another."""

    @property
    @abstractmethod
    def epoch_done(self) -> bool:
        """Whether `take` is known to have nothing more in this epoch."""

    @property
    def batch_shapes(self) -> BatchShapes | None:
        """For each input, the axis that is cut and the shape of a full batch, if they are known."""
        return None

    @property
    def workload(self) -> Workload:
        return Workload()

    @abstractmethod
    def for_measuring(self, also_trained: bool) -> Feed:
        """A feed of this data that can be read again and again without disturbing training."""

    def whole(self) -> Feed:
        """All of the data, in the same batches each time."""
        return self.for_measuring(also_trained=True)

    def state_dict(self) -> Tree | None:
        """The place reached, if an epoch depends on the ones before it."""
        return None

    def load_state_dict(self, place: Tree | None, taken: int = 0) -> None:  # noqa: B027
        """Go to `place`, or in a stream, to `taken` batches into an epoch."""


class ArrayFeed(Feed):
    """Whole arrays. `taken` counts this epoch's batches, and `order` keeps the place in them."""

    def __init__(self, dataset: Dataset, binding: Binding) -> None:
        self.dataset, self.binding, self.name = dataset, binding, dataset.name
        self._given, axes = dataset.arrays, dataset.axes
        if len(self._given) == 1 and not dataset.keys and hasattr(self._given[0], "columns"):
            self._given = binding.as_list(self._given[0])
            axes = axes * len(self._given)
        self._positions = binding.positions(dataset.keys, len(self._given), self.name)
        self.axes = [None if dataset.ragged else axes[i] for i in self._positions]
        places = [(x, axis) for x, axis in zip(binding.inputs, self.axes) if axis is not None]
        self.rows = next(iter(places), None)
        self.shuffling = dataset.shuffling
        self.taken = 0
        self.shared = list(filter(graph.is_shared, self._given))
        self._admit()

    def _admit(self) -> None:
        self.order, self.length = self.dataset.row_order, self.dataset.iteration_size or 0
        if self.repeatable:
            self.order = self.order.sample(self.length)
            self.length = self.order.count
        self.size = self.order.size
        self._batch_size = self.dataset.batch_size
        self.arrays = []
        for slot, position, axis in zip(self.binding.slots, self._positions, self.axes):
            label = f"array {position} of {self.name}"
            array = slot.admit(current(self._given[position]), label)
            for size in (self.size, self.order.length % self.size or self.size):
                slot.check_shape(batch_shape(array, axis, size), label)
            self.arrays.append(array.tocsr() if is_sparse(array) and not axis else array)
        one_batch = self.order.length == self.size and self.length == 1
        steady = one_batch and self.shuffling != "rows" and not self.shared
        self.constant = self._batches(ONCE, self.size, None) if steady else None

    @property
    def epoch_done(self) -> bool:
        return self.taken >= self.length

    @property
    def batch_shapes(self) -> BatchShapes:
        return self.shapes_for(self.size)

    @property
    def workload(self) -> Workload:
        order = self.order
        uncut = order.count == 1 or is_default(self._batch_size) and self.length == order.count
        return Workload(uncut, self.length, order.length, self.batch_shapes)

    def shapes_for(self, size: int) -> BatchShapes:
        return tuple((axis, batch_shape(a, axis, size)) for a, axis in zip(self.arrays, self.axes))

    def take(self, limit: int) -> Batches | None:
        if self.taken >= self.length:
            self.taken = 0
            return None
        if not self.taken and (self.shared or self._batch_size != self.dataset.batch_size):
            self._admit()
        order, by_rows = self.order, self.shuffling == "rows"
        if self.repeatable:
            order.position %= order.count
        elif order.spent or by_rows == (order.order is None):  # or it was begun for another loss
            order.begin_pass((by_rows or order.count > 1) and self.shuffling, self.dataset.rng)
        starts, size = order.take(1 if None in self.axes else min(limit, self.length - self.taken))
        self.taken += len(starts)
        return self._batches(starts, size, order.order)

    def _batches(self, starts: Any, size: int, order: Any) -> Batches:
        axes: list[Any] = self.axes
        if None not in axes:
            return Batches(self.arrays, axes, starts, size, order)
        # Engines cut every array or none, so these are cut here, one batch at a time.
        rows = slice(starts[0], starts[0] + size)
        rows = rows if order is None else order[rows]
        parts = (a if axis is None else cut(a, axis, rows) for a, axis in zip(self.arrays, axes))
        return Batches([cast(a) for cast, a in zip(self.binding.casts, parts)], None, ONCE, size)

    def for_measuring(self, also_trained: bool) -> Feed:
        if self.length != self.order.count and not also_trained:
            return self
        return self._repeating(self.dataset)

    def whole(self) -> ArrayFeed:
        dataset = copy.copy(self.dataset)
        dataset.iteration_size = None
        if is_default(dataset.batch_size):
            dataset.batch_size = 0
        return self._repeating(dataset)

    def _repeating(self, dataset: Dataset) -> ArrayFeed:
        twin = copy.copy(self)
        twin.dataset, twin.taken, twin.repeatable, twin.shuffling = dataset, 0, True, False
        twin._admit()
        return twin

    def state_dict(self) -> Tree | None:
        if self.repeatable:
            return None
        order = self.order
        return {
            "rows": order.length,
            "batch_size": order.size,
            "shuffle": self.shuffling,
            "rng": random_state(self.dataset.rng),
            "starts": order.starts,
            "order": order.order,
            "position": order.position,
            "taken": self.taken,
        }

    def load_state_dict(self, place: Tree | None, taken: int = 0) -> None:
        if self.repeatable or not place:
            return
        if kind(self.dataset.rng) == kind(place["rng"]):
            set_random_state(self.dataset.rng, place["rng"])
        order = self.order
        if (place["rows"], place["batch_size"]) != (order.length, order.size):
            warn(
                f"the checkpoint was saved with {place['rows']} rows in batches of "
                f"{place['batch_size']}, and {self.name} has {order.length} in batches of "
                f"{order.size}; a new pass over it begins"
            )
            return
        for rows in (place["starts"], place["order"]):  # engines trust these
            if rows is not None and not (
                rows.dtype == "int64" and 0 <= rows.min() <= rows.max() < order.length
            ):
                raise ValueError(f"the checkpoint's order of rows doesn't fit {self.name}")
        order.arrange(place["starts"], place["order"], place["position"])
        self.taken = place["taken"]


def batch_shape(array: Any, axis: int | None, size: int) -> tuple[int, ...]:
    return tuple(size if i == axis else n for i, n in enumerate(array.shape))


class StreamFeed(Feed):
    """Batches that come one at a time. None is read ahead: it may depend on the parameters."""

    epoch_done = False

    def __init__(self, stream: Stream, binding: Binding, name: str, axis: Any = 0) -> None:
        self.stream, self.binding, self.name = stream, binding, name
        self._axis = axis
        self.rows = binding.find_rows(axis) if binding.find_rows else None
        self._counted = self.rows and (binding.inputs.index(self.rows[0]), self.rows[1])
        self.repeatable = stream.length is None and isinstance(stream.source, (list, tuple))
        self._epoch: Iterator[Any] | None = None
        self._sample: _Sample | None = None

    @property
    def ended(self) -> bool:
        return self.stream.ended

    @property
    def workload(self) -> Workload:
        count = len(self.stream.source) if self.repeatable else self.stream.length
        return Workload(self.repeatable and count == 1, count)

    def take(self, limit: int) -> Batches | None:
        self._epoch = self._epoch or self.stream.epoch()
        for batch in self._epoch:
            arrays = self.binding.batch(batch, self.name)
            size = arrays[self._counted[0]].shape[self._counted[1]] if self._counted else 1
            if size:
                if self._sample:
                    self._sample.offer(arrays)
                return Batches(arrays, None, ONCE, size)
        self._epoch = None
        return None

    def for_measuring(self, also_trained: bool) -> Feed:
        stream = self.stream
        if also_trained and stream.is_spent_by_reading:
            self._sample = self._sample or _Sample(stream.peek(_FIRST_SAMPLE))
            stream = Stream(self._sample, None)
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

    def whole(self) -> Feed:
        if self.stream.is_spent_by_reading:
            raise ValueError(
                f"a full-batch solver reads {self.name} many times; give a list, not a generator"
            )
        return super().whole()

    def load_state_dict(self, place: Tree | None, taken: int = 0) -> None:
        stream = self.stream
        if taken and stream.length is None:  # the source starts over with each epoch
            self._epoch = islice(stream.epoch(), taken, None)
        elif taken:
            self._epoch = islice(stream.epoch(), max((stream.length or 0) - taken, 0))


class _Sample:
    """Copies of a few batches, drawn evenly from all that a stream has given (Vitter, 1985)."""

    def __init__(self, first: list[Any]) -> None:
        self._batches, self._ahead = first, len(first)
        self._seen, self._chance = 0, random.Random(0).random

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def offer(self, batch: list[Any]) -> None:
        self._seen += 1
        place = self._seen - 1 if self._seen <= _SAMPLE else int(self._chance() * self._seen)
        if self._seen > self._ahead and place < _SAMPLE:
            self._batches[place : place + 1] = [copy.deepcopy(batch)]


class NoData(Feed):
    """For a loss with no inputs, where an epoch is one step."""

    size = 1
    constant = Batches((), None, ONCE, 1)
    epoch_done = False
    repeatable = True
    workload = Workload(whole=True, batches=1)

    def __init__(self, name: str, shared: Sequence[Variable] = ()) -> None:
        self.name, self.shared = name, shared

    def take(self, limit: int) -> Batches | None:
        self.epoch_done = not self.epoch_done
        return self.constant if self.epoch_done else None

    def for_measuring(self, also_trained: bool) -> Feed:
        return NoData(self.name, self.shared)

    def load_state_dict(self, place: Tree | None, taken: int = 0) -> None:
        self.epoch_done = bool(taken)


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
        return NoData(name, getattr(data, "arrays", ()))
    if data is None:
        inputs = ", ".join(map(str, binding.inputs))
        raise ValueError(f"{name} is None, but the model has inputs ({inputs}); give data for them")
    if is_array(data) or isinstance(data, Mapping):
        data = [data]
    if isinstance(data, Dataset):
        if has_own_batches(data):
            feed = StreamFeed(Stream(_OwnBatches(data), None), binding, data.name, data.axis)
            feed.shared = list(filter(graph.is_shared, data.arrays))
            return feed
        if data.stream:
            return StreamFeed(data.stream, binding, data.name, data.axis)
        return ArrayFeed(data, binding)
    if not (callable(data) or isinstance(data, Iterable)):
        raise TypeError(f"{name} is a {type(data).__name__}; give a Dataset or a list of batches")
    stream = Stream(data, None)
    if one_pass and stream.one_shot:
        stream.length, stream.one_shot = None, False
    return StreamFeed(stream, binding, name)


def has_own_batches(data: Dataset) -> bool:
    return (type(data).iterate, type(data).__iter__) != (Dataset.iterate, Dataset.__iter__)


def has_no_arrays(data: Any) -> bool:
    if isinstance(data, Dataset):  # the loss may read its shared arrays by itself
        return not data.stream and all(map(graph.is_shared, data.arrays))
    return data is None or (
        isinstance(data, (list, tuple))
        and len(data) <= 1
        and all(isinstance(batch, (list, tuple)) and not batch for batch in data)
    )
