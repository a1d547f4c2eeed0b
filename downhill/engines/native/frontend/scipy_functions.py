"""The addresses of C functions that SciPy exports, so that kernels can call them directly."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(capsule: Any) -> int:
    return _pointer_in(capsule, _name_of(capsule))


def lapack_address(name: str, dtype: np.dtype) -> int:
    from scipy.linalg import cython_lapack

    return _address(cython_lapack.__pyx_capi__[("s" if dtype == "float32" else "d") + name])


@cache
def special_address(name: str, arguments: int) -> int:
    """Of the variant of a special function that takes and returns doubles."""
    from scipy.special import cython_special

    signature = f"double ({'double, ' * arguments}int __pyx_skip_dispatch)".encode()
    return next(
        _address(capsule)
        for key, capsule in cython_special.__pyx_capi__.items()
        if key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name
        and _name_of(capsule) == signature
    )
