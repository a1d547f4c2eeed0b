"""What the models use of each framework, under common names.

`fold` runs a loop along a sequence and returns its last states. The array that `zeros` and `eye`
take gives their dtype. `space` holds the axes along which images extend, in the framework's own
order; `flat` puts the channels last in all.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import numpy as np

EPSILON = np.float32(1e-5)


def _named(source, names: str) -> dict:
    return {name: getattr(source, name) for name in names.split()}


def _layers(sqrt, softmax, matmul, space: tuple[int, int]) -> dict:
    """Those that are spelled out, for a framework that doesn't fuse them."""

    def normalized(x, axes):
        centred = x - x.mean(axes, keepdims=True)
        return centred / sqrt((centred * centred).mean(axes, keepdims=True) + EPSILON)

    def batch_norm(x, gain, bias):
        each = np.s_[:] if space == (1, 2) else np.s_[:, None, None]
        return normalized(x, (0, *space)) * gain[each] + bias[each]

    def attend(queries, keys, values, scale):
        return matmul(softmax(matmul(queries, keys.swapaxes(2, 3)) * np.float32(scale)), values)

    return {
        "space": space,
        "flat": lambda x: (x if space == (1, 2) else x.transpose(0, 2, 3, 1)).reshape(
            (x.shape[0], -1)
        ),
        "layer_norm": lambda x, gain, bias: normalized(x, -1) * gain + bias,
        "batch_norm": batch_norm,
        "attend": attend,
    }


def _symbolic(library, tensor, **own) -> SimpleNamespace:
    def fold(step, sequence, states):
        found = library.scan(step, sequence, states)[0]
        return [x[-1] for x in (found if isinstance(found, list) else [found])]

    return SimpleNamespace(
        **_named(tensor, "arange dot exp log tanh"),
        **own,
        fold=fold,
        relu=lambda x: tensor.maximum(x, 0),
        zeros=lambda shape, like: tensor.zeros(shape, like.dtype),
        eye=lambda n, like: tensor.eye(n, dtype=like.dtype),
    )


def for_pytensor() -> SimpleNamespace:
    import pytensor
    import pytensor.tensor as pt
    from pytensor_ml.layers import conv

    def convolve(x, w, bias, margin, stride=1):
        x = pt.pad(x, [(0, 0), *[(margin, margin)] * 2, (0, 0)]) if margin else x
        layer = conv.ConvLayer(w.get_value().shape[:2], (stride, stride), (1, 1))
        return layer(x, w) if bias is None else layer(x, w, bias)

    return _symbolic(
        pytensor,
        pt,
        **_layers(pt.sqrt, partial(pt.special.softmax, axis=-1), pt.matmul, (1, 2)),
        convolve=convolve,
        max_pool=conv.MaxPool2D(),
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
    from theano.tensor.signal.pool import pool_2d

    def convolve(x, w, bias, margin, stride=1):
        y = tt.nnet.conv2d(x, w, border_mode=margin, subsample=(stride, stride), filter_flip=False)
        return y if bias is None else y + bias[:, None, None]

    def softmax(x):
        return tt.nnet.softmax(x.reshape((-1, x.shape[-1]))).reshape(x.shape)

    def matmul(a, b):
        stacks = (x.reshape((-1, x.shape[2], x.shape[3])) for x in (a, b))
        return tt.batched_dot(*stacks).reshape((a.shape[0], a.shape[1], a.shape[2], -1))

    tt.TensorVariable.__bases__[0].__matmul__ = tt.dot  # for shared variables too
    return _symbolic(
        theano,
        tt,
        **_layers(tt.sqrt, softmax, matmul, (2, 3)),
        convolve=convolve,
        max_pool=partial(pool_2d, ws=(2, 2), ignore_border=True),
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

    def convolve(x, w, bias, margin, stride=1):
        geometry = (stride, stride), [(margin, margin)] * 2
        y = jax.lax.conv_general_dilated(x, w, *geometry, None, None, ("NHWC", "HWIO", "NHWC"))
        return y if bias is None else y + bias

    window = (1, 2, 2, 1)
    return SimpleNamespace(
        **_named(jnp, "arange dot exp log tanh"),
        **_named(jax.nn, "sigmoid log_softmax relu"),
        **_layers(jnp.sqrt, jax.nn.softmax, jnp.matmul, (1, 2)),
        convolve=convolve,
        max_pool=lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID"),
        logsumexp=partial(jax.nn.logsumexp, axis=0),
        cholesky=partial(jax.lax.linalg.cholesky, symmetrize_input=False),
        solve_lower=partial(jax.scipy.linalg.solve_triangular, lower=True),
        fold=fold,
        zeros=lambda shape, like: jnp.zeros(shape, like.dtype),
        eye=lambda n, like: jnp.eye(n, dtype=like.dtype),
    )


def for_torch() -> SimpleNamespace:
    import torch
    from torch.nn import functional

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
        **_named(torch, "arange exp log tanh sigmoid relu"),
        space=(2, 3),
        convolve=lambda x, w, bias, margin, stride=1: torch.conv2d(x, w, bias, stride, margin),
        max_pool=partial(functional.max_pool2d, kernel_size=2),
        flat=lambda x: x.permute(0, 2, 3, 1).flatten(1),
        batch_norm=lambda x, gain, bias: functional.batch_norm(x, None, None, gain, bias, True),
        layer_norm=lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
        attend=lambda q, k, v, scale: functional.scaled_dot_product_attention(q, k, v, scale=scale),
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
