"""What each of two MPI ranks does for test_mpi.py. Run as ``ranks.py JOB FOLDER``."""

import contextlib
import os
import pickle
import signal
import sys
import time
import warnings

import numpy as np
from support import ENGINES, PLAIN, T, bowl, dropout, shared

import downhill
from downhill.process import mpi
from downhill.training.saving import checkpoint

QUIET = {"progress": False, "patience": None}
#: The rows of each rank's batches. Rank 1 runs out first, and both end on a short batch.
SHARDS = [np.split(np.arange(29), [8, 16, 24]), np.split(np.arange(29, 36), [5])]
JOINED = [np.concatenate([*SHARDS[0][i : i + 1], *SHARDS[1][i : i + 1]]) for i in range(4)]
SETTINGS = {
    "adam": {},
    "clipped look-ahead": {"algo": "nag", "momentum": 0.9, "max_global_norm": 0.3},
    "curvature": {"algo": "esgd", "rng": 3},
    "accumulate and average": {"accumulate": 3, "average": 0.9},
    "lazy": {"lazy": True},
    "skip": {"on_nonfinite": "skip"},
    "early stopping": {"learning_rate": 2.0, "patience": 0, "validate_every": 1},
    "diverging": {"algo": "sgd", "learning_rate": 1e30},
    "ratio": {},
    "lbfgs": {"algo": "lbfgs"},
    "lm": {"algo": "lm"},
    "newton": {"algo": "newton"},
}
CASES = [*((name, "native") for name in SETTINGS), ("adam", "library"), ("curvature", "library")]


def data(name=None):
    rng = np.random.RandomState(0)
    arrays = [rng.randn(36, 3), rng.randint(0, 9, 36).astype("int64"), rng.randn(36)]
    if name == "skip":
        arrays[2][35] = np.nan
    return arrays


def model(seed=0, noise=lambda x: x, masked=False):
    x, rows, y = T.dmatrix("x"), T.lvector("rows"), T.dvector("y")
    w, table = shared(np.random.RandomState(seed).randn(3), "w"), shared(np.zeros(9), "table")
    mean = shared(np.zeros(3), "mean")
    error = T.dot(noise(x), w) + table[rows] - y
    parts = {"updates": {mean: 0.9 * mean + 0.1 * x.mean(axis=0)}, "monitors": {"bias": error}}
    loss = (error**2 * (y > 0)).sum() / (y > 0).sum() if masked else (error**2).mean()
    return loss, parts, [w, table, mean]


def fit(name, engine, train, valid, **options):
    seed, noise = options.pop("seed", 0), options.pop("noise", lambda x: x)
    loss, parts, variables = model(seed, noise, name == "ratio")
    settings = {"algo": "adam", "learning_rate": 0.05, **QUIET, **SETTINGS[name]}
    if name in ("lbfgs", "lm", "newton"):
        del settings["learning_rate"], parts["updates"]
    opt = downhill.build(
        settings.pop("algo"), loss, comm=options.pop("comm", None), **parts, **engine
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        result = opt.minimize(train, valid, **{"max_updates": 5, **settings, **options})
    return {
        "values": np.concatenate([variable.get_value() for variable in variables]),
        "monitors": np.array([*result[0].values(), *result[1].values()]),
        "ending": (result.stop_reason, result.history[-1]["step"], result.engine),
    }


def batches(name, rows):
    return [[array[chosen] for array in data(name)] for chosen in rows]


def shard(name, rank, shuffle=False):
    rows = SHARDS[rank]
    (arrays,) = batches(name, [np.concatenate(rows)])
    return downhill.Dataset(arrays, batch_size=len(rows[0]), shuffle=shuffle, rng=rank)


def fit_shards(comm, **options):
    """Shuffled and with dropout, so that each rank has a place and draws of its own."""
    train, valid = shard(None, comm.rank, "rows"), shard(None, comm.rank)
    options = {"noise": lambda x: dropout(x, 0.8, comm.rank), "comm": comm, **options}
    return fit("adam", ENGINES["library"], train, valid, **options)


def on_rank(comm, rank, epoch, action):
    """Callbacks for one rank only."""
    return [lambda run: action(run) if run.epoch == epoch else None] if comm.rank == rank else []


def message_of(function):
    try:
        function()
    except ValueError as error:
        return str(error)


class Counting:
    def __init__(self, comm):
        self.comm, self.sizes = comm, []

    def __getattr__(self, name):
        return getattr(self.comm, name)

    def Allreduce(self, source, buffer):
        self.sizes.append(buffer.size)
        self.comm.Allreduce(source, buffer)


def survey(comm, folder):
    rank, found = comm.rank, {}
    for name, engine in CASES:
        train, valid = shard(name, rank), shard(None, rank)
        found[name, engine] = fit(name, ENGINES[engine], train, valid, comm=comm, seed=rank)
    own = batches(None, SHARDS[rank])
    found["lists"] = fit("adam", ENGINES["library"], own, own, comm=comm)
    stream = (batch for batch in own)
    found["streams"] = fit("adam", ENGINES["library"], stream, own, comm=comm)

    found["unbroken"] = fit_shards(comm)
    for steps in (3, 9, None):  # after 3 steps, rank 1 has run out and rank 0 hasn't
        found["resumed"] = fit_shards(comm, max_steps=steps, checkpoint=f"{folder}/steps.npz")
    press = on_rank(comm, 1, 2, lambda run: signal.raise_signal(signal.SIGINT))
    found["ctrl-c"] = fit_shards(comm, callbacks=press, checkpoint=f"{folder}/ctrl-c.npz")
    found["after ctrl-c"] = fit_shards(comm, checkpoint=f"{folder}/ctrl-c.npz")
    found["callback"] = fit_shards(comm, callbacks=on_rank(comm, 1, 2, lambda run: run.stop()))
    found["time"] = fit_shards(comm, max_updates=None, max_seconds=0.05)
    found["mismatch"] = message_of(lambda: fit_shards(comm, max_updates=rank))
    found["damaged"] = message_of(lambda: fit_shards(comm, checkpoint=__file__))

    w, loss = bowl([5.0] * 100)
    opt = downhill.build("sgd", (rank + 1) * loss, comm=comm, mode=PLAIN, monitor_gradients=True)
    downhill.base.trainer_of(opt).ranks.comm = counting = Counting(comm)
    for epoch, (trained, _) in enumerate(opt.iterate(learning_rate=0.1, patience=None), 1):
        found.setdefault("gradient", trained["grad(w)"])
        if (rank, epoch) == (1, 3):
            break
    found["break"] = (epoch, w.get_value()[0], sum(size > 100 for size in counting.sizes))

    w, seen = shared(np.zeros(40)), shared(np.zeros(40))
    mask = dropout(T.ones_like(w))
    loss = (w * mask + 0 * seen).sum()  # the loss reads it, so it stays with its rank
    downhill.minimize(loss, algo="sgd", updates={seen: mask}, comm=comm, max_updates=1, **QUIET)
    found["mask"] = seen.get_value()

    for name, lag in (("together", 0), ("apart", 0.3)):
        mpi.PATIENCE_SECONDS = 0.05 if lag else 60
        w, loss = bowl()
        opt = downhill.build("sgd", loss, comm=comm, mode=PLAIN, learning_rate=0.25, **QUIET)
        for _ in opt.iterate(checkpoint=f"{folder}/{name}.npz"):
            time.sleep(0 if rank else lag)
            break
    with open(f"{folder}/{rank}.pickle", "wb") as file:
        pickle.dump(found, file)


def fail(comm, folder, action):
    checkpoint.SHORTEST_GAP = checkpoint.GAP_PER_COST = -np.inf
    fit_shards(comm, checkpoint=f"{folder}/run.npz", callbacks=on_rank(comm, 1, 3, action))


def caught_error(comm, folder):
    with contextlib.suppress(ZeroDivisionError):
        fail(comm, folder, lambda run: 1 / 0)


def kill(comm, folder):
    fail(comm, folder, lambda run: os.kill(os.getpid(), signal.SIGKILL))


def error_in_the_loop(comm, folder):
    """Rank 0 waits in `evaluate` for a rank that is on its way out."""
    mpi.PATIENCE_SECONDS = 0.1
    opt = downhill.build("sgd", bowl()[1], comm=comm, mode=PLAIN)
    for _ in opt.iterate():
        print(1 / (1 - comm.rank), opt.evaluate())


def resume(comm, folder):
    epochs = []
    watch = [lambda run: epochs.append(run.epoch)]
    resumed = fit_shards(comm, checkpoint=f"{folder}/run.npz", callbacks=watch)
    assert epochs == [3, 4, 5]
    np.testing.assert_equal(resumed, fit_shards(comm))


if __name__ == "__main__":
    from mpi4py import MPI

    globals()[sys.argv[1]](MPI.COMM_WORLD, sys.argv[2])
