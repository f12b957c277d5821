"""What pools and reductions share: how their terms are gathered, and what a total becomes."""

import math
from typing import NamedTuple

from depthwise.ir import Const, Expr, Int, Type, as_expr, cast, is_nan, maximum, select
from depthwise.kernels.common.requantization import rescale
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
