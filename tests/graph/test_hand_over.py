"""Operators that have no kernel are run by the file's own runtime, in as few parts as possible."""

import pickle
import sys

import numpy as np
import onnx
import onnx_cases
import pytest
import tflite_cases
from flatbuffers import flexbuffers
from model_checks import assert_agree
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from sampling import on_devices

import depthwise as dw


def _depthwise(c, x):
    return c.add("Conv", x, c.numbers(4, 1, 3, 3), group=4, pads=[1] * 4)


def _between_layers(shape=(1, 4, 6, 6)):
    """Three operators without kernels, on two branches, that one part can hold."""
    c = onnx_cases.Case(13, "float32", 0)
    y = _depthwise(c, c.x(shape))
    left, right = c.add("Sin", c.add("Relu", c.add("Cos", y))), c.add("Sin", _depthwise(c, y))
    z = _depthwise(c, c.add("Add", c.add("Mul", left, right), y))
    c.add("Reshape", z, c.add("Shape", y))
    return c


def _tflite():
    c = tflite_cases.Case("float32", 0, False)

    def layer(x):
        inputs = [x, c.numbers((1, 3, 3, 4)), c.numbers(4)]
        return c.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", shape=(1, None, 6, 4), strideH=1, strideW=1)

    layer(c.add("SIN", [layer(c.x((1, None, 6, 4)))], shape=(1, None, 6, 4)))
    return c


@on_devices("build", {"onnx": _between_layers, "tflite": _tflite}, cpu=2, opencl=0, gles=1, cuda=2)
def test_layers_on_both_sides_keep_their_kernels(device, build):
    c = build()
    model, expected = dw.load(c.content(), device), c.reference(c.values)
    assert_agree(model(*c.values), expected)
    [result] = model(dw.to_device(c.values[0], device))
    assert isinstance(result, dw.DeviceArray)
    assert_agree([result.numpy()], expected)
    [part], summary = model.handed_over, model.summary(times=True)
    assert part.operators in ("Cos, Sin (×2)", "SIN")
    assert f"handed over to {part.runtime}, because of {part.operators}\ntime: " in summary
    assert summary.count("depthwise 3×3") == (2 if part.runtime == "LiteRT" else 3)
    assert_agree(pickle.loads(pickle.dumps(model))(*c.values), expected)


def test_sizes_may_change():
    for c, shape in ((_between_layers((1, 4, "h", "w")), (1, 4, 5, 3)), (_tflite(), (1, 5, 6, 4))):
        model = dw.load(c.content())
        for x in (c.values[0], np.ones(shape, np.float32)):
            assert_agree(model(x), c.reference([x]))


def test_refusal_names_the_operators_and_where_to_cut():
    c = _between_layers()
    with pytest.raises(dw.ModelError, match=r"cannot run: Cos, Sin \(×2\); omit hand_over=False.*outputs=") as caught:
        dw.load(c.content(), hand_over=False)
    c.outputs = caught.value.outputs
    assert sorted(c.outputs) == ["y0_0", "y4_0"]
    model = dw.load(_between_layers().content(), outputs=c.outputs, hand_over=False)
    assert not model.handed_over
    assert_agree(model(*c.values), c.reference(c.values))


def _branches():
    """An integer input chooses between two graphs that read a tensor from outside themselves."""
    c = onnx_cases.Case(13, "float32", 0)
    y, rate = _depthwise(c, c.x((1, 4, 6, 6))), c.input((), "int64")
    bodies = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(kind, [y], [side])], side, [], [helper.make_tensor_value_info(side, 1, None)]
        )
        for side, kind in (("then", "Sin"), ("else", "Neg"))
    }
    z = c.add("If", c.add("Equal", rate, 16000), **bodies)
    _, indices = c.add("TopK", z, [2], count=2)
    c.outputs = [c.add("Add", indices, 1), z]
    return c


def test_control_flow_and_integer_inputs():
    c = _branches()
    model = dw.load(c.content())
    assert [(each.shape, each.dtype) for each in model.inputs] == [((1, 4, 6, 6), np.float32), ((), np.int64)]
    for rate in (16000, 8000):
        assert_agree(model(x1=rate, x0=c.values[0]), c.reference([*c.values, np.array(rate)]))
    with pytest.raises(dw.ArgumentTypeError, match="'x1' has type int32, and the model takes int64"):
        model(*c.values, np.int32(1))
    with pytest.raises(dw.ArgumentError, match=r"'x0' has shape \(6, 6\)"):
        model(c.values[0][0, 0], 1)


@pytest.mark.parametrize(
    ("build", "module", "words"),
    [
        (
            _branches,
            "onnxruntime",
            "Add on int64, Equal on int64, If holding Sin, TopK, int64 input 'x1'; .*onnxruntime",
        ),
        (_tflite, "ai_edge_litert.interpreter", "SIN; .*pip install ai-edge-litert"),
    ],
)
def test_missing_runtime(monkeypatch, build, module, words):
    content = build().content()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(dw.ModelError, match=f"cannot run: {words}"):
        dw.load(content)


def test_operator_that_the_runtime_lacks_too():
    c = tflite_cases.Case("float32", 0, False)
    y = c.add("Novelty", [c.x((1, 6, 6, 4))], shape=(1, 6, 6, 4))
    inputs = [y, c.numbers((1, 3, 3, 4)), c.numbers(4)]
    c.add("Oddity", [c.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", shape=(1, 6, 6, 4), strideH=1, strideW=1)])
    with pytest.raises(dw.ModelError, match="cannot run: Novelty, Oddity; LiteRT cannot run them either"):
        dw.load(c.content())


def test_operator_whose_shapes_show_that_it_has_no_kernel():
    c = onnx_cases.Case(13, "float32", 0)
    c.add("Resize", _depthwise(c, c.x((1, 4, 6, 6))), None, None, [1, 8, 6, 6])
    model = dw.load(c.content())
    assert "Resize" in model.handed_over[0].operators
    assert_agree(model(*c.values), c.reference(c.values))


def test_external_data_of_a_part_obeys_the_same_rules(tmp_path):
    c = onnx_cases.Case(13, "float32", 0)
    c.add("Add", c.add("Sin", c.x((300,))), c.numbers(300))
    onnx.save(c.model(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    assert_agree(dw.load(tmp_path / "m.onnx")(*c.values), c.reference(c.values))
    with pytest.raises(dw.ModelError, match="give the model's path"):
        dw.load((tmp_path / "m.onnx").read_bytes())
    # Nothing but the runtime would read this one.
    outside = TensorProto(name="outside", dims=[300], data_type=1, data_location=TensorProto.EXTERNAL)
    outside.external_data.add(key="location", value="../w.bin")
    c.initializers.append(outside)
    c.add("Sin", "outside")
    (tmp_path / "inner").mkdir()
    with pytest.raises(dw.ModelError, match="inside the model's folder"):
        dw.load(c.save(tmp_path / "inner"))


def test_recurrent_layer_keeps_its_state_until_a_reset():
    c = tflite_cases.Case("float32", 0, False)
    x = c.add("FULLY_CONNECTED", [c.x((1, 5)), c.numbers((4, 5)), -1], "FullyConnected", shape=(1, 4))
    state = c.tensor((1, 3), "float32")
    c.graph.tensors[state].isVariable = True
    c.add("RNN", [x, c.numbers((3, 4)), c.numbers((3, 3)), c.numbers(3), state], "RNN", shape=(1, 3))
    model, first = dw.load(c.content()), c.reference(c.values)
    assert_agree(model(*c.values), first)
    assert not np.allclose(model(*c.values), first)
    model.reset()
    assert "because of RNN" in model.summary(times=True)
    assert_agree(model(*c.values), first)


def test_result_of_unknown_type_keeps_what_follows_in_its_part():
    c = onnx_cases.Case(13, "float32", 0)
    _depthwise(c, c.add("com.microsoft.FastGelu", _depthwise(c, c.x((1, 4, 6, 6)))))
    model = dw.load(c.content())
    assert [each.count for each in model.handed_over] == [3]
    assert_agree(model(*c.values), c.reference(c.values))


def _dilated_pool(c, kind, x, rank, **attributes):
    return c.add(kind, x, kernel_shape=[3] * rank, strides=[2] * rank, dilations=[2] * rank, **attributes)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("AveragePool", {"ceil_mode": 1, "count_include_pad": 1}), ("MaxPool", {"auto_pad": "SAME_UPPER"})],
)
def test_pool_that_onnx_runtime_gets_wrong_is_refused(kind, attributes):
    c = onnx_cases.Case(19, "float32", 0)
    _dilated_pool(c, kind, c.x((1, 1, 6, 7, 8)), 3, **attributes)
    with pytest.raises(dw.ModelError, match=f"ONNX Runtime cannot be relied on for {kind} with dilations"):
        dw.load(c.content())


def test_pool_that_onnx_runtime_gets_wrong_keeps_its_kernel():
    c = onnx_cases.Case(19, "float32", 0)
    y = c.add("Sin", _dilated_pool(c, "MaxPool", c.x((1, 2, 12, 16)), 2, auto_pad="SAME_UPPER"))
    _dilated_pool(c, "MaxPool", y, 2, auto_pad="SAME_UPPER")
    model = dw.load(c.content())
    assert [part.count for part in model.handed_over] == [1]
    assert_agree(model(*c.values), ReferenceEvaluator(c.model()).run(None, {"x0": c.values[0]}))


def test_custom_options_after_the_flatbuffer_reach_litert():
    c, start = tflite_cases.Case("float32", 0, False), 4096
    inputs = [c.x((1, 2, 4)), c.x((1, 2, 3)), c.constant(np.float32([[0.25, 0.75, 0.5, 0.5], [0.75, 0.25, 0.5, 0.5]]))]
    c.operator("TFLite_Detection_PostProcess", inputs, [c.tensor((), "float32") for _ in range(4)])
    options = {"max_detections": 1, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": -9.0}
    packed = bytes(flexbuffers.Dumps(options | {"nms_iou_threshold": 0.5} | {f"{axis}_scale": 1.0 for axis in "xywh"}))
    operator = c.graph.operators[-1]
    operator.customOptions = list(packed)
    expected = c.reference(c.values)
    operator.customOptions = None
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = start, len(packed)
    assert_agree(dw.load(c.content().ljust(start, b"\0") + packed)(*c.values), expected)


def test_tflite_part_with_data_in_another_file_is_refused():
    c = tflite_cases.Case("float32", 0, False)
    elsewhere = c.tensor((1, 4), "float32")
    c.add("ATAN2", [c.x((1, 4)), elsewhere], shape=(1, 4))
    c.graph.tensors[elsewhere].externalBuffer = 1
    with pytest.raises(dw.ModelError, match="ATAN2 with data in another file"):
        dw.load(c.content())
