"""Lowers softmax: in floats, or in fixed point where TFLite has a kernel for the same types and scales."""

import math

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import HostArray
from depthwise.graph.form import Node
from depthwise.graph.lowering.tasks import Context, Task, result
from depthwise.graph.tables import halved
from depthwise.graph.values import Value
from depthwise.kernels.network.fixed_softmax import LONGEST_EXACT_SUM, ROW, SUM_BITS, FixedSoftmax, fixed
from depthwise.kernels.network.lines import Softmax
from depthwise.kernels.network.storage import Stored
from depthwise.target import Target

_EXPONENT_BITS = 5  # exponents are in Q5
# TFLite lets an output's scale differ from its kernel's by this share.
_SCALE_TOLERANCE = 1e-3


def task(node: Node, context: Context, x: Value, count: int, lines: tuple[Target, int, int, int, Stored]) -> Task:
    """`lines` has the fields that all kernels along lines share."""
    y, ending, (_, length, _, _, source) = node.output, result(node, context.rounding), lines
    step = source.scale * node["beta"] * fixed(1, _EXPONENT_BITS)
    if context.rounding == "tflite" and x.quantization and step > 1 and _suits_fixed_point(node, ending.stored, length):
        return Task(
            FixedSoftmax(*lines, node["log"], ending), count, {"x": x, "table": _table(step, node["log"]), "y": y}
        )
    return Task(Softmax(*lines, node["beta"], node["log"], ending), count, {"x": x, "y": y})


def _suits_fixed_point(node: Node, y: Stored, length: int) -> bool:
    if y.is_float or (node["log"] and length > LONGEST_EXACT_SUM):
        return False
    least, greatest = dtypes.limits(y.dtype)
    scale, zero = (1 / 16, greatest) if node["log"] else (1 / 256, least)
    return y.zero == zero and math.isclose(y.scale, scale, rel_tol=_SCALE_TOLERANCE)


def _times(a: HostArray, b: HostArray | int) -> HostArray:
    return np.asarray(np.right_shift(a * b + 2**30, 31))


def _table(step: float, is_logarithm: bool) -> HostArray:
    """`step` is what one step of the input adds to an exponent, in Q5."""
    fraction, shift = math.frexp(min(step, 2**31 - 1))
    multiplier = int(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, shift = multiplier // 2, shift + 1
    gaps = np.arange(ROW, dtype=np.int64)
    # Values further below the greatest than this count for nothing.
    counts = gaps <= fixed(2**_EXPONENT_BITS - 1, _EXPONENT_BITS) >> shift
    exponents = _times(-gaps * counts << shift, multiplier)
    powers = _exp(exponents) * counts
    saturating = fixed(16, _EXPONENT_BITS)
    magnitudes = np.where(counts, np.minimum(-exponents, saturating), saturating)
    return np.concatenate([halved(powers, SUM_BITS), magnitudes if is_logarithm else powers]).astype(np.int32)


def _exp(exponents: HostArray) -> HostArray:
    """From Q5 to Q0: Taylor's series about −1/8 for the last quarter, and a factor for each bit of the rest."""
    quarter = fixed(0.25, _EXPONENT_BITS)
    part = exponents % quarter - quarter
    x = (part << _EXPONENT_BITS) + fixed(1 / 8)
    square = _times(x, x)
    higher = _times(halved(_times(square, square), 2) + _times(square, x), fixed(1 / 3))
    centre = fixed(math.exp(-1 / 8))
    powers = centre + _times(x + halved(higher + square, 1), centre)
    for bit in range(_EXPONENT_BITS + 2):
        powers = np.where((part - exponents) & quarter << bit, _times(powers, fixed(math.exp(-(2**bit) / 4))), powers)
    return np.where(exponents, powers, 2**31 - 1)
