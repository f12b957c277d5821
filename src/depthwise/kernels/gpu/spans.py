"""This GPU schedule for NCHW stages rows in shared memory, as `shared` does, but in wide copies at any width.

A row of odd or unknown width may begin at any alignment, but whole rows lie one after another. So a group copies the
aligned vectors that cover its span of rows, and gathers its results in the same way. Only rows that are too long for
one group are copied one by one. A size-generic kernel gets each call's `Division` from the host.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    Kernel,
    ceil_div,
    shared_size,
)
from depthwise.kernels.gpu.cost import SizeAwareRecipe, Usage, bank_passes, usual_sizes
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.planes import PlaneRecipe
from depthwise.kernels.gpu.spans_division import DIVISORS, Division, Room, divide, reciprocal
from depthwise.kernels.gpu.spans_writer import SpansWriter
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

# Threads read their tiles an element at a time, so odd widths meet the fewest bank conflicts.
_COLUMNS = (1, 2, 3, 4, 5, 6, 7, 8)
_LOOPED_COLUMNS = (7, 8, 15, 16)
# The staged input has room for the halo of rows that are so many times the typical width.
_WIDER = 1.5
# The guards of so many columns stay in registers.
_PREDICATES = 5
# From so many outputs in a plane, it was measured to beat the other schedules.
_LARGE_PLANE = 2000


@dataclass(frozen=True)
class GpuSpans(SizeAwareRecipe, PlaneRecipe):
    group: int  # threads in a group
    planes: int  # the most output channels that a group takes

    name = "spans"
    summary = "each group stages a span of rows of any width in shared memory; each thread sums a tile"
    any_size_penalty = 0.9

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if problem.rows.size is not None and (problem.cols.size or 0) * problem.itemsize % FULL_ALIGNMENT == 0:
            return "it is for 2-D layers whose rows may begin at any alignment"
        if problem.is_elementwise:
            return "its loads reach into other groups' outputs, and a layer of one tap may run in place"
        if problem.fan_in > 1:
            return "it does not sum channels together"
        return super().unsupported_reason(problem, target) if target.async_copy else "it needs asynchronous copies"

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        down, across, usual = problem.rows.spread, problem.cols.spread, usual_sizes(problem, 1)
        tiles = [(rows * down, columns * across, 1) for rows, columns in product((1, 2, 4, 6, 8), _COLUMNS)]
        tiles += [(1, columns, 0) for columns in _LOOPED_COLUMNS if problem.plane_taps > 25]
        for (rows, columns, unroll), group in product(tiles, (64, 128, 256)):
            if 4 <= rows * columns <= 64:
                # Enough planes to give each thread a tile at the least usual size, or, if weights are many, at another.
                for sizes in usual[::3] if problem.taps > 25 else usual[:1]:
                    plane = ceil_div(sizes.out_height, rows) * ceil_div(sizes.out_width, columns)
                    planes = min(max(1, group // plane), problem.out_channels)
                    yield cls(problem, target, rows, columns, unroll, group, planes)

    @property
    def group_size(self) -> int:
        return self.group

    @property
    def alignments(self) -> tuple[int, int]:
        return self.problem.itemsize, self.problem.itemsize

    @cached_property
    def copy_widths(self) -> tuple[int, int]:
        """Return the elements in each copy of the images, and of the weights."""
        problem, access = self.problem, self.problem.access
        image = problem.channels * (problem.rows.size or 1) * (problem.cols.size or 1)
        return (
            access_width(problem.itemsize, access.image_alignment or access.alignment, image),
            access_width(ITEMSIZE[problem.weight_dtype], access.weight_alignment, problem.filters * problem.taps),
        )

    @cached_property
    def room(self) -> Room:
        rows, cols, vector = self.problem.rows, self.problem.cols, self.copy_widths[0]
        phases, outputs = self.tilings[0].spacing, self.group * self.rows * self.columns
        tiles, band = self.group // phases, self.rows * phases
        width = max(self.columns, min(cols.outputs or round(_WIDER * cols.typical), tiles * self.columns))
        x = max(1, rows.reach(max(band, outputs // width))) * max(1, cols.reach(width))
        spare = 3 * vector  # for each row that is copied by itself
        x, y = x + max(1, rows.reach(band)) * spare, outputs + band * spare
        return Room(self.planes, phases, tiles, band, self.columns, x, y, vector)

    @property
    def zeros(self) -> int:
        """Count the zeros before the staged input, which straight-line code reads in place of a row of padding."""
        return self.unroll * ceil_div(self.problem.cols.reach(self.columns), FULL_ALIGNMENT) * FULL_ALIGNMENT

    @property
    def staged(self) -> tuple[int, int, int]:
        """Count the elements of input, output and weights that shared memory has room for."""
        weights = self.planes * self.problem.taps + 2 * self.copy_widths[1]
        return self.zeros + self.room.x, self.room.y, weights * (self.problem.weight_order == "channels")

    @property
    def shared_bytes(self) -> int:
        sizes = (self.problem.itemsize, self.problem.itemsize, ITEMSIZE[self.problem.weight_dtype])
        return sum(shared_size(count * size) for count, size in zip(self.staged, sizes, strict=True))

    def invalid_reason(self) -> str | None:
        if self.tilings[0].spacing > self.group:
            return "a group needs a thread for each phase of the dilation"
        return self.limit_violation(self.shared_bytes) or super().invalid_reason()

    @property
    def penalty(self) -> float:
        """Return what it was measured to gain on large planes, where the other schedules make narrow accesses."""
        rows, cols = self.problem.rows, self.problem.cols
        if (rows.outputs or 0) * (cols.outputs or 0) < _LARGE_PLANE or self.problem.is_lone:
            return 1
        return 0.8 if self.problem.itemsize == 2 else 0.92

    def division(self, sizes: Sizes) -> Division[int]:
        return divide(self.problem, self.room, sizes.height, sizes.width, sizes.out_height, sizes.out_width)

    def work(self, sizes: Sizes) -> int:
        each = self.division(sizes)
        return sizes.batch * each.chunks * each.strips * each.segments

    def arguments(self, sizes: Sizes) -> tuple[int, ...]:
        each = self.division(sizes)
        return *super().arguments(sizes), *each, *(reciprocal(getattr(each, name)) for name in DIVISORS)

    def usage_at(self, sizes: Sizes) -> Usage:
        problem, each, size = self.problem, self.division(sizes), self.problem.itemsize
        counts, loads, stores, arithmetic, _, registers = self.thread_counts
        tiles = each.planes * each.down * each.across
        warps = ceil_div(tiles, 32)
        busy = 32 * warps / self.group
        if self.unroll == 0:  # a warp goes through every filter row that any of its threads needs
            share = min(problem.rows.taps, ceil_div(sizes.height, problem.rows.dilation)) / counts.iterations
            loads, arithmetic = loads * share, arithmetic * share
        rows = min(problem.rows.reach(each.down * self.rows), sizes.height)
        columns = min(problem.cols.reach(each.across * self.columns), sizes.width)
        written = problem.out_channels * sizes.out_pixels / (each.chunks * each.strips * each.segments)
        elements = ceil_div(each.planes, problem.multiplier) * rows * columns + written + each.planes * problem.taps
        moved, copies = elements * size, elements / self.room.vector / self.group
        # A pass that a bank conflict adds was measured to cost twice what the model takes a first one to.
        reads, writes = (2 * passes - 1 for passes in self.bank_passes(sizes, each, min(32, tiles)))
        places, guarded, _ = self.tilings[1].counts
        lost_guards = max(0, guarded - _PREDICATES) / max(1, places) * loads
        return Usage(
            registers=registers,
            arithmetic=busy * arithmetic,
            loads=busy * (loads + stores + counts.weights_read) + 1.5 * copies,
            overhead=busy * (3 * counts.rows_read + lost_guards + stores) + 200 + 6 * copies,
            cache_cycles=warps * (loads * reads + stores * writes + counts.weights_read) + 2 * moved / 128,
            sectors=moved / 32,
            round_trips=1.5,
            requests=moved / 128,
            unrolled=self.unroll * arithmetic,
            barriers=2,
            shared_bytes=self.shared_bytes,
        )

    def bank_passes(self, sizes: Sizes, each: Division[int], threads: int) -> tuple[int, int]:
        """Count the passes through shared memory of each of the first warp's loads, and of each of its stores."""
        problem, reads, writes = self.problem, [], []
        for thread in range(threads):
            rest, column_tile = divmod(thread, each.across)
            plane, row_tile = divmod(rest, each.down)
            oy, ox = self.tilings[0].first_output(row_tile), column_tile * self.columns
            assert isinstance(oy, int)
            iy = plane // problem.multiplier * sizes.height + oy * problem.rows.stride // problem.rows.spread
            reads.append(iy * (each.x_pitch or sizes.width) + ox * problem.cols.stride // problem.cols.spread)
            writes.append((plane * sizes.out_height + oy) * (each.y_pitch or sizes.out_width) + ox)
        size = problem.itemsize
        return bank_passes([at * size for at in reads], size), bank_passes([at * size for at in writes], size)

    def build(self) -> Kernel:
        return SpansWriter(self).kernel()
