"""Hyperparameters that can change without compiling anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import graph
from ..graph import Library, Variable

#: Options whose stage must leave the graph when they are zero. The others compute with a zero.
OFF_AT_ZERO = ("max_gradient_elem", "max_gradient_norm", "max_global_norm", "average")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.ndarray)) and np.ndim(value) == 0


def is_on(value: Any) -> bool:
    """Whether an option such as `momentum` may be other than zero."""
    return value is not None and not (is_number(value) and value == 0)


def same(a: Any, b: Any) -> bool:
    """Whether two values of an option are known to mean the same."""
    return a is b or (all(is_number(x) or isinstance(x, str) for x in (a, b)) and bool(a == b))


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The options that only one of the two has, or that differ."""
    return [k for k in {**old, **new} if not (k in old and k in new and same(old[k], new[k]))]


def checked(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"{name} must be a number, found {value!r}")
    rate = name in ("learning_rate", "weight_decay") or name.startswith("max_g")
    if np.isnan(value) or (rate and value < 0) or (name == "learning_rate" and np.isinf(value)):
        raise ValueError(f"{name} must be a {'non-negative ' * rate}number, found {value}")
    if name == "average" and not 0 < value < 1:
        raise ValueError(f"average must be a decay between 0 and 1, found {value}")
    if name.endswith("halflife") and value <= 0:
        raise ValueError(f"{name} must be a positive number of steps, found {value}")
    return float(value)


class Hyper:
    """An option as a symbolic scalar.

    A number is held in the shared variable `offset`, and a user's shared variable is `offset`.
    A schedule or an expression becomes ``gain * it + offset``, so it can be scaled or replaced.
    A half-life h stands for the decay ``2 ** (-1 / h)``.
    """

    def __init__(
        self, library: Library, name: str, asked: Any, dtype: str, step: Callable[[], Variable]
    ) -> None:
        self.name = name
        self.asked = asked
        self.gain: Variable = None
        if graph.is_variable(asked):
            graph.library_of(asked, library.constant(0, dtype))
            if asked.ndim:
                raise ValueError(f"{name} must be a scalar, found {asked.ndim} axes")
        if graph.is_shared(asked) and not name.endswith("halflife"):
            checked(name, asked.get_value())
            self.offset = symbol = asked
        elif graph.is_variable(asked) or callable(asked):
            self.gain = library.shared(np.float64(1), f"{name}_gain")
            self.offset = library.shared(np.float64(0), f"{name}_offset")
            value = asked if graph.is_variable(asked) else asked(step())
            symbol = self.gain * self._meaning(value) + self.offset
        else:
            value = np.asarray(self._meaning(checked(name, asked)), dtype)
            self.offset = symbol = library.shared(value, name)
        self.symbol = library.tensor.cast(symbol, dtype)

    @property
    def variables(self) -> list[Variable]:
        """The shared variables that hold its current value."""
        return [self.offset] if self.gain is None else [self.offset, self.gain]

    def assign(self, value: Any) -> None:
        _set(self.offset, self._meaning(checked(self.name, value)))
        if self.gain is not None:
            _set(self.gain, 0)
        self.asked = value

    def is_all_of(self, expression: Variable) -> bool:
        """Whether `expression` is made only of this option's own value and of constants."""
        return not graph.leaves([expression], stop={self.symbol})

    def option_for(self, value: Any) -> Any:
        """The value of the option that makes the symbol `value`."""
        if not self.name.endswith("halflife"):
            return value
        if not 0 <= checked("a decay", value) < 1:
            raise ValueError(f"a decay must be at least 0 and under 1, found {value}")
        return -1 / np.log2(max(value, 1e-300))

    def scale(self, factor: float) -> None:
        for variable in self.variables:
            _set(variable, factor * variable.get_value())

    def _meaning(self, value: Any) -> Any:
        return 2.0 ** (-1.0 / value) if self.name.endswith("halflife") else value


def _set(variable: Variable, value: float) -> None:
    variable.set_value(np.asarray(value, variable.dtype), borrow=True)
