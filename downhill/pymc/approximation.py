"""What `fit` returns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..training.result import Result
from ..updates.options import whole
from .arguments import as_generator
from .density import Point, density_of, flat, shapes_of
from .family import deviations
from .start import initial_point
from .traces import as_trace


class Approximation:
    """A normal distribution over a model's unconstrained values.

    Attributes:
        model: The PyMC model.
        result: The :class:`~downhill.Result` of the run. For ADVI, its loss is the negative ELBO.
        mean: The means, by the names of the unconstrained values, such as ``sigma_log__``.
        std: The standard deviations, likewise.
    """

    def __init__(
        self,
        model: Any,
        like: Point,
        mean: np.ndarray,
        root: np.ndarray,
        result: Result,
        rng: np.random.Generator,
    ) -> None:
        """`root` is a root of the covariance, or if that is diagonal, the root of its diagonal."""
        self.model, self.result, self._root = model, result, root
        self._rng = np.random.default_rng(rng.integers(2**62))
        self.mean = density_of(model).parts_of(mean, like)
        self.std = density_of(model).parts_of(deviations(root), like)

    @property
    def covariance(self) -> np.ndarray:
        """Of the flattened values, in the order of `mean`."""
        root = self._root
        return np.diag(root * root) if root.ndim == 1 else root @ root.T

    def sample(
        self,
        draws: int = 500,
        *,
        random_seed: Any = None,
        return_inferencedata: bool = True,
        **options: Any,
    ) -> Any:
        """Draws of all free variables and deterministics, as one chain for ArviZ.

        Args:
            return_inferencedata: False gives PyMC's `MultiTrace`.
            options: Those of ``pymc.to_inference_data``.
        """
        rng = self._rng if random_seed is None else as_generator(random_seed)
        density, root = density_of(self.model), self._root
        now = initial_point(density, None, np.random.default_rng(0))
        if (list(now), shapes_of(now)) != (list(self.mean), shapes_of(self.mean)):
            raise ValueError(
                "the model's free variables or their shapes have changed since this fit; sample "
                "before changing them, or fit again"
            )
        noise = rng.standard_normal((whole("draws", draws, 1), len(root)))
        vectors = flat(self.mean) + (noise * root if root.ndim == 1 else noise @ root.T)
        values = density.values_for(vectors, self.mean)
        return as_trace(self.model, values, return_inferencedata, **options)
