"""Each field of a model file is followed or refused: none that could change a result is passed over."""

import numpy as np
import onnx
import onnx_models
import pytest
import tflite_cases
import tflite_models
from ai_edge_litert import schema_py_generated as schema
from model_checks import assert_agree, check, random_values
from onnx import TensorProto
from sampling import on_devices

import depthwise as dw
from depthwise.graph import formats

_BYTES = np.arange(256).astype(np.uint8).reshape(1, 4, 8, 8)


def _assert_refused(path, message, hand_over=False):
    with pytest.raises(dw.ModelError) as caught:
        dw.load(path, hand_over=hand_over)
    assert message in str(caught.value).replace(str(path), "")


@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_operator_code(tmp_path, unset):
    case = tflite_cases.build("Sub-same:float32")
    setattr(case.model.operatorCodes[0], unset, 0)
    check(case, case.values, tmp_path, "cpu")


def _details(code):
    return lambda net: setattr(net.graph.tensors[1].quantization, "detailsType", code)


def _option(**fields):
    return lambda net: vars(net.graph.operators[0].builtinOptions).update(fields)


def _tensor(index, **fields):
    return lambda net: vars(net.graph.tensors[index]).update(fields)


def _operator(**fields):
    return lambda net: vars(net.graph.operators[0]).update(fields)


_OTHER_OPTIONS = {"builtinOptionsType": schema.BuiltinOptions.MulOptions, "builtinOptions": schema.MulOptionsT(1)}
_REFUSED_TFLITE = {
    "custom quantization": ("dense:int8", _details(1)),
    "scales in blocks": ("dense:int8", _details(2)),
    "scales along several axes": ("dense:int8", _details(3)),
    "details of type 9": ("dense:int8", _details(9)),
    "data in another file": ("dense:int8", _tensor(1, externalBuffer=1)),
    "variable tensors": ("dense:int8", _tensor(3, isVariable=True)),
    "nothing runs with sparse": ("dense:int8", _tensor(0, sparsity=schema.SparsityParametersT())),
    "field 5 of FullyConnectedOptions": ("dense:int8", _option(quantSpec=[1])),
    "QuantizedBiasType=4": ("conv:int8", _option(quantizedBiasType=schema.TensorType.INT64)),
    "activation TANH": ("depthwise:float32", _option(fusedActivationFunction=schema.ActivationFunctionType.TANH)),
    "Mode=2": ("MIRROR_PAD-reflect:float32", _option(mode=2)),
    "OutputType=2": ("ARG_MAX:float32", _option(outputType=schema.TensorType.INT32)),
    "NumSplits=2": ("SPLIT:float32", _option(numSplits=2)),
    "field 0 of MulOptions": ("Add-same:float32", _operator(**_OTHER_OPTIONS)),
    "second table of options": ("Add-same:float32", _operator(builtinOptions2Type=1)),
    "unknown input 2": ("Add-same:float32", _operator(inputs=[0, 1, 1])),
    "version 4 of the schema": ("Add-same:float32", lambda net: setattr(net.model, "version", 4)),
}


@pytest.mark.parametrize("message", _REFUSED_TFLITE)
def test_tflite_field_that_is_not_followed_is_refused(tmp_path, message):
    name, change = _REFUSED_TFLITE[message]
    change(case := tflite_cases.build(name))
    _assert_refused(case.save(tmp_path), message, hand_over=message not in ("variable tensors", "scales in blocks"))


@pytest.mark.parametrize(
    "table",
    ["Model", "SubGraph", "OperatorCode", "Operator", "Tensor", "QuantizationParameters", "Buffer", "Conv2DOptions"],
)
def test_field_of_a_later_tflite_schema_is_refused(tmp_path, monkeypatch, table):
    def start(builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, 1, 0)

    monkeypatch.setattr(schema, f"{table}Start", start)
    _assert_refused(tflite_cases.build("conv:int8").save(tmp_path), "unknown field 20", hand_over=True)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("dense:int8", {"asymmetricQuantizeInputs": True, "quantizedBiasType": schema.TensorType.INT32}),
        ("depthwise:int8", {"depthMultiplier": 7}),
        ("Add-same:int8", {"potScaleInt16": False}),
    ],
)
def test_tflite_option_without_effect_is_accepted(tmp_path, name, fields):
    _option(**fields)(case := tflite_cases.build(name))
    check(case, case.values, tmp_path, "cpu")


@pytest.mark.parametrize("name", ["MAX_POOL_2D-same", "AVERAGE_POOL_2D-same", "ResizeBilinear-plain-4", "MAXIMUM"])
def test_tflite_operator_that_ignores_its_scales(tmp_path, name):
    case = tflite_cases.build(f"{name}:uint8")
    case.graph.tensors[case.graph.outputs[0]].quantization.scale[0] *= 1.5
    check(case, case.values, tmp_path, "cpu")


@pytest.mark.parametrize(("source", "target"), [("int8", "uint8"), ("uint8", "int8"), ("int8", "int32")])
@pytest.mark.parametrize("stored_as", [None, (0.5, 3)])
def test_tflite_cast_between_integers_keeps_the_low_bits(tmp_path, source, target, stored_as):
    net = tflite_models.Net()
    net.add("CAST", [net.input(_BYTES.shape, source, stored_as)], dtype=target, stored_as=stored_as)
    check(net, [_BYTES.view(source)], tmp_path, "cpu")


def test_tflite_cast_from_floats_does_not_quantize(tmp_path):
    net = tflite_models.Net()
    net.add("CAST", [net.input((4,))], dtype="uint8", stored_as=(0.5, 3))
    _assert_refused(net.save(tmp_path), "CAST from float32 to uint8")


def test_tflite_negation_of_bytes_must_suit_their_scales(tmp_path):
    def negation(zero_point):
        net = tflite_models.Net()
        net.add("NEG", [net.input((255,), "int8", (0.5, 3))], dtype="int8", stored_as=(0.5, zero_point))
        return net

    check(negation(-3), [np.arange(-127, 128, dtype=np.int8)], tmp_path, "cpu")
    _assert_refused(negation(3).save(tmp_path), "zero points that are not opposite")


def test_tflite_select_chooses_rows(tmp_path):
    net, values = tflite_models.Net(), np.arange(4, dtype=np.float32).reshape(2, 2)
    chosen = net.add("SELECT", [net.constant(each) for each in (np.array([True, False]), values, -values)])
    net.add("ADD", [net.input((2, 2)), chosen], "Add")
    check(net, [values], tmp_path, "cpu")


_ONES = np.ones(4, np.float32)
_REFUSED_ONNX = {
    "Relu with the unknown input 1": (13, lambda net, x: net.add("Relu", x, 1.0)),
    "Clip with the unknown input 1": (10, lambda net, x: net.add("Clip", x, 0.0, 1.0)),
    "Tile with the unknown input 2": (5, lambda net, x: net.add("Tile", x, [2] * 4, [1])),
    "Relu with the attribute ratio": (13, lambda net, x: net.add("Relu", x, ratio=0.5)),
    "Add with the attribute axis": (6, lambda net, x: net.add("Add", x, _ONES, broadcast=1, axis=1)),
    "PRelu with a list of slopes": (6, lambda net, x: net.add("PRelu", x, _ONES)),
    "approximation sigmoid": (20, lambda net, x: net.add("Gelu", x, approximate="sigmoid")),
    "Dropout in training mode": (6, lambda net, x: net.add("Dropout", x)),
    "BatchNormalization in training mode": (
        9,
        lambda net, x: net.add("Relu", net.add("BatchNormalization", x, *[_ONES] * 4, count=5)[0]),
    ),
    "give one of them": (13, lambda net, x: net.add("MaxPool", x, kernel_shape=[2, 2], auto_pad="VALID", pads=[1] * 4)),
    "Add on uint8": (
        14,
        lambda net, x: net.add("Add", y := net.add("Tile", net.add("QuantizeLinear", x, 0.5), [1] * 4), y),
    ),
    "has type bool": (13, lambda net, x: net.add("Less", 1.0, 2.0)),
    "operator set 99": (99, lambda net, x: net.add("Relu", x)),
}


@pytest.mark.parametrize("message", _REFUSED_ONNX)
def test_onnx_node_that_is_not_followed_is_refused(tmp_path, message):
    opset, build = _REFUSED_ONNX[message]
    net = onnx_models.Net(opset)
    build(net, net.input((1, 4, 4, 4)))
    _assert_refused(net.save(tmp_path), message)


_CHANGED_ONNX = {
    "IR version 99": lambda model: setattr(model, "ir_version", 99),
    "Mul:own": lambda model: setattr(model.graph.node[0], "overload", "own"),
    "in segments": lambda model: setattr(model.graph.initializer[0].segment, "end", 1),
    "attribute twice": lambda model: model.graph.node[0].attribute.extend([onnx.helper.make_attribute("a", 1)] * 2),
}


@pytest.mark.parametrize("message", _CHANGED_ONNX)
def test_onnx_field_that_is_not_followed_is_refused(tmp_path, message):
    net = onnx_models.Net()
    net.add("Mul", net.input((4,)), _ONES)
    _CHANGED_ONNX[message](model := net.model())
    onnx.save(model, tmp_path / "m.onnx")
    _assert_refused(tmp_path / "m.onnx", message, hand_over=True)


_INTEGERS = {
    "uint8": TensorProto.UINT8,
    "int8": TensorProto.INT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
}


@on_devices("code", _INTEGERS, cpu=4, opencl=0, gles=4, simulated=4, cuda=4)
def test_onnx_casts_between_integers_keep_the_low_bits(device, code, tmp_path):
    net = onnx_models.Net()
    sources = [net.input(_BYTES.shape, dtype) for dtype in ("int8", "uint8")]
    net.outputs = [net.add("Cast", x, to=code) for x in sources]
    check(net, [_BYTES.view(np.int8), _BYTES], tmp_path, device)


def _quantized(net, x, scale=0.03):
    return net.add("QuantizeLinear", x, scale, np.int8(-5))


def _cast_twice(net, x):
    indices = net.add("ArgMax", net.add("Reshape", x, [1, -1]), axis=1)
    net.add("Cast", net.add("Cast", indices, to=TensorProto.UINT8), to=TensorProto.INT32)


def _half(net, x):
    return net.add("Cast", x, to=TensorProto.FLOAT16)


def _no_axes(net, x):
    return net.add("Slice", net.add("Shape", x), [0], [0])


_FOLLOWED_ONNX = {
    "cast-quantized": lambda net, x: net.add("Cast", _quantized(net, x), to=TensorProto.UINT8),
    "cast-indices-twice": _cast_twice,
    "cast-like-computed": lambda net, x: net.add("CastLike", x, net.add("Reciprocal", net.add("Abs", _half(net, x)))),
    "cast-like-folded": lambda net, x: net.add("CastLike", x, net.add("Reciprocal", np.float16(3))),
    "cast-like-indices": lambda net, x: net.add("CastLike", 2.5, net.add("ArgMax", x)),
    "concat-of-two-scales": lambda net, x: net.add("Concat", _quantized(net, x), _quantized(net, x, 0.1), axis=1),
    "concat-of-bytes": lambda net, x: net.add("Concat", _quantized(net, x), np.full((1, 1, 9, 9), 9, np.int8), axis=1),
    "gather-of-bytes": lambda net, x: net.add("Gather", _quantized(net, [0.3, -1.0, 2.0]), [2, 0]),
    "relu-of-bytes": lambda net, x: net.add(
        "Cast", net.add("Relu", net.add("QuantizeLinear", x, 0.1, np.int8(0))), to=1
    ),
    "slice-backwards": lambda net, x: net.add("Slice", x, [-99, 5], [-99, 1], [2, 3], [-1, -2]),
    "slice-backwards-first-axes": lambda net, x: net.add("Slice", x, [0, -99], [1, -99], None, [1, -1]),
    "sum-of-no-axes": lambda net, x: net.add("ReduceSum", x, _no_axes(net, x)),
    "sum-of-computed-axes": lambda net, x: net.add("ReduceSum", x, net.add("Concat", _no_axes(net, x), [2], axis=0)),
}


@pytest.mark.parametrize("name", _FOLLOWED_ONNX)
def test_onnx_node_is_followed(tmp_path, name):
    net, x = onnx_models.Net(19), random_values(np.random.default_rng(0), (1, 4, 9, 9), "float32")
    x[0, -1, -1, -1] = 99
    _FOLLOWED_ONNX[name](net, net.input(x.shape))
    check(net, [x], tmp_path, "cpu")


@pytest.mark.parametrize("filters", [(3, 3, 4, 2), (3, 3, 1, 4)], ids=["dense", "depthwise"])
def test_layer_on_a_constant_in_float16(filters):
    graph = dw.Graph()
    y = graph.apply("conv2d", np.full((1, 3, 3, 4), 0.5, np.float32), np.ones(filters))
    graph.output(graph.apply("add", graph.input((1,)), y))
    expected = np.full((1, 1, 1, filters[3]), 1 + 4.5 * filters[2], np.float32)
    assert_agree(dw.Model(graph, dtype="float16")(np.ones(1, np.float32)), [expected])


def test_every_kind_of_tflite_operator_is_read(tmp_path):
    """The operators' own tests run a sample by default, and a field that is left unread would refuse a whole kind."""
    for name in {name.split(":")[0]: name for name in tflite_cases.NAMES}.values():
        assert formats.read(tflite_cases.build(name).save(tmp_path)).nodes
