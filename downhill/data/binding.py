"""Matching arrays to a model's inputs, and saying what is wrong when they don't."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Optional

import numpy as np

from ..graph import Library, Variable
from .arrays import check_indexes, is_array, is_sparse, numbers

#: An input, and its axis that holds the rows.
RowPlace = tuple[Variable, int]
BatchShapes = tuple[tuple[Optional[int], tuple[int, ...]], ...]


@cache
def _sparse_class(format: str) -> Any:
    import scipy.sparse

    return getattr(scipy.sparse, f"{format}_matrix")


class Slot:
    """One input of the model."""

    def __init__(self, library: Library, variable: Variable) -> None:
        self.variable = variable
        self.dtype = np.dtype(variable.dtype)
        self.ndim = variable.ndim
        self.format = variable.type.format if library.is_sparse(variable) else None
        declared = getattr(variable.type, "shape", None)
        if declared is None:
            declared = [1 if flag else None for flag in getattr(variable.type, "broadcastable", ())]
        self.fixed = [(axis, size) for axis, size in enumerate(declared) if size is not None]
        #: The names of the columns in the first frame, which is the order that the weights have.
        self.columns: list[str] | None = None

    def answers_to(self, key: Any) -> bool:
        if isinstance(key, str):
            return key == self.variable.name
        return key is getattr(self.variable.tag, "stands_for", self.variable)

    def admit(self, array: Any, label: str) -> Any:
        """`array` as numbers that this input can take. It is not cast, so not copied."""
        if type(array) is not np.ndarray or array.dtype != self.dtype:
            array = numbers(self._in_known_order(array, label), label)
            self._check_values(array.data if is_sparse(array) else array, label)
        if array.ndim != self.ndim:
            raise ValueError(
                f"{label} has shape {array.shape}, but input {self.variable} has ndim "
                f"{self.ndim}; reshape it, or give the data by name if the order is wrong"
            )
        return array

    def check_shape(self, shape: Sequence[int], label: str) -> None:
        for axis, size in self.fixed:
            if shape[axis] != size:
                raise ValueError(
                    f"{label} gives a batch of shape {tuple(shape)}, but input {self.variable} is "
                    f"declared with size {size} on axis {axis}; change the data or batch_size"
                )

    def cast(self, batch: Any) -> Any:
        """An admitted batch as exactly this input's type."""
        if self.format:
            kind = _sparse_class(self.format)
            exact = type(batch) is kind and batch.dtype == self.dtype
            return batch if exact else kind(batch, dtype=self.dtype)
        batch = np.asarray(batch.toarray() if is_sparse(batch) else batch, self.dtype, order="C")
        return batch if batch.flags.aligned else batch.copy()

    def _in_known_order(self, frame: Any, label: str) -> Any:
        if not (hasattr(frame, "iloc") and frame.ndim == 2):
            return frame
        names, known = list(map(str, frame.columns)), self.columns
        if known is None or len(known) != len(names) or not set(known) & set(names):
            self.columns = known = names
        if sorted(names) == sorted(known) and len(set(names)) == len(names):
            return frame if names == known else frame.iloc[:, list(map(names.index, known))]
        if any(new != old and new in known for old, new in zip(known, names)):
            raise ValueError(
                f"{label} has the columns {names}, but input {self.variable} has had {known}; "
                "give the same ones, or pair them by position with .to_numpy()"
            )
        return frame

    def _check_values(self, values: np.ndarray, label: str) -> None:
        inexact = self.dtype.kind in "fc"  # may round
        if np.can_cast(values.dtype, self.dtype, "same_kind" if inexact else "safe"):
            return
        flags = ["external_loop", "buffered", "zerosize_ok"]
        for part in np.nditer(values, flags, buffersize=1 << 16):  # type: ignore[arg-type]
            with np.errstate(invalid="ignore"):
                changed = np.real(part).astype(self.dtype) != part
            if changed.any():
                raise ValueError(
                    f"{label} holds {np.asarray(part)[changed][0]}, which input {self.variable} "
                    f"of dtype {self.dtype} can't represent; fix the data, the order of the "
                    "arrays or the input's dtype"
                )


class Binding:
    """All the inputs of the model.

    Args:
        find_rows: Given the `axis` option, the input and the axis that count a batch's rows.
    """

    def __init__(
        self,
        library: Library,
        inputs: Sequence[Variable],
        find_rows: Callable[[Any], RowPlace | None] | None = None,
    ) -> None:
        self.inputs, self.find_rows = list(inputs), find_rows
        self.slots = [Slot(library, variable) for variable in inputs]
        self.casts = [slot.cast for slot in self.slots]
        self._simple = not any(slot.format or slot.fixed for slot in self.slots)
        self._types = [(slot.dtype, slot.ndim) for slot in self.slots]

    def as_list(self, data: Any) -> Any:
        """A list of arrays, if `data` is a bare array, a plain list of one input's numbers, a
        number for each input, or a frame with a column for each."""
        names = [variable.name for variable in self.inputs]
        if all(slot.ndim == 1 for slot in self.slots) and hasattr(data, "columns"):
            missing = [str(name) for name in names if name not in data.columns]
            if missing:
                raise ValueError(
                    f"the frame has no column for input {', '.join(missing)}; name each input "
                    "after its column, or give a list with one series for each"
                )
            return [data[name] for name in names]
        if is_array(data) or np.isscalar(data):
            return [np.asarray(data) if np.isscalar(data) else data]
        if isinstance(data, (list, tuple)) and not any(slot.ndim for slot in self.slots):
            return [np.asarray(x) if np.isscalar(x) else x for x in data]
        if len(self.slots) == 1 and isinstance(data, (list, tuple)) and len(data):
            first, depth = data, 0
            while isinstance(first, (list, tuple)) and len(first):
                first, depth = first[0], depth + 1
            if np.isscalar(first) and depth == self.slots[0].ndim:
                return [data]
        return data

    def holds_whole_arrays(self, data: Any) -> bool:
        """Whether a list can only be meant as one array for each input, and not as batches."""
        if not (isinstance(data, (list, tuple)) and len(data) == len(self.slots) > 1):
            return False
        if any(is_array(x) and not hasattr(x, "columns") or np.isscalar(x) for x in data):
            return True
        return any(is_array(x) for x in data) and any(slot.ndim > 1 for slot in self.slots)

    def positions(self, keys: Sequence[Any] | None, count: int, name: str) -> Sequence[int]:
        """For each input, which of `count` arrays is its own. `keys` are their names, if any."""
        if keys is None and count == len(self.slots):
            return range(count)
        inputs = self.inputs
        listed = ", ".join(map(str, inputs)) or "none"
        if keys is None:
            raise ValueError(
                f"{name} has {count} array(s) for {len(inputs)} input(s) ({listed}); give one each"
            )
        found = {}
        for position, key in enumerate(keys):
            matches = [slot.variable for slot in self.slots if slot.answers_to(key)]
            if len(matches) != 1 or matches[0] in found:
                raise ValueError(f"{name}: {key!r} must name exactly one input, once ({listed})")
            found[matches[0]] = position
        for variable in inputs:
            if variable not in found:
                raise ValueError(f"{name} has no array for input {variable}; add one")
        return [found[variable] for variable in inputs]

    def batch(self, batch: Any, name: str) -> list[Any]:
        """One batch in any of the forms users give, as exactly the inputs' types."""
        if self._simple and type(batch) in (list, tuple) and len(batch) == len(self._types):
            for array, (dtype, ndim) in zip(batch, self._types):
                exact = type(array) is np.ndarray and array.dtype is dtype and array.ndim == ndim
                if not (exact and array.flags.carray):
                    break
            else:
                return list(batch)
        if isinstance(batch, Mapping) and not is_array(batch):
            arrays, keys = list(batch.values()), list(batch)
        else:
            arrays, keys = list(self.as_list(() if batch is None else batch)), None
        check_indexes(arrays, name)
        typed = []
        for slot, position in zip(self.slots, self.positions(keys, len(arrays), name)):
            label = f"array {position} of {name}"
            typed.append(slot.cast(slot.admit(arrays[position], label)))
            slot.check_shape(typed[-1].shape, label)
        return typed
