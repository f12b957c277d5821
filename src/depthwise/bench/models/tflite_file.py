"""The depthwise layers of a TFLite flatbuffer."""

from pathlib import Path

import tflite

from depthwise.bench.layer import NO_PADDING, Layer, same_padding
from depthwise.bench.models import reasons
from depthwise.dtypes import QUANTIZED, parse
from depthwise.errors import ModelError
from depthwise.graph.formats.tflite_container import ACTIVATIONS, Container, Operator, Subgraph
from depthwise.quant import Quant

_OPTIONS = ("FusedActivationFunction", "Padding", "StrideH", "StrideW", "DilationHFactor", "DilationWFactor")


def depthwise_layers(content: bytes, folder: Path) -> list[Layer | str]:
    """Each depthwise operator as a layer, or as the reason why it cannot be one."""
    container = Container(content)
    try:
        return [layer for index in range(container.subgraph_count) for layer in _layers(container.subgraph(index))]
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ModelError(f"the file is damaged or incomplete: {error}") from None


def _layers(graph: Subgraph) -> list[Layer | str]:
    # float16 parameters lie behind a DEQUANTIZE.
    sources = {each.outputs[0]: each.inputs[0] for each in graph.operators if each.name == "DEQUANTIZE"}
    return [_layer(graph, each, sources) for each in graph.operators if each.name == "DEPTHWISE_CONV_2D"]


def _layer(graph: Subgraph, operator: Operator, sources: dict[int, int]) -> Layer | str:
    x, y = graph.tensor(operator.inputs[0]), graph.tensor(operator.outputs[0])
    parameters = [graph.tensor(sources.get(index, index)) for index in operator.inputs[1:] if index >= 0]
    types = [tensor.dtype for tensor in (x, y, *parameters)]
    is_quantized = types[0] == types[1] and {*types[:3]} <= {*QUANTIZED} and types[3:] in ([], ["int32"])
    if not is_quantized and not {*types} <= {"float32", "float16"}:
        return reasons.QUANTIZED
    values = [value for tensor in parameters if (value := tensor.values()) is not None]
    if len(values) < len(parameters):
        return reasons.COMPUTED_WEIGHTS
    if len(x.shape) != 4 or None in x.signature[1:]:
        return reasons.UNKNOWN_SIZE

    activation, padding, *steps = operator.options("DepthwiseConv2D", *_OPTIONS)
    if activation not in ACTIVATIONS:
        return reasons.UNKNOWN_ACTIVATION
    _, height, width, channels = x.shape
    weights = values[0][0]
    size, taps = (height, width), (weights.shape[0], weights.shape[1])
    stride, dilation = (steps[0], steps[1]), (steps[2], steps[3])
    x_scales, w_scales, y_scales = ((tensor.scales, tensor.zero_points) for tensor in (x, parameters[0], y))
    return Layer(
        name="",
        size=size,
        channels=channels,
        filter=taps,
        stride=stride,
        dilation=dilation,
        padding=same_padding(size, taps, stride, dilation) if padding == tflite.Padding.SAME else NO_PADDING,
        multiplier=weights.shape[2] // channels,
        activation=ACTIVATIONS[activation],
        weights=weights,
        bias=values[1] if len(values) > 1 else None,
        quant=Quant(x_scales, w_scales, y_scales) if is_quantized else None,
        dtype=parse(x.dtype, "the input") if is_quantized else None,
    )
