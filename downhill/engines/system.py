"""Systems on which generated code can't be run."""

from __future__ import annotations

from .program import Unsupported


class Unloadable(Unsupported):
    """This system, or this llvmlite, gave no code that can be run. The message says why."""


def runs_generated_code() -> bool:
    """Whether llvmlite loads, and may make memory executable."""
    try:
        from llvmlite.binding import check_jit_execution

        check_jit_execution()
    except (ImportError, OSError):
        return False
    return True
