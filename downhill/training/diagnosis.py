"""The likely cause of a loss that isn't finite."""

from __future__ import annotations

from collections.abc import Iterable

from ..data.arrays import all_finite
from ..data.batches import Batches
from ..data.binding import Binding
from ..graph import Variable
from .feeds import ArrayFeed, Feed


def bad_data(binding: Binding, feed: Feed, batch: Batches | None = None) -> str | None:
    """Which input is given NaN or inf, in `batch` or else anywhere in `feed`."""
    if batch is not None and batch.arrays:
        arrays = next(batch.each(binding.casts))
    else:
        arrays = feed.arrays if isinstance(feed, ArrayFeed) else []
    for slot, array in zip(binding.slots, arrays):
        if not all_finite(array):
            return f"the data for input {slot.variable} in {feed.name} holds NaN or inf; clean it"
    return None


def bad_rate(learning_rate: float | None) -> str:
    if learning_rate is None:
        return "check the data and the parameters"
    return f"the learning_rate ({learning_rate:.3g}) is probably too high"


def are_finite(variables: Iterable[Variable]) -> bool:
    return all(all_finite(variable.get_value(borrow=True)) for variable in variables)
