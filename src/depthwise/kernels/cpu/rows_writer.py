"""Writes the kernel of the `rows` schedule."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

from depthwise.ir import (
    WORK_BEGIN,
    WORK_END,
    Bool,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    all_of,
    as_expr,
    broadcast,
    ceil_div,
    maximum,
    minimum,
    mix,
    resize,
    select,
    shuffle,
    within,
)
from depthwise.kernels.common.accessors import Accessor, Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.windows import origin, taps_inside
from depthwise.kernels.cpu.rows_staging import Staging
from depthwise.kernels.cpu.slices import SliceRing
from depthwise.kernels.cpu.tiles import CACHE_LINE, accumulate, chunks, exceeds_caches, first_lanes

if TYPE_CHECKING:
    from depthwise.kernels.cpu.rows import CpuRows

# A tile's sums, by row, vector and phase of a transposed stride.
_Sums: TypeAlias = dict[tuple[int, int, int], Name]


class Writer:
    def __init__(self, recipe: "CpuRows") -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = ConvolutionBuilder(recipe, "int64")
        self.steps = self.k.let("steps", ceil_div(self.k.out_width, recipe.problem.cols.spread))

    def write(self) -> Kernel:
        k, recipe, problem = self.k, self.recipe, self.problem
        fan_in, sources = problem.fan_in, problem.channels // problem.fan_in
        staging, self.ring = Staging(k, recipe, self.steps), SliceRing(k)
        self.is_streaming = exceeds_caches(k)
        tiles = k.let("tiles", ceil_div(k.out_height, recipe.rows))
        in_plane, out_plane = k.input.pixels, k.output.pixels
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            self.oz, segment, strip, group, image = k.unflatten(
                item,
                oz=k.out_depth,
                segment=ceil_div(self.steps, recipe.segment * recipe.columns),
                strip=ceil_div(tiles, recipe.strip),
                group=ceil_div(sources, recipe.planes),
            )
            self.left = k.let("left", segment * recipe.segment * recipe.columns)
            first = k.let("first_tile", strip * recipe.strip)
            stop = k.let("stop_tile", minimum(first + recipe.strip, tiles))
            channel = k.let("channel", group * recipe.planes)
            planes = 1 if recipe.planes == 1 else k.let("planes", minimum(sources - channel, recipe.planes))
            x = k.offset("x_planes", k.x, image * k.x_image + channel * fan_in * in_plane)

            self.image, self.top = image, staging.locate(image, channel * fan_in, self.left, first)
            with self.ring.each_missing(item, self.oz) as (iz, slot):
                staging.stage(x, planes * fan_in, first, stop, iz, slot)
            with k.loop("plane", 0, planes) as plane, k.loop("copy", 0, problem.multiplier) as copy:
                out_channel = k.let("out_channel", (channel + plane) * problem.multiplier + copy)
                self.x = k.offset("x_plane", x, plane * fan_in * in_plane)
                self.staged = k.offset("staged_plane", staging.staged, plane * fan_in * recipe.plane_size)
                self.w = k.offset("w_channel", k.w, k.weight_index(out_channel * fan_in, 0))
                self.y = k.offset("y_plane", k.y, image * k.y_image + out_channel * out_plane)
                self.y = k.advanced("y_slice", self.y, k.output.row_at(self.oz, 0) * k.out_width)
                self.start = k.let("start", broadcast(k.output.initial(out_channel), recipe.lanes))
                self.channel = k.output.for_channels(out_channel)
                if recipe.skips_rows:
                    recipe.walk.emit(k, k.height, k.out_height, first, stop, self.tile_row)
                else:
                    self.padded_tiles(first, stop)
        return k.kernel

    def padded_tiles(self, first: Int, stop: Int) -> None:
        """Compute the whole tiles, and then the rows that are left over in shorter ones."""
        k, recipe = self.k, self.recipe
        whole = k.let("whole_tiles", minimum(stop, k.out_height // recipe.rows))
        with k.loop("tile", first, whole) as tile:
            self.tile_row(k.let("tile_start", tile * recipe.rows), True)
        oy = k.let("last_tile_start", whole * recipe.rows)
        left = k.let("rows_left", minimum(k.out_height, stop * recipe.rows) - oy)
        for fewest, count in pairwise((0, *recipe.short_tiles)):
            with k.when(within(left - fewest - 1, count - fewest)):
                self.tile_row(oy, False, count)

    def tile_row(self, oy: Int, is_interior: bool, count: int | None = None) -> None:
        k, recipe, width = self.k, self.recipe, self.steps
        count = count or recipe.rows
        if isinstance(oy, int) and isinstance(k.out_height, int):
            count = min(count, k.out_height - oy)
        iy = k.let("iy", origin(self.problem.rows, oy))
        self.x_tiles = k.offset("x_tiles", self.staged, (iy - self.top) * self.recipe.row_size)
        self.y_tiles = k.offset("y_tiles", self.y, oy * k.out_width + self.left * self.problem.cols.spread)
        if recipe.has_whole_rows and isinstance(width, int):
            with k.loop("column", 0, width, recipe.columns) as column:
                # The last tile overlaps the one before, rather than being narrower.
                self.tile(oy, count, is_interior, k.let("ox", minimum(column, max(0, width - recipe.columns))))
        else:
            stop = k.let("stop", minimum(width - self.left, recipe.segment * recipe.columns))
            last = k.let("last", maximum(stop - recipe.columns, 0))
            if recipe.prefetch and self.problem.rows.size is None:
                self.prefetch_run(oy, count, stop)
            with k.loop("ox", 0, stop, recipe.columns) as column:
                if self.problem.rows.size is None:  # likewise, where the strip has room
                    column = k.let("ox", minimum(column, last))
                self.tile(oy, count, is_interior, column)

    def tile(self, oy: Int, count: int, is_interior: bool, ox: Int) -> None:
        """Compute the tile that begins at row `oy` of the plane and column `ox` of the strip."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        sums = {
            (row, vector, phase): k.variable(f"acc_y{row}_x{vector * cols.spread + phase}", self.start)
            for row in range(count)
            for vector in range(recipe.vectors)
            for phase in range(cols.spread)
        }
        edge = k.let("iy", origin(rows, oy)) if recipe.skips_rows and not is_interior else None
        x = k.offset("x_tile", self.x_tiles, ox)
        if recipe.prefetch and rows.size is not None:
            self.prefetch(oy, count, ox)

        with self.ring.each_slice(self.oz) as (kz, _, slot), k.loop("summed", 0, self.problem.fan_in) as summed:
            x = k.offset("x_summed", x, (slot * (recipe.planes * self.problem.fan_in) + summed) * recipe.plane_size)
            self.add_taps(sums, x, k.offset("w_summed", self.w, k.weight_step(summed, k.tap(kz, 0, 0))), ox, edge)
        self.store(sums, oy, is_interior, ox)

    def add_taps(self, sums: _Sums, x: Pointer, w: Pointer, ox: Int, edge: Int | None) -> None:
        k, recipe, cols = self.k, self.recipe, self.problem.cols
        if not recipe.is_unrolled:
            with k.loop("kx", *taps_inside(k, "kx", cols, k.width, self.left + ox, recipe.columns)) as kx:
                column = k.offset("x_column", x, recipe.staged_index(kx * cols.dilation))
                self.filter_columns(sums, column, k.offset("w_column", w, k.weight_step(0, kx)), [(0, 0, 0)], edge)
            return
        for columns in recipe.column_groups:
            self.filter_columns(sums, x, w, columns, edge)

    def next_slice(self, image: Accessor) -> Int:
        """Count the rows from where `self.x` or `self.y` points to the slice that the next item newly needs."""
        depth = self.problem.depth
        newest = origin(depth, self.oz + 1) + (depth.span - 1) // depth.spread
        return image.row_at(newest if image is self.k.input else 1, 0)

    def prefetch(self, oy: Int, count: int, ox: Int) -> None:
        """Fetch this tile's counterpart in the next item."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        line = CACHE_LINE // self.problem.itemsize

        def fetch(plane: Pointer, image: Accessor, down: tuple[int, int], across: int, planes: int) -> None:
            """Prefetch one tensor. It has `down[0]` rows for every `down[1]` rows of outputs."""
            if self.problem.is_volume:
                ahead = self.next_slice(image) * image.width
            elif recipe.strip * recipe.rows < rows.nominal_outputs:
                ahead = recipe.strip * recipe.rows * down[0] // down[1] * image.width
            else:
                ahead = planes * image.height * minimum(image.width, recipe.segment * recipe.columns * across)
            corner = oy * down[0] // down[1] * image.width + (self.left + ox) * across
            pointer = k.offset("ahead", plane, corner + ahead)
            rows_in_line = max(1, line // image.width) if isinstance(image.width, int) else 1
            for row in range(0, count * min(down[0], 2) // down[1], rows_in_line):
                for column in range(0, recipe.columns * across, line):
                    k.prefetch(pointer, row * image.width + column)

        fetch(self.x, k.input, (rows.stride, rows.spread), cols.stride, recipe.planes * self.problem.fan_in)
        with k.when(self.is_streaming):
            fetch(self.y, k.output, (1, 1), cols.spread, recipe.planes * self.problem.multiplier)

    def prefetch_run(self, oy: Int, count: int, columns: Int) -> None:
        """Prefetch for a whole row of tiles in one run.

        With run-time sizes, an address for each row would cost too much.
        """
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols

        def fetch(plane: Pointer, image: Accessor, down: tuple[int, int], across: int, planes: int) -> None:
            strip, tall = recipe.strip * recipe.rows * down[0] // down[1], ceil_div(count * down[0], down[1])
            ahead: Int = select(image.height > strip, strip, as_expr(planes * image.height))
            if self.problem.is_volume:
                ahead = self.next_slice(image)
            start = k.offset(
                "ahead", plane, (oy * down[0] // down[1] + ahead) * image.width + self.left * across * tall
            )
            with k.loop("line", 0, columns * across * tall, CACHE_LINE // self.problem.itemsize) as line:
                k.prefetch(start, line)

        with k.when(self.is_streaming):  # from the caches, even one run costs up to a fifth
            if rows.stride <= rows.taps:
                fetch(self.x, k.input, (rows.stride, rows.spread), cols.stride, recipe.planes * self.problem.fan_in)
            fetch(self.y, k.output, (1, 1), cols.spread, recipe.planes * self.problem.multiplier)

    def filter_columns(
        self,
        sums: _Sums,
        x: Pointer,
        w: Pointer,
        columns: Sequence[tuple[int, int, int]],
        iy: Int | None,
    ) -> None:
        """Add the (filter column, phase, staged shift) triples. `iy` is `x`'s row, if that may be near an edge."""
        k, lanes, rows = self.k, self.recipe.lanes, self.problem.rows
        taps = [(ky, kx, phase, shift) for kx, phase, shift in columns for ky in range(rows.taps)]

        @cache
        def is_inside(row: int) -> Bool:
            return iy is None or within(iy + row, k.height)

        def weight(tap: tuple[int, int]) -> Expr:
            name = f"w_y{tap[0]}_x{tap[1]}"
            loaded = k.load(name, w, k.weight_step(0, tap[0] * self.problem.cols.taps + tap[1]))
            return k.widen(name, k.let(name, broadcast(loaded, lanes)))

        def value(place: tuple[int, int]) -> Expr:
            row, shift = place
            return k.load(f"in_y{row}_x{shift}", x, row * self.recipe.row_size + shift, lanes)

        for part in chunks(len(taps), self.recipe.taps_at_once):
            products = [
                (total, (ky, kx), (source, vector * lanes + shift))
                for (row, vector, own), total in sums.items()
                for ky, kx, phase, shift in taps[part.start : part.stop]
                for source in [rows.place(row, ky)]
                if phase == own and source is not None
            ]
            # Rows that only feed outputs beyond the plane are staged too, if they are in the image.
            accumulate(k, products, weight, value, lambda place: is_inside(place[0]))

    def store(self, sums: _Sums, oy: Int, is_interior: bool, ox: Int) -> None:
        k, recipe, lanes, width = self.k, self.recipe, self.recipe.lanes, self.k.out_width
        spread = self.problem.cols.spread
        first = k.let("first_output", (self.left + ox) * spread)
        y = k.offset("y_tile", self.y_tiles, ox * spread)
        # Whole rows of a known width have tiles that overlap rather than overhang, unless a row is narrower than one.
        is_known = recipe.has_whole_rows and isinstance(width, int)
        is_whole = is_known and width % spread == 0 and width >= recipe.columns * spread

        def finish(total: Expr, row: int, vector: int) -> Expr:
            at = Coord(self.image, self.channel, k.output.row_at(self.oz, oy + row), first + vector * lanes, lanes)
            has_row = is_interior or oy + row < k.out_height
            exists = all_of(has_row, is_whole or first_lanes(width - at.column, lanes))
            return k.let("result", k.output.finish(total, at, exists))

        results = {
            (row, vector * spread + part): finish(_interleaved(k, phases, part), row, vector * spread + part)
            for row, vector, part in sums
            for phases in [[sums[row, vector, phase] for phase in range(spread)]]
        }

        def write(room: Int, vectors: range = range(recipe.vectors * spread)) -> None:
            for (row, vector), result in results.items():
                with k.when(vector in vectors and (is_interior or oy + row < k.out_height)):
                    index, left = row * width + vector * lanes, room - vector * lanes
                    if isinstance(left, Expr):
                        k.store(y, index, result, first_lanes(left, lanes))
                    elif left > 0:
                        k.store(y, index, resize(result, min(left, lanes)))

        if is_whole or (is_known and width < recipe.columns * spread):
            write(width)
            return
        room = k.let("room", as_expr(width - first))
        with k.when(room >= recipe.columns * spread):
            write(recipe.columns * spread)
        with k.otherwise():
            if recipe.target.masked_stores:
                write(room)
                return
            for vector in range(recipe.vectors * spread):
                left = k.let("left_over", room - vector * lanes)
                with k.when(vector + 1 < recipe.vectors * spread and left >= lanes):
                    write((vector + 1) * lanes, range(vector, vector + 1))
                with k.when(within(left, lanes)):
                    rows = {row: result for (row, own), result in results.items() if own == vector}
                    self.store_part(k.offset("y_part", y, vector * lanes), rows, left, None if is_interior else oy)

    def store_part(self, y: Pointer, rows: dict[int, Expr], count: Expr, oy: Int | None) -> None:
        """Store the first `count` lanes of each row's vector in powers of two, where a masked store is slow."""
        k, lanes = self.k, self.recipe.lanes
        rest = {row: k.variable("rest", result) for row, result in rows.items()}
        for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
            with k.when(count % (2 * size) >= size):
                done = k.let("done", count - count % (2 * size))
                for row, values in rest.items():
                    k.store(y, row * k.out_width + done, resize(values, size), oy is None or oy + row < k.out_height)
                    k.assign(values, shuffle(values, [(lane + size) % lanes for lane in range(lanes)]))


def _interleaved(k: ConvolutionBuilder, phases: Sequence[Expr], part: int) -> Expr:
    """Return one vector of the outputs in order. Output i is in lane i

    len(phases) of phase i % len(phases).
    """
    result, lanes = phases[0], phases[0].type.lanes
    places = [divmod(part * lanes + lane, len(phases)) for lane in range(lanes)]
    for phase, vector in enumerate(phases[1:], 1):
        pattern = [lanes + at if own == phase else at if phase == 1 else lane for lane, (at, own) in enumerate(places)]
        result = k.let("interleaved", mix(result, vector, pattern))
    return result
