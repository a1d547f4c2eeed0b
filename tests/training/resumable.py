"""A model with every kind of state. As a script, it trains and saves until it is killed."""

import sys

import numpy as np
from support import ENGINES, T, dropout, shared

import downhill
from downhill.methods import pacing
from downhill.training.saving import checkpoint


def train(**options):
    rng = np.random.RandomState(0)
    X, Y = rng.randn(57, 3), rng.randn(57)
    x, y = T.dmatrix("x"), T.dvector("y")
    w, b, mean = shared(rng.randn(3), "w"), shared(0, "b"), shared(np.zeros(3), "mean")
    defaults = {"algo": "adam", "learning_rate": 0.05, "batch_size": 8, "shuffle": "rows"}
    result = downhill.minimize(
        ((T.dot(dropout(x, 0.8), w) + b - y) ** 2).mean(),
        [X[:37], Y[:37]],
        [X[37:], Y[37:]],
        valid_loss=((T.dot(x - mean, w) + b - y) ** 2).mean(),
        updates={mean: 0.9 * mean + 0.1 * x.mean(axis=0)},
        **{**defaults, "rng": 1, "validate_every": 3, "patience": None, **options},
        progress=False,
    )
    return outcome(result, [w, b, mean])


def outcome(result, variables):
    """All that a run gives, but its times, in a form that compares bit for bit."""
    return {
        "values": [variable.get_value().tobytes() for variable in variables],
        "monitors": tuple(result),
        "ending": (result.stop_reason, result.best_epoch, result.best_loss),
        "steps": [row["step"] for row in result.history],
        "history": [repr({**row, "seconds": None}) for row in result.history],
    }


if __name__ == "__main__":
    checkpoint.SHORTEST_GAP = checkpoint.GAP_PER_COST = -np.inf
    pacing.BURST_SECONDS = 0
    path, engine = sys.argv[1:]
    train(checkpoint=path, callbacks=[lambda run: print(run.epoch, flush=True)], **ENGINES[engine])
