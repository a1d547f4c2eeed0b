"""Curvature from differences of the gradient.

Many of PyMC's densities have no second derivative in PyTensor, and the others' take far longer to
compile than to use. Throughout, the rows of `axes` are the columns of a root of a covariance.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

#: Gives the gradient of the loss, this far from a fixed point.
Slope = Callable[[np.ndarray], np.ndarray]


def curvature_along(axes: np.ndarray, slope: Slope, step: float) -> np.ndarray:
    """It is the identity where the `axes` are right. `step` is a fraction of each."""
    return np.array([slope(x * step) - slope(-x * step) for x in axes]) @ axes.T / (2 * step)


def corrected(axes: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, bool]:
    """Axes along which `curvature` is the identity, but for signs; and whether those are close."""
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    # What the asymmetry shows to be error isn't taken for a flat direction.
    error = np.linalg.norm((curvature - curvature.T) @ vectors, axis=0)
    values = np.maximum(abs(values), np.maximum(error, 1e-8))
    is_close = abs(np.log(values)).max() < 1 or (error < 1e-3 * values).all()
    return (vectors / np.sqrt(values)).T @ axes, is_close


def triangular_root(axes: np.ndarray) -> np.ndarray:
    triangle = np.linalg.qr(axes, mode="r").T
    return triangle * np.sign(triangle.diagonal())
