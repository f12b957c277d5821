"""GPU, NHWC: a thread keeps its filters in registers and marches down a strip of the image.

Each step takes one new input row, adds it to every output row that is still open, and stores the
row that this completes. The next step's input is already on its way, so few warps hide the wait,
and almost every instruction is a multiply-add.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from depthwise.ir import Expr, Int, Kernel, all_of, ceil_div, maximum, minimum, multiply_add, within
from depthwise.kernels.gpu_channels import ChannelRecipe, ChannelWriter, lane_choices, span_choices
from depthwise.kernels.gpu_cost import Usage
from depthwise.kernels.gpu_tiles import tile_sizes
from depthwise.problem import Problem
from depthwise.target import GpuTarget

_MOST_WEIGHTS = 176
_MOST_LIVE = 232


@dataclass(frozen=True)
class GpuMarch(ChannelRecipe):
    name = "march"
    summary = "each thread keeps its filters in registers and marches down a strip, a row a step"

    @classmethod
    def refusal(cls, problem: Problem, target: GpuTarget) -> str | None:
        if (
            problem.rows.taps == 1
            or problem.rows.outputs == 1
            or problem.taps > _MOST_WEIGHTS
            or problem.cols.taps > 32
        ):
            return f"it takes filters of at most {_MOST_WEIGHTS} taps and 32 columns, with several rows and output rows"
        return super().refusal(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        rows = problem.rows
        phase = ceil_div(rows.nominal_outputs, rows.dilation // math.gcd(rows.stride, rows.dilation))
        heights = {ceil_div(phase, ceil_div(phase, most)) for most in (8, 16, 32, 64)}
        for lanes in lane_choices(problem):
            for span, height, columns in product(
                span_choices(problem, lanes), sorted(heights), tile_sizes(problem.cols, 8)
            ):
                yield cls(problem, target, lanes, max(2, height), columns, span, min(128, target.max_group))

    @property
    def step_rows(self) -> int:
        """How far a step moves, in filter rows."""
        rows = self.problem.rows
        return rows.stride // math.gcd(rows.stride, rows.dilation)

    @property
    def new_rows(self) -> int:
        return min(self.step_rows, self.problem.rows.taps)

    @property
    def open_rows(self) -> int:
        return ceil_div(self.problem.rows.taps, self.step_rows)

    @property
    def live_values(self) -> int:
        return self.problem.taps + self.open_rows * self.columns

    def flaw(self) -> str | None:
        if (
            self.rows < 2
            or self.columns > 32
            or self.live_values * self.lanes * (1 + self.problem.itemsize // 8) > _MOST_LIVE
        ):
            return "rows must be at least 2, and the filters and open rows must fit in registers"
        return super().flaw()

    def usage(self) -> Usage:
        rows, cols = self.tilings
        places, _, pairs = cols.counts
        steps = self.rows + (self.open_rows - 1) * (1 - rows.spacing / rows.nominal_count)
        reads = steps * self.new_rows * places
        products = steps * rows.axis.taps * pairs
        return self.usage_of(products, reads, reads, self.problem.taps, self.live_values, 1 + steps / 2, steps)

    def build(self) -> Kernel:
        writer = ChannelWriter(self)
        with writer.thread():
            self.march(writer)
        return writer.k.kernel

    def march(self, writer: ChannelWriter) -> None:
        k, rows, cols = writer.k, self.problem.rows, writer.cols
        spacing, last = writer.rows.spacing, self.open_rows - 1
        advance = self.step_rows * rows.dilation
        columns = writer.column_guards()
        # Steps whose rows all lie in the padding add nothing, and are skipped unless they complete a row.
        outputs = k.let("outputs", minimum(ceil_div(maximum(k.out_height - writer.oy, 0), spacing), self.rows))
        first = k.let("first_step", minimum(maximum(-writer.iy, 0) // advance, minimum(outputs, last)))
        inside = ceil_div(maximum(k.height - writer.iy, 0), advance)
        stop = k.let("stop_step", maximum(minimum(outputs + last, inside), outputs))

        def fetch(step: Int) -> dict[tuple[int, int], list[Expr]]:
            x, pixels = k.offset("x_step", writer.x, step * advance * writer.row_step), {}
            for row in range(self.new_rows):
                iy = writer.iy + step * advance + row * rows.dilation
                has_row = k.let_condition("has_row", all_of(within(iy, k.height), step < stop))
                for place, guard in columns.items():
                    pixels[row, place] = writer.fetch(
                        x, row * rows.dilation * writer.row_step, place, all_of(has_row, guard)
                    )
            return pixels

        ahead = {key: [k.variable(f"next_x{key[1]}", piece) for piece in pixel] for key, pixel in fetch(first).items()}
        weights = [writer.weights(0, tap) for tap in range(self.problem.taps)]
        # Row `age` was opened that many steps before the one that has just ended.
        waiting = [writer.new_row(f"acc_age{age}") for age in range(last)]
        with k.loop("step", first, stop) as step:
            values = {key: writer.spread(key[1], pieces) for key, pieces in ahead.items()}
            for key, pixel in fetch(step + 1).items():
                for variable, piece in zip(ahead[key], pixel, strict=True):
                    k.assign(variable, piece)
            # Oldest first: each row's first multiply-add then moves it into registers just vacated.
            for age in range(last, -1, -1):
                sums: list[list[Expr]] = [
                    list(waiting[age - 1][column] if age else writer.start) for column in range(self.columns)
                ]
                for (row, place), pixel in values.items():
                    ky = age * self.step_rows + row
                    for column, kx in cols.uses[place] if ky < rows.taps else ():
                        terms = zip(pixel, weights[ky * cols.axis.taps + kx], sums[column], strict=True)
                        sums[column] = [k.let(f"sum_age{age}_x{column}", multiply_add(*term)) for term in terms]
                if age == last:
                    writer.write((step - last) * spacing, sums, step >= last)
                else:
                    for variables, totals in zip(waiting[age], sums, strict=True):
                        for variable, total in zip(variables, totals, strict=True):
                            k.assign(variable, total)
        for age, sums_left in enumerate(waiting):
            writer.write((stop - 1 - age) * spacing, sums_left, within(stop - 1 - age, outputs))
