"""Copies a window of a tensor to scratch memory as [vector][row][column][lane], converted and padded with zeros.

The lanes are adjacent filters, so NCHW is transposed on the way, and a multiplier repeats each channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from depthwise.ir import Builder, Const, Expr, Int, Pointer, Type, maximum, minimum, mix, pack, resize, shuffle, within
from depthwise.kernels.common.accessors import Coord, Input
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.cpu.tiles import CACHE_LINE

# How many pixels ahead NHWC is fetched, when only a part of each is read.
_PREFETCH_DISTANCE = 8
# An image, a row and a column.
_Pixel: TypeAlias = tuple[Int, Int, Int]


@dataclass(frozen=True)
class Window:
    height: int
    width: int
    lanes: int

    @property
    def size(self) -> int:
        """Count the elements of one vector's window.

        Its pixels are made odd, so that vectors fall in different cache sets.
        """
        return (self.height * self.width | 1) * self.lanes


def lanes_violation(lanes: int, filters: int) -> str | None:
    if lanes not in (1, 2, 4, 8, 16) or lanes > filters:
        return "lanes must be a power of two up to 16, and at most the output channels"
    return None


def first_filter(vector: Int, lanes: int, filters: int) -> Int:
    """Return a vector's first filter. The last vector overlaps the one before, rather than being narrower."""
    return vector * lanes if filters % lanes == 0 else minimum(vector * lanes, filters - lanes)


def concatenated(parts: Sequence[Expr]) -> Expr:
    """Join vectors of one type end to end. Their number must be a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenated(parts[: len(parts) // 2]), concatenated(parts[len(parts) // 2 :])
    return mix(low, high, range(2 * low.type.lanes))


def transposed(k: Builder, vectors: Sequence[Expr]) -> list[Expr]:
    """Return the columns of a square matrix, by swapping ever smaller blocks across its diagonal."""
    rows, lanes = list(vectors), len(vectors)
    for distance in (lanes >> step for step in range(1, lanes.bit_length())):
        low = [lanes + lane - distance if lane & distance else lane for lane in range(lanes)]
        high = [each + distance for each in low]
        for row in (row for row in range(lanes) if not row & distance):
            pair = rows[row], rows[row + distance]
            rows[row], rows[row + distance] = (k.let("swapped", mix(*pair, pattern)) for pattern in (low, high))
    return rows


class Packer:
    def __init__(self, k: LayerBuilder, name: str, tensor: Input, window: Window, block: int, slots: int = 1) -> None:
        self.k, self.tensor, self.window, self.block = k, tensor, window, block
        # A volume's packed slices each take one slot.
        self.buffer = k.allocate(name, k.accumulator, slots * block * window.size, "scratch")
        self.repeats = k.problem.filters // tensor.channels

    def pack(self, image: Int, vectors: tuple[Int, Int], top: Int, left: Int, slice: Int, slot: Int = 0) -> None:
        """Fill the windows of a range of vectors, from a corner that may lie outside the image."""
        k, tensor, window = self.k, self.tensor, self.window
        first = k.let("first_inside", minimum(maximum(-left, 0), window.width))
        stop = k.let("stop_inside", maximum(minimum(tensor.width - left, window.width), first))
        is_nhwc, first_row = k.problem.layout == "NHWC", tensor.row_at(slice, top)
        self.windows = k.advanced("packed_slice", self.buffer, slot * (self.block * window.size))
        with k.loop("vector", *vectors) as vector, k.loop("row", 0, window.height) as row:
            to = k.offset(
                "packed_row", self.windows, (vector - vectors[0]) * window.size + row * window.width * window.lanes
            )
            with k.when(is_inside := within(top + row, tensor.height)):
                self.clear(to, 0, first)
                self.clear(to, stop, window.width)
                if not is_nhwc:
                    self.transpose(to, (image, first_row + row, left), vector, first, stop)
            with k.unless(is_inside):
                self.clear(to, 0, window.width)
        if is_nhwc:
            with (
                k.loop("row", maximum(-top, 0), minimum(tensor.height - top, window.height)) as row,
                k.loop("column", first, stop) as column,
            ):
                self.copy(
                    (row * window.width + column) * window.lanes, (image, first_row + row, left + column), vectors
                )

    def clear(self, row: Pointer, first: Int, stop: Int) -> None:
        k, lanes = self.k, self.window.lanes
        with k.loop("cleared", first, stop) as column:
            k.store(row, column * lanes, Const(0.0, Type(k.accumulator, lanes)))

    def copy(self, index: Int, place: _Pixel, vectors: tuple[Int, Int]) -> None:
        """Pack one NHWC pixel at this index of each vector's window."""
        k, lanes, repeats, problem = self.k, self.window.lanes, self.repeats, self.k.problem
        tensor, (image, row, column) = self.tensor, place
        pixel = k.offset("pixel", tensor.pointer, tensor.element(image, 0, row, column))
        to = k.offset("packed_pixel", self.windows, index)
        for slot in range(self.block):
            # A last block that is short repeats its last vector.
            is_whole = -(-problem.filters // lanes) % self.block == 0
            vector = vectors[0] + slot if is_whole else minimum(vectors[0] + slot, vectors[1] - 1)
            first = k.let("first_filter", first_filter(vector, lanes, problem.filters))
            if slot * lanes // repeats * problem.itemsize % CACHE_LINE == 0:
                k.prefetch(pixel, first // repeats + _PREFETCH_DISTANCE * self.tensor.pitch)
            k.store(to, slot * self.window.size, self.vector_of(pixel, place, first))

    def vector_of(self, pixel: Pointer, place: _Pixel, first: Int) -> Expr:
        """Return an NHWC pixel's values for the vector that begins with this filter."""
        k, tensor, lanes, repeats, (image, row, column) = self.k, self.tensor, self.window.lanes, self.repeats, place
        if lanes % repeats == 0:
            at = Coord(image, tensor.for_channels(first // repeats, lanes // repeats), row, column)
            loaded = tensor.value("widened", k.load("loaded", pixel, first // repeats, lanes // repeats), at)
            return shuffle(loaded, [lane // repeats for lane in range(lanes)])
        sources = [(first + lane) // repeats for lane in range(lanes)]
        at = Coord(image, tensor.for_channels(0, sources), row, column)
        return tensor.value("widened", pack([k.load("loaded", pixel, each) for each in sources]), at)

    def pack_row(self, to: Pointer, place: _Pixel, vectors: tuple[Int, Int], width: int, pitch: int) -> None:
        """Pack one row from a column that may lie outside the image, with a pixel's vectors side by side.

        Pixels lie `pitch` vectors apart, which in NCHW must be 1.
        """
        k, tensor, lanes, (image, row, left) = self.k, self.tensor, self.window.lanes, place
        first = k.let("first_inside", minimum(maximum(-left, 0), width))
        stop = k.let("stop_inside", maximum(minimum(tensor.width - left, width), first))
        with k.when(is_inside := within(row, tensor.height)):
            self.clear(to, 0, first * pitch)
            self.clear(to, stop * pitch, width * pitch)
            if k.problem.layout == "NCHW":
                self.transpose(to, place, vectors[0], first, stop)
            else:
                with k.loop("column", first, stop) as column:
                    pixel = k.offset("pixel", tensor.pointer, tensor.element(image, 0, row, left + column))
                    packed = k.offset("packed_pixel", to, (column * pitch - vectors[0]) * lanes)
                    with k.loop("vector", *vectors) as vector:
                        own = k.let("first_filter", first_filter(vector, lanes, k.problem.filters))
                        k.store(packed, vector * lanes, self.vector_of(pixel, (image, row, left + column), own))
        with k.unless(is_inside):
            self.clear(to, 0, width * pitch)

    def transpose(self, to: Pointer, place: _Pixel, vector: Int, first: Int, stop: Int) -> None:
        """Pack the columns from `first` up to `stop` of an NCHW row, whose column 0 is at `place`."""
        k, tensor, lanes, (image, row, left) = self.k, self.tensor, self.window.lanes, place
        source = k.offset("source", tensor.pointer, tensor.element(image, 0, row, left))
        start = k.let("first_filter", first_filter(vector, lanes, k.problem.filters))
        plane = tensor.pixels
        source = k.offset("planes", source, start // self.repeats * plane)
        skipped = 0 if lanes % self.repeats == 0 else k.let("skipped", start % self.repeats)
        offsets = [(skipped + lane) // self.repeats for lane in range(lanes)]
        planes, channels = [each * plane for each in offsets], tensor.for_channels(start // self.repeats, offsets)

        def put(column: Int, pixel: Expr) -> None:
            k.store(to, column * lanes, tensor.value("widened", pixel, Coord(image, channels, row, left + column)))

        def square(column: Int, count: int) -> None:
            lines = [k.load("line", source, at + column, count) for at in planes]
            columns = transposed(k, [k.widen("widened", k.let("line", resize(line, lanes))) for line in lines])
            for offset, pixel in enumerate(columns[:count]):
                put(column + offset, pixel)

        count = stop - first
        if isinstance(count, int) and count < lanes:
            if count:
                square(first, count)
            return
        with k.when(count >= lanes), k.loop("column", first, stop, lanes) as column:
            square(k.let("square", minimum(column, stop - lanes)), lanes)
        with k.when(count < lanes), k.loop("column", first, stop) as column:
            put(column, pack([k.load("value", source, at + column) for at in planes]))
