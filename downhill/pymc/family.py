"""The normal distributions among which ADVI seeks the best."""

from __future__ import annotations

from collections.abc import Mapping
from math import log, pi

import numpy as np

from ..graph import Library, Variable


class Family:
    """A draw is ``origin + basis @ (unit * shift + exp(log_scale) * (noise + mixing @ noise))``.

    Only `shift`, `log_scale` and, at full rank, the triangle `mixing` are trained. `origin` and
    `basis` are a first guess, which makes those about 1 in size whatever the model's units.

    Args:
        root: A lower triangular root of the covariance, or for a mean field the deviations.
    """

    def __init__(self, library: Library, mean: np.ndarray, root: np.ndarray) -> None:
        self._library, self._size = library, len(mean)
        shared, size = library.shared, len(mean)
        self._origin, self._basis = shared(mean, "origin"), shared(root, "basis")
        self._unit = shared(np.ones(size), "unit")
        self._shift, self._log_scale = (shared(np.zeros(size), x) for x in ("shift", "log_scale"))
        self.untrained = [self._origin, self._basis, self._unit]
        self.params = [self._shift, self._log_scale]
        if root.ndim == 2:
            self._mixing = shared(np.zeros((size, size)), "mixing")
            # Scaled, because the jitter of a row's elements adds up.
            self._triangle = np.tri(size, k=-1) / size**0.5
            self.params.append(self._mixing)

    def draw(self) -> tuple[Variable, Variable]:
        """A draw, and the entropy."""
        tensor, basis = self._library.tensor, self._basis
        noise = self._library.normal(self._origin, 0)
        if basis.ndim == 2:
            noise += (self._mixing * self._triangle * noise).sum(axis=1)
        offset = self._unit * self._shift + tensor.exp(self._log_scale) * noise
        logs = self._log_scale + tensor.log(basis if basis.ndim == 1 else basis.diagonal())
        entropy = logs.sum() + self._size * (1 + log(2 * pi)) / 2
        return self._origin + (basis * offset if basis.ndim == 1 else basis @ offset), entropy

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and a root of the covariance."""
        basis, origin = self._basis.get_value(), self._origin.get_value()
        offset = self._unit.get_value() * self._shift.get_value()
        scale = np.exp(self._log_scale.get_value())
        if basis.ndim == 1:
            return origin + basis * offset, basis * scale
        mixing = np.eye(self._size) + self._mixing.get_value() * self._triangle
        return origin + basis @ offset, basis * scale @ mixing

    def runaways(self) -> np.ndarray:
        """Which values have grown far wider than any error of the first guess would explain."""
        return self._log_scale.get_value() > 12

    def rescale(self, averages: Mapping[Variable, Variable]) -> None:
        """Where the scale has left the guess, let the mean's unit follow. No draw changes."""
        unit = self._unit.get_value()
        ratio = np.exp(self._log_scale.get_value()) / unit
        if (off := abs(np.log(ratio)) > 1).any():
            ratio = np.where(off, ratio, 1)
            self._unit.set_value(unit * ratio)
            for shift in {self._shift, averages.get(self._shift, self._shift)}:
                shift.set_value(shift.get_value() / ratio)


def deviations(root: np.ndarray) -> np.ndarray:
    return root if root.ndim == 1 else np.linalg.norm(root, axis=1)
