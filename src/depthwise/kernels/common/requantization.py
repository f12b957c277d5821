"""Turns integer sums into 8-bit outputs, with ONNX's rounding or TFLite's. `folding` makes the table that this reads.

TFLite rounds twice: t = (sum·2^left·M + 2^30) >> 31, and then t / 2^right with ties away from zero.
"""

import math
from typing import Protocol, TypeAlias

import numpy as np

from depthwise import dtypes
from depthwise.ir import (
    Builder,
    Const,
    Expr,
    Int,
    Pointer,
    bitcast,
    cast,
    lane,
    maximum,
    minimum,
    multiply_high,
    pack,
    saturate,
    select,
)
from depthwise.kernels.common.long_sums import LongSum
from depthwise.problem.folding import HEADROOM, Ratio, Row, row_length
from depthwise.problem.layer import Scaling

# Some channels' entries in those rows of the table that the layer's method reads.
Requantization: TypeAlias = dict[Row, Expr]
# Adding this to a small float rounds it to an integer, ties to even, which is then in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# Beyond this many steps from the zero point, every value saturates.
FAR = 512.0


class Scaled(Protocol):
    """Describes an 8-bit layer, whether it is depthwise or dense."""

    @property
    def dtype(self) -> dtypes.DType: ...
    @property
    def filters(self) -> int: ...
    @property
    def scaling(self) -> Scaling | None: ...


def nearest(k: Builder, value: Expr, offset: int = 0) -> Expr:
    """Round a float below 2^22 to the nearest int32, with ties to even, and add an offset."""
    return bitcast(k.let("rounded", value + _ROUNDER), "int32") + (offset - _ROUNDER_BITS)


def limited(k: Builder, steps: Expr, far: float = FAR) -> Expr:
    return k.let("limited", minimum(k.let("above", maximum(k.let("unlimited", steps), -far)), far))


def _far(scaling: Scaling) -> int:
    """Return the steps from the zero point beyond which results are all alike. A table may reach past `FAR`."""
    return max(int(FAR), scaling.upper - scaling.lower + 2)


def _rows_read(scaling: Scaling) -> list[Row]:
    if scaling.method == "float":
        return [Row.MULTIPLIER]
    if scaling.method == "long_float":
        return [Row.MULTIPLIER, Row.BASE, Row.EXCESS]
    if scaling.is_long:
        return [Row.MULTIPLIER, Row.BASE, Row.RIGHT, Row.LEFT, Row.RATIO]
    return [Row.MULTIPLIER, Row.OFFSET, Row.RIGHT] + [Row.LEFT, Row.GUARD] * scaling.has_large_ratio


def load_requantization(
    k: Builder, problem: Scaled, table: Pointer, channel: Int, lanes: int, width: int
) -> Requantization:
    scaling = problem.scaling
    if not scaling:
        return {}

    def load(row: Row) -> Expr:
        first = row * row_length(problem.filters) + channel
        vectors = [k.load(row.name.lower(), table, first + start, width) for start in range(0, lanes, width)]
        return vectors[0] if width == lanes else pack([lane(vector, i) for vector in vectors for i in range(width)])

    return {row: load(row) for row in _rows_read(scaling)}


def _in_float(k: Builder, scaling: Scaling, total: Expr, parameters: Requantization) -> Expr:
    scaled = k.let("scaled", total * bitcast(parameters[Row.MULTIPLIER], "float32"))
    raised = k.let("above", maximum(scaled, float(scaling.lower - scaling.output_zero)))
    return nearest(k, minimum(raised, float(scaling.upper - scaling.output_zero)), scaling.output_zero)


def _narrow(k: Builder, scaling: Scaling, total: Expr, parameters: Requantization, is_shifted: bool) -> Expr:
    """With two spare bits the product's high word is 2t − 1 or 2t, so one offset and one shift round twice."""
    shifted = total if is_shifted else k.let("shifted", total << parameters.get(Row.LEFT, HEADROOM))
    high = multiply_high(shifted, parameters[Row.MULTIPLIER]) + parameters[Row.OFFSET]
    if scaling.lower < scaling.output_zero:  # else negative results are clamped, however their ties go
        high = high + ((shifted >> 31) & parameters.get(Row.GUARD, -2))
    return high >> parameters[Row.RIGHT]


def _upper_product(total: Expr, multiplier: Expr, mask: Expr, rounds_once: bool) -> Expr:
    """Take TFLite's first step, which is the product without its lower 31 bits.

    `mask` has the bits that the second drops.
    """
    carry = ((((total * multiplier) >> 30) & 3) + 1) >> 1
    if rounds_once:  # where a right shift follows, that alone rounds
        carry = select(mask > 0, ((total * multiplier) >> 31) & 1, carry)
    return (multiply_high(total, multiplier) << 1) + carry


def _rounded_shift(value: Expr, right: Expr, mask: Expr, sign: Int) -> Expr:
    """Shift right and round. Ties go up where `sign` is 0, and down where it is −1."""
    return (value >> right) + select((value & mask) > (mask >> 1) - sign, 1, 0)


def _wide(k: Builder, scaling: Scaling, total: Expr, parameters: Requantization) -> Expr:
    if scaling.has_large_ratio:  # sums that would overflow saturate the output anyway
        limit = parameters[Row.GUARD]
        total = k.let("shifted", minimum(k.let("above", maximum(total, -limit - 1)), limit) << parameters[Row.LEFT])
    mask, rounds_once = parameters[Row.OFFSET], scaling.method == "single"
    high = k.let("high", _upper_product(total, parameters[Row.MULTIPLIER], mask, rounds_once))
    steps = k.let("steps", _rounded_shift(high, parameters[Row.RIGHT], mask, 0 if rounds_once else high >> 31))
    far = _far(scaling)
    return (minimum(steps, far) if scaling.output_zero >= 0 else maximum(steps, -far)) + scaling.output_zero


def _long(k: Builder, total: LongSum, parameters: Requantization, rounds_once: bool, far: float = FAR) -> Expr:
    """A float32 estimate is at most one step off. What it leaves of the product fits in 32 bits, and corrects it."""
    multiplier, right = parameters[Row.MULTIPLIER], parameters[Row.RIGHT]
    scaled = total.as_float * bitcast(parameters[Row.RATIO], "float32")
    estimate = k.let("estimate", nearest(k, limited(k, scaled, far)))
    mask = k.let("mask", Const(2**31 - 1, right.type) >> (31 - right))
    high = _upper_product(k.let("shifted", total.wrapped << parameters[Row.LEFT]), multiplier, mask, rounds_once)
    rest = k.let("rest", high + ((total.wraps * multiplier) << 1) - (estimate << right))
    correction = k.let("correction", _rounded_shift(rest, right, mask, 0 if rounds_once else total.high >> 31))
    # Where the estimate was limited, the rest is meaningless.
    return estimate + minimum(k.let("above", maximum(correction, -1)), 1)


def rescale_long(k: Builder, value: LongSum, ratio: Ratio) -> Expr:
    """Multiply a long sum by a ratio as TFLite does. Results are exact up to 511, and stay near that beyond it."""
    in_float = np.float32(math.ldexp(ratio.multiplier, ratio.exponent - 31))
    rows = {Row.MULTIPLIER: ratio.multiplier, Row.RATIO: int(in_float.view(np.int32))}
    rows |= {Row.LEFT: max(ratio.exponent, 0), Row.RIGHT: max(-ratio.exponent, 0)}
    parameters: Requantization = {row: Const(number, value.low.type) for row, number in rows.items()}
    return k.let("rescaled", _long(k, value, parameters, False))


def rescale(k: Builder, value: Expr, ratio: Ratio, bits: int = 31) -> Expr:
    """Multiply a value below 2^bits by a ratio as TFLite does. Results beyond 512 are exact only with bits to spare."""
    left, right = max(ratio.exponent, 0), max(-ratio.exponent, 0)
    is_narrow = bits + left + HEADROOM <= 31 and right < 30
    rows = {Row.MULTIPLIER: ratio.multiplier, Row.OFFSET: (1 << right) - 1, Row.RIGHT: right, Row.LEFT: left}
    rows[Row.GUARD] = (2**31 - 1) >> left
    if is_narrow:
        rows |= {Row.OFFSET: 1 + (1 << right) * bool(right), Row.RIGHT: right + 1, Row.LEFT: left + HEADROOM}
        rows[Row.GUARD] = -2 * bool(right)
    parameters: Requantization = {row: Const(number, value.type) for row, number in rows.items()}
    scaling = Scaling(0, 0, -1, 1, "wide", has_large_ratio=left > 0)
    value = k.let("unscaled", value)
    return k.let(
        "rescaled", _narrow(k, scaling, value, parameters, False) if is_narrow else _wide(k, scaling, value, parameters)
    )


def clamped(k: Builder, value: Expr, bounds: tuple[int, int], known: tuple[int, int]) -> Expr:
    raised = k.let("above", maximum(value, bounds[0])) if bounds[0] > known[0] else value
    return k.let("below", minimum(raised, bounds[1])) if bounds[1] < known[1] else raised


def requantize(
    k: Builder,
    problem: Scaled,
    total: Expr,
    parameters: Requantization,
    table: Pointer,
    clamps_bytes: bool,
    is_shifted: bool = False,
) -> Expr:
    """Scale sums to the layer's 8-bit type.

    `clamps_bytes` suits a CPU, whose vectors hold four times as many bytes as sums. Sums that are `is_shifted` already
    have their headroom.
    """
    scaling, limits = problem.scaling, dtypes.limits(problem.dtype)
    assert scaling
    bounds = (scaling.lower, scaling.upper)
    if scaling.method == "float":
        steps, bounds = _in_float(k, scaling, cast(total, "float32"), parameters), limits
    elif scaling.method == "long_float":
        real = LongSum.above(k, parameters[Row.BASE], total).as_float + bitcast(parameters[Row.EXCESS], "float32")
        steps, bounds = _in_float(k, scaling, real, parameters), limits
    elif scaling.is_long:
        long_sum = LongSum.above(k, parameters[Row.BASE], total)
        steps = (
            _long(k, long_sum, parameters, scaling.method == "long_single", float(_far(scaling))) + scaling.output_zero
        )
    elif scaling.method == "narrow":
        steps = _narrow(k, scaling, total, parameters, is_shifted)
    else:
        steps = _wide(k, scaling, total, parameters)
    steps = k.let("steps", steps)
    if scaling.has_lookup:
        index = clamped(k, steps, (scaling.lower, scaling.upper), (-(2**31), 2**31))
        index = k.let("entry", index + (len(Row) * row_length(problem.filters) - scaling.lower))
        return cast(pack([k.load("found", table, lane(index, i)) for i in range(index.type.lanes)]), problem.dtype)
    if clamps_bytes:
        return clamped(k, k.let("bytes", saturate(steps, problem.dtype)), bounds, limits)
    return saturate(clamped(k, steps, bounds, limits), problem.dtype)
