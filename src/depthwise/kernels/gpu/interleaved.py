"""This GPU schedule for 16-bit NHWC multiplies pixels on tensor cores with their channels still interleaved.

The 8 columns of a matrix block are 2 neighbouring pixels × 4 channels, so nothing is transposed,
and the weights' blocks are zero wherever two channels differ. A warp owns 4 channels of 16 pixel
pairs, keeps their filter in registers, and slides down the rows: each input row is loaded once and
added to every output row that it reaches. Results overwrite the rows that the warp has finished with.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import Self

from depthwise.ir import (
    GROUP,
    THREAD,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    all_of,
    bitcast,
    cast,
    ceil_div,
    differs,
    is_nan,
    lane,
    maximum,
    minimum,
    pack,
    within,
)
from depthwise.kernels.common.accessors import Accessor, Channels, Coord
from depthwise.kernels.common.non_finite import exact_sum, probed
from depthwise.kernels.common.windows import meets_tap
from depthwise.kernels.gpu.cost import (
    GpuRecipe,
    Usage,
    blocks_per_run,
    finishing_instructions,
    no_tensor_cores_reason,
    tile_extents,
)
from depthwise.kernels.gpu.memory import Box, Copier
from depthwise.kernels.gpu.tiles import Tiling, tiling
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget

_QUAD = 4
_PAIRS = 16
_MOST_WEIGHT_BLOCKS = 96
_MOST_PASSES = 384


def _window_blocks(problem: Problem) -> int:
    """Count the pixel pairs that a pair of outputs reads in one row."""
    return ceil_div(problem.cols.reach(2), 2)


@dataclass(frozen=True)
class GpuInterleaved(GpuRecipe):
    warps: int  # each takes four channels
    images: int  # a group's images
    rows: int  # a group's output rows
    pairs: int  # a group's output columns, in twos

    name = "interleaved"
    summary = "tensor cores multiply blocks of 2 pixels × 4 channels, sliding down the rows"
    layouts = ("NHWC",)
    any_size_penalty = 0.9

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if reason := no_tensor_cores_reason(problem, target, takes_any_size=True) or super().unsupported_reason(
            problem, target
        ):
            return reason
        if problem.multiplier > 1 or problem.rows.taps * _window_blocks(problem) > _MOST_WEIGHT_BLOCKS:
            return "it takes multiplier 1, and filters up to about 13×13"
        if (problem.channels | problem.x_pitch | problem.y_pitch | problem.access.alignment // 2) % _QUAD:
            return "it needs pixels that begin on 8-byte boundaries, and channels in fours"
        return None

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        heights, widths = tile_extents(problem.rows, 1, (8, 16, 20, 32)), tile_extents(problem.cols, 2, (8, _PAIRS))
        for warps, rows, pairs in product((4, 8, 12, 16), heights, widths):
            yield cls(problem, target, min(warps, problem.channels // _QUAD), _PAIRS // pairs, rows, pairs)

    @property
    def group_size(self) -> int:
        return 32 * self.warps

    @property
    def chunks(self) -> int:
        """Count the groups along the channels."""
        return ceil_div(self.problem.channels, _QUAD * self.warps)

    @cached_property
    def tiling(self) -> Tiling:
        return tiling(self.problem.rows, self.rows, False)

    @cached_property
    def staged_rows(self) -> range:
        """Return the staged rows, counted from the first output's window. Rows that are always padding are left out."""
        places = list(self.tiling.uses) or [0]
        return range(places[0], places[-1] + 1)

    @property
    def staged_columns(self) -> int:
        return 2 * ((self.pairs - 1) * self.problem.cols.stride + _window_blocks(self.problem))

    @cached_property
    def strides(self) -> tuple[int, int, int]:
        """Return the elements between images, rows and warps. All are whole 16-byte blocks, spread over the banks."""
        blocks = self.staged_columns // 2
        if self.images > 1:  # the next image's pairs go on in the banks where this one's stop
            blocks += (self.pairs * self.problem.cols.stride - blocks) % 8
        row = blocks * (self.images - 1) + self.staged_columns // 2
        return 8 * blocks, 8 * row, 8 * (row * max(len(self.staged_rows), self.rows) | 1)

    @cached_property
    def boxes(self) -> tuple[Box, Box]:
        """Return the grids of quads that are copied in and copied out."""
        rows_in, size = len(self.staged_rows), self.group_size
        return (
            Box((self.warps, self.staged_columns, rows_in, self.images), size),
            Box((self.warps, 2 * self.pairs, self.rows, self.images), size),
        )

    @property
    def shared_bytes(self) -> int:
        return 2 * self.warps * self.strides[2]

    def invalid_reason(self) -> str | None:
        if self.images * self.pairs > _PAIRS or self.rows > 32:
            return f"images × pairs must be at most {_PAIRS}, and rows at most 32"
        if reason := self.limit_violation(self.shared_bytes):
            return reason
        return "it stages too much" if sum(box.passes for box in self.boxes) > _MOST_PASSES else None

    def usage(self) -> Usage:
        problem, blocks, run = self.problem, _window_blocks(self.problem), 8 * self.warps
        (rows_in, _, row_products), weights = self.tiling.counts, problem.rows.taps * blocks
        copies_in, copies_out = (box.passes for box in self.boxes)
        products = row_products * ceil_div(blocks, 2)
        pixels_in = min(rows_in, problem.rows.nominal_size) * min(self.staged_columns, problem.cols.nominal_size)
        pixels = self.images * (pixels_in + self.rows * 2 * self.pairs)
        step = math.gcd(run, 2 * problem.x_pitch)
        lines = pixels * blocks_per_run(run, step, 128)
        weight_lines = 3 if problem.weight_order == "taps" else 2
        return Usage(
            registers=12 + weights + 4 * ceil_div(problem.rows.taps, problem.rows.stride) + 4 * blocks,
            arithmetic=products
            + copies_in * _QUAD * problem.prologue_cost
            + self.rows * 4 * (1.5 + finishing_instructions(problem)),
            loads=copies_in + 2 * copies_out + weights + rows_in * blocks / 2 + 2 * self.rows,
            overhead=140 + 3 * (copies_in + copies_out + weights),
            cache_cycles=self.warps
            * (2 * (copies_in + copies_out + rows_in * blocks + self.rows) + weight_lines * weights)
            + lines,
            sectors=pixels * blocks_per_run(run, step, 32),
            requests=lines,
            unrolled=4 * products,
            barriers=2,
            round_trips=1.5 + products / 200,
            shared_bytes=self.shared_bytes,
            matrix_cycles=self.warps * products,
        )

    def work(self, sizes: Sizes) -> int:
        tiles = ceil_div(sizes.out_width, 2 * self.pairs) * ceil_div(sizes.out_height, self.rows)
        return ceil_div(sizes.batch, self.images) * self.chunks * tiles

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuInterleaved) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = recipe.builder()
        across, down = ceil_div(k.out_width, 2 * recipe.pairs), ceil_div(k.out_height, recipe.rows)
        chunk, segment, strip, image_block = k.unflatten(GROUP, chunk=recipe.chunks, segment=across, strip=down)
        self.first_channel = k.let("first_channel", chunk * (_QUAD * recipe.warps))
        self.first_image = k.let("first_image", image_block * recipe.images)
        self.top, self.left = k.let("top", strip * recipe.rows), k.let("left", segment * (2 * recipe.pairs))
        self.staged = k.allocate("staged", self.problem.dtype, recipe.warps * recipe.strides[2], "shared")

    def write(self) -> Kernel:
        k, recipe, problem, rows, cols = self.k, self.recipe, self.problem, self.problem.rows, self.problem.cols
        copier = Copier(k, recipe.target)
        corner = (self.top * rows.stride - rows.pad + recipe.staged_rows.start, self.left * cols.stride - cols.pad)
        for index, x, source, at, is_wanted, exists in self.quads(recipe.boxes[0], k.input, corner):
            copier.stage(self.staged, index, k.input, x, source, at(), is_wanted, exists)
        self.thread, warp = k.let("warp_thread", THREAD % 32), k.let("warp", THREAD // 32)
        # A warp beyond the channels works on zeros, with the last channels' weights.
        self.channel = k.let("channel", minimum(warp * _QUAD + self.first_channel, problem.channels - _QUAD))
        self.plane = k.offset("plane", self.staged, warp * recipe.strides[2])
        weights = self.weight_blocks()
        start = [k.output.initial(self.channel + self.thread % 2 * 2 + side) for side in (0, 1)]
        copier.finish()
        self.slide(weights, start)
        k.barrier()
        for index, y, destination, _, is_wanted, exists in self.quads(recipe.boxes[1], k.output, (self.top, self.left)):
            is_kept = k.let_condition("is_kept", all_of(is_wanted, exists))
            k.store(y, destination, k.load("gathered", self.staged, index, _QUAD, is_wanted), is_kept)
        return k.kernel

    def quads(
        self, box: Box, tensor: Accessor, corner: tuple[Int, Int]
    ) -> Iterator[tuple[Int, Pointer, Int, Callable[[], Coord], Bool, Bool]]:
        """Yield each of a thread's copies of four channels.

        A copy has its staged index, its global pointer and index, a function that gives its coordinates, whether the
        thread has a copy in this pass, and whether that lies inside the tensor.
        """
        k, (staged_image, staged_row, staged_warp) = self.k, self.recipe.strides
        image_step, sizes, pitch = tensor.step, (tensor.height, tensor.width), tensor.pitch
        (quad, column, row, image), passes = box.walk(k)
        channel = k.let("box_channel", quad * _QUAD + self.first_channel)
        top, left = k.let_index("box_top", corner[0] + row), k.let_index("box_left", corner[1] + column)
        index = k.let("box_index", quad * staged_warp + row * staged_row + image * staged_image + column * _QUAD)
        first = (self.first_image + image) * image_step + ((top * sizes[1] + left) * pitch + channel)
        pointers = {0: k.offset("global", tensor.pointer, first)}
        has_channel = self.problem.channels % (_QUAD * self.recipe.warps) == 0 or channel < self.problem.channels

        @cache
        def channels() -> Channels:
            return tensor.for_channels(minimum(channel, tensor.channels - _QUAD), _QUAD)

        def locate(further: int, down: int, across: int) -> Coord:
            return Coord(self.first_image + image + further, channels(), top + down, left + across)

        for (_, across, down, further), is_wanted in passes:
            if further not in pointers:
                pointers[further] = k.offset("global", pointers[0], further * image_step)
            has_image = self.recipe.images == 1 or self.first_image + image + further < k.batch
            exists = all_of(has_channel, has_image, within(left + across, sizes[1]), within(top + down, sizes[0]))
            moved = down * staged_row + further * staged_image + across * _QUAD
            at = partial(locate, further, down, across)
            yield index + moved, pointers[further], (down * sizes[1] + across) * pitch, at, is_wanted, exists

    def weight_blocks(self) -> list[list[Expr]]:
        """Return this thread's word of the 8×8 block of weights, for each filter row and input pair."""
        k, cols, thread = self.k, self.problem.cols, self.thread
        channel = k.let("own_channel", thread // 4 % _QUAD)
        # The word spans two input channels of one pixel; at most one of them is the output's own.
        is_own = k.let("is_own", differs(channel // 2, 1 - thread % 2))
        shift = k.let("weight_shift", channel % 2 * 16)
        blocks: list[list[Expr]] = [[] for _ in range(self.problem.rows.taps)]
        for block in range(_window_blocks(self.problem)):
            reach = k.let("reach", 2 * block + thread % 4 // 2 - thread // 16 * cols.stride)
            is_tap = k.let_condition("is_tap", all_of(is_own, meets_tap(cols, reach)))
            w = k.offset("w_column", k.w, k.weight_index(self.channel + channel, maximum(reach, 0) // cols.dilation))
            for ky, words in enumerate(blocks):
                tap = k.load("tap", w, k.weight_step(0, ky * cols.taps), 1, is_tap)
                pair = cast(pack([tap, Const(0, tap.type)]), self.problem.dtype)
                words.append(k.let(f"w_y{ky}_b{block}", bitcast(pair, "int32") << shift))
        return blocks

    def slide(self, weights: list[list[Expr]], start: list[Expr]) -> None:
        k, recipe, rows, blocks = self.k, self.recipe, self.problem.rows, _window_blocks(self.problem)
        image_step, row_step, _ = recipe.strides
        used = recipe.images * recipe.pairs
        pair, image = k.unflatten(minimum(self.thread % 16, used - 1), read_pair=recipe.pairs)
        x = k.offset(
            "x_pairs", self.plane, image * image_step + (pair * self.problem.cols.stride + self.thread // 16) * 8
        )
        # This thread's two results in each row: (pair, image), where they go, and whether they are real.
        owners = [k.unflatten(self.thread // 4 + 8 * half, pair=recipe.pairs) for half in (0, 1)]
        results = [
            k.offset("y_pair", self.plane, image * image_step + pair * 8 + self.thread % 4 * 2)
            for pair, image in owners
        ]
        is_real = [
            k.let_condition("is_real", 8 * half + 8 <= used or self.thread // 4 + 8 * half < used) for half in (0, 1)
        ]
        channels = k.output.for_channels(self.channel + self.thread % 2 * 2, 2)
        corners = [
            Coord(self.first_image + image, channels, self.top, self.left + 2 * pair + self.thread % 4 // 2)
            for pair, image in owners
        ]
        sums: dict[int, Name] = {}
        probe = k.variable("probe", Const(0.0, Type("float32")))
        stored = 0

        def sum_of(row: int) -> Name:
            if row not in sums:
                sums[row] = k.variable(f"acc_y{row}", pack(start * 2))
            return sums[row]

        def store_rows_before(place: int | None) -> None:
            """Store the rows that are complete, and whose place in the plane has been read."""
            nonlocal stored
            while stored < recipe.rows and (
                place is None or max(stored * rows.stride + rows.span - 1, recipe.staged_rows.start + stored) < place
            ):
                k.barrier(whole_group=False)
                for half in (0, 1):
                    both = [lane(sum_of(stored), 2 * half + side) for side in (0, 1)]
                    k.assign(probe, probed(probe, both))
                    at = corners[half].moved(stored, 0)
                    exists = all_of(at.image < k.batch, at.row < k.out_height, at.column < k.out_width)
                    k.store(results[half], stored * row_step, k.output.finish_each(both, at, exists), is_real[half])
                stored += 1

        for place, uses in recipe.tiling.uses.items():
            index = (place - recipe.staged_rows.start) * row_step
            loaded = {
                b: k.load_matrices(f"in_y{place}_b{b}", x, index + 8 * b, 2 * min(2, blocks - b))
                for b in range(0, blocks, 2)
            }
            store_rows_before(place)
            for block, matrices in loaded.items():
                words = [lane(matrices, word) for word in range(matrices.type.lanes)]
                for row, ky in uses:
                    k.matrix_product(sum_of(row), words, weights[ky][block : block + 2], self.problem.dtype)
        store_rows_before(None)
        with k.when(is_nan(probe)):
            for corner, y, is_owned in zip(corners, results, is_real, strict=True):
                self.recompute(corner, y, is_owned, start)

    def recompute(self, corner: Coord, y: Pointer, is_owned: Bool, start: list[Expr]) -> None:
        """Sum a column of outputs again tap by tap, since the blocks' zeros spread a NaN or an infinity."""
        k, image, channel, ox = self.k, corner.image, corner.channels.first, corner.column
        rows = minimum(k.out_height - self.top, self.recipe.rows)
        with k.when(all_of(is_owned, image < k.batch, ox < k.out_width)), k.loop("row", 0, rows) as row:
            totals = [exact_sum(k, image, channel + side, self.top + row, ox, each) for side, each in enumerate(start)]
            k.store(y, row * self.recipe.strides[1], k.output.finish_each(totals, corner.moved(row, 0)))
