"""Following axes through a graph, one operation at a time.

An operation that has no entry here is taken to treat every position of every axis differently.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ... import clients, graph
from ...graph import Library, Variable
from ..axes import Axes, Axis, Size, Value, broadcast, length_of, merged

_FORMS = {
    **dict.fromkeys(["Add", "Sub", "Neg", "Cast", "Identity"], "add"),
    **{"Mul": "multiply", "TrueDiv": "divide"},
}
_RULES: dict[str, Callable[..., Any]] = {}


def traces(names: str) -> Callable[[Callable], Callable]:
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
            rule = first_axis_kept
        elif rule is None and library.inner_graph(node):
            rule = _inlined
        results = (rule or unknown)(self, node, *args)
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


def unknown(trace: Trace, node: Any, *args: Value) -> list[Value]:
    axes = [axis for arg in args for axis in arg.axes]
    trace.fix(axes)
    return [
        Value(tuple(axis and trace.derived(*axes, Axis()) for axis in fresh_axes(x)), args=args)
        for x in node.outputs
    ]


@traces("ViewOp ZeroGrad DisconnectedGrad UndefinedGrad ConsiderConstant GradClip GradScale")
@traces("DeepCopyOp Rebroadcast ScalarFromTensor TensorFromScalar SpecifyShape")
@traces("sparse.DenseFromSparse sparse.SparseFromDense sparse.Cast")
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
        result.sizes = [product_of([own[0] for own in sizes])]
    if not result.positions:
        use_positions(trace, args)
    return [result, *(Value(axes, args=args) for _ in node.outputs[1:])]


def use_positions(trace: Trace, args: Iterable[Value]) -> None:
    """A position that is used as a number, and not as an index, makes positions matter."""
    trace.fix(axis for arg in args for axis in arg.positions)


def product_of(sizes: Sequence[Any]) -> Size:
    return None if None in sizes else sum(sizes, ())


@traces("IfElse")
def _choice(trace: Trace, node: Any, condition: Value, *branches: Value) -> list[Value]:
    pairs = zip(branches, branches[len(node.outputs) :])
    return [Value(broadcast(a.axes, b.axes), args=[condition, a, b]) for a, b in pairs]


def _draw(trace: Trace, node: Any, generator: Value, size: Value, *args: Value) -> list[Value]:
    draw: Any = trace.library.draw(node)
    of_vectors = getattr(node.op, "ndim_supp", 0) or any(getattr(node.op, "ndims_params", ()))
    if of_vectors or draw.distribution.endswith("_helper"):  # as Theano's permutations do
        return unknown(trace, node, *args)
    axes = broadcast(shaped(node.outputs[-1], size.sizes), *(arg.axes for arg in args))
    return [Value(()), Value(axes, args=args)]


@traces("AbstractConv2d AbstractConv3d ConvOp CorrMM Pool Images2Neibs")
@traces("AbstractConv2d_gradInputs")
def first_axis_kept(trace: Trace, node: Any, *args: Value) -> Any:
    name = trace.library.operation(node)
    if name == "Images2Neibs" or (name == "Pool" and node.op.ndim >= len(args[0].axes)):
        return unknown(trace, node, *args)
    images = args[name.endswith("gradInputs")]
    others = [*images.axes[1:], *(axis for x in args if x is not images for axis in x.axes)]
    rest = (trace.derived(*others) for _ in range(node.outputs[0].ndim - 1))
    return Value((images.axes[0], *rest), args=args)


def axis_of(size: Size) -> Axis | None:
    """The axis that is this long. For a new array, its length is all that an axis has to fit."""
    axes = [factor for factor in size or () if isinstance(factor, Axis)]
    if axes and len(axes) == len(size or ()):
        return merged(axes)
    return Axis(None if size is None else length_of(size))


def shaped(variable: Variable, sizes: Sequence[Size] | None) -> Axes:
    axes = fresh_axes(variable)
    if sizes is None or len(sizes) != len(axes):
        return axes
    return tuple(axis and axis_of(size) for axis, size in zip(axes, sizes))


def constant(variable: Variable) -> Any:
    """The value of a constant, a slice or None; otherwise the variable itself."""
    while getattr(variable, "owner", None) and len(variable.owner.inputs) == 1:
        if type(variable.owner.op).__name__ not in ("ScalarFromTensor", "TensorFromScalar"):
            break
        variable = variable.owner.inputs[0]
    if getattr(variable, "owner", None) and type(variable.owner.op).__name__ == "MakeSlice":
        return slice(*variable.owner.inputs)
    data = getattr(variable, "data", variable) if graph.is_variable(variable) else variable
    return np.asarray(data).item() if np.isscalar(data) or getattr(data, "shape", 1) == () else data
