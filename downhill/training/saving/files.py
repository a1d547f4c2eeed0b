"""Writing and reading a trainer's state. Under MPI, all ranks call each function together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...data.values import Tree, assign
from ...messages import CheckpointError
from ...updates.restrictions import select
from ..trainer import Trainer
from . import archive
from .migration import upgraded

# The parts in which ranks differ, apart from the model's state.
_OWN = ("random", "data", "callbacks")


def save(trainer: Trainer, path: Any) -> None:
    write(trainer, resolved(path), trainer.state_dict())


def load(trainer: Trainer, path: Any) -> None:
    path = resolved(path)
    tree = own_part(trainer, read(trainer, path))
    with blaming(path):
        trainer.load_state_dict(tree, with_fixed=True)


def load_weights(trainer: Trainer, path: Any, chosen: Any) -> None:
    path, problem, data = resolved(path), trainer.problem, trainer.config.restrictions.data
    names = {v: name for v, name in problem.names.items() if v not in data}
    wanted = list(names) if chosen is None else select(names, "params", chosen)

    def weights(outline: Tree) -> Tree:
        tree = upgraded(outline, problem, whole=False)
        held = {**tree["fixed"], **tree["model"]}
        for variable in wanted:
            name = names[variable]
            if name in held:
                trainer.check_value(name, held[name], variable)
            elif (
                chosen is not None or variable not in problem.fixed and name not in tree["omitted"]
            ):
                raise CheckpointError(f"has no {name}, only {', '.join(held)}; choose with params=")
        return {names[v]: held[names[v]] for v in wanted if names[v] in held}

    assign({names[v]: v for v in wanted}, _read(trainer, path, weights))


def rule_of(path: Any) -> str | None:
    """The rule that wrote the checkpoint at `path`, if there is a sound one."""
    with suppress(OSError, TypeError, CheckpointError):
        return archive.read(resolved(path), lambda outline: {"rule": outline["rule"]})["rule"]
    return None


def resolved(path: Any, argument: str = "path") -> str:
    """The file that `path` names now, whatever the working directory becomes."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise TypeError(f"{argument} must be the path of a file, found {path!r}")
    real = os.path.realpath(path)
    if os.path.exists(real) and not os.path.isfile(real):
        raise ValueError(f"{argument}: {path} isn't a regular file; give the path of one")
    return real


@contextmanager
def blaming(path: str) -> Iterator[None]:
    """Put the file's name in what is said of its contents."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{path} {error}; or give another path") from error.__cause__


def write(trainer: Trainer, path: str, tree: Tree) -> None:
    """Write each rank's `tree` to one file."""
    whole = joined(trainer, tree)
    trainer.ranks.on_first(lambda: archive.write(path, whole))


def read(trainer: Trainer, path: str) -> Tree:
    def checked(outline: Tree) -> Tree:
        tree = upgraded(outline, trainer.problem)
        trainer.check(tree)
        trainer.check(archive.merged(tree, tree.get("resume", {})))
        return tree

    return _read(trainer, path, checked)


def joined(trainer: Trainer, tree: Tree) -> Tree:
    """On rank 0, its own tree, and under ``'ranks'`` what each other rank has of its own."""
    state = {trainer.problem.names[v] for v in trainer.problem.state}
    own: Tree = {part: tree[part] for part in _OWN if part in tree}
    for part in ("model", "best"):
        own[part] = tree[part] and {k: v for k, v in tree[part].items() if k in state}
    if "run" in tree:
        own["run"] = {"draws": tree["run"]["draws"]}
    others = trainer.ranks.gather(own)[1:]
    return {**tree, "ranks": {str(rank): part for rank, part in enumerate(others, 1)}}


def own_part(trainer: Trainer, tree: Tree) -> Tree:
    return archive.merged(tree, tree["ranks"].get(str(trainer.ranks.rank), {}))


def _read(trainer: Trainer, path: str, choose: Callable[[Tree], Tree]) -> Tree:
    with blaming(path):
        return trainer.ranks.on_first(lambda: archive.read(path, choose))
