"""Lays out a group's part of the tensors as the planes that the `banded` schedule multiplies.

The staged input is [channel][row][image][column], with rows an odd number of 16-byte blocks apart so
that matrix loads meet no bank conflict. NCHW is copied as it lies. NHWC is transposed in registers:
a thread loads two neighbouring pixels and stores one word for each channel.

In a 3-D layer, adjacent slices of one volume take the place of the images.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

from depthwise.ir import Int, ceil_div
from depthwise.kernels.gpu.cost import Usage, bank_passes, blocks_per_run
from depthwise.kernels.gpu.memory import Box, access_width
from depthwise.problem.layer import Problem

# The side of a matrix block, in elements.
BLOCK = 8
# The rows that one product takes, from several images if need be.
TILE_ROWS = 16
_MOST_INPUT_BLOCKS = 24
# Pixel pairs that a thread has in flight while it transposes.
PAIRS_IN_FLIGHT = 4

IntT = TypeVar("IntT", int, Int)
Band: TypeAlias = dict[tuple[int, int], int]


@dataclass(frozen=True)
class Staging:
    """Holds the sizes and strides, in elements, of what one group stages."""

    problem: Problem
    channels: int
    images: int
    rows: int
    blocks: int
    threads: int
    # What divides a row's width, where that is known only at run time.
    multiple: int = 1

    @cached_property
    def by_multiple(self) -> list["Staging"]:
        """List the variants that a kernel chooses among by the rows' width, from the widest copies down."""
        problem = self.problem
        widest = access_width(2, problem.access.image_alignment or 1) if problem.cols.size is None else 1
        return [*(replace(self, multiple=each) for each in (8, 4, 2) if each <= widest), self]

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """Count the groups along the channels, the columns and the rows, for an image of the nominal size."""
        problem = self.problem
        across = ceil_div(problem.cols.nominal_outputs, self.blocks * BLOCK)
        return (ceil_div(problem.channels, self.channels), across, ceil_div(problem.rows.nominal_outputs, self.rows))

    @property
    def has_whole_rows(self) -> bool:
        return self.problem.cols.size is not None and self.grid[1] == 1

    @property
    def has_every_row(self) -> bool:
        return self.problem.rows.size is not None and self.grid[2] == 1

    @property
    def real_columns(self) -> int:
        """Return the most of a group's output columns that can lie in the image."""
        return min(self.blocks * BLOCK, self.problem.cols.outputs or self.blocks * BLOCK)

    @cached_property
    def band(self) -> Band:
        """Map each (input block, output block) pair that a tap joins to its distance from the diagonal."""
        cols = self.problem.cols
        joined = {
            (place // BLOCK, ox // BLOCK)
            for ox in range(self.real_columns)
            for start in [ox * cols.stride + self.lead - cols.pad]
            for place in range(start, start + cols.span, cols.dilation)
            if 0 <= place < self.in_columns
        }
        return {(i, j): i - j * cols.stride for i, j in sorted(joined)}

    @property
    def narrow_width(self) -> int:
        """Return the width of the image whose outputs just fill a group's blocks."""
        return self.blocks * BLOCK * self.problem.cols.stride

    @property
    def inner_blocks(self) -> range:
        """Return the input blocks that such an image fills. The others are the halo."""
        return range(self.lead // BLOCK, min((self.lead + self.narrow_width) // BLOCK, self.in_blocks))

    @cached_property
    def narrow_band(self) -> Band:
        """Return the part of a size-generic band that needs no halo, or nothing if there is no such part."""
        band = {(i, j): diagonal for (i, j), diagonal in self.band.items() if i in self.inner_blocks}
        return band if self.problem.cols.size is None and band != self.band else {}

    @property
    def column_parts(self) -> tuple[range, list[range]]:
        """Return the input blocks that are always staged, and those that a narrow image does without."""
        if self.is_transposed or not self.narrow_band:
            return range(self.in_blocks), []
        inner = self.inner_blocks
        return inner, [side for side in (range(inner.start), range(inner.stop, self.in_blocks)) if side]

    @cached_property
    def diagonals(self) -> list[int]:
        return sorted(set(self.band.values()))

    def invalid_reason(self) -> str | None:
        if self.blocks > 16 or self.images > 64 or self.in_blocks > _MOST_INPUT_BLOCKS or self.problem.cols.taps > 256:
            return f"a group may have at most 64 images, 16 blocks of outputs and {_MOST_INPUT_BLOCKS} of inputs"
        return None if self.band else "no window reaches the image"

    @property
    def is_transposed(self) -> bool:
        return self.problem.layout == "NHWC"

    @cached_property
    def lead(self) -> int:
        """Count the staged columns before the first output's own.

        Whole rows need none, as their padding is off the band.
        """
        return 0 if self.has_whole_rows else ceil_div(self.problem.cols.pad, BLOCK) * BLOCK

    @cached_property
    def in_columns(self) -> int:
        cols = self.problem.cols
        return cols.nominal_size if self.has_whole_rows else cols.reach(self.blocks * BLOCK) + self.lead - cols.pad

    @property
    def in_blocks(self) -> int:
        return ceil_div(self.in_columns, BLOCK)

    @cached_property
    def in_rows(self) -> int:
        reach = self.problem.rows.reach(self.rows)
        return min(reach, self.problem.rows.size or reach)

    @cached_property
    def out_columns(self) -> int:
        is_flat = self.has_whole_rows and not self.is_transposed
        return self.problem.cols.nominal_outputs if is_flat else self.blocks * BLOCK

    @property
    def x_image(self) -> int:
        return (self.in_blocks | 1) * BLOCK

    @property
    def in_images(self) -> int:
        return self.problem.depth.reach(self.images)

    @property
    def x_row(self) -> int:
        """Return the staged input's stride between rows. A matrix that spans several meets each bank once."""
        needed = self.in_images * self.x_image
        return needed + (self.images * self.x_image - needed) % (8 * BLOCK) * (self.images % 8 > 0)

    def stacks(self, batch: IntT, out_depth: IntT) -> IntT:
        """Count the runs of images, or of slices, that groups take."""
        return batch * ceil_div(out_depth, self.images) if self.problem.is_volume else ceil_div(batch, self.images)

    def skew(self, channels: int) -> int:
        """Return the shift of each eight channels that lets a transposing warp meet every bank once."""
        return max(BLOCK, 64 // ceil_div(channels, 8) // BLOCK * BLOCK) % 64 if self.is_transposed else 0

    @property
    def zeros(self) -> int:
        """Return the index of the row of zeros."""
        return self.channels * self.in_rows * self.x_row + (self.channels - 1) // 8 * self.skew(self.channels)

    @property
    def x_size(self) -> int:
        return self.zeros + self.x_image + BLOCK

    @cached_property
    def y_strides(self) -> tuple[int, int, int]:
        """Return the staged output's strides between channels, images and rows.

        NCHW keeps the order of global memory, so that it can be copied in long runs.
        """
        if self.is_transposed:
            image = (self.blocks | 1) * BLOCK
            return self.rows * self.images * image, image, self.images * image
        channel = self.rows * self.out_columns
        least = ceil_div(self.channels * self.problem.multiplier * channel, BLOCK) * BLOCK
        options = [(channel, image, self.out_columns) for image in range(least, least + 64, BLOCK)]
        return min(options, key=self._store_passes)

    def _store_passes(self, strides: tuple[int, int, int]) -> int:
        rows = [quad % self.images * strides[1] + quad // self.images * strides[2] for quad in range(8)]
        return bank_passes([2 * (row + pair) for row in rows for pair in range(0, BLOCK, 2)], 4)

    @property
    def store_passes(self) -> int:
        return self._store_passes(self.y_strides) * (1 + self.out_columns % 2)

    @property
    def y_size(self) -> int:
        channels = self.channels * self.problem.multiplier
        if self.is_transposed:
            return channels * self.y_strides[0] + (channels - 1) // 8 * self.skew(channels)
        return self.images * self.y_strides[1]

    @property
    def has_whole_planes(self) -> bool:
        return self.has_whole_rows and self.rows == self.problem.rows.outputs and not self.problem.is_volume

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Return the elements in each global load, and in each global store."""
        problem, alignment = self.problem, max(self.problem.access.alignment, 2 * self.multiple)
        channels = math.gcd(self.channels, problem.channels)
        out_channels, out_width = channels * problem.multiplier, problem.cols.outputs or self.multiple
        if self.is_transposed:
            return access_width(2, alignment, channels, problem.x_pitch), access_width(
                2, alignment, out_channels, problem.y_pitch
            )
        run = out_channels * self.rows * out_width if self.has_whole_planes else out_width
        return access_width(2, alignment, problem.cols.size or self.multiple), access_width(2, alignment, run)

    def x_passes(self, is_narrow: bool = False) -> int:
        inner, halo = self.column_parts
        return sum(self.x_box(blocks).passes for blocks in (inner, *halo * (not is_narrow)))

    def x_box(self, blocks: range) -> Box:
        columns = len(blocks) * BLOCK
        if self.is_transposed:
            return Box((self.channels // self.widths[0], columns // 2, self.in_rows, self.in_images), self.threads)
        return Box((columns // self.widths[0], self.in_rows, self.channels, self.in_images), self.threads)

    @cached_property
    def y_box(self) -> Box:
        channels, width = self.channels * self.problem.multiplier, self.widths[1]
        if self.is_transposed:
            pairs = ceil_div(self.real_columns, 2)
            return Box((channels // width, pairs, self.rows, self.images), self.threads)
        if self.has_whole_planes:
            return Box((channels * self.y_strides[0] // width, 1, 1, self.images), self.threads)
        return Box((self.out_columns // width, self.rows, channels, self.images), self.threads)

    def usage(self, stores: bool = True, is_narrow: bool = False) -> Usage:
        problem, (x_width, y_width) = self.problem, self.widths
        x_passes, y_passes, warps = self.x_passes(is_narrow), self.y_box.passes * stores, self.threads / 32
        read = self.in_images * self.channels * self.in_rows * min(self.in_columns, problem.cols.nominal_size)
        written = stores * self.images * self.channels * problem.multiplier * self.rows * self.out_columns
        if self.is_transposed:
            run, step, shuffles = 2 * self.channels, 2 * problem.x_pitch, x_passes * x_width + y_passes * y_width
        else:
            planes = self.channels if self.has_whole_planes else 1
            run, step = (
                2 * self.out_columns * (self.rows * planes if self.has_whole_rows else 1),
                2 * problem.cols.nominal_size,
            )
        prologue = read / self.threads * problem.prologue_cost
        runs = 2 * (read + written) / run
        sectors, lines = (runs * blocks_per_run(run, math.gcd(run, step), block) for block in (32, 128))
        if not self.is_transposed:
            return Usage(
                registers=32,
                arithmetic=prologue,
                loads=x_passes * (1 + (x_width == 1)) + 2 * y_passes,
                overhead=80 + 3 * (x_passes + y_passes),
                cache_cycles=2 * warps * (x_passes * max(1, x_width / 2) + y_passes * max(1, y_width / 2)),
                sectors=sectors,
                round_trips=1.5,
                requests=lines,
            )
        return Usage(
            registers=32 + min(x_passes, PAIRS_IN_FLIGHT) * x_width,
            arithmetic=shuffles + prologue,
            loads=shuffles + 2 * (x_passes + y_passes),
            overhead=80 + 8 * x_passes + 4 * y_passes,
            cache_cycles=warps * shuffles + lines,
            sectors=sectors,
            round_trips=0.5 + ceil_div(x_passes, PAIRS_IN_FLIGHT),
            requests=lines,
        )
