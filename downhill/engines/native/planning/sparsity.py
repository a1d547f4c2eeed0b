"""Working only on the rows that a batch looks up, wherever that gives the same result.

The gradient of a lookup is zero outside a few rows. Anything computed from it elementwise is known
outside those rows too: that is its *background*. An update whose background is the old value need
only write those rows, and a sum whose background is zero need only read them.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import tensor as t
from ..rebuilding import elementwise
from ..tensor import Tensor, Walk


class _Sparse(NamedTuple):
    background: Tensor
    lookups: frozenset[Tensor]  # the row numbers where it may differ from its background


class Rows:
    """Is shown each tensor after its arguments, and then each update."""

    def __init__(self) -> None:
        self.sparse: dict[Tensor, _Sparse] = {}
        self._seen: dict[Tensor, int] = {}  # one order for lookups, so that equal work is shared
        self._slots: dict[tuple[Tensor, int], Tensor] = {}

    def visit(self, x: Tensor) -> Tensor:
        """Note whether `x` is sparse, and return it or a cheaper equal."""
        if x.op == "reduce" and x.attr[0] in ("add", "maximum") and x.shape[0] == 1:
            found = self._worthwhile(x.args[0])
            if found and found.background.value == 0:
                op, axes = x.attr
                return t.apply(op, t.reduce(op, self._rows(x.args[0])[1], axes), 0)
        elif x.op == "scatter" and x.attr[1][0] is None:
            background, lookups = self.sparse.get(x.args[0], (x.args[0], frozenset()))
            rows = t.reshape(x.args[2], [x.args[2].size])
            self._seen.setdefault(rows, len(self._seen))
            self.sparse[x] = _Sparse(background, lookups | {rows})
        elif x.is_elementwise or (x.is_view and _keeps_rows(x)):
            parts = [self.sparse[arg] for arg in x.args if arg in self.sparse]
            if parts and all(arg.shape[0] == x.shape[0] for arg in x.args if arg in self.sparse):
                args = [
                    self.sparse[arg].background if arg in self.sparse else arg for arg in x.args
                ]
                lookups = frozenset(rows for part in parts for rows in part.lookups)
                self.sparse[x] = _Sparse(_background(x, args), lookups)
        return x

    def update(self, old: Tensor, new: Tensor) -> Tensor:
        found = self._worthwhile(new)
        if not found or found.background is not old or (new.op == "scatter" and new.args[0] is old):
            return new
        index, rows = self._rows(new)
        return t.scatter("set", old, rows, *_by_row(old, index))

    def _worthwhile(self, x: Tensor) -> _Sparse | None:
        found = self.sparse.get(x)
        return found if found and 2 * sum(r.size for r in found.lookups) < x.shape[0] else None

    def _rows(self, root: Tensor) -> tuple[Tensor, Tensor]:
        """The row numbers that matter to `root`, and those rows.

        Of a repeated row, the last copy is right and the others hold the background.
        """
        index = t.concatenate(sorted(self.sparse[root].lookups, key=self._seen.__getitem__), 0)
        height = root.shape[0]
        rows: dict[Tensor, Tensor] = {}

        def rows_of(x: Tensor) -> Tensor:
            if x in rows or x.shape[0] == 1:
                return rows.get(x, x)
            walks, indices = _by_row(x, index)
            return t.gather(x, walks, (index.size, *x.shape[1:]), indices)

        for x in t.in_order([root], self._sparse_args):
            shape = (index.size, *x.shape[1:])
            if x.op == "scatter":
                base, values, row, *others = x.args
                slot = t.gather(self._slot_table(index, height), [None], row.shape, [row])
                args = [rows_of(base), values, t.cast(slot, t.INDEX), *others]
            else:
                args = [rows_of(arg) for arg in x.args]
            rows[x] = Tensor(x.op, args, shape, x.dtype, x.attr)
        return index, rows[root]

    def _sparse_args(self, x: Tensor) -> list[Tensor]:
        return [arg for arg in (x.args[:1] if x.op == "scatter" else x.args) if arg in self.sparse]

    def _slot_table(self, index: Tensor, height: int) -> Tensor:
        """For each row that is in `index`, its last place there. The rest is never read."""
        if (index, height) not in self._slots:
            places = t.positions(index.shape, 0, "int32")
            self._slots[index, height] = t.scatter(
                "set", t.empty([height], "int32"), places, [None], [index]
            )
        return self._slots[index, height]


def _keeps_rows(view: Tensor) -> bool:
    return view.attr[:1] == (Walk(0, 1, 0),) and all(walk.axis != 0 for walk in view.attr[1:])


def _by_row(x: Tensor, index: Tensor) -> tuple[list[Walk | None], list[Tensor]]:
    walks = [None, *(Walk(0, 1, axis) for axis in range(1, x.ndim))]
    return walks, [t.reshape(index, [index.size] + [1] * (x.ndim - 1))]


def _background(x: Tensor, args: list[Tensor]) -> Tensor:
    """`x` with these arguments, taking the other factor of a product with zero to be finite."""
    zeros = [arg.value == 0 for arg in args]
    if (x.op in ("multiply", "bitwise_and") and any(zeros)) or (x.op == "divide" and zeros[0]):
        return t.fill(0, x.dtype, x.shape)
    if x.op == "gather":
        return t.gather(args[0], x.attr, x.shape)
    return t.broadcast(elementwise(x, args), x.shape)
