"""Max and average pooling of NHWC images."""

from dataclasses import dataclass
from typing import Self

from depthwise.ir import Int, Kernel, maximum
from depthwise.kernels.common.long_sums import LongSum, carry
from depthwise.kernels.common.windows import taps_inside
from depthwise.kernels.network.base import Mapped, Opener, Writer, dense_steps, offset_of, open_axis
from depthwise.kernels.network.totals import Total
from depthwise.problem.layer import Axis

_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class Pool(Mapped):
    """A kernel of (x, y), whose shape is that of one image of y."""

    walks: tuple[Axis, Axis]
    total: Total
    # The same walks over the image with its padding, if a mean counts that.
    counted: tuple[Axis, Axis] | None = None

    name = "pool"

    @property
    def loop_turns(self) -> int:
        return self.walks[0].taps * self.walks[1].taps

    def cycles(self, count: int) -> float:
        return super().cycles(count) * self.loop_turns / 2

    def opened(self, argument: Opener) -> Self:
        walks, counted = (
            each and tuple(open_axis(axis, argument) for axis in each) for each in (self.walks, self.counted)
        )
        return self.with_open_shape(argument, has_channels=True, walks=walks, counted=counted)

    def build(self) -> Kernel:
        k, (rows, cols), total = Writer(self), self.walks, self.total
        x, y = k.pointer("x", total.x.dtype), k.pointer("y", total.result.stored.dtype, writable=True)
        steps = dense_steps((rows.nominal_size, cols.nominal_size, self.shape[-1]))
        for place, lanes in self.each_vector(k):
            image, oy, ox, channel = place
            (top, bottom), (left, right) = bounds = self.taps(k, self.walks, oy, ox)
            corner = (image, oy * rows.stride - rows.pad, ox * cols.stride - cols.pad, channel)
            window, gathered = k.offset("window", x, offset_of(corner, steps)), k.variable("acc", total.initial(lanes))
            high = k.variable("acc_high", total.initial(lanes)) if total.is_long(self.loop_turns) else None

            def add(ky: Int, kx: Int) -> None:
                index = ky * (rows.dilation * steps[1]) + kx * (cols.dilation * steps[2])
                term = total.x.widened(k, k.load("term", window, index, lanes))  # noqa: B023
                k.assign(gathered, total.combine(gathered, total.centred(term) if high else term))  # noqa: B023

            if bounds == [(0, rows.taps), (0, cols.taps)] and rows.taps * cols.taps <= _UNROLLED_TAPS:
                for tap in range(rows.taps * cols.taps):
                    add(*divmod(tap, cols.taps))
            else:
                with k.loop("ky", top, bottom) as ky, k.loop("kx", left, right) as kx:
                    add(ky, kx)
                    if high:
                        carry(k, high, gathered)
            terms = _area(bounds)
            divisor = _area(self.taps(k, self.counted, oy, ox)) if self.counted else terms
            if high:
                result = total.finish_long(k, LongSum(high, gathered), maximum(divisor, 1))
            else:
                result = total.finish(k, gathered, terms, maximum(divisor, 1))
            k.store(y, offset_of(place, dense_steps(self.shape)), result)
        return k.kernel

    @staticmethod
    def taps(k: Writer, walks: tuple[Axis, Axis], oy: Int, ox: Int) -> list[tuple[Int, Int]]:
        return [
            taps_inside(
                k, name, walk if isinstance(walk.size, int) else walk.with_runtime_size(), walk.nominal_size, output
            )
            for name, walk, output in zip(("ky", "kx"), walks, (oy, ox), strict=True)
        ]


def _area(bounds: list[tuple[Int, Int]]) -> Int:
    (top, bottom), (left, right) = bounds
    return maximum(bottom - top, 0) * maximum(right - left, 0)
