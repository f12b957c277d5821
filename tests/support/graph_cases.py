"""Seeded graphs of one operator, with what they should give by PyTorch's or NumPy's float64."""

import numpy as np
import torch
import torch.nn.functional as functional

import depthwise as dw

DTYPES = ("float32", "float16", "int8", "uint8")


class GraphCase:
    def __init__(self, kind, dtype, seed):
        self.rng = rng = np.random.default_rng([seed, len(kind), DTYPES.index(dtype)])
        self.graph, self.dtype, self.inputs = dw.Graph(("tflite", "onnx")[seed % 2]), dtype, []
        self.is_quantized, self.batch = "int" in dtype, int(rng.integers(1, 4))
        self.graph.output(KINDS[kind](self))

    def size(self, *choices):
        return int(self.rng.choice(choices))

    def channels(self):
        return self.size(1, 2, 3, 4, 5, 8, 12, 16, 21, 24, 33, 40, 70)

    def image(self):
        return self.input((self.batch, self.size(1, 3, 6, 9, 14), self.size(1, 4, 7, 13, 30), self.channels()))

    def quantization(self, real):
        limits, reach = np.iinfo(self.dtype), max(float(np.abs(real).max()), 1e-3)
        return dw.Quantization(reach / self.rng.uniform(100, 140), limits.min + self.size(110, 128, 140))

    def input(self, shape):
        """The graph's value, and the numbers that it stands for."""
        real = self.rng.standard_normal(shape)
        scales = self.quantization(real) if self.is_quantized else None
        stored = dw.quantize(real, scales.scale, scales.zero_point, self.dtype) if scales else real.astype(self.dtype)
        self.inputs.append(stored)
        real = (stored.astype(np.float64) - scales.zero_point) * scales.scale if scales else stored.astype(np.float64)
        return self.graph.input(shape, self.dtype, quantization=scales), real

    def weights(self, shape):
        if not self.is_quantized:
            real = (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype(self.dtype)
            return real, real.astype(np.float64)
        is_signed = self.dtype == "int8"
        stored = self.rng.integers(-127 * is_signed, 128 if is_signed else 256, shape).astype(self.dtype)
        scales = self.rng.uniform(0.001, 0.004, shape[-1] if is_signed else 1).astype(np.float32)
        zero = 0 if is_signed else self.size(100, 128, 151)
        constant = self.graph.constant(stored, quantization=dw.Quantization(scales, zero, -1))
        return constant, (stored.astype(np.float64) - zero) * scales

    def apply(self, expected, operator, *inputs, keeps_scale=False, **attributes):
        self.expected = np.asarray(expected)
        rescales = self.is_quantized and not keeps_scale
        scales = self.quantization(self.expected) if rescales else None
        self.scales = scales or inputs[0].quantization
        return self.graph.apply(operator, *inputs, quantization=scales, **attributes)

    def check(self, result):
        assert result.shape == self.expected.shape
        if self.expected.dtype.kind == "i":
            np.testing.assert_array_equal(result, self.expected)
        elif self.is_quantized:
            wanted = (self.expected / self.scales.scale + self.scales.zero_point).clip(*_limits(self.dtype))
            # Rounding twice, as TFLite does, can be three quarters of a step off.
            np.testing.assert_allclose(result, wanted, rtol=0, atol=0.76)
        else:
            error = {"float32": 2e-6, "float16": 1e-3}[self.dtype]
            np.testing.assert_allclose(result, self.expected, rtol=0, atol=error * np.abs(self.expected).max())


def _limits(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _planes(x):
    return torch.from_numpy(np.ascontiguousarray(x.transpose(0, 3, 1, 2)))


def _pixels(y):
    return y.numpy().transpose(0, 2, 3, 1)


def _layer(case, x, real, taps, groups=1, **walk):
    filters = groups * (case.size(1, 2) if groups > 1 else case.channels())
    w, real_w = case.weights((*taps, real.shape[3] // groups, filters))
    bias = np.zeros(filters) if case.is_quantized else case.rng.standard_normal(filters).astype(np.float32)
    (top, bottom), (left, right) = walk.get("padding", ((0, 0), (0, 0)))
    padded = functional.pad(_planes(real), (left, right, top, bottom))
    weights, steps = torch.from_numpy(real_w.transpose(3, 2, 0, 1)), (walk.get("stride", 1), 0, walk.get("dilation", 1))
    expected = _pixels(functional.conv2d(padded, weights, None, *steps, groups)) + bias
    return case.apply(expected, "conv2d", x, w, bias, **walk)


def _walk(case, taps):
    dilation = case.size(1, 1, 2), case.size(1, 1, 3)
    spans = [(count - 1) * step for count, step in zip(taps, dilation, strict=True)]
    padding = tuple((before := case.size(0, span // 2, span), span - before + case.size(0, 1)) for span in spans)
    return {"stride": (case.size(1, 2), case.size(1, 2, 3)), "dilation": dilation, "padding": padding}


def pointwise(case):
    return _layer(case, *case.image(), (1, 1))


def dense(case):
    taps = case.size(1, 2, 3), case.size(1, 3, 5)
    return _layer(case, *case.image(), taps, **_walk(case, taps))


def planar(case):
    x, real = case.input((case.batch, case.size(2, 3), case.size(5, 12), case.size(6, 41)))
    moved = case.graph.apply("transpose", x, axes=(0, 2, 3, 1))
    return _layer(case, moved, real.transpose(0, 2, 3, 1), (3, 3), **_walk(case, (3, 3)))


def depthwise(case):
    x, real = case.image()
    return _layer(case, x, real, (3, 3), real.shape[3], **_walk(case, (3, 3)))


def fully_connected(case):
    x, real = case.input((case.batch, case.size(7, 64, 250, 1280)))
    w, real_w = case.weights((real.shape[1], case.size(1, 2, 10, 101)))
    return case.apply(real @ real_w, "fully_connected", x, w)


def residual(case):
    y = pointwise(case)
    if case.dtype != "float32":  # the layer's own rounding would be a second error
        return y
    narrower = case.size(0, case.expected.shape[3] // 2)
    skip, real = case.input((*case.expected.shape[:3], case.expected.shape[3] - narrower))
    pads = ((0, 0),) * 3 + ((0, narrower),)
    skip = case.graph.apply("pad", skip, pads=pads) if narrower else skip
    return case.apply(np.maximum(case.expected + np.pad(real, pads), 0), "add", y, skip, activation="relu")


def arithmetic(case):
    a, real_a = case.image()
    b, real_b = case.input(tuple(size if case.size(0, 1, 1) else 1 for size in real_a.shape)[case.size(0, 0, 1, 3) :])
    operator = str(case.rng.choice(["add", "subtract", "multiply", "maximum"]))
    return case.apply(getattr(np, operator)(real_b, real_a), operator, b, a)


def exp(case):
    x, real = case.image()
    return case.apply(np.exp(real), "exp", x)


def matmul(case):
    depth = case.size(1, 5, 16)
    (a, real_a), (b, real_b) = case.input((case.batch, case.size(1, 6), depth)), case.input((depth, case.channels()))
    return case.apply(real_a @ real_b, "matmul", a, b)


def pool(case):
    x, real = case.input((case.batch, case.size(3, 8), case.size(3, 10), case.channels()))
    walk = (3, case.size(2, 3)), (case.size(1, 2), 2), (case.size(0, 1),) * 2
    options = dict(zip(("window", "stride", "padding"), walk, strict=True), ceil_mode=bool(case.size(0, 1)))
    if case.size(0, 1):
        expected = functional.max_pool2d(_planes(real), *walk, ceil_mode=options["ceil_mode"])
        return case.apply(_pixels(expected), "max_pool", x, keeps_scale=True, **options)
    counts = bool(case.size(0, 1))
    expected = functional.avg_pool2d(_planes(real), *walk, options["ceil_mode"], counts)
    return case.apply(_pixels(expected), "average_pool", x, keeps_scale=True, counts_padding=counts, **options)


def reduction(case):
    x, real = case.image()
    axes = [(1, 2), (3,), (1,), (1, 3), (0, 1, 2, 3)][case.size(*range(5))]
    operator, keepdims = str(case.rng.choice(["mean", "sum", "max"])), bool(case.size(0, 1))
    return case.apply(getattr(real, operator)(axes, keepdims=keepdims), operator, x, axes=axes, keepdims=keepdims)


def softmax(case):
    (x, real), axis = case.image(), case.size(1, 3, 3)
    return case.apply(torch.softmax(torch.from_numpy(real), axis).numpy(), "softmax", x, axis=axis)


def log_softmax(case):
    (x, real), axis = case.image(), case.size(1, 3, 3)
    return case.apply(torch.log_softmax(torch.from_numpy(real), axis).numpy(), "softmax", x, axis=axis, log=True)


def arg_max(case):
    (x, real), axis = case.image(), case.size(2, 3, 3)
    dtype = ("int32", "int64")[case.size(0, 1)]
    return case.apply(real.argmax(axis), "arg_max", x, keeps_scale=True, axis=axis, dtype=dtype)


def _interpolated(values, axis, outputs, is_aligned):
    """Interpolate exactly, at positions that are worked out in float32, as ONNX Runtime's are."""
    size, indices, half = values.shape[axis], np.arange(outputs, dtype=np.float32), np.float32(0.5)
    aligned = indices * np.float32(size - 1) / np.float32(outputs - 1)
    positions = aligned if is_aligned else (indices + half) / np.float32(outputs / size) - half
    return np.apply_along_axis(lambda line: np.interp(positions, np.arange(size), line), axis, values)


def resize(case):
    case.graph.rounding = "onnx"  # TFLite's int8 kernel puts its samples elsewhere
    (x, real), size, is_aligned = case.image(), (case.size(2, 5, 16), case.size(3, 8, 25)), bool(case.size(0, 1))
    expected = _interpolated(_interpolated(real, 1, size[0], is_aligned), 2, size[1], is_aligned)
    coordinates = "align_corners" if is_aligned else "half_pixel"
    return case.apply(expected, "resize", x, keeps_scale=True, size=size, coordinates=coordinates)


def transpose(case):
    (x, real), axes = case.image(), case.rng.permutation(4)
    return case.apply(real.transpose(axes), "transpose", x, keeps_scale=True, axes=axes)


def pad(case):
    (x, real), mode = case.image(), str(case.rng.choice(["constant", "constant", "edge", "reflect", "symmetric"]))
    pads = [[min(case.size(0, 0, 1, 4), size - 1) for _ in "ab"] for size in real.shape]
    return case.apply(np.pad(real, pads, mode), "pad", x, keeps_scale=True, pads=pads, mode=mode)


def slices(case):
    x, real = case.image()
    starts, steps = [case.size(0, size // 2) for size in real.shape], [case.size(1, 1, 2, -1) for _ in real.shape]
    expected = real[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return case.apply(expected, "slice", x, keeps_scale=True, starts=starts, stops=starts, steps=steps, to_end=15)


def concatenate(case):
    (a, real_a), axis = case.image(), case.size(0, 1, 3, 3)
    b, real_b = case.input(tuple(case.channels() if i == axis else size for i, size in enumerate(real_a.shape)))
    return case.apply(np.concatenate([real_a, real_b], axis), "concatenate", a, b, axis=axis)


_LAYERS = (pointwise, dense, planar, depthwise, fully_connected, residual)
_OTHERS = (arithmetic, exp, matmul, pool, reduction, softmax, arg_max, resize, transpose, pad, slices, concatenate)
_OTHERS += (log_softmax,)
KINDS = {each.__name__: each for each in _LAYERS + _OTHERS}


def named(seeds, kinds=KINDS):
    return {
        f"{kind}-{dtype}-{seed}": (kind, dtype, seed) for kind in kinds for dtype in DTYPES for seed in range(seeds)
    }
