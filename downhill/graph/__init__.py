"""Everything that differs between Theano and PyTensor. No other package imports either."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from functools import cache
from typing import Any

from ..messages import warn
from .library import Library, Loop
from .walk import Variable, by_creation, leaves, nodes, rebuild

__all__ = [
    "Library",
    "Loop",
    "Variable",
    "by_creation",
    "default_library",
    "is_shared",
    "is_variable",
    "leaves",
    "library_of",
    "nodes",
    "rebuild",
]

_NAMES = ("pytensor", "theano")
_OLDEST_PYTENSOR, _NEWEST_PYTENSOR = (2, 38), 3  # the latter is a major version
_last_used: list[Library] = []


@cache
def _load(name: str) -> Library:
    if name == "pytensor":
        _check_pytensor(importlib.import_module(name).__version__)
    return importlib.import_module(f"{__name__}.for_{name}").LIBRARY


def _check_pytensor(version: str) -> None:
    """An unknown version, such as a build from source, may well work."""
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest = ".".join(map(str, _OLDEST_PYTENSOR))
    message = f"downhill works with PyTensor {oldest} to {_NEWEST_PYTENSOR}.x, and found {version}"
    if (1,) <= found < _OLDEST_PYTENSOR:
        raise ImportError(f"{message}; upgrade PyTensor, or PyMC to 5.28 or later, which brings it")
    if not _OLDEST_PYTENSOR <= found < (_NEWEST_PYTENSOR + 1,):
        warn(f"{message}; if anything fails, install one of those or a newer downhill")


@cache
def _home(kind: type) -> str | None:
    """The library whose variables are of this class. Subclasses from elsewhere count."""
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _NAMES and base.__name__ == "Variable":
            return package
    return None


def is_variable(value: Any) -> bool:
    return _home(value.__class__) is not None


def is_shared(value: Any) -> bool:
    return is_variable(value) and hasattr(value, "container")


def library_of(*variables: Variable) -> Library:
    """The one library that all these variables belong to."""
    names = {_home(variable.__class__) for variable in variables}
    if None in names:
        stray = next(v for v in variables if not is_variable(v))
        raise TypeError(f"expected a Theano or PyTensor variable, found {type(stray).__name__}")
    if len(names) > 1:
        raise TypeError("variables of Theano and PyTensor are mixed; build the model with one")
    _last_used[:] = [_load(names.pop())]
    return _last_used[0]


def default_library() -> Library:
    """For plain numbers, which name no library: the one last used, imported or installed."""
    if _last_used:
        return _last_used[0]
    imported = [name for name in _NAMES if name in sys.modules]
    return _load((imported or [n for n in _NAMES if importlib.util.find_spec(n)] or _NAMES)[0])
