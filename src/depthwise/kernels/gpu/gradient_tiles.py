"""Keeps a GPU thread's sums for a block of taps, and adds one tile of outputs after another to them.

sum[ky, kx] += grad[oy, ox] · x[oy·stride + ky·dilation − pad, ox·stride + kx·dilation − pad]

A volume has the same third axis in its sums, its tiles and its blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import TypeAlias

from depthwise.ir import Bool, Const, Expr, Int, Pointer, all_of, ceil_div, multiply_add, within
from depthwise.kernels.common.accessors import Coord, Input
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.common.non_finite import has_nan
from depthwise.kernels.common.windows import origin
from depthwise.kernels.gpu.gradients import GpuGradientRecipe
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.planes import covering_loads, read_row
from depthwise.kernels.gpu.reduction import Reduction
from depthwise.kernels.gpu.tiles import Tiling, tile_sizes, tiling, unrolling_violation
from depthwise.kernels.recipe import even_splits
from depthwise.problem.layer import Problem

_MOST_SUMS = 200
# Given a row of a tile, counted through any slices, and the guards of its places: each channel's value at each place.
Read: TypeAlias = Callable[[Int, dict[int, Bool]], dict[int, list[Expr]]]


def tap_blocks(problem: Problem) -> list[tuple[int, int]]:
    """List the plausible (rows, columns) of taps for one thread."""
    rows, cols = problem.rows.taps, problem.cols.taps
    whole = [(rows, cols)] if problem.plane_taps <= 100 and max(rows, cols) <= 64 else []
    if whole and problem.plane_taps <= 49:
        return whole
    widths = {even_splits(cols, max(most, 48 // rows))[0] for most in (8, 16)}
    return sorted({*whole, *((even_splits(rows, min(48, 72 // width))[0], width) for width in widths)})


def gradient_tiles(problem: Problem, is_spaced: bool, widest: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the plausible (rows, columns, tap rows, tap columns)."""
    widths = tile_sizes(problem.cols, 32 if problem.rows.taps == 1 else widest, is_spaced)
    for rows, columns, block in product(tile_sizes(problem.rows, 8), widths, tap_blocks(problem)):
        if rows * columns <= 64:
            yield rows, columns, *block


def depth_choices(problem: Problem) -> list[dict[str, int]]:
    """List the plausible depths of a tile and of a block of taps. Slices share loads only under a deep block."""
    taps = problem.depth.taps
    depths = tile_sizes(problem.depth, 8 if problem.plane_taps == 1 else 4) if taps > 1 and problem.taps <= 125 else []
    return [{}, *({"slices": slices, "tap_slices": taps} for slices in depths)]


@dataclass(frozen=True)
class TileGradientRecipe(GpuGradientRecipe):
    rows: int  # a tile's outputs
    columns: int
    tap_rows: int  # a thread's taps
    tap_columns: int
    slices: int = field(default=1, kw_only=True)  # a tile's outputs along the depth of a volume
    tap_slices: int = field(default=1, kw_only=True)  # and a thread's taps

    @property
    def straight_products(self) -> int:
        return (
            self.slices * self.rows * self.columns * self.tap_slices * self.tap_rows * self.tap_columns * self.filters
        )

    @property
    def filters(self) -> int:
        """Count the filters that each thread serves."""
        return 1

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        rows, cols, is_spaced = self.problem.rows, self.problem.cols, self.problem.layout == "NHWC"
        return (
            tiling(rows, self.rows, True, self.tap_rows * (self.tap_rows < rows.taps)),
            tiling(cols, self.columns, is_spaced, self.tap_columns * (self.tap_columns < cols.taps)),
        )

    @cached_property
    def depth_tiling(self) -> Tiling:
        depth = self.problem.depth
        return tiling(depth, self.slices, True, self.tap_slices * (self.tap_slices < depth.taps))

    @property
    def outputs(self) -> int:
        """Count the outputs in a tile."""
        return self.slices * self.rows * self.columns

    @property
    def rows_read(self) -> int:
        return self.depth_tiling.counts[0] * self.tilings[0].counts[0]

    @property
    def blocks(self) -> int:
        return self.depth_tiling.blocks * self.tilings[0].blocks * self.tilings[1].blocks

    @property
    def sums(self) -> int:
        taps = self.depth_tiling.taps * self.tilings[0].taps * self.tilings[1].taps
        return (taps + bool(self.problem.bias_dtype)) * self.filters

    @property
    def inner_iterations(self) -> int:
        return 1 + self.outputs

    def tiles(self, out_height: Int, out_width: Int) -> Int:
        return self.tilings[0].count(out_height) * self.tilings[1].count(out_width)

    def reduction(self, owners: int, members: int) -> Reduction:
        """Plan the sum across a group. Totals are handed to threads in the order in which they lie in memory."""
        problem = self.problem
        run = self.filters if problem.weight_order == "taps" else 0
        size = max(4, problem.itemsize)
        return Reduction(owners, members, problem.layout == "NHWC", self.sums, size, self.group_size, run)

    def invalid_reason(self) -> str | None:
        if self.sums > _MOST_SUMS:
            return f"a thread would keep {self.sums} sums, and may keep {_MOST_SUMS}"
        return unrolling_violation(*self.tilings, self.filters, 1, self.depth_tiling)

    def plane_widths(self, alignment: int) -> tuple[int, int]:
        """Return the elements in an NCHW tile's loads of x, and in its loads of the gradient."""
        cols, size, across = self.problem.cols, self.problem.itemsize, self.tilings[1]
        step = self.columns * cols.stride if across.nominal_count > 1 else 0
        return (
            access_width(size, alignment, cols.size or 1, step, across.block * cols.dilation),
            access_width(size, alignment, cols.outputs or 1, self.columns),
        )

    def plane_loads(self, alignment: int) -> tuple[int, int]:
        across, (x_width, y_width) = self.tilings[1], self.plane_widths(alignment)
        row = covering_loads(list(across.uses), self.problem.cols.pad, x_width)
        return self.rows_read * len(row), self.outputs // y_width

    @cached_property
    def tile_counts(self) -> tuple[float, float, float]:
        """Count the arithmetic, the loads that need a guard and the live values, for one filter and one tile."""
        problem, (down, across) = self.problem, self.tilings
        (rows_read, guarded_rows, row_pairs), (places, guarded, pairs) = down.counts, across.counts
        slices_read, guarded_slices, slice_pairs = self.depth_tiling.counts
        guarded_rows = guarded_slices * rows_read + (slices_read - guarded_slices) * guarded_rows
        rows_read, row_pairs = slices_read * rows_read, slice_pairs * row_pairs
        outputs, words = self.outputs, 1 + (problem.itemsize == 8)
        arithmetic = (row_pairs * pairs + outputs * bool(problem.bias_dtype)) * words
        arithmetic += (problem.itemsize == 2) * (rows_read * places + outputs)
        arithmetic += rows_read * places * problem.prologue_cost
        open_rows = min(self.rows, ceil_div(down.taps, problem.rows.stride))
        if self.depth_tiling.taps > 1:  # a slice of the gradient is kept for each input slice that it meets
            open_rows = self.rows * min(self.slices, ceil_div(self.depth_tiling.taps, problem.depth.stride))
        live = (self.sums / self.filters + open_rows * self.columns + min(places, 16)) * words
        return arithmetic, guarded_rows * places + (rows_read - guarded_rows) * guarded, live


class TapSums:
    def __init__(self, k: GradientBuilder, recipe: TileGradientRecipe, block: Int) -> None:
        self.k, self.recipe, self.problem, (self.rows, self.cols) = k, recipe, k.problem, recipe.tilings
        self.depth = recipe.depth_tiling
        self.first_taps = self.corner(block)
        self.sums = {
            (kz, ky, kx): [
                k.variable(f"acc{f'_z{kz}' * (self.depth.taps > 1)}_y{ky}_x{kx}_c{each}", k.zero())
                for each in range(recipe.filters)
            ]
            for kz, ky, kx in product(range(self.depth.taps), range(self.rows.taps), range(self.cols.taps))
        }
        count = recipe.filters if k.problem.bias_dtype else 0
        self.biases = [k.variable(f"acc_bias_c{each}", k.zero()) for each in range(count)]

    def corner(self, block: Int) -> tuple[Int, Int, Int]:
        """Return the filter slice, row and column at which a block of taps begins."""
        across, down, deep, _ = self.k.unflatten(
            block, block_column=self.cols.blocks, block_row=self.rows.blocks, block_slice=self.depth.blocks
        )
        return deep * self.depth.taps, down * self.rows.taps, across * self.cols.taps

    def locate(self, row_tile: Int, column_tile: Int, slice_tile: Int = 0) -> None:
        k, (depth, rows, cols) = self.k, self.problem.axes
        self.oy = k.let_index("oy", self.rows.first_output(row_tile))
        self.ox = k.let_index("ox", self.cols.first_output(column_tile))
        self.iy = k.let_index("iy", origin(rows, self.oy) + self.first_taps[1] * rows.dilation)
        self.ix = k.let_index("ix", origin(cols, self.ox) + self.first_taps[2] * cols.dilation)
        self.oz = k.let_index("oz", self.depth.first_output(slice_tile))
        self.iz = k.let_index("iz", origin(depth, self.oz) + self.first_taps[0] * depth.dilation)
        # These are the tile's first rows, counted through the slices of a volume.
        self.top, self.out_top = k.input.row_at(self.iz, self.iy), k.grad.row_at(self.oz, self.oy)

    def add_tile(self, read_x: Read, read_grad: Read, is_clipped: bool = True) -> None:
        """Add a tile, loading each value once. Unless `is_clipped`, the readers handle the ends of rows themselves."""
        k, depth, rows, cols = self.k, self.depth, self.rows, self.cols
        inputs = {
            place: not is_clipped or k.let_condition(f"has_x{place}", cols.is_inside(self.ix, place, k.width))
            for place in cols.uses
        }
        outputs = {
            column * cols.spacing: not is_clipped or cols.has_output(self.ox, column, k.out_width)
            for column in range(cols.tile)
        }
        grads: dict[tuple[int, int], dict[int, list[Expr]]] = {}

        def fetch(slice: int, row: int) -> dict[int, list[Expr]]:
            if (slice, row) not in grads:
                exists = all_of(
                    depth.has_output(self.oz, slice, k.out_depth), rows.has_output(self.oy, row, k.out_height)
                )
                down = k.grad.row_at(slice * depth.spacing, row * rows.spacing)
                grads[slice, row] = read_grad(down, {at: all_of(exists, each) for at, each in outputs.items()})
            return grads[slice, row]

        for (source, slice_uses), (place, row_uses) in product(depth.uses.items(), rows.uses.items()):
            is_inside = all_of(depth.is_inside(self.iz, source, k.depth), rows.is_inside(self.iy, place, k.height))
            has_row = k.let_condition(f"has_y{place}", is_inside)
            values = read_x(k.input.row_at(source, place), {at: all_of(has_row, each) for at, each in inputs.items()})
            readers = [(kz, ky, fetch(slice, row)) for (slice, kz), (row, ky) in product(slice_uses, row_uses)]
            for (at, column_uses), (kz, ky, own) in product(cols.uses.items(), readers):
                for column, kx in column_uses:
                    factors = zip(self.sums[kz, ky, kx], values[at], own[column * cols.spacing], strict=True)
                    for total, value, grad in factors:
                        if not isinstance(value, Const) and not isinstance(grad, Const):
                            k.assign(total, multiply_add(value, grad, total))
        for slice, row, (each, total) in product(range(depth.tile), range(rows.tile), enumerate(self.biases)):
            own = fetch(slice, row)
            k.assign(total, total + sum((own[at][each] for at in list(outputs)[1:]), own[0][each]))

    def add_plane_tile(self, x: Pointer, y: Pointer, alignment: int, image: Int, channel: Int) -> None:
        """Add an NCHW tile of one filter. The pointers are to where the planes' first rows are, or would be."""
        k, problem, (x_width, y_width) = self.k, self.problem, self.recipe.plane_widths(alignment)
        x = k.offset("x_tile", x, self.top * k.width + self.ix)
        y = k.offset("y_tile", y, self.out_top * k.out_width + self.ox)

        def reader(name: str, tensor: Input, pointer: Pointer, corner: Coord, pad: int, width: int) -> Read:
            def read(row: Int, guards: dict[int, Bool]) -> dict[int, list[Expr]]:
                values = read_row(tensor, name, pointer, row * tensor.width, corner.moved(row, 0), guards, pad, width)
                return {place: [value] for place, value in values.items()}

            return read

        x_corner = Coord(image, k.input.for_channels(channel // problem.multiplier), self.top, self.ix)
        y_corner = Coord(image, k.grad.for_channels(channel), self.out_top, self.ox)
        self.add_tile(
            reader("in", k.input, x, x_corner, problem.cols.pad, x_width),
            reader("grad", k.grad, y, y_corner, 0, y_width),
        )

    def recompute_nans(self, each_tile: Callable[[], AbstractContextManager[Int]], first_filter: Int) -> None:
        """If a sum is a NaN, add this thread's tiles again, in the same order but without the zeros at their edges.

        `each_tile` loops over the thread's tiles. It locates each and yields its image.
        """
        k, problem, rows, cols = self.k, self.problem, self.rows, self.cols
        every = [total for totals in self.sums.values() for total in totals]
        with k.when(has_nan(k, every)):
            for total in every:
                k.assign(total, k.zero())
            with each_tile() as image, k.loop("output", 0, self.recipe.outputs) as output:
                column, row = k.unflatten(output, column=cols.tile)
                row, deeper = (
                    (row % rows.tile, row // rows.tile * self.depth.spacing) if self.depth.tile > 1 else (row, 0)
                )
                oz, iz = k.let("oz", self.oz + deeper), k.let("iz", self.iz + deeper * problem.depth.stride)
                down, across = row * rows.spacing, column * cols.spacing
                oy, ox = k.let("oy", self.oy + down), k.let("ox", self.ox + across)
                with k.when(all_of(oz < k.out_depth, oy < k.out_height, within(ox, k.out_width))):
                    iy = k.let("iy", self.iy + down * problem.rows.stride)
                    ix = k.let("ix", self.ix + across * problem.cols.stride)
                    self.add_output(image, first_filter, k.grad.row_at(oz, oy), ox, (iz, iy, ix))

    def add_output(self, image: Int, first_filter: Int, oy: Int, ox: Int, corner: tuple[Int, Int, Int]) -> None:
        """Add one output's terms to those taps that lie inside the image. The block's first tap is at `corner`."""
        k, problem, filters, (iz, iy, ix) = self.k, self.problem, self.recipe.filters, corner
        grads = [k.grad.read("grad", image, first_filter + each, oy, ox) for each in range(filters)]
        source, inputs = k.let("source", first_filter // problem.multiplier), max(1, filters // problem.multiplier)
        for (kz, ky, kx), totals in self.sums.items():
            slice = iz + kz * problem.depth.dilation
            row, column = iy + ky * problem.rows.dilation, ix + kx * problem.cols.dilation
            with k.when(all_of(within(slice, k.depth), within(row, k.height), within(column, k.width))):
                values = [
                    k.input.read("in", image, source + each, k.input.row_at(slice, row), column)
                    for each in range(inputs)
                ]
                for each, (total, grad) in enumerate(zip(totals, grads, strict=True)):
                    k.assign(total, multiply_add(values[each * inputs // filters], grad, total))

    def finish(self, reduction: Reduction, split: Int, find: Callable[[Int], tuple[Int, Int]]) -> None:
        """Add up the threads' sums and store them. `find` gives an owner's first filter and its block of taps."""
        k, problem, filters = self.k, self.problem, self.recipe.filters
        table = [*self.sums.values(), *([self.biases] if self.biases else [])]
        is_by_taps = problem.weight_order == "taps"
        values = [total for line in (table if is_by_taps else zip(*table, strict=True)) for total in line]

        def emit(owner: Int, index: Int, total: Expr) -> None:
            each, entry = (
                (index % filters, index // filters) if is_by_taps else (index // len(table), index % len(table))
            )
            first, block = find(owner)
            channel, (kz, top, left) = k.let("filter", first + each), self.corner(block)
            row = entry // self.cols.taps
            if self.depth.taps > 1:
                kz, row = k.let("kz", kz + row // self.rows.taps), row % self.rows.taps
            ky, kx = k.let("ky", top + row), k.let("kx", left + entry % self.cols.taps)
            is_tap = all_of(
                entry < len(self.sums), kz < problem.depth.taps, ky < problem.rows.taps, kx < problem.cols.taps
            )
            exists = channel < problem.filters
            with k.when(all_of(exists, is_tap)):
                k.put(split, k.splits, channel, k.tap(kz, ky, kx), total)
            if self.biases:
                with k.when(all_of(exists, entry >= len(self.sums), block < 1)):
                    k.put(split, k.splits, channel, None, total)

        reduction.write(k, values, emit)
