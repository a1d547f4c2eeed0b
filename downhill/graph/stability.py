"""Choosing the parts of a graph that the library's numerical rewrites are given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from .walk import Node, Variable, leaves, nodes, rebuild

Namer = Callable[[Node], str]
Rewriter = Callable[[Sequence[Variable]], list[Variable]]

_UNBOUNDED = frozenset(["Exp", "Expm1", "Exp2", "Ive", "Kve"])
_SATURATING = frozenset(
    ["Sigmoid", "ScalarSigmoid", "Softmax", "Erf", "Erfc", "Softplus", "ScalarSoftplus", "Prod"]
)
_LOGARITHMS = frozenset(["Log", "Log1p"])
_QUOTIENTS = frozenset(["TrueDiv", "Reciprocal", "Inv", "Pow"])
_EXPONENTIALS = _UNBOUNDED | _SATURATING
_DELICATE = _EXPONENTIALS | _LOGARITHMS
_ARITHMETIC = _QUOTIENTS | {"Add", "Sub", "Mul", "Neg", "Abs", "Sqr", "Sqrt", "DimShuffle"}
_NEUTRAL = frozenset(["Cast", "Second", "Alloc", "Shape", "Shape_i", "Rebroadcast", "Subtensor"])
_REACH = 8  # operations between an exponential and what undoes it; no rewrite spans more
_LONGEST_PRODUCT = 24


def stabilize_formulas(
    outputs: Sequence[Variable], name: Namer, rewrite: Rewriter
) -> list[Variable]:
    """Rewrite each formula that takes the logarithm of an exponential, divides by one, or the like.

    The library sees only those formulas, so it can't drop a node that alters gradients, and a
    formula whose exponentials and logarithms it leaves alone stays as the user wrote it.
    """
    order = nodes(outputs)
    risky = _risky(order, name)
    if not risky:
        return list(outputs)
    inside = {node for node in order if _is_formula(node, name)}
    depth = dict.fromkeys(risky, 0)
    for node in reversed(order):
        if node in depth and depth[node] < 2 * _REACH:
            for parent in inside.intersection(x.owner for x in node.inputs):
                depth[parent] = min(depth.get(parent, depth[node] + 1), depth[node] + 1)
    used = (x for node in order if node in depth for x in node.inputs)
    stand_ins = {x: x.type() for x in used if x.owner not in depth and not hasattr(x, "data")}
    results = [node.outputs[0] for node in risky]
    before = rebuild(results, dict(stand_ins))

    def functions(x: Variable) -> Counter[str]:
        return Counter(name(n) for n in nodes([x]) if name(n) not in _ARITHMETIC | _NEUTRAL)

    changed = {
        result: rebuild([new], {}, partial(_without_overflow, name))[0]
        for result, old, new in zip(results, before, rewrite(before))
        if functions(old) != functions(new) and {*leaves([old])} == {*leaves([new])}
    }
    # A formula's arguments may themselves depend on formulas that come before it.
    copies: dict[Variable, Variable] = {}
    originals = {stand_in: x for x, stand_in in stand_ins.items()}
    for result, new in changed.items():
        needed = [x for node in nodes([new]) for x in node.inputs] + [new]
        needed = [x for x in needed if x in originals and x not in copies]
        copies.update(zip(needed, rebuild([originals[x] for x in needed], copies)))
        copies[result] = result.type.filter_variable(rebuild([new], copies)[0])
    return rebuild(outputs, copies)


def _without_overflow(name: Namer, node: Node) -> Variable | None:
    """Before 3.4, PyTensor's log-sum-exp adds up ``switch(isinf(max), exp(max), ...)``.

    The gradient of the branch that isn't taken is then 0 times an exponential that may overflow.
    """
    if name(node) != "Switch":
        return None
    test, then = (x.owner for x in node.inputs[:2])
    if not (test and then and (name(test), name(then)) == ("IsInf", "Exp")):
        return None
    same = test.inputs[0] is then.inputs[0]
    return node.op(node.inputs[0], then.inputs[0].clip(0, inf), node.inputs[2]) if same else None


def _is_formula(node: Node, name: Namer) -> bool:
    if name(node) == "Sum":
        parent = node.inputs[0].owner
        parent = parent.inputs[0].owner if parent and name(parent) == "DimShuffle" else parent
        return parent is not None and name(parent) == "Exp"
    return name(node) in _DELICATE or name(node) in _ARITHMETIC


def _risky(order: Sequence[Node], name: Namer) -> list[Node]:
    # How many operations ago each value was an exponential of any kind, or an unbounded one.
    since_any: dict[Variable, int] = {}
    since_unbounded: dict[Variable, int] = {}
    risky = []
    for node in (node for node in order if _is_formula(node, name)):
        kind = name(node)
        near = sum(x in since_any for x in node.inputs)
        unbounded = any(x in since_unbounded for x in node.inputs)
        if (kind in _LOGARITHMS and near) or (
            unbounded and (kind in _QUOTIENTS or (kind == "Mul" and near > 1))
        ):
            risky.append(node)
        for since, sources in ((since_any, _EXPONENTIALS), (since_unbounded, _UNBOUNDED)):
            steps = 0 if kind in sources else 1 + min(since.get(x, _REACH) for x in node.inputs)
            if steps < _REACH and (kind in sources or kind not in _DELICATE):
                since[node.outputs[0]] = steps
    return risky


def rewrite_in_parts(outputs: Sequence[Variable], name: Namer, rewrite: Rewriter) -> list[Variable]:
    """`rewrite`, with very long products cut: its time grows with the cube of their length."""
    lengths: dict[Variable, int] = {}
    cuts: dict[Variable, Variable] = {}

    def cut(node: Node) -> Variable | None:
        if name(node) not in ("Mul", "TrueDiv", "Neg", "DimShuffle"):
            return None
        (result,) = node.outputs
        lengths[result] = 1 + max(lengths.get(x, 0) for x in node.inputs)
        if lengths[result] < _LONGEST_PRODUCT:
            return None
        stand_in = result.type()
        cuts[stand_in] = result
        return stand_in

    parts = rebuild(outputs, {}, cut)
    parts = rewrite([*parts, *cuts.values()])
    copies: dict[Variable, Variable] = {}
    for stand_in, part in zip(cuts, parts[len(outputs) :]):
        (copies[stand_in],) = rebuild([part], copies)
    return rebuild(parts[: len(outputs)], copies)
