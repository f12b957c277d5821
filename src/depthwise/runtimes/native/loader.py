"""Compiles and loads the library's own LLVM files, and makes Python functions of them."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from depthwise.runtimes.native import jit
from depthwise.runtimes.native.cpython import address_of, immortal, python_function
from depthwise.storage import blobs

_METH_KEYWORDS, _METH_FASTCALL = 0x02, 0x80
_new_function = python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def source(*names: str) -> str:
    """Join some of the files in this folder into one LLVM module."""
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text() for name in names)
    return text.replace("HEADER", str(object.__basicsize__))


@functools.cache
def code(*names: str) -> jit.Code:
    """Load the module that `source` gives."""
    return loaded(source(*names))


def loaded(text: str) -> jit.Code:
    """Load an LLVM module. It stays loaded, since native threads may be inside it at exit."""
    key = ("binary", jit.identity(), text)
    if (binary := blobs.get(key)) is None:
        blobs.put(key, binary := jit.object_code(text))
    immortal(module := jit.Code(binary))
    return module


@functools.cache
def symbol(module: jit.Code, name: str) -> int:
    return module.address(name)


@functools.cache
def python_functions(*names: str) -> tuple[int, ...]:
    return tuple(address_of(python_function(name)) for name in names)


class Record(np.ndarray[Any, Any]):
    """A block of 64-bit words for native code, which keeps alive the objects that they point to."""

    owners: object


def record(words: Sequence[int], owners: object = None) -> Record:
    made = np.frombuffer(struct.pack(f"{len(words)}q", *words), np.int64).view(Record)
    made.owners = owners
    return made


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _method(module: jit.Code, flags: int) -> _Method:
    immortal(method := _Method(b"run", module.address("call"), flags, None))
    return method


def builtin(module: jit.Code, fields: Record, *, takes_keywords: bool = False) -> Callable[..., Any]:
    """Return a module's function `call` as a built-in Python function, with `fields` as its `self`."""
    method = _method(module, _METH_FASTCALL | _METH_KEYWORDS * takes_keywords)
    function: Callable[..., Any] = _new_function(ctypes.addressof(method), fields, None)
    return function
