"""A model's log density and its named values, as functions of the unconstrained ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.dist_math import SplineWrapper
from pymc.logprob.basic import transformed_conditional_logp
from pymc.variational.minibatch_rv import MinibatchRandomVariable

from .. import graph
from ..functional import function
from ..graph import Variable
from ..methods.layout import Layout
from .arguments import next_seed

#: The unconstrained values, by name and in the model's order.
Point = dict[str, np.ndarray]
T = TypeVar("T")


class Density:
    """It lives on its model and keeps what has been compiled, until the model gains a variable.

    Attributes:
        variables: PyMC's placeholders for the unconstrained values, by name.
        transformed: The names among those that the user didn't give, such as ``sigma_log__``.
    """

    def __init__(self, model: Any, all_rows: bool = False) -> None:
        """With `all_rows`, each minibatch stands for the array that it is drawn from."""
        self.model, self.parts, self._all_rows = model, _parts(model), all_rows
        self.variables = {value.name: value for value in model.value_vars}
        if not self.variables:
            raise ValueError("the model has no free variable; give it at least one prior")
        self.transformed = self.variables.keys() - {rv.name for rv in model.free_RVs}
        self.library = graph.library_of(*model.value_vars)
        self._kept: dict[Any, Any] = {}

    def __reduce__(self) -> tuple:
        return tuple, ()  # a copy of the model starts afresh

    def kept(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def free(self, chosen: Any) -> list[str]:
        """The names of the unconstrained values behind the `chosen` variables, or of all."""
        model, names = self.model, list(self.variables)
        if chosen is not None:
            chosen = chosen if isinstance(chosen, (list, tuple)) else [chosen]
            given = [getattr(variable, "name", variable) for variable in chosen]
            roots = [self.variables[x] if x in self.variables else model[x] for x in given]
            used = graph.leaves(model.replace_rvs_by_values(roots))
            names = [name for name in names if self.variables[name] in used]
            if not names:
                raise ValueError("vars holds no free variable of the model; list some, or omit it")
        if discrete := [name for name in names if "float" not in self.variables[name].dtype]:
            raise ValueError(
                f"{', '.join(discrete)} is discrete, so the density has no gradient for it; sum it "
                "out, as pm.Mixture and pymc_extras.marginalize do, or use pm.sample"
            )
        return names

    def seeded(self, inputs: list, outputs: list, engine: str = "auto") -> Callable[..., list]:
        """A function whose first argument is the seed of any draws that it makes."""
        outputs, generators = self.with_own_generators(outputs, np.random.default_rng())
        compute = function(inputs, outputs, engine=engine)

        def call(seed: int, *values: np.ndarray) -> list:
            for i, generator in enumerate(generators):
                generator.set_value(self.library.generator(seed + i))
            return compute(*values)

        return call

    def with_own_generators(
        self, outputs: Sequence[Variable], rng: np.random.Generator
    ) -> tuple[list[Variable], list[Variable]]:
        """`outputs` with new random generators, so that the model's stay as they are; and those."""
        library = self.library
        old = filter(library.is_generator, graph.leaves(outputs))
        new = {v: type(v)(v.type, library.generator(next_seed(rng)), False) for v in old}
        return graph.rebuild(outputs, dict(new)), list(new.values())

    # Graphs.

    def at(self, expressions: Sequence[Variable], values: Mapping[str, Variable]) -> list[Variable]:
        copies = {}
        for name, variable in self.variables.items():
            value = self.library.tensor.cast(values[name], variable.dtype)
            copies[variable] = variable.type.filter_variable(value)
        return graph.rebuild(expressions, copies)

    def loss(self, values: Mapping[str, Variable], jacobian: bool = True) -> Variable:
        """The negative log density."""
        return -self.at([self.logp(jacobian)], values)[0]

    def logp(self, jacobian: bool) -> Variable:
        def make() -> Variable:
            return graph.rebuild([self._logp(jacobian)], {}, _without_spline)[0]

        return self.kept(("logp", jacobian), make)

    def _logp(self, jacobian: bool) -> Variable:
        model, terms = self.model, _terms(self.model)
        batched = [x for x in terms if self._all_rows and _minibatches([x], model)]
        total = model.logp([x for x in terms if x not in batched], jacobian)
        if not batched:
            return total
        # The rows go in before the density is derived, which may build in their number.
        rvs = graph.rebuild(batched, {}, _all_rows)
        data = graph.rebuild([model.rvs_to_values[x] for x in batched], {}, _all_rows)
        logps = transformed_conditional_logp(
            rvs,
            rvs_to_values={**model.rvs_to_values, **dict(zip(rvs, data))},
            rvs_to_transforms={**model.rvs_to_transforms, **dict.fromkeys(rvs)},
        )
        return total + sum(logp.sum() for logp in logps)

    def jacobian_slopes(self, values: Mapping[str, Variable], name: str) -> np.ndarray:
        """The gradient of the log Jacobian of one variable's transform, at the shared `values`."""

        def make() -> Callable[[], np.ndarray]:
            model, variable = self.model, self.variables[name]
            rv = model.values_to_rvs[variable]
            logs = model.rvs_to_transforms[rv].log_jac_det(variable, *rv.owner.inputs)
            logs = as_tensors(self.at(model.replace_rvs_by_values([logs]), values))
            (total,) = self.library.stabilize([logs[0].sum()])
            (slopes,) = self.library.gradients(total, [values[name]])
            return function([], values[name].zeros_like() if slopes is None else slopes)

        return self.kept(("jacobian", values[name]), make)()

    def parts_of(self, vector: Variable, point: Point) -> dict[str, Any]:
        """A symbolic or NumPy `vector`, cut into the shapes of `point`."""
        holders = {name: self.library.shared(value) for name, value in point.items()}
        layout = Layout(list(holders.values()))
        return {name: layout.view(vector, holder) for name, holder in holders.items()}

    def names_where(self, flags: np.ndarray, point: Point) -> str:
        """For a message: the values that have any of the `flags`, laid out like `point`."""
        return ", ".join(name for name, x in self.parts_of(flags, point).items() if x.any())

    def with_gradient(self, vector: Variable, point: Point) -> list[Variable]:
        (loss,) = self.library.stabilize([self.loss(self.parts_of(vector, point))])
        return [loss, self.library.module.grad(loss, vector, disconnected_inputs="ignore")]

    def gradient(self, point: Point, engine: str = "auto") -> Callable[..., list]:
        """A function that gives the loss and its gradient at a vector laid out like `point`.

        Each call takes the same minibatch, if there are any.
        """

        def make() -> Callable[..., list]:
            x = self.library.tensor.dvector("x")
            return partial(self.seeded([x], self.with_gradient(x, point), engine), 0)

        return self.kept(("gradient", shapes_of(point), engine), make)

    # Named values.

    @cached_property
    def _named(self) -> list[Variable]:
        return self.model.unobserved_value_vars

    def values_at(self, point: Point) -> dict[str, np.ndarray]:
        """All that PyMC records of a point: constrained, unconstrained and deterministic."""
        return {name: x[0, ...] for name, x in self.values_for(flat(point)[None], point).items()}

    def values_for(self, vectors: np.ndarray, point: Point) -> dict[str, np.ndarray]:
        """The same for each row of `vectors`, which are laid out like `point`."""

        def make() -> Callable[..., list]:
            x = self.library.tensor.dvector("x")
            named = graph.rebuild(self._named, {}, _all_rows if self._all_rows else None)
            outputs = self.at(named, self.parts_of(x, point))
            return function([x], as_tensors(outputs))

        columns = zip(*map(self.kept(("values", shapes_of(point)), make), vectors))
        return {variable.name: np.stack(x) for variable, x in zip(self._named, columns)}

    # Minibatches.

    @cached_property
    def whole(self) -> Density | None:
        """The same on all rows at once; or None, unless each batched term has a `total_size`."""
        model = self.model
        batched = [x for x in _terms(model) if _minibatches([x], model)]
        if not batched:
            return self
        scaled = [x for x in model.observed_RVs if isinstance(x.owner.op, MinibatchRandomVariable)]
        if not set(batched) <= set(scaled):
            return None
        whole = Density(model, all_rows=True)
        try:
            whole.logp(True)
        except (AssertionError, ValueError):  # the size of a batch is written into the model
            return None
        return whole

    def batched_rows(self) -> int:
        """How many rows the minibatches are drawn from."""
        batches = _minibatches(_terms(self.model), self.model)
        return sum(int(self.library.evaluate(node.inputs[0].shape[0])) for node in batches)

    def on_all_rows(self, purpose: str) -> Density:
        if self.whole is None:
            raise ValueError(
                f"{purpose} needs the density of all rows, and a term that reads a pm.Minibatch "
                "has no total_size or has a fixed shape; change that, or give it the whole data"
            )
        return self.whole


def density_of(model: Any) -> Density:
    if not (model is None or hasattr(model, "free_RVs")):
        raise TypeError(
            f"the first argument must be a PyMC model, found {model!r}; give the others by name"
        )
    model = pm.modelcontext(model)
    density, parts = vars(model).get("downhill density"), _parts(model)
    if not (density and density.model is model and [*map(id, density.parts)] == [*map(id, parts)]):
        density = vars(model)["downhill density"] = Density(model)
    return density


def flat(point: Point) -> np.ndarray:
    return np.concatenate([value.ravel() for value in point.values()], dtype=np.float64)


def shapes_of(point: Point) -> tuple:
    return tuple(value.shape for value in point.values())


def as_tensors(expressions: Sequence[Variable]) -> list[Variable]:
    return [x.values if hasattr(x.type, "dims") else x for x in expressions]


def _all_rows(node: Any) -> list[Variable] | None:
    return list(node.inputs) if isinstance(node.op, MinibatchOp) else None


def _without_spline(node: Any) -> Variable | None:
    """That of `pm.Interpolated` is SciPy's, which has no native code and no second derivative."""
    if not isinstance(node.op, SplineWrapper):
        return None
    spline, (x,) = node.op.spline, node.inputs
    knots, heights = spline.get_knots(), spline.get_coeffs()
    if len(knots) != len(heights) or spline.ext != 1:  # it isn't linear, with zeros beyond its ends
        return None
    return x.type.filter_variable(pt.interp(x, knots, heights, 0, 0).astype(x.dtype))


def _terms(model: Any) -> list[Variable]:
    """PyMC 5's `sample_posterior_predictive` lists the observed ones in the model a second time."""
    return list(dict.fromkeys([*model.basic_RVs, *model.potentials]))


def _parts(model: Any) -> list[Any]:
    """What the density and the start are made of."""
    tables = model.rvs_to_values, model.rvs_to_transforms, model.rvs_to_initial_values
    entries = [entry for table in tables for entry in table.values()]
    return [*_terms(model), *model.deterministics, *entries]


def _minibatches(terms: Sequence[Variable], model: Any) -> list[Any]:
    roots = [*terms, *(model.rvs_to_values.get(term, term) for term in terms)]
    return [node for node in graph.nodes(roots) if isinstance(node.op, MinibatchOp)]
