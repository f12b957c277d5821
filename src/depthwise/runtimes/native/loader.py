"""The library's own LLVM files, compiled and loaded."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from depthwise.runtimes.native import jit
from depthwise.runtimes.native.cpython import immortal, python_function
from depthwise.storage import blobs

_METH_FASTCALL = 0x80


@functools.cache
def code(file: str, placeholder: str, value: str) -> jit.Code:
    source = Path(__file__).with_name(file).read_text().replace(placeholder, value)
    key = ("binary", jit.identity(), source)
    if (binary := blobs.get(key)) is None:
        blobs.put(key, binary := jit.object_code(source))
    loaded = jit.Code(binary)
    immortal(loaded)
    return loaded


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Record(np.ndarray[Any, Any]):
    owners: tuple[object, ...]  # of what its addresses point to


@functools.cache
def _method(name: str) -> _Method:
    address = code(f"{name}.ll", "HEADER", str(object.__basicsize__)).address("call")
    immortal(method := _Method(name.encode(), address, _METH_FASTCALL, None))
    return method


def builtin(name: str, fields: bytes, owners: tuple[object, ...]) -> Callable[..., Any]:
    """The function `call` of an LLVM file, as a built-in one. Its `self` is an array that holds the fields."""
    record = np.frombuffer(fields, np.int64).copy().view(_Record)
    record.owners = owners
    new = python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = new(ctypes.addressof(_method(name)), record, None)
    return function
