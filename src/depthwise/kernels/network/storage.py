"""Between a tensor's stored values and the real numbers that they stand for."""

from typing import NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.activation import IDENTITY, Activation
from depthwise.dtypes import DType
from depthwise.ir import Expr, cast, fma, is_nan, maximum, minimum, saturate, select
from depthwise.kernels.common.activations import activate
from depthwise.kernels.common.requantization import FAR, clamped, limited, nearest
from depthwise.kernels.network.base import Writer


class Stored(NamedTuple):
    dtype: DType
    scale: float = 1.0
    zero: int = 0

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    def widened(self, k: Writer, value: Expr) -> Expr:
        """As float32, or as int32 with the zero point still in it."""
        return k.let("value", cast(value, "float32" if self.is_float else "int32"))

    def real(self, k: Writer, widened: Expr) -> Expr:
        return widened if self.is_float else k.let("real", cast(widened - self.zero, "float32") * self.scale)


class Result(NamedTuple):
    """How an operator's results are activated and stored. In 8 bits, a clamp is given as `bounds`."""

    stored: Stored
    activation: Activation = IDENTITY
    bounds: tuple[int, int] | None = None

    def of_steps(self, k: Writer, steps: Expr) -> Expr:
        """From int32 values that have the zero point."""
        dtype = self.stored.dtype
        limits = dtypes.limits(dtype)
        return saturate(clamped(k, k.let("steps", steps), self.bounds or limits, limits), dtype)

    def of_real(self, k: Writer, real: Expr) -> Expr:
        real = activate(k, self.activation, k.let("real", real))
        if self.stored.is_float:
            return cast(real, self.stored.dtype)
        return self.of_steps(k, nearest(k, limited(k, real * (1 / self.stored.scale)), self.stored.zero))

    def quantized(self, k: Writer, real: Expr, rounding: str) -> Expr:
        """To the last bit, as `dw.quantize` does it."""
        scale = self.stored.scale
        real = k.let("finite", select(is_nan(real), 0.0, real))
        reciprocal = float(np.float32(1) / np.float32(max(scale, 2.0**-126)))
        if k.on_cpu or not 2.0**-100 < scale < 2.0**100:
            steps = limited(k, real / scale)
        else:  # a GPU's division may be some units off in the last place, which one exact remainder mends
            real = k.let("near", minimum(k.let("above", maximum(real, -FAR * scale)), FAR * scale))
            rough = k.let("rough", real * reciprocal)
            steps = k.let("quotient", fma(k.let("remainder", fma(rough, -scale, real)), reciprocal, rough))
        whole = k.let("whole", nearest(k, steps))
        if rounding == "tflite":  # a tie that went towards zero goes the other way
            is_tie = abs(steps) - abs(cast(whole, "float32")) >= 0.5
            whole = whole + select(is_tie, select(steps < 0.0, -1, 1), 0)
        return self.of_steps(k, whole + self.stored.zero)
