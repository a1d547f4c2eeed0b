"""What the models use of each framework, under common names.

`fold` runs a loop along a sequence and returns its last states. The array that `zeros` and `eye`
take gives their dtype.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace


def _named(source, names: str) -> dict:
    return {name: getattr(source, name) for name in names.split()}


def _symbolic(library, tensor, **own) -> SimpleNamespace:
    def fold(step, sequence, states):
        found = library.scan(step, sequence, states)[0]
        return [x[-1] for x in (found if isinstance(found, list) else [found])]

    return SimpleNamespace(
        **_named(tensor, "arange dot exp log tanh"),
        **own,
        fold=fold,
        zeros=lambda shape, like: tensor.zeros(shape, like.dtype),
        eye=lambda n, like: tensor.eye(n, dtype=like.dtype),
    )


def for_pytensor() -> SimpleNamespace:
    import pytensor
    import pytensor.tensor as pt

    return _symbolic(
        pytensor,
        pt,
        sigmoid=pt.sigmoid,
        log_softmax=partial(pt.special.log_softmax, axis=-1),
        logsumexp=partial(pt.logsumexp, axis=0),
        cholesky=pt.linalg.cholesky,
        solve_lower=partial(pt.linalg.solve_triangular, lower=True),
    )


def for_theano() -> SimpleNamespace:
    import theano
    import theano.tensor as tt
    from theano.tensor import slinalg

    tt.TensorVariable.__bases__[0].__matmul__ = tt.dot  # for shared variables too
    return _symbolic(
        theano,
        tt,
        sigmoid=tt.nnet.sigmoid,
        log_softmax=tt.nnet.logsoftmax,
        logsumexp=lambda x: tt.log(tt.exp(x - x.max(0)).sum(0)) + x.max(0),
        cholesky=slinalg.cholesky,
        solve_lower=slinalg.solve_lower_triangular,
    )


def for_jax() -> SimpleNamespace:
    import jax
    import jax.numpy as jnp

    def fold(step, sequence, states):
        return jax.lax.scan(lambda xs, row: (list(step(row, *xs)), None), states, sequence)[0]

    return SimpleNamespace(
        **_named(jnp, "arange dot exp log tanh"),
        **_named(jax.nn, "sigmoid log_softmax"),
        logsumexp=partial(jax.nn.logsumexp, axis=0),
        cholesky=partial(jax.lax.linalg.cholesky, symmetrize_input=False),
        solve_lower=partial(jax.scipy.linalg.solve_triangular, lower=True),
        fold=fold,
        zeros=lambda shape, like: jnp.zeros(shape, like.dtype),
        eye=lambda n, like: jnp.eye(n, dtype=like.dtype),
    )


def for_torch() -> SimpleNamespace:
    import torch

    def fold(step, sequence, states):
        for row in sequence:
            states = step(row, *states)
        return states

    def solve_lower(a, b):
        return torch.linalg.solve_triangular(a, b.reshape(len(b), -1), upper=False).reshape(b.shape)

    def fused_lstm(x, w, u, b):
        zeros, weights = x.new_zeros(1, len(x), len(u)), [w.T, u.T, b, torch.zeros_like(b)]
        return torch.lstm(x, (zeros, zeros), weights, True, 1, 0, True, False, True)[1][0]

    return SimpleNamespace(
        **_named(torch, "arange exp log tanh sigmoid"),
        dot=torch.matmul,
        log_softmax=partial(torch.log_softmax, dim=-1),
        logsumexp=partial(torch.logsumexp, dim=0),
        cholesky=torch.linalg.cholesky,
        solve_lower=solve_lower,
        fused_lstm=fused_lstm,
        fold=fold,
        zeros=lambda shape, like: like.new_zeros(shape),
        eye=lambda n, like: torch.eye(n, dtype=like.dtype),
    )
