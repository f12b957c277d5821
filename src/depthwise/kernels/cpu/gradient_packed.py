"""This CPU schedule for weight gradients sums a block of taps in registers, for vectors of channels in either layout.

    block of vectors -> strip of an image -> pack -> vector -> block of taps -> row -> tile of columns

Both tensors' strips are first packed with their padding, so the innermost loop has no edges. A strip goes through the
whole depth of a volume before the next begins, so that each slice of it is packed once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

from depthwise import dtypes
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Expr,
    Int,
    Kernel,
    Pointer,
    ceil_div,
    is_nan,
    lane,
    maximum,
    minimum,
    within,
)
from depthwise.kernels.common.builders import GradientBuilder
from depthwise.kernels.common.non_finite import add_tap_terms, has_nan
from depthwise.kernels.common.windows import outputs_inside
from depthwise.kernels.cpu.packing import Packer, Window, first_filter, lanes_violation
from depthwise.kernels.cpu.slices import SliceRing, ring_slots
from depthwise.kernels.cpu.tiles import CACHE_LINE, L1_BYTES, SCRATCH_BYTES, SUMS_IN_FLIGHT, IntT, accumulate
from depthwise.kernels.recipe import GradientRecipe, Sizes, even_splits
from depthwise.problem.layer import Axis, Problem
from depthwise.target import CpuTarget

# Enough items for many threads to share evenly, and the least work that is worth one.
_ITEMS = 64
_ITEM_CYCLES = 60000


@dataclass(frozen=True)
class CpuGradientPacked(GradientRecipe[CpuTarget]):
    lanes: int  # channels in a vector
    block: int  # vectors that are packed together
    tap_rows: int  # the taps that are summed at once
    tap_columns: int
    copies: int  # sums for each of them, which columns take in turn so as not to wait for each other
    columns: int  # gradients in a tile
    strip: int  # output rows in an iteration
    segment: int  # tiles across an iteration

    name = "packed"
    summary = "vectors of channels, packed a strip at a time; a block of taps is summed in registers"
    layouts = ("NHWC", "NCHW")
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.sums_per_vector(problem.dtype)
        lanes = min(native, 1 << (problem.filters.bit_length() - 1))
        while problem.is_volume and lanes > 1:  # narrower vectors make room for all the slices of a large filter
            if cls(problem, target, lanes, 1, 1, 1, 1, 14, 2, 1).scratch_bytes <= SCRATCH_BYTES:
                break
            lanes //= 2
        vectors = ceil_div(problem.filters, lanes)
        blocks = {even_splits(vectors, most)[0] for most in (2, 4, 8)} if problem.layout == "NHWC" else {1}
        # A large filter may leave room for just one vector, or for a narrower one.
        for width, counts in [(lanes, blocks), *((lanes >> halvings, {1}) for halvings in range(lanes.bit_length()))]:
            if fitting := [each for each in cls.tiles(problem, target, width, counts) if not each.invalid_reason()]:
                return iter(fitting)
        return iter(())

    @classmethod
    def tiles(cls, problem: Problem, target: CpuTarget, lanes: int, blocks: set[int]) -> Iterator[Self]:
        rows, cols, registers = problem.rows, problem.cols, target.registers
        for tap_columns in even_splits(cols.taps, registers * 2 // 3)[:2]:
            for tap_rows in even_splits(rows.taps, registers * 3 // 4 // tap_columns)[:3]:
                taps = tap_rows * tap_columns
                for copies in sorted({1, min(ceil_div(SUMS_IN_FLIGHT, taps), registers * 3 // 4 // taps)}):
                    lengths = even_splits(cols.nominal_outputs, min(14, registers - 1 - taps * copies))[:2]
                    for columns, block, budget in product(lengths, sorted(blocks), (24, 64, 192)):
                        yield cls(problem, target, lanes, block, tap_rows, tap_columns, copies, columns, 1, 1).grown(
                            budget << 10
                        )

    def grown(self, budget: int) -> Self:
        """Return this recipe with the widest and then the tallest strip that fits in the budget.

        It avoids a single row where a squarer strip is possible.
        """
        rows, tiles = self.problem.rows, ceil_div(self.problem.cols.nominal_outputs, self.columns)
        least = replace(self, strip=min(rows.nominal_outputs, ceil_div(rows.span, rows.stride) + 1))
        segment = next((n for n in even_splits(tiles, 64) if replace(least, segment=n).scratch_bytes <= budget), 1)
        strips = (replace(self, segment=segment, strip=n) for n in even_splits(rows.nominal_outputs, 64))
        return next((each for each in strips if each.scratch_bytes <= budget), replace(self, segment=segment))

    @cached_property
    def padded(self) -> tuple[Axis, Axis]:
        """Return the axes with their taps rounded up to whole blocks."""
        rows, cols = self.problem.rows, self.problem.cols
        return (
            replace(rows, taps=ceil_div(rows.taps, self.tap_rows) * self.tap_rows),
            replace(cols, taps=ceil_div(cols.taps, self.tap_columns) * self.tap_columns),
        )

    @cached_property
    def windows(self) -> tuple[Window, Window]:
        (rows, cols), width = self.padded, self.segment * self.columns
        return Window(rows.reach(self.strip), cols.reach(width), self.lanes), Window(self.strip, width, self.lanes)

    @property
    def totals(self) -> int:
        """Count the totals of one vector: one for each tap, and then the bias's."""
        return self.problem.depth.taps * self.padded[0].taps * self.padded[1].taps + 1

    @property
    def scratch_bytes(self) -> int:
        elements = (
            ring_slots(self.problem.depth) * self.windows[0].size + self.windows[1].size + self.totals * self.lanes
        )
        return self.block * elements * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @property
    def vectors(self) -> int:
        return ceil_div(self.problem.filters, self.lanes)

    @property
    def parts(self) -> int:
        return ceil_div(self.vectors, self.block)

    def invalid_reason(self) -> str | None:
        if reason := lanes_violation(self.lanes, self.problem.filters):
            return reason
        if max(self.tap_rows * self.tap_columns * self.copies, self.columns, self.block) > 32:
            return "a tile may have at most 32 sums and 32 columns, and a block 32 vectors"
        if self.scratch_bytes > SCRATCH_BYTES:
            return f"it packs {self.scratch_bytes} bytes, and may pack {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        problem, (rows, cols), (x, grad) = self.problem, self.padded, self.windows
        taps, iterations = (
            self.tap_rows * self.tap_columns,
            self.iterations(1, rows.nominal_outputs, cols.nominal_outputs),
        )
        inputs = min(self.columns * self.tap_columns, replace(cols, taps=self.tap_columns).reach(self.columns))
        loads, vector_bytes = self.columns + self.tap_rows * inputs, self.scratch_bytes / self.block
        tile = max(taps * self.columns / 2, loads / 2, 4 * ceil_div(self.columns, self.copies)) + 0.15 * loads + 1
        tile += 0.05 * (self.columns + inputs) * (vector_bytes > L1_BYTES)
        down, across = _visited(rows, self.tap_rows, 1), _visited(cols, self.tap_columns, self.columns)
        blocks = rows.taps * cols.taps // taps
        summing = down * (across * tile + 3 * cols.taps // self.tap_columns) + iterations * blocks * (25 + 2 * taps)
        pixels = iterations * (x.height * x.width + grad.height * grad.width)
        packing = pixels * (1.5 + 0.3 * (self.scratch_bytes > L1_BYTES)) + iterations * 25 * (x.height + grad.height)
        packing += iterations * x.height * x.width * problem.prologue_cost / 2
        if problem.layout == "NHWC" and self.parts > 1:  # memory serves short runs slowly
            packing += pixels * 3 * CACHE_LINE / (self.block * self.lanes * problem.itemsize)
        each_slice = problem.depth.mean_taps * summing + packing + 2 * pixels * (problem.layout == "NCHW")
        return float(self.parts * self.block * problem.depth.nominal_outputs * each_slice)

    def iterations(self, slices: IntT, out_height: IntT, out_width: IntT) -> IntT:
        return slices * ceil_div(out_height, self.strip) * ceil_div(out_width, self.segment * self.columns)

    def splits(self, sizes: Sizes) -> int:
        cycles = sizes.batch * self.cost() * sizes.out_width / self.problem.cols.nominal_outputs / self.parts
        iterations = self.iterations(sizes.batch * sizes.out_depth, sizes.out_height, sizes.out_width)
        return max(1, min(iterations, ceil_div(_ITEMS, self.parts), int(cycles // _ITEM_CYCLES)))

    def work(self, sizes: Sizes) -> int:
        return self.parts * self.splits(sizes)

    def build(self) -> Kernel:
        return _Writer(self).write()


def _visited(axis: Axis, block: int, tile: int) -> int:
    """Count the tiles of outputs for which a block of taps reaches the image, over all the blocks."""
    total = 0
    for first_tap in range(0, axis.taps, block):
        low, high = outputs_inside(axis, axis.nominal_size, first_tap, block)
        assert isinstance(low, int) and isinstance(high, int)
        total += max(0, ceil_div(min(high, axis.nominal_outputs), tile) - low // tile)
    return total


class _Writer:
    def __init__(self, recipe: CpuGradientPacked) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = GradientBuilder(recipe, "int64")
        self.x = Packer(k, "x_packed", k.input, recipe.windows[0], recipe.block, ring_slots(self.problem.depth))
        self.grad = Packer(k, "grad_packed", k.grad, recipe.windows[1], recipe.block)
        self.size = recipe.totals * recipe.lanes
        self.totals = k.allocate("totals", k.accumulator, recipe.block * self.size, "scratch")
        self.ring = SliceRing(k)

    def write(self) -> Kernel:
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        self.iterations = k.let("iterations", recipe.iterations(k.batch * k.out_depth, k.out_height, k.out_width))
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            part, split = k.unflatten(item, part=recipe.parts)
            first = k.let("first_vector", part * recipe.block)
            vectors = first, k.let("stop_vector", minimum(first + recipe.block, recipe.vectors))
            with k.loop("cleared", 0, recipe.block * self.size, recipe.lanes) as cleared:
                k.store(self.totals, cleared, k.zero(recipe.lanes))
            self.ring.forget()
            with self.each_iteration(split) as (iteration, image, oz, top, left):
                with self.ring.each_missing(iteration, oz) as held:
                    self.x.pack(image, vectors, top * rows.stride - rows.pad, left * cols.stride - cols.pad, *held)
                self.grad.pack(image, vectors, top, left, oz)
                with k.loop("slot", 0, vectors[1] - first) as slot:
                    self.add_iteration(slot, oz, top, left)
            with k.loop("vector", *vectors) as vector:
                totals = k.offset("own_totals", self.totals, (vector - first) * self.size)
                self.recompute_nans(totals, vector, split)
                self.store(totals, vector, split)
        return k.kernel

    @contextmanager
    def each_iteration(self, split: Int) -> Iterator[tuple[Int, Int, Int, Int, Int]]:
        """Loop over a split's strips, and yield the number, image, slice, first row and first column of each."""
        k, height, width = self.k, self.recipe.strip, self.recipe.windows[1].width
        with k.loop(
            "iteration", self.iterations * split // k.splits, self.iterations * (split + 1) // k.splits
        ) as iteration:
            oz, segment, strip, image = k.unflatten(
                iteration, oz=k.out_depth, segment=ceil_div(k.out_width, width), strip=ceil_div(k.out_height, height)
            )
            yield iteration, image, oz, k.let("top", strip * height), k.let("left", segment * width)

    def add_iteration(self, slot: Int, oz: Int, top: Int, left: Int) -> None:
        k, recipe, lanes, (rows, cols) = self.k, self.recipe, self.recipe.lanes, self.recipe.padded
        x_window, grad_window = recipe.windows
        x = k.offset("x_vector", self.x.buffer, slot * x_window.size)
        grad = k.offset("grad_vector", self.grad.buffer, slot * grad_window.size)
        totals = k.offset("own_totals", self.totals, slot * self.size)
        height, width = minimum(k.out_height - top, recipe.strip), minimum(k.out_width - left, grad_window.width)
        with (
            self.ring.each_slice(oz) as (kz, _, held),
            k.loop("ky", 0, rows.taps, recipe.tap_rows) as ky,
            k.loop("kx", 0, cols.taps, recipe.tap_columns) as kx,
        ):
            x = k.advanced("x_slice", x, held * (recipe.block * x_window.size))
            down = outputs_inside(rows, k.height, ky, recipe.tap_rows)
            across = outputs_inside(cols, k.width, kx, recipe.tap_columns)
            first = k.let("first_column", maximum(across[0] - left, 0) // recipe.columns * recipe.columns)
            stop = k.let("stop_column", minimum(across[1] - left, width))
            taps = list(product(range(recipe.tap_rows), range(recipe.tap_columns)))
            sums = {
                (y, x): [k.variable(f"acc_y{y}_x{x}", k.zero(lanes)) for _ in range(recipe.copies)] for y, x in taps
            }
            with (
                k.loop("oy", maximum(down[0] - top, 0), minimum(down[1] - top, height)) as oy,
                k.loop("ox", first, stop, recipe.columns) as ox,
            ):
                corner = (
                    (oy * rows.stride + ky * rows.dilation) * x_window.width + ox * cols.stride + kx * cols.dilation
                )
                x_tile = k.offset("x_tile", x, corner * lanes)
                grad_tile = k.offset("grad_tile", grad, (oy * grad_window.width + ox) * lanes)
                products = [
                    (copies[column % recipe.copies], column, (column * cols.stride + tap * cols.dilation, row))
                    for (row, tap), copies in sums.items()
                    for column in range(recipe.columns)
                ]
                accumulate(
                    k,
                    products,
                    lambda column: k.load(f"grad_x{column}", grad_tile, column * lanes, lanes),
                    lambda at: k.load(
                        f"in_y{at[1]}_x{at[0]}", x_tile, (at[1] * rows.dilation * x_window.width + at[0]) * lanes, lanes
                    ),
                )
            for (row, tap), copies in sums.items():
                self.add(totals, (kz * rows.taps + ky + row) * cols.taps + kx + tap, [*copies])
        if self.problem.bias_dtype:
            biases = [k.variable("acc_bias", k.zero(lanes)) for _ in range(recipe.columns)]
            with k.loop("pixel", 0, height * grad_window.width, recipe.columns) as pixel:
                for column, total in enumerate(biases):
                    k.assign(total, total + k.load("grad", grad, (pixel + column) * lanes, lanes))
            self.add(totals, recipe.totals - 1, [*biases])

    def add(self, totals: Pointer, index: Int, sums: list[Expr]) -> None:
        k, lanes = self.k, self.recipe.lanes
        k.store(totals, index * lanes, k.load("total", totals, index * lanes, lanes) + sum(sums[1:], sums[0]))

    def total_of(self, kz: Int, ky: Int, kx: Int) -> Int:
        """Return where a tap's total lies among those of one vector."""
        rows, cols = self.recipe.padded
        return ((kz * rows.taps + ky) * cols.taps + kx) * self.recipe.lanes

    def recompute_nans(self, totals: Pointer, vector: Int, split: Int) -> None:
        """Replace each NaN among a vector's totals by a sum that leaves out the zeros of the packed windows."""
        k, recipe, problem, lanes = self.k, self.recipe, self.problem, self.recipe.lanes
        depth, probe = problem.depth, k.variable("probes", k.zero(lanes))
        with k.loop("probed", 0, self.size - lanes, lanes) as probed:
            k.assign(probe, probe + k.load("total", totals, probed, lanes))
        with (
            k.when(has_nan(k, (lane(probe, each) for each in range(lanes)))),
            k.loop("entry", 0, problem.taps * lanes) as entry,
        ):
            own, kx, ky = k.unflatten(entry, own=lanes, kx=problem.cols.taps)
            ky, kz = (ky % problem.rows.taps, ky // problem.rows.taps) if depth.taps > 1 else (ky, 0)
            index = k.let("total_index", self.total_of(kz, ky, kx) + own)
            with k.when(is_nan(k.load("total", totals, index))):
                channel = k.let("filter", first_filter(vector, lanes, problem.filters) + own)
                total, window = k.variable("exact", k.zero()), recipe.windows[1]
                with self.each_iteration(split) as (_, image, oz, top, left):
                    iz, size = oz * depth.stride - depth.pad + kz * depth.dilation, (window.height, window.width)
                    with k.when(within(iz, k.depth)):
                        add_tap_terms(k, total, image, channel, (ky, kx), (top, left), size, (iz, oz))
                k.store(totals, index, total)

    def store(self, totals: Pointer, vector: Int, split: Int) -> None:
        k, problem, lanes = self.k, self.problem, self.recipe.lanes
        first = k.let("first_filter", first_filter(vector, lanes, problem.filters))

        def put(own: Int, count: int) -> None:
            with (
                k.loop("kz", 0, problem.depth.taps) as kz,
                k.loop("ky", 0, problem.rows.taps) as ky,
                k.loop("kx", 0, problem.cols.taps) as kx,
            ):
                total = k.load("total", totals, self.total_of(kz, ky, kx) + own, count)
                k.put(split, k.splits, first + own, k.tap(kz, ky, kx), total)
            if problem.bias_dtype:
                k.put(split, k.splits, first + own, None, k.load("total", totals, self.size - lanes + own, count))

        # The lanes that overlap the vector before are left to it.
        skipped = k.let("skipped", vector * lanes - first) if problem.filters % lanes else 0
        is_whole = problem.weight_order == "taps" and skipped < 1
        with k.when(is_whole):
            put(0, lanes)
        with k.unless(is_whole), k.loop("lane", skipped, lanes) as own:
            put(own, 1)
