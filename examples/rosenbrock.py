"""Draw the paths that several rules take along Rosenbrock's valley, in rosenbrock.png."""

import matplotlib.pyplot as plt
import numpy as np

import downhill

try:
    from pytensor import shared
except ImportError:
    from theano import shared

START, STEPS = [-1.5, 2.0], 1000
RULES = {
    "SGD": {"learning_rate": 1e-3},
    "Momentum": {"learning_rate": 6e-4, "momentum": 0.95},
    "NAG": {"learning_rate": 6e-4, "momentum": 0.95},
    "RMSProp": {"learning_rate": downhill.schedules.cosine(0.02, STEPS)},
    "RProp": {"learning_rate": 0.01, "rprop_increase": 1.2, "rprop_decrease": 0.5},
    "Adam": {"learning_rate": 0.1},
}


def rosenbrock(x, y):
    return 100 * (y - x**2) ** 2 + (1 - x) ** 2


grid = np.meshgrid(np.linspace(-2, 2, 300), np.linspace(-1, 3, 300))
figure, axes = plt.subplots(2, 3, figsize=(11, 7), sharex=True, sharey=True, layout="constrained")
for ax, (algo, options) in zip(axes.flat, RULES.items()):
    point = shared(np.array(START), name="point")
    optimizer = downhill.build(algo, rosenbrock(point[0], point[1]), **options)
    steps = optimizer.iterate(max_steps=STEPS, patience=None, progress=False)
    path = np.array([START, *(point.get_value() for _ in steps)])

    title = f"{algo}: loss {rosenbrock(*path[-1]):.2g}"
    print(title)
    ax.contour(*grid, np.log1p(rosenbrock(*grid)), 12, colors="lightgray", linewidths=0.7)
    ax.plot(*path.T, ".-", markersize=2, linewidth=0.8, label="path")
    ax.plot(*START, "ko", label="start")
    ax.plot(1, 1, "r*", markersize=12, label="minimum")
    ax.set(title=title, xlim=(-2, 2), ylim=(-1, 3))
axes[0, 0].legend(loc="upper center")
figure.suptitle(f"{STEPS} steps along Rosenbrock's valley")
figure.savefig("rosenbrock.png")
