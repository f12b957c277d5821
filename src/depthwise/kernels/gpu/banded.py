"""This GPU schedule for 16-bit floats makes each filter row a banded matrix for tensor cores, in either layout.

    Y[m, ox] += Σ X[row(m, ky), ix] · T(ky)[ix, ox],   T(ky)[ix, ox] = w[ky, (ix + pad - ox·stride) / dilation]

A warp takes 16 output rows m of one channel, drawn from several images so that small maps fill
them. T is cut into 8×8 blocks; those off the band are skipped, and the rest depend only on their
distance from the diagonal, so they are read from one small table of tap pairs. A row in the padding
is read from a row of zeros. `banded_staging.py` moves the data in and out.

In a volume the 16 rows come from adjacent slices, and the filter's rows are counted through all its slices.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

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
    shared_size,
    within,
)
from depthwise.kernels.common.accessors import lanes_of
from depthwise.kernels.common.non_finite import probed
from depthwise.kernels.common.windows import meets_tap, taps_inside
from depthwise.kernels.gpu.banded_staging import BLOCK, TILE_ROWS, Staging, StagingWriter
from depthwise.kernels.gpu.cost import (
    NOMINAL_BATCH,
    Estimate,
    GpuRecipe,
    Usage,
    finishing_instructions,
    no_tensor_cores_reason,
    tile_extents,
)
from depthwise.kernels.gpu.memory import Box, Copier, HoldingCopier
from depthwise.kernels.recipe import Schedule, Sizes
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

_MOST_PASSES = 128
# Up to this many blocks of the band stay in registers, with the loop over filter rows unrolled.
_RESIDENT_BLOCKS = 36
# The most registers in which the next images may wait.
_MOST_HELD = 64


@dataclass(frozen=True)
class GpuBanded(GpuRecipe):
    channels: int  # a group's input channels
    images: int  # a group's images, or slices of a volume
    rows: int  # a group's output rows
    blocks: int  # a group's output columns, in eights
    warps: int
    # In NHWC, so many groups share out the batch, and load their next images during the products. 0 is one for each.
    streams: int = 0

    name = "banded"
    summary = "each filter row is a banded matrix, multiplied on tensor cores"
    layouts = ("NHWC", "NCHW")
    optional = ("streams",)
    any_size_penalty = 0.8

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        return no_tensor_cores_reason(problem, target, takes_any_size=True)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        height, widths = problem.rows.nominal_outputs, tile_extents(problem.cols, BLOCK, (4, 8))
        heights = {*tile_extents(problem.rows, 1, (32, 64)), min(height, 16), min(height, 8)}
        depths = (1, 2, 4, 8) if problem.layout == "NCHW" else (8, 16, 32)
        for channels, images, rows, blocks in product(depths, (1, 2, 4, 8, 16), sorted(heights), widths):
            channels = min(channels, problem.channels)
            tiles = ceil_div(images * rows, TILE_ROWS)
            tasks = channels * problem.multiplier * tiles
            is_full = images * rows >= 0.85 * tiles * TILE_ROWS
            if is_full and rows >= min(height, problem.rows.span) and 4 <= tasks * blocks <= 512:
                for warps in (4, 8, 16):
                    if 1 <= tasks / warps <= 16 or (warps == 4 and tasks < 4):
                        yield (plain := cls(problem, target, channels, images, rows, blocks, warps))
                        if problem.layout == "NHWC" and not plain.is_resident:
                            yield from plain.streaming()

    def streaming(self) -> Iterator[Self]:
        """Yield the same tile for as many groups as the device holds at once, if that is fewer than one for each."""
        streamed = replace(self, streams=1)
        if not streamed.invalid_reason():
            at_once = self.target.units * streamed.capacity(streamed.usage())
            if 1 <= (streams := at_once // math.prod(self.staging.grid)) * self.images < NOMINAL_BATCH:
                yield replace(self, streams=streams)

    @property
    def schedule(self) -> Schedule:
        """Name `streams` only where it is used."""
        return Schedule(self.name, **{option: value for option, value in super().schedule.options if value})

    @property
    def group_size(self) -> int:
        return 32 * self.warps

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.problem, self.channels, self.images, self.rows, self.blocks, self.group_size)

    @property
    def out_channels(self) -> int:
        return self.channels * self.problem.multiplier

    @property
    def tiles(self) -> int:
        return ceil_div(self.images * self.rows, TILE_ROWS)

    @property
    def sharers(self) -> int:
        """Count the warps that work on one channel."""
        return max(1, self.warps // self.out_channels)

    @property
    def table_row(self) -> int:
        """Count the tap pairs that a warp's threads read for one filter row."""
        return BLOCK * (self.staging.diagonals[-1] - self.staging.diagonals[0]) + 7 + 7 * self.problem.cols.stride

    @property
    def table_box(self) -> Box:
        """Share the table's entries out so that neighbouring threads read neighbouring weights."""
        row = (self.table_row, self.problem.filter_rows)
        is_by_taps = self.problem.weight_order == "taps"
        return Box((self.out_channels, *row) if is_by_taps else (*row, self.out_channels), self.group_size)

    @property
    def table_channel(self) -> int:
        return self.table_row * self.problem.filter_rows | 1

    @property
    def is_resident(self) -> bool:
        return self.problem.filter_rows * len(self.staging.diagonals) <= _RESIDENT_BLOCKS

    @property
    def unrolls_rows(self) -> bool:
        """Say whether the rows of one slice of the filter are straight-line code."""
        return self.problem.rows.taps * len(self.staging.diagonals) <= _RESIDENT_BLOCKS

    @cached_property
    def matrix_products(self) -> tuple[float, float]:
        """Count a filter row's products that are two blocks deep, and those that are one."""
        band = self.staging.band
        pairs = sum((i ^ 1, j) in band for i, j in band) / 2
        return (len(band) / 2, 0) if self.pairs_rows else (pairs, len(band) - 2 * pairs)

    @cached_property
    def pairs_rows(self) -> bool:
        """Say whether a product takes one block from each of two filter rows, which leaves no block without a mate."""
        band = self.staging.band
        return not self.unrolls_rows and any((i ^ 1, j) not in band for i, j in band)

    @property
    def held_registers(self) -> int:
        return self.staging.x_box.passes * self.staging.widths[0] if self.streams else 0

    @property
    def shared_bytes(self) -> int:
        table = 4 * self.table_channel * self.out_channels
        return shared_size(2 * self.staging.x_size) + shared_size(2 * self.staging.y_size) + shared_size(table)

    def invalid_reason(self) -> str | None:
        if reason := self.staging.invalid_reason() or self.limit_violation(self.shared_bytes):
            return reason
        if self.staging.x_box.passes + self.staging.y_box.passes + self.table_box.passes > _MOST_PASSES:
            return "its threads are too few for what they stage"
        if self.streams and (not self.staging.is_transposed or self.held_registers > _MOST_HELD):
            return f"streams is for NHWC, and for images that wait in at most {_MOST_HELD} registers of each thread"
        return None

    def usage(self) -> Usage:
        problem, staging, rows = self.problem, self.staging, self.problem.rows
        pairs, singles = self.matrix_products
        covered = ceil_div(TILE_ROWS, self.images) * rows.stride
        iterations = problem.depth.taps * (
            rows.taps
            if self.unrolls_rows
            else min(rows.taps, rows.products_inside() / rows.nominal_outputs + min(covered, rows.nominal_size) / 2)
        )
        own = ceil_div(self.out_channels, self.warps) * ceil_div(self.tiles, self.sharers)
        tasks, table_loads = self.out_channels * self.tiles, 0 if self.is_resident else len(self.staging.diagonals)
        outputs, moved = 4 * self.blocks, staging.usage()
        return Usage(
            registers=max(
                moved.registers,
                20
                + outputs
                + self.held_registers
                + 2 * staging.in_blocks
                + len(self.staging.diagonals) * (problem.filter_rows if self.is_resident else 1),
            ),
            arithmetic=moved.arithmetic
            + own * (iterations * (pairs + singles) + outputs * (2.5 + finishing_instructions(problem))),
            loads=moved.loads
            + 3 * self.table_box.passes
            + own * (iterations * (staging.in_blocks / 2 + table_loads) + outputs / 2),
            overhead=moved.overhead + 4 * self.table_box.passes + own * (40 + 5 * iterations),
            cache_cycles=moved.cache_cycles
            + 3 * self.table_box.passes * self.warps
            + tasks * (iterations * (2 * staging.in_blocks + table_loads) + outputs / 2 * staging.store_passes),
            sectors=moved.sectors + self.out_channels * problem.taps / 16,
            round_trips=moved.round_trips + self.table_box.passes / 8 + own * iterations / 25,
            requests=moved.requests,
            barriers=2,
            shared_bytes=self.shared_bytes,
            matrix_cycles=tasks * iterations * (pairs + 0.8 * singles),
        )

    def estimate(self, batch: int) -> Estimate:
        """Count each stack as a group. One that streams waits for memory, and fills its table, only for its first."""
        stacks = self.staging.stacks(batch, self.problem.depth.nominal_outputs)
        if not self.streams or stacks <= self.streams:
            return super().estimate(batch)
        usage, rounds = self.usage(), ceil_div(stacks, self.streams)
        spared = (1 - 1 / rounds) * self.table_box.passes
        usage = replace(
            usage,
            loads=usage.loads - 3 * spared,
            overhead=usage.overhead - 4 * spared,
            cache_cycles=usage.cache_cycles - 3 * spared * self.warps,
            round_trips=usage.round_trips / rounds,
        )
        return self.queue(usage, rounds * self.queued(batch), batch * self.problem.bytes_per_image)

    def work(self, sizes: Sizes) -> int:
        tiles = ceil_div(sizes.out_width, self.blocks * BLOCK) * ceil_div(sizes.out_height, self.rows)
        stacks = self.staging.stacks(sizes.batch, sizes.out_depth)
        return min(stacks, self.streams or stacks) * self.staging.grid[0] * tiles

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuBanded) -> None:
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
            with k.loop("tile", first_tile, recipe.tiles, recipe.sharers) as tile:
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

        def add_row(kz: Int, ky: Int, band: dict[int, Expr]) -> None:
            self.multiply(sums, row_index(kz, ky), band)

        for number, band in enumerate(resident):
            add_row(*divmod(number, rows.taps), band)
        if not resident and recipe.unrolls_rows:
            with k.loop("kz", 0, depth.taps) as kz:
                for ky in range(rows.taps):
                    add_row(kz, ky, self.band_blocks(kz * rows.taps + ky))
        elif not resident:
            count = ceil_div(TILE_ROWS, recipe.images) + (TILE_ROWS % recipe.images > 0)
            reaching = taps_inside(k, "ky", rows, k.height, data.top + tile * TILE_ROWS // recipe.images, count)
            with k.loop("kz", 0, depth.taps) as kz, k.loop("ky", *reaching, 1 + recipe.pairs_rows) as each:
                band = self.band_blocks(kz * rows.taps + each)
                if recipe.pairs_rows:  # a row beyond the filter reads zeros, so any weights will do for it
                    own = k.let("own_ky", each + self.thread // 16)
                    next_band = self.band_blocks(kz * rows.taps + minimum(each + 1, rows.taps - 1))
                    self.multiply_two_rows(sums, row_index(kz, own, own < rows.taps), band, next_band)
                else:
                    add_row(kz, each, band)
        self.finish(slot, tile, start, sums)

    def multiply(self, sums: list[Name], index: Expr, band: dict[int, Expr]) -> None:
        k, recipe, blocks = self.k, self.recipe, self.staging.in_blocks
        used = sorted({i - i % 2 for i, _ in recipe.staging.band})
        matrices = {
            i: k.load_matrices(f"in_b{i}", self.data.x, index + i * BLOCK, 4 if i + 1 < blocks else 2) for i in used
        }
        for i, loaded in matrices.items():
            for j, total in enumerate(sums):
                if halves := [half for half in (0, 1) if (i + half, j) in recipe.staging.band]:
                    a = [lane(loaded, 2 * half + part) for half in halves for part in (0, 1)]
                    k.matrix_product(
                        total, a, [band[recipe.staging.band[i + half, j]] for half in halves], self.problem.dtype
                    )

    def multiply_two_rows(self, sums: list[Name], index: Expr, *bands: dict[int, Expr]) -> None:
        k, joined = self.k, self.staging.band
        matrices = {i: k.load_matrices(f"in_b{i}", self.data.x, index + i * BLOCK, 4) for i in dict(joined.keys())}
        for (i, j), diagonal in joined.items():
            k.matrix_product(sums[j], lanes_of(matrices[i]), [band[diagonal] for band in bands], self.problem.dtype)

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
