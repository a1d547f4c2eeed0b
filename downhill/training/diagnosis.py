"""The likely cause of a run that stopped being finite."""

from __future__ import annotations

from collections.abc import Iterable

from ..data.arrays import all_finite
from ..data.batches import Batches
from ..data.binding import Binding
from ..data.feeds import ArrayFeed, Feed
from ..graph import Variable

_EXPLOSION = 1e3  # times the best loss


def bad_data(binding: Binding, feed: Feed, batch: Batches | None = None) -> str | None:
    """Which input is given NaN or inf, in `batch` or else anywhere in `feed`."""
    if batch is not None and batch.arrays:
        arrays = next(batch.each(binding.casts))
    else:
        arrays = feed.arrays if isinstance(feed, ArrayFeed) else []
    for variable, array in zip(binding.inputs, arrays):
        if not all_finite(array):
            return f"the data for input {variable} in {feed.name} holds NaN or inf; clean it"
    return None


def bad_step(broken: bool, loss: float | None, best: float, learning_rate: float | None) -> str:
    """Steps that are too long make the loss explode first. A bad gradient breaks the parameters or
    the rule's state while the latest finite `loss` is still ordinary."""
    if learning_rate is None:
        return "check the data and the parameters"
    if broken and (loss is None or abs(loss) <= _EXPLOSION * max(abs(best), 1)):
        return (
            "a gradient was NaN, infinite or too large to square; look for a root, a norm or a "
            "logarithm at 0, for NaN behind a mask and for huge inputs, or pass on_nonfinite='skip'"
        )
    return f"the learning_rate ({learning_rate:.3g}) is probably too high"


def are_finite(variables: Iterable[Variable]) -> bool:
    return all(all_finite(variable.get_value(borrow=True)) for variable in variables)
