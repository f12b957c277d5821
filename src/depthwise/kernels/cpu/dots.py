"""This CPU schedule for 8-bit NHWC sums vectors of channels, with two or four taps of a filter row in one instruction.

    block of vectors -> input row -> stage it -> once a window is complete: tile of columns -> vector -> taps

Each input row is staged once, in a ring, with every channel's neighbouring pixels side by side. Inputs are
multiplied as they are stored, with the zero point in the padding and its share of the sum folded into the bias.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import ITEMSIZE, DType, HostArray
from depthwise.ir import Int, Kernel, ceil_div
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.cpu.dots_cost import RING_BYTES, cycles, rates_for
from depthwise.kernels.cpu.dots_writer import Writer
from depthwise.kernels.cpu.neon_requantization import takes_shifted_sums
from depthwise.kernels.cpu.tiles import SCRATCH_BYTES, IntT, Phases
from depthwise.kernels.recipe import Sizes, TunableRecipe, even_splits
from depthwise.problem.folding import HEADROOM, Folded, Row
from depthwise.problem.layer import Axis, Problem
from depthwise.target import CpuTarget

_LONGEST_ROW = 64
_UNROLLED_DOTS = 16


def _can_pair(cols: Axis, depth: int) -> bool:
    """Say whether a filter row leaves a place spare in its last group of taps, so that it can start one place later."""
    return cols.stride == cols.dilation == 1 and cols.taps % depth > 0


@dataclass(frozen=True)
class CpuDots(TunableRecipe[CpuTarget]):
    lanes: int  # output channels in a vector
    depth: int  # taps to an instruction
    columns: int  # outputs in a tile
    block: int  # vectors that are staged together
    strip: int  # output rows in an item of work
    segment: int  # tiles across it
    unroll: int  # straight-line code, rather than a loop over filter rows
    prefetch: int  # fetch what is read and written next
    paired: int = 0  # two neighbouring outputs read the same staged pixels, with their weights one place apart

    name = "dots"
    summary = "vectors of 8-bit channels, staged so that one instruction sums several taps"
    layouts = ("NHWC",)
    switches = ("unroll", "prefetch", "paired")

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: CpuTarget) -> str | None:
        if not problem.scaling or problem.taps == 1 or problem.cols.taps > _LONGEST_ROW:
            return f"it is for 8-bit filters of more than one tap, and up to {_LONGEST_ROW} wide"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native, width = target.integer_bytes // 4, problem.cols.nominal_outputs
        depths = [2 if target.architecture == "x86_64" else 1, *[4] * bool(target.quad_input)]
        if target.quad_input == "uint8" and problem.weight_dtype == "int8" and problem.cols.taps > 2:
            depths = [4]
        widest = min(4 * native, 1 << (problem.filters.bit_length() - 1))
        rows = Phases(problem.rows, is_split=True).first
        # Arm's instructions take no operand from memory, so requantizing needs more registers there.
        free = target.registers - 5 * (target.architecture == "aarch64")
        for depth, lanes in product(depths, sorted({min(2 * native, widest), widest})):
            paired = int(_can_pair(problem.cols, depth))
            sharers, vectors = 1 + paired, ceil_div(problem.filters, lanes)
            largest = min(12, max(2, free // ceil_div(lanes, native) - 2 - sharers))
            for columns in (sharers * each for each in even_splits(ceil_div(width, sharers), largest // sharers)[:3]):
                blocks = sorted({even_splits(vectors, most)[0] for most in (1, 2, 4, 8, 16)})
                # Short strips let threads part by rows, where parting by channels would share cache lines.
                strips = {even_splits(rows.nominal_outputs, max(most, 2 * rows.span))[0] for most in (8, 16)}
                for block, strip in product(blocks, sorted(strips)):
                    plain = cls(problem, target, lanes, depth, columns, block, strip, 1, 0, 0, paired)
                    sized = [replace(plain, segment=n) for n in even_splits(ceil_div(width, columns), 128 // columns)]
                    cached = next((each for each in sized if each.ring_bytes <= RING_BYTES), sized[-1])
                    for each, unroll, prefetch in product(
                        (sized[0], cached), range(1 + (problem.rows.taps > 1)), (0, 1)
                    ):
                        yield replace(each, unroll=unroll, prefetch=prefetch)

    @property
    def weight_dtype(self) -> DType:
        return "int8" if self.depth == 4 else "int16"

    @property
    def staged_dtype(self) -> DType:
        return self.target.quad_input or "uint8" if self.depth == 4 else "int16"

    @property
    def shift(self) -> int:
        """Return what staging adds to the inputs, to bring them into the type that the instruction takes."""
        return dtypes.limits(self.staged_dtype)[0] - dtypes.limits(self.problem.dtype)[0] if self.depth == 4 else 0

    @property
    def is_shifted(self) -> bool:
        """Say whether the weights and the bias are already shifted by the sums' headroom."""
        return takes_shifted_sums(self.target, self.problem.scaling, self.lanes, self.depth)

    @property
    def groups(self) -> int:
        """Count the groups of taps in a filter row. One instruction takes one group."""
        return ceil_div(self.problem.cols.taps, self.depth)

    @property
    def sharers(self) -> int:
        """Count the outputs that read the same slots. Each has its own copy of the weights."""
        return 1 + self.paired

    @property
    def step(self) -> int:
        """Return the input columns from one slot of a staged row to the next."""
        cols = self.problem.cols
        return math.gcd(cols.stride * self.sharers, self.depth * cols.dilation * (self.groups > 1))

    def slot(self, column: Int, group: int) -> Int:
        cols = self.problem.cols
        first = column // self.sharers * (cols.stride * self.sharers // self.step)
        return first + group * self.depth * cols.dilation // self.step

    @property
    def width(self) -> int:
        """Count the outputs in a segment."""
        return min(self.segment * self.columns, max(self.problem.cols.outputs or _LONGEST_ROW**2, self.columns))

    @cached_property
    def slots(self) -> int:
        last = self.slot(self.width - 1, self.groups - 1)
        assert isinstance(last, int)
        return last + 1

    @property
    def vectors(self) -> int:
        return ceil_div(self.problem.filters, self.lanes)

    @cached_property
    def phases(self) -> Phases:
        """Split the rows by the dilation, so that the ring holds only rows that a strip uses."""
        return Phases(self.problem.rows, is_split=True)

    def strips(self, out_height: IntT) -> IntT:
        return ceil_div(out_height, self.strip * self.phases.count) * self.phases.count

    @property
    def ring_bytes(self) -> int:
        """Return the size of the ring of staged rows, which has one extra row for the padding."""
        rows = self.block * (self.phases.first.span + 1)
        return rows * self.slots * self.lanes * self.depth * ITEMSIZE[self.staged_dtype]

    @cached_property
    def order(self) -> list[int]:
        """List the channel in each lane of the sums. x86 unpacks and packs within each 16 bytes of a register."""
        native = self.target.integer_bytes // 4
        if self.target.architecture != "x86_64" or self.lanes <= native:
            return list(range(self.lanes))
        registers = self.lanes // native
        return [
            (part * registers + each) * 4 + i
            for each in range(registers)
            for part in range(native // 4)
            for i in range(4)
        ]

    def invalid_reason(self) -> str | None:
        problem = self.problem
        if self.lanes not in (4, 8, 16, 32, 64) or self.lanes > problem.filters or self.lanes % problem.multiplier:
            return "lanes must be a power of two from 4 to 64, at most the channels and a multiple of the multiplier"
        if self.depth not in (1, 2, 4) or (self.depth == 4 and problem.weight_dtype != "int8"):
            return "depth must be 1 or 2, or 4 if the weights less their zero point fit in int8"
        if max(self.columns, self.block) > 16 or self.ring_bytes > SCRATCH_BYTES:
            return f"columns and block must be at most 16, and the staged rows fit in {SCRATCH_BYTES} bytes"
        if self.paired and (self.columns % 2 or not _can_pair(problem.cols, self.depth)):
            return "paired=1 needs even columns, stride and dilation 1, and a filter width that depth does not divide"
        if self.unroll and problem.rows.taps * self.groups > _UNROLLED_DOTS:
            return f"a filter of more than {_UNROLLED_DOTS} instructions needs unroll=0"
        return None

    def cost(self) -> float:
        return cycles(self, rates_for(self.target))

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.EXACT, self)

    def work(self, sizes: Sizes) -> int:
        items = self.strips(sizes.out_height) * ceil_div(sizes.out_width, self.width)
        return sizes.batch * ceil_div(self.vectors, self.block) * items

    def arrange(self, folded: Folded) -> tuple[HostArray, HostArray]:
        """Arrange the weights as [vector][filter row][sharer][group][lane][tap], and the table's lanes likewise."""
        problem, scale = self.problem, 1 << HEADROOM * self.is_shifted
        assert problem.scaling
        firsts = np.minimum(np.arange(self.vectors) * self.lanes, problem.filters - self.lanes)
        channels = (firsts[:, None] + self.order).astype(np.intp)
        spare = -problem.cols.taps % self.depth
        padded = [np.pad(folded.weights * scale, ((0, 0), (at, spare - at), (0, 0))) for at in range(self.sharers)]
        grouped = np.stack(padded, 1).reshape(-1, self.depth, problem.filters)
        weights = grouped[..., channels].transpose(2, 0, 3, 1)
        rows = folded.rows_for_stored(problem.scaling.input_zero + self.shift)
        rows[Row.BIAS] *= scale
        return weights.astype(dtypes.NUMPY[self.weight_dtype]), folded.table(rows[:, channels.ravel()])

    def build(self) -> Kernel:
        return Writer(self).write()
