"""What an optimizer holds between runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from ..data.binding import Binding
from ..data.dataset import DEFAULT_BATCH_SIZE, Dataset
from ..data.feeds import ArrayFeed, Feed, feed_for
from ..data.values import Tree, as_rng, assign, kind, values_of
from ..graph import Variable
from ..messages import CheckpointError, warn
from ..methods.distributed import Distributed
from ..methods.evaluation import Evaluator, Monitors
from ..methods.full_batch import FullBatch
from ..methods.method import Method
from ..methods.pacing import Runner
from ..methods.prediction import Predictor
from ..methods.snapshot import Snapshot
from ..methods.stochastic import Stochastic
from ..updates.builder import Batching
from ..updates.configuration import Configuration
from ..updates.options import DATA_OPTIONS, keywords
from ..updates.restrictions import Restrictions

_MOST_ROWS = 1024  # in a batch, where cutting changes no result
_MOST_PREDICTORS = 8


class Trainer:
    """Attributes:
    method: What trains. It exists from the first run on, since options decide its kind.
    best: The best parameters of the latest run.
    run: The latest run.
    """

    method: Method

    def __init__(
        self, rule: Any, restrictions: Restrictions, runner: Runner, defaults: dict
    ) -> None:
        self.name, self.problem = type(rule).__name__, restrictions.problem
        self.config = Configuration(rule, restrictions, defaults)
        self.runner, self.ranks = runner, runner.ranks
        self.evaluator = Evaluator(self.runner)
        self.binding = Binding(self.problem.library, self.problem.inputs, self.problem.find_rows)
        self.best = Snapshot()
        self.run: Any = None
        self._predictors: dict[tuple, Predictor] = {}
        #: The saved state of the method, until there is a method with a place for all of it.
        self._waiting: Tree | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "run": None, "_predictors": {}}

    @property
    def has_run(self) -> bool:
        return hasattr(self, "method")

    def learnt(self, before: Collection[Variable]) -> list[Variable]:
        """What training changes in the model, after what it has changed `before`."""
        problem = self.problem
        state = [v for v in problem.state if v not in problem.settings]
        return list(dict.fromkeys([*before, *self.config.restrictions.trained, *state]))

    # Data and options.

    def feeds(self, train: Any, valid: Any, options: dict[str, Any]) -> tuple[Feed, Feed | None]:
        """Take a run's data and options. The second feed is None if nothing is held out."""
        cutting = {name: options[name] for name in DATA_OPTIONS if name in options}
        cutting = {
            k: v
            for k, v in cutting.items()
            if k not in keywords(type(self.config.rule), "_prepare")
        }
        held_out = valid is not None and valid is not train
        given = {"train": train, "valid": valid} if held_out else {"train": train}
        data = {name: self.as_dataset(x, name, cutting) for name, x in given.items()}
        if data["train"] is not train:
            options = {name: value for name, value in options.items() if name not in cutting}
        rng = options.get("rng", self.config.defaults.get("rng"))
        for dataset in data.values():
            if isinstance(dataset, Dataset) and not dataset.seeded and rng is not None:
                dataset.rng, dataset.seeded = as_rng(rng), True
        feeds = [feed_for(x, self.binding, name) for name, x in data.items()]
        shared = [variable for feed in feeds for variable in feed.shared]
        batching = Batching(feeds[0].rows, self.ranks.size > 1)
        # All ranks must make the same choices, whatever their shards.
        workload = self.ranks.agree(feeds[0].workload._replace(held_out=held_out))
        self.config.begin(options, batching, workload, shared)
        self.refresh()
        suited = [self.method.suited(feed) for feed in feeds]
        return suited[0], suited[1] if held_out else None

    def as_dataset(self, data: Any, name: str, cutting: Mapping[str, Any]) -> Any:
        """A Dataset of `data` if that is whole arrays, and otherwise `data`, which is batches."""
        binding = self.binding
        one_batch = isinstance(data, Mapping) or hasattr(data, "shape")
        if not (binding.holds_whole_arrays(data) or one_batch and "batch_size" in cutting):
            return data
        return Dataset(
            binding.as_list(data),
            name,
            cutting.get("batch_size", DEFAULT_BATCH_SIZE),
            cutting.get(f"{name}_batches"),
            cutting.get("axis", 0),
            shuffle=cutting.get("shuffle", "auto"),
        )

    def refresh(self) -> None:
        """Make the method stand for the options as they are now."""
        if not self.config.stale:
            return
        with self.ranks.clock.stopped("building the step"):
            context = self.config.rebuild()
            kind = (
                FullBatch if context.solver else Distributed if self.ranks.size > 1 else Stochastic
            )
            method = (
                self.method if self.has_run and type(self.method) is kind else kind(self.runner)
            )
            self.config.stale = True  # in case the method refuses
            method.adopt(context)
            self.method, self.config.stale = method, False
        if self.best:
            self.best.extend(self.learnt(()))

    def evaluate(self, data: Any, batch_size: int | None) -> Monitors:
        given = {} if batch_size is None else {"batch_size": batch_size}
        feed = feed_for(self.as_dataset(data, "dataset", given), self.binding, "dataset", True)
        whole_arrays = self.binding.holds_whole_arrays(data) and not given
        if isinstance(feed, ArrayFeed) and (whole_arrays or self.config.is_solver):
            feed = feed.whole()
            if feed.size > _MOST_ROWS and self.problem.reports_means(feed.batch_shapes):
                feed.dataset.batch_size = _MOST_ROWS
        return self.evaluator.measure(feed.for_measuring(also_trained=False))

    def predict(self, outputs: Sequence[Variable], *data: Any) -> list[Any]:
        key = tuple(outputs)
        if key not in self._predictors:
            self._predictors = dict(list(self._predictors.items())[-_MOST_PREDICTORS:])
            self._predictors[key] = Predictor(self.runner, self.evaluator, self.binding, key)
        with self.method.model_in_place() if self.run and not self.run.ended else nullcontext():
            return self._predictors[key](*data)

    def reset(self) -> None:
        self._waiting = None
        if self.has_run:
            self.method.reset(self.config.untrained)

    # What a checkpoint holds of it.

    def state_dict(self) -> Tree:
        problem, data = self.problem, self.config.restrictions.data
        names = problem.names

        def saved(variables: list[Variable]) -> Tree:
            return values_of({names[v]: v for v in variables if v not in data})

        waiting = self._waiting or {
            "optimizer": self.method.saved_state() if self.has_run else {},
            "hypers": {name: hyper.state_dict() for name, hyper in self.config.hypers.items()},
            "unaveraged": self.method.unaveraged.state_dict(names) if self.has_run else None,
        }
        return {
            "rule": self.name,
            "model": saved([*problem.params, *problem.state]),
            "fixed": saved(problem.fixed),
            "omitted": [name for v, name in names.items() if v in data],
            "random": values_of(problem.named_generators),
            "columns": [slot.columns for slot in self.binding.slots],
            "best": self.best.state_dict(names),
            **{part: waiting[part] for part in ("optimizer", "hypers", "unaveraged")},
        }

    def check(self, tree: Tree) -> None:
        """Refuse what doesn't fit. Only the shapes and dtypes of `tree`'s arrays are read."""
        problem = self.problem
        if tree["rule"] != self.name:
            raise CheckpointError(f"is a checkpoint of {tree['rule']}, not of {self.name}")
        variables = {name: v for v, name in problem.names.items()}
        data = self.config.restrictions.data
        needed = [problem.names[v] for v in (*problem.params, *problem.state) if v not in data]
        held = {*tree["model"], *tree["fixed"], *tree["omitted"]}
        if not (held.issuperset(needed) and tree["model"].keys() <= variables.keys()):
            raise _mismatch("it holds", tree["model"], "this model has", needed)
        if tree["random"].keys() != problem.named_generators.keys():
            raise _mismatch("it holds", tree["random"], "this model has", problem.named_generators)
        trained = {name: x for name, x in tree["fixed"].items() if name in needed}
        for part in (tree["model"], trained, tree["best"] or {}, tree["unaveraged"] or {}):
            for name, saved in part.items():
                self.check_value(name, saved, variables[name])
        for name, saved in tree["random"].items():
            _check_kind(name, saved, problem.named_generators[name].get_value(borrow=True))

    def check_value(self, name: str, saved: Any, variable: Variable) -> None:
        # The model's own state may change its shape with the batch.
        free = variable in self.problem.state and len(saved.shape) == variable.ndim
        if not (
            free and saved.dtype == variable.dtype or variable in self.config.restrictions.data
        ):
            _check_kind(name, saved, variable.get_value(borrow=True))

    def load_state_dict(
        self, tree: Tree, with_fixed: bool, first_asked: Tree | None = None
    ) -> None:
        """`with_fixed` also sets the arrays that aren't trained. `first_asked` is given by a run
        that resumes, whose method is ready."""
        problem, data = self.problem, self.config.restrictions.data
        self._check_method_state(tree)
        names = {v: name for v, name in problem.names.items() if v not in data}
        values = {**tree["fixed"], **tree["model"]}
        for variable in filter(names.__contains__, problem.fixed):
            name, here = names[variable], kind(variable.get_value(borrow=True))
            if not with_fixed:
                del names[variable]
            elif name in values and kind(values[name]) != here:
                warn(
                    f"{name} is {here}, but {kind(values.pop(name))} in the file; it is not loaded"
                )
        assign({name: v for v, name in names.items()}, values)
        assign(problem.named_generators, tree["random"])
        for slot, columns in zip(self.binding.slots, tree["columns"]):
            slot.columns = columns or slot.columns
        self.best.load_state_dict(tree["best"], names)
        self.reset()
        self._waiting = tree
        fits = self.has_run and tree["optimizer"].keys() <= self.method.saved_state().keys()
        if fits or first_asked is not None:
            # There is nothing to wait for, and a run may be under way.
            self.take_up_waiting(first_asked)

    def take_up_waiting(self, first_asked: Tree | None = None) -> None:
        """A hyperparameter goes back to its saved value, unless the user now asks for another.

        `first_asked` is what they asked for, where that has since been assigned over.
        """
        tree, self._waiting = self._waiting, None
        if tree is None:
            return
        self._check_method_state(tree)
        self.method.load_state(tree["optimizer"])
        self.method.unaveraged.load_state_dict(tree["unaveraged"], self.problem.names)
        for name, hyper in self.config.hypers.items():
            asked, saved = hyper.state_dict()["asked"], tree["hypers"].get(name)
            if saved and saved["asked"] == (first_asked or {}).get(name, asked):
                hyper.load_state_dict(saved)

    def _check_method_state(self, tree: Tree) -> None:
        """As between two runs, the options may have added or dropped state, but not changed it."""
        if self.has_run and not self.method.measures_all_data:
            for name, value in self.method.saved_state().items():
                if name in tree["optimizer"]:
                    _check_kind(name, tree["optimizer"][name], value)


def _mismatch(there: str, theirs: Any, here: str, ours: Any) -> CheckpointError:
    theirs, ours = (x if isinstance(x, str) else ", ".join(x) or "none" for x in (theirs, ours))
    return CheckpointError(
        f"is the checkpoint of another model: {there} {theirs}, and {here} {ours}"
    )


def _check_kind(name: str, saved: Any, value: Any) -> None:
    if kind(saved) != kind(value):
        raise _mismatch(f"its {name} is", kind(saved), "this model's is", kind(value))
