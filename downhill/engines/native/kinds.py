"""The kinds of node that a `Tensor` can be, and what each needs from memory."""

from __future__ import annotations

from enum import Enum, auto


class Kind(Enum):
    PLACED = auto()  # is in memory already
    ELEMENTWISE = auto()  # from its arguments at the same position, which broadcast
    COMPUTED = auto()  # can be found one element at a time, wherever it is used
    STORED = auto()  # needs memory of its own
    ABSTRACT = auto()  # is replaced by other kinds before any kernel is planned


_ELEMENTWISE = """
    add subtract multiply divide quotient negative abs maximum minimum where fma copysign
    less less_equal equal not_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift
    floor ceil trunc rint sqrt power exp expm1 log log1p log2 log10 sigmoid softplus tanh
    sin cos erf erfc log_gamma digamma trigamma libm rare_libm cast bitcast broadcast copy
"""

KINDS = {
    **dict.fromkeys(_ELEMENTWISE.split(), Kind.ELEMENTWISE),
    # An array whose `Memory` is `attr`. The argument, if there is one, moves it.
    "source": Kind.PLACED,
    # In the body of a loop, a tensor that is stored outside it.
    "alias": Kind.PLACED,
    # One value everywhere.
    "fill": Kind.COMPUTED,
    # A linear function of the position. `attr` is (offset, coefficients).
    "iota": Kind.COMPUTED,
    # A view or a lookup. `attr` has a `Walk` for each axis of the first argument, or None where
    # the next further argument gives the position.
    "gather": Kind.COMPUTED,
    # In a kernel's formulas: one element in memory, and a value that a loop keeps in a register.
    "load": Kind.COMPUTED,
    "register": Kind.COMPUTED,
    # Anything at all.
    "empty": Kind.STORED,
    # The first argument, with the second added or set where `attr` says, as for a gather.
    "scatter": Kind.STORED,
    # The arguments, one after another along the axis `attr`.
    "join": Kind.STORED,
    # The same elements in row-major order.
    "reshape": Kind.STORED,
    # `attr` is an operation and its axes, which stay with size 1.
    "reduce": Kind.STORED,
    # A stack of matrix products, of shapes (b, m, k) and (b, k, n). With an `attr`, one product's
    # partial sums over that many equal parts of k, less any remainder. Planning may give it a third
    # argument, to add.
    "dot": Kind.STORED,
    # The products of two arguments that broadcast, summed along the axes `attr`.
    "contraction": Kind.STORED,
    # Work with buffers of its own, which `attr` describes, and one of those buffers afterwards.
    "block": Kind.STORED,
    "result": Kind.STORED,
    # A `PythonCall` or a `Routine`, and the one of its outputs that `attr` counts.
    "call": Kind.ABSTRACT,
    "output": Kind.ABSTRACT,
    # Inside a loop: where it is, a sequence's row there, a value that it carries, how a carried
    # value starts and goes on, and how long the loop runs.
    "position": Kind.ABSTRACT,
    "row": Kind.ABSTRACT,
    "carry": Kind.ABSTRACT,
    "recurrence": Kind.ABSTRACT,
    "duration": Kind.ABSTRACT,
    # After the loop `attr`: a value at each step, a carried value before and after each step and
    # at the end, and the number of steps.
    "trace": Kind.ABSTRACT,
    "history": Kind.ABSTRACT,
    "final": Kind.ABSTRACT,
    "steps": Kind.ABSTRACT,
}

LOOP_RESULTS = frozenset(["trace", "history", "final", "steps"])
