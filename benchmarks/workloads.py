"""What is trained: sizes, rules, targets, and the numbers that every runner starts from."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

MOMENTUM = 0.9
BETA1, BETA2, EPSILON = 2 ** (-1 / 7), 2 ** (-1 / 69), 1e-8  # downhill's defaults


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    sizes: tuple[int, ...]  # layer widths, or the rows of two tables and their rank
    algo: str
    rate: float
    batch: int
    steps: int  # per epoch
    target: float | None = None  # wanted speed, as a multiple of the fastest peer's
    in_mean: bool = False
    activation: str = "relu"
    dropout: float = 0.0
    dtype: str = "float32"
    tenfold_of: str | None = None  # the workload whose step time this one should keep

    @property
    def by_hand_only(self) -> bool:
        """Whether the only fair peer is the same graph library, driven by hand."""
        return self.model in ("recurrent", "sparse")

    @property
    def streamed(self) -> bool:
        """Whether batches come from a callable, with gradients monitored and clipped to 1."""
        return self.model == "knowledge"


def _tenfold(work: Workload) -> Workload:
    users, items, rank = work.sizes
    return replace(
        work,
        name=f"{work.name}-10x",
        sizes=(10 * users, 10 * items, rank),
        target=None,
        in_mean=False,
        tenfold_of=work.name,
    )


_FACTOR = Workload("factor", "factor", (50_000, 20_000, 32), "sgd", 20, 256, 100, 4, True)
MAIN = [
    Workload("softmax", "mlp", (64, 10), "nag", 0.002, 32, 1000, 2.5, True),
    Workload("small-relu", "mlp", (64, 128, 10), "adam", 1e-3, 32, 500, 2, True),
    Workload("small-tanh", "mlp", (64, 128, 10), "adam", 1e-3, 32, 500, 2, True, "tanh"),
    Workload("medium-adam", "mlp", (784, 256, 10), "adam", 1e-4, 64, 100, 1.25, True),
    Workload("medium-nag", "mlp", (784, 256, 10), "nag", 0.003, 64, 100, 1.25, True),
    Workload("large", "mlp", (1024, 1024, 1024, 10), "adam", 1e-4, 256, 10, 1, True),
    _FACTOR,
    _tenfold(_FACTOR),
    Workload("knowledge", "knowledge", (20_000, 200, 48), "adagrad", 0.01, 128, 100, 2),
    Workload("rosenbrock", "rosenbrock", (100,), "nag", 1e-5, 0, 20_000, 2),
    Workload("dropout", "mlp", (256, 256, 256, 10), "adam", 3e-4, 64, 100, 1.25, dropout=0.3),
    Workload("recurrent", "recurrent", (20, 16, 64, 10), "adam", 1e-3, 32, 50, 1),
    Workload("sparse", "sparse", (20_000, 30), "adagrad", 0.05, 128, 100, 1),
]
HELD_OUT = [
    Workload("softmax-odd", "mlp", (101, 7), "nag", 0.002, 27, 1000, 2.5, True),
    Workload("small-sigmoid", "mlp", (37, 93, 11), "adam", 1e-3, 50, 500, 2, True, "sigmoid"),
    Workload("small-deep", "mlp", (50, 61, 45, 33, 29, 5), "adam", 1e-3, 19, 500, 2, True, "tanh"),
    Workload("small-softplus", "mlp", (20, 75, 75, 3), "nag", 0.003, 40, 500, 2, True, "softplus"),
    Workload("medium-odd", "mlp", (617, 301, 26), "adam", 1e-4, 100, 60, 1.25, True, "tanh"),
    Workload("medium-deep", "mlp", (300, 200, 150, 100, 17), "nag", 0.003, 48, 100, 1.25, True),
    Workload("large-odd", "mlp", (900, 1203, 777, 21), "adam", 1e-4, 200, 10, 1, True),
    Workload("factor-odd", "factor", (70_001, 9_973, 21), "sgd", 15, 199, 100, 4, True),
    Workload("knowledge-odd", "knowledge", (14_951, 237, 50), "adagrad", 0.01, 100, 100, 2),
    Workload("rosenbrock-odd", "rosenbrock", (37,), "nag", 1e-5, 0, 20_000, 2),
    Workload("dropout-odd", "mlp", (99, 130, 70, 9), "nag", 0.003, 33, 300, 1.25, dropout=0.5),
]


def _structured(name, model, sizes, batch, steps, target, dtype="float32") -> Workload:
    return Workload(name, model, sizes, "adam", 1e-3, batch, steps, target, dtype=dtype)


# Their sizes are as `structured.kinds` names them. A series is a batch of one row.
MAIN += [
    _structured("lstm-64", "lstm", (40, 32, 64), 32, 20, 1.75),
    _structured("lstm-128", "lstm", (40, 32, 128), 32, 10, 1.75),
    _structured("gru-256", "gru", (40, 64, 256), 64, 4, 2),
    _structured("kalman", "kalman", (200, 4, 2), 1, 4, 4, "float64"),
    _structured("hmm", "hmm", (500, 5), 1, 4, 4, "float64"),
    _structured("gp-100", "gaussian_process", (3,), 100, 40, 2, "float64"),
    _structured("gp-500", "gaussian_process", (3,), 500, 4, 2, "float64"),
    _structured("ode", "ode", (400,), 1, 100, 1, "float64"),
    _structured("cnn-small", "small_cnn", (28, 5, 16, 32), 64, 10, 2),
    _structured("cnn-wide", "wide_cnn", (32, 32, 64, 64, 128), 16, 2, 1.5),
    _structured("resnet", "residual_net", (32, 32, 64, 128), 16, 2, 1.5),
    _structured("transformer", "transformer", (64, 64, 4), 16, 10, 2),
]
HELD_OUT += [
    _structured("lstm-odd", "lstm", (33, 21, 100), 27, 10, 1.75),
    _structured("gru-odd", "gru", (25, 50, 301), 50, 4, 2),
    _structured("kalman-odd", "kalman", (150, 7, 3), 1, 4, 4, "float64"),
    _structured("hmm-odd", "hmm", (300, 11), 1, 4, 4, "float64"),
    _structured("gp-odd", "gaussian_process", (5,), 237, 10, 2, "float64"),
    _structured("cnn-small-odd", "small_cnn", (29, 3, 13, 21), 50, 10, 2),
    _structured("cnn-wide-odd", "wide_cnn", (22, 40, 40, 75, 90), 19, 2, 1.5),
    _structured("resnet-odd", "residual_net", (27, 37, 80), 15, 2, 1.5),
    _structured("transformer-odd", "transformer", (45, 90, 3), 13, 10, 2),
]
WORKLOADS = {work.name: work for work in MAIN + HELD_OUT}


def initial_params(work: Workload) -> list[np.ndarray]:
    rng = np.random.RandomState(0)

    def normal(scale, *shape):
        return (scale * rng.randn(*shape)).astype(work.dtype)

    def layer(fan_in, fan_out):
        return [normal(fan_in**-0.5, fan_in, fan_out), np.zeros(fan_out, work.dtype)]

    if work.model == "mlp":
        return [p for shape in zip(work.sizes, work.sizes[1:]) for p in layer(*shape)]
    if work.model == "recurrent":
        _, features, hidden, classes = work.sizes
        loop = normal(0.5 * hidden**-0.5, hidden, hidden)
        return [*layer(features, hidden), loop, *layer(hidden, classes)]
    if work.model in ("factor", "knowledge"):
        *tables, rank = work.sizes
        return [normal(rank**-0.5, rows, rank) for rows in tables]
    return [normal(0.1, work.sizes[0])]


def make_data(work: Workload) -> list:
    """One whole array for each input of the loss."""
    rng = np.random.default_rng(1)
    rows = work.batch * work.steps

    def normal(*shape):
        return rng.standard_normal(shape, dtype=work.dtype)

    def indices(limit):
        return rng.integers(limit, size=rows, dtype="int32")

    def labels(x):
        return (x @ normal(x.shape[1], work.sizes[-1])).argmax(axis=1).astype("int32")

    if work.model == "mlp":
        x = normal(rows, work.sizes[0])
        return [x, labels(x)]
    if work.model == "recurrent":
        x = normal(rows, *work.sizes[:2])
        return [x, labels(x[:, -3:].sum(axis=1))]
    if work.model == "factor":
        return [indices(work.sizes[0]), indices(work.sizes[1]), normal(rows)]
    if work.model == "knowledge":  # head, relation, tail and a wrong tail
        entities, relations, _ = work.sizes
        return [indices(entities), indices(relations), indices(entities), indices(entities)]
    if work.model == "sparse":
        from scipy.sparse import csr_matrix

        features, filled = work.sizes
        places = np.arange(rows).repeat(filled), rng.integers(features, size=rows * filled)
        x = csr_matrix((normal(rows * filled), places), shape=(rows, features))
        return [x, (x @ normal(features) > 0).astype(work.dtype)]
    return []


def make_batches(work: Workload, convert: Callable = lambda array: array) -> list[list]:
    data, size = make_data(work), work.batch
    return [[convert(a[i * size : (i + 1) * size]) for a in data] for i in range(work.steps)]


def batch_source(work: Workload) -> Callable[[], list]:
    """A callable that returns the next batch, for ever."""
    batches = itertools.cycle(make_batches(work))
    return lambda: next(batches)


def epoch_loss(work: Workload, losses) -> float:
    """What a runner reports, given the loss of each step."""
    return float(np.mean(losses) if work.batch else losses[-1])
