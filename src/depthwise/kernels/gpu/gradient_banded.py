"""This GPU schedule computes weight gradients of 16-bit floats on tensor cores, in either layout.

    G(ky)[ix, ox] = Σ X[row(m, ky), ix] · grad[m, ox]
    w's gradient[ky, kx] = Σ G(ky)[ox·stride + kx·dilation − pad, ox]

The first sum, over output rows m of several images, is a matrix product, of which only the 8×8 blocks on
the band are made. The second runs along a diagonal, so blocks equally far from it share their accumulators,
and it is taken once, at the end. One product serves two filter rows.

In a volume the output rows come from adjacent slices, and the filter's rows are counted through all its slices.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import add
from typing import Self

from depthwise.ir import (
    GROUP,
    INT32,
    THREAD,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    all_of,
    cast,
    ceil_div,
    is_nan,
    lane,
    minimum,
    select,
    shared_size,
    shuffle,
    within,
)
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.common.non_finite import add_tap_terms
from depthwise.kernels.common.windows import taps_inside
from depthwise.kernels.gpu.banded_staging import BLOCK, TILE_ROWS, Staging
from depthwise.kernels.gpu.banded_staging_writer import StagingWriter, locate_stack
from depthwise.kernels.gpu.cost import Usage, no_tensor_cores_reason
from depthwise.kernels.gpu.gradients import GpuGradientRecipe, each_iteration, register_budget
from depthwise.kernels.gpu.memory import Copier
from depthwise.kernels.recipe import Sizes, even_splits
from depthwise.problem.layer import Axis, Problem
from depthwise.target import GpuTarget

_MOST_PASSES = 96
_MOST_SUMS = 176
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


@dataclass(frozen=True)
class GpuGradientBanded(GpuGradientRecipe):
    channels: int  # a group's input channels
    images: int  # in an iteration
    rows: int  # an iteration's output rows
    blocks: int  # an iteration's output columns, in eights
    pairs: int  # a group's filter rows, in twos
    own: int  # a warp's output channels
    sharers: int  # warps that share the rows of one channel

    name = "banded"
    summary = "tensor cores multiply rows of the input by rows of the gradient, in the blocks that a tap joins"
    layouts = ("NHWC", "NCHW")

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        return no_tensor_cores_reason(replace(problem, weight_dtype=problem.dtype), target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        height, across = problem.rows.nominal_outputs, ceil_div(problem.cols.nominal_outputs, BLOCK)
        widths = {even_splits(across, most)[0] for most in (4, 8)}
        heights = {even_splits(height, most)[0] for most in (32, 64)} | {min(height, 16), min(height, 8)}
        depths = {min(depth, problem.channels) for depth in ((1, 2, 4, 8) if problem.layout == "NCHW" else (8, 16, 32))}
        for channels, images, rows, blocks in product(
            sorted(depths), (1, 2, 4, 8, 16), sorted(heights), sorted(widths)
        ):
            one = cls(problem, target, channels, images, rows, blocks, 1, 1, 1)
            is_full = images * rows >= 0.85 * one.tiles * TILE_ROWS and rows >= min(height, problem.rows.span)
            if not is_full or not 4 <= one.out_channels * one.tiles * blocks <= 256 or one.stagings[0].invalid_reason():
                continue
            for warps, most in product((4, 8, 16), (48, 96)):
                own, sharers = ceil_div(one.out_channels, warps), min(one.tiles, max(1, warps // one.out_channels))
                pairs = even_splits(ceil_div(problem.filter_rows, 2), max(1, most // (own * one.sums)))[0]
                if pairs * 2 >= min(problem.filter_rows, 7):
                    yield replace(one, pairs=pairs, own=own, sharers=sharers)

    @property
    def out_channels(self) -> int:
        return self.channels * self.problem.multiplier

    @property
    def warps(self) -> int:
        return ceil_div(self.out_channels, self.own) * self.sharers

    @property
    def group_size(self) -> int:
        return 32 * self.warps

    @cached_property
    def stagings(self) -> tuple[Staging, Staging]:
        """Return how x and the gradient are staged. The gradient is staged as the input of a 1×1 layer would be."""
        problem, shape = self.problem, (self.images, self.rows, self.blocks, self.group_size)
        depth, rows, cols = (Axis(axis.outputs, axis.outputs) for axis in problem.axes)
        access = replace(problem.access, x_pitch=problem.y_pitch)
        grad = replace(
            problem,
            channels=problem.filters,
            multiplier=1,
            depth=depth,
            rows=rows,
            cols=cols,
            access=access,
            prologue=(),
        )
        return Staging(problem, self.channels, *shape), Staging(grad, self.out_channels, *shape)

    @property
    def tiles(self) -> int:
        return ceil_div(self.images * self.rows, TILE_ROWS)

    @property
    def diagonals(self) -> range:
        found = self.stagings[0].diagonals
        return range(found[0], found[-1] + 1)

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.problem.filter_rows, 2 * self.pairs)

    @property
    def parts(self) -> int:
        return self.stagings[0].grid[0] * self.row_blocks

    @property
    def sums(self) -> int:
        return 4 * self.own * self.pairs * len(self.diagonals)

    def iterations(self, sizes: Sizes) -> int:
        _, across, down = self.stagings[0].grid
        return self.stagings[0].stacks(sizes.batch, sizes.out_depth) * across * down

    def partial_rows(self, splits: int) -> int:
        return splits * self.sharers

    @property
    def shared_bytes(self) -> int:
        staged = sum(shared_size(2 * staging.x_size) for staging in self.stagings)
        return staged + 4 * self.warps * len(self.diagonals) * BLOCK * BLOCK

    def invalid_reason(self) -> str | None:
        if reason := self.stagings[0].invalid_reason() or self.limit_violation(self.shared_bytes):
            return reason
        if self.out_channels % self.own or self.sums > _MOST_SUMS:
            return f"own must divide a group's output channels, and a thread may keep at most {_MOST_SUMS} sums"
        passes = sum(staging.x_passes() for staging in self.stagings)
        return "its threads are too few for what they stage" if passes > _MOST_PASSES else None

    def usage(self) -> Usage:
        (staging, _), rows = self.stagings, self.problem.rows
        x, grad = (each.usage(stores=False) for each in self.stagings)
        inside = rows.products_inside() / rows.nominal_outputs + TILE_ROWS / self.images * rows.stride / 2
        pairs = self.pairs * min(1, inside / rows.taps if self.skips_rows else 1)
        products = pairs * len(staging.band) + self.blocks * bool(self.problem.bias_dtype)
        loads = pairs * staging.in_blocks + self.blocks / 2
        own, tasks = self.own * ceil_div(self.tiles, self.sharers), self.out_channels * self.tiles
        needed = self.sums + 4 * self.own + max(x.registers + 8, 36 + 2 * self.blocks)
        budget = min(register_budget(needed), self.target.registers_per_unit // self.group_size // 8 * 8)
        return Usage(
            registers=budget,
            register_budget=budget,
            arithmetic=(x.arithmetic + grad.arithmetic + own * products) + 40 * max(0, needed - budget),
            loads=x.loads + grad.loads + own * loads,
            overhead=x.overhead + grad.overhead - 80 + own * (20 + 4 * pairs),
            cache_cycles=x.cache_cycles + grad.cache_cycles + 4 * tasks * loads,
            sectors=x.sectors + grad.sectors,
            requests=x.requests + grad.requests,
            round_trips=x.round_trips + (grad.round_trips - 1) * staging.is_transposed + own * pairs / 25,
            barriers=2,
            shared_bytes=self.shared_bytes,
            matrix_cycles=tasks * products,
        )

    @property
    def skips_rows(self) -> bool:
        """Say whether it pays to ask which filter rows reach the image."""
        rows = self.problem.rows
        return self.problem.depth.taps == 1 and rows.span > max(7, rows.nominal_size // 4)

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuGradientBanded) -> None:
        self.recipe, self.problem, self.staging = recipe, recipe.problem, recipe.stagings[0]
        self.k = k = recipe.begin(GradientBuilder)
        self.chunk, block, self.split = k.unflatten(GROUP, chunk=self.staging.grid[0], block=recipe.row_blocks)
        self.first_ky = k.let("first_ky", block * (2 * recipe.pairs))
        self.thread, self.warp = k.let("warp_thread", THREAD % 32), k.let("warp", THREAD // 32)
        self.sharer, team = k.unflatten(self.warp, sharer=recipe.sharers)
        self.slots = [k.let("slot", team * recipe.own + each) for each in range(recipe.own)]
        self.sums = [
            {
                (pair, diagonal): k.variable(f"acc_c{each}_y{2 * pair}_d{diagonal}", k.zero(4))
                for pair, diagonal in product(range(recipe.pairs), recipe.diagonals)
            }
            for each in range(recipe.own)
        ]
        self.biases = [k.variable("acc_bias", k.zero(4)) for _ in range(recipe.own) if self.problem.bias_dtype]

    def write(self) -> Kernel:
        k, recipe, (_, across, down) = self.k, self.recipe, self.staging.grid
        copier = Copier(k, recipe.target)
        with each_iteration(k, self.split, self.staging.stacks(k.batch, k.out_depth) * (across * down)) as iteration:
            place = [self.chunk, *k.unflatten(iteration, segment=across, strip=down)]
            self.x, self.grad = (
                StagingWriter(k, staging, copier, tensor, place)
                for staging, tensor in zip(recipe.stagings, (k.input, k.grad), strict=True)
            )
            self.x.load()
            self.grad.load()
            copier.finish()
            with k.loop("tile", self.sharer, recipe.tiles, recipe.sharers) as tile:
                for each in range(recipe.own):
                    self.add_tile(each, tile)
            k.barrier()
        self.finish()
        return k.kernel

    def add_tile(self, each: int, tile: Int) -> None:
        k, recipe, (depth, rows, _), x, staging = self.k, self.recipe, self.problem.axes, self.x, self.staging
        slot, dtype, grad_staging = self.slots[each], self.problem.dtype, recipe.stagings[1]
        # Threads 0-15 address the 16 rows of one block of the gradient, and threads 16-31 those of the next.
        image, row = k.unflatten(tile * TILE_ROWS + self.thread % 16, grad_image=recipe.images)
        index = select(row < grad_staging.in_rows, self.grad.x_index(slot, image, row), grad_staging.zeros)
        index = k.let("grad_index", cast(index, "int32") + self.thread // 16 * BLOCK)
        grads = []
        for block in range(0, grad_staging.in_blocks, 2):
            count = 2 * min(2, grad_staging.in_blocks - block)
            loaded = k.load_matrices(f"grad_b{block}", self.grad.x, index + block * BLOCK, count, is_transposed=True)
            grads += [[lane(loaded, first), lane(loaded, first + 1)] for first in range(0, count, 2)]
        for grad in grads if self.biases else ():
            k.matrix_product(self.biases[each], [Const(_ONES[dtype], INT32)] * 4, grad, dtype)

        # In the input, alternate eights of threads address the two filter rows.
        image, row = k.unflatten(tile * TILE_ROWS + self.thread % 8 + self.thread // 16 * 8, in_image=recipe.images)
        ky = k.let("ky", self.first_ky + self.thread // 8 % 2)
        iy = k.let("iy", (x.top + row) * rows.stride - rows.pad + ky * rows.dilation)
        first = k.let("first_row", x.x_index(slot // self.problem.multiplier, image * depth.stride, iy - x.in_top))
        has_row = k.let_condition("has_row", all_of(row < recipe.rows, x.top + row < k.out_height))
        reached = ceil_div(TILE_ROWS, recipe.images) + (TILE_ROWS % recipe.images > 0)
        low, high = taps_inside(k, "ky", rows, k.height, x.top + tile * TILE_ROWS // recipe.images, reached)
        for pair in range(recipe.pairs):
            top = self.first_ky + 2 * pair
            with k.when(not recipe.skips_rows or all_of(top + 1 >= low, top < high)):
                # Each slice of the filter begins again at its first row.
                kz = k.let("kz", (ky + 2 * pair) // rows.taps) if depth.taps > 1 else 0
                down = 2 * pair * rows.dilation - kz * (rows.taps * rows.dilation)
                is_inside = all_of(has_row, ky + 2 * pair < self.problem.filter_rows, within(iy + down, k.height))
                source = first + down * staging.x_row + kz * (depth.dilation * staging.x_image)
                index = k.let("row_index", cast(select(is_inside, source, staging.zeros), "int32"))
                inputs = {
                    i: k.load_matrices(f"in_b{i}", x.x, index + i * BLOCK, 4, is_transposed=True)
                    for i in sorted({i for i, _ in staging.band})
                }
                for (i, j), diagonal in staging.band.items():
                    words = [lane(inputs[i], word) for word in range(4)]
                    k.matrix_product(self.sums[each][pair, diagonal], words, grads[j], dtype)

    def finish(self) -> None:
        """Store the sums.

        For each filter row, a warp lays its blocks out as [input][output] and adds up their diagonals.
        """
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.problem.cols
        places = len(recipe.diagonals) * BLOCK
        every = k.allocate("blocks", "float32", recipe.warps * places * BLOCK, "shared")
        blocks = k.offset("own_blocks", every, self.warp * (places * BLOCK))
        row, rows = k.let("partial_row", self.split * recipe.sharers + self.sharer), k.splits * recipe.sharers

        def lay_out(totals: list[Name], half: int) -> None:
            k.barrier()
            for block, total in enumerate(totals):
                k.store(blocks, block * BLOCK * BLOCK + self.thread * 2, shuffle(total, [2 * half, 2 * half + 1]))
            k.barrier()

        probe, downs = k.variable("probe", k.zero()), min(2 * recipe.pairs, problem.filter_rows)
        for each, slot in enumerate(self.slots):
            channel = k.let("channel", self.chunk * recipe.out_channels + slot)
            exists = channel < problem.filters
            for down in range(downs):
                lay_out([self.sums[each][down // 2, diagonal] for diagonal in recipe.diagonals], down % 2)
                ky = self.first_ky + down
                with k.when(all_of(exists, ky < problem.filter_rows)), k.loop("kx", self.thread, cols.taps, 32) as kx:
                    first = k.let(
                        "place", kx * cols.dilation + self.staging.lead - cols.pad - BLOCK * recipe.diagonals[0]
                    )
                    parts = [
                        k.load("part", blocks, place * BLOCK + ox, 1, within(place, places))
                        for ox in range(BLOCK)
                        for place in [first + ox * cols.stride]
                    ]
                    total = k.let("total", reduce(add, parts))
                    k.assign(probe, probe + total)
                    k.put(row, rows, channel, ky * cols.taps + kx, total)
            if self.biases:
                lay_out([self.biases[each]], 0)
                with k.when(all_of(exists, self.thread < 1, self.first_ky < 1)):
                    parts = [k.load("part", blocks, ox) for ox in range(BLOCK)]
                    k.put(row, rows, channel, None, k.let("total", reduce(add, parts)))
        # A thread that has stored a NaN stores all its taps again.
        with k.when(is_nan(probe)), k.loop("entry", 0, recipe.own * downs) as entry:
            below, later = k.unflatten(entry, below=downs)
            channel = k.let("channel", self.chunk * recipe.out_channels + self.slots[0] + later)
            ky = k.let("ky", self.first_ky + below)
            with (
                k.when(all_of(channel < problem.filters, ky < problem.filter_rows)),
                k.loop("kx", self.thread, cols.taps, 32) as kx,
            ):
                k.put(row, rows, channel, ky * cols.taps + kx, self.exact_sum(channel, ky, kx))

    def exact_sum(self, channel: Int, ky: Int, kx: Int) -> Expr:
        """Sum this warp's share of one tap's gradient from global memory, with no zeros among its terms."""
        k, recipe, (_, across, down) = self.k, self.recipe, self.staging.grid
        total, width, (depth, rows, _) = k.variable("exact", k.zero()), recipe.blocks * BLOCK, self.problem.axes
        kz, ky = (ky // rows.taps, ky % rows.taps) if depth.taps > 1 else (0, ky)
        with each_iteration(k, self.split, self.staging.stacks(k.batch, k.out_depth) * (across * down)) as iteration:
            segment, strip, images = k.unflatten(iteration, segment=across, strip=down)
            with (
                k.loop("tile", self.sharer, recipe.tiles, recipe.sharers) as tile,
                k.loop("line", tile * TILE_ROWS, minimum((tile + 1) * TILE_ROWS, recipe.images * recipe.rows)) as line,
            ):
                image, row = k.unflatten(line, image=recipe.images)
                if self.problem.is_volume:
                    volume, front = locate_stack(k, images, recipe.images)
                    image, oz = volume, k.let("oz", front + image)
                else:
                    image, oz = k.let("image", images * recipe.images + image), 0
                corner, iz = (
                    (strip * recipe.rows + row, segment * width),
                    oz * depth.stride - depth.pad + kz * depth.dilation,
                )
                with k.when(all_of(image < k.batch, oz < k.out_depth, within(iz, k.depth))):
                    add_tap_terms(
                        k, total, image, k.let_index("filter", channel), (ky, kx), corner, (1, width), (iz, oz)
                    )
        return total
