"""The rules as their papers state them, in plain NumPy, and a small problem to run them on.

Each formula is a generator of the parameters after every step. It takes a list of arrays and a
function from such a list to its gradients.
"""

from itertools import count, islice

import numpy as np
from support import function, shared

import downhill

SHAPES = [(3, 4), (4, 2), (4,), ()]


class Quartic:
    """A loss with arrays of the given shapes, whose elements are coupled through one sum."""

    def __init__(self, shapes=SHAPES, seed=0):
        rng = np.random.RandomState(seed)
        self.start, self.targets, self.weights = (
            [np.asarray(draw(size=shape)) for shape in shapes]
            for draw in (rng.normal, rng.normal, lambda size: rng.uniform(0.2, 3, size))
        )

    def loss(self, params, dtype="float64"):
        """For arrays of NumPy, JAX or a graph library."""
        tenth = np.dtype(dtype).type(0.1)
        total = sum(p.sum() for p in params)
        return tenth * total * total + sum(
            ((p - t.astype(dtype)) ** 2 * c.astype(dtype) + p**4 * tenth).sum()
            for p, t, c in zip(params, self.targets, self.weights)
        )

    def gradients(self, params):
        total = sum(p.sum() for p in params)
        return [
            0.2 * total + 2 * c * (p - t) + 0.4 * p**3
            for p, t, c in zip(params, self.targets, self.weights)
        ]

    def symbolic(self, dtype="float64"):
        params = [shared(value, f"p{i}", dtype) for i, value in enumerate(self.start)]
        return params, self.loss(params, dtype)

    def path(self, algo, steps, engine=None, **options):
        """The flat parameters after each step: on an engine, or else through `get_updates`."""
        params, loss = self.symbolic()
        optimizer = downhill.build(algo, loss, params, **(engine or {}))
        if engine:
            epochs = optimizer.iterate(progress=False, patience=None, **options)
        else:
            step = function([], [], optimizer.get_updates(**options))
            epochs = (step() for _ in count())
        return np.array([flat(p.get_value() for p in params) for _ in islice(epochs, steps)])

    def expected(self, formula, steps, **options):
        return np.array(
            [flat(p) for p in islice(formula(self.start, self.gradients, **options), steps)]
        )


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def each_array(rule):
    """A formula from a generator that is sent an array and its gradient, and yields a step."""

    def formula(params, gradients, **options):
        rules = [rule(**options) for _ in params]
        while True:
            for started in rules:
                next(started)
            params = [p - r.send((p, g)) for r, p, g in zip(rules, params, gradients(params))]
            yield params

    return formula


def half(halflife):
    return 0.5 ** (1 / halflife)


def rms(x):
    return np.sqrt(np.mean(x**2))


def trust(p, u, coefficient=1):
    return coefficient * np.linalg.norm(p) / np.linalg.norm(u) if np.any(p) and np.any(u) else 1


@each_array
def rprop(
    learning_rate=1e-4,
    rprop_increase=1.01,
    rprop_decrease=0.99,
    rprop_min_step=0,
    rprop_max_step=100,
):
    s, last = learning_rate, 0
    while True:
        _, g = yield
        s = s * np.select([g * last > 0, g * last < 0], [rprop_increase, rprop_decrease], 1)
        s = np.clip(s, rprop_min_step, rprop_max_step)
        last = np.where(g * last < 0, 0, g)
        yield np.sign(last) * s


@each_array
def adagrad(learning_rate=1e-4, rms_regularizer=1e-8):
    a = 0
    while True:
        _, g = yield
        a = a + g**2
        yield learning_rate * g / np.sqrt(a + rms_regularizer)


@each_array
def rmsprop(learning_rate=1e-4, rms_halflife=14, rms_regularizer=1e-8, momentum=0):
    b, m, v, d = half(rms_halflife), 0, 0, 0
    while True:
        _, g = yield
        m, v = b * m + (1 - b) * g, b * v + (1 - b) * g**2
        d = momentum * d + learning_rate * g / np.sqrt(v - m**2 + rms_regularizer)
        yield d


@each_array
def adadelta(learning_rate=None, rms_halflife=14, rms_regularizer=1e-8):
    b, v, x = half(rms_halflife), 0, 0
    while True:
        _, g = yield
        v = b * v + (1 - b) * g**2
        d = g * np.sqrt(x + rms_regularizer) / np.sqrt(v + rms_regularizer)
        x = b * x + (1 - b) * d**2
        yield d


def adam_family(variant, rate=1e-3, eps=1e-8, decay=0, betas=(0.9, 0.999)):
    def rule(
        learning_rate=rate,
        beta1=betas[0],
        beta2=betas[1],
        epsilon=eps,
        weight_decay=decay,
        amsgrad=False,
        beta1_decay=1,
    ):
        m, v, peak = 0, 1e-6 if variant == "yogi" else 0, 0
        for t in count(1):
            p, g = yield
            b = beta1 * beta1_decay ** (t - 1)
            m = b * m + (1 - b) * g
            if variant == "adamax":
                v = np.maximum(beta2 * v, abs(g) + epsilon)
            elif variant == "adabelief":
                v = beta2 * v + (1 - beta2) * (g - m) ** 2 + epsilon
            elif variant == "yogi":
                v = v - (1 - beta2) * np.sign(v - g**2) * g**2
            else:
                v = beta2 * v + (1 - beta2) * g**2
            peak = np.maximum(peak, v) if amsgrad else v
            m_hat = m / (1 - beta1**t)
            if variant == "nadam":
                m_hat = beta1 * m / (1 - beta1 ** (t + 1)) + (1 - beta1) * g / (1 - beta1**t)
            u = m_hat / (peak if variant == "adamax" else np.sqrt(peak / (1 - beta2**t)) + epsilon)
            if variant == "radam":
                top = 2 / (1 - beta2) - 1
                rho = top - 2 * t * beta2**t / (1 - beta2**t)
                r2 = (rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)
                u = np.sqrt(r2) * u if rho >= 5 else m_hat
            u = u + weight_decay * p
            yield learning_rate * u * (trust(p, u) if variant == "lamb" else 1)

    return rule


@each_array
def lion(learning_rate=1e-4, beta1=0.9, beta2=0.99, weight_decay=0):
    m = 0
    while True:
        p, g = yield
        yield learning_rate * (np.sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g


@each_array
def lars(learning_rate=0.1, momentum=0.9, trust_coefficient=1e-3, weight_decay=0):
    v = 0
    while True:
        p, g = yield
        u = g + weight_decay * p
        v = momentum * v + learning_rate * trust(p, u, trust_coefficient) * u
        yield v


@each_array
def adafactor(learning_rate=1e-2, epsilon=1e-30, weight_decay=0):
    r = c = v = 0
    for t in count(1):
        p, g = yield
        b, squares = 1 - t**-0.8, g**2 + epsilon
        if g.ndim < 2:
            v = b * v + (1 - b) * squares
        else:
            r = b * r + (1 - b) * squares.sum(-1, keepdims=True)
            c = b * c + (1 - b) * squares.sum(-2, keepdims=True)
            v = r * c / r.sum(-2, keepdims=True)
        u = g / np.sqrt(v)
        rate = max(1e-3, rms(p)) * min(learning_rate, t**-0.5)
        yield rate * u / max(1, rms(u)) + learning_rate * weight_decay * p


@each_array
def muon(learning_rate=0.02, beta1=0.95, weight_decay=0, newton_schulz_steps=5):
    m, other = 0, adam_family("nadam")(learning_rate, weight_decay=weight_decay)
    for t in count(1):
        p, g = yield
        if g.ndim < 2:
            next(other)
            yield other.send((p, g))
            continue
        m = beta1 * m + (1 - beta1) * g
        x = beta1 * m / (1 - beta1 ** (t + 1)) + (1 - beta1) * g / (1 - beta1**t)
        x = x.reshape(len(x), -1) / (np.linalg.norm(x) + 1e-8)
        u, s, vt = np.linalg.svd(x, full_matrices=False)
        for _ in range(newton_schulz_steps):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        d = (u * s @ vt).reshape(p.shape) * max(1, x.shape[1] / x.shape[0]) ** 0.5
        yield learning_rate * (d + weight_decay * p)


@each_array
def soap(
    learning_rate=3e-3, beta1=0.95, beta2=0.95, precondition_every=10, max_precondition_size=256
):
    p, g = yield
    if g.ndim < 2:
        other = adam_family("adam")(learning_rate, beta1, beta2)
        while True:
            next(other)
            yield other.send((p, g))
            p, g = yield
    g = g.reshape(len(g), -1)
    grams = [(1 - beta2) * g @ g.T, (1 - beta2) * g.T @ g]
    sides = [i for i in (0, 1) if g.shape[i] <= max_precondition_size]
    q = [np.linalg.svd(x)[0] if i in sides else np.eye(len(x)) for i, x in enumerate(grams)]
    m = v = 0
    yield 0
    for t in count(1):
        p, g = yield
        g = g.reshape(len(g), -1)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (q[0].T @ g @ q[1]) ** 2
        n = q[0].T @ m @ q[1] / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + 1e-8)
        yield learning_rate * (q[0] @ n @ q[1].T).reshape(p.shape)
        grams = [beta2 * x + (1 - beta2) * new for x, new in zip(grams, (g @ g.T, g.T @ g))]
        for i in sides if t % precondition_every == 0 else ():
            q[i] = np.linalg.qr(grams[i] @ q[i])[0]


def schedulefree(params, gradients, learning_rate=2.5e-3, beta1=0.9, beta2=0.999, weight_decay=0):
    x, z, v, total = list(params), list(params), [0] * len(params), 0
    for t in count(1):
        rate = learning_rate(t - 1) if callable(learning_rate) else learning_rate
        total += rate**2
        y = [beta1 * a + (1 - beta1) * b for a, b in zip(x, z)]
        for i, g in enumerate(gradients(y)):
            v[i] = beta2 * v[i] + (1 - beta2) * g**2
            z[i] = z[i] - rate * (g / (np.sqrt(v[i] / (1 - beta2**t)) + 1e-8) + weight_decay * y[i])
            x[i] = x[i] + (z[i] - x[i]) * (rate**2 / total if total else 0)
        yield x


def prodigy(params, gradients, learning_rate=1, beta1=0.9, beta2=0.999, weight_decay=0):
    splits = np.cumsum([p.size for p in params])[:-1]
    x = start = flat(params)
    m = v = r = s = 0
    d = 1e-6
    for t in count(1):
        g = flat(gradients(params))
        rate = learning_rate * d * np.sqrt(1 - beta2**t) / (1 - beta1**t)
        m, v = beta1 * m + (1 - beta1) * d * g, beta2 * v + (1 - beta2) * (d * g) ** 2
        r = beta2**0.5 * r + rate * d * g @ (start - x)
        s = beta2**0.5 * s + rate * d * g
        d = max(d, r / abs(s).sum())
        x = x - rate * (m / (np.sqrt(v) + d * 1e-8) + weight_decay * x)
        params = [part.reshape(p.shape) for part, p in zip(np.split(x, splits), params)]
        yield params


@each_array
def relativeadam(learning_rate=0.07, beta1=0.9, beta2=0.999, average=None):
    m = v = travel = size = first = 0
    for t in count(1):
        p, g = yield
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        ahead = beta1 * m / (1 - beta1 ** (t + 1)) + (1 - beta1) * g / (1 - beta1**t)
        step = learning_rate * ahead / (np.sqrt(v / (1 - beta2**t)) + 1e-12)
        if p.ndim < 2:
            step = step * np.maximum(size, 1e-3)
            size, travel = np.maximum(size, 1.5 * abs(travel)), travel + step
        else:
            first, size = first if t > 1 else rms(p), max(size, rms(p))
            step = step * max(first, min(0.1, 3 * first)) * np.sqrt(size / first)
        yield step


FORMULAS = {
    "rprop": rprop,
    "adagrad": adagrad,
    "rmsprop": rmsprop,
    "adadelta": adadelta,
    "adam": each_array(adam_family("adam", 1e-4, betas=(half(7), half(69)))),
    "adamw": each_array(adam_family("adam", decay=0.01)),
    "adamax": each_array(adam_family("adamax", 2e-3)),
    "nadam": each_array(adam_family("nadam", 2e-3)),
    "radam": each_array(adam_family("radam")),
    "adabelief": each_array(adam_family("adabelief", eps=1e-16)),
    "yogi": each_array(adam_family("yogi", 1e-2, 1e-3)),
    "lamb": each_array(adam_family("lamb", eps=1e-6)),
    "lion": lion,
    "lars": lars,
    "adafactor": adafactor,
    "muon": muon,
    "soap": soap,
    "schedulefree": schedulefree,
    "prodigy": prodigy,
    "relativeadam": relativeadam,
}
