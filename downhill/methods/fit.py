"""Where a full-batch solver ended, and how uncertain that point is."""

from __future__ import annotations

from math import isclose
from typing import Any

import numpy as np

from ..analysis.form import scaled_sums
from ..engines import Step
from ..messages import warn
from ..solvers.covariance import Inverse, inverse_curvature
from ..solvers.solver import Point
from .objective import GraphObjective
from .pacing import Runner

_KINDS = ("least_squares", "likelihood")


class Fit:
    def __init__(
        self,
        objective: GraphObjective,
        point: Point,
        runner: Runner,
        converged: bool,
        on_a_kink: bool,
    ) -> None:
        self._objective, self._point, self._runner = objective, point, runner
        self._converged, self._on_a_kink = converged, on_a_kink
        self._found: dict[str, Inverse] = {}

    @property
    def gradient_norm(self) -> float:
        free = self._objective.free(self._point)
        return float(np.linalg.norm(self._point.gradient[slice(None) if free is None else free]))

    def covariance(self, kind: str) -> np.ndarray:
        inverse = self._inverse(kind)
        for lacking, why in self._lacking(inverse):
            if lacking.any():
                names = [self._objective.name(i) for i in np.flatnonzero(lacking).tolist()]
                warn(f"no standard error for {', '.join(names[:20])}: {why}", RuntimeWarning)
        return inverse.matrix.copy()

    def standard_errors(self, kind: str) -> dict[str, Any]:
        errors = np.sqrt(self.covariance(kind).diagonal())
        layout, names = self._objective.graphs.layout, self._runner.problem.names
        return {names[param]: layout.view(errors, param) for param in layout.places}

    def summary(self, kind: str) -> str:
        from scipy import special

        inverse, x = self._inverse(kind), self._point.x
        errors = np.sqrt(inverse.matrix.diagonal())
        if kind == "least_squares":
            freedom = self._objective.residual_count() - inverse.rank
            reach, foot = special.stdtrit(freedom, 0.975), f"{freedom} degrees of freedom"
        else:
            reach, foot = special.ndtri(0.975), "errors from the Hessian"
        rows = [["", "estimate", "std. error", "2.5%", "97.5%"]]
        for i, (value, error) in enumerate(zip(x, errors)):
            figures = [value, error, value - reach * error, value + reach * error]
            rows.append([self._objective.name(i), *(f"{figure:.6g}" for figure in figures)])
            if inverse.at_bound[i] or inverse.undetermined[i]:
                rows[-1][2:] = "at a bound" if inverse.at_bound[i] else "undetermined", "", ""
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, f"loss {self._point.monitors[0]:.6g}, {foot}"])

    @staticmethod
    def _lacking(inverse: Inverse) -> list[tuple[np.ndarray, str]]:
        singular = "the Hessian is singular there, so the data can't tell it apart"
        return [(inverse.at_bound, "at a bound"), (inverse.undetermined, singular)]

    def _inverse(self, kind: str) -> Inverse:
        if kind not in _KINDS:
            raise ValueError(f"kind must be 'least_squares' or 'likelihood', found {kind!r}")
        if kind not in self._found:
            with np.errstate(all="ignore"):
                self._found[kind] = self._work_out(kind == "least_squares")
        if not self._converged:
            warn("the fit didn't converge, so its errors may mean nothing", RuntimeWarning)
        elif self._on_a_kink:
            warn(
                "the minimum lies on a kink of the loss, where errors from its curvature may mean "
                "nothing; use a bootstrap",
                RuntimeWarning,
            )
        return self._found[kind]

    def _work_out(self, least_squares: bool) -> Inverse:
        old, x = self._objective, self._point.x
        graphs = old.graphs if least_squares else old.graphs.of_the_loss()
        if least_squares and not graphs.squares:
            raise ValueError(
                "kind='least_squares' needs a loss that is a sum or a mean of squares; give "
                "residuals= with algo='lm', or use kind='likelihood'"
            )
        objective = GraphObjective(graphs, old.feed, old.box, self._runner, least_squares)
        values = self._point.conditions
        if len(values):
            if old.is_equality.any() or (values <= old.precision**0.5 * abs(values).max()).any():
                raise ValueError(
                    "errors aren't defined for parameters that a constraint ties together; write "
                    "the model in terms of free ones, as with a softmax for a simplex"
                )
            objective.weigh(0 * values, 0 * values)
        point = objective(x)
        if not isclose(point.monitors[0], self._point.monitors[0], rel_tol=old.precision**0.5):
            raise ValueError("the data has changed since this fit; ask for its errors before that")
        if not least_squares:
            self._check_is_total(objective)
            return inverse_curvature(objective, point)
        inverse = inverse_curvature(objective, point)
        freedom = objective.residual_count() - inverse.rank
        if freedom <= 0:
            raise ValueError(
                "there are no more residuals than parameters to estimate the noise from"
            )
        return inverse._replace(matrix=inverse.matrix * 2 * point.loss / freedom)

    def _check_is_total(self, objective: GraphObjective) -> None:
        problem = self._runner.problem
        loss, graphs = problem.written_loss, objective.graphs
        if graphs.pooled:
            raise ValueError("kind='likelihood' needs the data in one batch; give batch_size=0")
        pairs = scaled_sums(loss, graphs.params)
        is_mean = any(problem.rows.use(divisor).degree for _, divisor in pairs)
        if pairs and not is_mean:  # the divisor may be a constant that counts the data
            step = Step(problem.library, problem.inputs, [x for pair in pairs for x in pair])
            (((row,), _),) = self._runner.paced(step, "the count of terms").epoch(objective.feed)
            is_mean = any(n > 2 and isclose(n, by, rel_tol=1e-6) for n, by in row.reshape(-1, 2))
        if is_mean:
            raise ValueError(
                "kind='likelihood' takes the loss as the total negative log-likelihood, but this "
                "one is a mean, which would make the errors too large; use .sum()"
            )
