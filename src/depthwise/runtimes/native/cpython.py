"""Parts of CPython's C interface."""

import ctypes
from typing import Any


def python_function(name: str, result: Any = None, *arguments: Any) -> Any:
    # A prototype of our own, since the attributes of `ctypes.pythonapi` are shared with other packages.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def immortal(owner: object) -> None:
    """Keep an object beyond the interpreter's clean-up, as what native threads use must be."""
    python_function("Py_IncRef", None, ctypes.py_object)(owner)
