"""Ways to run a step's graph on batches. Engines know nothing of rules or of early stopping."""

from .choice import ENGINES, Engine
from .program import Program, Step, Unsupported

__all__ = ["ENGINES", "Engine", "Program", "Step", "Unsupported"]
