"""A network's 8-bit sums that leave int32, and biases that are no int32 at the scale of the sums."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx_models
import pytest
import tflite_models
from sampling import on_devices

import depthwise as dw

ROUNDINGS = ("tflite", "onnx")
TOP = 2**31 - 1
# The operator, and the weights' shape for four input and four output channels.
LAYERS = {
    "depthwise": ("conv2d", (3, 3, 1, 4)),
    "pointwise": ("conv2d", (1, 1, 4, 4)),
    "dense": ("conv2d", (3, 3, 4, 4)),
    "grouped": ("conv2d", (3, 3, 2, 4)),
    "fully_connected": ("fully_connected", (4, 4)),
}


def _named(*lists):
    return {"-".join(map(str, each)): each for each in itertools.product(*lists)}


def _integers(shape, seed=0):
    return np.random.default_rng(seed).integers(-127, 128, shape).astype(np.int8)


def _run(graph, y, device, *inputs):
    graph.output(y)
    return dw.Model(graph, device=device)(*inputs)[0]


def _sums(x, w):
    """Those of a layer without padding, in int64."""
    w = w.reshape((1,) * (4 - w.ndim) + w.shape).astype(np.int64)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int64), w.shape[:2], (1, 2))
    groups = x.shape[3] // w.shape[2]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups, 3), strict=True)
    return np.concatenate([np.einsum("nyxcij,ijcf->nyxf", *pair) for pair in pairs], -1)


def _scaled(sums, ratios, rounding, rounds_once=False):
    """The manual's formulas, in Python's integers."""

    def one(total, ratio):
        if rounding == "onnx":
            return int(np.rint(np.float32(total) * np.float32(ratio)))
        exact, right = total * Fraction(ratio), max(-math.frexp(ratio)[1], 0)
        if rounds_once:
            return math.floor(exact + Fraction(1, 2))
        high = math.floor(exact * 2**right + Fraction(1, 2))
        return (abs(high) + 2**right // 2 >> right) * (1 if high > 0 else -1)

    return np.vectorize(one, [object])(np.asarray(sums).astype(object), np.float32(ratios).astype(object)).astype(int)


def _layer(kind, rounding, ratios):
    """A graph, what finishes and runs it with a bias, and the layer's sums. Only the weights' scales are not 1."""
    (operator, shape), x, graph = LAYERS[kind], _integers((1, 6, 7, 4), 1), dw.Graph(rounding)
    source = graph.input(x.shape, "int8", quantization=dw.Quantization(1, 5))
    w = graph.constant(_integers(shape), quantization=dw.Quantization(ratios, 0, -1))

    def run(bias, device="cpu", **stored):
        y = graph.apply(operator, source, w, bias, **stored or {"quantization": dw.Quantization(1)})
        return _run(graph, y, device, x)

    return graph, run, _sums(x.astype(int) - 5, w.array)


@on_devices("entry", _named(LAYERS, ROUNDINGS), cpu=10, opencl=0, gles=1, cuda=10, simulated=2)
def test_int32_biases_at_their_limits_are_exact(device, entry):
    (kind, rounding), ratios = entry, [2e-3, 20.5 / 2**31, 90.5 / 2**31, 1e-8]
    bias = np.int32([700, TOP, -TOP, TOP])
    _, run, sums = _layer(kind, rounding, ratios)
    expected = _scaled(sums + bias, ratios, rounding, kind == "fully_connected").clip(-128, 127)
    assert [set(expected[..., each].flat) for each in (1, 2, 3)] == [{20, 21}, {-90, -91}, {21}]
    np.testing.assert_array_equal(run(bias, device), expected)


# For each channel: the ratio, and the real bias.
BIASES = {
    "dead": ([2e-3, 1e-9, 1e-20, 1e-38], [3, 35, -77, 1e30]),
    "nearly_dead": ([2e-3, 1e-8, 1e-12, 1e-9], [3, 35.5, -77.5, -200]),
    "coarse": ([2e-3, 100, 40, 3], [3, 40.25, -17, 1.25]),
}


@on_devices(
    "entry", _named(LAYERS, ROUNDINGS, BIASES, ("float", "scaled")), cpu=14, opencl=1, gles=1, cuda=20, simulated=2
)
def test_real_biases_of_any_size(device, entry):
    kind, rounding, name, form = entry
    ratios, real = map(np.float32, BIASES[name])
    graph, run, sums = _layer(kind, rounding, ratios)
    if name == "coarse":  # so that some results do not saturate
        real[1:] -= sums[0, 0, 0, 1:] * ratios[1:]
    bias = real
    if form == "scaled":
        stored_as = dw.Quantization(abs(real) / 4, [7, -3, 0, 2**30], 0)
        bias = graph.constant(np.int32(4 * np.sign(real).astype(int) + stored_as.zero_points), quantization=stored_as)
    exact, y = (sums * ratios.astype(np.float64) + real).clip(-128, 127), run(bias, device)
    np.testing.assert_allclose(y[..., 0], exact[..., 0], rtol=0, atol=0.51)
    np.testing.assert_allclose(y[..., 1:], exact[..., 1:], rtol=0, atol=0.5001)


def test_int32_bias_has_the_scale_of_the_sums_in_a_layer_that_gives_floats():
    _, run, sums = _layer("pointwise", "tflite", [0.25] * 4)
    bias = np.int32([1000, -1000, 4, 0])
    np.testing.assert_array_equal(run(bias, dtype="float32"), (sums + bias) / 4)


@pytest.mark.parametrize("form", ["QDQ", "QLinearConv"])
def test_onnx_file_with_a_dead_channel(form, tmp_path):
    net, x, w = onnx_models.Net(), _integers((1, 3, 4, 4)), _integers((2, 3, 1, 1), 1)
    scales, zero = np.float32([4e-3, 1e-8]), np.int8(0)
    source = net.input(x.shape, "int8")
    if form == "QDQ":
        real = net.add("DequantizeLinear", source, 1.0, zero), net.add("DequantizeLinear", w, scales, axis=0)
        bias = net.add("DequantizeLinear", np.int32([0, 2147]), 0.01)
        net.add("QuantizeLinear", net.add("Conv", *real, bias), 1.0, zero)
    else:
        net.add(form, source, 1.0, zero, w, scales, np.int8([0, 0]), 1.0, zero, np.int32([0, TOP]))
    [y] = dw.load(net.save(tmp_path))(x)
    ordinary = _sums(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))[..., 0]
    np.testing.assert_array_equal(y[:, 0], _scaled(ordinary, scales[0], "onnx").clip(-128, 127))
    assert set(y[:, 1].flat) == {21}


def test_tflite_file_adds_its_bias_as_it_is(tmp_path):
    net, x = tflite_models.Net(), _integers((1, 3, 3, 2))
    w, bias = net.constant(_integers((2, 1, 1, 2), 1), ([4e-3, 2e-3], 0)), net.constant([9000, -9000], ([1e-3] * 2, 0))
    inputs, y = [net.input(x.shape, "int8", (1, 0)), w, bias], net.tensor(x.shape, "int8", (1, 0))
    net.operator("CONV_2D", inputs, [y], "Conv2D", strideW=1, strideH=1)
    np.testing.assert_array_equal(dw.load(net.save(tmp_path))(x)[0], net.reference([x])[0])


def _long_rows(terms):
    """Rows whose sums are about the greatest, the least, in between, and small."""
    x = np.random.default_rng(0).integers(0, 256, (5, terms), np.uint8)
    x[0], x[1], x[3] = 255, 0, 100
    x[3, :9] = 103
    return x


@on_devices(
    "entry",
    _named(("fully_connected", "conv2d", "matmul"), ROUNDINGS, (40_000, 150_001, 150_004)),
    cpu=9,
    opencl=1,
    gles=0,
    cuda=18,
)
def test_long_products_are_exact(device, entry):
    operator, rounding, terms = entry
    if device == "gles" and operator == "matmul":
        pytest.skip("llvmpipe cannot loop so often")
    x, w, graph = _long_rows(terms), _long_rows(terms)[[0, 2, 1]].T.copy(), dw.Graph(rounding)
    ratio, sums = np.float32(1 / (terms * 390)), (x.astype(np.int64) - 100) @ (w.astype(np.int64) - 1)
    x = x.reshape(5, 1, 1, -1) if operator == "conv2d" else x
    source, inputs = graph.input(x.shape, "uint8", quantization=dw.Quantization(1, 100)), [x]
    if operator == "matmul":
        weights, inputs = graph.input(w.shape, "uint8", quantization=dw.Quantization(ratio, 1)), [x, w]
    else:
        weights = graph.constant(w[None, None] if x.ndim == 4 else w, quantization=dw.Quantization(ratio, 1))
    y = _run(graph, graph.apply(operator, source, weights, quantization=dw.Quantization(1, 128)), device, *inputs)
    expected = _scaled(sums, ratio, rounding, operator == "fully_connected") + 128
    np.testing.assert_array_equal(y.reshape(5, 3), expected)


@on_devices("entry", _named(("fully_connected", "conv2d"), ROUNDINGS), cpu=4, opencl=0, gles=1, cuda=4)
def test_long_layer_rounds_small_sums_and_ties_as_any_other(device, entry):
    (operator, rounding), ratios = entry, [0.5, 0.25, 2**-6, 0.3, 1, 7.3, 1e9, 2**-26, 2**-27, 2**-33]
    x, w = np.zeros((1, 1, 24, 70_000), np.uint8), np.full((1, 1, 70_000, len(ratios)), 255, np.uint8)
    x[..., 0], w[:, :, 0], x[:, :, 20:, 1:] = np.arange(24) * 2, 1, 255
    # The last rows' sums in channels 7 and 8 lie on both sides of a tie, beyond 2^32.
    bias = np.int32([-21] * 7 + [135 * 2**25 - 69_999 * 255**2 - 44, 67 * 2**26 - 69_999 * 255**2 - 44, 0])
    graph, sums = dw.Graph(rounding), _sums(x, w) + bias
    source = graph.input(x.shape, "uint8", quantization=dw.Quantization(1))
    weights = graph.constant(w if operator == "conv2d" else w[0, 0], quantization=dw.Quantization(ratios, 0, -1))
    y = _run(graph, graph.apply(operator, source, weights, bias, quantization=dw.Quantization(1, 128)), device, x)
    expected = _scaled(sums, ratios, rounding, operator == "fully_connected") + 128
    np.testing.assert_array_equal(y, expected.clip(0, 255))


@on_devices("entry", _named(("mean", "sum", "global_pool", "pool"), ROUNDINGS, (0, 1)), cpu=8, opencl=1, cuda=16)
def test_totals_of_a_huge_image(device, entry):
    operator, rounding, is_signed = entry
    # Means of 254.5 or −127.5, and of a trifle less in size: ties, which only an exact sum tells apart.
    dtype, value, step = ("int8", -127, -1) if is_signed else ("uint8", 254, 1)
    x = np.full((2, 4096 + (operator == "pool"), 4200, 1), value, dtype)
    x[:, :2048] += step
    x[1, 0, 0] = value
    graph, stored_as, terms = dw.Graph(rounding), dw.Quantization(1, 0), 4096 * 4200
    source = graph.input(x.shape, dtype, quantization=stored_as)
    if "pool" in operator:
        y = graph.apply("average_pool", source, window=(4096, 4200), stride=(2, 1))
    else:
        scale = 2 * terms if operator == "sum" else 2
        y = graph.apply(operator, source, axes=(1, 2), quantization=dw.Quantization(scale))
    y = _run(graph, y, device, x).ravel().tolist()
    if "pool" not in operator:
        assert y == [-64 if is_signed else 127] * 2
    elif rounding == "tflite":
        assert y == [value + step, value]
    else:
        assert set(y) <= {value + step, value}
