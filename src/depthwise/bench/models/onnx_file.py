"""The depthwise layers of an ONNX model: convolutions with one group for each input channel."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from depthwise.bench.layer import NO_PADDING, Layer, Padding, Pair, same_padding
from depthwise.bench.models import reasons
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError

# Which input of each kind of convolution holds the weights.
_WEIGHTS_INPUT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def depthwise_layers(path: Path) -> list[Layer | str]:
    """Each depthwise convolution as a layer, or as the reason why it cannot be one."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.opset_import:
            raise DecodeError
        _fix_batch(model.graph)
        graph = _Graph(onnx.shape_inference.infer_shapes(model, data_prop=True).graph, path.parent)
        return [graph.layer(node) for node in model.graph.node if graph.is_depthwise(node)]
    except DecodeError:
        raise ArgumentError(f"{path} is truncated, damaged or not an ONNX model") from None
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ArithmeticError,
        LookupError,
        OSError,
        TypeError,
        ValueError,
    ) as error:
        raise ArgumentError(f"{path} is damaged or incomplete: {error}") from None


def _fix_batch(graph: onnx.GraphProto) -> None:
    """Give a symbolic batch the value 1, so that sizes can be inferred through reshapes."""
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        if dims and dims[0].dim_value < 1:
            dims[0].dim_value = 1


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _pair(values: list[int], missing: int) -> Pair:
    """Rows and columns, of which a 1-D layer gives only the second."""
    rows, cols = [missing, *values][-2:]
    return rows, cols


def _padding(attributes: dict[str, Any], same: Padding) -> Padding:
    mode = attributes.get("auto_pad", b"NOTSET")
    if mode == b"SAME_UPPER":
        return same
    if mode == b"SAME_LOWER":
        return same[0][::-1], same[1][::-1]
    pads = attributes.get("pads")
    if mode == b"VALID" or not pads:
        return NO_PADDING
    before, after = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    return (before[0], after[0]), (before[1], after[1])


class _Graph:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._folder = folder
        self._producers = {output: node for node in graph.node for output in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and "value" in (attributes := _attributes(node)):
                self._constants[node.output[0]] = attributes["value"]
            elif node.op_type in ("Identity", "Cast") and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
        # A size that is not known is 0.
        self._shapes = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        } | {name: list(tensor.dims) for name, tensor in self._constants.items()}

    def is_depthwise(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in _WEIGHTS_INPUT:
            return False
        weights_shape = self._shapes.get(node.input[_WEIGHTS_INPUT[node.op_type]], [])
        return weights_shape[1:2] == [1]

    def layer(self, node: onnx.NodeProto) -> Layer | str:
        x_name, *parameter_names = (name for name in node.input if name)
        source = self._producers.get(parameter_names[0])
        if node.op_type != "Conv" or (source is not None and source.op_type == "DequantizeLinear"):
            return reasons.QUANTIZED
        if not all(name in self._constants for name in parameter_names):
            return reasons.COMPUTED_WEIGHTS
        weights, *bias = (self._constant(name) for name in parameter_names)
        if weights.ndim > 4:
            return reasons.THREE_DIMENSIONS
        sizes = self._shapes.get(x_name, [])[2:]
        if not sizes or min(sizes) < 1:
            return reasons.UNKNOWN_SIZE

        attributes = _attributes(node)
        channels = attributes.get("group", 1)
        size, taps = _pair(sizes, 1), _pair(list(weights.shape[2:]), 1)
        stride = _pair(attributes.get("strides", [1]), 1)
        dilation = _pair(attributes.get("dilations", [1]), 1)
        return Layer(
            name="",
            size=size,
            channels=channels,
            filter=taps,
            stride=stride,
            dilation=dilation,
            padding=_padding(attributes, same_padding(size, taps, stride, dilation)),
            multiplier=len(weights) // channels,
            weights=weights.reshape(-1, *taps).transpose(1, 2, 0),
            bias=bias[0] if bias else None,
        )

    def _constant(self, name: str) -> HostArray:
        return onnx.numpy_helper.to_array(self._constants[name], str(self._folder))
