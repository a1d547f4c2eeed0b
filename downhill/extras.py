"""Optional dependencies."""

from __future__ import annotations

import importlib.util


def require(package: str, feature: str) -> None:
    """Raise an error with the install command if `package` is missing."""
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"{feature} needs {package}; run: pip install {package}")
