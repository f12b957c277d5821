"""Writes the kernel of the `planes` schedule. Its scratch memory is [pixel][lane]."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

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
    select,
    shuffle,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.windows import origin, taps_inside
from depthwise.kernels.cpu.packing import concatenated, first_filter
from depthwise.kernels.cpu.tiles import accumulate, chunks

if TYPE_CHECKING:
    from depthwise.kernels.cpu.planes import CpuPlanes

# Given a vector and the number of its pixel, it returns what is to be staged.
_Transform: TypeAlias = Callable[[Expr, Int], Expr]


class _Window(NamedTuple):
    """Names a rectangle of a plane."""

    top: Int
    height: Int
    left: Int
    width: Int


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
        k, recipe, problem = self.k, self.recipe, self.problem
        staged_vector = k.variable("staged_vector", Const(-1, k.index))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            segment, strip, vector, image = k.unflatten(
                item,
                segment=ceil_div(k.out_width, recipe.width),
                strip=ceil_div(k.out_height, recipe.strip),
                vector=ceil_div(problem.filters, recipe.lanes),
            )
            channel = k.let("channel", first_filter(vector, recipe.lanes, problem.filters))
            with k.when(differs(staged_vector, vector)):
                self.stage_weights(channel)
                k.assign(staged_vector, as_expr(vector, k.index))
            self.source, self.result = self.windows(strip, segment)
            self.stage_input(image, channel)
            self.sum_rows(image, channel)
            with self.each_run(self.result, k.out_width) as (row, pixels):
                y = k.offset("y_run", k.y, k.output.element(image, channel, self.result.top + row, self.result.left))
                self.transpose_out(y, k.offset("summed", self.results, row * self.result.width * recipe.lanes), pixels)
        return k.kernel

    def windows(self, strip: Int, segment: Int) -> tuple[_Window, _Window]:
        """Return an item's part of the input plane, and its part of the output plane."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols

        def part(name: str, first: Int, most: int, size: Int) -> tuple[Int, Int]:
            # A last part overlaps the one before, rather than being shorter.
            count = k.let(f"{name}_count", minimum(size, most))
            return k.let(f"{name}_first", minimum(maximum(first, 0), size - count)), count

        top, height = part("out_row", strip * recipe.strip, recipe.strip, k.out_height)
        left = k.let("out_left", segment * recipe.width)
        width = k.let("out_width", minimum(k.out_width - left, recipe.width))
        source_rows = part("row", origin(rows, top), recipe.staged_size[0], k.height)
        source_columns = part("column", origin(cols, left), recipe.staged_size[1], k.width)
        return _Window(*source_rows, *source_columns), _Window(top, height, left, width)

    @contextmanager
    def each_run(self, window: _Window, width: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over a window's runs of adjacent pixels, and yield the row and the length of each.

        A window as wide as its plane is one run.
        """
        runs: Int = 1
        pixels = window.height * window.width
        if self.recipe.segment:
            is_narrower = as_expr(window.width, self.k.index) < width
            runs, pixels = select(is_narrower, window.height, 1), select(is_narrower, window.width, pixels)
        pixels = self.k.let("pixels", pixels)
        with self.k.loop("run", 0, runs) as row:
            yield row, pixels

    def stage_input(self, image: Int, channel: Int) -> None:
        k, problem, lanes, window = self.k, self.problem, self.recipe.lanes, self.source
        skipped = 0 if problem.filters % lanes == lanes % problem.multiplier == 0 else channel
        planes = [(skipped % problem.multiplier + lane) // problem.multiplier for lane in range(lanes)]
        starts = [each * (k.height * k.width) for each in planes]
        with self.each_run(window, k.width) as (row, pixels):
            corner = image, channel // problem.multiplier, window.top + row, window.left
            x, to = k.offset("x_run", k.x, k.input.element(*corner)), row * window.width * lanes
            prologue = partial(self.prologue, *corner, planes)
            self.transpose_in(k.offset("staged", self.inputs, to), x, starts, pixels, prologue)

    def prologue(
        self, image: Int, channel: Int, top: Int, left: Int, planes: Sequence[Int], lanes: slice
    ) -> _Transform:
        """Return the function that runs the prologue on some lanes of a run's transposed pixels.

        The run begins at `top` and `left`, and each lane's plane is so many `planes` after that of `channel`.
        """
        k = self.k
        # Rows of a plane are adjacent, so a pixel's number in the run serves as a column of its first row.
        corner = Coord(image, k.input.for_channels(channel, planes[lanes]), top, left)
        return lambda value, pixel: k.input.value("value", value, corner.moved(0, pixel))

    def sum_rows(self, image: Int, channel: Int) -> None:
        k, recipe, rows, source, result = self.k, self.recipe, self.problem.rows, self.source, self.result
        self.start = k.output.initial(channel, recipe.lanes)
        channels = k.output.for_channels(channel, recipe.lanes)
        tiles = result.left // recipe.columns, ceil_div(result.left + result.width, recipe.columns)
        with k.loop("row", 0, result.height) as row:
            self.row_start = Coord(image, channels, result.top + row, 0)
            self.filter_rows = taps_inside(k, "ky", rows, k.height, result.top + row)
            above = origin(rows, result.top + row) - source.top
            self.x = k.offset("x_top", self.inputs, (above * source.width - source.left) * recipe.lanes)
            self.y = k.offset("y_row", self.results, (row * result.width - result.left) * recipe.lanes)
            recipe.walk.emit(k, k.width, k.out_width, *tiles, self.tile)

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
            x = k.offset("x_row", self.x, (ky * problem.rows.dilation * self.source.width + ix) * lanes)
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

    def each_square(self, pixels: Int) -> Iterator[tuple[Int, int]]:
        """Loop over the squares, and yield the first pixel and the size of each. The last overlaps the one before."""
        k = self.k
        count = min(pixels, self.side) if isinstance(pixels, int) else self.side
        is_whole = isinstance(pixels, int) and pixels % count == 0
        with k.when(pixels >= count), k.loop("square", 0, pixels, count) as square:
            yield (square if is_whole else k.let("pixel", minimum(square, pixels - count))), count
        if isinstance(pixels, Expr):
            with k.when(pixels < count), k.loop("pixel", 0, pixels) as pixel:
                yield pixel, 1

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
        pixels: Int,
        prologue: Callable[[slice], _Transform] | None = None,
    ) -> None:
        """Give each lane a run of pixels, which begins at that lane's entry in `starts`."""
        k, side, lanes = self.k, self.side, self.recipe.lanes
        for first in range(0, lanes, self.native):
            transform = prologue and prologue(slice(first, first + self.native))
            for pixel, count in self.each_square(pixels):
                at = k.offset("source", source, pixel)
                runs = [resize(k.load("run", at, start, count), side) for start in starts[first : first + self.native]]
                rows = [k.widen("widened", k.let("runs", concatenated(runs[row::side]))) for row in range(side)]
                for offset, value in enumerate(self.transposed(rows)[:count]):
                    k.store(
                        to, (pixel + offset) * lanes + first, transform(value, pixel + offset) if transform else value
                    )

    def transpose_out(self, y: Pointer, results: Pointer, count: Int) -> None:
        k, side, lanes, plane = self.k, self.side, self.recipe.lanes, self.k.out_height * self.k.out_width
        for first in range(0, lanes, self.native):
            for pixel, size in self.each_square(count):
                at, to = k.offset("square", results, pixel * lanes + first), k.offset("y_square", y, pixel)
                pixels = [k.load("sums", at, min(offset, size - 1) * lanes, self.native) for offset in range(side)]
                for row, runs in enumerate(self.transposed(pixels)):
                    stored = k.let("stored", k.output.round(runs))
                    for lane in range(0, self.native, side):
                        k.store(to, (first + lane + row) * plane, shuffle(stored, range(lane, lane + size)))
