"""PyTensor 2.38 and later."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import gradient
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery as Query
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import indices_from_subtensor
from pytensor.tensor.type_other import SliceType

from .library import Draw, Library, Loop, Subgraph
from .walk import Node, Variable, leaves, nodes, rebuild

# PyTensor 3 renamed these.
_pushforward = getattr(gradient, "pushforward", None) or gradient.Rop
_pullback = getattr(gradient, "pullback", None) or gradient.Lop

_IN_RANGE = CheckAndRaise(IndexError, "index out of bounds")
_DEFINE_DRAWS = {"name", "rng_fn", "rng_fn_scipy", "perform"}
_STAGES = ["canonicalize", "stabilize"]
if pytensor.__version__.startswith("2."):
    _STAGES.append("ShapeOpt")  # without it, 0 / x is replaced by zeros of its own shape for ever
# These take long on the slices around a loop, and slices of known shapes are merged anyway.
_NEEDLESS = [
    "local_subtensor_merge_slice",
    "local_subtensor_merge_integer",
    "local_subtensor_merge",
]
# These go over the whole graph for each step of a recurrence that is written out. Elsewhere they
# are worth it: the second drops what is computed only for its shape, such as a PyMC prior's draws.
_SLOW_WHEN_DEEP, _DEEP = ["local_greedy_distributor", "local_second_to_alloc"], 300
# These get the shape wrong where an operand only broadcasts.
_FAULTY = ["local_add_of_sparse_write", "local_sign_div"]
# The rewrites of the "specialize" stage that change values, and those that prepare for them.
_LATE_STABILIZERS = """
    local_1msigmoid local_add_neg_to_sub local_div_exp_to_mul_exp local_elemwise_sub_zeros
    local_exp_log local_exp_log_nan_switch local_expm1 local_grad_log_erfc_neg local_log1p
    local_log_erfc local_mul_exp_to_exp_add local_mul_pow_to_pow_add local_mul_specialize
    log1p_neg_sigmoid slogdet_specialization
""".split()  # noqa: SIM905


class PyTensor(Library):
    name = "pytensor"
    module = pytensor
    tensor = pt
    node_class = Apply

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
        generator = pytensor.shared(self.generator(seed))
        _, draws = NormalRV().make_node(generator, tuple(like.shape), 0.0, 1.0).outputs
        return self.conform(draws, like)

    def pushforward(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        return _pushforward(outputs, wrt, vectors, disconnected_outputs="ignore")

    def pullback(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        return _pullback(outputs, wrt, vectors, disconnected_inputs="ignore")

    def rewritten(self, outputs: Sequence[Variable]) -> Subgraph:
        copy = FunctionGraph(leaves(outputs), list(outputs), clone=True)
        excluded = _NEEDLESS + _FAULTY + _SLOW_WHEN_DEEP * (_depth(outputs) > _DEEP)
        with pytensor.config.change_flags(traceback__limit=0), np.errstate(all="ignore"):
            optdb.query(Query(_STAGES, exclude=excluded)).rewrite(copy)
            optdb["specialize"].query(Query(_LATE_STABILIZERS)).rewrite(copy)
            if "slogdet_specialization" in optdb:  # later versions give it a stage of its own
                optdb["slogdet_specialization"].rewrite(copy)
        return Subgraph(copy.inputs, copy.outputs)

    def stabilize(self, outputs: Sequence[Variable]) -> list[Variable]:
        def direct(node: Node) -> Variable | None:
            if self.operation(node) != "LogSumExp" or not node.inputs[0].dtype.startswith("float"):
                return None
            return _with_softmax_as_gradient(node.op, node.inputs[0].type)(*node.inputs)

        return rebuild(super().stabilize(outputs), {}, direct)

    def as_tensors(self, outputs: Sequence[Variable]) -> Sequence[Variable]:
        if not any(".xtensor." in self.operation(node) for node in nodes(outputs)):
            return outputs
        copy = FunctionGraph(leaves(outputs), list(outputs), clone=True)
        optdb["lower_xtensor"].query(Query(["fast_run"])).rewrite(copy)
        return rebuild(copy.outputs, dict(zip(copy.inputs, leaves(outputs))))

    def configured_back_end(self) -> str | None:
        linker = pytensor.config.linker
        return None if linker == "auto" else f"linker={linker}"

    def loop(self, node: Node) -> Loop | None:
        if self.operation(node) != "Scan":
            return None
        info = node.op.info
        taps = Loop.rows(info.tap_array, info.mit_mot_out_slices)
        counts = info.n_untraced_sit_sot, info.n_nit_sot
        return Loop(_body(node.op), info.n_seqs, taps, *counts, info.as_while, info.n_mit_mot)

    def with_body(self, node: Node, body: Subgraph) -> list[Variable]:
        op = node.op
        settings = {"name": op.name, "truncate_gradient": op.truncate_gradient, "strict": False}
        loop = type(op)(list(body.inputs), list(body.outputs), op.info, op.mode, **settings)
        return loop.make_node(*node.inputs).outputs

    def needs_compiler(self, node: Node) -> bool:
        op = getattr(node.op, "core_op", node.op)
        is_vectorized = op is node.op or getattr(op, "gufunc_spec", None)
        is_stacked = not is_vectorized and node.op.batch_ndim(node) > 0
        slow = is_stacked and self.compiles_in_loops(node)
        return slow or isinstance(op, HasInnerGraph) or "Convolve" in self.core_operation(node)

    def compiles_in_loops(self, node: Node) -> bool:
        return type(getattr(node.op, "core_op", node.op)).__module__.startswith("pytensor.")

    def generator(self, seed: int) -> Any:
        return np.random.default_rng(seed)

    def log_of_softmax(self, node: Node) -> Variable:
        return pt.special.log_softmax(node.inputs[0], axis=node.op.axis)

    def draw(self, node: Node) -> Draw | None:
        if not isinstance(node.op, RandomVariable):
            return None
        _, shape, *parameters = node.inputs
        # A subclass that only renames a distribution, as PyMC's minibatches do, draws the same.
        kind = next(c for c in type(node.op).__mro__ if _DEFINE_DRAWS & vars(c).keys())
        name = kind.__name__ if kind.__module__.startswith("pytensor.") else self.operation(node)
        distribution = name.removesuffix("RV").lower()
        return Draw(distribution, shape if self.is_dense(shape) else None, parameters)

    def inner_graph(self, node: Node) -> Subgraph | None:
        if not isinstance(node.op, OpFromGraph):
            return None
        return Subgraph(node.op.inner_inputs, node.op.inner_outputs)

    def index(self, node: Node, variables: Sequence[Any]) -> tuple:
        if self.operation(node).endswith("1") or not hasattr(node.op, "idx_list"):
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
            inner = _body(op)
            body = self.with_checked_indices(inner.outputs)
            if body == inner.outputs:
                return None
            if name != "Scan":
                return rebuild(body, dict(zip(inner.inputs, node.inputs)))
            return self.with_body(node, Subgraph(inner.inputs, body))
        if "Subtensor" not in name or "." in name:
            return None
        first = 2 if "Inc" in name else 1
        indices = list(node.inputs[first:])
        axis = 0
        for entry in self.index(node, range(len(indices))):
            index = indices[entry] if isinstance(entry, int) else None
            if index is not None and not self.is_array(index):  # 2.38 takes slices as inputs
                axis += isinstance(index.type, SliceType)
                continue
            if index is not None and "int" in index.dtype and leaves([index]):
                value, size = pt.as_tensor(index), node.inputs[0].shape[axis]
                indices[entry] = _IN_RANGE(index, pt.all((value >= -size) & (value < size)))
            axis += index.ndim if index is not None and index.dtype == "bool" else 1
        if indices == list(node.inputs[first:]):
            return None
        return node.clone_with_new_inputs([*node.inputs[:first], *indices]).outputs


@cache
def _with_softmax_as_gradient(log_sum_exp: Any, kind: Any) -> OpFromGraph:
    """PyTensor's own gradient also follows the maximum that it takes out, and that part cancels."""

    def pullback(inputs: list, outputs: list, gradients: list) -> list[Variable]:
        axis = log_sum_exp.axis
        return [pt.expand_dims(gradients[0], axis) * pt.special.softmax(inputs[0], axis)]

    x = kind()
    return OpFromGraph([x], [log_sum_exp(x)], inline=True, pullback=pullback)


def _depth(outputs: Sequence[Variable]) -> int:
    depths: dict[Node, int] = {}
    for node in nodes(outputs):
        depths[node] = 1 + max((depths.get(x.owner, 0) for x in node.inputs), default=0)
    return max(depths.values(), default=0)


def _body(op: Any) -> Subgraph:
    """The graph inside an operation, in a form that can be built on."""
    inner = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    return Subgraph(inner.inputs, inner.outputs)


def _dense_parts(array: Any) -> list[np.ndarray]:
    if not hasattr(array, "indptr"):
        return [array]
    places = (array.indices, array.indptr, array.shape)
    return [array.data, *(np.asarray(part, np.int32) for part in places)]


LIBRARY = PyTensor()
