"""Automatic differentiation variational inference (Kucukelbir and others, 2017)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any

import numpy as np

from ..base import trainer_of
from ..graph import Variable
from ..messages import warn
from ..shortcuts import minimize
from ..training.state import RunState
from ..updates.options import checked, overlaid
from .approximation import Approximation
from .arguments import next_seed, with_callback
from .density import Density, Point, flat
from .family import Family, deviations
from .first_guess import FirstGuess

_EPOCH = 500  # steps
_LEAST_STEPS, _MOST_STEPS = 4000, 1_000_000
_TOLERANCE = 0.04  # of a deviation; a mean may move twice as far
_ROWS_FOR_ANCHOR = 20  # for each unknown. With fewer, the posterior is too wide for it to help


def _rate(step: Variable) -> Variable:
    """It warms up, since Adam's first steps are biased where the gradient's noise is skewed."""
    return 0.05 * (step + 10) / (step + 300.0) / (1 + step / 100.0) ** 0.5


def _decay(least: int, step: Variable) -> Variable:
    """Of a running mean over the last third of the steps, and at `least` over so many."""
    return 1 - 1 / (step / 3.0 + least)


class Anchor:
    """Takes most of the minibatches' noise out of the loss, and leaves its expectation.

    Near a point whose loss and gradient on all rows are known, a minibatch errs as it does at that
    point. Johnson and Zhang (2013), "Accelerating Stochastic Gradient Descent using Predictive
    Variance Reduction".
    """

    def __init__(self, density: Density, like: Point, on_all_rows: Callable[..., list]) -> None:
        self._density, self._like, self._on_all_rows = density, like, on_all_rows
        zeros = {"anchor": 0 * flat(like), "anchor_loss": 0.0, "anchor_gradient": 0 * flat(like)}
        self._state = [density.library.shared(value, name) for name, value in zeros.items()]

    def move_to(self, x: np.ndarray) -> None:
        for variable, value in zip(self._state, [x, *self._on_all_rows(x)]):
            variable.set_value(np.asarray(value, "float64"))

    def error_at(self, draw: Variable) -> Variable:
        x, whole_loss, whole_gradient = self._state
        loss, gradient = self._density.with_gradient(x, self._like)
        return loss - whole_loss + ((draw - x) * (gradient - whole_gradient)).sum()


class Watch:
    """A callback that stops the run once the fit has stood still for the last half of it.

    It also keeps the family's units and the anchor near the fit.
    """

    def __init__(self, family: Family, anchor: Anchor | None, stops: bool) -> None:
        self._family, self._anchor, self._stops = family, anchor, stops
        self._marks: list[tuple[int, np.ndarray, np.ndarray]] = []  # steps, means and deviations
        self.change = inf

    def state_dict(self) -> dict[str, Any]:
        return {"marks": [[step, mean.tolist(), sd.tolist()] for step, mean, sd in self._marks]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marks = [(step, np.array(mean), np.array(sd)) for step, mean, sd in state["marks"]]

    def __call__(self, run: RunState) -> None:
        method = trainer_of(run.optimizer).method
        self._family.rescale(getattr(method, "averages", {}))
        if self._marks and run.step < 1.18 * self._marks[-1][0]:
            return
        with method.model_in_place():
            mean, root = self._family.moments()
        if self._anchor:
            self._anchor.move_to(mean)
        sd = deviations(root)
        early = [mark for mark in self._marks if mark[0] <= run.step / 2][-1:]
        marks = early + [mark for mark in self._marks if mark[0] > run.step / 2]
        self._marks = [*marks, (run.step, mean, sd)]
        if early:
            self.change = np.max(
                [[abs(mean - m) / sd / 2, abs(np.log(s / sd))] for _, m, s in marks]
            )
            if self._stops and self.change < _TOLERANCE and run.step >= _LEAST_STEPS:
                run.stop_reason = "converged"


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
        density.explain_bad_start(start)
    names = "max_steps", "max_seconds", "max_updates"
    steps, seconds, epochs = (checked(name, options.get(name)) for name in names)
    with np.errstate(all="ignore"):
        guess = FirstGuess(gradient, flat(start), rng, steps or inf, (seconds or inf) / 2)
        guess.improve()
        root = guess.covariance_root() if full_rank else guess.deviation

    family = Family(library, guess.mean, root)
    draw, entropy = family.draw()
    loss, anchor = density.loss(density.parts_of(draw, start)) - entropy, None
    if whole and density.batched_rows() >= _ROWS_FOR_ANCHOR * len(guess.mean):
        anchor = Anchor(density, start, gradient)
        anchor.move_to(guess.mean)
        loss -= anchor.error_at(draw)
    (loss,), _ = density.with_own_generators([loss], rng)

    watch = Watch(family, anchor, stops=options.get("patience", 0) is not None)
    defaults = {
        **{"algo": "adam", "learning_rate": _rate, "average": partial(_decay, 10)},
        **{"patience": None, "restore_best": False, "on_nonfinite": "skip", "rng": next_seed(rng)},
        **({"beta2": partial(_decay, 1000)} if options.get("algo", "adam") == "adam" else {}),
    }
    given = overlaid(defaults, with_callback(options, watch))
    # The loss reads no data, so an input that it doesn't use sets the length of an epoch.
    ticks, tick = np.zeros(given.pop("train_batches", _EPOCH)), library.tensor.dvector("step")
    unlimited = (steps, seconds, epochs) == (None, None, None)
    if unlimited:
        given["max_updates"] = _MOST_STEPS // len(ticks)
    result = minimize(loss, ticks, None, family.params, [tick], batch_size=1, **given)
    if unlimited and result.stop_reason == "max_updates":
        warn(
            f"ADVI hasn't settled after {_MOST_STEPS} steps: the fit still moved by "
            f"{watch.change:.2g} deviations; raise max_steps, or use larger minibatches",
            RuntimeWarning,
        )
    return Approximation(density.model, start, *family.moments(), result, rng)
