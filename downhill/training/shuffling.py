"""Whether rows may be dealt into new batches without changing the objective.

The test is an experiment. Each additive term of the loss, summed over two batches, must be the
same after their rows are dealt anew, at generic values of the parameters. Any doubt means no.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import graph
from ..data.arrays import cut, is_memory_mapped
from ..data.batches import ONCE, Batches
from ..engines import Engine, Step, Unsupported
from ..graph import Library, Variable
from ..updates.problem import Problem
from .feeds import ArrayFeed

_DEALS = 7
_ROUNDINGS = 16  # how many units in the last place two sums of the same values may differ by


class _Doubt(Exception):
    pass


def may_deal_rows(problem: Problem, engine: Engine, feed: ArrayFeed) -> bool:
    if feed.deck.count == 1 or any(map(is_memory_mapped, feed.arrays)):
        return False
    if set(graph.leaves([problem.loss])) & set(problem.state):
        return False  # state carried from batch to batch may belong to particular rows
    try:
        return _experiment(problem, engine, feed)
    except (_Doubt, Unsupported, ValueError, IndexError, AssertionError):
        return False  # bad data is reported by the run itself


def _experiment(problem: Problem, engine: Engine, feed: ArrayFeed) -> bool:
    library = problem.library
    quantile = library.shared(np.float64(0.5), "quantile")
    terms = _terms(problem)
    if not terms:
        return True
    steady = graph.rebuild(terms, {}, lambda node: _without_draw(library, node, quantile))
    program = engine.compile(Step(library, problem.inputs, steady), "the test for shuffling")
    dtypes = [v.dtype for v in (*terms, *problem.params, *problem.inputs) if "float" in v.dtype]
    rounding = max(float(np.finfo(dtype).eps) for dtype in dtypes)

    # Two windows far apart, which differ even when the rows are sorted.
    size, length = feed.size, feed.deck.length
    rows = np.r_[0:size, length - size : length]
    rng = np.random.RandomState(0)
    deals = [rows, *(rng.permutation(rows) for _ in range(_DEALS))]

    def measure(chosen: np.ndarray) -> np.ndarray:
        parts = zip(feed.binding.casts, feed.arrays, feed.axes)
        batch = [cast(cut(array, axis, chosen)) for cast, array, axis in parts]
        return program.run(Batches(batch, None, ONCE, size))[0]

    def trials() -> Iterator[np.ndarray]:
        """Values by deal, batch and term. Those that aren't finite prove nothing."""
        for level in (0.02, 0.5, 0.98) if quantile in graph.leaves(steady) else (0.5,):
            quantile.set_value(np.asarray(level))
            values = np.array([[measure(deal[:size]), measure(deal[size:])] for deal in deals])
            if np.isfinite(values).all():
                yield values

    sensitive, active = np.zeros((2, len(terms)), bool)
    with _generic_values(problem.params) as move:
        move(True)
        for values in trials():
            margin = _ROUNDINGS * rounding * abs(values).max(axis=(0, 1))
            if (np.ptp(values.sum(axis=1), axis=0) > margin).any():
                return False
            sensitive |= np.ptp(values, axis=(0, 1)) > 8 * margin
            active |= values.any(axis=(0, 1))
        # Tiny weights and closed gates hide a dependence that training would bring out. Far from
        # the start a model may be badly conditioned, so only a gross difference counts there.
        move(False)
        for values in trials():
            margin = np.sqrt(rounding) * abs(values).max(axis=(0, 1))
            if (np.ptp(values.sum(axis=1), axis=0) > margin).any():
                return False
    # A term that was always zero, such as a hinge that isn't reached yet, has shown nothing.
    return bool(sensitive.any() and active.all())


def _terms(problem: Problem) -> list[Variable]:
    """The loss's additive terms that read data, apart and without their coefficients, so that a
    faint one isn't lost in another's rounding."""
    terms, pending = [], [problem.loss]
    inputs = set(problem.inputs)
    while pending:
        term = pending.pop()
        if inputs.isdisjoint(graph.leaves([term])):
            continue
        name = problem.library.operation(term.owner) if term.owner else None
        parts = term.owner.inputs if term.owner else []
        reading = [part for part in parts if not inputs.isdisjoint(graph.leaves([part]))]
        if name == "Mul" and any(getattr(part, "data", 1) == 0 for part in parts):
            continue  # turned off
        scaled = (name == "Mul" and len(reading) == 1) or (
            name == "TrueDiv" and reading == parts[:1]
        )
        if scaled or name in ("Add", "Sub", "Neg"):
            pending.extend(reading)
        else:
            terms.append(term)
    return terms


def _without_draw(library: Library, node: Any, quantile: Variable) -> Variable | None:
    """In place of random draws, which treat all rows alike, one value for every element."""
    draw = library.draw(node)
    if draw is None:
        return None
    tensor, parameters, output = library.tensor, draw.parameters, node.outputs[-1]
    if draw.distribution in ("bernoulli", "binomial"):
        value = tensor.gt(parameters[-1], 0)
    elif draw.distribution == "normal":
        value = parameters[0] + parameters[1] * (quantile - 0.5)
    elif draw.distribution == "uniform":
        value = parameters[0] + (parameters[1] - parameters[0]) * quantile
    else:
        raise _Doubt
    if draw.shape is not None and output.ndim:
        value = tensor.alloc(value, *(draw.shape[axis] for axis in range(output.ndim)))
    return library.conform(value, output)


@contextmanager
def _generic_values(params: list[Variable]) -> Iterator[Callable[[bool], None]]:
    """Gives a function that sets the parameters, for a while, to random values: near their own, or
    else positive and moderate."""
    noise = np.random.RandomState(0).uniform(0.05, 0.3, 4099)
    originals = {param: param.get_value(borrow=True) for param in params}
    copies = [np.empty(value.shape, value.dtype) for value in originals.values()]

    def move(near: bool) -> None:
        for shift, ((param, value), moved) in enumerate(zip(originals.items(), copies)):
            moved.flat[:] = np.roll(noise, 97 * shift)  # repeated as often as needed
            if near:
                moved *= max(value.max(initial=0), -value.min(initial=0)) / 4 or 0.25
                moved += value
            param.set_value(moved, borrow=True)

    try:
        yield move
    finally:
        for param, value in originals.items():
            param.set_value(value, borrow=True)
