"""Your own loop around `iterate`, with a checkpoint.

Stop it at any moment, even with kill -9, and start it again: it ends with the same numbers.
Delete custom_loop.npz to start afresh.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt

import downhill

rng = np.random.default_rng(0)
X = rng.uniform(-3, 3, (6000, 2))
Y = np.sin(X[:, 0]) * np.cos(X[:, 1]) + rng.normal(0, 0.1, len(X))
train = downhill.Dataset([X[:4000], Y[:4000]], name="train", rng=0)
valid = downhill.Dataset([X[4000:5000], Y[4000:5000]], name="valid", batch_size=500)
test = downhill.Dataset([X[5000:], Y[5000:]], name="test", batch_size=500)

x, y = pt.dmatrix("x"), pt.dvector("y")
w = pytensor.shared(rng.normal(0, 1, (2, 64)), "w")
b = pytensor.shared(rng.normal(0, 1, 64), "b")
v = pytensor.shared(np.zeros(64), "v")
error = pt.tanh(x @ w + b) @ v - y

opt = downhill.build("adam", (error**2).mean(), monitors={"abs": abs(error)}, progress=False)
epochs = opt.iterate(
    train, valid, max_updates=500, learning_rate=0.003, checkpoint="custom_loop.npz"
)
for count, (trained, validated) in enumerate(epochs, 1):
    if count % 50 == 0:
        print(f"loss {trained['loss']:.4f}, on validation {validated['loss']:.4f}")

# The loop has ended by itself, so the shared variables hold the best parameters.
tested = opt.evaluate(test)
print(f"stopped by {opt.stop_reason}; the noise alone would give a loss of 0.01")
print(f"test loss {tested['loss']:.6f}, mean absolute error {tested['abs']:.6f}")
