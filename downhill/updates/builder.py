"""The stages of a step that every rule shares.

gradient -> accumulate -> clip -> (rule) -> momentum -> decay -> constraints -> average
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from .. import graph
from ..graph import Variable
from .hyper import Hyper, same
from .problem import Problem, unique_names
from .restrictions import Restrictions

Updates = dict[Variable, Variable]


def shapes_of(variables: Iterable[Variable]) -> dict[Variable, tuple[int, ...]]:
    return {variable: variable.get_value(borrow=True).shape for variable in variables}


class Stages(NamedTuple):
    """One parameter's symbolic settings. None turns a stage off."""

    momentum: Variable
    nesterov: bool
    max_elem: Variable
    max_norm: Variable
    lazy: bool


class StepBuilder:
    """Builds the graph of one step, and keeps the variables that it made on the way."""

    def __init__(
        self,
        problem: Problem,
        restrictions: Restrictions,
        old_hypers: Mapping[tuple[str, int | None], Hyper],
        batch_axis: int = 0,
    ) -> None:
        self.problem = problem
        self.restrictions = restrictions
        self.library = problem.library
        self.params = restrictions.trained
        self.dtype = str(np.result_type(*(param.dtype for param in self.params)))
        self.batch_axis = batch_axis
        self.shapes = shapes_of(self.params)

        self.hypers: dict[tuple[str, int | None], Hyper] = {}
        self.old_hypers = old_hypers
        self._state: dict[str, Variable] = {}
        self.stages: dict[Variable, Stages] = {}
        self.accumulate = 1
        self.skip_nonfinite = False

        #: What the rule takes from the batch. The rest of the step depends on no data.
        self.estimates: list[Variable] = []
        self.estimate_shapes: dict[Variable, tuple[int, ...]] = {}
        #: Maps the loss's graph to its copy at the point where the gradient is taken.
        self.point: Updates = {}
        self.averages: Updates = {}
        #: Whether the batch counts, if steps that aren't finite are skipped.
        self.finite: Variable = None
        #: Maps a variable that the step updates to the parameter whose state it is.
        self.owners: Updates = {}
        self._sums: Updates = {}

    @property
    def tensor(self) -> Any:
        return self.library.tensor

    def hyper(self, name: str, value: Any, group: int | None) -> Variable:
        """An option as a symbol. Groups share it unless they have a value of their own."""
        key = (name, group)
        if key not in self.hypers or not same(self.hypers[key].asked, value):
            old = self.old_hypers.get(key)
            # An old schedule would read the old step count.
            if old and old.gain is None and same(old.asked, value):
                self.hypers[key] = old
            else:
                self.hypers[key] = Hyper(self.library, name, value, self.dtype, self.step)
        return self.hypers[key].symbol

    def state(self, name: str, value: Any, like: Variable = None) -> Variable:
        """The state variable of this name, created from `value` and `like` on first use."""
        if name not in self._state:
            if like is not None:
                value = np.full(like.get_value(borrow=True).shape, value, like.dtype)
            self._state[name] = self.library.shared(value, name, like)
        return self._state[name]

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

    def estimate(self, name: str, expressions: Updates) -> Updates:
        """Per-parameter functions of the batch, averaged over the accumulated batches."""
        estimates = self.at_point(expressions)
        self.estimates.extend(estimates.values())
        for param, value in estimates.items():
            self.estimate_shapes[value] = self.shapes[param]
        if self.accumulate == 1:
            return estimates
        seen = self.state("accumulated_rows", np.int64(0))
        self._sums[seen] = seen + self.batch_size
        for param, value in estimates.items():
            total = self.param_state(param, f"accumulated_{name}")
            self._sums[total] = total + self.tensor.cast(self.batch_size, param.dtype) * value
            estimates[param] = self._sums[total] / self.tensor.cast(self._sums[seen], param.dtype)
        return estimates

    def gradients(self, max_global_norm: Variable) -> Updates:
        raw = {param: self.problem.gradients[param] for param in self.params}
        gradients = {p: self._clip(p, g) for p, g in self.estimate("gradient", raw).items()}
        if max_global_norm is not None:
            factor = self._shrink(list(gradients.values()), max_global_norm)
            gradients = {p: g * self.tensor.cast(factor, p.dtype) for p, g in gradients.items()}
        return gradients

    def move(self, param: Variable, amount: Variable) -> Updates:
        """Subtract `amount` from `param`, through the momentum if there is any."""
        momentum = self.stages[param].momentum
        if momentum is None:
            return {param: param - amount}
        velocity = self.param_state(param, "velocity")
        new_velocity = self.library.conform(momentum * velocity - amount, param)
        self.owners[velocity] = param
        return {velocity: new_velocity, param: param + new_velocity}

    def finish(self, updates: Updates, average: Variable) -> Updates:
        """Apply constraints and averaging, and decide what a step leaves as it was."""
        library = self.library
        generators = {v: new for v, new in updates.items() if library.is_generator(v)}
        updates = {
            variable: self.problem.fitted("get_updates", new, variable)
            for variable, new in updates.items()
            if variable not in generators and variable not in self.restrictions.frozen
        }
        for param in filter(updates.__contains__, self.params):
            updates[param] = self.restrictions.project(param, updates[param])
        self._spare_unused_rows(updates)
        if average is not None:
            self._average(updates, average)
        if "step" in self._state:
            updates[self.step()] = self.step() + 1
        if self.accumulate > 1:
            self._wait_for_all_batches(updates)
        if self.skip_nonfinite:
            loss = self.at_point({"loss": self.problem.loss})["loss"]
            checked = [loss, *(self.estimates or updates.values())]
            self.finite = ~reduce(
                self.tensor.or_,
                [(self.tensor.isnan(x) | self.tensor.isinf(x)).any() for x in checked],
            )
            updates = self.only_if(self.finite, updates)
        for variable, new in library.implicit_updates(list(updates.values())).items():
            has_default = getattr(variable, "default_update", None) is not None
            if not has_default and variable not in self.problem.declared_updates:
                generators.setdefault(variable, new)
        return {**updates, **generators}

    def only_if(self, condition: Variable, updates: Updates) -> Updates:
        return {
            variable: self.library.conform(self.tensor.switch(condition, new, variable), variable)
            for variable, new in updates.items()
        }

    def named_state(self, updates: Updates) -> dict[str, Variable]:
        """The optimizer's own state among `updates`, under names that outlast this graph."""
        model = {*self.problem.params, *self.problem.updates}
        state = [variable for variable in updates if variable not in model]
        return dict(zip(unique_names(v.name or "state" for v in state), state))

    @cached_property
    def batch_size(self) -> Variable:
        batched = [x for x in self.problem.inputs if x.ndim]
        if not batched:
            return self.library.constant(1, "int64")
        return batched[0].shape[self.batch_axis]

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
        squares = sum((self.tensor.cast(g, "float64") ** 2).sum() for g in gradients)
        return self.tensor.minimum(1, limit / self.tensor.sqrt(squares))

    def lookups(self, param: Variable) -> list[Variable]:
        """For a lazy table, the indices of the rows that the loss looks up; else nothing."""
        if not self.stages[param].lazy:
            return []
        rows = []
        for node in graph.nodes([self.problem.loss]):
            name = self.library.operation(node)
            if param not in node.inputs or name in ("Shape", "Shape_i"):
                continue
            if not name.startswith("AdvancedSubtensor"):
                return []
            first = self.library.index(node, node.inputs[1:])[0]
            if not (graph.is_variable(first) and "int" in getattr(first, "dtype", "")):
                return []
            rows.append(first)
        return list(self.at_point(dict(enumerate(rows))).values())

    def _spare_unused_rows(self, updates: Updates) -> None:
        for param in self.params:
            lookups = self.lookups(param)
            if not lookups:
                continue
            shape = self.shapes[param]
            uses = self.tensor.zeros((shape[0],), "float32")
            for rows in lookups:
                uses = self.tensor.inc_subtensor(uses[rows.flatten()], np.float32(1))
            self.estimates.append(uses)
            self.estimate_shapes[uses] = shape[:1]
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
        count = self.state("accumulated_batches", np.int64(0))
        self._sums[count] = count + 1
        complete = self._sums[count] >= self.accumulate
        updates.update(self.only_if(complete, updates))
        for total, new in self._sums.items():
            updates[total] = self.library.conform(self.tensor.switch(complete, 0, new), total)
