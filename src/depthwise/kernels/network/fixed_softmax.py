"""The 8-bit softmax and its logarithm in fixed point, with every rounding that TFLite's reference kernels make.

A number in the format Qn is an int32 with n bits above the point, so its unit is 2^(31 − n).
"""

import math
import operator
from dataclasses import dataclass

from depthwise.ir import (
    Const,
    Expr,
    Kernel,
    Pointer,
    Type,
    as_expr,
    lane,
    minimum,
    multiply_high,
    pack,
    select,
)
from depthwise.kernels.network.base import Writer
from depthwise.kernels.network.lines import Line, Lines
from depthwise.kernels.network.storage import Result

# The table has two rows, each indexed by how many steps a value lies below the greatest of its line.
ROW = 256
SUM_BITS = 12  # the exponentials are summed in Q12
# A longer line's sum may overflow.
LONGEST_EXACT_SUM = 2**SUM_BITS - 1
# From a sum of 512 on, every share rounds to 0.
_LARGEST_SUM = 2**29
_INT32_MAX = 2**31 - 1


def fixed(number: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(number, 31 - integer_bits))


def _times(k: Writer, a: Expr, b: Expr | int) -> Expr:
    """The rounded product of a Qm and a Qn number, in Q(m + n)."""
    a, b = k.let("factor", a), k.let("factor", b) if isinstance(b, Expr) else as_expr(b, a.type)
    carry = ((((a * b) >> 30) & 3) + 1) >> 1
    return k.let("product", (multiply_high(a, b) << 1) + carry)


def _doubled(k: Writer, positive: Expr) -> Expr:
    return k.let("doubled", select(positive < 2**30, positive << 1, _INT32_MAX))


def _reciprocal(k: Writer, x: Expr) -> Expr:
    """1 / (1 + x) for x from 0 to 1, in Q0, by three of Newton's steps."""
    half = k.let("half_divisor", (x >> 1) + fixed(0.5))
    guess = k.let("guess", _times(k, half, fixed(-32 / 17, 2)) + fixed(48 / 17, 2))
    for _ in range(3):
        guess = k.let("guess", guess + (_times(k, guess, fixed(1, 2) - _times(k, half, guess)) << 2))
    return _doubled(k, guess)


def _normalised(k: Writer, total: Expr) -> tuple[Expr, Expr]:
    """A Q12 number of at least 1, as m · 2^power with m in Q1, from 1 up to 2."""
    power: Expr = Const(SUM_BITS - 1, total.type)
    for bits in (8, 4, 2, 1):
        shift = k.let("shift", select(total < 1 << 31 - bits, as_expr(bits, total.type), 0))
        total, power = k.let("mantissa", total << shift), k.let("power", power - shift)
    return total, power


def _logarithm(k: Writer, total: Expr, mantissa: Expr, power: Expr) -> Expr:
    """In Q5, by a rational function of the mantissa's distance from the middle of its half octave."""
    root, middle = 2**0.25, fixed(0.5**0.25)
    lowered = _times(k, mantissa, fixed(math.sqrt(0.5)))
    is_upper = k.let("is_upper", _times(k, total, fixed(math.sqrt(0.5))) >> power >= fixed(1, SUM_BITS))
    reduced = k.let("reduced", select(is_upper, mantissa, _doubled(k, lowered)))
    octaves = (power << 25) + select(is_upper, as_expr(fixed(0.75, 6), power.type), fixed(0.25, 6))
    mean, distance = (reduced >> 1) + (middle + 1) // 2, k.let("distance", (reduced - middle) << 1)
    square = _times(k, distance, distance)
    above = _times(k, distance, reduced) + _times(k, _times(k, distance, square), fixed(11 / 240 * root))
    series = distance + _times(k, square, fixed(root / 20)) + fixed(2 / root - root)
    below = k.let("divisor", _times(k, mean, series) + _times(k, distance, fixed(root / 4)))
    above = k.let("dividend", above)
    in_q6 = (above + (above >> 31) + 32) >> 6  # ties go away from zero
    return k.let("logarithm", (_times(k, octaves, fixed(math.log(2))) + _times(k, in_q6, _reciprocal(k, below))) << 1)


@dataclass(frozen=True)
class FixedSoftmax(Lines):
    """A kernel of (x, table, y).

    The table's first row has the exponentials in Q12. Its second has them in Q0 or, for the logarithm, their
    exponents' magnitudes in Q5.
    """

    is_logarithm: bool
    result: Result

    name = "fixed_softmax"

    def cycles(self, count: int) -> float:
        return 10 * super().cycles(count)

    def build(self) -> Kernel:
        k = Writer(self)
        x, table = k.pointer("x", self.x.dtype), k.pointer("table", "int32")
        y = k.pointer("y", self.result.stored.dtype, writable=True)
        for line in self.each_line(k, x):
            self.normalise(k, line, table, y)
        return k.kernel

    def normalise(self, k: Writer, line: Line, table: Pointer, y: Pointer) -> None:
        top = self.greatest(line)

        def look_up(value: Expr, row: int) -> Expr:
            gaps = k.let("gap", top - value)
            entries = [k.load("entry", table, lane(gaps, each) + row * ROW) for each in range(gaps.type.lanes)]
            return k.let("found", pack(entries))

        add = operator.add if self.length <= LONGEST_EXACT_SUM else lambda a, b: minimum(a + b, _LARGEST_SUM)
        total = line.fold(Const(0, Type("int32")), lambda value, _: look_up(value, 0), add)
        mantissa, power = _normalised(k, total)
        if self.is_logarithm:
            scaling = _logarithm(k, total, mantissa, power)
        else:
            scaling = _reciprocal(k, k.let("fraction", (mantissa - fixed(1, 1)) << 1))
        for place, lanes in line.places():
            entry = look_up(line.load(place, lanes), 1)
            if self.is_logarithm:  # in sixteenths
                steps = -((entry + scaling + 2**21) >> 22)
            else:  # in 256ths
                steps = ((_times(k, entry, scaling) >> minimum(power + 22, 31)) + 1) >> 1
            result = self.result.of_steps(k, steps + self.result.stored.zero)
            k.store(y, line.index(place), result, line.threads.is_active if line.threads else True)
