"""Shared variables and random generators, to plain values and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...graph import Variable

_GENERATORS = (np.random.RandomState, np.random.Generator)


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


def values_of(variables: Mapping[str, Variable]) -> dict[str, Any]:
    """The arrays are borrowed, so write them before training goes on."""
    values = {name: variable.get_value(borrow=True) for name, variable in variables.items()}
    return {
        name: random_state(value) if isinstance(value, _GENERATORS) else np.asarray(value)
        for name, value in values.items()
    }


def assign(variables: Mapping[str, Variable], values: Mapping[str, Any]) -> None:
    """Set those of `variables` that have a value."""
    for name in variables.keys() & values.keys():
        value = values[name]
        if isinstance(value, dict):
            value, state = variables[name].get_value(), value
            set_random_state(value, state)
        variables[name].set_value(value, borrow=True)
