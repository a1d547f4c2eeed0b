"""What an optimizer holds between runs, as a tree for the file; and `save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import graph
from ...graph import Variable
from ...updates.hyper import Hyper, is_number
from ...updates.problem import Problem, unique_names
from ..parallel import team_of
from ..stopping import Snapshot
from . import archive
from .archive import CheckpointError, Tree
from .values import assign, kind, values_of

if TYPE_CHECKING:
    from ...base import Optimizer
    from ..trainer import Trainer

#: The parts of a tree that wait for the next run, because its options decide what state there is.
_WAITING = ("optimizer", "hypers")


def save(optimizer: Optimizer, path: Any) -> None:
    write(optimizer, resolved(path), capture(optimizer))


def load(optimizer: Optimizer, path: Any) -> None:
    path = resolved(path)
    take_up(optimizer, path, own_part(optimizer, read(optimizer, path)))


def take_up(optimizer: Optimizer, path: str, tree: Tree) -> None:
    check_state(optimizer, path, tree)
    restore_model(optimizer, tree)
    parked = optimizer._trainer.parked
    optimizer.reset()
    optimizer._trainer.parked = parked
    optimizer._loaded = {"path": path, **{part: tree[part] for part in _WAITING}}
    compiled = optimizer._compiled_for is not None
    if compiled and tree["optimizer"].keys() <= _state_variables(optimizer).keys():
        take_up_loaded(optimizer)  # there is nothing to wait for, and a run may be under way


def take_up_loaded(optimizer: Optimizer) -> None:
    loaded, optimizer._loaded = optimizer._loaded, None
    if loaded:
        check_state(optimizer, loaded["path"], loaded)
        restore_state(optimizer, loaded)


def resolved(path: Any, argument: str = "path") -> str:
    """The file that `path` names now, whatever the working directory becomes."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise TypeError(f"{argument} must be the path of a file, found {path!r}")
    real = os.path.realpath(path)
    if os.path.exists(real) and not os.path.isfile(real):
        raise ValueError(f"{argument}: {path} isn't a regular file; give the path of one")
    return real


def write(optimizer: Optimizer, path: str, tree: Tree) -> None:
    """Write each rank's `tree` to one file."""
    team = team_of(optimizer._trainer)
    whole = joined(optimizer, tree)
    team.on_first(lambda: archive.write(path, whole))


def read(optimizer: Optimizer, path: str) -> Tree:
    team = team_of(optimizer._trainer)
    return team.on_first(lambda: archive.read(path, lambda t: _check_model(optimizer, path, t)))


def joined(optimizer: Optimizer, tree: Tree) -> Tree:
    """On rank 0, its own tree, and under ``'ranks'`` what each other rank has of its own."""
    problem = optimizer._problem
    params = {name for name, v in model_variables(problem).items() if v in problem.names}
    own: Tree = {part: tree[part] for part in ("random", "data", "callbacks") if part in tree}
    for part in ("model", "best"):
        own[part] = tree[part] and {k: v for k, v in tree[part].items() if k not in params}
    others = team_of(optimizer._trainer).gather(own)[1:]
    return {**tree, "ranks": {str(rank): part for rank, part in enumerate(others, 1)}}


def own_part(optimizer: Optimizer, tree: Tree) -> Tree:
    return archive.merged(tree, tree["ranks"].get(str(team_of(optimizer._trainer).rank), {}))


def capture(optimizer: Optimizer) -> Tree:
    trainer, problem = optimizer._trainer, optimizer._problem
    model = model_variables(problem)
    names = {variable: name for name, variable in model.items()}

    def copies(snapshot: Snapshot | None) -> Tree | None:
        if snapshot is None:
            return None
        return {names[v]: np.asarray(value) for v, value in snapshot.values.items()}

    waiting = optimizer._loaded or {
        "optimizer": values_of(_state_variables(optimizer)),
        "hypers": {
            name: {"asked": asked, "values": [v.get_value().item() for v in hyper.variables]}
            for name, (hyper, asked) in hypers(optimizer).items()
        },
    }
    return {
        "rule": type(optimizer).__name__,
        "model": values_of(model),
        "random": values_of(_named(problem.generators, "generator")),
        "best": copies(trainer.best),
        "unaveraged": copies(trainer.parked),
        **{part: waiting[part] for part in _WAITING},
    }


def restore_model(optimizer: Optimizer, tree: Tree) -> None:
    trainer, problem = optimizer._trainer, optimizer._problem
    model = model_variables(problem)

    def snapshot(values: Tree | None) -> Snapshot | None:
        if values is None:
            return None
        kept = Snapshot(())
        kept.values = {model[name]: value for name, value in values.items()}
        return kept

    assign(model, tree["model"])
    assign(_named(problem.generators, "generator"), tree["random"])
    trainer.best, trainer.parked = snapshot(tree["best"]), snapshot(tree["unaveraged"])


def check_state(optimizer: Optimizer, path: str, tree: Tree) -> None:
    """As between two runs, the options may have added or dropped state, but not changed it."""
    for name, variable in _state_variables(optimizer).items():
        if name in tree["optimizer"]:
            _check_kind(path, name, tree["optimizer"][name], variable)


def restore_state(optimizer: Optimizer, tree: Tree, first_asked: Tree | None = None) -> None:
    """A hyperparameter goes back to its saved value, unless the user now asks for another.

    `first_asked` is what they asked for, where that has since been assigned over.
    """
    assign(_state_variables(optimizer), tree["optimizer"])
    for param, mean in optimizer._trainer.builder.averages.items():
        if mean.name not in tree["optimizer"]:
            mean.set_value(param.get_value(), borrow=True)
    for name, (hyper, asked) in hypers(optimizer).items():
        saved = tree["hypers"].get(name)
        if saved and saved["asked"] == (first_asked or {}).get(name, asked):
            for variable, value in zip(hyper.variables, saved["values"]):
                variable.set_value(np.asarray(value, variable.dtype))


def hypers(optimizer: Optimizer) -> dict[str, tuple[Hyper, Any]]:
    """Each hyperparameter, with what was asked for it."""
    found = optimizer._trainer.builder.hypers if optimizer._compiled_for is not None else {}
    return {
        name if group is None else f"{name} of group {group}": (hyper, plain(hyper.asked))
        for (name, group), hyper in found.items()
    }


def plain(option: Any) -> Any:
    """An option's value for JSON. All schedules and expressions look alike."""
    if graph.is_shared(option):
        option = option.get_value()
    if is_number(option):
        return np.asarray(option).item()
    return option if option is None or isinstance(option, str) else "symbolic"


def model_variables(problem: Problem) -> dict[str, Variable]:
    names = [*problem.names.values(), *(v.name or "state" for v in problem.state)]
    return dict(zip(unique_names(names), [*problem.params, *problem.state]))


def _state_variables(optimizer: Optimizer) -> dict[str, Variable]:
    return {} if optimizer._compiled_for is None else rule_variables(optimizer._trainer)


def rule_variables(trainer: Trainer) -> dict[str, Variable]:
    """All that the step updates and the model doesn't, a rule's random generators included."""
    known = {*trainer.state.values(), *trainer.problem.params, *trainer.problem.updates}
    implicit = [v for v in trainer._steps["training"].updates if v not in known]
    return {**_named(implicit, "implicit"), **trainer.state}


def _named(variables: list[Variable], prefix: str) -> dict[str, Variable]:
    return {f"{prefix}{i}": variable for i, variable in enumerate(variables)}


def _check_model(optimizer: Optimizer, path: str, outline: Tree) -> None:
    problem, rule = optimizer._problem, type(optimizer).__name__
    if outline["rule"] != rule:
        raise CheckpointError(
            f"{path} is a checkpoint of {outline['rule']}, not of {rule}; give another path"
        )
    model, generators = model_variables(problem), _named(problem.generators, "generator")
    for tree in (outline, archive.merged(outline, outline.get("resume", {}))):
        _check_names(path, tree["model"], model)
        _check_names(path, tree["random"], generators)
        for part in ("model", "best", "unaveraged", "random"):
            for name, saved in (tree[part] or {}).items():
                variable = generators[name] if part == "random" else model[name]
                # The model's own state may change its shape with the batch.
                fits = variable in problem.state and len(saved.shape) == variable.ndim
                if not (fits and saved.dtype == variable.dtype):
                    _check_kind(path, name, saved, variable)


def _check_names(path: str, saved: Tree, variables: Mapping[str, Variable]) -> None:
    if saved.keys() != variables.keys():
        there, here = (", ".join(names) or "none" for names in (saved, variables))
        raise CheckpointError(
            f"{path} is the checkpoint of another model: it holds {there}, and this model has "
            f"{here}; give another path"
        )


def _check_kind(path: str, name: str, saved: Any, variable: Variable) -> None:
    there, here = kind(saved), kind(variable.get_value(borrow=True))
    if there != here:
        raise CheckpointError(
            f"{path} is the checkpoint of another model: its {name} is {there}, and this "
            f"model's is {here}; give another path"
        )
