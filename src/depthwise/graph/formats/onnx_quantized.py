"""ONNX's 8-bit operators. Each QLinear one becomes its float operator between dequantize and quantize nodes."""

import math
from functools import partial

import numpy as np

from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ModelError
from depthwise.graph.formats import onnx_arithmetic, onnx_layers
from depthwise.graph.formats.files import OBJECT_BYTES, UnsupportedError
from depthwise.graph.formats.onnx_call import Call, Translators
from depthwise.graph.formats.onnx_tensors import type_name
from depthwise.graph.formats.packing import dequantize_blocks, unpack
from depthwise.graph.formats.translation import without_zeros
from depthwise.graph.values import Quantization, Value


def _parameter(call: Call, value: Value) -> HostArray:
    tensors = call.tensors
    # PyTorch writes a bias's zero points as a cast ConstantOfShape, for which the one number can stand.
    cast = tensors.producer(value, "cast")
    filled = tensors.producer(cast.inputs[0] if cast else value, "expand")
    if filled and filled.inputs[0].is_constant and not filled.inputs[0].shape:
        with np.errstate(all="ignore"):
            return filled.inputs[0].array.astype(value.dtype or filled.inputs[0].dtype)
    if (known := tensors.known(value)) is None:
        raise UnsupportedError("with computed scales or zero points")
    tensors.reader.allowance.spend(OBJECT_BYTES * known.size)
    return known


def _stored_as(call: Call, place: int, axis: int | None = None) -> tuple[Quantization, str | None]:
    """From the scale at `place` and the zero point after it, which also gives the type if it is there."""
    scales, given = _parameter(call, call[place]), call.optional(place + 1)
    zero_points = _parameter(call, given) if given else None
    if scales.ndim > 1 and scales.size > 1:
        raise UnsupportedError("in blocks")
    if axis is None and scales.size > 1:
        raise UnsupportedError("with a scale for each channel of a computed tensor")
    quantization = Quantization(without_zeros(scales), 0 if zero_points is None else zero_points, axis)
    return quantization, None if zero_points is None else zero_points.dtype.name


def _real(call: Call, place: int, axis: int | None = None) -> Value:
    """The input at `place`, which its scale and zero point follow."""
    stored_as, _ = _stored_as(call, place + 1, None if call.tensors.is_computed(call[place]) else axis)
    return call.apply("dequantize", call[place], stored_as=stored_as)


def _stored(call: Call, y: Value, place: int, like: int = 0) -> Value:
    """Without a zero point, the type is that of the input at `like`."""
    quantization, dtype = _stored_as(call, place)
    return _quantized(call, y, quantization, dtype or call.tensors.origin(call[like]).dtype or "uint8")


def _quantized(call: Call, y: Value, quantization: Quantization, dtype: str) -> Value:
    if dtype not in QUANTIZED:
        raise UnsupportedError(f"to {dtype}")
    return call.apply("quantize", y, dtype=dtype, quantization=quantization)


def _bias(call: Call, place: int, axis: int = 0) -> Value | None:
    """Its scale is the product of the scales of inputs 0 and 3."""
    if (bias := call.optional(place)) is None:
        return None
    (x, _), (w, _) = _stored_as(call, 1), _stored_as(call, 4, 0)
    with np.errstate(all="ignore"):
        scales = np.float32(x.scale) * np.array(w.scales, np.float32)
    return call.apply("dequantize", bias, stored_as=Quantization(without_zeros(scales), 0, axis))


def _quantize(call: Call) -> Value:
    call.require("block_size", 0)
    call.require("precision", 0)
    axis, stated = call.integer("axis", 1), call.integer("output_dtype", 0)
    quantization, dtype = _stored_as(call, 1, None if call.tensors.is_computed(call[0]) else axis)
    return _quantized(call, call.real(0), quantization, dtype or (type_name(stated) if stated else "uint8"))


def _expanded(call: Call) -> Value:
    """Weights in blocks, or in other than 8 bits, become floats at load."""
    (stored, scales, zeros), axis = map(call.stored, range(3)), call.integer("axis", 1)
    size, stated = call.integer("block_size", 0), call.integer("output_dtype", 0)
    if stored is None or scales is None:
        raise ModelError("it lacks its input or its scale")
    if size:
        real = dequantize_blocks(stored, scales, zeros, axis, size)
    else:
        # Each index along the axis, or else the whole, is one block.
        if scales.size > 1 and not -stored.ndim <= axis < stored.ndim:
            raise ModelError(f"it names axis {axis} of a tensor that has {stored.ndim}")
        moved = np.moveaxis(stored, axis, 0) if scales.size > 1 else stored[np.newaxis]
        rows = moved.reshape(len(moved), math.prod(moved.shape[1:]))
        real = dequantize_blocks(rows, scales, zeros, 1, rows.shape[1]).reshape(moved.shape)
        real = np.moveaxis(real, 0, axis) if scales.size > 1 else real[0]
    return call.apply("cast", real, dtype=type_name(stated) if stated else scales.dtype.name)


def _product_in_blocks(call: Call) -> Value:
    """ONNX Runtime's MatMulNBits. Each output's weights are a row of bytes, and so are its zero points."""
    terms, outputs, size, bits = *map(call.integer, ("K", "N", "block_size")), call.integer("bits", 4)
    call.require("weight_prepacked", 0)
    call.integer("accuracy_level", 0)  # which allows less precision, and does not ask for it
    packed, scales, zeros = map(call.stored, (1, 2, 3))
    if bits not in (2, 4, 8) or packed is None or scales is None or not packed.size:
        raise UnsupportedError(f"with {bits} bits" if bits not in (2, 4, 8) else "without weights")
    blocks = -(-terms // size) if min(terms, outputs, size) > 0 else 0
    if packed.dtype != np.uint8 or 8 * packed.size != outputs * blocks * size * bits or packed.size % outputs:
        raise ModelError(f"its weights have shape {packed.shape}, which does not suit K, N, bits and block_size")
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1)
    elif zeros.dtype == np.uint8 and not zeros.size % outputs:
        zeros = unpack(zeros.reshape(outputs, zeros.size // outputs), bits, False)[:, :blocks]
    w = dequantize_blocks(unpack(packed.reshape(outputs, -1), bits, False)[:, :terms], scales, zeros, 1, size)
    return call.apply("fully_connected", call.real(0), w.T, call.optional(5))


def _dequantize(call: Call) -> Value:
    if call.integer("block_size", 0) or call.is_narrow(0):
        return _expanded(call)
    y, stated = _real(call, 0, call.integer("axis", 1)), call.integer("output_dtype", 0)
    dtype = type_name(stated) if stated else _parameter(call, call[1]).dtype.name
    return y if dtype == "float32" else call.apply("cast", y, dtype=dtype)


def _convolution(call: Call) -> Value:
    call.require("channels_last", 0)
    return _stored(call, onnx_layers.convolution(call, _real(call, 0), _real(call, 3, 0), _bias(call, 8)), 6)


def _gemm(call: Call) -> Value:
    b, alpha = _real(call, 3, 0 if call.integer("transB", 0) else 1), call.number("alpha", 1)
    y = onnx_layers.gemm(call, _real(call, 0), b, _bias(call, 6, -1), alpha, alpha)
    return _stored(call, y, 7) if call.optional(7) else y


def _binary(operator: str, call: Call) -> Value:
    return _stored(call, call.apply(operator, _real(call, 0), _real(call, 3, -1)), 6)


def _activation(kind: str, call: Call) -> Value:
    return _stored(call, onnx_arithmetic.activation(kind, call, _real(call, 0)), 3)


def _average_pool(call: Call) -> Value:
    if not call.integer("channels_last", 0):
        return _stored(call, onnx_layers.average_pool(call, _real(call, 0)), 3)
    rank = len(call.integers("kernel_shape") or ()) + 2
    y = onnx_layers.average_pool(call, call.apply("transpose", _real(call, 0), axes=(0, rank - 1, *range(1, rank - 1))))
    return _stored(call, call.apply("transpose", y, axes=(0, *range(2, rank), 1)), 3)


def _global_average_pool(call: Call) -> Value:
    is_channels_last = bool(call.integer("channels_last", 0))
    return _stored(call, onnx_layers.global_pool(call, "mean", _real(call, 0), is_channels_last), 3)


def _mean(call: Call) -> Value:
    return _stored(call, onnx_arithmetic.reduction("mean", call, _real(call, 0), call.integers("axes")), 3)


def _softmax(call: Call) -> Value:
    return _stored(call, onnx_arithmetic.softmax(call, _real(call, 0), call.integer("opset")), 3)


def _concat(call: Call) -> Value:
    if call.input_count < 5 or call.input_count % 3 != 2:
        raise ModelError(f"it has {call.input_count} inputs; it takes two, and then three for each part")
    parts = [_real(call, place) for place in range(2, call.input_count, 3)]
    return _stored(call, call.apply("concatenate", *parts, axis=call.integer("axis")), 0, like=2)


_STANDARD: Translators = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize, "QLinearConv": _convolution}
_MICROSOFT: Translators = {
    **_STANDARD,
    "MatMulNBits": _product_in_blocks,
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, "add"),
    "QLinearMul": partial(_binary, "multiply"),
    "QLinearSigmoid": partial(_activation, "Sigmoid"),
    "QLinearLeakyRelu": partial(_activation, "LeakyRelu"),
    "QLinearAveragePool": _average_pool,
    "QLinearGlobalAveragePool": _global_average_pool,
    "QLinearReduceMean": _mean,
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
}
TRANSLATORS: Translators = {
    **_STANDARD,
    "QLinearMatMul": partial(_binary, "matmul"),
    **{f"com.microsoft.{name}": translator for name, translator in _MICROSOFT.items()},
}
