"""A model whose variables share names. With format version 1, this wrote checkpoint-1-names.npz."""

import sys

import numpy as np
from support import PLAIN, shared

import downhill
from downhill.util import shared_like


class Fading(downhill.Adam):
    """Has state from both `shared_like` and a built-in rule."""

    def _get_updates_for(self, param, grad):
        mean = shared_like(param, "faded")
        yield mean, (mean + grad) / 2
        yield from super()._get_updates_for(param, grad + mean)


def fit(path, steps):
    arrays = [shared(np.arange(2) + i, name) for i, name in enumerate(["W", "W", None, None])]
    loss = sum(((array - 3 * i) ** 2).sum() * (i + 1) for i, array in enumerate(arrays))
    options = {"params": arrays[::-1], "monitor_gradients": True, "progress": False, "mode": PLAIN}
    result = downhill.minimize(
        loss, algo=Fading, learning_rate=0.3, max_steps=steps, checkpoint=path, **options
    )
    history = [{**row, "seconds": 0, "valid_loss": 0} for row in result.history]
    trained = [{k: v for k, v in row.items() if not k.startswith("valid")} for row in history]
    return [array.get_value() for array in arrays], trained


if __name__ == "__main__":
    fit(sys.argv[1], 4)
