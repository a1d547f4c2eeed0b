"""What a library's variable can stand for.

Most are a `Tensor`, or a NumPy array if their value is known already, as shapes are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Optional

import numpy as np

from ....graph import Variable
from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor

Values = dict[Variable, Any]
Extent = Optional[Tensor]


@dataclass(frozen=True)
class Padded:
    """An array whose shape is found while running. It fills the start of each axis of `tensor`.

    `extents` holds its true sizes, with None for a full axis. The padding holds anything.
    """

    tensor: Tensor
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class Generator:
    """A generator's state: this step's 64-bit key, and the draws made with it so far."""

    key: Tensor
    draws: int = 0


@dataclass(frozen=True)
class Sparse:
    """A matrix as a list of entries. Only the first `count` are real, but all are in range."""

    shape: t.Shape
    rows: Tensor
    columns: Tensor
    data: Tensor
    count: Tensor


@dataclass(eq=False)
class Opaque:
    """A Python object that one call leaves in `box` for others, which must come after `token`.

    If it `varies`, its shape may differ from step to step.
    """

    token: Tensor
    box: list
    varies: bool


SYMBOLIC = (Tensor, Padded, Generator, Sparse, Opaque)


def is_supported(dtype: Any) -> bool:
    dtype = np.dtype(dtype)
    return dtype.isnative and (dtype.kind in "biu" or dtype.name in ("float32", "float64"))


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    if not isinstance(value, Tensor):
        if isinstance(value, SYMBOLIC):
            raise Unsupported("a value that isn't a dense array of fixed shape")
        value = np.asarray(value, dtype)
        if not is_supported(value.dtype):
            raise Unsupported(f"values of dtype {value.dtype}")
        value = t.constant(value)
    return value if dtype is None else t.cast(value, dtype)


def padded(tensor: Tensor, extents: Iterable[Extent]) -> Tensor | Padded:
    extents = tuple(extents)
    return Padded(tensor, extents) if any(extents) else tensor


def unpadded(value: Any) -> Any:
    """The array with room for `value`, padding and all."""
    return value.tensor if isinstance(value, Padded) else value


def extents_of(value: Any) -> tuple[Extent, ...]:
    return value.extents if isinstance(value, Padded) else (None,) * len(value.shape)


def sizes_of(value: Any) -> list[Tensor]:
    shape = unpadded(value).shape
    return [extent or t.fill(n, t.INDEX) for extent, n in zip(extents_of(value), shape)]


def is_inside(shape: t.Shape, extents: Sequence[Extent]) -> Tensor:
    inside = t.fill(True, bool, (1,) * len(shape))
    for axis, extent in enumerate(extents):
        if extent:
            within = t.positions(shape, axis, "int32") < t.cast(extent, "int32")
            inside = within if inside.op == "fill" else inside & within
    return inside


def filled(value: Any, filling: Any, axes: Iterable[int] | None = None) -> Any:
    """The array with room for `value`, with `filling` as its padding along these axes."""
    if not isinstance(value, Padded):
        return value
    axes = range(len(value.extents)) if axes is None else list(axes)
    extents = [extent if axis in axes else None for axis, extent in enumerate(value.extents)]
    return t.where(is_inside(value.tensor.shape, extents), value.tensor, filling)
