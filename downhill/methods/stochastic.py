"""Training by a rule: one step for each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import ceil, isfinite

import numpy as np

from .. import graph
from ..analysis import same_graph
from ..data.arrays import all_finite, has_sorted_labels
from ..data.batches import ONCE, Batches
from ..data.feeds import ArrayFeed, Feed
from ..data.values import Tree, assign, values_of
from ..engines import Step
from ..graph import Variable
from ..messages import warn
from ..updates.arguments import Updates
from ..updates.builder import StepBuilder
from ..updates.rule import RuleContext
from .method import Ending, Method
from .pacing import Mean, Paced, Runner

_NOTHING = nullcontext()


class Stochastic(Method):
    """Attributes:
    averages: Maps each parameter and statistic to its running average, if `average` is on.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.step: Step | None = None
        self.averages: Updates = {}
        self._state: dict[str, Variable] = {}
        self._mean: Mean | None = None  # of the epoch under way
        self._taken = 0  # its batches so far
        self._swapped = False

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.batches // self.builder.accumulate

    @property
    def under_way(self) -> bool:  # type: ignore[override]
        return self._mean is not None

    @property
    def engine(self) -> str | None:  # type: ignore[override]
        return self.paced.program and self.paced.program.engine

    # The step.

    def adopt(self, context: RuleContext) -> None:
        builder, old = context.builder, self._state
        if self.problem.equalities or self.problem.inequalities:
            raise ValueError(
                "equalities and inequalities need a full-batch solver, such as algo='lbfgs'; for "
                "a rule, give a projection as constraints="
            )
        step, averages = self._step_for(builder, context.settings.learning_rate)
        own = builder.named_state([*builder.updates, *averages.values()])
        model = {*own.values(), *self.problem.params, *self.problem.updates}
        implicit = [variable for variable in step.updates if variable not in model]
        state = {**{f"implicit{i}": v for i, v in enumerate(implicit)}, **own}
        twins = {v: old[name] for name, v in state.items() if name in old and _alike(v, old[name])}
        if self.step and same_graph(_parts(self.step), _parts(step), twins):
            for new, kept in twins.items():  # so that a rule's own attributes stay true
                new.container = kept.container
            return
        self._finite = [v for v in state.values() if _is_finite_array(v)]
        for new, kept in twins.items():
            if new is not kept:
                new.set_value(kept.get_value(borrow=True), borrow=True)
        self.builder, self.step, self.averages, self._state = builder, step, averages, state
        self.paced = self._compiled(step)
        self._last_update: Paced | None = None

    def _compiled(self, step: Step) -> Paced:
        return self.runner.paced(step, "training")

    def _step_for(self, builder: StepBuilder, rate: Variable) -> tuple[Step, Updates]:
        """Its outputs are the columns of the training monitors, and then the learning rate."""
        problem, library = self.problem, self.problem.library
        columns = builder.at_point(dict(enumerate(problem.training.columns(builder.row_count))))
        own, averages = builder.at_point(problem.updates), dict(builder.averages)
        if averages:  # averaged weights need running statistics of their own
            for variable in problem.statistics:
                start = variable.get_value(borrow=True)
                averages[variable] = builder.param_state(variable, "average", start)
            new = graph.rebuild([problem.updates[v] for v in problem.statistics], dict(averages))
            own.update({averages[v]: value for v, value in zip(problem.statistics, new)})
        #: The columns and the model's new state, before any batch is skipped.
        self.measured = [*columns.values()], dict(own)
        if builder.finite is not None:
            nan = library.constant(np.nan, "float32")
            columns[0] = library.tensor.switch(builder.finite, columns[0], nan)
            arrays = {v: new for v, new in own.items() if not library.is_generator(v)}
            own.update(builder.only_if(builder.finite, arrays))
        outputs = [*columns.values(), library.tensor.as_tensor_variable(rate)]
        updates = {**builder.updates, **own}
        updates = {**library.implicit_updates([*outputs, *updates.values()]), **updates}
        estimates, guarded = list(builder.estimates), builder.finite is None
        return Step(library, problem.inputs, outputs, updates, estimates, guarded), averages

    # A run.

    def start(self, feed: Feed) -> None:
        super().start(feed)
        self._mean = None
        if complaint := self.problem.complaint_about_integers(self.builder.restrictions.data):
            warn(complaint)
        if isinstance(feed, ArrayFeed) and feed.shuffling == "auto":
            feed.shuffling = "rows" if feed.order.count > 1 and self._may_deal(feed) else "batches"

    def _may_deal(self, feed: ArrayFeed) -> bool:
        if self.problem.rows_for(feed.batch_shapes).may_be_dealt:
            return True
        for variable, array, axis in zip(self.problem.inputs, feed.arrays, feed.axes):
            if axis is not None and has_sorted_labels(array, axis, feed.size):
                warn(
                    f"the data for input {variable} is sorted, and batches keep neighbouring rows "
                    "together, because the loss may depend on their order; if it doesn't, pass "
                    "shuffle='rows'"
                )
                break
        return False

    def begin_afresh(self) -> None:
        """Begin where training stood, or if the parameters have changed since, at them."""
        self.builder.restrictions.move_inside()
        unaveraged = self.unaveraged
        pairs = [
            (v.get_value(borrow=True), m.get_value(borrow=True)) for v, m in self.averages.items()
        ]
        if unaveraged and all(np.array_equal(*pair) for pair in pairs):
            unaveraged.restore()
        elif self.averages and (unaveraged or not self.builder.step().get_value()):
            self.restart_averages()
        unaveraged.take(())
        self.paced.make_program()  # it may copy the parameters, best done before a snapshot is held

    def advance(self, steps: float, epochs: float) -> np.ndarray | list[list[float]]:
        feed, paced = self.feed, self.paced
        repeats = feed.constant if paced.step.guarded else None
        if repeats and epochs == 1:  # as in each turn of `iterate`, which feels every call
            return self._repeat(repeats, 1)
        accumulate = self.builder.accumulate
        allowed = steps * accumulate - self.batches % accumulate
        limit = max(1, ceil(min(paced.limit(feed.size), allowed)))
        if repeats:
            return self._repeat(repeats, ceil(min(limit, epochs)))
        if self._mean is None:
            self._mean, self._taken = Mean(len(paced.step.outputs), not paced.step.guarded), 0
        batches = feed.take(limit)
        if batches is None:
            if not self._taken and not (feed.ended and self.rate is not None):
                raise ValueError(f"{feed.name} is empty; give it at least one batch")
            return self.cut_short()
        rows = paced.run(batches)
        if self._note(rows, batches):
            self.batches += self._mean.add(rows, batches.size)
            self._taken += len(rows)
        else:
            self.batches += len(rows) - 1
            self._mean = None
        return []

    def _repeat(self, batch: Batches, count: int) -> np.ndarray | list[list[float]]:
        """Where an epoch is always the same single step, run many in one burst."""
        if count > 1:
            batch = batch._replace(starts=np.zeros(count, np.int64))
        rows = self.paced.run(batch)
        if not self._note(rows, batch):
            rows = rows[:-1]
        self.batches += len(rows)
        report = self.problem.training
        return rows[:, [*range(len(report.names)), -1]] if report.terms else rows

    def _note(self, rows: np.ndarray, batches: Batches) -> bool:
        """Note the last of a burst's rows, and say whether the run can go on."""
        loss, self.rate = rows.item(-1, 0), rows.item(-1, -1)
        if isfinite(loss):
            self.loss = loss
        elif self.paced.step.guarded:
            self.loss = rows.item(-2, 0) if len(rows) > 1 else self.loss
            last = batches._replace(starts=batches.starts[len(rows) - 1 :][:1])
            self.ending = Ending("diverged", batch=last)
        return self.ending is None

    def cut_short(self) -> list[list[float]]:
        monitors, self._mean = self.monitors_so_far(), None
        return [] if monitors is None else [[*monitors, self.rate]]  # type: ignore[list-item]

    def monitors_so_far(self) -> list[float] | None:
        return self.problem.training.read(self._mean.values) if self._mean and self._taken else None

    def finish(self) -> bool:
        builder = self.builder
        if not builder.batches_waiting:
            return False
        if self._last_update is None:
            step = Step(
                builder.library, [], [builder.library.constant(0, "float32")], builder.last_update()
            )
            self._last_update = self.runner.paced(step, "the last update")
        self._last_update.run(Batches((), None, ONCE, 1))
        self.batches += -self.batches % builder.accumulate
        return True

    def recover(self) -> None:
        if self.ending and not self.feed.constant:
            while self.feed.take(self.paced.limit(self.feed.size)):  # the rest of that epoch
                pass
        self.restart_averages()
        super().recover()

    def has_broken_state(self) -> bool:
        return not all(all_finite(variable.get_value(borrow=True)) for variable in self._finite)

    # Running averages.

    def model_in_place(self) -> AbstractContextManager:
        return self._averages_in_place() if self.averages and not self._swapped else _NOTHING

    @contextmanager
    def _averages_in_place(self) -> Iterator[None]:
        self._swap_averages()
        try:
            yield
        finally:
            self._swap_averages()

    def _swap_averages(self) -> None:
        self._swapped = not self._swapped
        for variable, mean in self.averages.items():
            value = variable.get_value(borrow=True)
            variable.set_value(mean.get_value(borrow=True), borrow=True)
            mean.set_value(value, borrow=True)

    def leave_model(self) -> None:
        self.unaveraged.take(self.averages)
        for variable, mean in self.averages.items():
            variable.set_value(mean.get_value(), borrow=True)

    def restart_averages(self, keep: Mapping[str, object] = {}) -> None:
        """Start each average whose name isn't in `keep` at its variable's present value."""
        for variable, mean in self.averages.items():
            if mean.name not in keep:
                mean.set_value(variable.get_value(), borrow=True)

    # State.

    def reset(self, untrained: Callable[[], RuleContext]) -> None:
        builder = untrained().builder
        fresh = builder.named_state(builder.updates)
        for name in fresh.keys() & self._state.keys():
            self._state[name].set_value(fresh[name].get_value(borrow=True), borrow=True)
        self.unaveraged.take(())

    def saved_state(self) -> Tree:
        return values_of(self._state)

    def load_state(self, values: Tree) -> None:
        assign(self._state, values)
        self.restart_averages(keep=values)

    def state_dict(self) -> Tree:
        mean = self._mean
        epoch = mean and {"totals": mean.totals, "rows": mean.weight, "taken": self._taken}
        return {**super().state_dict(), "under_way": epoch}

    def load_state_dict(self, state: Tree) -> None:
        super().load_state_dict(state)
        if epoch := state["under_way"]:
            step = self.paced.step
            self._mean, self._taken = Mean(len(step.outputs), not step.guarded), epoch["taken"]
            if len(epoch["totals"]) == len(step.outputs):
                self._mean.totals, self._mean.weight = epoch["totals"], epoch["rows"]


def _parts(step: Step) -> list[Variable]:
    return [*step.outputs, *step.updates, *step.updates.values()]


def _alike(a: Variable, b: Variable) -> bool:
    shapes = {np.shape(variable.get_value(borrow=True)) for variable in (a, b)}
    return a.type == b.type and len(shapes) == 1


def _is_finite_array(variable: Variable) -> bool:
    value = variable.get_value(borrow=True)
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and all_finite(value)
