"""Random graphs, shapes, dtypes and layouts, against the library's own values and gradients."""

import os
import traceback

import numpy as np
import pytest
from running import TARGETS, aim_at, assert_same_as_library, in_odd_layout, loop, variable_for
from support import T, lib, log_softmax, sigmoid, softmax, softplus
from test_changing_shapes import Cube
from test_linalg import cholesky, det, inv, solve, solve_triangular
from test_loops import LIBRARY, until

GRAPHS = int(os.environ.get("DOWNHILL_TEST_GRAPHS", 60))
SIZES = [1, 2, 3, 5, 8, 10, 17, 33, 70]
UNARY = [
    *(T.tanh, T.sin, T.cos, T.arctan, T.erf, sigmoid, softplus, softmax, log_softmax, abs),
    lambda x: T.maximum(x, 0.1),
    lambda x: T.clip(x, -0.7, 0.9),
    lambda x: T.exp(-x * x),
    lambda x: T.log(1.5 + T.sin(x)),
    lambda x: T.sqrt(1 + x**2),
    lambda x: T.switch(x > 0.05, x, T.expm1(T.minimum(x, 1))),
    lambda x: (2 + T.cos(x)) ** 1.3,
    lambda x: x - x.mean(axis=0, keepdims=True),
    lambda x: x / (1 + x.var(axis=1, keepdims=True)),
    lambda x: x * x.sum() / x.size,
    lambda x: x[::-1],
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: T.tanh(a) * b,
    lambda a, b: a / (2 + T.tanh(b)),
    lambda a, b: T.switch(T.lt(a, b + 0.013) & T.gt(b, -1), a, b),
]


class RandomGraph:
    """Grows a pool of matrices, each with its shape."""

    def __init__(self, seed, sizes=SIZES, rare=""):
        """Every third move has a name that starts with `rare`, if that is given."""
        self.rng = np.random.RandomState(seed)
        self.dtypes = [["float32"], ["float64"], ["float32", "float64"]][seed % 3]
        self.inputs, self.arrays = [], []
        self.sizes, self.depth = sizes, 0
        shape = (self.pick(sizes), self.pick(sizes))
        self.pool = [(self.floats(*shape), shape)]
        for i in range(self.rng.randint(3, 6 if rare else 9)):
            self.move(rare if rare and i % 3 == 1 else "grow_")

    def move(self, prefix):
        x, (m, n) = self.pool[-1] if self.rng.rand() < 0.7 else self.pick(self.pool)
        name = self.pick([name for name in dir(self) if name.startswith(prefix)])
        self.pool.append(getattr(self, name)(x, m, n))

    def pick(self, options):
        return options[self.rng.randint(len(options))]

    def given(self, array):
        self.arrays.append(in_odd_layout(array, self.rng))
        self.inputs.append(variable_for(array))
        return self.inputs[-1]

    def floats(self, *shape):
        return self.given(np.asarray(self.rng.randn(*shape), self.pick(self.dtypes)))

    def indices(self, size, *shape):
        dtype = self.pick(["int32", "int64", "int8"] if size < 128 else ["int32", "int64"])
        return self.given(self.rng.randint(-size, size, shape).astype(dtype))

    def grow_unary(self, x, m, n):
        return self.pick(UNARY)(x), (m, n)

    def grow_binary(self, x, m, n):
        twins = [y for y, shape in self.pool if shape == (m, n) and y is not x]
        other = self.pick(twins) if twins else self.floats(m, n)
        return self.pick(BINARY)(x, other), (m, n)

    def grow_broadcast(self, x, m, n):
        other = self.pick([lambda: self.floats(n), lambda: self.floats(m)[:, None], self.floats])
        return self.pick(BINARY)(x, other()), (m, n)

    def grow_product(self, x, m, n):
        k = self.pick(self.sizes)
        w = self.floats(n, k) if self.rng.rand() < 0.5 else self.floats(k, n).T
        return T.dot(x, w) / n**0.5, (m, k)

    def grow_gram(self, x, m, n):
        return T.dot(x.T, T.tanh(x)) / m, (n, n)

    def grow_vector_products(self, x, m, n):
        return T.outer(T.dot(x, self.floats(n)), T.dot(self.floats(m), x)) / (m + n), (m, n)

    def grow_transpose(self, x, m, n):
        return x.T, (n, m)

    def grow_reshape(self, x, m, n):
        return x.reshape((n, -1)), (n, m)

    def grow_third_axis(self, x, m, n):
        k, axis = self.pick(SIZES[:5]), self.rng.randint(3)
        cube = T.sin(x[:, :, None] * self.floats(k) + self.floats(m, n, k))
        shape = tuple(size for i, size in enumerate((m, n, k)) if i != axis)
        return self.pick([T.sum, T.max, T.min, T.mean, T.prod])(cube, axis=axis), shape

    def grow_join(self, x, m, n):
        k = self.pick(self.sizes)
        return T.concatenate([x, self.floats(m, k), -x], axis=1), (m, 2 * n + k)

    def grow_slice(self, x, m, n):
        rows, columns = (
            slice(m // 3, None, self.pick([1, 2])),
            slice(None, None, self.pick([1, -2])),
        )
        return x[rows, columns], (len(range(m)[rows]), len(range(n)[columns]))

    def grow_rows(self, x, m, n):
        k = self.pick(self.sizes)
        return x[self.indices(m, k)], (k, n)

    def grow_columns(self, x, m, n):
        k = self.pick(self.sizes)
        return x[:, self.indices(n, k)], (m, k)

    def grow_table(self, x, m, n):
        table = self.floats(500, n)
        return x * table[self.indices(500, m)] + table[self.indices(3, m)], (m, n)

    def grow_elements(self, x, m, n):
        return x[self.indices(m, 3, 5), self.indices(n, 3, 5)], (3, 5)

    def grow_labels(self, x, m, n):
        return T.tanh(x) - x[T.arange(m), self.indices(n, m)][:, None], (m, n)

    def grow_increment(self, x, m, n):
        return T.inc_subtensor(x[self.indices(m, 4)], T.cast(self.floats(4, n), x.dtype)), (m, n)

    def grow_set(self, x, m, n):
        return T.set_subtensor(x[:, -1], T.cast(self.floats(m), x.dtype)), (m, n)

    def positive_definite(self, x, m, n):
        x = T.tanh(x)
        return T.dot(x, x.T) / n + T.eye(m, dtype=x.dtype)

    def rare_factor(self, x, m, n):
        lower = self.pick([True, False])
        factor = cholesky(self.positive_definite(x, m, n), lower=lower)
        return solve_triangular(factor, x, lower=lower) + T.log(factor.diagonal()).sum(), (m, n)

    def rare_solve(self, x, m, n):
        a = (self.positive_definite(x, m, n) + T.tanh(self.floats(m, m)) / (2 * m))[::-1]
        return self.pick([solve(a, x), T.dot(inv(a), x), x * T.tanh(det(a) / 2**m)]), (m, n)

    def rare_call(self, x, m, n):
        cubes = Cube()(T.cast(T.tanh(x), "float64").flatten())
        return T.cast(cubes.reshape((m, n)), x.dtype), (m, n)

    def rare_accumulation(self, x, m, n):
        axis = self.rng.randint(2)
        return self.pick([T.cumsum(x, axis) / 4, T.cumprod(1 + T.sin(x) / 9, axis)]), (m, n)

    def rare_branch(self, x, m, n):
        return LIBRARY.ifelse(x.sum() > self.floats(), T.sin(x), x * T.tanh(x)), (m, n)

    def loop_over_rows(self, x, m, n):
        return self.looped(x, m, 1, n, lambda row: row[None, :] + T.zeros((1, n), row.dtype)), (
            m,
            n,
        )

    def loop_over_matrices(self, x, m, n):
        length = self.pick([1, 2, 5])
        frames = self.floats(length, m, n) + x
        return self.looped(frames, length, m, n, lambda frame: frame), (m, n)

    def looped(self, sequence, length, m, n, as_matrix):
        """A loop of random moves, with a state of shape (m, n) for each of a few taps."""
        dtype, taps = sequence.dtype, self.pick([[-1], [-1], [-2, -1], [-3]])
        options = self.pick([{}, {}, {"go_backwards": True}, {"truncate_gradient": 2}, {"end": 1}])
        if length < 3 or options.keys() - {"go_backwards"}:
            taps = [-1]  # the libraries' gradients need as many steps as the deepest tap
        ends = options.pop("end", None) and sequence.ndim == 3
        outside, self.depth = self.pool, self.depth + 1

        def step(row, i, *states):
            *states, total = states
            row = as_matrix(row)
            self.pool = [(x, (m, n)) for x in (row, *states, T.tanh(row + sum(states)))]
            for _ in range(self.rng.randint(4)):
                self.move(self.pick(["grow_"] * 5 + ["rare_"] * 2 + ["loop_"] * (self.depth < 2)))
            last, (rows, columns) = self.pool[-1]
            if (rows, columns) != (m, n):
                last = T.dot(T.dot(self.floats(m, rows), last), self.floats(columns, n))
                last = last / (rows * columns) ** 0.5
            new = T.cast(T.sin(last + states[0] / 2), dtype)
            outputs = [
                LIBRARY.conform(new, states[0]),
                total + T.cast(new.mean(), dtype),
                new * row,
            ]
            return (outputs, until(i + total * 1e-3 > 1.5)) if ends else outputs

        start = T.cast(self.floats(-taps[0], m, n), dtype)
        start = start[0] if taps == [-1] else {"initial": start, "taps": taps}
        sequences, starts = [sequence, T.arange(length)], [start, T.zeros((), dtype), None]
        states, totals, products = loop(step, sequences, starts, **options)
        self.pool, self.depth = outside, self.depth - 1
        if sequence.ndim == 2:
            return self.pick([states, products, states * totals[-1]])[:, 0]
        return self.pick([states[-1], states.mean(0), products.sum(0) / 2, states[0] + totals[-1]])


def check(made, **options):
    last = made.pool[-1][0]
    loss = sum(T.sin(x + i).mean() for i, (x, _) in enumerate(made.pool[-2:])) * 10
    floats = [x for x in made.inputs if "float" in x.dtype]
    gradients = lib.grad(loss, floats, disconnected_inputs="ignore")
    assert_same_as_library(made.inputs, [loss, last, *gradients], made.arrays, **options)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_values_and_gradients(seed, monkeypatch):
    aim_at(monkeypatch, TARGETS[seed % 4])
    check(RandomGraph(seed))


@pytest.mark.parametrize("kind", ["rare_", "loop_"])
@pytest.mark.parametrize("seed", range(GRAPHS // 6))
def test_with_loops_calls_and_linear_algebra(seed, kind, monkeypatch):
    aim_at(monkeypatch, TARGETS[seed % 4])
    made = RandomGraph(seed, SIZES[:4] if seed % 2 else SIZES[:-1], kind)
    try:
        check(made, calls=None)
    except ValueError as error:
        callers = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if "natively" in callers or "negative dimensions" not in str(error):
            raise
        pytest.skip("the library fails on its own gradient of some nested loops")
