"""The kinds of array that users hold, handled without importing pandas or SciPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from .. import graph


def is_sparse(array: Any) -> bool:
    return hasattr(array, "tocsr")


def is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def current(array: Any) -> Any:
    """What a shared variable holds now; anything else as it is."""
    return array.get_value(borrow=True) if graph.is_shared(array) else array


def sliceable(array: Any, label: str) -> Any:
    """`array` in a form that batches can be cut from, of the same kind if possible."""
    if is_sparse(array):
        return array if array.format in ("csr", "csc") else array.tocsr()
    if graph.is_shared(array):
        return array
    return array if is_array(array) and not graph.is_variable(array) else numbers(array, label)


def numbers(array: Any, label: str) -> Any:
    """`array` as a NumPy array or a sparse matrix of numbers, not copied if it is one."""
    array = current(array)
    if graph.is_variable(array):
        if not all(map(graph.is_shared, graph.leaves([array]))):
            raise TypeError(f"{label} is the symbolic variable {array}; give its values instead")
        return graph.library_of(array).evaluate(array)  # such as a cast of shared labels
    if is_sparse(array):
        return sliceable(array, label)
    try:
        if isinstance(array, np.ma.MaskedArray) and array.mask.any():
            return np.where(array.mask, np.nan, array.data)
        values = np.asarray(array, dtype=object if isinstance(array, (list, tuple)) else None)
        if values.dtype == object and hasattr(array, "isna"):
            values = np.where(np.asarray(array.isna()), np.nan, values)
        if values.dtype == object:
            if any(np.ndim(item) for item in values.flat[:1]):
                raise ValueError("its rows differ in length")
            values = np.array(values.tolist())
        if values.dtype.kind not in "biufc":
            raise ValueError(f"its dtype is {values.dtype}")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{label} is not an array of numbers ({error}); convert it first") from None
    return values


def cut(array: Any, axis: int, rows: slice | np.ndarray) -> Any:
    """The given rows of `array` along `axis`, as an array of the same kind."""
    index = (*[slice(None)] * axis, rows) if axis else rows
    return getattr(array, "iloc", array)[index]


def row_windows(matrix: Any, starts: Iterable[int], size: int) -> Iterator[Any]:
    """Views of `size` rows of a CSR matrix. SciPy's slicing takes longer than a small step."""
    kind, attributes = type(matrix), vars(matrix[:size])
    for start in starts:
        ends = matrix.indptr[start : start + size + 1]
        span = slice(ends[0], ends[-1])
        batch = object.__new__(kind)
        vars(batch).update(
            attributes, data=matrix.data[span], indices=matrix.indices[span], indptr=ends - ends[0]
        )
        yield batch


def is_memory_mapped(array: Any) -> bool:
    while array is not None and type(array).__name__ not in ("memmap", "mmap"):
        array = getattr(array, "base", None) if not isinstance(array, memoryview) else array.obj
    return array is not None


def check_indexes(arrays: Iterable[Any], name: str) -> None:
    """Rows are paired by position. pandas would pair these by label, and so differently."""
    indexes = [array.index for array in arrays if hasattr(array, "iloc")]
    for first, other in combinations(indexes, 2):
        if len(first) != len(other) or first.equals(other):
            continue
        if first.isin(other).all() and other.isin(first).all():
            raise ValueError(
                f"{name}: two of the arrays have the same labels in their index, in different "
                "orders; align them with .loc, or pair them by position with .to_numpy()"
            )


def has_sorted_labels(array: Any, axis: int, size: int) -> bool:
    """Whether `array` is a few long runs of equal rows, so that most batches hold only one."""
    if is_sparse(array) or array.ndim > 2:
        return False
    rows = np.moveaxis(array, axis, 0)
    if (rows[0] != rows[1]).any():  # the quick answer for nearly every array
        return False
    starts = np.flatnonzero((rows[1:] != rows[:-1]).reshape(len(rows) - 1, -1).any(axis=1)) + 1
    if not 0 < len(starts) < len(rows) / size:
        return False
    return len(np.unique(rows[np.r_[0, starts]], axis=0)) == len(starts) + 1


def all_finite(array: Any) -> bool:
    values = array.data if is_sparse(array) else array
    return not values.size or bool(np.isfinite([values.min(), values.max()]).all())
