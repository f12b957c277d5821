"""CPU, NHWC: vectors of channels, in register tiles along each output row.

    channel block -> output row -> tile of columns -> channel vector -> filter row -> filter columns

Filter rows are clipped to the image and edge tiles are specialised, so no input is padded or copied.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from depthwise import dtypes
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    as_expr,
    ceil_div,
    differs,
    minimum,
    resize,
    shuffle,
    within,
)
from depthwise.kernels.cpu_tiles import STACK_BYTES, SUMS_IN_FLIGHT, Walk, accumulate, chunks
from depthwise.kernels.frame import Frame
from depthwise.kernels.recipe import Recipe, Sizes, even_splits
from depthwise.kernels.windows import taps_inside
from depthwise.problem import Problem
from depthwise.target import CpuTarget

# Wider filter rows are looped over rather than unrolled.
_UNROLLED_TAPS = 64
# Longer rows are cut into items of about this many outputs, so that threads can share them.
_SEGMENT = 128
_CACHE_LINE = 64


@dataclass(frozen=True)
class CpuChannels(Recipe[CpuTarget]):
    lanes: int  # output channels in a vector
    columns: int  # outputs in a tile
    block: int  # channel vectors that are finished over the whole image before the next are begun
    stage: int  # copy a block's weights to the stack, contiguous and converted
    prefetch: int  # fetch the next output row's new input while computing this one

    name = "channels"
    summary = "vectors of channels, in register tiles along each output row"
    layouts = ("NHWC",)
    switches = ("stage", "prefetch")

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.vector_bytes // dtypes.ITEMSIZE[dtypes.accumulator(problem.dtype)]
        for lanes in (native, 2 * native):
            largest = target.registers * native // lanes - 2
            for columns in even_splits(problem.cols.nominal_outputs, min(largest, 16)):
                vectors = cls(problem, target, lanes, columns, 1, 0, 0).vectors
                for block in sorted({min(vectors, 2**power) for power in range(8)} | {vectors}):
                    for stage in (0, 1):
                        for prefetch in (0, 1):
                            yield cls(problem, target, lanes, columns, block, stage, prefetch)

    @cached_property
    def inputs_per_vector(self) -> int:
        return max(1, self.lanes // self.problem.multiplier)

    @cached_property
    def vectors_per_input(self) -> int:
        return ceil_div(self.problem.multiplier, self.lanes)

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.problem.channels, self.inputs_per_vector) * self.vectors_per_input

    @cached_property
    def vector_bytes(self) -> int:
        return self.lanes * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @cached_property
    def taps_at_once(self) -> int:
        """The weights that fit in registers beside the sums and an input."""
        registers = self.target.registers // ceil_div(self.vector_bytes, self.target.vector_bytes)
        spare = 1 + (self.problem.multiplier > 1)
        return max(1, registers - self.columns - spare)

    @cached_property
    def walk(self) -> Walk:
        cols = self.problem.cols
        looped = cols.taps > _UNROLLED_TAPS
        return Walk(cols.with_runtime_size() if looped else cols, self.columns, cols.taps)

    @property
    def segment_tiles(self) -> int:
        return ceil_div(_SEGMENT, self.columns)

    def flaw(self) -> str | None:
        if self.lanes > 64 or self.columns > 32:
            return "lanes must be at most 64, and columns at most 32"
        if self.stage and self.block * self.problem.taps * self.vector_bytes > STACK_BYTES:
            return f"a staged block's weights must fit in {STACK_BYTES} bytes"
        return None

    def cost(self) -> float:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        width = ceil_div(self.vector_bytes, self.target.vector_bytes)
        parts = chunks(cols.taps, self.taps_at_once)
        products = self.columns * cols.taps
        inputs = sum(
            min(self.columns * len(part), (self.columns - 1) * cols.stride + (len(part) - 1) * cols.dilation + 1)
            for part in parts
        )
        is_raw = problem.weight_order == "taps" and problem.weight_dtype == dtypes.accumulator(problem.dtype)
        gather = 1 if problem.weight_order == "taps" else self.lanes / width
        weights = cols.taps * (1 if self.stage or is_raw else 2 * gather)
        conversions = inputs * ((problem.itemsize == 2) + (problem.multiplier > 1))
        busy = width * (max(products + conversions, inputs + weights) + 0.25 * (inputs + weights)) / 2
        row_cycles = max(busy, cols.taps * SUMS_IN_FLIGHT / 2) + 2
        tiles = self.vectors * self.walk.tiles
        cycles = tiles * (rows.products_inside() * row_cycles + rows.nominal_outputs * 6)
        cycles += self.stage * self.vectors * problem.taps * width * 2 * gather

        # A block's weights are read again for every tile, so they should stay in the first cache.
        block_weights = self.block * problem.taps * self.vector_bytes
        if block_weights > 16384 or (not self.stage and problem.taps > 32):
            cycles *= 1.15 if self.stage else 1.25
        # Short runs of each pixel defeat the hardware's prefetcher.
        run = self.block * self.lanes * problem.itemsize
        traffic = (problem.inputs_per_image + problem.outputs_per_image) * problem.itemsize / 32
        if self.block < self.vectors:
            traffic *= 1 + 4 * _CACHE_LINE / run
        return cycles + traffic * (0.9 if self.prefetch else 1)

    def work(self, sizes: Sizes) -> int:
        segments = ceil_div(sizes.out_width, self.segment_tiles * self.columns)
        return sizes.batch * ceil_div(self.vectors, self.block) * sizes.out_height * segments

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: CpuChannels) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = Frame(recipe, "int64")

    def write(self) -> Kernel:
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        if recipe.stage:
            count = recipe.block * self.problem.taps * recipe.lanes
            self.staged = k.allocate("staged", k.accumulator, count, "stack")
            staged_block = k.variable("staged_block", Const(-1, k.index))
        tiles = k.let("tiles", ceil_div(k.out_width, recipe.columns))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            segment, self.oy, block, image = k.unflatten(
                item,
                segment=ceil_div(tiles, recipe.segment_tiles),
                oy=k.out_height,
                block=ceil_div(recipe.vectors, recipe.block),
            )
            self.first_vector = k.let("first_vector", block * recipe.block)
            if recipe.stage:
                with k.when(differs(staged_block, block)):
                    self.stage_weights()
                    k.assign(staged_block, as_expr(block, k.index))
            self.iy = k.let("iy", self.oy * rows.stride - rows.pad)
            self.filter_rows = taps_inside(k, "ky", rows, k.height, self.oy)
            self.x = k.offset("x_top", k.x, image * k.x_image + self.iy * k.width * self.problem.x_pitch)
            self.y = k.offset("y_row", k.y, image * k.y_image + self.oy * k.out_width * self.problem.y_pitch)
            first = k.let("first_tile", segment * recipe.segment_tiles)
            stop = k.let("stop_tile", minimum(first + recipe.segment_tiles, tiles))
            recipe.walk.emit(k, k.width, k.out_width, first, stop, self.tile)
        return k.kernel

    def each_vector(self) -> Iterator["_Vector"]:
        """Loop over the block's whole vectors, then handle the narrower last one if it is here."""
        k, recipe, multiplier = self.k, self.recipe, self.problem.multiplier
        inputs, per_input = recipe.inputs_per_vector, recipe.vectors_per_input
        whole, left_over = divmod(self.problem.channels, inputs)
        stop = self.first_vector + recipe.block
        if whole:
            with k.loop("vector", self.first_vector, minimum(stop, whole * per_input)) as vector:
                source = k.let("channel", vector // per_input * inputs)
                lanes = min(recipe.lanes, inputs * multiplier)
                # An input's last vector overlaps the one before, rather than being narrower.
                part = 0 if per_input == 1 else minimum(vector % per_input * lanes, multiplier - lanes)
                channel = k.let("out_channel", source * multiplier + part)
                yield _Vector(vector - self.first_vector, source, inputs, channel, lanes)
        if left_over:
            with k.when(stop > whole):
                source = whole * inputs
                yield _Vector(whole - self.first_vector, source, left_over, source * multiplier, left_over * multiplier)

    def raw_weights(self, vector: "_Vector", pointer: Pointer, tap: Int) -> Expr:
        k = self.k
        step = 1 if self.problem.weight_order == "taps" else self.problem.taps
        loaded = k.load("weight", pointer, k.weight_index(0, tap), vector.lanes, stride=step)
        return k.widen("weight", resize(loaded, vector.register_lanes))

    def stage_weights(self) -> None:
        k, taps = self.k, self.problem.taps
        for vector in self.each_vector():
            source = k.offset("w_channel", k.w, k.weight_index(vector.channel, 0))
            with k.loop("tap", 0, taps) as tap:
                weights = resize(self.raw_weights(vector, source, tap), self.recipe.lanes)
                k.store(self.staged, (vector.slot * taps + tap) * self.recipe.lanes, weights)

    def tile(self, ox: Int, is_interior: bool) -> None:
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.problem.cols
        count = recipe.columns
        if isinstance(ox, int) and isinstance(k.out_width, int):
            count = min(count, k.out_width - ox)
        ix = k.let("ix", ox * cols.stride - cols.pad)
        row_step = k.width * problem.x_pitch
        for vector in self.each_vector():
            start = resize(k.initial(vector.channel, vector.lanes), vector.register_lanes)
            sums = [k.variable(f"acc_x{column}", start) for column in range(count)]
            x = k.offset("x_tile", self.x, ix * problem.x_pitch + vector.source)
            if recipe.prefetch:
                self.prefetch(x, count)
            with k.loop("ky", *self.filter_rows) as ky:
                row = k.offset("x_row", x, ky * problem.rows.dilation * row_step)
                if cols.taps <= _UNROLLED_TAPS:
                    self.filter_row(vector, sums, row, ky * cols.taps, cols.taps, None if is_interior else ix)
                else:
                    self.long_filter_row(vector, sums, row, ky, ox, is_interior)
            y = k.offset("y_tile", self.y, ox * problem.y_pitch + vector.channel)
            for column, total in enumerate(sums):
                result = resize(k.finish(total), vector.lanes)
                k.store(y, column * problem.y_pitch, result, is_interior or ox + column < k.out_width)

    def prefetch(self, x: Pointer, count: int) -> None:
        k, rows, cols, pitch = self.k, self.problem.rows, self.problem.cols, self.problem.x_pitch
        for column in range(count * min(cols.stride, cols.taps)):
            if rows.size == 1:
                k.prefetch(x, (cols.reach(count) + column) * pitch)
            else:
                for row in range(min(rows.stride, rows.taps, 2)):
                    k.prefetch(x, ((rows.span - 1 + rows.stride - row) * k.width + cols.pad + column) * pitch)

    def long_filter_row(
        self, vector: "_Vector", sums: list[Name], row: Pointer, ky: Int, ox: Int, is_interior: bool
    ) -> None:
        k, cols, step = self.k, self.problem.cols, self.recipe.taps_at_once
        first, stop = (0, cols.taps) if is_interior else taps_inside(k, "kx", cols, k.width, ox, len(sums))
        whole = cols.taps - cols.taps % step

        def part(kx: Int, taps: int) -> None:
            shifted = k.offset("x_part", row, kx * cols.dilation * self.problem.x_pitch)
            ix = None if is_interior else k.let("ix_part", ox * cols.stride - cols.pad + kx * cols.dilation)
            self.filter_row(vector, sums, shifted, ky * cols.taps + kx, taps, ix)

        with k.loop("kx", first // step * step, minimum(stop, whole), step) as kx:
            part(kx, step)
        if whole < cols.taps:
            part(whole, cols.taps - whole)

    def filter_row(
        self, vector: "_Vector", sums: list[Name], row: Pointer, first_tap: Int, taps: int, ix: Int | None
    ) -> None:
        """Add consecutive taps to the sums. `ix` is where `row` points, if that may be near an edge."""
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.problem.cols
        if recipe.stage:
            w = k.offset("w_row", self.staged, (vector.slot * problem.taps + first_tap) * recipe.lanes)
        else:
            w = k.offset("w_row", k.w, k.weight_index(vector.channel, first_tap))

        def weight(kx: int) -> Expr:
            if recipe.stage:
                return resize(k.load(f"w_x{kx}", w, kx * recipe.lanes, recipe.lanes), vector.register_lanes)
            return self.raw_weights(vector, w, kx)

        def value(place: int) -> Expr:
            guard = ix is None or within(ix + place, k.width)
            loaded = k.load(f"in_x{place}", row, place * problem.x_pitch, vector.inputs, guard)
            if problem.multiplier == 1:
                return k.widen(f"in_x{place}", k.let(f"in_x{place}", resize(loaded, vector.register_lanes)))
            pattern = [min(i // problem.multiplier, vector.inputs - 1) for i in range(vector.register_lanes)]
            return k.let(f"in_x{place}", shuffle(k.widen(f"in_x{place}", loaded), pattern))

        for part in chunks(taps, recipe.taps_at_once):
            products = [
                (total, kx, place)
                for column, total in enumerate(sums)
                for kx in part
                for place in [column * cols.stride + kx * cols.dilation]
                if ix is None or within(ix + place, k.width) is not False
            ]
            accumulate(k, products, weight, value)


@dataclass(frozen=True)
class _Vector:
    """`lanes` output channels from `channel`, which read `inputs` input channels from `source`."""

    slot: Int  # its place in the block
    source: Int
    inputs: int
    channel: Int
    lanes: int

    @property
    def register_lanes(self) -> int:
        """Sums are held in a power of two of lanes, which is what registers come in."""
        return 1 << (self.lanes - 1).bit_length()
