"""Reading files of earlier format versions."""

from __future__ import annotations

import re

from ... import graph
from ...data.values import Tree
from ...graph import Variable
from ...updates.problem import Problem, unique_names
from ...util import find_inputs_and_params


def upgraded(tree: Tree, problem: Problem, whole: bool = True) -> Tree:
    """`tree` in today's format. Unless it is `whole`, `problem` may be only like its model."""
    if tree["version"] > 1:
        return tree
    # Version 1 numbered the variables of one name in the order of `params`, and knew no others.
    variables = _saved_in_version_1(tree, problem)
    old = [
        v.name or (f"unnamed{i}" if v not in problem.state else "state")
        for i, v in enumerate(variables)
    ]
    names = dict(zip(unique_names(old), map(problem.names.get, variables)))
    if whole and names.keys() != tree["model"].keys():
        names = {}
    tree = _renamed(tree, names, variables)
    # What is data today was a parameter then, and pytensor-ml's statistics weren't saved.
    gone = [name for name, new in names.items() if new is None]
    absent = [problem.names[v] for v in problem.state if v not in variables]
    return {**tree, "fixed": {}, "omitted": [*gone, *absent], "columns": [], "version": 2}


def _saved_in_version_1(tree: Tree, problem: Problem) -> list[Variable]:
    state = [v for v in problem.state if v in problem.declared_updates or _updates_itself(v)]
    if problem.params_given:
        return [*problem.params, *state]
    floats = [
        v for v in find_inputs_and_params(problem.written_loss)[1] if v not in problem.updates
    ]
    held = {name.partition("#")[0] for name in tree["model"]}
    count = len(tree["model"]) - len(state)
    also = [v for v in floats if v.name in held or not v.name and count > len(problem.params)]
    return [*graph.by_creation({*problem.params, *also}), *state]


def _updates_itself(variable: Variable) -> bool:
    return getattr(variable, "default_update", None) is not None


def _renamed(tree: Tree, names: dict[str, str | None], variables: list[Variable]) -> Tree:
    tree = dict(tree)
    for part in filter(tree.get, ("model", "best", "unaveraged")):
        tree[part] = {names.get(k, k): v for k, v in tree[part].items() if names.get(k, k)}
    if "optimizer" in tree:
        moved = {_state_name(k, names, variables): v for k, v in tree["optimizer"].items()}
        tree["optimizer"] = {**tree["optimizer"], **moved}
    if "resume" in tree:
        tree["resume"] = _renamed(tree["resume"], names, variables)
    if "ranks" in tree:
        tree["ranks"] = {k: _renamed(own, names, variables) for k, own in tree["ranks"].items()}
    if "run" in tree:
        tree["run"] = _with_monitors_renamed(tree["run"], names)
    return tree


def _state_name(name: str, names: dict[str, str | None], variables: list[Variable]) -> str:
    """`shared_like` put the number after the suffix, and the built-in rules put it before."""
    stem, mark, number = name.rpartition("#")
    stem, place = (stem, int(number) - 1) if mark and number.isdigit() else (name, 0)
    owners = [(str(v.name), new) for v, new in zip(variables, names.values())]
    prefixes = [p for p in {*names, *(own for own, _ in owners)} if stem.startswith(f"{p}_")]
    if not prefixes:
        return name
    prefix = max(prefixes, key=len)
    alike = [new for own, new in owners if own == prefix] or [names[prefix]]
    return f"{alike[place]}{stem[len(prefix) :]}" if place < len(alike) else name


def _with_monitors_renamed(run: Tree, names: dict[str, str | None]) -> Tree:
    def renamed(monitor: str) -> str:
        def new(found: re.Match) -> str:
            return (
                found[0]
                if found[1].startswith("unnamed")
                else f"grad({names.get(found[1], found[1])})"
            )

        return re.sub(r"grad\((.*)\)$", new, monitor)

    run = dict(run)
    for part in run.keys() & {"train", "valid", "best_valid"}:
        run[part] = {renamed(name): value for name, value in run[part].items()}
    if "columns" in run.get("history", ()):
        run["history"] = {
            **run["history"],
            "columns": list(map(renamed, run["history"]["columns"])),
        }
    return run
