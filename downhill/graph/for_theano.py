"""Theano 1.0.5."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import theano
import theano.tensor as tt
from theano.gof import FunctionGraph, Query
from theano.gof.opt import in2out
from theano.ifelse import ifelse
from theano.scan_module.scan_utils import equal_computations
from theano.tensor.nnet import bn, sigm
from theano.tensor.shared_randomstreams import RandomStreams
from theano.tensor.subtensor import get_idx_list

from .library import Draw, Library, Loop, Subgraph
from .walk import Node, Variable, leaves, rebuild

_SPELL_OUT_BATCH_NORM = in2out(
    bn.local_abstract_batch_norm_train,
    bn.local_abstract_batch_norm_train_grad,
    bn.local_abstract_batch_norm_inference,
)
# Theano's default mode tries this before it has restored the negation that it looks for.
_LOG_OF_COMPLEMENT = in2out(sigm.log1p_neg_sigmoid, name="log1p_neg_sigmoid")
_QUICK_IN_NUMPY = {
    "theano.compile.ops",
    *(f"theano.tensor.{name}" for name in ("basic", "elemwise", "extra_ops", "opt", "subtensor")),
}
# This takes long on the slices around a loop, and slices of known shapes are merged anyway.
_NEEDLESS = ["local_subtensor_merge"]
# The rewrites of the "specialize" stage that change values, and those that prepare for them.
_LATE_STABILIZERS = """
    local_add_specialize local_elemwise_sub_zeros local_expm1 local_grad_log_erfc_neg local_log1p
    local_log_add local_log_erfc local_mul_specialize
""".split()  # noqa: SIM905


class Theano(Library):
    name = "theano"
    module = theano
    tensor = tt
    node_class = theano.Apply

    def shared(self, value: Any, name: str | None = None, like: Variable = None) -> Variable:
        pattern = None if like is None else like.broadcastable
        return theano.shared(np.asarray(value), name=name, borrow=True, broadcastable=pattern)

    def conform(self, value: Variable, like: Variable) -> Variable:
        value = tt.cast(value, like.dtype)
        return value if value.type == like.type else tt.patternbroadcast(value, like.broadcastable)

    def sign(self, x: Variable) -> Variable:
        return tt.sgn(x)

    def ifelse(self, condition: Variable, then: Variable, otherwise: Variable) -> Variable:
        return ifelse(condition, self.conform(then, otherwise), otherwise)

    @property
    def linalg(self) -> Any:
        return tt.nlinalg

    def normal(self, like: Variable, seed: int) -> Variable:
        draws = RandomStreams(seed).normal(like.shape if like.ndim else (1,), dtype=like.dtype)
        return self.conform(draws if like.ndim else draws[0], like)

    def pushforward(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        # Two reverse passes. Theano's forward rules are often missing, and NaN for (-1) ** 2.
        dummies = [tt.zeros_like(output) for output in outputs]
        return self.pullback(self.pullback(outputs, wrt, dummies), dummies, vectors)

    def pullback(self, outputs: list, wrt: list, vectors: list) -> list[Variable]:
        return tt.Lop(outputs, wrt, vectors, disconnected_inputs="ignore")

    def rewritten(self, outputs: Sequence[Variable]) -> Subgraph:
        copy = FunctionGraph(leaves(outputs), list(outputs), clone=True)
        stages = ["ShapeOpt", "merge", "canonicalize", "stabilize", "local_log_sum_exp"]
        optdb = theano.compile.optdb
        with theano.change_flags(cxx=""):  # or it compiles C to fold constants
            _SPELL_OUT_BATCH_NORM.optimize(copy)
            optdb.query(Query(stages, exclude=_NEEDLESS)).optimize(copy)
            optdb["specialize"].query(Query(_LATE_STABILIZERS)).optimize(copy)
            _LOG_OF_COMPLEMENT.optimize(copy)
        return Subgraph(copy.inputs, copy.outputs)

    def configured_back_end(self) -> str | None:
        device = theano.config.device
        return None if device == "cpu" else f"device={device}"

    def loop(self, node: Node) -> Loop | None:
        if self.operation(node) != "Scan":
            return None
        op = node.op
        taps = Loop.rows(op.tap_array, op.mit_mot_out_slices[: op.n_mit_mot])
        body = Subgraph(op.inputs, op.outputs)
        counts = op.n_shared_outs, op.n_nit_sot
        return Loop(body, op.n_seqs, taps, *counts, op.as_while, op.n_mit_mot)

    def with_body(self, node: Node, body: Subgraph) -> list[Variable]:
        loop = type(node.op)(list(body.inputs), list(body.outputs), dict(node.op.info))
        return loop.make_node(*node.inputs).outputs

    def needs_compiler(self, node: Node) -> bool:
        module = type(node.op).__module__
        has_c = isinstance(node.op, theano.Op) and type(node.op).c_code is not theano.Op.c_code
        return module.endswith(("abstract_conv", "scan_op")) or (
            has_c and module not in _QUICK_IN_NUMPY
        )

    def compiles_in_loops(self, node: Node) -> bool:
        return False

    def generator(self, seed: int) -> Any:
        return np.random.RandomState(divmod(seed, 2**32))

    def log_of_softmax(self, node: Node) -> Variable:
        return tt.nnet.logsoftmax(node.inputs[0])

    def stabilize(self, outputs: Sequence[Variable]) -> list[Variable]:
        return rebuild(super().stabilize(outputs), {}, self._as_cross_entropy)

    def _as_cross_entropy(self, node: Node) -> Variable | None:
        """Each row's log-probability of its label, by the one operation whose gradient is in C."""
        if self.operation(node) != "AdvancedSubtensor" or len(node.inputs) != 3:
            return None
        logarithms, rows, labels = node.inputs
        if not (logarithms.owner and self.operation(logarithms.owner) == "LogSoftmax"):
            return None
        if not self.is_dense(labels) or labels.ndim != 1:
            return None
        if not equal_computations([rows], [tt.arange(labels.shape[0])]):
            return None
        logits = logarithms.owner.inputs[0][: labels.shape[0]]
        labels, classes = tt.cast(labels, "int64"), logits.shape[1]
        labels = tt.switch((labels < 0) & (labels >= -classes), labels + classes, labels)
        return self.conform(-tt.nnet.crossentropy_softmax_1hot(logits, labels)[0], node.outputs[0])

    def draw(self, node: Node) -> Draw | None:
        name = self.operation(node)
        if name == "mrg_uniform":
            return Draw("uniform", node.inputs[1], [tt.constant(0), tt.constant(1)])
        if name != "RandomFunction":
            return None
        _, shape, *parameters = node.inputs
        distribution = getattr(node.op.fn, "__name__", node.op.fn)
        if distribution == "random_integers_helper":
            return Draw("integers", shape, [parameters[0], parameters[1] + 1])
        return Draw(distribution, shape, parameters)

    def generator_steps(self, node: Node) -> Iterable[tuple[Variable, Variable]]:
        yield from super().generator_steps(node)
        name = self.operation(node)
        if name == "mrg_uniform":
            yield node.inputs[0], node.outputs[0]
        if name == "Scan":  # it carries an MRG state as the first row of a trace
            for start, trace in zip(node.op.outer_sitsot(node), node.op.outer_sitsot_outs(node)):
                found = leaves(start.owner.inputs[1:2]) if start.owner else []
                if len(found) == 1 and hasattr(found[0].tag, "is_rng") and trace.dtype == "int32":
                    yield found[0], trace[-1]

    def inner_graph(self, node: Node) -> Subgraph | None:
        if isinstance(node.op, theano.OpFromGraph):
            return Subgraph(node.op.local_inputs, node.op.local_outputs)
        return None

    def index(self, node: Node, variables: Sequence[Any]) -> tuple:
        if self.operation(node).startswith("Advanced"):
            return tuple(variables)
        return get_idx_list([None, *variables], node.op.idx_list)


LIBRARY = Theano()
