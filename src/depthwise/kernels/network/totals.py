"""What pools and reductions share: how their terms are gathered, and what a total becomes."""

import math
from typing import NamedTuple

from depthwise.ir import Const, Expr, Int, Type, as_expr, cast, is_nan, maximum, select
from depthwise.kernels.common.long_sums import LongSum
from depthwise.kernels.common.requantization import nearest, rescale, rescale_long
from depthwise.kernels.network.base import Writer
from depthwise.kernels.network.storage import Result, Stored
from depthwise.problem.folding import Ratio


def greater(a: Expr, b: Expr) -> Expr:
    """The maximum, which is a NaN if either value is."""
    return select(is_nan(b), b, maximum(a, b)) if b.type.is_float else maximum(a, b)


class Total(NamedTuple):
    # "max", "sum" or "mean"; or "rounded", TFLite's mean of the stored integers.
    kind: str
    x: Stored
    result: Result
    # What TFLite scales an 8-bit sum by, the division of a mean included.
    ratio: Ratio | None = None

    def initial(self, lanes: int) -> Const:
        least = -math.inf if self.x.is_float else -256
        return Const(least if self.kind == "max" else 0, Type("float32" if self.x.is_float else "int32", lanes))

    def combine(self, total: Expr, term: Expr) -> Expr:
        return greater(total, term) if self.kind == "max" else total + term

    def is_long(self, terms: int) -> bool:
        """Whether so many may overflow int32. Then a `LongSum` of the `centred` terms is given to `finish_long`."""
        return self.kind != "max" and not self.x.is_float and terms * 256 >= 2**31

    def centred(self, term: Expr) -> Expr:
        return term if self.kind == "rounded" else term - self.x.zero

    def finish_long(self, k: Writer, total: LongSum, divisor: Int) -> Expr:
        divisor = k.let("divisor", cast(as_expr(divisor), "int32"))
        if self.kind == "rounded":
            # The estimate is at most one off, and what it leaves of the sum fits in 32 bits.
            estimate = k.let("estimate", nearest(k, total.as_float / cast(divisor, "float32")))
            sign = k.let("sign", select(total.high < 0, -1, 1))
            rest = k.let("rest", sign * (total.wrapped - estimate * divisor) + divisor // 2)
            return self.result.of_steps(k, estimate + sign * ((rest >> 31) + select(rest >= divisor, 1, 0)))
        if self.ratio:
            return self.result.of_steps(k, rescale_long(k, total, self.ratio) + self.result.stored.zero)
        real = total.as_float * self.x.scale
        return self.result.of_real(k, real / cast(divisor, "float32") if self.kind == "mean" else real)

    def finish(self, k: Writer, total: Expr, terms: Int, divisor: Int) -> Expr:
        """A mean's `divisor` may count padding, which `terms` does not."""
        if self.kind == "max":
            if not self.x.is_float and self.result == Result(self.x, bounds=self.result.bounds):
                return self.result.of_steps(k, total)
            return self.result.of_real(k, self.x.real(k, total))
        terms, divisor = (cast(as_expr(each), "int32") for each in (terms, divisor))
        if self.kind == "rounded":
            size = k.let("size", (maximum(total, -total) + divisor // 2) // divisor)
            return self.result.of_steps(k, select(total < 0, -size, size))
        if not self.x.is_float:
            total = k.let("centred", total - terms * self.x.zero)
            if self.ratio:
                return self.result.of_steps(k, rescale(k, total, self.ratio) + self.result.stored.zero)
            total = cast(total, "float32") * self.x.scale
        if self.kind == "mean":
            total = total / (float(divisor.value) if isinstance(divisor, Const) else cast(divisor, "float32"))
        return self.result.of_real(k, total)
