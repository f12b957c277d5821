"""TFLite's convolutions, matrix products, pools and resizing."""

import struct
from functools import partial
from typing import Any

import numpy as np
import tflite

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.tflite_call import Call, Translators
from depthwise.graph.values import Value

_PADDINGS = {tflite.Padding.SAME: "same", tflite.Padding.VALID: "valid"}
_C_PADDINGS = {1: "same", 2: "valid"}


def _walk(call: Call, kind: str) -> dict[str, Any]:
    padding, *stride = call.options(kind, "Padding", "StrideH", "StrideW")
    if padding not in _PADDINGS:
        raise ModelError(f"padding is {padding}, which is neither SAME nor VALID")
    return {"padding": _PADDINGS[padding], "stride": stride, "activation": call.activation(kind)}


def _bias(call: Call, x: int = 0, place: int = 2) -> Value | None:
    """LiteRT adds an int32 bias to 8-bit sums as it is, whatever its scale says."""
    bias = call.optional(place)
    if bias and bias.is_constant and bias.dtype == "int32" and call[x].quantization and call[1].quantization:
        return Value.of(bias.array, bias.name)
    return bias


def _convolution(kind: str, axes: tuple[int, ...], call: Call) -> Value:
    shape = call.declared(1).shape
    if kind == "DepthwiseConv2D" and shape[:1] != (1,):
        raise ModelError(f"the weights have shape {shape}; it must be (1, KH, KW, filters)")
    if kind == "DepthwiseConv2D":
        call.options(kind, "DepthMultiplier")  # LiteRT too goes by the shapes, since converters have written it wrongly
    else:
        call.expect_type(kind, "QuantizedBiasType", "int32")
    w = call.apply("transpose", call[1], axes=axes)
    dilation = call.options(kind, "DilationHFactor", "DilationWFactor")
    return call.result("conv2d", call[0], w, _bias(call), dilation=dilation, **_walk(call, kind))


def _volume(call: Call) -> Value:
    walk, (stride,) = _walk(call, "Conv3D"), call.options("Conv3D", "StrideD")
    walk["stride"] = (stride, *walk["stride"])
    dilation = call.options("Conv3D", "DilationDFactor", "DilationHFactor", "DilationWFactor")
    return call.result("conv3d", call[0], call[1], _bias(call), dilation=dilation, **walk)


def _transposed(call: Call) -> Value:
    """Its inputs are the output's shape, the weights, x and the bias."""
    call.expect_type("TransposeConv", "QuantizedBiasType", "int32")
    walk, sizes = _walk(call, "TransposeConv"), call.declared(2).signature[1:3]
    if walk["padding"] == "same" and call[0].is_constant and min(walk["stride"]) > 0:
        for size, outputs, stride in zip(sizes, call[0].array.ravel()[1:3], walk["stride"], strict=False):
            if size not in (None, -(-outputs // stride)):
                raise UnsupportedError("with an output whose size does not follow from its input's")
    w = call.apply("transpose", call[1], axes=(1, 2, 3, 0))
    return call.result("conv_transpose2d", call[2], w, _bias(call, 2, 3), size=call[0], **walk)


def _transposed_with_bias(call: Call) -> Value:
    """MediaPipe's custom operator, whose options are the bytes of a C structure that has since grown."""
    options = call.custom_options
    if len(options) < 12 or any(options[12:]):
        raise UnsupportedError(f"with {len(options)} bytes of options")
    padding, across, down = struct.unpack_from("<3i", options)
    if padding not in _C_PADDINGS:
        raise ModelError(f"padding is {padding}, which is neither SAME nor VALID")
    sizes = (*call.declared(0).signature, *call.output().signature)
    size = sizes[4:] if len(sizes) == 8 and None not in sizes[1:3] + sizes[5:7] else None
    w = call.apply("transpose", call[1], axes=(1, 2, 3, 0))
    walk: dict[str, Any] = {"stride": (down, across), "padding": _C_PADDINGS[padding], "size": size and size[1:3]}
    return call.result("conv_transpose2d", call[0], w, _bias(call), **walk)


def _spatial_axes(call: Call) -> range:
    if len(shape := call.declared(1).shape) != 1 or not 0 < shape[0] < limits.RANK:
        raise ModelError(f"its blocks have shape {shape}; give a size for each spatial axis")
    return range(1, 1 + shape[0])


def _space_to_batch(call: Call) -> Value:
    padded = call.apply("pad", call.stored_as_output(0), pads=call[2], axes=_spatial_axes(call))
    return call.result("space_to_batch", padded, block=call[1])


def _batch_to_space(call: Call) -> Value:
    if dilated := _dilated(call):
        return dilated
    whole, pads = call.apply("batch_to_space", call[0], block=call[1]), call.apply("subtract", np.int32(0), call[2])
    return call.result("pad", whole, pads=pads, axes=_spatial_axes(call))


def _dilated(call: Call) -> Value | None:
    """Older converters write a dilated convolution as a plain one between SPACE_TO_BATCH_ND and its inverse."""
    tensors = call.tensors
    conv = tensors.producer(call[0], "conv2d")
    writer = tensors.writers.get(conv.inputs[0]) if conv else None
    if (
        not conv
        or not writer
        or writer.name != "SPACE_TO_BATCH_ND"
        or not tensors.producer(conv.inputs[0], "space_to_batch")
    ):
        return None
    batching = Call(tensors, writer)
    block, theirs = call[1].data, batching[1].data
    is_plain = (conv["stride"], conv["dilation"], conv["padding"]) == ((1, 1), (1, 1), ((0, 0), (0, 0)))
    if not is_plain or block is None or theirs is None or block.shape != (2,) or not np.array_equal(block, theirs):
        return None
    # To crop the output is to pad the input less.
    pads = call.apply("subtract", batching[2], call[2])
    x = call.apply("pad", batching[0], pads=pads, axes=(1, 2))
    return call.result("conv2d", x, *conv.inputs[1:], dilation=block, activation=conv["activation"])


def _fully_connected(call: Call) -> Value:
    is_shuffled, keeps_axes = call.options("FullyConnected", "WeightsFormat", "KeepNumDims")
    if is_shuffled:
        raise UnsupportedError("with shuffled weights")
    call.expect_type("FullyConnected", "QuantizedBiasType", "int32")
    call.options("FullyConnected", "AsymmetricQuantizeInputs")  # float inputs stay floats here
    shape = call.declared(1).shape
    if len(shape) != 2:
        raise ModelError(f"the weights have shape {shape}; it must be (outputs, inputs)")
    x = call[0] if keeps_axes else call.apply("reshape", call[0], shape=(-1, shape[1]))
    w = call.apply("transpose", call[1], axes=(1, 0))
    return call.result("fully_connected", x, w, _bias(call), activation=call.activation("FullyConnected"))


def _batch_matmul(call: Call) -> Value:
    call.options("BatchMatMul", "AsymmetricQuantizeInputs")  # float inputs stay floats here
    operands = []
    for place, is_transposed in enumerate(call.options("BatchMatMul", "AdjX", "AdjY")):
        rank = len(call.declared(place).shape)
        axes = (*range(rank - 2), rank - 1, rank - 2)
        operands.append(call.apply("transpose", call[place], axes=axes) if is_transposed else call[place])
    return call.result("matmul", *operands)


def _pool(operator: str, call: Call) -> Value:
    window = call.options("Pool2D", "FilterHeight", "FilterWidth")
    return call.result(operator, call.stored_as_output(0), window=window, **_walk(call, "Pool2D"))


def _resize(kind: str, mode: str, call: Call) -> Value:
    aligns_corners, is_centred = call.options(kind, "AlignCorners", "HalfPixelCenters")
    if aligns_corners and is_centred:
        raise UnsupportedError("with both align_corners and half_pixel_centers")
    centred = "half_pixel" if mode == "linear" else "tf_half_pixel"
    coordinates = "align_corners" if aligns_corners else centred if is_centred else "asymmetric"
    nearest = "round_prefer_ceil" if aligns_corners else "floor"
    x = call.stored_as_output(0)
    return call.result("resize", x, size=call[1], mode=mode, coordinates=coordinates, nearest=nearest)


TRANSLATORS: Translators = {
    "CONV_2D": partial(_convolution, "Conv2D", (1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": partial(_convolution, "DepthwiseConv2D", (1, 2, 0, 3)),
    "CONV_3D": _volume,
    "TRANSPOSE_CONV": _transposed,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "MAX_POOL_2D": partial(_pool, "max_pool"),
    "AVERAGE_POOL_2D": partial(_pool, "average_pool"),
    "RESIZE_BILINEAR": partial(_resize, "ResizeBilinear", "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "ResizeNearestNeighbor", "nearest"),
}
CUSTOM_TRANSLATORS: Translators = {"Convolution2DTransposeBias": _transposed_with_bias}
