"""Random draws, as hashes of an element's position and of a key that is new at each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....graph.distributions import refusals
from ...program import Unsupported
from .. import tensor as t
from ..tensor import Tensor, apply
from .context import Context
from .values import Generator, as_tensor


def _scrambled(key: Tensor) -> Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        key = (key ^ (key >> shift)) * factor
    return key


def stream_key(generator: Generator, step: Tensor | None = None) -> Tensor:
    """A key in place of the generator's next draw, and another for each `step` of a loop."""
    key = _scrambled(generator.key ^ (0xD1B54A32D192ED03 * (generator.draws + 1)) % 2**64)
    return key if step is None else _scrambled(key ^ t.cast(step, "uint64"))


def as_state(key: Tensor) -> Tensor:
    """A key in the form of the state of Theano's MRG generator, which loops treat as an array."""
    halves = (t.reshape(t.cast(half, "int32"), (1, 1)) for half in (key, key >> 32))
    return t.concatenate(list(halves), 1)


def _from_state(state: Tensor) -> Generator:
    halves = (t.gather(state, [t.Walk(0), t.Walk(i)], ()) for i in range(2))
    low, high = (t.cast(t.cast(half, "uint32"), "uint64") for half in halves)
    return Generator(low | (high << 32))


class _Bits:
    """Independent arrays of random values, one for each call."""

    def __init__(self, generator: Generator, shape: t.Shape) -> None:
        self.key, self.count = generator.key, generator.draws * 8
        self.position = t.Tensor("iota", (), shape, "uint32", (0, t.row_major(shape)))

    def fraction(self, bits: int, dtype: Any) -> Tensor:
        """A multiple of ``2 ** -bits`` in [0, 1)."""
        self.count += 1
        key = _scrambled(self.key + (0x9E3779B97F4A7C15 * self.count) % 2**64)
        low, high = t.cast(key ^ (key >> 31), "uint32"), t.cast(key >> 32, "uint32")
        hashed = _mix(_mix(self.position + low) ^ high)
        return t.cast(t.cast(hashed >> (32 - bits), "int32"), dtype) * 2.0**-bits

    def uniform(self, dtype: Any) -> Tensor:
        if dtype == "float32":
            return self.fraction(24, dtype)
        return self.fraction(27, dtype) + self.fraction(26, dtype) * 2.0**-27


def _mix(x: Tensor) -> Tensor:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # the finalizer of MurmurHash3
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> 16)


def _uniform(bits: _Bits, dtype: Any, low: Any, high: Any) -> Tensor:
    low, high = as_tensor(low, dtype), as_tensor(high, dtype)
    # Never exactly 0, for those who take its logarithm.
    return low + (high - low) * apply("maximum", bits.uniform(dtype), np.finfo(dtype).eps / 4)


def _normal(bits: _Bits, dtype: Any, mean: Any, deviation: Any) -> Tensor:
    """By the Box-Muller transform, with the sine's series: the angle is within ±π/2."""
    radius = apply("sqrt", -2 * apply("log", 1 - bits.uniform(dtype)))
    angle = (bits.uniform(dtype) - 0.5) * math.pi
    sine = t.fill(1, dtype)
    for n in range(12, 0, -2):
        sine = 1 - sine * (angle * angle) * (1 / (n * (n + 1)))
    return as_tensor(mean, dtype) + as_tensor(deviation, dtype) * (radius * (sine * angle))


def _bernoulli(bits: _Bits, dtype: Any, p: Any) -> Tensor:
    """One further number, the same for all elements, supplies the bits beyond the 24th."""
    rest = _Bits(Generator(bits.key ^ 1, bits.count // 8), ()).uniform("float64") * 2.0**-24
    return bits.uniform("float32") - as_tensor(p, "float32") < -t.cast(rest, "float32")


def _binomial(bits: _Bits, dtype: Any, n: Any, p: Any) -> Tensor:
    if as_tensor(n).value != 1:
        raise Unsupported("binomial draws with n other than 1")
    return _bernoulli(bits, dtype, p)


def _integers(bits: _Bits, dtype: Any, low: Any, high: Any) -> Tensor:
    span = t.cast(as_tensor(high, t.INDEX) - as_tensor(low, t.INDEX), "float64")
    return as_tensor(low, t.INDEX) + t.cast(bits.uniform("float64") * span, t.INDEX)


_DISTRIBUTIONS: dict[str, Callable[..., Tensor]] = {
    "uniform": _uniform,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "binomial": _binomial,
    "integers": _integers,
}


def translate_draw(context: Context, node: Any, state: Any, *args: Any) -> list[Any]:
    """The generator's next state, and the values that are drawn."""
    draw, output = context.library.draw(node), node.outputs[-1]
    assert draw
    distribution, given = draw.distribution, dict(zip(node.inputs[1:], args))
    generator = _from_state(state) if isinstance(state, Tensor) else state
    if distribution not in _DISTRIBUTIONS or not isinstance(generator, Generator):
        raise Unsupported(f"draws from the {distribution} distribution")
    parameters = context.walk(context, draw.parameters, dict(given))
    shape = np.broadcast_shapes(*(p.shape for p in parameters))
    shape = shape if draw.shape is None else tuple(context.known(given[draw.shape]))
    if len(shape) != output.ndim:
        raise Unsupported("draws whose size doesn't cover all their axes")
    common = np.result_type("float32", *(p.dtype for p in parameters))
    for fails, message in refusals(distribution, *(as_tensor(p, common) for p in parameters)):
        context.forbid(fails, ValueError(message))
    values = _DISTRIBUTIONS[distribution](_Bits(generator, shape), output.dtype, *parameters)
    following: Any = Generator(generator.key, generator.draws + 1)
    if isinstance(state, Tensor):
        following = as_state(stream_key(generator))
    return [following, t.broadcast(t.cast(values, output.dtype), shape)]
