"""Products of two computed matrices, which these networks have few and small. Constant ones are dense layers."""

from dataclasses import dataclass

from depthwise.ir import Const, Kernel, Type, broadcast, multiply_add
from depthwise.kernels.common.requantization import rescale
from depthwise.kernels.network.base import Mapped, Writer, dense_steps, offset_of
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

    def cycles(self, count: int) -> float:
        return super().cycles(count) * self.depth / 3

    def build(self) -> Kernel:
        k = Writer(self)
        a, b = (k.pointer(name, each.dtype) for name, each in zip("ab", self.inputs, strict=True))
        y = k.pointer("y", self.result.stored.dtype, writable=True)
        for place, lanes in self.each_vector(k):
            row, column = (
                k.offset("line", p, offset_of(place, steps)) for p, steps in zip((a, b), self.strides, strict=True)
            )
            total = k.variable("acc", Const(0, Type("int32" if self.ratio else "float32", lanes)))
            with k.loop("term", 0, self.depth) as term:
                factors = []
                loaded = k.load("left", row, term), k.load("right", column, term * self.shape[-1], lanes)
                for stored, value in zip(self.inputs, loaded, strict=True):
                    value = stored.widened(k, value)
                    factors.append(broadcast(value - stored.zero if self.ratio else stored.real(k, value), lanes))
                k.assign(total, multiply_add(factors[0], factors[1], total))
            if self.ratio:
                result = self.result.of_steps(k, rescale(k, total, self.ratio) + self.result.stored.zero)
            else:
                result = self.result.of_real(k, total)
            k.store(y, offset_of(place, dense_steps(self.shape)), result)
        return k.kernel
