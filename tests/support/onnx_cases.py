"""ONNX's operators, each as a small model with random weights, scales and inputs."""

import zlib
from functools import partial

import numpy as np
from model_checks import random_values
from onnx import TensorProto, numpy_helper
from onnx_models import Net

IMAGE, LINE = (2, 5, 7, 9), (2, 4, 19)


class Case(Net):
    """A model with inputs for it. `dtype` is that of its 8-bit tensors."""

    def __init__(self, opset, dtype, seed):
        super().__init__(opset)
        self.dtype, self.random, self.values = dtype, np.random.default_rng(seed), []

    def numbers(self, *shape, dtype="float32"):
        return random_values(self.random, shape, dtype)

    def x(self, shape=IMAGE, dtype="float32"):
        self.values.append(self.numbers(*(size if isinstance(size, int) else 6 for size in shape), dtype=dtype))
        return self.input(shape, dtype)

    def scaled(self, scale=0.04):
        zero_point = np.iinfo(self.dtype).min + self.random.integers(60, 200)
        return [np.float32(scale * self.random.uniform(0.6, 1.6)), np.array(zero_point, self.dtype)]

    def stored(self, shape=IMAGE):
        """An 8-bit input, with its scale and zero point."""
        return [self.x(shape, self.dtype), *self.scaled()]

    def weights(self, shape, axis):
        """int8, with a scale for each channel."""
        scales = self.random.uniform(0.005, 0.015, shape[axis]) / np.sqrt(np.prod(shape) / shape[axis])
        return [self.numbers(*shape, dtype="int8"), scales.astype(np.float32), np.zeros(shape[axis], np.int8)]

    def bias(self, count):
        return self.random.integers(-3000, 3000, count, np.int32)


def _node(kind, *constants, shape=IMAGE, opset=13, **attributes):
    return opset, lambda c: c.add(kind, c.x(shape), *constants, **attributes)


def _of_inputs(kind, *shapes, opset=13, **attributes):
    return opset, lambda c: c.add(kind, *map(c.x, shapes), **attributes)


def _weighted(kind, *shapes, shape=IMAGE, opset=13, **attributes):
    return opset, lambda c: c.add(kind, c.x(shape), *(c.numbers(*each) for each in shapes), **attributes)


def _batch_norm(c, shape=IMAGE, x=None):
    parameters = c.numbers(3, shape[1])
    return c.add("BatchNormalization", x or c.x(shape), *parameters, np.abs(c.numbers(shape[1])), epsilon=1e-3)


def _gelu(c, is_half_first):
    x = c.x()
    gate = c.add("Add", c.add("Erf", c.add("Div", x, 2**0.5)), 1.0)
    c.add("Mul", *((c.add("Mul", x, 0.5), gate) if is_half_first else (c.add("Mul", x, gate), 0.5)))


def computed_shape(c):
    """x.view(x.size(0), x.size(1) // 2, -1), as PyTorch exports it."""
    x = c.x(("batch", 4, "height", "width"))
    sizes = c.add("Shape", x)
    batch, channels = (c.add("Gather", sizes, c.add("Constant", value_int=axis)) for axis in (0, 1))
    parts = [c.add("Unsqueeze", each, [0]) for each in (batch, c.add("Div", c.add("Neg", channels), -2))]
    c.add("Reshape", x, c.add("Concat", *parts, c.add("Constant", value_ints=[-1]), axis=0))


def _computed_size(c):
    x = c.x((1, 3, "height", "width"))
    size = c.add("Cast", c.add("Shape", x, start=2), to=TensorProto.FLOAT)
    size = c.add("Cast", c.add("Floor", c.add("Mul", size, 1.7)), to=TensorProto.INT64)
    c.add("Resize", x, None, None, c.add("Concat", c.add("Shape", x, end=-2), size, axis=0), mode="linear")


def _expanded(c):
    """x.expand(-1, 3, -1), as PyTorch exports it."""
    ones = c.add("ConstantOfShape", [3], value=numpy_helper.from_array(np.ones(1, np.int64)))
    shape = c.add("Where", c.add("Equal", [-1, 3, -1], c.add("Mul", ones, -1)), ones, [-1, 3, -1])
    c.add("Expand", c.x((2, 1, 4)), shape)


def _grid(c):
    x = c.x()
    columns = c.add("Range", 0.0, c.add("Cast", c.add("Gather", c.add("Shape", x), 3), to=TensorProto.FLOAT), 1.0)
    c.add("Add", x, c.add("Tile", c.add("Unsqueeze", columns, [0]), [7, 1]))


def classifier(c):
    x = c.add("Conv", c.x(("batch", 3, 9, 9)), c.numbers(8, 3, 3, 3), strides=[2, 2], pads=[1] * 4)
    x = c.add("Clip", _batch_norm(c, (1, 8), x), 0.0, 6.0)
    y = c.add("Conv", c.add("Pad", x, [0, 0, 1, 1] * 2), c.numbers(8, 1, 3, 3) / 9, c.numbers(8), group=8)
    y = c.add("Flatten", c.add("GlobalAveragePool", c.add("Add", x, y)))
    c.add("Softmax", c.add("Gemm", y, c.numbers(4, 8) / 9, c.numbers(4), transB=1))


_RESIZES = {
    f"Resize-{mode}-{coordinates}-{label}": _node(
        "Resize", None, *target, coordinate_transformation_mode=coordinates, **attributes
    )
    for mode, attributes in {
        "linear": {"mode": "linear"},
        **{name: {"nearest_mode": name} for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")},
    }.items()
    for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    for label, target in {"scales": [[1.0, 1.0, 2.0, 1.5]], "sizes": [None, [2, 5, 1, 17]]}.items()
}
_FLOAT = {
    "Conv": _weighted("Conv", (6, 5, 3, 2), (6,), pads=[1, 0, 2, 1], strides=[2, 1]),
    "Conv-same-upper": _weighted("Conv", (6, 5, 2, 4), auto_pad="SAME_UPPER", strides=[2, 2]),
    "Conv-same-lower": _weighted("Conv", (6, 5, 2, 4), auto_pad="SAME_LOWER", opset=7),
    "Conv-depthwise": _weighted("Conv", (10, 1, 3, 3), (10,), group=5, dilations=[2, 1], auto_pad="VALID"),
    "Conv-grouped": _weighted("Conv", (6, 2, 3, 3), (6,), shape=(1, 4, 6, 6), group=2),
    "Conv-1d": _weighted("Conv", (6, 4, 3), (6,), shape=LINE, pads=[2, 0], strides=[2]),
    "Conv-1d-depthwise": _weighted("Conv", (4, 1, 5), shape=LINE, group=4, dilations=[2], pads=[4, 4]),
    "Gemm": _weighted("Gemm", (6, 9), (6,), shape=(3, 9), transB=1),
    "Gemm-scaled": _weighted("Gemm", (9, 6), (3, 1), shape=(9, 3), transA=1, alpha=0.5, beta=-2.0),
    "Gemm-scaled-alike": _weighted("Gemm", (9, 6), (6,), shape=(3, 9), alpha=0.5, beta=0.5, opset=7),
    "Gemm-computed": _of_inputs("Gemm", (3, 9), (6, 9), (6,), transB=1),
    "MatMul": _weighted("MatMul", (9, 4)),
    "MatMul-vector": _weighted("MatMul", (9,)),
    "MatMul-computed": _of_inputs("MatMul", (2, 1, 4, 5), (3, 5, 6)),
    "BatchNormalization": (9, _batch_norm),
    "BatchNormalization-flat": (15, partial(_batch_norm, shape=(3, 7))),
    "MaxPool": _node("MaxPool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "MaxPool-ceil": _node("MaxPool", kernel_shape=[2, 2], strides=[2, 3], dilations=[1, 2], ceil_mode=1),
    **{
        f"{kind}-ceil-small": _node(kind, shape=(2, 4, 2, 5), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, **more)
        for kind, more in (("MaxPool", {}), ("AveragePool", {"count_include_pad": 1, "opset": 19}))
    },
    "MaxPool-1d": _node("MaxPool", shape=LINE, kernel_shape=[4], strides=[2], auto_pad="SAME_LOWER"),
    "AveragePool": _node("AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, opset=7),
    "AveragePool-counted": _node("AveragePool", kernel_shape=[3, 3], pads=[1, 0, 1, 2], count_include_pad=1),
    "AveragePool-ceil": _node(
        "AveragePool", kernel_shape=[3, 3], strides=[4, 3], pads=[1] * 4, ceil_mode=1, count_include_pad=1, opset=19
    ),
    "AveragePool-1d": _node("AveragePool", shape=LINE, kernel_shape=[3], auto_pad="SAME_UPPER"),
    **{kind: _node(kind) for kind in ("GlobalAveragePool", "GlobalMaxPool")},
    "GlobalAveragePool-1d": _node("GlobalAveragePool", shape=LINE),
    **{kind: _of_inputs(kind, IMAGE, (5, 1, 1)) for kind in ("Add", "Sub", "Mul", "PRelu")},
    **{kind: _of_inputs(kind, IMAGE, (9,), (7, 1)) for kind in ("Sum", "Max", "Min", "Mean")},
    "Div": _node("Div", np.linspace(1, 2, 9)),
    **{kind: _node(kind) for kind in ("Relu", "Sigmoid", "Tanh", "Softplus", "Abs", "Exp", "Erf", "Neg", "Selu")},
    **{kind: _node(kind) for kind in ("LeakyRelu", "Elu", "HardSigmoid", "Identity", "com.microsoft.Gelu")},
    **{f"{kind}-alpha": _node(kind, alpha=0.3) for kind in ("LeakyRelu", "Elu", "HardSigmoid")},
    **{kind: _node(kind, opset=20) for kind in ("HardSwish", "Mish", "Gelu")},
    "Gelu-tanh": _node("Gelu", opset=20, approximate="tanh"),
    "Gelu-by-erf": (13, partial(_gelu, is_half_first=False)),
    "Gelu-by-erf-half-first": (13, partial(_gelu, is_half_first=True)),
    "Swish": _node("Swish", opset=24),
    "Swish-alpha": _node("Swish", opset=24, alpha=1.7),
    **{kind: (13, lambda c, kind=kind: c.add(kind, c.add("Exp", c.x()))) for kind in ("Sqrt", "Reciprocal")},
    **{f"Pow-{exponent}": _node("Pow", exponent) for exponent in (2.0, 3.0)},
    "Clip": _node("Clip", -1.0, 2.0),
    "Clip-upper": _node("Clip", None, 0.5),
    "Clip-attributes": _node("Clip", opset=9, min=0.0, max=6.0),
    "Dropout": _node("Dropout", 0.5, False),
    "Dropout-attribute": _node("Dropout", opset=7, ratio=0.5),
    "ReduceMean": _node("ReduceMean", axes=[2, 3], keepdims=0),
    "ReduceMean-input": _node("ReduceMean", [-1, 1], opset=18),
    "ReduceSum-all": _node("ReduceSum"),
    "ReduceSum-none": _node("ReduceSum", noop_with_empty_axes=1),
    "ReduceMax": _node("ReduceMax", axes=[1]),
    "Softmax": _node("Softmax", axis=1),
    "Softmax-coerced": _node("Softmax", opset=11, axis=2),
    "LogSoftmax": _node("LogSoftmax", axis=1),
    "LogSoftmax-coerced": _node("LogSoftmax", opset=11),
    "ReduceL2": _node("ReduceL2", axes=[2, 3]),
    "LayerNormalization": _weighted("LayerNormalization", (9,), (9,), opset=17, epsilon=0.1),
    "LayerNormalization-planes": _weighted("LayerNormalization", (7, 9), opset=17, axis=2),
    "FusedConv": _weighted(
        "com.microsoft.FusedConv", (6, 5, 3, 3), (6,), (2, 6, 5, 7), activation="Clip", activation_params=[-1.0, 6.0]
    ),
    "FusedGemm": _weighted(
        "com.microsoft.FusedGemm", (9, 6), (6,), shape=(3, 9), activation="LeakyRelu", activation_alpha=0.3
    ),
    "QuickGelu": _node("com.microsoft.QuickGelu", alpha=1.2),
    "ArgMax": _node("ArgMax", axis=1),
    "ArgMax-last": (13, lambda c: c.add("ArgMax", c.add("Clip", c.x(), -1.0, 1.0), axis=-1, select_last_index=1)),
    **_RESIZES,
    "Resize-axes": _node("Resize", None, None, [10, 4], axes=[2, 3], mode="linear", opset=18),
    "Resize-empty-inputs": _node("Resize", np.zeros(0), np.zeros(0), [2, 5, 14, 18], opset=11),
    "Resize-1d": _node("Resize", None, [1.0, 1.0, 2.5], shape=LINE, mode="linear"),
    "Resize-nhwc": _node("Resize", None, [1.0, 2.0, 3.0, 1.0], mode="linear"),
    "Resize-10": _node("Resize", [1.0, 1.0, 2.0, 1.5], opset=10),
    "Resize-10-shrinks": _node("Resize", [1.0, 1.0, 0.6, 0.8], opset=10),
    "Upsample": _node("Upsample", [1.0, 1.0, 2.0, 3.0], mode="linear", opset=9),
    "Upsample-attribute": _node("Upsample", scales=[1.0, 1.0, 2.0, 2.0], opset=7),
    "Reshape": _node("Reshape", [0, -1, 3]),
    "Flatten": _node("Flatten", axis=-1),
    "Squeeze": _node("Squeeze", [2], shape=(1, 4, 1, 3)),
    "Squeeze-all": _node("Squeeze", shape=(1, 4, 1, 3), opset=11),
    "Unsqueeze": _node("Unsqueeze", axes=[0, -1], opset=11),
    "Transpose": _node("Transpose", perm=[2, 0, 3, 1]),
    "Transpose-reversed": _node("Transpose"),
    "Concat": _of_inputs("Concat", IMAGE, (2, 3, 7, 9), axis=1),
    "Slice": _node("Slice", [-1, 1], [-(2**63), 2**63 - 1], [3, 1], [-2, 1]),
    "Slice-attributes": _node("Slice", starts=[0, 1], ends=[1, -1], opset=9),
    "Split": _node("Split", [2, 3], axis=1, count=2),
    "Split-attribute": _node("Split", split=[4, 1, 4], axis=-1, count=3, opset=11),
    "Split-uneven": _node("Split", num_outputs=3, axis=2, count=3, opset=18),
    "Gather": _node("Gather", -2, axis=1),
    "Pad": _node("Pad", [0, 1, 2, -1, 0, 0, 1, 3], 1.5),
    "Pad-attributes": _node("Pad", pads=[0, 0, 1, 2, 0, 0, 3, 0], value=-1.0, opset=9),
    "Pad-axes": _node("Pad", [1, 2, 3, 0], None, [-1, 1], opset=18),
    **{f"Pad-{mode}": _node("Pad", [0, 0, 2, 1, 0, 0, 1, 3], mode=mode) for mode in ("edge", "reflect")},
    "Cast": (13, lambda c: c.add("Cast", c.x(dtype="uint8"), to=TensorProto.FLOAT)),
    "CastLike": (15, lambda c: c.add("Mul", x := c.x(), c.add("CastLike", 3, x))),
    "computed-shape": (13, computed_shape),
    "computed-size": (15, _computed_size),
    "Expand": (13, _expanded),
    "Tile": _node("Tile", [1, 2, 1, 3]),
    "Range-and-Tile": (13, _grid),
    "classifier": (13, classifier),
}


def _between_quantizers(kind, *constants, shapes=(IMAGE,), scale=0.04, **attributes):
    def build(c):
        inputs = [c.add("DequantizeLinear", *c.stored(shape)) for shape in shapes]
        c.add("QuantizeLinear", c.add(kind, *inputs, *constants, **attributes), *c.scaled(scale))

    return build


def _qdq_layer(c, kind, shape, weights, axis=0, activation=None, **attributes):
    x, w = c.stored(shape), c.weights(weights, axis)
    operands = [c.add("DequantizeLinear", *x), c.add("DequantizeLinear", *w, axis=axis)]
    if kind != "MatMul":
        operands.append(c.add("DequantizeLinear", c.bias(weights[axis]), x[1] * w[1], axis=0))
    y = c.add(kind, *operands, **attributes)
    c.add("QuantizeLinear", c.add(activation, y) if activation else y, *c.scaled())


def _trained_aware(c):
    """The weights and bias are floats in the file, and the graph quantizes the weights."""
    _, *stored_as = c.weights((6, 5, 3, 3), 0)
    w = c.add(
        "DequantizeLinear", c.add("QuantizeLinear", c.numbers(6, 5, 3, 3) / 20, *stored_as, axis=0), *stored_as, axis=0
    )
    c.add("QuantizeLinear", c.add("Conv", c.add("DequantizeLinear", *c.stored()), w, c.numbers(6)), *c.scaled())


def _linear_conv(c, shape, weights, **attributes):
    c.add("QLinearConv", *c.stored(shape), *c.weights(weights, 0), *c.scaled(), c.bias(weights[0]), **attributes)


def _microsoft(kind, *shapes, scale=0.04, **attributes):
    def build(c):
        operands = [part for shape in shapes for part in c.stored(shape)]
        c.add(f"com.microsoft.{kind}", *operands, *c.scaled(scale), **attributes)

    return build


def _linear_gemm(c, is_stored):
    stored_as = c.scaled() if is_stored else ()
    c.add("com.microsoft.QGemm", *c.stored((3, 20)), *c.weights((6, 20), 0), c.bias(6), *stored_as, transB=1, alpha=0.5)


def _linear_softmax(c):
    stored_as = np.float32(1 / 256), np.array(np.iinfo(c.dtype).min, c.dtype)
    c.add("com.microsoft.QLinearSoftmax", *c.stored((3, 10)), *stored_as, axis=-1, opset=13)


def _on_integers(kind, *constants, **attributes):
    """The QOperator form leaves these to work on the stored values. A constant of type int8 takes their type."""

    def build(c):
        stored_as = c.scaled()
        operands = [each.astype(c.dtype) if isinstance(each, np.int8) else each for each in constants]
        y = c.add(kind, c.add("QuantizeLinear", c.x(), *stored_as), *operands, **attributes)
        c.add("QuantizeLinear", c.add("DequantizeLinear", y, *stored_as), *stored_as)

    return build


def _quantizing_its_parameter(c, kind, *constants):
    stored_as = c.scaled()
    x, number = (c.add("QuantizeLinear", each, *stored_as) for each in (c.x(), c.add("Constant", value_float=0.7)))
    c.add(kind, x, *constants, number)


_PADS = [0, 0, 1, 2, 0, 0, 2, 1]
_QUANTIZED = {
    "QuantizeLinear": lambda c: c.add("QuantizeLinear", c.x(), *c.scaled()),
    "QuantizeLinear-bare": lambda c: c.add("QuantizeLinear", c.x(), 0.02),
    "DequantizeLinear": lambda c: c.add("DequantizeLinear", *c.stored()),
    "requantize": _between_quantizers("Identity"),
    "QDQ-Conv": lambda c: _qdq_layer(c, "Conv", IMAGE, (6, 5, 3, 3), activation="Relu", pads=[1] * 4),
    "QDQ-Conv-depthwise": lambda c: _qdq_layer(c, "Conv", IMAGE, (5, 1, 3, 3), group=5, strides=[2, 2]),
    "QDQ-Conv-1d": lambda c: _qdq_layer(c, "Conv", LINE, (6, 4, 3), activation="Sigmoid"),
    "QDQ-Conv-trained-aware": _trained_aware,
    "QDQ-Gemm": lambda c: _qdq_layer(c, "Gemm", (3, 20), (6, 20), transB=1),
    "QDQ-MatMul": lambda c: _qdq_layer(c, "MatMul", IMAGE, (9, 6), axis=1),
    **{f"QDQ-{kind}": _between_quantizers(kind, shapes=(IMAGE, (5, 1, 1))) for kind in ("Add", "Sub", "Mul")},
    **{f"QDQ-{kind}": _between_quantizers(kind) for kind in ("Relu", "LeakyRelu", "HardSwish", "Transpose")},
    **{f"QDQ-{kind}": _between_quantizers(kind, scale=0.008) for kind in ("Sigmoid", "Softmax", "GlobalAveragePool")},
    **{
        f"QDQ-{kind}": _between_quantizers(kind, kernel_shape=[3, 3], pads=[1] * 4)
        for kind in ("MaxPool", "AveragePool")
    },
    "QDQ-LogSoftmax": _between_quantizers("LogSoftmax", scale=0.1),
    "QDQ-Concat": _between_quantizers("Concat", shapes=(IMAGE, IMAGE), axis=1),
    "QDQ-Pad": _between_quantizers("Pad", _PADS),
    "QDQ-Resize": _between_quantizers("Resize", None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
    "QLinearConv": lambda c: _linear_conv(c, IMAGE, (6, 5, 3, 3), pads=[1] * 4),
    "QLinearConv-depthwise": lambda c: _linear_conv(c, IMAGE, (10, 1, 3, 3), group=5, strides=[2, 2]),
    "QLinearConv-grouped": lambda c: _linear_conv(c, (1, 4, 6, 6), (6, 2, 3, 3), group=2),
    "QLinearConv-1d": lambda c: _linear_conv(c, LINE, (6, 4, 3)),
    "QLinearMatMul": lambda c: c.add("QLinearMatMul", *c.stored(), *c.weights((9, 6), 1), *c.scaled()),
    "QLinearMatMul-computed": lambda c: c.add("QLinearMatMul", *c.stored(), *c.stored((9, 4)), *c.scaled(0.3)),
    "QGemm": partial(_linear_gemm, is_stored=True),
    "QGemm-to-float": partial(_linear_gemm, is_stored=False),
    **{kind: _microsoft(kind, IMAGE, (5, 1, 1)) for kind in ("QLinearAdd", "QLinearMul")},
    **{kind: _microsoft(kind, IMAGE, scale=0.008) for kind in ("QLinearSigmoid", "QLinearGlobalAveragePool")},
    "QLinearGlobalAveragePool-nhwc": _microsoft("QLinearGlobalAveragePool", IMAGE, channels_last=1),
    "QLinearLeakyRelu": _microsoft("QLinearLeakyRelu", IMAGE, alpha=0.2),
    "QLinearAveragePool": _microsoft("QLinearAveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 2]),
    "QLinearAveragePool-nhwc": _microsoft("QLinearAveragePool", IMAGE, kernel_shape=[3, 2], channels_last=1),
    "QLinearConcat": lambda c: c.add("com.microsoft.QLinearConcat", *c.scaled(), *c.stored(), *c.stored(), axis=1),
    "QLinearSoftmax": _linear_softmax,
    "integer-MaxPool": _on_integers("MaxPool", kernel_shape=[2, 2]),
    "integer-Pad": _on_integers("Pad", _PADS, np.int8(77)),
    "integer-Pad-zeros": _on_integers("Pad", _PADS),
    "integer-Clip": _on_integers("Clip", np.int8(10), np.int8(100)),
    "integer-Pad-by-a-float": lambda c: _quantizing_its_parameter(c, "Pad", _PADS),
    "integer-Clip-by-a-float": lambda c: _quantizing_its_parameter(c, "Clip"),
    "integer-Resize": _on_integers("Resize", None, [1.0, 1.0, 2.0, 2.0]),
}
NAMES = [*(f"{name}:float32" for name in _FLOAT), *(f"{name}:{t}" for name in _QUANTIZED for t in ("int8", "uint8"))]


def build(name):
    kind, dtype = name.split(":")
    opset, builder = _FLOAT[kind] if dtype == "float32" else (14, _QUANTIZED[kind])
    case = Case(opset, dtype, zlib.crc32(name.encode()))
    builder(case)
    return case
