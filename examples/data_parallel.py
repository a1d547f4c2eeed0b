"""Data-parallel training: each MPI rank holds a shard of the data.

    OMP_NUM_THREADS=1 mpiexec -n 2 python -m mpi4py data_parallel.py

With plain ``python``, it runs as a single rank.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
from mpi4py import MPI

import downhill

comm = MPI.COMM_WORLD
rng = np.random.default_rng(0)
X = rng.standard_normal((22_000, 40), "float32")
Y = (np.tanh(X @ rng.standard_normal((40, 8))) @ rng.standard_normal((8, 5))).argmax(axis=1)
mine = slice(comm.rank, None, comm.size)
train = [X[:20_000][mine], Y[:20_000][mine]]
valid = [X[20_000:][mine], Y[20_000:][mine]]


def layer(inputs, fan_in, fan_out, name):
    w = rng.normal(0, fan_in**-0.5, (fan_in, fan_out)).astype("float32")
    b = np.zeros(fan_out, "float32")
    return inputs @ pytensor.shared(w, f"w_{name}") + pytensor.shared(b, f"b_{name}")


x, y = pt.fmatrix("x"), pt.lvector("y")
logits = layer(pt.tanh(layer(x, 40, 256, "hidden")), 256, 5, "out")
loss = -pt.special.log_softmax(logits, axis=1)[pt.arange(y.shape[0]), y].mean()

result = downhill.minimize(
    loss,
    train,
    valid,
    algo="adam",
    learning_rate=0.01,
    batch_size=512 // comm.size,  # of each rank, so a step sees 512 rows
    monitors={"accuracy": pt.eq(logits.argmax(axis=1), y)},
    max_updates=20,
    validate_every=2,
    rng=comm.rank,
    comm=comm,
)
if comm.rank == 0:  # all ranks hold the same parameters and the same result
    print(f"{comm.size} rank(s): validation accuracy {result[1]['accuracy']:.3f}")
