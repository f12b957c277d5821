"""Prepares an 8-bit layer: weights less their zero points, and a table of what turns each channel's sums into outputs.

The table is int32. It has a row for each `Row`, and then the results of any activation that is no clamp.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.problem import lookups
from depthwise.problem.layer import Method, Problem, Scaling
from depthwise.quant import Quant

# The bits that the "narrow" method needs above a sum, and the longest right shift that leaves room for its offset.
HEADROOM = 2
_LONGEST_NARROW_SHIFT = 20
# From this left shift on, every sum but zero saturates, and passes the end of any table.
_SATURATING_SHIFT = 16
# A long sum is kept in two words, of which the lower has this many bits.
LOW_BITS = 16
# How far a channel's sums may range for 32 bits to tell them apart, and the terms that never range further.
_WIDEST_RANGE = 2**32 - 2**LOW_BITS
MOST_TERMS = _WIDEST_RANGE // 255**2
_LARGEST_WHOLE_BIAS = 2**40
# A bias is rounded to an integer if that moves results by less than this share of a step.
_NEGLIGIBLE_STEPS = 1 / 16


class Ratio(NamedTuple):
    """One of `fixed_ratios`."""

    multiplier: int
    exponent: int

    @staticmethod
    def of(ratio: float) -> "Ratio":
        return Ratio(*map(int, fixed_ratios(np.array(ratio, np.float64))))


class Row(IntEnum):
    """See `kernels.requantization` for their use."""

    BIAS = 0
    MULTIPLIER = 1
    OFFSET = 2
    RIGHT = 3
    LEFT = 4
    GUARD = 5
    # The long methods give two rows other uses.
    BASE = OFFSET
    RATIO = EXCESS = GUARD


def row_length(filters: int) -> int:
    """Rows are padded, so that any vector may overhang the channels."""
    return (filters + 127) // 64 * 64


@dataclass(frozen=True, eq=False)
class Folded:
    problem: Problem
    weights: HostArray  # (KH, KW, C·M)
    rows: HostArray  # (Row, C·M)
    lookup: HostArray

    def table(self, rows: HostArray | None = None) -> HostArray:
        rows = self.rows if rows is None else rows
        padded = np.pad(rows, ((0, 0), (0, row_length(self.problem.filters) - rows.shape[1])))
        return np.concatenate([padded.ravel(), self.lookup]).astype(np.int32)

    def rows_for_stored(self, input_zero: int) -> HostArray:
        """The rows for a kernel that multiplies inputs as they are stored, with the zero point in the padding."""
        rows = self.rows.copy()
        rows[Row.BIAS] -= input_zero * self.weights.sum((0, 1))
        return rows


class _Channels:
    """What decides each output channel's results."""

    def __init__(self, problem: Problem, quant: Quant, w: HostArray, bias: HostArray | None) -> None:
        self.weights = w.astype(np.int64) - np.array(quant.weights[1])
        input_scale, output_scale = quant.input[0] or 1, (quant.pre_activation or quant.output)[0] or 1
        scales = np.broadcast_to(quant.weights[0] or 1, problem.filters)
        self.ratios = input_scale * scales / output_scale
        self.multipliers, self.exponents = _given_ratios(quant, problem.filters) or fixed_ratios(self.ratios)
        exact = np.zeros(problem.filters) + (0 if bias is None else bias)
        self.bias = np.rint(exact).clip(-_LARGEST_WHOLE_BIAS, _LARGEST_WHOLE_BIAS).astype(np.int64)
        with np.errstate(over="ignore"):
            in_float = np.float32(input_scale) * scales.astype(np.float32) / np.float32(output_scale)
            # What the integer leaves of a real bias: a fraction, or most of a huge one.
            self.excess = np.where(abs(exact - self.bias) * self.ratios < _NEGLIGIBLE_STEPS, 0, exact - self.bias)
        self.float_ratios = np.minimum(in_float, np.finfo(np.float32).max)
        below, above = (limit - quant.input[1] for limit in dtypes.limits(problem.dtype))
        positive = np.maximum(self.weights, 0).sum((0, 1))
        negative = self.weights.sum((0, 1)) - positive
        # The extremes of the sums, with the bias.
        self.least = self.bias + positive * below + negative * above
        self.greatest = self.bias + positive * above + negative * below

    @property
    def are_long(self) -> HostArray:
        """Which channels' sums int32 cannot hold."""
        return np.asarray((self.least < -(2**31)) | (self.greatest >= 2**31) | (self.excess != 0))

    def constants(self, among: HostArray, scaling: Scaling) -> dict[int, int]:
        """The channels whose result is the same for every input, and that result less the zero point."""
        return {
            channel: steps
            for channel in np.flatnonzero(among).tolist()
            if (steps := self._steps(int(self.least[channel]), channel, scaling))
            == self._steps(int(self.greatest[channel]), channel, scaling)
        }

    def _steps(self, total: int, channel: int, scaling: Scaling) -> int:
        with np.errstate(over="ignore"):
            if self.excess[channel]:
                steps = np.rint((total + self.excess[channel]) * self.ratios[channel])
            elif scaling.method == "float":
                steps = np.rint(np.float32(total) * self.float_ratios[channel])
            else:
                multiplier, exponent = int(self.multipliers[channel]), int(self.exponents[channel])
                product, right = total * multiplier << max(exponent, 0), max(-exponent, 0)
                if scaling.method == "single":
                    steps = (product >> 30 + right) + 1 >> 1
                else:
                    size = (2 * abs(product + 2**30 >> 31) >> right) + 1 >> 1
                    steps = size if product > 0 else -size
        return int(min(max(steps, scaling.lower - scaling.output_zero), scaling.upper - scaling.output_zero))

    def make_constant(self, constants: dict[int, int]) -> None:
        """Give them no weights, a ratio of a quarter and a small bias, which every method computes exactly."""
        for channel, steps in constants.items():
            self.weights[..., channel] = self.excess[channel] = 0
            self.bias[channel] = self.least[channel] = self.greatest[channel] = 4 * steps
            self.ratios[channel] = self.float_ratios[channel] = 1 / 4
            self.multipliers[channel], self.exponents[channel] = 2**30, -1

    @property
    def rounded_ratios(self) -> HostArray:
        """The ratios that the multipliers and exponents stand for."""
        return np.asarray(self.multipliers * 2.0 ** (self.exponents - 31))

    @property
    def shifts(self) -> tuple[HostArray, HostArray]:
        """To the left, and to the right."""
        return np.maximum(self.exponents, 0), np.maximum(-self.exponents, 0)


def fold(
    problem: Problem,
    quant: Quant,
    w: HostArray,
    bias: HostArray | None,
    *,
    rounds_once: bool = False,
    is_dense: bool = False,
) -> Folded:
    """Choose the cheapest method that is exact on every sum that these weights can give, and fill its table.

    `w` is (KH, KW, C·M). The bias has the scale of the sums, and may be any real number.
    A dense layer is folded as a depthwise one with a tap for each term of its sums, which may be of any length.
    """
    quant.check(problem.dtype, problem.weight_dtype, problem.filters)
    channels, (lower, upper, lookup, is_cut) = _Channels(problem, quant, w, bias), lookups.of(problem, quant)
    method: Method = "float" if quant.rounding == "onnx" else "single" if rounds_once else "wide"
    zero = (quant.pre_activation or quant.output)[1]
    scaling = Scaling(quant.input[1], zero, lower, upper, method, has_lookup=lookup.size > 0)
    # Trained models have dead channels, with a huge bias and a tiny scale. They are replaced by their constant result.
    channels.make_constant(channels.constants(channels.are_long, scaling))
    if not is_dense:
        _check_range(channels)
    if is_cut:
        _check_reach(problem, channels)
    rows = np.zeros((len(Row), problem.filters), np.int64)
    if channels.are_long.any():
        scaling = _fill_long(scaling, rows, channels)
    elif method == "float":
        rows[Row.BIAS], rows[Row.MULTIPLIER] = channels.bias, channels.float_ratios.view(np.int32)
    elif method == "wide" and _make_headroom(channels, scaling):
        scaling = _fill_narrow(scaling, rows, channels)
    else:
        scaling = _fill_wide(scaling, rows, channels)
    weights = channels.weights
    weight_dtype: dtypes.DType = "int8" if weights.min() >= -128 and weights.max() < 128 else "int16"
    problem = replace(problem, weight_dtype=weight_dtype, bias_dtype="int32", epilogue=(), scaling=scaling)
    return Folded(problem, weights, rows, lookup)


def _check_range(channels: _Channels) -> None:
    ranges = channels.greatest - channels.least
    if ranges.max() > _WIDEST_RANGE:
        raise ArgumentError(
            f"w has {channels.weights[..., 0].size} taps, and the sums of channel {ranges.argmax()} range over "
            f"{ranges.max()} values, which overflows 32 bits; give at most {MOST_TERMS} taps, smaller weights or floats"
        )


def _check_reach(problem: Problem, channels: _Channels) -> None:
    """Refuse a layer whose scaled sums can pass the ends of its activation's table."""
    if (np.maximum(-channels.least, channels.greatest) * channels.rounded_ratios).max() >= lookups.REACH:
        raise ArgumentError(
            f"activation is {problem.epilogue[0]}, whose inputs range too far beyond quant's output; "
            "give their own (scale, zero_point) as quant's pre_activation"
        )


def _given_ratios(quant: Quant, filters: int) -> tuple[HostArray, HostArray] | None:
    """Each channel's multiplier and exponent, if they were given. One with a positive exponent is at least 2^30."""
    if not (quant.multipliers and quant.shifts):
        return None
    multipliers, exponents = (np.broadcast_to(each, filters) for each in (quant.multipliers, quant.shifts))
    spare = np.minimum(31 - np.frexp(multipliers)[1], np.maximum(exponents, 0))
    return _bounded(multipliers << spare, exponents - spare)


def fixed_ratios(ratios: HostArray) -> tuple[HostArray, HostArray]:
    """TFLite's multipliers and exponents: ratio = multiplier · 2^(exponent − 31)."""
    fractions, exponents = np.frexp(ratios)
    multipliers = np.floor(fractions * 2**31 + 0.5).astype(np.int64)
    return _bounded(multipliers >> (multipliers >> 31), exponents + (multipliers >> 31))


def _bounded(multipliers: HostArray, exponents: HostArray) -> tuple[HostArray, HostArray]:
    """No shift exceeds 31 bits, so a smaller ratio has a smaller multiplier. It turns every int32 sum into zero."""
    multipliers = multipliers >> np.clip(-31 - exponents, 0, 31)
    return multipliers, np.where(multipliers, np.clip(exponents, -31, _SATURATING_SHIFT), -1)


def _make_headroom(channels: _Channels, scaling: Scaling) -> bool:
    """Whether the "narrow" method will do, once the channels that are too tight for it are made constant."""
    (left, right), largest = channels.shifts, np.maximum(-channels.least, channels.greatest)
    are_tight = (largest >> (31 - HEADROOM - left) > 0) | (right > _LONGEST_NARROW_SHIFT)
    constants = channels.constants(are_tight, scaling)
    if len(constants) < are_tight.sum():
        return False
    channels.make_constant(constants)
    return True


def _fill_narrow(scaling: Scaling, rows: HostArray, channels: _Channels) -> Scaling:
    left, right = channels.shifts
    rows[Row.BIAS], rows[Row.MULTIPLIER] = channels.bias, channels.multipliers
    rows[Row.RIGHT], rows[Row.LEFT] = right + 1, left + HEADROOM
    rows[Row.OFFSET] = 1 + np.where(right, 1 << right, 0) + (scaling.output_zero << (right + 1))
    rows[Row.GUARD] = np.where(right, -2, 0)
    return replace(scaling, method="narrow", has_large_ratio=not right.all())


def _fill_wide(scaling: Scaling, rows: HostArray, channels: _Channels) -> Scaling:
    left, right = channels.shifts
    rows[Row.BIAS], rows[Row.MULTIPLIER] = channels.bias, channels.multipliers
    rows[Row.RIGHT], rows[Row.LEFT] = right, left
    rows[Row.OFFSET], rows[Row.GUARD] = (1 << right) - 1, (2**31 - 1) >> left
    return replace(scaling, has_large_ratio=bool(left.any()))


def _fill_long(scaling: Scaling, rows: HostArray, channels: _Channels) -> Scaling:
    """The kernel sums, modulo 2^32, how far each sum lies above a base that is just below the least of them."""
    rows[Row.BASE] = channels.least >> LOW_BITS
    rows[Row.BIAS] = channels.bias - (rows[Row.BASE] << LOW_BITS)
    # Fixed point has no place for an excess, which only a bias in floats or with a scale of its own can leave.
    if scaling.method == "float" or channels.excess.any():
        rows[Row.MULTIPLIER] = channels.float_ratios.view(np.int32)
        rows[Row.EXCESS] = channels.excess.astype(np.float32).view(np.int32)
        return replace(scaling, method="long_float")
    rows[Row.MULTIPLIER], (rows[Row.LEFT], rows[Row.RIGHT]) = channels.multipliers, channels.shifts
    rows[Row.RATIO] = channels.rounded_ratios.astype(np.float32).view(np.int32)
    return replace(scaling, method="long_single" if scaling.method == "single" else "long_wide")
