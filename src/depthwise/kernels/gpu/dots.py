"""This GPU schedule for 8-bit NHWC sums register tiles, with four taps of a filter row in one instruction.

A pixel's word holds four channels, so the bytes are first transposed: into pairs of neighbouring pixels, from
which any window of a channel is one or two permutations away. Inputs are multiplied as they are stored,
with the zero point in the padding and its share of the sum folded into the bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import ITEMSIZE, HostArray
from depthwise.ir import Bool, Expr, Kernel, all_of, ceil_div, dot, lane, pack, shuffle
from depthwise.kernels.common.accessors import lanes_of
from depthwise.kernels.gpu.channels import ChannelRecipe, ChannelWriter, lane_choices, span_choices
from depthwise.kernels.gpu.cost import Usage
from depthwise.kernels.gpu.memory import access_width
from depthwise.kernels.gpu.tiles import UNROLLED_PRODUCTS, Row, tile_sizes
from depthwise.problem.folding import Folded
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

_DEPTH = 4


@dataclass(frozen=True)
class GpuDots(ChannelRecipe):
    name = "dots"
    summary = "each thread sums a tile in registers, four 8-bit taps to an instruction"
    takes_transposed = False

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if not (problem.scaling and target.dot_products and problem.cols.taps > 1):
            return "it is for 8-bit filters more than one tap wide, on a device with dot-product instructions"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        widths = tile_sizes(problem.cols, 32 if problem.rows.taps == 1 else 8)
        for lanes in lane_choices(problem):
            for span, rows, columns in product(span_choices(problem, lanes), tile_sizes(problem.rows, 16), widths):
                if lanes * columns <= 64 and lanes * rows * columns <= 256:
                    yield cls(problem, target, lanes, rows, columns, span, min(128, target.max_group))

    @cached_property
    def staged_bytes(self) -> int:
        return 0

    @property
    def quads(self) -> int:
        """Count the groups of four taps in a filter row."""
        return ceil_div(self.problem.cols.taps, _DEPTH)

    @property
    def dots(self) -> int:
        """Count one channel's dot products in a tile. Weights that need 16 bits take two instructions for each."""
        return self.rows * self.columns * self.problem.rows.taps * self.quads

    def invalid_reason(self) -> str | None:
        if self.dots * self.lanes > UNROLLED_PRODUCTS or max(self.rows, self.columns) > 32:
            return f"a tile may have at most 32 rows, 32 columns and {UNROLLED_PRODUCTS} dot products"
        return super().invalid_reason()

    def usage(self) -> Usage:
        problem, (down, across) = self.problem, self.tilings
        size, reads = ITEMSIZE[problem.weight_dtype], down.counts[0] * across.counts[0]
        guarded = reads - (down.counts[0] - down.counts[1]) * (across.counts[0] - across.counts[1])
        words = problem.rows.taps * self.quads * size
        live = min(self.rows, ceil_div(problem.rows.taps, problem.rows.stride)) * self.columns + words + 4
        usage = self.usage_of(0, reads, guarded, words * 4 / size, live, 1, 0)
        windows = min(self.columns * self.quads, across.counts[0])
        permutations = down.counts[0] * (across.counts[0] / 2 + windows * 1.25) * self.inputs
        # Integer instructions issue at half the rate, but on two kinds of unit.
        products = (self.dots * size + self.rows * self.columns * 2) * self.lanes
        others = permutations + self.rows * self.columns * self.lanes * 4
        return replace(usage, arithmetic=max(products, others) + products + others, unrolled=products + others)

    def arrange(self, folded: Folded) -> tuple[HostArray, HostArray]:
        """Arrange the weights as [filter row][quad][filter][tap]."""
        assert self.problem.scaling
        padded = np.pad(folded.weights, ((0, 0), (0, -self.problem.cols.taps % _DEPTH), (0, 0)))
        quads = padded.reshape(len(padded), self.quads, _DEPTH, -1).transpose(0, 1, 3, 2)
        table = folded.table(folded.rows_for_stored(self.problem.scaling.input_zero))
        return quads.astype(dtypes.NUMPY[self.weight_dtype]), table

    def build(self) -> Kernel:
        writer = _Writer(self)
        with writer.thread():
            writer.sum_quads()
        return writer.k.kernel


class _Writer(ChannelWriter):
    recipe: GpuDots

    def sum_quads(self) -> None:
        """Sum the tile in straight-line code, down its rows. A row in the padding still counts, as the zero point."""
        k, rows, cols = self.k, self.rows, self.cols
        places = cols.uses_of(self.problem.cols.taps, skip_padding=False)
        columns = {at: k.let_condition(f"has_x{at}", cols.is_inside(self.ix, at, k.width)) for at in places}
        sums = {row: self.new_row(f"acc_y{row}") for row in range(rows.tile)}
        weights: dict[int, list[list[Expr]]] = {}
        for place, uses in rows.uses_of(self.problem.rows.taps, skip_padding=False).items():
            has_row = k.let_condition(f"has_y{place}", rows.is_inside(self.iy, place, k.height))
            windows = self.windows(place, {at: all_of(has_row, guard) for at, guard in columns.items()})
            for row, ky in uses:
                weights[ky] = weights.get(ky) or self.row_weights(ky)
                self.add_row(sums[row], windows, weights[ky])
                if ky == self.problem.rows.taps - 1:
                    self.write(row * rows.spacing, sums[row], rows.has_output(self.oy, row, k.out_height))

    def pixel(self, row: int, place: int, guard: Bool) -> list[Expr]:
        """Load a pixel, and return each input channel's byte."""
        k, vectors = self.k, self.fetch(self.x, row * self.row_step, place, guard)
        if k.input.zero_point:
            vectors = [k.let(f"pixel_x{place}", k.input.with_zero_point(vector, guard)) for vector in vectors]
        return [each for vector in vectors for each in lanes_of(vector)]

    def windows(self, row: int, guards: dict[int, Bool]) -> list[list[list[Expr]]]:
        """Return the bytes that each quad of taps reads, indexed by column, quad and input channel."""
        k, cols, inputs = self.k, self.problem.cols, self.recipe.inputs
        pixels = {place: self.pixel(row, place, guard) for place, guard in guards.items()}
        listed = list(pixels)
        for pair, first in product(zip(listed[::2], listed[1::2], strict=False), range(0, inputs - 1, 2)):
            members = [(place, channel) for channel in (first, first + 1) for place in pair]
            word = k.let(f"pairs_x{pair[0]}", pack([pixels[place][channel] for place, channel in members]))
            for index, (place, channel) in enumerate(members):
                pixels[place][channel] = lane(word, index)
        made: dict[tuple[int, ...], list[Expr]] = {}

        def window(column: int, first: int) -> list[Expr]:
            start = column * self.cols.spacing * cols.stride
            places = tuple(start + kx * cols.dilation for kx in range(first, min(first + _DEPTH, cols.taps)))
            if places not in made:
                # Beyond the filter the weights are zero, so any byte will do.
                padded = places + places[-1:] * (_DEPTH - len(places))
                name = f"window_x{places[0]}"
                made[places] = [k.let(name, pack([pixels[at][each] for at in padded])) for each in range(inputs)]
            return made[places]

        return [[window(column, first) for first in range(0, cols.taps, _DEPTH)] for column in range(self.cols.tile)]

    def row_weights(self, ky: int) -> list[list[Expr]]:
        """Load a filter row's weights, indexed by quad of taps and by filter."""
        k, recipe, problem = self.k, self.recipe, self.problem
        count = recipe.lanes * _DEPTH
        width, found = access_width(ITEMSIZE[problem.weight_dtype], FULL_ALIGNMENT, count), []
        for quad in range(recipe.quads):
            first = ((ky * recipe.quads + quad) * problem.filters + self.channel) * _DEPTH
            vectors = [k.load(f"w_y{ky}_q{quad}", k.w, first + start, width) for start in range(0, count, width)]
            is_half_used = problem.weight_dtype == "int16" and problem.cols.taps - quad * _DEPTH <= 2
            taps = 2 if is_half_used else _DEPTH
            found.append([shuffle(each, range(at, at + taps)) for each in vectors for at in range(0, width, _DEPTH)])
        return found

    def add_row(self, sums: Row, windows: list[list[list[Expr]]], weights: list[list[Expr]]) -> None:
        for totals, quads in zip(sums, windows, strict=True):
            for values, taps in zip(quads, weights, strict=True):
                for index, (total, weight) in enumerate(zip(totals, taps, strict=True)):
                    value = shuffle(values[index * len(values) // len(totals)], range(weight.type.lanes))
                    self.k.assign(total, dot(value, weight, total))
