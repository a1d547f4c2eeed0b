"""An LSTM from pytensor-ml forecasts next year's sunspots from the last twelve.

The counts since 1700 are from the National Geophysical Data Center, as statsmodels ships them.
"""

import numpy as np
import pytensor.tensor as pt
import statsmodels.api as sm
from pytensor_ml import layers

import downhill

counts = sm.datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
windows = np.lib.stride_tricks.sliding_window_view(np.sqrt(counts) / 5 - 1, 13)
train, valid, test = ([part[:, :-1], part[:, -1]] for part in np.split(windows, [200, 250]))

x, y = layers.Input("x", (None, 12)), pt.vector("y")
memory = layers.LSTM(n_in=1, n_hidden=16)(x[:, :, None])[:, -1]
forecast = layers.Linear(n_in=16, n_out=1)(memory)[:, 0]

result = downhill.minimize(((forecast - y) ** 2).mean(), train, valid)
guesses = {"the LSTM": result.optimizer.predict(forecast, test[0]), "last year": test[0][:, -1]}
for name, guess in guesses.items():
    miss = 25 * ((guess + 1) ** 2 - (test[1] + 1) ** 2)
    print(f"{name} misses the last {len(miss)} years by {abs(miss).mean():.0f} spots on average")
