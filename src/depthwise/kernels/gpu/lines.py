"""In this GPU schedule for NCL, a thread sums consecutive outputs of one line, with wide accesses at any length.

Lines of a run-time length begin at any alignment. So tiles are laid on the output's own aligned
grid, and a thread loads the aligned vectors around its window, then shifts them into place.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    Int,
    Kernel,
    all_of,
    cast,
    ceil_div,
    lane,
    multiply_add,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.gpu.cost import GpuRecipe, Usage, finishing_instructions
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.windows import LONGEST_WINDOW, read_window
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import UNIT_AXIS, Problem
from depthwise.target import GpuTarget


@dataclass(frozen=True)
class GpuLines(GpuRecipe):
    columns: int  # a thread's outputs
    group: int  # threads in a group

    name = "lines"
    summary = "each thread sums consecutive outputs of a line, from aligned loads shifted into place"
    layouts = ("NCHW",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if problem.is_elementwise:
            return "its loads reach into other threads' outputs, and a layer of one tap may run in place"
        return super().unsupported_reason(problem, target) if problem.rows == UNIT_AXIS else "it is for 1-D layers"

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for columns in (2, 4, 8, 16, 24, 32):
            yield cls(problem, target, columns, min(128, target.max_group))

    @property
    def group_size(self) -> int:
        return self.group

    @property
    def width(self) -> int:
        return access_width(self.problem.itemsize, self.problem.access.alignment, self.columns)

    @property
    def shares_words(self) -> bool:
        return self.width * self.problem.itemsize < 4

    @property
    def window(self) -> int:
        return self.problem.cols.reach(self.columns)

    @property
    def loads(self) -> int:
        return ceil_div(self.window + self.width - 1, self.width)

    @property
    def straight_products(self) -> int:
        return self.columns * self.problem.taps

    def tiles(self, outputs: Int) -> Int:
        return ceil_div(outputs + (self.width - 1), self.columns)

    def invalid_reason(self) -> str | None:
        if self.window > LONGEST_WINDOW:
            return f"a tile's window is {self.window} inputs long, and may be at most {LONGEST_WINDOW}"
        return self.limit_violation(0)

    def usage(self) -> Usage:
        problem, size, taps = self.problem, self.problem.itemsize, self.problem.taps
        stores, warps = self.columns / self.width, self.group / 32
        lines = min(32, max(1, 32 * self.columns * size / 128))
        conversions = (size == 2) * (self.window + self.columns / 2) + (ITEMSIZE[problem.weight_dtype] == 2) * taps
        conversions += self.window * problem.prologue_cost
        return Usage(
            registers=24
            + (self.loads * self.width * size / 4 + self.columns + min(taps, self.columns)) * (1 + size // 8),
            arithmetic=self.columns * (taps + finishing_instructions(problem)) + conversions,
            loads=self.loads + stores + taps,
            overhead=70 + self.window * (1 + (self.width.bit_length() - 1) * size / 4),
            cache_cycles=warps * ((self.loads * problem.cols.stride + stores) * lines + taps),
            sectors=self.group * self.columns * size / 32 * (problem.cols.stride + (1 if stores == 1 else 2)),
            global_loads=self.loads * lines + taps,
            round_trips=1.2,
            requests=warps * lines * (problem.cols.stride + stores),
            unrolled=self.columns * taps,
        )

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        threads = sizes.batch * self.problem.out_channels * self.tiles(sizes.out_width)
        assert isinstance(threads, int)
        return ceil_div(threads, self.group)

    def build(self) -> Kernel:
        problem, cols, width = self.problem, self.problem.cols, self.width
        k = self.builder()
        flat = k.let("flat", cast(GROUP, k.index.scalar) * self.group + THREAD)
        tile, channel, image = k.unflatten(
            flat, tile=k.let("tiles", self.tiles(k.out_width)), channel=problem.out_channels
        )
        line = k.let("out_line", channel * k.out_width)
        ox = k.let("ox", tile * self.columns - line % width)
        with k.when(all_of(image < k.batch, ox < k.out_width)):
            ix = k.let("ix", ox * cols.stride - cols.pad)
            w = k.offset("w_channel", k.w, k.weight_index(channel, 0))
            weights = [k.load(f"w_x{kx}", w, k.weight_step(0, kx)) for kx in range(cols.taps)]
            sums = [k.output.initial(channel)] * self.columns
            x = k.offset("x_image", k.x, image * k.x_image)
            first = Coord(image, k.input.for_channels(channel // problem.multiplier), 0, ix)
            values = read_window(k.input, x, first, self.window, width)
            for kx, stored in enumerate(weights):
                weight = k.widen(f"w_x{kx}", stored)
                sums = [
                    k.let(
                        f"acc_x{column}", multiply_add(values[column * cols.stride + kx * cols.dilation], weight, total)
                    )
                    for column, total in enumerate(sums)
                ]
            y = k.offset("y_tile", k.y, image * k.y_image + (line + ox))
            at = Coord(image, k.output.for_channels(channel), 0, ox)
            exists = [within(ox + column, k.out_width) for column in range(self.columns)]
            results = {
                start: k.output.finish_each(
                    sums[start : start + width], at.moved(0, start, width), exists[start : start + width]
                )
                for start in range(0, self.columns, width)
            }
            with k.when(all_of(ox >= 0, ox + self.columns <= k.out_width)):
                for start, result in results.items():
                    k.store(y, start, result)
            with k.otherwise():
                for column in range(self.columns):
                    k.store(y, column, lane(results[column - column % width], column % width), exists[column])
        return k.kernel
