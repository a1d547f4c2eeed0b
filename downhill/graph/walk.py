"""Traversals. Both libraries link variables and nodes in the same way."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

Variable = Any
Node = Any


def nodes(outputs: Iterable[Variable], stop: Container[Variable] = ()) -> list[Node]:
    """The nodes that compute `outputs` from leaves and from `stop`, each after its inputs."""
    order: list[Node] = []
    seen = set()
    stack = [(variable, False) for variable in reversed(list(outputs))]
    while stack:
        variable, ready = stack.pop()
        node = variable.owner
        if ready:
            order.append(node)
        elif node is not None and node not in seen and variable not in stop:
            seen.add(node)
            stack.append((variable, True))
            stack.extend((parent, False) for parent in reversed(node.inputs))
    return order


def leaves(outputs: Iterable[Variable], stop: Container[Variable] = ()) -> list[Variable]:
    """The inputs and shared variables that `outputs` depend on, other than through `stop`."""
    outputs = list(outputs)
    used = outputs + [parent for node in nodes(outputs, stop) for parent in node.inputs]
    return [
        variable
        for variable in dict.fromkeys(used)
        if variable.owner is None and variable not in stop and not hasattr(variable, "data")
    ]


def by_creation(variables: Iterable[Variable]) -> list[Variable]:
    return sorted(variables, key=lambda variable: int(variable.auto_name.rpartition("_")[2]))


def rebuild(
    outputs: Sequence[Variable],
    copies: dict[Variable, Variable],
    rewrite: Callable[[Node], Variable | list[Variable] | None] | None = None,
) -> list[Variable]:
    """Copy `outputs` with the substitutions in `copies`, which gains every copied variable.

    Calls that pass the same `copies` share their common parts. `rewrite` may return a
    replacement for a node's last output, or a list for all of them.
    """
    for old in nodes(outputs, copies):
        node = old
        if any(parent in copies for parent in old.inputs):
            parents = [copies.get(parent, parent) for parent in old.inputs]
            node = old.clone_with_new_inputs(parents, strict=False)
            for before, after in zip(old.outputs, node.outputs):
                copies.setdefault(before, after)
        replacement = rewrite(node) if rewrite else None
        if isinstance(replacement, list):
            copies.update(zip(old.outputs, replacement))
        elif replacement is not None:
            copies[old.outputs[-1]] = replacement
    return [copies.get(output, output) for output in outputs]
