"""Show what momentum, looking ahead and weight decay do, in momentum_and_decay.png."""

import matplotlib.pyplot as plt
import numpy as np

import downhill

try:
    import pytensor.tensor as T
    from pytensor import shared
except ImportError:
    import theano.tensor as T
    from theano import shared


def path(algo, loss, w, start, steps, data=None, **options):
    """The values that w takes, one row for each step."""
    w.set_value(np.array(start, float))
    epochs = downhill.build(algo, loss).iterate(
        data, max_updates=steps, patience=None, progress=False, **options
    )
    return np.array([start, *(w.get_value() for _ in epochs)])


figure, (valley, overshoot, decay) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")

# A valley that is 50 times as steep across as along.
w = shared(np.zeros(2), name="w")
loss = (w[0] ** 2 + 50 * w[1] ** 2) / 2
for algo, momentum in (("SGD", 0), ("Momentum", 0.6)):
    points = path(algo, loss, w, [-10, 1], 30, learning_rate=0.039, momentum=momentum)
    valley.plot(*points.T, ".-", linewidth=0.8, label=algo)
valley.plot(0, 0, "k*", markersize=12, label="minimum")
valley.set(title="Momentum damps oscillation (30 steps)", xlabel="along", ylabel="across")

for algo in ("Momentum", "NAG"):
    points = path(algo, loss, w, [-10, 0], 60, learning_rate=0.2, momentum=0.9)
    overshoot.plot(points[:, 0], label=algo)
overshoot.axhline(0, color="lightgray", zorder=0)
overshoot.set(title="Looking ahead corrects the overshoot", xlabel="step", ylabel="position")

# The second feature is always zero, so nothing holds its weight up.
features = np.random.RandomState(0).randn(100, 2) * [1, 0]
x, y = T.dmatrix("x"), T.dvector("y")
loss = ((T.dot(x, w) - y) ** 2).mean()
batch = [features, 2 * features[:, 0]]
weights = path("WeightDecay", loss, w, [1, 1], 300, [batch], learning_rate=0.1, decay_rate=0.01)
decay.plot(weights, label=["a weight that the loss needs", "one that it doesn't"])
decay.set(title="Unneeded weights fade", xlabel="step", ylabel="weight")
print(f"after decay, the needed weight is {weights[-1, 0]:.2f} and the other {weights[-1, 1]:.2f}")

for ax in figure.axes:
    ax.legend()
figure.savefig("momentum_and_decay.png")
