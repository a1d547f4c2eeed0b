"""An operation on each of a stack of arrays."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..loops import Loop
from ..tensor import Tensor
from . import convolution, linalg
from .context import Context, translates
from .values import as_tensor


@translates("Blockwise")
def _blockwise(context: Context, node: Any, *args: Any) -> Any:
    name, rank = context.library.core_operation(node), node.op.batch_ndim(node)
    if name in linalg.ON_MATRICES:
        return linalg.on_stacks(context, node, *args)
    if name in ("Convolve1d", "Convolve2d"):
        return convolution.convolve(context, node, *args)
    stack = np.broadcast_shapes(*(x.shape[:rank] for x in args))

    def flat(x: Any, dtype: Any = None) -> Tensor:
        whole = t.broadcast(as_tensor(x, dtype), stack + x.shape[rank:])
        return t.reshape(whole, (prod(stack), *x.shape[rank:]))

    if name == "Dot" and prod(args[1].shape[:rank]) == 1:  # one matrix for all the rows
        a, b = (as_tensor(x, node.outputs[0].dtype) for x in args)
        rows = t.reshape(a, (1, prod(a.shape[:-1]), a.shape[-1]))
        product = t.dot(rows, t.reshape(b, (1, *b.shape[rank:])))
        return t.reshape(product, (*a.shape[:-1], b.shape[-1]))
    if name == "Dot":
        a, b = (flat(x, node.outputs[0].dtype) for x in args)
        return t.reshape(t.dot(a, b), (*stack, a.shape[1], b.shape[2]))

    # A loop that carries nothing, so that whatever can be is done for all its steps at once.
    loop = Loop(prod(stack))
    inner = context.inside(loop)

    def row(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.size and (x == x[(0,) * rank]).all():
            return np.asarray(x[(0,) * rank])
        if prod(x.shape[:rank]) == 1:
            return t.reshape(as_tensor(x), x.shape[rank:])
        return loop.row(flat(x))

    if node not in context.bodies:  # wrong assumptions are counted by node, so it is made once
        inputs = [x.type.clone(shape=x.type.shape[rank:])() for x in node.inputs]
        context.bodies[node] = inputs, node.op.core_op.make_node(*inputs)
    inputs, core = context.bodies[node]
    is_translated = name == "Scan" or context.library.inner_graph(core)
    if context.library.needs_compiler(core) and not is_translated:
        raise Unsupported(name)
    results = list(
        map(as_tensor, context.walk(inner, core.outputs, dict(zip(inputs, map(row, args)))))
    )
    loop.close({}, None, [*results, *inner.checks])
    context.leave(inner)
    return [t.reshape(loop.trace(x), stack + x.shape) for x in results]
