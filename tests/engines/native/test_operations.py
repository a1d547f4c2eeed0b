"""Each operation against the library, at ordinary and at extreme values."""

import math

import numpy as np
import pytest
from running import (
    TARGETS,
    aim_at,
    assert_same_as_library,
    compare,
    in_odd_layout,
    natively,
    variable_for,
)
from support import THEANO, T, lib, log_softmax, sigmoid, softmax, softplus

from downhill import graph

EXTREMES = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-20, 30, -30, 80, -80, 1e4, -1e4]
EXTREMES += [np.inf, -np.inf, np.nan]
FLOATS = ["float32", "float64"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_float(dtype):
    names = "exp expm1 exp2 log log1p log2 log10 sqrt sqr tanh sinh cosh sin cos tan arcsin arccos"
    names += " arctan arcsinh arccosh arctanh erf erfc floor ceil trunc isnan isinf deg2rad"
    functions = [getattr(T, name) for name in names.split()]
    functions += [
        abs,
        sigmoid,
        softplus,
        T.sgn if THEANO else T.sign,
        lambda x: -x,
        lambda x: 1 / x,
    ]
    functions += [lambda x, n=n: x**n for n in (0, 1, 2, 3, 7, -1, -2)]
    functions += [lambda x, m=m: T.round(x, m) for m in ("half_to_even", "half_away_from_zero")]
    compare(lambda x: [f(x) for f in functions], np.array(EXTREMES, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_floats(dtype):
    a, b = (grid.astype(dtype) for grid in np.meshgrid(EXTREMES, EXTREMES))
    functions = [T.add, T.sub, T.mul, T.maximum, T.minimum, T.arctan2, T.pow]
    functions += [T.lt, T.le, T.gt, T.ge, T.eq, T.neq, lambda x, y: x / y]
    compare(lambda x, y: [*(f(x, y) for f in functions), T.switch(x, x, y)], a, b)
    a, b = np.array([[7.5, -7.5, 7.5, -7.5, 6, 1], [2, 2, -2, -2, 3, 0.25]], dtype)
    compare(lambda x, y: [x // y, x % y], a, b)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_integers(dtype):
    rng = np.random.RandomState(0)
    a, b = rng.randint(0 if "u" in dtype else -11, 12, (2, 7, 19)).astype(dtype)
    b[b == 0] = 5

    def build(x, y):
        arithmetic = [x + y, x - y, x * y, x // y, x % y, x**2, abs(x), T.maximum(x, y)]
        logic = [x & y, x | y, x ^ y, ~x, ~(x < y), (x < y) | T.eq(x, 3), T.cast(x, "float64") / y]
        return [*arithmetic, *logic, x.sum(0), x.max(1), T.dot(x, y.T), (x > 9).any(1), x.all(0)]

    compare(build, a, b)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_choosing_by_a_sign_that_the_compiler_can_foresee(dtype):
    def build(x, table):
        small = [T.cast(x > 0, dtype), x & 1]
        choices = [T.switch(test, 150, y) for y in small for test in (y < 0, y >= 0, y <= -1)]
        return [*choices, *(table[y] for y in small), *(T.maximum(y, 0) for y in small)]

    compare(build, np.arange(-9, 10, dtype=dtype), np.array([3.0, 5.0, 7.0]))


def test_a_constant_nan_of_either_sign_wins():
    compare(lambda x: [T.maximum(x, np.copysign(np.nan, s)) for s in (1, -1)], np.ones(9))


def test_empty_arrays():
    def build(x, empty, i):
        picks = [x[i], empty[i], empty[T.arange(i.shape[0]), i], empty.prod(0)]
        gradients = lib.grad(sum(T.sin(pick).sum() for pick in picks), [x, empty])
        return [*picks, *gradients, (empty > 0).any(), (empty > 0).all(0)]

    compare(build, np.ones((4, 3)), np.ones((0, 3)), np.zeros(0, "int64"))


def test_diagonals_repeats_and_differences():
    def build(square, cube):
        v = square[0]
        parts = [T.diag(square), T.diag(v, -2), T.diagonal(square, 1), square.norm(2, axis=1)]
        parts += [T.extra_ops.diff(v, 2)]
        gradient = lib.grad(sum(T.sin(part).sum() for part in parts), square)
        return [*parts, gradient, T.diagonal(cube, -1, 2, 0), T.repeat(v, [1, 0, 3, 2])]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(4, 4), rng.randn(3, 2, 5))


@pytest.mark.skipif(THEANO, reason="only PyTensor has these")
def test_an_einsum_of_three_and_a_norm():
    def build(a, b, c):
        loss = T.sin(T.einsum("bij,ij,j->b", a, b, c)).sum()
        return [loss, *lib.grad(loss, [a, b, c]), T.linalg.norm(b, axis=1)]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(3, 4, 5), rng.randn(4, 5), rng.randn(5))


@pytest.mark.skipif(not THEANO, reason="only Theano has these")
def test_the_fused_operations_of_theano():
    from theano.tensor.nnet.bn import batch_normalization
    from theano.tensor.xlogx import xlogx, xlogy0

    def build(x, b, labels):
        h = batch_normalization(x, b, 2 * b, x.mean(0), x.std(0))
        results = T.nnet.crossentropy_softmax_argmax_1hot_with_bias(h, b, labels)
        loss = T.sin(results[0]).sum() + xlogx(abs(b)).sum() + xlogy0(h, abs(x)).sum()
        return [loss, *results, *lib.grad(loss, [x, b]), xlogx(T.maximum(x, 0))]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(5, 3), rng.randn(3), np.array([0, 2, 2, 1, 0]))


def test_integer_division_by_zero_is_an_error():
    x = T.lvector()
    with pytest.raises(ZeroDivisionError):
        natively([x], [7 // x], [np.array([1, 0])])


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_keep_nan_and_infinity(dtype):
    x = np.random.RandomState(0).randn(6, 37).astype(dtype)
    x[1, 36], x[2, 0], x[3, 5], x[4, 7:9] = np.nan, np.inf, -np.inf, 9

    def build(x):
        reductions = [T.sum, T.max, T.min, T.argmax, T.argmin]
        along = [f(x, axis=axis) for f in reductions for axis in (0, 1, None)]
        return [*along, softmax(x[[0, 1, 3, 4]]), log_softmax(1e4 * x[[0, 3]])]

    compare(build, x)


def test_long_float32_sums_do_not_drift():
    x = T.fmatrix()
    values = np.full((1_000_003, 3), 0.1, "float32")
    total, columns = natively([x], [x.sum(), x.sum(0)], [values])
    np.testing.assert_allclose([total / 3, *columns], values[:, 0].sum(dtype="float64"), rtol=2e-7)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"])
def test_accuracy_of_vector_functions(name, dtype):
    rng = np.random.RandomState(0)
    largest = np.log(np.finfo(dtype).max)
    values = np.r_[rng.randn(20000) * 2, np.exp(rng.uniform(-0.95, 0.95, 5000) * largest)]
    values = np.r_[values, rng.uniform(-0.97, 0.9999, 5000) * largest].astype(dtype)
    values = values[values > {"log": 0, "log1p": -1}.get(name, -np.inf)]
    values = values[values < largest] if "exp" in name else values
    x = variable_for(values)
    (found,) = natively([x], [getattr(T, name)(x)], [values])
    exact = np.array([getattr(math, name)(value) for value in values.tolist()])
    errors = abs(found - exact) / np.spacing(abs(exact).astype(dtype))
    assert errors[abs(exact) > np.finfo(dtype).tiny].max() <= 4 + ("erf" in name)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("target", ["host", "generic"])
def test_accuracy_of_sines_softplus_and_powers(dtype, target, monkeypatch):
    aim_at(monkeypatch, target)
    rng = np.random.RandomState(0)
    zeros = np.pi / 2 * np.r_[1:3000, rng.randint(0, 800_000, 20000)]
    angles = np.r_[3 * rng.randn(9000), zeros, -(10 ** rng.uniform(-30, 30, 999))].astype(dtype)
    a, b = rng.uniform(-80, 80, (2, len(angles))).astype(dtype)
    arrays = [angles, a, abs(a), b / 5]
    x, y, base, exponent = inputs = list(map(variable_for, arrays))
    outputs = [T.sin(x), T.cos(x), softplus(y), base**exponent]
    found = natively(inputs, outputs, arrays)
    x, y, base, exponent = (array.astype(float) for array in arrays)
    for ours, exact in zip(found, [np.sin(x), np.cos(x), np.logaddexp(0, y), base**exponent]):
        normal = (abs(exact) > 1e-37) & (abs(exact) < 1e38)
        errors = abs(ours - exact)[normal] / np.spacing(abs(exact[normal]).astype(dtype))
        assert errors.max() <= 4


@pytest.mark.parametrize("shape", [(40000,), (100_003,), (301, 130), (3, 20011)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_of_a_large_array_to_a_scalar(shape, dtype):
    def build(x):
        y = T.tanh(x + x[..., :1].sum())
        return [y, y.sum(), (y * x).max(), x.argmin(), (x > 3).sum(), (x < 9).all()]

    compare(build, np.random.RandomState(0).randn(*shape).astype(dtype))


@pytest.mark.parametrize("seed", range(32))
def test_products_of_any_size_and_layout(seed, monkeypatch):
    aim_at(monkeypatch, TARGETS[seed // 2 % 4])
    rng = np.random.RandomState(seed)
    m, k, n = rng.choice([2, 7, 24, 61, 130, 256, 259, 512, 515, 790], 3)
    dtype = FLOATS[seed % 2]
    a, b = (in_odd_layout(rng.randn(*shape).astype(dtype), rng) for shape in ((m, k), (k, n)))
    x, y = variable_for(a), variable_for(b)
    products = natively([x, y], [T.dot(x, y), T.dot(y.T, x.T)], [a, b])
    for found in (products[0], products[1].T):
        np.testing.assert_allclose(found, a.astype(float) @ b, atol=2e3 * np.finfo(dtype).eps)


def test_stacked_products():
    rng = np.random.RandomState(0)
    product = T.batched_dot if THEANO else T.matmul

    def build(a, b, c):
        loss = T.sin(product(a, b)).sum() + T.sin(T.dot(a, c)).sum()
        return [loss, *lib.grad(loss, [a, b, c])]

    compare(build, rng.randn(5, 9, 30), rng.randn(5, 30, 11), rng.randn(30, 4))


def test_index_forms():
    rng = np.random.RandomState(0)

    def build(x, i, j):
        picks = [x[i, :, j], x[:, i, j], x[i[:, None], j], x[1, i], x[i[0]], x[-1, 1:3, j[1]]]
        picks += [x[i, 1:], x[:, ::-2, i], x[[0, 2, 2]], x[2:1]]
        return [*picks, lib.grad(sum(T.sin(pick).sum() for pick in picks), x)]

    compare(build, rng.randn(3, 4, 5), np.array([2, -1, 0, 2]), np.array([1, 1, -3, 0]))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_lookup_among_equal_rows(rows):
    def build(x, i):
        return [x[i] * 2, T.alloc(x[0], rows, 4)[i] * x]

    compare(build, np.arange(4.0 * rows).reshape(rows, 4), np.arange(rows))
    compare(lambda x, i: [x[i] * 2], np.arange(4.0)[None], np.zeros(9, "int64"))


@pytest.mark.parametrize("index", [4, -5, 2**31, -(2**62), 2**63 - 1])
def test_an_index_out_of_range_raises(index):
    x, i = T.dmatrix(), T.lvector()
    arrays = [np.ones((4, 4)), np.array([0, index, 1, 1])]
    for picked in (x[i], x[:, i], x[T.arange(4), i], T.inc_subtensor(x[i], 1)):
        with pytest.raises(IndexError, match="size 4"):
            natively([x, i], [picked.sum()], arrays)


def test_a_masked_nan_stays_out_of_the_gradient():
    w, y = T.dvector(), T.dvector()
    loss = T.switch(T.isnan(y), 0, (w - y) ** 2).sum()
    (found,) = natively([w, y], [lib.grad(loss, w)], [np.ones(2), np.array([np.nan, 3])])
    np.testing.assert_array_equal(found, [0, -4])


def test_unstable_spellings_are_stabilized():
    x = T.fvector()
    losses = [T.log(1 + T.exp(x)).sum(), -T.log(sigmoid(-x)).sum(), -T.log(1 - sigmoid(x)).sum()]
    outputs = [*losses, *(lib.grad(loss, x) for loss in losses), T.log(T.exp(x).sum())]
    found = natively([x], outputs, [np.float32([200, -200])])
    np.testing.assert_allclose(np.hstack(found), [200] * 3 + [1, 0] * 3 + [200], atol=1e-6)


def test_undeclared_broadcasting_is_refused():
    a, b = T.dmatrix(), T.dmatrix()
    with pytest.raises(ValueError, match="don't match"):
        natively([a, b], [a + b], [np.ones((1, 3)), np.ones((2, 3))])


def test_writes_over_a_join_keep_their_order():
    def build(a, b):
        joined = T.concatenate([T.tanh(a), T.exp(b).sum(0)])
        return [T.set_subtensor(joined[2:7], T.sin(a)), lib.grad((a[1:] * a[:-1] ** 2).sum(), a)]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(5), rng.randn(3, 4))


@pytest.mark.skipif(not THEANO, reason="only Theano has these operations")
def test_batch_normalization():
    def build(x, scale, shift):
        y, mean, _ = T.nnet.bn.batch_normalization_train(x, scale[None, :], shift[None, :])
        return [mean, *lib.grad(T.sin(y).sum(), [x, scale])]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(9, 4), rng.randn(4), rng.randn(4))


def test_a_term_with_a_zero_coefficient_is_dropped():
    x, y = T.dvector(), T.dvector()
    arrays = [np.ones(2), np.array([np.nan, 1])]
    assert natively([x, y], [x.sum() + 0 * (y**2).sum()], arrays) == [2]


def test_only_graphs_that_may_need_stabilizing_are_rewritten(monkeypatch):
    x = T.dmatrix()
    library, rewritten = graph.library_of(x), []
    simplify = library.simplify
    monkeypatch.setattr(type(library), "simplify", lambda _, y: rewritten.append(y) or simplify(y))
    plain = (T.tanh(x.dot(x.T)) ** 2).mean()
    assert_same_as_library([x], [plain, lib.grad(plain, x)], [np.arange(6.0).reshape(2, 3) / 9])
    assert not rewritten
    delicate = [T.exp(x), x**0.5, 1 / x, T.switch(x > 0, x, 0), T.cast(x, "int8") * 9 * x]
    delicate += [(x.dot(x.T) + 1)[:1], T.zeros_like(x).dot(x.T)]
    for output in delicate:
        assert_same_as_library([x], [output], [np.ones((2, 3))])
    assert len(rewritten) == len(delicate)


@pytest.mark.parametrize("shape", [(1003, 77), (9, 5001), (3, 301, 130)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_down_the_columns_of_a_large_array(shape, dtype):
    def build(x, r):
        y = T.tanh(x)
        return [T.dot(r, x), y, y.sum(-2), y.max(-2), x.argmax(-2), (x > 3).any(-2)]

    rng = np.random.RandomState(0)
    compare(build, rng.randn(*shape).astype(dtype), rng.randn(shape[-2]).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    powers = np.arange(11)
    tens, twos = (np.array(base**powers, dtype) for base in (10.0, 0.125))
    a, b = variable_for(tens), variable_for(twos)
    found = natively([a, b], [T.log10(a), T.log2(b)], [tens, twos])
    np.testing.assert_array_equal(found, [powers, -3 * powers])


def test_the_types_that_a_reduction_names():
    def build(x):
        return [
            x.sum(dtype="int64", acc_dtype="float64"),
            (x * 1e9).sum(dtype="float32"),
            x // np.inf,
        ]

    compare(build, np.array([0.6, 0.6, 0.6, -1, 1]))


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (0, 2, 3, 1), (1, 3, 0, 2), (3, 2, 1, 0)])
def test_a_reshape_that_keeps_the_last_two_axes_of_a_view(order):
    array = np.random.RandomState(0).randn(2, 3, 4, 5)
    *_, rows, columns = array.transpose(order).shape

    def build(x):
        stack = T.tanh(x).transpose(order).reshape((-1, rows, columns))
        return [stack, stack.sum(axis=0)]

    compare(build, array)
