"""Holds what the GPU schedules for NCHW share, in which a thread sums a tile of one plane and reads rows in vectors.

Nothing is padded: taps that lie in the padding for every tile are left out of the code, and the rest are guarded.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    Bool,
    Expr,
    Int,
    Pointer,
    all_of,
)
from depthwise.kernels.common.accessors import Coord, Input, lanes_of
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.gpu.cost import finishing_instructions
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.tiles import (
    UNROLLED_TAPS,
    Moved,
    TileCounts,
    TileRecipe,
    TileWriter,
    Tiling,
    straight_products,
    tile_sizes,
    tiling,
    unrolling_violation,
)
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import Problem


def covering_loads(places: Sequence[int], pad: int, width: int) -> list[tuple[int, int]]:
    """List aligned (place, length) loads that cover the places, each as narrow as it can be."""
    groups: dict[int, list[int]] = {}
    for place in places:
        groups.setdefault((place - pad) // width, []).append(place - pad)
    found = []
    for columns in groups.values():
        length = 1 << (columns[0] ^ columns[-1]).bit_length()
        found.append((columns[0] // length * length + pad, length))
    return found


def read_row(
    tensor: Input, name: str, pointer: Pointer, index: Int, start: Coord, guards: dict[int, Bool], pad: int, width: int
) -> dict[int, Expr]:
    """Return the value at each guarded place of a row. Place 0 is at `pointer[index]`, and at `start` in the tensor.

    The width of the loads divides the row's, so each lies wholly inside the row or wholly outside it.
    """
    values: dict[int, Expr] = {}
    for first, length in covering_loads(list(guards), pad, width):
        guard = next(guards[place] for place in range(first, first + length) if place in guards)
        loaded = tensor.k.load(f"{name}_x{first}", pointer, index + first, length, guard)
        wide = tensor.value(f"{name}_value_x{first}", loaded, start.moved(0, first, length), guard)
        values |= dict(enumerate(lanes_of(wide), first))
    return values


def plane_tiles(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """Yield the plausible (rows, columns, unroll)."""
    widths = tile_sizes(problem.cols, 32 if problem.plane_taps > 49 or problem.rows.taps == 1 else 16, is_spaced=False)
    for columns in widths:
        yield from ((rows, columns, 1) for rows in tile_sizes(problem.rows, 14) if rows * columns <= 100)
        if problem.plane_taps > 25 or columns == 1:
            yield 1, columns, 0


@dataclass(frozen=True)
class PlaneRecipe(TileRecipe):
    rows: int
    columns: int
    unroll: int  # straight-line code, rather than a loop over filter rows

    layouts = ("NCHW",)
    takes_transposed = True
    switches: ClassVar[tuple[str, ...]] = ("unroll",)

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        return tiling(self.problem.rows, self.rows), tiling(self.problem.cols, self.columns, False)

    @property
    @abstractmethod
    def alignments(self) -> tuple[int, int]:
        """Return the alignment of the planes that tiles read, and of those that they write."""

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Return the elements in a tile's loads, and in its stores."""
        cols, size = self.problem.cols, self.problem.itemsize
        step = self.columns if self.tilings[1].nominal_count > 1 else 0
        x_width = access_width(size, self.alignments[0], cols.size or 1, step * cols.stride // cols.spread)
        return x_width, access_width(size, self.alignments[1], cols.outputs or 1, self.columns)

    @property
    def shares_words(self) -> bool:
        return self.widths[1] * self.problem.itemsize < 4

    @property
    def straight_products(self) -> int:
        return straight_products(*self.tilings, self.unroll, self.unrolled_depth) * self.problem.fan_in

    def invalid_reason(self) -> str | None:
        return unrolling_violation(*self.tilings, self.problem.fan_in, self.unroll, self.unrolled_depth)

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def warp_addresses(self, down: int) -> tuple[list[int], list[int], list[int]]:
        """Return the byte offsets of the first warp's inputs and outputs, and its threads' channels."""
        problem, (rows, cols) = self.problem, self.tilings
        reads, writes, channels = [], [], []
        for thread in range(32):
            rest, column_tile = divmod(thread, cols.nominal_count)
            channel, row_tile = divmod(rest, down)
            oy, ox = rows.first_output(row_tile), column_tile * self.columns
            assert isinstance(oy, int)
            plane = channel * problem.fan_in // problem.multiplier
            iy = plane * rows.axis.nominal_size + oy * rows.axis.stride // rows.axis.spread
            reads.append((iy * cols.axis.nominal_size + ox * cols.axis.stride // cols.axis.spread) * problem.itemsize)
            writes.append(
                ((channel * rows.axis.nominal_outputs + oy) * cols.axis.nominal_outputs + ox) * problem.itemsize
            )
            channels.append(channel // self.depth_tiling.nominal_count)
        return reads, writes, channels

    @cached_property
    def thread_counts(self) -> tuple[TileCounts, float, float, float, float, float]:
        """Return the tile's counts, and then its input loads, stores, arithmetic, overhead and registers."""
        problem, cols, size = self.problem, self.tilings[1], self.problem.itemsize
        counts, (places, guarded, _) = self.counts(self.unroll), cols.counts
        loads = (
            places
            if cols.axis.taps > UNROLLED_TAPS
            else len(covering_loads(list(cols.uses), cols.axis.lead, self.widths[0]))
        )
        outputs, words = self.depth_tiling.tile * self.rows * self.columns, 1 + (size == 8)
        conversions = (size <= 2) * (counts.rows_read * places + outputs / 2)
        conversions += (ITEMSIZE[problem.weight_dtype] == 2) * counts.weights_read
        conversions += counts.rows_read * places * problem.prologue_cost
        arithmetic = (counts.products * words + conversions) * problem.fan_in
        arithmetic += outputs * finishing_instructions(problem)
        guards = counts.guarded_rows * places + (counts.rows_read - counts.guarded_rows) * guarded
        overhead = 50 + guards * size / 6 + 2 * counts.guarded_rows + 6 * counts.iterations
        registers = 20 + words * (counts.live_values + min(counts.rows_read, 2) * min(places, 40)) * problem.fan_in**0.5
        return (
            counts,
            counts.rows_read * loads * problem.fan_in,
            outputs / self.widths[1],
            arithmetic,
            overhead,
            registers,
        )


class PlaneWriter(TileWriter):
    y: Pointer
    w: Pointer

    def __init__(self, recipe: PlaneRecipe) -> None:
        super().__init__(recipe)
        self.recipe = recipe
        self.row_step, self.out_row_step, self.column_step = self.k.width, self.k.out_width, 1

    def sum(self, x: Pointer, y: Pointer, w: Pointer, image: Int, channel: Int) -> None:
        """Sum a tile of one output channel. The pointers are to where the planes' first rows are, or would be."""
        k, problem = self.k, self.problem
        self.x = k.offset("x_tile", x, self.top * self.row_step + self.ix)
        self.y = k.offset("y_tile", y, self.out_top * self.out_row_step + self.ox)
        self.w, self.start = w, [k.output.initial(channel)]
        self.out_corner = Coord(image, k.output.for_channels(channel), self.out_top, self.ox)
        sources = (channel * problem.fan_in // problem.multiplier + summed for summed in range(problem.fan_in))
        self.corners = [Coord(image, k.input.for_channels(source), self.top, self.ix) for source in sources]
        if self.recipe.unroll:
            self.sum_unrolled()
        else:
            self.sum_looped()

    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], moved: Moved) -> dict[int, list[Expr]]:
        k, lead, width = self.k, self.problem.cols.lead, self.recipe.widths[0] if moved.columns is None else 1
        starts = [corner.moved(moved.rows, moved.columns or 0) for corner in self.corners]
        planes = [
            read_row(k.input, "in", x, index + summed * k.input.pixels, start, guards, lead, width)
            for summed, start in enumerate(starts)
        ]
        return {place: [plane[place] for plane in planes] for place in guards}

    def weights(self, first: Int, tap: int) -> list[Expr]:
        k, name = self.k, f"w_y{tap // self.problem.cols.taps}_x{tap % self.problem.cols.taps}"
        steps = [k.weight_step(summed, first + tap) for summed in range(self.problem.fan_in)]
        return [k.widen(name, k.load(name, self.w, step)) for step in steps]

    def write(self, row: Int, sums: Sequence[Sequence[Expr]], guard: Bool) -> None:
        k, width = self.k, self.recipe.widths[1]
        for column in range(0, len(sums), width):
            wanted = all_of(guard, self.cols.has_output(self.ox, column, k.out_width))
            totals, at = [each[0] for each in sums[column : column + width]], self.out_corner.moved(row, column, width)
            k.store(self.y, row * self.out_row_step + column, k.output.finish_each(totals, at, wanted), wanted)
