"""The trainer of one rank among several."""

from __future__ import annotations

import numpy as np

from ... import graph
from ...engines import Engine
from ...updates.problem import Problem
from ..feeds import Feed
from ..pacing import Mean, Paced
from ..trainer import Trainer
from .step import NEEDS_GRADIENTS, CutStep
from .team import Team


class TeamTrainer(Trainer):
    """Attributes:
    statistics: The model's state that is averaged over the ranks, such as running means.
    own_state: What each rank keeps for itself: its random generators, and state that the loss
        reads back, which may belong to particular rows.
    """

    def __init__(self, problem: Problem, engine: Engine, team: Team) -> None:
        super().__init__(problem, engine)
        self.team = team
        read, varying = set(graph.leaves([problem.loss])), {*problem.inputs, *problem.generators}
        self.own_state = set(problem.generators)
        self.statistics = []
        for variable in problem.state:
            if varying & set(graph.leaves([problem.updates[variable]])):
                if variable in read or "float" not in variable.dtype:
                    self.own_state.add(variable)
                else:
                    self.statistics.append(variable)
        self._cut: CutStep | None = None

    def cut(self) -> CutStep:
        self.program("training")
        if self._cut is None:
            raise ValueError(NEEDS_GRADIENTS)
        return self._cut

    def program(self, purpose: str) -> Paced:
        if purpose not in self._programs:
            step = self._steps[purpose]
            if purpose == "training":
                # Without estimates there is nowhere to cut. L-BFGS adds up its gradients itself.
                self._cut = CutStep(self, step) if step.estimates else None
                self._programs[purpose] = (
                    self._cut.update if self._cut else super().program(purpose)
                )
            else:
                self._programs[purpose] = _Pooled(super().program(purpose), self.team)
        return self._programs[purpose]


class _Pooled(Paced):
    """A program whose means are over all the shards."""

    def __init__(self, own: Paced, team: Team) -> None:
        super().__init__(own.program, own.step)
        self._team = team

    def mean(self, feed: Feed, skip_nonfinite: bool = False, deadline: float | None = None) -> Mean:
        try:
            mean, late = super().mean(feed, skip_nonfinite, deadline), False
        except TimeoutError:
            mean, late = Mean(len(self.step.outputs)), True
        buffer = np.array([*mean.totals, mean.weight, late, *[0] * Team.NEWS], float)
        self._team.add_up(buffer)
        *mean.totals, weight, late = buffer[: -Team.NEWS].tolist()
        if late:
            raise TimeoutError
        mean.weight = int(weight)
        return mean
