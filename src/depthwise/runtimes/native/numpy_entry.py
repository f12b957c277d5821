"""Makes the functions of `numpy_entry.ll`, which check two NumPy arrays and run a layer with no Python between."""

from collections.abc import Callable
from typing import Any

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.runtimes.base import NativeEntry
from depthwise.runtimes.native import loader

_PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "PyObject_CallNoArgs")


def _form(array: HostArray) -> tuple[int, ...]:
    unused = (0,) * (5 - array.ndim)
    return array.ndim, *array.shape, *unused, *array.strides, *unused


def make(
    native: NativeEntry, x: HostArray, y: HostArray, new_y: Callable[[], HostArray], overlap: range, in_place: bool
) -> Callable[[Any, Any], Any]:
    """Return a function of (x, out) that gives the result, or None for arrays of another form than these.

    It also declines if y's address less x's is in `overlap`, unless they are one array and `in_place` allows that.
    """
    objects = (None, np.ndarray, x.dtype, new_y)
    fields = [
        *loader.python_functions(*_PYTHON_FUNCTIONS),
        *(native.function, native.table),
        *map(id, objects),
        *(x.itemsize - 1, overlap.start, overlap.stop, in_place),
        *_form(x),
        *_form(y),
    ]
    return loader.builtin(loader.code("numpy_entry"), loader.record(fields, (native, objects)))
