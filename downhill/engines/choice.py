"""Which engine runs a step."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from ..data.batches import Batches
from ..graph import Library
from ..messages import warn
from .library import LibraryProgram
from .program import Program, Step, Unsupported
from .system import Unloadable, runs_generated_code

ENGINES = ("auto", "native", "library", "jax")
_log = logging.getLogger("downhill")


@dataclass(frozen=True)
class Engine:
    """The user's `engine` and `mode` options."""

    name: str = "auto"
    mode: Any = None
    # Python would repeat a warning, since the libraries reset its record of those already shown.
    _warned_of: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.name not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(ENGINES)}; found {self.name!r}")
        if self.mode is not None and self.name not in ("auto", "library"):
            raise ValueError(f"mode= is for the library engine; drop it or engine={self.name!r}")

    def planned(self, library: Library) -> str:
        """The engine that `compile` tries first."""
        if self.name != "auto":
            return self.name
        return "library" if self._setting(library) or _native_obstacle() else "native"

    def _setting(self, library: Library) -> str | None:
        """What the user has set that only the library's own compiler can honour."""
        return f"mode={self.mode}" if self.mode is not None else library.user_setting()

    def compile(self, step: Step, purpose: str) -> Program:
        setting = self._setting(step.library) if self.name == "auto" else None
        if setting or self.name == "library":
            reason = setting or "engine='library'"
            _log.info("%s runs on the library engine: you set %s", purpose, reason)
            return LibraryProgram(step, self.mode)
        if self.name == "jax":
            from .jax import JaxProgram

            return JaxProgram(step)
        return _NativeFirst(step, purpose, self.name == "native", self._warned_of)


@cache
def _native_obstacle() -> str | None:
    """What stops the driver from being compiled and loaded, if anything does."""
    try:
        from .native.runtime.compiler import compiler
        from .native.runtime.driver import driver_for

        driver_for(compiler())
    except (ImportError, OSError, Unloadable) as error:
        return str(error).partition("\n")[0]
    return None


class _NativeFirst(Program):
    """The native engine, until it meets what it can't run. Only a batch's shapes can show that."""

    def __init__(self, step: Step, purpose: str, insist: bool, warned_of: set[str]) -> None:
        self._warned_of = warned_of
        self._step, self._purpose, self._insist = step, purpose, insist
        self._announced: Sequence[str] | None = None
        self.engine = "native"
        try:
            if reason := _native_obstacle():
                raise Unloadable(reason)
            from .native import NativeProgram

            self._program: Program = NativeProgram(step)
        except Unsupported as obstacle:
            self._fall_back(obstacle)

    def run(self, batches: Batches) -> np.ndarray:
        try:
            rows = self._program.run(batches)
        except Unsupported as obstacle:
            self._fall_back(obstacle)
            rows = self._program.run(batches._replace(starts=batches.starts[len(obstacle.rows) :]))
            rows = np.array([*obstacle.rows, *rows])
        self.arrays = self._program.arrays
        if self._program.calls is not self._announced:
            self._announce()
        return rows

    def run_alike(self, batch: Sequence[Any]) -> Sequence[np.ndarray] | None:
        return self._program.run_alike(batch)

    def _announce(self) -> None:
        old, self._announced = self._announced, self._program.calls
        self.calls = self._announced
        if self.engine == "native" and (old is None or set(old) != set(self.calls)):
            called = ", ".join(dict.fromkeys(self.calls))
            how = (
                f"and calls the library for {called}"
                if called
                else "which covers all its operations"
            )
            _log.info("%s runs on the native engine, %s", self._purpose, how)

    def _fall_back(self, obstacle: Unsupported) -> None:
        unloadable = isinstance(obstacle, Unloadable)
        problem = (
            f"can't run on this system ({obstacle})" if unloadable else f"can't run {obstacle}"
        )
        if self._insist:
            raise Unsupported(
                f"the native engine {problem}; use engine='auto' or 'library'"
            ) from None
        _log.info("%s runs on the library engine: the native one %s", self._purpose, problem)
        mode = None
        if unloadable and problem not in self._warned_of:
            self._warned_of.add(problem)
            warn(
                f"the native engine {problem}, so the slower library engine takes its place; "
                "engine='library' asks for that without this warning",
                RuntimeWarning,
            )
        if unloadable and self._step.library.name == "pytensor" and not runs_generated_code():
            mode = "CVM"  # its default back end, Numba, would fail as we did
        self._program, self.engine = LibraryProgram(self._step, mode), "library"
