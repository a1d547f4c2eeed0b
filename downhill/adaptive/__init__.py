"""Rules that adapt the step to each parameter."""

from .adam import Adam
from .rms import ADADELTA, ADAGRAD, ESGD, RMSProp
from .rprop import RProp

__all__ = ["ADADELTA", "ADAGRAD", "ESGD", "Adam", "RMSProp", "RProp"]
