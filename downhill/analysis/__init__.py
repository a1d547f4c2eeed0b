"""What a loss's graph proves: how it uses the rows of its data, and what in it can be trained."""

from .form import (
    Square,
    absolute_parameters,
    alters_gradient,
    find_squares,
    is_smooth,
    multiplies_parameters,
)
from .rows import Rows
from .variables import only_in_float_arithmetic, reached_by_gradient, same_graph

__all__ = [
    "Rows",
    "Square",
    "absolute_parameters",
    "alters_gradient",
    "find_squares",
    "is_smooth",
    "multiplies_parameters",
    "only_in_float_arithmetic",
    "reached_by_gradient",
    "same_graph",
]
