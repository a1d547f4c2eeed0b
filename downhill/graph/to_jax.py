"""A PyTensor graph as a function that JAX can trace.

PyTensor's JAX back end translates each operation. Shapes are worked out in NumPy on the way, so
that it sees them as constants, and its assertions, which it would drop, are kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor import config
from pytensor.compile.mode import JAX
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.basic import bernoulli

from .distributions import refusals
from .for_pytensor import LIBRARY
from .library import Subgraph
from .walk import Node, Variable, nodes

# Importing PyTensor's back end changes this setting for the whole process.
_users_setting = jax.config.jax_enable_x64
from pytensor.link.jax.dispatch import jax_funcify  # noqa: E402

jax.config.update("jax_enable_x64", _users_setting)

_BASES = {"Log2": 2.0, "Log10": 10.0}
_LEAST_FLOAT32_PROBABILITY = 1e-3  # JAX's float32 draws are multiples of 2 ** -23


class JaxGraph:
    """Raises NotImplementedError, naming the operation, for what JAX can't run."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        copy = FunctionGraph(list(inputs), list(outputs), clone=True)
        with config.change_flags(cxx=""):  # or it compiles C to fold constants
            JAX.optimizer.rewrite(copy)
        outputs = list(map(_by_row, copy.outputs))
        self._graph = Subgraph(copy.inputs, outputs)

    def __call__(self, values: Sequence[Any]) -> tuple[list[Any], list[tuple[str, Any]]]:
        """The outputs, and for each assertion its message and whether it holds.

        The value of a random generator is a raw key: two 32-bit integers.
        """
        values = [
            {"jax_state": value} if LIBRARY.is_generator(variable) else value
            for variable, value in zip(self._graph.inputs, values)
        ]
        assertions: list[tuple[str, Any]] = []
        return _trace(self._graph, values, assertions), assertions


def _by_row(new: Variable) -> Variable:
    """``table - rate * gradient`` as a change to the rows that were looked up, where it is one."""
    if _name(new) != "Sub" or _name(new.owner.inputs[1]) != "Mul":
        return new
    table, factors = new.owner.inputs[0], new.owner.inputs[1].owner.inputs
    arrays = [x for x in factors if not all(x.type.broadcastable)]
    if len(arrays) != 1 or table.type.broadcastable != arrays[0].type.broadcastable:
        return new
    increments, base = [], arrays[0]
    while _name(base).startswith("AdvancedIncSubtensor") and not base.owner.op.set_instead_of_inc:
        increments.append(base.owner)
        base = base.owner.inputs[0]
    fill = base.owner.inputs[0] if _name(base) == "Alloc" else base
    is_zero = isinstance(fill, Constant) and not np.any(fill.data)
    if not (increments and is_zero and table.dtype == base.dtype == new.dtype):
        return new
    rate = prod(x.squeeze() for x in factors if x is not arrays[0])
    for node in increments:
        table = node.op(table, -rate * node.inputs[1], *node.inputs[2:])
    return table


def _name(variable: Variable) -> str:
    return LIBRARY.operation(variable.owner) if variable.owner else ""


def _trace(graph: Subgraph, values: Sequence[Any], assertions: list) -> list[Any]:
    known = dict(zip(graph.inputs, values))

    def value_of(variable: Variable) -> Any:
        return variable.data if isinstance(variable, Constant) else known[variable]

    for node in nodes(graph.outputs):
        arguments = [value_of(variable) for variable in node.inputs]
        inner = LIBRARY.inner_graph(node)
        if inner:
            results = _trace(inner, arguments, assertions)
        elif isinstance(node.op, CheckAndRaise) and any(map(_is_traced, arguments)):
            assertions.extend((node.op.msg, jnp.all(holds)) for holds in arguments[1:])
            results = arguments[:1]
        else:
            if draw := LIBRARY.draw(node):
                checks = refusals(draw.distribution, *map(value_of, draw.parameters))
                assertions.extend((message, ~jnp.any(fails)) for fails, message in checks)
            results = _in_numpy(node, arguments) or _in_jax(node, arguments)
        known.update(zip(node.outputs, results))
    return [value_of(variable) for variable in graph.outputs]


def _is_traced(value: Any) -> bool:
    return isinstance(value, (jax.Array, dict))


def _in_numpy(node: Node, arguments: list[Any]) -> list[Any] | None:
    """The node's outputs, if they depend on shapes and constants alone."""
    name, output = LIBRARY.operation(node), node.outputs[0]
    if name in ("Shape", "Shape_i"):
        shape = np.array(np.shape(arguments[0]), np.int64)
        return [shape if name == "Shape" else np.asarray(shape[node.op.i])]
    if any(map(_is_traced, arguments)) or (name.startswith("Alloc") and "float" in output.dtype):
        return None  # a large array of zeros would become a constant of the compiled code
    if name == "JAXShapeTuple":
        return [np.array(arguments, np.int64)]
    return LIBRARY.perform(node, [_as_input(v, x) for v, x in zip(node.inputs, arguments)])


def _as_input(variable: Variable, value: Any) -> Any:
    """PyTensor's scalar type, which indices have, holds a NumPy scalar and not an array."""
    return value[()] if isinstance(value, np.ndarray) and not LIBRARY.is_dense(variable) else value


def _in_jax(node: Node, arguments: list[Any]) -> list[Any]:
    name, op = LIBRARY.operation(node), node.op
    parents = [
        variable.type.make_constant(value)
        if not _is_traced(value) and LIBRARY.is_dense(variable)
        else variable
        for variable, value in zip(node.inputs, arguments)
    ]
    # A draw changes the dict that holds its key.
    arguments = [dict(x) if isinstance(x, dict) else x for x in arguments]
    if "Subtensor" in name:
        arguments = _for_indexing(node, arguments)
        if _writes_all(node, arguments):  # which JAX's check of indices fails on
            old, given = arguments[:2]
            new = jnp.broadcast_to(given, old.shape)
            return [(new if op.set_instead_of_inc else old + new).astype(old.dtype)]
        if name == "AdvancedIncSubtensor1":  # PyTensor 3.0 refuses a single index into a vector
            old, given, rows = arguments
            write = old.at[rows].set if op.set_instead_of_inc else old.at[rows].add
            return [write(given.astype(old.dtype))]
    elif name == "BinomialRV" and not _is_traced(arguments[2]) and np.all(arguments[2] == 1):
        op = bernoulli  # the usual spelling of dropout, which would otherwise need NumPyro
        del parents[2], arguments[2]
    elif isinstance(op, (Elemwise, CAReduce)) and node.outputs[0].dtype == "float64":
        arguments = [jnp.asarray(x, "float64") for x in arguments]  # JAX would pick float32
    if isinstance(op, type(bernoulli)) and _may_be_tiny(arguments[2]):
        arguments[2] = jnp.asarray(arguments[2], "float64")
    try:
        function = jax_funcify(op, node=Apply(op, parents, [v.type() for v in node.outputs]))
        results = function(*arguments)
    except NotImplementedError as error:
        raise NotImplementedError(f"{name} ({str(error).splitlines()[0]})") from error
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise NotImplementedError(f"{name}, with a shape that depends on values") from error
    except TypeError as error:  # how JAX reports shapes that don't fit
        raise ValueError(f"{name}: {error}") from error
    if len(node.outputs) == 1 and not isinstance(results, (list, tuple)):
        results = [results]
    if name in _BASES:  # JAX divides two logarithms, which can miss a whole number
        nearest = jnp.round(results[0])
        results = [jnp.where(_BASES[name] ** nearest == arguments[0], nearest, results[0])]
    return [
        jnp.asarray(result, output.dtype) if LIBRARY.is_dense(output) else result
        for output, result in zip(node.outputs, results)
    ]


def _may_be_tiny(probability: Any) -> bool:
    return _is_traced(probability) or bool(np.any(probability < _LEAST_FLOAT32_PROBABILITY))


def _writes_all(node: Node, arguments: list[Any]) -> bool:
    return LIBRARY.operation(node) == "IncSubtensor" and all(
        isinstance(part, slice) and range(size)[part] == range(size)
        for part, size in zip(LIBRARY.index(node, arguments[2:]), arguments[0].shape)
    )


def _for_indexing(node: Node, arguments: list[Any]) -> list[Any]:
    name = LIBRARY.operation(node)
    count = 2 if "Inc" in name else 1
    arrays, indices = [jnp.asarray(x) for x in arguments[:count]], arguments[count:]
    for part in LIBRARY.index(node, indices):
        if isinstance(part, slice) and any(map(_is_traced, (part.start, part.stop, part.step))):
            raise NotImplementedError(f"{name}, with a slice that depends on values")
    # JAX narrows indices to 32 bits, which could wrap a huge one back into range.
    beyond = max(arrays[0].shape, default=0) + 1
    return arrays + [
        x.clip(-beyond, beyond) if _is_traced(x) and x.dtype == np.int64 else x for x in indices
    ]
