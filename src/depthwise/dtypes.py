"""The element types that tensors may have."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from depthwise.errors import ArgumentTypeError

DType: TypeAlias = Literal["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64"]
HostArray: TypeAlias = NDArray[Any]

FLOATS: tuple[DType, ...] = ("float16", "bfloat16", "float32", "float64")
QUANTIZED: tuple[DType, ...] = ("int8", "uint8")
# What x may be. The wider integers are for biases, for weights less their zero point, and for a model's indices.
DATA = FLOATS + QUANTIZED
_NATIVE: dict[DType, np.dtype[Any]] = {name: np.dtype(name) for name in get_args(DType) if name != "bfloat16"}
ITEMSIZE: dict[DType, int] = {name: dtype.itemsize for name, dtype in _NATIVE.items()} | {"bfloat16": 2}
_BY_SCALAR_TYPE: dict[type, DType] = {dtype.type: name for name, dtype in _NATIVE.items()} | {np.intc: "int32"}


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    """bfloat16 joins when it is first asked for, since `ml_dtypes` can take a second to import."""

    def __missing__(self, name: DType) -> np.dtype[Any]:
        if name != "bfloat16":
            raise KeyError(name)
        import ml_dtypes

        _BY_SCALAR_TYPE[ml_dtypes.bfloat16] = name
        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


NUMPY = _NumpyTypes(_NATIVE)


def float_facts(dtype: DType) -> "np.finfo[Any]":
    """`np.finfo`, for bfloat16 too."""
    if dtype != "bfloat16":
        return np.finfo(NUMPY[dtype])
    import ml_dtypes

    return ml_dtypes.finfo(NUMPY[dtype])  # type: ignore[no-untyped-call]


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
        if isinstance(dtype, str) and dtype == "bfloat16":
            return "bfloat16"
        try:
            dtype = np.dtype(dtype)
        except (TypeError, ValueError):
            raise unsupported(argument, repr(dtype)) from None
    name = _BY_SCALAR_TYPE.get(dtype.type)
    if name is None and dtype.name == "bfloat16" and dtype.type is NUMPY["bfloat16"].type:
        return "bfloat16"
    if name is None:
        raise unsupported(argument, dtype)
    return name
