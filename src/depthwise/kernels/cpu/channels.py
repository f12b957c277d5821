"""This CPU schedule for NHWC sums vectors of channels, in register tiles along each output row.

    channel block -> output row -> tile of columns -> channel vector -> filter row -> filter columns

A volume's output slices come before its rows, and its filter's slices before the filter's rows.

Filter rows are clipped to the image and edge tiles are specialised, so nothing is padded. Under a large
filter, pixels lie too far apart to stay in the cache, so a block's strip of input is first packed. In a
volume, a packed strip goes through the whole depth before the next begins, so that each slice of it is packed once.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

from depthwise import dtypes
from depthwise.ir import Kernel, ceil_div
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.cpu.channels_cost import L2_REACH, cycles, rates_for
from depthwise.kernels.cpu.channels_writer import UNROLLED_TAPS, Writer
from depthwise.kernels.cpu.slices import ring_slots
from depthwise.kernels.cpu.tiles import CACHE_LINE, SCRATCH_BYTES, IntT, Phases, Walk, generous_outputs, tile_lengths
from depthwise.kernels.recipe import Sizes, TunableRecipe, even_splits
from depthwise.problem.layer import Axis, Problem
from depthwise.target import CpuTarget

# Longer rows are cut into items of about this many outputs, so that threads can share them.
_SEGMENT = 128
_L2_SHARE = 256 * 1024
# So many outputs of each channel repay staging a block's weights again.
_SLAB_PIXELS = 512
# A tile of several rows is straight-line code.
_TALL_TILE_PRODUCTS = 400
# Larger filters are bound by arithmetic, where one long row of sums loads fewer weights.
_TALL_TILE_TAPS = 25


@dataclass(frozen=True)
class CpuChannels(TunableRecipe[CpuTarget]):
    lanes: int  # output channels in a vector
    columns: int  # outputs in a tile
    block: int  # channel vectors that are finished over the whole image before the next are begun
    stage_weights: int  # copy a block's weights to scratch memory, contiguous and converted
    strip: int  # output rows whose input is copied to scratch memory likewise; 0 reads it where it lies
    rows: int = 1  # output rows in a tile, which then load the input rows that they share once

    name = "channels"
    summary = "vectors of channels, in register tiles along each output row"
    layouts = ("NHWC",)
    switches = ("stage_weights",)
    optional = ("strip",)
    takes_transposed = takes_volumes = True

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: CpuTarget) -> str | None:
        if problem.cols.spread > 1 and problem.cols.taps > UNROLLED_TAPS:
            return f"with a transposed stride, it takes filters up to {UNROLLED_TAPS} columns"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.sums_per_vector(problem.dtype)
        # Small filters are bound by memory, which is fastest in long runs: whole pixels, unless all is cached.
        is_cached = problem.bytes_per_image < L2_REACH // 2
        fewest_channels = 0 if problem.taps > 9 else 64 if is_cached else math.inf
        across, down = (Phases(axis, is_split=True).first for axis in (problem.cols, problem.rows))
        shares_rows = problem.is_plain and down.stride < down.span and down.dilation == 1 and down.nominal_outputs > 1
        shares_rows &= problem.plane_taps <= _TALL_TILE_TAPS
        # Under a filter of one column, only rows can share their inputs.
        heights = (1,) if not shares_rows else (1, 2, 3, 4) if across.taps > 1 else (1, 2, 3, 4, 6)
        for lanes, rows in product((native, 2 * native), heights):
            registers = target.registers * native // lanes
            largest = min(registers - 2, 14) if rows == 1 else (registers - 1) // rows - 2
            lengths = tile_lengths(across, largest) if largest > 0 else []
            for columns in lengths[: 5 if rows > 1 else 7 if problem.cols.outputs else 10]:
                plain = cls(problem, target, lanes, columns, 1, 0, 0, rows)
                if rows > 1 and plain.invalid_reason():
                    continue
                blocks = {min(plain.vectors, 2**power) for power in range(6)}
                for block in sorted({size for size in blocks if size * lanes >= fewest_channels} | {plain.vectors}):
                    yield replace(plain, block=block)
                    yield (staged := replace(plain, block=block, stage_weights=1))
                    is_narrow = block * lanes * problem.itemsize <= 4 * CACHE_LINE
                    # A staged input also goes through its prologue just once.
                    is_reread = problem.taps > 9 or problem.prologue
                    can_stage_tile = rows == 1 or (problem.is_volume and problem.rows.dilation == 1)
                    if problem.is_plain and is_reread and can_stage_tile and is_narrow:
                        yield from staged._with_strips()

    def _with_strips(self) -> Iterator[Self]:
        """Yield the tallest strip that fits in scratch memory, and the tallest that needs no narrower segments."""
        tiles = ceil_div(generous_outputs(self.problem.rows), self.rows)
        strips = [replace(self, strip=count * self.rows) for count in even_splits(tiles, 64 // self.rows)]
        fitting = [each for each in strips if each.scratch_bytes <= SCRATCH_BYTES]
        yield from fitting[:1]
        yield from [each for each in fitting if each.segment_tiles == strips[-1].segment_tiles][:1]

    @cached_property
    def inputs_per_vector(self) -> int:
        return max(1, self.lanes // self.problem.multiplier - self.lanes % self.problem.fan_in)

    @cached_property
    def vectors_per_input(self) -> int:
        return ceil_div(self.problem.multiplier, self.lanes)

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.problem.channels, self.inputs_per_vector) * self.vectors_per_input

    @cached_property
    def vector_bytes(self) -> int:
        return self.lanes * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @cached_property
    def taps_at_once(self) -> int:
        """Count the weights of each filter row in use that fit in registers beside the sums and an input."""
        registers = self.target.registers // ceil_div(self.vector_bytes, self.target.vector_bytes)
        spare = 1 + (self.problem.multiplier > 1 or self.target.architecture == "aarch64")
        return max(1, (registers - self.rows * self.columns - spare) // self.rows)

    @property
    def has_ring(self) -> bool:
        """Say whether the packed strips of a volume's slices are kept for the next output slices."""
        return bool(self.strip) and self.problem.is_volume

    @property
    def finishes_rows_early(self) -> bool:
        """Say whether each row of a tile is stored as soon as it is complete.

        On Arm, conversions and stores then share the vector units with the next row's multiply-adds.
        """
        return self.target.architecture == "aarch64" and self.rows > 1 and not self.problem.is_volume

    @cached_property
    def phases(self) -> Phases:
        return Phases(self.problem.cols, is_split=not self.strip)

    def walk(self, axis: Axis) -> Walk:
        products = axis.taps if self.rows == 1 else self.rows * self.problem.plane_taps
        return Walk(axis.with_runtime_size() if axis.taps > UNROLLED_TAPS else axis, self.columns, products)

    @cached_property
    def segment_tiles(self) -> int:
        """Return the tiles across a segment. Its input rows should stay in the L2 cache for the next output rows."""
        problem, count = self.problem, self.phases.count
        pixel = min(self.block * self.inputs_per_vector, problem.channels) * problem.itemsize
        fitting = _L2_SHARE // (problem.depth.taps * problem.rows.taps * problem.cols.stride * pixel)
        outputs = _SEGMENT if self.strip or problem.rows.taps == 1 else min(_SEGMENT, fitting)
        most = max(1, outputs // (count * self.columns))
        if problem.cols.outputs is None and not self.strip:
            return most
        if self.strip:
            room = SCRATCH_BYTES // (self.block * self.vector_bytes) - self.stage_weights * problem.taps
            height = problem.rows.reach(self.strip)
            width = room // ring_slots(problem.depth) // min(height, problem.rows.size or height)
            if width < (problem.cols.size or math.inf):
                most = max(1, min(most, ((width - problem.cols.span) // problem.cols.stride + 1) // self.columns))
        tiles = ceil_div(generous_outputs(self.phases.first), self.columns)
        return ceil_div(tiles, ceil_div(tiles, most))

    @cached_property
    def staged_size(self) -> tuple[int, int]:
        """Return the rows and the columns of input in an item's strip."""
        rows, cols = self.problem.rows, self.problem.cols
        height, width = rows.reach(self.strip), cols.reach(self.segment_tiles * self.columns)
        return min(height, rows.size or height), min(width, cols.size or width)

    @property
    def scratch_bytes(self) -> int:
        inputs = ring_slots(self.problem.depth) * math.prod(self.staged_size) if self.strip else 0
        return self.block * (self.stage_weights * self.problem.taps + inputs) * self.vector_bytes

    def invalid_reason(self) -> str | None:
        if self.lanes not in (1, 2, 4, 8, 16, 32, 64) or self.columns > 32:
            return "lanes must be a power of two up to 64, and columns at most 32"
        if self.columns % self.problem.cols.spread or self.lanes < self.problem.fan_in:
            return "columns must be a multiple of a transposed stride, and a vector must hold all that one output sums"
        if self.strip and not self.problem.is_plain:
            return "a transposed layer with a stride, a multiplier or padding beyond its filter needs strip=0"
        if self.strip % self.rows:
            return "strip must be a multiple of rows"
        products = self.rows * self.columns * self.problem.plane_taps
        if self.rows > 1 and (not self.problem.is_plain or products > _TALL_TILE_PRODUCTS):
            return f"a tile of several rows needs no transposed stride, and at most {_TALL_TILE_PRODUCTS} products"
        if self.scratch_bytes > SCRATCH_BYTES:
            return f"it stages {self.scratch_bytes} bytes, and may stage {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        return cycles(self, rates_for(self.target))

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW if self.problem.fan_in == 1 else SumOrder.CHANNELS_APART, self)

    def work(self, sizes: Sizes) -> int:
        segments = ceil_div(sizes.out_width, self.segment_tiles * self.columns * self.phases.count)
        strips = math.prod(self.bands(sizes.out_height)) * math.prod(self.slabs(sizes.out_depth))
        return sizes.batch * ceil_div(self.vectors, self.block) * strips * segments

    @property
    def row_phases(self) -> int:
        """Return how far apart output rows are visited, so that each shares input rows with the one before."""
        return Phases(self.problem.rows, is_split=not self.strip).count

    @property
    def item_rows(self) -> int:
        """Count the output rows over which an item of work ranges."""
        return self.strip or self.rows * self.row_phases

    def strips(self, out_height: IntT) -> IntT:
        return ceil_div(out_height, self.item_rows) * self.row_phases

    def bands(self, out_height: IntT) -> tuple[IntT | int, IntT | int]:
        """Return the number of bands in a slice, and the strips in each.

        A band goes through the whole depth before the next begins, so that its input slices stay in the L2 cache.
        """
        problem, strips = self.problem, self.strips(out_height)
        if problem.depth.taps == 1 or self.strip:
            return 1, strips
        row_bytes = (
            problem.depth.span * problem.cols.nominal_size * problem.channels * problem.itemsize * problem.rows.stride
        )
        shared_rows = ceil_div(problem.rows.span, problem.rows.stride) - 1
        most = ceil_div(max(_L2_SHARE // row_bytes, shared_rows, 1), self.rows)
        count = ceil_div(strips, most)
        return count, ceil_div(strips, count)

    def slabs(self, out_depth: IntT) -> tuple[IntT | int, IntT | int]:
        """Return the number of slabs in a volume, and the slices in each.

        Every block of channels is finished in one slab before the next slab begins. Otherwise threads would each take
        a block of the same pixels, and contend for their cache lines and pages.
        """
        rows, cols = self.problem.rows, self.problem.cols
        if self.block >= self.vectors or not self.problem.is_volume or self.strip:
            return 1, out_depth
        band = rows.nominal_outputs * cols.nominal_outputs // self.bands(rows.nominal_outputs)[0]
        count = ceil_div(out_depth, ceil_div(_SLAB_PIXELS, max(1, band)))
        return count, ceil_div(out_depth, count)

    def build(self) -> Kernel:
        return Writer(self).write()
