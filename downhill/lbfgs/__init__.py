"""Limited-memory BFGS, for deterministic losses."""

from .optimizer import LBFGS

__all__ = ["LBFGS"]
