"""Stochastic steps on several ranks, each step cut in two around one all-reduce.

Each rank measures gradients and monitors on its own batch. Their sum, weighted by batch size,
goes round in one flat buffer, and every rank makes the same update from it.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from .. import graph
from ..data.batches import ONCE, Batches
from ..data.feeds import Feed
from ..engines import Step
from ..graph import Variable
from ..process.mpi import MPIRanks
from .pacing import Paced
from .stochastic import Stochastic

_NEEDS_GRADIENTS = "comm needs a rule that takes its gradients from _differentiate()"
_COUNTS = 4  # rows in the batch; ranks with more to come, with a stream that goes on, and idle


class Distributed(Stochastic):
    ranks: MPIRanks

    def start(self, feed: Feed) -> None:
        super().start(feed)
        self.feed = JoinedFeed(feed, self._exchange)

    def begin_afresh(self) -> None:
        problem = self.problem
        self.ranks.copy_from_first([*problem.params, *self._pooled, *self._state.values()])
        self.ranks.draw_differently([v for v in problem.generators if problem.updates[v] is not v])
        super().begin_afresh()

    def _compiled(self, step: Step) -> Paced:
        """The second half, which has no inputs and reads the buffer. `_measure` is the first."""
        problem, library = self.problem, step.library
        if not step.estimates:
            raise ValueError(_NEEDS_GRADIENTS)
        own_state = self._sort_state()
        shapes = self._crossing()
        means = self._lay_out(shapes)
        #: The rule's generators whose draws go into the estimates, as ESGD's do.
        self._draws = [
            v for v in graph.leaves(shapes) if library.is_generator(v) and v not in problem.updates
        ]
        local = {v: new for v, new in step.updates.items() if v in own_state or v in self._draws}
        common = {v: new for v, new in step.updates.items() if v not in local}
        values = graph.rebuild([*common.values(), *step.outputs], means)
        if set(graph.leaves(values)) & set(problem.inputs):
            raise ValueError(_NEEDS_GRADIENTS)
        first = Step(library, step.inputs, [], local, arrays=list(shapes))
        self._measure = self.runner.paced(first, "the gradient")
        outputs, updates = values[len(common) :], dict(zip(common, values))
        second = Step(library, [], outputs, updates, list(self._sums)[:1], step.guarded)
        return self.runner.paced(second, "the update")

    def _sort_state(self) -> set[Variable]:
        """What each rank keeps for itself: its generators, and state that the loss reads back,
        which may belong to particular rows. Other state that depends on the data is `_pooled`."""
        problem, (_, updates) = self.problem, self.measured
        read, varying = set(graph.leaves([problem.loss])), {*problem.inputs, *problem.generators}
        read |= {mean for v, mean in self.averages.items() if v in read and v in problem.updates}
        own, self._pooled = set(problem.generators), []
        for variable, new in updates.items():
            if variable not in own and varying & set(graph.leaves([new])):
                if variable in read or "float" not in variable.dtype:
                    own.add(variable)
                else:
                    self._pooled.append(variable)
        return own

    def _crossing(self) -> dict[Variable, tuple[int, ...]]:
        """The values that are averaged over the ranks, with their shapes."""
        problem, builder, (columns, updates) = self.problem, self.builder, self.measured
        # A gradient's norm is taken after it has been averaged.
        norms = [columns[problem.training.names.index(name)] for name in problem.gradient_monitors]
        gradients = builder.at_point(problem.gradients if norms else {})
        shapes = {**builder.estimates, **{x: () for x in columns if x not in norms}}
        for variable, value in {**gradients, **{v: updates[v] for v in self._pooled}}.items():
            shapes[value] = variable.get_value(borrow=True).shape
        return {x: s for x, s in shapes.items() if not graph.is_shared(x) and graph.leaves([x])}

    def _lay_out(self, shapes: dict[Variable, tuple[int, ...]]) -> dict[Variable, Variable]:
        """Give each value its part of the buffer, and return its mean as read from there."""
        library, builder = self.problem.library, self.builder
        ends = np.cumsum([prod(shape) for shape in shapes.values()]).tolist()
        dtype = np.result_type(builder.dtype, np.float32)
        self._buffer = np.zeros(ends[-1] + _COUNTS + MPIRanks.RESERVED, dtype)
        self._counts = self._buffer[ends[-1] :][:_COUNTS]
        rows = library.shared(self._counts[:1].reshape(()), "rows")
        self._sums, self._parts = {rows: self._counts[:1].reshape(())}, []
        share, count = 1 / rows, builder.row_count
        means = {count: library.tensor.cast(rows, "int64")} if count.owner else {}
        for (value, shape), end in zip(shapes.items(), ends):
            self._parts.append(self._buffer[end - prod(shape) : end].reshape(shape))
            total = library.shared(self._parts[-1], "sum", value if shape else None)
            self._sums[total] = self._parts[-1]
            mean = total * share
            means[value] = library.conform(mean, value) if "float" in value.dtype else mean
        return means

    def _exchange(self, batch: Batches | None, more: bool, going: bool) -> list[float]:
        """Add this rank's `batch`, if it still has one, to the others'. Returns the counts."""
        if batch is None:
            self._buffer.fill(0)
        else:
            self._measure.run(batch)
            with np.errstate(all="ignore"):
                for value, part in zip(self._measure.program.arrays, self._parts):
                    np.multiply(value, batch.size, out=part, dtype=part.dtype)
        self._counts[:] = batch.size if batch else 0, more, going, batch is None
        self.ranks.add_up(self._buffer)
        for variable, part in self._sums.items():  # no copy, but an engine may hold one
            variable.set_value(part, borrow=True)
        *counts, idle = self._counts.tolist()
        if self._draws and 0 < idle < self.ranks.size:  # all ranks must go on drawing alike
            states = [v.get_value(borrow=True) for v in self._draws] if batch else []
            for generator, state in zip(self._draws, self.ranks.agree(states)):
                generator.set_value(state, borrow=True)
        return counts


class JoinedFeed(Feed):
    """All ranks' shards as one feed. A batch that it gives has been measured and added up.

    An epoch lasts until every rank has run out, and those that have are given no weight.
    """

    def __init__(self, own: Feed, exchange: Callable[..., list[float]]) -> None:
        self._own, self._exchange, self.name = own, exchange, own.name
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
            rows, more_anywhere, going = self._exchange(batch, more, not own.ended)
            self._done, self.ended = not more_anywhere, not going
        if rows:
            return Batches((), None, ONCE, int(rows))
        if not self._rewound:
            own.take(1)  # gives None, and so ends its epoch
        self._rewound = self._done = False
        return None

    def for_measuring(self, also_trained: bool) -> Feed:
        return self._own.for_measuring(also_trained)
