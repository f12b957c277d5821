"""Writes the kernel of the `spans` schedule."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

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
    as_expr,
    cast,
    maximum,
    minimum,
    select,
    within,
)
from depthwise.kernels.common.accessors import Accessor
from depthwise.kernels.common.windows import origin
from depthwise.kernels.gpu.memory import Copier
from depthwise.kernels.gpu.planes import PlaneWriter
from depthwise.kernels.gpu.spans_division import DIVISORS, Division
from depthwise.kernels.gpu.tiles import Moved
from depthwise.problem.layer import Axis

if TYPE_CHECKING:
    from depthwise.kernels.gpu.spans import GpuSpans


class _Span(NamedTuple):
    """Describes runs of elements, which are staged at the alignment that they have in global memory."""

    start: Int  # from a pointer that is aligned
    length: Int
    runs: Int = 1
    step: Int = 0  # between runs
    pitch: Int = 0  # between staged runs


class SpansWriter(PlaneWriter):
    recipe: "GpuSpans"

    def __init__(self, recipe: "GpuSpans") -> None:
        super().__init__(recipe)
        k = self.k
        given: Sequence[Int] = [k.integer(f"arg_{name}") for name in Division._fields]
        self.reciprocals = {name: k.integer(f"arg_per_{name}") for name in DIVISORS}
        if self.problem.rows.size is not None:
            given = recipe.division(recipe.nominal_sizes(1))
        self.each = Division[Int](*map(k.let_index, Division._fields, given))
        self.copier = Copier(k, recipe.target)
        self.inputs: dict[int, Name] = {}

    def kernel(self) -> Kernel:
        k, recipe, problem, each = self.k, self.recipe, self.problem, self.each
        segment, strip, chunk, image = self.unflatten(GROUP, segment="segments", strip="strips", chunk="chunks")
        first = k.let("first_channel", chunk * each.planes)
        last = k.let("last_channel", minimum(first + each.planes, problem.out_channels) - 1)
        height, width = each.down // self.rows.spacing * recipe.room.band, each.across * recipe.columns
        top, left = k.let("out_top", strip * height), k.let("out_left", segment * width)

        rows = origin(problem.rows, top), _reach(problem.rows, height)
        columns = origin(problem.cols, left), _reach(problem.cols, width)
        sources = first // problem.multiplier, last // problem.multiplier
        self.zeros = k.allocate("x_staged", problem.dtype, recipe.staged[0], "shared")
        for start in range(0, recipe.zeros, recipe.group):
            k.store(self.zeros, THREAD + start, Const(0, Type(problem.dtype)), recipe.zeros - start > THREAD)
        x = k.offset("x_rows", self.zeros, recipe.zeros)
        x_span, x_origin, self.row_step = self.span(k.input, sources, rows, columns, each.x_pitch)
        self.load(x, k.offset("x_image", k.x, image * k.x_image), x_span, recipe.room.vector)
        w = self.stage_weights(first, last)
        y = k.allocate("y_staged", problem.dtype, recipe.staged[1], "shared")
        y_span, y_origin, self.out_row_step = self.span(
            k.output, (first, last), (top, height), (left, width), each.y_pitch
        )
        column_tile, row_tile, plane = self.unflatten(THREAD, column_tile="across", row_tile="down")
        channel = k.let("channel", first + plane)
        self.locate(strip * each.down + row_tile, segment * each.across + column_tile)
        x_plane = k.let("x_plane", x_origin + (channel // problem.multiplier - sources[0]) * k.input.pixels)
        self.corner = k.let("corner", x_plane + self.top * self.row_step + self.ix + recipe.zeros)
        self.copier.finish()

        with k.when(all_of(channel <= last, self.oy < k.out_height, self.ox < k.out_width)):
            self.sum(
                k.offset("x_own", x, x_plane),
                k.offset("y_own", y, y_origin + plane * k.output.pixels),
                k.offset("w_channel", w, k.weight_index(plane, 0)),
                image,
                channel,
            )
        k.barrier()
        self.store(k.offset("y_image", k.y, image * k.y_image), y, y_span)
        return k.kernel

    def unflatten(self, flat: Int, **divisors: str) -> list[Int]:
        """Do as the builder's does with these fields of the `Division`, but multiply by their `reciprocal`."""
        k, coordinates = self.k, []
        if self.problem.rows.size is not None:
            return k.unflatten(flat, **{name: getattr(self.each, divisor) for name, divisor in divisors.items()})
        for name, divisor in divisors.items():
            packed = self.reciprocals[divisor]
            product = cast(as_expr(flat), "int64") * (packed & 0xFFFFFFFF)
            quotient = k.let_index(f"after_{name}", product >> (packed >> 32))
            coordinates.append(k.let_index(name, flat - quotient * getattr(self.each, divisor)))
            flat = quotient
        return [*coordinates, flat]

    def column_guards(self) -> dict[int, Bool]:
        self.has_columns = super().column_guards()
        zero = Const(0, Type(self.problem.dtype))
        self.inputs = {place: self.k.variable(f"in_x{place}", zero) for place in self.has_columns}
        return self.has_columns

    def read(self, x: Pointer, index: Int, guards: dict[int, Bool], moved: Moved) -> dict[int, list[Expr]]:
        """Read a row of padding from the zeros, and never load a column of it, so that a load is one instruction."""
        if moved.columns is not None:
            return super().read(x, index, guards, moved)
        k, start = self.k, self.corners[0].moved(moved.rows, 0)
        if self.recipe.unroll:
            has_row = within(self.top + moved.rows, k.height)
            x = k.offset("x_row", self.zeros, select(has_row, self.corner + index, 0))
        for place, value in self.inputs.items():
            with k.when(self.has_columns[place]):
                k.assign(value, k.load("loaded", x, place))
        return {
            place: [k.input.value(f"value_x{place}", value, start.moved(0, place), guards[place])]
            for place, value in self.inputs.items()
        }

    def span(
        self,
        tensor: Accessor,
        channels: tuple[Int, Int],
        rows: tuple[Int, Int],
        columns: tuple[Int, Int],
        pitch: Int,
    ) -> tuple[_Span, Int, Int]:
        """Return the group's span of a tensor, where its first plane would begin when staged, and the rows' step.

        `channels` has the first and the last. The rows and columns have the first and their number, with any padding.
        """
        k, is_whole = self.k, self.k.let_condition("has_whole_rows", pitch < 1)

        def clipped(name: str, first: Int, count: Int, size: Int) -> tuple[Int, Int]:
            low = k.let(f"{name}_first", minimum(maximum(first, 0), size))
            return low, k.let(f"{name}s", maximum(minimum(first + count, size) - low, 0))

        top, height = clipped("row", *rows, tensor.height)
        left, width = clipped("column", *columns, tensor.width)
        left = k.let("left", select(is_whole, 0, as_expr(left, k.index)))
        start = k.let("span_start", channels[0] * tensor.pixels + top * tensor.width + left)
        whole = (channels[1] - channels[0]) * tensor.pixels + height * tensor.width
        length, runs = k.let("length", select(is_whole, whole, width)), k.let("runs", select(is_whole, 1, height))
        step = k.let("row_step", select(is_whole, tensor.width, pitch))
        plane = k.let("plane", start % self.recipe.room.vector - top * step - left)
        return _Span(start, length, runs, tensor.width, pitch), plane, step

    def stage_weights(self, first: Int, last: Int) -> Pointer:
        """Return the weights of the group's first channel, which are staged if they lie together."""
        k, taps, vector = self.k, self.problem.taps, self.recipe.copy_widths[1]
        if not self.recipe.staged[2]:
            return k.offset("w_group", k.w, k.weight_step(first, 0))
        w = k.allocate("w_staged", self.problem.weight_dtype, self.recipe.staged[2], "shared")
        self.load(w, k.w, _Span(first * taps, (last + 1 - first) * taps), vector)
        return k.offset("w_group", w, first * taps % vector)

    @contextmanager
    def each_vector(self, span: _Span, vector: int) -> Iterator[tuple[Int, Int, Int]]:
        """Loop over a thread's vectors, and yield each one's place in global memory, in the staging and in its run."""
        k = self.k
        with k.loop("run", 0, span.runs) as run:
            start = k.let("run_start", span.start + run * span.step)
            staged = k.let("run_staged", span.start % vector + run * span.pitch)
            with k.loop("place", THREAD * vector - start % vector, span.length, self.recipe.group * vector) as place:
                yield start + place, staged + place, place

    def load(self, staged: Pointer, source: Pointer, span: _Span, vector: int) -> None:
        with self.each_vector(span, vector) as (start, to, _):
            self.copier.copy(staged, to, source, start, vector, True)
            self.copier.flush()

    def store(self, destination: Pointer, staged: Pointer, span: _Span) -> None:
        k, vector = self.k, self.recipe.room.vector
        with self.each_vector(span, vector) as (to, start, place):
            with k.when(all_of(place >= 0, place + vector <= span.length)):
                k.store(destination, to, k.load("gathered", staged, start, vector))
            with k.otherwise():  # a run's ends share their vectors with other groups
                for index in range(vector):
                    with k.when(within(place + index, span.length)):
                        k.store(destination, to + index, k.load("gathered", staged, start + index))


def _reach(axis: Axis, outputs: Int) -> Int:
    """Do as `Axis.reach` does, for a number of outputs that is a multiple of `spread` and known only at run time."""
    return (outputs - axis.spread) * axis.stride // axis.spread + axis.reach(axis.spread)
