"""Convolutions in one call. They read the weights as they are now, and keep only what they made of them."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from depthwise import arrays, runtimes
from depthwise.activation import Activation
from depthwise.api.plan import Plan
from depthwise.arrays import DeviceArray
from depthwise.arrays import device as device_arrays
from depthwise.engine import calls, copies
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import choose_runtime
from depthwise.problem import arguments
from depthwise.quant import Quant
from depthwise.runtimes import Device, DeviceRuntime

_calls, _quantized_plans = Dispatcher[calls.Entry](), Dispatcher[Plan](256)


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    quant: Quant | None = None,
    device: str | Device | None = None,
    out: Any = None,
    accumulate: Any = None,
) -> Any:
    """Return a depthwise convolution, as the same kind of array as `x`.

    x: (N, H, W, C) or (N, C, H, W), as `layout` says; N may be absent.
    w: for NHWC (KH, KW, C·M), (1, KH, KW, C·M) or (KH, KW, C, M); for NCHW (C·M, 1, KH, KW) or
        (C·M, KH, KW). `weight_layout` names any form. Output channel c·M + j reads input channel c.
    bias: (C·M,).
    stride, dilation: an int or (h, w).
    padding: an int, (h, w), ((top, bottom), (left, right)), "valid" or "same".
    ceil_mode: round the output size up, as if there were more padding at the far edge.
    activation: a name such as "relu6", or an `Activation`.
    quant: a `Quant`, for int8 or uint8 data; the weights are then 8-bit too, and the bias is int32.
    device: where to compute; by default, where `x` lives.
    out: written and returned. It may be `x` for a 1×1 filter with multiplier 1, stride 1 and no padding.
    accumulate: "float16" sums float16 data in float16, on GPUs that can; the default is float32.
    """
    options = (2, stride, padding, dilation, ceil_mode, layout, weight_layout, activation, quant, accumulate, device)
    if quant is not None:
        return _quantized_plan(options, x, w, bias)(x, out)
    return calls.run(_calls, _describe, options, x, w, bias, out)


def conv1d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NLC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    quant: Quant | None = None,
    device: str | Device | None = None,
    out: Any = None,
    accumulate: Any = None,
) -> Any:
    """Do what `conv2d` does, along one axis.

    x: (N, L, C) or (N, C, L), as `layout` says; N may be absent.
    w: for NLC (K, C·M), (1, K, C·M) or (K, C, M); for NCL (C·M, 1, K) or (C·M, K).
    padding: an int, (left, right), "valid", "same", or "causal", which pads on the left alone.
    """
    options = (1, stride, padding, dilation, ceil_mode, layout, weight_layout, activation, quant, accumulate, device)
    if quant is not None:
        return _quantized_plan(options, x, w, bias)(x, out)
    return calls.run(_calls, _describe, options, x, w, bias, out)


def conv3d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NDHWC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    quant: Quant | None = None,
    device: str | Device | None = None,
    out: Any = None,
    accumulate: Any = None,
) -> Any:
    """Do as `conv2d` does along three axes, for volumes and video.

    x: (N, D, H, W, C) or (N, C, D, H, W), as `layout` says; N may be absent.
    w: for NDHWC (KD, KH, KW, C·M), (1, KD, KH, KW, C·M) or (KD, KH, KW, C, M); for NCDHW (C·M, 1, KD, KH, KW) or
        (C·M, KD, KH, KW).
    stride, dilation: an int or (d, h, w).
    padding: an int, (d, h, w), three (before, after) pairs, "valid" or "same".
    """
    options = (3, stride, padding, dilation, ceil_mode, layout, weight_layout, activation, quant, accumulate, device)
    if quant is not None:
        return _quantized_plan(options, x, w, bias)(x, out)
    return calls.run(_calls, _describe, options, x, w, bias, out)


def _describe(options: tuple[Any, ...], *given: Any) -> calls.Call:
    x, w, bias = arrays.inspect_operands(*given)
    layer = arguments.describe(arguments.parse_settings(*options[:-1]), x.spec, w.spec, bias.spec if bias else None)
    return calls.convolution(layer, options[-1], x, w, bias)


def _contents(array: Any, name: str) -> Hashable:
    if array is None:
        return None
    values = array if type(array) is np.ndarray else copies.to_host(arrays.inspect(array, name, "int32")).array
    return values.shape, values.dtype, values.tobytes()


def _quantized_plan(options: tuple[Any, ...], x: Any, w: Any, bias: Any) -> Plan:
    """Return a plan with prepared 8-bit weights. Plans are kept, and found again by the weights' values."""
    *rest, quant, accumulate, device = options
    # Bad arguments are refused before the weights are copied.
    if not isinstance(quant, Quant) or math.prod(getattr(w, "shape", ())) > arguments.LARGEST_COUNT:
        _describe(options, x, w, bias)
    signature = calls.SIGNATURES[type(x)](x)[0] if type(x) in arrays.QUICK_KINDS else None
    if signature is None:
        data = arrays.inspect_operands(x, w, None)[0]
        signature = data.spec, data.runtime
    key = (repr((rest, accumulate, device)), quant, signature, _contents(w, "w"), _contents(bias, "bias"))
    return _quantized_plans.find(key, _new_plan, options, x, w, bias)


def _new_plan(options: tuple[Any, ...], *given: Any) -> Plan:
    settings, (x, w, bias) = arguments.parse_settings(*options[:-1]), arrays.inspect_operands(*given)
    return Plan(settings, x.spec, w, bias, choose_runtime(x, options[-1]), None, is_fixed=False)


def to_device(x: Any, device: str | Device) -> DeviceArray:
    """Return a dense copy of `x` that stays on a device between calls."""
    runtime, source = runtimes.get(device), arrays.inspect(x, "x", "float64")
    if source.host is None and source.runtime is not runtime:
        source = copies.to_host(source)
    stream = runtime.default_stream
    if source.host is not None and isinstance(runtime, DeviceRuntime):
        return DeviceArray(copies.upload(source, runtime, stream))
    result = device_arrays.allocate(runtime, source.shape, source.dtype, stream)
    source.kind.acquire(source, stream)
    copies.copy(source, result, stream)
    source.kind.release(source, stream, was_written=False)
    return DeviceArray(result)
