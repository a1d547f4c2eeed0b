"""Predict missing ratings from a few known ones, and draw the losses in factorization.png.

Each step looks up, and updates, only the rows of the users and the items in its batch.
"""

import numpy as np

import downhill

try:
    import pytensor.tensor as T
    from pytensor import shared
except ImportError:
    import theano.tensor as T
    from theano import shared

USERS, ITEMS, RANK, KNOWN, NOISE = 2000, 1000, 5, 100_000, 0.1

rng = np.random.RandomState(0)
tastes, traits = rng.randn(USERS, RANK), rng.randn(ITEMS, RANK) / RANK**0.5
who, what = np.divmod(rng.choice(USERS * ITEMS, KNOWN, replace=False), ITEMS)
ratings = (tastes[who] * traits[what]).sum(axis=1) + NOISE * rng.randn(KNOWN)
data = {"user": who, "item": what, "rating": ratings}

user, item, rating = T.ivector("user"), T.ivector("item"), T.fvector("rating")
users = shared(0.1 * rng.randn(USERS, RANK).astype("float32"), name="users")
items = shared(0.1 * rng.randn(ITEMS, RANK).astype("float32"), name="items")
loss = (((users[user] * items[item]).sum(axis=1) - rating) ** 2).mean()

result = downhill.minimize(
    loss,
    train={name: column[10_000:] for name, column in data.items()},
    valid={name: column[:10_000] for name, column in data.items()},
    algo="adam",
    lazy=True,
    learning_rate=0.02,
    batch_size=256,
    validate_every=1,
    min_improvement=0.001,
    max_updates=60,
    callbacks=[downhill.callbacks.ReduceOnPlateau(factor=0.3, patience=1, min_improvement=0.01)],
    rng=0,
)
print(f"{KNOWN / (USERS * ITEMS):.0%} of the ratings are known, with noise of {NOISE}")
print(f"held-out error (root mean square): {result.best_loss**0.5:.3f}")
result.plot().figure.savefig("factorization.png")
