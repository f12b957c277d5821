"""CPU, 8 bits, NHWC: vectors of channels, where one instruction multiplies and sums two or four taps of a filter row.

    block of vectors -> input row -> stage it -> once a window is complete: tile of columns -> vector -> taps

Each input row is staged once, in a ring, with every channel's neighbouring pixels side by side. Inputs are
multiplied as they are stored, with the zero point in the padding and its share of the sum folded into the bias.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import ITEMSIZE, DType, HostArray
from depthwise.folding import HEADROOM, Folded, Row
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    as_expr,
    cast,
    ceil_div,
    dot,
    maximum,
    minimum,
    mix,
    select,
    shuffle,
    within,
)
from depthwise.kernels.cpu_channels_cost import SECOND_CACHE_REACH
from depthwise.kernels.cpu_packing import first_filter
from depthwise.kernels.cpu_tiles import CACHE_LINE, SCRATCH_BYTES, chunks
from depthwise.kernels.frame import Frame, Image
from depthwise.kernels.recipe import Recipe, Sizes, even_splits
from depthwise.problem import Problem
from depthwise.target import CpuTarget

_LONGEST_ROW = 64
_UNROLLED_DOTS = 16
_RING_BYTES = 24576
# Vector instructions that a core runs in a cycle.
_PORTS = 3.5


@dataclass(frozen=True)
class CpuDots(Recipe[CpuTarget]):
    lanes: int  # output channels in a vector
    depth: int  # taps to an instruction
    columns: int  # outputs in a tile
    block: int  # vectors that are staged together
    strip: int  # output rows in an item of work
    segment: int  # tiles across it
    unroll: int  # straight-line code, rather than a loop over filter rows
    prefetch: int  # fetch what is read and written next

    name = "dots"
    summary = "vectors of 8-bit channels, staged so that one instruction sums several taps"
    layouts = ("NHWC",)
    switches = ("unroll", "prefetch")

    @classmethod
    def refusal(cls, problem: Problem, target: CpuTarget) -> str | None:
        if not problem.scaling or problem.taps == 1 or problem.cols.taps > _LONGEST_ROW:
            return f"it is for 8-bit filters of more than one tap, and up to {_LONGEST_ROW} wide"
        return super().refusal(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native, width = target.integer_bytes // 4, problem.cols.nominal_outputs
        depths = [2 if target.architecture == "x86_64" else 1, *[4] * bool(target.quad_input)]
        widest = min(4 * native, 1 << (problem.filters.bit_length() - 1))
        for depth, lanes in product(depths, sorted({min(2 * native, widest), widest})):
            registers, vectors = ceil_div(lanes, native), ceil_div(problem.filters, lanes)
            for columns in even_splits(width, min(12, max(2, target.registers // registers - 3)))[:3]:
                for block in sorted({even_splits(vectors, most)[0] for most in (1, 2, 4, 8, 16)}):
                    # Short strips let threads part by rows, where parting by channels would share cache lines.
                    strip = even_splits(problem.rows.nominal_outputs, max(8, 2 * problem.rows.span))[0]
                    tiles = even_splits(ceil_div(width, columns), 128 // columns)
                    sized = [cls(problem, target, lanes, depth, columns, block, strip, each, 0, 0) for each in tiles]
                    cached = next((each for each in sized if each.ring_bytes <= _RING_BYTES), sized[-1])
                    for each, unroll, prefetch in product(
                        (sized[0], cached), range(1 + (problem.rows.taps > 1)), (0, 1)
                    ):
                        yield replace(each, unroll=unroll, prefetch=prefetch)

    @property
    def weight_dtype(self) -> DType:
        return "int8" if self.depth == 4 else "int16"

    @property
    def staged_dtype(self) -> DType:
        return self.target.quad_input or "uint8" if self.depth == 4 else "int16"

    @property
    def shift(self) -> int:
        """What staging adds to inputs, to bring them into the type that the instruction takes."""
        return dtypes.limits(self.staged_dtype)[0] - dtypes.limits(self.problem.dtype)[0] if self.depth == 4 else 0

    @property
    def is_shifted(self) -> bool:
        """Whether the weights and bias bring the sums' headroom with them."""
        scaling = self.problem.scaling
        return self.depth < 4 and scaling is not None and scaling.method == "narrow" and not scaling.has_large_ratio

    @property
    def groups(self) -> int:
        """Of taps, in a filter row."""
        return ceil_div(self.problem.cols.taps, self.depth)

    @property
    def step(self) -> int:
        """The input columns from one slot of a staged row to the next."""
        cols = self.problem.cols
        return math.gcd(cols.stride, self.depth * cols.dilation * (self.groups > 1))

    def slot(self, column: Int, group: int) -> Int:
        cols = self.problem.cols
        return column * (cols.stride // self.step) + group * self.depth * cols.dilation // self.step

    @property
    def width(self) -> int:
        """A segment's outputs."""
        return min(self.segment * self.columns, max(self.problem.cols.outputs or _LONGEST_ROW**2, self.columns))

    @cached_property
    def slots(self) -> int:
        last = self.slot(self.width - 1, self.groups - 1)
        assert isinstance(last, int)
        return last + 1

    @property
    def vectors(self) -> int:
        return ceil_div(self.problem.filters, self.lanes)

    @property
    def ring_bytes(self) -> int:
        """With one more row, of padding."""
        rows = self.block * (self.problem.rows.span + 1)
        return rows * self.slots * self.lanes * self.depth * ITEMSIZE[self.staged_dtype]

    @cached_property
    def order(self) -> list[int]:
        """The channel in each lane of the sums. x86 unpacks and packs within each 16 bytes of a register."""
        native = self.target.integer_bytes // 4
        if self.target.architecture != "x86_64" or self.lanes <= native:
            return list(range(self.lanes))
        registers = self.lanes // native
        return [
            (part * registers + each) * 4 + i
            for each in range(registers)
            for part in range(native // 4)
            for i in range(4)
        ]

    def flaw(self) -> str | None:
        problem = self.problem
        if self.lanes not in (4, 8, 16, 32, 64) or self.lanes > problem.filters or self.lanes % problem.multiplier:
            return "lanes must be a power of two from 4 to 64, at most the channels and a multiple of the multiplier"
        if self.depth not in (1, 2, 4) or (self.depth == 4 and problem.weight_dtype != "int8"):
            return "depth must be 1 or 2, or 4 if the weights less their zero point fit in int8"
        if max(self.columns, self.block) > 16 or self.ring_bytes > SCRATCH_BYTES:
            return f"columns and block must be at most 16, and the staged rows fit in {SCRATCH_BYTES} bytes"
        if self.unroll and problem.rows.taps * self.groups > _UNROLLED_DOTS:
            return f"a filter of more than {_UNROLLED_DOTS} instructions needs unroll=0"
        return None

    def cost(self) -> float:
        rows, cols = self.problem.rows, self.problem.cols
        registers = ceil_div(4 * self.lanes, self.target.integer_bytes)
        is_fused = self.depth != 2 or self.target.quad_input is not None
        spilled = max(0, (self.columns + min(self.groups, 2) + 1) * registers + 2 - self.target.registers) / registers

        def tile(columns: int) -> float:
            dots = rows.taps * self.groups * columns
            inputs = len({self.slot(column, group) for column in range(columns) for group in range(self.groups)})
            loads = rows.taps * (inputs + self.groups * 2 + 2 * spilled) + 6
            arithmetic = (dots * (2 - is_fused) + columns * (8 + 3 / registers)) / _PORTS
            looping = 0 if self.unroll or rows.taps == 1 else rows.taps
            return registers * (max(arithmetic, dots / 2, loads / 2) + loads / 5) + 4 + looping

        segments = ceil_div(cols.nominal_outputs, self.width)
        tiles, narrow = divmod(cols.nominal_outputs, self.columns)
        summing = rows.nominal_outputs * (
            tiles * tile(self.columns) + (narrow and tile(narrow)) + 20 * segments / self.block
        )
        summing *= 1 + 0.05 * max(0, math.log2(self.ring_bytes / _RING_BYTES))
        staged = ceil_div(rows.nominal_outputs, self.strip) * rows.reach(self.strip) * segments
        # What a pixel's block leaves of a cache line, and of a longer run, is fetched again for the next block.
        run = self.block * self.lanes
        misses = 0 if run >= self.problem.filters else (CACHE_LINE / min(run, CACHE_LINE) + 1) / self.block
        is_far = self.problem.bytes_per_image > SECOND_CACHE_REACH // 2
        slot = registers * 1.2 + 1 / self.block + self.step * misses * (0.7 if self.prefetch else 1.1 + 3 * is_far)
        staging = staged * (self.slots * (slot + 0.1 * self.prefetch) + 20 / self.block)
        return self.vectors * summing + ceil_div(self.vectors, self.block) * self.block * staging

    def work(self, sizes: Sizes) -> int:
        items = ceil_div(sizes.out_height, self.strip) * ceil_div(sizes.out_width, self.width)
        return sizes.batch * ceil_div(self.vectors, self.block) * items

    def arrange(self, folded: Folded) -> tuple[HostArray, HostArray]:
        """The weights as [vector][filter row][group][lane][tap], and the table in the same order of lanes."""
        problem, scale = self.problem, 1 << HEADROOM * self.is_shifted
        assert problem.scaling
        firsts = np.minimum(np.arange(self.vectors) * self.lanes, problem.filters - self.lanes)
        channels = (firsts[:, None] + self.order).astype(np.intp)
        padded = np.pad(folded.weights * scale, ((0, 0), (0, -problem.cols.taps % self.depth), (0, 0)))
        weights = padded.reshape(len(padded), self.groups, self.depth, -1)[..., channels].transpose(3, 0, 1, 4, 2)
        rows = folded.rows_for_stored(problem.scaling.input_zero + self.shift)
        rows[Row.BIAS] *= scale
        return weights.astype(dtypes.NUMPY[self.weight_dtype]), folded.table(rows[:, channels.ravel()])

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: CpuDots) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = Frame(recipe, "int64")
        assert self.problem.scaling
        self.zero, self.size = self.problem.scaling.input_zero, recipe.lanes * recipe.depth
        self.slot_size = recipe.block * self.size
        self.row_size = recipe.slots * self.slot_size
        self.ring_rows = k.allocate("ring_rows", "int64", self.problem.rows.taps, "scratch")
        self.ring = k.allocate(
            "ring", recipe.staged_dtype, recipe.ring_bytes // ITEMSIZE[recipe.staged_dtype], "scratch"
        )

    def write(self) -> Kernel:
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        with k.loop("filled", 0, self.row_size, self.size) as filled:
            k.store(self.ring, filled, Const(self.zero + recipe.shift, Type(recipe.staged_dtype, self.size)))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            block, segment, strip, image = k.unflatten(
                item,
                block=ceil_div(recipe.vectors, recipe.block),
                segment=ceil_div(k.out_width, recipe.width),
                strip=ceil_div(k.out_height, recipe.strip),
            )
            self.first_vector, self.left = (
                k.let("first_vector", block * recipe.block),
                k.let("left", segment * recipe.width),
            )
            top = k.let("top", strip * recipe.strip)
            unstaged = k.variable("unstaged", Const(0, k.index))
            with k.loop("oy", top, minimum(top + recipe.strip, k.out_height)) as oy:
                first = k.let_index("iy", oy * rows.stride - rows.pad)
                stop = k.let("stop_row", minimum(first + rows.span, k.height))
                with k.loop("staged_row", maximum(unstaged, first), stop) as iy:
                    self.stage(k.offset("x_row", k.x, k.element(k.input, image, 0, iy, 0)), iy)
                k.assign(unstaged, maximum(unstaged, stop))
                y = k.offset("y_row", k.y, k.element(k.output, image, 0, oy, self.left))
                self.row(y, first)
        return k.kernel

    def ring_row(self, iy: Int) -> Int:
        """The ring is [row][slot][vector][lane][tap], and its first row is padding."""
        return (1 + iy % self.problem.rows.span) * self.row_size

    def stage(self, x: Pointer, iy: Int) -> None:
        k, recipe, cols = self.k, self.recipe, self.problem.cols
        left, reach = (
            k.let("first_column", self.left * cols.stride - cols.pad),
            (min(recipe.depth, cols.taps) - 1) * cols.dilation,
        )
        first = k.let("first_inside", minimum(ceil_div(maximum(-left, 0), recipe.step), recipe.slots))
        stop = ceil_div(maximum(k.width - reach - left, 0), recipe.step)
        stop = k.let("stop_inside", maximum(minimum(stop, recipe.slots), first))
        to = k.offset("staged", self.ring, self.ring_row(iy))
        # A last block that is short repeats its last vector.
        vectors = [self.first_vector + place for place in range(recipe.block)]
        vectors = [minimum(each, recipe.vectors - 1) for each in vectors] if recipe.vectors % recipe.block else vectors
        sources = [
            k.offset("x_vector", x, first_filter(each, recipe.lanes, self.problem.filters) // self.problem.multiplier)
            for each in vectors
        ]

        def put(slot: Int, is_inside: bool) -> None:
            columns = [
                left + slot * recipe.step + min(tap, cols.taps - 1) * cols.dilation for tap in range(recipe.depth)
            ]
            for place, source in enumerate(sources):
                pixels = [self.pixel(source, ix, is_inside or within(ix, k.width)) for ix in columns]
                k.store(to, slot * self.slot_size + place * self.size, self.interleaved(pixels))
                if self.prefetches(place):
                    k.prefetch(
                        source, columns[0] * self.problem.x_pitch + self.ahead(k.input, self.problem.rows.stride)
                    )

        for low, high, is_inside in ((0, first, False), (first, stop, True), (stop, recipe.slots, False)):
            if (
                isinstance(low, int)
                and isinstance(high, int)
                and (high - low) * recipe.block <= (16 if is_inside else 32)
            ):
                for slot in range(low, high):
                    put(slot, is_inside)
            else:
                with k.loop("slot", low, high) as each:
                    put(each, is_inside)

    def prefetches(self, place: int) -> bool:
        return bool(self.recipe.prefetch) and place * self.recipe.lanes % CACHE_LINE == 0

    def ahead(self, image: Image, rows: int) -> Int:
        """How far on the same pixel's data is for the next output row or, in one dimension, the next block."""
        if self.problem.rows.outputs == 1:
            return max(CACHE_LINE, self.recipe.block * self.recipe.lanes) * image.channels // self.problem.filters
        return rows * image.width * image.pitch

    def pixel(self, source: Pointer, ix: Int, guard: Bool) -> Expr:
        k, recipe, multiplier = self.k, self.recipe, self.problem.multiplier
        loaded = k.load("pixel", source, ix * self.problem.x_pitch, recipe.lanes // multiplier, guard)
        value = select(guard, loaded, Const(self.zero, loaded.type)) if self.zero else loaded
        repeated = shuffle(value, [lane // multiplier for lane in range(recipe.lanes)])
        return k.let("pixel", cast(repeated, recipe.staged_dtype) + recipe.shift)

    def interleaved(self, pixels: list[Expr]) -> Expr:
        lanes, order = self.recipe.lanes, self.recipe.order
        if len(pixels) == 1:
            return shuffle(pixels[0], order)
        if len(pixels) == 4:
            pixels = [mix(*pair, range(2 * lanes)) for pair in ((pixels[0], pixels[1]), (pixels[2], pixels[3]))]
        return mix(
            pixels[0], pixels[1], [tap * lanes + channel for channel in order for tap in range(self.recipe.depth)]
        )

    def row(self, y: Pointer, iy: Int) -> None:
        k, recipe, rows = self.k, self.recipe, self.problem.rows

        def staged(ky: Int) -> Expr:
            row = k.let("row", as_expr(iy + ky * rows.dilation, k.index))
            return k.let("ring_row", select(within(row, k.height), self.ring_row(row), 0))

        starts = [staged(ky) for ky in range(rows.taps)] if recipe.unroll or rows.taps == 1 else []
        with k.loop("ky", len(starts), rows.taps) as each:
            k.store(self.ring_rows, each, staged(each))
        count = k.let("count", minimum(k.out_width - self.left, recipe.width))
        # A narrower last tile gets code of its own if its width is known, and otherwise overlaps the one before.
        narrow = k.out_width % recipe.columns if isinstance(k.out_width, int) else 0
        whole = k.let("whole", count - count % recipe.columns) if narrow else count
        with k.loop("tile", 0, whole, recipe.columns) as tile:
            ox = (
                tile if isinstance(k.out_width, int) else k.let("ox", maximum(minimum(tile, count - recipe.columns), 0))
            )
            self.tiles(y, ox, recipe.columns, starts, count)
        if narrow:
            with k.when(whole < count):
                self.tiles(y, whole, narrow, starts, count)

    def tiles(self, y: Pointer, ox: Int, columns: int, starts: list[Expr], count: Int) -> None:
        """Those of the block's vectors, one after another, so that a pixel's line is written while it is cached."""
        k, recipe, pitch = self.k, self.recipe, self.problem.y_pitch
        y = k.offset("y_tile", y, ox * pitch)
        for column, line in product(range(columns), filter(self.prefetches, range(recipe.block))):
            k.prefetch(y, (self.first_vector + line) * recipe.lanes + self.ahead(k.output, 1) + column * pitch)
        with k.loop("place", 0, minimum(recipe.vectors - self.first_vector, recipe.block)) as place:
            vector = k.let("vector", self.first_vector + place)
            x = k.offset("x_tile", self.ring, recipe.slot(ox, 0) * self.slot_size + place * self.size)
            own = k.offset("y_vector", y, first_filter(vector, recipe.lanes, self.problem.filters))
            for column, result in enumerate(self.tile(x, vector, columns, starts)):
                k.store(own, column * pitch, result, isinstance(k.out_width, int) or count > column)

    def tile(self, x: Pointer, vector: Int, columns: int, starts: list[Expr]) -> Iterator[Expr]:
        k, recipe, taps = self.k, self.recipe, self.problem.rows.taps
        w = k.offset("w_vector", k.w, vector * (taps * recipe.groups * self.size))
        start = k.initial(vector * recipe.lanes, recipe.lanes)
        sums = [k.variable(f"acc_x{column}", start) for column in range(columns)]
        for ky, row in enumerate(starts):
            self.filter_row(sums, k.offset("x_row", x, row), w, ky)
        with k.loop("ky", len(starts), taps) as each:
            self.filter_row(sums, k.offset("x_row", x, k.load("ring_row", self.ring_rows, each)), w, each)
        ending = k.ending(vector * recipe.lanes, recipe.lanes)
        for total in sums:
            result = k.finish(total, ending, recipe.is_shifted)
            yield shuffle(result, [recipe.order.index(channel) for channel in range(recipe.lanes)])

    def filter_row(self, sums: list[Name], x: Pointer, w: Pointer, ky: Int) -> None:
        k, recipe = self.k, self.recipe
        registers = recipe.target.registers // ceil_div(4 * recipe.lanes, recipe.target.integer_bytes)
        for part in chunks(recipe.groups, max(1, registers - recipe.columns - 1)):
            weights = {
                group: k.load(f"w_g{group}", w, (ky * recipe.groups + group) * self.size, self.size) for group in part
            }
            values: dict[Int, Expr] = {}
            for column, group in sorted(product(range(len(sums)), part), key=lambda each: recipe.slot(*each)):  # type: ignore[arg-type, return-value]
                slot = recipe.slot(column, group)
                values[slot] = values.get(slot) or k.load(f"in_s{slot}", x, slot * self.slot_size, self.size)
                k.assign(sums[column], dot(values[slot], weights[group], sums[column]))
