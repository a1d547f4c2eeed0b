"""Following axes through a graph, one operation at a time.

An operation that has no entry here is taken to treat every position of every axis differently.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from .. import clients, graph
from ..graph import Library, Variable
from .axes import Axes, Axis, Size, Value, broadcast, length_of, merged, regrouped, unify

_FORMS = {
    **dict.fromkeys(["Add", "Sub", "Neg", "Cast", "Identity"], "add"),
    **{"Mul": "multiply", "TrueDiv": "divide"},
}
_RULES: dict[str, Callable[..., Any]] = {}


def _traces(names: str) -> Callable[[Callable], Callable]:
    def register(rule: Callable) -> Callable:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


class Trace:
    """Attributes:
    values: The value of each variable outside loops and other inner graphs.
    order: All values, each after its arguments.
    reshapes: For each reshape that nothing proved harmless, its old axes and its first new one.
    """

    def __init__(self, library: Library, params: Collection[Variable]) -> None:
        self.library, self._params = library, params
        self.values: dict[Variable, Value] = {}
        self.order: list[Value] = []
        self.reshapes: list[tuple[list[Axis], Axis]] = []
        self._numbers: dict[Any, int] = {}
        self._binding = True

    def follow(self, outputs: Sequence[Variable], binding: bool = True) -> list[Value]:
        """Unless it is `binding`, what this part of the graph does to an axis isn't recorded."""
        return self.inner(outputs, self.values, binding)

    def inner(
        self, outputs: Sequence[Variable], values: dict[Variable, Value], binding: bool = True
    ) -> list[Value]:
        def value(variable: Variable) -> Value:
            if variable not in values:
                values[variable] = self._leaf(variable)
            return values[variable]

        nodes, outer = graph.nodes(outputs, values), self._binding
        read = self._read_nodes(nodes, outputs) if binding and outer else set()
        for node in nodes:
            self._binding = node in read
            values.update(zip(node.outputs, self._apply(node, list(map(value, node.inputs)))))
        self._binding = outer
        return list(map(value, outputs))

    def fix(self, axes: Iterable[Axis | None]) -> None:
        """Record that positions along these axes matter."""
        for axis in filter(None, axes) if self._binding else ():
            axis.root.ordered = True

    def derived(self, *sources: Axis | None) -> Axis:
        """A new axis that is made from others in a way that depends on position."""
        self.fix(sources)
        return Axis(sources=sources)

    def _read_nodes(self, nodes: list[Any], outputs: Sequence[Variable]) -> set[Any]:
        """The nodes whose values count, as opposed to their shapes or a check of them."""
        read = {output.owner for output in outputs}
        for node in filter(read.__contains__, reversed(nodes)):
            name = self.library.operation(node)
            if _is_check(node) or name == "Second":
                read.add(node.inputs[name == "Second"].owner)
            elif name not in ("Shape", "Shape_i"):
                read.update(parent.owner for parent in node.inputs)
        return read

    def _leaf(self, variable: Variable) -> Value:
        data: Any = getattr(variable, "data", None)
        value = Value((), trained=variable in self._params, number=variable)
        if hasattr(variable.type, "dtype"):
            held = variable.get_value(borrow=True) if graph.is_shared(variable) else data
            flags = zip(np.shape(held), _broadcastable(variable))
            value.axes = tuple(None if flag else Axis(n, ordered=True) for n, flag in flags)
            if data is not None and np.ndim(data) < 2 and np.size(data) < 16:
                value.number = repr(data)
                if np.dtype(variable.dtype).kind in "iu":
                    value.sizes = [(n,) if n >= 0 else None for n in np.ravel(data).tolist()]
        return value

    def _apply(self, node: Any, args: list[Value]) -> list[Value]:
        library = self.library
        name = library.operation(node)
        rule = _RULES.get(name) or _RULES.get(_sparse_name(name))
        if _is_check(node):
            rule = _same
        elif type(node.op).__name__ == "Elemwise":
            rule = _elementwise
        elif library.draw(node):
            rule = _draw
        elif clients.keeps_first_axis(node):
            rule = _first_axis_kept
        elif rule is None and library.inner_graph(node):
            rule = _inlined
        results = (rule or _unknown)(self, node, *args)
        results = results if isinstance(results, list) else [results]
        for i, result in enumerate(results):
            if result.number is None:
                result.trained = any(arg.trained for arg in result.args)
                key = (str(node.op), i, *(arg.number for arg in args))
                result.number = self._numbers.setdefault(key, len(self._numbers))
                self.order.append(result)
        return results


def _sparse_name(name: str) -> str:
    return "sparse." + name.rpartition(".")[2] if ".sparse." in name else ""


def _is_check(node: Any) -> bool:
    return hasattr(node.op, "exc_type") or type(node.op).__name__ == "Assert"


def _broadcastable(variable: Variable) -> Sequence[bool]:
    return getattr(variable.type, "broadcastable", [False] * getattr(variable.type, "ndim", 0))


def fresh_axes(variable: Variable) -> Axes:
    return tuple(None if flag else Axis() for flag in _broadcastable(variable))


def _unknown(trace: Trace, node: Any, *args: Value) -> list[Value]:
    axes = [axis for arg in args for axis in arg.axes]
    trace.fix(axes)
    return [
        Value(tuple(axis and trace.derived(*axes, Axis()) for axis in fresh_axes(x)), args=args)
        for x in node.outputs
    ]


@_traces("ViewOp ZeroGrad DisconnectedGrad UndefinedGrad ConsiderConstant GradClip GradScale")
@_traces("DeepCopyOp Rebroadcast ScalarFromTensor TensorFromScalar SpecifyShape")
@_traces("sparse.DenseFromSparse sparse.SparseFromDense sparse.Cast")
def _same(trace: Trace, node: Any, x: Value, *rest: Value) -> Value:
    return x


def _inlined(trace: Trace, node: Any, *args: Value) -> list[Value]:
    inner: Any = trace.library.inner_graph(node)
    return trace.inner(inner.outputs, dict(zip(inner.inputs, args)))


def _elementwise(trace: Trace, node: Any, *args: Value) -> list[Value]:
    name, axes = trace.library.operation(node), broadcast(*(arg.axes for arg in args))
    if name == "Second":
        return [Value(axes, "add", args[1:])]
    result = Value(axes, _FORMS.get(name, "other"), args)
    sizes: list[Any] = [arg.sizes for arg in args]
    if name in ("Cast", "Identity"):
        result.sizes, result.positions = args[0].sizes, args[0].positions
    elif name == "Mul" and not axes and all(sizes):
        result.sizes = [_product([own[0] for own in sizes])]
    if not result.positions:
        _use_positions(trace, args)
    return [result, *(Value(axes, args=args) for _ in node.outputs[1:])]


def _use_positions(trace: Trace, args: Iterable[Value]) -> None:
    """A position that is used as a number, and not as an index, makes positions matter."""
    trace.fix(axis for arg in args for axis in arg.positions)


def _product(sizes: Sequence[Any]) -> Size:
    return None if None in sizes else sum(sizes, ())


@_traces("IfElse")
def _choice(trace: Trace, node: Any, condition: Value, *branches: Value) -> list[Value]:
    pairs = zip(branches, branches[len(node.outputs) :])
    return [Value(broadcast(a.axes, b.axes), args=[condition, a, b]) for a, b in pairs]


def _draw(trace: Trace, node: Any, generator: Value, size: Value, *args: Value) -> list[Value]:
    draw: Any = trace.library.draw(node)
    of_vectors = getattr(node.op, "ndim_supp", 0) or any(getattr(node.op, "ndims_params", ()))
    if of_vectors or draw.distribution.endswith("_helper"):  # as Theano's permutations do
        return _unknown(trace, node, *args)
    axes = broadcast(_shaped(node.outputs[-1], size.sizes), *(arg.axes for arg in args))
    return [Value(()), Value(axes, args=args)]


# Shapes and layout.


@_traces("Shape Shape_i")
def _shape(trace: Trace, node: Any, x: Value) -> Value:
    sizes: list[Size] = [(axis or 1,) for axis in x.axes]
    if hasattr(node.op, "i"):
        return Value((), sizes=[sizes[node.op.i]])
    return Value((Axis(len(sizes)),), sizes=sizes)


@_traces("MakeVector")
def _vector(trace: Trace, node: Any, *items: Value) -> Value:
    sizes = [item.sizes[0] if item.sizes else None for item in items]
    known = "int" in node.outputs[0].dtype
    return Value((Axis(len(items), ordered=True),), "add", items, sizes=sizes if known else None)


def _axis_of(size: Size) -> Axis | None:
    """The axis that is this long. For a new array, its length is all that an axis has to fit."""
    axes = [factor for factor in size or () if isinstance(factor, Axis)]
    if axes and len(axes) == len(size or ()):
        return merged(axes)
    return Axis(None if size is None else length_of(size))


def _shaped(variable: Variable, sizes: Sequence[Size] | None) -> Axes:
    axes = fresh_axes(variable)
    if sizes is None or len(sizes) != len(axes):
        return axes
    return tuple(axis and _axis_of(size) for axis, size in zip(axes, sizes))


@_traces("Alloc AllocEmpty")
def _alloc(trace: Trace, node: Any, *args: Value) -> Value:
    count = len(args) - node.outputs[0].ndim
    axes = _shaped(node.outputs[0], [x.sizes[0] if x.sizes else None for x in args[count:]])
    return Value(broadcast(axes, *(x.axes for x in args[:count])), "add", args[:count])


@_traces("DimShuffle")
def _transpose(trace: Trace, node: Any, x: Value) -> Value:
    axes = tuple(None if i == "x" else x.axes[i] for i in node.op.new_order)
    return Value(axes, "add", [x], sizes=x.sizes, positions=x.positions)


@_traces("Reshape")
def _reshape(trace: Trace, node: Any, x: Value, *shape: Value) -> Value:
    sizes = [size for part in shape for size in part.sizes or ()]
    ndim = node.outputs[0].ndim
    return _regroup(trace, x, sizes if len(sizes) == ndim else [None] * ndim)


@_traces("Flatten")
def _flatten(trace: Trace, node: Any, x: Value) -> Value:
    return _regroup(trace, x, [*((a or 1,) for a in x.axes[: node.outputs[0].ndim - 1]), None])


@_traces("JoinDims SplitDims")
def _join_or_split_axes(trace: Trace, node: Any, x: Value, *shape: Value) -> Value:
    first = node.op.axis if shape else node.op.start_axis
    stop = first + (1 if shape else node.op.n_axes)
    count = node.outputs[0].ndim - len(x.axes) + stop - first
    sizes: list[Size] = [(axis or 1,) for axis in x.axes]
    sizes[first:stop] = (shape and shape[0].sizes) or [None] * count
    return _regroup(trace, x, sizes)


def _regroup(trace: Trace, x: Value, sizes: Sequence[Size]) -> Value:
    found, rest = regrouped(x.axes, sizes)
    others = [i for i in range(len(sizes)) if i not in found]
    for i in others:
        length = None if sizes[i] is None else length_of(sizes[i] or ())
        found[i] = Axis(length, sources=rest[1:] if i != others[0] else ())
    if others and rest:
        trace.fix(rest[1:])
        trace.reshapes.append((rest, found[others[0]]))  # type: ignore[arg-type]
    _use_positions(trace, [x])
    return Value(tuple(found[i] for i in range(len(sizes))), "add", [x])


def _chosen_axes(node: Any, x: Value, default: Any = None) -> list[int]:
    axis = getattr(node.op, "axis", default)
    count = len(x.axes)
    return list(range(count)) if axis is None else [int(i) % count for i in np.ravel(axis)]


def _constant(variable: Variable) -> Any:
    """The value of a constant, a slice or None; otherwise the variable itself."""
    while getattr(variable, "owner", None) and len(variable.owner.inputs) == 1:
        if type(variable.owner.op).__name__ not in ("ScalarFromTensor", "TensorFromScalar"):
            break
        variable = variable.owner.inputs[0]
    if getattr(variable, "owner", None) and type(variable.owner.op).__name__ == "MakeSlice":
        return slice(*variable.owner.inputs)
    data = getattr(variable, "data", variable) if graph.is_variable(variable) else variable
    return np.asarray(data).item() if np.isscalar(data) or getattr(data, "shape", 1) == () else data


@_traces("Join Split")
def _join_or_split(trace: Trace, node: Any, *args: Value) -> list[Value]:
    joins = trace.library.operation(node) == "Join"
    if hasattr(node.op, "axis"):
        place, parts = node.op.axis, args if joins else args[:1]
    else:
        place, parts = _constant(node.inputs[not joins]), args[1:] if joins else args[:1]
    if not isinstance(place, int):
        return _unknown(trace, node, *args)
    place %= len(parts[0].axes)
    axes = list(broadcast(*((*x.axes[:place], None, *x.axes[place + 1 :]) for x in parts)))
    sizes: list[Any] = [x.sizes for x in parts]
    results = []
    for _ in node.outputs:
        axes[place] = trace.derived(*(x.axes[place] for x in parts))
        known = joins and all(own is not None for own in sizes)
        results.append(Value(tuple(axes), "add", parts, sizes=sum(sizes, []) if known else None))
    return results


# Indexing.


@_traces("ARange")
def _range(trace: Trace, node: Any, start: Value, stop: Value, step: Value) -> Value:
    plain = _constant(node.inputs[0]) == 0 and _constant(node.inputs[2]) == 1
    if plain and stop.sizes and stop.sizes[0] is not None:
        axis = _axis_of(stop.sizes[0])
        return Value((axis,), positions=(axis,))
    return Value((Axis(ordered=True),), args=[start, stop, step])


@_traces("Nonzero")
def _nonzero(trace: Trace, node: Any, mask: Value) -> list[Value]:
    picked = Axis(sources=mask.axes, selected=True)
    if node.outputs[0].ndim == 2:  # Theano stacks them
        return [Value((Axis(), picked), args=[mask], positions=mask.axes)]
    return [Value((picked,), args=[mask], positions=(axis,)) for axis in mask.axes]


@_traces("Subtensor AdvancedSubtensor AdvancedSubtensor1 AdvancedBooleanSubtensor")
def _read(trace: Trace, node: Any, x: Value, *rest: Value) -> Value:
    index = _index(trace, node, rest)
    first = index[0] if len(index) == 1 else None
    if isinstance(first, int) and x.positions and len(x.axes) == 2:
        return Value(x.axes[1:], args=[x], positions=(x.positions[first],))
    _use_positions(trace, [x])
    result = Value(_select(trace, x.axes, index), "multiply", [x, *_as_factors(trace, rest)])
    if x.sizes is not None and isinstance(first, int):
        result.sizes = [x.sizes[first]]
    elif x.sizes is not None and isinstance(first, slice):
        bounds = (first.start, first.stop, first.step)
        result.sizes = None if any(isinstance(b, Value) for b in bounds) else x.sizes[first]
    return result


@_traces("IncSubtensor AdvancedIncSubtensor AdvancedIncSubtensor1 AdvancedBooleanIncSubtensor")
def _write(trace: Trace, node: Any, x: Value, values: Value, *rest: Value) -> Value:
    index = _index(trace, node, rest)
    broadcast(_select(trace, x.axes, index), values.axes)
    for entry in index:  # rows that are written to a place of their choice can meet there
        if isinstance(entry, Value) and not entry.positions and entry.axes:
            kept = {axis.root for axis in x.axes if axis}
            if not any(axis.root.selected for axis in entry.axes if axis):
                trace.fix(axis for axis in entry.axes if axis and axis.root not in kept)
    return Value(x.axes, args=[x, values, *rest])


def _as_factors(trace: Trace, indices: Iterable[Value]) -> list[Value]:
    """Indices as arguments that their result isn't linear in."""
    factors = [Value(x.axes, args=[x], trained=x.trained, number=x) for x in indices if x.axes]
    trace.order += factors
    return factors


def _index(trace: Trace, node: Any, values: Sequence[Value]) -> list[Any]:
    """A node's index, with a `Value` for each part that isn't a constant number."""
    variables = node.inputs[len(node.inputs) - len(values) :]
    known = dict(zip(variables, values))

    def entry(x: Any) -> Any:
        plain = _constant(x)
        if isinstance(plain, slice):
            return slice(entry(plain.start), entry(plain.stop), entry(plain.step))
        if plain is None or isinstance(plain, int):
            return plain
        value = known.get(x, Value(()))
        if x.dtype == "bool":
            picked = Axis(sources=value.axes, selected=True)
            return [Value((picked,), positions=(axis,)) for axis in value.axes]
        return value

    entries = map(entry, trace.library.index(node, variables))
    return list(chain.from_iterable(e if isinstance(e, list) else [e] for e in entries))


def _select(trace: Trace, axes: Axes, index: list[Any]) -> Axes:
    """The axes of what NumPy's indexing picks."""
    old, kept, arrays, places = list(axes), [], [], []
    for i, entry in enumerate(index):
        axis = None if entry is None else old.pop(0)
        if entry is None or (isinstance(entry, slice) and _takes_all(entry, axis)):
            kept.append(axis)
        elif isinstance(entry, slice):
            kept.append(trace.derived(axis))
        else:
            places.append((i, len(kept)))
            arrays.append(entry.axes if isinstance(entry, Value) else ())
            if isinstance(entry, Value) and entry.positions and not (axis and axis.root.ordered):
                unify(axis, entry.positions[0])
            else:
                trace.fix([axis, *getattr(entry, "positions", ())])
    # The index arrays' axes replace them if they are neighbours, and otherwise come first.
    first = places[0][1] if places and places[-1][0] - places[0][0] == len(places) - 1 else 0
    return (*kept[:first], *broadcast(*arrays), *kept[first:], *old)


def _takes_all(part: slice, axis: Axis | None) -> bool:
    size = part.stop.sizes[0] if isinstance(part.stop, Value) and part.stop.sizes else None
    lengths = [factor.root for factor in size or () if isinstance(factor, Axis)]
    to_the_end = part.stop is None or (axis and len(size or ()) == 1 and lengths == [axis.root])
    return part.start in (None, 0) and part.step in (None, 1) and bool(to_the_end)


# Reductions and products.


@_traces("Sum Mean Prod ProdWithoutZeros Max Min Any All Argmax MaxAndArgmax CAReduce")
def _reduce(trace: Trace, node: Any, x: Value) -> list[Value]:
    name, places = trace.library.operation(node), _chosen_axes(node, x)
    gone = tuple(x.axes[i] for i in places)
    axes = tuple(axis for i, axis in enumerate(x.axes) if i not in places)
    if name == "Sum":
        _use_positions(trace, [x])
        return [Value(axes, "add", [x], gone)]
    if name == "Prod" and x.sizes is not None:
        return [Value(axes, sizes=[_product(x.sizes)])]
    trace.fix(gone)
    return [Value(axes, args=[x]) for _ in node.outputs]


@_traces("Softmax LogSoftmax SoftmaxWithBias CumOp CumsumOp CumprodOp DiffOp Repeat RepeatOp")
@_traces("SortOp ArgSortOp")
def _along_axes(trace: Trace, node: Any, x: Value, *rest: Value) -> Any:
    name = trace.library.operation(node)
    sorts = "Sort" in name and not hasattr(node.op, "axis")
    default = _constant(node.inputs[1]) if sorts else -1
    if node.outputs[0].ndim != len(x.axes) or not isinstance(default, int):
        return _unknown(trace, node, x, *rest)
    places = _chosen_axes(node, x, default)
    trace.fix(x.axes[i] for i in places)
    resized = places if "Repeat" in name or name == "DiffOp" else []
    axes = tuple(trace.derived(axis) if i in resized else axis for i, axis in enumerate(x.axes))
    return Value(axes, args=[x, *rest])


@_traces("CrossentropyCategorical1Hot CrossentropySoftmaxArgmax1HotWithBias")
def _cross_entropy(trace: Trace, node: Any, x: Value, *rest: Value) -> list[Value]:
    trace.fix(x.axes[1:])
    unify(x.axes[0], rest[-1].axes[0])
    return [Value(x.axes[: output.ndim], args=[x, *rest]) for output in node.outputs]


@_traces("Dot BatchedDot sparse.Dot sparse.StructuredDot sparse.TrueDot")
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


@_traces("Blockwise")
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


@_traces("AbstractConv2d AbstractConv3d ConvOp CorrMM Pool Images2Neibs")
@_traces("AbstractConv2d_gradInputs")
def _first_axis_kept(trace: Trace, node: Any, *args: Value) -> Any:
    name = trace.library.operation(node)
    if name == "Images2Neibs" or (name == "Pool" and node.op.ndim >= len(args[0].axes)):
        return _unknown(trace, node, *args)
    images = args[name.endswith("gradInputs")]
    others = [*images.axes[1:], *(axis for x in args if x is not images for axis in x.axes)]
    rest = (trace.derived(*others) for _ in range(node.outputs[0].ndim - 1))
    return Value((images.axes[0], *rest), args=args)


@_traces("AbstractBatchNormTrain AbstractBatchNormInference")
def _batch_norm(trace: Trace, node: Any, x: Value, *rest: Value) -> list[Value]:
    if trace.library.operation(node).endswith("Train"):
        axes = tuple(None if i in node.op.axes else axis for i, axis in enumerate(x.axes))
        rest = (*rest, Value(axes, "add", [x], tuple(x.axes[i] for i in node.op.axes), number=x))
        trace.order.append(rest[-1])
    others = [Value(rest[-1].axes, args=rest[-1:]) for _ in node.outputs[1:]]
    return [Value(x.axes, args=[x, *rest]), *others]


@_traces("Scan")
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
