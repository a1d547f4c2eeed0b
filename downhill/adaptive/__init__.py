"""Rules that adapt the step to each parameter."""

from .adam import AdaBelief, Adam, Adamax, AdamW, Lion, NAdam, RAdam, Yogi
from .layerwise import LAMB, LARS, Adafactor
from .matrix import SOAP, Muon
from .relative import RelativeAdam
from .rms import ADADELTA, ADAGRAD, ESGD, RMSProp
from .rprop import RProp
from .untuned import Prodigy, ScheduleFree

__all__ = [
    "ADADELTA",
    "ADAGRAD",
    "ESGD",
    "LAMB",
    "LARS",
    "SOAP",
    "AdaBelief",
    "Adafactor",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "RProp",
    "RelativeAdam",
    "ScheduleFree",
    "Yogi",
]
