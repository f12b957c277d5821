"""Each ONNX operator beside ONNX Runtime: floats to 1e-4 of their scale, and 8 bits to one step."""

import numpy as np
import onnx_cases
from model_checks import assert_agree, check
from onnx_models import Net
from processes import run_python
from sampling import on_devices

import depthwise as dw


@on_devices("name", {name: name for name in onnx_cases.NAMES}, cpu=120, opencl=8, gles=20, cuda=60)
def test_operator(device, name, tmp_path):
    case = onnx_cases.build(name)
    check(case, case.values, tmp_path, device, steps=1)


def test_named_sizes_may_change(tmp_path):
    case = onnx_cases.build("computed-shape:float32")
    model = dw.load(case.save(tmp_path))
    assert model.inputs[0].shape == (None, 4, None, None)
    for shape in ((1, 4, 5, 2), (3, 4, 2, 7)):
        x = case.numbers(*shape)
        assert_agree(model(x), case.reference([x]))


def test_sizes_with_a_placeholder_for_a_name_may_differ(tmp_path):
    net = Net()
    net.add("Relu", net.input(("?", "?", "size", "size", -1)))
    x = np.ones((1, 2, 3, 4, 5), np.float32)
    assert_agree(dw.load(net.save(tmp_path))(x), [x])


def test_inputs_and_outputs_keep_their_order_and_names(tmp_path):
    net = Net()
    a, b = net.input((2,)), net.input((2,))
    net.outputs = [net.add("Add", a, b), a, net.add("Sub", a, b)][::-1]
    net.inputs.reverse()
    model = dw.load(net.save(tmp_path))
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["x1", "x0", "y1_0", "x0", "y0_0"]
    results = model(np.float32([1, 2]), np.float32([10, 20]))
    assert [each.tolist() for each in results] == [[9, 18], [10, 20], [11, 22]]


def test_nodes_may_be_out_of_order(tmp_path):
    case = onnx_cases.build("classifier:float32")
    case.nodes.reverse()
    check(case, case.values, tmp_path, "cpu")


def test_loading_does_not_import_the_whole_of_onnx(tmp_path):
    code = f"""
        import sys
        import depthwise as dw
        dw.load({str(onnx_cases.build("Relu:float32").save(tmp_path))!r})
        print(sorted({{"onnx", "ml_dtypes"}} & sys.modules.keys()))
        import onnx
        from depthwise.graph.formats import onnx_schema
        print(onnx.ModelProto is onnx_schema.ModelProto)
    """
    assert run_python(code).splitlines() == ["[]", "True"]
