"""Converts between real numbers and 8-bit ones. The arithmetic is done on the host, wherever the array lives."""

from typing import Any

import numpy as np

from depthwise import arrays, dtypes, quant
from depthwise.arrays import Tensor
from depthwise.dtypes import FLOATS, QUANTIZED, DType, HostArray
from depthwise.engine import copies
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.runtimes import DeviceRuntime


def quantize(
    x: Any, scale: Any, zero_point: Any = 0, dtype: Any = "int8", *, axis: int = -1, rounding: str = "tflite"
) -> Any:
    """Return round(x / scale) + zero_point, saturated to int8 or uint8, as the same kind of array as `x`.

    scale, zero_point: one value, or one for each index along `axis`.
    rounding: ties go away from zero for "tflite", and to even for "onnx". A NaN becomes the zero point.
    """
    if getattr(x, "requires_grad", False):  # integers carry no gradient in PyTorch either
        x = x.detach()
    source, wanted = arrays.inspect(x, "x", "float64"), dtypes.parse(dtype, "dtype")
    _check_types(source, FLOATS, wanted, QUANTIZED)
    parameters = _parameters(source, scale, zero_point, wanted, axis)
    values = quant.quantized(copies.to_host(source).array, *parameters, wanted, quant.parse_rounding(rounding))
    return _like(source, values)


def dequantize(x: Any, scale: Any, zero_point: Any = 0, dtype: Any = "float32", *, axis: int = -1) -> Any:
    """Return (x − zero_point) · scale, as the same kind of array as `x`, which is int8, uint8 or int32."""
    source, wanted = arrays.inspect(x, "x", "int32"), dtypes.parse(dtype, "dtype")
    _check_types(source, (*QUANTIZED, "int32"), wanted, FLOATS)
    scales, zeros = _parameters(source, scale, zero_point, source.dtype, axis)
    with np.errstate(over="ignore"):
        values = (copies.to_host(source).array.astype(np.float64) - zeros) * scales
        return _like(source, np.asarray(values, dtypes.NUMPY[wanted]))


def _check_types(source: Tensor, sources: tuple[DType, ...], wanted: DType, results: tuple[DType, ...]) -> None:
    if source.dtype not in sources:
        raise ArgumentTypeError(f"x has type {source.dtype}; it must be one of {', '.join(sources)}")
    if wanted not in results:
        raise ArgumentTypeError(f"dtype is {wanted}; choose one of {', '.join(results)}")


def _parameters(source: Tensor, scale: Any, zero_point: Any, stored: DType, axis: Any) -> tuple[HostArray, HostArray]:
    """Return the scales and zero points, shaped to broadcast."""
    shape = source.shape
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise ArgumentTypeError(f"axis is {axis!r}; give an int")
    if not -max(1, len(shape)) <= axis < max(1, len(shape)):
        raise ArgumentError(f"axis is {axis}, and x has shape {shape}; name one of its axes")

    def along(name: str, values: tuple[float, ...]) -> HostArray:
        if len(values) == 1:
            return np.array(values[0])
        if not shape or len(values) != shape[axis]:
            raise ArgumentError(
                f"{name} has {len(values)} values, and x has shape {shape}; give one, or one for each of axis {axis}"
            )
        return np.array(values).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))

    zeros = quant.parse_integers("zero_point", zero_point, *dtypes.limits(stored))
    return along("scale", quant.parse_scales("scale", scale)), along("zero_point", zeros)


def _like(source: Tensor, values: HostArray) -> Any:
    made = arrays.inspect(values, "the result")
    result = source.kind.empty(source, made.shape, made.dtype)
    if isinstance(source.runtime, DeviceRuntime):
        made = copies.upload(made, source.runtime, source.stream)
    copies.copy(made, result, source.stream)
    return source.kind.deliver(result, source)
