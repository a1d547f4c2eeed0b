"""Which engine runs a step."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.batches import Batches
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

    def compile(self, step: Step, purpose: str) -> Program:
        setting = f"mode={self.mode}" if self.mode is not None else step.library.user_setting()
        if self.name == "library" or (self.name == "auto" and setting):
            reason = setting if self.name == "auto" else "engine='library'"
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

    def run(self, windows: Batches) -> np.ndarray:
        try:
            rows = self._program.run(windows)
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
            return self._program.run(windows)
        if not self._announced:
            _log.info(
                "%s runs on the native engine, which covers all its operations", self._purpose
            )
            self._announced = True
        return rows

    def _second_best(self) -> Program:
        if not self._step.estimates:
            return LibraryProgram(self._step)
        return SplitProgram(self._step, lambda rule: _NativeFirst(rule, "the rule", insist=False))
