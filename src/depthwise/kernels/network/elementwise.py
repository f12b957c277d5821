"""Arithmetic with broadcasting, activations, and conversions between types."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from depthwise.ir import (
    Const,
    Expr,
    Kernel,
    bitcast,
    broadcast,
    cast,
    is_nan,
    lane,
    minimum,
    multiply_add,
    pack,
    select,
)
from depthwise.kernels.common.elementary import Decay, log_one_plus, polynomial, precision, times_normal_tail
from depthwise.kernels.common.requantization import rescale
from depthwise.kernels.network.base import FLAT_LANES, Mapped, Opener, Writer, dense_steps, offset_of, open_strides
from depthwise.kernels.network.storage import Result, Stored
from depthwise.kernels.network.totals import greater
from depthwise.problem.folding import Ratio

# The bits that TFLite gives the terms of a sum below their units.
SUM_FRACTION = 20
_ROOT_HALF_BITS = 0x3F3504F3


def _exp(k: Writer, x: Expr) -> Expr:
    # As the square of e^(x/2), since e^−x would be subnormal before e^x overflows.
    decay = k.let("decay", Decay(k, k.let("magnitude", minimum(abs(x) * 0.5, 60.0))).value())
    root = k.let("root", select(x < 0.0, decay, 1.0 / decay))
    return root * root


def _erf(k: Writer, x: Expr) -> Expr:
    x = k.let("argument", x)
    spread = k.let("spread", minimum(abs(x) * math.sqrt(2), precision(x).normal_limit))
    far = k.let("far", 1.0 - times_normal_tail(k, spread, 2.0))
    # Near zero that difference cancels, and Taylor's series takes over.
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in reversed(range(7))]
    near = x * polynomial(k, k.let("square", x * x), terms)
    return select(abs(x) < 0.5, near, select(x < 0.0, -far, far))


def _log(k: Writer, x: Expr) -> Expr:
    x = k.let("argument", x)
    is_tiny = k.let("is_tiny", x < 2.0**-126)
    bits = k.let("bits", bitcast(k.let("normal", select(is_tiny, x * 2.0**24, x)), "int32"))
    # x is 2^power times a number between √½ and √2, whose logarithm does not cancel that of the power.
    power = k.let("power", (bits - _ROOT_HALF_BITS) >> 23)
    rest = log_one_plus(k, k.let("fraction", bitcast(bits - (power << 23), "float32") - 1.0))
    finite = multiply_add(cast(power + select(is_tiny, -24, 0), "float32"), math.log(2), rest)
    return select(x > 0.0, select(x < math.inf, finite, x), select(x >= 0.0, -math.inf, _nan(x)))


def _nan(like: Expr) -> Expr:
    return bitcast(Const(0x7FC00000, like.type.with_scalar("int32")), "float32")


def _power(k: Writer, x: Expr, exponent: Expr) -> Expr:
    """With the special cases of C's `pow`."""
    x, exponent = k.let("base", x), k.let("exponent", exponent)
    logarithm, size = k.let("logarithm", _log(k, abs(x))), k.let("size", abs(exponent))
    is_one = k.let("is_one", (size <= 0.0) | (abs(logarithm) <= 0.0))
    magnitude = k.let("magnitude", select(is_one, 1.0, _exp(k, k.let("product", exponent * logarithm))))
    # From 2^23 on a float has no fraction, and below it the sum leaves the nearest integer in the low bits.
    shifted = k.let("shifted", select(size < 2.0**23, size + 2.0**23, size))
    is_whole = k.let("is_whole", (size >= 2.0**23) | (abs(k.let("whole", shifted - 2.0**23) - size) <= 0.0))
    is_odd = is_whole & (size < 2.0**24) & ((bitcast(shifted, "int32") & 1) > 0)
    signed = k.let("signed", select(is_odd & (bitcast(x, "int32") < 0), -magnitude, magnitude))
    return select((x < 0.0) & (x > -math.inf), select(is_whole, signed, _nan(x)), signed)


_UNARY = {"exp": _exp, "erf": _erf, "log": _log}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": greater,
    "minimum": lambda a, b: select(is_nan(b), b, minimum(a, b)),
    "prelu": lambda x, slope: select(x < 0.0, x * slope, x),
}


@dataclass(frozen=True)
class Elementwise(Mapped):
    """A kernel of (*inputs, y). An input's stride along the last axis is 1, or 0 to broadcast it."""

    # One of `_UNARY` or `_BINARY`; "power"; "copy"; "wrap", to keep an integer's low bits; or "tflite" or "onnx", to
    # quantize with that rounding.
    function: str
    inputs: tuple[Stored, ...]
    strides: tuple[tuple[int, ...], ...]
    result: Result
    # With these, it is computed in integers, as TFLite does.
    ratios: tuple[Ratio, ...] = ()

    name = "elementwise"

    @property
    def alignment(self) -> int:
        return math.gcd(self.shape[-1], *(step for steps in self.strides if steps[-1] for step in steps[:-1]))

    def cycles(self, count: int) -> float:
        is_plain = self.result.stored.is_float and self.result.activation.name in ("identity", "relu", "relu6")
        return super().cycles(count) * (1 if is_plain and self.function not in (*_UNARY, "power") else 2)

    def opened(self, argument: Opener) -> Self:
        if self.shape == (FLAT_LANES,):
            return self
        return self.with_open_shape(argument, strides=tuple(open_strides(each, argument) for each in self.strides))

    def build(self) -> Kernel:
        k = Writer(self)
        sources = [k.pointer(name, each.dtype) for name, each in zip("abc", self.inputs, strict=False)]
        dtype = self.result.stored.dtype
        y = k.pointer("y", "int32" if dtype == "int64" else dtype, writable=True)
        for place, lanes in self.each_vector(k):
            values = []
            for source, stored, steps in zip(sources, self.inputs, self.strides, strict=True):
                loaded = k.load(f"{source.name}_in", source, offset_of(place, steps), lanes if steps[-1] else 1)
                values.append(k.let("term", broadcast(stored.widened(k, loaded), lanes)))
            index = offset_of(place, dense_steps(self.shape))
            if dtype == "int64":  # as pairs of words, which every device can write
                for each in range(lanes):
                    k.store(y, 2 * (index + each), pack([lane(values[0], each), lane(values[0], each) >> 31]))
            elif self.function == "wrap":
                k.store(y, index, cast(values[0], dtype))
            else:
                k.store(y, index, self.compute(k, values))
        return k.kernel

    def compute(self, k: Writer, values: list[Expr]) -> Expr:
        return self.in_integers(k, *values) if self.ratios else self.in_floats(k, values)

    def in_floats(self, k: Writer, values: list[Expr]) -> Expr:
        x, *others = (stored.real(k, value) for stored, value in zip(self.inputs, values, strict=True))
        if self.function in ("tflite", "onnx"):
            return self.result.quantized(k, x, self.function)
        if self.function in _BINARY:
            x = _BINARY[self.function](x, *others)
        elif self.function == "power":
            x = _power(k, x, *others)
        return self.result.of_real(k, _UNARY[self.function](k, x) if self.function in _UNARY else x)

    def in_integers(self, k: Writer, a: Expr, b: Expr) -> Expr:
        a, b = (k.let("centred", value - stored.zero) for value, stored in zip((a, b), self.inputs, strict=True))
        if self.function == "multiply":
            steps = rescale(k, a * b, self.ratios[0], 16)
        elif self.function == "prelu":
            steps = select(a < 0, rescale(k, a * b, self.ratios[1], 16), rescale(k, a, self.ratios[0], 8))
        else:
            bits = 8 + SUM_FRACTION
            a, b = (rescale(k, v << SUM_FRACTION, ratio, bits) for v, ratio in zip((a, b), self.ratios, strict=False))
            steps = rescale(k, _BINARY[self.function](a, b), self.ratios[2], bits)
        return self.result.of_steps(k, steps + self.result.stored.zero)


@dataclass(frozen=True)
class Fitted(Elementwise):
    """8-bit arithmetic as (multipliers · inputs + bias) >> shift, which was found at load to give the same bytes.

    Its function is "sum", of two inputs, or "ramp", whose other inputs are the multiplier and bias where a is negative.
    """

    multipliers: tuple[int, ...] = ()
    bias: int = 0
    shift: int = 0

    def compute(self, k: Writer, values: list[Expr]) -> Expr:
        a, zero = k.let("centred", values[0] - self.inputs[0].zero), self.result.stored.zero
        if self.function == "sum":
            b = k.let("centred", values[1] - self.inputs[1].zero)
            total = a * self.multipliers[0] + b * self.multipliers[1] + (self.bias + (zero << self.shift))
        else:
            is_below = k.let("is_below", a < 0)
            total = a * select(is_below, values[1], self.multipliers[0]) + select(is_below, values[2], self.bias)
            total = total + (zero << self.shift)
        return self.result.of_steps(k, total >> self.shift)
