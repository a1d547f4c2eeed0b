"""What is said to the user."""

from __future__ import annotations

import logging
import sys
import warnings

log = logging.getLogger("downhill")


class CheckpointError(ValueError):
    """A file is damaged, in use, or isn't the checkpoint that it was taken for."""


def logging_is_on() -> bool:
    return log.isEnabledFor(logging.INFO) and log.hasHandlers()


def say(line: str) -> None:
    """Log a line of progress, or print it if nobody would see the log."""
    if logging_is_on():
        log.info("%s", line)
    else:
        print(f"downhill: {line}", file=sys.stderr)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside this package."""
    inside = next(i for i, name in enumerate([*calling_packages(), ""]) if name != "downhill")
    warnings.warn(message, category, stacklevel=inside + 1)


def calling_packages() -> list[str]:
    """The top-level package of each calling frame, innermost first."""
    packages = []
    frame = sys._getframe().f_back
    while frame:
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    return packages
