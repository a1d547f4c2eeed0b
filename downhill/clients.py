"""All that downhill knows of particular libraries: theanets, pytensor-ml and PyMC.

None of them is imported unless the user's graph came from it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import PureWindowsPath
from typing import Any

from . import graph
from .graph import Variable
from .messages import calling_packages


def called_by_theanets() -> bool:
    """theanets forwards all of its own keywords, `weight_decay` too, which it has applied."""
    return "theanets" in calling_packages()


def is_data(variable: Variable) -> bool:
    """Whether PyMC made this shared variable for data or for the length of a dimension.

    It has no class of its own. Only the record of where it was made tells.
    """
    frames = [frame for trace in getattr(variable.tag, "trace", ()) for frame in trace[-1:]]
    return any(
        function in ("Data", "add_coord") and "pymc" in PureWindowsPath(path).parts
        for path, _, function, *_ in frames
    )


def is_untrainable(variable: Variable) -> bool:
    """Whether pytensor-ml marks it so, as it does running statistics."""
    return _is_of_pytensor_ml(variable) and type(variable).__name__ == "NonTrainableParameter"


def keeps_first_axis(node: Any) -> bool:
    """Whether this is a convolution or a pooling of pytensor-ml, which treats each image alone."""
    return _is_of_pytensor_ml(node.op) and type(node.op).__name__ in ("ConvLayer", "PoolLayer")


def for_training(
    outputs: Sequence[Variable], written: Container[Variable]
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """`outputs` as pytensor-ml would train them, and the updates that the layers in the first
    one make by themselves, apart from those that are `written` already."""
    if not _uses_pytensor_ml(outputs):
        return list(outputs), {}
    from pytensor_ml.pytensorf import collect, rewrite

    outputs, carried = rewrite.carry_scan_statistics(rewrite.hoist_scan_draws(outputs))
    updates = {
        **collect.collect_clock_updates(outputs[0]),
        **collect.collect_non_trainable_updates(outputs[0]),
        **carried,
    }
    return list(outputs), {v: new for v, new in updates.items() if v not in written}


def for_prediction(outputs: Sequence[Variable]) -> list[Variable]:
    """`outputs` without pytensor-ml's dropout, and with its stored batch statistics."""
    if not _uses_pytensor_ml(outputs):
        return list(outputs)
    from pytensor_ml.pytensorf import rewrite_for_prediction

    return list(rewrite_for_prediction(list(outputs)))


def _uses_pytensor_ml(outputs: Sequence[Variable]) -> bool:
    parts = [*graph.leaves(outputs), *(node.op for node in graph.nodes(outputs))]
    return any(map(_is_of_pytensor_ml, parts))


def _is_of_pytensor_ml(part: Any) -> bool:
    return type(part).__module__.startswith("pytensor_ml.")
