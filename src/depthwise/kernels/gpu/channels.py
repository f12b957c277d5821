"""Holds what the GPU schedules for NHWC share, in which a thread owns a few adjacent channels.

Threads run along the channels first, so that a warp's accesses are contiguous. A group covers
`span` threads' worth of channels at several tiles' positions.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import GROUP, THREAD, Bool, Expr, Int, Kernel, Pointer, all_of, cast, ceil_div
from depthwise.kernels.common.accessors import Coord, lanes_of
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.gpu.cost import Usage, blocks_per_run, finishing_instructions, register_use
from depthwise.kernels.gpu.memory import Copier, access_width, load_run
from depthwise.kernels.gpu.tiles import Moved, TileRecipe, TileWriter, Tiling, tiling
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import Problem

_STAGED_WEIGHT_BYTES = 32768
_CACHED_WEIGHT_BYTES = 131072


def lane_choices(problem: Problem) -> list[int]:
    """List the numbers of output channels that either read whole input channels or all read the same one."""
    multiplier, widest = problem.multiplier, min(8, 16 // problem.itemsize)
    powers = [lanes for lanes in (1, 2, 4, 8) if lanes <= widest]
    options = {lanes for lanes in powers if multiplier % lanes == 0}
    options |= {multiplier * inputs for inputs in powers if problem.channels % inputs == 0}
    usable = sorted(lanes for lanes in options if lanes <= max(widest, 7) and problem.out_channels % lanes == 0)
    # Two-byte accesses waste half of every instruction, so they are a last resort for small filters.
    return usable[1:] if problem.itemsize * problem.fan_in <= 2 and problem.taps < 49 and len(usable) > 1 else usable


def span_choices(problem: Problem, lanes: int) -> list[int]:
    """List the spans to try: all the channels, and the divisors that come nearest to a few cache lines."""
    vectors, size = problem.out_channels // lanes, lanes * problem.itemsize
    divisors = [span for span in range(1, min(vectors, 128) + 1) if vectors % span == 0]
    in_sectors = [span for span in divisors if span * size % 32 == 0] or divisors
    # A 3-D filter is so large that only a few channels' weights may fit in shared memory.
    runs = (32, 64, 128, 256) if problem.is_volume else (128, 512)
    nearest = {min(in_sectors, key=lambda span: abs(math.log(span * size / run))) for run in runs}
    return sorted(nearest | {vectors})


@dataclass(frozen=True)
class ChannelRecipe(TileRecipe):
    lanes: int  # a thread's output channels
    rows: int
    columns: int
    span: int  # threads along the channels before the next tile begins
    group: int  # threads in a group

    layouts = ("NHWC",)
    takes_transposed = True

    @property
    def group_size(self) -> int:
        return self.group

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        return tiling(self.problem.rows, self.rows), tiling(self.problem.cols, self.columns)

    @property
    def filters(self) -> int:
        return self.lanes * self.problem.fan_in

    @property
    def inputs(self) -> int:
        return max(1, self.filters // self.problem.multiplier)

    @property
    def chunks(self) -> int:
        return self.problem.out_channels // (self.lanes * self.span)

    @property
    def x_width(self) -> int:
        problem = self.problem
        return access_width(problem.itemsize, problem.access.alignment, self.inputs, problem.x_pitch)

    @property
    def y_width(self) -> int:
        problem = self.problem
        return access_width(problem.itemsize, problem.access.alignment, self.lanes, problem.y_pitch)

    @property
    def shares_words(self) -> bool:
        return self.y_width * self.problem.itemsize < 4

    def w_width(self, *counts: int) -> int:
        return access_width(ITEMSIZE[self.problem.weight_dtype], self.problem.access.weight_alignment, *counts)

    @cached_property
    def staged_bytes(self) -> int:
        """Return the shared memory for weights. A large filter is staged if a warp's loads would be scattered."""
        problem = self.problem
        nbytes = self.span * self.filters * problem.taps * ITEMSIZE[problem.weight_dtype]
        pays = problem.weight_order == "channels" and problem.taps > 9 and self.span <= self.group
        return nbytes if pays and nbytes <= min(_STAGED_WEIGHT_BYTES, self.target.shared_bytes - 16) else 0

    def invalid_reason(self) -> str | None:
        problem, multiplier = self.problem, self.problem.multiplier
        if self.filters > 16 or (self.lanes % multiplier and multiplier % self.lanes):
            return f"lanes must be at most 16, and a multiple or a divisor of the multiplier, {multiplier}"
        if problem.out_channels % (self.lanes * self.span):
            return f"lanes × span must divide the {problem.out_channels} output channels"
        return self.limit_violation(self.staged_bytes)

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        return self.chunks * ceil_div(self.tile_count(sizes) * self.span, self.group)

    def usage_of(
        self,
        products: float,
        reads: float,
        guarded: float,
        weights: float,
        live: float,
        exposure: float,
        iterations: float,
        passes: float = 1,
    ) -> Usage:
        """Work out a group's usage from one channel's counts.

        `exposure` is the share of a round trip that each iteration of a loop waits.
        """
        problem, lanes, size = self.problem, self.lanes, self.problem.itemsize
        words, weight_size = 1 + (size == 8), ITEMSIZE[problem.weight_dtype]
        outputs, warps = self.depth_tiling.tile * self.rows * self.columns, self.group / 32
        x_loads, stores = reads * self.inputs / self.x_width, outputs * lanes / self.y_width
        is_scattered = problem.weight_order == "channels"
        filters = self.filters
        w_loads = weights * filters / (1 if is_scattered and self.is_looped else self.w_width(filters))

        def lines(run: int) -> float:
            """Count the cache lines that a warp touches, if each thread takes `run` bytes."""
            along = min(self.span, 32)
            return 32 / along * blocks_per_run(along * run, along * run, 128)

        w_lines = max(1, min(self.span, 32) * filters * weight_size / 128)
        if is_scattered and not self.staged_bytes:
            w_lines = min(self.span, 32, w_lines * problem.taps)
        conversions = (size <= 2) * (3 - size) * (reads * self.inputs + outputs * lanes / 2) + (
            weight_size <= 2
        ) * weights * filters
        conversions += reads * self.inputs * problem.prologue_cost
        # Neighbouring tiles of a group share their columns through the L1 cache.
        shared_columns = min(max(1, self.group / self.span), self.tilings[1].nominal_count)
        own = min(
            reads, reads / max(1, self.tilings[1].counts[0]) * self.columns * problem.cols.stride / problem.cols.spread
        )
        along, places = min(self.span, self.group), own + (reads - own) / shared_columns
        runs = [(places, along * self.inputs * size, problem.x_pitch), (outputs, along * lanes * size, problem.y_pitch)]

        def blocks(block: int) -> float:
            """Count the blocks of this many bytes that the group touches in the L2 cache."""
            each = (count * blocks_per_run(run, math.gcd(run, pitch * size), block) for count, run, pitch in runs)
            return self.group / along * sum(each)

        weight_bytes: float = along * filters * problem.taps * weight_size
        # The L1 cache keeps the weights from one group to the next, if they are few.
        weight_bytes *= min(1, problem.out_channels * problem.taps * weight_size / _CACHED_WEIGHT_BYTES)
        needed = 20 + words * (live * filters + min(self.tilings[1].counts[0], 16) * self.inputs)
        loaded = reads * max(1, self.inputs * size / 4) + max(0, weights - live) * filters * weight_size / 4
        budget, registers, waits = register_use(needed, loaded / max(1, iterations) / passes)
        return Usage(
            registers=registers,
            register_budget=budget,
            arithmetic=(products * filters * words + conversions + outputs * lanes * finishing_instructions(problem)),
            loads=x_loads + w_loads + stores,
            overhead=60 + guarded * (1 + self.inputs * size / 8) + 10 * iterations + self.staged_bytes / self.group / 4,
            cache_cycles=warps
            * (x_loads * lines(self.inputs * size) + stores * lines(lanes * size) + w_loads * w_lines),
            sectors=blocks(32) + weight_bytes / 32,
            global_loads=x_loads * lines(self.inputs * size) + (0 if self.staged_bytes else w_loads * w_lines),
            requests=blocks(128) + weight_bytes / 128,
            unrolled=0 if iterations else products * filters / passes,
            barriers=bool(self.staged_bytes),
            round_trips=(iterations * exposure or waits * passes) + bool(self.staged_bytes),
            shared_bytes=self.staged_bytes,
        )

    @property
    def is_looped(self) -> bool:
        """Say whether the weights are read a filter row or a filter slice at a time."""
        return False


class ChannelWriter(TileWriter):
    def __init__(self, recipe: ChannelRecipe) -> None:
        super().__init__(recipe)
        self.recipe = recipe
        # This is how many input channels one load brings.
        self.load_width = recipe.x_width
        self.weight_vectors: dict[int, list[Expr]] = {}

    def kernel(self, unroll: int) -> Kernel:
        with self.thread():
            (self.sum_unrolled if unroll else self.sum_looped)()
        return self.k.kernel

    @contextmanager
    def thread(self) -> Iterator[None]:
        """Find this thread's tile and pointers. The body runs if the thread has a tile."""
        k, recipe, problem = self.k, self.recipe, self.problem
        chunk, tile_block = k.unflatten(cast(GROUP, k.index.scalar), chunk=recipe.chunks)
        slot, column_tile, row_tile, slice_tile, image = k.unflatten(
            k.let("flat", tile_block * recipe.group + THREAD),
            slot=recipe.span,
            column_tile=self.cols.count(k.out_width),
            row_tile=self.rows.count(k.out_height),
            slice_tile=self.depth.count(k.out_depth),
        )
        first_channel = k.let("first_channel", chunk * (recipe.span * recipe.lanes))
        channel = k.let("channel", first_channel + slot * recipe.lanes)
        self.w = k.offset("w_channel", k.w, k.weight_step(channel * problem.fan_in, 0))
        if recipe.staged_bytes:
            count = recipe.span * recipe.filters * problem.taps
            staged, copier = (k.allocate("staged", problem.weight_dtype, count, "shared"), Copier(k, recipe.target))
            source = k.offset("w_chunk", k.w, first_channel * (problem.fan_in * problem.taps))
            copier.copy_flat(staged, source, count, count, recipe.w_width(count))
            copier.finish()
            self.w = k.offset("w_staged", staged, slot * (recipe.filters * problem.taps))
        with k.when(image < k.batch):
            self.locate(row_tile, column_tile, slice_tile)
            self.row_step, self.column_step = k.width * problem.x_pitch, problem.x_pitch
            corner = (
                self.top * self.row_step + self.ix * problem.x_pitch + channel * problem.fan_in // problem.multiplier
            )
            self.x = k.offset("x_tile", k.x, image * k.x_image + corner)
            self.begin_channels(image, channel)
            yield

    def begin_channels(self, image: Int, channel: Int) -> None:
        """Point to a located tile's outputs, and load the operands of its channels."""
        k, recipe, problem = self.k, self.recipe, self.problem
        corner = (self.out_top * k.out_width + self.ox) * problem.y_pitch + channel
        self.y = k.offset("y_tile", k.y, image * k.y_image + corner)
        self.start = k.output.initial_each(channel, recipe.lanes)
        starts = range(0, recipe.lanes, recipe.y_width)
        self.outputs = {start: k.output.for_channels(channel + start, recipe.y_width) for start in starts}
        first_input, starts = channel * problem.fan_in // problem.multiplier, range(0, recipe.inputs, self.load_width)
        self.sources = [k.input.for_channels(first_input + start, self.load_width) for start in starts]
        self.channel, self.image = channel, image

    def fetch(self, x: Pointer, index: Int, place: int, guard: Bool) -> list[Expr]:
        """Load one pixel's channels as they are stored."""
        width = self.recipe.x_width
        return [
            self.k.load(f"in_x{place}", x, index + place * self.column_step + start, width, guard)
            for start in range(0, self.recipe.inputs, width)
        ]

    def for_filters(self, place: int, vectors: Sequence[Expr], guard: Bool, moved: Moved) -> list[Expr]:
        """Turn the vectors that were loaded from one pixel into a value for each of the thread's filters."""
        row, column = self.top + moved.rows, self.ix + (moved.columns or 0) + place
        wide = [
            self.k.input.value(f"value_x{place}", vector, Coord(self.image, channels, row, column), guard)
            for vector, channels in zip(vectors, self.sources, strict=True)
        ]
        values = [each for vector in wide for each in lanes_of(vector)]
        return [values[index * len(values) // self.recipe.filters] for index in range(self.recipe.filters)]

    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], moved: Moved) -> dict[int, list[Expr]]:
        pixels = {place: self.fetch(x, index, place, guard) for place, guard in guards.items()}
        return {place: self.for_filters(place, vectors, guards[place], moved) for place, vectors in pixels.items()}

    def weights(self, first: Int, tap: int) -> list[Expr]:
        k, recipe, taps = self.k, self.recipe, self.problem.taps
        name = f"w_y{tap // self.problem.cols.taps}_x{tap % self.problem.cols.taps}"
        if self.problem.weight_order == "taps":
            return load_run(
                k, name, self.w, k.weight_index(0, first + tap), recipe.filters, recipe.w_width(recipe.filters)
            )
        if recipe.is_looped:
            return [
                k.widen(name, k.load(name, self.w, k.weight_index(channel, first + tap)))
                for channel in range(recipe.filters)
            ]
        # The thread's filters are one run, which is loaded in wide vectors as they are first needed.
        width, values = recipe.w_width(recipe.filters * taps), []
        for channel in range(recipe.filters):
            vector, part = divmod(channel * taps + (taps - 1 - tap if self.problem.is_flipped else tap), width)
            if vector not in self.weight_vectors:
                self.weight_vectors[vector] = load_run(k, f"w_vector{vector}", self.w, vector * width, width, width)
            values.append(self.weight_vectors[vector][part])
        return values

    def write(self, row: Int, sums: Sequence[Sequence[Expr]], guard: Bool) -> None:
        k, pitch, width = self.k, self.problem.y_pitch, self.recipe.y_width
        for column, channels in enumerate(sums):
            wanted = all_of(guard, self.cols.has_output(self.ox, column, k.out_width))
            index = (row * k.out_width + column * self.cols.spacing) * pitch
            for start in range(0, len(channels), width):
                at = Coord(self.image, self.outputs[start], self.out_top + row, self.ox + column * self.cols.spacing)
                k.store(
                    self.y, index + start, k.output.finish_each(channels[start : start + width], at, wanted), wanted
                )
