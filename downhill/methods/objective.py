"""A loss on all of the data, as a function of one flat vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np

from .. import graph
from ..analysis import absolute_parameters, find_squares, is_smooth
from ..data.batches import Batches
from ..data.feeds import Feed
from ..engines import Step
from ..graph import Variable
from ..solvers.kinks import with_kinks_at_zero
from ..solvers.lagrangian import Constrained
from ..solvers.models import MOST_DENSE
from ..solvers.solver import Box, Point
from ..updates.ratios import added_up, numeric_quotient, per_row
from .layout import Layout
from .pacing import Paced, Runner


class Graphs:
    """The graphs that solvers evaluate, each built and compiled when it is first needed.

    They are taken at the vector `trial`, so the parameters never hold a rejected point.

    Args:
        conditions: The equalities and the inequalities.
        pooled: Whether values are averaged over several batches or ranks.
        least_squares: Whether to minimize the `residuals`, if any were given.
    """

    def __init__(
        self,
        runner: Runner,
        params: Sequence[Variable],
        conditions: tuple[list[Variable], list[Variable]],
        count: Variable,
        pooled: bool,
        least_squares: bool,
    ) -> None:
        self.runner, self.problem, self.params = runner, runner.problem, list(params)
        problem, library = self.problem, self.problem.library
        self.library, self.tensor, self._count = library, library.tensor, count
        self.pooled, self._given_conditions = pooled, conditions
        self.layout = layout = Layout(params)
        self.trial = library.shared(np.zeros(layout.size), "trial")
        self._at_trial = {p: library.conform(layout.view(self.trial, p), p) for p in params}
        self.loss, self._written = problem.loss, problem.written_loss
        if least_squares and problem.residuals:
            total = sum((residual**2).sum() for residual in problem.residuals)
            self.loss = self._written = per_row(total, count) if pooled else total
        own = self.loss is problem.loss
        self.terms = problem.training.terms.get("loss", []) if pooled and own else []
        self.conditions = [x.flatten().astype("float64") for part in conditions for x in part]
        self.equalities = len(conditions[0])
        if pooled and set(graph.leaves(self.conditions)) & set(problem.inputs):
            raise ValueError(
                "constraints that read the data need it in one batch; give batch_size=0"
            )
        self.weights = [
            [library.shared(np.zeros(0), name) for name in ("multipliers", "penalties")]
            for _ in self.conditions
        ]
        self._curvatures: dict[bool, list[Products] | None] = {}

    def of_the_loss(self) -> Graphs:
        """The same for the user's loss, if these are for the `residuals` in its place."""
        if self.loss is self.problem.loss:
            return self
        return Graphs(
            self.runner, self.params, self._given_conditions, self._count, self.pooled, False
        )

    @cached_property
    def sizes(self) -> Paced:
        """Its outputs are the number of elements in each condition."""
        return self._paced("the constraints", [x.shape[0] for x in self.conditions])

    @cached_property
    def values(self) -> Paced:
        """Outputs: the monitors' columns, then the loss, then the penalty. Arrays: the gradient
        of each term, then that of the penalty and the conditions' values, then `kink_weights`."""
        problem = self.problem
        if self.terms:
            arrays = [self._per_row(self._flat(g), weight) for g, weight in problem.gradient_terms]
        else:
            own = problem.gradients if self.loss is problem.loss else self._gradients(self.loss)
            arrays = [self._flat(own)]
        outputs = [*problem.training.columns(self._count), self.loss]
        if self.conditions:
            outputs.append(self._penalty)
            arrays += [self._flat(self._gradients(self._penalty)), self._joined(self.conditions)]
        return self._paced("the gradient", outputs, [*arrays, *self.kink_weights])

    @cached_property
    def kink_weights(self) -> list[Variable]:
        """The derivative by each parameter's absolute value, unless none is taken."""
        total = self.loss + self._penalty if self.conditions else self.loss
        absolutes = absolute_parameters(total, self.params)
        weights = self.library.gradients(total, absolutes) if absolutes else []
        if all(weight is None for weight in weights):
            return []
        # Each is linear in a parameter's size, so its slope at 1 is its slope next to 0.
        ones = {p: p.type() for p in self.params}
        pairs = zip(weights, graph.rebuild(absolutes, ones))
        rise = sum((weight * x).sum() for weight, x in pairs if weight is not None)
        flat = self._flat(self._gradients(rise, list(ones.values())))
        return graph.rebuild([flat], {one: p.ones_like() for p, one in ones.items()})

    @cached_property
    def squares(self) -> Any:
        return find_squares(self._written, self.params)

    @cached_property
    def residual_count(self) -> Paced:
        """Outputs: how many residuals of a batch depend on its data, and how many don't. One that
        has a weight of zero doesn't count."""
        ones = [square.residual.ones_like() for square in self.squares]
        weights = self.library.gradients(self._with_residuals(self._written, ones), ones)
        counts = [self.library.constant(0, "int64")] * 2
        for square, weight in zip(self.squares, weights):
            is_penalty = set(self.problem.inputs).isdisjoint(graph.leaves([square.residual]))
            counts[is_penalty] += self.tensor.neq(weight, 0).sum()
        return self._paced("the count of residuals", counts)

    def curvatures(self, gauss_newton: bool) -> list[Products] | None:
        """For each term and for the penalty; or None if an operation has no second derivative."""
        if gauss_newton not in self._curvatures:
            with self.runner.ranks.clock.stopped("differentiating twice"):
                try:
                    self._curvatures[gauss_newton] = self._products(gauss_newton)
                except Exception:  # operations refuse a second derivative with errors of all kinds
                    self._curvatures[gauss_newton] = None
        return self._curvatures[gauss_newton]

    def _products(self, gauss_newton: bool) -> list[Products]:
        size = self.layout.size
        shape = (size if size <= MOST_DENSE else 1, size)
        parts = [(self.loss, None)] if not self.terms else self.terms
        makers = [(x, weight, gauss_newton) for x, weight in parts]
        if self.conditions:
            makers.append((self._penalty, None, False))
        return [
            Products(self, shape, lambda v, part=part: self._product(v, *part))  # type: ignore[misc]
            for part in makers
        ]

    def _product(
        self, direction: Variable, loss: Variable, weight: Variable | None, gauss_newton: bool
    ) -> Variable:
        library, params = self.library, self.params
        moves = [library.conform(self.layout.view(direction, p), p) for p in params]
        loss = self._written if gauss_newton and loss is self.loss else loss
        squares = find_squares(loss, params) if gauss_newton else None
        if squares:  # with each residual replaced by its change, the loss is v'Gv / 2
            changes = library.pushforward([square.residual for square in squares], params, moves)
            form = self._with_residuals(loss, changes, squares)
            (product,) = library.gradients(form, [direction])
        else:
            held = library.module.gradient.disconnected_grad
            slopes = self._gradients(loss)
            slope = sum((slopes[p] * held(move)).sum() for p, move in zip(params, moves))
            product = self._flat(self._gradients(slope))
        return self._per_row(product, weight)

    def _with_residuals(
        self, loss: Variable, values: list[Variable], squares: Any = None
    ) -> Variable:
        pairs = zip(squares or self.squares, values)
        copies = {s.output: self.library.conform(s.rebuilt(value), s.output) for s, value in pairs}
        return graph.rebuild([loss], copies)[0]

    @cached_property
    def _penalty(self) -> Variable:
        total, tensor = 0, self.tensor
        for i, (value, (multipliers, penalties)) in enumerate(zip(self.conditions, self.weights)):
            slack = multipliers / tensor.switch(penalties > 0, penalties, 1)
            miss = value if i < self.equalities else tensor.switch(value < slack, value, slack)
            total += (miss * (penalties * miss / 2 - multipliers)).sum()
        return total

    def _gradients(
        self, scalar: Variable, stand_ins: Sequence[Variable] = ()
    ) -> dict[Variable, Variable]:
        """By each parameter, or by what stands in for it."""
        if scalar is self.problem.loss:
            return self.problem.gradients
        found = self.library.gradients(scalar, stand_ins or self.params)
        if any(map(self.library.is_undefined, found)):
            raise NotImplementedError
        return {p: p.zeros_like() if g is None else g for p, g in zip(self.params, found)}

    def _flat(self, gradients: dict[Variable, Variable]) -> Variable:
        return self._joined([gradients[p].astype("float64").flatten() for p in self.params])

    def _joined(self, vectors: list[Variable]) -> Variable:
        return self.tensor.concatenate(vectors) if len(vectors) > 1 else vectors[0]

    def _per_row(self, total: Variable, weight: Variable | None) -> Variable:
        return total if weight is None else per_row(total, self._count)

    def at_trial(self, expressions: Sequence[Variable]) -> list[Variable]:
        return graph.rebuild(expressions, self._at_trial)

    def _paced(
        self, purpose: str, outputs: list[Variable], arrays: Sequence[Variable] = ()
    ) -> Paced:
        outputs, arrays = self.at_trial(outputs), self.at_trial(arrays)
        step = Step(self.library, self.problem.inputs, outputs, arrays=arrays)
        return self.runner.paced(step, purpose)


class Products:
    """A curvature times several directions in one call of an engine: a step for each."""

    def __init__(
        self, graphs: Graphs, shape: tuple[int, int], product: Callable[[Variable], Variable]
    ) -> None:
        library = graphs.library
        self._directions, self._results = (library.shared(np.zeros(shape)) for _ in range(2))
        self._row = row = library.shared(np.int64(0), "row")
        direction = library.tensor.dvector("direction")
        (value,) = graphs.at_trial([product(direction)])
        (value,) = graph.rebuild([value], {direction: self._directions[row]})
        updates = {
            self._results: library.tensor.set_subtensor(self._results[row], value),
            row: row + 1,
        }
        step = Step(library, graphs.problem.inputs, [row], updates)
        self.paced, self._most = graphs.runner.paced(step, "the curvature"), shape[0]

    def __call__(self, batch: Batches, directions: np.ndarray) -> np.ndarray:
        results = []
        for first in range(0, len(directions), self._most):
            part = directions[first : first + self._most]
            self._directions.get_value(borrow=True)[: len(part)] = part
            self._row.get_value(borrow=True)[...] = 0
            self.paced.run(
                Batches(batch.arrays, batch.axes, batch.starts.repeat(len(part)), batch.size)
            )
            results.append(self._results.get_value(borrow=True)[: len(part)].copy())
        return results[0] if len(results) == 1 else np.concatenate(results)


class GraphObjective(Constrained):
    """`graphs` on `feed`. Over several batches or ranks, values are means weighted by rows."""

    def __init__(
        self, graphs: Graphs, feed: Feed, box: Box | None, runner: Runner, gauss_newton: bool
    ) -> None:
        self.graphs, self.feed, self.box, self.gauss_newton = graphs, feed, box, gauss_newton
        self._ranks, self._report = runner.ranks, runner.problem.training
        self._single = feed.constant if runner.ranks.size == 1 else None
        self.size, self.smooth = graphs.layout.size, runner.problem.ask(is_smooth, graphs.params)
        dtypes = {variable.dtype for variable in (graphs.loss, *graphs.params)}
        self.dtype = min(map(np.dtype, dtypes), key=lambda dtype: dtype.itemsize)
        self.name = graphs.layout.labels(runner.problem.names)  # type: ignore[method-assign,assignment]
        self._counts: list[int] = []
        if graphs.conditions:
            graphs.trial.get_value(borrow=True)[:] = graphs.layout.read()
            (sizes,) = self._mean(lambda batch: [graphs.sizes.run(batch)[0]])
            self._counts = [round(size) for size in sizes]
        kinds = [i < graphs.equalities for i in range(len(self._counts))]
        self.is_equality = np.repeat(kinds, self._counts) if kinds else np.zeros(0, bool)

    def __call__(self, x: np.ndarray) -> Point:
        graphs = self.graphs
        graphs.trial.get_value(borrow=True)[:] = x
        self.evaluations += 1
        row, *arrays = self._mean(self._values)
        means, kink_weights = row.tolist(), arrays.pop() if graphs.kink_weights else None
        monitors = self._report.read(means)
        conditions, penalty, pull = Point._field_defaults["conditions"], 0.0, None
        if self._counts:
            conditions, pull, penalty = arrays.pop().copy(), arrays.pop(), means.pop()
        loss = monitors[0] if graphs.terms else means[-1]
        self._means = means
        gradient = (
            self._added_up(arrays) + pull if pull is not None else self._added_up(arrays).copy()
        )
        if self.box is not None and not isfinite(gradient.sum()):
            on_bound = np.isinf(gradient) & ((x == self.box.low) | (x == self.box.high))
            gradient[on_bound] = np.sign(gradient[on_bound])  # as a root has at 0
        point = Point(x, loss + penalty, gradient, monitors, conditions)
        return point if kink_weights is None else with_kinks_at_zero(point, kink_weights, self.box)

    def products(self, x: np.ndarray, directions: np.ndarray, whole: bool) -> np.ndarray | None:
        parts = self.graphs.curvatures(self.gauss_newton and not whole)
        if parts is None:
            return None
        self.graphs.trial.get_value(borrow=True)[:] = x
        results = self._mean(lambda batch: [part(batch, directions) for part in parts])
        return results.pop() + self._added_up(results) if self._counts else self._added_up(results)

    def weigh(self, multipliers: np.ndarray, penalties: np.ndarray) -> None:
        ends = np.cumsum(self._counts)[:-1]
        pairs = zip(np.split(multipliers, ends), np.split(penalties, ends))
        for variables, values in zip(self.graphs.weights, pairs):
            for variable, value in zip(variables, values):
                variable.set_value(value)

    def condition_name(self, index: int) -> str:
        which = int(np.searchsorted(np.cumsum(self._counts), index, "right"))
        equalities = self.graphs.equalities
        return f"equality {which}" if which < equalities else f"inequality {which - equalities}"

    def residual_count(self) -> int:
        counts = np.vstack([self.graphs.residual_count.run(batch) for batch in self._batches()])
        return round(self._ranks.total(counts.sum(axis=0))[0] + counts[0, 1])

    def _values(self, batch: Batches) -> list[np.ndarray]:
        paced = self.graphs.values
        return [paced.run(batch)[0], *paced.program.arrays]

    def _added_up(self, parts: list[np.ndarray]) -> np.ndarray:
        """The denominators hold no parameter, so those of the latest point serve for any."""
        if not self.graphs.terms:
            return parts[0]
        weights = [weight for _, weight in self._report.halves(self._means)["loss"]]
        return added_up(list(zip(parts, weights)), numeric_quotient)

    def _batches(self) -> Iterator[Batches]:
        return iter(lambda: self.feed.take(1), None)

    def _mean(self, measure: Callable[[Batches], list[np.ndarray]]) -> list[np.ndarray]:
        if self._single:
            return measure(self._single)
        totals: list[Any] = []
        rows = 0
        for batch in self._batches():
            values = [value * batch.size for value in measure(batch)]
            totals, rows = (
                list(map(np.add, totals, values)) if totals else values,
                rows + batch.size,
            )
        if not rows:
            raise ValueError(f"{self.feed.name} is empty; give it at least one batch")
        if self._ranks.size > 1:
            *flat, (rows,) = np.split(
                self._ranks.total(np.concatenate([*map(np.ravel, totals), [rows]])),
                np.cumsum([total.size for total in totals]),
            )
            totals = [part.reshape(total.shape) for part, total in zip(flat, totals)]
        return [total / rows for total in totals]
