"""Bilinear and nearest resizing of NHWC images. A table, made at load, says which inputs each output reads."""

from dataclasses import dataclass

from depthwise.ir import Expr, Int, Kernel, Pointer, bitcast, cast, multiply_add
from depthwise.kernels.network.base import Mapped, Writer, dense_steps, offset_of
from depthwise.kernels.network.storage import Result, Stored

# For each output row and then each column: the offsets of two inputs, and the second's float32 weight.
ENTRY = 3


@dataclass(frozen=True)
class Resize(Mapped):
    """A kernel of (x, table, y), whose shape is that of one image of y."""

    image: int  # the elements in one of x
    is_linear: bool
    x: Stored
    result: Result

    name = "resize"

    def cycles(self, count: int) -> float:
        return super().cycles(count) * (3 if self.is_linear else 1)

    def build(self) -> Kernel:
        k = Writer(self)
        x, table = k.pointer("x", self.x.dtype), k.pointer("table", "int32")
        y = k.pointer("y", self.result.stored.dtype, writable=True)
        for place, lanes in self.each_vector(k):
            image, oy, ox, channel = place
            rows, cols = (k.offset("entry", table, ENTRY * each) for each in (oy, ox + self.shape[0]))
            source = k.offset("x_channel", x, image * self.image + channel)
            k.store(y, offset_of(place, dense_steps(self.shape)), self.sample(k, source, rows, cols, lanes))
        return k.kernel

    def sample(self, k: Writer, x: Pointer, rows: Pointer, cols: Pointer, lanes: int) -> Expr:
        sides = range(1 + self.is_linear)
        above, beside = ([k.load("offset", each, side) for side in sides] for each in (rows, cols))
        if not self.is_linear:
            value = k.load("pixel", x, above[0] + beside[0], lanes)
            is_copy = self.result == Result(self.x)
            return value if is_copy else self.result.of_real(k, self.x.real(k, self.x.widened(k, value)))

        def between(ends: list[Expr], entry: Pointer) -> Expr:
            weight = k.let("weight", bitcast(k.load("weight_bits", entry, 2), "float32"))
            return k.let("blend", multiply_add(k.let("rise", ends[1] - ends[0]), weight, ends[0]))

        def pixel(index: Int) -> Expr:
            return k.let("pixel", cast(self.x.widened(k, k.load("pixel", x, index, lanes)), "float32"))

        value = between([between([pixel(row + column) for column in beside], cols) for row in above], rows)
        return self.result.of_real(k, value if self.x.is_float else (value - float(self.x.zero)) * self.x.scale)
