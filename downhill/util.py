"""Helpers for writing rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import graph
from .graph import Variable


def shared_like(param: Variable, suffix: str, init: Any = 0) -> Variable:
    """A shared variable of `param`'s shape and dtype, set to `init`, named ``<param>_<suffix>``."""
    value = np.empty(param.get_value(borrow=True).shape, param.dtype)
    value[...] = init
    state = graph.library_of(param).shared(value, f"{param.name}_{suffix}", like=param)
    state.tag.state_of = (param, suffix)  # the parameter's name may not be its alone
    return state


def as_float(x: Any) -> Variable:
    """`x` as a symbolic value of dtype ``floatX``."""
    if graph.is_variable(x):
        library = graph.library_of(x)
        return library.tensor.cast(x, library.floatX)
    library = graph.default_library()
    return library.constant(x, library.floatX)


def find_inputs_and_params(expr: Variable | list[Variable]) -> tuple[list, list]:
    """The inputs and the shared floating-point arrays in `expr`, each in order of creation."""
    outputs = expr if isinstance(expr, list) else [expr]
    library = graph.library_of(*outputs)
    found = graph.by_creation(graph.leaves(outputs))
    inputs = [v for v in found if not graph.is_shared(v)]
    params = [
        v
        for v in found
        if graph.is_shared(v) and library.is_dense(v) and v.dtype.startswith("float")
    ]
    return inputs, params
