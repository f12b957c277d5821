"""This CPU schedule for NCHW sums vectors along a row, which it reads straight from the input. It takes any geometry.

It needs no buffer, so it takes the strides, dilations and filters that are too large to stage.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Self

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Int,
    Kernel,
    all_of,
    broadcast,
    ceil_div,
    iota,
    minimum,
    multiply_add,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.common.windows import each_tap, taps_inside
from depthwise.kernels.cpu.tiles import SUMS_IN_FLIGHT
from depthwise.kernels.recipe import Sizes, TunableRecipe
from depthwise.problem.layer import Problem
from depthwise.target import CpuTarget

# Outputs of one row in an item of work.
_SEGMENT = 4096


@dataclass(frozen=True)
class CpuDirect(TunableRecipe[CpuTarget]):
    lanes: int  # outputs in a vector
    vectors: int  # vectors in a tile

    name = "direct"
    summary = "vectors along rows, read straight from the input"
    layouts = ("NCHW",)
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.sums_per_vector(problem.dtype)
        for vectors in (1, 2, 4, 8):
            yield cls(problem, target, native, vectors)

    def invalid_reason(self) -> str | None:
        if self.lanes not in (2, 4, 8, 16) or self.vectors not in (1, 2, 4, 8):
            return "lanes must be 2, 4, 8 or 16, and vectors 1, 2, 4 or 8"
        return None

    def cost(self) -> float:
        rows, cols, tile = self.problem.rows, self.problem.cols, self.lanes * self.vectors
        load = 1 if cols.stride == 1 else self.lanes
        tiles = ceil_div(cols.nominal_outputs, tile)
        edges = min(tiles, 2 * ceil_div(cols.pad, tile * cols.stride) + (cols.nominal_outputs % tile > 0))
        interior = max(self.vectors * load, SUMS_IN_FLIGHT / 2) + 1
        row = cols.taps * ((tiles - edges) * interior + edges * self.vectors * (load + 4)) + 6 * tiles
        depth = self.problem.depth
        plane = depth.mean_taps * rows.products_inside() * row + 30 * rows.nominal_outputs
        return self.problem.out_channels * depth.nominal_outputs * plane

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        return (
            sizes.batch
            * self.problem.out_channels
            * sizes.out_depth
            * sizes.out_height
            * ceil_div(sizes.out_width, _SEGMENT)
        )

    def build(self) -> Kernel:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        k, tile = ConvolutionBuilder(self, "int64"), self.lanes * self.vectors
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            segment, oy, oz, channel, image = k.unflatten(
                item,
                segment=ceil_div(k.out_width, _SEGMENT),
                oy=k.out_height,
                oz=k.out_depth,
                channel=problem.out_channels,
            )
            top = channel // problem.multiplier * (k.depth * k.height) + oy * rows.stride - rows.pad
            x = k.offset("x_top", k.x, image * k.x_image + top * k.width)
            out_row = k.output.row_at(oz, oy)
            y = k.offset("y_row", k.y, k.output.element(image, channel, out_row, 0))
            filter_rows = taps_inside(k, "ky", rows, k.height, oy)
            start = k.output.initial(channel)
            source_channel = k.input.for_channels(channel // problem.multiplier)

            def compute(ox: Int, lanes: int, is_interior: bool) -> None:
                total = k.variable("acc", broadcast(start, lanes))
                columns = (0, cols.taps) if is_interior else taps_inside(k, "kx", cols, k.width, ox, lanes)
                with (
                    each_tap(k, "kz", problem.depth, k.depth, oz) as (kz, iz),
                    k.loop("ky", *filter_rows) as ky,
                    k.loop("kx", *columns) as kx,
                ):
                    ix = k.let("ix", ox * cols.stride - cols.pad + kx * cols.dilation)
                    guard = is_interior or within(iota(lanes, cols.stride) + ix, k.width)
                    loaded = k.load(
                        "in", x, k.input.row_at(iz, ky * rows.dilation) * k.width + ix, lanes, guard, cols.stride
                    )
                    weight = k.widen("weight", k.load("weight", k.w, k.weight_index(channel, k.tap(kz, ky, kx))))
                    iy = k.input.row_at(iz, oy * rows.stride - rows.pad + ky * rows.dilation)
                    value = k.input.value("in", loaded, Coord(image, source_channel, iy, ix, lanes, cols.stride), guard)
                    k.assign(total, multiply_add(value, weight, total))
                at = Coord(image, k.output.for_channels(channel), out_row, ox, lanes)
                exists = is_interior or iota(lanes) + ox < k.out_width
                k.store(y, ox, k.output.finish(total, at, exists), exists)

            left = k.let("left", segment * _SEGMENT)
            with k.loop("ox", left, minimum(left + _SEGMENT, k.out_width), tile) as ox:
                source = ox * cols.stride - cols.pad
                inside = all_of(source >= 0, source + cols.reach(tile) <= k.width, ox + tile <= k.out_width)
                with k.when(inside):
                    compute(ox, tile, True)
                with (
                    k.unless(inside),
                    k.loop("edge", ox, minimum(ox + tile, k.out_width), self.lanes) as edge,
                ):
                    compute(edge, self.lanes, False)
        return k.kernel
