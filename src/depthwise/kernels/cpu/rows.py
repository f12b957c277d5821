"""This CPU schedule for NCHW sums vectors along a row, in register tiles that slide down a strip of a plane.

    stage a strip -> tile of rows -> tile of columns -> filter column -> filter rows

Each strip is first copied to a small scratch buffer: converted, with zeros at either side, and
split into the phases of the stride. Every tap is then one plain vector load. A transposed layer
sums each phase of its stride in vectors of its own, and interleaves them as it stores. A strip goes
through the whole depth of a volume before the next begins, so that each slice of it is staged once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from depthwise import dtypes
from depthwise.ir import Int, Kernel, ceil_div
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.cpu.nchw_cost import STRIP_BYTES, rates_for, rows_cycles
from depthwise.kernels.cpu.rows_writer import Writer
from depthwise.kernels.cpu.slices import ring_slots
from depthwise.kernels.cpu.tiles import SCRATCH_BYTES, Walk, tile_lengths
from depthwise.kernels.recipe import Sizes, TunableRecipe, even_splits
from depthwise.problem.layer import Axis, Problem
from depthwise.target import CpuTarget

_LARGEST_STRIDE = 4
_TALLEST_FILTER = 64
# A tile with more multiply-adds than this loops over the filter's columns.
_UNROLLED_PRODUCTS = 400
# With run-time sizes, testing each row's place pays under a filter this tall.
_SKIPPING_SPAN = 7


def _steps(cols: Axis) -> Axis:
    """Return the axis that walks over the inputs. Each of its steps gives a transposed stride's worth of outputs."""
    if cols.spread == 1:
        return cols
    outputs, typical = cols.outputs and ceil_div(cols.outputs, cols.spread), cols.typical_in(cols.spread)
    return Axis(cols.size, outputs, cols.reach(cols.spread), pad=cols.lead, typical=typical)


@dataclass(frozen=True)
class CpuRows(TunableRecipe[CpuTarget]):
    lanes: int  # outputs in a vector
    rows: int  # a tile's rows
    vectors: int  # a tile's vectors in each row
    strip: int  # tiles down a strip
    segment: int  # tiles across a strip
    planes: int  # channels staged at once, or runs of those that are summed together
    prefetch: int  # fetch the next strip while computing this one

    name = "rows"
    summary = "vectors along rows, in register tiles over strips staged in the L1 cache"
    layouts = ("NCHW",)
    switches = ("prefetch",)
    takes_transposed = takes_volumes = True

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: CpuTarget) -> str | None:
        if max(problem.cols.stride, problem.cols.spread) > _LARGEST_STRIDE or problem.rows.taps > _TALLEST_FILTER:
            return f"it takes column strides up to {_LARGEST_STRIDE} and filters up to {_TALLEST_FILTER} rows"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.sums_per_vector(problem.dtype)
        height, width = problem.rows.nominal_outputs, _steps(problem.cols).nominal_outputs
        lanes = min(native, max(4, 1 << (width - 1).bit_length()))
        sums = min(target.registers - 2, 16) // problem.cols.spread
        widest, share = 8, 4
        if problem.rows.size is None:
            # Tiles should fit an image smaller than the typical one, and strips cover a larger.
            widest, height, width = min(8, max(1, width // (2 * lanes))), 3 * height // 2, 3 * width // 2
            share = 1  # since a typical plane fills little of its room
        for rows in tile_lengths(problem.rows, sums)[: 8 if problem.rows.size else 12]:
            for vectors in even_splits(ceil_div(width, lanes), min(widest, max(1, sums // rows))):
                down, across = ceil_div(height, rows), ceil_div(width, lanes * vectors)
                for budget in (STRIP_BYTES // 2, STRIP_BYTES, 2 * STRIP_BYTES, 6 * STRIP_BYTES):
                    segment = across
                    while segment > 1 and cls(problem, target, lanes, rows, vectors, 1, segment, 1, 0).bytes > budget:
                        segment = ceil_div(segment, 2)
                    strips = [
                        cls(problem, target, lanes, rows, vectors, n, segment, 1, 0) for n in even_splits(down, 64)
                    ]
                    fitting = next((each for each in strips if each.bytes <= budget), strips[-1])
                    is_whole = fitting.strip == down and segment == across
                    planes = (
                        max(1, min(problem.channels // problem.fan_in, 8, budget // share // fitting.bytes))
                        if is_whole
                        else 1
                    )
                    for prefetch in (0, 1):
                        yield cls(problem, target, lanes, rows, vectors, fitting.strip, segment, planes, prefetch)

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @cached_property
    def has_whole_rows(self) -> bool:
        """Say whether a strip is as wide as the plane, so that its zeros never move."""
        outputs = _steps(self.problem.cols).outputs
        return outputs is not None and self.segment * self.columns >= outputs

    @cached_property
    def lead(self) -> int:
        """Count the staged inputs before the first output's own. That is the padding, rounded up to whole vectors."""
        step = self.lanes * self.problem.cols.stride
        return max(0, ceil_div(self.problem.cols.lead, step) * step)

    @cached_property
    def pitch(self) -> int:
        """Return the length of one phase of a staged row."""
        cols = _steps(self.problem.cols)
        shift = (cols.span - 1 - cols.pad + self.lead) // cols.stride
        return ceil_div(self.segment * self.columns + shift, self.lanes) * self.lanes

    @cached_property
    def staged_rows(self) -> int:
        rows = self.problem.rows
        return min(rows.reach(self.strip * self.rows), rows.size or rows.reach(self.strip * self.rows))

    @cached_property
    def row_size(self) -> int:
        return self.problem.cols.stride * self.pitch

    @cached_property
    def plane_size(self) -> int:
        return self.staged_rows * self.row_size

    @property
    def staged_planes(self) -> int:
        """Count the planes in scratch memory. A volume has as many again for each slice under the filter."""
        return ring_slots(self.problem.depth) * self.planes * self.problem.fan_in

    @property
    def bytes(self) -> int:
        return self.staged_planes * self.plane_size * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @property
    def sums(self) -> int:
        return self.rows * self.vectors * self.problem.cols.spread

    @property
    def products(self) -> int:
        return self.rows * self.vectors * self.problem.plane_taps // self.problem.rows.spread

    @cached_property
    def is_unrolled(self) -> bool:
        return self.products <= _UNROLLED_PRODUCTS or self.problem.cols.spread > 1

    def staged_index(self, place: Int) -> Int:
        """Find where in a staged row an input lies, given its distance from the start of the first window."""
        cols = self.problem.cols
        column = place + (self.lead - cols.lead)
        return column % cols.stride * self.pitch + column // cols.stride

    @cached_property
    def column_groups(self) -> list[list[tuple[int, int, int]]]:
        """Group the filter's columns that read the same inputs because they lie whole vectors apart.

        Each is a (filter column, phase of a transposed stride, staged index) triple.
        """
        cols, groups = self.problem.cols, defaultdict(list)
        for kx, phase in product(range(cols.taps), range(cols.spread)):
            if (place := cols.place(phase, kx)) is not None:
                index = self.staged_index(place)
                assert isinstance(index, int)
                groups[index // self.pitch, index % self.lanes if self.vectors > 1 else index].append(
                    (kx, phase, index)
                )
        return list(groups.values())

    @cached_property
    def taps_at_once(self) -> int:
        return max(1, self.target.registers - self.sums - 1)

    @property
    def skips_rows(self) -> bool:
        """Say whether tiles omit the rows in the padding, which are otherwise staged as zeros."""
        rows = self.problem.rows
        return rows.size is not None or rows.span >= _SKIPPING_SPAN

    @property
    def short_tiles(self) -> list[int]:
        """List the heights of the tiles that serve the last rows of a plane, where the padding is staged."""
        spread = self.problem.rows.spread
        return sorted({ceil_div(self.rows * part, 2 * spread) * spread for part in (1, 2)})

    @cached_property
    def walk(self) -> Walk:
        taps = self.problem.plane_taps if self.is_unrolled else self.problem.rows.taps
        return Walk(self.problem.rows, self.rows, taps * self.vectors)

    def invalid_reason(self) -> str | None:
        if self.lanes not in (2, 4, 8, 16) or self.sums > 32:
            return "lanes must be 2, 4, 8 or 16, and rows × vectors at most 32"
        if self.rows % self.problem.rows.spread or (self.is_unrolled and self.products > 6 * _UNROLLED_PRODUCTS):
            return "a transposed layer's tile must be a multiple of its stride, and small enough to unroll"
        if self.bytes > SCRATCH_BYTES:
            return f"the staged strips take {self.bytes} bytes, and must fit in {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        return rows_cycles(self, rates_for(self.target))

    def sum_order(self, sizes: Sizes) -> Hashable:
        """Name the order of the taps. Row by row would need a whole filter in registers, so it is column by column."""
        problem, groups = self.problem, self.column_groups if self.is_unrolled else []
        columns = [(phase, kx) for group in groups for kx, phase, _ in group]
        is_in_order = sorted(columns, key=lambda each: each[0]) == sorted(columns)
        if not is_in_order or any(len({phase for _, phase, _ in group}) < len(group) for group in groups):
            return written_in(None, self)
        is_line = problem.fan_in == 1 and 1 in (problem.rows.taps, problem.cols.taps)
        return written_in(SumOrder.ROW_BY_ROW if is_line else SumOrder.COLUMN_BY_COLUMN, self)

    def work(self, sizes: Sizes) -> int:
        strips = sizes.out_depth * ceil_div(sizes.out_height, self.strip * self.rows)
        segments = ceil_div(sizes.out_width, self.segment * self.columns * self.problem.cols.spread)
        return sizes.batch * ceil_div(self.problem.channels, self.planes * self.problem.fan_in) * strips * segments

    def build(self) -> Kernel:
        return Writer(self).write()
