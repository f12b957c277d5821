"""The element types that tensors may have."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from depthwise.errors import ArgumentTypeError

DType: TypeAlias = Literal["float16", "bfloat16", "float32", "float64"]
HostArray: TypeAlias = NDArray[Any]

NUMPY: dict[DType, np.dtype[Any]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
ITEMSIZE: dict[DType, int] = {name: dtype.itemsize for name, dtype in NUMPY.items()}
_BY_SCALAR_TYPE: dict[type, DType] = {dtype.type: name for name, dtype in NUMPY.items()}


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` data are kept."""
    return "float64" if dtype == "float64" else "float32"


def unsupported(argument: str, found: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{argument} has type {found}; convert it to one of {', '.join(NUMPY)}")


def parse(dtype: Any, argument: str) -> DType:
    """Name a NumPy type (of either byte order), a PyTorch type or a type's name."""
    if not isinstance(dtype, np.dtype):
        if type(dtype).__module__ == "torch":
            dtype = str(dtype).removeprefix("torch.")
        try:
            dtype = np.dtype(dtype)
        except (TypeError, ValueError):
            raise unsupported(argument, repr(dtype)) from None
    name = _BY_SCALAR_TYPE.get(dtype.type)
    if name is None:
        raise unsupported(argument, dtype)
    return name
