"""Which engine runs a step."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.batches import Batches
from ..graph import Library
from .library import LibraryProgram
from .program import Program, Step, Unsupported
from .split import SplitProgram

ENGINES = ("auto", "native", "library", "jax")
_log = logging.getLogger("downhill")


@dataclass(frozen=True)
class Engine:
    """The user's `engine` and `mode` options."""

    name: str = "auto"
    mode: Any = None

    def __post_init__(self) -> None:
        if self.name not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(ENGINES)}; found {self.name!r}")
        if self.mode is not None and self.name not in ("auto", "library"):
            raise ValueError(f"mode= is for the library engine; drop it or engine={self.name!r}")

    def planned(self, library: Library) -> str:
        """The engine that `compile` tries first."""
        if self.name != "auto":
            return self.name
        return "library" if self._setting(library) else "native"

    def _setting(self, library: Library) -> str | None:
        """What the user has set that only the library's own compiler can honour."""
        return f"mode={self.mode}" if self.mode is not None else library.user_setting()

    def compile(self, step: Step, purpose: str) -> Program:
        if self.planned(step.library) == "library":
            reason = self._setting(step.library) if self.name == "auto" else "engine='library'"
            _log.info("%s runs on the library engine: you set %s", purpose, reason)
            return LibraryProgram(step, self.mode)
        if self.name == "jax":
            from .jax import JaxProgram

            return JaxProgram(step)
        return _NativeFirst(step, purpose, insist=self.name == "native")


class _NativeFirst(Program):
    """The native engine, until it meets what it can't run. Only a batch's shapes can show that."""

    def __init__(self, step: Step, purpose: str, insist: bool) -> None:
        from .native import NativeProgram

        self._step, self._purpose, self._insist = step, purpose, insist
        self._program: Program = NativeProgram(step)
        self._announced = False
        self.engine = "native"

    def run(self, batches: Batches) -> np.ndarray:
        try:
            rows = self._program.run(batches)
        except Unsupported as obstacle:
            if self._insist:
                raise Unsupported(
                    f"the native engine can't run {obstacle}; use engine='auto' or 'library'"
                ) from None
            _log.info(
                "%s runs on the library engine: the native one can't run %s",
                self._purpose,
                obstacle,
            )
            self._program, self.engine, self._announced = self._second_best(), "library", True
            rows = self._program.run(batches)
        if not self._announced:
            _log.info(
                "%s runs on the native engine, which covers all its operations", self._purpose
            )
            self._announced = True
        self.arrays = self._program.arrays
        return rows

    def _second_best(self) -> Program:
        if self._step.arrays or not self._step.estimates:
            return LibraryProgram(self._step)
        return SplitProgram(self._step, lambda rule: _NativeFirst(rule, "the rule", insist=False))
