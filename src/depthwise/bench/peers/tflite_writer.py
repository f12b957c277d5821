"""Build a TFLite flatbuffer that holds one depthwise operator, in float32 or 8 bits."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from depthwise.bench.layer import NO_PADDING, Layer
from depthwise.bench.peers import UnavailableError
from depthwise.bench.quantization import bias_scales
from depthwise.bench.workload import Workload
from depthwise.dtypes import HostArray
from depthwise.graph.formats.files import TFLITE_IDENTIFIER
from depthwise.graph.formats.tflite_container import ACTIVATIONS, TYPES

_SCHEMA_VERSION = 3
_VERSION_WITH_DILATION, _VERSION_WITH_INT8 = 2, 3
_DATA_ALIGNMENT = 16
_ACTIVATION_CODES = {activation: code for code, activation in ACTIVATIONS.items()}
_TYPE_CODES: dict[str, int] = {name: code for code, name in TYPES.items()}


def single_layer_model(workload: Workload) -> bytes:
    """The layer's padding must be "same" or none, which is all that the format can say."""
    layer, batch = workload.layer, workload.settings.batch
    dtype, bias_dtype = workload.settings.dtype, "int32" if workload.quant else "float32"
    source, weights, sums, result = _quantizations(workload)
    # XNNPACK declines an operator that has no bias.
    bias = np.zeros(layer.out_channels, bias_dtype) if workload.bias is None else workload.bias
    builder = flatbuffers.Builder()
    buffers = [_buffer(builder, values) for values in (None, workload.weights, bias)]
    tensors = [
        _tensor(builder, (batch, *layer.size, layer.channels), dtype, 0, source),
        _tensor(builder, (1, *workload.weights.shape), dtype, 1, weights),
        _tensor(builder, bias.shape, bias_dtype, 2, sums),
        _tensor(builder, (batch, *layer.output_size, layer.out_channels), dtype, 0, result),
    ]
    graphs = _tables(builder, [_graph(builder, tensors, _operator(builder, layer))])
    codes = _tables(
        builder, [_operator_code(builder, _VERSION_WITH_INT8 if dtype == "int8" else _VERSION_WITH_DILATION)]
    )
    buffer_vector = _tables(builder, buffers)
    tflite.ModelStart(builder)
    tflite.ModelAddVersion(builder, _SCHEMA_VERSION)
    tflite.ModelAddOperatorCodes(builder, codes)
    tflite.ModelAddSubgraphs(builder, graphs)
    tflite.ModelAddBuffers(builder, buffer_vector)
    builder.Finish(tflite.ModelEnd(builder), file_identifier=TFLITE_IDENTIFIER)
    return bytes(builder.Output())


def _quantizations(workload: Workload) -> list[tuple[Any, Any] | None]:
    """The scales and zero points of the input, weights, bias and output."""
    quant, dtype = workload.quant, workload.settings.dtype
    if quant is None:
        return [None] * 4
    scales, zeros = quant.weights
    is_usual = not any(zeros) if dtype == "int8" else len(scales or ()) == len(zeros) == 1
    if workload.weights.dtype != dtype or not is_usual:
        wanted = "symmetric int8 weights" if dtype == "int8" else "uint8 weights with one scale"
        raise UnavailableError(f"LiteRT takes {dtype} data only with {wanted}")
    return [quant.input, (scales, zeros[0]), (bias_scales(quant), 0), quant.output]


def _integers(builder: flatbuffers.Builder, values: Sequence[int]) -> int:
    return int(builder.CreateNumpyVector(np.array(values, np.int32)))


def _tables(builder: flatbuffers.Builder, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())


def _buffer(builder: flatbuffers.Builder, values: HostArray | None) -> int:
    data = None
    if values is not None:
        raw = values.astype(values.dtype.newbyteorder("<")).tobytes()
        builder.Prep(_DATA_ALIGNMENT, len(raw))
        data = builder.CreateByteVector(raw)
    tflite.BufferStart(builder)
    if data is not None:
        tflite.BufferAddData(builder, data)
    return int(tflite.BufferEnd(builder))


def _quantization(builder: flatbuffers.Builder, scale: Any, zero_point: int, axis: int) -> int:
    values = np.array(scale, np.float32, ndmin=1)
    scales, zeros = (builder.CreateNumpyVector(each) for each in (values, np.full(values.size, zero_point, np.int64)))
    tflite.QuantizationParametersStart(builder)
    tflite.QuantizationParametersAddScale(builder, scales)
    tflite.QuantizationParametersAddZeroPoint(builder, zeros)
    tflite.QuantizationParametersAddQuantizedDimension(builder, axis if values.size > 1 else 0)
    return int(tflite.QuantizationParametersEnd(builder))


def _tensor(
    builder: flatbuffers.Builder, shape: Sequence[int], dtype: str, buffer: int, quantization: tuple[Any, Any] | None
) -> int:
    sizes = _integers(builder, shape)
    parameters = _quantization(builder, *quantization, axis=len(shape) - 1) if quantization else None
    tflite.TensorStart(builder)
    tflite.TensorAddShape(builder, sizes)
    tflite.TensorAddType(builder, _TYPE_CODES[dtype])
    if parameters is not None:
        tflite.TensorAddQuantization(builder, parameters)
    tflite.TensorAddBuffer(builder, buffer)
    return int(tflite.TensorEnd(builder))


def _options(builder: flatbuffers.Builder, layer: Layer) -> int:
    if layer.activation not in _ACTIVATION_CODES:
        raise UnavailableError(f"it cannot fuse {layer.activation.name}")
    padding = tflite.Padding.VALID if layer.padding == NO_PADDING else tflite.Padding.SAME
    tflite.DepthwiseConv2DOptionsStart(builder)
    tflite.DepthwiseConv2DOptionsAddPadding(builder, padding)
    tflite.DepthwiseConv2DOptionsAddStrideH(builder, layer.stride[0])
    tflite.DepthwiseConv2DOptionsAddStrideW(builder, layer.stride[1])
    tflite.DepthwiseConv2DOptionsAddDilationHFactor(builder, layer.dilation[0])
    tflite.DepthwiseConv2DOptionsAddDilationWFactor(builder, layer.dilation[1])
    tflite.DepthwiseConv2DOptionsAddDepthMultiplier(builder, layer.multiplier)
    tflite.DepthwiseConv2DOptionsAddFusedActivationFunction(builder, _ACTIVATION_CODES[layer.activation])
    return int(tflite.DepthwiseConv2DOptionsEnd(builder))


def _operator(builder: flatbuffers.Builder, layer: Layer) -> int:
    options = _options(builder, layer)
    inputs, outputs = _integers(builder, [0, 1, 2]), _integers(builder, [3])
    tflite.OperatorStart(builder)
    tflite.OperatorAddInputs(builder, inputs)
    tflite.OperatorAddOutputs(builder, outputs)
    tflite.OperatorAddBuiltinOptionsType(builder, tflite.BuiltinOptions.DepthwiseConv2DOptions)
    tflite.OperatorAddBuiltinOptions(builder, options)
    return int(tflite.OperatorEnd(builder))


def _operator_code(builder: flatbuffers.Builder, version: int) -> int:
    tflite.OperatorCodeStart(builder)
    tflite.OperatorCodeAddDeprecatedBuiltinCode(builder, tflite.BuiltinOperator.DEPTHWISE_CONV_2D)
    tflite.OperatorCodeAddBuiltinCode(builder, tflite.BuiltinOperator.DEPTHWISE_CONV_2D)
    tflite.OperatorCodeAddVersion(builder, version)
    return int(tflite.OperatorCodeEnd(builder))


def _graph(builder: flatbuffers.Builder, tensors: Sequence[int], operator: int) -> int:
    tensor_vector, operators = _tables(builder, tensors), _tables(builder, [operator])
    inputs, outputs = _integers(builder, [0]), _integers(builder, [3])
    tflite.SubGraphStart(builder)
    tflite.SubGraphAddTensors(builder, tensor_vector)
    tflite.SubGraphAddInputs(builder, inputs)
    tflite.SubGraphAddOutputs(builder, outputs)
    tflite.SubGraphAddOperators(builder, operators)
    return int(tflite.SubGraphEnd(builder))
