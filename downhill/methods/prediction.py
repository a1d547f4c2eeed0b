"""The values of any expressions of a model, for all rows of some data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import clients, graph
from ..analysis import Rows
from ..data.binding import Binding
from ..data.dataset import Dataset
from ..data.feeds import ArrayFeed, feed_for, has_own_batches
from ..graph import Variable
from ..util import find_inputs_and_params
from .evaluation import Evaluator
from .pacing import Runner

_BATCH_SIZE = 256


class Predictor:
    """Args:
    known: The binding of the model's inputs, which knows the order of their columns.
    """

    def __init__(
        self, runner: Runner, evaluator: Evaluator, known: Binding, outputs: Sequence[Variable]
    ) -> None:
        problem, self._evaluator = runner.problem, evaluator
        graph.library_of(problem.loss, *outputs)
        self._outputs = clients.for_prediction(graph.rebuild(outputs, dict(problem.stand_ins)))
        needed = find_inputs_and_params(self._outputs)[0]
        inputs = [x for x in problem.inputs if x in needed]
        inputs += [x for x in needed if x not in inputs]
        self._binding = Binding(problem.library, inputs)
        self._known = dict(zip(known.inputs, known.slots))
        step = evaluator.step_for(inputs, [], problem.library.stabilize(self._outputs))
        self._paced = runner.paced(step, "prediction")
        self._axes: dict[Any, list[int | None]] = {}

    def __call__(self, data: Any, batch_size: int | None, axis: Any) -> list[np.ndarray]:
        binding = self._binding
        for variable, slot in zip(binding.inputs, binding.slots):
            slot.columns = self._known.get(variable, slot).columns
        if isinstance(data, Dataset) and not (data.stream or has_own_batches(data)):
            axis, data = data.axis, dict(zip(data.keys, data.arrays)) if data.keys else data.arrays
        if isinstance(data, Mapping):  # it may also hold the targets
            unused = [slot for x, slot in self._known.items() if x not in binding.inputs]
            data = {k: v for k, v in data.items() if not any(s.answers_to(k) for s in unused)}
        if binding.slots and data is not None and not isinstance(data, Dataset):
            data = Dataset(binding.as_list(data), "data", 0, axis=axis, shuffle=False)
        feed = feed_for(data, binding, "data", one_pass=True)
        if isinstance(feed, ArrayFeed):
            size = min(batch_size or _BATCH_SIZE, feed.size)
            axes = self._row_axes(feed.shapes_for(size))
            if None not in axes:  # or a value depends on all rows, and they stay together
                feed.dataset.batch_size = size
            feed = feed.for_measuring(also_trained=True)
        else:
            axes = self._row_axes(None)
        with self._evaluator.draws_taken_back():
            parts = [
                list(map(np.array, self._paced.program.arrays)) for _ in self._paced.epoch(feed)
            ]
        if len(parts) > 1 and None in axes:
            raise ValueError(
                "an output doesn't have one value for each row, so batches can't be joined; give "
                "the data as whole arrays"
            )
        joined = zip(zip(*parts), axes)
        return parts[0] if len(parts) == 1 else [np.concatenate(own, i) for own, i in joined]

    def _row_axes(self, shapes: Any) -> list[int | None]:
        """For each output, the axis along which its batches can be joined."""
        if shapes not in self._axes:
            inputs = self._binding.inputs
            given = shapes and dict(zip(inputs, shapes))
            uses = [(Rows(x, inputs, (), {}, given), x) for x in self._outputs]
            self._axes[shapes] = [
                rows.keeps_rows(x) if not shapes or rows.may_be_dealt else None for rows, x in uses
            ]
        return self._axes[shapes]
