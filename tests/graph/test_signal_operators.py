"""What audio networks and their front ends need: causal layers, logarithms, powers, framing and wrapped padding."""

import numpy as np
import onnx_cases
import pytest
import tflite_cases
from model_checks import assert_agree, check, random_values
from sampling import on_devices

import depthwise as dw

_SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, 2**23 + 1, 2**24, np.inf, -np.inf, np.nan])
_devices = on_devices("unused", {"": None}, cpu=1, opencl=0, gles=1, simulated=0, cuda=1)


def _apply(device, operator, *inputs):
    graph = dw.Graph()
    graph.output(graph.apply(operator, *(graph.input(each.shape) for each in inputs)))
    return dw.Model(graph, device)(*inputs)[0]


@_devices
def test_logarithm(device, unused):
    least = 1e-44 if device == "cpu" else 1e-37
    x = np.concatenate([np.geomspace(least, 3e38, 500), np.linspace(0.99, 1.01, 100), _SPECIAL]).astype(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(_apply(device, "log", x), np.log(np.float64(x)), rtol=6e-7)


@_devices
def test_power(device, unused):
    bases = np.concatenate([np.geomspace(1e-6, 1e4, 48, dtype=np.float32), _SPECIAL])
    with np.errstate(all="ignore"):
        expected = np.power(bases[:, None], _SPECIAL)
    np.testing.assert_allclose(_apply(device, "power", bases[:, None], _SPECIAL), expected, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", tflite_cases.SIGNED)
def test_tflite_logarithm(tmp_path, dtype):
    c = tflite_cases.Case(dtype, 0, False)
    c.y("LOG", [c.x((1, 256), c.fixed(0.03, 0))])
    c.values[0] = abs(c.values[0]) if c.is_float else np.arange(256).astype(dtype)[None]
    check(c, c.values, tmp_path, "cpu")


def test_onnx_power_with_an_exponent_for_each_channel(tmp_path):
    c = onnx_cases.Case(13, "float32", 0)
    c.add("Log", c.add("Pow", c.add("Abs", c.x()), np.arange(-2, 3).reshape(5, 1, 1)))
    check(c, c.values, tmp_path, "cpu")


@on_devices("dtype", {each: each for each in tflite_cases.SIGNED}, cpu=2, opencl=0, gles=1, simulated=0, cuda=2)
@pytest.mark.parametrize("axis", [1, 2])
def test_gather_of_overlapping_frames(device, tmp_path, dtype, axis):
    c = tflite_cases.Case(dtype, 0, False)
    c.move(
        "GATHER",
        [c.x((2, 9, 12)), c.constant(2 * np.arange(3, dtype="i4")[:, None] + np.int32(range(5)))],
        "Gather",
        axis=axis,
    )
    check(c, c.values, tmp_path, device)


def test_padding_that_wraps_more_than_once():
    graph, x = dw.Graph(), np.arange(12, dtype=np.float32).reshape(3, 4)
    graph.output(graph.apply("pad", graph.input(x.shape), pads=(7, 1, 2, 9), mode="wrap"))
    assert_agree(dw.Model(graph)(x), [np.pad(x, ((7, 1), (2, 9)), "wrap")])


@pytest.mark.parametrize(
    ("length", "has_state", "attributes"),
    [(9, False, {}), (1, True, {"activation": "silu"}), (5, True, {"dilation": 2})],
)
def test_causal_convolution_with_state(tmp_path, length, has_state, attributes):
    c = onnx_cases.Case(21, "float32", 0)
    x, state = c.x((2, 6, length)), c.x((2, 6, 3 * attributes.get("dilation", 1))) if has_state else None
    c.add("com.microsoft.CausalConvWithState", x, c.numbers(6, 1, 4), c.numbers(6), state, count=2, **attributes)
    check(c, c.values, tmp_path, "cpu")


@pytest.mark.parametrize("indices", [[[1]], [[0, 1], [0, 2], [-1, 0]], [[[0, 1, 2], [1, 0, 3]]]])
def test_update_of_a_cache(tmp_path, indices):
    c, shape = onnx_cases.Case(16, "float32", 0), np.shape(indices)
    c.add("ScatterND", c.x((2, 3, 4)), indices, c.x(shape[:-1] + (2, 3, 4)[shape[-1] :]))
    assert_agree(dw.load(c.content(), hand_over=False)(*c.values), c.reference(c.values))


@pytest.mark.parametrize("dtype", tflite_cases.SIGNED)
def test_depthwise_layer_along_a_column(tmp_path, dtype):
    c = tflite_cases.Case(dtype, 0, False)
    w = c.constant(random_values(c.random, (1, 5, 1, 12), dtype), None if c.is_float else (0.002, 0))
    bias = c.numbers(12) if c.is_float else c.constant(np.arange(12, dtype=np.int32))
    fields = {"strideH": 2, "strideW": 3, "dilationHFactor": 2}
    c.y("DEPTHWISE_CONV_2D", [c.x((2, 22, 1, 6)), w, bias], "DepthwiseConv2D", **fields)
    check(c, c.values, tmp_path, "cpu")
