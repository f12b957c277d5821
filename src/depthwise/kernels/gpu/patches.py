"""This GPU schedule for NHWC sums its tiles from a patch of the image that the group has staged in shared memory.

The patch has its padding written out, and the weights lie beside it. So the loop over the filter's rows has no guard
and no address to work out, and a thread needs few registers.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import GROUP, THREAD, Bool, Expr, Int, Kernel, Pointer, all_of, cast, ceil_div, shared_size, within
from depthwise.kernels.common.windows import origin
from depthwise.kernels.gpu.channels import ChannelRecipe, ChannelWriter, lane_choices
from depthwise.kernels.gpu.cost import Usage, bank_passes, blocks_per_run, finishing_instructions
from depthwise.kernels.gpu.memory import Copier, access_width, load_run
from depthwise.kernels.gpu.tiles import straight_products, tile_sizes, unrolling_violation
from depthwise.kernels.recipe import Sizes, even_splits
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

_MOST_COPY_PASSES = 48
# The bytes of a pixel that a group may take: from a sector to a cache line.
_RUNS = (32, 64, 128)


@dataclass(frozen=True)
class GpuPatches(ChannelRecipe):
    across: int  # tiles along a row of the patch. The group's size decides how many lie below each other
    unroll: int  # straight-line code, rather than a loop over filter rows

    name = "patches"
    summary = "each group stages a padded patch and the weights in shared memory; each thread sums a tile"
    switches = ("unroll",)
    takes_transposed = False

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if max(problem.rows.dilation, problem.cols.dilation) > 1 or problem.rows.taps == 1:
            return "it is for undilated filters of several rows"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        rows, cols = problem.rows, problem.cols
        for lanes, columns in product(lane_choices(problem), tile_sizes(cols, 16)):
            vectors, size = problem.out_channels // lanes, lanes * problem.itemsize
            divisors = [span for span in range(1, min(vectors, 64) + 1) if vectors % span == 0]
            spans = {min(divisors, key=lambda span: abs(math.log(span * size / run))) for run in _RUNS}
            heights = [each for each in tile_sizes(rows, 7) if 7 <= each * lanes * columns <= 56]
            for span, height, threads in product(sorted(spans), heights, (64, 128, 256)):
                tiles_across = ceil_div(cols.nominal_outputs, columns)
                for across in {even_splits(tiles_across, ceil_div(width, columns))[0] for width in (8, 16, 32)}:
                    if span * across <= threads:
                        down = even_splits(ceil_div(rows.nominal_outputs, height), threads // (span * across))[0]
                        group = ceil_div(span * across * down, target.warp) * target.warp
                        yield cls(problem, target, lanes, height, columns, span, group, across, int(height > 1))

    @cached_property
    def down(self) -> int:
        """Count the tiles down the patch. They are as few as cover the image with the same number of patches."""
        most = max(1, self.group // (self.span * self.across))
        return most if self.problem.rows.size is None else even_splits(self.tilings[0].nominal_count, most)[0]

    @cached_property
    def extents(self) -> tuple[int, int]:
        """Return the patch's rows and columns of inputs."""
        return self.problem.rows.reach(self.down * self.rows), self.problem.cols.reach(self.across * self.columns)

    @property
    def depth_of_patch(self) -> int:
        """Count the patch's channels."""
        return self.span * self.inputs

    @property
    def copy_width(self) -> int:
        problem = self.problem
        return access_width(problem.itemsize, problem.access.alignment, self.depth_of_patch, problem.x_pitch)

    @property
    def x_width(self) -> int:
        return access_width(self.problem.itemsize, FULL_ALIGNMENT, self.inputs)

    def read_passes(self, pitch: int) -> int:
        """Count the cycles in which shared memory serves a warp one input each, if its rows lie `pitch` apart."""
        rows, cols, addresses = self.problem.rows, self.problem.cols, []
        for thread in range(32):
            (column, row), slot = divmod(thread // self.span, self.down), thread % self.span
            pixel = row * self.rows * rows.stride * pitch + column * self.columns * cols.stride * self.depth_of_patch
            addresses.append((pixel + slot * self.inputs) * self.problem.itemsize)
        return bank_passes(addresses, max(4, self.x_width * self.problem.itemsize))

    @cached_property
    def pitch(self) -> int:
        """Return the elements between the patch's rows, with the padding that spreads a warp's reads over the banks."""
        row, unit = self.extents[1] * self.depth_of_patch, FULL_ALIGNMENT // self.problem.itemsize
        first = ceil_div(row, unit) * unit
        return min(range(first, first + 8 * unit, unit), key=self.read_passes)

    @property
    def weight_count(self) -> int:
        return self.span * self.lanes * self.problem.taps

    @property
    def weight_copy_width(self) -> int:
        return self.w_width(self.span * self.lanes) if self.problem.weight_order == "taps" else 1

    @cached_property
    def staged_bytes(self) -> int:
        problem = self.problem
        patch, weights = self.extents[0] * self.pitch, self.weight_count
        return shared_size(patch * problem.itemsize) + shared_size(weights * ITEMSIZE[problem.weight_dtype])

    @property
    def copy_passes(self) -> int:
        vectors = math.prod(self.extents) * self.depth_of_patch // self.copy_width
        return ceil_div(vectors, self.group) + ceil_div(self.weight_count // self.weight_copy_width, self.group)

    @property
    def straight_products(self) -> int:
        return straight_products(*self.tilings, self.unroll) * self.lanes

    def invalid_reason(self) -> str | None:
        if self.lanes % self.problem.multiplier:
            return f"lanes must be a multiple of the multiplier, {self.problem.multiplier}"
        if self.span * self.across > self.group:
            return "a group needs at least span × across threads"
        if self.copy_passes > _MOST_COPY_PASSES:
            return "its threads are too few for what they stage"
        return unrolling_violation(*self.tilings, self.lanes, self.unroll) or super().invalid_reason()

    def work(self, sizes: Sizes) -> int:
        down = ceil_div(sizes.out_height, self.down * self.rows)
        return sizes.batch * self.chunks * down * ceil_div(sizes.out_width, self.across * self.columns)

    @property
    def penalty(self) -> float:
        """Return what was measured beyond the estimate. NVIDIA's OpenGL ES takes twice as long as with `registers`."""
        by_device = 2.5 if self.target.masks_loads else 1 if self.target.async_copy else 1.15
        return by_device * (0.9 if self.problem.is_lone else 1.2 if self.problem.taps > 49 else 1)

    def usage(self) -> Usage:
        problem, size, counts, warps = self.problem, self.problem.itemsize, self.counts(self.unroll), self.group / 32
        places, outputs = self.tilings[1].counts[0], self.rows * self.columns
        reads, weights = counts.rows_read * places * self.inputs, counts.weights_read * self.lanes
        weight_size, run = ITEMSIZE[problem.weight_dtype], self.depth_of_patch * size
        w_loads = weights / access_width(weight_size, FULL_ALIGNMENT, self.lanes)
        x_loads, stores = reads / self.x_width, outputs * self.lanes / self.y_width
        inside = math.prod(map(min, self.extents, (problem.rows.nominal_size, problem.cols.nominal_size)))
        pixels = inside + self.down * self.across * outputs * problem.multiplier + problem.taps
        lines, sectors = (pixels * blocks_per_run(run, math.gcd(run, problem.x_pitch * size), n) for n in (128, 32))
        conversions = (size <= 2) * (3 - size) * (reads + outputs * self.lanes / 2) + (weight_size <= 2) * weights
        is_async = self.target.async_copy and self.copy_width * size >= 4
        return Usage(
            registers=20 + (1 + (size == 8)) * (counts.live_values * self.lanes + min(places, 8) * self.inputs),
            arithmetic=(counts.products * (1 + (size == 8)) + outputs * finishing_instructions(problem)) * self.lanes
            + conversions
            + reads * problem.prologue_cost,
            loads=x_loads + w_loads + stores + (2 - is_async) * self.copy_passes,
            overhead=60 + 12 * self.copy_passes + 4 * counts.iterations,
            cache_cycles=warps * (x_loads * self.read_passes(self.pitch) + w_loads) + lines + self.staged_bytes / 128,
            sectors=sectors,
            requests=lines,
            round_trips=1.3 + (not is_async) * self.copy_passes / 16,
            unrolled=self.unroll * counts.products * self.lanes,
            barriers=1,
            shared_bytes=self.staged_bytes,
        )

    def build(self) -> Kernel:
        return _Writer(self).kernel(self.unroll)


class _Writer(ChannelWriter):
    recipe: GpuPatches

    @contextmanager
    def thread(self) -> Iterator[None]:
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        counts = self.rows.count(k.out_height), self.cols.count(k.out_width)
        chunk, patch_column, patch_row, image = k.unflatten(
            cast(GROUP, k.index.scalar),
            chunk=recipe.chunks,
            patch_column=ceil_div(counts[1], recipe.across),
            patch_row=ceil_div(counts[0], recipe.down),
        )
        copier = Copier(k, recipe.target)
        top, left = patch_row * (recipe.down * recipe.rows), patch_column * (recipe.across * recipe.columns)
        patch = self._stage_patch(
            copier, image, chunk, k.let("top", origin(rows, top)), k.let("left", origin(cols, left))
        )
        weights = self._stage_weights(copier, chunk)
        copier.finish()
        # Neighbours along a row could not be moved to other banks by padding, so threads run down the patch first.
        slot, own_row, own_column = k.unflatten(THREAD, slot=recipe.span, own_row=recipe.down)
        row_tile = k.let("row_tile", patch_row * recipe.down + own_row)
        column_tile = k.let("column_tile", patch_column * recipe.across + own_column)
        with k.when(all_of(own_column < recipe.across, row_tile < counts[0], column_tile < counts[1])):
            self.locate(row_tile, column_tile)
            self.row_step, self.column_step = recipe.pitch, recipe.depth_of_patch
            corner = own_row * (recipe.rows * rows.stride * recipe.pitch) + slot * recipe.inputs
            self.x = k.offset("x_tile", patch, corner + own_column * (recipe.columns * cols.stride * self.column_step))
            self.w = k.offset("w_channel", weights, slot * recipe.lanes)
            self.begin_channels(image, k.let("channel", (chunk * recipe.span + slot) * recipe.lanes))
            yield

    def _items(self, count: int) -> Iterator[tuple[Int, Bool]]:
        """Yield each of so many items that a thread may have to copy, and whether it does."""
        for first in range(0, count, self.recipe.group):
            yield self.k.let("item", THREAD + first), first + self.recipe.group <= count or count - first > THREAD

    def _stage_patch(self, copier: Copier, image: Int, chunk: Int, top: Int, left: Int) -> Pointer:
        k, recipe, pitch = self.k, self.recipe, self.problem.x_pitch
        (height, width), depth, lanes = recipe.extents, recipe.depth_of_patch, recipe.copy_width
        patch = k.allocate("patch", self.problem.dtype, height * recipe.pitch, "shared")
        source = k.offset("x_patch", k.x, image * k.x_image + ((top * k.width + left) * pitch + chunk * depth))
        for item, is_wanted in self._items(height * width * depth // lanes):
            vector, column, row = k.unflatten(item, vector=depth // lanes, column=width)
            is_real = all_of(within(top + row, k.height), within(left + column, k.width))
            to = row * recipe.pitch + column * depth + vector * lanes
            start = (k.let_index("row", row) * k.width + column) * pitch + vector * lanes
            copier.copy(patch, to, source, start, lanes, is_wanted, is_real)
        return patch

    def _stage_weights(self, copier: Copier, chunk: Int) -> Pointer:
        """Stage the group's weights with the taps outermost, in the order in which they are met."""
        k, recipe, lanes = self.k, self.recipe, self.recipe.weight_copy_width
        filters = recipe.span * recipe.lanes
        staged = k.allocate("w_staged", self.problem.weight_dtype, recipe.weight_count, "shared")
        for item, is_wanted in self._items(recipe.weight_count // lanes):
            vector, tap = k.unflatten(item, vector=filters // lanes)
            start = k.weight_index(chunk * filters + vector * lanes, tap)
            copier.copy(staged, item * lanes, k.w, start, lanes, is_wanted)
        return staged

    def fetch(self, x: Pointer, index: Int, place: int, guard: Bool) -> list[Expr]:
        return super().fetch(x, index, place, guard is not False)

    def weights(self, first: Int, tap: int) -> list[Expr]:
        lanes = self.recipe.lanes
        width = access_width(ITEMSIZE[self.problem.weight_dtype], FULL_ALIGNMENT, lanes)
        return load_run(self.k, f"w_tap{tap}", self.w, (first + tap) * (self.recipe.span * lanes), lanes, width)
