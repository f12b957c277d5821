"""GPU, NCHW: threads walk down strips of whole planes, which are copied to shared memory and back as they lie.

Adjacent channels' planes are one run of memory, so the copies are wide however short or odd a row is.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

from depthwise.ir import GROUP, THREAD, Bool, Int, Kernel, Pointer, all_of, cast, ceil_div
from depthwise.kernels.gpu.compound.cost import Division, EstimatedRecipe, Traffic
from depthwise.kernels.gpu.compound.walk import Side, Strip, Walker
from depthwise.kernels.gpu.cost import bank_passes
from depthwise.kernels.gpu.memory import Copier, access_width
from depthwise.kernels.recipe import Sizes
from depthwise.problem.layer import FULL_ALIGNMENT, Problem
from depthwise.target import GpuTarget

# A larger group would leave a unit too few others to work while it waits for its copies.
_MOST_BYTES = 76 << 10
# Measured: with no fused operations to hide its copies, it loses this much to the other schedules beyond its estimate.
_PLAIN_GRADIENTS = 1.04


@dataclass(frozen=True)
class GpuStagedStrips(EstimatedRecipe):
    steps: int  # in a strip
    images: int  # that a group stages at once

    name = "staged_strips"
    summary = "each thread moves a window of registers down a strip of planes that are staged in shared memory"
    layouts = ("NCHW",)

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: GpuTarget) -> str | None:
        if problem.rows.size is None or problem.cols.size is None:
            return "it needs the image's size compiled in"
        return super().unsupported_reason(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        spans = [span for span in range(1, 257) if problem.channels % span == 0]
        for tile in cls.tiles(problem, 14):
            least = cls(problem, target, *tile, 1, target.registers, 0, 1, 1)
            if least.tile_violation() or least.staged_bytes > _MOST_BYTES:
                continue
            pixels, registers = tile[0] * tile[1], least.budgets()[:1]
            lengths = {
                ceil_div(least.steps_down, max(1, round(least.steps_down * pixels / each))) for each in (28, 56, 112)
            }
            for steps, threads in product(sorted(lengths), (128, 256)):
                planes = threads // replace(least, steps=steps).strips_per_plane
                if not planes:
                    continue
                # Few channels and many images leave fewer sums to add, as long as the copies stay wide.
                fitting = [
                    replace(least, steps=steps, span=span, images=planes // span) for span in spans if span <= planes
                ]
                best = max(
                    fitting,
                    key=lambda each: (min(each.copy_widths), each.group_size // 16, -abs(math.log(each.images / 2))),
                )
                for ahead, budget in product((0, 1), registers):
                    recipe = replace(best, ahead=ahead, registers=budget)
                    if recipe.staged_bytes <= _MOST_BYTES and recipe.group_size > threads // 2:
                        yield recipe

    @property
    def steps_down(self) -> int:
        return self.tilings[0].nominal_count // self.tilings[0].spacing

    @property
    def strips_per_plane(self) -> int:
        return self.tilings[1].nominal_count * self.tilings[0].spacing * ceil_div(self.steps_down, self.steps)

    @property
    def member_count(self) -> int:
        return self.strips_per_plane * self.images

    @property
    def alignment(self) -> int:
        return FULL_ALIGNMENT

    @property
    def loads_ahead(self) -> bool:
        return False

    @cached_property
    def planes(self) -> tuple[int, int]:
        """Count the elements that belong to one channel of x: in the window's tensor, and in the pixels'."""
        problem = self.problem
        x, y = problem.rows.nominal_size * problem.cols.nominal_size, problem.outputs_per_image // problem.channels
        return (x, y) if self.is_forward else (y, x)

    @property
    def copy_widths(self) -> list[int]:
        return [
            access_width(self.problem.itemsize, self.problem.access.alignment, self.span * each) for each in self.planes
        ]

    @property
    def buffer_sizes(self) -> list[int]:
        """Count the elements of one stage of a window's tensor, and of the pixels'. Each stage begins aligned."""
        unit = FULL_ALIGNMENT // self.problem.itemsize
        return [ceil_div(self.images * self.span * each, unit) * unit for each in self.planes]

    @property
    def staged_bytes(self) -> int:
        window, pixels = self.buffer_sizes
        return (window * (1 + bool(self.problem.grad_prologue)) + pixels) * self.problem.itemsize * (1 + self.ahead)

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + self.staged_bytes

    @cached_property
    def traffic(self) -> Traffic:
        problem, (down, across), size = self.problem, self.tilings, self.problem.itemsize
        tensors = 1 + bool(problem.grad_prologue), 2 - self.is_forward
        rows, axis = (len(down.uses) - len(self.kept_rows), self.rows), across.axis
        moves = (
            (self.columns * axis.stride // axis.spread, self.advance * axis.nominal_size),
            (self.columns, self.rows * down.spacing * axis.nominal_outputs),
        )
        passes = copies = 0.0
        for side, plane in enumerate(self.planes):
            addresses = []
            for thread in range(32):
                slot, member = divmod(thread, self.member_count)
                image, strip = divmod(member, self.strips_per_plane)
                strip, column = divmod(strip, across.nominal_count)
                index = (
                    (image * self.span + slot) * plane + strip * self.steps * moves[side][1] + column * moves[side][0]
                )
                addresses.append(index * size)
            each = bank_passes(addresses, max(4, self.widths[side] * size))
            passes += tensors[side] * rows[side] * self.row_accesses[side] * each
            copies += (
                tensors[side] * self.images * ceil_div(self.span * plane, self.copy_widths[side] * self.group_size)
            )
        return Traffic(self.span * min(self.planes) * size, shared_cycles=passes * self.group_size / 32, copies=copies)

    def cost(self) -> float:
        is_plain = not (self.problem.prologue or self.problem.grad_prologue or self.is_forward)
        return super().cost() * (_PLAIN_GRADIENTS if is_plain else 1)

    def divisions(self, sizes: Sizes) -> list[Division]:
        return [self.divided(min(self.steps, self.steps_down), ceil_div(sizes.batch, self.images))]

    def invalid_reason(self) -> str | None:
        if self.problem.channels % self.span:
            return f"span must divide the {self.problem.channels} channels"
        return super().invalid_reason()

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: GpuStagedStrips) -> None:
        self.recipe, self.k = recipe, recipe.begin()
        k = self.k
        self.part, self.split = k.unflatten(cast(GROUP, k.index.scalar), part=recipe.parts)
        self.member, self.slot = k.unflatten(THREAD, member=recipe.member_count)
        self.walker = walker = Walker(k, recipe, self.part, self.slot, self.member)
        self.rounds = k.let("rounds", ceil_div(ceil_div(k.batch, recipe.images) - self.split, k.splits))
        # The results take the place of x, each of whose elements is read only by the thread that owns it.
        names = [(name, 0) for name in walker.window_names] + [(walker.result_name, 1)]
        self.buffers = {
            name: k.allocate(
                f"{name}_staged", k.problem.dtype, recipe.buffer_sizes[side] * (1 + recipe.ahead), "shared"
            )
            for name, side in names
        }

    def first_image(self, round: Int) -> Int:
        return self.k.let("first_image", (round * self.k.splits + self.split) * self.recipe.images)

    def stage_of(self, name: str, side: int, round: Int) -> Pointer:
        buffer = self.buffers[self.walker.result_name if side else name]
        return self.k.offset(f"{name}_stage", buffer, round % (1 + self.recipe.ahead) * self.recipe.buffer_sizes[side])

    def moves(self, name: str, side: int, round: Int) -> Iterator[tuple[Pointer, Pointer, int, int, Bool]]:
        """Yield each copy of a thread: pointers to shared and global memory, an index, a width and a guard."""
        k, recipe = self.k, self.recipe
        tensor: Side = self.walker.pixels if side else self.walker.window
        count, width, first = recipe.span * recipe.planes[side], recipe.copy_widths[side], self.first_image(round)
        stage, index = self.stage_of(name, side, round), k.let("copied", THREAD * width)
        for image in range(recipe.images):
            staged = k.offset(f"{name}_planes", stage, image * count + index)
            whole = k.offset(
                f"{name}_run", k.arrays[name], (first + image) * tensor.tensor.step + self.part * count + index
            )
            exists = k.let_condition("has_image", first + image < k.batch)
            for start in range(0, count, recipe.group_size * width):
                is_whole = start + recipe.group_size * width <= count
                yield staged, whole, start, width, all_of(exists, is_whole or index < count - start)

    def copy_in(self, round: Int) -> None:
        copier = Copier(self.k, self.recipe.target)
        for side, names in enumerate((self.walker.window_names, self.walker.pixel_names)):
            for name in names:
                for staged, whole, index, width, guard in self.moves(name, side, round):
                    copier.copy(staged, index, whole, index, width, guard)
        copier.flush()

    def strip_of(self, round: Int) -> tuple[Strip, Int]:
        """Return the thread's strip in a round, and its image's number among those that are staged."""
        strip = self.walker.locate(self.member, min(self.recipe.steps, self.recipe.steps_down))
        return strip._replace(image=self.k.let("image", self.first_image(round) + strip.image)), strip.image

    @contextmanager
    def each_strip(self) -> Iterator[Strip]:
        with self.k.loop("round", 0, self.rounds) as round:
            strip, _ = self.strip_of(round)
            with self.k.when(strip.image < self.k.batch):
                yield strip

    def write(self) -> Kernel:
        k, recipe, walker = self.k, self.recipe, self.walker
        self.copy_in(0)
        with k.loop("round", 0, self.rounds) as round:
            k.barrier()
            if recipe.ahead:
                self.copy_in(round + 1)
            strip, staged = self.strip_of(round)
            with k.when(strip.image < k.batch):
                plane = k.let("plane", staged * recipe.span + self.slot)
                *window, result = (
                    k.offset(f"{name}_at", self.stage_of(name, side, round), plane * recipe.planes[side])
                    for name, side in (*((name, 0) for name in walker.window_names), (walker.result_name, 1))
                )
                walker.walk(strip, window, [result] * len(walker.pixel_names), result)
            k.barrier()
            for staged_run, whole, index, width, guard in self.moves(walker.result_name, 1, round):
                k.store(whole, index, k.load("result", staged_run, index, width, guard), guard)
            if not recipe.ahead:
                k.barrier()
                self.copy_in(round + 1)
        walker.finish(self.split, self.each_strip)
        return k.kernel
