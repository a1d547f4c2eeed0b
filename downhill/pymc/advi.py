"""Automatic differentiation variational inference (Kucukelbir and others, 2017).

A draw is ``origin + basis @ (unit * shift + exp(log_scale) * (noise + mixing @ noise))``. Only
`shift`, `log_scale` and, at full rank, the triangle `mixing` are trained. The rest come from a
first guess, and make them all about 1 in size whatever the model's units.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import inf, log, pi
from typing import Any

import numpy as np

from .. import graph
from ..base import trainer_of
from ..graph import Variable
from ..messages import warn
from ..shortcuts import minimize
from ..training.state import RunState
from ..updates.options import overlaid
from .approximation import Approximation
from .arguments import next_seed, with_callback
from .density import Density, Point, flat
from .first_guess import FirstGuess

_EPOCH = 500  # steps
_MOST_STEPS = 1_000_000
_TOLERANCE = 0.05  # of a deviation; a mean may move twice as far


def _rate(step: Variable) -> Variable:
    return 0.05 / (1 + step / 100.0) ** 0.5


def _memory(step: Variable) -> Variable:
    """The decay of a running mean over about the last third of the steps, however many."""
    return 1 - 3 / (step + 30.0)


class Family:
    """The normal distributions among which the best is sought."""

    def __init__(self, density: Density, mean: np.ndarray, root: np.ndarray) -> None:
        self.library, size = density.library, len(mean)
        shared = self.library.shared
        self.origin, self.basis = shared(mean, "origin"), shared(root, "basis")
        self.unit = shared(np.ones(size), "unit")
        self.shift, self.log_scale = (shared(np.zeros(size), x) for x in ("shift", "log_scale"))
        self.params = [self.shift, self.log_scale]
        if root.ndim == 2:
            self.params.append(shared(np.zeros((size, size)), "mixing"))
            # A row's elements are many, and their noise adds up.
            self._triangle = np.tri(size, k=-1) / size**0.5

    def draw(self, seed: int) -> tuple[Variable, Variable]:
        """A draw, and the entropy."""
        tensor, basis, size = self.library.tensor, self.basis, len(self.origin.get_value())
        noise = self.library.normal(self.origin, seed)
        if basis.ndim == 2:
            noise += (self.params[2] * self._triangle * noise).sum(axis=1)
        offset = self.unit * self.shift + tensor.exp(self.log_scale) * noise
        diagonal = basis if basis.ndim == 1 else basis.diagonal()
        entropy = self.log_scale.sum() + tensor.log(diagonal).sum() + size * (1 + log(2 * pi)) / 2
        return self.origin + (basis * offset if basis.ndim == 1 else basis @ offset), entropy

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and a root of the covariance."""
        basis, origin = self.basis.get_value(), self.origin.get_value()
        offset = self.unit.get_value() * self.shift.get_value()
        scale = np.exp(self.log_scale.get_value())
        if basis.ndim == 1:
            return origin + basis * offset, basis * scale
        mixing = np.eye(len(scale)) + self.params[2].get_value() * self._triangle
        return origin + basis @ offset, basis * scale @ mixing


class Watch:
    """A callback that keeps `unit` near the scale, and stops the run once the fit stands still.

    Each comparison is with the fit after about half as many steps, whose noise is independent.
    """

    def __init__(self, family: Family, stops: bool) -> None:
        self._family, self._stops = family, stops
        self._marks: list[list] = []  # steps, means and deviations
        self.change = inf

    def state_dict(self) -> dict[str, Any]:
        return {"marks": [[step, *(np.asarray(x).tolist() for x in rest)] for step, *rest in self._marks]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marks = [[step, *map(np.array, rest)] for step, *rest in state["marks"]]

    def __call__(self, run: RunState) -> None:
        method = trainer_of(run.optimizer).method
        self._rescale(getattr(method, "averages", {}))
        if self._marks and run.step < 1.18 * self._marks[-1][0]:
            return
        with method.model_in_place():
            mean, root = self._family.moments()
        deviation = root if root.ndim == 1 else np.linalg.norm(root, axis=1)
        earlier = [mark for mark in self._marks if mark[0] <= run.step / 2][-1:]
        later = [mark for mark in self._marks if mark[0] > run.step / 2]
        self._marks = [*earlier, *later, [run.step, mean, deviation]]
        if earlier:
            changes = [
                np.maximum(abs(mean - old_mean) / deviation / 2, abs(np.log(old / deviation)))
                for _, old_mean, old in self._marks[:-1]
            ]
            self.change = np.max(changes)
            if self._stops and self.change < _TOLERANCE:
                run.stop_reason = run.stop_reason or "converged"

    def _rescale(self, averages: Mapping[Variable, Variable]) -> None:
        family = self._family
        unit = family.unit.get_value()
        ratio = np.exp(family.log_scale.get_value()) / unit
        if (off := abs(np.log(ratio)) > 1).any():
            ratio = np.where(off, ratio, 1)
            family.unit.set_value(unit * ratio)
            for shift in {family.shift, averages.get(family.shift, family.shift)}:
                shift.set_value(shift.get_value() / ratio)


def advi(
    density: Density,
    start: Point,
    full_rank: bool,
    rng: np.random.Generator,
    options: Mapping[str, Any],
) -> Approximation:
    family = Family(density, *_first_guess(density, start, full_rank, rng, options))
    draw, entropy = family.draw(next_seed(rng))
    loss = density.loss(density.parts_of(draw, start))
    library = density.library
    # The model's own generators, those of its minibatches, are left as they are.
    theirs = [v for v in graph.leaves([loss], {draw}) if library.is_generator(v)]
    copies = {v: library.module.shared(library.generator(next_seed(rng))) for v in theirs}
    (loss,) = graph.rebuild([loss - entropy], copies)

    watch = Watch(family, stops=options.get("patience", 0) is not None)
    defaults = {
        **{"algo": "adam", "learning_rate": _rate, "average": _memory, "on_nonfinite": "skip"},
        **{"patience": None, "restore_best": False, "rng": next_seed(rng)},
    }
    if "algo" not in options:
        defaults["beta2"] = _memory
    limited = any(options.get(x) is not None for x in ("max_steps", "max_updates", "max_seconds"))
    given = overlaid(defaults, with_callback(options, watch))
    if not limited:
        given["max_updates"] = _MOST_STEPS // _EPOCH
    # The loss reads no data, so an unused input sets the length of an epoch.
    steps, tick = np.zeros(given.pop("train_batches", _EPOCH)), library.tensor.dvector("step")
    result = minimize(loss, steps, None, family.params, [tick], batch_size=1, **given)
    if result.stop_reason == "max_updates" and not limited:
        warn(
            f"ADVI hasn't settled after {_MOST_STEPS} steps: its means or deviations still moved "
            f"by {watch.change:.2g} deviations; use larger minibatches, or raise max_steps",
            RuntimeWarning,
        )
    return Approximation(density.model, start, *family.moments(), result, rng)


def _first_guess(
    density: Density,
    start: Point,
    full_rank: bool,
    rng: np.random.Generator,
    options: Mapping[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    whole, x = density.whole, flat(start)
    gradient = (whole or density).gradient(start, engine=options.get("engine", "auto"))
    if not np.isfinite(gradient(x)[0]):
        density.explain_bad_start(start)
    with np.errstate(all="ignore"):
        limits = options.get("max_steps") or inf, (options.get("max_seconds") or inf) / 2
        guess = FirstGuess(gradient, x, rng, *limits)
        if whole:
            guess.improve()
        if not full_rank:
            return guess.mean, guess.deviation
        return guess.mean, guess.covariance_root() if whole else np.diag(guess.deviation)
