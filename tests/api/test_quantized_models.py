"""8-bit results against LiteRT's reference kernels and ONNX Runtime. Not one value may differ."""

import functools
import itertools
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import public_data
import pytest
import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper, numpy_helper
from quantized_cases import QuantizedCase, uniform
from sampling import on_devices

import depthwise as dw
from depthwise import bench
from depthwise.bench.peers.onnx_runtime import single_layer_model
from depthwise.bench.workload import Workload

LAYERS = {
    f"{row['file']}-{place}": (row["file"], place)
    for row in public_data.rows("models").values()
    if row["file"].endswith(".tflite") and "int8" in row["kind"]
    for place in range(sum(row["depthwise"].values()))
}
# Where a quantization table's vtable has its `quantized_dimension`.
_AXIS_SLOT = 16


def _with_bias_axes_mended(content):
    """One model gives its biases the weights' axis, which LiteRT refuses."""
    mended = bytearray(content)
    graph = tflite.Model.GetRootAs(content).Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        if tensor.ShapeLength() == 1 and (parameters := tensor.Quantization()) and parameters.QuantizedDimension():
            struct.pack_into("<i", mended, parameters._tab.Pos + parameters._tab.Offset(_AXIS_SLOT), 0)
    return bytes(mended)


@functools.cache
def _litert_run(name):
    """Each depthwise layer, with its input and output when LiteRT runs the whole model."""
    path = Path(public_data.FOLDER, "models", name)
    interpreter = Interpreter(
        model_content=_with_bias_axes_mended(path.read_bytes()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], uniform(np.random.default_rng(0), each["dtype"].__name__, each["shape"]))
    interpreter.invoke()
    operators = [each for each in interpreter._get_ops_details() if each["op_name"] == "DEPTHWISE_CONV_2D"]
    return [
        (layer, *(interpreter.get_tensor(operator[side][0]) for side in ("inputs", "outputs")))
        for layer, operator in zip(bench.load(path).layers, operators, strict=True)
    ]


def _convolve(layer, x, **options):
    usual = {"activation": layer.activation, "quant": layer.quant, "weight_layout": "HWC"}
    return dw.conv2d(x, layer.weights, layer.bias, **usual | layer.geometry | options)


@public_data.needed
@on_devices("entry", LAYERS, cpu=16, opencl=3, gles=2, cuda=20, simulated=2)
def test_layer_of_a_tflite_model(device, entry):
    layer, x, expected = _litert_run(entry[0])[entry[1]]
    np.testing.assert_array_equal(_convolve(layer, x, device=device), expected, strict=True)


def _onnx_runtime(model, x):
    options = onnxruntime.SessionOptions()
    # Without VNNI, its faster uint8 × int8 sums saturate. With int8 data this option leaves it no kernel.
    options.add_session_config_entry("session.x64quantprecision", "1" if x.dtype == np.uint8 else "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def _workload(case):
    x, w, bias = case.operands()
    geometry = (case.size, case.channels, case.taps, case.stride, case.dilation, case.padding, case.multiplier)
    layer = bench.Layer("", *geometry, weights=w, bias=bias, quant=case.quant, dtype=case.dtype)
    return x, Workload.of(layer, bench.Settings(dtype=case.dtype, layout=case.layout, batch=case.batch))


_GEOMETRIES = (
    QuantizedCase((12, 13), 40),
    QuantizedCase((11, 9), 5, (5, 2), multiplier=3, stride=(2, 1), padding=((2, 0), (1, 3)), layout="NCHW"),
    QuantizedCase((9, 14), 17, dilation=(2, 3), has_bias=False),
)
_TYPES = (("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"))
ONNX_CASES = {
    turn: replace(case, dtype=dtype, weight_dtype=weights, regime=regime, rounding="onnx", variant=turn)
    for turn, (case, (dtype, weights), regime) in enumerate(
        itertools.product(_GEOMETRIES, _TYPES, ("usual", "ties", "large_ratios", "huge_sums"))
    )
}


@on_devices("case", ONNX_CASES, cpu=12, opencl=2, gles=2, cuda=12, simulated=2)
def test_onnx_rounding_is_qlinearconvs(device, case):
    x, workload = _workload(case)
    expected = _onnx_runtime(single_layer_model(workload), x)
    case.check(case.convolve(x, workload.weights, workload.bias, device=device), expected)


def _in_qdq_form(model, has_float_weights):
    """The same layer as a float Conv and a Relu, between DequantizeLinear and QuantizeLinear."""
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constants["bias_scale"] = constants["x_scale"] * constants["w_scale"]
    constants["w_zero"] = np.broadcast_to(constants["w_zero"], constants["w_scale"].shape)
    nodes = []
    if has_float_weights:
        constants["float_w"] = dw.dequantize(constants.pop("w"), constants["w_scale"], constants["w_zero"], axis=0)
        nodes.append(helper.make_node("QuantizeLinear", ["float_w", "w_scale", "w_zero"], ["w"], axis=0))
    convolution = helper.make_node("Conv", ["real_x", "real_w", "real_bias"], ["sums"])
    convolution.attribute.extend(graph.node[0].attribute)
    nodes += [
        helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero"], ["real_x"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["real_w"], axis=0),
        helper.make_node("DequantizeLinear", ["bias", "bias_scale"], ["real_bias"], axis=0),
        convolution,
        helper.make_node("Relu", ["sums"], ["positive"]),
        helper.make_node("QuantizeLinear", ["positive", "y_scale", "y_zero"], ["y"]),
    ]
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "qdq", graph.input, graph.output, initializers)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


@pytest.mark.parametrize("form", ["QLinearConv", "QDQ", "QDQ with float weights"])
def test_quantized_onnx_layer_is_read(tmp_path, form):
    case = replace(_GEOMETRIES[1], dtype="uint8", rounding="onnx")
    x, workload = _workload(case)
    model = single_layer_model(workload)
    expected = _onnx_runtime(model, x)
    if form != "QLinearConv":
        model, expected = _in_qdq_form(model, "float" in form), np.maximum(expected, np.uint8(case.quant.output[1]))
    onnx.save(model, tmp_path / "m.onnx")
    (layer,) = bench.load(tmp_path / "m.onnx").layers
    assert layer.dtype == "uint8"
    case.check(_convolve(layer, x, layout="NCHW"), expected)


def test_qdq_layer_with_a_float_output_is_left_out(tmp_path):
    model = _in_qdq_form(single_layer_model(_workload(_GEOMETRIES[1])[1]), has_float_weights=False)
    model.graph.node.pop()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("positive", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(dw.Error, match="1 with a quantization other than"):
        bench.load(tmp_path / "m.onnx")
