"""Leaving state and data on an accelerator for as long as none of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..graph import Variable


class Residence:
    """The shared variables and the data that are on the device."""

    def __init__(self) -> None:
        self._variables: set[Variable] = set()
        self._data: dict[Any, tuple[Any, Any]] = {}

    def value(self, variable: Variable, send: Callable[[np.ndarray], Any]) -> Any:
        """The variable's value on the device, where `send` puts it if it isn't there."""
        if not isinstance(variable.container, _Away):
            self.keep(variable, send(variable.get_value(borrow=True)), changed=False)
        return variable.container.array

    def keep(self, variable: Variable, array: Any, changed: bool = True) -> None:
        """Let the device's `array` be the variable's value."""
        home = variable.container
        self._variables.add(variable)
        variable.container = _Away(variable, getattr(home, "home", home), array, changed)

    def data(self, array: Any, key: Any, send: Callable[[], Any]) -> Any:
        """What `send` makes of `array`. It is called again only for another array under `key`."""
        if key not in self._data or self._data[key][0] is not array:
            self._data.pop(key, None)  # to free its memory first
            self._data[key] = (array, send())
        return self._data[key][1]

    def leave(self) -> None:
        """Bring all values home."""
        for variable in self._variables:
            if isinstance(variable.container, _Away):
                variable.container.come_home()


class _Away:
    """Stands in for a shared variable's container. `get_value` and `set_value` end that.

    A function that the graph library has compiled reads past it, so the user's code never meets
    one.
    """

    def __init__(self, variable: Variable, home: Any, array: Any, changed: bool) -> None:
        self.variable, self.home, self.array, self.changed = variable, home, array, changed

    def come_home(self) -> Any:
        if self.changed:
            self.home.storage[0] = np.array(self.array)
        self.variable.container = self.home
        return self.home

    @property
    def value(self) -> Any:
        return self.come_home().value

    @value.setter
    def value(self, value: Any) -> None:
        self.home.value = value
        self.variable.container = self.home

    def __getattr__(self, name: str) -> Any:
        return getattr(self.come_home(), name)


_current: ContextVar[Residence | None] = ContextVar("residence", default=None)


@contextmanager
def resident() -> Iterator[Residence]:
    """A block that runs none of the user's code. Values come home when the outermost one ends."""
    outer = _current.get()
    if outer:
        yield outer
        return
    residence = Residence()
    try:
        _current.set(residence)
        yield residence
    finally:
        _current.set(None)
        residence.leave()
