"""The base of all optimizers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

import numpy as np

from .engines import Engine
from .graph import Variable
from .messages import log, say
from .methods.evaluation import Monitors
from .methods.pacing import Runner
from .process.clock import Clock
from .process.mpi import ranks_of
from .training.loop import Run
from .training.result import Result
from .training.saving import files
from .training.trainer import Trainer
from .updates.builder import shapes_of
from .updates.options import NAMES, OPTIONS
from .updates.problem import problem_for
from .updates.restrictions import Restrictions
from .updates.rule import Pairs, context_of, latest_context

logging = log
_RULES: dict[str, type[Optimizer]] = {}


def rule_named(algo: str | type[Optimizer]) -> type[Optimizer]:
    if isinstance(algo, type) and issubclass(algo, Optimizer):
        return algo
    rule = _RULES.get(algo.lower()) if isinstance(algo, str) else None
    if rule is None:
        raise ValueError(f"unknown algo {algo!r}; choose from {', '.join(sorted(_RULES))}")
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


def trainer_of(optimizer: Optimizer) -> Trainer:
    """All that an optimizer holds. It is kept under a name that no subclass can collide with."""
    return vars(optimizer)["downhill trainer"]


def _whole_step(get_updates: Callable[..., Pairs]) -> Callable[..., Pairs]:
    """Make the outermost call of `get_updates` a whole step, however a subclass wrote it.

    Decay, constraints and averaging then come after whatever the subclass does to the updates.
    """

    @wraps(get_updates)
    def whole_step(self: Optimizer, **options: Any) -> Pairs:
        context = latest_context(self)
        if context and context.building:
            return get_updates(self, **options)
        context = trainer_of(self).config.build(options)
        if context.solver:
            raise TypeError(
                f"{context.solver.name} has a line search or a trust region, and no fixed step; "
                "use minimize or iterate"
            )
        return list(context.builder.updates.items())

    vars(whole_step)["is_whole_step"] = True
    return get_updates if hasattr(get_updates, "is_whole_step") else whole_step


class Optimizer:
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
        residuals: For ``'lm'``, what the loss is the size of, if it isn't visibly their squares.
        equalities: For full-batch solvers, expressions that must end as 0.
        inequalities: Likewise, those that must end as at least 0.
        engine: ``'auto'``, ``'native'``, ``'library'`` or ``'jax'``.
        mode: A mode of the graph library, which then runs the steps.
        comm: An mpi4py communicator. Each rank then gives its own shard of the data.
        options: Defaults for the options of `iterate` and `get_updates`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.get_updates = _whole_step(cls.get_updates)  # type: ignore[method-assign]
        if not cls.__name__.startswith("_"):
            _RULES[cls.__name__.lower()] = cls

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
        residuals: Any = None,
        equalities: Any = None,
        inequalities: Any = None,
        engine: str = "auto",
        mode: Any = None,
        comm: Any = None,
        **options: Any,
    ) -> None:
        clock = Clock(say if options.get("progress", True) else None)
        with clock.announcing("differentiating the loss"):
            problem = problem_for(
                loss,
                *(params, inputs, updates, monitors, monitor_gradients, valid_loss, valid_monitors),
                *(residuals, equalities, inequalities),
            )
        restrictions = Restrictions(problem, groups, bounds, constraints)
        runner = Runner(problem, Engine(engine, mode), ranks_of(comm, clock))
        self._loss, self._params, self._inputs = problem.loss, restrictions.trained, problem.inputs
        vars(self)["downhill trainer"] = Trainer(self, restrictions, runner, options)

    # What users call.

    def iterate(
        self, train: Any = None, valid: Any = None, max_updates: int | None = None, **options: Any
    ) -> Iterator[tuple[Monitors, Monitors]]:
        """Train, and yield the training and the latest validation monitors after each epoch.

        Args:
            train: A :class:`Dataset`, an iterable of batches, a whole array for each of several
                inputs, or None if the loss has no inputs.
            valid: The same, for validation. The default is `train`.
            max_updates: The most epochs to run.
            options: Options of the rule and of the run, and for whole arrays `batch_size`.
        """
        return _new_run(self, train, valid, max_updates, options).epochs(watched=True)

    def minimize(
        self, train: Any = None, valid: Any = None, max_updates: int | None = None, **options: Any
    ) -> Result:
        """Run `iterate` to its end."""
        if type(self).iterate is Optimizer.iterate:
            epochs = _new_run(self, train, valid, max_updates, options).epochs(watched=False)
        else:
            epochs = self.iterate(train, valid, max_updates=max_updates, **options)
        for _ in epochs:
            pass
        return trainer_of(self).run.result()

    def evaluate(self, dataset: Any = None, batch_size: int | None = None) -> Monitors:
        """The mean of the loss and of each monitor over `dataset`. Nothing in the model changes.

        Whole arrays give the values on all rows at once, unless they are cut by a `batch_size`.
        """
        return trainer_of(self).evaluate(dataset, batch_size)

    def predict(
        self, outputs: Any, data: Any = None, batch_size: int | None = None, axis: Any = 0
    ) -> Any:
        """The values of an expression, or of a list or dict of them, for all rows in order.

        They are computed as validation would, in batches wherever that changes nothing.

        Args:
            data: Whole arrays for the inputs that `outputs` need, or a :class:`Dataset`.
            axis: As for :class:`Dataset`.
        """
        if isinstance(outputs, Mapping):
            return dict(zip(outputs, self.predict(list(outputs.values()), data, batch_size, axis)))
        several = isinstance(outputs, (list, tuple))
        values = trainer_of(self).predict(outputs if several else [outputs], data, batch_size, axis)
        return values if several else values[0]

    @_whole_step
    def get_updates(self, **options: Any) -> Pairs:
        """One step of the rule, as ``(shared variable, new value)`` pairs for ``function()``."""
        context = context_of(self)
        context.prepare(options)
        return context.new_values({p: context.pairs_for(p, g) for p, g in self._differentiate()})

    def set_params(self, targets: Any = None) -> None:
        """Set the parameters to a list of values, or with None or ``'best'`` to the best seen."""
        trainer = trainer_of(self)
        if targets is None or (isinstance(targets, str) and targets == "best"):
            trainer.best.restore()
            return
        params, values = trainer.problem.params, list(targets)
        shapes = list(shapes_of(params).values())
        found = [np.shape(value) for value in values]
        if found != shapes:
            raise ValueError(f"targets must be 'best' or arrays of shapes {shapes}, found {found}")
        for param, value in zip(params, values):
            param.set_value(np.array(value, param.dtype), borrow=True)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model, the optimizer's state and the best parameters to `path`."""
        files.save(trainer_of(self), path)

    def load(self, path: str | os.PathLike) -> None:
        """Take up what `save` wrote, or what a run with ``checkpoint=path`` left."""
        files.load(trainer_of(self), path)

    def load_weights(self, path: str | os.PathLike, params: Any = None) -> None:
        """Take only the model's values, from a checkpoint of any rule.

        Args:
            params: The ones to take: a variable, a name pattern or a list of these.
        """
        files.load_weights(trainer_of(self), path, params)

    def reset(self) -> None:
        """Forget the optimizer's state: momentum, running means and the step count."""
        trainer_of(self).reset()

    @property
    def stop_reason(self) -> str | None:
        """Why the latest run ended, if it has."""
        run = trainer_of(self).run
        return run.state.stop_reason if run else None

    # What subclasses override or call.

    def _prepare(self, **options: Any) -> None:
        """Take the rule's options, and pass the rest on with ``super()._prepare(**options)``."""
        context_of(self).settle(options)

    def _get_updates_for(self, param: Variable, grad: Variable) -> Pairs:
        """Yield `param` with the amount to subtract, and any state with its new value."""
        raise NotImplementedError(f"{type(self).__name__} must define _get_updates_for")

    def _differentiate(self) -> Pairs:
        """Each parameter with its gradient: looked ahead, accumulated and clipped."""
        return context_of(self).differentiate().items()

    # Options as attributes.

    def __getattr__(self, name: str) -> Any:
        context = latest_context(self)
        if context and name in NAMES:
            return getattr(context.settings, NAMES[name])
        try:
            config = trainer_of(self).config
            return {**config.restrictions.given, **config.asked}[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to an option takes effect from the next epoch, and is the default after."""
        context, method = latest_context(self), _calling_method(self)
        original = name in NAMES and OPTIONS[NAMES[name]].original
        if context and context.building:
            if original:
                setattr(context.settings, NAMES[name], value)
                return
        elif "downhill trainer" in vars(self) and (original or method != "__init__"):
            config = trainer_of(self).config
            if config.assign(name, value):
                return
            if not (method or hasattr(self, name)):
                config.check_attribute(name)
        super().__setattr__(name, value)


def _calling_method(optimizer: Optimizer) -> str | None:
    """The method of `optimizer` that is assigning to an attribute, if one of its own is."""
    frame = sys._getframe(2)
    code = frame.f_code
    own = code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is optimizer
    return code.co_name if own and hasattr(type(optimizer), code.co_name) else None


def _new_run(
    optimizer: Optimizer, train: Any, valid: Any, max_updates: int | None, options: dict[str, Any]
) -> Run:
    if max_updates is not None:
        options = {**options, "max_updates": max_updates}
    trainer = trainer_of(optimizer)
    overridden = type(optimizer).evaluate is not Optimizer.evaluate
    return Run(
        trainer, *trainer.feeds(train, valid, options), optimizer.evaluate if overridden else None
    )
