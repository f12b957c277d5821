"""Makes the functions of `shortcut.ll`, which repeat a CPU launch on NumPy arrays with no Python between."""

import struct
from collections.abc import Callable

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.runtimes.base import Job, Shortcut
from depthwise.runtimes.cpu import runtime as cpu
from depthwise.runtimes.cpu import threads
from depthwise.runtimes.native import cpython, loader, pool

_PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "PyObject_CallNoArgs")
_RECORD = struct.Struct("10Q4q9q9q120s")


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
        *(cpython.address_of(cpython.python_function(name)) for name in _PYTHON_FUNCTIONS),
        *pool.native_each(),
        *map(id, objects),
        *(x.itemsize - 1, danger.start, danger.stop, is_elementwise),
        *_form(x),
        *_form(y),
        packed,
    )
    return Shortcut(epoch, loader.builtin("shortcut", fields, (job.program, *objects)))
