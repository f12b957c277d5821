"""Makes the functions of `shortcut.ll`, which repeat a CPU launch on NumPy arrays with no Python between."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.runtimes import cpu, native, pool, threads
from depthwise.runtimes.base import Job, Shortcut

_METH_FASTCALL = 0x80
_PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "PyObject_CallNoArgs")
_RECORD = struct.Struct("10Q4q9q9q120s")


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
def _method() -> _Method:
    code = native.code("shortcut.ll", "HEADER", str(object.__basicsize__))
    native.immortal(method := _Method(b"shortcut", code.address("call"), _METH_FASTCALL, None))
    return method


def _form(array: HostArray) -> tuple[int, ...]:
    unused = (0,) * (4 - array.ndim)
    return array.ndim, *array.shape, *unused, *array.strides, *unused


def make(
    job: Job, x: HostArray, y: HostArray, new_result: Callable[[], HostArray], danger: range, is_elementwise: bool
) -> Shortcut:
    """For arrays of the form of x and y. They meet where y's address less x's is in `danger`."""
    epoch, packed = threads.epoch, cpu.packed(job, threads.get_num_threads(), cpu.CYCLES_PER_THREAD)
    assert len(packed) == 120
    objects = (None, np.ndarray, x.dtype, new_result)
    fields = _RECORD.pack(
        *(native.address_of(native.python_function(name)) for name in _PYTHON_FUNCTIONS),
        *pool.native_each(),
        *map(id, objects),
        *(x.itemsize - 1, danger.start, danger.stop, is_elementwise),
        *_form(x),
        *_form(y),
        packed,
    )
    record = np.frombuffer(fields, np.int64).copy().view(_Record)
    record.owners = (job.program, *objects)
    new = native.python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return Shortcut(epoch, new(ctypes.addressof(_method()), record, None))
