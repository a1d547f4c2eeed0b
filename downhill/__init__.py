"""Minimize losses written in Theano or PyTensor."""

from . import callbacks, constraints, schedules, util
from . import pymc as pymc  # not in __all__, where it would hide PyMC itself
from .adaptive import *  # noqa: F403
from .adaptive import __all__ as _adaptive
from .auto import Auto
from .base import Optimizer, build
from .dataset import Dataset
from .first_order import NAG, SGD, Momentum, WeightDecay
from .functional import function, rule
from .second_order import LBFGS, LM, Newton
from .shortcuts import minimize
from .training.result import Result

__version__ = "1.0.0"
__all__ = [
    "LBFGS",
    "LM",
    "NAG",
    "SGD",
    "Auto",
    "Dataset",
    "Momentum",
    "Newton",
    "Optimizer",
    "Result",
    "WeightDecay",
    "build",
    "callbacks",
    "constraints",
    "function",
    "minimize",
    "rule",
    "schedules",
    "util",
    *_adaptive,
]
