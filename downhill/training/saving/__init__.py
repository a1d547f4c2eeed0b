"""Checkpoints: the file (`archive`), what an optimizer holds (`state`), a run (`checkpoint`)."""

from .checkpoint import Checkpoint
from .state import load, save, take_up_loaded

__all__ = ["Checkpoint", "load", "save", "take_up_loaded"]
