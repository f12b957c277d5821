"""This GPU schedule for NCHW reads its tiles from shared memory.

A group first copies a contiguous part of the input, exactly as it lies: several whole planes if they
are small, or a strip of rows of one. So the copy is wide and needs no indices, whatever the map's size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    Int,
    Kernel,
    all_of,
    ceil_div,
    maximum,
    minimum,
    shared_size,
)
from depthwise.kernels.common.windows import origin
from depthwise.kernels.gpu.cost import Usage, bank_passes, blocks_touched
from depthwise.kernels.gpu.memory import Copier, access_width
from depthwise.kernels.gpu.planes import PlaneRecipe, PlaneWriter, plane_tiles
from depthwise.kernels.gpu.tiles import InStrips
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

_MOST_COPY_PASSES = 128


def _sources(problem: Problem) -> int:
    return problem.channels // problem.fan_in


@dataclass(frozen=True)
class GpuShared(PlaneRecipe, InStrips):
    planes: int  # a group's input channels, or runs of those that are summed together
    strip: int  # tiles down the group's strip, in each phase of the dilation
    stage_output: int  # gather the outputs in shared memory too, and store them in wide vectors

    name = "shared"
    summary = "each group stages whole planes, or a strip of one, in shared memory; each thread sums a tile"
    switches = ("unroll", "stage_output")

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if problem.cols.size is None or problem.rows.size is None:
            return "it is for 2-D layers"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for tile, threads in product(plane_tiles(problem), (64, 128, 256)):
            rows, cols = cls(problem, target, *tile, 1, 1, 0).tilings
            across, down = (cols.nominal_count * rows.spacing * problem.multiplier, rows.nominal_count // rows.spacing)
            planes, strip = min(threads // (across * down), _sources(problem)), down
            if planes == 0:
                planes, strip = 1, ceil_div(down, ceil_div(down, max(1, threads // across)))
            # Groups should begin on a wide access's boundary, and preferably divide the channels.
            sizes = (
                rows.axis.nominal_size * cols.axis.nominal_size,
                rows.axis.nominal_outputs * cols.axis.nominal_outputs,
            )
            unit = FULL_ALIGNMENT // math.gcd(FULL_ALIGNMENT, *(size * problem.itemsize for size in sizes))
            near = [count for count in range(planes, planes * 3 // 4, -1) if count % unit == 0]
            planes = next((count for count in near if _sources(problem) % count == 0), near[0] if near else planes)
            for stage_output in (0, 1):
                yield cls(problem, target, *tile, planes, strip, stage_output)

    @property
    def tiles(self) -> int:
        return self.planes * self.problem.multiplier * self.tiles_down * self.tilings[1].nominal_count

    @property
    def group_size(self) -> int:
        return ceil_div(self.tiles, self.target.warp) * self.target.warp

    @property
    def alignments(self) -> tuple[int, int]:
        return FULL_ALIGNMENT, FULL_ALIGNMENT if self.stage_output else self.problem.access.alignment

    @cached_property
    def staged(self) -> tuple[int, int, int]:
        """Count the elements of input, output and weights in shared memory."""
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        out_rows = min(self.tiles_down * self.rows, rows.nominal_outputs)
        in_rows = rows.nominal_size if self.strips == 1 else min(rows.reach(out_rows), rows.nominal_size)
        out_planes = self.planes * problem.multiplier
        return (
            self.planes * problem.fan_in * in_rows * cols.nominal_size,
            out_planes * out_rows * cols.nominal_outputs * self.stage_output,
            out_planes * problem.fan_in * problem.taps * (problem.weight_order == "channels"),
        )

    @cached_property
    def copy_widths(self) -> tuple[int, int, int]:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        planes = math.gcd(self.planes, _sources(problem))
        x_unit, y_unit = cols.nominal_size, cols.nominal_outputs
        if self.strips == 1:
            x_unit *= planes * problem.fan_in * rows.nominal_size
            y_unit *= planes * problem.multiplier * rows.nominal_outputs
        return (
            access_width(problem.itemsize, problem.access.alignment, x_unit),
            access_width(problem.itemsize, problem.access.alignment, y_unit),
            access_width(
                ITEMSIZE[problem.weight_dtype],
                problem.access.weight_alignment,
                planes * problem.multiplier * problem.fan_in * problem.taps,
            ),
        )

    @property
    def shared_bytes(self) -> int:
        sizes = (self.problem.itemsize, self.problem.itemsize, ITEMSIZE[self.problem.weight_dtype])
        return sum(shared_size(count * size) for count, size in zip(self.staged, sizes, strict=True))

    @property
    def copy_passes(self) -> list[int]:
        return [
            ceil_div(count, width * self.group_size) for count, width in zip(self.staged, self.copy_widths, strict=True)
        ]

    def invalid_reason(self) -> str | None:
        if self.strips > 1 and (
            self.planes * self.problem.fan_in > 1 or (self.stage_output and self.problem.multiplier > 1)
        ):
            return "a strip must be of one plane, and can stage its output only with multiplier 1"
        if reason := self.limit_violation(self.shared_bytes) or super().invalid_reason():
            return reason
        return "its threads are too few for what they stage" if sum(self.copy_passes) > _MOST_COPY_PASSES else None

    def usage(self) -> Usage:
        size, warps = self.problem.itemsize, self.group_size / 32
        counts, loads, stores, arithmetic, overhead, registers = self.thread_counts
        reads, writes, _ = self.warp_addresses(self.tiles_down)
        x_passes, y_passes, w_passes = self.copy_passes
        out_bytes = self.staged[1] * size or warps * stores * 32 * blocks_touched(writes, 32)
        store_cycles = bank_passes(writes, self.widths[1] * size) if self.stage_output else blocks_touched(writes, 128)
        copy_cycles = 2 * sum(
            max(count * size / 128, passes * warps) for count, passes in zip(self.staged, self.copy_passes, strict=True)
        )
        is_async = self.target.async_copy and self.copy_widths[0] * size >= 4
        return Usage(
            registers=max(registers, 0 if is_async else 20 + min(16, x_passes) * self.copy_widths[0] * size / 4),
            arithmetic=arithmetic,
            loads=loads + stores + counts.weights_read + (2 - is_async) * (x_passes + w_passes) + 2 * y_passes,
            overhead=overhead + 40,
            cache_cycles=warps
            * (loads * bank_passes(reads, self.widths[0] * size) + stores * store_cycles + counts.weights_read)
            + copy_cycles,
            sectors=((self.staged[0] + self.staged[2]) * size + out_bytes) / 32,
            round_trips=1.3 + 0.2 * self.stage_output + (not is_async) * x_passes / 16,
            requests=sum(self.staged) * size / 128 + (not self.stage_output) * warps * stores * store_cycles,
            unrolled=self.unroll * arithmetic,
            barriers=1 + self.stage_output,
            shared_bytes=self.shared_bytes,
        )

    def work(self, sizes: Sizes) -> int:
        return sizes.batch * ceil_div(_sources(self.problem), self.planes) * self.strips

    def build(self) -> Kernel:
        writer, problem, rows, multiplier = (
            PlaneWriter(self),
            self.problem,
            self.problem.rows,
            self.problem.multiplier,
        )
        k, copier = writer.k, Copier(writer.k, self.target)
        strip, chunk, image = k.unflatten(GROUP, strip=self.strips, chunk=ceil_div(_sources(problem), self.planes))
        first = k.let("first_channel", chunk * self.planes)
        planes = (
            self.planes
            if _sources(problem) % self.planes == 0
            else k.let("planes", minimum(_sources(problem) - first, self.planes))
        )
        in_plane, out_plane = problem.fan_in * k.height * k.width, k.out_height * k.out_width
        out_top = k.let("out_top", strip * (self.tiles_down * self.rows))
        top: Int = 0
        x_count, y_count = planes * in_plane, planes * (multiplier * out_plane)
        if self.strips > 1:
            source, height = origin(rows, out_top), self.tiles_down * self.rows
            top = k.let("top", maximum(source, 0))
            bottom = minimum(source + rows.reach(height), k.height)
            x_count = k.let("x_count", (bottom - top) * k.width)
            y_count = k.let("y_count", minimum(k.out_height - out_top, height) * k.out_width)

        x = k.allocate("x_staged", problem.dtype, self.staged[0], "shared")
        source_x = k.offset("x_group", k.x, image * k.x_image + (first * in_plane + top * k.width))
        copier.copy_flat(x, source_x, x_count, self.staged[0], self.copy_widths[0])
        filters = multiplier * problem.fan_in
        w = k.offset("w_group", k.w, k.weight_step(first * filters, 0))
        if self.staged[2]:
            source_w, w = w, k.allocate("w_staged", problem.weight_dtype, self.staged[2], "shared")
            copier.copy_flat(w, source_w, planes * (filters * problem.taps), self.staged[2], self.copy_widths[2])
        y = destination = k.offset(
            "y_group", k.y, image * k.y_image + (first * (multiplier * out_plane) + out_top * k.out_width)
        )
        if self.stage_output:
            y = k.allocate("y_staged", problem.dtype, self.staged[1], "shared")
        column_tile, row_tile, plane = k.unflatten(
            THREAD, column_tile=writer.cols.nominal_count, row_tile=self.tiles_down
        )
        row_tile = k.let("image_row_tile", strip * self.tiles_down + row_tile)
        copier.finish()

        with k.when(all_of(plane < planes * multiplier, self.strips == 1 or row_tile < writer.rows.nominal_count)):
            writer.locate(row_tile, column_tile)
            writer.sum(
                k.offset("x_plane", x, plane // multiplier * in_plane - top * k.width),
                k.offset("y_plane", y, plane * out_plane - out_top * k.out_width),
                k.offset("w_channel", w, k.weight_index(plane * problem.fan_in, 0)),
                image,
                first * multiplier + plane,
            )
        if self.stage_output:
            k.barrier()
            width = self.copy_widths[1]
            for start in range(0, self.staged[1], width * self.group_size):
                index = THREAD * width + start
                with k.when(
                    (isinstance(y_count, int) and start + width * self.group_size <= y_count) or index < y_count
                ):
                    k.store(destination, index, k.load("gathered", y, index, width))
        return k.kernel
