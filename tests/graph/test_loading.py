"""What `dw.load` takes, and how a call names its inputs."""

import numpy as np
import onnx_models
import pytest
import tflite_models

import depthwise as dw

A, B = np.float32([1, -2]), np.float32([10, 20])


def _onnx():
    net = onnx_models.Net()
    net.add("Sub", net.add("Relu", net.input((2,))), net.input((2,)))
    return net.content(), ("x0", "x1"), "y0_0"


def _tflite():
    net = tflite_models.Net()
    net.add("SUB", [net.add("RELU", [net.input((2,))]), net.input((2,))], "Sub")
    return net.content(), ("t0", "t2"), "t1"


pytestmark = pytest.mark.parametrize("build", [_onnx, _tflite])


def test_bytes_and_any_file_name(tmp_path, build):
    content = build()[0]
    (tmp_path / "download").write_bytes(content)
    for given in (content, bytearray(content), memoryview(content), tmp_path / "download"):
        assert dw.load(given)(A, B)[0].tolist() == [-9, -20]
    with pytest.raises(dw.ModelError, match=r"the model given as bytes.*truncated"):
        dw.load(content[: len(content) // 2])


def test_cut_drops_the_inputs_that_it_does_not_need(build):
    content, (first, _), inner = build()
    model = dw.load(content, outputs=[inner, first])
    assert [each.name for each in (*model.inputs, *model.outputs)] == [first, inner, first]
    assert [each.tolist() for each in model(A)] == [[1, 0], [1, -2]]
    with pytest.raises(dw.ModelError, match=f"outputs has '{inner}x'.*like '{inner}'"):
        dw.load(content, outputs=[inner + "x"])
    with pytest.raises(dw.ArgumentTypeError, match="give a list"):
        dw.load(content, outputs=inner)


def test_inputs_by_name(build):
    content, (first, second), _ = build()
    model = dw.load(content)
    assert model(**{second: B, first: A})[0].tolist() == model(A, **{second: B})[0].tolist() == [-9, -20]
    for given, named, words in [((A,), first, "given twice"), ((A,), "self", "not one of"), ((), first, "is missing")]:
        with pytest.raises(dw.ArgumentTypeError, match=words):
            model(*given, **{named: A})
