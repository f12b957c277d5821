"""The library's own LLVM files, and the parts of CPython's C interface that they call."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from depthwise.runtimes import jit
from depthwise.storage import blobs


def python_function(name: str, result: Any = None, *arguments: Any) -> Any:
    # A prototype of our own, since the attributes of `ctypes.pythonapi` are shared with other packages.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def immortal(owner: object) -> None:
    """Native threads run until the process ends, so what they use must outlive the interpreter's clean-up."""
    python_function("Py_IncRef", None, ctypes.py_object)(owner)


@functools.cache
def code(file: str, placeholder: str, value: str) -> jit.Code:
    source = Path(__file__).with_name(file).read_text().replace(placeholder, value)
    key = ("binary", jit.identity(), source)
    if (binary := blobs.get(key)) is None:
        blobs.put(key, binary := jit.object_code(source))
    loaded = jit.Code(binary)
    immortal(loaded)
    return loaded
