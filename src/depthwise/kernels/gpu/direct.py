"""This GPU schedule for NCHW reads its tiles straight from global memory, through the L1 cache.

It takes any geometry.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from depthwise.ir import (
    GROUP,
    THREAD,
    Kernel,
    cast,
    ceil_div,
)
from depthwise.kernels.gpu.cost import Usage, blocks_touched, register_use
from depthwise.kernels.gpu.planes import PlaneRecipe, PlaneWriter, plane_tiles
from depthwise.kernels.gpu.tiles import slice_choices
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

# Measured: what each further slice, or store in a row, costs a 3-D tile whose narrow stores fill sectors in turns.
_PARTIAL_SECTORS = 0.12


@dataclass(frozen=True)
class GpuDirect(PlaneRecipe):
    group: int  # threads in a group

    name = "direct"
    summary = "each thread sums a tile of one plane, straight from global memory"
    optional = ("slices",)
    takes_volumes = True
    any_size_penalty = 1.3

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for (rows, columns, unroll), slices in product(plane_tiles(problem), slice_choices(problem)):
            if slices * rows * columns <= 128:
                yield cls(problem, target, rows, columns, unroll, min(128, target.max_group), slices=slices)

    @property
    def group_size(self) -> int:
        return self.group

    @property
    def alignments(self) -> tuple[int, int]:
        return self.problem.access.alignment, self.problem.access.alignment

    def invalid_reason(self) -> str | None:
        return self.limit_violation(0) or super().invalid_reason()

    @property
    def penalty(self) -> float:
        width, problem = self.widths[1], self.problem
        if not problem.is_volume or width == self.columns or width * problem.itemsize >= FULL_ALIGNMENT:
            return 1
        return 1 + _PARTIAL_SECTORS * (max(1, self.slices) + self.columns // width - 3)

    def usage(self) -> Usage:
        problem, warps = self.problem, self.group / 32
        counts, loads, stores, arithmetic, overhead, registers = self.thread_counts
        reads, writes, channels = self.warp_addresses(self.tilings[0].nominal_count)
        filters = [channel * problem.taps * problem.itemsize for channel in channels]
        lines = [blocks_touched(addresses, 128) for addresses in (reads, writes, filters)]
        read_bytes = self.group * problem.itemsize * self.columns * problem.cols.stride * counts.rows_read
        read_bytes *= problem.fan_in / problem.cols.spread
        budget, registers, waits = register_use(
            registers, loads * self.widths[0] * problem.itemsize / 4 / max(1, counts.iterations) / counts.passes
        )
        return Usage(
            registers=registers,
            register_budget=budget,
            arithmetic=arithmetic,
            loads=loads + stores + counts.weights_read,
            overhead=overhead,
            cache_cycles=warps * (loads * lines[0] + stores * lines[1] + counts.weights_read * lines[2]),
            sectors=read_bytes / (counts.iterations or 1) / 32 + warps * stores * blocks_touched(writes, 32),
            global_loads=loads * lines[0] + counts.weights_read * lines[2],
            round_trips=counts.iterations / 2 or waits * counts.passes,
            requests=read_bytes / (counts.iterations or 1) / 128 + warps * stores * lines[1],
            unrolled=self.unroll * arithmetic / counts.passes,
        )

    def work(self, sizes: Sizes) -> int:
        return ceil_div(self.tile_count(sizes) * self.problem.out_channels, self.group)

    def build(self) -> Kernel:
        writer, problem = PlaneWriter(self), self.problem
        k = writer.k
        column_tile, row_tile, slice_tile, channel, image = k.unflatten(
            k.let("flat", cast(GROUP, k.index.scalar) * self.group + THREAD),
            column_tile=writer.cols.count(k.out_width),
            row_tile=writer.rows.count(k.out_height),
            slice_tile=writer.depth.count(k.out_depth),
            channel=problem.out_channels,
        )
        with k.when(image < k.batch):
            writer.locate(row_tile, column_tile, slice_tile)
            own = channel * problem.fan_in
            x = k.offset("x_plane", k.x, image * k.x_image + own // problem.multiplier * k.input.pixels)
            y = k.offset("y_plane", k.y, image * k.y_image + channel * k.output.pixels)
            writer.sum(x, y, k.offset("w_channel", k.w, k.weight_index(own, 0)), image, channel)
        return k.kernel
