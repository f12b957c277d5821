"""Writes the kernel of the `planes` schedule. Its scratch memory is [pixel][lane]."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, TypeAlias

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Const,
    Expr,
    Int,
    Kernel,
    Pointer,
    as_expr,
    ceil_div,
    differs,
    maximum,
    minimum,
    mix,
    resize,
    shuffle,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.windows import origin, taps_inside
from depthwise.kernels.cpu.packing import first_filter
from depthwise.kernels.cpu.tiles import accumulate, chunks

if TYPE_CHECKING:
    from depthwise.kernels.cpu.planes import CpuPlanes

# Given a vector and the number of its pixel, it returns what is to be staged.
_Transform: TypeAlias = Callable[[Expr, Int], Expr]


class Writer:
    def __init__(self, recipe: "CpuPlanes") -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = ConvolutionBuilder(recipe, "int64")
        # Shuffles are cheapest within 16 bytes, so squares of that side are transposed, a register's worth at once.
        self.side, self.native = 16 // recipe.itemsize, recipe.lanes // recipe.registers
        self.weights, self.inputs, self.results = (
            k.allocate(name, k.accumulator, count * recipe.lanes, "scratch")
            for name, count in (("weights", self.problem.taps), ("inputs", recipe.inputs), ("results", recipe.outputs))
        )

    def write(self) -> Kernel:
        k, recipe, problem, rows = self.k, self.recipe, self.problem, self.problem.rows
        staged_vector = k.variable("staged_vector", Const(-1, k.index))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            strip, vector, image = k.unflatten(
                item, strip=ceil_div(k.out_height, recipe.strip), vector=ceil_div(problem.filters, recipe.lanes)
            )
            channel = k.let("channel", first_filter(vector, recipe.lanes, problem.filters))
            with k.when(differs(staged_vector, vector)):
                self.stage_weights(channel)
                k.assign(staged_vector, as_expr(vector, k.index))
            # The last strip overlaps the one before, rather than being shorter.
            first = k.let("first_row", minimum(strip * recipe.strip, k.out_height - recipe.strip))
            top = k.let("top", minimum(maximum(origin(rows, first), 0), k.height - recipe.staged_rows))
            x = k.offset("x_strip", k.x, k.input.element(image, channel // problem.multiplier, top, 0))
            skipped = 0 if problem.filters % recipe.lanes == recipe.lanes % problem.multiplier == 0 else channel
            planes = [(skipped % problem.multiplier + lane) // problem.multiplier for lane in range(recipe.lanes)]
            corner = image, channel // problem.multiplier, top
            starts = [each * (k.height * k.width) for each in planes]
            self.transpose_in(self.inputs, x, starts, recipe.inputs, partial(self.prologue, *corner, planes))

            self.start = k.output.initial(channel, recipe.lanes)
            channels = k.output.for_channels(channel, recipe.lanes)
            with k.loop("row", 0, recipe.strip) as row:
                self.row_start = Coord(image, channels, first + row, 0)
                self.filter_rows = taps_inside(k, "ky", rows, k.height, first + row)
                self.x = k.offset("x_top", self.inputs, (origin(rows, first + row) - top) * k.width * recipe.lanes)
                self.y = k.offset("y_row", self.results, row * k.out_width * recipe.lanes)
                recipe.walk.emit(k, k.width, k.out_width, 0, recipe.walk.tiles, self.tile)
            self.transpose_out(k.offset("y_strip", k.y, k.output.element(image, channel, first, 0)))
        return k.kernel

    def prologue(self, image: Int, channel: Int, top: Int, planes: Sequence[Int], lanes: slice) -> _Transform:
        """Return the function that runs the prologue on some lanes of a strip's transposed pixels.

        The strip begins at row `top`, and each lane's plane is so many `planes` after that of `channel`.
        """
        k = self.k
        # Rows of a plane are adjacent, so a pixel's number in the strip serves as a column of its first row.
        corner = Coord(image, k.input.for_channels(channel, planes[lanes]), top, 0)
        return lambda value, pixel: k.input.value("value", value, corner.moved(0, pixel))

    def stage_weights(self, channel: Int) -> None:
        """Copy a vector's weights to scratch memory, with the taps in the order in which they are stored."""
        k, lanes, problem = self.k, self.recipe.lanes, self.problem
        w = k.offset("w_channel", k.w, k.weight_step(channel, 0))
        if problem.weight_order == "channels":
            self.transpose_in(self.weights, w, [lane * problem.taps for lane in range(lanes)], problem.taps)
            return
        with k.loop("tap", 0, problem.taps) as tap:
            k.store(self.weights, tap * lanes, k.widen("weight", k.load("weight", w, tap * problem.filters, lanes)))

    def tile(self, ox: Int, is_interior: bool) -> None:
        k, recipe, problem, cols, lanes = self.k, self.recipe, self.problem, self.problem.cols, self.recipe.lanes
        count = min(recipe.columns, cols.nominal_outputs - ox) if isinstance(ox, int) else recipe.columns
        sums = [k.variable(f"acc_x{column}", self.start) for column in range(count)]
        ix, step = k.let("ix", origin(cols, ox)), -lanes if problem.is_flipped else lanes
        with k.loop("ky", *self.filter_rows) as ky:
            x = k.offset("x_row", self.x, (ky * problem.rows.dilation * k.width + ix) * lanes)
            w = k.offset("w_row", self.weights, ky * cols.taps * step + (problem.taps - 1) * lanes * problem.is_flipped)
            for part in chunks(cols.taps, recipe.taps_at_once):
                accumulate(
                    k,
                    [(sums[at], kx, at * cols.stride + kx * cols.dilation) for at, kx in product(range(count), part)],
                    lambda kx: k.load(f"w_x{kx}", w, kx * step, lanes),
                    lambda place: k.load(f"in_x{place}", x, place * lanes, lanes),
                    lambda place: is_interior or within(ix + place, k.width),
                )
        for column, total in enumerate(sums):
            exists = is_interior or ox + column < k.out_width
            result = k.output.transform(total, self.row_start.moved(0, ox + column), exists)
            k.store(self.y, (ox + column) * lanes, result, exists)

    @contextmanager
    def each_square(self, pixels: int) -> Iterator[tuple[Int, int]]:
        """Loop over the squares, and yield the first pixel and the size of each. The last overlaps the one before."""
        count = min(pixels, self.side)
        with self.k.loop("square", 0, pixels, count) as square:
            yield (self.k.let("pixel", minimum(square, pixels - count)) if pixels % count else square), count

    def transposed(self, vectors: Sequence[Expr]) -> list[Expr]:
        """Transpose the square in each 16 bytes, by interleaving its two halves once for each bit of its side."""
        side, half, lanes, rows = self.side, self.side // 2, self.native, list(vectors)
        low = [lane // side * side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for _ in range(side.bit_length() - 1):
            rows = [
                self.k.let("interleaved", mix(rows[row], rows[row + half], [lane + shift for lane in low]))
                for row, shift in product(range(half), (0, half))
            ]
        return rows

    def transpose_in(
        self,
        to: Pointer,
        source: Pointer,
        starts: Sequence[Int],
        pixels: int,
        prologue: Callable[[slice], _Transform] | None = None,
    ) -> None:
        """Give each lane a run of pixels, which begins at that lane's entry in `starts`."""
        k, side, lanes = self.k, self.side, self.recipe.lanes
        for first in range(0, lanes, self.native):
            transform = prologue and prologue(slice(first, first + self.native))
            with self.each_square(pixels) as (pixel, count):
                at = k.offset("source", source, pixel)
                runs = [resize(k.load("run", at, start, count), side) for start in starts[first : first + self.native]]
                rows = [k.widen("widened", k.let("runs", _joined(runs[row::side]))) for row in range(side)]
                for offset, value in enumerate(self.transposed(rows)[:count]):
                    k.store(
                        to, (pixel + offset) * lanes + first, transform(value, pixel + offset) if transform else value
                    )

    def transpose_out(self, y: Pointer) -> None:
        k, side, lanes, plane = self.k, self.side, self.recipe.lanes, self.k.out_height * self.k.out_width
        for first in range(0, lanes, self.native):
            with self.each_square(self.recipe.outputs) as (pixel, count):
                at, to = k.offset("summed", self.results, pixel * lanes + first), k.offset("y_square", y, pixel)
                pixels = [k.load("sums", at, min(offset, count - 1) * lanes, self.native) for offset in range(side)]
                for row, runs in enumerate(self.transposed(pixels)):
                    stored = k.let("stored", k.output.round(runs))
                    for lane in range(0, self.native, side):
                        k.store(to, (first + lane + row) * plane, shuffle(stored, range(lane, lane + count)))


def _joined(parts: Sequence[Expr]) -> Expr:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return mix(low, high, range(2 * low.type.lanes))
