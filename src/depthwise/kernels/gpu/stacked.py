"""This GPU schedule for 16-bit NCHW makes one channel's small planes from 16 images the rows of a tensor-core matrix.

    Y[image, oy, :] += X[image, iy(oy, ky), :] · T(ky),   T(ky)[ix, ox] = w[ky, (ix + pad - ox·stride) / dilation]

As no matrix spans two rows of an image, planes are staged just as they lie, in long runs, each input is read once, and
the padding costs nothing. A warp takes one output channel, and keeps the 8×8 blocks of its T in registers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple, Self

from depthwise.ir import (
    GROUP,
    THREAD,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Pointer,
    Type,
    all_of,
    bitcast,
    broadcast,
    cast,
    ceil_div,
    is_nan,
    lane,
    maximum,
    minimum,
    pack,
)
from depthwise.kernels.common.accessors import Accessor, Coord
from depthwise.kernels.common.non_finite import exact_sum, probed
from depthwise.kernels.common.windows import meets_tap
from depthwise.kernels.gpu.banded_staging import BLOCK, TILE_ROWS
from depthwise.kernels.gpu.cost import GpuRecipe, Usage, blocks_per_run, finishing_instructions, no_tensor_cores_reason
from depthwise.kernels.gpu.memory import Box, Copier, access_width
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import Axis, Problem
from depthwise.target import GpuTarget

_LARGEST_PLANE = 1200
_MOST_PRODUCTS = 640
_MOST_REGISTERS = 230
_MOST_PASSES = 320


class _Term(NamedTuple):
    """Names a block of inputs, and the block of T that takes it to a block of outputs."""

    row: int
    block: int
    ky: int
    diagonal: int


class _Band(NamedTuple):
    # For each (row, block) of outputs, its products, each of one term or two.
    products: dict[tuple[int, int], list[tuple[_Term, ...]]]
    inputs: set[tuple[int, int]]
    weights: list[tuple[int, int]]  # as (ky, diagonal)
    registers: int


@lru_cache(maxsize=64)
def _band(rows: Axis, cols: Axis) -> _Band:
    def reads(axis: Axis, output: int) -> list[tuple[int, int]]:
        """List the (input, tap) pairs of one output that lie in the image."""
        start = output * axis.stride - axis.pad
        places = range(max(start, start % axis.dilation), min(start + axis.span, axis.nominal_size), axis.dilation)
        return [(place, (place - start) // axis.dilation) for place in places]

    across = ceil_div(cols.nominal_size, BLOCK)
    joined = sorted({(ox // BLOCK, ix // BLOCK) for ox in range(cols.nominal_outputs) for ix, _ in reads(cols, ox)})
    products = {}
    for oy in range(rows.nominal_outputs):
        for own in range(ceil_div(cols.nominal_outputs, BLOCK)):
            blocks = [i for j, i in joined if j == own]
            terms = [_Term(iy, i, ky, i - own * cols.stride) for iy, ky in reads(rows, oy) for i in blocks]
            # Inputs always pair up in the same way, since a product wants them in neighbouring registers.
            pairs = groupby(terms, lambda term: (term.row * across + term.block) // 2)
            products[oy, own] = [tuple(pair) for _, pair in pairs]
    every = [product for each in products.values() for product in each]
    operands = {tuple((term.ky, term.diagonal) for term in product) for product in every}
    weights = sorted({block for operand in operands for block in operand})
    held = max(len(weights), sum(len(operand) for operand in operands if len(operand) > 1))
    inputs = {(term.row, term.block) for product in every for term in product}
    return _Band(products, inputs, weights, held + 2 * across * min(rows.span + 1, rows.nominal_size))


@dataclass(frozen=True)
class _Planes:
    """Describes a group's part of a tensor.

    Staged images lie an odd number of 16-byte blocks apart, to meet every bank.
    """

    plane: int
    channels: int
    width: int  # of each copy
    threads: int

    @property
    def image(self) -> int:
        return (ceil_div(self.channels * self.plane, BLOCK) | 1) * BLOCK

    @property
    def box(self) -> Box:
        return Box((self.channels * self.plane // self.width, TILE_ROWS), self.threads)


@dataclass(frozen=True)
class GpuStacked(GpuRecipe):
    channels: int  # a group's input channels

    name = "stacked"
    summary = "tensor cores multiply the same row of 16 images' small planes"
    layouts = ("NCHW",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if reason := no_tensor_cores_reason(problem, target) or super().unsupported_reason(problem, target):
            return reason
        rows, cols = problem.rows, problem.cols
        if max(rows.nominal_size * cols.nominal_size, rows.nominal_outputs * cols.nominal_outputs) > _LARGEST_PLANE:
            return f"it takes planes of up to {_LARGEST_PLANE} elements"
        # A first count, which errs low, spares listing a huge band.
        if rows.products_inside() * max(1, cols.products_inside() // BLOCK**2) <= 2 * _MOST_PRODUCTS:
            band = _band(rows, cols)
            if sum(map(len, band.products.values())) <= _MOST_PRODUCTS and band.registers <= _MOST_REGISTERS:
                return None
        return "a plane takes too many products or registers; the limits are 32×32 under 3×3, and 21×21 under 7×7"

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        return (cls(problem, target, min(channels, problem.channels)) for channels in (1, 2, 4, 8, 16))

    @property
    def warps(self) -> int:
        return self.channels * self.problem.multiplier

    @property
    def group_size(self) -> int:
        return 32 * self.warps

    @property
    def band(self) -> _Band:
        return _band(self.problem.rows, self.problem.cols)

    @cached_property
    def staged(self) -> tuple[_Planes, _Planes]:
        """Describe the staged input and the staged output."""
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols

        def planes(plane: int, copies: int) -> _Planes:
            run = math.gcd(self.channels, problem.channels) * copies * plane
            width = access_width(2, problem.access.alignment, run)
            return _Planes(plane, self.channels * copies, width, self.group_size)

        inputs, outputs = rows.nominal_size * cols.nominal_size, rows.nominal_outputs * cols.nominal_outputs
        return planes(inputs, 1), planes(outputs, problem.multiplier)

    @property
    def overwrites(self) -> bool:
        """Say whether results replace the staged input. Each thread then writes only what it alone has read."""
        return self.staged[0] == self.staged[1] and self.problem.cols.size == self.problem.cols.outputs

    @property
    def shared_bytes(self) -> int:
        return sum(2 * TILE_ROWS * each.image for each in self.staged[self.overwrites :])

    def invalid_reason(self) -> str | None:
        if reason := self.limit_violation(self.shared_bytes):
            return reason
        if (self.band.registers + 25) * self.group_size > self.target.registers_per_unit:
            return "a group would need more registers than a unit has"
        return "it stages too much" if sum(each.box.passes for each in self.staged) > _MOST_PASSES else None

    @property
    def penalty(self) -> float:
        # A small batch leaves most of a group's 16 images empty, so this must win clearly at a large one.
        return 1.1

    def usage(self) -> Usage:
        problem, band, (x, y) = self.problem, self.band, self.staged
        sizes = [len(product) for each in band.products.values() for product in each]
        reads, writes = 2 * len(band.inputs), 2 * len(band.products)
        odd_in, odd_out = problem.cols.nominal_size % 2, problem.cols.nominal_outputs % 2
        accesses = reads * (1 + odd_in) + writes * (1 + odd_out) + 2 * len(band.weights)
        runs = [2 * each.channels * each.plane for each in self.staged]
        sectors, lines = (TILE_ROWS * sum(blocks_per_run(run, run, block) for run in runs) for block in (32, 128))
        arithmetic = len(sizes) + reads * odd_in + writes * (3 + 2 * finishing_instructions(problem))
        arithmetic += 2 * reads * problem.prologue_cost
        copies = x.box.passes * (1 + (x.width == 1)) + 2 * y.box.passes
        return Usage(
            registers=25 + band.registers,
            arithmetic=arithmetic + len(band.weights),
            loads=accesses + copies,
            overhead=80 + 4 * (x.box.passes + y.box.passes) + 2 * len(band.weights),
            cache_cycles=self.warps * accesses + 2 * lines,
            sectors=sectors,
            round_trips=1.5 + len(sizes) / 200,
            requests=lines,
            unrolled=arithmetic + accesses,
            barriers=2,
            shared_bytes=self.shared_bytes,
            matrix_cycles=self.warps * sum(1 if size == 2 else 0.8 for size in sizes),
        )

    def work(self, sizes: Sizes) -> int:
        return ceil_div(sizes.batch, TILE_ROWS) * ceil_div(self.problem.channels, self.channels)

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuStacked) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = recipe.builder()
        chunk, image_block = k.unflatten(GROUP, chunk=ceil_div(self.problem.channels, recipe.channels))
        self.chunk, self.first_image = chunk, k.let("first_image", image_block * TILE_ROWS)
        self.slot = k.let("slot", THREAD // 32)
        self.quad, self.pair = k.let("quad", THREAD // 4 % 8), k.let("pair", THREAD % 4 * 2)
        # A warp beyond the channels works on zeros, with the last channel's weights.
        self.channel = k.let("channel", minimum(self.slot + chunk * recipe.warps, self.problem.filters - 1))

    def write(self) -> Kernel:
        k, recipe, (inputs, outputs) = self.k, self.recipe, self.recipe.staged
        x = k.allocate("x_staged", self.problem.dtype, TILE_ROWS * inputs.image, "shared")
        y = x if recipe.overwrites else k.allocate("y_staged", x.scalar, TILE_ROWS * outputs.image, "shared")
        copier = Copier(k, recipe.target)
        for index, source, at, is_wanted, exists in self.runs(inputs, k.input):
            copier.copy(x, index, source, at, inputs.width, is_wanted, exists)
        weights, start = self.weight_blocks(), k.output.initial(self.channel)
        copier.finish()
        own_x = self.quad * inputs.image + self.slot // self.problem.multiplier * inputs.plane + self.pair
        own_y = self.quad * outputs.image + self.slot * outputs.plane + self.pair
        self.multiply(k.offset("x_own", x, own_x), k.offset("y_own", y, own_y), weights, start)
        k.barrier()
        for index, destination, at, is_wanted, exists in self.runs(outputs, k.output):
            is_kept = k.let_condition("is_kept", all_of(is_wanted, exists))
            k.store(destination, at, k.load("gathered", y, index, outputs.width, is_wanted), is_kept)
        return k.kernel

    def runs(self, planes: _Planes, tensor: Accessor) -> Iterator[tuple[Int, Pointer, int, Bool, Bool]]:
        """Yield each of a thread's copies, with its staged index, its global address and whether each exists."""
        k, run = self.k, planes.channels * planes.plane
        (vector, image), passes = planes.box.walk(k)
        index = k.let("box_index", image * planes.image + vector * planes.width)
        place = k.let("box_place", k.let_index("box_chunk", self.chunk) * run + vector * planes.width)
        pointers = {0: k.offset("global", tensor.pointer, (self.first_image + image) * tensor.step + place)}
        for (across, further), is_wanted in passes:
            if further not in pointers:
                pointers[further] = k.offset("global", pointers[0], further * tensor.step)
            at = across * planes.width
            has_channel = tensor.channels % planes.channels == 0 or place < tensor.channels * planes.plane - at
            exists = all_of(has_channel, self.first_image + image + further < k.batch)
            yield index + further * planes.image + at, pointers[further], at, is_wanted, exists

    def weight_blocks(self) -> dict[tuple[int, int], Expr]:
        """Return this thread's word of each block, with the taps that take two neighbouring inputs to one output."""
        k, cols = self.k, self.problem.cols
        sides: dict[int, list[tuple[Pointer, Bool]]] = {}
        for diagonal in sorted({diagonal for _, diagonal in self.recipe.band.weights}):
            first = k.let("reach", self.pair - self.quad * cols.stride + (BLOCK * diagonal + cols.pad))
            sides[diagonal] = []
            for reach in (first, first + 1):
                w = k.offset("w_tap", k.w, k.weight_index(self.channel, maximum(reach, 0) // cols.dilation))
                sides[diagonal].append((w, k.let_condition("is_tap", meets_tap(cols, reach))))
        blocks = {}
        for ky, diagonal in self.recipe.band.weights:
            taps = [k.load("tap", w, k.weight_step(0, ky * cols.taps), 1, is_tap) for w, is_tap in sides[diagonal]]
            blocks[ky, diagonal] = k.let(f"w_y{ky}_d{diagonal}", bitcast(cast(pack(taps), self.problem.dtype), "int32"))
        return blocks

    def accesses(self, block: int, width: int) -> Iterator[tuple[int, int, Bool]]:
        """Yield the thread's two columns of a block as (column, lanes, whether they exist).

        An odd width takes them singly.
        """
        lanes = 2 - width % 2
        for column in range(block * BLOCK, block * BLOCK + 2, lanes):
            yield column, lanes, column + BLOCK - 2 < width or self.pair < width - column

    def multiply(self, x: Pointer, y: Pointer, weights: dict[tuple[int, int], Expr], start: Expr) -> None:
        k, recipe, cols, (inputs, outputs) = self.k, self.recipe, self.problem.cols, self.recipe.staged
        loaded: dict[tuple[int, int], list[Expr]] = {}
        source = k.input.for_channels(self.channel // self.problem.multiplier)
        self.out_channel = k.output.for_channels(self.channel)

        def load(row: int, block: int) -> list[Expr]:
            """Return a word from each of two images. A warp reads each input once, so the prologue runs here."""
            for image in () if (row, block) in loaded else (0, 8):
                first = image * inputs.image + row * cols.nominal_size
                own, parts = self.first_image + self.quad + image, []
                for column, lanes, exists in self.accesses(block, cols.nominal_size):
                    at, raw = (
                        Coord(own, source, row, self.pair + column, lanes),
                        k.load("in", x, first + column, lanes, exists),
                    )
                    parts.append(k.input.transform(raw, at, all_of(exists, own < k.batch)))
                word = k.let(f"in_y{row}_b{block}", bitcast(pack(parts), "int32"))
                loaded.setdefault((row, block), []).append(word)
            return loaded[row, block]

        probe = k.variable("probe", Const(0.0, Type("float32")))
        for (row, block), products in recipe.band.products.items():
            total = k.variable(f"acc_y{row}_b{block}", broadcast(start, 4))
            for terms in products:
                a = [word for term in terms for word in load(term.row, term.block)]
                k.matrix_product(total, a, [weights[term.ky, term.diagonal] for term in terms], self.problem.dtype)
            if recipe.overwrites and (row, block) in recipe.band.inputs:
                load(row, block)
            for half in (0, 1):
                sums = [lane(total, 2 * half + side) for side in (0, 1)]
                k.assign(probe, probed(probe, sums))
                at = Coord(self.first_image + self.quad + 8 * half, self.out_channel, row, self.pair + block * BLOCK, 2)
                stores = list(self.accesses(block, cols.nominal_outputs))
                inside = [all_of(exists, at.image < k.batch) for _, _, exists in stores]
                both = k.output.finish_each(sums, at, inside if len(stores) == 2 else inside[0])
                first = 8 * half * outputs.image + row * cols.nominal_outputs
                for column, lanes, exists in stores:
                    k.store(y, first + column, both if lanes == 2 else lane(both, column % 2), exists)
        with k.when(is_nan(probe)):
            self.recompute(y, start)

    def recompute(self, y: Pointer, start: Expr) -> None:
        """Sum this thread's outputs again tap by tap, since T's zeros spread a NaN or an infinity."""
        k, width = self.k, self.problem.cols.nominal_outputs
        with k.loop("output", 0, 4 * len(self.recipe.band.products)) as output:
            side, half, block, row = k.unflatten(output, side=2, half=2, block=ceil_div(width, BLOCK))
            image, column = self.first_image + self.quad + 8 * half, k.let("column", block * BLOCK + side)
            with k.when(all_of(image < k.batch, self.pair + column < width)):
                total = exact_sum(k, image, self.channel, row, self.pair + column, start)
                result = k.output.finish_each([total], Coord(image, self.out_channel, row, self.pair + column))
                k.store(y, 8 * half * self.recipe.staged[1].image + row * width + column, result)
