"""Which options exist, and warnings about those that don't."""

from __future__ import annotations

import difflib
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from ..dataset import as_rng

PROBLEM_OPTIONS = (
    *("params", "inputs", "updates", "monitors", "monitor_gradients", "valid_loss"),
    *("valid_monitors", "groups", "bounds", "constraints", "engine", "mode", "comm"),
)
DATA_OPTIONS = ("batch_size", "train_batches", "valid_batches", "shuffle", "axis")
ELEMENT_CLIPPING = ("max_gradient_elem", "max_gradient_clip", "gradient_clip")
_SYNONYMS = (
    ELEMENT_CLIPPING,
    ("epsilon", "rms_regularizer"),
    ("beta1", "beta1_halflife"),
    ("beta2", "beta2_halflife", "rms_halflife"),
)
_OTHER_SPELLINGS = {
    "lr": "learning_rate",
    "rate": "learning_rate",
    "step_size": "learning_rate",
    "eps": "epsilon",
    "epochs": "max_updates",
    "max_epochs": "max_updates",
    "max_iter": "max_updates",
    "seed": "rng",
    "random_state": "rng",
    "verbose": "progress",
}


@dataclass
class RunOptions:
    """The options that steer a run and leave the step's graph alone."""

    max_updates: int | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    patience: int | None = 5
    validate_every: int = 10
    min_improvement: float = 0
    restore_best: bool = True
    progress: bool | str = "auto"
    callbacks: Sequence[Callable[[Any], Any]] = ()
    checkpoint: Any = None
    rng: Any = None

    def __post_init__(self) -> None:
        for name in ("max_updates", "max_steps", "max_seconds", "patience"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) >= 0):
                raise ValueError(f"{name} must be None or a number from 0 up, found {value!r}")
        every = self.validate_every
        if not (isinstance(every, Real) and every >= 1 and every % 1 == 0):
            raise ValueError(f"validate_every must be a whole number from 1 up, found {every!r}")
        if not isinstance(self.min_improvement, Real) or math.isnan(self.min_improvement):
            raise ValueError(f"min_improvement must be a fraction, found {self.min_improvement!r}")
        if self.progress not in ("auto", True, False):
            raise ValueError(f"progress must be 'auto', True or False, found {self.progress!r}")
        given: Any = self.callbacks
        self.callbacks = [given] if callable(given) else list(given or ())
        if not all(map(callable, self.callbacks)):
            raise TypeError("callbacks must be a list of functions of the run's state")
        if self.rng is not None:
            as_rng(self.rng)


RUN_OPTIONS = frozenset(field.name for field in fields(RunOptions))


def overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options. Those of `over` win, whichever way each spells them."""
    hidden = {name for names in _SYNONYMS if over.keys() & names for name in names}
    return {**{name: value for name, value in under.items() if name not in hidden}, **over}


def keywords(rule: type, *methods: str) -> frozenset[str]:
    """The keywords that these methods name, in a rule and in its base classes."""
    hooks = [vars(c).get(method) for c in rule.__mro__[:-1] for method in methods]
    return frozenset(
        name
        for hook in filter(callable, hooks)
        for name, parameter in list(inspect.signature(hook).parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    )


def quoted(rule: type, *methods: str) -> frozenset[str]:
    """The strings in a user's versions of these methods, as in ``options.pop('decay', 0)``."""
    own = [c for c in rule.__mro__ if not c.__module__.startswith("downhill.")]
    hooks = [inspect.unwrap(vars(c)[name]) for c in own for name in methods if name in vars(c)]
    codes = [hook.__code__ for hook in hooks if inspect.isfunction(hook)]
    return frozenset(text for code in codes for text in code.co_consts if isinstance(text, str))


def warn_of_strays(given: Iterable[str], known: Collection[str], rule: str) -> None:
    for name in given:
        if name in known:
            continue
        if name in PROBLEM_OPTIONS:
            advice = "pass it to minimize, build or the constructor"
        elif name in DATA_OPTIONS:
            advice = "pass it to downhill.minimize or to the Dataset"
        elif _OTHER_SPELLINGS.get(name) in known:
            advice = f"did you mean {_OTHER_SPELLINGS[name]!r}?"
        else:
            nearest = difflib.get_close_matches(
                name, [*known, *PROBLEM_OPTIONS, *DATA_OPTIONS], 1, 0
            )
            advice = f"the nearest name is {nearest[0]!r}"
        warn(f"{rule} ignores the option {name!r} here; {advice}")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside this package."""
    inside = next(i for i, name in enumerate([*_callers(), ""]) if name != "downhill")
    warnings.warn(message, category, stacklevel=inside + 1)


def called_by_theanets() -> bool:
    """theanets forwards all of its own keywords, `weight_decay` too, which it has applied."""
    return "theanets" in _callers()


def _callers() -> list[str]:
    """The top-level package of each calling frame, innermost first."""
    packages = []
    frame = sys._getframe().f_back
    while frame:
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    return packages
