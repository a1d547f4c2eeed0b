"""Data in batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .data.arrays import current, cut, is_array, sliceable
from .data.deck import Deck
from .data.stream import Stream

_numbers = itertools.count()


def as_rng(rng: Any) -> np.random.RandomState | np.random.Generator:
    if isinstance(rng, (np.random.RandomState, np.random.Generator)):
        return rng
    if rng is not None and not (isinstance(rng, Integral) and 0 <= int(rng) < 2**32):
        raise ValueError(f"rng must be a seed below 2**32, a RandomState or a Generator: {rng!r}")
    return np.random.RandomState(None if rng is None else int(rng))


class Dataset:
    """Cuts arrays into batches, or takes batches from a callable or an iterable.

    Args:
        inputs: One whole array per input of the loss, in a list or in a dict keyed by input or by
            name; a callable that returns one batch per call; or another iterable of batches.
        name: What messages call this dataset.
        batch_size: Rows in a batch. Zero or less makes one batch of everything.
        iteration_size: Batches in an epoch. The dataset wraps around and keeps its place. The
            default is all of them; for a callable its ``len()``, or else 100.
        axis: The axis that holds the rows, or one such axis per array.
        rng: A seed, ``RandomState`` or ``Generator`` for the order of the batches.
        shuffle: ``'rows'`` deals new batches each pass, ``'batches'`` reorders fixed ones, and
            False keeps the order. ``'auto'`` is ``'rows'`` if the loss being trained allows it,
            and otherwise ``'batches'``.
    """

    def __init__(
        self,
        inputs: Any,
        name: str | None = None,
        batch_size: int = 32,
        iteration_size: int | None = None,
        axis: int | Sequence[int] = 0,
        rng: Any = None,
        shuffle: str | bool = "auto",
    ) -> None:
        self.name: str = name or f"dataset{next(_numbers)}"
        if not isinstance(batch_size, Integral):
            raise TypeError(f"batch_size must be a whole number, found {batch_size!r}")
        if iteration_size and not (isinstance(iteration_size, Integral) and iteration_size > 0):
            raise ValueError(
                f"{self.name}: the number of batches in an epoch (iteration_size) must be a "
                f"positive whole number, found {iteration_size!r}"
            )
        if shuffle not in ("auto", "rows", "batches", True, False):
            raise ValueError(f"shuffle must be 'auto', 'rows', 'batches' or False, not {shuffle!r}")
        self.batch_size: int = batch_size
        self.axis: Any = axis
        self.rng: Any = as_rng(rng)
        self.seeded: bool = rng is not None
        self.shuffling: str | bool = "rows" if shuffle is True else shuffle
        self.keys: list[Any] | None = None
        self.stream: Stream | None = None
        self.arrays: list[Any] = []
        self.axes: list[int] = []
        self._dealt: tuple | None = None
        self._iteration_size: int | None = iteration_size or None

        if is_array(inputs):
            self._hold([inputs])
        elif isinstance(inputs, Mapping):
            self.keys = list(inputs)
            self._hold(list(inputs.values()))
        elif isinstance(inputs, (list, tuple)):
            self._hold([inputs] if inputs and all(map(np.isscalar, inputs)) else inputs)
        elif callable(inputs) or (isinstance(inputs, Iterable) and not isinstance(inputs, str)):
            self.stream = Stream(inputs, self._iteration_size)
        else:
            raise TypeError(
                f"{self.name} is a {type(inputs).__name__}; give arrays, a callable or batches"
            )

    @property
    def iteration_size(self) -> int | None:
        if self.stream:
            return self.stream.length
        return self._iteration_size or self.deck.count

    @iteration_size.setter
    def iteration_size(self, count: int | None) -> None:
        self._iteration_size = count
        if self.stream:
            self.stream.length = count

    @property
    def deck(self) -> Deck:
        """The current pass. It starts over if `batch_size` or a shared array's length changed."""
        lengths = [current(array).shape[axis] for array, axis in zip(self.arrays, self.axes)]
        if (lengths, self.batch_size) != self._dealt:
            if len(set(lengths)) > 1:
                raise ValueError(
                    f"{self.name}: the arrays have {lengths} rows along axis {self.axis}; they "
                    "must be equally long (for time-major data, give one axis per array)"
                )
            if not lengths or not lengths[0]:
                raise ValueError(f"{self.name} is empty; give it at least one row")
            self._deck = Deck(lengths[0], self.batch_size)
            self._dealt = (lengths, self.batch_size)
        return self._deck

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()

    def shuffle(self) -> None:
        """Begin a new pass in a new order."""
        if not self.stream:
            self.deck.deal(self.shuffling or "batches", self.rng)

    def iterate(self, shuffle: bool = True) -> Iterator[Any]:
        """Yield one epoch of batches. With `shuffle` off, a new pass repeats the last order."""
        if self.stream:
            yield from self.stream.epoch()
            return
        deck = self.deck
        count = self.iteration_size or deck.count
        if count == deck.count:  # a whole pass has no place to keep, and is safe to abandon
            if shuffle:
                deck.deal(self.shuffling, self.rng)
            starts, order = deck.starts, deck.order
            yield from (self._batch(start, deck.size, order) for start in starts)
            return
        for _ in range(count):
            if deck.spent and shuffle:
                deck.deal(self.shuffling, self.rng)
            deck.position %= deck.count
            (start,), size = deck.take(1)
            yield self._batch(start, size, deck.order)

    def _batch(self, start: int, size: int, order: np.ndarray | None) -> list[Any]:
        window = slice(start, start + size)
        rows = window if order is None else order[window]
        return [cut(current(array), axis, rows) for array, axis in zip(self.arrays, self.axes)]

    def _hold(self, arrays: Sequence[Any]) -> None:
        for batch in arrays[:1]:
            if (
                isinstance(batch, (list, tuple))
                and len({getattr(a, "shape", 0) for a in batch}) > 1
            ):
                raise TypeError(
                    f"{self.name} seems to be a list of batches; give one whole array per input "
                    "here, or give the batches to the optimizer's own minimize or iterate"
                )
        self.arrays = [sliceable(a, f"array {i} of {self.name}") for i, a in enumerate(arrays)]
        axes = list(self.axis) if isinstance(self.axis, Sequence) else [self.axis] * len(arrays)
        if len(axes) != len(arrays):
            raise ValueError(
                f"axis has {len(axes)} entries for {len(arrays)} arrays; give one each"
            )
        for i, (array, axis) in enumerate(zip(self.arrays, axes)):
            shape = current(array).shape
            if not -len(shape) <= axis < len(shape):
                raise ValueError(
                    f"array {i} of {self.name} has shape {tuple(shape)}, so no axis {axis} to cut "
                    "batches along; reshape it, or give one axis per array, as in axis=(1, 0)"
                )
            self.axes.append(axis % len(shape))
        _ = self.deck  # checks the lengths
