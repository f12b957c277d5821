"""The depthwise layers of a TFLite flatbuffer."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from depthwise.activation import IDENTITY, Activation
from depthwise.bench.layer import NO_PADDING, Layer, same_padding
from depthwise.bench.models import reasons
from depthwise.dtypes import QUANTIZED, DType, HostArray
from depthwise.errors import ArgumentError
from depthwise.quant import Quant

IDENTIFIER = b"TFL3"
ACTIVATIONS: dict[int, Activation] = {
    tflite.ActivationFunctionType.NONE: IDENTITY,
    tflite.ActivationFunctionType.RELU: Activation("relu"),
    tflite.ActivationFunctionType.RELU_N1_TO_1: Activation("clamp", lower=-1, upper=1),
    tflite.ActivationFunctionType.RELU6: Activation("relu6"),
    tflite.ActivationFunctionType.TANH: Activation("tanh"),
}
_NAMES: tuple[DType, ...] = ("float32", "float16", "int8", "uint8", "int32")
TYPES: dict[int, DType] = {getattr(tflite.TensorType, name.upper()): name for name in _NAMES}


def depthwise_layers(path: Path) -> list[Layer | str]:
    """Each depthwise operator as a layer, or as the reason why it cannot be one."""
    content = path.read_bytes()
    if content[4:8] != IDENTIFIER:
        raise ArgumentError(f"{path} is not a TFLite model: it lacks the {IDENTIFIER.decode()} identifier")
    try:
        model = tflite.Model.GetRootAs(content)
        graphs = (_Graph(content, model, index) for index in range(model.SubgraphsLength()))
        return [layer for graph in graphs for layer in graph.depthwise_layers()]
    # Flatbuffers are not verified when opened: damage shows as whatever a stray offset causes.
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise ArgumentError(f"{path} is truncated or damaged; fetch or export it again") from None


def _scales(tensor: Any) -> tuple[HostArray, HostArray]:
    """With the zero points. The axis is not read: it can only be the channels', and some files state it wrongly."""
    parameters = tensor.Quantization()
    return parameters.ScaleAsNumpy(), parameters.ZeroPointAsNumpy()


class _Graph:
    def __init__(self, content: bytes, model: Any, index: int) -> None:
        self._content = content
        self._model = model
        self._graph = model.Subgraphs(index)
        self._dequantized_from = {
            operator.Outputs(0): operator.Inputs(0) for operator in self._operators(tflite.BuiltinOperator.DEQUANTIZE)
        }

    def depthwise_layers(self) -> list[Layer | str]:
        return [self._layer(operator) for operator in self._operators(tflite.BuiltinOperator.DEPTHWISE_CONV_2D)]

    def _operators(self, code: int) -> list[Any]:
        operators = (self._graph.Operators(index) for index in range(self._graph.OperatorsLength()))
        return [each for each in operators if self._model.OperatorCodes(each.OpcodeIndex()).BuiltinCode() == code]

    def _layer(self, operator: Any) -> Layer | str:
        x_index, *parameter_indices = operator.InputsAsNumpy().tolist()
        x = self._graph.Tensors(x_index)
        # An absent bias has index −1, and float16 parameters lie behind a DEQUANTIZE.
        parameters = [
            self._graph.Tensors(self._dequantized_from.get(index, index)) for index in parameter_indices if index >= 0
        ]
        y = self._graph.Tensors(operator.Outputs(0))
        types = [TYPES.get(tensor.Type()) for tensor in (x, y, *parameters)]
        is_quantized = types[0] == types[1] and {*types[:3]} <= {*QUANTIZED} and types[3:] in ([], ["int32"])
        if not is_quantized and not {*types} <= {"float32", "float16"}:
            return reasons.QUANTIZED
        values = [value for tensor in parameters if (value := self._constant(tensor)) is not None]
        if len(values) < len(parameters):
            return reasons.COMPUTED_WEIGHTS
        if x.ShapeLength() != 4 or (x.ShapeSignatureLength() and x.ShapeSignatureAsNumpy()[1:].min() < 0):
            return reasons.UNKNOWN_SIZE

        options = tflite.DepthwiseConv2DOptions()
        options.Init(operator.BuiltinOptions().Bytes, operator.BuiltinOptions().Pos)
        if options.FusedActivationFunction() not in ACTIVATIONS:
            return reasons.UNKNOWN_ACTIVATION
        _, height, width, channels = x.ShapeAsNumpy().tolist()
        weights = values[0][0]
        size, taps = (height, width), (weights.shape[0], weights.shape[1])
        stride = (options.StrideH(), options.StrideW())
        dilation = (options.DilationHFactor(), options.DilationWFactor())
        is_same = options.Padding() == tflite.Padding.SAME
        return Layer(
            name="",
            size=size,
            channels=channels,
            filter=taps,
            stride=stride,
            dilation=dilation,
            padding=same_padding(size, taps, stride, dilation) if is_same else NO_PADDING,
            multiplier=weights.shape[2] // channels,
            activation=ACTIVATIONS[options.FusedActivationFunction()],
            weights=weights,
            bias=values[1] if len(values) > 1 else None,
            quant=Quant(_scales(x), _scales(parameters[0]), _scales(y)) if is_quantized else None,
            dtype=types[0] if is_quantized else None,
        )

    def _constant(self, tensor: Any) -> HostArray | None:
        buffer = self._model.Buffers(tensor.Buffer())
        if buffer.DataLength():
            raw = buffer.DataAsNumpy().tobytes()
        elif buffer.Offset() > 1:
            # Large models keep their data after the flatbuffer.
            raw = self._content[buffer.Offset() : buffer.Offset() + buffer.Size()]
        else:
            return None
        dtype = np.dtype(TYPES[tensor.Type()]).newbyteorder("<")
        return np.frombuffer(raw, dtype).reshape(tensor.ShapeAsNumpy().tolist())
