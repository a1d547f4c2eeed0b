"""Tensors of known shape and dtype, as expressions. Equal expressions are the same object.

`kinds` lists what a tensor can be. Elementwise operations have NumPy's names.
"""

from .arrays import *  # noqa: F403
from .core import *  # noqa: F403
