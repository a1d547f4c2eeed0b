"""Means over batches that equal the value on all rows at once.

Batches are weighted by their rows, which is right for a plain mean. A term such as
``sum(mask * e) / sum(mask)`` is taken apart, so that its two sums are averaged and then divided.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .. import graph
from ..analysis.rows import Role, Rows
from ..graph import Variable

_LINEAR_IN_FIRST = ("Neg", "Cast", "DimShuffle", "Sum", "Reshape", "TrueDiv", "Subtensor")
_GUARDS = ("Add", "Maximum", "Clip", "Switch", "Cast", "DimShuffle")


class Term(NamedTuple):
    """Part of a scalar. Both halves of a ratio are totals over the batch."""

    numerator: Variable
    denominator: Variable | None = None


def split(expression: Variable, rows: Rows) -> tuple[Variable, list[Term]]:
    """`expression`, made 0 and not NaN where a mask hides a whole batch; and its terms, if it has
    a ratio whose denominator differs between batches in more than the number of rows."""
    library = graph.library_of(expression)
    #: A variable's additive parts, each without the denominators that are its key.
    parts: dict[Variable, dict[tuple[Variable, ...], Variable]] = {}
    guarded = {}
    for node in graph.nodes([expression]):
        name, output = library.operation(node), node.outputs[0]
        split_inputs = [x for x in node.inputs if x in parts]
        weight = _weight(node, rows) if name == "TrueDiv" else None
        if weight is not None:
            top, bottom = node.inputs
            exact = _unwrapped(bottom) is weight
            scale = None if exact else weight / bottom
            parts[output] = {
                (*key, weight): library.conform(part if exact else part * scale, output)
                for key, part in parts.get(top, {(): top}).items()
            }
            if exact and rows.use(weight).role is Role.TOTAL:
                guarded[output] = bottom
        elif name in ("Add", "Sub") and split_inputs:
            each = [parts.get(x, {(): x}) for x in node.inputs]
            parts[output] = {
                key: node.op(*(own.get(key, x.zeros_like()) for own, x in zip(each, node.inputs)))
                for key in dict.fromkeys(key for own in each for key in own)
            }
        elif len(split_inputs) == 1 and (
            name in ("Mul", "Dot") or (name in _LINEAR_IN_FIRST and node.inputs[0] in parts)
        ):
            parts[output] = {
                key: node.op(*(part if x in parts else x for x in node.inputs))
                for key, part in parts[split_inputs[0]].items()
            }
    if expression not in parts:
        return expression, []
    terms = [_as_totals(part, key, rows) for key, part in parts[expression].items()]
    return _without_empty_quotients(expression, set(guarded.values())), terms


def _weight(node: Any, rows: Rows) -> Variable | None:
    """What to weight the quotient of `node` by, if not by rows."""
    top, bottom = node.inputs
    if not all(getattr(bottom.type, "broadcastable", [False])):
        return None
    weight, library = _unwrapped(bottom), graph.library_of(bottom)
    if rows.use(weight).role is Role.NONE:
        return (
            weight if rows.varies_in_length(weight) and rows.use(top).role is Role.TOTAL else None
        )
    # Look past what only keeps it from zero, as in sum(mask) + 1e-8.
    while weight.owner and library.operation(weight.owner) in _GUARDS:
        inputs = weight.owner.inputs[library.operation(weight.owner) == "Switch" :]
        counts = [x for x in inputs if rows.use(x).role is not Role.NONE]
        if len(counts) != 1 or counts[0].ndim:
            break
        weight = counts[0]
    use = rows.use(weight)
    plain = use.role is Role.TOTAL and use.degree is not None and not (use.coupled or use.divided)
    return weight if plain and not rows.is_trained(weight) and not weight.ndim else None


def _unwrapped(x: Variable) -> Variable:
    while x.owner and graph.library_of(x).operation(x.owner) in ("DimShuffle", "Cast"):
        x = x.owner.inputs[0]
    return x


def _as_totals(numerator: Variable, weights: Sequence[Variable], rows: Rows) -> Term:
    if not weights or rows.place is None:
        return Term(numerator)
    power = 1 - sum(rows.use(weight).degree or 0 for weight in weights)
    halves = numerator, reduce(mul, [weight.astype("float64") for weight in weights])
    count = rows.place[0].shape[rows.place[1]].astype(numerator.dtype)
    return Term(*(half * count**power if power else half for half in halves))


def _without_empty_quotients(expression: Variable, denominators: set[Variable]) -> Variable:
    library = graph.library_of(expression)
    nonzero = {x: library.conform(x + library.tensor.eq(x, 0), x) for x in denominators}
    quotients = [
        node
        for node in graph.nodes([expression])
        if library.operation(node) == "TrueDiv" and node.inputs[1] in nonzero
    ]
    copies: dict[Variable, Variable] = {}
    for node in quotients:
        top, bottom = graph.rebuild([node.inputs[0], nonzero[node.inputs[1]]], copies)
        copies[node.outputs[0]] = node.op(top, bottom)
    return graph.rebuild([expression], copies)[0]


def per_row(total: Variable, count: Variable) -> Variable:
    """A total as the mean that gives it back when it is weighted by `count` rows."""
    return total / count.astype(total.dtype if "float" in total.dtype else "float64")


def added_up(terms: Sequence[tuple[Any, Any]], quotient: Callable[[Any, Any], Any]) -> Any:
    """The sum of terms whose halves have been averaged. A denominator of None stands for 1."""
    values = [top if bottom is None else quotient(top, bottom) for top, bottom in terms]
    return sum(values[1:], values[0])


def numeric_quotient(top: Any, bottom: float) -> Any:
    with np.errstate(all="ignore"):
        return top / bottom if bottom else np.where(top == 0, 0, top * np.inf)[()]


class Report:
    """Named scalars, as the columns that a step gives for each batch.

    There is one column for each, and after those the halves of any terms.
    """

    def __init__(self, values: Mapping[str, Variable], terms: Mapping[str, Sequence[Term]]) -> None:
        self.values, self.names = dict(values), list(values)
        self.terms = {name: own for name, own in terms.items() if own}

    def columns(self, count: Variable) -> list[Variable]:
        """`count` is the number of rows in the batch."""
        columns = list(self.values.values())
        for top, bottom in (term for terms in self.terms.values() for term in terms):
            columns += [top] if bottom is None else [per_row(top, count), per_row(bottom, count)]
        return columns

    def read(self, means: list[float]) -> list[float]:
        """The scalars, from the means of the columns."""
        values = means[: len(self.names)]
        for name, halves in self.halves(means).items() if self.terms else ():
            values[self.names.index(name)] = float(added_up(halves, numeric_quotient))
        return values

    def halves(self, means: list[float]) -> dict[str, list[tuple[float, float | None]]]:
        rest = iter(means[len(self.names) :])
        return {
            name: [(next(rest), None if bottom is None else next(rest)) for _, bottom in terms]
            for name, terms in self.terms.items()
        }
