"""Transposed convolutions, and the operators that trade pixels for channels or for the batch."""

import struct

import numpy as np
import onnx_cases
import pytest
import tflite_cases
from model_checks import assert_agree, check, random_values
from sampling import on_devices
from tflite_cases import RELU6, SAME, VALID

import depthwise as dw

# The input's shape, that of the weights, and the attributes.
_ONNX = {
    "2x2": ((2, 5, 4, 6), (5, 3, 2, 2), {"strides": [2, 2]}),
    "4x4-padded": ((1, 4, 5, 3), (4, 8, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "output-padding": ((1, 3, 4, 5), (3, 2, 3, 3), {"strides": [3, 2], "pads": [1, 0, 2, 1], "output_padding": [2, 1]}),
    "gaps": ((1, 3, 3, 4), (3, 2, 1, 2), {"strides": [2, 3]}),
    "dilated": ((1, 3, 4, 5), (3, 4, 3, 2), {"strides": [2, 1], "dilations": [3, 2]}),
    "cropped-beyond-the-filter": ((1, 2, 9, 9), (2, 3, 3, 3), {"strides": [1, 2], "pads": [4, 5, 3, 4]}),
    "same-upper": ((1, 3, 4, 5), (3, 2, 3, 5), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "same-lower": ((1, 3, 4, 5), (3, 2, 3, 5), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    "output-shape": ((1, 3, 4, 5), (3, 2, 4, 3), {"strides": [2, 2], "output_shape": [7, 10]}),
    "depthwise": ((2, 6, 5, 4), (6, 1, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1], "group": 6}),
    "depthwise-multiplier": ((1, 3, 5, 4), (3, 2, 3, 3), {"strides": [2, 3], "group": 3}),
    "depthwise-dilated": ((1, 8, 11, 6), (8, 1, 3, 3), {"dilations": [5, 1], "pads": [10, 1, 10, 1], "group": 8}),
    "grouped": ((1, 6, 1, 7), (6, 4, 1, 5), {"strides": [1, 2], "pads": [0, 2, 0, 2], "group": 2}),
    "one-channel": ((1, 1, 4, 4), (1, 1, 3, 3), {"strides": [2, 2]}),
    "1d": ((2, 4, 9), (4, 3, 8), {"strides": [4], "pads": [2, 2]}),
    "1d-depthwise": ((1, 4, 9), (4, 1, 5), {"strides": [2], "group": 4, "output_padding": [1]}),
}


@on_devices("name", {name: name for name in _ONNX}, cpu=16, opencl=1, gles=2, cuda=16)
def test_onnx_transposed_convolution(device, name, tmp_path):
    (x, w, attributes), c = _ONNX[name], onnx_cases.Case(13, "float32", 0)
    filters = w[1] * attributes.get("group", 1)
    y = c.add("ConvTranspose", c.x(x), c.numbers(*w), c.numbers(filters), **attributes)
    c.add("Relu", c.add("BatchNormalization", y, *(abs(c.numbers(filters)) for _ in range(4))))
    check(c, c.values, tmp_path, device)


def test_transposed_convolution_between_quantizers_runs_in_8_bits(tmp_path):
    c = onnx_cases.Case(13, "int8", 0)
    x, w = c.add("DequantizeLinear", *c.stored((1, 4, 5, 5))), c.weights((4, 6, 3, 3), 1)
    y = c.add("ConvTranspose", x, c.add("DequantizeLinear", *w, axis=1), c.numbers(6), strides=[2, 2])
    c.add("QuantizeLinear", y, *c.scaled())
    model = dw.load(c.save(tmp_path))
    assert "float32" not in model.summary()
    assert_agree(model(*c.values), c.reference(c.values), steps=1)


# The filter, the stride, the padding and the output's size, for an input of 4×5.
_WALKS = {
    "2x2": ((2, 2), (2, 2), SAME, (8, 10)),
    "3x3-odd": ((3, 3), (2, 2), SAME, (7, 10)),
    "valid": ((4, 1), (2, 1), VALID, (10, 5)),
    "unstrided": ((3, 2), (1, 1), SAME, (4, 5)),
}
_TFLITE = {f"{name}:{dtype}": (walk, dtype) for name, walk in _WALKS.items() for dtype in tflite_cases.ALL}


@on_devices("case", _TFLITE, cpu=6, opencl=1, gles=1, cuda=12)
def test_tflite_transposed_convolution(device, case, tmp_path):
    (taps, (down, across), padding, size), dtype = case
    c = tflite_cases.Case(dtype, 0, False)
    x, w = c.x((2, 4, 5, 7)), random_values(c.random, (6, *taps, 7), dtype)
    scales = {"float32": None, "uint8": (0.002, 120), "int8": (c.random.uniform(0.001, 0.003, 6), 0)}[dtype]
    bias = random_values(c.random, 6, dtype) if c.is_float else c.random.integers(-3000, 3000, 6, np.int32)
    bias = c.constant(bias, scales and (c.like(x)[0] * np.array(scales[0]), 0))
    fields = {"padding": padding, "strideH": down, "strideW": across, "fusedActivationFunction": RELU6 * padding}
    c.y("TRANSPOSE_CONV", [c.constant([2, *size, 6]), c.constant(w, scales), x, bias], "TransposeConv", **fields)
    check(c, c.values, tmp_path, device)


@pytest.mark.parametrize(("padding", "taps", "size"), [(1, 2, 8), (1, 4, 8), (2, 3, 9)])
def test_mediapipes_transposed_convolution(tmp_path, padding, taps, size):
    """The reference kernels lack it, so the builtin operator is the oracle."""
    custom, builtin = (tflite_cases.Case("float32", 0, False) for _ in range(2))
    x, w, bias = next(
        iter({(c.x((1, 4, 4, 3)), c.numbers((2, taps, taps, 3)), c.numbers(2)) for c in (custom, builtin)})
    )
    custom.add("Convolution2DTransposeBias", [x, w, bias], shape=(1, size, size, 2))
    custom.graph.operators[0].customOptions = list(struct.pack("<3i", padding, 2, 2))
    inputs = [builtin.constant([1, size, size, 2]), w, x, bias]
    builtin.add("TRANSPOSE_CONV", inputs, "TransposeConv", padding=padding - 1, strideH=2, strideW=2)
    assert_agree(dw.load(custom.save(tmp_path))(*custom.values), builtin.reference(custom.values))


@pytest.mark.parametrize(
    ("kind", "mode"), [("DepthToSpace", {"mode": "DCR"}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})]
)
def test_onnx_depth_and_space(tmp_path, kind, mode):
    c = onnx_cases.Case(13, "float32", 0)
    c.add(kind, c.x((2, 18, 3, 6)), blocksize=3, **mode)
    check(c, c.values, tmp_path, "cpu")


@pytest.mark.parametrize("dtype", tflite_cases.SIGNED)
@pytest.mark.parametrize(("name", "kind"), [("DEPTH_TO_SPACE", "DepthToSpace"), ("SPACE_TO_DEPTH", "SpaceToDepth")])
def test_tflite_depth_and_space(tmp_path, name, kind, dtype):
    c = tflite_cases.Case(dtype, 0, False)
    c.move(name, [c.x((2, 4, 6, 12))], kind, blockSize=2)
    check(c, c.values, tmp_path, "cpu")


@pytest.mark.parametrize("dtype", tflite_cases.SIGNED)
@pytest.mark.parametrize("name", ["SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"])
@pytest.mark.parametrize(
    ("shape", "block", "pads"), [((6, 7, 2), [3], [[2, 3]]), ((6, 5, 4, 3), [2, 3], [[1, 0], [0, 2]])]
)
def test_batch_and_space(tmp_path, name, dtype, shape, block, pads):
    c = tflite_cases.Case(dtype, 0, False)
    c.move(name, [c.x(shape), c.constant(block), c.constant(pads)])
    check(c, c.values, tmp_path, "cpu")
