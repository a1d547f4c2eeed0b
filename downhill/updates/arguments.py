"""Checks of the symbolic arguments that users give, in all the forms that they may take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import graph
from ..graph import Variable

Updates = dict[Variable, Variable]


def checked_updates(updates: Any, others: list[Variable]) -> Updates:
    found: dict[Variable, Any] = {}
    for variable, value in _pairs("updates", updates, "(shared variable, new value)"):
        if not graph.is_shared(variable):
            raise TypeError(f"updates: {variable} can't be updated; use a shared variable")
        if found.setdefault(variable, value) is not value:
            raise ValueError(f"updates: {variable} is updated twice; keep one")
    graph.library_of(*others, *found, *filter(graph.is_variable, found.values()))
    return {v: fitted("updates", new, v) for v, new in found.items()}


def fitted(argument: str, value: Any, variable: Variable) -> Variable:
    """A user's new `value` for `variable`, in that variable's type."""
    library = graph.library_of(variable)
    if not library.is_dense(variable):
        return value
    if value is None:
        raise TypeError(f"{argument}: the new value of {variable} is None; give an expression")
    value = library.tensor.as_tensor_variable(value)
    if value.ndim != variable.ndim:
        raise ValueError(
            f"{argument}: {variable} has {variable.ndim} axes but its new value has "
            f"{value.ndim}; give it the same shape"
        )
    return library.conform(value, variable)


def check_loss(argument: str, loss: Any) -> None:
    if not graph.is_variable(loss):
        raise TypeError(
            f"{argument} is a {type(loss).__name__}; give a Theano or PyTensor expression"
        )
    if loss.ndim:
        raise ValueError(
            f"{argument} must be a scalar but has {loss.ndim} axes; take its .mean() or .sum()"
        )


def check_inputs(inputs: list[Variable], needed: list[Variable]) -> None:
    for variable in filter(graph.is_shared, inputs):
        raise TypeError(f"inputs: {variable} is shared, so it has its data; leave it out")
    missing = [str(variable) for variable in needed if variable not in inputs]
    if missing:
        raise ValueError(f"inputs lacks {', '.join(missing)}, which the model needs; add it")


def stand_in_for(computed: Variable) -> Variable:
    """A placeholder for a computed variable that the user gives data for."""
    placeholder = computed.type(computed.name)
    placeholder.tag.stands_for = computed
    return placeholder


def _pairs(argument: str, given: Any, form: str) -> list[tuple[Any, Any]]:
    pairs = list(given.items() if isinstance(given, Mapping) else given or ())
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"{argument} must be a dict or hold {form} pairs")
    return pairs


def variables_in(argument: str, given: Any, loss: Variable) -> list[Variable]:
    given = given.values() if isinstance(given, Mapping) else given
    variables = [given] if graph.is_variable(given) else list(given)
    for variable in variables:
        if not graph.is_variable(variable):
            raise TypeError(
                f"{argument} holds a {type(variable).__name__}; list symbolic variables"
            )
    graph.library_of(loss, *variables)
    return list(dict.fromkeys(variables))


def scalars(argument: str, monitors: Any) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for name, expression in _pairs(argument, monitors, "(name, expression)"):
        if name == "loss" or name in found:
            raise ValueError(f"{argument}: the name {name!r} is taken; give each its own")
        if not graph.is_variable(expression):
            raise TypeError(
                f"{argument}: {name!r} is a {type(expression).__name__}; give a symbolic expression"
            )
        found[name] = expression.mean() if expression.ndim else expression
    return found
