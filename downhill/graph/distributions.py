"""The parameters for which NumPy refuses to draw, so that each engine can refuse them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def _is_not_probability(*parameters: Any) -> Any:
    return ((parameters[-1] >= 0) & (parameters[-1] <= 1)) ^ True


_INVALID: dict[str, tuple[Callable[..., Any], str]] = {
    "uniform": (lambda low, high: low > high, "low > high"),
    "normal": (lambda mean, deviation: deviation < 0, "scale < 0"),
    "bernoulli": (_is_not_probability, "p < 0, p > 1 or p is NaN"),
    "binomial": (_is_not_probability, "p < 0, p > 1 or p is NaN"),
    "integers": (lambda low, high: low >= high, "low >= high"),
}


def refusals(distribution: str, *parameters: Any) -> list[tuple[Any, str]]:
    """For each check, where it fails and the message. Any arrays with NumPy's operators will do."""
    if distribution not in _INVALID:
        return []
    invalid, problem = _INVALID[distribution]
    return [(invalid(*parameters), f"can't draw from the {distribution} distribution: {problem}")]
