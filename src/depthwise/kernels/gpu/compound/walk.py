"""Moves a thread's tile down its strip, a step at a time, with the window's lower rows kept for the next step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

from depthwise.ir import Bool, Expr, Int, Name, Pointer, all_of, ceil_div, minimum
from depthwise.kernels.common.accessors import Accessor
from depthwise.kernels.common.compound import CompoundBuilder, pixel_extent
from depthwise.kernels.common.windows import origin
from depthwise.kernels.gpu.compound.base import StripRecipe, is_turned
from depthwise.kernels.gpu.compound.rows import Piece, Rows
from depthwise.kernels.gpu.compound.tasks import Backward, Forward, PixelRow, Task

# These are the loads of one step: of the window's new rows, and of x at each row of pixels in the backward pass.
_Loads: TypeAlias = dict[tuple[str, int], list[Piece]]


class Strip(NamedTuple):
    """Says which pixels a thread owns in one image."""

    image: Int
    top: Int
    left: Int
    steps: Int


@dataclass(frozen=True)
class Side:
    """Describes the tensors that are shaped like x, or those like y, as the walk sees them."""

    tensor: Accessor
    channels: int  # a thread's
    first: Int  # its first channel
    height: Int
    width: Int

    def pointers(self, names: list[str], image: Int) -> list[Pointer]:
        """Point to the thread's channels at the first pixel of an image."""
        k, index = self.tensor.k, self.tensor.k.let("corner", self.tensor.element(image, self.first, 0, 0))
        return [k.offset(f"{name}_at", k.arrays[name], index) for name in names]


class Walker:
    def __init__(self, k: CompoundBuilder, recipe: StripRecipe, part: Int, slot: Int, member: Int) -> None:
        self.k, self.recipe, self.problem, (self.down, self.across) = k, recipe, k.problem, recipe.tilings
        self.task: Task = (
            Forward(k, recipe, part, slot, member) if recipe.is_forward else Backward(k, recipe, part, slot)
        )
        self.member = member
        problem, task, order = self.problem, self.task, -1 if is_turned(k.problem) else 1
        x = Side(k.input, recipe.inputs, task.channel, *(k.height, k.width)[::order])
        y = Side(
            k.output if recipe.is_forward else k.grad,
            recipe.filters,
            task.filter,
            *(k.out_height, k.out_width)[::order],
        )
        self.window, self.pixels = (x, y) if recipe.is_forward else (y, x)
        # These name the tensors of the window, those that are read at the pixels, and the one that is written there.
        self.window_names = ["x"] if recipe.is_forward else ["grad_y", *["output_saved"] * bool(problem.grad_prologue)]
        self.pixel_names, self.result_name = ([], "y") if recipe.is_forward else (["x"], "grad_x")
        height, width = pixel_extent(problem, k.height, k.width, k.out_height, k.out_width)[::order]
        self.steps_down = k.let_index("steps_down", ceil_div(height, self.down.tile * self.down.spacing))
        self.tiles_across = k.let_index("tiles_across", self.across.count(width))

    def strips_per_image(self, steps: Int) -> Int:
        return self.tiles_across * self.down.spacing * ceil_div(self.steps_down, steps)

    def locate(self, flat: Int, steps: Int) -> Strip:
        """Find a strip by its number, among strips of so many steps. They run across an image first."""
        k, down = self.k, self.down
        column, phase, strip, image = k.unflatten(
            flat,
            column_tile=self.tiles_across,
            phase=down.spacing,
            strip=k.let("strips", ceil_div(self.steps_down, steps)),
        )
        is_even = isinstance(steps, int) and isinstance(self.steps_down, int) and self.steps_down % steps == 0
        count = steps if is_even else k.let("steps", minimum(steps, self.steps_down - strip * steps))
        top = k.let_index("top", strip * steps * (down.tile * down.spacing) + phase)
        return Strip(image, top, k.let_index("left", self.across.first_output(column)), count)

    def _rows(self, side: Side, pointers: list[Pointer]) -> Rows:
        if self.problem.layout == "NHWC":
            return Rows(self.k, tuple(pointers), side.channels, side.width * side.tensor.pitch, side.tensor.pitch)
        is_window = side is self.window
        access = self.recipe.widths[not is_window], self.across.axis.lead * is_window
        return Rows(self.k, tuple(pointers), side.channels, side.width, 1, side.height * side.width, *access)

    def walk(self, strip: Strip, window: list[Pointer], pixels: list[Pointer], result: Pointer) -> None:
        """Compute a strip. The pointers are to the thread's channels at the first pixel of its image."""
        k, recipe, down, across = self.k, self.recipe, self.down, self.across
        left = k.let_index("window_left", origin(across.axis, strip.left))
        self._window_columns = {
            place: k.let_condition(f"has_x{place}", across.is_inside(left, place, self.window.width))
            for place in across.uses
        }
        self._pixel_columns = {
            at * across.spacing: k.let_condition(f"has_pixel{at}", across.has_output(strip.left, at, self.pixels.width))
            for at in range(across.tile)
        }
        self._window = self._rows(self.window, window).moved(0, left)
        self._pixels = self._rows(self.pixels, pixels).moved(0, strip.left)
        results, first = self._rows(self.pixels, [result]).moved(0, strip.left), origin(down.axis, strip.top)

        above = self._window.moved(first)
        started = {place: above.load(place, self._window_guards(first, place)) for place in recipe.kept_rows}
        waiting = _as_variables(k, self._load(strip.top, True)) if recipe.loads_ahead else {}
        kept = {
            place: {
                at: k.variable(f"window_y{place}_x{at}", each)
                for at, each in self._values(first, place, pieces).items()
            }
            for place, pieces in started.items()
        }
        with k.loop("step", 0, strip.steps) as step:
            top = k.let_index("step_top", strip.top + step * (down.tile * down.spacing))
            if recipe.loads_ahead:
                loads = _mapped(waiting, lambda each: k.let("arrived", each))
                following = self._load(
                    top + down.tile * down.spacing, k.let_condition("has_next", step + 1 < strip.steps)
                )
            else:
                loads, following = self._load(top, True), {}
            rows = self._add_step(top, loads, kept, results.moved(top))
            for place, variables in kept.items():
                for at, variable in variables.items():
                    k.assign(variable, rows[place + recipe.advance][at])
            for held, loaded in zip(_flat(waiting), _flat(following), strict=True):
                assert isinstance(held, Name)
                k.assign(held, loaded)

    def _window_guards(self, first: Int, place: int, wanted: Bool = True) -> dict[int, Bool]:
        has_row = self.k.let_condition(
            f"has_y{place}", all_of(wanted, self.down.is_inside(first, place, self.window.height))
        )
        return {at: all_of(has_row, guard) for at, guard in self._window_columns.items()}

    def _pixel_guards(self, top: Int, row: int, wanted: Bool = True) -> dict[int, Bool]:
        has_row = self.k.let_condition(
            f"has_row{row}", all_of(wanted, self.down.has_output(top, row, self.pixels.height))
        )
        return {at: all_of(has_row, guard) for at, guard in self._pixel_columns.items()}

    def _load(self, top: Int, wanted: Bool) -> _Loads:
        """Start the loads of the step whose first row of pixels is `top`, in the order in which it needs them."""
        down, first = self.down, self.k.let_index("window_top", origin(self.down.axis, top))
        window, pixels, loads = self._window.moved(first), self._pixels.moved(top), {}
        for row in range(down.tile):
            for place in self._places(row):
                if place not in self.recipe.kept_rows and ("window", place) not in loads:
                    loads["window", place] = window.load(place, self._window_guards(first, place, wanted))
            if pixels.pointers:
                loads["pixels", row] = pixels.load(row * down.spacing, self._pixel_guards(top, row, wanted))
        return loads

    def _places(self, row: int) -> dict[int, int]:
        """Return the window's rows that a row of pixels meets, each with the filter's row."""
        return {place: tap for place, uses in self.down.uses.items() for output, tap in uses if output == row}

    def _values(self, first: Int, place: int, pieces: list[Piece]) -> dict[int, Expr]:
        guards, loaded = self._window_guards(first, place), self._window.values(pieces, self.k.accumulator)
        return {
            at: self.k.let(f"window_x{at}", self.task.window_value(loaded[at], guard)) for at, guard in guards.items()
        }

    def _add_step(
        self, top: Int, loads: _Loads, kept: Mapping[int, Mapping[int, Expr]], results: Rows
    ) -> dict[int, Mapping[int, Expr]]:
        """Compute one tile, and return its window."""
        down, across, taps, rows = self.down, self.across, self.problem.taps, dict(kept)
        first = origin(down.axis, top)
        for row in range(down.tile):
            places = self._places(row)
            rows |= {at: self._values(first, at, loads["window", at]) for at in places if at not in rows}
            terms: dict[int, dict[int, Expr]] = {column: {} for column in self._pixel_columns}
            for (place, ky), (at, uses) in product(places.items(), across.uses.items()):
                for column, kx in uses:
                    tap = ky * across.taps + kx
                    terms[column * across.spacing][tap if self.recipe.is_forward else taps - 1 - tap] = rows[place][at]
            guards = self._pixel_guards(top, row)
            self.task.add_row(terms, PixelRow(results, row * down.spacing, guards, loads.get(("pixels", row), ())))
        return rows

    def finish(self, split: Int, each_strip: Callable[[], AbstractContextManager[Strip]]) -> None:
        """Store the group's sums. `each_strip` loops over the thread's strips again, in case a sum is a NaN."""
        k, down, across = self.k, self.down, self.across

        @contextmanager
        def each_pixel(total: Name) -> Iterator[tuple[Int, Int, Int]]:
            with (
                each_strip() as strip,
                k.when(total <= total),
                k.loop("pixel", 0, strip.steps * down.tile * across.tile) as pixel,
            ):
                column, row = k.unflatten(pixel, column=across.tile)
                y, x = k.let("y", strip.top + row * down.spacing), k.let("x", strip.left + column * across.spacing)
                with k.when(all_of(y < self.pixels.height, x < self.pixels.width)):
                    yield strip.image, y, x

        self.task.finish(split, self.member < 1, each_pixel)


def _mapped(loads: _Loads, change: Callable[[Expr], Expr]) -> _Loads:
    return {
        key: [piece._replace(loaded=tuple(map(change, piece.loaded))) for piece in pieces]
        for key, pieces in loads.items()
    }


def _as_variables(k: CompoundBuilder, loads: _Loads) -> _Loads:
    return _mapped(loads, lambda each: k.variable("waiting", each))


def _flat(loads: _Loads) -> list[Expr]:
    return [each for pieces in loads.values() for piece in pieces for each in piece.loaded]
