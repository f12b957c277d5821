"""Sums that may not fit in int32. They are kept in two words, since OpenGL ES has no 64-bit integers."""

from typing import NamedTuple

from depthwise.ir import Builder, Expr, Name, cast
from depthwise.problem.folding import LOW_BITS

_LOW_MASK = (1 << LOW_BITS) - 1


class LongSum(NamedTuple):
    """The integer high · 2^16 + low, where low is from 0 to 2^16 − 1."""

    high: Expr
    low: Expr

    @staticmethod
    def above(k: Builder, base: Expr, total: Expr) -> "LongSum":
        """The sum of base · 2^16 and a total whose 32 bits are read as unsigned."""
        total = k.let("unsigned_total", total)
        return LongSum(k.let("high", ((total >> LOW_BITS) & _LOW_MASK) + base), k.let("low", total & _LOW_MASK))

    @property
    def wrapped(self) -> Expr:
        """What an int32 sum would have wrapped round to."""
        return (self.high << LOW_BITS) + self.low

    @property
    def wraps(self) -> Expr:
        """How many times 2^32 must be added to `wrapped`."""
        return (self.high + (1 << 31 - LOW_BITS)) >> 32 - LOW_BITS

    @property
    def as_float(self) -> Expr:
        """The product is exact, so that devices agree whether or not they fuse it with the addition."""
        return cast(self.high, "float32") * float(1 << LOW_BITS) + cast(self.low, "float32")


def carry(k: Builder, high: Name, low: Name) -> None:
    """Move the upper bits of `low` into `high`, which makes them a `LongSum` and leaves room for more terms."""
    k.assign(high, high + (low >> LOW_BITS))
    k.assign(low, low & _LOW_MASK)
