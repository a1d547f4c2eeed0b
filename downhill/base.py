"""The base of all optimizers."""

from __future__ import annotations

import copy
import dataclasses
import logging as _logging
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from . import graph
from .dataset import Dataset, as_rng
from .engines import Engine
from .graph import Variable
from .training.feeds import feed_for
from .training.parallel import trainer_for
from .training.result import Monitors, Result
from .training.run import Run
from .updates.builder import shapes_of
from .updates.hyper import OFF_AT_ZERO, Hyper, changed, is_number, same
from .updates.options import ELEMENT_CLIPPING, RUN_OPTIONS, RunOptions, keywords, overlaid
from .updates.problem import Problem
from .updates.restrictions import Restrictions
from .updates.rule import OWNABLE, Rule

logging = _logging.getLogger("downhill")


def rule_named(algo: str | type[Optimizer]) -> type[Optimizer]:
    if isinstance(algo, type) and issubclass(algo, Optimizer):
        return algo
    rule = Optimizer._registry.get(algo.lower()) if isinstance(algo, str) else None
    if rule is None:
        raise ValueError(
            f"unknown algo {algo!r}; choose from {', '.join(sorted(Optimizer._registry))}"
        )
    return rule


def build(
    algo: str | type[Optimizer],
    loss: Variable,
    params: Any = None,
    inputs: Any = None,
    updates: Any = (),
    monitors: Any = (),
    monitor_gradients: bool = False,
    **options: Any,
) -> Optimizer:
    """Make the optimizer whose class is `algo`, or is so named in any letter case.

    The other arguments are those of :class:`Optimizer`.
    """
    return rule_named(algo)(
        loss,
        params=params,
        inputs=inputs,
        updates=updates,
        monitors=monitors,
        monitor_gradients=monitor_gradients,
        **options,
    )


class Optimizer(Rule):
    """Minimizes a symbolic loss. A subclass supplies the rule, and is registered by its name.

    Args:
        loss: A scalar Theano or PyTensor expression.
        params: The shared variables to train. By default, all floating-point ones in the loss.
        inputs: The placeholders that data is given for. By default all, in order of creation.
        updates: The model's own updates, made at each training step.
        monitors: Expressions to report beside the loss, by name. An array reports its mean.
        monitor_gradients: Whether to report each gradient's squared norm.
        valid_loss: What validation reports as the loss, such as the loss without dropout.
        valid_monitors: What validation reports in place of `monitors`.
        groups: Dicts of ``'params'`` and the options that differ for them.
        bounds: ``(low, high)`` for a parameter or a name pattern.
        constraints: A function of the new value, for a parameter or a name pattern.
        engine: ``'auto'``, ``'native'``, ``'library'`` or ``'jax'``.
        mode: A mode of the graph library, which then runs the steps.
        comm: An mpi4py communicator. Each rank then gives its own shard of the data.
        options: Defaults for the options of `iterate` and `get_updates`.
    """

    _registry: ClassVar[dict[str, type[Optimizer]]] = {}
    _run_class: ClassVar[type[Run]] = Run

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__name__.startswith("_"):
            Optimizer._registry[cls.__name__.lower()] = cls

    def __init__(
        self,
        loss: Variable,
        params: Any = None,
        inputs: Any = None,
        updates: Any = (),
        monitors: Any = (),
        monitor_gradients: bool = False,
        *,
        valid_loss: Variable = None,
        valid_monitors: Any = None,
        groups: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        engine: str = "auto",
        mode: Any = None,
        comm: Any = None,
        **options: Any,
    ) -> None:
        problem = Problem(
            loss, params, inputs, updates, monitors, monitor_gradients, valid_loss, valid_monitors
        )
        super().__init__(problem, Restrictions(problem, groups, bounds, constraints), options)
        self._trainer = trainer_for(problem, Engine(engine, mode), comm)
        #: What `load` read. The optimizer's state takes it up when the next run starts.
        self._loaded: dict[str, Any] | None = None
        #: The options that the trainer's step stands for, and those assigned since.
        self._compiled_for: dict[str, Any] | None = None
        self._assigned: dict[str, Any] = {}
        self._run: Run | None = None
        self._building = False

    def iterate(
        self, train: Any = None, valid: Any = None, max_updates: int | None = None, **options: Any
    ) -> Iterator[tuple[Monitors, Monitors]]:
        """Train, and yield the training and the latest validation monitors after each epoch.

        Args:
            train: A :class:`Dataset`, an iterable of batches, or None if the loss has no inputs.
            valid: The same, for validation. The default is `train`.
            max_updates: The most epochs to run.
            options: Options of the rule and of the run.
        """
        return self._start(train, valid, max_updates, options).epochs(watched=True)

    def minimize(
        self, train: Any = None, valid: Any = None, max_updates: int | None = None, **options: Any
    ) -> Result:
        """Run `iterate` to its end."""
        if type(self).iterate is Optimizer.iterate:
            epochs = self._start(train, valid, max_updates, options).epochs(watched=False)
        else:
            epochs = self.iterate(train, valid, max_updates=max_updates, **options)
        for _ in epochs:
            pass
        assert self._run is not None
        return self._run.result()

    def evaluate(self, dataset: Any = None) -> Monitors:
        """The mean of the loss and of each monitor over `dataset`. Nothing in the model changes."""
        feed = feed_for(dataset, self._trainer.binding, "dataset", one_pass=True)
        return self._trainer.measure(feed.for_measuring(also_trained=False))

    def set_params(self, targets: Any = None) -> None:
        """Set the parameters to a list of values, or with None or ``'best'`` to the best seen."""
        if targets is None or (isinstance(targets, str) and targets == "best"):
            if self._trainer.best:
                self._trainer.best.restore()
            return
        params, values = self._problem.params, list(targets)
        shapes = list(shapes_of(params).values())
        found = [np.shape(value) for value in values]
        if found != shapes:
            raise ValueError(f"targets must be 'best' or arrays of shapes {shapes}, found {found}")
        for param, value in zip(params, values):
            param.set_value(np.array(value, param.dtype), borrow=True)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model, the optimizer's state and the best parameters to `path`."""
        from .training import saving

        saving.save(self, path)

    def load(self, path: str | os.PathLike) -> None:
        """Take up what `save` wrote, or what a run with ``checkpoint=path`` left."""
        from .training import saving

        saving.load(self, path)

    def reset(self) -> None:
        """Forget the optimizer's state: momentum, running means and the step count."""
        self._loaded = self._trainer.parked = None
        if self._compiled_for is not None:
            twin = copy.copy(self)
            updates = twin._step_updates(self._compiled_for)
            fresh = twin._builder.named_state(updates)
            self._trainer.set_state({name: v.get_value(borrow=True) for name, v in fresh.items()})

    @property
    def stop_reason(self) -> str | None:
        """Why the latest run ended, if it has."""
        return self._run.stop_reason if self._run else None

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to an option takes effect from the next epoch, and is the default after."""
        own = name in OWNABLE and (
            self._building or name == "rng" or name in keywords(type(self), "__init__")
        )
        if own:
            self._own |= {name}
        if own or self._building or not (name in self._known or self._hyper_behind(name)):
            super().__setattr__(name, value)
            return
        if name in ELEMENT_CLIPPING:
            name = ELEMENT_CLIPPING[0]
        hyper = self._hyper_behind(name)
        if hyper and graph.is_variable(value) and hyper.is_all_of(value):
            value = self._library.evaluate(value)  # as in opt.learning_rate *= 0.5
        if hyper and name != hyper.name and is_number(value):
            name, value = hyper.name, hyper.option_for(value)
        if not self._assign(name, value):
            self._assigned = overlaid(self._assigned, {name: value})
            super().__setattr__(name, value)
        self._defaults = overlaid(self._defaults, {name: value})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def _all_hypers(self) -> dict[tuple[str, int | None], Hyper]:
        return (self._builder if self._compiled_for is None else self._trainer.builder).hypers

    def _hypers(self, name: str) -> list[Hyper]:
        """The step's values of an option: the common one and the groups' own."""
        return [hyper for (option, _), hyper in self._all_hypers().items() if option == name]

    def _hyper_behind(self, attribute: str) -> Hyper | None:
        """What an attribute shows or sets. `ewma`, for one, shows `rms_halflife` as a decay."""
        hypers, shown = self._all_hypers(), vars(self).get(attribute)
        named = hypers.get((attribute, None))
        return next((hyper for hyper in hypers.values() if hyper.symbol is shown), named)

    def _compile(self, options: dict[str, Any], axis: int) -> None:
        old = self._trainer.builder.hypers if self._compiled_for is not None else {}
        updates = self._step_updates(options, old, axis)
        rate = self._tensor.as_tensor_variable(self.learning_rate)
        self._trainer.adopt(self._builder, updates, rate)
        self._compiled_for, self._assigned = options, {}

    def _assign(self, name: str, value: Any) -> bool:
        """Change an option without a new graph, if that is possible."""
        hyper = self._all_hypers().get((name, None))
        if name in self._own:
            return False
        if name in RUN_OPTIONS:
            self._run_options = dataclasses.replace(self._run_options, **{name: value})
            if self._run:
                self._run.options = self._run_options
        elif hyper and is_number(value) and (value or name not in OFF_AT_ZERO):
            hyper.assign(value)
        else:
            return False
        if not graph.is_variable(vars(self).get(name)):
            vars(self)[name] = value
        if self._compiled_for is not None:
            self._compiled_for = overlaid(self._compiled_for, {name: value})
        self._assigned.pop(name, None)
        return True

    def _apply_assignments(self) -> None:
        if self._assigned and self._compiled_for is not None:
            self._compile(overlaid(self._compiled_for, self._assigned), self._builder.batch_axis)

    def _configure(self, options: dict[str, Any], axis: int) -> None:
        """Make the trainer's step stand for `options`, with the least work."""
        if not (self._step_is_current(axis) and self._reassign(options)):
            self._compile(options, axis)

    def _step_is_current(self, axis: int) -> bool:
        return (
            self._compiled_for is not None
            and self._builder is self._trainer.builder
            and not self._assigned
            and axis == self._builder.batch_axis
            and self._builder.shapes == shapes_of(self._restrictions.trained)
        )

    def _reassign(self, options: dict[str, Any]) -> bool:
        """Assign the options that differ from the last run's, if no new graph is needed."""
        old = self._compiled_for or {}
        new = {**self._defaults_for(old.keys() - options.keys(), options), **options}
        for name in changed(old, new):
            hyper = self._all_hypers().get((name, None))
            # A user's shared variable isn't ours to set, and a subclass may convert the option.
            indirect = hyper and (
                graph.is_shared(hyper.asked) or not same(hyper.asked, old.get(name, hyper.asked))
            )
            if name not in new or indirect or not self._assign(name, new[name]):
                return False
        self._compiled_for = options
        return True

    def _defaults_for(self, names: set[str], options: dict[str, Any]) -> dict[str, Any]:
        """What the rule takes for the `names` that `options` lacks, if the step can hold it."""
        if names <= RUN_OPTIONS or self._run_class is not Run:  # no step is needed, or none exists
            return {name: getattr(RunOptions(), name) for name in names & RUN_OPTIONS}
        twin = copy.copy(self)
        twin._step_updates(options)
        hypers = twin._builder.hypers
        if not hypers.keys() <= self._all_hypers().keys():
            return {}
        asked = {name: hyper.asked for (name, group), hyper in hypers.items() if group is None}
        values = {**vars(twin), **asked}
        return {name: values[name] for name in names & values.keys()}

    def _start(
        self, train: Any, valid: Any, max_updates: int | None, options: dict[str, Any]
    ) -> Run:
        if max_updates is not None:
            options = {**options, "max_updates": max_updates}
        options = self._options(self._screen(options))
        for data in (train, valid):
            if isinstance(data, Dataset):
                self._restrictions.frozen.update(filter(graph.is_shared, data.arrays))
                if not data.seeded and options.get("rng") is not None:
                    data.rng, data.seeded = as_rng(options["rng"]), True
        feed = feed_for(train, self._trainer.binding, "train")
        self._configure(options, feed.batch_axis)
        if valid is None or valid is train:
            valid_feed = feed.for_measuring(also_trained=True)
        else:
            valid_feed = feed_for(valid, self._trainer.binding, "valid").for_measuring(False)
        self._run = self._run_class(self, feed, valid_feed)
        self._run.asks_optimizer = type(self).evaluate is not Optimizer.evaluate
        return self._run
