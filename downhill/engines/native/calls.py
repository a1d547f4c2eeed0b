"""Work that is no formula: a function of Python's, or one of the engine's own routines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .tensor import BOOL, Shape, Tensor


@dataclass(eq=False)
class PythonCall:
    """If its first argument is true, `function` takes the others and returns the `results`."""

    name: str
    function: Callable[..., Sequence[np.ndarray]]
    results: Sequence[tuple[Shape, Any]]


class Routine(NamedTuple):
    """Overwrites copies of its arguments, but for the first `read_only`, and they are its outputs.

    All are stacks of matrices. `codegen.routines` says what each `name` does.
    """

    name: str
    read_only: int = 0
    option: Any = None


def call(function: PythonCall | Routine, args: Sequence[Tensor]) -> list[Tensor]:
    node = Tensor("call", args, (), BOOL, function)
    return [Tensor("output", (node,), *form, i) for i, form in enumerate(results_of(node))]


def results_of(node: Tensor) -> Sequence[tuple[Shape, Any]]:
    if isinstance(node.attr, PythonCall):
        return node.attr.results
    return [(x.shape, x.dtype) for x in node.args[node.attr.read_only :]]
