"""What every rule shares: groups, bounds, constraints, accumulation, averaging, lazy rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import PLAIN, T, bowl, build, function, path, regression, shared, train

import downhill
from downhill import Dataset
from downhill.util import shared_like


class Summing(downhill.Optimizer):
    """A user's rule: it steps by the sum of the gradients so far, times its own option."""

    def _prepare(self, gain=1.0, **kwargs):
        self.gain = gain
        super()._prepare(**kwargs)

    def _get_updates_for(self, param, grad):
        total = shared_like(param, "total")
        yield total, total + grad
        yield param, self.learning_rate * self.gain * (total + grad)


def slopes():
    """Three parameters at 1, whose gradients are always 1."""
    params = [shared(1.0, name) for name in ("w", "b1", "b2")]
    return params, sum(params)


def values(params):
    return [float(param.get_value()) for param in params]


def test_groups_have_their_own_options(engine):
    params, loss = slopes()
    groups = [
        {"params": "b1*", "weight_decay": 0, "learning_rate": 0.25},
        {"params": [params[2]], "weight_decay": 0, "momentum": 0.5},
    ]
    train(loss, groups=groups, learning_rate=0.1, weight_decay=1, max_updates=2, **engine)
    assert_allclose(values(params), [0.8 * 0.9 - 0.1, 0.5, 0.75])


def test_groups_take_a_rules_own_options(engine):
    params, loss = slopes()
    groups = [{"params": "b?", "gain": 2}]
    train(loss, algo="summing", groups=groups, learning_rate=0.1, max_updates=2, **engine)
    assert_allclose(values(params), [0.7, 0.4, 0.4])


def test_a_frozen_parameter_neither_moves_nor_counts_in_the_global_norm(engine):
    params, loss = slopes()
    options = {"learning_rate": 1, "weight_decay": 0.5, "max_global_norm": 0.1, "max_updates": 1}
    train(loss, groups=[{"params": "b*", "frozen": True}], **options, **engine)
    assert_allclose(values(params), [0.4, 1, 1])


@pytest.mark.parametrize("limit, factor", [(1, 0.2), (10, 1)])
def test_the_global_norm_clips_all_gradients_alike(engine, limit, factor):
    a, b = shared(0.0), shared(0.0, dtype="float32")
    train(3 * a + 4 * b, max_global_norm=limit, learning_rate=1, max_updates=1, **engine)
    assert_allclose(values([a, b]), [-3 * factor, -4 * factor], rtol=1e-6)


def test_bounds_hold_at_every_step_and_at_the_look_ahead_point(engine):
    w = shared([1.0, 1.0, 1.0], "w")
    loss = T.sqrt(w[0]) - w[1] - w[2]  # NaN below zero
    bounds = {w: (0.01, [9, 2, 9]), "*": (None, 3)}
    optimizer = build(loss, "nag", bounds=bounds, learning_rate=0.3, momentum=0.9, **engine)
    found = path(optimizer, w, max_updates=8)
    assert (found >= 0.01).all() and (found <= [3, 2, 3]).all()
    assert found[-1].tolist() == [0.01, 2, 3]


def test_a_start_out_of_bounds_is_never_the_best(engine):
    w, loss = bowl([0.0])
    assert train(loss, bounds={w: (1, 2)}, **engine)[1]["loss"] == w.get_value() == 1


def unit(w):
    return w / T.sqrt((w * w).sum())


@pytest.mark.parametrize("average", [None, 0.9])
def test_a_constraint_finds_the_top_eigenvector(engine, average):
    matrix, w = np.array([[2.0, 1], [1, 3]]), shared([1.0, 0])
    options = {"learning_rate": 0.3, "average": average, "max_updates": 100, **engine}
    train(-T.dot(w, T.dot(matrix, w)), constraints={w: unit}, **options)
    assert_allclose(w.get_value(), abs(np.linalg.eigh(matrix)[1][:, 1]), atol=1e-3)
    assert np.linalg.norm(w.get_value()) == pytest.approx(1, abs=1e-12)


def test_every_constraint_that_matches_applies():
    w = shared([-3.0, 3.0, 4.0], "w")
    constraints = {"*": lambda value: T.maximum(value, 0), w: unit}
    train(w.sum(), constraints=constraints, learning_rate=0, max_updates=1, mode=PLAIN)
    assert_allclose(w.get_value(), [0, 0.6, 0.8])


@pytest.mark.parametrize("algo", ["nag", "adam", "summing"])
def test_accumulated_batches_make_one_large_batch(engine, algo):
    options = {"learning_rate": 0.05, "momentum": 0.5, "max_global_norm": 4, "weight_decay": 0.1}
    options.update(algo=algo, max_updates=5, average=0.5, shuffle=False)
    w, loss, data = regression()
    result = train(loss, data, batch_size=32, accumulate=4, **options, **engine)  # the last has 4
    whole, loss, data = regression()
    train(loss, data, batch_size=100, mode=PLAIN, **options)
    assert_allclose(w.get_value(), whole.get_value())
    assert result.history[-1]["step"] == 5


def test_accumulation_spans_epochs_and_schedules_count_updates(engine):
    w = shared(0.0)
    optimizer = build(-w, accumulate=2, learning_rate=lambda step: 10.0**step, **engine)
    assert_allclose(path(optimizer, w, max_updates=6), [0, 1, 1, 11, 11, 111])


def running_average(points, decay):
    weights = decay ** np.arange(len(points))[::-1]
    return weights @ points / weights.sum()


def test_the_average_is_validated_and_left_while_training_goes_on_from_the_last(engine):
    w = shared(0.0)
    optimizer = build(-w, average=0.8, learning_rate=1, validate_every=2, **engine)
    assert path(optimizer, w, max_updates=3).tolist() == [1, 2, 3]
    assert w.get_value() == pytest.approx(running_average(np.arange(1, 4), 0.8))
    _, valid = optimizer.minimize(max_updates=2)
    expected = running_average(np.arange(1, 6), 0.8)
    assert [w.get_value(), -valid["loss"]] == pytest.approx([expected] * 2)


def test_the_average_forgets_parameters_that_were_replaced_between_runs():
    w = shared(0.0)
    optimizer = build(-w, average=0.8, learning_rate=1, mode=PLAIN)
    optimizer.minimize(max_updates=3)
    w.set_value(np.array(100.0))
    optimizer.minimize(max_updates=1)
    assert 100 < w.get_value() <= 101


TABLE = np.random.RandomState(0).randn(6, 2)
LOOKUPS = [np.array(rows) for rows in ([0, 1, 1], [2, 0, 0], [1, 3, 3], [2, 2, 0])]


def embedding(engine, algo, **options):
    rows, table = T.lvector("rows"), shared(TABLE)
    optimizer = build((table[rows] ** 2).sum(), algo, learning_rate=0.1, **options, **engine)
    optimizer.minimize([[batch] for batch in LOOKUPS], max_updates=2, restore_best=False)
    return table.get_value()


def test_lazy_adam_is_torchs_sparse_adam(engine):
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1, (0.9, 0.99), 1e-3)
    for rows in LOOKUPS * 2:
        optimizer.zero_grad()
        (table(torch.tensor(rows)) ** 2).sum().backward()
        optimizer.step()
    found = embedding(engine, "adam", lazy=True, beta1=0.9, beta2=0.99, epsilon=1e-3)
    assert_allclose(found, table.weight.detach().numpy(), rtol=1e-9)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lazy_rows_and_their_state_wait_for_their_next_use(engine, accumulate):
    table, total, velocity = TABLE.copy(), np.zeros_like(TABLE), np.zeros_like(TABLE)
    for lookups in np.reshape(LOOKUPS * 2, (-1, 3 * accumulate)):
        rows, counts = np.unique(lookups, return_counts=True)
        total[rows] += 2 * counts[:, None] * table[rows] / accumulate
        velocity[rows] = 0.5 * velocity[rows] - 0.1 * total[rows]
        table[rows] += velocity[rows] - 0.1 * 0.2 * table[rows]
    options = {"momentum": 0.5, "weight_decay": 0.2, "accumulate": accumulate}
    assert_allclose(embedding(engine, "summing", lazy=True, **options), table)


def test_a_table_that_is_also_used_whole_is_not_lazy(engine):
    rows, table = T.lvector("rows"), shared(np.ones(3))
    loss = table[rows].sum() + table.sum()
    train(loss, [[0]], lazy=True, learning_rate=1, max_updates=1, **engine)
    assert table.get_value().tolist() == [-1, 0, 0]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "average": 0.5, "algo": "summing"}])
@pytest.mark.parametrize("poison", [np.nan, 0], ids=["loss", "gradient"])
def test_a_skipped_step_leaves_no_trace(engine, options, poison):
    def run(batches, **more):
        x, w, seen = T.dvector("x"), shared(1.0), shared(0.0)
        settings = {"algo": "adam", "learning_rate": 0.01, "momentum": 0.5, **options, **more}
        optimizer = build(T.sqrt(w * x).mean(), updates={seen: seen + 1}, **settings)
        training, _ = optimizer.minimize(batches, good, max_updates=2)
        return w.get_value(), seen.get_value(), training["loss"]

    good = [[np.array([1.0])], [np.array([4.0])]]
    spoilt = [good[0], [np.array([poison], float)], good[1]]
    assert_allclose(run(spoilt, on_nonfinite="skip", **engine), run(good, mode=PLAIN))


def test_the_stages_combine_in_their_documented_order(engine):
    w, loss, (X, y) = regression(40)
    options = {"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.3, "max_global_norm": 3}
    options.update(bounds={w: (-1, None)}, accumulate=2, average=0.7, max_gradient_elem=2.5)
    dataset = Dataset([X, y], batch_size=10, shuffle=False)
    train(loss, dataset, algo="nag", max_updates=4, **options, **engine)
    p, v, points = np.zeros(3), 0, []
    for rows in [slice(0, 20), slice(20, 40)] * 4:
        ahead = np.maximum(p + 0.5 * v, -1)
        g = np.clip(2 * X[rows].T @ (X[rows] @ ahead - y[rows]) / 20, -2.5, 2.5)
        v = 0.5 * v - 0.1 * g * min(1, 3 / np.linalg.norm(g))
        p = np.maximum(p + v - 0.1 * 0.3 * p, -1)
        points.append(p)
    assert_allclose(w.get_value(), running_average(points, 0.7))


def test_get_updates_includes_the_stages():
    w = shared(0.0)
    updates = build(-w, bounds={w: (0, 2.5)}).get_updates(learning_rate=1, accumulate=2)
    step = function([], [], updates)
    assert_array_equal([(step(), w.get_value())[1] for _ in range(6)], [0, 1, 1, 2, 2, 2.5])


def test_a_run_after_a_divergence_starts_from_the_best_average(engine):
    w, loss, data = regression()
    optimizer, dataset = build(loss, average=0.9, **engine), Dataset(data, rng=0)
    with pytest.warns(RuntimeWarning, match="stopped being finite"):
        optimizer.minimize(dataset, learning_rate=50)
    assert optimizer.minimize(dataset, learning_rate=0.1, max_updates=30).stop_reason != "diverged"
    assert_allclose(w.get_value(), [1, -2, 3], atol=1e-3)


def test_a_group_overrides_an_option_under_its_other_spelling():
    w, v = shared(5.0, "w"), shared(5.0, "v")
    groups = [{"params": "v", "rms_regularizer": 10}]
    options = {"algo": "adam", "learning_rate": 0.1, "epsilon": 0, "max_updates": 1}
    train(w * w + v * v, groups=groups, mode=PLAIN, **options)
    assert_allclose([w.get_value(), v.get_value()], [4.9, 4.95])
