"""Operations with no translation, as calls of the library's own code for that node alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from ...program import Unsupported
from .. import tensor as t
from ..calls import PythonCall, call
from ..tensor import Tensor
from .context import Context, NeedsExactShapes, WrongAssumption
from .draws import stream_key
from .values import Generator, Opaque, Padded, Sparse, is_supported, sizes_of

#: Makes one of a node's arguments from the arrays that come next.
_Reader = Callable[[Iterator[np.ndarray]], Any]


def call_in_python(context: Context, node: Any, args: Sequence[Any]) -> list[Any]:
    library = context.library
    if context.pads_batches and any(isinstance(x, Padded) for x in args):
        raise NeedsExactShapes
    if context.loop and not context.loop.lazy and library.compiles_in_loops(node):
        raise Unsupported(f"{node.op} in a loop")  # the library then compiles the whole loop
    perform = library.function_of(node)
    passed = [_passed(context, x, variable) for x, variable in zip(args, node.inputs)]
    tensors = [x for some, _ in passed for x in some]

    def run(arrays: Sequence[np.ndarray]) -> Sequence[Any]:
        remaining = iter(arrays)
        return perform(*[read(remaining) for _, read in passed])

    varies = any(isinstance(x, Padded) or (isinstance(x, Opaque) and x.varies) for x in args)
    arrays = [library.is_array(x) and is_supported(x.dtype) for x in node.outputs]
    shapes: list[Any] = [None] * len(node.outputs)
    with suppress(Unsupported):
        shapes = _declared_shapes(context, node, args, varies)
        if not varies and any(array and s is None for array, s in zip(arrays, shapes)):
            with np.errstate(all="ignore"):
                shapes = list(map(np.shape, run(context.now(tensors))))
    shapes = [shape if array else None for shape, array in zip(shapes, arrays)]
    boxes: list[list] = [[None] for _ in shapes]

    def function(*arrays: np.ndarray) -> list[np.ndarray]:
        results = []
        for result, shape, box in zip(run(arrays), shapes, boxes):
            if shape is None:
                box[0], result = result, True
            elif np.shape(result) != shape:
                raise WrongAssumption(node)
            results.append(result)
        return results

    forms = [((), bool) if s is None else (s, x.dtype) for s, x in zip(shapes, node.outputs)]
    context.calls.append(str(node.op))
    results = call(PythonCall(str(node.op), function, forms), [context.sound, *tensors])
    generators = [x for x in args if isinstance(x, Generator)]
    values: list[Any] = []
    for variable, result, shape, box, array in zip(node.outputs, results, shapes, boxes, arrays):
        if generators and library.is_generator(variable) and not array:
            used = generators.pop(0)
            values.append(Generator(used.key, used.draws + 1))
        else:
            values.append(Opaque(result, box, varies or array) if shape is None else result)
    return values


def from_python(context: Context, value: Opaque, shape: t.Shape, dtype: Any) -> Tensor:
    """A call's result, where it must have this shape."""

    def function(_: np.ndarray) -> list[np.ndarray]:
        if np.shape(value.box[0]) != shape:
            raise Unsupported("an update that changes the shape of its variable")
        return value.box

    return call(PythonCall("a copy", function, [(shape, dtype)]), [context.sound, value.token])[0]


def _declared_shapes(context: Context, node: Any, args: Sequence[Any], varies: bool) -> list[Any]:
    """The outputs' shapes, where the library can tell them from what is fixed."""
    library = context.library
    if varies and any("int" in getattr(x.type, "dtype", "") for x in node.outputs):
        return [None] * len(node.outputs)  # it may be a size, which had best stay in Python
    shapes = [library.fixed_shape(x) for x in node.outputs]
    if None not in shapes:
        return shapes
    context.require_predictable()
    given = [x.shape if isinstance(x, (Tensor, np.ndarray, Sparse)) else None for x in args]
    values = {v: x for v, x in zip(node.inputs, args) if isinstance(x, (Tensor, np.ndarray))}
    for i, sizes in enumerate(library.output_shapes(node, given)):
        if sizes is not None:
            shapes[i] = tuple(map(context.known, context.walk(context, sizes, dict(values))))
    return shapes


def _passed(context: Context, value: Any, variable: Any) -> tuple[list[Tensor], _Reader]:
    """The tensors that a call needs for one argument, and how to make the argument from them."""
    if isinstance(value, Tensor):
        return [value], next if context.library.is_dense(variable) else lambda x: next(x)[()]
    if isinstance(value, Opaque):
        return [value.token], lambda arrays: (next(arrays), value.box[0])[1]
    if isinstance(value, Padded):
        ndim = len(value.extents)
        crop = lambda arrays: next(arrays)[tuple(map(slice, islice(arrays, ndim)))]  # noqa: E731
        return [value.tensor, *sizes_of(value)], crop
    if isinstance(value, Generator):
        return [stream_key(value)], lambda arrays: context.library.generator(int(next(arrays)))
    if isinstance(value, Sparse):
        parts = [value.count, value.data, value.rows, value.columns]
        return parts, lambda arrays: _matrix(value.shape, variable.type.format, *islice(arrays, 4))
    if isinstance(value, slice):
        ends = [value.start, value.stop, value.step]
        each: list = [
            ([x], next) if isinstance(x, Tensor) else _passed(context, x, x) for x in ends
        ]
        return [x for some, _ in each for x in some], lambda a: slice(*(f(a) for _, f in each))
    if isinstance(value, np.ndarray) and not context.library.is_dense(variable):
        return [], lambda arrays: value[()]
    return [], lambda arrays: value


def _matrix(shape: t.Shape, format: str, count: np.ndarray, *entries: np.ndarray) -> Any:
    import scipy.sparse

    data, rows, columns = (array[: int(count)] for array in entries)
    return scipy.sparse.coo_matrix((data, (rows, columns)), shape).asformat(format)
