"""The models as Theano or PyTensor graphs, and the training loop one would write by hand."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

import numpy as np

from ..workloads import (
    BETA1,
    BETA2,
    EPSILON,
    MOMENTUM,
    Workload,
    batch_source,
    epoch_loss,
    initial_params,
    make_batches,
)


class Graph:
    """A workload's ``loss``, ``inputs``, ``params`` and random-state ``updates``."""

    def __init__(self, work: Workload, library: str):
        self.work = work
        self.lib = importlib.import_module(library)
        self.lib.config.floatX = work.dtype
        self.tt = importlib.import_module(f"{library}.tensor")
        self.is_theano = library == "theano"
        self.params = [
            self.lib.shared(value, name=f"p{i}", borrow=True)
            for i, value in enumerate(initial_params(work))
        ]
        self.updates = []
        self.inputs, self.loss = getattr(self, f"_{work.model}")()

    def constant(self, value: float) -> np.ndarray:
        return np.asarray(value, self.work.dtype)

    def _activate(self, z):
        if self.work.activation == "relu":
            return self.tt.maximum(z, 0)
        in_nnet = self.is_theano and self.work.activation != "tanh"
        return getattr(self.tt.nnet if in_nnet else self.tt, self.work.activation)(z)

    def _drop(self, h, seed):
        if self.is_theano:
            from theano.sandbox.rng_mrg import MRG_RandomStreams

            noise = MRG_RandomStreams(seed + 1).uniform(h.shape)
        else:
            rng = self.tt.random.shared_rng(seed=seed)
            next_rng, noise = rng.uniform(size=h.shape)
            self.updates.append((rng, next_rng))
        keep = self.constant(1 - self.work.dropout)
        return h * (noise < keep) / keep

    def _cross_entropy(self, logits, y):
        tt = self.tt
        if self.is_theano:
            log_p = tt.log(tt.nnet.softmax(logits))
        else:
            log_p = tt.special.log_softmax(logits, axis=-1)
        return -log_p[tt.arange(y.shape[0]), y].mean()

    def _mlp(self):
        x, y = self.tt.matrix("x"), self.tt.ivector("y")
        *hidden, (w_out, b_out) = zip(self.params[::2], self.params[1::2])
        h = x
        for i, (w, b) in enumerate(hidden):
            h = self._activate(h.dot(w) + b)
            if self.work.dropout:
                h = self._drop(h, i)
        return [x, y], self._cross_entropy(h.dot(w_out) + b_out, y)

    def _factor(self):
        i, j, rating = self.tt.ivector("i"), self.tt.ivector("j"), self.tt.vector("rating")
        u, v = self.params
        return [i, j, rating], (((u[i] * v[j]).sum(axis=1) - rating) ** 2).mean()

    def _knowledge(self):
        inputs = [self.tt.ivector(name) for name in ("head", "relation", "tail", "wrong")]
        head, relation, tail, wrong = inputs
        entities, relations = self.params
        guess = entities[head] + relations[relation]
        near, far = (((guess - entities[k]) ** 2).sum(axis=1) for k in (tail, wrong))
        return inputs, self.tt.maximum(1 + near - far, 0).mean()

    def _rosenbrock(self):
        (x,) = self.params
        return [], (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def _recurrent(self):
        tt = self.tt
        x, y = tt.tensor3("x"), tt.ivector("y")
        w_in, b, w_loop, w_out, b_out = self.params
        states = self.lib.scan(
            lambda drive, h, w: tt.tanh(drive + h.dot(w)),
            sequences=x.dimshuffle(1, 0, 2).dot(w_in) + b,
            outputs_info=tt.zeros((x.shape[0], self.work.sizes[2])),
            non_sequences=w_loop,
            **({} if self.is_theano else {"return_updates": False}),
        )
        last = (states[0] if self.is_theano else states)[-1]
        return [x, y], self._cross_entropy(last.dot(w_out) + b_out, y)

    def _sparse(self):
        sparse = importlib.import_module(f"{self.lib.__name__}.sparse")
        x, y = sparse.csr_matrix("x", dtype=self.work.dtype), self.tt.vector("y")
        z = sparse.structured_dot(x, self.params[0].dimshuffle(0, "x"))[:, 0]
        return [x, y], (self.tt.log1p(self.tt.exp(z)) - y * z).mean()


def _rule_by_hand(graph: Graph, grads: list) -> Iterator[tuple]:
    sqrt, algo = graph.tt.sqrt, graph.work.algo
    rate, mu, b1, b2, eps = map(graph.constant, (graph.work.rate, MOMENTUM, BETA1, BETA2, EPSILON))
    one = graph.constant(1)

    def zeros_like(p):
        return graph.lib.shared(np.zeros_like(p.get_value(borrow=True)))

    if algo == "adam":
        t = graph.lib.shared(graph.constant(1))
        yield t, t + one
        root = sqrt(one - b2**t)
        rate, eps = rate * root / (one - b1**t), eps * root
    for p, g in zip(graph.params, grads):
        if algo == "sgd":
            yield p, p - rate * g
        elif algo == "nag":  # p holds the look-ahead point
            v = zeros_like(p)
            new_v = mu * v - rate * g
            yield from [(v, new_v), (p, p + mu * new_v - rate * g)]
        elif algo == "adagrad":
            a = zeros_like(p)
            new_a = a + g * g
            yield from [(a, new_a), (p, p - rate * g / sqrt(new_a + eps))]
        else:
            m, v = zeros_like(p), zeros_like(p)
            new_m, new_v = b1 * m + (one - b1) * g, b2 * v + (one - b2) * g * g
            yield from [(m, new_m), (v, new_v), (p, p - rate * new_m / (sqrt(new_v) + eps))]


def function_loop(graph: Graph, updates, monitors=()) -> Iterator[float]:
    """Compile one step with the graph library and call it for each batch."""
    work = graph.work
    step = graph.lib.function(
        graph.inputs, [graph.loss, *monitors], updates=[*graph.updates, *updates]
    )
    step.trust_input = True
    batches, source = make_batches(work), batch_source(work)
    while True:
        if work.streamed:
            batches = [source() for _ in range(work.steps)]
        yield epoch_loss(work, [step(*batch)[0] for batch in batches])


def train_by_hand(graph: Graph) -> Iterator[float]:
    grads, norms = graph.lib.grad(graph.loss, graph.params), []
    if graph.work.streamed:
        norms = [(g * g).sum() for g in grads]
        grads = [g / graph.tt.maximum(graph.tt.sqrt(n), 1) for g, n in zip(grads, norms)]
    return function_loop(graph, _rule_by_hand(graph, grads), norms)


def look_ahead_by_hand(work: Workload, library: str) -> Iterator[float]:
    """NAG as `get_updates` must give it: the parameters and the loss are not the look-ahead's."""
    graph = Graph(work, library)
    rate, mu = graph.constant(work.rate), graph.constant(MOMENTUM)
    speeds = {p: graph.lib.shared(np.zeros_like(p.get_value())) for p in graph.params}
    ahead = {p: p + mu * v for p, v in speeds.items()}
    replace = graph.lib.clone if graph.is_theano else graph.lib.graph.graph_replace
    grads, updates = graph.lib.grad(graph.loss, graph.params), []
    for (p, v), g in zip(speeds.items(), replace(grads, ahead)):
        updates += [(v, mu * v - rate * g), (p, p + (mu * v - rate * g))]
    return function_loop(graph, updates)


def by_hand(work: Workload, library: str) -> Iterator[float]:
    return train_by_hand(Graph(work, library))
