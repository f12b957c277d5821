"""Prepares an 8-bit layer: weights less their zero points, and a table of what turns each channel's sums into outputs.

The table is int32. It has a row for each `Row`, and then the 256 results of any activation that is no clamp.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from depthwise import dtypes, reference
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.problem.fused import lone_activation
from depthwise.problem.layer import Problem, Scaling
from depthwise.quant import Quant, quantized

# The bits that the "narrow" method needs above a sum, and the longest right shift that leaves room for its offset.
HEADROOM = 2
_LONGEST_NARROW_SHIFT = 20
# From this left shift on, every sum but zero saturates.
_SATURATING_SHIFT = 11
CLAMPS = ("identity", "relu", "relu6", "bounded_relu", "clamp")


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


def fold(problem: Problem, quant: Quant, w: HostArray, bias: HostArray | None, rounds_once: bool = False) -> Folded:
    """`w` is (KH, KW, C·M). A dense layer is folded as a depthwise one with a tap for each term of its sums."""
    quant.check(problem.dtype, problem.weight_dtype, problem.filters)
    weights = w.astype(np.int64) - np.array(quant.weights[1])
    rows = np.zeros((len(Row), problem.filters), np.int64)
    rows[Row.BIAS] = 0 if bias is None else bias
    scale, zero = quant.pre_activation or quant.output
    lower, upper, lookup = _activation(problem, quant)
    scaling = Scaling(quant.input[1], zero, lower, upper, "float", has_lookup=lookup.size > 0)
    if quant.rounding == "onnx":
        with np.errstate(over="ignore"):
            ratios = np.float32(quant.input[0] or 0) * np.array(quant.weights[0], np.float32) / np.float32(scale or 0)
        rows[Row.MULTIPLIER] = np.minimum(ratios, np.finfo(np.float32).max).view(np.int32)
    elif rounds_once:
        scaling = _fill_wide(replace(scaling, method="single"), rows, *_ratios(quant, problem.filters))
    else:
        scaling = _fixed_point(problem, scaling, weights, rows, *_ratios(quant, problem.filters))
    weight_dtype: dtypes.DType = "int8" if weights.min() >= -128 and weights.max() < 128 else "int16"
    problem = replace(problem, weight_dtype=weight_dtype, bias_dtype="int32", epilogue=(), scaling=scaling)
    return Folded(problem, weights, rows, lookup)


def _activation(problem: Problem, quant: Quant) -> tuple[int, int, HostArray]:
    """The bounds of scaled sums, and the table that they then index, if any."""
    activation, dtype, (scale, zero) = lone_activation(problem.epilogue), problem.dtype, quant.output
    assert activation and not problem.prologue
    least, greatest = dtypes.limits(dtype)
    if scale is None and (activation.name not in ("identity", "relu") or quant.pre_activation):
        raise ArgumentError(f"activation is {activation!r}, which needs quant's output scale; give it, or bounds")
    is_clamp = activation.name in CLAMPS and not quant.pre_activation
    source = quant.pre_activation or quant.output
    inputs = (
        np.array([-np.inf, np.inf]) if is_clamp else (np.arange(least, greatest + 1) - source[1]) * (source[0] or 1)
    )
    results = quantized(reference.activate(inputs, activation), scale or 1, zero, dtype).astype(np.int64)
    results = results.clip(*quant.bounds or (least, greatest))
    return (int(results[0]), int(results[1]), results[:0]) if is_clamp else (least, greatest, results)


def _ratios(quant: Quant, filters: int) -> tuple[HostArray, HostArray]:
    """Each channel's multiplier and exponent. One with a positive exponent is at least 2^30."""
    if quant.multipliers and quant.shifts:
        multipliers, exponents = (np.broadcast_to(each, filters) for each in (quant.multipliers, quant.shifts))
        spare = np.minimum(31 - np.frexp(multipliers)[1], np.maximum(exponents, 0))
        multipliers, exponents = multipliers << spare, np.where(multipliers, exponents - spare, -1)
    else:
        scale = (quant.pre_activation or quant.output)[0] or math.nan
        return fixed_ratios((quant.input[0] or 0) * np.broadcast_to(quant.weights[0] or 0, filters) / scale)
    return _bounded(multipliers, exponents)


def fixed_ratios(ratios: HostArray) -> tuple[HostArray, HostArray]:
    """TFLite's multipliers and exponents: ratio = multiplier · 2^(exponent − 31)."""
    fractions, exponents = np.frexp(ratios)
    multipliers = np.floor(fractions * 2**31 + 0.5).astype(np.int64)
    return _bounded(multipliers >> (multipliers >> 31), exponents + (multipliers >> 31))


def _bounded(multipliers: HostArray, exponents: HostArray) -> tuple[HostArray, HostArray]:
    vanishes = exponents < -31
    return np.where(vanishes, 0, multipliers), np.where(vanishes, -1, np.minimum(exponents, _SATURATING_SHIFT))


def _fill_wide(scaling: Scaling, rows: HostArray, multipliers: HostArray, exponents: HostArray) -> Scaling:
    left, right = np.maximum(exponents, 0), np.maximum(-exponents, 0)
    rows[Row.MULTIPLIER], rows[Row.RIGHT], rows[Row.LEFT] = multipliers, right, left
    rows[Row.OFFSET], rows[Row.GUARD] = (1 << right) - 1, np.where(left, (2**31 - 1) >> left, 2**31 - 1)
    return replace(scaling, has_large_ratio=bool(left.any()))


def _fixed_point(
    problem: Problem,
    scaling: Scaling,
    weights: HostArray,
    rows: HostArray,
    multipliers: HostArray,
    exponents: HostArray,
) -> Scaling:
    """Fill the rows for the cheapest method that is exact on every sum that these weights can give."""
    left, right = np.maximum(exponents, 0), np.maximum(-exponents, 0)
    ends = [weights * (value - scaling.input_zero) for value in dtypes.limits(problem.dtype)]
    least, greatest = (rows[Row.BIAS] + extreme(*ends).sum((0, 1)) for extreme in (np.minimum, np.maximum))
    is_tight = (np.maximum(-least, greatest) >> (31 - HEADROOM - left) > 0) | (right > _LONGEST_NARROW_SHIFT)

    def output(total: int, channel: int) -> int:
        high = ((total << int(left[channel])) * int(multipliers[channel]) + 2**30) >> 31
        size = (2 * abs(high) >> int(right[channel])) + 1 >> 1
        return min(max(scaling.output_zero + (size if high > 0 else -size), scaling.lower), scaling.upper)

    # Trained models have dead channels, with a huge bias and a tiny scale. They are replaced by their constant result.
    constants = {
        channel: result
        for channel in np.flatnonzero(is_tight & (least >= -(2**31)) & (greatest < 2**31)).tolist()
        if (result := output(int(least[channel]), channel)) == output(int(greatest[channel]), channel)
    }
    if len(constants) < is_tight.sum():
        return _fill_wide(replace(scaling, method="wide"), rows, multipliers, exponents)
    zeros = np.full(problem.filters, scaling.output_zero)
    for channel, result in constants.items():
        weights[..., channel], rows[Row.BIAS, channel], left[channel], right[channel], zeros[channel] = (
            0,
            0,
            0,
            1,
            result,
        )
    rows[Row.MULTIPLIER], rows[Row.RIGHT], rows[Row.LEFT] = multipliers, right + 1, left + HEADROOM
    rows[Row.OFFSET] = 1 + np.where(right, 1 << right, 0) + (zeros << (right + 1))
    rows[Row.GUARD] = np.where(right, -2, 0)
    return replace(scaling, method="narrow", has_large_ratio=not right.all())
