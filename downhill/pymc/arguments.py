"""PyMC's habits in naming arguments and in seeding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..updates.options import checked

_OUR_NAMES = {
    **dict.fromkeys(["seed", "rng"], "random_seed"),
    **dict.fromkeys(["maxeval", "maxiter"], "max_updates"),
    **{"initvals": "start", "progressbar": "progress", "n": "max_steps"},
}
_SCIPY_METHODS = {
    **dict.fromkeys(["l-bfgs-b", "bfgs"], "lbfgs"),
    **dict.fromkeys(["newton-cg", "trust-exact", "trust-krylov", "trust-ncg"], "newton"),
}
_ADVICE = {
    "method": "choose among downhill's solvers with algo='lbfgs' or 'newton'",
    "obj_optimizer": "name the rule and its options, as in algo='adam', learning_rate=0.01",
    "obj_n_mc": "accumulate=k makes each step from k draws",
    "total_grad_norm_constraint": "use max_global_norm",
    "compute_hessian": "use fit(method='laplace').covariance",
    **dict.fromkeys(["train", "valid", "batch_size"], "give the model pm.Data or pm.Minibatch"),
}


def parsed(
    start: Any, random_seed: Any, options: Mapping[str, Any]
) -> tuple[Any, np.random.Generator, dict[str, Any]]:
    """The start, a generator and the options for `minimize`, whichever way each was spelled."""
    named = {"start": start, "random_seed": random_seed}
    ours = {name: value for name, value in named.items() if value is not None}
    for name, value in options.items():
        if name == "method" and str(value).lower() in _SCIPY_METHODS:
            name, value = "algo", _SCIPY_METHODS[value.lower()]
        if name in _ADVICE:
            raise TypeError(f"downhill.pymc doesn't take {name} here; {_ADVICE[name]}")
        own = _OUR_NAMES.get(name, name)
        if own in ours:
            raise TypeError(f"{own} is given twice, under two names; leave one out")
        ours[own] = ("auto" if value else False) if name == "progressbar" else value
    return ours.pop("start", None), as_generator(ours.pop("random_seed", None)), ours


def with_callback(options: Mapping[str, Any], first: Any) -> dict[str, Any]:
    return {**options, "callbacks": [first, *checked("callbacks", options.get("callbacks"))]}


def as_generator(seed: Any) -> np.random.Generator:
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**30)
    return np.random.default_rng(seed)


def next_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**30))
