"""An operator on one 8-bit tensor, as the table of its 256 results."""

import numpy as np

from depthwise import dtypes, quant, reference
from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import HostArray
from depthwise.folding import Ratio
from depthwise.graph.values import Value


def table(x: Value, y: Value, operator: str, activation: Activation, rounding: quant.Rounding) -> HostArray:
    """y's value for each of x's, indexed by its byte. `operator` is "activation", "exp", "quantize" or a move."""
    assert x.quantization and y.quantization
    stored = np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.int64)
    centred, dtype = stored - x.quantization.zero_point, dtypes.parse(y.dtype, "y")
    if rounding == "tflite" and operator == "quantize":
        steps = _rescaled(centred, Ratio.of(x.quantization.scale / y.quantization.scale))
        return (steps + y.quantization.zero_point).clip(*dtypes.limits(dtype)).astype(y.dtype)
    real = (centred.astype(np.float32) * np.float32(x.quantization.scale)).astype(np.float64)
    with np.errstate(over="ignore"):
        real = (
            np.exp(real)
            if operator == "exp"
            else real
            if activation == IDENTITY
            else reference.activate(real, activation)
        )
    return quant.quantized(real, y.quantization.scale, y.quantization.zero_point, dtype, rounding)


def _rescaled(values: HostArray, ratio: Ratio) -> HostArray:
    """With TFLite's two roundings."""
    high = ((values << max(ratio.exponent, 0)) * ratio.multiplier + 2**30) >> 31
    return np.asarray(np.sign(high) * ((2 * np.abs(high) >> max(-ratio.exponent, 0)) + 1 >> 1))
