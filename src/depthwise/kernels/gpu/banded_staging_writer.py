"""Writes the copies between global memory and the planes that `banded_staging.py` lays out."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from depthwise.ir import THREAD, Bool, Const, Int, Pointer, Type, all_of, ceil_div, lane, maximum, minimum, pack, within
from depthwise.kernels.common.accessors import Accessor, Channels, Coord, Input
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.gpu.banded_staging import BLOCK, PAIRS_IN_FLIGHT, Staging
from depthwise.kernels.gpu.memory import Box, Copier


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
            self.copier.flush(beyond=PAIRS_IN_FLIGHT * width)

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
