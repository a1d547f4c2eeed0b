"""The home of `Dataset` in the public interface."""

from .data.dataset import Dataset

__all__ = ["Dataset"]
