"""The oracle: depthwise convolution in plain float64 NumPy. It shares no arithmetic with the kernels."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from depthwise import activation as activations
from depthwise import dtypes
from depthwise.activation import Activation
from depthwise.dtypes import DType, HostArray
from depthwise.quant import Quant

Pair = tuple[int, int]
PerAxis = tuple[int, ...]
erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _channels_last(images: HostArray, layout: str) -> HostArray:
    return images if layout.endswith("C") else np.moveaxis(images, 1, -1)


def _in_layout(images: HostArray, layout: str) -> HostArray:
    return images if layout.endswith("C") else np.moveaxis(images, -1, 1)


def conv2d(
    x: HostArray,
    w: HostArray,
    bias: HostArray | None = None,
    *,
    stride: PerAxis = (1, 1, 1),
    padding: tuple[Pair, ...] = ((0, 0),) * 3,
    dilation: PerAxis = (1, 1, 1),
    ceil_mode: bool = False,
    layout: str = "NHWC",
    activation: str | Activation | None = None,
) -> HostArray:
    """Return the float64 result. `x` has a batch axis, and `w` is (KH, KW, C·M) in both layouts.

    Like the other functions here, it also takes volumes. Their `w` is (KD, KH, KW, C·M).
    """
    image, weights = _channels_last(np.asarray(x, np.float64), layout), np.asarray(w, np.float64)
    image = np.repeat(image, weights.shape[-1] // image.shape[-1], axis=-1)

    sizes, pads = [], []
    for axis in range(image.ndim - 2):
        before, after = padding[axis]
        room = image.shape[1 + axis] + before + after - (weights.shape[axis] - 1) * dilation[axis] - 1
        steps = -(-room // stride[axis]) if ceil_mode else room // stride[axis]
        sizes.append(steps + 1)
        pads.append((before, after + max(0, steps * stride[axis] - room)))
    image = np.pad(image, [(0, 0), *pads, (0, 0)])

    total = np.zeros((image.shape[0], *sizes, image.shape[-1]))
    with np.errstate(all="ignore"):
        for tap in np.ndindex(*weights.shape[:-1]):
            window = image[:, *(slice(own * dilation[axis], None, stride[axis]) for axis, own in enumerate(tap))]
            total += window[:, *map(slice, sizes)] * weights[tap]
        if bias is not None:
            total += np.asarray(bias, np.float64)
    return _in_layout(activate(total, activation), layout)


conv3d = conv2d


def quantized_conv2d(
    x: HostArray,
    w: HostArray,
    bias: HostArray | None,
    quant: Quant,
    *,
    layout: str = "NHWC",
    activation: str | Activation | None = None,
    **geometry: Any,
) -> HostArray:
    """The 8-bit result, in unbounded integers. The arguments are `conv2d`'s."""
    image = _channels_last(x, layout)
    sums = conv2d(image.astype(int) - quant.input[1], w.astype(int) - np.array(quant.weights[1]), bias, **geometry)
    totals = sums.astype(np.int64)
    chosen, info = activations.parse(activation), np.iinfo(x.dtype)
    scale, zero = quant.pre_activation or quant.output
    if quant.rounding == "onnx":
        with np.errstate(over="ignore"):
            ratio = np.float32(quant.input[0] or 0) * np.array(quant.weights[0], np.float32) / np.float32(scale or 0)
            steps = np.rint(totals.astype(np.float32) * np.minimum(ratio, np.finfo(np.float32).max)).astype(np.float64)
    else:
        steps = np.stack([_scaled(totals[..., c], quant, c) for c in range(totals.shape[-1])], axis=-1)

    def stored(values: HostArray, scale: float | None, zero: int) -> HostArray:
        with np.errstate(over="ignore"):
            steps = (np.nan_to_num(values).astype(np.float32) / np.float32(scale or 1)).astype(np.float64)
        return np.asarray(np.clip(np.copysign(np.floor(np.abs(steps) + 0.5), steps) + zero, info.min, info.max))

    result = np.clip(steps + zero, info.min, info.max) if quant.pre_activation else steps + zero
    if chosen.name in ("identity", "relu", "relu6", "bounded_relu", "clamp") and not quant.pre_activation:
        result = np.clip(result, *stored(activate(np.array([-np.inf, np.inf]), chosen), scale, zero))
    else:
        result = stored(activate((result - zero) * (scale or 1), chosen), *quant.output)
    result = np.clip(result, *quant.bounds or (info.min, info.max)).astype(x.dtype)
    return _in_layout(result, layout)


def _scaled(totals: HostArray, quant: Quant, channel: int) -> HostArray:
    """TFLite's two roundings, limited to a range beyond which no activation matters."""
    if quant.multipliers and quant.shifts:
        multiplier, exponent = (each[channel % len(each)] for each in (quant.multipliers, quant.shifts))
    else:
        scales = quant.weights[0] or ()
        ratio = (quant.input[0] or 0) * scales[channel % len(scales)] / ((quant.pre_activation or quant.output)[0] or 0)
        fraction, exponent = math.frexp(ratio)
        multiplier = math.floor(fraction * 2**31 + 0.5)
        if multiplier == 2**31:
            multiplier, exponent = 2**30, exponent + 1
    fits = -62 < exponent <= 0 and np.abs(totals).max(initial=0) <= 2**31
    whole = totals.astype(np.int64 if fits else object)
    high, divisor = (whole * 2 ** max(exponent, 0) * multiplier + 2**30) >> 31, 2 ** max(-exponent, 0)
    return np.asarray(np.clip(np.sign(high) * ((abs(high) + divisor // 2) // divisor), -(2**30), 2**30), np.float64)


def _walks(
    size: PerAxis, outputs: PerAxis, taps: PerAxis, stride: PerAxis, padding: tuple[Pair, ...], dilation: PerAxis
) -> Iterator[tuple[PerAxis, tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap, the NHWC indices of the inputs that it reads and of the outputs that it adds to."""
    for place in np.ndindex(*taps):
        sources, results = [], []
        for axis, tap in enumerate(place):
            source = np.arange(outputs[axis]) * stride[axis] - padding[axis][0] + tap * dilation[axis]
            inside = np.flatnonzero((source >= 0) & (source < size[axis]))
            sources.append(source[inside])
            results.append(inside)
        yield place, (slice(None), *np.ix_(*sources)), (slice(None), *np.ix_(*results))


def input_gradient(
    grad: HostArray,
    w: HostArray,
    size: PerAxis,
    multiplier: int = 1,
    *,
    stride: PerAxis = (1, 1, 1),
    padding: tuple[Pair, ...] = ((0, 0),) * 3,
    dilation: PerAxis = (1, 1, 1),
    layout: str = "NHWC",
) -> HostArray:
    """The float64 gradient of `conv2d`'s input, whose size along each spatial axis is in `size`."""
    given = _channels_last(np.asarray(grad, np.float64), layout)
    weights, total = np.asarray(w, np.float64), np.zeros((len(given), *size, given.shape[-1]))
    with np.errstate(all="ignore"):
        for tap, sources, results in _walks(size, given.shape[1:-1], weights.shape[:-1], stride, padding, dilation):
            total[sources] += given[results] * weights[tap]
        result: HostArray = total.reshape(*total.shape[:-1], given.shape[-1] // multiplier, multiplier).sum(-1)
    return _in_layout(result, layout)


def weight_gradient(
    x: HostArray,
    grad: HostArray,
    taps: PerAxis,
    *,
    stride: PerAxis = (1, 1, 1),
    padding: tuple[Pair, ...] = ((0, 0),) * 3,
    dilation: PerAxis = (1, 1, 1),
    layout: str = "NHWC",
) -> tuple[HostArray, HostArray]:
    """The float64 gradients of `conv2d`'s (KH, KW, C·M) weights, and of its bias."""
    image, given = (_channels_last(np.asarray(each, np.float64), layout) for each in (x, grad))
    image = np.repeat(image, given.shape[-1] // image.shape[-1], axis=-1)
    total, axes = np.zeros((*taps, given.shape[-1])), list(range(given.ndim))
    with np.errstate(all="ignore"):
        for tap, sources, results in _walks(image.shape[1:-1], given.shape[1:-1], taps, stride, padding, dilation):
            total[tap] = np.einsum(image[sources], axes, given[results], axes, axes[-1:])
        return total, given.sum(tuple(axes[:-1]))


def _gate(x: HostArray, gate: HostArray) -> HostArray:
    """x·gate, with the limit 0 where a closed gate meets −∞."""
    return np.where(x == -np.inf, 0.0, x * gate)


def _sigmoid(x: HostArray) -> HostArray:
    return np.asarray(np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))))


_FUNCTIONS: dict[str, Callable[..., HostArray]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "bounded_relu": lambda x, upper: np.clip(x, 0, upper),
    "clamp": lambda x, lower, upper: np.clip(x, lower, upper),
    "leaky_relu": lambda x, slope: np.where(x < 0, slope * x, x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "sigmoid": _sigmoid,
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "linear": lambda x, a, b: a * x + b,
    "hard_swish": lambda x: _gate(x, np.clip(x + 3, 0, 6) / 6),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: _gate(x, _sigmoid(x)),
    "gelu": lambda x: _gate(x, _erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: _gate(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}


def activate(x: HostArray, activation: str | Activation | None) -> HostArray:
    chosen = activations.parse(activation)
    with np.errstate(all="ignore"):
        return _FUNCTIONS[chosen.name](np.asarray(x, np.float64), **dict(chosen.parameters))


def error_ratio(result: HostArray, expected: HostArray, dtype: DType, taps: int) -> float:
    """The worst error as a share of what rounding explains: a right result scores at most 1.

    Allowed are one rounding to `dtype`, and the accumulator's roundings over `taps` terms at the
    scale of the result. A NaN or infinity in the wrong place scores infinity.
    """
    got = np.asarray(result, np.float64)
    if got.shape != expected.shape:
        return math.inf
    stored = dtypes.float_facts(dtype)
    summed = np.finfo(dtypes.NUMPY[dtypes.accumulator(dtype)])
    with np.errstate(over="ignore"):
        rounded = expected.astype(dtypes.NUMPY[dtype]).astype(np.float64)
    finite = np.isfinite(rounded)
    if not np.array_equal(got[~finite], rounded[~finite], equal_nan=True):
        return math.inf
    got, expected = got[finite], expected[finite]
    if not np.isfinite(got).all():
        return math.inf
    if not got.size:
        return 0.0
    scale = max(1.0, float(np.abs(expected).max()))
    allowed = np.abs(expected) * float(stored.eps) / 2 + float(stored.smallest_subnormal)
    allowed += scale * float(summed.eps) * (4 + 2 * math.sqrt(taps))
    return float((np.abs(got - expected) / allowed).max())
