"""Results that a tolerance would hide: ties, NaNs, and 8-bit operators that must equal LiteRT's to the bit."""

import math
from fractions import Fraction

import numpy as np
import onnx_models
import pytest
import tflite_models
from conftest import SIMULATED
from model_checks import check, random_values
from sampling import on_devices

import depthwise as dw

_CORNERS = {"plain": {}, "corners": {"alignCorners": True}, "centres": {"halfPixelCenters": True}}
_RESIZES = {f"{dtype}-{name}": (dtype, fields) for dtype in ("int8", "uint8") for name, fields in _CORNERS.items()}


@on_devices("entry", _RESIZES, cpu=4, opencl=0, gles=2, simulated=1, cuda=6)
def test_8_bit_bilinear_resizing(device, entry, tmp_path):
    (dtype, fields), net = entry, tflite_models.Net()
    x, outputs = net.input((1, 15, 21, 8), dtype, (0.05, 7)), []
    # Simple ratios put many results on ties.
    for size in ([30, 35], [9, 12], [43, 61]):
        inputs = [x, net.constant(size)]
        outputs.append(net.add("RESIZE_BILINEAR", inputs, "ResizeBilinear", dtype=dtype, stored_as=(0.05, 7), **fields))
    net.graph.outputs = outputs
    check(net, [random_values(np.random.default_rng(0), (1, 15, 21, 8), dtype)], tmp_path, device)


_SOFTMAXES = {
    f"{name}-{dtype}-{length}": (name, dtype, length)
    for name in ("SOFTMAX", "LOG_SOFTMAX")
    for dtype in ("int8", "uint8")
    for length in (2, 21, 300)
}


@on_devices("entry", _SOFTMAXES, cpu=5, opencl=1, gles=2, simulated=1, cuda=12)
def test_8_bit_softmax(device, entry, tmp_path):
    (name, dtype, length), net, outputs = entry, tflite_models.Net(), []
    shape, limits = ((3000 if device == SIMULATED else 200_000) // length, length), np.iinfo(dtype)
    fields = {"kind": "Softmax", "beta": 1.3} if name == "SOFTMAX" else {}
    stored_as = (1 / 256, limits.min) if name == "SOFTMAX" else (1 / 16, limits.max)
    for scale in (0.0123, 0.31):
        outputs.append(net.add(name, [net.input(shape, dtype, (scale, 3))], dtype=dtype, stored_as=stored_as, **fields))
    net.graph.outputs = outputs
    check(net, [random_values(np.random.default_rng(0), shape, dtype)] * 2, tmp_path, device)


def test_8_bit_softmax_whose_sum_would_overflow():
    graph, x = dw.Graph(), np.zeros((2, 9000), np.int8)
    x[1, 5] = 127
    source = graph.input(x.shape, x.dtype, quantization=dw.Quantization(0.25))
    graph.output(graph.apply("softmax", source, quantization=dw.Quantization(1 / 256, -128)))
    graph.output(graph.apply("softmax", source, log=True, quantization=dw.Quantization(1 / 16, 127)))
    shares, logarithms = dw.Model(graph)(x)
    np.testing.assert_array_equal(shares, np.where(x, 127, -128))
    np.testing.assert_array_equal(logarithms[0], 127 - round(16 * math.log(9000)))


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("rule", ["round_prefer_floor", "round_prefer_ceil"])
def test_ties_in_nearest_resizing_go_as_specified(tmp_path, coordinates, rule):
    def nearest(size, outputs):
        half = Fraction(1, 2)
        for index in range(outputs):
            position = {
                "half_pixel": (index + half) * size / outputs - half,
                "asymmetric": Fraction(index * size, outputs),
                "align_corners": Fraction(index * (size - 1), outputs - 1),
            }[coordinates]
            yield min(size - 1, math.floor(position + half) if "ceil" in rule else math.ceil(position - half))

    net, x, sizes = onnx_models.Net(19), np.arange(20 * 63, dtype=np.float32).reshape(1, 1, 20, 63), (6, 14, 18, 42, 54)
    source, attributes = net.input(x.shape), {"coordinate_transformation_mode": coordinates, "nearest_mode": rule}
    net.outputs = [net.add("Resize", source, None, None, [1, 1, size, size], **attributes) for size in sizes]
    for size, y in zip(sizes, dw.load(net.save(tmp_path))(x), strict=True):
        np.testing.assert_array_equal(y[0, 0], x[0, 0][np.ix_([*nearest(20, size)], [*nearest(63, size)])])


@pytest.mark.parametrize(
    ("opset", "inputs", "attributes"),
    [
        (10, [[1.0, 1.0, 1.5, 0.6]], {}),
        (13, [None, [1.0, 1.0, 1.2, 0.4]], {"coordinate_transformation_mode": "asymmetric"}),
        (13, [None, [1.0, 1.0, 0.3, 0.6]], {"nearest_mode": "round_prefer_ceil"}),
    ],
)
def test_nearest_resizing_by_scales(tmp_path, opset, inputs, attributes):
    net = onnx_models.Net(opset)
    net.add("Resize", net.input((1, 1, 20, 10)), *inputs, **attributes)
    check(net, [np.arange(200, dtype=np.float32).reshape(1, 1, 20, 10)], tmp_path, "cpu")


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


_WITH_NANS = {
    "max_pool": ({"window": 2, "stride": 2}, lambda x: x.reshape(2, 2, 2, 3, 2, -1).max((2, 4))),
    "max_pool-whole": ({"window": (4, 6), "activation": "relu"}, lambda x: x.max((1, 2), keepdims=True).clip(0)),
    "max": ({"axes": -1}, lambda x: x.max(-1)),
    "max-columns": ({"axes": 2}, lambda x: x.max(2)),
    "arg_max": ({}, lambda x: x.argmax(-1)),
    "arg_max-columns": ({"axis": 2}, lambda x: x.argmax(2)),
    "arg_max-last": ({"takes_last": True}, lambda x: x.shape[-1] - 1 - x[..., ::-1].argmax(-1)),
    "clip": ({"lower": -1, "upper": 0.5}, lambda x: x.clip(-1, 0.5)),
    "softmax": ({}, _softmax),
    "softmax-log": ({"log": True}, lambda x: np.log(_softmax(x))),
    "maximum": ({}, np.maximum),
    "minimum": ({}, np.minimum),
}


def _check_nans(device, dtype, is_constant):
    random, graph, expected = np.random.default_rng(0), dw.Graph(), []
    arrays = [random_values(random, (2, 4, 6, 19), dtype) for _ in "ab"]
    for array in arrays:
        array[random.random(array.shape) < 0.05] = np.nan
    inputs = [graph.input(each.shape, dtype) for each in arrays]
    for name, (attributes, function) in _WITH_NANS.items():
        count = 1 + isinstance(function, np.ufunc)
        graph.output(graph.apply(name.split("-")[0], *(arrays if is_constant else inputs)[:count], **attributes))
        expected.append(function(*np.float64(arrays[:count])))
    for name, result, wanted in zip(_WITH_NANS, dw.Model(graph, device)(*arrays), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-6, equal_nan=True, err_msg=name)


@on_devices("dtype", {name: name for name in ("float32", "float16")}, cpu=2, opencl=0, gles=1, simulated=1, cuda=2)
def test_maxima_keep_a_nan(device, dtype):
    _check_nans(device, dtype, is_constant=False)


def test_maxima_of_constants_keep_a_nan():
    _check_nans("cpu", "float32", is_constant=True)
