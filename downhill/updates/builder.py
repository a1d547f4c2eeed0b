"""The stages of a step that every rule shares.

gradient -> accumulate -> clip -> (rule) -> momentum -> decay -> constraints -> average
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from .. import graph
from ..data.binding import RowPlace
from ..data.feeds import Workload
from ..graph import Variable
from .arguments import Updates, fitted
from .hyper import Hyper
from .options import Check
from .problem import unique_names
from .ratios import added_up, per_row
from .restrictions import Restrictions

#: An option's name, and the group that has this value of it.
Hypers = dict[tuple[str, "int | None"], Hyper]


def shapes_of(variables: Iterable[Variable]) -> dict[Variable, tuple[int, ...]]:
    return {variable: variable.get_value(borrow=True).shape for variable in variables}


class Stages(NamedTuple):
    """One parameter's symbolic settings. None turns a stage off."""

    momentum: Variable
    nesterov: bool
    max_elem: Variable
    max_norm: Variable
    lazy: bool


class Batching(NamedTuple):
    """Where a batch's rows are counted, and whether other processes add their batches to it."""

    rows: RowPlace | None = None
    shared: bool = False


class StepBuilder:
    """Builds the graph of one step, and keeps the variables that it made on the way.

    It takes over the hyperparameters and the state of an `earlier` one, wherever they still fit.
    """

    def __init__(
        self,
        restrictions: Restrictions,
        batching: Batching,
        workload: Workload,
        earlier: StepBuilder | None = None,
    ) -> None:
        self.problem = restrictions.problem
        self.restrictions, self.batching, self.workload = restrictions, batching, workload
        self.library = self.problem.library
        self.params = restrictions.trained
        self.dtype = str(np.result_type(*{param.dtype for param in self.params}))
        self.shapes = shapes_of(self.params)

        self.hypers: Hypers = {}
        self.states: dict[str, Variable] = {}
        self.old_hypers: Hypers = earlier.hypers if earlier else {}
        self._old_states: dict[str, Variable] = earlier.states if earlier else {}
        self.stages: dict[Variable, Stages] = {}
        self.accumulate = 1
        self.skip_nonfinite = False

        #: What the rule takes from the batch, with shapes. The rest of the step needs no data.
        self.estimates: dict[Variable, tuple[int, ...]] = {}
        #: Maps the loss's graph to its copy at the point where the gradient is taken.
        self.point: Updates = {}
        #: The gradients that the rule is given.
        self.gradients: Updates = {}
        #: Maps a gradient that the constraints have narrowed to the whole one.
        self.unconstrained: Updates = {}
        self.averages: Updates = {}
        #: Whether the batch counts, if steps that aren't finite are skipped.
        self.finite: Variable = None
        #: Maps a variable that the step updates to the parameter whose state it is.
        self.owners: Updates = {}
        #: The finished step, and the part of it that is made when enough batches are in.
        self.updates: Updates = {}
        self._on_completion: Updates = {}
        self._sums: Updates = {}
        self._clips = False

    @property
    def tensor(self) -> Any:
        return self.library.tensor

    def hyper(self, name: str, value: Any, group: int | None, check: Check | None) -> Variable:
        """An option as a symbol. Groups share it unless they have a value of their own."""
        key = (name, group)
        hyper = self.hypers.get(key) or self.old_hypers.get(key)
        if not (hyper and hyper.takes(value)):
            hyper = Hyper(self.library, name, value, self.dtype, self.step, check)
        elif hyper.gain is not None and "step" in self._old_states:
            self.step()  # which its schedule reads
        self.hypers[key] = hyper
        return hyper.symbol

    def state(self, name: str, value: Any, like: Variable = None) -> Variable:
        """The state variable of this name, created from `value` and `like` on first use."""
        if name not in self.states:
            shape = np.shape(value if like is None else like.get_value(borrow=True))
            variable = self._old_states.get(name)
            if variable is None or variable.get_value(borrow=True).shape != shape:
                value = value if like is None else np.full(shape, value, like.dtype)
                variable = self.library.shared(value, name, like)
            self.states[name] = variable
        return self.states[name]

    def param_state(self, param: Variable, suffix: str, init: Any = 0) -> Variable:
        return self.state(f"{self.problem.names[param]}_{suffix}", init, param)

    def step(self) -> Variable:
        """The number of updates made so far."""
        return self.state("step", np.int64(0))

    def look_ahead(self, param: Variable, point: Variable) -> None:
        """Take gradients and monitors at `point`, moved on by the momentum under Nesterov."""
        stages = self.stages[param]
        if stages.nesterov and stages.momentum is not None:
            point = point + stages.momentum * self.param_state(param, "velocity")
        if point is not param:
            self.point[param] = self.library.conform(self.restrictions.bound(param, point), param)

    def at_point(self, expressions: Mapping[Any, Variable]) -> dict[Any, Variable]:
        return dict(zip(expressions, graph.rebuild(list(expressions.values()), self.point)))

    def estimate(self, name: str, linear: Callable[[Updates], Updates]) -> Updates:
        """A `linear` function of the batch's gradients, averaged over all of a step's batches."""
        problem = self.problem
        if not (
            problem.training.terms.get("loss") and (self.accumulate > 1 or self.batching.shared)
        ):
            return self._averaged(name, linear({p: problem.gradients[p] for p in self.params}))
        terms = []
        for i, (gradients, weight) in enumerate(problem.gradient_terms):
            values = linear({param: gradients[param] for param in self.params})
            if weight is not None:
                values = {p: per_row(x, self.row_count) for p, x in values.items()}
                values[None] = per_row(weight, self.row_count)
            terms.append(self._averaged(f"{name}{i}", values))

        def quotient(top: Variable, bottom: Variable) -> Variable:
            return top / (bottom + self.tensor.eq(bottom, 0)).astype(top.dtype)

        return {p: added_up([(t[p], t.get(None)) for t in terms], quotient) for p in self.params}

    def _averaged(self, name: str, expressions: Updates) -> Updates:
        """The keys are parameters, or None for a scalar."""
        values = self.at_point(expressions)
        self.estimates.update({x: self.shapes.get(param, ()) for param, x in values.items()})
        if self.accumulate == 1:
            return values
        seen = self.state("accumulated_rows", np.int64(0))
        self._sums[seen] = seen + self.row_count
        for param, value in values.items():
            if param is None:
                total = self.state(f"accumulated_{name}_weight", np.float64(0))
            else:
                total = self.param_state(param, f"accumulated_{name}")
            self._sums[total] = total + self.tensor.cast(self.row_count, total.dtype) * value
            values[param] = self._sums[total] / self.tensor.cast(self._sums[seen], total.dtype)
        return values

    def take_gradients(self, max_global_norm: Variable) -> None:
        restrictions = self.restrictions
        raw = self.estimate("gradient", self._finite_at_bounds)
        self.gradients = whole = self._clipped(raw, max_global_norm)
        narrowed = {
            p: restrictions.allowed_part(p, p, raw[p]) for p in raw if p in restrictions.constraints
        }
        if narrowed:
            self.gradients = self._clipped({**raw, **narrowed}, max_global_norm)
            self.unconstrained = {self.gradients[param]: whole[param] for param in raw}

    def norm(self, x: Variable) -> Variable:
        """The Euclidean norm. If it overflows it is NaN, which stops a run: inf would freeze it."""
        size = self.tensor.sqrt((x * x).sum())
        return self._nan_unless(size < np.finfo(size.dtype).max, size)

    def move(self, param: Variable, amount: Variable) -> Updates:
        """Subtract `amount` from `param`, through the momentum if there is any."""
        momentum = self.stages[param].momentum
        if momentum is None:
            return {param: param - amount}
        velocity = self.param_state(param, "velocity")
        new_velocity = self.library.conform(momentum * velocity - amount, param)
        self.owners[velocity] = param
        return {velocity: new_velocity, param: param + new_velocity}

    def finish(self, updates: Updates, average: Variable) -> None:
        """Apply constraints and averaging, and decide what a step leaves as it was."""
        library = self.library
        generators = {v: new for v, new in updates.items() if library.is_generator(v)}
        updates = {
            variable: fitted("get_updates", new, variable)
            for variable, new in updates.items()
            if variable not in generators and variable not in self.restrictions.frozen
        }
        for param in filter(updates.__contains__, self.params):
            updates[param] = self.restrictions.project(param, updates[param])
        self._spare_unused_rows(updates)
        if average is not None:
            self._average(updates, average)
        if "step" in self.states:
            updates[self.step()] = self.step() + 1
        if self.accumulate > 1:
            self._wait_for_all_batches(updates)
        if self.skip_nonfinite:
            self.finite = self._all_finite(list(self.estimates or updates.values()))
            updates = self.only_if(self.finite, updates)
        for variable, new in library.implicit_updates(list(updates.values())).items():
            has_default = getattr(variable, "default_update", None) is not None
            if not has_default and variable not in self.problem.declared_updates:
                generators.setdefault(variable, new)
        self.updates = {**updates, **generators}
        self.old_hypers, self._old_states = {}, {}

    def last_update(self) -> Updates:
        """The update from the batches accumulated so far. It takes no further one."""
        as_they_stand = {new: total for total, new in self._sums.items()}
        values = graph.rebuild(list(self._on_completion.values()), as_they_stand)
        return {**dict(zip(self._on_completion, values)), **{x: x.zeros_like() for x in self._sums}}

    @property
    def batches_waiting(self) -> int:
        return int(self.states["accumulated_batches"].get_value()) if self._on_completion else 0

    def only_if(self, condition: Variable, updates: Updates) -> Updates:
        return {
            variable: self.library.conform(self.tensor.switch(condition, new, variable), variable)
            for variable, new in updates.items()
        }

    def named_state(self, updates: Iterable[Variable]) -> dict[str, Variable]:
        """The optimizer's own state among `updates`, under names that outlast this graph."""
        names, model = self.problem.names, {*self.problem.params, *self.problem.updates}

        def name_of(variable: Variable) -> str:
            param, suffix = getattr(variable.tag, "state_of", (None, ""))
            return f"{names[param]}_{suffix}" if param in names else variable.name or "state"

        state = [variable for variable in updates if variable not in model]
        return dict(zip(unique_names(map(name_of, state)), state))

    @cached_property
    def row_count(self) -> Variable:
        return self.problem.row_count(self.batching.rows)

    def _finite_at_bounds(self, gradients: Updates) -> Updates:
        return {p: self.restrictions.finite_at_bounds(p, p, g) for p, g in gradients.items()}

    def _all_finite(self, values: list[Variable]) -> Variable:
        """Unless gradients are clipped, their squares must be finite too: many rules keep them."""
        tensor = self.tensor
        loss = self.at_point({"loss": self.problem.loss})["loss"]
        values = [loss, *(x if self._clips or not self.estimates else x * x for x in values)]
        return ~reduce(tensor.or_, [(tensor.isnan(x) | tensor.isinf(x)).any() for x in values])

    def _nan_unless(self, condition: Variable, x: Variable) -> Variable:
        return self.tensor.switch(condition, x, self.library.constant(np.nan, x.dtype))

    def _clipped(self, gradients: Updates, max_global_norm: Variable) -> Updates:
        clipped = {param: self._clip(param, g) for param, g in gradients.items()}
        if max_global_norm is not None:
            factor = self._shrink(list(clipped.values()), max_global_norm)
            clipped = {p: g * self.tensor.cast(factor, p.dtype) for p, g in clipped.items()}
        self._clips = all(clipped[param] is not g for param, g in gradients.items())
        return clipped

    def _clip(self, param: Variable, gradient: Variable) -> Variable:
        stages = self.stages[param]
        if stages.max_elem is not None:
            limit = self.tensor.cast(stages.max_elem, param.dtype)
            # Unlike clip(), this shows engines that a zero stays zero.
            return self.library.sign(gradient) * self.tensor.minimum(abs(gradient), limit)
        if stages.max_norm is not None:
            factor = self._shrink([gradient], stages.max_norm)
            return gradient * self.tensor.cast(factor, param.dtype)
        return gradient

    def _shrink(self, gradients: list[Variable], limit: Variable) -> Variable:
        """The factor that brings their joint norm within `limit`."""
        # Squared in float64: the gradients that most need clipping overflow float32.
        squares = [(self.tensor.cast(g, "float64") ** 2).sum() for g in gradients]
        total = self.tensor.add(*squares) if len(squares) > 1 else squares[0]
        factor = self.tensor.minimum(1, limit / self.tensor.sqrt(total))
        # A factor of 0 would hide the overflow, and make no step.
        return self._nan_unless(factor >= np.finfo(self.dtype).tiny, factor)

    def lookups(self, param: Variable) -> list[Variable]:
        """For a lazy table, the indices of the rows that the loss looks up; else nothing."""
        if not self.stages[param].lazy:
            return []
        rows = []
        for node in self._users.get(param, ()):
            name = self.library.operation(node)
            if name in ("Shape", "Shape_i"):
                continue
            if not name.startswith("AdvancedSubtensor"):
                return []
            first = self.library.index(node, node.inputs[1:])[0]
            if not (graph.is_variable(first) and "int" in getattr(first, "dtype", "")):
                return []
            rows.append(first)
        return list(self.at_point(dict(enumerate(rows))).values())

    @cached_property
    def _users(self) -> dict[Variable, list[Any]]:
        users: dict[Variable, list[Any]] = {}
        for node in graph.nodes([self.problem.loss]):
            for variable in dict.fromkeys(node.inputs):
                users.setdefault(variable, []).append(node)
        return users

    def _spare_unused_rows(self, updates: Updates) -> None:
        for param in self.params:
            lookups = self.lookups(param)
            if not lookups:
                continue
            shape = self.shapes[param]
            uses = self.tensor.zeros((shape[0],), "float32")
            for rows in lookups:
                uses = self.tensor.inc_subtensor(uses[rows.flatten()], np.float32(1))
            self.estimates[uses] = shape[:1]
            if self.accumulate > 1:
                total = self.state(
                    f"{self.problem.names[param]}_uses", np.zeros(shape[0], "float32")
                )
                self._sums[total] = uses = total + uses
            for variable in updates:
                mine = variable is param or self.owners.get(variable) is param
                if mine and variable.get_value(borrow=True).shape == shape:
                    used = self.tensor.shape_padright(uses > 0, param.ndim - 1)
                    updates.update(self.only_if(used, {variable: updates[variable]}))

    def _average(self, updates: Updates, decay: Variable) -> None:
        # Corrected for its start, as Adam's means are, so a short run isn't held at the start.
        decay = self.tensor.cast(decay, "float64")
        weight = (1 - decay) / (1 - decay ** (self.step() + 1))
        for param in filter(updates.__contains__, self.params):
            mean = self.param_state(param, "average", param.get_value(borrow=True))
            self.averages[param] = mean
            updates[mean] = mean + self.tensor.cast(weight, param.dtype) * (updates[param] - mean)
            if param in self.restrictions.constraints:  # a mean of unit vectors isn't one
                updates[mean] = self.restrictions.project(param, updates[mean])

    def _wait_for_all_batches(self, updates: Updates) -> None:
        self._on_completion = dict(updates)
        count = self.state("accumulated_batches", np.int64(0))
        self._sums[count] = count + 1
        complete = self._sums[count] >= self.accumulate
        updates.update(self.only_if(complete, updates))
        for total, new in self._sums.items():
            updates[total] = self.library.conform(self.tensor.switch(complete, 0, new), total)
