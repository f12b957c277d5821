"""This GPU schedule for NCHW weight gradients reads its tiles from shared memory.

In each iteration a group copies whole planes of a few images, or a strip of them, exactly as they lie. The
next iteration's copy is under way while its threads, each tied to one plane and one block of taps, sum this one.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

from depthwise.ir import GROUP, THREAD, Int, Kernel, Pointer, all_of, ceil_div, maximum, minimum, shared_size
from depthwise.kernels.common.accessors import Accessor
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.gpu.cost import Usage, bank_passes
from depthwise.kernels.gpu.gradient_tiles import TapSums, TileGradientRecipe, gradient_tiles
from depthwise.kernels.gpu.gradients import register_budget
from depthwise.kernels.gpu.memory import Box, Copier, access_width
from depthwise.kernels.gpu.tiles import InStrips
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

_MOST_COPY_PASSES = 64


class _Staged(NamedTuple):
    """Describes the part of one tensor that an iteration stages. Sizes count elements."""

    planes: int
    plane_size: int
    image_size: int
    width: int  # of each copy
    box: Box


@dataclass(frozen=True)
class GpuGradientShared(TileGradientRecipe, InStrips):
    planes: int  # a group's input channels
    images: int  # in an iteration
    strip: int  # tiles down an iteration's strip, in each phase of the dilation
    members: int  # threads that share the tiles of one plane

    name = "shared"
    summary = "each group stages planes of a few images in shared memory; each thread sums the taps of one plane"
    layouts = ("NCHW",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if not target.nested_barriers:
            return "it needs a barrier inside a loop, which this device forbids"
        return "it is for 2-D layers" if problem.cols.size is None else super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        sizes = (problem.bytes_per_image - problem.outputs_per_image * problem.itemsize) // problem.channels
        sizes = math.gcd(sizes, problem.outputs_per_image // problem.channels * problem.itemsize)
        unit = min(problem.channels, FULL_ALIGNMENT // math.gcd(FULL_ALIGNMENT, sizes))
        for tile, threads in product(gradient_tiles(problem, is_spaced=False, widest=16), (128, 256)):
            one = cls(problem, target, *tile, 1, 1, 1, 1)
            rows, cols = one.tilings
            if rows.tile * cols.tile < min(8, problem.rows.nominal_outputs * problem.cols.nominal_outputs):
                continue
            room = max(1, min(threads, target.max_group) // (one.blocks * problem.multiplier))
            across, down = cols.nominal_count * rows.spacing, rows.nominal_count // rows.spacing
            if across * down * unit > room:
                # Under a large filter a strip is mostly edges, so threads take several tiles of a whole plane.
                strips = {ceil_div(down, ceil_div(down, max(1, room // across)))} | (
                    {down} if one.blocks > 1 else set()
                )
                for strip in sorted(strips):
                    tiles = across * strip
                    yield replace(one, strip=strip, members=ceil_div(tiles, ceil_div(tiles, room)))
            # Runs of half a kilobyte or more, from as many images as then keep the threads busy.
            least = unit * ceil_div(512 * problem.channels, unit * problem.bytes_per_image // 2)
            for planes in sorted({min(problem.channels, unit * 2**power) for power in range(6)}):
                if min(least, problem.channels) <= planes <= min(room, 4 * least):
                    images = max(1, room // (planes * across * down))
                    images, tiles = 1 << (min(images, 16).bit_length() - 1), across * down
                    members = ceil_div(tiles * images, ceil_div(tiles * images, room // planes))
                    yield replace(one, planes=planes, images=images, strip=down, members=members)

    @property
    def iteration_tiles(self) -> int:
        return self.images * self.tiles_down * self.tilings[1].nominal_count

    @property
    def owners(self) -> int:
        return self.planes * self.problem.multiplier * self.blocks

    @property
    def group_size(self) -> int:
        return ceil_div(self.owners * self.members, self.target.warp) * self.target.warp

    @property
    def parts(self) -> int:
        return ceil_div(self.problem.channels, self.planes)

    def iterations(self, sizes: Sizes) -> int:
        return ceil_div(sizes.batch, self.images) * self.strips

    @property
    def reach(self) -> int:
        """Count the input rows that a strip reads. The last block of taps may overhang the filter."""
        rows = self.tilings[0]
        return replace(rows.axis, taps=rows.blocks * rows.taps).reach(self.tiles_down * self.rows)

    @cached_property
    def staged(self) -> tuple[_Staged, _Staged]:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols

        def part(copies: int, height: int, needed: int, length: int) -> _Staged:
            planes, is_whole = self.planes * copies, self.strips == 1
            plane_size = length * (height if is_whole else min(height, needed))
            unit = math.gcd(self.planes, problem.channels) * copies * plane_size if is_whole else length
            width = access_width(problem.itemsize, problem.access.alignment, unit)
            runs = (planes * plane_size // width, 1) if is_whole else (plane_size // width, planes)
            image_size = shared_size(planes * plane_size * problem.itemsize) // problem.itemsize
            return _Staged(planes, plane_size, image_size, width, Box((*runs, self.images), self.group_size))

        return (
            part(1, rows.nominal_size, self.reach, cols.nominal_size),
            part(problem.multiplier, rows.nominal_outputs, self.tiles_down * self.rows, cols.nominal_outputs),
        )

    @property
    def shared_bytes(self) -> int:
        staged = 2 * self.images * sum(each.image_size for each in self.staged) * self.problem.itemsize
        return staged + self.reduction(self.owners, self.members).shared_bytes

    def invalid_reason(self) -> str | None:
        if reason := super().invalid_reason() or self.limit_violation(self.shared_bytes):
            return reason
        passes = sum(each.box.passes for each in self.staged)
        return "its threads are too few for what they stage" if passes > _MOST_COPY_PASSES else None

    def conflicts(self, staged: _Staged, stride: tuple[int, int], length: int, width: int) -> int:
        """Count the passes through shared memory that the first warp's load takes."""
        (rows, cols), addresses = self.tilings, []
        for thread in range(32):
            owner, member = divmod(thread, self.members)
            rest, column_tile = divmod(member, cols.nominal_count)
            image, row_tile = divmod(rest, self.tiles_down)
            top = rows.first_output(row_tile)
            assert isinstance(top, int)
            plane = owner // self.blocks * staged.planes // (self.planes * self.problem.multiplier)
            index = top * stride[0] * length + column_tile * self.columns * stride[1]
            addresses.append((image * staged.image_size + plane * staged.plane_size + index) * self.problem.itemsize)
        return bank_passes(addresses, width * self.problem.itemsize)

    def usage(self) -> Usage:
        problem, (x, y), cols = self.problem, self.staged, self.problem.cols
        size, warps, each = problem.itemsize, self.group_size / 32, ceil_div(self.iteration_tiles, self.members)
        (arithmetic, guarded, live), widths = self.tile_counts, self.plane_widths(FULL_ALIGNMENT)
        x_loads, y_loads = self.plane_loads(FULL_ALIGNMENT)
        passes = x_loads * self.conflicts(x, (problem.rows.stride, cols.stride), cols.nominal_size, widths[0])
        passes += y_loads * self.conflicts(y, (1, 1), cols.nominal_outputs, widths[1])
        copies, moved = x.box.passes + y.box.passes, self.images * (x.image_size + y.image_size) * size
        is_async = self.target.async_copy and min(x.width, y.width) * size >= 4
        budget = register_budget(36 + live + self.tilings[1].counts[0])
        return Usage(
            registers=max(budget, 28 + live),
            register_budget=budget,
            arithmetic=each * arithmetic,
            loads=each * (x_loads + y_loads) + (2 - is_async) * copies,
            overhead=40 + 2 * copies + each * (40 + guarded * size / 6),
            cache_cycles=warps * each * passes + 2 * max(moved / 128, copies * warps),
            sectors=moved / 32,
            requests=moved / 128,
            round_trips=0.7 if is_async else 1 + copies / 16,
            unrolled=arithmetic / 2,
            barriers=1,
            shared_bytes=self.shared_bytes,
        )

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuGradientShared) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = recipe.begin(GradientBuilder)
        self.copier = Copier(k, recipe.target)
        self.buffers = [
            k.allocate(name, self.problem.dtype, 2 * recipe.images * staged.image_size, "shared")
            for name, staged in zip(("x_staged", "grad_staged"), recipe.staged, strict=True)
        ]
        self.chunk, self.split = k.unflatten(GROUP, chunk=recipe.parts)

    def write(self) -> Kernel:
        k, recipe = self.k, self.recipe
        first_filter = k.let("first_filter", self.chunk * recipe.staged[1].planes)
        member, block, plane = k.unflatten(THREAD, member=recipe.members, block=recipe.blocks)
        is_active = all_of(plane < recipe.staged[1].planes, first_filter + plane < self.problem.filters)
        sums = TapSums(k, recipe, block)
        rounds = k.let("rounds", ceil_div(ceil_div(k.batch, recipe.images) * recipe.strips - self.split, k.splits))
        with k.loop("round", -1, rounds) as round:
            with k.when(round + 1 < rounds):
                self.stage(round + 1)
            with k.when(all_of(round >= 0, is_active)):
                self.add_iteration(sums, round, plane, first_filter + plane, member)
            k.barrier()

        @contextmanager
        def each_tile() -> Iterator[Int]:
            with k.loop("round", 0, rounds) as round:
                strip, first_image, _ = self.locate(round)
                with self.each_tile(sums, strip, first_image, member) as image:
                    yield k.let("image", first_image + image)

        sums.recompute_nans(each_tile, first_filter + plane)
        sums.finish(
            recipe.reduction(recipe.owners, recipe.members),
            self.split,
            lambda owner: (first_filter + owner // recipe.blocks, owner % recipe.blocks),
        )
        return k.kernel

    def locate(self, round: Int) -> tuple[Int, Int, list[tuple[Pointer, Int, Int]]]:
        """Return a round's strip and first image, and for each tensor its buffer and the rows that go there."""
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        strip, iteration = k.unflatten(round * k.splits + self.split, strip=recipe.strips)
        ranges: list[tuple[Int, Int]] = [(0, k.height), (0, k.out_height)]
        if recipe.strips > 1:
            top = k.let("out_top", strip * (recipe.tiles_down * recipe.rows))
            source = top * rows.stride - rows.pad
            ranges[0] = k.let("top", maximum(source, 0)), minimum(source + recipe.reach, k.height)
            ranges[1] = top, minimum(top + recipe.tiles_down * recipe.rows, k.out_height)
        parts = [
            (k.offset("buffer", buffer, round % 2 * (recipe.images * staged.image_size)), *each)
            for buffer, staged, each in zip(self.buffers, recipe.staged, ranges, strict=True)
        ]
        return strip, k.let("first_image", iteration * recipe.images), parts

    def stage(self, round: Int) -> None:
        _, first_image, parts = self.locate(round)
        for tensor, staged, part in zip((self.k.input, self.k.grad), self.recipe.staged, parts, strict=True):
            self.copy(tensor, staged, first_image, *part)
        self.copier.flush()

    def copy(self, tensor: Accessor, staged: _Staged, first_image: Int, buffer: Pointer, top: Int, bottom: Int) -> None:
        k, recipe, first = self.k, self.recipe, self.chunk * staged.planes
        planes = (
            staged.planes if tensor.channels % staged.planes == 0 else minimum(tensor.channels - first, staged.planes)
        )
        run = k.let("run", (bottom - top) * tensor.width * (planes if recipe.strips == 1 else 1))
        (vector, plane, image), passes = staged.box.walk(k)
        index = k.let("copied", vector * staged.width)
        source = k.offset("source", tensor.pointer, tensor.element(first_image + image, first + plane, top, 0) + index)
        to = k.let("destination", image * staged.image_size + plane * staged.plane_size + index)
        for (along, across, further), is_wanted in passes:
            wanted = all_of(
                is_wanted,
                isinstance(run, int) or index + along * staged.width < run,
                isinstance(planes, int) or plane + across < planes,
                recipe.images == 1 or first_image + image + further < k.batch,
            )
            moved = further * staged.image_size + across * staged.plane_size + along * staged.width
            start = tensor.element(further, across, 0, along * staged.width)
            self.copier.copy(buffer, to + moved, source, start, staged.width, wanted)

    @contextmanager
    def each_tile(self, sums: TapSums, strip: Int, first_image: Int, member: Int) -> Iterator[Int]:
        """Loop over a thread's tiles in one round. Locate each, and yield its image's place in the round."""
        k, recipe, (rows, cols) = self.k, self.recipe, self.recipe.tilings
        with k.loop("tile", member, recipe.iteration_tiles, recipe.members) as tile:
            column_tile, row_tile, image = k.unflatten(tile, column_tile=cols.nominal_count, row_tile=recipe.tiles_down)
            row_tile = k.let("image_row_tile", strip * recipe.tiles_down + row_tile)
            has_image = recipe.images == 1 or first_image + image < k.batch
            with k.when(all_of(has_image, recipe.strips == 1 or row_tile < rows.nominal_count)):
                sums.locate(row_tile, column_tile)
                yield image

    def add_iteration(self, sums: TapSums, round: Int, plane: Int, channel: Int, member: Int) -> None:
        k = self.k
        strip, first_image, parts = self.locate(round)
        with self.each_tile(sums, strip, first_image, member) as image:
            owners = (plane // self.problem.multiplier, k.width), (plane, k.out_width)
            x, y = (
                k.offset("plane", buffer, image * staged.image_size + own * staged.plane_size - top * length)
                for (buffer, top, _), staged, (own, length) in zip(parts, self.recipe.staged, owners, strict=True)
            )
            sums.add_plane_tile(x, y, FULL_ALIGNMENT, first_image + image, channel)
