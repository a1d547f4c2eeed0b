"""Calling a rule's hooks to get the graph of one step, and what the rule may ask for meanwhile.

Rules reach all this through `context_of`, so that it takes none of a subclass's attribute names.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..data.values import as_rng
from ..graph import Variable
from ..messages import warn
from .arguments import Updates
from .builder import Stages, StepBuilder
from .options import (
    NAMES,
    OPTIONS,
    RUN_OPTIONS,
    Check,
    Kind,
    changed,
    is_number,
    is_on,
    overlaid,
    same,
    settings_from,
)

Pairs = Iterable[tuple[Variable, Variable]]
_KEY = "downhill context"  # no attribute can be called that


def context_of(rule: Any) -> RuleContext:
    """The context of the latest step that `rule` has built, or is building."""
    return vars(rule)[_KEY]


def latest_context(rule: Any) -> RuleContext | None:
    return vars(rule).get(_KEY)


class RuleContext:
    """One rule object's part in a step.

    The optimizer itself stands for the parameters that are in no group. Each group has a copy of
    it, on which `_prepare` has run with the group's options.

    Attributes:
        settings: The options of the table, as they reached the base class's `_prepare`.
        unconsumed: The other options that reached it.
        building: Whether the step is still being built.
        gradient_point: Where a parameter's gradient is taken, before any look-ahead.
        applies_decay: Whether the rule sees to `weight_decay` itself.
        chosen: The name of the method, if the rule stands for one of several.
        solver: The full-batch solver that `_prepare` chose in place of a step, if it did.
    """

    def __init__(
        self, rule: Any, builder: StepBuilder, group: int | None = None, common: Any = None
    ) -> None:
        vars(rule)[_KEY] = self
        self.rule, self.builder, self.group = rule, builder, group
        self.tensor, self.library = builder.tensor, builder.library
        self.common: RuleContext = common or self
        self.groups: list[RuleContext] = []
        self.settings = settings_from({})
        self.unconsumed: set[str] = set()
        self.times_prepared = 0
        self.made_once: dict[str, Any] = {}
        self.building = True
        self.gradient_point: Callable[[RuleContext, Variable], Variable] | None = None
        self.applies_decay = False
        self.solver: Any = None
        self.chosen: str | None = None
        self._asked: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tensor": None}  # a module, which is only needed while building

    # What rules call.

    def hyper(self, name: str, value: Any, check: Check | None = None) -> Variable:
        """The option `name` as a symbolic scalar, which can change without a recompile."""
        builder, group = self.builder, self.group
        if group is not None and name not in builder.restrictions.options[group]:
            common = builder.hypers.get((name, None))
            group = group if common and not same(common.asked, value) else None
        return builder.hyper(name, value, group, check)

    def optional(self, name: str, value: Any = None) -> Variable | None:
        """An option as a symbolic scalar, or None if its stage can be left out.

        The `value` of one in the table is its setting. A stage that has been on stays in the graph,
        if it can compute with a zero, so that turning it off compiles nothing.
        """
        value = getattr(self.settings, name, value)
        stays = name not in OPTIONS or OPTIONS[name].kind is Kind.VALUE
        old = self.builder.old_hypers.get((name, self.group))
        kept = stays and old and is_number(old.asked) and is_number(value)
        return self.hyper(name, value) if is_on(value) or kept else None

    def state(self, param: Variable, suffix: str, init: Any = 0) -> Variable:
        """A state variable like `param`. Asking again gives the same one."""
        return self.builder.param_state(param, suffix, init)

    def scalar(self, value: Variable) -> Variable:
        """A scalar in the parameters' dtype, so that arithmetic on arrays stays in it."""
        return self.tensor.cast(value, self.builder.dtype)

    def seed(self) -> int:
        """A seed for the rule's own random draws, from the `rng` option."""
        return int.from_bytes(as_rng(self.settings.rng).bytes(3), "little")

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` returned when it was first called in this step, by any group."""
        made = self.common.made_once
        if name not in made:
            made[name] = make()
        return made[name]

    def of(self, param: Variable) -> RuleContext:
        """The context of the group that `param` is in."""
        group, common = self.builder.restrictions.group_of.get(param), self.common
        return common if group is None else common.groups[group]

    # What the base class's hooks do.

    def settle(self, options: Mapping[str, Any]) -> None:
        """Take the options that the subclasses' `_prepare` methods have passed on."""
        self.settings = settings = settings_from(options)
        if is_number(settings.momentum) and not 0 <= settings.momentum < 1:
            warn(f"momentum={settings.momentum} is outside [0, 1), so the steps won't settle")
        settings.learning_rate = self.hyper("learning_rate", settings.learning_rate)
        self.unconsumed = options.keys() - NAMES.keys()
        self.times_prepared += 1
        for name in NAMES.keys() & vars(self.rule).keys():  # set before the constructor ran
            if OPTIONS[NAMES[name]].original:
                del vars(self.rule)[name]

    def prepare(self, options: Mapping[str, Any]) -> None:
        """Run `_prepare` for all parameters and for each group, unless that is done already."""
        steering = {k: v for k, v in (self._asked or {}).items() if k in RUN_OPTIONS}
        options = {**steering, **options}
        if self._asked is not None and not changed(self._asked, options):
            self.times_prepared += 1
            return
        self._asked, self.groups = options, []
        prepare = type(self.rule)._prepare
        prepare(self.rule, **options)
        for group, own in enumerate(self.builder.restrictions.options):
            self.groups.append(RuleContext(copy.copy(self.rule), self.builder, group, self))
            prepare(self.groups[-1].rule, **overlaid(options, own))

    def differentiate(self) -> Updates:
        """Each parameter's gradient: looked ahead, accumulated and clipped."""
        self._set_stages()
        for param in self.builder.params:
            own = self.of(param)
            point = own.gradient_point(own, param) if own.gradient_point else param
            self.builder.look_ahead(param, point)
        self.builder.take_gradients(self.common.optional("max_global_norm"))
        return self.builder.gradients

    def pairs_for(self, param: Variable, gradient: Variable) -> Pairs:
        return self.of(param).rule._get_updates_for(param, gradient)

    def new_values(self, pairs: Mapping[Variable, Pairs]) -> Pairs:
        """From what the rule yields for each parameter, the new value of every variable."""
        builder, updates = self.builder, {}
        for param, own in pairs.items():
            for variable, value in own:
                if variable in builder.stages:
                    updates.update(builder.move(variable, value))
                else:
                    updates[variable] = value
                    builder.owners[variable] = param
        return list(updates.items())

    # The whole step.

    def build(self, options: Mapping[str, Any]) -> None:
        """Run the rule's `get_updates`, and then the stages that follow it."""
        try:
            self.prepare(options)
            if self.solver is None:
                self._finish(dict(self.rule.get_updates(**options)))
        finally:
            for context in (self, *self.groups):
                context.building = False

    def _set_stages(self) -> None:
        builder, settings = self.builder, self.common.settings
        builder.accumulate = int(settings.accumulate)
        builder.skip_nonfinite = settings.on_nonfinite == "skip"
        for param in builder.params:
            own = self.of(param)
            builder.stages[param] = Stages(
                own.optional("momentum"),
                bool(own.settings.nesterov),
                own.optional("max_gradient_elem"),
                own.optional("max_gradient_norm"),
                bool(own.settings.lazy),
            )

    def _finish(self, updates: Updates) -> None:
        builder = self.builder
        self._set_stages()
        if not builder.estimates:
            for name in ("max_gradient_elem", "max_gradient_norm", "max_global_norm"):
                if is_on(getattr(self.settings, name)):
                    warn(f"{name} has no effect unless the rule calls _differentiate()")
            if builder.accumulate > 1:
                raise ValueError("accumulate needs a rule that calls _differentiate()")
        for param in filter(updates.__contains__, builder.params):
            own = self.of(param)
            decay = None if own.applies_decay else own.optional("weight_decay")
            if decay is not None:
                updates[param] = updates[param] - (own.settings.learning_rate * decay) * param
        builder.finish(updates, self.optional("average"))
