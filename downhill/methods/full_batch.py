"""Training by a solver: an epoch is one iteration on all of the data."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import ceil, isfinite
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..cores import blas_limit
from ..data.feeds import ArrayFeed, Feed, StreamFeed
from ..data.values import Tree
from ..messages import warn
from ..solvers.kinks import KinkAware
from ..solvers.lagrangian import Lagrangian
from ..solvers.solver import Memory, Objective, Point, Solver
from ..updates.rule import RuleContext
from . import pacing
from .fit import Fit
from .method import Ending, Method
from .objective import GraphObjective, Graphs
from .pacing import Runner

MOST_ITERATIONS = 100_000  # along a valley with no end, the loss can creep down for millions
_LONGEST_BURST = 10  # iterations
_FEW_UNKNOWNS = 32  # for which BLAS starts no threads anyway


class SolverChoice(NamedTuple):
    """What a solver's `_prepare` leaves in its context."""

    name: str
    make: Callable[[Objective, Memory], Solver]
    least_squares: bool = False


class FullBatch(Method):
    measures_all_data = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._memory = Memory()
        self._solver: Solver | None = None

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), "_solver": None, "_objective": None}

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.batches

    @property
    def monotone(self) -> bool:  # type: ignore[override]
        return not any(self._conditions)

    def adopt(self, context: RuleContext) -> None:
        problem, name = self.problem, context.solver.name
        if problem.is_random(problem.loss):
            raise ValueError(
                f"{name} needs a deterministic loss, and this one makes random draws; take out the "
                "dropout or sampling, or use an algo such as 'adam'"
            )
        if problem.state:
            raise ValueError(
                f"{name} tries many points in each iteration, so it can't apply the updates of "
                f"{problem.state[0]}; leave out updates, or use an algo such as 'adam'"
            )
        self._choice: SolverChoice = context.solver
        self._restrictions, self._solver = context.builder.restrictions, None
        self._bounds, zero, positive = self._restrictions.as_conditions()
        self._conditions = [*problem.equalities, *zero], [*problem.inequalities, *positive]

    def suited(self, feed: Feed) -> Feed:
        return feed.whole()

    def start(self, feed: Feed) -> None:
        super().start(feed)
        self._solver = None
        if complaint := self.problem.complaint_about_integers(self._restrictions.data):
            raise TypeError(complaint)
        if self._is_pooled and not self._is_mean():
            warn(
                f"{self._choice.name} minimizes the mean of the batches' losses, which for this "
                "loss isn't its value on all rows at once; give the data as one batch"
            )

    def begin_afresh(self) -> None:
        self.ranks.copy_from_first(self.problem.params)

    def advance(self, steps: float, epochs: float) -> list[list[float]]:
        solver = self._current()
        rows: list[list[float]] = []
        if not self.batches and not isfinite(solver.point.gradient.sum()):
            self.ending = Ending("diverged", at_gradient=True)
            return rows
        # Ranks must agree on the length of a burst, so theirs can't depend on a clock.
        until = perf_counter() + pacing.BURST_SECONDS if self.ranks.size == 1 else 0
        try:
            with np.errstate(all="ignore"), self._blas_limit(solver):
                for _ in range(ceil(min(steps, epochs, _LONGEST_BURST))):
                    rows.append([*solver.point.monitors, solver.step()])
                    if solver.outcome or perf_counter() > until:
                        break
        finally:  # Ctrl-C loses only the iteration under way
            self._keep(solver)
        self.batches += len(rows)
        self.rate = rows[-1][-1]
        self.ending = solver.outcome and Ending(*solver.outcome)
        return rows

    def _blas_limit(self, solver: Solver) -> AbstractContextManager:
        """After each of the solver's products, BLAS's threads would spin and crowd out ours."""
        contested = self.engine == "native" and solver.point.x.size > _FEW_UNKNOWNS
        return blas_limit(1) if contested else nullcontext()

    def current_monitors(self) -> list[float]:
        return list(self._present_point().monitors)

    def _present_point(self) -> Point:
        """Where the parameters stand. If that isn't where the solver does, it isn't disturbed."""
        point = (self._solver or self._current()).point
        x = self._objective.graphs.layout.read(point.x)
        return point if x is point.x else self._objective(x)

    def fit(self) -> Fit | None:
        if self._solver is None:
            return None
        point = self._present_point()
        converged = point is self._solver.point and self.ending == Ending("converged")
        return Fit(self._objective, point, self.runner, converged, "dilation" in self._memory)

    def reset(self, untrained: Callable[[], RuleContext]) -> None:
        self._memory, self._solver = Memory(), None

    def saved_state(self) -> Tree:
        return dict(self._memory)

    def load_state(self, values: Tree) -> None:
        self._memory, self._solver = Memory(values), None

    @property
    def _is_pooled(self) -> bool:
        feed = self.feed
        if isinstance(feed, StreamFeed):
            several = (
                not (feed.repeatable and len(feed.stream.source) == 1) and feed.stream.length != 1
            )
        else:
            several = isinstance(feed, ArrayFeed) and feed.length > 1
        return several or self.ranks.size > 1

    def _is_mean(self) -> bool:
        return not self.problem.inputs or self.problem.rows_for(self.feed.batch_shapes).is_mean

    def _graphs(self) -> Graphs:
        """They are kept with the problem, for all optimizers that it is given to."""
        problem, params, pooled = self.problem, self._restrictions.trained, self._is_pooled
        rows = self.feed.rows if pooled or problem.training.terms else None
        residuals = self._choice.least_squares and bool(problem.residuals)
        constraints = self._restrictions.constraints
        layout = [(p, p.get_value(borrow=True).shape, *constraints.get(p, ())) for p in params]
        key = (self.runner.engine, rows, pooled, residuals, *layout)
        if key not in problem.programs:
            count, least_squares = problem.row_count(rows), self._choice.least_squares
            problem.programs[key] = Graphs(
                self.runner, params, self._conditions, count, pooled, least_squares
            )
        return problem.programs[key]

    def _current(self) -> Solver:
        """The solver, at the parameters as they stand: users may set them between epochs."""
        solver = self._solver
        if solver is None:
            self._solver = solver = self._new_solver()
        elif (x := self._objective.graphs.layout.read(solver.point.x)) is not solver.point.x:
            self._start(solver, x)
        return solver

    def remeasure(self) -> None:
        self._solver = None

    def _new_solver(self) -> Solver:
        graphs, choice = self._graphs(), self._choice
        if choice.least_squares and not graphs.squares:
            raise ValueError(
                f"{choice.name} needs a loss that is visibly a sum or a mean of squares; give "
                "residuals=, or use algo='newton' or 'lbfgs'"
            )
        box = graphs.layout.box(self._bounds)
        self._objective = objective = GraphObjective(
            graphs, self.feed, box, self.runner, choice.least_squares
        )
        make = partial(KinkAware, choice.make)
        if graphs.conditions:
            solver: Solver = Lagrangian(objective, self._memory, make)
        else:
            solver = make(objective, self._memory)
        earlier = self._memory.get("loss")
        self._start(solver, graphs.layout.read(self._memory.get("x")).copy())
        if earlier is not None and earlier[0] != solver.point.monitors[0]:
            self.ending = None  # a checkpoint had converged, but to another objective
        self.engine = graphs.values.program.engine
        if not self.feed.repeatable:
            first, again = solver.point.loss, objective(solver.point.x).loss
            if isfinite(first) and abs(again - first) > objective.precision**0.5 * abs(first):
                raise ValueError(
                    f"{choice.name} needs a deterministic loss, but two passes over "
                    f"{self.feed.name} gave {first} and {again}; give the same data each time, "
                    "or use an algo such as 'adam'"
                )
        return solver

    def _start(self, solver: Solver, x: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            solver.start(x)
        if self._objective.box is not None and isfinite(solver.point.loss):
            self._keep(solver)  # which has been moved within the bounds

    def _keep(self, solver: Solver) -> None:
        self._memory["x"] = solver.point.x  # with more digits than float32 parameters hold
        self._memory["loss"] = np.array(solver.point.monitors[:1])
        self._objective.graphs.layout.write(solver.point.x)
