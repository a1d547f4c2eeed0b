"""Minimize losses written in Theano or PyTensor."""

from . import util
from .adaptive import *  # noqa: F403
from .adaptive import __all__ as _adaptive
from .base import Optimizer, build
from .dataset import Dataset
from .first_order import NAG, SGD, Momentum, WeightDecay
from .shortcuts import minimize
from .training.result import Result

__version__ = "1.0.0"
__all__ = [
    "NAG",
    "SGD",
    "Dataset",
    "Momentum",
    "Optimizer",
    "Result",
    "WeightDecay",
    "build",
    "minimize",
    "util",
    *_adaptive,
]
