"""Groups, bounds and constraints: what is said about particular parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from .. import graph
from ..constraints import Projection, non_negative, simplex
from ..graph import Variable
from .arguments import fitted
from .problem import Problem

Limits = tuple[Any, Any]  # each an array or None


_ROUNDS = 20  # of Dykstra's method
_PROBE = 1e-3  # the length of a trial step, relative to the parameter's largest element


class Restrictions:
    """Attributes:
    options: Each group's own options.
    group_of: A parameter's place in `options`.
    data: The shared variables that a Dataset has held. They are never trained.
    """

    def __init__(
        self,
        problem: Problem,
        groups: Iterable[Mapping[str, Any]] | None = None,
        bounds: Mapping[Any, tuple] | None = None,
        constraints: Mapping[Any, Callable[[Variable], Variable]] | None = None,
        data: Iterable[Variable] = (),
    ) -> None:
        self.problem = problem
        groups = groups if groups is None or isinstance(groups, Mapping) else list(groups)
        self.given: dict[str, Any] = {
            "groups": groups,
            "bounds": bounds,
            "constraints": constraints,
        }
        self.data = set(data)
        self.options: list[dict[str, Any]] = []
        self.group_of: dict[Variable, int] = {}
        self.frozen: set[Variable] = set(data)
        for group in [groups] if isinstance(groups, Mapping) else groups or ():
            self._add_group(group)
        self.bounds: dict[Variable, Limits] = {}
        for key, limits in _entries("bounds", bounds, "(low, high)"):
            for param in self._select("bounds", key):
                self.bounds[param] = _limits(param, limits, self.bounds.get(param, (None, None)))
        self.constraints: dict[Variable, list[Callable[[Variable], Variable]]] = {}
        for key, function in _entries("constraints", constraints, "function"):
            if not callable(function):
                raise TypeError(f"constraints: the entry for {key} must be a function of its value")
            for param in self._select("constraints", key):
                named = isinstance(function, type) and issubclass(function, Projection)
                self.constraints.setdefault(param, []).append(function() if named else function)
        for param, functions in list(self.constraints.items()):
            if functions == [non_negative()]:  # a bound by another name
                self.bounds[param] = _limits(param, (0, None), self.bounds.get(param, (None, None)))
                del self.constraints[param]

    def replaced(self, **changes: Any) -> Restrictions:
        return Restrictions(self.problem, **{**self.given, "data": self.data, **changes})

    @property
    def trained(self) -> list[Variable]:
        trained = [param for param in self.problem.params if param not in self.frozen]
        if not trained:
            raise ValueError("every parameter is frozen or is data; leave at least one to train")
        return trained

    def bound(self, param: Variable, value: Variable) -> Variable:
        library = self.problem.library
        low, high = self.bounds.get(param, (None, None))
        if low is not None:
            value = library.tensor.maximum(value, library.constant(low, param.dtype))
        if high is not None:
            value = library.tensor.minimum(value, library.constant(high, param.dtype))
        return value

    def project(self, param: Variable, value: Variable) -> Variable:
        """The nearest to `value` that keeps to both the parameter's constraints and its bounds."""
        if param in self.constraints:
            value = fitted("constraints", self._nearest(param, value), param)
        return self.problem.library.conform(self.bound(param, value), param)

    def as_conditions(self) -> tuple[dict[Variable, Limits], list[Variable], list[Variable]]:
        """The bounds, with the constraints as further bounds, equalities and inequalities."""
        bounds = dict(self.bounds)
        equalities: list[Variable] = []
        inequalities: list[Variable] = []
        for param in filter(self.constraints.__contains__, self.trained):
            for function in self.constraints[param]:
                if not isinstance(function, Projection):
                    raise ValueError(
                        "constraints: a full-batch solver takes only the shipped ones; "
                        "state yours with equalities= or inequalities="
                    )
                zero, positive = function.conditions(param)
                equalities, inequalities = equalities + zero, inequalities + positive
                if isinstance(function, simplex):
                    bounds[param] = _limits(param, (0, None), bounds.get(param, (None, None)))
        return bounds, equalities, inequalities

    def finite_at_bounds(self, param: Variable, point: Variable, gradient: Variable) -> Variable:
        """An infinite slope where `point` is on a bound, as of a root at 0, becomes ±1."""
        library, tensor = self.problem.library, self.problem.library.tensor
        for limit in self.bounds.get(param, ()):
            if limit is not None:
                there = tensor.eq(point, library.constant(limit, param.dtype))
                gradient = tensor.switch(
                    there & tensor.isinf(gradient), library.sign(gradient), gradient
                )
        return gradient

    def allowed_part(self, param: Variable, point: Variable, gradient: Variable) -> Variable:
        """The part of `gradient` that the constraints let the parameter follow from `point`.

        A rule that scales each element by itself would turn the rest into a sideways push, and
        settle away from the minimum. This is the gradient mapping of Nesterov (2004).
        """
        tensor = self.problem.library.tensor
        point, slope = point.astype("float64"), gradient.astype("float64")
        reach, steepest = (tensor.maximum(_largest(x), 1e-150) for x in (point, slope))
        length = _PROBE * reach / steepest
        moved = self._nearest(param, point) - self._nearest(param, point - length * slope)
        part = tensor.switch(self._is_at_rest(param), moved / length, slope)
        return self.problem.library.conform(part, param)

    def move_inside(self) -> None:
        """Put each trained parameter within its bounds and constraints."""
        evaluate = self.problem.library.evaluate
        for param in {*self.bounds, *self.constraints} - self.frozen:
            start = param.get_value()
            inside = np.asarray(evaluate(self.bound(param, param)), start.dtype)
            if param in self.constraints:
                param.set_value(evaluate(self._constrained(param, param)).astype(start.dtype))
                if evaluate(self._is_at_rest(param)):
                    inside = evaluate(
                        self.project(param, self.problem.library.constant(start, param.dtype))
                    )
            at_rest = param in self.constraints and np.allclose(inside, start, rtol=1e-6, atol=0)
            param.set_value(start if at_rest else inside, borrow=True)

    def _constrained(self, param: Variable, value: Variable) -> Variable:
        for constraint in self.constraints[param]:
            value = self.problem.library.tensor.as_tensor_variable(constraint(value))
            fitted("constraints", value, param)
        return value

    def _is_at_rest(self, param: Variable) -> Variable:
        """Whether the constraints leave the parameter where it is, as a projection would.

        A function that shrinks or shifts it at every step is applied as it is.
        """
        if all(isinstance(function, Projection) for function in self.constraints[param]):
            return self.problem.library.constant(True, "bool")
        return _largest(self._constrained(param, param) - param) <= 1e-4 * _largest(param)

    def _nearest(self, param: Variable, value: Variable) -> Variable:
        functions = self.constraints[param]
        if param not in self.bounds:
            return self._constrained(param, value)
        if len(functions) == 1 and isinstance(functions[0], simplex):
            shape = param.get_value(borrow=True).shape
            return functions[0].within(value, shape, *self.bounds[param])
        # Dykstra (1983): project on each set in turn, first giving back what it took last time.
        point, from_bounds, from_constraints = value, 0, 0
        for _ in range(_ROUNDS):
            bounded = self.bound(param, point + from_bounds)
            from_bounds = point + from_bounds - bounded
            point = self._constrained(param, bounded + from_constraints)
            from_constraints = bounded + from_constraints - point
        in_turn = self._constrained(param, value)
        return self.bound(
            param, self.problem.library.tensor.switch(self._is_at_rest(param), point, in_turn)
        )

    def _add_group(self, group: Mapping[str, Any]) -> None:
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError("groups: each must be a dict such as {'params': 'b*', 'momentum': 0}")
        options = dict(group)
        params = self._select("groups", options.pop("params"))
        if options.pop("frozen", False):
            self.frozen.update(params)
        for param in params:
            if param in self.group_of:
                raise ValueError(f"groups: {param} is in two groups; keep it in one")
            self.group_of[param] = len(self.options)
        self.options.append(options)

    def _select(self, argument: str, key: Any) -> list[Variable]:
        names = self.problem.names
        return select({param: names[param] for param in self.problem.params}, argument, key)


def select(names: Mapping[Variable, str], argument: str, key: Any) -> list[Variable]:
    """The variables that one of them, a name pattern or a collection of such stands for."""
    if isinstance(key, str):
        found = [v for v, name in names.items() if key == name or fnmatchcase(v.name or name, key)]
    elif graph.is_variable(key):
        found = [key] if key in names else []
    elif isinstance(key, Iterable):
        found = list(dict.fromkeys(v for part in key for v in select(names, argument, part)))
    else:
        found = []
    if not found:
        raise ValueError(
            f"{argument}: {key!r} matches no parameter; choose from {', '.join(names.values())}"
        )
    return found


def _largest(x: Variable) -> Variable:
    return abs(x).max() if x.ndim else abs(x)


def _entries(argument: str, given: Any, form: str) -> Iterable[tuple[Any, Any]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{argument} is a {type(given).__name__}; give {{parameter: {form}}}")
    return (given or {}).items()


def _limits(param: Variable, limits: Any, earlier: Limits) -> Limits:
    """`limits` as arrays, narrowed by the `earlier` ones of the same parameter."""
    shape = param.get_value(borrow=True).shape
    try:
        low, high = (None if x is None else np.asarray(x, float) for x in limits)
        if earlier[0] is not None:
            low = earlier[0] if low is None else np.maximum(low, earlier[0])
        if earlier[1] is not None:
            high = earlier[1] if high is None else np.minimum(high, earlier[1])
        lowest = np.broadcast_to(-np.inf if low is None else low, shape)
        highest = np.broadcast_to(np.inf if high is None else high, shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds for {param} must be (low, high), each None, a number or an array that "
            f"broadcasts to {shape}"
        ) from None
    if not (lowest <= highest).all():
        raise ValueError(f"bounds for {param}: low must be at most high, found {limits}")
    inner = _rounded(low, param.dtype, np.inf), _rounded(high, param.dtype, -np.inf)
    crossed = low is not None and high is not None and (inner[0] > inner[1]).any()
    return (low, high) if crossed else inner


def _rounded(limit: Any, dtype: str, inwards: float) -> Any:
    """The nearest value of `dtype` that keeps to `limit`."""
    if limit is None:
        return None
    with np.errstate(over="ignore"):
        near = limit.astype(dtype)
    outside = near < limit if inwards > 0 else near > limit
    return np.where(outside, np.nextafter(near, np.asarray(inwards, dtype)), near).astype(float)
