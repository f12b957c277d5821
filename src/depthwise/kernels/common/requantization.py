"""From int32 sums to 8-bit outputs: both roundings, written once. `folding` makes the table that they read.

TFLite rounds twice: t = (sum·2^left·M + 2^30) >> 31, and then t / 2^right with ties away from zero.
"""

from typing import Protocol, TypeAlias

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
from depthwise.problem.folding import HEADROOM, Ratio, Row, row_length
from depthwise.problem.layer import Scaling

# Some channels' entries in those rows of the table that the layer's method reads.
Ending: TypeAlias = dict[Row, Expr]
# Adding this to a small float rounds it to an integer, ties to even, which is then in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


class Scaled(Protocol):
    """A layer, depthwise or dense."""

    @property
    def dtype(self) -> dtypes.DType: ...
    @property
    def filters(self) -> int: ...
    @property
    def scaling(self) -> Scaling | None: ...


def nearest(k: Builder, value: Expr, offset: int = 0) -> Expr:
    """The int32 nearest to a float below 2^22, ties to even, plus an offset."""
    return bitcast(k.let("rounded", value + _ROUNDER), "int32") + (offset - _ROUNDER_BITS)


def load_ending(k: Builder, problem: Scaled, table: Pointer, channel: Int, lanes: int, width: int) -> Ending:
    scaling = problem.scaling
    if not scaling:
        return {}
    rows = [Row.MULTIPLIER] if scaling.method == "float" else [Row.MULTIPLIER, Row.OFFSET, Row.RIGHT]

    def load(row: Row) -> Expr:
        first = row * row_length(problem.filters) + channel
        pieces = [k.load(row.name.lower(), table, first + start, width) for start in range(0, lanes, width)]
        return pieces[0] if width == lanes else pack([lane(piece, i) for piece in pieces for i in range(width)])

    return {row: load(row) for row in rows + [Row.LEFT, Row.GUARD] * scaling.has_large_ratio}


def _in_float(k: Builder, scaling: Scaling, total: Expr, ending: Ending) -> Expr:
    scaled = k.let("scaled", cast(total, "float32") * bitcast(ending[Row.MULTIPLIER], "float32"))
    raised = k.let("above", maximum(scaled, float(scaling.lower - scaling.output_zero)))
    return nearest(k, minimum(raised, float(scaling.upper - scaling.output_zero)), scaling.output_zero)


def _narrow(k: Builder, scaling: Scaling, total: Expr, ending: Ending, is_shifted: bool) -> Expr:
    """With two spare bits the product's high word is 2t − 1 or 2t, so one offset and one shift round twice."""
    shifted = total if is_shifted else k.let("shifted", total << ending.get(Row.LEFT, HEADROOM))
    high = multiply_high(shifted, ending[Row.MULTIPLIER]) + ending[Row.OFFSET]
    if scaling.lower < scaling.output_zero:  # else negative results are clamped, however their ties go
        high = high + ((shifted >> 31) & ending.get(Row.GUARD, -2))
    return high >> ending[Row.RIGHT]


def _wide(k: Builder, scaling: Scaling, total: Expr, ending: Ending) -> Expr:
    if scaling.has_large_ratio:  # sums that would overflow saturate the output anyway
        limit = ending[Row.GUARD]
        total = k.let("shifted", minimum(k.let("above", maximum(total, -limit - 1)), limit) << ending[Row.LEFT])
    multiplier, mask = ending[Row.MULTIPLIER], ending[Row.OFFSET]
    carry = ((((total * multiplier) >> 30) & 3) + 1) >> 1
    if scaling.method == "single":  # where a right shift follows, that alone rounds
        carry = select(mask > 0, ((total * multiplier) >> 31) & 1, carry)
    high = k.let("high", (multiply_high(total, multiplier) << 1) + carry)
    is_up = (high & mask) > (mask >> 1) - (0 if scaling.method == "single" else high >> 31)
    steps = k.let("steps", (high >> ending[Row.RIGHT]) + select(is_up, 1, 0))
    return (
        minimum(steps, 512) + scaling.output_zero
        if scaling.output_zero >= 0
        else maximum(steps, -512) + scaling.output_zero
    )


def rescale(k: Builder, value: Expr, ratio: Ratio, bits: int = 31) -> Expr:
    """TFLite's product of a ratio and a value below 2^bits. Results beyond 512 are exact only with bits to spare."""
    left, right = max(ratio.exponent, 0), max(-ratio.exponent, 0)
    is_narrow = bits + left + HEADROOM <= 31 and right < 30
    rows = {Row.MULTIPLIER: ratio.multiplier, Row.OFFSET: (1 << right) - 1, Row.RIGHT: right, Row.LEFT: left}
    rows[Row.GUARD] = (2**31 - 1) >> left
    if is_narrow:
        rows |= {Row.OFFSET: 1 + (1 << right) * bool(right), Row.RIGHT: right + 1, Row.LEFT: left + HEADROOM}
        rows[Row.GUARD] = -2 * bool(right)
    ending: Ending = {row: Const(number, value.type) for row, number in rows.items()}
    scaling = Scaling(0, 0, -1, 1, "wide", has_large_ratio=left > 0)
    value = k.let("unscaled", value)
    return k.let(
        "rescaled", _narrow(k, scaling, value, ending, False) if is_narrow else _wide(k, scaling, value, ending)
    )


def clamped(k: Builder, value: Expr, bounds: tuple[int, int], known: tuple[int, int]) -> Expr:
    raised = k.let("above", maximum(value, bounds[0])) if bounds[0] > known[0] else value
    return k.let("below", minimum(raised, bounds[1])) if bounds[1] < known[1] else raised


def requantize(
    k: Builder, problem: Scaled, total: Expr, ending: Ending, table: Pointer, clamps_bytes: bool, is_shifted: bool
) -> Expr:
    """`clamps_bytes` suits a CPU, whose vectors hold four times as many. `is_shifted` sums have had their headroom."""
    scaling, limits = problem.scaling, dtypes.limits(problem.dtype)
    assert scaling
    bounds = (scaling.lower, scaling.upper)
    if scaling.method == "float":
        steps, bounds = _in_float(k, scaling, total, ending), limits
    elif scaling.method == "narrow":
        steps = _narrow(k, scaling, total, ending, is_shifted)
    else:
        steps = _wide(k, scaling, total, ending)
    steps = k.let("steps", steps)
    if scaling.has_lookup:
        index = clamped(k, steps, limits, (-(2**31), 2**31)) + (len(Row) * row_length(problem.filters) - limits[0])
        index = k.let("entry", index)
        return cast(pack([k.load("found", table, lane(index, i)) for i in range(index.type.lanes)]), problem.dtype)
    if clamps_bytes:
        return clamped(k, k.let("bytes", saturate(steps, problem.dtype)), bounds, limits)
    return saturate(clamped(k, steps, bounds, limits), problem.dtype)
