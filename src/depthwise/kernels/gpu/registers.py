"""In this GPU schedule for NHWC, a thread sums a tile of channels × rows × columns in its registers.

Small filters are straight-line code that loads each input and weight once. Large ones loop over
the filter's rows, skipping those in the padding. A volume's tile has slices too, or loops over the filter's depth.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from depthwise.ir import Bool, Expr, Int, Kernel, Pointer, as_expr, lane, pack, select
from depthwise.kernels.common.textures import TEXEL, image_obstacle, image_size
from depthwise.kernels.gpu.channels import ChannelRecipe, ChannelWriter, lane_choices, span_choices
from depthwise.kernels.gpu.cost import Usage
from depthwise.kernels.gpu.memory import widened
from depthwise.kernels.gpu.tiles import Moved, Row, slice_choices, straight_products, tile_sizes, unrolling_violation
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

# A thread has so many registers for conditions. Guards beyond them are worked out again in each row, which was
# measured to cost about this many instructions a load, and less where a thread has more channels.
_PREDICATES, _LOST_GUARD = 7, 4
# Measured through OpenGL ES: the instructions of a masked load, and how much longer they make straight-line code.
_MASKED_LOAD, _MASKED_CODE = 8, 5


@dataclass(frozen=True)
class GpuRegisters(ChannelRecipe):
    unroll: int  # straight-line code, rather than a loop over filter rows
    weight_image: int = 0  # read the weights through the texture path
    input_image: int = 0  # and the input

    name = "registers"
    summary = "each thread sums a tile of channels × rows × columns in registers"
    switches = ("unroll", "weight_image", "input_image")
    optional = ("slices",)
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        weights, inputs = (int(image_obstacle(problem, target, tensor) is None) for tensor in ("weights", "input"))
        for plain in cls.tiles(problem, target):
            yield plain
            if weights and plain.filters == TEXEL:
                yield replace(plain, weight_image=1)
            if inputs and plain.inputs == TEXEL:
                yield replace(plain, weight_image=weights, input_image=1)

    @classmethod
    def tiles(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        group = min(128, target.max_group)
        widest = 32 if problem.rows.taps == 1 or problem.plane_taps > 49 else 8
        if target.masks_loads and problem.plane_taps > 25:  # it loops over filter rows, where only columns share loads
            widest = max(widest, 16 // problem.cols.stride)
        depths, heights, widths = slice_choices(problem), tile_sizes(problem.rows, 16), tile_sizes(problem.cols, widest)
        for lanes in lane_choices(problem):
            for span, columns in product(span_choices(problem, lanes), widths):
                if lanes * columns <= 64:
                    for rows, slices in product(heights, depths):
                        if lanes * max(1, slices) * rows * columns <= 128:
                            yield cls(problem, target, lanes, rows, columns, span, group, unroll=1, slices=slices)
                    if problem.plane_taps > 25 or lanes * columns <= 2:
                        yield cls(problem, target, lanes, 1, columns, span, group, unroll=0)

    @property
    def is_looped(self) -> bool:
        return not self.unroll or self.loops_over_depth

    @property
    def texel_hint(self) -> str:
        """Tell the user how to read whole texels, where a multiplier leaves no candidate that does."""
        multiplier = self.problem.multiplier
        if multiplier == 1:
            return ""
        for_weights = math.lcm(TEXEL, multiplier) if multiplier % TEXEL else TEXEL
        lanes = TEXEL * multiplier if self.input_image else for_weights
        return f"; try lanes={lanes}, span=1" if lanes <= 16 else f", which a multiplier of {multiplier} rules out"

    def invalid_reason(self) -> str | None:
        uses = ((self.weight_image, "weights", self.filters), (self.input_image, "input", self.inputs))
        # What no tile can mend comes first.
        for is_image, tensor, _ in uses:
            if is_image and (obstacle := image_obstacle(self.problem, self.target, tensor)):
                return f"the {tensor} cannot be an image: {obstacle}"
        for is_image, tensor, count in uses:
            if is_image and count % TEXEL:
                return f"with the {tensor} in an image, a thread must read its channels in fours{self.texel_hint}"
        return super().invalid_reason() or unrolling_violation(
            *self.tilings, self.filters, self.unroll, self.unrolled_depth
        )

    @property
    def largest_batch(self) -> float:
        limits = self.target.largest_image
        return limits[1] // self.problem.rows.nominal_size if limits and self.input_image else math.inf

    @property
    def straight_products(self) -> int:
        return straight_products(*self.tilings, self.unroll, self.unrolled_depth) * self.filters

    @property
    def penalty(self) -> float:
        # Textures are left to a tuner or a vendor's table: they gain little on the GPU that the model knows.
        textures = 0.05 * self.weight_image + 0.4 * self.input_image
        # With no budget of registers to go by, a driver compiles loops over wide vectors unevenly.
        return 1 + textures + 0.1 * (self.target.masks_loads and not self.unroll and self.lanes > 2)

    def usage(self) -> Usage:
        counts = self.counts(self.unroll)
        places, guarded_places, _ = self.tilings[1].counts
        reads = counts.rows_read * places
        guarded = reads - (counts.rows_read - counts.guarded_rows) * (places - guarded_places)
        products = counts.products / (2 if self.problem.sums_halves and self.lanes % 2 == 0 else 1)
        usage = self.usage_of(
            products, reads, guarded, counts.weights_read, counts.live_values, 1, counts.iterations, counts.passes
        )
        if self.target.masks_loads:
            overhead = usage.overhead + _MASKED_LOAD * guarded
            usage = replace(usage, overhead=overhead, unrolled=usage.unrolled * _MASKED_CODE)
        if self.unroll and counts.rows_read > 1 and guarded_places > _PREDICATES:
            return replace(usage, overhead=usage.overhead + _LOST_GUARD * guarded / self.lanes)
        return usage

    def build(self) -> Kernel:
        return _Writer(self).kernel(self.unroll)


class _Writer(ChannelWriter):
    """Adds textures, and half arithmetic on pairs of channels."""

    def __init__(self, recipe: GpuRegisters) -> None:
        super().__init__(recipe)
        k, problem = self.k, self.problem
        self.w_texture = k.texture(k.w, *image_size(problem, "weights"), False) if recipe.weight_image else None
        self.x_texture = k.texture(k.x, *image_size(problem, "input"), True) if recipe.input_image else None
        self.load_width = TEXEL if recipe.input_image else recipe.x_width
        self.is_paired = problem.sums_halves and recipe.lanes % 2 == 0

    def paired(self, values: list[Expr]) -> list[Expr]:
        return (
            [self.k.let("pair", pack(values[i : i + 2])) for i in range(0, len(values), 2)]
            if self.is_paired
            else values
        )

    def new_row(self, name: str) -> Row:
        starts = list(enumerate(self.paired(self.start)))
        return [
            [self.k.variable(f"{name}_x{column}_c{i}", start) for i, start in starts]
            for column in range(self.cols.tile)
        ]

    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], moved: Moved) -> dict[int, list[Expr]]:
        if not self.x_texture:
            return {place: self.paired(values) for place, values in super().read(x, index, guards, moved).items()}
        k, problem, values = self.k, self.problem, {}
        row = k.let("texel_row", self.image * k.height + self.iy + moved.rows)
        first = (self.ix + (moved.columns or 0)) * (problem.channels // TEXEL)
        first = k.let("texel", first + self.channel * problem.fan_in // problem.multiplier // TEXEL)
        for place, guard in guards.items():
            column, guarded = first + place * (problem.channels // TEXEL), select(guard, as_expr(row), -1)
            texels = [
                k.load_texel(f"in_x{place}", self.x_texture, column + number, guarded)
                for number in range(self.recipe.inputs // TEXEL)
            ]
            values[place] = self.paired(self.for_filters(place, texels, guard, moved))
        return values

    def weights(self, first: Int, tap: int) -> list[Expr]:
        if not self.w_texture:
            return self.paired(super().weights(first, tap))
        k, problem = self.k, self.problem
        row = problem.taps - 1 - tap - first if problem.is_flipped else first + tap
        texels = [
            k.load_texel("w_texel", self.w_texture, self.channel * problem.fan_in // TEXEL + number, row)
            for number in range(self.recipe.filters // TEXEL)
        ]
        return self.paired([value for texel in texels for value in widened(k, "weight", texel)])

    def write(self, row: Int, sums: Sequence[Sequence[Expr]], guard: Bool) -> None:
        apart = [[lane(total, i) for total in column for i in range(total.type.lanes)] for column in sums]
        super().write(row, apart, guard)
