"""What an optimizer has been asked for, and the step that stands for it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from .. import clients, graph
from ..data.feeds import Workload
from ..data.values import Tree
from ..graph import Variable
from .builder import Batching, StepBuilder, shapes_of
from .hyper import Hyper, plain
from .options import (
    DATA_OPTIONS,
    NAMES,
    OPTIONS,
    PROBLEM_OPTIONS,
    RUN_OPTIONS,
    Kind,
    advice_on,
    changed,
    checked,
    is_number,
    keywords,
    overlaid,
    resembled,
    warn_of_strays,
)
from .restrictions import Restrictions
from .rule import RuleContext, latest_context


class Configuration:
    """Attributes:
    defaults: The options given to the constructor, and those assigned since.
    asked: Those, under the options of the latest run.
    context: That of the step which runs train with.
    stale: Whether that step no longer stands for what is asked.
    """

    def __init__(self, rule: Any, restrictions: Restrictions, defaults: dict[str, Any]) -> None:
        self.rule, self.restrictions = rule, restrictions
        self._for_theanets = clients.called_by_theanets()
        self.defaults = self._screened(defaults)
        self.asked = dict(self.defaults)
        self.context: RuleContext | None = None
        self.stale = True
        self._batching, self._workload = Batching(), Workload()
        self._known = {*keywords(type(rule), "_prepare", "get_updates"), *NAMES}
        self._warned: set[str] = set()
        self._check_groups(restrictions)

    def build(self, options: Mapping[str, Any]) -> RuleContext:
        """A step with state of its own, for the user's function."""
        batching = Batching(self.restrictions.problem.find_rows(0))
        options = overlaid(self.defaults, self._screened(options))
        return self._build(self.rule, options, batching, Workload())

    def begin(
        self,
        options: Mapping[str, Any],
        batching: Batching,
        workload: Workload,
        data: Iterable[Variable],
    ) -> None:
        """Take a run's options, and the shared variables that hold its data."""
        if not self.restrictions.data.issuperset(data):
            self._restrict(data=self.restrictions.data.union(data))
        old, self.asked = self.asked, overlaid(self.defaults, self._screened(options))
        context, differing = self.context, changed(old, self.asked)
        self.stale = (
            self.stale
            or context is None
            or context is not latest_context(self.rule)
            or batching != self._batching
            or not differing <= RUN_OPTIONS.intersection(self.asked)
            or bool(context.chosen and (differing or workload != self._workload))
            or context.builder.shapes != shapes_of(context.builder.params)
        )
        self._batching, self._workload = batching, workload
        if context and not self.stale:
            self.stale = True  # in case a value is refused
            for name in differing:
                setattr(context.settings, name, checked(name, self.asked[name]))
            self.stale = False

    def rebuild(self) -> RuleContext:
        """A step for what is asked now. It keeps the state and the hyperparameters of the last."""
        earlier = self.context and self.context.builder
        self.context = self._build(self.rule, self.asked, self._batching, self._workload, earlier)
        self.stale = False
        return self.context

    def untrained(self) -> RuleContext:
        """The step as it would be for an optimizer that has never run."""
        return self._build(copy.copy(self.rule), self.asked, self._batching, self._workload)

    @property
    def settings(self) -> Any:
        """The options of the table, as the run has them."""
        assert self.context is not None
        return self.context.settings

    @property
    def is_solver(self) -> bool:
        return bool(self.context and self.context.solver) or getattr(
            type(self.rule), "full_batch", False
        )

    @property
    def algo(self) -> str:
        """The name of the method that trains. For `Auto`, that is the one which it chose."""
        chosen = self.context and self.context.chosen
        return chosen or type(self.rule).__name__.lower()

    @property
    def title(self) -> str:
        name = type(self.rule).__name__
        return name if name.lower() == self.algo else f"{name} chose {self.algo}, which"

    def assign(self, name: str, value: Any) -> bool:
        """Make an option take effect from the next epoch. False means that `name` isn't one."""
        if name in self.restrictions.given and name not in vars(self.rule):
            self._restrict(**{name: value})
            return True
        if name in NAMES and name in vars(self.rule):  # a subclass has taken the name for itself
            if name in keywords(type(self.rule), "_prepare"):
                self._set(name, value)
            self.stale = True
            return False
        hyper = self._hyper_shown_as(name)
        if not (hyper or name in self._known or name in self.asked):
            return False
        if hyper and graph.is_variable(value) and hyper.is_all_of(value):
            value = self.restrictions.problem.library.evaluate(value)  # as in rate *= 0.5
        if hyper and name != hyper.name and is_number(value):
            name, value = hyper.name, hyper.option_for(value)
        name = NAMES.get(name, name)
        value = checked(name, value) if name in OPTIONS else value
        for context in {self.context, latest_context(self.rule)}:
            if context and not self._assign_in_place(context, name, value):
                self.stale = True
        if name not in OPTIONS and not graph.is_variable(vars(self.rule).get(name)):
            vars(self.rule)[name] = value
        self._set(name, value)
        return True

    def _set(self, name: str, value: Any) -> None:
        self.defaults = overlaid(self.defaults, {name: value})
        self.asked = overlaid(self.asked, {name: value})

    def check_attribute(self, name: str) -> None:
        """Refuse a new attribute that looks as if it would change the training, and wouldn't."""
        if name in PROBLEM_OPTIONS or name in DATA_OPTIONS or resembled(name, self._known):
            raise AttributeError(
                f"assigning to {name} would have no effect; {advice_on(name, self._known)}"
            )

    def scale_rate(self, factor: float) -> None:
        hypers = self.context.builder.hypers if self.context else {}
        # Groups may hold the same shared variable, which must be scaled once.
        rates = {h.offset: h for (name, _), h in hypers.items() if name == "learning_rate"}
        for hyper in rates.values():
            hyper.scale(factor)

    @property
    def hypers(self) -> dict[str, Hyper]:
        hypers = self.context.builder.hypers if self.context else {}
        return {
            name if group is None else f"{name} of group {group}": hyper
            for (name, group), hyper in hypers.items()
        }

    def rule_options(self) -> Tree:
        """The options that shape the step, as plain values."""
        return {
            name: "symbolic" if graph.is_shared(value) else plain(value)
            for name, value in self.asked.items()
            if name in self._known and name not in RUN_OPTIONS
        }

    def _assign_in_place(self, context: RuleContext, name: str, value: Any) -> bool:
        kind = OPTIONS[name].kind if name in OPTIONS else Kind.VALUE
        hyper = context.builder.hypers.get((name, None))
        in_place = hyper is not None and is_number(value) and bool(value or kind is Kind.VALUE)
        if hyper and in_place:
            hyper.assign(value)
        if name in OPTIONS and not (name == "learning_rate" and in_place):
            setattr(context.settings, name, value)
        chose_solver = context.chosen and context.solver  # which a rule's option may now rule out
        return in_place and not chose_solver or kind is Kind.RUN

    def _hyper_shown_as(self, attribute: str) -> Hyper | None:
        """What an attribute shows or sets. `ewma`, for one, shows `rms_halflife` as a decay."""
        context, shown = latest_context(self.rule), vars(self.rule).get(attribute)
        hypers = context.builder.hypers if context else {}
        named = hypers.get((NAMES.get(attribute, attribute), None))
        return next((hyper for hyper in hypers.values() if hyper.symbol is shown), named)

    def _restrict(self, **changes: Any) -> None:
        restrictions = self.restrictions.replaced(**changes)
        self._check_groups(restrictions)
        self.restrictions, self.stale = restrictions, True

    def _check_groups(self, restrictions: Restrictions) -> None:
        _ = restrictions.trained  # which raises if there are none
        for name in (name for own in restrictions.options for name in own.keys() & NAMES):
            if not OPTIONS[NAMES[name]].per_group:
                raise ValueError(f"groups: {name} applies to the whole run; pass it outside groups")

    def _screened(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if self._for_theanets and "weight_decay" in options:
            return {**options, "weight_decay": 0}
        return dict(options)

    def _build(
        self,
        rule: Any,
        options: dict[str, Any],
        batching: Batching,
        workload: Workload,
        earlier: Any = None,
    ) -> RuleContext:
        context = RuleContext(rule, StepBuilder(self.restrictions, batching, workload, earlier))
        vars(rule)["_params"] = context.builder.params
        context.build(options)
        strays = context.unconsumed.union(*(group.unconsumed for group in context.groups))
        strays -= self._known | self._warned
        if context.times_prepared == 1 and context.solver is None:
            # The rule's get_updates passed nothing on, so it may have read any option.
            strays = {name for name in strays if resembled(name, self._known)}
        if not self._for_theanets:
            warn_of_strays(sorted(strays), self._known, type(rule).__name__)
        self._warned |= strays
        return context
