"""Moves a group's part of the tensors between global memory and the planes that `gpu_banded` multiplies.

The staged input is [channel][row][image][column], with rows an odd number of 16-byte blocks apart so
that matrix loads meet no bank conflict. NCHW is copied as it lies. NHWC is transposed in registers:
a thread loads two neighbouring pixels and stores one word for each channel.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from depthwise.ir import GROUP, THREAD, Bool, Const, Int, Type, all_of, ceil_div, lane, maximum, pack, within
from depthwise.kernels.frame import Frame
from depthwise.kernels.gpu_cost import Usage, bank_passes
from depthwise.kernels.gpu_memory import Box, Copier, access_width
from depthwise.problem import Problem
from depthwise.target import GpuTarget

# The side of a matrix block, in elements.
BLOCK = 8
# Pixel pairs that a thread has in flight while it transposes.
_PAIRS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Staging:
    """Sizes and strides, in elements, of what one group holds."""

    problem: Problem
    channels: int
    images: int
    rows: int
    blocks: int
    threads: int

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """The groups along the channels, the columns and the rows."""
        problem = self.problem
        across = ceil_div(problem.cols.nominal_outputs, self.blocks * BLOCK)
        return (ceil_div(problem.channels, self.channels), across, ceil_div(problem.rows.nominal_outputs, self.rows))

    @property
    def groups_per_image(self) -> int:
        return math.prod(self.grid)

    @property
    def is_transposed(self) -> bool:
        return self.problem.layout == "NHWC"

    @cached_property
    def lead(self) -> int:
        """Staged columns before the first output's own. Whole rows need none: their padding is off the band."""
        return 0 if self.grid[1] == 1 else ceil_div(self.problem.cols.pad, BLOCK) * BLOCK

    @cached_property
    def in_columns(self) -> int:
        cols = self.problem.cols
        return cols.nominal_size if self.grid[1] == 1 else cols.reach(self.blocks * BLOCK) + self.lead - cols.pad

    @property
    def in_blocks(self) -> int:
        return ceil_div(self.in_columns, BLOCK)

    @cached_property
    def in_rows(self) -> int:
        return min(self.problem.rows.reach(self.rows), self.problem.rows.nominal_size)

    @cached_property
    def out_columns(self) -> int:
        is_flat = self.grid[1] == 1 and not self.is_transposed
        return self.problem.cols.nominal_outputs if is_flat else self.blocks * BLOCK

    @property
    def x_image(self) -> int:
        return (self.in_blocks | 1) * BLOCK

    @property
    def x_row(self) -> int:
        return self.images * self.x_image

    def skew(self, channels: int) -> int:
        """What each eight channels are shifted by, so that a transposing warp meets every bank once."""
        return max(BLOCK, 64 // ceil_div(channels, 8) // BLOCK * BLOCK) % 64 if self.is_transposed else 0

    @property
    def zeros(self) -> int:
        """Where the row of zeros is."""
        return self.channels * self.in_rows * self.x_row + (self.channels - 1) // 8 * self.skew(self.channels)

    @property
    def x_size(self) -> int:
        return self.zeros + self.x_image + BLOCK

    @cached_property
    def y_strides(self) -> tuple[int, int, int]:
        """Between channels, images and rows. NCHW's order is the global one, for copying in long runs."""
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
        return self.grid[1:] == (1, 1) and self.rows == self.problem.rows.outputs

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The elements in each global load, and in each store."""
        problem, alignment = self.problem, self.problem.access.alignment
        channels = math.gcd(self.channels, problem.channels)
        out_channels, out_width = channels * problem.multiplier, problem.cols.nominal_outputs
        if self.is_transposed:
            return access_width(2, alignment, channels, problem.x_pitch), access_width(
                2, alignment, out_channels, problem.y_pitch
            )
        run = out_channels * self.rows * out_width if self.has_whole_planes else out_width
        return access_width(2, alignment, problem.cols.nominal_size), access_width(2, alignment, run)

    @cached_property
    def x_box(self) -> Box:
        columns = self.in_blocks * BLOCK
        if self.is_transposed:
            return Box((self.channels // self.widths[0], columns // 2, self.in_rows, self.images), self.threads)
        return Box((columns // self.widths[0], self.in_rows, self.channels, self.images), self.threads)

    @cached_property
    def y_box(self) -> Box:
        channels, width = self.channels * self.problem.multiplier, self.widths[1]
        if self.is_transposed:
            pairs = ceil_div(min(self.out_columns, self.problem.cols.nominal_outputs), 2)
            return Box((channels // width, pairs, self.rows, self.images), self.threads)
        if self.has_whole_planes:
            return Box((channels * self.y_strides[0] // width, 1, 1, self.images), self.threads)
        return Box((self.out_columns // width, self.rows, channels, self.images), self.threads)

    def usage(self) -> Usage:
        problem, (x_width, y_width) = self.problem, self.widths
        x_passes, y_passes, warps = self.x_box.passes, self.y_box.passes, self.threads / 32
        read = self.images * self.channels * self.in_rows * min(self.in_columns, problem.cols.nominal_size)
        written = self.images * self.channels * problem.multiplier * self.rows * self.out_columns
        if not self.is_transposed:
            cycles = 2 * warps * (x_passes * max(1, x_width / 2) + y_passes * max(1, y_width / 2))
            run = (
                2 * self.channels * self.rows * self.out_columns
                if self.has_whole_planes
                else 2 * self.out_columns * (self.rows if self.grid[1] == 1 else 1)
            )
            loads = x_passes * (1 + (x_width == 1)) + 2 * y_passes
            return Usage(
                32, 0, loads, 80 + 3 * (x_passes + y_passes), cycles, 2 * (read + written) * (1 + 32 / run), 1.5
            )
        shuffles = x_passes * x_width + y_passes * y_width
        pixels = (read + written / problem.multiplier) / self.channels
        sectors = max(1, 16 / self.channels) + 16 / self.channels
        return Usage(
            registers=32 + min(x_passes, _PAIRS_IN_FLIGHT) * x_width,
            arithmetic=shuffles,
            loads=shuffles + 2 * (x_passes + y_passes),
            overhead=80 + 8 * x_passes + 4 * y_passes,
            cache_cycles=warps * shuffles + pixels,
            fetched_bytes=2 * (read + written) * sectors,
            round_trips=0.5 + ceil_div(x_passes, _PAIRS_IN_FLIGHT),
        )


class StagingWriter:
    def __init__(self, k: Frame, staging: Staging, target: GpuTarget) -> None:
        self.k, self.staging, self.problem, self.copier = k, staging, staging.problem, Copier(k, target)
        chunk, segment, strip, turn = k.unflatten(
            GROUP, **dict(zip(("chunk", "segment", "strip"), staging.grid, strict=True))
        )
        rows = self.problem.rows
        self.first_image = k.let("first_image", turn * staging.images)
        self.first_channel = k.let("first_channel", chunk * staging.channels)
        self.first_out_channel = k.let("first_out_channel", self.first_channel * self.problem.multiplier)
        self.top, self.left = (k.let("top", strip * staging.rows), k.let("left", segment * (staging.blocks * BLOCK)))
        self.in_top = k.let("in_top", maximum(self.top * rows.stride - rows.pad, 0))
        self.x = k.allocate("x_staged", self.problem.dtype, staging.x_size, "shared")
        self.y = k.allocate("y_staged", self.problem.dtype, staging.y_size, "shared")

    def x_index(self, channel: Int, image: Int, iy: Int) -> Int:
        staging = self.staging
        index = (channel * staging.in_rows + iy - self.in_top) * staging.x_row + image * staging.x_image
        return index + channel // 8 * staging.skew(staging.channels)

    def y_index(self, channel: Int, image: Int, row: Int) -> Int:
        staging, (channel_step, image_step, row_step) = self.staging, self.staging.y_strides
        skew = staging.skew(staging.channels * self.problem.multiplier)
        return channel * channel_step + image * image_step + row * row_step + channel // 8 * skew

    def exists(self, image: Int, channel: Int) -> Bool:
        """Whether the group's image and input channel are in the tensor."""
        staging, channels = self.staging, self.problem.channels
        has_channel = channels % staging.channels == 0 or channel < channels - self.first_channel
        return all_of(staging.images == 1 or image < self.k.batch - self.first_image, has_channel)

    def load(self) -> None:
        k, staging, problem, width = self.k, self.staging, self.problem, self.staging.widths[0]
        zero = Const(0, Type(problem.dtype, BLOCK))
        k.store(self.x, THREAD * BLOCK + staging.zeros, zero, staging.x_image // BLOCK >= THREAD)
        x = k.offset("x_images", k.x, self.first_image * k.x_image)
        origin = k.let("in_left", self.left * problem.cols.stride - staging.lead)
        for number, (place, is_wanted) in enumerate(staging.x_box.items(k)):
            if staging.is_transposed:
                channel, column, row, image = place[0] * width, place[1] * 2, place[2], place[3]
            else:
                column, row, channel, image = place[0] * width, place[1], place[2], place[3]
            iy, ix = self.in_top + row, origin + column
            is_real = all_of(self.exists(image, channel), staging.grid[2] == 1 or iy < k.height)
            index = self.x_index(channel, image, iy) + column
            if not staging.is_transposed:
                source = image * k.x_image + (((self.first_channel + channel) * k.height + iy) * k.width + ix)
                is_whole = staging.grid[1] == 1 and staging.in_columns % BLOCK == 0
                self.copier.copy(
                    self.x, index, x, source, width, is_wanted, all_of(is_real, is_whole or within(ix, k.width))
                )
                continue
            source = image * k.x_image + ((iy * k.width + ix) * problem.x_pitch + self.first_channel + channel)
            pixels = [
                k.load(
                    "pixel",
                    x,
                    source + side * problem.x_pitch,
                    width,
                    all_of(is_wanted, is_real, within(ix + side, k.width)),
                )
                for side in (0, 1)
            ]
            for offset in range(width):
                word = pack([lane(pixel, offset) for pixel in pixels])
                self.copier.put(self.x, index + offset * staging.in_rows * staging.x_row, word, is_wanted)
            if (number + 1) % _PAIRS_IN_FLIGHT == 0:
                self.copier.flush()

    def store(self) -> None:
        k, staging, problem, width = self.k, self.staging, self.problem, self.staging.widths[1]
        y = k.offset("y_images", k.y, self.first_image * k.y_image)
        for place, is_wanted in staging.y_box.items(k):
            if staging.is_transposed:
                channel, column, row, image = place[0] * width, place[1] * 2, place[2], place[3]
            else:
                column, row, channel, image = place[0] * width, place[1], place[2], place[3]
            oy, ox, out_channel = self.top + row, self.left + column, self.first_out_channel + channel
            is_run = staging.has_whole_planes and not staging.is_transposed
            source = (column // staging.y_strides[0] if is_run else channel) // problem.multiplier
            has_row = problem.rows.nominal_outputs % staging.rows == 0 or oy < k.out_height
            has_column = staging.grid[1] == 1 or ox < k.out_width
            with k.when(all_of(is_wanted, self.exists(image, source), has_row, has_column)):
                index = self.y_index(channel, image, row) + column
                if not staging.is_transposed:
                    destination = image * k.y_image + ((out_channel * k.out_height + oy) * k.out_width + ox)
                    k.store(y, destination, k.load("gathered", self.y, index, width))
                    continue
                words = [k.load("word", self.y, index + offset * staging.y_strides[0], 2) for offset in range(width)]
                destination = image * k.y_image + ((oy * k.out_width + ox) * problem.y_pitch + out_channel)
                k.store(y, destination, pack([lane(word, 0) for word in words]))
                has_second = problem.cols.nominal_outputs % 2 == 0 or ox + 1 < k.out_width
                k.store(y, destination + problem.y_pitch, pack([lane(word, 1) for word in words]), has_second)
