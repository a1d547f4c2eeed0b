"""Axes through reductions, products and loops."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...graph import Variable
from ..axes import Axis, Value, broadcast, unify
from .trace import (
    Trace,
    constant,
    product_of,
    traces,
    unknown,
    use_positions,
)


def _chosen_axes(node: Any, x: Value, default: Any = None) -> list[int]:
    axis = getattr(node.op, "axis", default)
    count = len(x.axes)
    if axis is None or not count:  # a scalar can be summed over the axis -1
        return list(range(count))
    return [int(i) % count for i in np.ravel(axis)]


@traces("Sum Mean Prod ProdWithoutZeros Max Min Any All Argmax MaxAndArgmax CAReduce")
def _reduce(trace: Trace, node: Any, x: Value) -> list[Value]:
    name, places = trace.library.operation(node), _chosen_axes(node, x)
    gone = tuple(x.axes[i] for i in places)
    axes = tuple(axis for i, axis in enumerate(x.axes) if i not in places)
    if name == "Sum":
        use_positions(trace, [x])
        return [Value(axes, "add", [x], gone)]
    if name == "Prod" and x.sizes is not None:
        return [Value(axes, sizes=[product_of(x.sizes)])]
    trace.fix(gone)
    return [Value(axes, args=[x]) for _ in node.outputs]


@traces("Softmax LogSoftmax SoftmaxWithBias CumOp CumsumOp CumprodOp DiffOp Repeat RepeatOp")
@traces("SortOp ArgSortOp")
def _along_axes(trace: Trace, node: Any, x: Value, *rest: Value) -> Any:
    name = trace.library.operation(node)
    sorts = "Sort" in name and not hasattr(node.op, "axis")
    default = constant(node.inputs[1]) if sorts else -1
    if node.outputs[0].ndim != len(x.axes) or not isinstance(default, int):
        return unknown(trace, node, x, *rest)
    places = _chosen_axes(node, x, default)
    trace.fix(x.axes[i] for i in places)
    resized = places if "Repeat" in name or name == "DiffOp" else []
    axes = tuple(trace.derived(axis) if i in resized else axis for i, axis in enumerate(x.axes))
    return Value(axes, args=[x, *rest])


@traces("CrossentropyCategorical1Hot CrossentropySoftmaxArgmax1HotWithBias")
def _cross_entropy(trace: Trace, node: Any, x: Value, *rest: Value) -> list[Value]:
    trace.fix(x.axes[1:])
    unify(x.axes[0], rest[-1].axes[0])
    return [Value(x.axes[: output.ndim], args=[x, *rest]) for output in node.outputs]


@traces("Dot BatchedDot sparse.Dot sparse.StructuredDot sparse.TrueDot")
def _dot(trace: Trace, node: Any, a: Value, b: Value, stacked: int = 0) -> Value:
    stacked += trace.library.operation(node) == "BatchedDot"
    inner = unify(a.axes[-1], b.axes[stacked])
    stack = broadcast(a.axes[:stacked], b.axes[:stacked])
    product = Value(
        (*stack, *a.axes[stacked:-1], inner, *b.axes[stacked + 1 :]), "multiply", [a, b]
    )
    product.trained, product.number = a.trained or b.trained, product
    trace.order.append(product)
    return Value((*stack, *a.axes[stacked:-1], *b.axes[stacked + 1 :]), "add", [product], (inner,))


@traces("Blockwise")
def _stacked(trace: Trace, node: Any, *args: Value) -> Any:
    count = node.op.batch_ndim(node)
    if type(node.op.core_op).__name__ == "Dot":
        return _dot(trace, node, args[0], args[1], count)
    stack = broadcast(*(arg.axes[:count] for arg in args))
    core = [axis for arg in args for axis in arg.axes[count:]]
    trace.fix(core)
    return [
        Value((*stack, *(trace.derived(*core) for _ in range(x.ndim - count))), args=args)
        for x in node.outputs
    ]


@traces("AbstractBatchNormTrain AbstractBatchNormInference")
def _batch_norm(trace: Trace, node: Any, x: Value, *rest: Value) -> list[Value]:
    if trace.library.operation(node).endswith("Train"):
        axes = tuple(None if i in node.op.axes else axis for i, axis in enumerate(x.axes))
        rest = (*rest, Value(axes, "add", [x], tuple(x.axes[i] for i in node.op.axes), number=x))
        trace.order.append(rest[-1])
    others = [Value(rest[-1].axes, args=rest[-1:]) for _ in node.outputs[1:]]
    return [Value(x.axes, args=[x, *rest]), *others]


@traces("Scan")
def _loop(trace: Trace, node: Any, *args: Value) -> list[Value]:
    """Time is the first axis of what the loop steps through. The body has the other axes."""
    op, maps = node.op, node.op.get_oinp_iinp_iout_oout_mappings()
    body = op.fgraph if trace.library.name == "pytensor" else op
    inside: dict[Variable, Value] = {}
    times = [factor for factor in (args[0].sizes or [()])[0] or () if isinstance(factor, Axis)]
    for i, variable in enumerate(body.inputs):
        outer = args[maps["outer_inp_from_inner_inp"][i]]
        inside[variable] = outer
        if len(outer.axes) > getattr(variable.type, "ndim", 0):
            times += filter(None, outer.axes[:1])
            inside[variable] = Value(outer.axes[1:], "add", [outer], (), None, (), outer.trained)
            inside[variable].number = variable
            trace.order.append(inside[variable])
    time, results = trace.derived(*times), trace.inner(body.outputs, inside)
    values = []
    for i, output in enumerate(node.outputs):
        own = [results[j] for j in maps["inner_out_from_outer_out"][i]]
        fed_back = [inside[body.inputs[j]] for j in maps["inner_inp_from_outer_out"][i]]
        axes = broadcast(*(x.axes for x in (*own, *fed_back)))
        axes = (time, *axes) if len(axes) < getattr(output.type, "ndim", 0) else axes
        values.append(Value(axes, "other" if fed_back else "add", own))
    for value in values:  # any output may depend on a parameter through what is fed back
        value.trained, value.number = any(arg.trained for arg in args), value
    trace.order += values
    return values
