"""All parameters as one flat float64 vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from ..graph import Variable
from .search import Box


class Layout:
    def __init__(self, params: Sequence[Variable]) -> None:
        values = [param.get_value(borrow=True) for param in params]
        ends = list(accumulate(value.size for value in values))
        self.size = ends[-1]
        #: Each parameter's part of the vector, and its shape.
        self.places = {
            param: (slice(end - value.size, end), value.shape)
            for param, value, end in zip(params, values, ends)
        }

    def view(self, vector: Variable, param: Variable) -> Variable:
        """The part of a symbolic or NumPy `vector` that stands for `param`."""
        part, shape = self.places[param]
        if not shape:
            return vector[part.start]
        return vector[part] if len(shape) == 1 else vector[part].reshape(shape)

    def read(self, near: np.ndarray) -> np.ndarray | None:
        """The parameters, or None if they are what `write` makes of `near`."""
        values = [param.get_value(borrow=True) for param in self.places]
        for value, (part, _) in zip(values, self.places.values()):
            if value.tobytes() != near[part].astype(value.dtype, copy=False).tobytes():
                return np.concatenate([value.ravel() for value in values], dtype=np.float64)
        return None

    def write(self, vector: np.ndarray) -> None:
        for param, (part, shape) in self.places.items():
            param.set_value(vector[part].reshape(shape).astype(param.dtype), borrow=True)

    def box(self, bounds: Mapping[Variable, tuple]) -> Box | None:
        box = Box(np.full(self.size, -np.inf), np.full(self.size, np.inf))
        for param, (part, shape) in self.places.items():
            for limits, limit in zip(box, bounds.get(param, ())):
                if limit is not None:
                    limits[part].reshape(shape)[...] = limit
        return box if np.isfinite(box).any() else None
