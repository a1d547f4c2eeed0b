"""The optimizer that users see, and the graph that it evaluates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import graph
from ..adaptive.moments import whole
from ..base import Optimizer
from ..graph import Variable
from ..updates.builder import Updates
from ..updates.hyper import is_on
from ..updates.options import warn
from ..updates.rule import Pairs
from .descent import Descent
from .layout import Layout
from .run import LBFGSRun

_IGNORED = ("momentum", "max_gradient_norm", "max_gradient_elem", "max_global_norm", "average")


class LBFGS(Optimizer):
    r"""Limited-memory BFGS, for a loss that gives the same value each time: no rate to tune.

    The inverse Hessian :math:`H` is estimated from the last `memory` (20) steps :math:`s` and the
    changes :math:`y` of the gradient over them. A line search finds :math:`\alpha`:

    .. math::
        H \leftarrow \left(I - \frac{s y^T}{y^T s}\right) H \left(I - \frac{y s^T}{y^T s}\right)
        + \frac{s s^T}{y^T s}, \qquad p \leftarrow p - \alpha H \nabla L(p)

    An epoch is one iteration on the mean loss over all of the data, however it is batched. The
    search keeps to `bounds`, and backs off from a point where the loss isn't finite. The run stops
    with ``'converged'`` when the loss no longer falls by more than its rounding error.
    `max_updates` defaults to 100,000.
    `learning_rate` is ignored, and :math:`\alpha` is reported in its place.

    Liu and Nocedal (1989), "On the limited memory BFGS method for large scale optimization".
    """

    _run_class = LBFGSRun
    _compiling = False
    weight_decay: Any

    def _prepare(self, memory: int = 20, **options: Any) -> None:
        self.memory = whole("memory", memory, 1)
        super()._prepare(**options)
        if is_on(self.weight_decay):
            raise ValueError("lbfgs can't take weight_decay; add the penalty to the loss")
        for name in _IGNORED:
            if is_on(getattr(self, name)):
                warn(f"lbfgs ignores {name}: its line search chooses the steps")
        # What the shared stages of a step would act on is a sum of gradients here.
        vars(self).update(dict.fromkeys(_IGNORED, 0), accumulate=1, lazy=False)
        if self.on_nonfinite == "skip":
            self.on_nonfinite = "stop"

    def get_updates(self, **options: Any) -> Pairs:
        """Not available: an iteration evaluates the loss a varying number of times."""
        if not self._compiling:
            raise TypeError("lbfgs has a line search and no fixed step; use minimize or iterate")
        self._check_problem()
        return self._sums().items()

    def reset(self) -> None:
        self._loaded = None
        if self._compiled_for is not None:
            self._storage.set_value(np.zeros_like(self._storage.get_value(borrow=True)))

    def _options(self, given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
        # Along a valley with no end, the loss can creep down for millions of iterations.
        return super()._options(given, **{"max_updates": 100_000, **defaults})

    def _check_problem(self) -> None:
        problem = self._problem
        if set(problem.generators) & set(graph.leaves([problem.loss])):
            raise ValueError(
                "lbfgs needs a deterministic loss, and this one makes random draws; take out the "
                "dropout or sampling, or use an algo such as 'adam'"
            )
        if problem.state:
            raise ValueError(
                f"lbfgs tries many points in each iteration, so it can't apply the updates of "
                f"{problem.state[0]}; leave out updates, or use an algo such as 'adam'"
            )
        if self._restrictions.constraints:
            raise ValueError(
                "lbfgs can't take constraints; use bounds, or write the constraint into the loss"
            )

    def _sums(self) -> Updates:
        """Add a batch's gradient, monitors and 1, each times its size, to the vector `_total`.

        They are taken at the vector `_trial`, so the parameters never hold a rejected point.
        """
        builder, problem, tensor = self._set_stages(), self._problem, self._tensor
        self._layout = layout = Layout(builder.params)
        self._trial = builder.state("trial", np.zeros(layout.size))
        for param in builder.params:
            builder.point[param] = self._library.conform(layout.view(self._trial, param), param)
        gradients = {param: problem.gradients[param] for param in builder.params}
        parts = builder.at_point({**gradients, **problem.monitors, **problem.gradient_monitors})
        flat = [tensor.cast(part, "float64").flatten() for part in parts.values()]
        self._total = builder.state(
            "total", np.zeros(layout.size + len(parts) - len(gradients) + 1)
        )
        batch = tensor.concatenate([*flat, np.ones(1)]) * builder.batch_size
        return {self._total: self._total + batch}

    def _compile(self, options: dict[str, Any], axis: int) -> None:
        old = self._trainer.state.get("memory")
        self._compiling = True
        try:
            super()._compile(options, axis)
        finally:
            self._compiling = False
        # The graph never touches it, but as part of the trainer's state it is checkpointed.
        length = Descent.length(self._layout.size, self.memory)
        if old is None or old.get_value(borrow=True).size != length:
            old = self._library.shared(np.zeros(length), "memory")
        self._storage: Variable = old
        self._trainer.state["memory"] = old

    def _start(self, train: Any, valid: Any, *args: Any) -> LBFGSRun:
        run = super()._start(train, valid, *args)
        assert isinstance(run, LBFGSRun)
        problem = self._problem
        run.validates_itself = (valid is None or valid is train) and (
            list(problem.valid_monitors.items()) == list(problem.monitors.items())
        )
        return run
