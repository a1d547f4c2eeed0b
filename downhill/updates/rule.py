"""The half of an optimizer that turns options into the graph of one step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from numbers import Integral
from typing import Any

from ..dataset import as_rng
from ..graph import Variable
from .builder import Stages, StepBuilder, Updates
from .hyper import changed, is_number, is_on, same
from .options import (
    ELEMENT_CLIPPING,
    RUN_OPTIONS,
    RunOptions,
    called_by_theanets,
    keywords,
    overlaid,
    quoted,
    warn,
    warn_of_strays,
)
from .problem import Problem
from .restrictions import Restrictions

Pairs = Iterable[tuple[Variable, Variable]]
_WHOLE_STEP_OPTIONS = {"max_global_norm", "accumulate", "average", "on_nonfinite", *RUN_OPTIONS}
_CLIPPING = ("max_gradient_elem", "max_gradient_norm", "max_global_norm")
_EARLY_STOPPING = {"patience", "validate_every", "min_improvement"}
_ADDED_STAGES = {"weight_decay", "max_global_norm", "accumulate", "average", "lazy"}
#: Rules written for downhill 0.4, which lacks these options, may use the names for their own ends.
OWNABLE = (RUN_OPTIONS - _EARLY_STOPPING) | _ADDED_STAGES


class Rule:
    """`get_updates`, the hooks that subclasses override, and the helpers that they call."""

    _building = True  # while set, assigning to an option's attribute is no more than that
    _current: Variable = None  # the parameter that `_each_param` has reached
    _own: frozenset[str] = frozenset()  # attributes named like options, but set by the subclass

    learning_rate: Variable
    nesterov: bool
    on_nonfinite: str
    _settings: dict[str, Any]  # what `_prepare` was given, whatever becomes of the attributes

    def __init__(
        self, problem: Problem, restrictions: Restrictions, defaults: dict[str, Any]
    ) -> None:
        self._problem, self._restrictions = problem, restrictions
        self._builder = StepBuilder(problem, restrictions, {})
        self._loss, self._params, self._inputs = problem.loss, self._builder.params, problem.inputs
        self._library = problem.library
        self._known = keywords(type(self), "_prepare", "get_updates") | RUN_OPTIONS
        self._quoted = quoted(type(self), "_prepare", "get_updates")
        self._for_theanets = called_by_theanets()
        self._defaults = self._screen(defaults)
        for group in restrictions.options:
            self._screen(group)
            for name in _WHOLE_STEP_OPTIONS.intersection(group):
                raise ValueError(f"groups: {name} applies to the whole run; pass it outside groups")
        self._run_options = RunOptions()
        self._group: int | None = None
        self._group_attributes: dict[int | None, dict[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.get_updates = _completed(cls.get_updates)  # type: ignore[method-assign]

    def get_updates(self, **options: Any) -> Pairs:
        """One step of the rule, as ``(shared variable, new value)`` pairs for ``function()``."""
        self._prepare_groups(options)
        builder = self._builder
        updates: Updates = {}
        for variable, value in self._get_updates_for_all(dict(self._differentiate())):
            if variable in builder.stages:
                updates.update(builder.move(variable, value))
            else:
                updates[variable] = value
                builder.owners[variable] = self._current
        return list(updates.items())

    # What subclasses override.

    def _prepare(
        self,
        learning_rate: Any = 1e-4,
        momentum: Any = 0,
        nesterov: bool = False,
        weight_decay: Any = 0,
        max_gradient_norm: float = 0,
        max_gradient_elem: float = 0,
        max_gradient_clip: float = 0,
        gradient_clip: float = 0,
        max_global_norm: float = 0,
        accumulate: int = 1,
        average: float | None = None,
        lazy: bool = False,
        on_nonfinite: str = "stop",
        **options: Any,
    ) -> None:
        """Take the rule's options, and pass the rest on with ``super()._prepare(**options)``."""
        if not (isinstance(accumulate, Integral) and accumulate >= 1):
            raise ValueError(f"accumulate must be a whole number from 1 up, found {accumulate!r}")
        if on_nonfinite not in ("stop", "raise", "skip"):
            raise ValueError(
                f"on_nonfinite must be 'stop', 'raise' or 'skip', not {on_nonfinite!r}"
            )
        if is_number(momentum) and (momentum < 0 or momentum >= 1):
            warn(f"momentum={momentum} is outside [0, 1), so the steps won't settle")
        spellings = (max_gradient_elem, max_gradient_clip, gradient_clip)
        largest_element = next(filter(is_on, spellings), 0)
        self._run_options = RunOptions(**{k: v for k, v in options.items() if k in RUN_OPTIONS})
        self._settings = dict(
            vars(self._run_options),
            learning_rate=self._hyper("learning_rate", learning_rate),
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
            max_gradient_norm=max_gradient_norm,
            **dict.fromkeys(ELEMENT_CLIPPING, largest_element),
            max_global_norm=max_global_norm,
            accumulate=accumulate,
            average=average,
            lazy=lazy,
            on_nonfinite=on_nonfinite,
        )
        vars(self).update({k: v for k, v in self._settings.items() if k not in self._own})

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        """Yield `param` with the amount to subtract, and any state with its new value."""
        raise NotImplementedError(f"{type(self).__name__} must define _get_updates_for")

    def _get_updates_for_all(self, gradients: Updates) -> Pairs:
        """The same for all parameters at once, for rules that couple them."""
        for param in self._each_param():
            yield from self._get_updates_for(param, gradients[param])

    def _gradient_point(self, param: Variable) -> Variable:
        """Where the gradient is taken, before any look-ahead by the momentum."""
        return param

    def _decay_for(self, param: Variable) -> Variable | None:
        """What `weight_decay` subtracts, outside the momentum."""
        decay = self._optional("weight_decay")
        return None if decay is None else (self.learning_rate * decay) * param

    # What subclasses call.

    @property
    def _tensor(self) -> Any:
        """The graph library's `tensor` module."""
        return self._library.tensor

    def _hyper(self, name: str, value: Any) -> Variable:
        """The option `name` as a symbolic scalar, which can change without a recompile."""
        hypers, group = self._builder.hypers, self._group
        if group is not None and name not in self._restrictions.options[group]:
            common = hypers.get((name, None))
            group = group if common and not same(common.asked, value) else None
        return self._builder.hyper(name, value, group)

    def _optional(self, name: str) -> Variable | None:
        """The option held in the attribute `name` as a symbolic scalar, or None if it is zero."""
        value = self._setting(name)
        return self._hyper(name, value) if is_on(value) else None

    def _state(self, param: Variable, suffix: str, init: Any = 0) -> Variable:
        """A state variable like `param`. Asking again gives the same one."""
        return self._builder.param_state(param, suffix, init)

    def _each_param(self) -> Iterator[Variable]:
        """The parameters, with the attributes that `_prepare` set for each one's group."""
        try:
            for param in self._builder.params:
                group = self._restrictions.group_of.get(param)
                vars(self).update(self._group_attributes.get(group, {}), _current=param)
                yield param
        finally:
            vars(self).update(self._group_attributes.get(None, {}), _current=None)

    def _differentiate(self) -> Pairs:
        """Each parameter with its gradient: looked ahead, accumulated and clipped."""
        builder = self._set_stages()
        for param in self._each_param():
            builder.look_ahead(param, self._gradient_point(param))
        return builder.gradients(self._optional("max_global_norm")).items()

    def _options(self, given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
        """The `given` options, over those given to the constructor, over a rule's `defaults`."""
        return overlaid(overlaid(defaults, self._defaults), given)

    def _seed(self) -> int:
        """A seed for the rule's own random draws, from the `rng` option."""
        return int.from_bytes(as_rng(self._run_options.rng).bytes(3), "little")

    # The machinery.

    def _setting(self, name: str) -> Any:
        return self._settings[name] if name in self._own else getattr(self, name)

    def _screen(self, options: dict[str, Any]) -> dict[str, Any]:
        if self._for_theanets:
            return {**options, "weight_decay": 0} if "weight_decay" in options else options
        warn_of_strays(
            [name for name in options if name not in self._quoted], self._known, type(self).__name__
        )
        return options

    def _step_updates(self, options: dict[str, Any], old: Any = None, axis: int = 0) -> Updates:
        """A new graph of the step: the rule's `get_updates`, and then the stages that follow it.

        It keeps those `old` hyperparameters whose options haven't changed.
        """
        self._building = True
        try:
            self._builder = StepBuilder(self._problem, self._restrictions, old or {}, axis)
            self._params = self._builder.params
            self._prepared_for: dict[str, Any] | None = None
            self._prepare_groups(options)
            return self._finish(dict(self.get_updates(**self._options(options))))
        finally:
            self._building = False

    def _prepare_groups(self, options: dict[str, Any]) -> None:
        """Run `_prepare` for all parameters and for each group, unless that is done already."""
        options, done = self._options(options), self._prepared_for
        if done is not None and not changed(done, options):
            return
        self._prepared_for = options
        groups: dict[int | None, Any] = dict(enumerate(self._restrictions.options))
        prepared = {}
        for group, own in {None: {}, **groups}.items():
            self._group = group
            self._prepare(**overlaid(options, own))
            prepared[group] = dict(vars(self))
        common = prepared[None]
        differing = {k for a in prepared.values() for k in a if a[k] is not common.get(k)}
        self._group_attributes = {
            group: {k: a.get(k) for k in differing} for group, a in prepared.items()
        }
        vars(self).update(self._group_attributes[None])
        # A subclass may have set its own patience.
        self._run_options = replace(self._run_options, **{k: common[k] for k in _EARLY_STOPPING})

    def _set_stages(self) -> StepBuilder:
        builder = self._builder
        builder.accumulate = self._setting("accumulate")
        builder.skip_nonfinite = self.on_nonfinite == "skip"
        for param in self._each_param():
            builder.stages[param] = Stages(
                self._optional("momentum"),
                bool(self.nesterov),
                self._optional("max_gradient_elem"),
                self._optional("max_gradient_norm"),
                bool(self._setting("lazy")),
            )
        return builder

    def _finish(self, updates: Updates) -> Updates:
        builder = self._set_stages()
        if not builder.estimates:
            for name in filter(lambda name: is_on(self._setting(name)), _CLIPPING):
                warn(f"{name} has no effect unless the rule takes gradients from _differentiate()")
            if builder.accumulate > 1:
                raise ValueError("accumulate needs a rule that calls _differentiate()")
        for param in self._each_param():
            decay = self._decay_for(param)
            if decay is not None and param in updates:
                updates[param] = updates[param] - decay
        return builder.finish(updates, self._optional("average"))


def _completed(get_updates: Callable[..., Pairs]) -> Callable[..., Pairs]:
    """Make the outermost call of `get_updates` a whole step, however a subclass wrote it.

    Decay, constraints and averaging then come after whatever the subclass does to the updates.
    """
    if hasattr(get_updates, "completed"):
        return get_updates

    @wraps(get_updates)
    def completed(self: Rule, **options: Any) -> Pairs:
        if self._building:
            return get_updates(self, **options)
        return list(self._step_updates(self._screen(options)).items())

    vars(completed)["completed"] = True
    return completed
