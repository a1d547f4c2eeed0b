"""Whether the point where a solver stopped is a minimum."""

from __future__ import annotations

from math import isfinite, sqrt

import numpy as np

from .models import DenseModel, IterativeModel, by_curvature, exact_products
from .solver import CONVERGED, Objective, Outcome, Point

STALLED = Outcome(
    "stalled",
    "no step lowers the loss, though its gradient isn't zero, so this may not be its minimum; if "
    "the loss jumps here, give that limit as bounds, smooth any kinks, and use float64",
)
_NO_MINIMUM = (
    "the loss has no minimum: it only levels out as {} move further, as it does when a classifier "
    "separates its data; add a penalty, a prior or bounds"
)
_PLATEAU = "{} ran off to where the loss is flat, which is no minimum; start nearer, or add bounds"
_SADDLE = "the gradient is zero at a saddle, as when all weights are 0; start from random ones"
_FAR = 1e3  # times a parameter's first size


def is_negligible(objective: Objective, point: Point, model: DenseModel | IterativeModel) -> bool:
    """Whether the gradient promises no more than the loss's rounding hides.

    What it promises is g'H⁻¹g / 2, which is the same in any units of the parameters. Measured
    against the rounding, it doesn't depend on the scale of the loss either.
    """
    if model.newton is None or not model.convex:
        return False
    fall = model.newton.fall
    return fall <= objective.precision**0.75 * abs(point.loss) or fall <= 100 * noise(
        objective, point
    )


def noise(objective: Objective, point: Point) -> float:
    """How much the loss changes when the parameters change in their last bits.

    Of two opposite changes the smaller counts, since the other may cross a jump.
    """
    nudges = objective.precision * np.random.RandomState(0).choice(
        [-4, -2, 2, 4], (3, len(point.x))
    )
    most = objective.precision * abs(point.loss)
    for nudge in nudges:
        nearby = (objective(objective.inside(point.x * (1 + way * nudge))) for way in (-1, 1))
        changes = [abs(other.loss - point.loss) for other in nearby if isfinite(other.loss)]
        most = max(most, min(changes, default=0))
    return most


def judged(objective: Objective, point: Point, origin: np.ndarray, model: object) -> Outcome:
    """For a point whose gradient is negligible, as it also is far along a slope that levels out."""
    if not point.gradient.any() and _falls_nearby(objective, point):
        return Outcome("stalled", _SADDLE)
    moves = [point.x - origin]
    if isinstance(model, DenseModel):
        parts = model.parts_of(moves[0])
        flat = model.values * parts * parts <= 1e4 * objective.precision * abs(point.loss)
        if flat.any() and not flat.all():
            moves.append((parts * flat).dot(model.directions))
    for move in filter(np.any, moves):
        if complaint := _flat_beyond(objective, point, move):
            return _blaming(objective, complaint, move / np.maximum(abs(origin), 1))
    growth = point.x / np.maximum(abs(origin), 1)
    if abs(growth).max() > _FAR and (
        is_on_a_plateau(objective, point, model)
        or down_the_valley(objective, point, model, objective.precision**0.7)
    ):
        return _blaming(objective, _PLATEAU, growth)
    return CONVERGED


def _falls_nearby(objective: Objective, point: Point) -> bool:
    """Without a gradient, a model that is made from products with it sees no curvature at all."""
    rng, sizes = np.random.RandomState(0), objective.precision**0.2 * np.maximum(abs(point.x), 1)
    nearby = (objective.inside(point.x + sizes * rng.randn(len(sizes))) for _ in range(12))
    lower = point.loss - 1e3 * objective.precision * abs(point.loss)
    return bool(point.loss) and any(objective(x).loss < lower for x in nearby)


def _blaming(objective: Objective, complaint: str, weights: np.ndarray) -> Outcome:
    moved = np.flatnonzero(abs(weights) > 0.2 * abs(weights).max())[:5]
    return Outcome("stalled", complaint.format(", ".join(map(objective.name, moved))))


def off_the_plateau(objective: Objective, point: Point, model: object) -> Point | None:
    """A better point, if shrinking the parameters that have no effect here leads to one.

    A start that is too far out, such as a rate of 1000 in an exponential, leaves them no gradient.
    """
    if not isinstance(model, DenseModel):
        return None
    sensitivity = model.values.dot((model.directions * model.scale**2 * point.x) ** 2)
    idle = np.flatnonzero((sensitivity < 1e-8 * abs(point.loss)) & (point.x != 0))
    best = point
    for chosen in [idle, *idle[:10, None]] if len(idle) else []:
        x = point.x.copy()
        for _ in range(20):
            x[chosen] /= 2
            trial = objective(objective.inside(x.copy()))
            if trial.loss < best.loss and isfinite(trial.gradient.sum()):
                best = trial
    return best if point.loss - best.loss > objective.precision**0.5 * abs(point.loss) else None


def down_the_valley(objective: Objective, point: Point, model: object, gain: float) -> Point | None:
    """A point that is lower by the fraction `gain`, if an ill-conditioned model hides one.

    Its scale may be out of date. And in a narrow valley that bends, its least curvature is mostly
    rounding, so one parameter is moved and held while the others find the floor again.
    """
    if not (isinstance(model, DenseModel) and model.condition > objective.precision**-0.5):
        return None
    x, free, target = point.x, objective.free(point), point.loss - gain * abs(point.loss)
    if found := _newton_below(objective, point, free, target):
        return found
    weakest = model.directions[abs(model.values).argmin()]
    relative = abs(np.divide(weakest, x, out=np.zeros_like(x), where=x != 0))
    others = (np.arange(len(x)) != relative.argmax()) & (True if free is None else free)
    for fraction in (0.2, -0.2) if relative.any() and others.any() else ():
        start = objective(objective.inside(x + fraction / relative.max() * weakest))
        if found := _newton_below(objective, start, others, target):
            return found
    return None


def _newton_below(
    objective: Objective, point: Point, free: np.ndarray | None, target: float
) -> Point | None:
    """A point below `target`, if a few whole Newton steps from `point` reach one."""
    for _ in range(8):
        if not isfinite(point.loss + point.gradient.sum()):
            break
        if point.loss < target:
            return point
        products = exact_products(objective, point)
        step = DenseModel(products, point, free, by_curvature, objective.precision).newton
        if step is None or point.loss - 2 * step.fall > target:
            break
        point = objective(objective.inside(point.x + step.move))
    return None


def is_on_a_plateau(objective: Objective, point: Point, model: object) -> bool:
    """Whether the loss is nearly flat in some direction here, and not all along it.

    Collinear columns leave a direction that is flat all along, which does no harm.
    """
    if not isinstance(model, DenseModel):
        return False
    size, slight = np.linalg.norm(model.scale * point.x), 1e-6 * abs(point.loss)
    if not (size and model.values.min() * size * size < slight):
        return False
    move = size * model.directions[model.values.argmin()]
    ends = (objective(objective.inside(point.x + way * move)) for way in (-1, 1))
    return not all(abs(end.loss - point.loss) <= slight for end in ends)


def _flat_beyond(objective: Objective, point: Point, move: np.ndarray) -> str | None:
    """What is wrong, if the loss never rises beyond the end of `move`.

    A hinge is flat beyond its minimum too, but it comes down steeply, and not as an exponential.
    """
    margin = 1e3 * objective.precision * abs(point.loss)

    def rise(fraction: float) -> float:
        return objective(objective.inside(point.x + (fraction - 1) * move)).loss - point.loss

    far = point.x + move
    if not (np.array_equal(objective.inside(far), far) and rise(2) <= margin):
        return None
    whole = rise(0)
    if not whole > 1e3 * margin:
        return _PLATEAU if whole < -1e3 * margin else None
    margin = max(margin, objective.precision * whole)
    steep, flat = 0.0, 1.0
    for _ in range(40):
        middle = (steep + flat) / 2
        steep, flat = (middle, flat) if rise(middle) > margin else (steep, middle)
    if rise(0.9 * flat) < sqrt(margin * whole):
        return _NO_MINIMUM
    level = point.loss and max(abs(rise(1.3)), abs(rise(2))) <= margin
    return _PLATEAU if level and objective.smooth else None
