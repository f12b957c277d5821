"""CPU, NCHW: vectors along a row, in register tiles that slide down a strip of a plane.

    stage a strip -> tile of rows -> tile of columns -> filter column -> filter rows

Each strip is first copied to a small scratch buffer: converted, with zeros at either side, and
split into the phases of the stride. Every tap is then one plain vector load.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from depthwise import dtypes
from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Const,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Type,
    broadcast,
    cast,
    ceil_div,
    iota,
    maximum,
    minimum,
    resize,
    shuffle,
    within,
)
from depthwise.kernels.cpu_tiles import (
    CACHE_LINE,
    SCRATCH_BYTES,
    SUMS_IN_FLIGHT,
    Walk,
    accumulate,
    chunks,
    exceeds_caches,
)
from depthwise.kernels.frame import Frame
from depthwise.kernels.recipe import Recipe, Sizes, even_splits
from depthwise.kernels.windows import taps_inside
from depthwise.problem import Problem
from depthwise.target import CpuTarget

_LARGEST_STRIDE = 4
_TALLEST_FILTER = 64
# A tile with more multiply-adds than this loops over the filter's columns.
_UNROLLED_PRODUCTS = 400
# What a staged strip should take of the first cache, which also sees the input and output go by.
_STRIP_BYTES = 12288


@dataclass(frozen=True)
class CpuRows(Recipe[CpuTarget]):
    lanes: int  # outputs in a vector
    rows: int  # a tile's rows
    vectors: int  # a tile's vectors in each row
    strip: int  # tiles down a strip
    segment: int  # tiles across a strip
    planes: int  # channels staged at once
    prefetch: int  # fetch the next strip while computing this one

    name = "rows"
    summary = "vectors along rows, in register tiles over strips staged in the first cache"
    layouts = ("NCHW",)
    switches = ("prefetch",)

    @classmethod
    def refusal(cls, problem: Problem, target: CpuTarget) -> str | None:
        if problem.cols.stride > _LARGEST_STRIDE or problem.rows.taps > _TALLEST_FILTER:
            return f"it takes column strides up to {_LARGEST_STRIDE} and filters up to {_TALLEST_FILTER} rows"
        return super().refusal(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        native = target.vector_bytes // dtypes.ITEMSIZE[dtypes.accumulator(problem.dtype)]
        height, width = problem.rows.nominal_outputs, problem.cols.nominal_outputs
        lanes = min(native, max(4, 1 << (width - 1).bit_length()))
        sums = min(target.registers - 2, 16)
        for rows in even_splits(height, sums)[:8]:
            for vectors in even_splits(ceil_div(width, lanes), min(8, sums // rows)):
                down, across = ceil_div(height, rows), ceil_div(width, lanes * vectors)
                for budget in (_STRIP_BYTES // 2, _STRIP_BYTES, 2 * _STRIP_BYTES, 6 * _STRIP_BYTES):
                    segment = across
                    while segment > 1 and cls(problem, target, lanes, rows, vectors, 1, segment, 1, 0).bytes > budget:
                        segment = ceil_div(segment, 2)
                    strips = [
                        cls(problem, target, lanes, rows, vectors, n, segment, 1, 0) for n in even_splits(down, 64)
                    ]
                    fitting = next((each for each in strips if each.bytes <= budget), strips[-1])
                    is_whole = fitting.strip == down and segment == across
                    planes = max(1, min(problem.channels, 8, budget // 4 // fitting.bytes)) if is_whole else 1
                    for prefetch in (0, 1):
                        yield cls(problem, target, lanes, rows, vectors, fitting.strip, segment, planes, prefetch)

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @cached_property
    def has_whole_rows(self) -> bool:
        """Whether a strip is as wide as the plane, so that its zeros never move."""
        outputs = self.problem.cols.outputs
        return outputs is not None and self.segment * self.columns >= outputs

    @cached_property
    def lead(self) -> int:
        """Staged inputs before the first output's own: the padding, rounded up to whole vectors."""
        step = self.lanes * self.problem.cols.stride
        return ceil_div(self.problem.cols.pad, step) * step

    @cached_property
    def pitch(self) -> int:
        """The length of one phase of a staged row."""
        cols = self.problem.cols
        shift = (cols.span - 1 - cols.pad + self.lead) // cols.stride
        return ceil_div(self.segment * self.columns + shift, self.lanes) * self.lanes

    @cached_property
    def staged_rows(self) -> int:
        rows = self.problem.rows
        return min(rows.reach(self.strip * self.rows), rows.size or rows.reach(self.strip * self.rows))

    @cached_property
    def plane_size(self) -> int:
        return self.staged_rows * self.problem.cols.stride * self.pitch

    @property
    def bytes(self) -> int:
        return self.planes * self.plane_size * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    @cached_property
    def is_unrolled(self) -> bool:
        return self.rows * self.vectors * self.problem.taps <= _UNROLLED_PRODUCTS

    @cached_property
    def taps_at_once(self) -> int:
        return max(1, self.target.registers - self.rows * self.vectors - 1)

    @cached_property
    def walk(self) -> Walk:
        taps = self.problem.taps if self.is_unrolled else self.problem.rows.taps
        return Walk(self.problem.rows, self.rows, taps * self.vectors)

    def flaw(self) -> str | None:
        if self.lanes not in (2, 4, 8, 16) or self.rows * self.vectors > 32:
            return "lanes must be 2, 4, 8 or 16, and rows × vectors at most 32"
        if self.bytes > SCRATCH_BYTES:
            return f"the staged strips take {self.bytes} bytes, and must fit in {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        problem, rows, cols = self.problem, self.problem.rows, self.problem.cols
        products = self.rows * self.vectors * rows.taps
        inputs = self.vectors * sum(
            min(self.rows * len(part), (self.rows - 1) * rows.stride + (len(part) - 1) * rows.dilation + 1)
            for part in chunks(rows.taps, self.taps_at_once)
        )
        # Unaligned vectors cross cache lines, and then take two loads.
        loads = inputs * (1 + self.target.vector_bytes / CACHE_LINE) + rows.taps
        column_cycles = max((max(products, loads) + 0.25 * loads) / 2, rows.taps * SUMS_IN_FLIGHT / 2)
        across = ceil_div(cols.nominal_outputs, self.columns)
        reaching = min(cols.taps, ceil_div(cols.nominal_size + self.columns * cols.stride, cols.dilation))
        tile_cycles = reaching * (column_cycles + (0 if self.is_unrolled else 1)) + 6
        compute = problem.multiplier * self.walk.tiles * across * tile_cycles
        strips = ceil_div(self.walk.tiles, self.strip) * ceil_div(across, self.segment)
        staging = strips * (1.5 * self.plane_size / self.lanes + 60 / self.planes)
        crowding = 1 + 0.1 * max(0, self.bytes / _STRIP_BYTES - 1) ** 0.5
        return float(problem.channels * (compute + staging) * crowding * (0.99 if self.prefetch else 1))

    def work(self, sizes: Sizes) -> int:
        strips = ceil_div(sizes.out_height, self.strip * self.rows)
        segments = ceil_div(sizes.out_width, self.segment * self.columns)
        return sizes.batch * ceil_div(self.problem.channels, self.planes) * strips * segments

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: CpuRows) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = Frame(recipe, "int64")
        self.row_size = recipe.problem.cols.stride * recipe.pitch

    def write(self) -> Kernel:
        k, recipe, problem, rows = self.k, self.recipe, self.problem, self.problem.rows
        staged = k.allocate("staged", k.accumulator, recipe.planes * recipe.plane_size, "scratch")
        if recipe.has_whole_rows:
            with k.loop("cleared", 0, recipe.planes * recipe.plane_size, recipe.lanes) as cleared:
                k.store(staged, cleared, Const(0.0, Type(k.accumulator, recipe.lanes)))
        self.is_streaming = exceeds_caches(k)
        tiles = k.let("tiles", ceil_div(k.out_height, recipe.rows))
        in_plane, out_plane = k.height * k.width, k.out_height * k.out_width
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            segment, strip, group, image = k.unflatten(
                item,
                segment=ceil_div(k.out_width, recipe.segment * recipe.columns),
                strip=ceil_div(tiles, recipe.strip),
                group=ceil_div(problem.channels, recipe.planes),
            )
            self.left = k.let("left", segment * recipe.segment * recipe.columns)
            first = k.let("first_tile", strip * recipe.strip)
            stop = k.let("stop_tile", minimum(first + recipe.strip, tiles))
            source = first * recipe.rows * rows.stride - rows.pad
            self.top = k.let("top", maximum(source, 0))
            bottom = k.let("bottom", minimum(source + rows.reach(recipe.strip * recipe.rows), k.height))
            channel = k.let("channel", group * recipe.planes)
            planes = 1 if recipe.planes == 1 else k.let("planes", minimum(problem.channels - channel, recipe.planes))
            x = k.offset("x_planes", k.x, image * k.x_image + channel * in_plane)

            with k.loop("plane", 0, planes) as plane, k.loop("iy", self.top, bottom) as iy:
                self.stage_row(
                    k.offset("x_row", x, plane * in_plane + iy * k.width),
                    k.offset("staged_row", staged, plane * recipe.plane_size + (iy - self.top) * self.row_size),
                )
            with k.loop("plane", 0, planes) as plane, k.loop("copy", 0, problem.multiplier) as copy:
                out_channel = k.let("out_channel", (channel + plane) * problem.multiplier + copy)
                self.x = k.offset("x_plane", x, plane * in_plane)
                self.staged = k.offset("staged_plane", staged, plane * recipe.plane_size)
                self.w = k.offset("w_channel", k.w, k.weight_index(out_channel, 0))
                self.y = k.offset("y_plane", k.y, image * k.y_image + out_channel * out_plane)
                self.start = k.let("start", broadcast(k.initial(out_channel), recipe.lanes))
                recipe.walk.emit(k, k.height, k.out_height, first, stop, self.tile_row)
        return k.kernel

    def stage_row(self, source: Pointer, staged: Pointer) -> None:
        k, recipe, stride = self.k, self.recipe, self.problem.cols.stride
        step, slots = recipe.lanes * stride, recipe.pitch // recipe.lanes

        def put(slot: Int, loaded: Expr) -> None:
            widened = k.widen("widened", k.let("loaded", resize(loaded, step)))
            for phase in range(stride):
                k.store(
                    staged, phase * recipe.pitch + slot * recipe.lanes, shuffle(widened, range(phase, step, stride))
                )

        if recipe.has_whole_rows and isinstance(k.width, int):
            skipped = recipe.lead // step
            whole, left_over = divmod(min(k.width, (slots - skipped) * step), step)
            if whole <= 16:
                for slot in range(whole):
                    put(skipped + slot, k.load("loaded", source, slot * step, step))
            else:
                with k.loop("slot", 0, whole) as each:
                    put(skipped + each, k.load("loaded", source, each * step, step))
            if left_over > 0 and whole >= 0:
                put(skipped + whole, k.load("loaded", source, whole * step, left_over))
            return

        origin = k.let("origin", self.left * stride - recipe.lead)
        # The last segment's tiles stop at the end of the row, so the slots beyond them are never read.
        idle = maximum(recipe.segment - ceil_div(k.out_width - self.left, recipe.columns), 0) * recipe.vectors
        used = k.let("used", slots - idle)
        first = k.let("first_inside", minimum(maximum(-origin, 0) // step, used))
        stop = k.let("stop_inside", maximum(minimum(maximum(k.width - origin, 0) // step, used), first))
        with k.loop("slot", 0, first) as each:
            put(each, Const(0.0, Type(k.accumulator, step)))
        with k.loop("slot", first, stop) as each:
            put(each, k.load("loaded", source, origin + each * step, step))
        with k.loop("slot", stop, used) as each:
            ix = k.let("ix", origin + each * step)
            put(each, k.load("loaded", source, ix, step, _first_lanes(k.width - ix, step)))

    def tile_row(self, oy: Int, is_interior: bool) -> None:
        k, recipe, width = self.k, self.recipe, self.k.out_width
        if recipe.has_whole_rows and isinstance(width, int):
            with k.loop("column", 0, width, recipe.columns) as column:
                # The last tile overlaps the one before, rather than being narrower.
                self.tile(oy, is_interior, k.let("ox", minimum(column, max(0, width - recipe.columns))))
        else:
            stop = minimum(width - self.left, recipe.segment * recipe.columns)
            with k.loop("ox", 0, stop, recipe.columns) as column:
                self.tile(oy, is_interior, column)

    def tile(self, oy: Int, is_interior: bool, ox: Int) -> None:
        """The outputs from row `oy` of the plane and column `ox` of the strip."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        count = recipe.rows
        if isinstance(oy, int) and isinstance(k.out_height, int):
            count = min(count, k.out_height - oy)
        sums = {
            (row, vector): k.variable(f"acc_y{row}_x{vector}", self.start)
            for row in range(count)
            for vector in range(recipe.vectors)
        }
        iy = k.let("iy", oy * rows.stride - rows.pad)
        edge = None if is_interior else iy
        x = k.offset("x_tile", self.staged, (iy - self.top) * self.row_size + ox)
        if recipe.prefetch:
            self.prefetch(oy, count, ox)

        def place(kx: Int) -> Int:
            column = kx * cols.dilation + (recipe.lead - cols.pad)
            return column % cols.stride * recipe.pitch + column // cols.stride

        if recipe.is_unrolled:
            # Filter columns that lie whole vectors apart read the same inputs.
            alike = defaultdict(list)
            for column in range(cols.taps):
                shift = place(column)
                assert isinstance(shift, int)
                alike[shift // recipe.pitch, shift % recipe.lanes if recipe.vectors > 1 else shift].append(
                    (column, shift)
                )
            for columns in alike.values():
                self.filter_columns(sums, x, self.w, columns, edge)
        else:
            with k.loop("kx", *taps_inside(k, "kx", cols, k.width, self.left + ox, recipe.columns)) as kx:
                w = k.offset("w_column", self.w, k.weight_step(0, kx))
                self.filter_columns(sums, k.offset("x_column", x, place(kx)), w, [(0, 0)], edge)
        self.store(sums, oy, is_interior, ox)

    def prefetch(self, oy: Int, count: int, ox: Int) -> None:
        """Fetch this tile's counterpart in the next item."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        line = CACHE_LINE // self.problem.itemsize

        def fetch(plane: Pointer, height: Int, width: Int, down: int, across: int, planes: int) -> None:
            if recipe.strip * recipe.rows < rows.nominal_outputs:
                ahead = recipe.strip * recipe.rows * down * width
            else:
                ahead = planes * height * minimum(width, recipe.segment * recipe.columns * across)
            pointer = k.offset("ahead", plane, oy * down * width + (self.left + ox) * across + ahead)
            rows_in_line = max(1, line // width) if isinstance(width, int) else 1
            for row in range(0, count * min(down, 2), rows_in_line):
                for column in range(0, recipe.columns * across, line):
                    k.prefetch(pointer, row * width + column)

        fetch(self.x, k.height, k.width, rows.stride, cols.stride, recipe.planes)
        with k.when(self.is_streaming):
            fetch(self.y, k.out_height, k.out_width, 1, 1, recipe.planes * self.problem.multiplier)

    def filter_columns(
        self,
        sums: dict[tuple[int, int], Name],
        x: Pointer,
        w: Pointer,
        columns: Sequence[tuple[int, int]],
        iy: Int | None,
    ) -> None:
        """Add the (filter column, staged shift) pairs. `iy` is `x`'s row, if that may be near an edge."""
        k, lanes, rows = self.k, self.recipe.lanes, self.problem.rows
        taps = [(ky, kx, shift) for kx, shift in columns for ky in range(rows.taps)]

        def is_inside(row: int) -> Bool:
            return iy is None or within(iy + row, k.height)

        def weight(tap: tuple[int, int]) -> Expr:
            name = f"w_y{tap[0]}_x{tap[1]}"
            loaded = k.load(name, w, k.weight_step(0, tap[0] * self.problem.cols.taps + tap[1]))
            return k.widen(name, k.let(name, broadcast(loaded, lanes)))

        def value(place: tuple[int, int]) -> Expr:
            row, shift = place
            # Rows that only feed outputs beyond the plane are staged too, if they are in the image.
            return k.load(f"in_y{row}_x{shift}", x, row * self.row_size + shift, lanes, is_inside(row))

        for part in chunks(len(taps), self.recipe.taps_at_once):
            products = [
                (total, (ky, kx), (source, vector * lanes + shift))
                for (row, vector), total in sums.items()
                for ky, kx, shift in taps[part.start : part.stop]
                for source in [row * rows.stride + ky * rows.dilation]
                if is_inside(source) is not False
            ]
            accumulate(k, products, weight, value)

    def store(self, sums: dict[tuple[int, int], Name], oy: Int, is_interior: bool, ox: Int) -> None:
        k, recipe, lanes, width = self.k, self.recipe, self.recipe.lanes, self.k.out_width
        y = k.offset("y_tile", self.y, oy * width + self.left + ox)
        results = {place: k.let("result", k.finish(total)) for place, total in sums.items()}

        def write(room: Int) -> None:
            for (row, vector), result in results.items():
                with k.when(is_interior or oy + row < k.out_height):
                    index, left = row * width + vector * lanes, room - vector * lanes
                    if isinstance(left, Expr):
                        k.store(y, index, result, _first_lanes(left, lanes))
                    elif left > 0:
                        k.store(y, index, resize(result, min(left, lanes)))

        if recipe.has_whole_rows:
            write(width)
            return
        room = k.let("room", width - self.left - ox)
        with k.when(room >= recipe.columns):
            write(recipe.columns)
        with k.otherwise():
            write(room)


def _first_lanes(count: Int, lanes: int) -> Expr:
    """A mask of the first `count` lanes, compared in 32 bits to fit one register."""
    limit = maximum(minimum(count, lanes), 0)
    return iota(lanes) < (cast(limit, "int32") if isinstance(limit, Expr) else limit)
