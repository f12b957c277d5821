"""Writes the kernel of the `banded` schedule."""

from typing import TYPE_CHECKING

from depthwise.ir import (
    GROUP,
    THREAD,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    all_of,
    bitcast,
    broadcast,
    cast,
    ceil_div,
    is_nan,
    lane,
    maximum,
    minimum,
    multiply_add,
    pack,
    select,
    within,
)
from depthwise.kernels.common.accessors import lanes_of
from depthwise.kernels.common.non_finite import probed
from depthwise.kernels.common.windows import meets_tap, taps_inside
from depthwise.kernels.gpu.banded_staging import BLOCK, TILE_ROWS, Band
from depthwise.kernels.gpu.banded_staging_writer import StagingWriter
from depthwise.kernels.gpu.memory import Copier, HoldingCopier

if TYPE_CHECKING:
    from depthwise.kernels.gpu.banded import GpuBanded


class BandedWriter:
    def __init__(self, recipe: "GpuBanded") -> None:
        self.recipe, self.problem, self.staging = recipe, recipe.problem, recipe.staging
        self.k = k = recipe.builder()
        across, down = ceil_div(k.out_width, recipe.blocks * BLOCK), ceil_div(k.out_height, recipe.rows)
        place = k.unflatten(GROUP, chunk=recipe.staging.grid[0], segment=across, strip=down)
        self.first_stack = place[-1]
        self.data = StagingWriter(k, recipe.staging, Copier(k, recipe.target), k.input, place)

    def write(self) -> Kernel:
        k, recipe, data = self.k, self.recipe, self.data
        self.table = k.allocate("table", "int32", recipe.table_channel * recipe.out_channels, "shared")
        data.load()
        self.fill_table()
        data.copier.finish()
        if not recipe.streams:
            self.multiply_stack()
            data.store(k.output)
            return k.kernel
        stacks = k.let("stacks", self.staging.stacks(k.batch, k.out_depth))
        with k.loop("stack", self.first_stack, stacks, recipe.streams) as stack:
            held = HoldingCopier(k, recipe.target)
            data.moved_to(k.let("next_stack", minimum(stack + recipe.streams, stacks - 1)), held).load_planes()
            self.data = data.moved_to(stack, held)
            self.multiply_stack()
            self.data.store(k.output)
            held.finish()
        return k.kernel

    def multiply_stack(self) -> None:
        """Compute the staged output from the staged input, and wait for the whole group."""
        k, recipe, data, problem = self.k, self.recipe, self.data, self.problem
        tiles: Int = recipe.tiles
        if problem.rows.size is None:
            tiles = k.let("tiles", ceil_div(minimum(k.out_height - data.top, recipe.rows) * recipe.images, TILE_ROWS))
        self.thread, warp = k.let("warp_thread", THREAD % 32), k.let("warp", THREAD // 32)
        self.quad, self.pair = k.let("quad", self.thread // 4), k.let("pair", self.thread % 4 * 2)
        stop = k.let("stop_slot", minimum(problem.out_channels - data.first_out_channel, recipe.out_channels))
        with k.loop("slot", warp // recipe.sharers, stop, max(1, recipe.warps // recipe.sharers)) as slot:
            if recipe.warps % recipe.sharers:  # the warps left over would repeat the first ones' work
                first_tile = select(
                    warp < recipe.warps - recipe.warps % recipe.sharers, warp % recipe.sharers, recipe.tiles
                )
            else:
                first_tile = warp % recipe.sharers
            stride = problem.cols.stride
            self.pairs = k.offset(
                "pairs",
                self.table,
                slot * recipe.table_channel + self.pair + (7 - self.quad) * stride,
            )
            resident = [self.band_blocks(ky) for ky in range(problem.filter_rows)] if recipe.is_resident else []
            start = k.output.initial(data.first_out_channel + slot)
            self.out_channel = k.output.for_channels(data.first_out_channel + slot)
            with k.loop("tile", first_tile, tiles, recipe.sharers) as tile:
                self.tile(slot, tile, start, resident)
        k.barrier()

    def fill_table(self) -> None:
        """Fill the table of tap pairs.

        Entry q of a row holds the two taps that lie q and q + 1 inputs into the band.
        """
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.problem.cols
        origin = BLOCK * recipe.staging.diagonals[0] - 7 * cols.stride + cols.pad - self.staging.lead
        rotation = 1 if problem.weight_order == "taps" else 0  # how far the box's axes are rotated
        place, passes = recipe.table_box.walk(k)
        entry, ky, slot = place[rotation:] + place[:rotation]
        w = k.offset("w_row", k.w, k.weight_index(self.data.first_out_channel + slot, ky * cols.taps))
        sides: dict[int, list[tuple[Pointer, Bool]]] = {}
        for moves, is_wanted in passes:
            entry_move, ky_move, slot_move = moves[rotation:] + moves[:rotation]
            if entry_move not in sides:
                sides[entry_move] = [
                    (
                        k.offset("w_tap", w, k.weight_step(0, maximum(reach, 0) // cols.dilation)),
                        k.let_condition("is_tap", meets_tap(cols, reach)),
                    )
                    for reach in (entry + entry_move + origin, entry + entry_move + origin + 1)
                ]
            exists = all_of(is_wanted, self.data.exists(k.output, 0, (slot + slot_move) // problem.multiplier))
            index = k.weight_step(slot_move, ky_move * cols.taps)
            taps = [k.load("tap", pointer, index, 1, all_of(exists, is_tap)) for pointer, is_tap in sides[entry_move]]
            to = (slot + slot_move) * recipe.table_channel + (ky + ky_move) * recipe.table_row + entry + entry_move
            self.data.copier.put(self.table, to, bitcast(cast(pack(taps), problem.dtype), "int32"), is_wanted)
            self.data.copier.flush(beyond=8)

    def band_blocks(self, ky: Int) -> dict[int, Expr]:
        recipe = self.recipe
        return {
            diagonal: self.k.load(
                f"band_d{diagonal}",
                self.pairs,
                ky * recipe.table_row + BLOCK * (diagonal - recipe.staging.diagonals[0]),
            )
            for diagonal in recipe.staging.diagonals
        }

    def tile(self, slot: Int, tile: Int, start: Expr, resident: list[dict[int, Expr]]) -> None:
        k, recipe, data, (depth, rows, _) = self.k, self.recipe, self.data, self.problem.axes
        sums = [k.variable(f"acc_b{block}", broadcast(start, 4)) for block in range(recipe.blocks)]
        # Threads 0-15 address the 16 rows of one input block, and threads 16-31 those of its mate.
        image, row = k.unflatten(tile * TILE_ROWS + self.thread % 16, read_image=recipe.images)
        iy = k.let("iy", (data.top + minimum(row, recipe.rows - 1)) * rows.stride - rows.pad)
        side = k.let("side", 0 if recipe.pairs_rows else self.thread // 16 * BLOCK)
        first = k.let(
            "first_row", data.x_index(slot // self.problem.multiplier, image * depth.stride, iy - data.in_top) + side
        )

        def row_index(kz: Int, ky: Int, is_tap: Bool = True) -> Expr:
            below = ky * (rows.dilation * self.staging.x_row) + kz * (depth.dilation * self.staging.x_image)
            is_inside = all_of(is_tap, within(iy + ky * rows.dilation, k.height))
            return k.let("row_index", cast(select(is_inside, first + below, side + self.staging.zeros), "int32"))

        def add_rows(band: Band) -> None:
            for number, blocks in enumerate(resident):
                self.multiply(sums, band, row_index(*divmod(number, rows.taps)), blocks)
            if not resident and recipe.unrolls_rows:
                with k.loop("kz", 0, depth.taps) as kz:
                    for ky in range(rows.taps):
                        blocks = self.band_blocks(kz * rows.taps + ky)
                        self.multiply(sums, band, row_index(kz, ky), blocks)
            elif not resident:
                count = ceil_div(TILE_ROWS, recipe.images) + (TILE_ROWS % recipe.images > 0)
                reaching = taps_inside(k, "ky", rows, k.height, data.top + tile * TILE_ROWS // recipe.images, count)
                with k.loop("kz", 0, depth.taps) as kz, k.loop("ky", *reaching, 1 + recipe.pairs_rows) as each:
                    blocks = self.band_blocks(kz * rows.taps + each)
                    if recipe.pairs_rows:  # a row beyond the filter reads zeros, so any weights will do for it
                        own = k.let("own_ky", each + self.thread // 16)
                        below = self.band_blocks(kz * rows.taps + minimum(each + 1, rows.taps - 1))
                        self.multiply_two_rows(sums, band, row_index(kz, own, own < rows.taps), blocks, below)
                    else:
                        self.multiply(sums, band, row_index(kz, each), blocks)

        with k.when(data.needs_halo):
            add_rows(self.staging.band)
        with k.unless(data.needs_halo):
            add_rows(self.staging.narrow_band)
        self.finish(slot, tile, start, sums)

    def multiply(self, sums: list[Name], band: Band, index: Expr, weights: dict[int, Expr]) -> None:
        k, staging = self.k, self.staging
        staged = range(staging.in_blocks) if band is staging.band else staging.inner_blocks
        used = sorted({i - (i - staged.start) % 2 for i, _ in band})
        matrices = {
            i: k.load_matrices(f"in_b{i}", self.data.x, index + i * BLOCK, 4 if i + 1 in staged else 2) for i in used
        }
        for i, loaded in matrices.items():
            for j, total in enumerate(sums):
                if halves := [half for half in (0, 1) if (i + half, j) in band]:
                    a = [lane(loaded, 2 * half + part) for half in halves for part in (0, 1)]
                    k.matrix_product(total, a, [weights[band[i + half, j]] for half in halves], self.problem.dtype)

    def multiply_two_rows(self, sums: list[Name], band: Band, index: Expr, *weights: dict[int, Expr]) -> None:
        k = self.k
        matrices = {i: k.load_matrices(f"in_b{i}", self.data.x, index + i * BLOCK, 4) for i in dict(band.keys())}
        for (i, j), diagonal in band.items():
            k.matrix_product(sums[j], lanes_of(matrices[i]), [row[diagonal] for row in weights], self.problem.dtype)

    def finish(self, slot: Int, tile: Int, start: Expr, sums: list[Name]) -> None:
        k, recipe, staging = self.k, self.recipe, self.staging
        for half in (0, 1):
            image, row = k.unflatten(tile * TILE_ROWS + self.quad + 8 * half, image=recipe.images)
            with k.when(recipe.images * recipe.rows % TILE_ROWS == 0 or row < recipe.rows):
                y = k.offset("y_row", self.data.y, self.data.y_index(slot, image, row) + self.pair)
                probe: Expr = Const(0.0, Type("float32"))
                for block, total in enumerate(sums):
                    pair = [lane(total, 2 * half + part) for part in (0, 1)]
                    probe = k.let("probe", probed(probe, pair))
                    step = 2 - staging.out_columns % 2
                    for part in range(0, 2, step):
                        column = block * BLOCK + part
                        is_kept = column + BLOCK <= staging.out_columns or self.pair < staging.out_columns - column
                        result = self.finished(pair[part : part + step], image, row, self.pair + column)
                        k.store(y, column, result, is_kept)
                with k.when(is_nan(probe)):
                    self.recompute(slot, image, row, start)

    def finished(self, sums: list[Expr], image: Int, row: Int, column: Int) -> Expr:
        """Finish the sums of adjacent columns at a place in the group's tile, which may lie beyond the tensor."""
        k, data = self.k, self.data
        at = data.coord(k.output, image, self.out_channel, data.top + row, data.left + column, len(sums))
        has_image = data.has_image(k.output, image) if self.problem.is_volume else at.image < k.batch
        has_row = all_of(has_image, data.top + row < k.out_height)
        inside = [all_of(has_row, at.column + each < k.out_width) for each in range(len(sums))]
        return k.output.finish_each(sums, at, inside)

    def recompute(self, slot: Int, image: Int, row: Int, start: Expr) -> None:
        """Sum a row of outputs again tap by tap, since the band's zeros spread a NaN or an infinity."""
        k, data, staging, (depth, rows, cols) = self.k, self.data, self.staging, self.problem.axes
        with k.loop("output", 0, 2 * self.recipe.blocks) as output:
            column = k.let("column", output // 2 * BLOCK + output % 2 + self.pair)
            with k.when(all_of(column < staging.out_columns, data.left + column < k.out_width)):
                total = k.variable("exact", start)
                with (
                    k.loop("kz", *taps_inside(k, "kz", depth, k.depth, data.front + image)) as kz,
                    k.loop("ky", *taps_inside(k, "ky", rows, k.height, data.top + row)) as ky,
                    k.loop("kx", *taps_inside(k, "kx", cols, k.width, data.left + column)) as kx,
                ):
                    iy = (data.top + row) * rows.stride - rows.pad + ky * rows.dilation
                    place = column * cols.stride + kx * cols.dilation + (staging.lead - cols.pad)
                    source = image * depth.stride + kz * depth.dilation
                    value = k.load(
                        "in", data.x, data.x_index(slot // self.problem.multiplier, source, iy - data.in_top) + place
                    )
                    weight = k.load("weight", k.w, k.weight_index(data.first_out_channel + slot, k.tap(kz, ky, kx)))
                    k.assign(total, multiply_add(k.widen("in", value), k.widen("weight", k.rounded(weight)), total))
                k.store(data.y, data.y_index(slot, image, row) + column, self.finished([total], image, row, column))
