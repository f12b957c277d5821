"""GPU, NHWC: a thread sums a tile of channels × rows × columns in its registers.

Small filters are straight-line code that loads each input and weight once. Large ones loop over
the filter's rows, skipping those in the padding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from depthwise.ir import Kernel
from depthwise.kernels.gpu_channels import ChannelRecipe, ChannelWriter, lane_choices, span_choices
from depthwise.kernels.gpu_cost import Usage
from depthwise.kernels.gpu_tiles import TileCounts, tile_sizes, unrolling_flaw
from depthwise.problem import Problem
from depthwise.target import GpuTarget


@dataclass(frozen=True)
class GpuRegisters(ChannelRecipe):
    unroll: int  # straight-line code, rather than a loop over filter rows

    name = "registers"
    summary = "each thread sums a tile of channels × rows × columns in registers"
    switches = ("unroll",)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        group = min(128, target.max_group)
        widest = 32 if problem.rows.taps == 1 or problem.taps > 49 else 8
        heights, widths = tile_sizes(problem.rows, 16), tile_sizes(problem.cols, widest)
        for lanes in lane_choices(problem):
            for span, columns in product(span_choices(problem, lanes), widths):
                if lanes * columns <= 64:
                    for rows in heights:
                        if lanes * rows * columns <= 128:
                            yield cls(problem, target, lanes, rows, columns, span, group, unroll=1)
                    if problem.taps > 25 or lanes * columns <= 2:
                        yield cls(problem, target, lanes, 1, columns, span, group, unroll=0)

    @property
    def is_looped(self) -> bool:
        return not self.unroll

    def flaw(self) -> str | None:
        return super().flaw() or unrolling_flaw(*self.tilings, self.filters, self.unroll)

    def usage(self) -> Usage:
        counts = TileCounts.of(*self.tilings, self.unroll)
        places, guarded_places, _ = self.tilings[1].counts
        reads = counts.rows_read * places
        guarded = reads - (counts.rows_read - counts.guarded_rows) * (places - guarded_places)
        return self.usage_of(counts.products, reads, guarded, counts.weights_read, counts.live_values, 1, counts.turns)

    def build(self) -> Kernel:
        writer = ChannelWriter(self)
        with writer.thread():
            if self.unroll:
                writer.sum_unrolled()
            else:
                writer.sum_looped()
        return writer.k.kernel
