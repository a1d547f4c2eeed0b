"""What the translations of operations share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ....graph import Library, Variable
from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor

#: Takes the context, the library's node and its inputs' values, and returns its outputs' values.
Translation = Callable[..., Any]
Values = dict[Variable, Any]


class Context:
    """A value is a `Tensor`, or a NumPy array if it is known already, as shapes are.

    `checks` maps each condition that must not arise while running to the error that it means.
    With `plain_only`, an operation that the library might stabilize is unsupported.
    """

    def __init__(self, library: Library, plain_only: bool = False) -> None:
        self.library = library
        self.plain_only = plain_only
        self.checks: dict[Tensor, Exception] = {}

    def forbid(self, condition: Tensor, error: Exception) -> None:
        anywhere = t.reshape(t.reduce("maximum", condition, range(condition.ndim)), ())
        if condition.size and condition.value:
            raise error
        if condition.size and condition.value is None:
            self.checks.setdefault(anywhere, error)


def is_supported(dtype: Any) -> bool:
    dtype = np.dtype(dtype)
    return dtype.isnative and (dtype.kind in "biu" or dtype.name in ("float32", "float64"))


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    if not isinstance(value, Tensor):
        value = np.asarray(value, dtype)
        if not is_supported(value.dtype):
            raise Unsupported(f"values of dtype {value.dtype}")
        value = t.constant(value)
    return value if dtype is None else t.cast(value, dtype)


def known(value: Any) -> Any:
    """A value that shapes depend on, as Python numbers."""
    if isinstance(value, Tensor):
        if value.op != "fill":
            raise Unsupported("a shape or a slice that depends on the values of an array")
        value = np.full(value.shape, value.value)
    return None if value is None else np.asarray(value).tolist()
