"""Data-parallel training on MPI: the ranks (`team`) and their shared step (`step`)."""

from __future__ import annotations

from typing import Any

from ...engines import Engine
from ...updates.problem import Problem
from ..trainer import Trainer
from .alone import Alone


def trainer_for(problem: Problem, engine: Engine, comm: Any) -> Trainer:
    if comm is None:
        return Trainer(problem, engine)
    from .team import Team, checked
    from .trainer import TeamTrainer

    if checked(comm).size == 1:
        return Trainer(problem, engine)
    return TeamTrainer(problem, engine, Team(comm))


def team_of(trainer: Trainer) -> Alone:
    return getattr(trainer, "team", None) or Alone()
