"""PyMC models in one call. PyMC itself is imported only by the first call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..extras import require
from .arguments import parsed

if TYPE_CHECKING:
    from .approximation import Approximation

__all__ = ["find_MAP", "fit"]

_METHODS = ("advi", "fullrank_advi", "laplace")


def find_MAP(
    model: Any = None,
    start: Any = None,
    *,
    vars: Any = None,
    include_transformed: bool | None = None,
    return_inferencedata: bool = False,
    return_raw: bool = False,
    jitter: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> Any:
    """The mode of the posterior, as ``pymc.find_MAP`` returns it: a dict of arrays by name.

    Args:
        model: By default, that of the enclosing ``with`` block.
        start: Values that replace some of the model's initial ones.
        vars: The variables to optimize, if not all. The others keep their initial values.
        include_transformed: Whether to add the unconstrained values, such as ``sigma_log__``.
            By default a dict has them and inference data doesn't.
        return_inferencedata: Whether to return the mode as a posterior of one draw.
        return_raw: Whether to return a pair: the mode, and the :class:`~downhill.Result`.
        jitter: Whether to move the start by up to 1, at random, in the unconstrained space.
        random_seed: For `jitter`, and for initial values that are drawn from the prior.
        options: Those of :func:`downhill.minimize`.
    """
    require("pymc", "downhill.pymc")
    from .density import density_of
    from .mode import find_mode
    from .start import initial_point
    from .traces import as_trace

    start, rng, given = parsed(start, random_seed, options)
    density = density_of(model)
    whole = density.on_all_rows("find_MAP")
    free = whole.free(vars)
    point = initial_point(whole, start, rng, free if jitter else ())
    point, result = find_mode(whole, point, free, False, given)
    found: Any = whole.values_at(point)
    if return_inferencedata:
        draws = {name: value[None] for name, value in found.items()}
        found = as_trace(density.model, draws, True, include_transformed=bool(include_transformed))
    elif include_transformed is not None and not include_transformed:
        found = {name: value for name, value in found.items() if name not in whole.transformed}
    return (found, result) if return_raw else found


def fit(
    model: Any = None,
    method: str = "advi",
    start: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> Approximation:
    """A normal approximation to the posterior, in PyMC's unconstrained space.

    Args:
        model: By default, that of the enclosing ``with`` block.
        method: ``'advi'``, ``'fullrank_advi'`` or ``'laplace'``.
        start: Values that replace some of the model's initial ones.
        random_seed: The same seed gives the same fit, and the same draws from it.
        options: Those of :func:`downhill.minimize`.
    """
    require("pymc", "downhill.pymc")
    from .advi import advi
    from .density import density_of
    from .laplace import laplace
    from .start import initial_point

    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(
            f"method must be one of {', '.join(map(repr, _METHODS))}; found {method!r}"
        )
    start, rng, given = parsed(start, random_seed, options)
    density = density_of(model)
    density.free(None)  # which refuses a discrete variable
    point = initial_point(density, start, rng)
    if method.lower() == "laplace":
        return laplace(density, point, rng, given)
    return advi(density, point, method.lower() == "fullrank_advi", rng, given)
