"""NumPy arrays, and whatever NumPy can turn into one."""

import ctypes
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from depthwise import dtypes, runtimes
from depthwise.arrays.tensor import Kind, QuickKind, Tensor
from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from depthwise.problem.arguments import Shape
from depthwise.problem.layer import FULL_ALIGNMENT

_CACHE_LINE, _PAGE = 64, 4096
# The C library starts large arrays just past a page boundary. A result that began a line or two further into its page
# would make a kernel's loads wait for its last stores, since CPUs first compare only the place in the page.
_LARGE_BYTES, _BEFORE_PAGE = 64 << 10, 128
# NumPy's C interface fixes the data pointer as the first field after the object header. Indexed by an
# array's own address in words, this gives `array.ctypes.data` at a twentieth of the cost.
_DATA_FIELDS: Any = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_WORD = ctypes.sizeof(ctypes.c_size_t)


def _address(array: HostArray) -> int:
    address: int = _DATA_FIELDS[id(array) // _WORD]
    return address


def host_tensor(kind: Kind, array: Any, view: HostArray, name: str) -> Tensor:
    dtype = dtypes.parse(view.dtype, name)
    runtime = runtimes.get("cpu")
    return Tensor(
        kind, array, runtime, _address(view), view.shape, view.strides, dtype, view.flags.writeable, host=view
    )


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> tuple[HostArray, int]:
    """Return an array that starts on a cache line, so that no vector straddles two, and its address."""
    nbytes = math.prod(shape) * dtype.itemsize
    block = _CACHE_LINE if nbytes < _LARGE_BYTES else _PAGE
    try:
        storage = np.empty(nbytes + block, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(f"there is no memory for a {dtype} array of shape {shape}") from error
    start = _address(storage)
    skip = -(start + _BEFORE_PAGE) % block
    return np.ndarray(shape, dtype, storage, skip), start + skip


class _Numpy(QuickKind):
    address_of = staticmethod(_address)

    def inspect(self, array: Any, name: str) -> Tensor:
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            raise ArgumentError(f"{name} has masked elements; fill them first, with {name}.filled(0)")
        return host_tensor(self, array, np.asarray(array), name)

    def empty(self, like: Tensor | None, shape: Shape, dtype: DType) -> Tensor:
        return self.inspect(aligned_empty(shape, dtypes.NUMPY[dtype])[0], "the result")

    def signature(self, array: Any) -> tuple[Hashable, int]:
        address = _DATA_FIELDS[id(array) // _WORD]
        return (array.shape, array.strides, array.dtype, array.flags.writeable, address % FULL_ALIGNMENT), address

    def maker(self, like: Tensor, shape: Shape, dtype: DType, is_temporary: bool = False) -> Callable[[], Any]:
        numpy_type = dtypes.NUMPY[dtype]
        return lambda: aligned_empty(shape, numpy_type)[0]


NUMPY = _Numpy()


def from_sequence(values: Any, name: str, dtype: DType) -> Tensor:
    """Describe nested lists of numbers, which have no type of their own."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} is no regular nest of numbers ({error}); give an array") from None
    if array.dtype.kind in "iuf" or array.dtype == dtypes.NUMPY["bfloat16"]:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(dtypes.NUMPY[dtype])
        if dtype not in dtypes.FLOATS and not np.array_equal(converted, array):
            raise ArgumentError(f"{name} holds values that {dtype} cannot; give integers within {dtypes.limits(dtype)}")
        return NUMPY.inspect(converted, name)
    raise ArgumentTypeError(f"{name} holds values of type {array.dtype}; it must hold real numbers")
