"""An operator on one 8-bit tensor, as the table of its 256 results.

TFLite's reference kernels each round in their own way, some in fixed point and some in float32. Where a scale is
float32 below, it is so in them.
"""

import math
from collections.abc import Callable

import numpy as np

from depthwise import dtypes, quant, reference
from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import HostArray
from depthwise.graph.operators import FUNCTIONS
from depthwise.graph.values import Value
from depthwise.problem.folding import Ratio

_FUNCTIONS: dict[str, Callable[[HostArray], HostArray]] = {"exp": np.exp, "erf": reference.erf, "log": np.log}


def table(x: Value, y: Value, operator: str, activation: Activation, rounding: quant.Rounding) -> HostArray:
    """y's value for each of x's, indexed by its byte. `operator` is an elementwise one, or a move."""
    assert x.quantization and y.quantization
    stored, dtype = np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.int64), dtypes.parse(y.dtype, "y")
    centred = stored - x.quantization.zero_point
    source, target = np.float32(x.quantization.scale), np.float32(y.quantization.scale)
    with np.errstate(all="ignore"):
        if rounding == "onnx":
            real = _function(centred.astype(np.float32) * source, operator, activation)
            return quant.quantized(real, target, y.quantization.zero_point, dtype, rounding)
        if operator == "concatenate":
            ratio = source * (1 / target)
            steps = _nearest(stored.astype(np.float32) * ratio - np.float32(x.quantization.zero_point) * ratio)
        elif operator in ("activation", *FUNCTIONS):
            steps = _activated(centred, source, target, operator, activation)
        else:
            steps = _rescaled(centred, float(source) / float(target))
    return np.asarray((steps + y.quantization.zero_point).clip(*dtypes.limits(dtype)), y.dtype)


def _function(real: HostArray, operator: str, activation: Activation) -> HostArray:
    exact = real.astype(np.float64)
    if operator in FUNCTIONS:
        exact = _FUNCTIONS[operator](exact)
    elif activation != IDENTITY:
        exact = reference.activate(exact, activation)
    return exact.astype(np.float32)


def _activated(
    centred: HostArray, source: np.float32, target: np.float32, operator: str, activation: Activation
) -> HostArray:
    """In steps of the output's scale."""
    name = activation.name if operator == "activation" else operator
    ratio = float(source) / float(target)
    if name in ("relu", "relu6", "bounded_relu", "clamp"):
        bounds = _function(np.array([-math.inf, math.inf]), operator, activation)
        return np.asarray(_rescaled(centred, ratio).clip(*_nearest(bounds / target)))
    if name == "abs":
        return _rescaled(np.abs(centred), ratio)
    if name == "leaky_relu":
        below = float(source) * activation["slope"] / float(target)
        return np.where(centred < 0, _rescaled(centred, below), _rescaled(centred, ratio))
    # TFLite refuses an output whose steps are finer than this.
    if name == "hard_swish" and source / 128 < target:
        return _hard_swish(centred, source, target)
    real = centred.astype(np.float32) * source
    results = _IN_FLOAT32[name](real) if name in _IN_FLOAT32 else _function(real, operator, activation)
    # TFLite's square root alone is cut short rather than rounded.
    return _nearest(np.floor(results / target) if name == "sqrt" else results * (1 / target))


def _rounded(function: Callable[[float], float], values: HostArray) -> HostArray:
    """As C's float32 function, which rounds better than NumPy's. Beyond ±100 no result changes."""
    return np.array([function(each) for each in values.clip(-100, 100).tolist()]).astype(np.float32)


def _gelu_tanh(x: HostArray) -> HostArray:
    inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
    return np.asarray(x / 2 * (1 + _rounded(math.tanh, inner)))


# The roundings inside these formulas decide ties, which scales such as 1/128 meet.
_IN_FLOAT32: dict[str, Callable[[HostArray], HostArray]] = {
    "sigmoid": lambda x: 1 / (1 + _rounded(math.exp, -x)),
    "gelu": lambda x: x / 2 * _rounded(math.erfc, x * np.float32(-math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
}


def _hard_swish(centred: HostArray, source: np.float32, target: np.float32) -> HostArray:
    """In 16-bit fixed point: x, in the output's scale, times a gate that rises from 0 to 1 as x goes from −3 to 3."""

    def saturated(values: HostArray) -> HostArray:
        return np.asarray(values.clip(-(2**15), 2**15 - 1))

    def times(values: HostArray, ratio: Ratio) -> HostArray:
        return np.asarray((values * min((ratio.multiplier + 2**15) >> 16, 2**15 - 1) + 2**14) >> 15)

    fine, fine_scale = centred << 7, source / 128
    to_output, to_gate = _ratio(fine_scale / target), _ratio(fine_scale / np.float32(3 / 2**15))
    if to_gate.exponent > 0:
        # The last doubling comes after the product, so that only it saturates visibly.
        gate = saturated(2 * times(saturated(fine << to_gate.exponent - 1), to_gate))
    else:
        gate = halved(times(fine, to_gate), -to_gate.exponent)
    product = ((gate + 2**15) >> 1) * times(fine, to_output)
    return halved(np.sign(product) * (np.abs(product) >> 15), -to_output.exponent)


def _ratio(ratio: float | np.float32) -> Ratio:
    return Ratio.of(min(abs(float(ratio)), 2.0**31))


def _rescaled(values: HostArray, ratio: float | np.float32) -> HostArray:
    multiplier, exponent = _ratio(ratio)
    return scaled(values, Ratio(-multiplier if ratio < 0 else multiplier, exponent))


def scaled(values: HostArray, ratio: Ratio) -> HostArray:
    """With TFLite's two roundings."""
    multiplier, exponent = ratio
    product = (values << max(exponent, 0)) * multiplier
    return halved((product + 2**30) >> 31, max(-exponent, 0))


def halved(values: HostArray, times: int) -> HostArray:
    """Ties go away from zero."""
    return np.asarray(np.sign(values) * (((2 * np.abs(values) >> times) + 1) >> 1))


def _nearest(steps: HostArray) -> HostArray:
    """Ties go away from zero, and what no 8-bit type can reach is cut short."""
    return quant.quantized(steps, 1, 0, "int32").astype(np.int64)
