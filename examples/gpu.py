"""Train a network through JAX: on a GPU if JAX finds one, and otherwise on the CPU."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

import downhill

rng = np.random.RandomState(0)
X = rng.randn(12_800, 32).astype("float32")
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


def weights(rows, columns, name):
    return pytensor.shared((rng.randn(rows, columns) / rows**0.5).astype("float32"), name)


x, y = pt.fmatrix("x"), pt.fvector("y")
hidden = pt.maximum(x @ weights(32, 256, "first"), 0)
hidden = pt.maximum(hidden @ weights(256, 256, "second"), 0)
loss = (((hidden @ weights(256, 1, "last"))[:, 0] - y) ** 2).mean()

result = downhill.minimize(
    loss,
    train=[X[2560:], Y[2560:]],
    valid=[X[:2560], Y[:2560]],
    engine="jax",
    algo="adamw",
    learning_rate=downhill.schedules.one_cycle(0.01, steps=40 * 40),
    weight_decay=0.3,
    batch_size=256,
    max_updates=40,
    rng=0,
)
print(f"trained on {jax.devices()[0].device_kind}")
print(f"held-out error: {result.best_loss / Y.var():.2%} of the variance")
