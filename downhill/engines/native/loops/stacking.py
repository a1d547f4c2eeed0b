"""One operation of a loop's body, done for all its steps at once. Time is a new first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import tensor as t
from ..rebuilding import elementwise
from ..tensor import Tensor, Walk


def can_stack(x: Tensor) -> bool:
    return x.is_elementwise or x.op in _RULES


def stacked(x: Tensor, args: Sequence[Tensor], length: int) -> Tensor:
    """`x` at each step, given its arguments at each. Those that don't vary have size 1 in time."""
    shape = (length, *x.shape)
    if x.is_elementwise:
        return t.broadcast(elementwise(x, args), shape)
    return t.broadcast(_RULES[x.op](x, shape, *args), shape)


def made_safe(x: Tensor, args: Sequence[Tensor]) -> list[Tensor]:
    """The stacked `args` of `x`, such that rows which hold anything at all can't cause a trap."""
    if x.op == "quotient" and args[1].op != "fill":  # no step that runs divides by these
        return [args[0], t.where(t.equal(args[1], 0) | t.equal(args[1], -1), 1, args[1])]
    if x.op not in ("gather", "scatter"):
        return list(args)
    walks, first = (x.attr, 1) if x.op == "gather" else (x.attr[1], 2)
    sizes = [n for n, walk in zip(x.args[0].shape, walks) if walk is None]
    indices = zip(x.args[first:], args[first:], sizes)
    return [*args[:first], *(t.clamp(i, 0, n - 1) if old.loops else i for old, i, n in indices)]


def later(walks: Sequence[Walk | None]) -> list[Walk | None]:
    """The same walks, for a result that has gained a first axis."""
    return [w if w is None or w.axis is None else w._replace(axis=w.axis + 1) for w in walks]


def in_time(x: Tensor, length: int) -> Tensor:
    return t.broadcast(x, (length, *x.shape[1:]))


def _gather(x: Tensor, shape: t.Shape, base: Tensor, *indices: Tensor) -> Tensor:
    time = Walk(0, 1, 0) if base.shape[0] > 1 else Walk(0)
    return t.gather(base, [time, *later(x.attr)], shape, indices)


def _scatter(x: Tensor, shape: t.Shape, base: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    mode, walks = x.attr
    base, values = in_time(base, shape[0]), in_time(values, shape[0])
    return t.scatter(mode, base, values, [Walk(0, 1, 0), *later(walks)], indices)


def _join(x: Tensor, shape: t.Shape, *parts: Tensor) -> Tensor:
    return t.concatenate([in_time(part, shape[0]) for part in parts], x.attr + 1)


def _reshape(x: Tensor, shape: t.Shape, arg: Tensor) -> Tensor:
    return t.reshape(arg, (arg.shape[0], *x.shape))


def _reduce(x: Tensor, shape: t.Shape, arg: Tensor) -> Tensor:
    op, axes = x.attr
    return t.reduce(op, arg, [axis + 1 for axis in axes])


def _dot(x: Tensor, shape: t.Shape, a: Tensor, b: Tensor) -> Tensor:
    length, count, rows, columns = shape
    if count == 1 and b.shape[0] == 1:
        tall = t.reshape(a, (1, a.shape[0] * rows, a.shape[3]))
        return t.reshape(t.dot(tall, t.transpose(b, [1, 2, 3])), (a.shape[0], *x.shape))
    swap = [0, 1, 3, 2]
    if count == 1 and a.shape[0] == 1:
        turned = t.transpose(x, [0, 2, 1])
        product = _dot(
            turned, (length, 1, columns, rows), t.transpose(b, swap), t.transpose(a, swap)
        )
        return t.transpose(product, swap)
    a, b = (t.reshape(in_time(y, length), (length * count, *y.shape[2:])) for y in (a, b))
    return t.reshape(t.dot(a, b), shape)


_RULES: dict[str, Callable[..., Tensor]] = {
    "gather": _gather,
    "scatter": _scatter,
    "join": _join,
    "reshape": _reshape,
    "reduce": _reduce,
    "dot": _dot,
}
