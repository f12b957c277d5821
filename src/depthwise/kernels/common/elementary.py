"""Emits elementary functions that are accurate to a few ulp in float32 and float64, on every back end alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from depthwise.ir import Builder, Const, Expr, Scalar, bitcast, fma, multiply_add

_LN2 = Fraction("0.693147180559945309417232121458176568075500134")


@dataclass(frozen=True)
class Precision:
    integer: Scalar
    mantissa_bits: int
    exponent_bias: int
    # Exponentials are carried 2^headroom too large, so that they stay normal until the last product.
    headroom: int
    # From here on, a·e^-a rounds to zero.
    decay_limit: float
    exp_terms: int
    log_terms: int
    # The same limit for a·Φ(-a), and a Chebyshev fit (highest power first) of (a + 1)·Φ(-a)·e^(a²/2)
    # in t = (a - 4)/(a + 4) up to that limit.
    normal_limit: float
    normal_tail: tuple[float, ...]


# fmt: off
_SINGLE = Precision("int32", 23, 127, 64, 112.0, 7, 7, 14.5, (
    9.590229429764628e-05, 0.0007364360870323973, -0.00040709374327672264, -0.005058413456708443,
    0.017962708716176282, -0.03218358497996836, 0.028598096650082946, 0.013998551420747147,
    -0.09670341630692485, 0.4720532189807815,
))
_DOUBLE = Precision("int64", 52, 1023, 128, 760.0, 13, 16, 39.0, (
    4.103899771783496e-09, 1.2171219383199082e-08, -1.7843887219705214e-08, -1.025959492582906e-07,
    9.236356653982009e-10, 5.447015691037186e-07, 4.0399817334585976e-07, -2.608970322687991e-06,
    -3.4317287335812586e-06, 1.36255052994367e-05, 2.124987440547043e-05, -8.785288059064534e-05,
    -9.44302210508421e-05, 0.0006948970627871803, -0.00028562310086962774, -0.0050023785877258715,
    0.017936097479739982, -0.03219783742821711, 0.028600364053554508, 0.013999634724427307,
    -0.09670347732652591, 0.47205320650984467,
))
# fmt: on


def precision(like: Expr) -> Precision:
    return _DOUBLE if like.type.scalar == "float64" else _SINGLE


def split(number: Fraction, like: Expr) -> tuple[float, float]:
    """Split a constant into the nearest float of a value's type and the remainder."""
    high = float(np.dtype(like.type.scalar).type(float(number)))
    return high, float(number - Fraction(high))


def polynomial(k: Builder, x: Expr, highest_first: Sequence[float]) -> Expr:
    total: Expr = Const(highest_first[0], x.type)
    for coefficient in highest_first[1:]:
        total = k.let("horner", multiply_add(total, x, coefficient))
    return total


class Decay:
    """Computes e^-(a + low), for 0 <= a <= the type's `decay_limit`. `low` is what rounding took from a."""

    def __init__(self, k: Builder, a: Expr, low: Expr | None = None) -> None:
        facts = precision(a)
        # Adding this rounds to an integer, and leaves it in the low bits of the sum.
        rounder = 1.5 * 2.0**facts.mantissa_bits
        shifted = k.let("shifted", multiply_add(a, -1 / math.log(2), rounder))
        power = k.let("power", shifted - rounder)
        ln2, ln2_low = split(_LN2, a)
        rest = multiply_add(power, -ln2_low, fma(power, -ln2, -a))
        rest = k.let("rest", rest if low is None else rest - low)
        series = polynomial(k, rest, [1 / math.factorial(n) for n in range(facts.exp_terms, 1, -1)])
        self._growth = k.let("growth", multiply_add(series, rest * rest, rest))
        exponent = bitcast(shifted, facts.integer) + (facts.exponent_bias + facts.headroom)
        self._scale = k.let("scale", bitcast(exponent << facts.mantissa_bits, a.type.scalar))
        self._raised = k.let("raised", multiply_add(self._growth, self._scale, self._scale))
        self._lower = 2.0**-facts.headroom

    def value(self) -> Expr:
        return self._raised * self._lower

    def times(self, factor: Expr) -> Expr:
        """Multiply by a factor, accurately even where the exponential alone would be subnormal."""
        return self._raised * factor * self._lower

    def minus_one(self) -> Expr:
        scale = self._scale * self._lower
        return multiply_add(self._growth, scale, scale - 1.0)


def log_one_plus(k: Builder, x: Expr) -> Expr:
    """Compute log(1 + x) for 0 <= x <= 1, as 2·atanh(u/2) with u = x/(1 + x/2)."""
    u = k.let("ratio", x / multiply_add(x, 0.5, 1.0))
    square = k.let("ratio_squared", u * u)
    terms = [1 / ((2 * n + 1) * 4**n) for n in range(precision(x).log_terms, 0, -1)]
    return multiply_add(u * square, polynomial(k, square, terms), u)


def times_normal_tail(k: Builder, a: Expr, factor: Expr | float) -> Expr:
    """Compute factor·Φ(-a), for 0 <= a <= the type's `normal_limit`."""
    fit = polynomial(k, k.let("mapped", (a - 4.0) / (a + 4.0)), precision(a).normal_tail)
    half = k.let("halved", a * 0.5)
    exponent = k.let("exponent", a * half)
    return Decay(k, exponent, fma(a, half, -exponent)).times(fit * (factor / (a + 1.0)))
