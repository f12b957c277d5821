"""Writes the kernel of `compound_packed`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    all_of,
    cast,
    ceil_div,
    is_nan,
    lane,
    minimum,
    multiply_add,
    pack,
    resize,
    select,
)
from depthwise.kernels.common.accessors import Accessor
from depthwise.kernels.common.compound import CompoundBuilder, bias_tap_index, pixel_extent
from depthwise.kernels.common.non_finite import add_pixel_term
from depthwise.kernels.common.norms import PIVOT_SAMPLES, PrologueGradient, Statistics, pivot_of, pivot_sample
from depthwise.kernels.common.windows import each_tap, origin
from depthwise.kernels.cpu.packing import Packer, first_filter, transposed
from depthwise.kernels.cpu.tiles import CACHE_LINE, accumulate, exceeds_caches

if TYPE_CHECKING:
    from depthwise.kernels.cpu.compound_packed import CpuCompoundPacked


class _Tile(NamedTuple):
    """Describes some adjacent pixels of one row, for one vector of channels."""

    first: Int  # the vector's first filter
    start: Int  # the first pixel's index in the tensors that are shaped like the result
    guards: Sequence[Bool]  # whether each pixel exists
    # For each row of the filter: the row of the window that it meets, and each product's (column, tap, place there).
    window: Sequence[tuple[Pointer, Sequence[tuple[int, int, int]]]]
    constants: Pointer
    sums: Pointer


class Writer:
    def __init__(self, recipe: "CpuCompoundPacked") -> None:
        self.recipe, self.problem, self.lanes = recipe, recipe.problem, recipe.lanes
        self.k = k = CompoundBuilder(recipe, "int64")
        self.is_forward = self.problem.computes == "output"
        self.source = k.input if self.is_forward else k.grad
        self.pixels: Accessor = k.output if self.is_forward else k.input
        self.result = k.arrays["y" if self.is_forward else "grad_x"]
        self.packer = Packer(k, "window", self.source, recipe.window, recipe.pitch)
        # Each vector has its weights, and in the forward pass then its bias and its pivot.
        self.constants_size, self.sums_size = (self.problem.taps + 2) * self.lanes, len(recipe.entries) * self.lanes
        self.constants = k.allocate("constants", k.accumulator, recipe.block * self.constants_size, "scratch")
        # Each strip is summed on its own before it joins the totals, which keeps rounding errors small.
        self.sums, self.totals = (
            k.allocate(name, k.accumulator, recipe.block * self.sums_size, "scratch") for name in ("sums", "totals")
        )
        height, width = pixel_extent(self.problem, k.height, k.width, k.out_height, k.out_width)
        self.height, self.width = k.let("walked_height", height), k.let("walked_width", width)
        self.is_streaming = self.problem.layout == "NHWC" and exceeds_caches(k)

    def write(self) -> Kernel:
        k, recipe, (down, across), lanes = self.k, self.recipe, self.recipe.axes, self.lanes
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            part, split = k.unflatten(item, part=recipe.parts)
            first = k.let("first_vector", part * recipe.block)
            self.vectors = first, k.let("stop_vector", minimum(first + recipe.block, recipe.vectors))
            with k.loop("cleared", 0, recipe.block * self.sums_size, lanes) as at:
                k.store(self.sums, at, k.zero(lanes))
                k.store(self.totals, at, k.zero(lanes))
            with self.each_filter() as (slot, own, channel):
                self.stage_constants(k.offset("own", self.constants, slot * self.constants_size + own), channel, split)
            with self.each_strip(split) as (image, top, left):
                with k.loop("group", 0, ceil_div(minimum(recipe.strip, self.height - top), down.spread)) as group:
                    rows = self.advance_ring(image, origin(down, top), origin(across, left), group)
                    for phase in range(down.spread):
                        y = k.let("y", top + group * down.spread + phase)
                        with k.when(phase == 0 or y < self.height):
                            self.add_row(image, y, left, rows, phase)
                with k.loop("added", 0, recipe.block * self.sums_size, lanes) as at:
                    k.store(
                        self.totals, at, k.load("total", self.totals, at, lanes) + k.load("sum", self.sums, at, lanes)
                    )
                    k.store(self.sums, at, k.zero(lanes))
            with self.each_filter(skips_overlap=True) as (slot, own, channel):
                self.store_totals(k.offset("own", self.totals, slot * self.sums_size + own), channel, split)
        return k.kernel

    @contextmanager
    def each_filter(self, skips_overlap: bool = False) -> Iterator[tuple[Int, Int, Int]]:
        """Loop over the block's lanes, and yield the vector's slot, the lane and its filter."""
        k = self.k
        with k.loop("vector", *self.vectors) as vector:
            first = k.let("first_filter", first_filter(vector, self.lanes, self.problem.filters))
            with k.loop("lane", vector * self.lanes - first if skips_overlap else 0, self.lanes) as own:
                yield vector - self.vectors[0], own, k.let("filter", first + own)

    @contextmanager
    def each_strip(self, split: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Loop over a split's strips, down an image first. Yield the image, the first row and the first column."""
        k, height, width = self.k, self.recipe.strip, self.recipe.segment * self.recipe.columns
        down, across = ceil_div(self.height, height), ceil_div(self.width, width)
        count = k.let("strips", k.batch * down * across)
        with k.loop("flat", count * split // k.splits, count * (split + 1) // k.splits) as flat:
            strip, segment, image = k.unflatten(flat, strip=down, segment=across)
            yield image, k.let("top", strip * height), k.let("left", segment * width)

    def stage_constants(self, constants: Pointer, channel: Int, split: Int) -> None:
        """Fill one lane of a vector's constants."""
        k, problem, lanes = self.k, self.problem, self.lanes
        with k.loop("tap", 0, problem.taps) as tap:
            k.store(
                constants, tap * lanes, k.widen("weight", k.load("weight", k.arrays["w"], k.weight_index(channel, tap)))
            )
        if not self.is_forward:
            return
        bias = k.output.initial(channel)
        k.store(constants, problem.taps * lanes, bias)
        samples = []
        for image, _, row, column in (pivot_sample(k, which) for which in range(PIVOT_SAMPLES)):
            total = k.variable("sample", bias)
            with (
                each_tap(k, "ky", problem.rows, k.height, row) as (ky, iy),
                each_tap(k, "kx", problem.cols, k.width, column) as (kx, ix),
            ):
                value = k.input.read("in", image, channel // problem.multiplier, iy, ix)
                k.assign(total, multiply_add(value, k.load("weight", constants, k.tap(0, ky, kx) * lanes), total))
            samples.append(k.widen("sample", k.let("rounded", cast(total, problem.dtype))))
        pivot = pivot_of(k, samples)
        k.store(constants, (problem.taps + 1) * lanes, pivot)
        k.put_pivot(channel, pivot, split < 1)

    def advance_ring(self, image: Int, top: Int, left: Int, group: Int) -> list[Int]:
        """Pack the rows that a group of rows is the first to meet. Return where each row that it meets begins."""
        k, recipe, (height, width) = self.k, self.recipe, (self.recipe.window.height, self.recipe.window.width)
        stride, row_size = recipe.axes[0].stride, width * recipe.pitch * self.lanes
        first = k.let("first_row", group * stride)
        with k.loop("new_row", first + minimum(group, 1) * max(0, height - stride), first + height) as row:
            to = k.offset("ring_row", self.packer.buffer, row % height * row_size)
            self.packer.pack_row(to, (image, top + row, left), self.vectors, width, recipe.pitch)
        return [(first + below) % height * row_size for below in range(height)]

    def add_row(self, image: Int, y: Int, left: Int, rows: Sequence[Int], phase: int) -> None:
        """Compute a row of pixels, which lies `phase` rows beyond a multiple of a transposed stride."""
        k, recipe, (down, across), pixels = self.k, self.recipe, self.recipe.axes, self.pixels
        columns, last = recipe.columns, self.problem.taps - 1
        met = {ky: k.let("met", rows[below]) for ky in range(down.taps) if (below := down.place(phase, ky)) is not None}

        def products(ky: int, count: int) -> Iterator[tuple[int, int, int]]:
            for own, kx in product(range(count), range(across.taps)):
                if (beside := across.place(own, kx)) is not None:
                    tap = ky * across.taps + kx
                    yield own, tap if self.is_forward else last - tap, beside * recipe.pitch

        def tile(column: Int, guards: Sequence[Bool]) -> None:
            corner = column * across.stride // across.spread * recipe.pitch
            with k.loop("vector", *self.vectors) as vector:
                slot = k.let("slot", vector - self.vectors[0])
                first = k.let("first_filter", first_filter(vector, self.lanes, self.problem.filters))
                index = k.let("index", pixels.element(image, first, y, left + column))
                with k.when(self.is_streaming):
                    self.prefetch(image, slot, y, left + column, phase)
                window = [
                    (
                        k.offset("window_row", self.packer.buffer, start + (corner + slot) * self.lanes),
                        list(products(ky, len(guards))),
                    )
                    for ky, start in met.items()
                ]
                constants = k.offset("own_constants", self.constants, slot * self.constants_size)
                sums = k.offset("own_sums", self.sums, slot * self.sums_size)
                (self.forward if self.is_forward else self.backward)(
                    _Tile(first, index, guards, window, constants, sums)
                )

        with k.loop("column", 0, minimum(recipe.segment * columns, self.width - left), columns) as column:
            has_row = k.let_condition("has_row", isinstance(pixels.height, int) or y < pixels.height)
            is_even = isinstance(pixels.width, int) and pixels.width % columns == 0
            with k.when(is_whole := all_of(has_row, is_even or left + column + columns <= pixels.width)):
                tile(column, [True] * columns)
            with k.unless(is_whole):
                if isinstance(pixels.width, int) and has_row is True:
                    tile(column, [True] * (pixels.width % columns or 1))
                else:
                    tile(
                        column,
                        [
                            k.let_condition("exists", all_of(has_row, left + column + own < pixels.width))
                            for own in range(columns)
                        ],
                    )

    def prefetch(self, image: Int, slot: Int, y: Int, x: Int, phase: int) -> None:
        """Fetch this vector's share of the tile below, and of the rows that the ring takes next."""
        k, recipe, (down, across) = self.k, self.recipe, self.recipe.axes
        line, start = CACHE_LINE // self.problem.itemsize, self.vectors[0] * self.lanes
        below = origin(down, y - phase) + recipe.window.height
        wanted = [(self.pixels, [self.result, *[k.x] * (not self.is_forward)], [y + 1], x, recipe.columns, start)]
        if not phase:
            arrays = [self.source.pointer, *[k.arrays[name] for name in ("output_saved",) if name in k.arrays]]
            rows = [below + each for each in range(min(2, down.stride))]
            columns = recipe.columns * min(2, across.stride) // across.spread
            wanted.append((self.source, arrays, rows, origin(across, x), columns, start // self.packer.repeats))
        for tensor, pointers, own_rows, column, count, channel in wanted:
            if recipe.parts == 1:  # whole pixels are one run, which memory serves best in order
                lines = min(count * 2, ceil_div(count * tensor.pitch, recipe.vectors * line))
                shift, offsets = slot * (lines * line), range(0, lines * line, line)
            else:  # the vectors that share a line take turns along the pixels
                sharing = max(1, line // self.lanes)
                shift = channel + slot // sharing * sharing * self.lanes + slot % sharing * tensor.pitch
                offsets = range(0, count * tensor.pitch, sharing * tensor.pitch)
            for pointer, row in product(pointers, own_rows):
                ahead = k.offset("ahead", pointer, tensor.element(image, 0, row, column) + shift)
                for offset in offsets:
                    k.prefetch(ahead, offset)

    def vector_at(self, name: str, pointer: Pointer, slot: int) -> Expr:
        return self.k.load(name, pointer, slot * self.lanes, self.lanes)

    def convolve(self, tile: _Tile, start: Expr) -> list[Name]:
        sums = [self.k.variable(f"acc_x{column}", start) for column in range(len(tile.guards))]
        for row, products in tile.window:
            accumulate(
                self.k,
                [(sums[column], tap, place) for column, tap, place in products],
                lambda tap: self.vector_at(f"w_tap{tap}", tile.constants, tap),
                partial(self.vector_at, "in", row),
            )
        return sums

    def add_sums(self, tile: _Tile, sums: Mapping[str, Expr], tap: int = 0) -> None:
        for name, total in sums.items():
            entry = self.recipe.entries.index((name, tap))
            self.k.store(tile.sums, entry * self.lanes, self.vector_at("sum", tile.sums, entry) + total)

    def forward(self, tile: _Tile) -> None:
        k, taps = self.k, self.problem.taps
        sums = self.convolve(tile, self.vector_at("bias", tile.constants, taps))
        rounded = [k.widen("stored", k.let("out", cast(total, self.problem.dtype))) for total in sums]
        statistics = Statistics(k, self.vector_at("pivot", tile.constants, taps + 1), self.lanes)
        for value, exists in zip(rounded, tile.guards, strict=True):
            statistics.add(value, exists)
        self.store_pixels(tile, rounded)
        self.add_sums(tile, statistics.sums)

    def backward(self, tile: _Tile) -> None:
        k, problem, zero = self.k, self.problem, self.k.zero(self.lanes)
        sums, prologue = self.convolve(tile, zero), PrologueGradient.of(k, tile.first, self.lanes, self.lanes)
        results, convolved = [], []
        for total, x, exists in zip(sums, self.load_pixels(tile), tile.guards, strict=True):
            results.append(prologue.backward(total, forward := prologue.forward(x), exists))
            convolved.append(k.let("x_term", select(exists, prologue.convolved(forward), 0.0)))
        self.store_pixels(tile, results)
        self.add_sums(tile, prologue.sums)
        for row, products in tile.window:
            taps = {tap: k.variable(f"sum_tap{tap}", zero) for tap in sorted({tap for _, tap, _ in products})}
            terms = [(taps[tap], column, place) for column, tap, place in products]
            accumulate(k, terms, convolved.__getitem__, partial(self.vector_at, "grad", row))
            for tap, total in taps.items():
                self.add_sums(tile, {"grad_w": total}, tap)
            if problem.bias_dtype and bias_tap_index(problem) in taps:
                grads = [self.vector_at("grad", row, at) for _, tap, at in products if tap == bias_tap_index(problem)]
                self.add_sums(tile, {"grad_bias": sum(grads[1:], grads[0])})

    def _squares(self, tile: _Tile) -> list[range]:
        """Return the runs of an NCHW tile's columns that are transposed together, or nothing if some may not exist."""
        count = len(tile.guards) * all(each is True for each in tile.guards)
        return [range(first, min(first + self.lanes, count)) for first in range(0, count, self.lanes)]

    def load_pixels(self, tile: _Tile) -> list[Expr]:
        """Return x at each of the tile's pixels, or zeros where it has none."""
        k, lanes, plane = self.k, self.lanes, self.pixels.height * self.pixels.width
        x = k.offset("x_tile", k.x, tile.start)
        if self.problem.layout == "NHWC":
            return [k.load("x", x, own * self.pixels.pitch, lanes, exists) for own, exists in enumerate(tile.guards)]
        found = []
        for run in self._squares(tile):
            lines = [k.load("line", x, own * plane + run.start, len(run)) for own in range(lanes)]
            found += transposed(k, [k.widen("line", k.let("line", resize(line, lanes))) for line in lines])[: len(run)]
        return found or [
            k.let("x", pack([k.load("x", x, own * plane + column, 1, exists) for own in range(lanes)]))
            for column, exists in enumerate(tile.guards)
        ]

    def store_pixels(self, tile: _Tile, values: Sequence[Expr]) -> None:
        k, lanes, plane, dtype = self.k, self.lanes, self.pixels.height * self.pixels.width, self.problem.dtype
        result = k.offset("result_tile", self.result, tile.start)
        if self.problem.layout == "NHWC":
            for column, (value, exists) in enumerate(zip(values, tile.guards, strict=True)):
                k.store(result, column * self.pixels.pitch, cast(value, dtype), exists)
        elif squares := self._squares(tile):
            for run in squares:
                lines = transposed(k, [values[min(run.start + own, run.stop - 1)] for own in range(lanes)])
                for own, line in enumerate(lines):
                    k.store(result, own * plane + run.start, resize(k.let("out", cast(line, dtype)), len(run)))
        else:
            for (column, exists), own in product(enumerate(tile.guards), range(lanes)):
                k.store(result, own * plane + column, cast(lane(values[column], own), dtype), exists)

    def store_totals(self, totals: Pointer, channel: Int, split: Int) -> None:
        """Store one filter's sums. A tap's that is a NaN is first added up again, without the padding's zeros."""
        k, recipe, problem = self.k, self.recipe, self.problem
        for entry, (name, _) in enumerate(recipe.entries):
            if name != "grad_w":
                k.put(split, name, channel, k.load("total", totals, entry * self.lanes))
        if self.is_forward:
            return
        with k.loop("tap", 0, problem.taps) as tap:
            total = k.variable("total", k.load("total", totals, tap * self.lanes))
            with k.when(is_nan(total)):
                k.assign(total, k.zero())
                with self.each_strip(split) as (image, top, left), k.when(total <= total):
                    part, right = k.variable("part", k.zero()), left + recipe.segment * recipe.columns
                    with (
                        k.loop("iy", top, minimum(top + recipe.strip, k.height)) as iy,
                        k.loop("ix", left, minimum(right, k.width)) as ix,
                    ):
                        add_pixel_term(k, part, image, channel, tap, iy, ix)
                    k.assign(total, total + part)
            k.put(split, "grad_w", k.weight_index(channel, tap), total)
