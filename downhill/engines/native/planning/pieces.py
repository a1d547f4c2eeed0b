"""Elementwise work on arrays that are cut up or joined, done piece by piece.

The gates of a recurrent cell are such pieces. Apart they have one shape, and share a loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from .. import tensor as t
from ..rebuilding import elementwise, rebuilt
from ..tensor import Tensor
from .statements import WIDE

_MOST_PIECES = 6


def in_pieces(roots: Sequence[Tensor]) -> list[Tensor]:
    return _cut_early(_join_late(roots))


def _columns(x: Tensor, start: int, length: int) -> Tensor:
    return x if x.shape[-1] == 1 else t.part(x, x.ndim - 1, start, length)


def _is_formula(x: Tensor) -> bool:
    return x.is_elementwise and x.op not in ("broadcast", "copy")


def _join_late(roots: Sequence[Tensor]) -> list[Tensor]:
    order = t.in_order(roots)
    users = t.count_uses(roots, order)
    new: dict[Tensor, Tensor] = {}
    for x in order:
        new[x] = rebuilt(x, args := [new[arg] for arg in x.args])
        for join in (new[arg] for arg in x.args if _is_formula(x) and users[arg] == 1):
            is_whole = join.op == "join" and join.shape == x.shape and join.attr == x.ndim - 1
            if is_whole and len(join.args) <= _MOST_PIECES:
                places = [(start, piece.shape) for start, piece in t.pieces(join)]
                if all(shape[-1] >= WIDE for _, shape in places):
                    parts = [
                        t.broadcast(elementwise(x, [_columns(y, i, s[-1]) for y in args]), s)
                        for i, s in places
                    ]
                    new[x] = t.concatenate(parts, x.ndim - 1)
    return [new[root] for root in roots]


def _cut_early(roots: Sequence[Tensor]) -> list[Tensor]:
    order = t.in_order(roots)
    #: The runs of columns that are wanted of each tensor. None stands for any other use.
    wanted: defaultdict[Tensor, dict] = defaultdict(dict, {root: {None: None} for root in roots})
    apart = set()
    for x in reversed(order):
        if _is_formula(x) and None not in wanted[x] and _are_apart(list(wanted[x])):
            apart.add(x)
        for arg in x.args:
            passes = x in apart and arg.shape[-1] > 1
            wanted[arg].update(wanted[x] if passes else {_run_of_columns(x): None})
    new: dict[Tensor, Tensor] = {}
    parts: dict[tuple, Tensor] = {}

    def part(x: Tensor, run: tuple[int, int]) -> Tensor:
        return parts[x, run] if x in apart else _columns(new[x], *run)

    for x in order:
        if x in apart:
            for run in wanted[x]:
                found = elementwise(x, [part(arg, run) for arg in x.args])
                parts[x, run] = t.broadcast(found, (*x.shape[:-1], run[1]))
        elif run := _run_of_columns(x):
            new[x] = part(x.args[0], run)
        else:
            new[x] = rebuilt(x, [new[arg] for arg in x.args])
    return [new[root] for root in roots]


def _are_apart(runs: list[tuple[int, int]]) -> bool:
    runs.sort()
    overlap = any(sum(run) > start for run, (start, _) in zip(runs, runs[1:]))
    return not overlap and len(runs) <= _MOST_PIECES


def _run_of_columns(x: Tensor) -> tuple[int, int] | None:
    """The start and the length of the columns that `x` takes, if it takes all else."""
    if x.op != "gather" or not x.ndim or x.shape[-1] < WIDE or x.shape[:-1] != x.args[0].shape[:-1]:
        return None
    starts = t.corner(x.attr, x.shape)
    return (starts[-1], x.shape[-1]) if starts else None
