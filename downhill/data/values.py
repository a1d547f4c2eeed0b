"""Shared variables and random generators, to plain values and back."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from ..graph import Variable

#: State in a form that a checkpoint can hold: plain values, arrays, and lists and dicts of them.
Tree = dict[str, Any]
_GENERATORS = (np.random.RandomState, np.random.Generator)


def as_rng(rng: Any) -> np.random.RandomState | np.random.Generator:
    if isinstance(rng, _GENERATORS):
        return rng
    if rng is not None and not (isinstance(rng, Integral) and 0 <= int(rng) < 2**32):
        raise ValueError(f"rng must be a seed below 2**32, a RandomState or a Generator: {rng!r}")
    return np.random.RandomState(None if rng is None else int(rng))


def reseed(variable: Variable, salt: int) -> None:
    """Put a shared generator in another state, which its present one and `salt` decide."""
    state = variable.get_value()
    if isinstance(state, np.ndarray):  # Theano's MRG generator takes any small positive integers
        fresh = np.random.default_rng([*state.ravel()[:6], salt])
        state[...] = fresh.integers(1, 2**30, state.shape)
    else:
        bits = getattr(state, "bit_generator", None)
        state = type(state)((type(bits) if bits else np.random.MT19937)([*state.bytes(16), salt]))
    variable.set_value(state, borrow=True)


def random_state(rng: Any) -> dict[str, Any]:
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    return rng.bit_generator.state


def set_random_state(rng: Any, state: dict[str, Any]) -> None:
    if isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    else:
        rng.bit_generator.state = state


def kind(value: Any) -> str:
    """In words, what must match for a saved value to stand for a live one."""
    if isinstance(value, _GENERATORS):
        value = random_state(value)
    if isinstance(value, dict):
        holder = "RandomState" if "has_gauss" in value else "Generator"
        return f"a {value['bit_generator']} {holder}"
    return f"{value.dtype} of shape {value.shape}"


def values_of(variables: Mapping[str, Variable], borrow: bool = True) -> dict[str, Any]:
    """Arrays that are borrowed must be used before training goes on."""
    values = {name: variable.get_value(borrow=borrow) for name, variable in variables.items()}
    return {
        name: random_state(value) if isinstance(value, _GENERATORS) else np.asarray(value)
        for name, value in values.items()
    }


def assign(
    variables: Mapping[str, Variable], values: Mapping[str, Any], borrow: bool = True
) -> None:
    """Set those of `variables` that have a value."""
    for name in variables.keys() & values.keys():
        value = values[name]
        if isinstance(value, dict):
            value, state = variables[name].get_value(), value
            set_random_state(value, state)
        variables[name].set_value(value, borrow=borrow)
