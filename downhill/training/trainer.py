"""What outlasts a run: the compiled programs, the optimizer's state and the best snapshot."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ..data.binding import Binding
from ..engines import Engine, Step
from ..engines.residence import resident
from ..graph import Variable
from ..updates.builder import StepBuilder, Updates
from ..updates.problem import Problem
from .feeds import ArrayFeed, Feed, StreamFeed
from .pacing import Paced
from .result import Monitors
from .shuffling import may_deal_rows
from .stopping import Snapshot

_NOTHING = nullcontext()


class Trainer:
    def __init__(self, problem: Problem, engine: Engine) -> None:
        self.problem = problem
        self.engine = engine
        self.binding = Binding(problem.library, problem.inputs)
        self.train_names = [*problem.monitors, *problem.gradient_monitors]
        self.valid_names = [*problem.valid_monitors, *problem.gradient_monitors]
        self.best: Snapshot | None = None
        #: The optimizer's state variables, by name.
        self.state: dict[str, Variable] = {}
        #: Where training stood when a run ended and left the averages in the parameters.
        self.parked: Snapshot | None = None
        self._steps = {"evaluation": self._evaluation_step()}
        self._programs: dict[str, Paced] = {}
        self._may_deal: dict[Any, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_programs": {}}

    def program(self, purpose: str) -> Paced:
        """The program for ``'training'`` or for ``'evaluation'``, compiled on first use."""
        if purpose not in self._programs:
            step = self._steps[purpose]
            self._programs[purpose] = Paced(self.engine.compile(step, purpose), step)
        return self._programs[purpose]

    def adopt(self, builder: StepBuilder, updates: Updates, learning_rate: Variable) -> None:
        """Train with `updates` from now on. State that keeps its name keeps its value.

        The step's outputs are the training monitors and then the learning rate.
        """
        problem, library = self.problem, self.problem.library
        old, self.state, self.builder = self.state, builder.named_state(updates), builder
        self.set_state({name: v.get_value(borrow=True) for name, v in old.items()})
        monitors = builder.at_point({**problem.monitors, **problem.gradient_monitors})
        own = builder.at_point(problem.updates)
        if builder.finite is not None:
            nan = library.constant(np.nan, "float32")
            monitors["loss"] = library.tensor.switch(builder.finite, monitors["loss"], nan)
            own.update(builder.only_if(builder.finite, {v: own[v] for v in problem.state}))
        updates = {**updates, **own}
        outputs = [*monitors.values(), learning_rate]
        updates = {**library.implicit_updates([*outputs, *updates.values()]), **updates}
        self._steps["training"] = Step(
            library, problem.inputs, outputs, updates, builder.estimates, builder.finite is None
        )
        self._programs.pop("training", None)

    def set_state(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            variable = self.state.get(name)
            if variable is None:
                continue
            if np.shape(variable.get_value(borrow=True)) == np.shape(value):
                variable.set_value(value, borrow=True)

    def on_device(self, *feeds: Feed) -> AbstractContextManager:
        """Around a block that reads `feeds` and calls no callback: state may stay on a GPU."""
        if self.engine.name != "jax" or any(isinstance(feed, StreamFeed) for feed in feeds):
            return _NOTHING  # a stream is the user's code, which must see current values
        return resident()

    def measure(
        self, feed: Feed, skip_nonfinite: bool = False, deadline: float | None = None
    ) -> Monitors:
        """The validation monitors over `feed`. Random draws are fresh, and then taken back."""
        generators = {v: v.get_value() for v in self.problem.generators}
        try:
            with self.on_device(feed):
                mean = self.program("evaluation").mean(feed, skip_nonfinite, deadline)
        finally:
            for variable, state in generators.items():
                variable.set_value(state, borrow=True)
        return OrderedDict(zip(self.valid_names, mean.values))

    def settle_shuffling(self, feed: Feed) -> None:
        """Resolve ``shuffle='auto'`` for this loss."""
        if isinstance(feed, ArrayFeed) and feed.shuffling == "auto":
            key = (feed.size, *feed.axes, *((type(a), a.shape) for a in feed.dataset.arrays))
            if key not in self._may_deal:
                self._may_deal[key] = may_deal_rows(self.problem, self.engine, feed)
            feed.shuffling = "rows" if self._may_deal[key] else "batches"

    def keep_as_best(self) -> None:
        variables = [*self.builder.params, *self.problem.state]
        if self.best is not None and list(self.best.values) == variables:
            self.best.retake()
        else:
            self.best = Snapshot(variables)

    def averages_in_place(self) -> AbstractContextManager:
        """Put the running averages, if there are any, in the parameters for a while."""
        return self._averages_swapped_in() if self.builder.averages else _NOTHING

    @contextmanager
    def _averages_swapped_in(self) -> Iterator[None]:
        self._swap_averages()
        try:
            yield
        finally:
            self._swap_averages()

    def leave_averages(self) -> None:
        """End a run with the averages in the parameters."""
        if self.builder.averages:
            self.parked = Snapshot(self.builder.averages)
        for param, mean in self.builder.averages.items():
            param.set_value(mean.get_value(), borrow=True)

    def pick_up_averages(self) -> None:
        """Begin a run where training stood, or if the parameters have changed, at them."""
        averages, parked = self.builder.averages, self.parked
        self.parked = None
        if parked and all(
            np.array_equal(p.get_value(), m.get_value()) for p, m in averages.items()
        ):
            parked.restore()
        elif averages and (parked or not self.builder.step().get_value()):
            for param, mean in averages.items():
                mean.set_value(param.get_value(), borrow=True)

    def _swap_averages(self) -> None:
        for param, mean in self.builder.averages.items():
            value = param.get_value(borrow=True)
            param.set_value(mean.get_value(borrow=True), borrow=True)
            mean.set_value(value, borrow=True)

    def _evaluation_step(self) -> Step:
        problem = self.problem
        outputs = [*problem.valid_monitors.values(), *problem.gradient_monitors.values()]
        draws = problem.library.implicit_updates(outputs)
        updates = {v: draws[v] for v in problem.generators if v in draws}
        return Step(problem.library, problem.inputs, outputs, updates)
