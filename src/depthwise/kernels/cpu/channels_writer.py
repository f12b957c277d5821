"""Writes the kernel of the `channels` schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    ZERO_LANE,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    all_of,
    as_expr,
    ceil_div,
    differs,
    maximum,
    minimum,
    resize,
    select,
    shuffle,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.windows import each_tap, origin, taps_inside, taps_met
from depthwise.kernels.cpu.prefetching import Run, prefetch_share
from depthwise.kernels.cpu.slices import SliceRing
from depthwise.kernels.cpu.tiles import CACHE_LINE, accumulate, chunks, exceeds_caches

if TYPE_CHECKING:
    from depthwise.kernels.cpu.channels import CpuChannels

# Wider filter rows are looped over rather than unrolled.
UNROLLED_TAPS = 64
# Larger filters take long enough for memory to keep up unaided.
_PREFETCHED_TAPS = 49


class Writer:
    def __init__(self, recipe: "CpuChannels") -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = ConvolutionBuilder(recipe, "int64")

    def write(self) -> Kernel:
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        if recipe.stage_weights:
            count = recipe.block * self.problem.taps * recipe.lanes
            self.staged_weights = k.allocate("staged_weights", k.accumulator, count, "scratch")
            staged_block = k.variable("staged_block", Const(-1, k.index))
        can_prefetch = not recipe.strip and recipe.phases.count == 1 and self.problem.taps <= _PREFETCHED_TAPS
        self.is_streaming = recipe.has_ring or (can_prefetch and exceeds_caches(k))
        tiles = k.let("tiles", ceil_div(k.out_width, recipe.columns * recipe.phases.count))
        self.ring = SliceRing(k) if recipe.strip else None
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            image, block, self.oz, strip, segment = self.place(item, ceil_div(tiles, recipe.segment_tiles))
            self.image, self.first_vector = image, k.let("first_vector", block * recipe.block)
            if recipe.stage_weights:
                with k.when(differs(staged_block, block)):
                    self.stage_weights()
                    k.assign(staged_block, as_expr(block, k.index))
            first = k.let("first_tile", segment * recipe.segment_tiles)
            row_block, row_phase = k.unflatten(strip, row_block=ceil_div(k.out_height, recipe.item_rows))
            top = k.let("first_row", row_block * recipe.item_rows + (row_phase if recipe.row_phases > 1 else 0))
            if self.problem.is_volume:  # the spare items of the last band and slab get no rows
                exists = all_of(strip < recipe.strips(k.out_height), self.oz < k.out_depth)
                top = k.let_index("first_row", select(exists, top, k.out_height))
            # The input's origin, and the elements between its pixels and between its rows.
            x = self.x_image = k.offset("x_image", k.x, image * k.x_image)
            pitch, self.row_step = self.problem.x_pitch, k.width * self.problem.x_pitch
            if recipe.strip:
                x = self.stage_input(item, x, top, first * recipe.columns)
                pitch, self.row_step = recipe.lanes, recipe.staged_size[1] * recipe.lanes
            with k.loop("oy", top, minimum(top + (recipe.strip or 1), k.out_height), recipe.rows) as oy:
                self.oy, self.filter_rows = oy, taps_met(k, "ky", rows, k.height, oy)
                x = k.offset("x_top", x, origin(rows, oy) * self.row_step)
                # How far the window's first tap lies beyond that row, among spread inputs.
                self.row_phase = k.let_index("row_phase", oy % rows.spread - rows.pad % rows.spread)
                y_row = k.output.row_at(self.oz, oy) * k.out_width * self.problem.y_pitch
                self.row(x, pitch, k.offset("y_row", k.y, image * k.y_image + y_row), first)
        return k.kernel

    def place(self, item: Int, segments: Int) -> tuple[Int, Int, Int, Int, Int]:
        """Return an item's image, block of channels, output slice, strip and segment."""
        k, recipe = self.k, self.recipe
        blocks = ceil_div(recipe.vectors, recipe.block)
        (bands, band_strips), (slabs, slab_slices) = recipe.bands(k.out_height), recipe.slabs(k.out_depth)
        if recipe.has_ring:
            oz, block, segment, strip, image = k.unflatten(
                item, oz=k.out_depth, block=blocks, segment=segments, strip=band_strips
            )
            return image, block, oz, strip, segment
        strip, segment, oz, block, slab, band, image = k.unflatten(
            item, strip=band_strips, segment=segments, oz=slab_slices, block=blocks, slab=slabs, band=bands
        )
        return image, block, k.let_index("oz", slab * slab_slices + oz), band * band_strips + strip, segment

    def row(self, x: Pointer, pitch: int, y: Pointer, first_tile: Int) -> None:
        """Compute a segment of an output row, one phase of the dilation at a time."""
        k, recipe, count = self.k, self.recipe, self.recipe.phases.count
        self.pitch, self.y_pitch = pitch * count, self.problem.y_pitch * count
        for phases, shift, self.cols in recipe.phases.alike:
            with k.loop("phase", phases.start, phases.stop) as phase:
                # These are the image's columns at which the phase's inputs and outputs begin.
                self.first_input, self.first_output = phase + shift, phase
                self.x = k.offset("x_phase", x, (phase + shift) * pitch)
                self.y = k.offset("y_phase", y, phase * self.problem.y_pitch)
                self.width, self.out_width = (
                    k.let(name, ceil_div(whole - start, count)) if known is None else known
                    for name, known, whole, start in (
                        ("phase_width", self.cols.size, k.width, phase + shift),
                        ("phase_out_width", self.cols.outputs, k.out_width, phase),
                    )
                )
                stop = k.let(
                    "stop_tile", minimum(first_tile + recipe.segment_tiles, ceil_div(self.out_width, recipe.columns))
                )
                recipe.walk(self.cols).emit(k, self.width, self.out_width, first_tile, stop, self.tile)

    def stage_input(self, item: Int, x: Pointer, oy: Int, ox: Int) -> Pointer:
        """Pack the strip's input as [slice][vector][row][column][lane], and return where its image would begin."""
        k, recipe, rows, cols, lanes = self.k, self.recipe, self.problem.rows, self.problem.cols, self.recipe.lanes
        height, width = recipe.staged_size
        assert self.ring
        self.slot_size = recipe.block * height * width * lanes
        staged = k.allocate("staged_input", k.accumulator, self.ring.slots * self.slot_size, "scratch")
        top = k.let("top", maximum(oy * rows.stride - rows.pad, 0))
        left = k.let("left", maximum(ox * cols.stride - cols.pad, 0))
        corner = k.offset("staged_corner", staged, 0 - (top * width + left) * lanes)
        with (
            self.ring.each_missing(item, self.oz) as (iz, slot),
            k.loop("iy", top, minimum(top + height, k.height)) as iy,
            k.loop("ix", left, minimum(left + width, k.width)) as ix,
        ):
            for vector in self.each_vector():
                row = k.input.row_at(iz, iy)
                at = Coord(self.image, k.input.for_channels(vector.source, vector.inputs), row, ix)
                value = self.read_pixel(
                    vector, x, (row * k.width + ix) * self.problem.x_pitch + vector.source, "in", at
                )
                place = slot * self.slot_size + ((vector.slot * height + iy) * width + ix) * lanes
                k.store(corner, place, resize(value, lanes))
        return corner

    def read_pixel(self, vector: "_Vector", x: Pointer, index: Int, name: str, at: Coord) -> Expr:
        """Load a pixel from the input, and return its value for each of the vector's output channels."""
        k, multiplier = self.k, self.problem.multiplier
        loaded = k.load(name, x, index, vector.inputs)
        if multiplier == 1:
            return k.input.value(name, k.let(name, resize(loaded, vector.register_lanes)), at)
        pattern = [min(lane // multiplier, vector.inputs - 1) for lane in range(vector.register_lanes)]
        return k.let(name, shuffle(k.input.value(name, loaded, at), pattern))

    def each_vector(self) -> Iterator["_Vector"]:
        """Loop over the block's whole vectors, then handle the narrower last one if it is here."""
        k, recipe, multiplier = self.k, self.recipe, self.problem.multiplier
        inputs, per_input = recipe.inputs_per_vector, recipe.vectors_per_input
        whole, left_over = divmod(self.problem.channels, inputs)
        stop = self.first_vector + recipe.block
        if whole:
            with k.loop("vector", self.first_vector, minimum(stop, whole * per_input)) as vector:
                source = k.let("channel", vector // per_input * inputs)
                lanes = min(recipe.lanes, inputs * multiplier)
                # An input's last vector overlaps the one before, rather than being narrower.
                part = 0 if per_input == 1 else minimum(vector % per_input * lanes, multiplier - lanes)
                channel = k.let("out_channel", source * multiplier + part)
                yield _Vector(vector - self.first_vector, source, inputs, channel, lanes)
        if left_over:
            with k.when(stop > whole):
                source = whole * inputs
                yield _Vector(whole - self.first_vector, source, left_over, source * multiplier, left_over * multiplier)

    def raw_weights(self, vector: "_Vector", pointer: Pointer, tap: Int) -> Expr:
        k = self.k
        step = 1 if self.problem.weight_order == "taps" else self.problem.taps
        loaded = k.load("weight", pointer, k.weight_step(0, tap), vector.lanes, stride=step)
        return k.widen("weight", resize(loaded, vector.register_lanes))

    def stage_weights(self) -> None:
        k, taps = self.k, self.problem.taps
        for vector in self.each_vector():
            source = k.offset("w_channel", k.w, k.weight_index(vector.channel, 0))
            with k.loop("tap", 0, taps) as tap:
                weights = resize(self.raw_weights(vector, source, tap), self.recipe.lanes)
                k.store(self.staged_weights, (vector.slot * taps + tap) * self.recipe.lanes, weights)

    def tile(self, ox: Int, is_interior: bool) -> None:
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.cols
        count = recipe.columns
        if isinstance(ox, int) and isinstance(self.out_width, int):
            count = min(count, self.out_width - ox)
        ix = k.let("ix", origin(cols, ox))
        for vector in self.each_vector():
            channel, lanes = vector.channel // problem.fan_in, vector.lanes // problem.fan_in
            bias = k.output.initial(channel, lanes)
            # Each output's bias goes to the first of the lanes that it sums.
            owners = [divmod(lane, problem.fan_in) for lane in range(vector.register_lanes)]
            start = shuffle(bias, [own if own < lanes and not later else ZERO_LANE for own, later in owners])
            sums = [[k.variable(f"acc_y{row}_x{at}", start) for at in range(count)] for row in range(recipe.rows)]
            lanes_at = vector.slot * (math.prod(recipe.staged_size) * recipe.lanes) if recipe.strip else vector.source
            x = k.offset("x_tile", self.x, ix * self.pitch + lanes_at)
            if not recipe.strip:
                self.sources = k.input.for_channels(vector.source, vector.inputs)
            ahead = self.next_slice if recipe.has_ring else self.next_tile
            self.ahead = [] if self.is_streaming is False else list(ahead(vector, ix, ox, count))
            if not problem.is_plain:  # its loops skip most taps
                prefetch_share(k, self.is_streaming, self.ahead)
                self.ahead = []
            with self.each_slice() as start_of_slice:
                x = k.advanced("x_slice", x, start_of_slice)
                if recipe.finishes_rows_early:
                    self.store(vector, self.shared_rows(vector, sums, x, ix, is_interior), ox, is_interior)
                    continue
                if recipe.rows > 1:
                    complete = list(self.shared_rows(vector, sums, x, ix, is_interior))
                else:
                    self.each_filter_row(vector, sums[0], _Line(x, 0, ix, is_interior), ox)
                    complete = sums
            self.store(vector, complete, ox, is_interior)

    @contextmanager
    def each_slice(self) -> Iterator[Int]:
        """Loop over the input slices under the filter, and yield where each begins."""
        if self.ring:
            with self.ring.each_slice(self.oz) as (self.kz, self.iz, slot):
                yield slot * self.slot_size
        else:
            with each_tap(self.k, "kz", self.problem.depth, self.k.depth, self.oz) as (self.kz, self.iz):
                yield self.k.input.row_at(self.iz, 0) * self.row_step

    def store(self, vector: "_Vector", sums: Iterable[list[Name]], ox: Int, is_interior: bool) -> None:
        """Finish a tile's rows of sums, from the top, and store them."""
        k, recipe, problem = self.k, self.recipe, self.problem
        channel, lanes = vector.channel // problem.fan_in, vector.lanes // problem.fan_in
        y = k.offset("y_tile", self.y, ox * self.y_pitch + channel)
        channels = k.output.for_channels(channel, lanes, vector.register_lanes)
        for row, totals in enumerate(sums):
            below = row * recipe.row_phases
            with k.when(not row or self.oy + below < k.out_height):
                y_row = k.offset("y_tile_row", y, below * problem.y_pitch * k.out_width)
                for column, total in enumerate(totals):
                    own = (ox + column) * recipe.phases.count + self.first_output
                    at = Coord(self.image, channels, k.output.row_at(self.oz, self.oy + below), own)
                    exists = is_interior or ox + column < self.out_width
                    result = resize(k.output.finish(self.folded(total), at, exists), lanes)
                    k.store(y_row, column * self.y_pitch, result, exists)

    def each_filter_row(self, vector: "_Vector", sums: list[Name], top: "_Line", ox: Int) -> None:
        k, rows, taps = self.k, self.problem.rows, self.cols.taps
        with k.loop("ky", *self.filter_rows) as ky:
            down = (ky * rows.dilation + self.row_phase) // rows.spread
            line = top._replace(x=k.offset("x_row", top.x, down * self.row_step), down=down)
            prefetch_share(k, self.is_streaming, self.ahead, self.kz * rows.taps + ky, self.problem.filter_rows)
            if taps <= UNROLLED_TAPS:
                self.input_row(vector, [(sums, ky * taps)], line, taps)
            else:
                self.long_filter_row(vector, sums, line, ky, ox)

    def input_rows(self) -> dict[int, list[tuple[int, int]]]:
        """Map each input row of a tile, counted from its top, to the (output row, filter row) pairs that read it."""
        recipe, rows, readers = self.recipe, self.problem.rows, defaultdict(list)
        for row, ky in product(range(recipe.rows), range(rows.taps)):
            readers[row * recipe.row_phases * rows.stride + ky * rows.dilation].append((row, ky))
        return dict(sorted(readers.items()))

    def shared_rows(
        self, vector: "_Vector", sums: list[list[Name]], x: Pointer, ix: Int, is_interior: bool
    ) -> Iterator[list[Name]]:
        """Add each input row to the rows of sums that read it, and yield each of those once it is complete."""
        k, taps, input_rows = self.k, self.cols.taps, self.input_rows()
        for place, (down, readers) in enumerate(input_rows.items()):
            prefetch_share(k, self.is_streaming, self.ahead[place :: len(input_rows)], self.kz, self.problem.depth.taps)
            with k.when(within(origin(self.problem.rows, self.oy) + down, k.height)):
                line = _Line(k.offset("x_row", x, down * self.row_step), down, ix, is_interior)
                self.input_row(vector, [(sums[row], ky * taps) for row, ky in readers], line, taps)
            yield from (sums[row] for row, ky in readers if ky == self.problem.rows.taps - 1)

    def folded(self, total: Expr) -> Expr:
        """Add up the adjacent lanes that belong to one output."""
        count, lanes = self.problem.fan_in, total.type.lanes
        parts = [shuffle(total, range(first, lanes - lanes % count, count)) for first in range(count)]
        return total if count == 1 else self.k.let("folded", sum(parts[1:], parts[0]))

    def next_slice(self, vector: "_Vector", ix: Int, ox: Int, count: int) -> Iterator[Run]:
        """Yield this tile's counterpart in what the next output slice packs, and in what it writes."""
        k, problem, (depth, rows, cols) = self.k, self.problem, self.problem.axes
        last, top = origin(depth, self.oz + 1) + depth.span - 1, origin(rows, self.oy) + rows.span // 2
        for back, row in product(
            range(min(depth.stride, depth.taps, 2)), range(self.recipe.rows * min(rows.stride, 2))
        ):
            first = k.input.element(0, vector.source, k.input.row_at(last - back, top + row), ix + cols.span // 2)
            yield Run(self.x_image, first, count * min(cols.stride, 2), problem.x_pitch)
        for row in range(self.recipe.rows):
            yield Run(self.y, k.output.element(0, vector.channel, k.out_height + row, ox), count, problem.y_pitch)

    def next_tile(self, vector: "_Vector", ix: Int, ox: Int, count: int) -> Iterator[Run]:
        """Yield this vector's share of what the next tile newly reads, and of what it writes."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.cols
        line = CACHE_LINE // self.problem.itemsize
        new_rows = [
            (rows.taps - 1 - row) * rows.dilation // rows.spread for row in range(min(rows.stride, rows.taps, 2))
        ]
        if recipe.rows > 1:
            new_rows = list(self.input_rows())[-recipe.rows * min(rows.stride, 2) :]
        # Of a volume, only the last slices under the filter are new.
        depth = self.problem.depth
        last = origin(depth, self.oz) + (depth.span - 1) // depth.spread
        new_slices = [last - back for back in range(min(depth.stride, depth.taps, 2))]
        out_rows = [row * self.problem.y_pitch * k.out_width for row in range(recipe.rows)]
        ahead = ix + cols.reach(recipe.columns + 1) - 1
        for tensor, pixel, pixels, pitch, channel, shifts in (
            (
                self.x,
                ahead,
                ceil_div(count * min(cols.stride, 2), cols.spread),
                self.pitch,
                vector.source,
                [k.input.row_at(iz, row) * self.row_step for iz in new_slices for row in new_rows],
            ),
            (self.y, ox + recipe.columns, count, self.y_pitch, vector.channel // self.problem.fan_in, out_rows),
        ):
            if recipe.block >= recipe.vectors:  # whole pixels are one run, which memory serves best in order
                lines = min(pixels * 4, ceil_div(pixels * pitch, recipe.vectors * line))
                first, step = vector.slot * (lines * line), line
            else:
                first, lines, step = channel, pixels, pitch
            for shift in shifts:
                yield Run(tensor, pixel * pitch + first + shift, lines, step)

    def long_filter_row(self, vector: "_Vector", sums: list[Name], line: "_Line", ky: Int, ox: Int) -> None:
        k, cols, step = self.k, self.cols, self.recipe.taps_at_once
        first, stop = (0, cols.taps) if line.is_interior else taps_inside(k, "kx", cols, self.width, ox, len(sums))
        whole = cols.taps - cols.taps % step

        def part(kx: Int, taps: int) -> None:
            shifted = k.offset("x_part", line.x, kx * cols.dilation * self.pitch)
            ix = ox * cols.stride - cols.pad + kx * cols.dilation
            moved = line._replace(x=shifted, ix=ix if line.is_interior else k.let("ix_part", ix))
            self.input_row(vector, [(sums, ky * cols.taps + kx)], moved, taps)

        with k.loop("kx", first // step * step, minimum(stop, whole), step) as kx:
            part(kx, step)
        if whole < cols.taps:
            part(whole, cols.taps - whole)

    def input_row(self, vector: "_Vector", readers: Sequence[tuple[list[Name], Int]], line: "_Line", taps: int) -> None:
        """Add consecutive taps to each reader, which is a row of sums together with its first tap."""
        k, recipe, problem, cols = self.k, self.recipe, self.problem, self.cols
        readers = [(sums, k.tap(self.kz, 0, tap)) for sums, tap in readers]
        if recipe.stage_weights:
            starts = [(self.staged_weights, (vector.slot * problem.taps + tap) * recipe.lanes) for _, tap in readers]
        else:
            starts = [(k.w, k.weight_index(vector.channel, tap)) for _, tap in readers]
        filter_rows = [k.offset("w_row", *start) for start in starts]

        def weight(tap: tuple[int, int]) -> Expr:
            w, kx = filter_rows[tap[0]], tap[1]
            if recipe.stage_weights:
                return resize(k.load(f"w_x{kx}", w, kx * recipe.lanes, recipe.lanes), vector.register_lanes)
            return self.raw_weights(vector, w, kx)

        def value(place: int) -> Expr:
            if recipe.strip:
                return k.load(f"in_x{place}", line.x, place * self.pitch, vector.register_lanes)
            column = (line.ix + place) * recipe.phases.count + self.first_input
            at = Coord(
                self.image, self.sources, k.input.row_at(self.iz, origin(problem.rows, self.oy) + line.down), column
            )
            return self.read_pixel(vector, line.x, place * self.pitch, f"in_x{place}", at)

        for part in chunks(taps, recipe.taps_at_once):
            products = [
                (total, (reader, kx), place)
                for reader, (sums, _) in enumerate(readers)
                for column, total in enumerate(sums)
                for kx in part
                for place in [cols.place(column, kx)]
                if place is not None
            ]
            accumulate(
                k, products, weight, value, lambda place: line.is_interior or within(line.ix + place, self.width)
            )


class _Line(NamedTuple):
    """Says which part of an input row a tile reads."""

    x: Pointer
    down: Int  # the rows below the tile's first input row
    ix: Int  # the column at which `x` points, counted within the phase
    is_interior: bool


@dataclass(frozen=True)
class _Vector:
    """Describes `lanes` output channels from `channel` on, which read `inputs` input channels from `source` on."""

    slot: Int  # its place in the block
    source: Int
    inputs: int
    channel: Int
    lanes: int

    @property
    def register_lanes(self) -> int:
        """Round the lanes up to a power of two, since registers come in those sizes."""
        return 1 << (self.lanes - 1).bit_length()
