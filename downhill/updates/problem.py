"""The user's model, checked and put in one form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from .. import graph
from ..graph import Variable
from ..util import find_inputs_and_params
from .options import warn


def unique_names(names: Iterable[str]) -> list[str]:
    """The names, with a count added to each repeat: ``w``, ``w#2``."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return unique


class Problem:
    """A loss with its parameters, inputs, monitors and the model's own updates.

    `monitors` and `valid_monitors` start with ``'loss'``. `state` lists what the model updates
    by itself, such as running statistics, and `generators` its random states.
    """

    def __init__(
        self,
        loss: Variable,
        params: Any = None,
        inputs: Any = None,
        updates: Any = (),
        monitors: Any = (),
        monitor_gradients: bool = False,
        valid_loss: Variable = None,
        valid_monitors: Any = None,
    ) -> None:
        _check_loss("loss", loss)
        self.library = library = graph.library_of(loss)
        monitors = self._scalars("monitors", monitors)
        if valid_loss is not None:
            _check_loss("valid_loss", valid_loss)
        measured = {"loss": loss, **monitors}
        if valid_monitors is not None:
            monitors = self._scalars("valid_monitors", valid_monitors)
        validated = {"loss": loss if valid_loss is None else valid_loss, **monitors}
        self.declared_updates = self._updates(updates, loss)
        roots = [*measured.values(), *validated.values(), *self.declared_updates.values()]
        graph.library_of(*roots)
        updates = {**library.implicit_updates(roots), **self.declared_updates}

        roots = [*measured.values(), *validated.values(), *updates.values()]
        inputs = None if inputs is None else _variables("inputs", inputs, loss)
        stand_ins = {v: _stand_in(v) for v in inputs or () if v.owner}
        roots = graph.rebuild(roots, dict(stand_ins))
        stable = iter(library.stabilize_softmax(roots))
        self.monitors = {name: next(stable) for name in measured}
        self.valid_monitors = {name: next(stable) for name in validated}
        self.updates = {variable: next(stable) for variable in updates}
        self.loss = self.monitors["loss"]
        self.generators = [v for v in updates if library.is_generator(v)]
        self.state = [v for v in updates if not library.is_generator(v)]

        needed = find_inputs_and_params(roots)[0]
        self.inputs = needed if inputs is None else [stand_ins.get(v, v) for v in inputs]
        _check_inputs(self.inputs, needed)
        self.params = self._params(params)
        names = (p.name or f"unnamed{i}" for i, p in enumerate(self.params))
        self.names = dict(zip(self.params, unique_names(names)))
        self.gradient_monitors = {
            f"grad({self.names[p]})": (self.gradients[p] ** 2).sum()
            for p in (self.params if monitor_gradients else ())
        }
        for name in self.gradient_monitors.keys() & {*measured, *validated}:
            raise ValueError(f"monitors: monitor_gradients takes the name {name!r}; choose another")
        for leaf in graph.leaves([self.loss]):
            if library.is_generator(leaf) and graph.is_shared(leaf) and leaf not in updates:
                warn(f"the draws from {leaf} repeat at every step; return its next state from scan")

    def _scalars(self, argument: str, monitors: Any) -> dict[str, Variable]:
        scalars: dict[str, Variable] = {}
        for name, expression in _pairs(argument, monitors, "(name, expression)"):
            if name == "loss" or name in scalars:
                raise ValueError(f"{argument}: the name {name!r} is taken; give each its own")
            if not graph.is_variable(expression):
                raise TypeError(
                    f"{argument}: {name!r} is a {type(expression).__name__}; "
                    "give a symbolic expression"
                )
            scalars[name] = expression.mean() if expression.ndim else expression
        return scalars

    def _updates(self, updates: Any, loss: Variable) -> dict[Variable, Variable]:
        found: dict[Variable, Any] = {}
        for variable, value in _pairs("updates", updates, "(shared variable, new value)"):
            if not graph.is_shared(variable):
                raise TypeError(f"updates: {variable} can't be updated; use a shared variable")
            if found.setdefault(variable, value) is not value:
                raise ValueError(f"updates: {variable} is updated twice; keep one")
        graph.library_of(loss, *found, *filter(graph.is_variable, found.values()))
        return {v: self.fitted("updates", new, v) for v, new in found.items()}

    def fitted(self, argument: str, value: Any, variable: Variable) -> Variable:
        """A user's new `value` for `variable`, in that variable's type."""
        if not self.library.is_dense(variable):
            return value
        if value is None:
            raise TypeError(f"{argument}: the new value of {variable} is None; give an expression")
        value = self.library.tensor.as_tensor_variable(value)
        if value.ndim != variable.ndim:
            raise ValueError(
                f"{argument}: {variable} has {variable.ndim} axes but its new value has "
                f"{value.ndim}; give it the same shape"
            )
        return self.library.conform(value, variable)

    def _params(self, given: Any) -> list[Variable]:
        if given is None:
            params = [p for p in find_inputs_and_params(self.loss)[1] if p not in self.updates]
        else:
            params = _variables("params", given, self.loss)
            if not params:
                raise ValueError(
                    "params is empty; list what to train, or leave it out to train all"
                )
        for param in params:
            if not (graph.is_shared(param) and find_inputs_and_params(param)[1]):
                raise TypeError(f"params: {param} can't be trained; use a shared array of floats")
            if param in self.updates:
                raise ValueError(f"{param} is in both params and updates; take it out of one")
        found: list[Any] = self.library.gradients(self.loss, params) if params else []
        self.gradients = {}
        for param, gradient in zip(params, found):
            if self.library.is_undefined(gradient):
                if given is None and not param.ndim:
                    continue  # a setting, such as a dropout rate
                raise ValueError(
                    f"the loss has no gradient for {param} ({gradient.type.why_null.strip()}); "
                    "list in params only what can be trained"
                )
            if gradient is not None:
                self.gradients[param] = self.library.conform(gradient, param)
        unused = [str(param) for param in params if param not in self.gradients]
        if unused and given is not None:
            raise ValueError(f"params: the loss doesn't use {', '.join(unused)}; leave it out")
        if not self.gradients:
            raise ValueError("loss has no parameter; it must depend on a shared array of floats")
        return list(self.gradients)


def _check_loss(argument: str, loss: Any) -> None:
    if not graph.is_variable(loss):
        raise TypeError(
            f"{argument} is a {type(loss).__name__}; give a Theano or PyTensor expression"
        )
    if loss.ndim:
        raise ValueError(
            f"{argument} must be a scalar but has {loss.ndim} axes; take its .mean() or .sum()"
        )


def _check_inputs(inputs: list[Variable], needed: list[Variable]) -> None:
    for variable in filter(graph.is_shared, inputs):
        raise TypeError(f"inputs: {variable} is shared, so it has its data; leave it out")
    missing = [str(variable) for variable in needed if variable not in inputs]
    if missing:
        raise ValueError(f"inputs lacks {', '.join(missing)}, which the model needs; add it")


def _stand_in(computed: Variable) -> Variable:
    """A placeholder for a computed variable that the user gives data for."""
    placeholder = computed.type(computed.name)
    placeholder.tag.stands_for = computed
    return placeholder


def _pairs(argument: str, given: Any, form: str) -> list[tuple[Any, Any]]:
    pairs = list(given.items() if isinstance(given, Mapping) else given or ())
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"{argument} must be a dict or hold {form} pairs")
    return pairs


def _variables(argument: str, given: Any, loss: Variable) -> list[Variable]:
    given = given.values() if isinstance(given, Mapping) else given
    variables = [given] if graph.is_variable(given) else list(given)
    for variable in variables:
        if not graph.is_variable(variable):
            raise TypeError(
                f"{argument} holds a {type(variable).__name__}; list symbolic variables"
            )
    graph.library_of(loss, *variables)
    return list(dict.fromkeys(variables))
