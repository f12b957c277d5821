"""This schedule takes any transposed layer on any device. Each output walks over just the taps that meet an input.

It takes the strides, filters and multipliers that are too large for the tiled schedules.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Self

from depthwise.ir import GROUP, THREAD, WORK_BEGIN, WORK_END, Int, Kernel, cast, ceil_div, multiply_add
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.common.windows import each_tap
from depthwise.kernels.recipe import Sizes, TunableRecipe, group_violation
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget, Target

# With too few threads to hide it, a GPU waits so long for each tap.
_WAIT_CYCLES = 600


@dataclass(frozen=True)
class Gather(TunableRecipe[Target]):
    group: int  # outputs for a GPU group, or in an item of a CPU's work

    name = "gather"
    summary = "each output walks over the taps that meet an input"
    layouts = ("NHWC", "NCHW")
    takes_transposed = takes_volumes = True

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: Target) -> str | None:
        return "it is for transposed layers with a stride or a multiplier" if problem.is_plain else None

    @classmethod
    def candidates(cls, problem: Problem, target: Target) -> Iterator[Self]:
        yield cls(problem, target, min(128, target.max_group) if isinstance(target, GpuTarget) else 256)

    def invalid_reason(self) -> str | None:
        return group_violation(self.group, self.target)

    def cost(self) -> float:
        instructions = 8 * self.problem.products_per_image + 120 * self.problem.outputs_per_image
        target = self.target
        rate = target.units * target.lanes_per_unit if isinstance(target, GpuTarget) else 4
        return 2 * instructions / rate + self.problem.is_lone * (self.problem.taps + 4) * _WAIT_CYCLES

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        return ceil_div(sizes.batch * self.problem.out_channels * sizes.out_pixels, self.group)

    def build(self) -> Kernel:
        k = ConvolutionBuilder(self, "int64")
        if isinstance(self.target, GpuTarget):
            k.kernel.group_size = self.group
            self.compute(k, k.let("flat", cast(GROUP, "int64") * self.group + THREAD))
        else:
            with k.loop("flat", WORK_BEGIN * self.group, WORK_END * self.group) as flat:
                self.compute(k, flat)
        return k.kernel

    def compute(self, k: ConvolutionBuilder, flat: Int) -> None:
        problem = self.problem
        extents = {"ox": k.out_width, "oy": k.out_height, "oz": k.out_depth}
        if problem.layout == "NHWC":
            channel, ox, oy, oz, image = k.unflatten(flat, channel=problem.out_channels, **extents)
        else:
            ox, oy, oz, channel, image = k.unflatten(flat, **extents, channel=problem.out_channels)
        with k.when(image < k.batch):
            total = k.variable("acc", k.output.initial(channel))
            with (
                each_tap(k, "kz", problem.depth, k.depth, oz) as (kz, iz),
                each_tap(k, "ky", problem.rows, k.height, oy) as (ky, iy),
                each_tap(k, "kx", problem.cols, k.width, ox) as (kx, ix),
                k.loop("summed", 0, problem.fan_in) as summed,
            ):
                own = k.let("filter", channel * problem.fan_in + summed)
                source, row = own // problem.multiplier, k.input.row_at(iz, iy)
                raw = k.load("in", k.x, k.input.element(image, source, row, ix))
                weight = k.load("weight", k.w, k.weight_index(own, k.tap(kz, ky, kx)))
                value = k.input.value("in", raw, Coord(image, k.input.for_channels(source), row, ix))
                k.assign(total, multiply_add(value, k.widen("weight", weight), total))
            k.output.write(total, image, channel, k.output.row_at(oz, oy), ox)
