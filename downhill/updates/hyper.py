"""Hyperparameters that can change without compiling anything."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import graph
from ..data.values import Tree
from ..graph import Library, Variable
from .options import OPTIONS, Check, fraction, is_number, number, positive, same


class Hyper:
    """An option as a symbolic scalar.

    A number is held in the shared variable `offset`, and a user's shared variable is `offset`.
    A schedule or an expression becomes ``gain * it + offset``, so it can be scaled or replaced.
    A half-life h stands for the decay ``2 ** (-1 / h)``.
    """

    def __init__(
        self,
        library: Library,
        name: str,
        asked: Any,
        dtype: str,
        step: Callable[[], Variable],
        check: Check | None = None,
    ) -> None:
        self.name = name
        usual = positive if name.endswith("halflife") else number
        self._check = check or (OPTIONS[name].check if name in OPTIONS else None) or usual
        self.asked = asked
        self.gain: Variable = None
        if graph.is_variable(asked):
            graph.library_of(asked, library.constant(0, dtype))
            if asked.ndim:
                raise ValueError(f"{name} must be a scalar, found {asked.ndim} axes")
        if graph.is_shared(asked) and not name.endswith("halflife"):
            self._checked(asked.get_value())
            self.offset = symbol = asked
        elif graph.is_variable(asked) or callable(asked):
            self.gain = library.shared(np.float64(1), f"{name}_gain")
            self.offset = library.shared(np.float64(0), f"{name}_offset")
            value = asked if graph.is_variable(asked) else asked(step())
            symbol = self.gain * self._meaning(value) + self.offset
        else:
            value = np.asarray(self._meaning(self._checked(asked)), dtype)
            self.offset = symbol = library.shared(value, name)
        self.symbol = library.tensor.cast(symbol, dtype)

    @property
    def variables(self) -> list[Variable]:
        """The shared variables that hold its current value."""
        return [self.offset] if self.gain is None else [self.offset, self.gain]

    def assign(self, value: Any) -> None:
        _set(self.offset, self._meaning(self._checked(value)))
        if self.gain is not None:
            _set(self.gain, 0)
        self.asked = value

    def takes(self, asked: Any) -> bool:
        """Stand for `asked` from now on, if that needs no new symbol.

        A user's shared variable isn't ours to set.
        """
        if not same(self.asked, asked) and is_number(asked) and not graph.is_shared(self.asked):
            self.assign(asked)
        return same(self.asked, asked)

    def state_dict(self) -> Tree:
        return {
            "asked": plain(self.asked),
            "values": [v.get_value().item() for v in self.variables],
        }

    def load_state_dict(self, state: Tree) -> None:
        for variable, value in zip(self.variables, state["values"]):
            _set(variable, value)

    def is_all_of(self, expression: Variable) -> bool:
        """Whether `expression` is made only of this option's own value and of constants."""
        return not graph.leaves([expression], stop={self.symbol})

    def option_for(self, value: Any) -> Any:
        """The value of the option that makes the symbol `value`."""
        if not self.name.endswith("halflife"):
            return value
        fraction("a decay", value)
        return -1 / np.log2(max(value, 1e-300))

    def scale(self, factor: float) -> None:
        for variable in self.variables:
            _set(variable, factor * variable.get_value())

    def _checked(self, value: Any) -> float:
        if not is_number(value):
            raise TypeError(f"{self.name} must be a number, found {value!r}")
        self._check(self.name, value)
        return float(value)

    def _meaning(self, value: Any) -> Any:
        return 2.0 ** (-1.0 / value) if self.name.endswith("halflife") else value


def plain(option: Any) -> Any:
    """An option's value for JSON. All schedules and expressions look alike."""
    if graph.is_shared(option):
        option = option.get_value()
    if is_number(option):
        return np.asarray(option).item()
    return option if option is None or isinstance(option, str) else "symbolic"


def _set(variable: Variable, value: float) -> None:
    variable.set_value(np.asarray(value, variable.dtype), borrow=True)
