"""Classify handwritten digits with a small network, trained by Nesterov's accelerated gradient."""

import numpy as np
from sklearn.datasets import load_digits

import downhill

try:
    import pytensor.tensor as T
    from pytensor import shared
except ImportError:
    import theano.tensor as T
    from theano import shared

rng = np.random.RandomState(0)
images, labels = load_digits(return_X_y=True)
parts = np.split(rng.permutation(len(labels)), [1200, 1400])
train, valid, test = ([images[rows] / 16, labels[rows]] for rows in parts)


def layer(x, inputs, outputs, name):
    w = shared((rng.randn(inputs, outputs) / inputs**0.5).astype("float32"), name=f"w_{name}")
    b = shared(np.zeros(outputs, "float32"), name=f"b_{name}")
    return T.dot(x, w) + b


x, y = T.fmatrix("x"), T.ivector("y")
logits = layer(T.maximum(layer(x, 64, 128, "hidden"), 0), 128, 10, "out")
logits -= logits.max(axis=1, keepdims=True)
loss = (T.log(T.exp(logits).sum(axis=1)) - logits[T.arange(y.shape[0]), y]).mean()
accuracy = T.eq(logits.argmax(axis=1), y).mean()

optimizer = downhill.build("nag", loss, monitors={"accuracy": accuracy})
result = optimizer.minimize(
    downhill.Dataset(train, batch_size=32),
    downhill.Dataset(valid, batch_size=200),
    learning_rate=0.05,
    momentum=0.9,
    weight_decay=1e-3,
    max_updates=300,
    rng=0,
)
print(f"trained on the {result.engine} engine; the best epoch was {result.best_epoch}")
print(f"held-out accuracy: {optimizer.evaluate([test])['accuracy']:.1%}")
