"""A training step, cut in two around one all-reduce.

Each rank measures gradients and monitors on its own batch. Their sum, weighted by batch size,
goes round in one flat buffer, and every rank makes the same update from it.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from ... import graph
from ...data.batches import ONCE, Batches
from ...engines import Step
from ...graph import Variable
from ..feeds import Feed
from ..pacing import Paced

if TYPE_CHECKING:
    from .trainer import TeamTrainer

NEEDS_GRADIENTS = "comm needs a rule that takes its gradients from _differentiate()"
_COUNTS = 4  # rows in the batch; ranks with more to come, with a stream that goes on, and idle


class CutStep:
    """`measure` fills the buffer from a batch, and `update`, which has no inputs, reads it."""

    def __init__(self, trainer: TeamTrainer, step: Step) -> None:
        problem, builder, library = trainer.problem, trainer.builder, step.library
        self._team = trainer.team
        shapes = _crossing(trainer)
        dtype = np.result_type(builder.dtype, np.float32)
        ends = np.cumsum([prod(shape) for shape in shapes.values()]).tolist()
        self._buffer = np.zeros(ends[-1] + _COUNTS + trainer.team.NEWS, dtype)
        self._counts = self._buffer[ends[-1] :][:_COUNTS]

        rows = library.shared(self._counts[:1].reshape(()), "rows")
        self._sums = {rows: self._counts[:1].reshape(())}
        share = 1 / rows
        size = builder.batch_size
        cut = {size: library.tensor.cast(rows, "int64")} if size.owner else {}
        measured = {}
        self._parts: list[tuple[Variable, np.ndarray]] = []
        for (value, shape), end in zip(shapes.items(), ends):
            part = self._buffer[end - prod(shape) : end].reshape(shape)
            like = value if shape else None
            own = library.shared(np.zeros(shape, dtype), "own", like)
            total = library.shared(part, "sum", like)
            mean = total * share
            self._sums[total] = part
            measured[own] = library.conform(value, own)
            cut[value] = library.conform(mean, value) if "float" in value.dtype else mean
            self._parts.append((own, part))

        #: The rule's generators whose draws go into the estimates, as ESGD's do.
        self._draws = [
            v for v in graph.leaves(shapes) if library.is_generator(v) and v not in problem.updates
        ]
        own_state = {*trainer.own_state, *self._draws}
        local = {v: new for v, new in step.updates.items() if v in own_state}
        common = {v: new for v, new in step.updates.items() if v not in local}
        values = graph.rebuild([*common.values(), *step.outputs], cut)
        if set(graph.leaves(values)) & set(problem.inputs):
            raise ValueError(NEEDS_GRADIENTS)
        loss = builder.at_point({0: problem.loss})[0]
        halves = (
            Step(library, step.inputs, [loss], {**measured, **local}),
            Step(
                library, [], values[len(common) :], dict(zip(common, values)), [rows], step.guarded
            ),
        )
        self.measure, self.update = (
            Paced(trainer.engine.compile(half, purpose), half)
            for half, purpose in zip(halves, ("the gradient", "the update"))
        )

    def exchange(self, batch: Batches | None, more: bool, going: bool) -> list[float]:
        """Add this rank's `batch`, if it still has one, to the others'. Returns the counts."""
        if batch is None:
            self._buffer.fill(0)
        else:
            self.measure.run(batch)
            with np.errstate(all="ignore"):
                for own, part in self._parts:
                    np.multiply(own.get_value(borrow=True), batch.size, out=part)
        self._counts[:] = batch.size if batch else 0, more, going, batch is None
        self._team.add_up(self._buffer)
        for variable, part in self._sums.items():  # no copy, but an engine may hold one
            variable.set_value(part, borrow=True)
        *counts, idle = self._counts.tolist()
        if self._draws and 0 < idle < self._team.size:  # all ranks must go on drawing alike
            states = [v.get_value(borrow=True) for v in self._draws] if batch else []
            for generator, state in zip(self._draws, self._team.agree(states)):
                generator.set_value(state, borrow=True)
        return counts


def _crossing(trainer: TeamTrainer) -> dict[Variable, tuple[int, ...]]:
    """The values that are averaged over the ranks, with their shapes."""
    problem, builder = trainer.problem, trainer.builder
    scalars = builder.at_point(problem.monitors).values()
    gradients = problem.gradients if problem.gradient_monitors else {}
    statistics = {v: problem.updates[v] for v in trainer.statistics}
    shapes = {**builder.estimate_shapes, **dict.fromkeys(scalars, ())}
    for variable, value in builder.at_point({**gradients, **statistics}).items():
        shapes[value] = variable.get_value(borrow=True).shape
    return {x: shape for x, shape in shapes.items() if not graph.is_shared(x) and graph.leaves([x])}


class JoinedFeed(Feed):
    """All ranks' shards as one feed. A batch that it gives has been measured and added up.

    An epoch lasts until every rank has run out, and those that have are given no weight.
    """

    def __init__(self, own: Feed, trainer: TeamTrainer) -> None:
        self._own, self._trainer, self.name = own, trainer, own.name
        self._rewound = self._done = False

    @property
    def epoch_done(self) -> bool:
        return self._done

    def take(self, limit: int) -> Batches | None:
        own, rows = self._own, 0.0
        if not self._done:
            # A shard that is known to be spent keeps its place, which a checkpoint may record.
            spent = own.epoch_done or self._rewound
            batch = None if spent else own.take(1)
            self._rewound |= batch is None and not spent
            more = not (batch is None or own.epoch_done)
            rows, more_anywhere, going = self._trainer.cut().exchange(batch, more, not own.ended)
            self._done, self.ended = not more_anywhere, not going
        if rows:
            return Batches((), None, ONCE, int(rows))
        if not self._rewound:
            own.take(1)  # gives None, and so ends its epoch
        self._rewound = self._done = False
        return None

    def for_measuring(self, also_trained: bool) -> Feed:
        return self._own.for_measuring(also_trained)
