"""Writes the kernel of the `dots` schedule."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Op,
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
from depthwise.kernels.common.accessors import Accessor
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.cpu.neon_requantization import requantize_vector
from depthwise.kernels.cpu.packing import first_filter
from depthwise.kernels.cpu.tiles import CACHE_LINE, chunks

if TYPE_CHECKING:
    from depthwise.kernels.cpu.dots import CpuDots


class Writer:
    def __init__(self, recipe: "CpuDots") -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = ConvolutionBuilder(recipe, "int64")
        self.size = recipe.lanes * recipe.depth
        self.slot_size = recipe.block * self.size
        self.row_size = recipe.slots * self.slot_size
        self.ring_rows = k.allocate("ring_rows", "int64", self.problem.rows.taps, "scratch")
        self.ring = k.allocate(
            "ring", recipe.staged_dtype, recipe.ring_bytes // ITEMSIZE[recipe.staged_dtype], "scratch"
        )

    def write(self) -> Kernel:
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        with k.loop("filled", 0, self.row_size, self.size) as filled:
            k.store(self.ring, filled, Const(k.input.zero_point + recipe.shift, Type(recipe.staged_dtype, self.size)))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            block, segment, strip, image = k.unflatten(
                item,
                block=ceil_div(recipe.vectors, recipe.block),
                segment=ceil_div(k.out_width, recipe.width),
                strip=recipe.strips(k.out_height),
            )
            self.first_vector, self.left = (
                k.let("first_vector", block * recipe.block),
                k.let("left", segment * recipe.width),
            )
            apart = recipe.phases.count
            top = k.let("top", strip // apart * (recipe.strip * apart) + strip % apart)
            unstaged = k.variable("unstaged", as_expr((top + -rows.pad % apart) % apart, k.index))
            with k.loop("oy", top, minimum(top + recipe.strip * apart, k.out_height), apart) as oy:
                first = k.let_index("iy", oy * rows.stride - rows.pad)
                stop = k.let("stop_row", minimum(first + rows.span, k.height))
                with k.loop("staged_row", maximum(unstaged, first), stop, apart) as iy:
                    self.stage(k.offset("x_row", k.x, k.input.element(image, 0, iy, 0)), iy)
                k.assign(unstaged, maximum(unstaged, first + rows.span - 1 + apart))
                y = k.offset("y_row", k.y, k.output.element(image, 0, oy, self.left))
                self.row(y, first)
        return k.kernel

    def ring_row(self, iy: Int) -> Int:
        """Find an input row in the ring, which is [row][slot][vector][lane][tap] and whose first row is padding."""
        phases = self.recipe.phases
        return (1 + iy // phases.count % phases.first.span) * self.row_size

    def stage(self, x: Pointer, iy: Int) -> None:
        k, recipe, cols = self.k, self.recipe, self.problem.cols
        left, taps = k.let("first_column", self.left * cols.stride - cols.pad), cols.taps + recipe.paired
        reach = (min(recipe.depth, taps) - 1) * cols.dilation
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
            columns = [left + slot * recipe.step + min(tap, taps - 1) * cols.dilation for tap in range(recipe.depth)]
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

    def ahead(self, image: Accessor, rows: int) -> Int:
        """Return how far on a pixel's data lies for the next output row or, in one dimension, for the next block."""
        if self.problem.rows.outputs == 1:
            return max(CACHE_LINE, self.recipe.block * self.recipe.lanes) * image.channels // self.problem.filters
        return rows * self.recipe.phases.count * image.width * image.pitch

    def pixel(self, source: Pointer, ix: Int, guard: Bool) -> Expr:
        k, recipe, multiplier = self.k, self.recipe, self.problem.multiplier
        loaded = k.load("pixel", source, ix * self.problem.x_pitch, recipe.lanes // multiplier, guard)
        value = k.input.with_zero_point(loaded, guard)
        repeated = shuffle(value, [lane // multiplier for lane in range(recipe.lanes)])
        return k.let("pixel", cast(repeated, recipe.staged_dtype) + recipe.shift)

    def interleaved(self, pixels: list[Expr]) -> Expr:
        lanes, order, target = self.recipe.lanes, self.recipe.order, self.recipe.target
        if len(pixels) == 1:
            return shuffle(pixels[0], order)
        if len(pixels) == 4 and target.architecture == "x86_64" and lanes == target.integer_bytes:
            return self.unpacked(pixels)
        if len(pixels) == 4:
            pixels = [mix(*pair, range(2 * lanes)) for pair in ((pixels[0], pixels[1]), (pixels[2], pixels[3]))]
            if target.integer_bytes == self.size == 64:  # transpose one register's words, and then each 16 bytes
                joined = self.pinned("joined", mix(pixels[0], pixels[1], range(64)))
                words = self.pinned(
                    "words", shuffle(joined, [at % 16 // 4 * 16 + at // 16 * 4 + at % 4 for at in range(64)])
                )
                return shuffle(words, [at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(64)])
        return mix(
            pixels[0], pixels[1], [tap * lanes + channel for channel in order for tap in range(self.recipe.depth)]
        )

    def pinned(self, name: str, value: Expr) -> Expr:
        """Keep LLVM from merging a shuffle with the next, which can give three times as many instructions."""
        return self.k.let(name, Op("pinned", value.type, value))

    def unpacked(self, pixels: list[Expr]) -> Expr:
        """Interleave four registers of bytes in two rounds of x86's unpacking, within each 16 bytes."""

        def unpack(a: Expr, b: Expr, size: int, side: int) -> Expr:
            starts = (part + 8 * side + at for part in range(0, a.type.lanes, 16) for at in range(0, 8, size))
            pattern = [start + own + byte for start in starts for own in (0, a.type.lanes) for byte in range(size)]
            return self.pinned("unpacked", mix(a, b, pattern))

        halves = []
        for side in (0, 1):
            low, high = unpack(pixels[0], pixels[1], 1, side), unpack(pixels[2], pixels[3], 1, side)
            halves.append(mix(unpack(low, high, 2, 0), unpack(low, high, 2, 1), range(2 * low.type.lanes)))
        return mix(halves[0], halves[1], range(self.size))

    def row(self, y: Pointer, iy: Int) -> None:
        k, recipe, rows = self.k, self.recipe, self.problem.rows

        def staged(ky: Int) -> Expr:
            row = k.let("row", as_expr(iy + ky * rows.dilation, k.index))
            return k.let("ring_row", select(within(row, k.height), self.ring_row(row), 0))

        starts = [staged(ky) for ky in range(rows.taps)] if recipe.unroll or rows.taps == 1 else []
        with k.loop("ky", len(starts), rows.taps) as each:
            k.store(self.ring_rows, each, staged(each))
        count = k.let("count", minimum(k.out_width - self.left, recipe.width))
        # What is left over gets a tile of its own width if that is known, and otherwise the narrowest tiles.
        narrow = k.out_width % recipe.columns if isinstance(k.out_width, int) else recipe.sharers
        whole = k.let("whole", count - count % recipe.columns) if narrow else count
        with k.loop("tile", 0, whole, recipe.columns) as tile:
            self.tiles(y, tile, recipe.columns, starts, None)
        if narrow:
            with k.loop("rest", whole, count, narrow) as rest:
                self.tiles(y, rest, narrow, starts, None if isinstance(k.out_width, int) else count)

    def tiles(self, y: Pointer, ox: Int, columns: int, starts: list[Expr], count: Int | None) -> None:
        """Compute a tile for each of the block's vectors, so that a pixel's line is written while it is cached.

        `count` is given where the tile may end beyond that many outputs.
        """
        k, recipe, pitch = self.k, self.recipe, self.problem.y_pitch
        y = k.offset("y_tile", y, ox * pitch)
        for column, line in product(range(columns), filter(self.prefetches, range(recipe.block))):
            k.prefetch(y, (self.first_vector + line) * recipe.lanes + self.ahead(k.output, 1) + column * pitch)
        with k.loop("place", 0, minimum(recipe.vectors - self.first_vector, recipe.block)) as place:
            vector = k.let("vector", self.first_vector + place)
            x = k.offset("x_tile", self.ring, recipe.slot(ox, 0) * self.slot_size + place * self.size)
            own = k.offset("y_vector", y, first_filter(vector, recipe.lanes, self.problem.filters))
            for column, result in enumerate(self.tile(x, vector, columns, starts)):
                k.store(own, column * pitch, result, count is None or not column or count > ox + column)

    def tile(self, x: Pointer, vector: Int, columns: int, starts: list[Expr]) -> Iterator[Expr]:
        k, recipe, taps = self.k, self.recipe, self.problem.rows.taps
        w = k.offset("w_vector", k.w, vector * (taps * recipe.sharers * recipe.groups * self.size))
        start = k.output.initial(vector * recipe.lanes, recipe.lanes)
        sums = [k.variable(f"acc_x{column}", start) for column in range(columns)]
        for ky, row in enumerate(starts):
            self.filter_row(sums, k.offset("x_row", x, row), w, ky)
        with k.loop("ky", len(starts), taps) as each:
            self.filter_row(sums, k.offset("x_row", x, k.load("ring_row", self.ring_rows, each)), w, each)
        rows, table = k.output.for_channels(vector * recipe.lanes, recipe.lanes).requantization, k.arrays["bias"]
        for total in sums:
            result = requantize_vector(k, recipe.target, self.problem, total, rows, table, recipe.is_shifted)
            yield shuffle(result, [recipe.order.index(channel) for channel in range(recipe.lanes)])

    def filter_row(self, sums: list[Name], x: Pointer, w: Pointer, ky: Int) -> None:
        k, recipe = self.k, self.recipe
        registers = recipe.target.registers // ceil_div(4 * recipe.lanes, recipe.target.integer_bytes)
        for part in chunks(recipe.groups, max(1, (registers - recipe.columns - 1) // recipe.sharers)):
            weights = {
                (sharer, group): k.load(f"w_g{group}", w, (first + group) * self.size, self.size)
                for sharer in range(min(recipe.sharers, len(sums)))
                for first in [(ky * recipe.sharers + sharer) * recipe.groups]
                for group in part
            }
            values: dict[Int, Expr] = {}
            for column, group in sorted(product(range(len(sums)), part), key=lambda each: recipe.slot(*each)):  # type: ignore[arg-type, return-value]
                slot = recipe.slot(column, group)
                values[slot] = values.get(slot) or k.load(f"in_s{slot}", x, slot * self.slot_size, self.size)
                k.assign(sums[column], dot(values[slot], weights[column % recipe.sharers, group], sums[column]))
