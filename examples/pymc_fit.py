"""Fit a PyMC regression twice: by minibatch ADVI with a downhill rule, and at its mode."""

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.replace import graph_replace

import downhill

rng = np.random.RandomState(0)
X = rng.randn(5000, 3)
Y = X @ [1.0, -2.0, 0.5] + 0.3 * rng.randn(len(X))


def regression(x, y):
    with pm.Model() as model:
        slopes, noise = pm.Normal("slopes", 0, 10, shape=3), pm.HalfNormal("noise", 1)
        pm.Normal("y", x @ slopes, noise, observed=y, total_size=len(Y))
    return model


with regression(*pm.Minibatch(X, Y, batch_size=100)):
    rate = downhill.schedules.cosine(0.05, steps=5000)
    fit = pm.fit(5000, obj_optimizer=downhill.rule("adam", learning_rate=rate), random_seed=0)
print("slopes by ADVI:", fit.mean_data["slopes"].values.round(3))

# For the mode, shared variables take the place of the model's free values.
model = regression(X, Y)
params = {name: pytensor.shared(value, name) for name, value in model.initial_point().items()}
loss = graph_replace(-model.logp(jacobian=False), {v: params[v.name] for v in model.value_vars})
downhill.minimize(loss, algo="lbfgs")
print("slopes at the mode:", params["slopes"].get_value().round(3))
