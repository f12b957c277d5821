"""This GPU schedule for 16-bit floats makes each filter row a banded matrix for tensor cores, in either layout.

    Y[m, ox] += Σ X[row(m, ky), ix] · T(ky)[ix, ox],   T(ky)[ix, ox] = w[ky, (ix + pad - ox·stride) / dilation]

A warp takes 16 output rows m of one channel, drawn from several images so that small maps fill
them. T is cut into 8×8 blocks; those off the band are skipped, and the rest depend only on their
distance from the diagonal, so they are read from one small table of tap pairs. A row in the padding
is read from a row of zeros. `banded_writer.py` writes the products, and `banded_staging_writer.py` the copies.

In a volume the 16 rows come from adjacent slices, and the filter's rows are counted through all its slices.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.ir import (
    Kernel,
    ceil_div,
    shared_size,
)
from depthwise.kernels.gpu.banded_staging import BLOCK, TILE_ROWS, Staging
from depthwise.kernels.gpu.banded_writer import BandedWriter
from depthwise.kernels.gpu.cost import (
    NOMINAL_BATCH,
    Estimate,
    SizeAwareRecipe,
    Usage,
    finishing_instructions,
    no_tensor_cores_reason,
    tile_extents,
)
from depthwise.kernels.gpu.memory import Box
from depthwise.kernels.recipe import Schedule, Sizes
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

_MOST_PASSES = 128
# Up to this many blocks of the band stay in registers, with the loop over filter rows unrolled.
_RESIDENT_BLOCKS = 36
# The most registers in which the next images may wait.
_MOST_HELD = 64


@dataclass(frozen=True)
class GpuBanded(SizeAwareRecipe):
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
    any_size_penalty = 0.85

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        return no_tensor_cores_reason(problem, target, takes_any_size=True)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        height = problem.rows.nominal_outputs
        widths = tile_extents(problem.cols, BLOCK, (4, 8) if problem.cols.size else (2, 4, 8))
        heights = set(tile_extents(problem.rows, 1, (32, 64) if problem.cols.size else (8, 16, 32, 64)))
        if problem.cols.size:
            heights |= {min(height, 16), min(height, 8)}
        depths = (1, 2, 4, 8) if problem.layout == "NCHW" else (8, 16, 32)
        # Images of changing sizes come in small batches.
        stacks = (1, 2, 4, 8, 16) if problem.cols.size else (1, 2, 4)
        for channels, images, rows, blocks in product(depths, stacks, sorted(heights), widths):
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
        return self.staging.x_passes() * self.staging.widths[0] if self.streams else 0

    @property
    def shared_bytes(self) -> int:
        table = 4 * self.table_channel * self.out_channels
        return shared_size(2 * self.staging.x_size) + shared_size(2 * self.staging.y_size) + shared_size(table)

    def invalid_reason(self) -> str | None:
        if reason := self.staging.invalid_reason() or self.limit_violation(self.shared_bytes):
            return reason
        if self.staging.x_passes() + self.staging.y_box.passes + self.table_box.passes > _MOST_PASSES:
            return "its threads are too few for what they stage"
        if self.streams and (not self.staging.is_transposed or self.held_registers > _MOST_HELD):
            return f"streams is for NHWC, and for images that wait in at most {_MOST_HELD} registers of each thread"
        return None

    def usage_at(self, sizes: Sizes) -> Usage:
        problem, staging, rows = self.problem, self.staging, self.problem.rows
        pairs, singles = self.matrix_products
        tiles, in_blocks = float(self.tiles), float(staging.in_blocks)
        if problem.cols.size is None:
            tiles = ceil_div(sizes.out_height * self.images, TILE_ROWS) / ceil_div(sizes.out_height, self.rows)
        if is_narrow := bool(staging.narrow_band) and sizes.width <= staging.narrow_width:
            share = len(staging.narrow_band) / len(staging.band)
            pairs, singles, in_blocks = pairs * share, singles * share, len(staging.inner_blocks)
        covered = ceil_div(TILE_ROWS, self.images) * rows.stride
        iterations = problem.depth.taps * (
            rows.taps
            if self.unrolls_rows
            else min(rows.taps, rows.products_inside() / rows.nominal_outputs + min(covered, rows.nominal_size) / 2)
        )
        own = ceil_div(self.out_channels, self.warps) * math.ceil(tiles / self.sharers)
        tasks, table_loads = self.out_channels * tiles, 0 if self.is_resident else len(self.staging.diagonals)
        variant = next(each for each in staging.by_multiple if sizes.width % each.multiple == 0)
        outputs, moved = 4 * self.blocks, variant.usage(is_narrow=is_narrow)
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
            + own * (iterations * (in_blocks / 2 + table_loads) + outputs / 2),
            overhead=moved.overhead + 4 * self.table_box.passes + own * (40 + 5 * iterations),
            cache_cycles=moved.cache_cycles
            + 3 * self.table_box.passes * self.warps
            + tasks * (iterations * (2 * in_blocks + table_loads) + outputs / 2 * staging.store_passes),
            sectors=moved.sectors + self.out_channels * problem.taps / 16,
            round_trips=moved.round_trips + self.table_box.passes / 8 + own * iterations / 25,
            requests=moved.requests,
            barriers=2,
            shared_bytes=self.shared_bytes,
            matrix_cycles=tasks * iterations * (pairs + 0.8 * singles),
        )

    def estimate_at(self, sizes: Sizes) -> Estimate:
        """Count each stack as a group. One that streams waits for memory, and fills its table, only for its first."""
        stacks = self.staging.stacks(sizes.batch, sizes.out_depth)
        estimate = super().estimate_at(sizes)
        if not self.streams or stacks <= self.streams:
            return estimate
        usage, rounds = estimate.usage, ceil_div(stacks, self.streams)
        spared = (1 - 1 / rounds) * self.table_box.passes
        usage = replace(
            usage,
            loads=usage.loads - 3 * spared,
            overhead=usage.overhead - 4 * spared,
            cache_cycles=usage.cache_cycles - 3 * spared * self.warps,
            round_trips=usage.round_trips / rounds,
        )
        moved = estimate.memory_bytes * estimate.queued * self.target.units
        return self.queue(usage, rounds * estimate.queued, moved)

    def work(self, sizes: Sizes) -> int:
        tiles = ceil_div(sizes.out_width, self.blocks * BLOCK) * ceil_div(sizes.out_height, self.rows)
        stacks = self.staging.stacks(sizes.batch, sizes.out_depth)
        return min(stacks, self.streams or stacks) * self.staging.grid[0] * tiles

    def build(self) -> Kernel:
        return BandedWriter(self).write()
