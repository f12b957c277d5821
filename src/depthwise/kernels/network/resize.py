"""Bilinear and nearest resizing of NHWC images. A table, made at load, says which inputs each output reads."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from depthwise.ir import Expr, Kernel, Pointer, bitcast, cast, multiply_add, select
from depthwise.kernels.common.requantization import nearest
from depthwise.kernels.network.base import Mapped, Opener, Writer, dense_steps, offset_of
from depthwise.kernels.network.storage import Result, Stored

# For each output row and then each column: the offsets of two inputs, and the second's weight.
ENTRY = 3
# The last two are bilinear too, and round as TFLite's reference kernels do for int8 and for uint8.
Method: TypeAlias = Literal["nearest", "linear", "fixed_point", "four_products"]
# Weights are float32, but in fixed point they are integers with this many bits below the point.
WEIGHT_BITS = 10


@dataclass(frozen=True)
class Resize(Mapped):
    """A kernel of (x, table, y), whose shape is that of one image of y."""

    image: int  # the elements in one of x
    method: Method
    x: Stored
    result: Result

    name = "resize"
    may_overlap = True

    def cycles(self, count: int) -> float:
        return super().cycles(count) * (1 if self.method == "nearest" else 3)

    def opened(self, argument: Opener) -> Self:
        return self.with_open_shape(argument, has_channels=True, image=argument(self.image))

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
        sides = range(1 if self.method == "nearest" else 2)
        above, beside = ([k.load("offset", each, side) for side in sides] for each in (rows, cols))
        pixels = [[k.load("pixel", x, row + column, lanes) for column in beside] for row in above]
        if self.method == "nearest" and self.result == Result(self.x):
            return pixels[0][0]
        pixels = [[self.x.widened(k, each) for each in row] for row in pixels]
        if self.method == "nearest":
            return self.result.of_real(k, self.x.real(k, pixels[0][0]))
        down, across = (k.load("weight_bits", each, 2) for each in (rows, cols))
        if self.method == "fixed_point":
            return self.result.of_steps(k, _in_fixed_point(k, pixels, down, across))
        pixels = [[k.let("pixel", cast(each, "float32")) for each in row] for row in pixels]
        down, across = (k.let("weight", bitcast(each, "float32")) for each in (down, across))
        if self.method == "four_products":
            return self.result.of_steps(k, _by_four_products(k, pixels, down, across))

        def between(ends: list[Expr], weight: Expr) -> Expr:
            return k.let("blend", multiply_add(k.let("rise", ends[1] - ends[0]), weight, ends[0]))

        value = between([between(row, across) for row in pixels], down)
        return self.result.of_real(k, value if self.x.is_float else (value - float(self.x.zero)) * self.x.scale)


def _in_fixed_point(k: Writer, pixels: list[list[Expr]], down: Expr, across: Expr) -> Expr:
    """The blend is exact, and its ties go away from zero."""

    def between(ends: list[Expr], weight: Expr) -> Expr:
        return k.let("blend", (ends[0] << WEIGHT_BITS) + (ends[1] - ends[0]) * weight)

    total = between([between(row, across) for row in pixels], down)
    return (total + (total >> 31) + (1 << 2 * WEIGHT_BITS - 1)) >> 2 * WEIGHT_BITS


def _by_four_products(k: Writer, pixels: list[list[Expr]], down: Expr, across: Expr) -> Expr:
    """Each float32 product and sum is rounded by itself and in this order, which decides results near a tie."""
    heights, widths = ([k.let("rest", 1.0 - weight), weight] for weight in (down, across))
    total, *others = (
        k.let("term", k.let("weighted", pixels[row][column] * heights[row]) * widths[column])
        for column in range(2)
        for row in range(2)
    )
    for term in others:
        total = k.let("total", total + term)
    total = k.let("raised", total + 0.5)
    whole = k.let("whole", nearest(k, total))
    return select(total < cast(whole, "float32"), whole - 1, whole)
