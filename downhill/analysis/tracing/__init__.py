"""What each operation does to the axes of its arguments."""

from . import indexing, reductions, shapes  # noqa: F401 (they fill the table of operations)
from .trace import Trace, fresh_axes

__all__ = ["Trace", "fresh_axes"]
