"""GPU, either layout: threads walk down strips of the images, which they read straight from global memory.

A group serves `span` threads' worth of channels. The `members` of each take neighbouring strips, round after round,
and their sums are added at the end. How long a strip is depends on the batch, so that a small one fills the device too.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.ir import GROUP, THREAD, Kernel, all_of, cast, ceil_div
from depthwise.kernels.common.compound import pixel_extent
from depthwise.kernels.gpu.compound.base import is_turned
from depthwise.kernels.gpu.compound.cost import Division, EstimatedRecipe, Traffic
from depthwise.kernels.gpu.compound.walk import Strip, Walker
from depthwise.kernels.gpu.cost import blocks_per_run
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

_MOST_WEIGHTS, _TILES = 100, 24
# An image may be cut into so many strips, one below another.
_STRIPS_DOWN = (1, 2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 64, 128, 256, 1024)


def _channel_groups(problem: Problem, lanes: int, target: GpuTarget) -> set[tuple[int, int]]:
    """Return the plausible (span, members) in NHWC: runs of about a cache line or of whole pixels, in full warps."""
    vectors, size, most = problem.channels // lanes, lanes * problem.itemsize, min(256, target.max_group)
    line = max(32, 128 // size) if size < 8 else 128 // size
    near = [span for span in range(line // 4 + 1, 2 * line) if not (vectors % span or span * size % 32)]
    spans = {min(near, key=lambda span: abs(math.log(span / line)), default=line), line, 4 * line}
    return {(span, max(1, min(128, most) // span)) for span in {min(each, vectors, most) for each in spans}}


@dataclass(frozen=True)
class GpuStrips(EstimatedRecipe):
    members: int  # a group's threads along the strips
    lanes: int  # a thread's channels of x

    name = "strips"
    summary = "each thread moves a window of registers down a strip, for the result and the sums at once"
    layouts = ("NHWC", "NCHW")

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        is_planar, threads, tiles = problem.layout == "NCHW", min(128, target.max_group), []
        planes = {(span, threads // span) for span in (1, 4) if span <= min(threads, problem.channels)}
        for lanes in [1] if is_planar else [each for each in (1, 2, 4, 8) if problem.channels % each == 0]:
            if lanes > 1 and lanes * problem.multiplier * problem.taps > _MOST_WEIGHTS:
                continue
            groups = sorted(planes if is_planar else _channel_groups(problem, lanes, target))
            for tile, ahead in product(cls.tiles(problem, 16 if is_planar else 8), (0, 1)):
                first = cls(problem, target, *tile, groups[0][0], target.registers, ahead, groups[0][1], lanes)
                if not (first.invalid_reason() or (ahead and first.is_one_step)):
                    tiles.append((first.regrouped(registers=(first.budgets() or [target.registers])[0]), groups))
        # Only the better tiles are tried in every group and with more registers, which keeps the choice quick.
        for first, groups in sorted(tiles, key=lambda each: each[0].cost())[:_TILES]:
            for (span, members), registers in product(groups, first.budgets()):
                yield first.regrouped(span=span, members=members, registers=registers)

    def regrouped(self, **options: int) -> Self:
        """Change options that leave a thread's own work as it is, and keep what has been counted of that."""
        changed = replace(self, **options)  # type: ignore[arg-type]
        vars(changed).update({name: getattr(self, name) for name in ("tilings", "counts", "row_accesses")})
        return changed

    @property
    def inputs(self) -> int:
        return self.lanes

    @property
    def member_count(self) -> int:
        return self.members

    def invalid_reason(self) -> str | None:
        problem, size, alignment = self.problem, self.problem.itemsize, self.problem.access.alignment
        if problem.layout == "NCHW" and self.lanes > 1:
            return "in NCHW, lanes must be 1"
        sides = ((self.lanes, problem.x_pitch), (self.filters, problem.y_pitch)) if problem.layout == "NHWC" else ()
        if problem.channels % self.lanes or any(access_width(size, alignment, *side) < side[0] for side in sides):
            return "lanes must divide the channels, and a thread's channels of each tensor must be one aligned access"
        return super().invalid_reason()

    @cached_property
    def traffic(self) -> Traffic:
        problem, (down, across), size = self.problem, self.tilings, self.problem.itemsize
        window_rows = (len(down.uses) - len(self.kept_rows)) * (1 + bool(problem.grad_prologue))
        rows = window_rows, self.rows * (2 - self.is_forward)
        lanes = (self.inputs, self.filters) if self.is_forward else (self.filters, self.inputs)
        own = self.columns * across.axis.stride / across.axis.spread, self.columns
        passes = requests = partial = 0.0
        for count, accesses, channels, columns in zip(rows, self.row_accesses, lanes, own, strict=True):
            if problem.layout == "NHWC":
                along = min(self.span, 32)
                run = along * channels * size
                lines = 32 / along * blocks_per_run(run, math.gcd(run, problem.x_pitch * size), 128)
                # Neighbouring strips share their sides through the L1 cache.
                columns += max(0, accesses - columns) / min(self.members, across.nominal_count)
                requests += count * columns * lines
            else:
                along = min(across.nominal_count, 32)
                run = max(size, round(along * columns) * size)
                lines = min(32, 32 / along * blocks_per_run(run, run, 128))
                requests += count * channels * lines
            passes += count * accesses * lines
        if problem.layout == "NCHW":
            partial = self.rows * self.row_accesses[1] * min(32, self.columns * size) * (self.widths[1] < self.columns)
        elif self.span * lanes[1] * size % 32 or problem.channels * size % 32:
            partial = self.rows * self.columns * 64 / min(self.span, 32)
        warps = self.group_size / 32
        side_by_side = min(self.members, across.nominal_count) * self.columns
        channels = 1 if problem.layout == "NCHW" else self.span * self.inputs
        adjacent = channels * (side_by_side if problem.layout == "NCHW" or self.parts == 1 else 1)
        is_narrow = (min(self.widths) if problem.layout == "NCHW" else self.inputs) * size < 4
        return Traffic(
            adjacent * size,
            is_narrow,
            cache_cycles=warps * passes,
            requests=warps * requests,
            partial_sectors=warps * partial,
        )

    def divisions(self, sizes: Sizes) -> list[Division]:
        """List the lengths of a strip that leave a thread the fewest steps, counting those that begin a strip."""
        (down, across), order = self.tilings, -1 if is_turned(self.problem) else 1
        height, width = pixel_extent(self.problem, *sizes[3:7])[::order]
        whole, side_by_side = ceil_div(height, down.tile * down.spacing), across.count(width) * down.spacing
        assert isinstance(whole, int) and isinstance(side_by_side, int)
        divisions = (
            self.divided(steps, ceil_div(sizes.batch * side_by_side * ceil_div(whole, steps), self.members))
            for steps in sorted({ceil_div(whole, strips) for strips in _STRIPS_DOWN}, reverse=True)
        )
        beginning = self.counts.kept / 2 + 1.5 / self.rows
        # Half as many threads are less than twice as slow, since each then waits less for the unit and for memory.
        return sorted(divisions, key=lambda each: each.rounds * (each.steps + beginning) * each.splits**0.4)[:4]

    def integers(self, sizes: Sizes) -> tuple[int, ...]:
        return (self.estimate_for(sizes).division.steps,)

    def build(self) -> Kernel:
        k = self.begin()
        given = k.integer("arg_steps")
        steps = 1 if self.is_one_step else k.let_index("strip_steps", given)
        part, split = k.unflatten(cast(GROUP, k.index.scalar), part=self.parts)
        if self.problem.layout == "NHWC":
            slot, member = k.unflatten(THREAD, slot=self.span)
        else:
            member, slot = k.unflatten(THREAD, member=self.members)
        walker = Walker(k, self, part, slot, member)
        iterations = k.let("iterations", ceil_div(k.batch * walker.strips_per_image(steps), self.members))

        @contextmanager
        def each_strip() -> Iterator[Strip]:
            # Neighbouring groups take neighbouring strips, so that they find each other's edges in the L2 cache.
            with k.loop("round", 0, ceil_div(iterations - split, k.splits)) as round:
                strip = walker.locate(k.let("flat", (round * k.splits + split) * self.members + member), steps)
                with k.when(all_of(strip.image < k.batch, walker.task.has_channel)):
                    yield strip

        with each_strip() as strip:
            *pixels, result = walker.pixels.pointers([*walker.pixel_names, walker.result_name], strip.image)
            walker.walk(strip, walker.window.pointers(walker.window_names, strip.image), pixels, result)
        walker.finish(split, each_strip)
        return k.kernel
