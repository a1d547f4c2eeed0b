"""Automatic differentiation variational inference (Kucukelbir and others, 2017)."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import inf
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..graph import Variable
from ..messages import warn
from ..shortcuts import minimize
from ..updates.options import checked, overlaid
from ..updates.options import whole as whole_number
from .anchor import Anchor
from .approximation import Approximation
from .arguments import next_seed, with_callback
from .density import Density, Point, flat
from .family import Family
from .first_guess import FirstGuess, steepest_slope
from .start import explain_bad_start
from .watch import Watch

_LIMITS = "max_steps", "max_seconds", "max_updates"
_EPOCH = 500  # steps
_MOST_STEPS = 1_000_000
_ROWS_FOR_ANCHOR = 20  # for each unknown. With fewer, the posterior is too wide for it to help


def _rate(step: Variable) -> Variable:
    """It warms up, since Adam's first steps are biased where the gradient's noise is skewed."""
    return 0.05 * (step + 10) / (step + 300.0) / (1 + step / 100.0) ** 0.5


def _decay(least: int, step: Variable) -> Variable:
    """Of a running mean over the last third of the steps, and at `least` over so many."""
    return 1 - 1 / (step / 3.0 + least)


def advi(
    density: Density,
    start: Point,
    full_rank: bool,
    rng: np.random.Generator,
    options: Mapping[str, Any],
) -> Approximation:
    library, whole = density.library, density.whole
    gradient = (whole or density).gradient(start, options.get("engine", "auto"))
    if not np.isfinite(gradient(flat(start))[0]):
        explain_bad_start(density, start)
    steps, seconds, epochs = (checked(name, options.get(name)) for name in _LIMITS)
    # A run that will be resumed deserves the whole first guess.
    evaluations = inf if steps is None or options.get("checkpoint") is not None else 10 * steps
    with np.errstate(all="ignore"):
        half_the_time = inf if seconds is None else seconds / 2
        guess = FirstGuess(gradient, flat(start), rng, evaluations, half_the_time)
        guess.improve()
        root = guess.covariance_root() if full_rank else guess.deviation

    family = Family(library, guess.mean, root)
    draw, entropy = family.draw()
    loss, anchor = density.loss(density.parts_of(draw, start)) - entropy, None
    rows, unknowns = density.batched_rows(), len(guess.mean)
    if whole and rows >= _ROWS_FOR_ANCHOR * unknowns:
        anchor = Anchor(density, start, gradient)
        anchor.move_to(guess.mean)
        loss -= anchor.error_at(draw)
    (loss,), _ = density.with_own_generators([loss], rng)

    defaults = {
        **{"algo": "adam", "learning_rate": _rate, "average": partial(_decay, 10)},
        **{"patience": None, "restore_best": False, "on_nonfinite": "skip", "rng": next_seed(rng)},
        # One draw far up a steep tail would freeze Adam, which then looks like convergence.
        "max_global_norm": steepest_slope(unknowns) * max(rows, 1) ** 0.5,
        "validate_every": 40,  # only for the record, and a validation takes half an epoch
        **({"beta2": partial(_decay, 1000)} if options.get("algo", "adam") == "adam" else {}),
    }
    given = overlaid(defaults, options)
    epoch = whole_number("train_batches", given.pop("train_batches", _EPOCH), 1)
    unlimited = (steps, seconds, epochs) == (None, None, None)
    if unlimited:
        given["max_updates"] = -(-_MOST_STEPS // epoch)
    watch = Watch(family, anchor, epoch, stops=options.get("patience", 0) is not None)
    # The loss reads no data, so an input that it doesn't use sets the length of an epoch.
    tick, given = library.tensor.dvector("step"), with_callback(given, watch)
    ticks = Dataset(np.zeros(epoch), batch_size=1, shuffle=False)
    result = minimize(loss, ticks, params=family.params, inputs=[tick], **given)

    if improper := density.names_where(watch.runaways, start):
        raise ValueError(
            f"the deviation of {improper} grows without limit, so the posterior is improper; "
            "give it a proper prior"
        )
    if watch.skipped > 0.01:
        warn(
            f"the density was zero or undefined at {watch.skipped:.0%} of the draws, so the fit is "
            "biased; keep each variable to the values that the model allows, by its prior's bounds",
            RuntimeWarning,
        )
    elif unlimited and result.stop_reason == "max_updates":
        warn(
            f"ADVI hasn't settled after {_MOST_STEPS} steps: the fit still moved by "
            f"{watch.change:.2g} deviations; raise max_steps, or use larger minibatches",
            RuntimeWarning,
        )
    return Approximation(density.model, start, *family.moments(), result, rng)
