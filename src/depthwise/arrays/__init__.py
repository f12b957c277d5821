"""Takes arrays as users have them, and makes results of the same kind."""

import importlib
import reprlib
from typing import Any

import numpy as np

from depthwise.arrays import cuda_interface, host
from depthwise.arrays.device import DEVICE, DeviceArray
from depthwise.arrays.dlpack import DLPACK
from depthwise.arrays.tensor import Kind, QuickKind, Tensor
from depthwise.dtypes import QUANTIZED, DType
from depthwise.errors import ArgumentTypeError

__all__ = ["QUICK_KINDS", "DeviceArray", "Kind", "QuickKind", "Tensor", "inspect", "inspect_bias", "inspect_operands"]

# The module here that serves each library's array class.
_LIBRARIES = {("torch", "Tensor"): "pytorch", ("cupy", "ndarray"): "cupy", ("pyopencl", "Array"): "opencl"}
# The classes seen so far whose calls can be cached. Subclasses from elsewhere may hold surprises.
QUICK_KINDS: dict[type, QuickKind] = {np.ndarray: host.NUMPY}


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _kind(array: Any) -> Kind | None:
    if isinstance(array, np.ndarray):
        return host.NUMPY
    if isinstance(array, DeviceArray):
        return DEVICE
    for base in type(array).__mro__:
        if module := _LIBRARIES.get((_library(base), base.__name__)):
            kind: Kind = importlib.import_module(f"{__name__}.{module}").KIND
            if isinstance(kind, QuickKind) and _library(type(array)) == _library(base):
                QUICK_KINDS[type(array)] = kind
            return kind
    if hasattr(array, "__dlpack__"):
        return DLPACK
    return cuda_interface.CUDA_INTERFACE if cuda_interface.is_offered(array) else None


def inspect(array: Any, name: str, dtype: DType | None = None) -> Tensor:
    """Describe an array. Lists are taken only if `dtype` says which type to give them."""
    if kind := QUICK_KINDS.get(type(array)) or _kind(array):
        return kind.inspect(array, name)
    if dtype and isinstance(array, list | tuple):
        return host.from_sequence(array, name, dtype)
    convertible = isinstance(array, memoryview) or hasattr(array, "__array__") or hasattr(array, "__array_interface__")
    if dtype and convertible:
        try:
            converted = np.asarray(array)
        except Exception as error:
            raise ArgumentTypeError(f"{name} is a {type(array).__name__} that NumPy cannot read: {error}") from error
        return host.NUMPY.inspect(converted, name)
    raise ArgumentTypeError(
        f"{name} is {reprlib.repr(array)}; give an array (NumPy, PyTorch, CuPy, PyOpenCL or any with DLPack)"
    )


def inspect_operands(x: Any, w: Any, bias: Any, name: str = "x") -> tuple[Tensor, Tensor, Tensor | None]:
    """Describe a call's inputs. Lists take the type of x, or else of w, or else float64."""
    if isinstance(x, list | tuple):
        weights = inspect(w, "w", "float64")
        data = inspect(x, name, weights.dtype)
    else:
        data = inspect(x, name, "float64")
        weights = inspect(w, "w", data.dtype)
    return data, weights, inspect_bias(bias, data.dtype)


def inspect_bias(bias: Any, data: DType) -> Tensor | None:
    return None if bias is None else inspect(bias, "bias", "int32" if data in QUANTIZED else data)
