"""All parameters as one flat float64 vector."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from ..graph import Variable
from ..solvers.solver import Box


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

    def read(self, near: np.ndarray | None = None) -> np.ndarray:
        """The parameters. That is `near` itself if they are what `write` makes of it."""
        values = [param.get_value(borrow=True) for param in self.places]
        if (
            near is not None
            and len(near) == self.size
            and all(
                value.tobytes() == near[part].astype(value.dtype, copy=False).tobytes()
                for value, (part, _) in zip(values, self.places.values())
            )
        ):
            return near
        return np.concatenate([value.ravel() for value in values], dtype=np.float64)

    def labels(self, names: Mapping[Variable, str]) -> Callable[[int], str]:
        """Gives what an element of the vector is called, such as ``w[2]``."""

        def label(index: int) -> str:
            param, (part, shape) = next(p for p in self.places.items() if index < p[1][0].stop)
            place = (
                ", ".join(map(str, np.unravel_index(index - part.start, shape))) if shape else ""
            )
            return f"{names[param]}[{place}]" if shape else names[param]

        return label

    def write(self, vector: np.ndarray) -> None:
        for param, (part, shape) in self.places.items():
            param.set_value(vector[part].reshape(shape).astype(param.dtype), borrow=True)

    def box(self, bounds: Mapping[Variable, tuple]) -> Box | None:
        if not bounds:
            return None
        box = Box(np.full(self.size, -np.inf), np.full(self.size, np.inf))
        for param, (part, shape) in self.places.items():
            for limits, limit in zip(box, bounds.get(param, ())):
                if limit is not None:
                    limits[part].reshape(shape)[...] = limit
        return box if np.isfinite(box).any() else None
