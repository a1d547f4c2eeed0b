"""Training in one call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .auto import has_rule_options
from .base import Optimizer, build, rule_named, trainer_of
from .data.dataset import DEFAULT_BATCH_SIZE, Dataset, is_default
from .data.feeds import has_no_arrays
from .data.stream import is_one_shot
from .graph import Variable
from .messages import warn
from .training.result import Result
from .training.saving.files import rule_of
from .updates.options import keywords


def minimize(
    loss: Variable,
    train: Any = None,
    valid: Any = None,
    params: Any = None,
    inputs: Any = None,
    algo: str | type[Optimizer] | None = None,
    updates: Any = (),
    monitors: Any = (),
    monitor_gradients: bool = False,
    batch_size: int = DEFAULT_BATCH_SIZE,
    train_batches: int | None = None,
    valid_batches: int | None = None,
    *,
    shuffle: str | bool = "auto",
    axis: Any = 0,
    **options: Any,
) -> Result:
    """Minimize `loss`, and leave the best parameters in their shared variables.

    Args:
        loss: A scalar Theano or PyTensor expression.
        train: A :class:`Dataset` or what one takes; None if the loss has no inputs.
        valid: The same, for validation. The default is `train`.
        algo: The method's name or class. The default is ``'auto'``, or ``'rmsprop'`` if an option
            of a rule is given, such as `learning_rate`.
        train_batches: Batches in an epoch. The default is all.
        valid_batches: Batches in a validation. The default is all.
        options: Those of :class:`Optimizer`, of the rule and of the run.

    `batch_size`, `shuffle` and `axis` are as for :class:`Dataset`, and the rest as for
    :class:`Optimizer`.
    """
    if isinstance(options.get("groups"), Iterator):  # they are read twice
        options["groups"] = list(options["groups"])
    algo = _default_algo(options) if algo is None else algo
    shaping = {
        name: options.pop(name) for name in keywords(rule_named(algo), "__init__") & {*options}
    }
    shaping.update({name: options[name] for name in {"progress"} & options.keys()})
    optimizer = build(algo, loss, params, inputs, updates, monitors, monitor_gradients, **shaping)
    binding = trainer_of(optimizer).binding
    if trainer_of(optimizer).config.is_solver and is_default(batch_size):
        batch_size = 0

    def as_dataset(data: Any, name: str, batches: int | None) -> Any:
        if isinstance(data, Dataset) and shuffle not in ("auto", data.shuffling):
            warn(
                f"shuffle has no effect on {data.name}, which is a Dataset; pass it to the Dataset"
            )
        if data is None or isinstance(data, Dataset):
            return data
        if not binding.slots and has_no_arrays(data):
            return None
        rng = options.get("rng")
        return Dataset(binding.as_list(data), name, batch_size, batches, axis, rng, shuffle)

    training = as_dataset(train, "train", train_batches)
    if valid is train:
        valid = None
    if valid is None and valid_batches and not is_one_shot(train):
        valid = train
    return optimizer.minimize(training, as_dataset(valid, "valid", valid_batches), **options)


def _default_algo(options: dict[str, Any]) -> str:
    begun_by = options.get("checkpoint") and rule_of(options["checkpoint"])
    return "rmsprop" if has_rule_options(options) or begun_by == "RMSProp" else "auto"
