"""Products of two computed matrices, which these networks have few and small. Constant ones are dense layers."""

from dataclasses import dataclass
from typing import Self

from depthwise.ir import Const, Expr, Kernel, Type, broadcast, multiply_add
from depthwise.kernels.common.long_sums import LongSum, carry
from depthwise.kernels.common.requantization import rescale, rescale_long
from depthwise.kernels.network.base import Mapped, Opener, Writer, dense_steps, offset_of, open_strides
from depthwise.kernels.network.storage import Result, Stored
from depthwise.problem.folding import Ratio


@dataclass(frozen=True)
class Matmul(Mapped):
    """A kernel of (a, b, y), whose shape ends with y's rows and columns."""

    depth: int
    inputs: tuple[Stored, Stored]
    strides: tuple[tuple[int, ...], tuple[int, ...]]  # of a and b, along each of y's axes
    result: Result
    ratio: Ratio | None  # with this, it is computed in integers, as TFLite does

    name = "matmul"

    @property
    def loop_turns(self) -> int:
        return self.depth

    @property
    def cpu_lanes(self) -> int:
        """Enough separate sums to hide the latency of an addition."""
        return 4 * super().cpu_lanes if self.inputs[1].is_float else super().cpu_lanes

    @property
    def is_long(self) -> bool:
        """Whether its 8-bit sums are too long for int32. Sums in float32 would drift."""
        is_integer = not any(each.is_float for each in self.inputs)
        return is_integer and isinstance(self.depth, int) and self.depth * 255**2 >= 2**31

    def cycles(self, count: int) -> float:
        return super().cycles(count) * self.depth / 3

    def opened(self, argument: Opener) -> Self:
        depth = self.depth if self.is_long else argument(self.depth)
        return self.with_open_shape(
            argument, depth=depth, strides=tuple(open_strides(s, argument) for s in self.strides)
        )

    def build(self) -> Kernel:
        k = Writer(self)
        a, b = (k.pointer(name, each.dtype) for name, each in zip("ab", self.inputs, strict=True))
        y = k.pointer("y", self.result.stored.dtype, writable=True)
        in_integers = self.ratio is not None or self.is_long
        for place, lanes in self.each_vector(k):
            row, column = (
                k.offset("line", p, offset_of(place, steps)) for p, steps in zip((a, b), self.strides, strict=True)
            )
            total = k.variable("acc", Const(0, Type("int32" if in_integers else "float32", lanes)))
            high = k.variable("acc_high", Const(0, total.type)) if self.is_long else None
            with k.loop("term", 0, self.depth) as term:
                factors = []
                loaded = k.load("left", row, term), k.load("right", column, term * self.shape[-1], lanes)
                for stored, value in zip(self.inputs, loaded, strict=True):
                    value = stored.widened(k, value)
                    factors.append(broadcast(value - stored.zero if in_integers else stored.real(k, value), lanes))
                k.assign(total, multiply_add(factors[0], factors[1], total))
                if high:
                    carry(k, high, total)
            if high:
                result = self.finish_long(k, LongSum(high, total))
            elif self.ratio:
                result = self.result.of_steps(k, rescale(k, total, self.ratio) + self.result.stored.zero)
            else:
                result = self.result.of_real(k, total)
            k.store(y, offset_of(place, dense_steps(self.shape)), result)
        return k.kernel

    def finish_long(self, k: Writer, total: LongSum) -> Expr:
        if self.ratio:
            return self.result.of_steps(k, rescale_long(k, total, self.ratio) + self.result.stored.zero)
        return self.result.of_real(k, total.as_float * self.inputs[0].scale * self.inputs[1].scale)
