"""The user's model, checked and put in one form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .. import clients, graph
from ..analysis import Rows, only_in_float_arithmetic, reached_by_gradient
from ..data.binding import BatchShapes, RowPlace
from ..graph import Variable
from ..util import find_inputs_and_params
from .arguments import (
    Updates,
    check_inputs,
    check_loss,
    checked_updates,
    fitted,
    scalars,
    stand_in_for,
    variables_in,
)
from .ratios import Report, Term, split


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

    Attributes:
        training, validation: What each reports. The loss comes first.
        state: What the model updates by itself, such as running statistics.
        generators: Its random states.
        fixed: Its other arrays of floats, such as layers that were left out of `params`.
        names: A name of its own for each parameter, state and fixed array.
        written_loss: The loss as the user wrote it. `loss` is its stable form.
        rows: How the loss uses the rows of the data.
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
        residuals: Any = None,
        equalities: Any = None,
        inequalities: Any = None,
    ) -> None:
        check_loss("loss", loss)
        self.library = library = graph.library_of(loss)
        trained = {"loss": loss, **scalars("monitors", monitors)}
        validated = dict(trained)
        if valid_monitors is not None:
            validated = {"loss": loss, **scalars("valid_monitors", valid_monitors)}
        if valid_loss is not None:
            check_loss("valid_loss", valid_loss)
            validated["loss"] = valid_loss
        self.declared_updates = declared = checked_updates(updates, [loss])
        graph.library_of(*trained.values(), *validated.values(), *declared.values())

        inputs = None if inputs is None else variables_in("inputs", inputs, loss)
        self.stand_ins = {v: stand_in_for(v) for v in inputs or () if v.owner}
        copies = dict(self.stand_ins)
        trained, validated, declared = (_rebuilt(x, copies) for x in (trained, validated, declared))
        as_given = [*trained.values(), *declared.values()]
        for_training, layers_own = clients.for_training(as_given, declared)
        layers_own = {v: fitted("updates", new, v) for v, new in layers_own.items()}
        trained = dict(zip(trained, for_training))
        declared = {**layers_own, **dict(zip(declared, for_training[len(trained) :]))}
        stated = {"loss": valid_loss is not None}
        implied = [name for name in validated if not stated.get(name, valid_monitors is not None)]
        validated.update(zip(implied, clients.for_prediction([validated[k] for k in implied])))
        #: Whether validation measures anything other than what training does.
        self.has_twin = list(validated.items()) != list(trained.items())

        extra = {"residuals": residuals, "equalities": equalities, "inequalities": inequalities}
        self.residuals, self.equalities, self.inequalities = (
            graph.rebuild(variables_in(name, [] if given is None else given, loss), copies)
            for name, given in extra.items()
        )
        #: The compiled programs that solvers keep for the next fit.
        self.programs: dict[Any, Any] = {}

        roots = [*trained.values(), *validated.values(), *declared.values(), *self.residuals]
        written = {**library.implicit_updates(roots), **declared}
        conditions = [*self.equalities, *self.inequalities]
        needed, floats = find_inputs_and_params([*roots, *written.values(), *conditions])
        self.inputs = needed if inputs is None else [self.stand_ins.get(v, v) for v in inputs]
        check_inputs(self.inputs, needed)
        self.params_given = params is not None
        self._written, self.written_loss, self._raw_updates = written, trained["loss"], declared
        self._validated = list(validated.values())
        self._rows: dict[tuple, Rows] = {}
        self._answers: dict[tuple, Any] = {}
        self.params = self._candidates(params)

        rows = self.rows
        training, validation = (
            {k: split(x, rows) for k, x in d.items()} for d in (trained, validated)
        )
        self._stabilize(training, validation, declared)
        self.generators = [v for v in self.updates if library.is_generator(v)]
        self.named_generators = {f"generator{i}": v for i, v in enumerate(self.generators)}
        self.state = [v for v in self.updates if not library.is_generator(v)]
        self.gradients = self._gradients()
        self.params = list(self.gradients)
        known = {*self.params, *self.updates}
        self.fixed = [v for v in floats if v not in known and not clients.is_data(v)]
        self.names = self._names()
        self.gradient_monitors: list[str] = []
        if monitor_gradients:
            self._add_gradient_monitors()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rows": {}, "_answers": {}, "programs": {}}

    @property
    def rows(self) -> Rows:
        return self.rows_for(None)

    def rows_for(self, shapes: BatchShapes | None, expression: Variable = None) -> Rows:
        """How the loss, or another `expression`, uses the rows of batches of these shapes."""
        key = (shapes, expression, *(p.get_value(borrow=True).shape for p in self.params if shapes))
        if key not in self._rows:
            root = self.written_loss if expression is None else expression
            given = shapes and dict(zip(self.inputs, shapes))
            self._rows[key] = Rows(
                root, self.inputs, set(self.params), self._raw_updates, given or None
            )
        return self._rows[key]

    def ask(self, question: Callable[[Variable, Any], Any], params: Collection[Variable]) -> Any:
        """What an analysis says of the loss as a function of `params`."""
        key = (question, *params)
        if key not in self._answers:
            self._answers[key] = question(self.written_loss, params)
        return self._answers[key]

    def reports_means(self, shapes: BatchShapes | None) -> bool:
        """Whether validation gives the same however the rows are cut into batches."""
        means = (self.rows_for(shapes, x).is_mean for x in self._validated)
        return not self.gradient_monitors and all(means)

    def find_rows(self, axis: Any) -> RowPlace | None:
        return self.rows.place_near(axis)

    def row_count(self, place: RowPlace | None) -> Variable:
        return place[0].shape[place[1]] if place else self.library.constant(1, "int64")

    def is_random(self, expression: Variable) -> bool:
        """Whether it makes draws that differ from one step to the next."""
        return any(
            self.library.is_generator(v) and self.updates.get(v, v) is not v
            for v in graph.leaves([expression])
        )

    @cached_property
    def settings(self) -> list[Variable]:
        """The state that shapes the objective, and isn't something learnt: an annealed weight, say.

        Both losses read it, and it is one number or changes with time alone.
        """
        if not self.state:
            return []
        trained, validated = (set(graph.leaves([r.values["loss"]])) for r in self._reports)
        read = [v for v in self.state if v in trained and v in validated]
        return [v for v in read if not (v.ndim and self._is_learnt(v))]

    @cached_property
    def validation_reads(self) -> list[Variable]:
        """The shared arrays that validation reads."""
        read = graph.leaves(self.validation.values.values())
        return [v for v in read if graph.is_shared(v) and not self.library.is_generator(v)]

    @cached_property
    def statistics(self) -> list[Variable]:
        """The state that validation reads, and that describes particular values of the weights."""
        read = set(self.validation_reads) - set(self.settings)
        return [
            v
            for v in self.state
            if v in read and not set(self.params).isdisjoint(graph.leaves([self.updates[v]]))
        ]

    def _is_learnt(self, variable: Variable) -> bool:
        sources, pending = {variable}, [variable]
        while pending:
            new = set(graph.leaves([self.updates[v] for v in pending])) - sources
            sources |= new
            pending = [v for v in new if v in self.updates]
        return not sources.isdisjoint([*self.params, *self.inputs])

    @cached_property
    def gradient_terms(self) -> list[tuple[Updates, Variable | None]]:
        """For each term of a loss with ratios, its numerator's gradients and its denominator."""
        terms = []
        for top, bottom in self.training.terms.get("loss", ()):
            found = zip(self.params, self.library.gradients(top, self.params))
            gradients = {p: p.zeros_like() if g is None else g for p, g in found}
            terms.append(({p: self.library.conform(g, p) for p, g in gradients.items()}, bottom))
        return terms

    def complaint_about_integers(self, data: Iterable[Variable] = ()) -> str | None:
        """Names any shared value that looks like a parameter, and whose dtype keeps it still."""
        found = [v for v in self._integers_as_floats if v not in set(data)]
        if not found:
            return None
        listed = ", ".join(f"{v} ({v.dtype})" for v in found)
        return (
            f"{listed} can't be trained, because only floats can; to train it, start it as a "
            "float, as in shared(1.0); to hold it fixed, list what to train in params="
        )

    @cached_property
    def _integers_as_floats(self) -> list[Variable]:
        candidates = [
            v
            for v in ([] if self.params_given else graph.leaves([self.written_loss]))
            if graph.is_shared(v) and self.library.is_dense(v) and v not in self._written
            if v.dtype.startswith(("int", "uint", "complex")) and not clients.is_data(v)
        ]
        return only_in_float_arithmetic(self.written_loss, candidates)

    def _stabilize(self, training: dict, validation: dict, declared: Updates) -> None:
        """Put everything in its numerically stable form, together, so that parts stay shared."""
        pairs = [*training.values(), *validation.values()]
        halves = [half for _, terms in pairs for term in terms for half in term if half is not None]
        roots = list(dict.fromkeys([*(x for x, _ in pairs), *halves, *declared.values()]))
        stable = {None: None, **dict(zip(roots, self.library.stabilize(roots)))}
        self._reports = self.training, self.validation = [
            Report(
                {name: stable[x] for name, (x, _) in own.items()},
                {
                    k: [Term(*map(stable.get, term)) for term in terms]
                    for k, (_, terms) in own.items()
                },
            )
            for own in (training, validation)
        ]
        self.loss = self.training.values["loss"]
        declared = {v: stable[new] for v, new in declared.items()}
        roots = [*self.training.values.values(), *self.validation.values.values()]
        self.updates = {**self.library.implicit_updates([*roots, *declared.values()]), **declared}

    def _names(self) -> dict[Variable, str]:
        """Variables of one name are numbered in the order in which the model made them."""
        weights = graph.by_creation([*self.params, *self.fixed])
        state = graph.by_creation(self.state)
        names = [v.name or f"unnamed{i}" for i, v in enumerate(weights)]
        return dict(
            zip([*weights, *state], unique_names(names + [v.name or "state" for v in state]))
        )

    def _add_gradient_monitors(self) -> None:
        for i, param in enumerate(self.params):
            name = f"grad({self.names[param] if param.name else f'unnamed{i}'})"
            size = (self.gradients[param] ** 2).sum()
            self.gradient_monitors.append(name)
            for report in self._reports:
                if name in report.values:
                    raise ValueError(
                        f"monitors: monitor_gradients takes the name {name!r}; choose another"
                    )
                report.values[name] = size
                report.names.append(name)

    def _candidates(self, given: Any) -> list[Variable]:
        loss = self.written_loss
        if given is None:
            roots = [loss, *self.equalities, *self.inequalities]
            reached = set().union(*map(reached_by_gradient, roots))
            return [
                p
                for p in find_inputs_and_params(roots)[1]
                if p in reached and p not in self._written
                if not (clients.is_data(p) or clients.is_untrainable(p))
            ]
        params = variables_in("params", given, loss)
        if not params:
            raise ValueError("params is empty; list what to train, or leave it out to train all")
        for param in params:
            if not (graph.is_shared(param) and find_inputs_and_params(param)[1]):
                raise TypeError(f"params: {param} can't be trained; use a shared array of floats")
            if clients.is_data(param):
                raise ValueError(
                    f"params: {param} is a pm.Data, which is never trained; leave it out"
                )
            if param in self._written:
                raise ValueError(f"{param} is in both params and updates; take it out of one")
        return params

    def _gradients(self) -> Updates:
        library, gradients = self.library, {}
        in_conditions = graph.leaves([*self.equalities, *self.inequalities])
        found: list[Any] = library.gradients(self.loss, self.params) if self.params else []
        for param, gradient in zip(self.params, found):
            if library.is_undefined(gradient):
                if not (self.params_given or param.ndim):
                    continue  # a setting, such as a dropout rate
                raise ValueError(
                    f"the loss has no gradient for {param} ({gradient.type.why_null.strip()}); "
                    "list in params only what can be trained"
                )
            if gradient is not None:
                gradients[param] = library.conform(gradient, param)
            elif param in in_conditions:
                gradients[param] = param.zeros_like()
        unused = [str(param) for param in self.params if param not in gradients]
        if unused and self.params_given:
            raise ValueError(f"params: the loss doesn't use {', '.join(unused)}; leave it out")
        if not gradients:
            cure = self.complaint_about_integers() or "it must depend on a shared array of floats"
            raise ValueError(f"loss has no parameter; {cure}")
        return gradients


class _Latest:
    """The last problem that was made of a loss. It lives on the loss, and so no longer than that,
    and is left behind when the loss is copied."""

    def __init__(self, key: Any = None, problem: Problem | None = None) -> None:
        self.key, self.problem = key, problem

    def __reduce__(self) -> tuple:
        return _Latest, ()


def problem_for(loss: Variable, *arguments: Any) -> Problem:
    """``Problem(loss, *arguments)``. Asking again for the same one reuses all the work on it."""
    check_loss("loss", loss)
    arguments = tuple(list(x) if isinstance(x, Iterator) else x for x in arguments)
    key, latest = _identities([loss, arguments]), getattr(loss.tag, "downhill", _Latest())
    same = latest.key and len(key) == len(latest.key) and all(map(_is_same, key, latest.key))
    if not same:
        latest = loss.tag.downhill = _Latest(key, Problem(loss, *arguments))
    assert latest.problem is not None
    return latest.problem


def _identities(given: Any) -> list[Any]:
    """All that is in nested arguments, in order, with the length of each collection."""
    items = list(given.items()) if isinstance(given, Mapping) else given
    if isinstance(items, (str, np.ndarray)) or not isinstance(items, Collection):
        return [object() if isinstance(items, np.ndarray) else items]
    return [len(items), *(x for item in items for x in _identities(item))]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or type(a) is type(b) and isinstance(a, (str, int, float)) and a == b


def _rebuilt(expressions: Mapping[Any, Variable], copies: Updates) -> dict[Any, Variable]:
    return dict(zip(expressions, graph.rebuild(list(expressions.values()), copies)))
