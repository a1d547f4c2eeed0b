"""Leaving state and data on an accelerator for as long as none of the user's code runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..graph import Variable


class DeviceValues:
    """The shared variables and the data that are on the device."""

    def __init__(self) -> None:
        self._variables: set[Variable] = set()
        self._data: dict[Any, tuple[Any, Any]] = {}

    def value(self, variable: Variable, send: Callable[[np.ndarray], Any]) -> Any:
        """The variable's value on the device, where `send` puts it if it isn't there."""
        if not isinstance(variable.container, _DeviceContainer):
            self.keep(variable, send(variable.get_value(borrow=True)), changed=False)
        return variable.container.array

    def keep(self, variable: Variable, array: Any, changed: bool = True) -> None:
        """Let the device's `array` be the variable's value."""
        host = variable.container
        self._variables.add(variable)
        variable.container = _DeviceContainer(variable, getattr(host, "host", host), array, changed)

    def data(self, array: Any, key: Any, send: Callable[[], Any]) -> Any:
        """What `send` makes of `array`. It is called again only for another array under `key`."""
        if key not in self._data or self._data[key][0] is not array:
            self._data.pop(key, None)  # to free its memory first
            self._data[key] = (array, send())
        return self._data[key][1]

    def to_host(self) -> None:
        """Copy all values back to the host."""
        for variable in self._variables:
            if isinstance(variable.container, _DeviceContainer):
                variable.container.to_host()


class _DeviceContainer:
    """Stands in for a shared variable's container. `get_value` and `set_value` end that.

    A function that the graph library has compiled reads past it, so the user's code never meets
    one.
    """

    def __init__(self, variable: Variable, host: Any, array: Any, changed: bool) -> None:
        self.variable, self.host, self.array, self.changed = variable, host, array, changed

    def to_host(self) -> Any:
        if self.changed:
            self.host.storage[0] = np.array(self.array)
        self.variable.container = self.host
        return self.host

    @property
    def value(self) -> Any:
        return self.to_host().value

    @value.setter
    def value(self, value: Any) -> None:
        self.host.value = value
        self.variable.container = self.host

    def __getattr__(self, name: str) -> Any:
        return getattr(self.to_host(), name)


_current: ContextVar[DeviceValues | None] = ContextVar("device_values", default=None)


@contextmanager
def resident() -> Iterator[DeviceValues]:
    """A block that runs none of the user's code. The outermost one copies values back."""
    outer = _current.get()
    if outer:
        yield outer
        return
    values = DeviceValues()
    try:
        _current.set(values)
        yield values
    finally:
        _current.set(None)
        values.to_host()
