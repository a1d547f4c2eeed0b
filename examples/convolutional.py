"""A convolutional net from pytensor-ml on scikit-learn's handwritten digits, with no tuning."""

import pytensor.tensor as pt
from pytensor_ml import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import downhill

images, labels = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8, 1) / 16
rest, test, rest_labels, test_labels = train_test_split(images, labels, random_state=0)
train, valid, train_labels, valid_labels = train_test_split(rest, rest_labels, random_state=0)

x, y = layers.Input("x", (None, 8, 8, 1)), pt.lvector("y")
h = x
for before, after in (1, 16), (16, 32):
    h = layers.Conv2D(in_channels=before, out_channels=after, kernel_size=3, padding="same")(h)
    h = layers.MaxPool2D()(pt.maximum(layers.BatchNorm(n_in=after)(h), 0))
logits = layers.Linear(n_in=128, n_out=10)(layers.Dropout(p=0.3)(layers.Flatten(h)))
loss = -pt.special.log_softmax(logits, axis=1)[pt.arange(y.shape[0]), y].mean()

result = downhill.minimize(loss, [train, train_labels], [valid, valid_labels])
guesses = result.optimizer.predict(logits.argmax(axis=1), test)
print(f"accuracy on {len(test)} unseen digits: {(guesses == test_labels).mean():.3f}")
