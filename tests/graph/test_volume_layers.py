"""3-D convolutions in models."""

import onnx_cases
import pytest
import tflite_cases
from model_checks import assert_agree
from sampling import on_devices

import depthwise as dw
from depthwise.graph import model as models

# The shape of the weights, and the attributes.
_LAYERS = {
    "depthwise": ((6, 1, 3, 3, 3), {"group": 6, "pads": [1] * 6}),
    "depthwise-strided": ((12, 1, 2, 3, 1), {"group": 6, "strides": [2, 1, 2], "auto_pad": "SAME_LOWER"}),
    "depthwise-in-time": ((6, 1, 3, 1, 1), {"group": 6, "dilations": [2, 1, 1]}),
    "pointwise": ((4, 6, 1, 1, 1), {}),
    "pointwise-strided": ((4, 6, 1, 1, 1), {"strides": [2, 2, 2]}),
    "dense": ((5, 6, 3, 2, 3), {"strides": [2, 1, 2], "dilations": [2, 1, 1], "pads": [1, 0, 1, 2, 1, 0]}),
    "grouped": ((4, 3, 2, 1, 1), {"group": 2}),
}
_INPUT = (2, 6, 7, 5, 8)


def _check(c, device="cpu", steps=0):
    assert_agree(dw.load(c.content(), device, hand_over=False)(*c.values), c.reference(c.values), steps)


@on_devices("name", {name: name for name in _LAYERS}, cpu=7, opencl=0, gles=2, cuda=7)
@pytest.mark.parametrize(
    "variant", ["plain", *(pytest.param(each, marks=pytest.mark.full) for each in ("computed", "any-size"))]
)
def test_float_layer(device, name, variant, monkeypatch):
    if variant == "any-size":
        monkeypatch.setattr(models, "_FIXED_SIZES", 0)
    (w, attributes), c = _LAYERS[name], onnx_cases.Case(13, "float32", 0)
    x, weights = c.x(_INPUT), c.x(w) if variant == "computed" else c.numbers(*w)
    c.add("Relu", c.add("Conv", x, weights, c.numbers(w[0]), kernel_shape=w[2:], **attributes))
    _check(c, device)


@pytest.mark.parametrize("name", ["depthwise", "dense"])
def test_8_bit_layer(name):
    (w, attributes), c = _LAYERS[name], onnx_cases.Case(13, "uint8", 0)
    c.add("QLinearConv", *c.stored(_INPUT), *c.weights(w, 0), *c.scaled(), c.bias(w[0]), **attributes)
    _check(c, steps=1)


def test_tflite_layer():
    c = tflite_cases.Case("float32", 0, False)
    fields = {"strideD": 2, "strideH": 1, "strideW": 3, "dilationHFactor": 2, "fusedActivationFunction": 1}
    c.add("CONV_3D", [c.x(_INPUT), c.numbers((3, 2, 2, 8, 4)), c.numbers(4)], "Conv3D", **fields)
    _check(c)
