"""Build a TFLite flatbuffer that holds one float32 depthwise operator."""

from collections.abc import Sequence

import flatbuffers
import numpy as np
import tflite

from depthwise.bench.layer import NO_PADDING, Layer
from depthwise.bench.models.tflite_file import ACTIVATIONS, IDENTIFIER
from depthwise.bench.peers import UnavailableError
from depthwise.bench.workload import Workload
from depthwise.dtypes import HostArray

_SCHEMA_VERSION = 3
_VERSION_WITH_DILATION = 2
_DATA_ALIGNMENT = 16
_ACTIVATION_CODES = {activation: code for code, activation in ACTIVATIONS.items()}


def single_layer_model(workload: Workload) -> bytes:
    """The layer's padding must be "same" or none, which is all that the format can say."""
    layer, batch = workload.layer, workload.settings.batch
    # XNNPACK declines an operator that has no bias.
    bias = np.zeros(layer.out_channels, np.float32) if workload.bias is None else workload.bias
    builder = flatbuffers.Builder()
    buffers = [_buffer(builder, values) for values in (None, workload.weights, bias)]
    tensors = [
        _tensor(builder, (batch, *layer.size, layer.channels), buffer=0),
        _tensor(builder, (1, *workload.weights.shape), buffer=1),
        _tensor(builder, bias.shape, buffer=2),
        _tensor(builder, (batch, *layer.output_size, layer.out_channels), buffer=0),
    ]
    graphs = _tables(builder, [_graph(builder, tensors, _operator(builder, layer))])
    codes = _tables(builder, [_operator_code(builder)])
    buffer_vector = _tables(builder, buffers)
    tflite.ModelStart(builder)
    tflite.ModelAddVersion(builder, _SCHEMA_VERSION)
    tflite.ModelAddOperatorCodes(builder, codes)
    tflite.ModelAddSubgraphs(builder, graphs)
    tflite.ModelAddBuffers(builder, buffer_vector)
    builder.Finish(tflite.ModelEnd(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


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
        raw = values.astype("<f4").tobytes()
        builder.Prep(_DATA_ALIGNMENT, len(raw))
        data = builder.CreateByteVector(raw)
    tflite.BufferStart(builder)
    if data is not None:
        tflite.BufferAddData(builder, data)
    return int(tflite.BufferEnd(builder))


def _tensor(builder: flatbuffers.Builder, shape: Sequence[int], buffer: int) -> int:
    sizes = _integers(builder, shape)
    tflite.TensorStart(builder)
    tflite.TensorAddShape(builder, sizes)
    tflite.TensorAddType(builder, tflite.TensorType.FLOAT32)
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


def _operator_code(builder: flatbuffers.Builder) -> int:
    tflite.OperatorCodeStart(builder)
    tflite.OperatorCodeAddDeprecatedBuiltinCode(builder, tflite.BuiltinOperator.DEPTHWISE_CONV_2D)
    tflite.OperatorCodeAddBuiltinCode(builder, tflite.BuiltinOperator.DEPTHWISE_CONV_2D)
    tflite.OperatorCodeAddVersion(builder, _VERSION_WITH_DILATION)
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
