"""Moves a group's part of the tensors between global memory and the planes that the `banded` schedule multiplies.

The staged input is [channel][row][image][column], with rows an odd number of 16-byte blocks apart so
that matrix loads meet no bank conflict. NCHW is copied as it lies. NHWC is transposed in registers:
a thread loads two neighbouring pixels and stores one word for each channel.

In a 3-D layer, adjacent slices of one volume take the place of the images.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias, TypeVar

from depthwise.ir import THREAD, Bool, Const, Int, Pointer, Type, all_of, ceil_div, lane, maximum, minimum, pack, within
from depthwise.kernels.common.accessors import Accessor, Channels, Coord, Input
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.gpu.cost import Usage, bank_passes, blocks_per_run
from depthwise.kernels.gpu.memory import Box, Copier, access_width
from depthwise.problem.layer import Problem

# The side of a matrix block, in elements.
BLOCK = 8
# The rows that one product takes, from several images if need be.
TILE_ROWS = 16
_MOST_INPUT_BLOCKS = 24
# Pixel pairs that a thread has in flight while it transposes.
_PAIRS_IN_FLIGHT = 4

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
            registers=32 + min(x_passes, _PAIRS_IN_FLIGHT) * x_width,
            arithmetic=shuffles + prologue,
            loads=shuffles + 2 * (x_passes + y_passes),
            overhead=80 + 8 * x_passes + 4 * y_passes,
            cache_cycles=warps * shuffles + lines,
            sectors=sectors,
            round_trips=0.5 + ceil_div(x_passes, _PAIRS_IN_FLIGHT),
            requests=lines,
        )


def _divides(step: int, outputs: int | None) -> bool:
    return outputs is not None and outputs % step == 0


@dataclass(frozen=True)
class _Place:
    channel: Int
    image: Int
    row: Int
    column: Int

    def __add__(self, other: "_Place") -> "_Place":
        return _Place(
            self.channel + other.channel, self.image + other.image, self.row + other.row, self.column + other.column
        )


def locate_stack(k: LayerBuilder, stack: Int, images: int) -> tuple[Int, Int]:
    """Return the first image and the first output slice of one of `Staging.stacks`."""
    if not k.problem.is_volume:
        return k.let("first_image", stack * images), 0
    run, image = k.unflatten(stack, slice_run=ceil_div(k.out_depth, images))
    return image, k.let("front", run * images)


class StagingWriter:
    def __init__(self, k: LayerBuilder, staging: Staging, copier: Copier, source: Input, place: Sequence[Int]) -> None:
        """Locate a group's part of the tensor.

        `place` has its index along each axis of the grid, and then the batch.
        """
        self.k, self.staging, self.problem, self.copier, self.source = k, staging, staging.problem, copier, source
        chunk, segment, strip, image_block = place
        rows = self.problem.rows
        self._locate(image_block)
        self.first_channel = k.let("first_channel", chunk * staging.channels)
        self.first_out_channel = k.let("first_out_channel", self.first_channel * self.problem.multiplier)
        self.top, self.left = (k.let("top", strip * staging.rows), k.let("left", segment * (staging.blocks * BLOCK)))
        self.in_top = k.let("in_top", maximum(self.top * rows.stride - rows.pad, 0))
        self.in_left = k.let("in_left", self.left * self.problem.cols.stride - staging.lead)
        self.x = k.allocate("x_staged", self.problem.dtype, staging.x_size, "shared")

    def _locate(self, stack: Int) -> None:
        self.first_image, self.front = locate_stack(self.k, stack, self.staging.images)
        self.in_front = self.k.let("in_front", self.front * self.problem.depth.stride - self.problem.depth.pad)

    def moved_to(self, stack: Int, copier: Copier) -> "StagingWriter":
        """Return the writer of the same part of other images, which uses the same staged input."""
        moved = copy.copy(self)
        moved.copier = copier
        moved._locate(stack)
        return moved

    @cached_property
    def y(self) -> Pointer:
        return self.k.allocate("y_staged", self.problem.dtype, self.staging.y_size, "shared")

    def x_index(self, channel: Int, image: Int, row: Int) -> Int:
        staging = self.staging
        index = (channel * staging.in_rows + row) * staging.x_row + image * staging.x_image
        return index + channel // 8 * staging.skew(staging.channels)

    def y_index(self, channel: Int, image: Int, row: Int) -> Int:
        staging, (channel_step, image_step, row_step) = self.staging, self.staging.y_strides
        skew = staging.skew(staging.channels * self.problem.multiplier)
        return channel * channel_step + image * image_step + row * row_step + channel // 8 * skew

    def coord(self, tensor: Accessor, image: Int, channels: Channels, row: Int, column: Int, lanes: int = 1) -> Coord:
        """Return the place in the source or the output of a row and a column in one of the group's images."""
        if not self.k.problem.is_volume:
            return Coord(self.first_image + image, channels, row, column, lanes)
        return Coord(self.first_image, channels, tensor.row_at(self.front_of(tensor) + image, row), column, lanes)

    def front_of(self, tensor: Accessor) -> Int:
        return self.in_front if tensor is self.source else self.front

    def has_image(self, tensor: Accessor, image: Int) -> Bool:
        if self.k.problem.is_volume:
            return within(self.front_of(tensor) + image, tensor.depth)
        return self.staging.images == 1 or image < self.k.batch - self.first_image

    def exists(self, tensor: Accessor, image: Int, channel: Int) -> Bool:
        """Test whether one of the group's images and input channels lies in the tensor."""
        staging, channels = self.staging, self.problem.channels
        has_channel = channels % staging.channels == 0 or channel < channels - self.first_channel
        return all_of(self.has_image(tensor, image), has_channel)

    def walk(
        self, tensor: Accessor, box: Box, width: int, corner: _Place
    ) -> Iterator[tuple[_Place, Pointer, Int, Bool]]:
        """Yield each of a thread's items, with its place in the group, its global address and whether it exists."""
        k = self.k
        start, height, length, pitch = tensor.pointer, tensor.depth * tensor.height, tensor.width, tensor.pitch
        image_step: Int = tensor.step
        if k.problem.is_volume:
            start = k.offset("volume", start, corner.image * image_step)
            corner, image_step = replace(corner, image=self.front_of(tensor)), tensor.element(0, 0, tensor.height, 0)

        def named(at: Sequence[Int]) -> _Place:
            if self.staging.is_transposed:
                return _Place(at[0] * width, at[3], at[2], at[1] * 2)
            return _Place(at[2], at[3], at[1], at[0] * width)

        def in_image(at: _Place) -> Int:
            if self.staging.is_transposed:
                return (at.row * length + at.column) * pitch + at.channel
            return (at.channel * height + at.row) * length + at.column

        coordinates, passes = box.walk(k)
        first = named(coordinates)
        pointers = {0: k.offset("global", start, (corner + first).image * image_step + in_image(corner + first))}
        for moves, is_wanted in passes:
            if moves[3] not in pointers:
                pointers[moves[3]] = k.offset("global", pointers[0], moves[3] * image_step)
            yield first + named(moves), pointers[moves[3]], in_image(named(moves)), is_wanted

    def load(self) -> None:
        zero, staging = Const(0, Type(self.problem.dtype, BLOCK)), self.staging
        self.k.store(self.x, THREAD * BLOCK + staging.zeros, zero, staging.x_image // BLOCK >= THREAD)
        self.load_planes()

    def _by_width(self, width: Int, variants: list[Staging], copy: Callable[[Staging], None]) -> None:
        """Copy with the first of the variants that rows of this width allow."""
        widest, *others = variants
        if not others:
            copy(widest)
            return
        with self.k.when(width % widest.multiple < 1):
            copy(widest)
            self.copier.flush()
        with self.k.otherwise():
            self._by_width(width, others, copy)
            self.copier.flush()

    def load_planes(self) -> None:
        self._by_width(self.source.width, self.staging.by_multiple, self._load_parts)

    @property
    def needs_halo(self) -> Bool:
        """Test whether the group must use the whole band, rather than its narrow part."""
        return not self.staging.narrow_band or maximum(self.left, self.source.width - self.staging.narrow_width) > 0

    def _load_parts(self, staging: Staging) -> None:
        inner, halo = self.staging.column_parts
        self._load_blocks(staging, inner)
        if halo:
            self.copier.flush()
            with self.k.when(self.needs_halo):
                for side in halo:
                    self._load_blocks(staging, side)
                self.copier.flush()

    def _load_blocks(self, staging: Staging, blocks: range) -> None:
        k, problem, width = self.k, self.problem, staging.widths[0]
        has_every_column = staging.has_whole_rows and staging.in_columns % BLOCK == 0
        skipped = blocks.start * BLOCK
        tensor, corner = self.source, _Place(self.first_channel, self.first_image, self.in_top, self.in_left + skipped)
        lanes = width if staging.is_transposed else 1
        for at, x, source, is_wanted in self.walk(tensor, staging.x_box(blocks), width, corner):
            iy, ix = self.in_top + at.row, corner.column + at.column
            has_row = all_of(
                self.exists(tensor, at.image, at.channel), staging.has_every_row or iy < self.source.height
            )
            is_real = [all_of(has_row, has_every_column or within(ix + side, self.source.width)) for side in (0, 1)]
            index = self.x_index(at.channel, at.image, at.row) + at.column + skipped
            # Channels beyond the tensor are staged as zeros, so the operands of any real channel will do for them.
            channels = tensor.for_channels(minimum(self.first_channel + at.channel, tensor.channels - lanes), lanes)
            first = self.coord(tensor, at.image, channels, iy, ix)
            if not staging.is_transposed:
                self.copier.stage(self.x, index, tensor, x, source, first.moved(0, 0, width), is_wanted, is_real[0])
                continue
            inside = [all_of(is_wanted, each) for each in is_real]
            raws = [k.load("pixel", x, source + side * problem.x_pitch, width, inside[side]) for side in (0, 1)]
            pixels = [tensor.transform(raws[side], first.moved(0, side), inside[side]) for side in (0, 1)]
            for offset in range(width):
                word = pack([lane(pixel, offset) for pixel in pixels])
                self.copier.put(self.x, index + offset * staging.in_rows * staging.x_row, word, is_wanted)
            self.copier.flush(beyond=_PAIRS_IN_FLIGHT * width)

    def store(self, tensor: Accessor) -> None:
        """Copy the group's finished results from shared memory to the output."""
        self._by_width(tensor.width, self.staging.by_multiple, partial(self._store, tensor))

    def _store(self, tensor: Accessor, staging: Staging) -> None:
        k, problem, width = self.k, self.problem, staging.widths[1]
        is_run = staging.has_whole_planes and not staging.is_transposed
        corner = _Place(self.first_out_channel, self.first_image, self.top, self.left)
        for at, y, destination, is_wanted in self.walk(tensor, staging.y_box, width, corner):
            oy, ox = self.top + at.row, self.left + at.column
            channel = (at.column // staging.y_strides[0] if is_run else at.channel) // problem.multiplier
            has_row = _divides(staging.rows, problem.rows.outputs) or oy < k.out_height
            has_column = staging.has_whole_rows or ox < k.out_width
            is_kept = k.let_condition(
                "is_kept", all_of(is_wanted, self.exists(tensor, at.image, channel), has_row, has_column)
            )
            index = self.y_index(at.channel, at.image, at.row) + at.column
            if not staging.is_transposed:
                k.store(y, destination, k.load("gathered", self.y, index, width, is_kept), is_kept)
                continue
            with k.when(is_kept):
                words = [k.load("word", self.y, index + offset * staging.y_strides[0], 2) for offset in range(width)]
                k.store(y, destination, pack([lane(word, 0) for word in words]))
                has_second = _divides(2, problem.cols.outputs) or ox + 1 < k.out_width
                k.store(y, destination + problem.y_pitch, pack([lane(word, 1) for word in words]), has_second)
