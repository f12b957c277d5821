"""Locates and sums a GPU thread's register tile of outputs, in either layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from depthwise.ir import Bool, Const, Expr, Int, Name, Pointer, all_of, ceil_div, multiply_add, within
from depthwise.kernels.common.windows import each_tap, origin, taps_inside
from depthwise.kernels.gpu.cost import Estimate, GpuRecipe
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import UNIT_AXIS, Axis, Problem

# Wider filter rows are looped over, this many taps at a time.
UNROLLED_TAPS = 64
_LOOPED_TAPS = 16
# The most multiply-adds in straight-line code, which bounds the time to compile.
UNROLLED_PRODUCTS = 3600
# Measured: how much the groups of each unit can read before the first of it is evicted.
_L2_BYTES_PER_UNIT = 240 << 10


@dataclass(frozen=True)
class Tiling:
    """Cuts an axis into tiles of `tile` outputs. A `place` is an input's distance from a tile's first input."""

    axis: Axis
    tile: int
    # Space a tile's outputs one dilation apart, so that they share inputs as an undilated filter's do.
    is_spaced: bool = True
    # If not 0, a thread takes only so many taps, which begin at a run-time place in the filter.
    block: int = 0

    @property
    def taps(self) -> int:
        return self.block or self.axis.taps

    @property
    def blocks(self) -> int:
        return ceil_div(self.axis.taps, self.taps)

    @cached_property
    def spacing(self) -> int:
        axis = self.axis
        is_spaced = self.is_spaced and self.tile > 1 and axis.spread == 1
        return axis.dilation // math.gcd(axis.stride, axis.dilation) if is_spaced else 1

    def count(self, outputs: Int) -> Int:
        return ceil_div(outputs, self.tile * self.spacing) * self.spacing

    @cached_property
    def nominal_count(self) -> int:
        return ceil_div(self.axis.nominal_outputs, self.tile * self.spacing) * self.spacing

    def first_output(self, index: Int) -> Int:
        if self.spacing == 1:
            return index * self.tile
        return index // self.spacing * (self.tile * self.spacing) + index % self.spacing

    @cached_property
    def last_start(self) -> int:
        """Return the first output of the last tile."""
        return (self.nominal_count - self.spacing) * self.tile + self.spacing - 1

    def last_place(self, output: int) -> int:
        return self.axis.reach(output * self.spacing + 1) - 1

    def known_inside(self, place: int) -> bool | None:
        """Say whether a place lies in the image, or return None if that differs between tiles."""
        axis = self.axis
        if axis.size is None or self.blocks > 1:
            return None
        low = place - axis.lead
        high = low + self.last_start * axis.stride // axis.spread
        if high < 0 or low >= axis.size:
            return False
        return True if low >= 0 and high < axis.size else None

    def is_inside(self, origin: Int, place: int, size: Int) -> Bool:
        known = self.known_inside(place)
        return within(origin + place, size) if known is None else known

    def has_output(self, first: Int, output: int, outputs: Int) -> Bool:
        distance = output * self.spacing
        is_certain = self.axis.outputs is not None and self.last_start + distance < self.axis.outputs
        return is_certain or first < outputs - distance

    @cached_property
    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """Map each place that some tile reads, in order, to the (output, tap) pairs that read it."""
        return self.uses_of(self.taps, skip_padding=True)

    def uses_of(self, taps: int, skip_padding: bool) -> dict[int, list[tuple[int, int]]]:
        uses: dict[int, list[tuple[int, int]]] = {}
        for output in range(self.tile):
            for tap in range(taps):
                place = self.axis.place(output * self.spacing, tap)
                if place is not None and not (skip_padding and self.known_inside(place) is False):
                    uses.setdefault(place, []).append((output, tap))
        return dict(sorted(uses.items()))

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """Count a tile's places, those of them that need a guard, and its (output, tap) pairs."""
        if self.taps > UNROLLED_TAPS:
            reach = self.tile * self.spacing * self.axis.stride + _LOOPED_TAPS * self.axis.dilation
            places = min(self.tile * _LOOPED_TAPS, reach) * self.axis.taps // _LOOPED_TAPS
            return places, places, self.tile * self.axis.taps
        guarded = sum(self.known_inside(place) is None for place in self.uses)
        return len(self.uses), guarded, sum(map(len, self.uses.values()))


# Many candidates share a tiling, and with it what has been worked out about it.
tiling = lru_cache(maxsize=1024)(Tiling)


@dataclass(frozen=True)
class TileRecipe(GpuRecipe):
    """Gives each thread one tile of outputs."""

    # A 3-D tile's slices, in straight-line code. With 0 it has one, and loops over the filter's depth.
    slices: int = field(default=0, kw_only=True)

    @property
    @abstractmethod
    def tilings(self) -> tuple[Tiling, Tiling]:
        """Return the tilings of the rows and of the columns."""

    @cached_property
    def depth_tiling(self) -> Tiling:
        return tiling(self.problem.depth, max(1, self.slices))

    @property
    def loops_over_depth(self) -> bool:
        return self.problem.is_volume and not self.slices

    @property
    def unrolled_depth(self) -> Tiling | None:
        return None if self.loops_over_depth else self.depth_tiling

    def tile_count(self, sizes: Sizes) -> int:
        """Count the tiles of one channel in the whole batch."""
        rows, cols = self.tilings
        count = self.depth_tiling.count(sizes.out_depth) * rows.count(sizes.out_height) * cols.count(sizes.out_width)
        assert isinstance(count, int)
        return sizes.batch * count

    def estimate(self, batch: int) -> Estimate:
        """Count an input slice again for each output slice whose loop meets it after it has left the L2 cache."""
        estimate, problem, depth = super().estimate(batch), self.problem, self.problem.depth
        read = estimate.memory_bytes * (1 - problem.outputs_per_image * problem.itemsize / problem.bytes_per_image)
        if not self.loops_over_depth or read * estimate.resident <= _L2_BYTES_PER_UNIT:
            return estimate
        repeats = max(0, depth.products_inside() / depth.nominal_size - 1)
        return replace(estimate, memory_bytes=estimate.memory_bytes + read * repeats)

    def counts(self, unroll: int) -> "TileCounts":
        counts, depth = TileCounts.of(*self.tilings, unroll), self.depth_tiling
        if not self.problem.is_volume:
            return counts
        rows, cols = self.tilings
        passes = max(1, depth.axis.mean_taps) if self.loops_over_depth else 1
        read, guarded, pairs = (passes, 0, passes) if self.loops_over_depth else depth.counts
        # A slice's sums are open from its first input slice to its last, and weights are kept until their last use.
        open_slices = min(depth.tile, ceil_div(depth.axis.span, depth.axis.stride * depth.spacing))
        live = counts.live_values * min(depth.axis.taps, depth.tile * depth.axis.stride // depth.axis.spread or 1)
        if unroll and (depth.axis.taps > 1 or self.loops_over_depth):
            weights = counts.live_values - TileCounts.open_rows(rows) * cols.tile
            closing = (open_slices >= max(2, depth.axis.taps)) * (rows.tile - TileCounts.open_rows(rows))
            planes = min(depth.axis.taps, (depth.tile - 1) * depth.axis.stride + 1)
            live = weights * planes + (open_slices * rows.tile - closing) * cols.tile
        return replace(
            counts,
            products=counts.products * pairs,
            rows_read=counts.rows_read * read,
            guarded_rows=counts.rows_read * guarded + counts.guarded_rows * (read - guarded),
            weights_read=counts.weights_read * (passes if self.loops_over_depth else depth.axis.taps),
            live_values=live,
            iterations=counts.iterations * passes,
            passes=passes if unroll else 1,
        )


def slice_choices(problem: Problem) -> list[int]:
    """List the plausible values of `TileRecipe.slices`."""
    return [0, *tile_sizes(problem.depth, 8 if problem.plane_taps == 1 else 4)] if problem.is_volume else [0]


class InStrips(ABC):
    """Lets a recipe cut each plane into strips of whole rows of tiles."""

    strip: int

    @property
    @abstractmethod
    def tilings(self) -> tuple[Tiling, Tiling]: ...

    @property
    def tiles_down(self) -> int:
        """Count the rows of tiles in one strip, over all phases of the dilation."""
        return min(self.strip * self.tilings[0].spacing, self.tilings[0].nominal_count)

    @property
    def strips(self) -> int:
        return ceil_div(self.tilings[0].nominal_count, self.tiles_down)


# A row of a tile: for each column, a sum for each of the thread's channels.
Row = list[list[Name]]


class Moved(NamedTuple):
    """Says how far from a tile's first input a read begins."""

    rows: Int  # counted through the slices of a volume
    columns: Int | None = None  # None at the tile's first column, which is aligned


class TileWriter(ABC):
    """Sums a tile. A subclass says how its layout reads inputs and weights, and writes outputs."""

    def __init__(self, recipe: TileRecipe) -> None:
        self.k, self.problem, (self.rows, self.cols) = recipe.builder(), recipe.problem, recipe.tilings
        self.depth, self.loops_over_depth = recipe.depth_tiling, recipe.loops_over_depth

    def locate(self, row_tile: Int, column_tile: Int, slice_tile: Int = 0) -> None:
        k, rows, cols = self.k, self.problem.rows, self.problem.cols
        self.oy = k.let_index("oy", self.rows.first_output(row_tile))
        self.ox = k.let_index("ox", self.cols.first_output(column_tile))
        self.iy = k.let_index("iy", origin(rows, self.oy))
        self.ix = k.let_index("ix", origin(cols, self.ox))
        self.oz = k.let_index("oz", self.depth.first_output(slice_tile))
        self.iz = 0 if self.loops_over_depth else k.let_index("iz", origin(self.problem.depth, self.oz))
        # These are the tile's first rows, counted through the slices of a volume.
        self.top, self.out_top = k.input.row_at(self.iz, self.iy), k.output.row_at(self.oz, self.oy)

    # The input at (top, ix), the elements between its rows and between its columns, and each sum's start.
    x: Pointer
    row_step: Int
    column_step: int
    start: list[Expr]

    @abstractmethod
    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], moved: Moved) -> dict[int, list[Expr]]:
        """Return the value for each filter at each place in `guards`. Places are counted from x[index]."""

    @abstractmethod
    def weights(self, first: Int, tap: int) -> list[Expr]:
        """Load each filter's weight at tap `first + tap` of the flattened filter."""

    @abstractmethod
    def write(self, row: Int, sums: Sequence[Sequence[Expr]], guard: Bool) -> None:
        """Store the tile's row that is `row` outputs below its first."""

    def new_row(self, name: str) -> Row:
        return [
            [self.k.variable(f"{name}_x{column}_c{channel}", start) for channel, start in enumerate(self.start)]
            for column in range(self.cols.tile)
        ]

    def column_guards(self) -> dict[int, Bool]:
        k = self.k
        return {
            place: k.let_condition(f"has_x{place}", self.cols.is_inside(self.ix, place, k.width))
            for place in self.cols.uses
        }

    def add(self, sums: list[Name], values: list[Expr], weights: list[Expr]) -> None:
        for index, (value, weight) in enumerate(zip(values, weights, strict=True)):
            if not isinstance(value, Const):
                total = sums[index // self.problem.fan_in]
                self.k.assign(total, multiply_add(value, weight, total))

    def sum_unrolled(self) -> None:
        """Sum the tile in straight-line code that loads each input once, and stores each row when it is complete."""
        k, depth, rows, cols = self.k, self.depth, self.rows, self.cols
        columns = self.column_guards()
        sums = {
            (slice, row): self.new_row(f"acc{f'_z{slice}' * (depth.tile > 1)}_y{row}")
            for slice, row in product(range(depth.tile), range(rows.tile))
        }
        weights: dict[int, list[Expr]] = {}

        def store_rows_before(place: tuple[float, float]) -> None:
            for slice, row in [(z, y) for z, y in sums if (depth.last_place(z), rows.last_place(y)) < place]:
                exists = all_of(
                    depth.has_output(self.oz, slice, k.out_depth), rows.has_output(self.oy, row, k.out_height)
                )
                self.write(k.output.row_at(slice * depth.spacing, row * rows.spacing), sums.pop((slice, row)), exists)

        def add_slice(source: Int, has_slice: Bool, slice_uses: list[tuple[int, int]], first_tap: Int) -> None:
            """Add an input slice to each (output slice, filter slice) pair that reads it."""
            for place, row_uses in rows.uses.items():
                has_row = k.let_condition(f"has_y{place}", all_of(has_slice, rows.is_inside(self.iy, place, k.height)))
                guards = {column: all_of(has_row, guard) for column, guard in columns.items()}
                down = k.input.row_at(source, place)
                values = self.read(self.x, down * self.row_step, guards, Moved(down))
                if not self.loops_over_depth:
                    assert isinstance(source, int)
                    store_rows_before((source, place))
                for (at, column_uses), (slice, kz), (row, ky) in product(cols.uses.items(), slice_uses, row_uses):
                    for column, kx in column_uses:
                        tap = (kz * rows.axis.taps + ky) * cols.axis.taps + kx
                        if tap not in weights:
                            weights[tap] = self.weights(first_tap, tap)
                        self.add(sums[slice, row][column], values[at], weights[tap])

        if self.loops_over_depth:
            with each_tap(k, "kz", depth.axis, k.depth, self.oz) as (tap, iz):
                add_slice(iz, True, [(0, 0)], k.let("first_tap", k.tap(tap, 0, 0)))
        else:
            for source, uses in depth.uses.items():
                add_slice(source, k.let_condition(f"has_z{source}", depth.is_inside(self.iz, source, k.depth)), uses, 0)
        store_rows_before((math.inf, math.inf))

    def sum_looped(self) -> None:
        """Sum a tile of one row, with a loop over those filter rows that reach the image."""
        k, rows, cols = self.k, self.problem.rows, self.problem.cols
        sums = self.new_row("acc")
        columns = self.column_guards() if cols.taps <= UNROLLED_TAPS else {}

        def add_taps(values: dict[int, list[Expr]], uses: dict[int, list[tuple[int, int]]], first: Int) -> None:
            weights: dict[int, list[Expr]] = {}
            for place, pairs in uses.items():
                for column, kx in pairs:
                    if kx not in weights:
                        weights[kx] = self.weights(first, kx)
                    self.add(sums[column], values[place], weights[kx])

        def add_part(row: Pointer, down: Int, first: Int, kx: Int, taps: int) -> None:
            uses, shift = self.cols.uses_of(taps, skip_padding=False), k.let("shift", kx * cols.dilation)
            guards = {place: within(self.ix + shift + place, k.width) for place in uses}
            values = self.read(row, shift * self.column_step, guards, Moved(down, shift))
            add_taps(values, uses, k.let("first_tap", first + kx))

        with k.when(self.rows.has_output(self.oy, 0, k.out_height)):
            with (
                each_tap(k, "kz", self.problem.depth, k.depth, self.oz) as (kz, iz),
                k.loop("ky", *taps_inside(k, "ky", rows, k.height, self.oy)) as ky,
            ):
                down, first = k.input.row_at(iz, ky * rows.dilation), k.tap(kz, ky, 0)
                row = k.offset("x_row", self.x, down * self.row_step)
                if cols.taps <= UNROLLED_TAPS:
                    add_taps(self.read(row, 0, columns, Moved(down)), self.cols.uses, k.let("first_tap", first))
                else:
                    whole = cols.taps - cols.taps % _LOOPED_TAPS
                    with k.loop("kx", 0, whole, _LOOPED_TAPS) as kx:
                        add_part(row, down, first, kx, _LOOPED_TAPS)
                    if whole < cols.taps:
                        add_part(row, down, first, whole, cols.taps - whole)
            self.write(0, sums, True)


def straight_products(rows: Tiling, cols: Tiling, unroll: int, depth: Tiling | None = None) -> int:
    """Count the multiply-adds that are written out for one channel."""
    across = cols.counts[2] if cols.taps <= UNROLLED_TAPS else cols.tile * (_LOOPED_TAPS + cols.taps % _LOOPED_TAPS)
    return across * (rows.counts[2] if unroll else 1) * (depth.counts[2] if depth else 1)


def unrolling_violation(
    rows: Tiling, cols: Tiling, channels: int, unroll: int, depth: Tiling | None = None
) -> str | None:
    """Say why a tile cannot be written out, or return None. `depth` is absent where it is looped over."""
    if depth and depth.axis != UNIT_AXIS:
        if not unroll or depth.taps > UNROLLED_TAPS or depth.tile > 16:
            return f"slices must be at most 16, and 0 with unroll=0 or a filter deeper than {UNROLLED_TAPS} taps"
        if depth.tile % depth.axis.spread:
            return "a transposed layer's tile must be a multiple of its stride"
    if cols.tile * channels > 128 or rows.tile > 32:
        return "a tile may have at most 32 rows, and 128 sums in each"
    if rows.tile % rows.axis.spread or cols.tile % cols.axis.spread:
        return "a transposed layer's tile must be a multiple of its stride"
    if not unroll:
        return None if rows.tile == 1 == cols.axis.spread else "with unroll=0, rows and a transposed stride must be 1"
    if max(rows.taps, cols.taps) > UNROLLED_TAPS:
        return f"filters longer than {UNROLLED_TAPS} taps need unroll=0"
    if straight_products(rows, cols, unroll, depth) * channels > UNROLLED_PRODUCTS:
        return f"an unrolled tile may have at most {UNROLLED_PRODUCTS} multiply-adds"
    return None


@dataclass(frozen=True)
class TileCounts:
    """Says what summing a tile takes, for one channel."""

    products: float
    rows_read: float
    guarded_rows: float
    weights_read: float
    live_values: float
    iterations: float  # of the loop over filter rows
    passes: float = 1  # through straight-line code that is inside the loop over the filter's depth

    @staticmethod
    def open_rows(rows: Tiling) -> int:
        return min(rows.tile, ceil_div(rows.axis.taps, rows.axis.stride))

    @staticmethod
    def of(rows: Tiling, cols: Tiling, unroll: int) -> "TileCounts":
        down, across = rows.axis, cols.axis
        if unroll:
            weight_rows = min(down.taps, rows.tile * down.stride)
            weights = weight_rows * across.taps if rows.tile > 1 else min(across.taps, cols.tile * across.stride)
            live = TileCounts.open_rows(rows) * cols.tile + weights
            return TileCounts(rows.counts[2] * cols.counts[2], *rows.counts[:2], down.taps * across.taps, live, 0)
        iterations = min(down.taps, ceil_div(down.nominal_size, down.dilation))
        live = cols.tile + min(across.taps, UNROLLED_TAPS)
        return TileCounts(iterations * cols.counts[2], iterations, 0, iterations * across.taps, live, iterations)


def tile_sizes(axis: Axis, largest: int, is_spaced: bool = True) -> list[int]:
    """List the tile lengths that leave at most an eighth of their outputs unused."""
    outputs = axis.nominal_outputs
    if axis.spread > 1:  # whole strides, so that every tile meets the inputs at the same taps
        steps = Axis(axis.size, axis.outputs and ceil_div(outputs, axis.spread))
        return [size * axis.spread for size in tile_sizes(steps, max(1, largest // axis.spread))]
    if axis.outputs is None:
        return [size for size in (1, 2, 4, 8, 16, 32) if size <= largest]
    sizes = range(1, min(largest, outputs) + 1)
    covered = {size: Tiling(axis, size, is_spaced).nominal_count * size for size in sizes}
    tight = [size for size in sizes if covered[size] <= 1.15 * outputs]
    # Of sizes within a third of each other, the least wasteful stands for them all.
    return [
        size
        for size in tight
        if size in (1, 2, 4, 8)
        or not any(
            0.75 <= other / size <= 1.34 and (covered[other], -other) < (covered[size], -size) for other in tight
        )
    ]
