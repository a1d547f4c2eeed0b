"""What is measured, each in a process of its own."""

import time
import warnings

import numpy as np
import pymc as pm

import downhill

from . import models


def find_map(library, name):
    """The seconds from a built model to its named values, and the log density there."""
    model = models.build(name)
    find = downhill.pymc.find_MAP if library == "downhill" else pm.find_MAP
    warnings.simplefilter("ignore", FutureWarning)
    start = time.perf_counter()
    point = find(model=model, progressbar=False)
    seconds = time.perf_counter() - start
    logp = model.compile_fn(model.logp(jacobian=False), mode="FAST_COMPILE")
    return seconds, float(logp({value.name: point[value.name] for value in model.value_vars}))


def advi(library, name, method):
    """The microseconds of a step, and the seconds until the first one."""
    return {"downhill": _downhill, "pymc": _pymc, "numpyro": _numpyro}[library](name, method)


def _best(times, steps, start):
    """`times` were taken every so many `steps`."""
    best = np.diff(times).min()
    return 1e6 * best / steps, times[0] - best - start


def _downhill(name, method):
    model, times, start = models.build(name), [], time.perf_counter()
    options = {"max_steps": 50_000, "patience": None, "progress": False}
    downhill.pymc.fit(
        model, method, callbacks=lambda run: times.append(time.perf_counter()), **options
    )
    return _best(times[9::10], 5000, start)  # each stretch includes a validation


def _pymc(name, method):
    model, times, start = models.build(name), [], time.perf_counter()
    with model:
        note = [lambda *_: times.append(time.perf_counter())]
        pm.fit(5000, method, callbacks=note, progressbar=False)
    return _best(times[499::500], 500, start)


def _numpyro(name, method):
    import jax
    import numpyro
    from numpyro import distributions as dist
    from numpyro import infer, sample

    numpyro.enable_x64()  # as PyMC computes

    def hierarchical(county, floor, y):
        mean, spread = sample("mean", dist.Normal(0, 10)), sample("spread", dist.HalfNormal(1))
        level = mean + spread * sample("z", dist.Normal().expand([85]).to_event())
        slope, noise = sample("slope", dist.Normal(0, 10)), sample("noise", dist.HalfNormal(1))
        sample("y", dist.Normal(level[county] + slope * floor, noise), obs=y)

    def minibatches(X, y):
        slopes = sample("slopes", dist.Normal().expand([30]).to_event())
        with numpyro.plate("rows", len(y), subsample_size=100) as rows:
            sample("y", dist.Bernoulli(logits=X[rows] @ slopes), obs=y[rows])

    model, data = {
        "hierarchical": (hierarchical, models.radon_data()),
        "minibatches": (minibatches, models.logistic_data()),
    }[name]
    data, times, start = [*map(jax.numpy.asarray, data)], [], time.perf_counter()
    guides = infer.autoguide
    guide = (guides.AutoNormal if method == "advi" else guides.AutoMultivariateNormal)(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.01), infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), *data)
    # NumPyro at its fastest: the whole loop is compiled, as `run` does without a progress bar.
    run = jax.jit(lambda s: jax.lax.scan(lambda s, _: svi.update(s, *data), s, length=2000)[0])
    for _ in range(6):
        state = jax.block_until_ready(run(state))
        times.append(time.perf_counter())
    return _best(times, 2000, start)
