"""Fit two spectral lines on a decaying background, and draw curve_fit.png.

The parameters range from 1e-3 to 1e4. There is no learning rate to choose and nothing to rescale.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
from matplotlib.figure import Figure

import downhill


def spectrum(x, background, decay, heights, centres, widths, exp=np.exp):
    lines = heights * exp(-(((x[:, None] - centres) / widths) ** 2) / 2)
    return background * exp(-decay * x) + lines.sum(axis=1)


truth = {
    "background": 9000.0,
    "decay": 0.004,
    "heights": np.array([2500.0, 1200.0]),
    "centres": np.array([220.0, 290.0]),
    "widths": np.array([14.0, 25.0]),
}
channels = np.arange(500.0)
counts = np.random.default_rng(0).poisson(spectrum(channels, **truth)).astype(float)

guess = {
    "background": 5000.0,
    "decay": 0.002,
    "heights": [1000.0, 1000.0],
    "centres": [210.0, 310.0],
    "widths": [20.0, 20.0],
}
params = {name: pytensor.shared(np.array(value), name) for name, value in guess.items()}
x, y = pt.dvector("x"), pt.dvector("y")
expected = spectrum(x, **params, exp=pt.exp)
deviance = 2 * (expected - y + y * pt.log(y / expected)).sum()

result = downhill.minimize(
    deviance / 2,  # the negative log-likelihood, but for a constant
    {x: channels, y: counts},
    bounds={"heights": (0, None), "widths": (1, 100)},
)
fitted = result.params
print(result.summary("likelihood"))

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(channels, counts, ".", color="0.6", markersize=3, label="counts")
axes.plot(channels, spectrum(channels, **guess), "--", label="first guess")
axes.plot(channels, spectrum(channels, **fitted), label="fit")
axes.set(xlabel="channel", ylabel="counts")
axes.legend()
figure.savefig("curve_fit.png", dpi=120)
