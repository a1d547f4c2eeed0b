"""Checkpoints: the file (`archive`), what an optimizer holds (`state`), a run (`checkpoint`)."""

from .checkpoint import checkpoint_for
from .state import Saved, load, save, take_up_loaded

__all__ = ["Saved", "checkpoint_for", "load", "save", "take_up_loaded"]
