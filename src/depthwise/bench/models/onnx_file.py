"""The depthwise layers of an ONNX model: convolutions with one group for each input channel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import depthwise as dw
from depthwise.activation import Activation
from depthwise.bench.layer import NO_PADDING, Layer, Padding, same_padding
from depthwise.bench.models import reasons
from depthwise.bench.quantization import bias_scales, stored_bias
from depthwise.dtypes import QUANTIZED, HostArray
from depthwise.errors import ModelError
from depthwise.graph.formats import onnx_container
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.onnx_tensors import TensorReader
from depthwise.problem.arguments import Pair

# Which input of each kind of convolution holds the weights.
_WEIGHTS_INPUT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def depthwise_layers(content: bytes, folder: Path) -> list[Layer | str]:
    """Each depthwise convolution as a layer, or as the reason why it cannot be one."""
    model = onnx_container.parse(content)
    try:
        _fix_batch(model.graph)
        shaped = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graph = _Graph(shaped.graph, TensorReader(folder, len(content)))
        return [graph.layer(node) for node in model.graph.node if graph.is_depthwise(node)]
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ArithmeticError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError(f"the file is damaged or incomplete: {error}") from None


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


class _LeftOutError(Exception):
    """Holds the reason why a convolution cannot be a layer."""


class _Graph:
    def __init__(self, graph: onnx.GraphProto, reader: TensorReader) -> None:
        self._reader = reader
        self._producers = {output: node for node in graph.node for output in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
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
        try:
            weights, fields = self._parameters(node)
        except _LeftOutError as reason:
            return str(reason)
        except UnsupportedError:
            return reasons.QUANTIZED
        if weights.ndim > 4:
            return reasons.THREE_DIMENSIONS
        sizes = self._shapes.get(node.input[0], [])[2:]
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
            **fields,
        )

    def _parameters(self, node: onnx.NodeProto) -> tuple[HostArray, dict[str, Any]]:
        """The weights, and the layer's fields for its bias and quantization."""
        names = [name for name in node.input if name]
        if node.op_type == "QLinearConv":
            fields = self._quantization(names[1:3], names[4:6], names[6:8])
            return self._constant(names[3]), fields | {"bias": self._constant(names[8]) if names[8:] else None}
        if node.op_type != "Conv":
            raise _LeftOutError(reasons.QUANTIZED)
        if self._made_by(names[1], "DequantizeLinear"):
            return self._between_quantizers(names, node.output[0])
        return self._constant(names[1]), {"bias": self._constant(names[2]) if names[2:] else None}

    def _between_quantizers(self, inputs: list[str], output: str) -> tuple[HostArray, dict[str, Any]]:
        """The QDQ form: a float Conv between DequantizeLinear and QuantizeLinear, perhaps with a Relu or Clip."""
        x, w, *bias = (self._made_by(name, "DequantizeLinear") for name in inputs)
        activation, y = Activation("identity"), self._only_reader(output)
        if y.op_type in ("Relu", "Clip"):
            activation, y = self._activation(y), self._only_reader(y.output[0])
        if not x or not w or y.op_type != "QuantizeLinear":
            raise _LeftOutError(reasons.QUANTIZED)
        fields = self._quantization(x.input[1:], w.input[1:], y.input[1:])
        fields["activation"] = activation
        quant = fields["quant"]
        if len(quant.weights[0]) > 1 and _attributes(w).get("axis", 1) not in (0, -len(self._shapes[inputs[1]])):
            raise _LeftOutError(reasons.QUANTIZED)
        if bias and bias[0]:
            values, scales = (self._constant(name) for name in bias[0].input[:2])
            is_on_scale = values.dtype == np.int32 and np.allclose(scales, bias_scales(quant), rtol=1e-5, atol=0)
            fields["bias"] = values if is_on_scale else stored_bias(values * scales, quant)
        elif bias:
            fields["bias"] = stored_bias(self._constant(inputs[2]), quant)
        # Models from quantization-aware training keep float weights, and quantize them in the graph.
        if quantizer := self._made_by(w.input[0], "QuantizeLinear"):
            real, scale, zero = (self._constant(name) for name in (quantizer.input[0], *w.input[1:]))
            return dw.quantize(real, scale, zero, zero.dtype, axis=0, rounding="onnx"), fields
        return self._constant(w.input[0]), fields

    def _quantization(self, *names: Sequence[str]) -> dict[str, Any]:
        """From the names of the input's, the weights' and the output's scale and zero point."""
        if not all(len(pair) == 2 and all(name in self._constants for name in pair) for pair in names):
            raise _LeftOutError(reasons.QUANTIZED)
        x, w, y = ([self._constant(name) for name in pair] for pair in names)
        types = [zero.dtype.name for _, zero in (x, w, y)]
        if types[0] != types[2] or not {*types} <= {*QUANTIZED} or x[0].size > 1 or y[0].size > 1 or w[0].ndim > 1:
            raise _LeftOutError(reasons.QUANTIZED)
        return {"quant": dw.Quant(x, w, y, "onnx"), "dtype": types[0]}

    def _activation(self, node: onnx.NodeProto) -> Activation:
        if node.op_type == "Relu":
            return Activation("relu")
        named = zip(("lower", "upper"), node.input[1:], strict=False)
        bounds = {side: float(self._constant(name).item()) for side, name in named if name}
        return Activation("relu6") if bounds == {"lower": 0, "upper": 6} else Activation("clamp", **bounds)

    def _made_by(self, name: str, operator: str) -> onnx.NodeProto | None:
        node = self._producers.get(name)
        return node if node is not None and node.op_type == operator else None

    def _only_reader(self, name: str) -> onnx.NodeProto:
        if len(readers := self._readers.get(name, [])) != 1:
            raise _LeftOutError(reasons.QUANTIZED)
        return readers[0]

    def _constant(self, name: str) -> HostArray:
        if name not in self._constants:
            raise _LeftOutError(reasons.COMPUTED_WEIGHTS)
        return self._reader.read(self._constants[name])
