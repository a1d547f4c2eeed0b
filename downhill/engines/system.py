"""Whether the native engine can work on this system at all."""

from __future__ import annotations

from functools import cache

from .program import Unsupported


class Unloadable(Unsupported):
    """This system, or this llvmlite, gave no code that can be run. The message says why."""


@cache
def native_obstacle() -> str | None:
    """What stops the driver from being compiled and loaded, if anything does."""
    try:
        from .native.runtime.compiler import compiler
        from .native.runtime.driver import driver_for

        driver_for(compiler())
    except (ImportError, OSError, Unloadable) as error:
        return str(error).partition("\n")[0]
    return None


def runs_generated_code() -> bool:
    """Whether llvmlite loads, and may make memory executable."""
    try:
        from llvmlite.binding import check_jit_execution

        check_jit_execution()
    except (ImportError, OSError):
        return False
    return True
