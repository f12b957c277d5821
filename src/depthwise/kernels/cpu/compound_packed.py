"""CPU, either layout: y with its statistics, or both gradients, from vectors of channels in one pass over memory.

    block of vectors -> strip of an image -> row -> pack the window's new rows -> tile of columns -> vector

The pixels are y's in the forward pass and x's in the backward pass. The rows of the other tensor that they meet are
kept in a ring, with their padding and after their fused operations. The results and the sums all come from that copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Self

from depthwise import dtypes
from depthwise.ir import Kernel, ceil_div
from depthwise.kernels.common.compound import CompoundRecipe, bias_reason, pixel_axes, pixel_extent
from depthwise.kernels.cpu.compound_writer import Writer
from depthwise.kernels.cpu.packing import Window, lanes_violation
from depthwise.kernels.cpu.tiles import CACHE_LINE, SCRATCH_BYTES, tile_lengths
from depthwise.kernels.recipe import Sizes, even_splits
from depthwise.problem.fused import chain_cost
from depthwise.problem.layer import Axis, Problem
from depthwise.target import CpuTarget

# A tile is straight-line code, so larger filters and strides are left to separate kernels.
_MOST_TAPS, _MOST_STRIDE = 49, 8
# These are enough items for many threads to share evenly, and the least work that is worth one.
_ITEMS, _ITEM_CYCLES = 32, 60000


@dataclass(frozen=True)
class CpuCompoundPacked(CompoundRecipe[CpuTarget]):
    lanes: int  # filters in a vector
    block: int  # vectors that are packed together
    columns: int  # pixels in a tile
    strip: int  # rows of pixels that one thread takes at a time
    segment: int  # tiles across a strip

    name = "packed"
    summary = "vectors of channels, packed a row at a time, give the result and the sums at once"
    layouts = ("NHWC", "NCHW")

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: CpuTarget) -> str | None:
        if not problem.is_compound or problem.taps > _MOST_TAPS:
            return f"it takes filters of up to {_MOST_TAPS} taps"
        if problem.computes != "output" and (
            problem.multiplier > 1 or max(problem.rows.stride, problem.cols.stride) > _MOST_STRIDE
        ):
            return f"it takes the gradients of layers with multiplier 1, and strides up to {_MOST_STRIDE}"
        return bias_reason(problem) or super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        lanes = min(target.sums_per_vector(problem.dtype), 1 << (problem.filters.bit_length() - 1))
        vectors, (down, across) = ceil_div(problem.filters, lanes), pixel_axes(problem)
        if problem.layout == "NHWC":
            blocks, lengths = {ceil_div(vectors, parts) for parts in (1, 2, 4, 16)}, tile_lengths(across, 8)[:2]
        else:  # a tile is transposed in squares
            blocks, lengths = {1}, [max(1, max(lanes, 4) // across.spread) * across.spread]
        strip = tile_lengths(down, 64)[0]
        for block, columns, budget in product(sorted(blocks), lengths, (SCRATCH_BYTES // 4, SCRATCH_BYTES)):
            segments = even_splits(ceil_div(across.nominal_outputs, columns), 64)
            sized = (cls(problem, target, lanes, block, columns, strip, segment) for segment in segments)
            yield from islice((each for each in sized if each.scratch_bytes <= budget), 1)

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        return pixel_axes(self.problem)

    @cached_property
    def window(self) -> Window:
        """Return the size of the ring, which serves one stride's worth of rows of pixels."""
        down, across = self.axes
        return Window(down.reach(down.spread), across.reach(self.segment * self.columns), self.lanes)

    @property
    def pitch(self) -> int:
        """Count the vectors from one packed pixel to the next. A round number would crowd a few sets of the cache."""
        return self.block + 2 * (self.block % 8 == 0)

    @property
    def vectors(self) -> int:
        return ceil_div(self.problem.filters, self.lanes)

    @property
    def parts(self) -> int:
        return ceil_div(self.vectors, self.block)

    @cached_property
    def entries(self) -> list[tuple[str, int]]:
        """List a filter's sums, each as the name of a result and a tap."""
        return [
            (each.name, tap) for each in self.totals for tap in range(self.problem.length(each) // self.problem.filters)
        ]

    @property
    def scratch_bytes(self) -> int:
        tables = self.block * (self.problem.taps + 2 + 2 * len(self.entries)) * self.lanes
        return (self.pitch * self.window.size + tables) * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    def invalid_reason(self) -> str | None:
        down, across = self.axes
        if reason := lanes_violation(self.lanes, self.problem.filters):
            return reason
        if self.problem.layout == "NCHW" and self.block > 1:
            return "in NCHW, block must be 1"
        if self.columns > 32 or self.columns % across.spread or self.strip % down.spread:
            return "columns must be at most 32, and a tile or strip of x's gradient a multiple of the stride"
        if min(self.window.height, self.window.width) < 1:
            return "a strip's window is empty"
        if self.scratch_bytes > SCRATCH_BYTES:
            return f"it packs {self.scratch_bytes} bytes, and may pack {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        problem, (down, across), window = self.problem, self.axes, self.window
        is_forward, is_planar = problem.computes == "output", problem.layout == "NCHW"
        height, width = down.nominal_outputs, across.nominal_outputs
        strips = ceil_div(height, self.strip) * ceil_div(width, self.segment * self.columns)
        tensors = 1 + bool(problem.grad_prologue)
        on_window = chain_cost(problem.prologue if is_forward else problem.grad_prologue)
        on_pixel = 4 if is_forward else 2 * chain_cost(problem.prologue) + 4 * problem.has_input_norm
        packed = strips * min(down.reach(self.strip), window.height * self.strip)
        each = (2 + 2.7 * tensors if is_planar else 5 + 0.7 * tensors) + on_window * 0.4
        # A row of a plane that ends in part of a square is slow to transpose.
        packing = packed * (window.width * each + (50 + 150 * is_planar * bool(width % self.lanes)) / self.block)
        products = problem.taps / (down.spread * across.spread) * (2 - is_forward)
        tile = 8 + (problem.taps + len(self.entries)) / down.spread * 0.7
        pixel = products * 0.55 + on_pixel * 0.4 + (2 - is_forward) * (0.7 + 3 * is_planar)
        cycles = (
            packing + height * (ceil_div(width, self.columns) * tile + width * pixel) + strips * 3 * len(self.entries)
        )
        if not is_planar and height == 1:  # there is no next row to prefetch
            cycles *= 2
        if not is_planar and self.parts > 1:  # memory serves short runs slowly
            moved = packed * window.width * tensors + height * width * (2 - is_forward)
            cycles += moved * 12 * CACHE_LINE / (self.block * self.lanes * problem.itemsize)
        return float(self.parts * self.block * cycles)

    def splits(self, sizes: Sizes) -> int:
        height, width = pixel_extent(self.problem, *sizes[3:7])
        strips = sizes.batch * ceil_div(height, self.strip) * ceil_div(width, self.segment * self.columns)
        assert isinstance(strips, int)
        return max(1, min(strips, ceil_div(_ITEMS, self.parts), int(self.cycles(sizes) / self.parts // _ITEM_CYCLES)))

    def work(self, sizes: Sizes) -> int:
        return self.parts * self.splits(sizes)

    def build(self) -> Kernel:
        return Writer(self).write()
