"""PyTensor 3.0 and later."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import pullback, pushforward
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import indices_from_subtensor

from .library import Draw, Library, Subgraph
from .walk import Node, Variable, leaves, rebuild

_IN_RANGE = CheckAndRaise(IndexError, "index out of bounds")


class PyTensor(Library):
    name = "pytensor"
    module = pytensor
    tensor = pt

    def shared(self, value: Any, name: str | None = None, like: Variable = None) -> Variable:
        shape = None if like is None else like.type.shape
        return pytensor.shared(np.asarray(value), name=name, borrow=True, shape=shape)

    def conform(self, value: Variable, like: Variable) -> Variable:
        value = pt.cast(value, like.dtype)
        return value if like.type.is_super(value.type) else pt.specify_shape(value, like.type.shape)

    def sign(self, x: Variable) -> Variable:
        return pt.sign(x)

    def ifelse(self, condition: Variable, then: Variable, otherwise: Variable) -> Variable:
        return pytensor.ifelse(condition, self.conform(then, otherwise), otherwise)

    @property
    def linalg(self) -> Any:
        return pt.linalg

    def normal(self, like: Variable, seed: int) -> Variable:
        _, draws = pt.random.shared_rng(seed=seed).normal(size=tuple(like.shape))
        return self.conform(draws, like)

    def pushforward(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        return pushforward(outputs, wrt, vectors, disconnected_outputs="ignore")

    def pullback(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        return pullback(outputs, wrt, vectors, disconnected_inputs="ignore")

    def simplify(self, outputs: Sequence[Variable]) -> tuple[list[Variable], Subgraph]:
        inputs = leaves(outputs)
        copy = FunctionGraph(inputs, list(outputs), clone=True)
        rewrite_graph(copy, include=("canonicalize", "stabilize"))
        return inputs, Subgraph(copy.inputs, copy.outputs)

    def user_setting(self) -> str | None:
        config = pytensor.config
        if config.mode not in ("Mode", "FAST_RUN"):
            return f"mode={config.mode}"
        return None if config.linker == "auto" else f"linker={config.linker}"

    def log_of_softmax(self, node: Node) -> Variable:
        return pt.special.log_softmax(node.inputs[0], axis=node.op.axis)

    def draw(self, node: Node) -> Draw | None:
        if not isinstance(node.op, RandomVariable):
            return None
        _, shape, *parameters = node.inputs
        distribution = self.operation(node).removesuffix("RV").lower()
        return Draw(distribution, shape if self.is_dense(shape) else None, parameters)

    def inner_graph(self, node: Node) -> Subgraph | None:
        if not isinstance(node.op, OpFromGraph):
            return None
        return Subgraph(node.op.inner_inputs, node.op.inner_outputs)

    def index(self, node: Node, variables: Sequence[Any]) -> tuple:
        if self.operation(node).endswith("1"):
            return tuple(variables)
        return indices_from_subtensor(variables, node.op.idx_list)

    def function(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        updates: Mapping[Variable, Variable],
        mode: Any = None,
    ) -> Any:
        """Sparse inputs go in as their parts: Numba takes 100 µs to find a matrix's type."""
        sparse = [x for x in inputs if self.is_sparse(x)]
        if not sparse:
            return super().function(inputs, outputs, updates, mode)
        from pytensor.sparse import CSM

        parts = {x: [pt.vector(dtype=x.dtype), *pt.ivectors(3)] for x in sparse}
        matrices = {x: CSM(x.type.format)(*parts[x]) for x in sparse}
        results = rebuild([*outputs, *updates.values()], matrices)
        compiled = super().function(
            [part for x in inputs for part in parts.get(x, [x])],
            results[: len(outputs)],
            dict(zip(updates, results[len(outputs) :])),
            mode,
        )
        return lambda *arrays: compiled(*chain.from_iterable(map(_dense_parts, arrays)))

    def with_checked_indices(self, outputs: Sequence[Variable]) -> Sequence[Variable]:
        # Code from the default back end, Numba, reads and writes wherever an index points.
        return rebuild(outputs, {}, self._checked)

    def _checked(self, node: Node) -> Variable | list[Variable] | None:
        name, op = self.operation(node), node.op
        if name == "Scan" or isinstance(op, OpFromGraph):
            inner = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
            body = self.with_checked_indices(inner.outputs)
            if body == inner.outputs:
                return None
            if name != "Scan":
                return rebuild(body, dict(zip(inner.inputs, node.inputs)))
            loop = type(op)(inner.inputs, body, op.info, op.mode, name=op.name, strict=False)
            return loop.make_node(*node.inputs).outputs
        if "Subtensor" not in name or "." in name:
            return None
        first = 2 if "Inc" in name else 1
        indices = list(node.inputs[first:])
        axis = 0
        for entry in self.index(node, range(len(indices))):
            index = indices[entry] if isinstance(entry, int) else None
            if index is not None and "int" in index.dtype and leaves([index]):
                value, size = pt.as_tensor(index), node.inputs[0].shape[axis]
                indices[entry] = _IN_RANGE(index, pt.all((value >= -size) & (value < size)))
            axis += index.ndim if index is not None and index.dtype == "bool" else 1
        if indices == list(node.inputs[first:]):
            return None
        return node.clone_with_new_inputs([*node.inputs[:first], *indices]).outputs


def _dense_parts(array: Any) -> list[np.ndarray]:
    if not hasattr(array, "indptr"):
        return [array]
    places = (array.indices, array.indptr, array.shape)
    return [array.data, *(np.asarray(part, np.int32) for part in places)]


LIBRARY = PyTensor()
