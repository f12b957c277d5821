"""Each TFLite operator beside LiteRT's reference kernels: floats to 1e-4 of their scale, and 8 bits exactly."""

import numpy as np
import pytest
import tflite_cases
from model_checks import assert_agree, check, random_values
from sampling import on_devices
from tflite_models import Net

import depthwise as dw
from depthwise.graph import formats, tables


@on_devices("name", {name: name for name in tflite_cases.NAMES}, cpu=120, opencl=8, gles=20, cuda=60)
def test_operator(device, name, tmp_path):
    case = tflite_cases.build(name)
    check(case, case.values, tmp_path, device)


_SCALED = {f"{name}-{turn}": (name, turn) for name in tflite_cases.NAMES if "int8" in name for turn in range(1, 4)}


@on_devices("entry", _SCALED, cpu=20)
def test_operator_with_other_scales(device, entry, tmp_path):
    case = tflite_cases.build(*entry)
    check(case, case.values, tmp_path, device)


_TABLED = ("RELU", "HARD_SWISH", "ELU", "ABS", "EXP", "LEAKY_RELU", "LOGISTIC", "TANH", "GELU", "QUANTIZE-")


@pytest.mark.parametrize("name", [name for name in tflite_cases.NAMES if name.startswith(_TABLED) and "int8" in name])
def test_table_is_exact_for_many_scales(name, tmp_path):
    """It needs no kernel, so it can try many more than the tests above."""
    for turn in range(40):
        case = tflite_cases.build(name, turn)
        (node,) = formats.read(case.save(tmp_path)).nodes
        table = tables.table(*node.inputs, node.output, node.operator, node.attributes.get("activation"), "tflite")
        assert_agree([table[case.values[0].view(np.uint8)]], case.reference(case.values))


def test_sizes_that_the_signature_leaves_open_may_change(tmp_path):
    case = tflite_cases.build("computed-shape:float32")
    model = dw.load(case.save(tmp_path))
    assert model.inputs[0].shape == (None, None, None, 4)
    for shape in ((1, 5, 2, 4), (2, 3, 7, 4)):
        x = random_values(case.random, shape, "float32")
        assert_agree(model(x), case.reference([x]))


def test_inputs_and_outputs_keep_their_order_and_names(tmp_path):
    net = Net()
    a, b = net.input((2,)), net.input((2,))
    total, difference = net.add("ADD", [a, b], "Add"), net.add("SUB", [a, b], "Sub")
    net.graph.inputs, net.graph.outputs = [b, a], [difference, a, total]
    model = dw.load(net.save(tmp_path))
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["t1", "t0", "t3", "t0", "t2"]
    results = model(np.float32([1, 2]), np.float32([10, 20]))
    assert [each.tolist() for each in results] == [[9, 18], [10, 20], [11, 22]]


@pytest.mark.parametrize("axis", [0, 3], ids=["right-axis", "wrong-axis"])
def test_bias_scales_follow_its_only_axis(tmp_path, axis):
    case = tflite_cases.build("depthwise:int8")
    expected = case.reference(case.values)
    case.graph.tensors[2].quantization.quantizedDimension = axis
    assert_agree(dw.load(case.save(tmp_path))(*case.values), expected)


def test_channel_with_a_scale_of_zero_gives_the_zero_point(tmp_path):
    case = tflite_cases.build("conv:int8")
    for tensor in case.graph.tensors[1:3]:
        tensor.quantization.scale[2] = 0.0
    check(case, case.values, tmp_path, "cpu")


def test_hybrid_layer_computes_with_its_weights_dequantized(tmp_path):
    """LiteRT would quantize the input too, so the oracle is the float layer."""
    random = np.random.default_rng(0)
    x, w = random_values(random, (3, 20), "float32"), random_values(random, (6, 20), "int8")
    net = Net()
    net.add("FULLY_CONNECTED", [net.input(x.shape), net.constant(w, (0.125, 0)), -1], "FullyConnected")
    assert_agree(dw.load(net.save(tmp_path))(x), [x @ w.T.astype(np.float32) / 8])
