"""Loops over time, arranged so that only their recurrences run step by step."""

from .loop import Loop, row_at

__all__ = ["Loop", "row_at"]
