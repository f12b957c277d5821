"""Copies strips of planes to the `rows` schedule's scratch memory, converted, between zeros and split by the stride."""

from functools import partial
from typing import TYPE_CHECKING

from depthwise.ir import (
    Bool,
    Const,
    Expr,
    Int,
    Pointer,
    Type,
    all_of,
    as_expr,
    ceil_div,
    differs,
    iota,
    maximum,
    minimum,
    resize,
    shuffle,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.windows import origin
from depthwise.kernels.cpu.tiles import first_lanes

if TYPE_CHECKING:
    from depthwise.kernels.cpu.rows import CpuRows

_NOWHERE = -(2**62)


class Staging:
    def __init__(self, k: ConvolutionBuilder, recipe: "CpuRows", steps: Int) -> None:
        self.k, self.recipe, self.problem, self.steps = k, recipe, recipe.problem, steps
        size = recipe.staged_planes * recipe.plane_size
        self.staged = k.allocate("staged", k.accumulator, size, "scratch")
        if recipe.has_whole_rows:
            with k.loop("cleared", 0, size, recipe.lanes) as cleared:
                k.store(self.staged, cleared, Const(0.0, Type(k.accumulator, recipe.lanes)))
        self.last_corner = [k.variable(name, Const(_NOWHERE, k.index)) for name in ("last_left", "last_top")]

    def locate(self, image: Int, channel: Int, left: Int, first: Int) -> Int:
        """Begin a strip with the tile `first` of `channel`, and return the image's row that is staged first."""
        rows, source = self.problem.rows, origin(self.problem.rows, first * self.recipe.rows)
        self.image, self.channel, self.left = image, channel, left
        self.top = self.k.let("top", source if rows.size is None else maximum(source, 0))
        return self.top

    def stage(self, x: Pointer, planes: Int, first: Int, stop: Int, iz: Int, ring_slot: Int) -> None:
        """Stage one slice of the input of the tiles from `first` down to `stop`. `x` points at the first plane."""
        k, recipe, rows = self.k, self.recipe, self.problem.rows
        source, x = origin(rows, first * recipe.rows), k.advanced("x_slice", x, k.input.row_at(iz, 0) * k.width)
        self.iz, self.first_plane = iz, ring_slot * (recipe.planes * self.problem.fan_in)
        if rows.size is None:
            height = rows.reach(recipe.rows) + (stop - first - 1) * (recipe.rows * rows.stride // rows.spread)
            self.stage_padded(x, planes, k.let("height", height))
        else:
            bottom = k.let("bottom", minimum(source + rows.reach(recipe.strip * recipe.rows), k.height))
            with k.loop("plane", 0, planes) as plane:
                corner = self.corner(plane)
                with k.loop("iy", self.top, bottom) as iy:
                    x_row = k.offset("x_row", x, plane * k.input.pixels + iy * k.width)
                    self.stage_row(
                        x_row, self.row(self.first_plane + plane, iy - self.top), corner.moved(iy - self.top, 0)
                    )

    def row(self, plane: Int, row: Int) -> Pointer:
        return self.k.offset("staged_row", self.staged, plane * self.recipe.plane_size + row * self.recipe.row_size)

    def corner(self, plane: Int) -> Coord:
        """Return the place in the input with which a staged plane begins. It may lie in the padding."""
        column = self.left * self.problem.cols.stride - self.recipe.lead
        return Coord(
            self.image, self.k.input.for_channels(self.channel + plane), self.k.input.row_at(self.iz, self.top), column
        )

    def put(self, staged: Pointer, start: Coord, slot: Int, loaded: Expr, guard: Bool = True) -> None:
        """Stage the inputs of one slot, in a row that begins at `start`."""
        k, step = self.k, self.recipe.lanes * self.problem.cols.stride
        inside = guard if loaded.type.lanes == step else iota(step) < loaded.type.lanes
        at = start.moved(0, slot * step, step)
        self.split(staged, slot, k.input.value("widened", k.let("loaded", resize(loaded, step)), at, inside))

    def clear(self, staged: Pointer, slot: Int) -> None:
        self.split(staged, slot, Const(0.0, Type(self.k.accumulator, self.recipe.lanes * self.problem.cols.stride)))

    def split(self, staged: Pointer, slot: Int, values: Expr) -> None:
        """Store one vector in each phase of the stride."""
        recipe, stride = self.recipe, self.problem.cols.stride
        for phase in range(stride):
            own = shuffle(values, range(phase, values.type.lanes, stride))
            self.k.store(staged, phase * recipe.pitch + slot * recipe.lanes, own)

    def slots_of_row(self) -> tuple[Int, Int, Int, Int]:
        """Return a staged row's first column, the range of slots that are wholly inside, and the slots in use."""
        k, recipe, stride = self.k, self.recipe, self.problem.cols.stride
        step, slots = recipe.lanes * stride, recipe.pitch // recipe.lanes
        start = k.let("start_column", self.left * stride - recipe.lead)
        # The last segment's tiles stop at the end of the row, so the slots beyond them are never read.
        idle = maximum(recipe.segment - ceil_div(self.steps - self.left, recipe.columns), 0) * recipe.vectors
        used = k.let("used", slots - idle)
        first = k.let("first_inside", minimum(maximum(-start, 0) // step, used))
        stop = k.let("stop_inside", maximum(minimum(maximum(k.width - start, 0) // step, used), first))
        return start, first, stop, used

    def stage_padded(self, x: Pointer, planes: Int, height: Int) -> None:
        """Stage rows whose number is known only at run time.

        The zeros around the image stay from the last item, if that lay at the same place.
        """
        k, recipe = self.k, self.recipe
        step = recipe.lanes * self.problem.cols.stride
        start, first, stop, used = self.slots_of_row()
        low = k.let("first_row", minimum(maximum(0 - self.top, 0), height))
        high = k.let("stop_row", maximum(minimum(k.height - self.top, height), low))
        room = k.let("room", as_expr(k.width - start - stop * step))
        has_part = k.let_condition("has_part", all_of(room > 0, stop < used))
        guard = k.let("is_inside", first_lanes(room, step))

        def clear(rows: tuple[Int, Int], slots: tuple[Int, Int]) -> None:
            with (
                k.loop("slot", *slots) as slot,
                k.loop("plane", 0, recipe.staged_planes) as plane,
                k.loop("row", *rows) as row,
            ):
                self.clear(self.row(plane, row), slot)

        last_left, last_top = self.last_corner
        with k.when(differs(last_left, self.left)):
            clear((0, recipe.staged_rows), (0, first))
            clear((0, recipe.staged_rows), (stop, used))
            k.assign(last_top, Const(_NOWHERE, k.index))
            k.assign(last_left, as_expr(self.left, k.index))
        with k.when(not recipe.skips_rows and differs(last_top, self.top)):
            clear((0, low), (0, used))
            clear((high, height), (0, used))
            k.assign(last_top, as_expr(self.top, k.index))
        with k.loop("plane", 0, planes) as plane:
            source = k.offset("x_corner", x, (plane * (k.depth * k.height) + self.top) * k.width + start)
            corner = self.corner(plane)
            with k.when(stop > first), k.loop("row", low, high) as row:
                x_row, staged_row = k.offset("x_row", source, row * k.width), self.row(self.first_plane + plane, row)
                with k.loop("slot", first, stop) as slot:
                    self.put(staged_row, corner.moved(row, 0), slot, k.load("loaded", x_row, slot * step, step))
            with k.when(has_part), k.loop("row", low, high) as row:
                part = k.load("loaded", source, row * k.width + stop * step, step, guard)
                self.put(self.row(self.first_plane + plane, row), corner.moved(row, 0), stop, part, guard)

    def stage_row(self, source: Pointer, staged: Pointer, at: Coord) -> None:
        k, recipe, put = self.k, self.recipe, partial(self.put, staged, at)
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
            self.clear(staged, each)
        with k.loop("slot", first, stop) as each:
            put(each, k.load("loaded", source, start + each * step, step))
        with k.loop("slot", stop, used) as each:
            ix = k.let("ix", start + each * step)
            guard = k.let("is_inside", first_lanes(k.width - ix, step))
            put(each, k.load("loaded", source, ix, step, guard), guard)
