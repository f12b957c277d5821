"""Finds one multiply, add and shift that give the very bytes of an 8-bit operator's several roundings.

An 8-bit operand has so few values that a candidate can be checked on all of them. Where none fits, the operator's own
arithmetic or its table is used.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import HostArray
from depthwise.graph.tables import scaled
from depthwise.kernels.network.elementwise import SUM_FRACTION
from depthwise.kernels.network.storage import Stored
from depthwise.problem.folding import Ratio

# What is added to the nearest multipliers, in the order of trial.
_NUDGES = (0, 1, -1, 2, -2, 3, -3)
# A sum further than this many steps from a tie rounds alike by any formula that errs by less than half of it.
_NEAR = 2.0**-8


class Lines(NamedTuple):
    """For each channel, steps = (multipliers · operands + bias) >> shift, with all zero points taken off."""

    multipliers: HostArray  # (channels, operands)
    biases: HostArray


def centred_values(x: Stored) -> HostArray:
    least, greatest = dtypes.limits(x.dtype)
    return np.arange(least, greatest + 1) - x.zero


def shift_for(reach: float) -> int:
    """Return the longest shift that keeps totals in 32 bits, for results of up to so many steps and a zero point."""
    return 31 - math.ceil(math.log2(reach + 260))


def fit(points: HostArray, steps: HostArray, slopes: HostArray, shift: int, y: Stored) -> Lines | None:
    """`points` is (count, operands), `steps` (channels, count) and `slopes`, the real ones, (channels, operands)."""
    if shift < 8:
        return None
    least, greatest = (limit - y.zero for limit in dtypes.limits(y.dtype))
    nearest, steps = np.rint(slopes * 2.0**shift).astype(np.int64), steps.clip(least, greatest)
    # A result that saturates bounds the total on one side only.
    floors = np.where(steps > least, steps << shift, -(2**40))
    ceilings = np.where(steps < greatest, (steps + 1 << shift) - 1, 2**40)
    found, is_open = Lines(nearest.copy(), np.zeros(len(slopes), np.int64)), np.ones(len(slopes), bool)
    for nudge in product(_NUDGES, repeat=points.shape[1]):
        totals = (nearest + nudge) @ points.T
        low, high = (floors - totals).max(1, initial=0), (ceilings - totals).min(1, initial=2 << shift)
        fits = is_open & (low <= high)
        found.multipliers[fits], found.biases[fits] = (nearest + nudge)[fits], np.clip(1 << shift - 1, low, high)[fits]
        if not (is_open := is_open & ~fits).any():
            return found
    return None


def real(ratio: Ratio) -> float:
    return math.ldexp(ratio.multiplier, ratio.exponent - 31)


@lru_cache(maxsize=256)
def for_sum(a: Stored, b: Stored, y: Stored, ratios: tuple[Ratio, ...], sign: int) -> tuple[int, int, int, int] | None:
    """Return the two multipliers, the bias and the shift for TFLite's a + sign·b."""
    values = [centred_values(each) for each in (a, b)]
    slopes = np.array([real(ratios[0]), sign * real(ratios[1])]) * real(ratios[2]) * 2**SUM_FRACTION
    reaches = np.array([abs(each).max() for each in values])
    shift = shift_for(abs(slopes) @ reaches)
    # TFLite's own roundings and the line's must each stay well within `_NEAR`.
    if real(ratios[2]) > _NEAR / 8 or (max(_NUDGES) + 1) * reaches.sum() > _NEAR / 2 * 2.0**shift:
        return None
    sums = np.add.outer(*((slope * each).astype(np.float32) for slope, each in zip(slopes, values, strict=True)))
    near = np.divmod(np.flatnonzero(abs(sums - np.rint(sums)) > 0.5 - _NEAR), 256)
    left, right = (scaled(each << SUM_FRACTION, r)[at] for each, r, at in zip(values, ratios, near, strict=False))
    points = np.stack([each[at] for each, at in zip(values, near, strict=True)], axis=1)
    found = fit(points, scaled(left + sign * right, ratios[2])[np.newaxis], slopes[np.newaxis], shift, y)
    if found is None or abs(found.biases[0] / 2**shift - 0.5) > _NEAR / 4:
        return None
    return int(found.multipliers[0, 0]), int(found.multipliers[0, 1]), int(found.biases[0]), shift


def for_ramp(x: Stored, y: Stored, steps: HostArray, below: HostArray, above: float) -> tuple[Lines, Lines, int] | None:
    """Return a line for each channel's negative inputs, one for all others, and their shift.

    `steps` has each channel's results for `centred_values`, and `below` and `above` are the real slopes.
    """
    values = centred_values(x)
    shift = shift_for(255 * max(abs(below).max(), abs(above)))
    is_below = values < 0
    negative = fit(values[is_below, np.newaxis], steps[:, is_below], below[:, np.newaxis], shift, y)
    others = fit(values[~is_below, np.newaxis], steps[:1, ~is_below], np.array([[above]]), shift, y)
    return (negative, others, shift) if negative and others else None
