"""This CPU schedule for weight gradients sums each tap on its own, straight from the tensors, in either layout.

It needs no buffer, so it takes the strides and dilations that are too large to stage.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Self

from depthwise.ir import WORK_BEGIN, WORK_END, Int, Kernel, minimum, multiply_add
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.common.windows import outputs_inside
from depthwise.kernels.recipe import GradientRecipe, Sizes
from depthwise.problem.layer import Problem
from depthwise.target import CpuTarget


@dataclass(frozen=True)
class CpuGradientDirect(GradientRecipe[CpuTarget]):
    run: int  # outputs that are summed apart before they join the total, which keeps rounding errors small

    name = "direct"
    summary = "each tap is summed on its own, straight from the tensors"
    layouts = ("NHWC", "NCHW")
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield cls(problem, target, 256)

    def invalid_reason(self) -> str | None:
        return None

    def cost(self) -> float:
        return 6.0 * (self.problem.products_per_image + self.problem.outputs_per_image)

    def splits(self, sizes: Sizes) -> int:
        return 1

    @property
    def sums(self) -> int:
        return self.problem.taps + bool(self.problem.bias_dtype)

    def sum_order(self, sizes: Sizes) -> Hashable:
        return self.name, self.run

    def work(self, sizes: Sizes) -> int:
        return self.problem.filters * self.sums

    def build(self) -> Kernel:
        k, problem = GradientBuilder(self, "int64"), self.problem
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            tap, channel = k.unflatten(item, tap=self.sums)
            with k.when(tap < problem.taps):
                self.sum(k, channel, tap)
            if problem.bias_dtype:
                with k.otherwise():
                    self.sum(k, channel, None)
        return k.kernel

    def sum(self, k: GradientBuilder, channel: Int, tap: Int | None) -> None:
        depth, rows, cols = self.problem.axes
        kx, ky = k.unflatten(tap or 0, kx=cols.taps)
        ky, kz = (ky % rows.taps, ky // rows.taps) if depth.taps > 1 else (ky, 0)
        front, back = (0, k.out_depth) if tap is None else outputs_inside(depth, k.depth, kz)
        top, bottom = (0, k.out_height) if tap is None else outputs_inside(rows, k.height, ky)
        left, right = (0, k.out_width) if tap is None else outputs_inside(cols, k.width, kx)
        right, total = k.let("right", minimum(right, k.out_width)), k.variable("total", k.zero())
        with k.loop("image", 0, k.batch) as image, k.loop("oz", front, minimum(back, k.out_depth)) as oz:
            plane = k.variable("plane", k.zero())
            with k.loop("oy", top, minimum(bottom, k.out_height)) as oy, k.loop("run", left, right, self.run) as first:
                part = k.variable("part", k.zero())
                with k.loop("ox", first, minimum(first + self.run, right)) as ox:
                    grad = k.grad.read("grad", image, channel, k.grad.row_at(oz, oy), ox)
                    if tap is None:
                        k.assign(part, part + grad)
                    else:
                        iz = oz * depth.stride - depth.pad + kz * depth.dilation
                        iy = k.input.row_at(iz, oy * rows.stride - rows.pad + ky * rows.dilation)
                        ix = ox * cols.stride - cols.pad + kx * cols.dilation
                        value = k.input.read("in", image, channel // self.problem.multiplier, iy, ix)
                        k.assign(part, multiply_add(value, grad, part))
                k.assign(plane, plane + part)
            k.assign(total, total + plane)
        k.put(0, 1, channel, tap, total)
