"""Groups, bounds and constraints: what is said about particular parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from .. import graph
from ..graph import Variable
from .problem import Problem

Limits = tuple[Any, Any]  # each an array or None


class Restrictions:
    """`options` holds each group's own options, and `group_of` a parameter's place in it."""

    def __init__(
        self,
        problem: Problem,
        groups: Iterable[Mapping[str, Any]] | None = None,
        bounds: Mapping[Any, tuple] | None = None,
        constraints: Mapping[Any, Callable[[Variable], Variable]] | None = None,
    ) -> None:
        self.problem = problem
        self.options: list[dict[str, Any]] = []
        self.group_of: dict[Variable, int] = {}
        self.frozen: set[Variable] = set()
        for group in [groups] if isinstance(groups, Mapping) else groups or ():
            self._add_group(group)
        self.bounds: dict[Variable, Limits] = {}
        for key, limits in _entries("bounds", bounds, "(low, high)"):
            for param in self._select("bounds", key):
                self.bounds[param] = _limits(param, limits, self.bounds.get(param, (None, None)))
        self.constraints: dict[Variable, list[Callable[[Variable], Variable]]] = {}
        for key, function in _entries("constraints", constraints, "function"):
            if not callable(function):
                raise TypeError(f"constraints: the entry for {key} must be a function of its value")
            for param in self._select("constraints", key):
                self.constraints.setdefault(param, []).append(function)

    @property
    def trained(self) -> list[Variable]:
        trained = [param for param in self.problem.params if param not in self.frozen]
        if not trained:
            raise ValueError("every parameter is frozen or is data; leave at least one to train")
        return trained

    def bound(self, param: Variable, value: Variable) -> Variable:
        library = self.problem.library
        low, high = self.bounds.get(param, (None, None))
        if low is not None:
            value = library.tensor.maximum(value, library.constant(low, param.dtype))
        if high is not None:
            value = library.tensor.minimum(value, library.constant(high, param.dtype))
        return value

    def project(self, param: Variable, value: Variable) -> Variable:
        """`value` after the parameter's constraints, in the order given, and then its bounds."""
        for constraint in self.constraints.get(param, ()):
            value = self.problem.fitted("constraints", constraint(value), param)
        return self.problem.library.conform(self.bound(param, value), param)

    def satisfied(self) -> bool:
        """Whether the parameters, as they stand, keep to their bounds and constraints."""
        evaluate = self.problem.library.evaluate
        return all(
            np.allclose(evaluate(self.project(p, p)), p.get_value(borrow=True), rtol=1e-6, atol=0)
            for p in {*self.bounds, *self.constraints} - self.frozen
        )

    def _add_group(self, group: Mapping[str, Any]) -> None:
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError("groups: each must be a dict such as {'params': 'b*', 'momentum': 0}")
        options = dict(group)
        params = self._select("groups", options.pop("params"))
        if options.pop("frozen", False):
            self.frozen.update(params)
        for param in params:
            if param in self.group_of:
                raise ValueError(f"groups: {param} is in two groups; keep it in one")
            self.group_of[param] = len(self.options)
        self.options.append(options)

    def _select(self, argument: str, key: Any) -> list[Variable]:
        """The parameters that a variable, a name pattern or a collection of them stands for."""
        names = self.problem.names
        if isinstance(key, str):
            found = [
                p for p, name in names.items() if key == name or fnmatchcase(p.name or name, key)
            ]
        elif graph.is_variable(key):
            found = [key] if key in names else []
        elif isinstance(key, Iterable):
            found = list(dict.fromkeys(p for part in key for p in self._select(argument, part)))
        else:
            found = []
        if not found:
            raise ValueError(
                f"{argument}: {key!r} matches no parameter; choose from {', '.join(names.values())}"
            )
        return found


def _entries(argument: str, given: Any, form: str) -> Iterable[tuple[Any, Any]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} is a {type(given).__name__}; give {{parameter: {form}}}")
    return (given or {}).items()


def _limits(param: Variable, limits: Any, earlier: Limits) -> Limits:
    """`limits` as arrays, narrowed by the `earlier` ones of the same parameter."""
    shape = param.get_value(borrow=True).shape
    try:
        low, high = (None if x is None else np.asarray(x, float) for x in limits)
        if earlier[0] is not None:
            low = earlier[0] if low is None else np.maximum(low, earlier[0])
        if earlier[1] is not None:
            high = earlier[1] if high is None else np.minimum(high, earlier[1])
        lowest = np.broadcast_to(-np.inf if low is None else low, shape)
        highest = np.broadcast_to(np.inf if high is None else high, shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds for {param} must be (low, high), each None, a number or an array that "
            f"broadcasts to {shape}"
        ) from None
    if not (lowest <= highest).all():
        raise ValueError(f"bounds for {param}: low must be at most high, found {limits}")
    return low, high
