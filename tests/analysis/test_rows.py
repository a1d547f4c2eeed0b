"""``shuffle='auto'`` deals rows when that leaves the objective alone, and only then."""

import numpy as np
import pytest
from support import PLAIN, T, build, cross_entropy, dropout, log_softmax, scan, shared, stream

from downhill import Dataset

ROWS, SIZE = 48, 8
pytestmark = pytest.mark.filterwarnings("ignore:.*is sorted")


class Model:
    """Zero weights, which hide most dependences, and rows sorted by label."""

    def __init__(self):
        self.x, self.y, self.row = T.dmatrix("x"), T.lvector("y"), T.dvector("row")
        self.w, self.per_row = shared(np.zeros((3, 2))), shared(np.zeros(SIZE))
        self.logits = T.dot(self.x, self.w)
        self.score = self.logits[:, 0]
        self.fit = ((self.score - self.y) ** 2).mean()
        self.arrays = [
            np.random.RandomState(0).randn(ROWS, 3),
            np.arange(ROWS) * 2 // ROWS,
            np.arange(float(ROWS)),
        ]

    def optimizer(self, loss, **options):
        monitors = {"spread": self.row.max() - self.row.min()}
        return build(loss, inputs=[self.x, self.y, self.row], monitors=monitors, **options)

    def deals_rows(self, loss, **options):
        dataset = Dataset(self.arrays, batch_size=SIZE, rng=0)
        training, _ = next(self.optimizer(loss, **options).iterate(dataset))
        return training["spread"] != SIZE - 1


def recurrence(m):
    states = scan(lambda x, h: T.tanh(x + h / 2), m.score, T.zeros((), "float64"))
    return ((states - m.y) ** 2).mean()


def over_columns(m):
    weight = shared(0.5)
    return scan(lambda x, h: T.tanh(x + weight * h), m.x.T, T.zeros_like(m.score))[-1] + m.score


def one_hot(labels):
    zeros = T.zeros((labels.shape[0], 2))
    return T.set_subtensor(zeros[T.arange(labels.shape[0]), labels], 1)


FREE = {
    "classifier": lambda m: cross_entropy(m.logits, m.y),
    "sum with penalties": lambda m: 0.5 * (m.fit * SIZE + (m.w**2).sum()) + abs(m.logits).mean(),
    "penalty turned off": lambda m: m.fit + 0 * abs(m.logits).mean(),
    "dropout": lambda m: cross_entropy(T.dot(dropout(m.x), m.w), m.y),
    "noise": lambda m: cross_entropy(m.logits + stream().normal(size=m.logits.shape), m.y),
    "threshold mask": lambda m: ((m.score * (stream().uniform(size=m.y.shape) > 0.5)) ** 2).mean(),
    "masked mean": lambda m: (m.y * m.score**2).sum() / T.maximum(m.y.sum(), 1),
    "weights that sum to one": lambda m: T.dot(m.row / m.row.sum(), m.score**2),
    "rows picked by a mask": lambda m: (m.score[(m.y >= 0).nonzero()] ** 2).mean(),
    "one-hot labels": lambda m: (m.logits * one_hot(m.y)).sum(),
    "flattened": lambda m: (T.dot(m.x.reshape((-1, 1, 3)).flatten(2), m.w) ** 2).flatten().mean(),
    "fixed batch size": lambda m: (T.dot(m.x.reshape((SIZE, 3, 1))[:, :, 0], m.w) ** 2).mean(),
    "loop over columns": lambda m: ((over_columns(m) - m.y) ** 2).mean(),
    "layer norm": lambda m: (T.dot(m.x - m.x.mean(axis=1, keepdims=True), m.w) ** 2).mean(),
    "largest and joined": lambda m: T.concatenate([m.logits, m.x], axis=1).max(axis=1).mean(),
    "tensordot": lambda m: (T.tensordot(m.x[:, :, None] * m.x[:, None, :], m.w, 1) ** 2).mean(),
    "lookup": lambda m: ((m.per_row[m.y] - m.x[:, 0]) ** 2).mean(),
}
BOUND = {
    "next step": lambda m: ((m.score[:-1] - m.x[1:, 0]) ** 2).mean(),
    "running sum": lambda m: ((T.cumsum(m.score) - m.y) ** 2).mean(),
    "recurrence": recurrence,
    "faint smoothing": lambda m: 2 * (m.fit + 1e-20 * ((m.score[1:] - m.score[:-1]) ** 2).sum()),
    "idle hinge": lambda m: m.fit + T.maximum(abs(m.score[1:] - m.score[:-1]) - 99, 0).sum(),
    "row of a parameter": lambda m: ((m.per_row * m.score - m.y) ** 2).mean(),
    "closed gate": lambda m: ((m.score + T.exp(shared(-80.0)) * T.cumsum(m.row)) ** 2).mean(),
    "dead units by row": lambda m: ((m.score + T.maximum(shared([-1] * SIZE), 0)) ** 2).mean(),
    "tiny weights by row": lambda m: ((m.score + shared([1e-20] * SIZE) - m.y) ** 2).mean(),
    "weights by position": lambda m: (np.arange(SIZE) * (m.score - m.y) ** 2).mean(),
    "batch statistics": lambda m: ((m.score - m.score.mean() - m.y) ** 2).mean(),
    "reversed": lambda m: ((m.score - m.y[::-1]) ** 2).mean(),
    "shifted by a join": lambda m: ((m.score - T.concatenate([m.row[:1], m.row[:-1]])) ** 2).sum(),
    "position as a number": lambda m: ((m.score - T.arange(m.y.shape[0])) ** 2).mean(),
    "pairs of rows": lambda m: (T.dot(m.logits, m.logits.T) ** 2).mean(),
    "rows in twos": lambda m: (m.score.reshape((-1, 2)).sum(axis=1) ** 2).mean(),
    "rows as columns": lambda m: (m.logits.reshape((2, -1))[0] * m.y).mean(),
    "first row": lambda m: ((m.score - m.row[0]) ** 2).mean(),
    "another row by lookup": lambda m: ((m.score[m.y] - m.row) ** 2).mean(),
    "softmax over rows": lambda m: log_softmax(m.logits.T).mean(),
    "root of the mean": lambda m: T.sqrt(m.fit + 1),
    "scaled by the batch": lambda m: ((m.score - m.row / m.row.sum()) ** 2).mean(),
    "sums by group": lambda m: (T.inc_subtensor(T.zeros(2)[m.y], m.score) ** 2).sum(),
    "worst row": lambda m: ((m.score - m.y) ** 2).max(),
    "dropout over time": lambda m: ((dropout(m.score)[:-1] - m.x[1:, 0]) ** 2).mean(),
}


@pytest.mark.parametrize("name", [*FREE, *BOUND])
def test_rows_are_dealt_only_if_the_loss_ignores_their_order(name):
    model = Model()
    assert model.deals_rows({**FREE, **BOUND}[name](model), mode=PLAIN) == (name in FREE)


@pytest.mark.parametrize("name", ["classifier", "dropout", "next step", "row of a parameter"])
def test_engines_decide_alike(engine, name):
    model = Model()
    assert model.deals_rows({**FREE, **BOUND}[name](model), **engine) == (name in FREE)


def test_state_carried_between_batches_keeps_the_windows():
    model = Model()
    carried = shared(np.zeros(SIZE))
    loss = ((model.score + carried - model.y) ** 2).mean()
    assert not model.deals_rows(loss, updates={carried: model.score}, mode=PLAIN)


def test_memory_mapped_rows_are_dealt_too(tmp_path):
    model = Model()
    np.save(tmp_path / "x.npy", model.arrays[0])
    model.arrays[0] = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert model.deals_rows(model.fit, mode=PLAIN)


def test_one_full_batch_keeps_its_order(engine):
    x, w = T.dvector("x"), shared(0.0)
    optimizer = build(((x - w) ** 2).mean(), monitors={"first": x[0]}, **engine)
    epochs = optimizer.iterate(Dataset(np.arange(20.0)), max_updates=5)
    assert {training["first"] for training, _ in epochs} == {0}


def test_rows_dealt_for_one_loss_do_not_reach_another():
    model = Model()
    dataset = Dataset(model.arrays, batch_size=SIZE, iteration_size=2, rng=0)
    free = model.optimizer(model.fit, mode=PLAIN).iterate(dataset)
    bound = model.optimizer(BOUND["next step"](model), mode=PLAIN).iterate(dataset)
    for _ in range(3):
        assert next(free)[0]["spread"] > SIZE - 1
        assert next(bound)[0]["spread"] == SIZE - 1


def test_deciding_leaves_the_parameters_as_they_were():
    model = Model()
    assert model.deals_rows(model.fit, learning_rate=0, mode=PLAIN)
    assert not model.w.get_value().any()


@pytest.mark.parametrize("running", [True, False])
def test_batch_statistics_are_dealt_if_they_feed_running_ones(running):
    m, mean = Model(), shared(np.zeros(2), "mean")
    loss = cross_entropy((m.logits - m.logits.mean(axis=0)) / (1 + m.logits.var(axis=0)), m.y)
    updates = {mean: 0.9 * mean + 0.1 * m.logits.mean(axis=0)} if running else {}
    assert m.deals_rows(loss, updates=updates, mode=PLAIN) == running


def test_time_major_rows_are_dealt_only_along_the_sequences():
    x, w = T.dmatrix("x"), shared(0.0)
    loss = (scan(lambda x, h: x + w * h, x, T.zeros_like(x[0])) ** 2).mean()
    optimizer = build(loss, monitors={"spread": x.max() - x.min()}, mode=PLAIN, max_updates=1)
    values = np.arange(40.0)[:, None] * np.ones(4)
    along_time = optimizer.minimize(Dataset(values, batch_size=4, rng=0))
    along_rows = optimizer.minimize(Dataset(values.T, batch_size=4, axis=1, rng=0))
    assert along_time[0]["spread"] == 3 < along_rows[0]["spread"]


def test_sorted_labels_in_kept_batches_get_a_warning():
    model = Model()
    with pytest.warns(UserWarning, match="input y is sorted.*shuffle='rows'"):
        model.deals_rows(BOUND["next step"](model), mode=PLAIN)


def test_the_opening_line_says_what_was_decided(capsys):
    model = Model()
    model.deals_rows(model.fit, progress="auto", mode=PLAIN)
    line = "trains unnamed0 (3, 2) on the library engine, in batches of 8 with shuffle='rows'"
    assert line in capsys.readouterr().err
