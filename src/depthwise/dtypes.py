"""The element types that tensors may have."""

from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from depthwise.errors import ArgumentTypeError

DType: TypeAlias = Literal["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32"]
HostArray: TypeAlias = NDArray[Any]

FLOATS: tuple[DType, ...] = ("float16", "bfloat16", "float32", "float64")
QUANTIZED: tuple[DType, ...] = ("int8", "uint8")
# What x may be. The wider integers are for biases, and for weights less their zero point.
DATA = FLOATS + QUANTIZED
NUMPY: dict[DType, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in get_args(DType)
}
ITEMSIZE: dict[DType, int] = {name: dtype.itemsize for name, dtype in NUMPY.items()}
_BY_SCALAR_TYPE: dict[type, DType] = {dtype.type: name for name, dtype in NUMPY.items()} | {np.intc: "int32"}


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` data are kept."""
    return "int32" if dtype not in FLOATS else "float64" if dtype == "float64" else "float32"


def limits(dtype: DType) -> tuple[int, int]:
    """An integer type's least and greatest values."""
    info = np.iinfo(NUMPY[dtype])
    return int(info.min), int(info.max)


def unsupported(argument: str, found: object) -> ArgumentTypeError:
    quantized = "int32" if argument == "bias" else " or ".join(QUANTIZED)
    return ArgumentTypeError(
        f"{argument} has type {found}; convert it to one of {', '.join(FLOATS)}, or with quant to {quantized}"
    )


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
