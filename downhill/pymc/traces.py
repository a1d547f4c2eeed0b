"""Draws in PyMC's result types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.backends.base import MultiTrace
from pymc.backends.ndarray import NDArray


def as_trace(model: Any, draws: Mapping[str, np.ndarray], convert: bool, **options: Any) -> Any:
    """One chain, as a `MultiTrace`, or if told to `convert`, as `pm.to_inference_data` makes it."""
    chain = NDArray(
        model=model,
        fn=dict,  # which is never called; without one, PyMC would compile its own
        var_shapes={name: values.shape[1:] for name, values in draws.items()},
        var_dtypes={name: values.dtype for name, values in draws.items()},
    )
    count = len(next(iter(draws.values())))
    chain.setup(draws=count, chain=0)
    chain.samples, chain.draw_idx = dict(draws), count
    trace = MultiTrace([chain])
    return pm.to_inference_data(trace, model=model, **options) if convert else trace
