"""Measuring a model without changing it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ..data.feeds import Feed
from ..data.values import Tree, assign
from ..engines import Step
from ..graph import Variable
from .pacing import Mean, Paced, Runner

Monitors = dict[str, float]


class Evaluator:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._problem = runner, runner.problem
        self._programs: dict[Any, Paced] = {}

    def measure(
        self, feed: Feed, skip_nonfinite: bool = False, between: Callable[[], None] | None = None
    ) -> Monitors:
        """The validation monitors over `feed`, on all ranks together.

        `between` is called between bursts. If it raises TimeoutError on any rank, all do.
        """
        report, ranks, paced = self._problem.validation, self._runner.ranks, self._program(feed)
        mean, late = Mean(len(paced.step.outputs), skip_nonfinite), False
        try:
            with self.draws_taken_back(), self._runner.on_device(feed):
                for rows, size in paced.epoch(feed, between):
                    mean.add(rows, size)
        except TimeoutError:
            late = True
        if ranks.size > 1:
            totals = ranks.total(np.array([*mean.totals, mean.weight, late]))
            *mean.totals, mean.weight, late = totals.tolist()
        if late:
            raise TimeoutError
        return OrderedDict(zip(report.names, report.read(mean.values)))

    def draws_taken_back(self, start: Tree | None = None) -> AbstractContextManager:
        """Leave the model's generators as they were. Meanwhile they may have another `start`."""
        return self._generators_restored(start) if self._problem.generators else nullcontext()

    @contextmanager
    def _generators_restored(self, start: Tree | None) -> Iterator[None]:
        states = {v: v.get_value() for v in self._problem.generators}
        try:
            if start:
                assign(self._problem.named_generators, start, borrow=False)
            yield
        finally:
            for variable, state in states.items():
                variable.set_value(state, borrow=True)

    def step_for(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        arrays: Sequence[Variable] = (),
    ) -> Step:
        """A step that updates nothing but the generators that it draws from."""
        problem = self._problem
        draws = problem.library.implicit_updates([*outputs, *arrays])
        updates = {
            v: new
            for v, new in draws.items()
            if problem.library.is_generator(v) and problem.updates.get(v) is not v
        }
        return Step(problem.library, inputs, outputs, updates, arrays=arrays)

    def _program(self, feed: Feed) -> Paced:
        problem = self._problem
        rows = feed.rows if problem.validation.terms else None
        if rows not in self._programs:
            step = self.step_for(
                problem.inputs, problem.validation.columns(problem.row_count(rows))
            )
            self._programs[rows] = self._runner.paced(step, "evaluation")
        return self._programs[rows]
