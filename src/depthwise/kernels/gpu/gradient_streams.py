"""These GPU schedules for weight gradients read their tiles straight from global memory, through the L1 cache.

A group serves `span` threads' worth of channels and one block of taps. The threads of each channel
take neighbouring tiles, one in each iteration, and their sums are added at the end.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from depthwise.ir import GROUP, THREAD, Bool, Expr, Int, Kernel, all_of, cast, ceil_div
from depthwise.kernels.common.accessors import Coord, Input, lanes_of
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.gpu.channels import lane_choices
from depthwise.kernels.gpu.cost import Usage, blocks_per_run, register_use
from depthwise.kernels.gpu.gradient_tiles import (
    Read,
    TapSums,
    TileGradientRecipe,
    depth_choices,
    gradient_tiles,
    tap_blocks,
)
from depthwise.kernels.gpu.gradients import each_iteration
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.windows import LONGEST_WINDOW, read_window
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import UNIT_AXIS, Problem
from depthwise.target import GpuTarget


@dataclass(frozen=True)
class _Streaming(TileGradientRecipe):
    span: int  # a group's threads along the channels
    members: int  # and along the tiles

    @property
    def group_size(self) -> int:
        return self.span * self.members

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.filters, self.span * self.filters)

    @property
    def parts(self) -> int:
        return self.chunks * self.blocks

    @property
    def shared_bytes(self) -> int:
        return self.reduction(self.span, self.members).shared_bytes

    def iterations(self, sizes: Sizes) -> int:
        slices = sizes.batch * self.depth_tiling.count(sizes.out_depth)
        iterations = ceil_div(slices * self.tiles(sizes.out_height, sizes.out_width), self.members)
        assert isinstance(iterations, int)
        return iterations

    def invalid_reason(self) -> str | None:
        return super().invalid_reason() or self.limit_violation(self.shared_bytes)

    def usage_of(self, loads: float, lines: float, fetched: float, run: float, overhead: float = 0) -> Usage:
        """Work out the usage from a thread's loads, its warp's cache lines, and its group's bytes and their runs."""
        problem, (arithmetic, guarded, live) = self.problem, self.tile_counts
        values = self.rows_read * self.tilings[1].counts[0] + self.outputs
        loaded = max(loads, values * self.filters * problem.itemsize / 4)
        budget, registers, waits = register_use(28 + live * self.filters, loaded)
        return Usage(
            registers=max(budget, registers),
            register_budget=budget,
            arithmetic=arithmetic * self.filters,
            loads=loads,
            overhead=50 + overhead + guarded * (1 + self.filters * problem.itemsize / 8),
            cache_cycles=ceil_div(self.group_size, 32) * lines,
            sectors=fetched / run * blocks_per_run(int(run), int(run), 32),
            requests=fetched / run * blocks_per_run(int(run), int(run), 128),
            global_loads=lines,
            round_trips=waits,
            unrolled=arithmetic * self.filters / 2,
            shared_bytes=self.shared_bytes,
        )

    def fetched_pixels(self) -> float:
        """Count the pixels that a tile takes from the L2 cache, if its neighbours in the group share their columns."""
        across = self.tilings[1]
        own = min(across.counts[0], self.columns * self.problem.cols.stride)
        columns = own + (across.counts[0] - own) / min(self.members, across.nominal_count)
        return self.rows_read * columns + self.outputs

    def build(self) -> Kernel:
        k, problem, rows = self.begin(GradientBuilder), self.problem, self.tilings[0]
        chunk, block, split = k.unflatten(cast(GROUP, k.index.scalar), chunk=self.chunks, block=self.blocks)
        if problem.layout == "NHWC":
            slot, member = k.unflatten(THREAD, slot=self.span)
        else:
            member, slot = k.unflatten(THREAD, member=self.members)
        sums = TapSums(k, self, block)

        def first_filter(slot: Int) -> Int:
            return (chunk * self.span + slot) * self.filters

        channel = k.let("channel", first_filter(slot))
        has_channel = problem.filters % (self.span * self.filters) == 0 or channel < problem.filters
        across = k.let("across", self.across(k.out_width))
        deep = self.depth_tiling.count(k.out_depth)

        @contextmanager
        def each_tile() -> Iterator[Int]:
            with each_iteration(
                k, split, ceil_div(k.batch * deep * rows.count(k.out_height) * across, self.members)
            ) as iteration:
                column_tile, row_tile, slice_tile, image = k.unflatten(
                    k.let("flat", iteration * self.members + member),
                    column_tile=across,
                    row_tile=rows.count(k.out_height),
                    slice_tile=deep,
                )
                with k.when(all_of(image < k.batch, has_channel)):
                    self.locate(sums, (row_tile, column_tile, slice_tile), channel)
                    yield image

        with each_tile() as image:
            self.add_tile(sums, image, channel)
        sums.recompute_nans(each_tile, channel)
        sums.finish(self.reduction(self.span, self.members), split, lambda owner: (first_filter(owner), block))
        return k.kernel

    def across(self, out_width: Int) -> Int:
        return self.tilings[1].count(out_width)

    def tiles(self, out_height: Int, out_width: Int) -> Int:
        return self.tilings[0].count(out_height) * self.across(out_width)

    def locate(self, sums: TapSums, tile: tuple[Int, Int, Int], channel: Int) -> None:
        sums.locate(*tile)

    @abstractmethod
    def add_tile(self, sums: TapSums, image: Int, channel: Int) -> None: ...


@dataclass(frozen=True)
class GpuGradientRegisters(_Streaming):
    lanes: int  # a thread's output channels

    name = "registers"
    summary = "each thread sums the taps of a few channels over one tile after another"
    layouts = ("NHWC",)
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        group = min(128, target.max_group)
        tiles = gradient_tiles(problem, is_spaced=True, widest=8)
        for lanes, tile, deep in product(lane_choices(problem), tiles, depth_choices(problem)):
            if lanes * deep.get("slices", 1) * tile[0] * tile[1] <= 128:
                vectors = problem.filters // lanes
                # Runs of a cache line or more; then what wastes no thread and splits no sector.
                line = max(1, 128 // (lanes * problem.itemsize))
                near = [
                    n for n in range(line // 2 + 1, 2 * line) if not (vectors % n or n * lanes * problem.itemsize % 32)
                ]
                spans = {line, min(near, key=lambda n: abs(math.log(n / line)), default=line), 4 * line}
                for span in sorted({min(span, vectors, group) for span in spans}):
                    yield cls(problem, target, *tile, span, group // span, lanes, **deep)

    @property
    def filters(self) -> int:
        return self.lanes

    @property
    def inputs(self) -> int:
        return max(1, self.lanes // self.problem.multiplier)

    def width(self, count: int, pitch: int) -> int:
        return access_width(self.problem.itemsize, self.problem.access.alignment, count, pitch)

    def invalid_reason(self) -> str | None:
        multiplier = self.problem.multiplier
        if (
            self.lanes > 16
            or (self.lanes % multiplier and multiplier % self.lanes)
            or self.problem.filters % self.lanes
        ):
            return f"lanes must be at most 16, divide the channels, and be a multiple or a divisor of {multiplier}"
        return super().invalid_reason()

    def usage(self) -> Usage:
        problem, across = self.problem, self.tilings[1]
        loads = self.rows_read * across.counts[0] * self.inputs / self.width(self.inputs, problem.x_pitch)
        loads += self.outputs * self.lanes / self.width(self.lanes, problem.y_pitch)
        run, along = self.span * self.lanes * problem.itemsize, min(self.span, 32)
        part = along * self.lanes * problem.itemsize
        lines = 32 / along * blocks_per_run(part, math.gcd(part, problem.y_pitch * problem.itemsize), 128)
        return self.usage_of(loads, loads * lines, self.members * self.fetched_pixels() * run, run)

    def add_tile(self, sums: TapSums, image: Int, channel: Int) -> None:
        k = sums.k

        def reader(name: str, tensor: Input, first: Int, top: Int, left: Int, count: int) -> Read:
            pointer = k.offset(f"{name}_tile", tensor.pointer, tensor.element(image, first, top, left))
            width = self.width(count, tensor.pitch)
            channels = {start: tensor.for_channels(first + start, width) for start in range(0, count, width)}

            def pixel(row: Int, place: int, guard: Bool) -> list[Expr]:
                index, label, values = (row * tensor.width + place) * tensor.pitch, f"{name}_x{place}", []
                vectors = [k.load(label, pointer, index + start, width, guard) for start in channels]
                for vector, own in zip(vectors, channels.values(), strict=True):
                    values += lanes_of(tensor.value(label, vector, Coord(image, own, top + row, left + place), guard))
                return [values[each * count // self.lanes] for each in range(self.lanes)]

            return lambda row, guards: {place: pixel(row, place, guard) for place, guard in guards.items()}

        sums.add_tile(
            reader("in", k.input, channel // self.problem.multiplier, sums.top, sums.ix, self.inputs),
            reader("grad", k.grad, channel, sums.out_top, sums.ox, self.lanes),
        )


@dataclass(frozen=True)
class GpuGradientDirect(_Streaming):
    name = "direct"
    summary = "each thread sums the taps of one plane over one tile after another, straight from global memory"
    layouts = ("NCHW",)
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        group = min(128, target.max_group)
        for tile, deep in product(gradient_tiles(problem, is_spaced=False, widest=16), depth_choices(problem)):
            for span in sorted({min(span, problem.filters, group) for span in (1, 4)}):
                yield cls(problem, target, *tile, span, group // span, **deep)

    def usage(self) -> Usage:
        problem, size, across = self.problem, self.problem.itemsize, self.tilings[1].nominal_count
        x_loads, y_loads = self.plane_loads(problem.access.alignment)
        along = min(across, 32)
        runs = [along * self.columns * size * stride for stride in (problem.cols.stride, 1)]
        x_lines, y_lines = (min(32, 32 / along * blocks_per_run(run, run, 128)) for run in runs)
        fetched = self.group_size * self.fetched_pixels() * size
        run = min(self.members, across) * self.columns * size * (self.rows if self.members >= across else 1)
        return self.usage_of(x_loads + y_loads, x_loads * x_lines + y_loads * y_lines, fetched, run)

    def add_tile(self, sums: TapSums, image: Int, channel: Int) -> None:
        k = sums.k
        x = k.offset("x_plane", k.x, k.input.element(image, channel // self.problem.multiplier, 0, 0))
        y = k.offset("y_plane", k.grad.pointer, k.grad.element(image, channel, 0, 0))
        sums.add_plane_tile(x, y, self.problem.access.alignment, image, channel)


@dataclass(frozen=True)
class GpuGradientLines(_Streaming):
    name = "lines"
    summary = "each thread sums the taps of one line over one tile after another, from aligned loads shifted into place"
    layouts = ("NCHW",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        is_line = problem.rows == UNIT_AXIS and problem.cols.size is None
        return super().unsupported_reason(problem, target) if is_line else "it is for 1-D layers"

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for columns, block in product((4, 8, 16, 24, 32), tap_blocks(problem)):
            yield cls(problem, target, 1, columns, *block, 1, min(128, target.max_group))

    @property
    def width(self) -> int:
        return access_width(self.problem.itemsize, self.problem.access.alignment, self.columns)

    @property
    def window(self) -> int:
        return replace(self.problem.cols, taps=self.tilings[1].taps).reach(self.columns)

    def across(self, out_width: Int) -> Int:
        return ceil_div(out_width + (self.width - 1), self.columns)

    def invalid_reason(self) -> str | None:
        if self.window > LONGEST_WINDOW or self.rows > 1:
            return f"a tile must be one row, whose window is at most {LONGEST_WINDOW} inputs long"
        return super().invalid_reason()

    def usage(self) -> Usage:
        size = self.problem.itemsize
        loads = ceil_div(self.window + self.width - 1, self.width) + self.columns / self.width
        lines = loads * min(32, max(1, self.columns * size / 4))
        shifts = 40 + self.window * (self.width.bit_length() - 1) * size / 4
        usage = self.usage_of(loads, lines, self.group_size * self.fetched_pixels() * size, 512, shifts)
        return replace(usage, overhead=50 + shifts)

    def locate(self, sums: TapSums, tile: tuple[Int, Int, Int], channel: Int) -> None:
        """Move the tile back onto the gradient's own aligned grid."""
        k = sums.k
        sums.locate(*tile)
        back = k.let("back", channel * k.out_width % self.width)
        sums.ix, sums.ox = k.let("line_ix", sums.ix - back * self.problem.cols.stride), k.let("line_ox", sums.ox - back)

    def add_tile(self, sums: TapSums, image: Int, channel: Int) -> None:
        k = sums.k

        def reader(tensor: Input, line: Int, start: Int, length: int, is_aligned: bool) -> Read:
            own = k.offset("image", tensor.pointer, image * tensor.step)
            values = read_window(
                tensor, own, Coord(image, tensor.for_channels(line), 0, start), length, self.width, is_aligned
            )
            return lambda row, guards: {place: [values[place]] for place in guards}

        read_x = reader(k.input, channel // self.problem.multiplier, sums.ix, self.window, False)
        sums.add_tile(read_x, reader(k.grad, channel, sums.ox, self.columns, True), is_clipped=False)
