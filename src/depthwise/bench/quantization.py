"""Brings a layer's parameters into the type that is asked for, whatever type they came in."""

import numpy as np

import depthwise as dw
from depthwise import dtypes
from depthwise.bench.layer import Layer
from depthwise.dtypes import DType, HostArray

# That of a tensor which has been through ReLU6.
_TYPICAL_SCALE = 6 / 255


def real_parameters(layer: Layer, random: np.random.Generator) -> tuple[HostArray, HostArray | None]:
    """The weights and bias as real numbers."""
    if layer.weights is None:
        return random.standard_normal((*layer.filter, layer.out_channels)) / np.sqrt(layer.taps), layer.bias
    if layer.quant is None:
        return layer.weights, layer.bias
    weights = dw.dequantize(layer.weights, *layer.quant.weights)
    return weights, None if layer.bias is None else layer.bias * bias_scales(layer.quant)


def stored_parameters(
    layer: Layer, dtype: DType, random: np.random.Generator
) -> tuple[HostArray, HostArray | None, dw.Quant]:
    """A layer's own quantization, with its zero points moved if the type differs; or else a typical one."""
    least = dtypes.limits(dtype)[0]
    if (own := layer.quant) is not None:
        assert layer.weights is not None and layer.dtype is not None
        shift = least - dtypes.limits(layer.dtype)[0]
        source, result = ((scale, zero + shift) for scale, zero in (own.input, own.output))
        return layer.weights, layer.bias, dw.Quant(source, own.weights, result, own.rounding)

    weights, bias = real_parameters(layer, random)
    weights = weights.astype(np.float32)
    # As converters do: int8 weights are symmetric with a scale for each channel, and uint8 ones share a range.
    if dtype == "int8":
        scale, zero = np.maximum(np.abs(weights).reshape(layer.taps, -1).max(0), 1e-6) / 127, 0
    else:
        low, high = float(weights.min(initial=0)), float(weights.max(initial=1e-6))
        scale, zero = (high - low) / 255, round(255 * low / (low - high))
    # Other activations need to see negative sums.
    is_rectified = layer.activation.name in ("identity", "relu", "relu6")
    output = (_TYPICAL_SCALE, least) if is_rectified else (2 * _TYPICAL_SCALE, least + 128)
    quant = dw.Quant((_TYPICAL_SCALE, least), (scale, zero), output)
    return dw.quantize(weights, scale, zero, dtype), None if bias is None else stored_bias(bias, quant), quant


def bias_scales(quant: dw.Quant) -> HostArray:
    return np.asarray(np.array(quant.input[0]) * np.array(quant.weights[0]))


def stored_bias(bias: HostArray, quant: dw.Quant) -> HostArray:
    """Limited so as to leave the sums room in int32."""
    return np.asarray(np.rint(bias / bias_scales(quant)).clip(-(2**30), 2**30), np.int32)


def for_channels(quant: dw.Quant, outputs: slice, rounding: str) -> dw.Quant:
    weights = [values if values is None or len(values) == 1 else values[outputs] for values in quant.weights]
    return dw.Quant(quant.input, weights, quant.output, rounding)
