"""The options that every optimizer takes, and warnings about those that don't exist."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from math import inf, isnan
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .. import graph
from ..data.values import as_rng
from ..messages import warn

#: Takes an option's name and value. It raises if the value is bad, and may return a tidier one.
Check = Callable[[str, Any], Any]


class Kind(Enum):
    RUN = "steers the run, and leaves the step's graph alone"
    VALUE = "is a number in the step, which can be set in place"
    LIMIT = "is such a number, but at zero its stage must leave the graph"
    GRAPH = "reshapes the step's graph"


class Option(NamedTuple):
    """Attributes:
    per_group: Whether a group of parameters may have a value of its own.
    original: Whether downhill 0.4 has it. Rules written for that may use other names freely.
    """

    default: Any
    kind: Kind
    check: Check | None = None
    per_group: bool = False
    original: bool = False
    spellings: tuple[str, ...] = ()


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.ndarray)) and np.ndim(value) == 0


def is_on(value: Any) -> bool:
    """Whether an option such as `momentum` may be other than zero."""
    return value is not None and not (is_number(value) and value == 0)


def _must_be(wanted: str, holds: Callable[[Any], Any]) -> Check:
    def check(name: str, value: Any) -> None:
        if not holds(value):
            raise ValueError(f"{name} must be {wanted}, found {value!r}")

    return check


def _one_of(*choices: Any) -> Check:
    return _must_be(f"one of {', '.join(map(repr, choices))}", choices.__contains__)


@dataclass(frozen=True)
class _Number:
    """The check of an option that may also be a schedule or symbolic."""

    wanted: str
    least: float = -inf
    below: float | None = None

    def __call__(self, name: str, value: Any) -> Any:
        if is_number(value):
            if not (value >= self.least and (self.below is None or value < self.below)):
                raise ValueError(f"{name} must be {self.wanted}, found {value}")
        elif not (value is None or callable(value) or graph.is_variable(value)):
            raise TypeError(f"{name} must be a number, found {value!r}")


def _callbacks(name: str, value: Any) -> list:
    callbacks = [value] if callable(value) else list(value or ())
    if not all(map(callable, callbacks)):
        raise TypeError(f"{name} must be a list of functions of the run's state")
    return callbacks


def _criterion(value: Any) -> bool:
    pair = isinstance(value, (tuple, list)) and len(value) == 2 and value[1] in ("min", "max")
    return value is None or all(
        isinstance(x, str) or callable(x) for x in [value[0] if pair else value]
    )


def _seed(name: str, value: Any) -> None:
    if value is not None:
        as_rng(value)


number = _Number("a number")
non_negative = _Number("a non-negative number", 0)
fraction = _Number("at least 0 and below 1", 0, 1)
positive = _Number("a positive number", 1e-300)
_rate = _Number("a non-negative number", 0, inf)
_limit = _must_be(
    "None or a number from 0 up", lambda x: x is None or isinstance(x, Real) and float(x) >= 0
)
_count = _must_be(
    "a whole number from 1 up", lambda x: isinstance(x, Real) and float(x) >= 1 and x % 1 == 0
)
_real = _must_be("a fraction", lambda x: isinstance(x, Real) and not isnan(x))
_factor = _must_be(
    "None or between 0 and 1", lambda x: x is None or isinstance(x, Real) and 0 < float(x) < 1
)
_stop_on = _must_be("a monitor's name, a function of the run, or such a one and 'max'", _criterion)
_CLIP = ("max_gradient_clip", "gradient_clip")

OPTIONS = {
    "max_updates": Option(None, Kind.RUN, _limit),
    "max_steps": Option(None, Kind.RUN, _limit),
    "max_seconds": Option(None, Kind.RUN, _limit),
    "patience": Option(5, Kind.RUN, _limit, original=True),
    "validate_every": Option(10, Kind.RUN, _count, original=True),
    "min_improvement": Option(0, Kind.RUN, _real, original=True),
    "anneal": Option(None, Kind.RUN, _factor),
    "stop_on": Option(None, Kind.RUN, _stop_on),
    "restore_best": Option(True, Kind.RUN),
    "progress": Option("auto", Kind.RUN, _one_of("auto", True, False)),
    "callbacks": Option((), Kind.RUN, _callbacks),
    "checkpoint": Option(None, Kind.RUN),
    "rng": Option(None, Kind.RUN, _seed),
    "learning_rate": Option(1e-4, Kind.VALUE, _rate, per_group=True, original=True),
    "momentum": Option(0, Kind.VALUE, number, per_group=True, original=True),
    "weight_decay": Option(0, Kind.VALUE, non_negative, per_group=True),
    "max_gradient_elem": Option(0, Kind.LIMIT, non_negative, True, True, spellings=_CLIP),
    "max_gradient_norm": Option(0, Kind.LIMIT, non_negative, per_group=True, original=True),
    "max_global_norm": Option(0, Kind.LIMIT, non_negative),
    "average": Option(None, Kind.LIMIT, fraction),
    "nesterov": Option(False, Kind.GRAPH, per_group=True, original=True),
    "lazy": Option(False, Kind.GRAPH, per_group=True),
    "accumulate": Option(1, Kind.GRAPH, _count),
    "on_nonfinite": Option("stop", Kind.GRAPH, _one_of("stop", "raise", "skip"), original=True),
}

#: The option that each spelling stands for.
NAMES = {spelt: name for name, option in OPTIONS.items() for spelt in (name, *option.spellings)}
RUN_OPTIONS = frozenset(name for name, option in OPTIONS.items() if option.kind is Kind.RUN)
PROBLEM_OPTIONS = (
    *("params", "inputs", "updates", "monitors", "monitor_gradients", "valid_loss"),
    *("valid_monitors", "groups", "bounds", "constraints", "engine", "mode", "comm"),
    *("residuals", "equalities", "inequalities"),
)
DATA_OPTIONS = ("batch_size", "train_batches", "valid_batches", "shuffle", "axis")
_SYNONYMS = (
    *((name, *option.spellings) for name, option in OPTIONS.items() if option.spellings),
    ("epsilon", "rms_regularizer"),
    ("beta1", "beta1_halflife"),
    ("beta2", "beta2_halflife", "rms_halflife"),
)
#: What other libraries call our options.
_FOREIGN_NAMES = {
    **dict.fromkeys(["lr", "rate", "step_size"], "learning_rate"),
    **dict.fromkeys(["epochs", "max_epochs", "max_iter", "maxiter", "max_nfev"], "max_updates"),
    **dict.fromkeys(["seed", "random_state"], "rng"),
    **dict.fromkeys(["verbose", "disp"], "progress"),
    **{"eps": "epsilon", "method": "algo", "callback": "callbacks"},
}
_SCIPY_HABITS = {
    **dict.fromkeys(
        ["tol", "ftol", "gtol", "xtol"],
        "solvers go on to the precision of the arithmetic; min_improvement stops them sooner",
    ),
    **dict.fromkeys(["x0", "p0"], "the start is what the shared variables hold; use set_value"),
    **dict.fromkeys(["jac", "hess", "hessp"], "derivatives come from the loss's graph"),
    "args": "give the data as the second argument, with one array for each input",
    "options": "pass each option as a keyword of its own",
}


def checked(name: str, value: Any) -> Any:
    check = OPTIONS[name].check
    tidier = check(name, value) if check else None
    return value if tidier is None else tidier


def settings_from(options: Mapping[str, Any]) -> SimpleNamespace:
    """Each option of the table as an attribute: as given under any spelling, or its default."""
    settings = {name: option.default for name, option in OPTIONS.items()}
    for spelt, name in reversed(NAMES.items()):
        if spelt in options and (is_on(options[spelt]) or not OPTIONS[name].spellings):
            settings[name] = checked(name, options[spelt])
    return SimpleNamespace(**settings)


def overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options. Those of `over` win, whichever way each spells them."""
    hidden = {name for names in _SYNONYMS if over.keys() & names for name in names}
    return {**{name: value for name, value in under.items() if name not in hidden}, **over}


def same(a: Any, b: Any) -> bool:
    """Whether two values of an option are known to mean the same."""
    return a is b or (all(is_number(x) or isinstance(x, str) for x in (a, b)) and bool(a == b))


def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """The options that only one of the two has, or that differ."""
    return {k for k in {**old, **new} if not (k in old and k in new and same(old[k], new[k]))}


def whole(name: str, value: Any, least: int) -> int:
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number from {least} up, found {value!r}")
    return int(value)


def keywords(rule: type, *methods: str) -> frozenset[str]:
    """The keywords that these methods name, in a rule and in its base classes."""
    hooks = [vars(c).get(method) for c in rule.__mro__[:-1] for method in methods]
    return frozenset().union(*map(_keywords_of, filter(callable, hooks)))


@cache
def _keywords_of(method: Any) -> list[str]:
    _, *parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def resembled(name: str, known: Collection[str], likeness: float = 0.85) -> str | None:
    """The real option that `name` may be a mistake for."""
    if name in _FOREIGN_NAMES and _FOREIGN_NAMES[name] in {*known, "algo"}:
        return _FOREIGN_NAMES[name]
    names = [*known, *PROBLEM_OPTIONS, *DATA_OPTIONS]
    return next(iter(difflib.get_close_matches(name, names, 1, likeness)), None)


def advice_on(name: str, known: Collection[str]) -> str:
    if name in PROBLEM_OPTIONS:
        return "pass it to minimize, build or the constructor"
    if name in DATA_OPTIONS:
        return "pass it to downhill.minimize or to the Dataset"
    if name in _SCIPY_HABITS:
        return _SCIPY_HABITS[name]
    if _FOREIGN_NAMES.get(name) == resembled(name, known, 0):
        return f"did you mean {_FOREIGN_NAMES[name]!r}?"
    return f"the nearest name is {resembled(name, known, 0)!r}"


def warn_of_strays(strays: Iterable[str], known: Collection[str], rule: str) -> None:
    for name in strays:
        warn(f"{rule} ignores the option {name!r} here; {advice_on(name, known)}")
