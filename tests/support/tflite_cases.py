"""TFLite's operators, each as a small model with random weights, scales and inputs."""

import zlib
from functools import partial

import numpy as np
from model_checks import random_values
from tflite_models import Net

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6 = range(4)
FLOAT, SIGNED, ALL = ("float32",), ("float32", "int8"), ("float32", "int8", "uint8")
IMAGE = (2, 7, 9, 5)
_SIMPLE_FACTORS = (0.5, 0.625, 1, 1.25, 2, 2.5, 25 / 128, 25 / 32, 150 / 255)


class Case(Net):
    """A model whose tensors have one type, with inputs for it."""

    def __init__(self, dtype, seed, has_ties):
        super().__init__()
        self.has_ties = has_ties
        self.dtype, self.random, self.values = dtype, np.random.default_rng(seed), []
        self.is_float = dtype == "float32"

    def scaled(self, scale=0.04, dtype=None):
        """A random quantization, near that scale."""
        if (dtype or self.dtype) == "float32":
            return None
        zero_point = np.iinfo(dtype or self.dtype).min + self.random.integers(60, 200)
        # Scales in simple ratios put results on ties, where the order of the roundings shows.
        factor = self.random.choice(_SIMPLE_FACTORS) if self.has_ties else self.random.uniform(0.6, 1.6)
        return float(np.float32(scale * factor)), int(zero_point)

    def fixed(self, scale, unsigned_zero_point):
        """The quantization that an operator's output must have."""
        return None if self.is_float else (scale, unsigned_zero_point - 128 * (self.dtype == "int8"))

    def like(self, index):
        parameters = self.graph.tensors[index].quantization
        return parameters and (parameters.scale[0], parameters.zeroPoint[0])

    def x(self, shape=IMAGE, stored_as=None, dtype=None):
        self.values.append(random_values(self.random, [size or 3 for size in shape], dtype or self.dtype))
        return self.input(shape, dtype or self.dtype, stored_as or self.scaled(dtype=dtype))

    def every_value(self):
        x = self.x((1, 256))
        if not self.is_float:
            self.values[-1] = np.arange(256).astype(self.dtype)[np.newaxis]
        return x

    def numbers(self, shape, scale=0.04):
        return self.constant(random_values(self.random, shape, self.dtype), self.scaled(scale))

    def y(self, name, inputs, kind=None, stored_as=None, **fields):
        return self.add(name, inputs, kind, dtype=self.dtype, stored_as=stored_as or self.scaled(), **fields)

    def move(self, name, inputs, kind=None, **fields):
        return self.y(name, inputs, kind, self.like(inputs[0]), **fields)

    def parameters(self, x, shape, axis, per_channel=True):
        """Weights and a bias, which give sums of about the input's size."""
        filters, size = shape[axis], np.sqrt(np.prod(shape) / shape[axis])
        if self.is_float:
            return [self.constant(random_values(self.random, shape, "f4") / np.float32(size)), self.numbers(filters)]
        scale, zero_point = self.scaled(0.01 / size)
        w = random_values(self.random, shape, self.dtype)
        if self.dtype == "int8":
            spread = self.random.uniform(0.5, 1.5, filters if per_channel else 1)
            scale, zero_point, w = (scale * spread).astype(np.float32), 0, w.clip(-127)
        bias = self.random.integers(-3000, 3000, filters, np.int32)
        return [self.constant(w, (scale, zero_point, axis)), self.constant(bias, (scale * self.like(x)[0], 0))]


def _walk(stride=(1, 1), dilation=None, padding=SAME, activation=NONE):
    fields = {"strideH": stride[0], "strideW": stride[1], "padding": padding, "fusedActivationFunction": activation}
    return fields | ({"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]} if dilation else {})


def conv(c, taps=(3, 3), filters=6, groups=1, shape=IMAGE, x=None, **walk):
    x = c.x(shape) if x is None else x
    parameters = c.parameters(x, (filters, *taps, shape[3] // groups), 0)
    return c.y("CONV_2D", [x, *parameters], "Conv2D", **_walk(**walk))


def depthwise(c, taps=(3, 3), multiplier=1, shape=IMAGE, x=None, **walk):
    x = c.x(shape) if x is None else x
    parameters = c.parameters(x, (1, *taps, shape[3] * multiplier), 3)
    return c.y("DEPTHWISE_CONV_2D", [x, *parameters], "DepthwiseConv2D", depthMultiplier=multiplier, **_walk(**walk))


def _dilated_by_batches(c):
    block = c.constant([2, 3])
    x = c.move("SPACE_TO_BATCH_ND", [c.x(), block, c.constant([[2, 3], [3, 3]])], "SpaceToBatchND")
    y = depthwise(c, x=x, padding=VALID)
    c.move("BATCH_TO_SPACE_ND", [y, block, c.constant([[0, 1], [0, 0]])], "BatchToSpaceND")


def _dequantized_weights(c, dtype):
    w = c.constant(random_values(c.random, (6, 3, 3, 5), dtype), c.scaled(dtype=dtype) if dtype == "int8" else None)
    c.y("CONV_2D", [c.x(), c.add("DEQUANTIZE", [w], shape=(6, 3, 3, 5)), c.numbers(6)], "Conv2D", **_walk())


def fully_connected(c, shape=(3, 37), inputs=37, has_bias=True, per_channel=False, x=None, **fields):
    x = c.x(shape) if x is None else x
    w, bias = c.parameters(x, (11, inputs), 0, per_channel)
    return c.y("FULLY_CONNECTED", [x, w, bias if has_bias else -1], "FullyConnected", **fields)


def _batch_matmul(c, a, b, **fields):
    c.y("BATCH_MATMUL", [c.x(a), c.x(b)], "BatchMatMul", **fields)


def _pool(c, name, window, **walk):
    c.move(name, [c.x()], "Pool2D", filterHeight=window[0], filterWidth=window[1], **_walk(**walk))


def _binary(c, name, kind, other, scale=0.06, is_constant=False, **fields):
    x = c.x()
    c.y(name, [c.numbers(other), x] if is_constant else [x, c.x(other)], kind, c.scaled(scale), **fields)


def _divide(c):
    c.y("DIV", [c.x(), c.constant(c.random.uniform(0.5, 2, 5).astype("f4"))], "Div")


def _extreme(c, name):
    x = c.x()
    c.move(name, [x, c.x((9, 1), c.like(x))])


def _unary(c, name, kind=None, fixed=None, **fields):
    c.y(name, [c.every_value()], kind, fixed and c.fixed(*fixed), **fields)


def _square_root(c, name="SQRT"):
    c.y(name, [c.y("ABS", [c.x()])])


def _log_softmax(c):
    c.y("LOG_SOFTMAX", [c.x((3, 37))], stored_as=c.fixed(1 / 16, 255))


def _reduce(c, name, axes, keeps=False, scale=None):
    x = c.x()
    c.y(name, [x, c.constant(axes)], "Reducer", c.scaled(scale) if scale else c.like(x), keepDims=keeps)


def softmax(c, shape=(3, 37), beta=1.0, x=None):
    return c.y("SOFTMAX", [c.x(shape) if x is None else x], "Softmax", c.fixed(1 / 256, 0), beta=beta)


def _arg_max(c, axis, dtype):
    c.add("ARG_MAX", [c.x(), c.constant(axis)], "ArgMax", dtype=dtype, outputType={"int32": 2, "int64": 4}[dtype])


def _resize(c, name, kind, size, **fields):
    c.move(name, [c.x(), c.constant(size)], kind, **fields)


def _move(c, name, *constants, kind=None, shape=IMAGE, **fields):
    c.move(name, [c.x(shape), *map(c.constant, constants)], kind, **fields)


def _pad_with_value(c):
    x = c.x()
    value = c.constant(random_values(c.random, (), c.dtype), c.like(x))
    c.move("PADV2", [x, c.constant([[0, 0], [1, 2], [0, 1], [2, 0]]), value])


def _join(c, name, kind, is_rescaled=False, **fields):
    x = c.x()
    c.move(name, [x, c.x(IMAGE, None if is_rescaled else c.like(x)), x], kind, **fields)


def _parts(c, name, kind, count, operands, **fields):
    x = c.x()
    outputs = [c.tensor((), c.dtype, c.like(x)) for _ in range(count)]
    c.operator(name, [x if each is None else c.constant(each) for each in operands], outputs, kind, **fields)


def _convert(c, name, source=None, target=None):
    c.add(name, [c.x(dtype=source)], dtype=target or c.dtype, stored_as=c.scaled(dtype=target))


def _computed_shape(c):
    """Keras's Reshape and UpSampling2D, on a batch and image of any size."""
    x = c.x((None, None, None, 4))
    sizes, one = c.add("SHAPE", [x], "Shape", dtype="int32", shape=(4,), outType=2), c.constant([1])
    size = c.add("STRIDED_SLICE", [sizes, one, c.constant([3]), one], "StridedSlice", dtype="int32", shape=(2,))
    size = c.add("MUL", [size, c.constant([2, 3])], "Mul", dtype="int32", shape=(2,))
    y = c.move("RESIZE_NEAREST_NEIGHBOR", [x, size], "ResizeNearestNeighbor", halfPixelCenters=True)
    batch = c.add("STRIDED_SLICE", [sizes, c.constant([0]), one, one], "StridedSlice", dtype="int32", shrinkAxisMask=1)
    shape = c.add("PACK", [batch, c.constant(-1), c.constant(2)], "Pack", dtype="int32", shape=(3,), valuesCount=3)
    c.move("RESHAPE", [y, shape])


def _filled(c):
    x = c.x()
    sizes = c.add("SHAPE", [x], "Shape", dtype="int32", shape=(4,), outType=2)
    c.y("CONCATENATION", [x, c.y("FILL", [sizes, c.constant(np.float32(1.5))])], "Concatenation", axis=1)


def classifier(c):
    x = conv(c, filters=8, shape=(None, 9, 9, 3), stride=(2, 2), activation=RELU6)
    y = depthwise(c, shape=(1, 5, 5, 8), x=c.y("HARD_SWISH", [x]))
    y = c.y("MEAN", [c.y("ADD", [x, y], "Add"), c.constant([1, 2])], "Reducer")
    softmax(c, x=fully_connected(c, inputs=8, x=y))


_PADS = [[0, 0], [1, 2], [3, 0], [0, 2]]
_CORNERS = {"plain": {}, "corners": {"alignCorners": True}, "centres": {"halfPixelCenters": True}}
_slice = partial(_move, kind="StridedSlice")
_BUILDERS = {
    "conv": (ALL, conv),
    "conv-strided": (ALL, partial(conv, taps=(2, 4), stride=(2, 3), activation=RELU6)),
    "conv-dilated": (ALL, partial(conv, dilation=(2, 3), padding=VALID, activation=RELU_N1_TO_1)),
    "conv-pointwise": (ALL, partial(conv, taps=(1, 1), filters=37, shape=(1, 5, 7, 19), activation=RELU)),
    "conv-grouped": (SIGNED, partial(conv, groups=2, shape=(1, 6, 6, 4))),
    "conv-float16-weights": (FLOAT, partial(_dequantized_weights, dtype="float16")),
    "conv-int8-weights": (FLOAT, partial(_dequantized_weights, dtype="int8")),
    "depthwise": (ALL, partial(depthwise, stride=(2, 2), activation=RELU6)),
    "depthwise-multiplier": (ALL, partial(depthwise, taps=(2, 3), multiplier=3, dilation=(2, 1), padding=VALID)),
    "depthwise-one-channel": (ALL, partial(depthwise, multiplier=8, shape=(1, 8, 8, 1))),
    "depthwise-by-batches": (ALL, _dilated_by_batches),
    "dense": (ALL, partial(fully_connected, fusedActivationFunction=RELU)),
    "dense-per-channel": (("int8",), partial(fully_connected, per_channel=True)),
    "dense-flattens": (ALL, partial(fully_connected, shape=IMAGE, inputs=45, has_bias=False)),
    "dense-keeps-axes": (ALL, partial(fully_connected, shape=IMAGE, inputs=5, keepNumDims=True)),
    "matmul": (FLOAT, partial(_batch_matmul, a=(2, 1, 4, 5), b=(3, 5, 6))),
    "matmul-constant": (
        SIGNED,
        lambda c: c.y("BATCH_MATMUL", [c.x((2, 300, 9)), c.numbers((9, 40))], "BatchMatMul", c.scaled(0.5)),
    ),
    "matmul-transposed": (FLOAT, partial(_batch_matmul, a=(2, 5, 4), b=(2, 6, 5), adjX=True, adjY=True)),
    **{
        f"{name}-{label}": (ALL, partial(_pool, name=name, **fields))
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for label, fields in {
            "same": {"window": (3, 2), "stride": (2, 2), "activation": RELU6},
            "valid": {"window": (2, 3), "stride": (1, 2), "padding": VALID},
            "global": {"window": (7, 9), "padding": VALID},
        }.items()
    },
    **{
        f"{kind}-{label}": (ALL, partial(_binary, name=kind.upper(), kind=kind, **fields))
        for kind in ("Add", "Sub", "Mul")
        for label, fields in {
            "same": {"other": IMAGE, "fusedActivationFunction": RELU},
            "broadcast": {"other": (2, 1, 1, 5)},
            "constant": {"other": (5,), "is_constant": True},
        }.items()
    },
    "Add-of-folded": (ALL, lambda c: c.y("ADD", [c.x(), c.y("MUL", [c.numbers(IMAGE), c.numbers(5)], "Mul")], "Add")),
    "DIV": (FLOAT, _divide),
    "SQUARED_DIFFERENCE": (FLOAT, partial(_binary, name="SQUARED_DIFFERENCE", kind=None, other=(5,))),
    "ADD_N": (FLOAT, partial(_join, name="ADD_N", kind=None)),
    "PRELU": (ALL, lambda c: c.y("PRELU", [c.x(), c.numbers((1, 1, 5), 0.004)])),
    "POW": (FLOAT, lambda c: c.y("POW", [c.x(), c.constant(np.float32(2))])),
    **{name: (ALL, partial(_extreme, name=name)) for name in ("MAXIMUM", "MINIMUM")},
    **{name: (ALL, partial(_unary, name=name)) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")},
    "HARD_SWISH": (ALL, partial(_unary, name="HARD_SWISH")),
    **{name: (SIGNED, partial(_unary, name=name)) for name in ("ELU", "ABS", "EXP")},
    **{name: (FLOAT, partial(_unary, name=name)) for name in ("NEG", "SQUARE")},
    **{name: (FLOAT, partial(_square_root, name=name)) for name in ("SQRT", "RSQRT")},
    "SQRT-of-bytes": (("int8",), lambda c: c.y("SQRT", [c.y("ABS", [c.every_value()])], stored_as=c.scaled(0.02))),
    "L2_NORMALIZATION": (FLOAT, lambda c: c.y("L2_NORMALIZATION", [c.x()], "L2Norm")),
    "TILE": (ALL, lambda c: c.move("TILE", [c.x((2, 7, 1, 4)), c.constant([1, 2, 3, 1])])),
    "LOG_SOFTMAX": (ALL, _log_softmax),
    "LEAKY_RELU": (ALL, partial(_unary, name="LEAKY_RELU", kind="LeakyRelu", alpha=0.2)),
    "LOGISTIC": (ALL, partial(_unary, name="LOGISTIC", fixed=(1 / 256, 0))),
    "TANH": (ALL, partial(_unary, name="TANH", fixed=(1 / 128, 128))),
    "GELU": (ALL, partial(_unary, name="GELU", kind="Gelu")),
    "GELU-tanh": (ALL, partial(_unary, name="GELU", kind="Gelu", approximate=True)),
    "MEAN": (ALL, partial(_reduce, name="MEAN", axes=[1, 2], scale=0.01)),
    "MEAN-kept": (ALL, partial(_reduce, name="MEAN", axes=[2, 1], keeps=True, scale=0.01)),
    "MEAN-same-scale": (ALL, partial(_reduce, name="MEAN", axes=[1, 2])),
    "MEAN-channels": (ALL, partial(_reduce, name="MEAN", axes=-1, scale=0.03)),
    "SUM": (ALL, partial(_reduce, name="SUM", axes=[0, 2], scale=0.2)),
    "REDUCE_MAX": (ALL, partial(_reduce, name="REDUCE_MAX", axes=[1], keeps=True)),
    "SOFTMAX": (ALL, softmax),
    "SOFTMAX-beta": (ALL, partial(softmax, shape=IMAGE, beta=0.6)),
    "ARG_MAX": (ALL, partial(_arg_max, axis=3, dtype="int64")),
    "ARG_MAX-int32": (ALL, partial(_arg_max, axis=[1], dtype="int32")),
    **{
        f"{kind}-{label}-{size[0]}": (ALL, partial(_resize, name=name, kind=kind, size=size, **fields))
        for name, kind in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for label, fields in _CORNERS.items()
        for size in ([13, 20], [4, 6])
    },
    "RESHAPE": (ALL, lambda c: _move(c, "RESHAPE", [2, -1, 15])),
    "RESHAPE-option": (FLOAT, lambda c: _move(c, "RESHAPE", kind="Reshape", newShape=[-1, 45])),
    "SQUEEZE": (ALL, lambda c: _move(c, "SQUEEZE", kind="Squeeze", shape=(1, 4, 1, 3), squeezeDims=[-2])),
    "SQUEEZE-all": (FLOAT, lambda c: _move(c, "SQUEEZE", kind="Squeeze", shape=(1, 4, 1, 3))),
    "EXPAND_DIMS": (FLOAT, lambda c: _move(c, "EXPAND_DIMS", -1)),
    "TRANSPOSE": (ALL, lambda c: _move(c, "TRANSPOSE", [2, 0, 3, 1])),
    "PAD": (ALL, lambda c: _move(c, "PAD", _PADS)),
    "PADV2": (ALL, _pad_with_value),
    "MIRROR_PAD-reflect": (ALL, lambda c: _move(c, "MIRROR_PAD", _PADS, kind="MirrorPad", mode=0)),
    "MIRROR_PAD-symmetric": (ALL, lambda c: _move(c, "MIRROR_PAD", _PADS, kind="MirrorPad", mode=1)),
    "SLICE": (ALL, lambda c: _move(c, "SLICE", [1, 2, 0, 1], [1, -1, 4, 3])),
    "STRIDED_SLICE": (ALL, lambda c: _slice(c, "STRIDED_SLICE", [0, 6, 1, -4], [2, 0, 99, -1], [1, -2, 3, 1])),
    "STRIDED_SLICE-masks": (
        ALL,
        lambda c: _slice(
            c, "STRIDED_SLICE", [1, 3, 2], [0, 4, 3], [1, 1, -1], beginMask=4, endMask=1, shrinkAxisMask=2
        ),
    ),
    "STRIDED_SLICE-ellipsis": (
        FLOAT,
        lambda c: _slice(c, "STRIDED_SLICE", [1, 0, 1], [2, 0, 4], [1, 1, 2], ellipsisMask=2, shrinkAxisMask=1),
    ),
    "STRIDED_SLICE-new-axes": (
        FLOAT,
        lambda c: _slice(c, "STRIDED_SLICE", [0, 0, 1, 0], [0, 0, 4, 0], [1] * 4, ellipsisMask=2, newAxisMask=9),
    ),
    "STRIDED_SLICE-offset": (
        FLOAT,
        lambda c: _slice(c, "STRIDED_SLICE", [0, 2, 3, 1], [1, 3, 2, 2], [1] * 4, offset=True),
    ),
    "GATHER": (ALL, lambda c: _move(c, "GATHER", [4, 2, 0], kind="Gather", axis=3)),
    "BROADCAST_TO": (FLOAT, lambda c: _move(c, "BROADCAST_TO", [2, 3, 4, 5], shape=(3, 1, 5))),
    "CONCATENATION": (ALL, partial(_join, name="CONCATENATION", kind="Concatenation", axis=-1)),
    "CONCATENATION-rescaled": (
        ("uint8",),
        partial(_join, name="CONCATENATION", kind="Concatenation", is_rescaled=True),
    ),
    "PACK": (ALL, partial(_join, name="PACK", kind="Pack", axis=-2, valuesCount=3)),
    "UNPACK": (ALL, lambda c: _parts(c, "UNPACK", "Unpack", 5, [None], axis=-1, num=5)),
    "SPLIT": (ALL, lambda c: _parts(c, "SPLIT", "Split", 3, [2, None], numSplits=3)),
    "SPLIT_V": (ALL, lambda c: _parts(c, "SPLIT_V", "SplitV", 3, [None, [2, -1, 1], 1], numSplits=3)),
    "QUANTIZE": (ALL[1:], partial(_convert, name="QUANTIZE", source="float32")),
    "QUANTIZE-int8": (ALL[1:], partial(_convert, name="QUANTIZE", source="int8")),
    "QUANTIZE-uint8": (ALL[1:], partial(_convert, name="QUANTIZE", source="uint8")),
    "DEQUANTIZE": (ALL[1:], partial(_convert, name="DEQUANTIZE", target="float32")),
    "CAST": (ALL[1:], partial(_convert, name="CAST", target="float32")),
    "computed-shape": (ALL, _computed_shape),
    "FILL": (FLOAT, _filled),
    "classifier": (ALL, classifier),
}
NAMES = [f"{name}:{dtype}" for name, (dtypes, _) in _BUILDERS.items() for dtype in dtypes]


def build(name, turn=0):
    kind, dtype = name.split(":")
    case = Case(dtype, [zlib.crc32(name.encode()), turn], has_ties=turn % 2)
    _BUILDERS[kind][1](case)
    return case
