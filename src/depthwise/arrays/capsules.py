"""DLPack capsules, read and made directly, since NumPy's own support stops at bfloat16 and at devices."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.arrays.tensor import Tensor, dense_strides, numpy_view
from depthwise.dtypes import DType

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
# The name of CUDA's default stream, in DLPack and in the CUDA array interface.
DEFAULT_STREAM = 1
_CODES: dict[DType, tuple[int, int]] = {"float16": (2, 16), "bfloat16": (4, 16), "float32": (2, 32), "float64": (2, 64)}
_CODES |= {"int8": (0, 8), "uint8": (1, 8), "int16": (0, 16), "int32": (0, 32), "int64": (0, 64)}
_CODE_NAMES = {0: "int", 1: "uint", 5: "complex", 6: "bool"}
_READ_ONLY, _COPIED = 0b01, 0b10


class _Description(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Description),
    )


_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Contents(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    writable: bool


def _open(capsule: object) -> tuple[_Description, bool]:
    """Return the description, and whether writes reach the array. Capsules before version 1 cannot say."""
    if _is_valid(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    return _Description.from_address(_contents(capsule, b"dltensor")), False


def read(capsule: object, name: str) -> Contents:
    """Read a capsule without consuming it, so that its memory lives exactly as long as it does."""
    found, writable = _open(capsule)
    dtype = next((dtype for dtype, code in _CODES.items() if code == (found.code, found.bits)), None)
    if dtype is None or found.lanes != 1:
        raise dtypes.unsupported(name, f"{_CODE_NAMES.get(found.code, 'float')}{found.bits}")
    shape, itemsize = tuple(found.shape[: found.ndim]), found.bits // 8
    strides = tuple(step * itemsize for step in found.strides[: found.ndim]) if found.strides else None
    return Contents(found.data + found.byte_offset, shape, strides or dense_strides(shape, itemsize), dtype, writable)


def make(tensor: Tensor, device: tuple[int, int], max_version: Any, is_copy: bool) -> Any:
    """Return a capsule that keeps the tensor alive.

    It is NumPy's, relabelled: NumPy's deleter is native code that any thread may call, even at exit.
    """
    carrier = numpy_view(tensor.address, tensor.shape, tensor.strides, np.dtype(f"u{tensor.itemsize}"), tensor)
    is_versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = carrier.__dlpack__(max_version=max_version) if is_versioned else carrier.__dlpack__()
    description = _open(capsule)[0]
    description.device_type, description.device_index = device
    description.code, description.bits = _CODES[tensor.dtype]
    if is_copy and _is_valid(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_contents(capsule, b"dltensor_versioned")).flags |= _COPIED
    return capsule
