"""This CPU schedule for NCHW transposes several planes, so that a vector holds one pixel of each.

    vector of planes -> window -> transpose it in -> output row -> tile of columns -> filter row -> transpose it out

No lane is idle in a narrow plane, and no tap reads the padding. Under large filters that repays the transposing.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from depthwise import dtypes
from depthwise.ir import Kernel, ceil_div
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.cpu.nchw_cost import planes_cycles, rates_for
from depthwise.kernels.cpu.planes_writer import Writer
from depthwise.kernels.cpu.tiles import SCRATCH_BYTES, Walk, generous_outputs, tile_lengths
from depthwise.kernels.recipe import Sizes, TunableRecipe, even_splits
from depthwise.problem.layer import Problem
from depthwise.target import CpuTarget

_LONGEST_ROW = 64
_WIDEST_PLANE = 128
_SMALL_FILTER_TAPS, _WIDEST_GENERIC_PLANE = 9, 16


@dataclass(frozen=True)
class CpuPlanes(TunableRecipe[CpuTarget]):
    lanes: int  # planes in a vector
    columns: int  # outputs in a tile
    strip: int  # output rows in an item of work
    segment: int = 0  # tiles across it; 0 is the whole width, which must then be fixed

    name = "planes"
    summary = "planes transposed into vectors of channels, in register tiles along each output row"
    layouts = ("NCHW",)
    optional = ("segment",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: CpuTarget) -> str | None:
        cols = problem.cols
        is_small = max(cols.nominal_size, cols.nominal_outputs) <= _WIDEST_PLANE
        if problem.scaling or not is_small or problem.taps == 1 or cols.taps > _LONGEST_ROW:
            return (
                f"it is for floats in planes up to {_WIDEST_PLANE} wide, "
                f"and filters of more than one tap and up to {_LONGEST_ROW} wide"
            )
        # A size that keeps coming gets its own kernel, but with this order of sums, and there `rows` would be faster.
        if cols.size is None and problem.taps <= _SMALL_FILTER_TAPS and cols.typical > _WIDEST_GENERIC_PLANE:
            return f"with run-time sizes and a small filter, it is for planes up to {_WIDEST_GENERIC_PLANE} wide"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.sums_per_vector(problem.dtype)
        for lanes in (native, 2 * native):
            largest = min(14, (target.registers - 4) * native // lanes)
            for columns in tile_lengths(problem.cols, largest)[: 4 if problem.cols.size else 9]:
                # With run-time sizes, an item should hold a whole typical plane, or else an even share of one.
                tiles = ceil_div(generous_outputs(problem.cols), columns)
                for segment in [0] if problem.cols.size else even_splits(tiles, tiles)[:2]:
                    heights = even_splits(generous_outputs(problem.rows), 64)
                    strips = [cls(problem, target, lanes, columns, rows, segment) for rows in heights]
                    for budget in (SCRATCH_BYTES // 8, SCRATCH_BYTES):
                        yield next((each for each in strips if each.scratch_bytes <= budget), strips[-1])

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @property
    def width(self) -> int:
        """Count the outputs across an item."""
        return self.segment * self.columns or self.problem.cols.nominal_outputs

    @property
    def staged_size(self) -> tuple[int, int]:
        """Return the most rows and columns of input that an item stages."""
        rows, cols = self.problem.rows, self.problem.cols
        height, width = rows.reach(self.strip), cols.reach(self.width) if self.segment else cols.nominal_size
        return min(height, rows.size or height), width

    @property
    def inputs(self) -> int:
        return math.prod(self.staged_size)

    @property
    def outputs(self) -> int:
        return self.strip * self.width

    @property
    def scratch_bytes(self) -> int:
        return (self.inputs + self.outputs + self.problem.taps) * self.lanes * self.itemsize

    @property
    def registers(self) -> int:
        """Count the registers that one vector takes."""
        return ceil_div(self.lanes * self.itemsize, self.target.vector_bytes)

    @property
    def taps_at_once(self) -> int:
        return max(1, self.target.registers // self.registers - self.columns - 1)

    @cached_property
    def walk(self) -> Walk:
        return Walk(self.problem.cols, self.columns, self.problem.cols.taps)

    def invalid_reason(self) -> str | None:
        if self.lanes not in (2, 4, 8, 16, 32) or not 16 // self.itemsize <= self.lanes <= self.problem.filters:
            return "lanes must be a power of two up to 32 that fills 16 bytes, and at most the output channels"
        if self.columns > 32 or self.strip > (self.problem.rows.outputs or math.inf):
            return "columns must be at most 32, and the strip at most the output's rows"
        if bool(self.segment) != (self.problem.cols.size is None):
            return "segment must be 0 for planes of a fixed size, and only for those"
        if self.scratch_bytes > SCRATCH_BYTES:
            return f"it stages {self.scratch_bytes} bytes, and may stage {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        return planes_cycles(self, rates_for(self.target))

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        items = ceil_div(sizes.out_height, self.strip) * ceil_div(sizes.out_width, self.width)
        return sizes.batch * ceil_div(self.problem.filters, self.lanes) * items

    def build(self) -> Kernel:
        return Writer(self).write()
