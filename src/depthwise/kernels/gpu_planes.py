"""GPU, NCHW: a thread sums a tile of rows × columns of one plane, reading each row in wide pieces.

"shared" first copies a contiguous part of the input to shared memory, exactly as it lies: several
whole planes if they are small, or a strip of rows of one. Nothing is padded; taps that lie in the
padding for every tile are left out of the code, and the rest are guarded. "direct" reads global
memory, and takes any geometry.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import ClassVar, Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    Bool,
    Expr,
    Int,
    Kernel,
    Pointer,
    all_of,
    cast,
    ceil_div,
    maximum,
    minimum,
    shared_size,
)
from depthwise.kernels.frame import Frame
from depthwise.kernels.gpu_cost import (
    GpuRecipe,
    Usage,
    activation_instructions,
    bank_passes,
    blocks_touched,
    register_use,
)
from depthwise.kernels.gpu_memory import Copier, access_width, finished, widened
from depthwise.kernels.gpu_tiles import (
    UNROLLED_TAPS,
    TileCounts,
    TileWriter,
    Tiling,
    tile_sizes,
    tiling,
    unrolling_flaw,
)
from depthwise.kernels.recipe import Sizes
from depthwise.problem import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

_MOST_COPY_PASSES = 128


def _pieces(places: Sequence[int], pad: int, width: int) -> list[tuple[int, int]]:
    """Aligned (place, length) loads that cover the places, each as narrow as it can be."""
    groups: dict[int, list[int]] = {}
    for place in places:
        groups.setdefault((place - pad) // width, []).append(place - pad)
    pieces = []
    for columns in groups.values():
        length = 1 << (columns[0] ^ columns[-1]).bit_length()
        pieces.append((columns[0] // length * length + pad, length))
    return pieces


def _tiles(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """Plausible (rows, columns, unroll)."""
    widths = tile_sizes(problem.cols, 32 if problem.taps > 49 or problem.rows.taps == 1 else 16, is_spaced=False)
    for columns in widths:
        yield from ((rows, columns, 1) for rows in tile_sizes(problem.rows, 14) if rows * columns <= 100)
        if problem.taps > 25 or columns == 1:
            yield 1, columns, 0


@dataclass(frozen=True)
class PlaneRecipe(GpuRecipe):
    rows: int
    columns: int
    unroll: int  # straight-line code, rather than a loop over filter rows

    layouts = ("NCHW",)
    switches: ClassVar[tuple[str, ...]] = ("unroll",)

    @cached_property
    def tilings(self) -> tuple[Tiling, Tiling]:
        return tiling(self.problem.rows, self.rows), tiling(self.problem.cols, self.columns, False)

    @property
    @abstractmethod
    def alignments(self) -> tuple[int, int]:
        """Of the planes that tiles read, and of those that they write."""

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The elements in a tile's loads, and in its stores."""
        cols, size = self.problem.cols, self.problem.itemsize
        step = self.columns if self.tilings[1].nominal_count > 1 else 0
        x_width = access_width(size, self.alignments[0], cols.size or 1, step * cols.stride)
        return x_width, access_width(size, self.alignments[1], cols.outputs or 1, self.columns)

    def flaw(self) -> str | None:
        return unrolling_flaw(*self.tilings, 1, self.unroll)

    def warp_addresses(self, down: int) -> tuple[list[int], list[int], list[int]]:
        """For the threads of a first warp: the byte offsets of their inputs and outputs, and their channels."""
        problem, (rows, cols) = self.problem, self.tilings
        reads, writes, channels = [], [], []
        for thread in range(32):
            rest, column_tile = divmod(thread, cols.nominal_count)
            channel, row_tile = divmod(rest, down)
            oy, ox = rows.first_output(row_tile), column_tile * self.columns
            assert isinstance(oy, int)
            iy = channel // problem.multiplier * rows.axis.nominal_size + oy * rows.axis.stride
            reads.append((iy * cols.axis.nominal_size + ox * cols.axis.stride) * problem.itemsize)
            writes.append(
                ((channel * rows.axis.nominal_outputs + oy) * cols.axis.nominal_outputs + ox) * problem.itemsize
            )
            channels.append(channel)
        return reads, writes, channels

    @cached_property
    def thread_counts(self) -> tuple[TileCounts, float, float, float, float, float]:
        """The tile's counts, then its input loads, stores, arithmetic, overhead and registers."""
        problem, cols, size = self.problem, self.tilings[1], self.problem.itemsize
        counts, (places, guarded, _) = TileCounts.of(*self.tilings, self.unroll), cols.counts
        pieces = (
            places if cols.axis.taps > UNROLLED_TAPS else len(_pieces(list(cols.uses), cols.axis.pad, self.widths[0]))
        )
        outputs, words = self.rows * self.columns, 1 + (size == 8)
        conversions = (size == 2) * (counts.rows_read * places + outputs / 2)
        conversions += (ITEMSIZE[problem.weight_dtype] == 2) * counts.weights_read
        arithmetic = counts.products * words + conversions + outputs * activation_instructions(problem.activation.name)
        guards = counts.guarded_rows * places + (counts.rows_read - counts.guarded_rows) * guarded
        overhead = 50 + guards * size / 6 + 2 * counts.guarded_rows + 6 * counts.turns
        registers = 20 + words * (counts.live_values + min(counts.rows_read, 2) * min(places, 40))
        return counts, counts.rows_read * pieces, outputs / self.widths[1], arithmetic, overhead, registers


class _Writer(TileWriter):
    y: Pointer
    w: Pointer

    def __init__(self, recipe: PlaneRecipe) -> None:
        super().__init__(recipe.frame(), *recipe.tilings)
        self.recipe = recipe
        self.row_step, self.column_step = self.k.width, 1

    def sum(self, x: Pointer, y: Pointer, w: Pointer, channel: Int) -> None:
        """Given where the planes' first rows are, or would be."""
        k = self.k
        self.x = k.offset("x_tile", x, self.iy * k.width + self.ix)
        self.y = k.offset("y_tile", y, self.oy * k.out_width + self.ox)
        self.w, self.start = w, [k.initial(channel)]
        if self.recipe.unroll:
            self.sum_unrolled()
        else:
            self.sum_looped()

    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], is_aligned: bool) -> dict[int, list[Expr]]:
        # The width divides the row's, so a piece is wholly inside the row or wholly outside.
        values: dict[int, list[Expr]] = {}
        for first, length in _pieces(list(guards), self.problem.cols.pad, self.recipe.widths[0] if is_aligned else 1):
            guard = next(guards[place] for place in range(first, first + length) if place in guards)
            loaded = widened(self.k, f"value_x{first}", self.k.load(f"in_x{first}", x, index + first, length, guard))
            values |= {first + offset: [value] for offset, value in enumerate(loaded)}
        return values

    def weights(self, first: Int, tap: int) -> list[Expr]:
        k, name = self.k, f"w_y{tap // self.problem.cols.taps}_x{tap % self.problem.cols.taps}"
        return [k.widen(name, k.load(name, self.w, k.weight_index(0, first + tap)))]

    def write(self, row: Int, sums: Sequence[Sequence[Expr]], guard: Bool) -> None:
        k, width = self.k, self.recipe.widths[1]
        for column in range(0, len(sums), width):
            wanted = all_of(guard, self.cols.has_output(self.ox, column, k.out_width))
            k.store(
                self.y,
                row * k.out_width + column,
                finished(k, [each[0] for each in sums[column : column + width]]),
                wanted,
            )


@dataclass(frozen=True)
class GpuDirect(PlaneRecipe):
    group: int  # threads in a group

    name = "direct"
    summary = "each thread sums a tile of one plane, straight from global memory"

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for tile in _tiles(problem):
            yield cls(problem, target, *tile, min(128, target.max_group))

    @property
    def group_size(self) -> int:
        return self.group

    @property
    def alignments(self) -> tuple[int, int]:
        return self.problem.access.alignment, self.problem.access.alignment

    def flaw(self) -> str | None:
        return self.limit_flaw(0) or super().flaw()

    def usage(self) -> Usage:
        problem, warps = self.problem, self.group / 32
        counts, loads, stores, arithmetic, overhead, registers = self.thread_counts
        reads, writes, channels = self.warp_addresses(self.tilings[0].nominal_count)
        filters = [channel * problem.taps * problem.itemsize for channel in channels]
        lines = [blocks_touched(addresses, 128) for addresses in (reads, writes, filters)]
        read_bytes = self.group * problem.itemsize * self.columns * problem.cols.stride * counts.rows_read
        budget, registers, waits = register_use(
            registers, loads * self.widths[0] * problem.itemsize / 4 / max(1, counts.turns)
        )
        return Usage(
            registers=registers,
            register_budget=budget,
            arithmetic=arithmetic,
            loads=loads + stores + counts.weights_read,
            overhead=overhead,
            cache_cycles=warps * (loads * lines[0] + stores * lines[1] + counts.weights_read * lines[2]),
            sectors=read_bytes / (counts.turns or 1) / 32 + warps * stores * blocks_touched(writes, 32),
            global_loads=loads * lines[0] + counts.weights_read * lines[2],
            round_trips=counts.turns / 2 or waits,
            requests=read_bytes / (counts.turns or 1) / 128 + warps * stores * lines[1],
            unrolled=self.unroll * arithmetic,
        )

    def work(self, sizes: Sizes) -> int:
        rows, cols = self.tilings
        threads = sizes.batch * self.problem.out_channels * rows.count(sizes.out_height) * cols.count(sizes.out_width)
        assert isinstance(threads, int)
        return ceil_div(threads, self.group)

    def build(self) -> Kernel:
        writer, problem = _Writer(self), self.problem
        k = writer.k
        column_tile, row_tile, channel, image = k.unflatten(
            k.let("flat", cast(GROUP, k.index.scalar) * self.group + THREAD),
            column_tile=writer.cols.count(k.out_width),
            row_tile=writer.rows.count(k.out_height),
            channel=problem.out_channels,
        )
        with k.when(image < k.batch):
            writer.locate(row_tile, column_tile)
            x = k.offset("x_plane", k.x, image * k.x_image + channel // problem.multiplier * (k.height * k.width))
            y = k.offset("y_plane", k.y, image * k.y_image + channel * (k.out_height * k.out_width))
            writer.sum(x, y, k.offset("w_channel", k.w, k.weight_index(channel, 0)), channel)
        return k.kernel


@dataclass(frozen=True)
class GpuShared(PlaneRecipe):
    planes: int  # input channels in a group
    strip: int  # tiles down the group's strip, in each phase of the dilation
    stage_output: int  # gather the outputs in shared memory too, and store them in wide pieces

    name = "shared"
    summary = "each group stages whole planes, or a strip of one, in shared memory; each thread sums a tile"
    switches = ("unroll", "stage_output")

    @classmethod
    def refusal(cls, problem: Problem, target: GpuTarget) -> str | None:
        if problem.cols.size is None or problem.rows.size is None:
            return "it is for 2-D layers"
        return super().refusal(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for tile, threads in product(_tiles(problem), (64, 128, 256)):
            rows, cols = cls(problem, target, *tile, 1, 1, 0).tilings
            across, down = (cols.nominal_count * rows.spacing * problem.multiplier, rows.nominal_count // rows.spacing)
            planes, strip = min(threads // (across * down), problem.channels), down
            if planes == 0:
                planes, strip = 1, ceil_div(down, ceil_div(down, max(1, threads // across)))
            # Groups should begin on a wide access's boundary, and preferably divide the channels.
            sizes = (
                rows.axis.nominal_size * cols.axis.nominal_size,
                rows.axis.nominal_outputs * cols.axis.nominal_outputs,
            )
            unit = FULL_ALIGNMENT // math.gcd(FULL_ALIGNMENT, *(size * problem.itemsize for size in sizes))
            near = [count for count in range(planes, planes * 3 // 4, -1) if count % unit == 0]
            planes = next((count for count in near if problem.channels % count == 0), near[0] if near else planes)
            for stage_output in (0, 1):
                yield cls(problem, target, *tile, planes, strip, stage_output)

    @property
    def tiles_down(self) -> int:
        return min(self.strip * self.tilings[0].spacing, self.tilings[0].nominal_count)

    @property
    def strips(self) -> int:
        return ceil_div(self.tilings[0].nominal_count, self.tiles_down)

    @property
    def tiles(self) -> int:
        return self.planes * self.problem.multiplier * self.tiles_down * self.tilings[1].nominal_count

    @property
    def group_size(self) -> int:
        return ceil_div(self.tiles, self.target.warp) * self.target.warp

    @property
    def alignments(self) -> tuple[int, int]:
        return FULL_ALIGNMENT, FULL_ALIGNMENT if self.stage_output else self.problem.access.alignment

    @cached_property
    def staged(self) -> tuple[int, int, int]:
        """The elements of input, output and weights in shared memory."""
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        out_rows = min(self.tiles_down * self.rows, rows.nominal_outputs)
        in_rows = rows.nominal_size if self.strips == 1 else min(rows.reach(out_rows), rows.nominal_size)
        out_planes = self.planes * problem.multiplier
        return (
            self.planes * in_rows * cols.nominal_size,
            out_planes * out_rows * cols.nominal_outputs * self.stage_output,
            out_planes * problem.taps * (problem.weight_order == "channels"),
        )

    @cached_property
    def copy_widths(self) -> tuple[int, int, int]:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        planes = math.gcd(self.planes, problem.channels)
        x_unit, y_unit = cols.nominal_size, cols.nominal_outputs
        if self.strips == 1:
            x_unit *= planes * rows.nominal_size
            y_unit *= planes * problem.multiplier * rows.nominal_outputs
        return (
            access_width(problem.itemsize, problem.access.alignment, x_unit),
            access_width(problem.itemsize, problem.access.alignment, y_unit),
            access_width(
                ITEMSIZE[problem.weight_dtype],
                problem.access.weight_alignment,
                planes * problem.multiplier * problem.taps,
            ),
        )

    @property
    def shared_bytes(self) -> int:
        sizes = (self.problem.itemsize, self.problem.itemsize, ITEMSIZE[self.problem.weight_dtype])
        return sum(shared_size(count * size) for count, size in zip(self.staged, sizes, strict=True))

    @property
    def copy_passes(self) -> list[int]:
        return [
            ceil_div(count, width * self.group_size) for count, width in zip(self.staged, self.copy_widths, strict=True)
        ]

    def flaw(self) -> str | None:
        if self.strips > 1 and (self.planes > 1 or (self.stage_output and self.problem.multiplier > 1)):
            return "a strip must be of one plane, and can stage its output only with multiplier 1"
        if flaw := self.limit_flaw(self.shared_bytes) or super().flaw():
            return flaw
        return "its threads are too few for what they stage" if sum(self.copy_passes) > _MOST_COPY_PASSES else None

    def usage(self) -> Usage:
        size, warps = self.problem.itemsize, self.group_size / 32
        counts, loads, stores, arithmetic, overhead, registers = self.thread_counts
        reads, writes, _ = self.warp_addresses(self.tiles_down)
        x_passes, y_passes, w_passes = self.copy_passes
        out_bytes = self.staged[1] * size or warps * stores * 32 * blocks_touched(writes, 32)
        store_cycles = bank_passes(writes, self.widths[1] * size) if self.stage_output else blocks_touched(writes, 128)
        copy_cycles = 2 * sum(
            max(count * size / 128, passes * warps) for count, passes in zip(self.staged, self.copy_passes, strict=True)
        )
        is_async = self.target.async_copy and self.copy_widths[0] * size >= 4
        return Usage(
            registers=max(registers, 0 if is_async else 20 + min(16, x_passes) * self.copy_widths[0] * size / 4),
            arithmetic=arithmetic,
            loads=loads + stores + counts.weights_read + (2 - is_async) * (x_passes + w_passes) + 2 * y_passes,
            overhead=overhead + 40,
            cache_cycles=warps
            * (loads * bank_passes(reads, self.widths[0] * size) + stores * store_cycles + counts.weights_read)
            + copy_cycles,
            sectors=((self.staged[0] + self.staged[2]) * size + out_bytes) / 32,
            round_trips=1.3 + 0.2 * self.stage_output + (not is_async) * x_passes / 16,
            requests=sum(self.staged) * size / 128 + (not self.stage_output) * warps * stores * store_cycles,
            unrolled=self.unroll * arithmetic,
            barriers=1 + self.stage_output,
            shared_bytes=self.shared_bytes,
        )

    def work(self, sizes: Sizes) -> int:
        return sizes.batch * ceil_div(self.problem.channels, self.planes) * self.strips

    def build(self) -> Kernel:
        writer, problem, rows, multiplier = (_Writer(self), self.problem, self.problem.rows, self.problem.multiplier)
        k, copier = writer.k, Copier(writer.k, self.target)
        strip, chunk, image = k.unflatten(GROUP, strip=self.strips, chunk=ceil_div(problem.channels, self.planes))
        first = k.let("first_channel", chunk * self.planes)
        planes = (
            self.planes
            if problem.channels % self.planes == 0
            else k.let("planes", minimum(problem.channels - first, self.planes))
        )
        in_plane, out_plane = k.height * k.width, k.out_height * k.out_width
        out_top = k.let("out_top", strip * (self.tiles_down * self.rows))
        top: Int = 0
        x_count, y_count = planes * in_plane, planes * (multiplier * out_plane)
        if self.strips > 1:
            source, height = out_top * rows.stride - rows.pad, self.tiles_down * self.rows
            top = k.let("top", maximum(source, 0))
            bottom = minimum(source + rows.reach(height), k.height)
            x_count = k.let("x_count", (bottom - top) * k.width)
            y_count = k.let("y_count", minimum(k.out_height - out_top, height) * k.out_width)

        x = k.allocate("x_staged", problem.dtype, self.staged[0], "shared")
        source_x = k.offset("x_group", k.x, image * k.x_image + (first * in_plane + top * k.width))
        copier.copy_flat(x, source_x, x_count, self.staged[0], self.copy_widths[0])
        w = k.offset("w_group", k.w, k.weight_index(first * multiplier, 0))
        if self.staged[2]:
            source_w, w = w, k.allocate("w_staged", problem.weight_dtype, self.staged[2], "shared")
            copier.copy_flat(w, source_w, planes * (multiplier * problem.taps), self.staged[2], self.copy_widths[2])
        y = destination = k.offset(
            "y_group", k.y, image * k.y_image + (first * (multiplier * out_plane) + out_top * k.out_width)
        )
        if self.stage_output:
            y = k.allocate("y_staged", problem.dtype, self.staged[1], "shared")
        column_tile, row_tile, plane = k.unflatten(
            THREAD, column_tile=writer.cols.nominal_count, row_tile=self.tiles_down
        )
        row_tile = k.let("image_row_tile", strip * self.tiles_down + row_tile)
        copier.finish()

        with k.when(all_of(plane < planes * multiplier, self.strips == 1 or row_tile < writer.rows.nominal_count)):
            writer.locate(row_tile, column_tile)
            writer.sum(
                k.offset("x_plane", x, plane // multiplier * in_plane - top * k.width),
                k.offset("y_plane", y, plane * out_plane - out_top * k.out_width),
                k.offset("w_channel", w, k.weight_index(plane, 0)),
                first * multiplier + plane,
            )
        if self.stage_output:
            k.barrier()
            width = self.copy_widths[1]
            for start in range(0, self.staged[1], width * self.group_size):
                index = THREAD * width + start
                with k.when(
                    (isinstance(y_count, int) and start + width * self.group_size <= y_count) or index < y_count
                ):
                    k.store(destination, index, k.load("gathered", y, index, width))
        return k.kernel
