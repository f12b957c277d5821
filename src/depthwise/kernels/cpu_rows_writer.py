"""Writes the kernel of `cpu_rows`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, TypeAlias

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
    as_expr,
    broadcast,
    cast,
    ceil_div,
    iota,
    maximum,
    minimum,
    mix,
    resize,
    shuffle,
    within,
)
from depthwise.kernels.cpu_tiles import (
    CACHE_LINE,
    accumulate,
    chunks,
    exceeds_caches,
)
from depthwise.kernels.frame import Frame, Image
from depthwise.kernels.windows import origin, taps_inside

if TYPE_CHECKING:
    from depthwise.kernels.cpu_rows import CpuRows

# A tile's sums, by row, vector and phase of a transposed stride.
_Sums: TypeAlias = dict[tuple[int, int, int], Name]


class Writer:
    def __init__(self, recipe: "CpuRows") -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = Frame(recipe, "int64")
        self.row_size = recipe.problem.cols.stride * recipe.pitch
        self.steps = self.k.let("steps", ceil_div(self.k.out_width, recipe.problem.cols.spread))

    def write(self) -> Kernel:
        k, recipe, problem, rows = self.k, self.recipe, self.problem, self.problem.rows
        fan_in, sources = problem.fan_in, problem.channels // problem.fan_in
        staged = k.allocate("staged", k.accumulator, recipe.planes * fan_in * recipe.plane_size, "scratch")
        if recipe.has_whole_rows:
            with k.loop("cleared", 0, recipe.planes * fan_in * recipe.plane_size, recipe.lanes) as cleared:
                k.store(staged, cleared, Const(0.0, Type(k.accumulator, recipe.lanes)))
        self.is_streaming = exceeds_caches(k)
        tiles = k.let("tiles", ceil_div(k.out_height, recipe.rows))
        in_plane, out_plane = k.height * k.width, k.out_height * k.out_width
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            segment, strip, group, image = k.unflatten(
                item,
                segment=ceil_div(self.steps, recipe.segment * recipe.columns),
                strip=ceil_div(tiles, recipe.strip),
                group=ceil_div(sources, recipe.planes),
            )
            self.left = k.let("left", segment * recipe.segment * recipe.columns)
            first = k.let("first_tile", strip * recipe.strip)
            stop = k.let("stop_tile", minimum(first + recipe.strip, tiles))
            source = origin(rows, first * recipe.rows)
            self.top = k.let("top", source if rows.size is None else maximum(source, 0))
            bottom = k.let("bottom", minimum(source + rows.reach(recipe.strip * recipe.rows), k.height))
            channel = k.let("channel", group * recipe.planes)
            planes = 1 if recipe.planes == 1 else k.let("planes", minimum(sources - channel, recipe.planes))
            x = k.offset("x_planes", k.x, image * k.x_image + channel * fan_in * in_plane)

            if rows.size is None:
                height = rows.reach(recipe.rows) + (stop - first - 1) * (recipe.rows * rows.stride // rows.spread)
                self.stage_padded(x, staged, planes * fan_in, k.let("staged_height", height))
            else:
                with k.loop("plane", 0, planes * fan_in) as plane, k.loop("iy", self.top, bottom) as iy:
                    self.stage_row(
                        k.offset("x_row", x, plane * in_plane + iy * k.width),
                        k.offset("staged_row", staged, plane * recipe.plane_size + (iy - self.top) * self.row_size),
                    )
            with k.loop("plane", 0, planes) as plane, k.loop("copy", 0, problem.multiplier) as copy:
                out_channel = k.let("out_channel", (channel + plane) * problem.multiplier + copy)
                self.x = k.offset("x_plane", x, plane * fan_in * in_plane)
                self.staged = k.offset("staged_plane", staged, plane * fan_in * recipe.plane_size)
                self.w = k.offset("w_channel", k.w, k.weight_index(out_channel * fan_in, 0))
                self.y = k.offset("y_plane", k.y, image * k.y_image + out_channel * out_plane)
                self.start = k.let("start", broadcast(k.initial(out_channel), recipe.lanes))
                self.ending = k.ending(out_channel)
                if rows.size is None:
                    with k.loop("tile", first, stop) as tile:
                        self.tile_row(k.let("tile_start", tile * recipe.rows), False)
                else:
                    recipe.walk.emit(k, k.height, k.out_height, first, stop, self.tile_row)
        return k.kernel

    def put(self, staged: Pointer, slot: Int, loaded: Expr, guard: Bool = True) -> None:
        """Stage a vector's worth of each phase."""
        k, recipe, stride = self.k, self.recipe, self.problem.cols.stride
        step, widened = recipe.lanes * stride, loaded
        if not isinstance(loaded, Const):
            is_real = guard if loaded.type.lanes == step else iota(step) < loaded.type.lanes
            widened = k.widen_input("widened", k.let("loaded", resize(loaded, step)), is_real)
        for phase in range(stride):
            k.store(staged, phase * recipe.pitch + slot * recipe.lanes, shuffle(widened, range(phase, step, stride)))

    def slots_of_row(self) -> tuple[Int, Int, Int, Int]:
        """A staged row's first column, the bounds of its slots that are wholly inside, and how many it uses."""
        k, recipe, stride = self.k, self.recipe, self.problem.cols.stride
        step, slots = recipe.lanes * stride, recipe.pitch // recipe.lanes
        start = k.let("start_column", self.left * stride - recipe.lead)
        # The last segment's tiles stop at the end of the row, so the slots beyond them are never read.
        idle = maximum(recipe.segment - ceil_div(self.steps - self.left, recipe.columns), 0) * recipe.vectors
        used = k.let("used", slots - idle)
        first = k.let("first_inside", minimum(maximum(-start, 0) // step, used))
        stop = k.let("stop_inside", maximum(minimum(maximum(k.width - start, 0) // step, used), first))
        return start, first, stop, used

    def stage_padded(self, x: Pointer, staged: Pointer, planes: Int, height: Int) -> None:
        """With run-time rows, those in the padding are staged too, so that no tile needs a guard."""
        k, recipe = self.k, self.recipe
        step = recipe.lanes * self.problem.cols.stride
        start, first, stop, used = self.slots_of_row()
        low = k.let("first_row", minimum(maximum(0 - self.top, 0), height))
        high = k.let("stop_row", maximum(minimum(k.height - self.top, height), low))
        zeros = Const(0.0, Type(k.accumulator, step))
        with k.loop("plane", 0, planes) as plane:
            source = k.offset("x_corner", x, (plane * k.height + self.top) * k.width + start)
            corner = k.offset("staged_corner", staged, plane * recipe.plane_size)

            def to(row: Int) -> Pointer:
                return k.offset("staged_row", corner, row * self.row_size)

            for begin, end in ((0, low), (high, height)):
                with k.loop("row", begin, end) as row, k.loop("slot", 0, used) as slot:
                    self.put(to(row), slot, zeros)
            with k.loop("slot", 0, first) as slot, k.loop("row", low, high) as row:
                self.put(to(row), slot, zeros)
            with k.loop("row", low, high) as row:
                x_row, staged_row = k.offset("x_row", source, row * k.width), to(row)
                with k.loop("slot", first, stop) as slot:
                    self.put(staged_row, slot, k.load("loaded", x_row, slot * step, step))
            with k.loop("slot", stop, used) as slot:
                room = k.let("room", as_expr(k.width - start - slot * step))
                guard = k.let("is_inside", _first_lanes(room, step))
                with k.when(room > 0), k.loop("row", low, high) as row:
                    self.put(to(row), slot, k.load("loaded", source, row * k.width + slot * step, step, guard), guard)
                with k.when(room <= 0), k.loop("row", low, high) as row:
                    self.put(to(row), slot, zeros)

    def stage_row(self, source: Pointer, staged: Pointer) -> None:
        k, recipe, put = self.k, self.recipe, partial(self.put, staged)
        step, slots = recipe.lanes * self.problem.cols.stride, recipe.pitch // recipe.lanes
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

        start, first, stop, used = self.slots_of_row()
        with k.loop("slot", 0, first) as each:
            put(each, Const(0.0, Type(k.accumulator, step)))
        with k.loop("slot", first, stop) as each:
            put(each, k.load("loaded", source, start + each * step, step))
        with k.loop("slot", stop, used) as each:
            ix = k.let("ix", start + each * step)
            guard = k.let("is_inside", _first_lanes(k.width - ix, step))
            put(each, k.load("loaded", source, ix, step, guard), guard)

    def tile_row(self, oy: Int, is_interior: bool) -> None:
        k, recipe, width = self.k, self.recipe, self.steps
        if recipe.has_whole_rows and isinstance(width, int):
            with k.loop("column", 0, width, recipe.columns) as column:
                # The last tile overlaps the one before, rather than being narrower.
                self.tile(oy, is_interior, k.let("ox", minimum(column, max(0, width - recipe.columns))))
        else:
            stop = minimum(width - self.left, recipe.segment * recipe.columns)
            with k.loop("ox", 0, stop, recipe.columns) as column:
                if self.problem.rows.size is None:  # likewise, where the strip has room
                    column = k.let("ox", minimum(column, maximum(stop - recipe.columns, 0)))
                self.tile(oy, is_interior, column)

    def tile(self, oy: Int, is_interior: bool, ox: Int) -> None:
        """The outputs from row `oy` of the plane and column `ox` of the strip."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        count = recipe.rows
        if isinstance(oy, int) and isinstance(k.out_height, int):
            count = min(count, k.out_height - oy)
        sums = {
            (row, vector, phase): k.variable(f"acc_y{row}_x{vector * cols.spread + phase}", self.start)
            for row in range(count)
            for vector in range(recipe.vectors)
            for phase in range(cols.spread)
        }
        iy = k.let("iy", origin(rows, oy))
        edge = None if is_interior or rows.size is None else iy
        x = k.offset("x_tile", self.staged, (iy - self.top) * self.row_size + ox)
        if recipe.prefetch:
            self.prefetch(oy, count, ox)

        with k.loop("summed", 0, self.problem.fan_in) as summed:
            x = k.offset("x_summed", x, summed * recipe.plane_size)
            self.add_taps(sums, x, k.offset("w_summed", self.w, k.weight_step(summed, 0)), ox, edge)
        self.store(sums, oy, is_interior, ox)

    def add_taps(self, sums: _Sums, x: Pointer, w: Pointer, ox: Int, edge: Int | None) -> None:
        k, recipe, cols = self.k, self.recipe, self.problem.cols

        def staged(place: Int) -> Int:
            column = place + (recipe.lead - cols.lead)
            return column % cols.stride * recipe.pitch + column // cols.stride

        if not recipe.is_unrolled:
            with k.loop("kx", *taps_inside(k, "kx", cols, k.width, self.left + ox, recipe.columns)) as kx:
                column = k.offset("x_column", x, staged(kx * cols.dilation))
                self.filter_columns(sums, column, k.offset("w_column", w, k.weight_step(0, kx)), [(0, 0, 0)], edge)
            return
        # Filter columns that lie whole vectors apart read the same inputs.
        alike = defaultdict(list)
        for tap, phase in product(range(cols.taps), range(cols.spread)):
            if (place := cols.place(phase, tap)) is not None:
                shift = staged(place)
                assert isinstance(shift, int)
                key = shift // recipe.pitch, shift % recipe.lanes if recipe.vectors > 1 else shift
                alike[key].append((tap, phase, shift))
        for columns in alike.values():
            self.filter_columns(sums, x, w, columns, edge)

    def prefetch(self, oy: Int, count: int, ox: Int) -> None:
        """Fetch this tile's counterpart in the next item."""
        k, recipe, rows, cols = self.k, self.recipe, self.problem.rows, self.problem.cols
        line = CACHE_LINE // self.problem.itemsize

        def fetch(plane: Pointer, image: Image, down: tuple[int, int], across: int, planes: int) -> None:
            """`down` is the image's rows for so many of the outputs'."""
            if recipe.strip * recipe.rows < rows.nominal_outputs:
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
                for (row, vector, own), total in sums.items()
                for ky, kx, phase, shift in taps[part.start : part.stop]
                for source in [rows.place(row, ky)]
                if phase == own and source is not None and is_inside(source) is not False
            ]
            accumulate(k, products, weight, value)

    def store(self, sums: _Sums, oy: Int, is_interior: bool, ox: Int) -> None:
        k, recipe, lanes, width = self.k, self.recipe, self.recipe.lanes, self.k.out_width
        spread = self.problem.cols.spread
        first = k.let("first_output", (self.left + ox) * spread)
        y = k.offset("y_tile", self.y, oy * width + first)
        results = {
            (row, vector * spread + part): k.let("result", k.finish(_interleaved(k, phases, part), self.ending))
            for row, vector, part in sums
            for phases in [[sums[row, vector, phase] for phase in range(spread)]]
        }

        def write(room: Int) -> None:
            for (row, vector), result in results.items():
                with k.when(is_interior or oy + row < k.out_height):
                    index, left = row * width + vector * lanes, room - vector * lanes
                    if isinstance(left, Expr):
                        k.store(y, index, result, _first_lanes(left, lanes))
                    elif left > 0:
                        k.store(y, index, resize(result, min(left, lanes)))

        if (
            recipe.has_whole_rows
            and isinstance(width, int)
            and (width % spread == 0 or width < recipe.columns * spread)
        ):
            write(width)
            return
        room = k.let("room", as_expr(width - first))
        with k.when(room >= recipe.columns * spread):
            write(recipe.columns * spread)
        with k.otherwise():
            write(room)


def _interleaved(k: Frame, phases: Sequence[Expr], part: int) -> Expr:
    """One vector of the outputs in order, where output i is in lane i // len(phases) of phase i % len(phases)."""
    result, lanes = phases[0], phases[0].type.lanes
    places = [divmod(part * lanes + lane, len(phases)) for lane in range(lanes)]
    for phase, vector in enumerate(phases[1:], 1):
        pattern = [lanes + at if own == phase else at if phase == 1 else lane for lane, (at, own) in enumerate(places)]
        result = k.let("interleaved", mix(result, vector, pattern))
    return result


def _first_lanes(count: Int, lanes: int) -> Expr:
    """A mask of the first `count` lanes, compared in 32 bits to fit one register."""
    limit = maximum(minimum(count, lanes), 0)
    return iota(lanes) < (cast(limit, "int32") if isinstance(limit, Expr) else limit)
