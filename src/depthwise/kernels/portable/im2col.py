"""This schedule computes a layer as one matrix–vector product for each channel, on any device and in either layout.

    reshape the weights -> gather patches -> multiply -> scatter the results

The four steps are branches of one kernel, which is launched for each in turn. They take a part of the
channels and positions at a time, so the scratch memory is bounded. It holds, in the type of the sums,
a row for each filter (its taps, then its bias), the patches (each tap, then a one) and the products.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from depthwise import dtypes
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import (
    GROUP,
    THREAD,
    WORK_BEGIN,
    WORK_END,
    Bool,
    Const,
    Int,
    Kernel,
    Type,
    all_of,
    cast,
    ceil_div,
    multiply_add,
    select,
    within,
)
from depthwise.kernels.common.accessors import Coord
from depthwise.kernels.common.builders import ConvolutionBuilder
from depthwise.kernels.common.sum_order import SumOrder, written_in
from depthwise.kernels.recipe import Sizes, TunableRecipe, group_violation
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget, Target

SCRATCH_BYTES = 16 << 20
_CPU_SCRATCH_BYTES = 1 << 20
_LAUNCH_CYCLES = 5000
# Roughly, for each element of a step on a CPU.
_CYCLES_PER_ELEMENT = 20


class Step(IntEnum):
    RESHAPE = 0
    GATHER = 1
    MULTIPLY = 2
    SCATTER = 3


class Pass(NamedTuple):
    """Describes one launch. All fields but `work` follow `Sizes` as the kernel's integers."""

    work: int
    step: int
    first_filter: int
    first_position: int


@dataclass(frozen=True)
class Im2col(TunableRecipe[Target]):
    filters: int  # output channels that are taken at a time
    positions: int  # and outputs of each
    group: int  # elements for a GPU group, or in an item of a CPU's work

    name = "im2col"
    summary = "patches are gathered into a matrix for each channel, and multiplied by its row of weights"
    layouts = ("NHWC", "NCHW")

    @classmethod
    def candidates(cls, problem: Problem, target: Target) -> Iterator[Self]:
        is_gpu = isinstance(target, GpuTarget)
        budget = (SCRATCH_BYTES if is_gpu else _CPU_SCRATCH_BYTES) // max(4, problem.itemsize)
        filters = max(1, min(problem.filters, budget // 64 // (problem.taps + 2)))
        positions = max(1, budget // filters // (problem.taps + 2) - 1)
        yield cls(
            problem, target, filters, positions, min(128, target.max_group) if isinstance(target, GpuTarget) else 1024
        )

    @property
    def row_length(self) -> int:
        return self.problem.taps + 1

    @property
    def scratch_elements(self) -> int:
        return self.filters * (self.row_length * (1 + self.positions) + self.positions)

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_elements * dtypes.ITEMSIZE[dtypes.accumulator(self.problem.dtype)]

    def invalid_reason(self) -> str | None:
        if reason := group_violation(self.group, self.target):
            return reason
        if self.scratch_bytes > SCRATCH_BYTES:
            return f"it needs {self.scratch_bytes} bytes of scratch memory, and may have {SCRATCH_BYTES}"
        return None

    def cost(self) -> float:
        instructions, target = self.problem.outputs_per_image * (60 * self.row_length + 100), self.target
        rate = target.units * target.lanes_per_unit if isinstance(target, GpuTarget) else 8
        return 2 * instructions / rate + len(Step) * _LAUNCH_CYCLES

    def sum_order(self, sizes: Sizes) -> Hashable:
        return written_in(SumOrder.ROW_BY_ROW, self)

    def work(self, sizes: Sizes) -> int:
        return max(each.work for each in self.passes(sizes))

    def passes(self, sizes: Sizes) -> Iterator[Pass]:
        total = sizes.batch * sizes.out_height * sizes.out_width
        for first_filter in range(0, self.problem.filters, self.filters):
            yield Pass(ceil_div(self.filters * self.row_length, self.group), Step.RESHAPE, first_filter, 0)
            for first in range(0, total, self.positions):
                outputs = self.filters * min(self.positions, total - first)
                for step, count in zip(list(Step)[1:], (outputs * self.row_length, outputs, outputs), strict=True):
                    yield Pass(ceil_div(count, self.group), step, first_filter, first)

    def lower(self, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        with into.scratch(self.scratch_bytes) as scratch:
            for each in self.passes(sizes):
                tensor = arrays["x" if each.step == Step.GATHER else "y"]
                own = {**arrays, "y": tensor, "scratch": scratch}
                into.launch(
                    self,
                    each.work,
                    (*self.arguments(sizes), *each[1:]),
                    each.work * self.group * _CYCLES_PER_ELEMENT,
                    own,
                )

    def build(self) -> Kernel:
        return _Writer(self).write()


class _Writer:
    def __init__(self, recipe: Im2col) -> None:
        self.recipe, self.problem = recipe, recipe.problem
        self.k = k = ConvolutionBuilder(recipe, "int64")
        # No step needs both tensors, so they come through one parameter: OpenGL ES may bind only four.
        k.x = k.input.pointer = k.y
        self.scratch = k.pointer("scratch", k.accumulator, writable=True)
        self.step, self.first_filter, self.first_position = (k.integer(name) for name in Pass._fields[1:])
        self.patches = k.offset("patches", self.scratch, recipe.filters * recipe.row_length)
        self.products = k.offset("products", self.patches, recipe.filters * recipe.row_length * recipe.positions)
        left = k.batch * k.out_height * k.out_width - self.first_position
        self.count = k.let("count", select(left < recipe.positions, left, recipe.positions))

    def write(self) -> Kernel:
        k, recipe = self.k, self.recipe
        steps: list[Callable[[Int], None]] = [self.reshape, self.gather, self.multiply, self.scatter]
        for number, step in enumerate(steps):
            with k.when(within(self.step - number, 1)):
                if isinstance(recipe.target, GpuTarget):
                    k.kernel.group_size = recipe.group
                    step(k.let("flat", cast(GROUP, "int64") * recipe.group + THREAD))
                else:
                    with k.loop("flat", WORK_BEGIN * recipe.group, WORK_END * recipe.group) as flat:
                        step(flat)
        return k.kernel

    def locate(self, flat: Int, entries: int) -> tuple[Int, Int, Int, Int]:
        """Return an element's filter, position and entry, and what is left over.

        They vary in the order of the tensors.
        """
        k, filters = self.k, self.recipe.filters
        if self.problem.layout == "NHWC":
            own, position, entry, rest = k.unflatten(flat, own=filters, position=self.count, entry=entries)
        else:
            position, own, entry, rest = k.unflatten(flat, position=self.count, own=filters, entry=entries)
        return own, position, entry, rest

    def exists(self, own: Int, rest: Int) -> Bool:
        return all_of(rest < 1, self.first_filter + own < self.problem.filters)

    def place(self, position: Int) -> list[Int]:
        """Return the column, the row and the image of an output position."""
        return self.k.unflatten(self.first_position + position, ox=self.k.out_width, oy=self.k.out_height)

    def reshape(self, flat: Int) -> None:
        k = self.k
        entry, own, rest = k.unflatten(flat, entry=self.recipe.row_length, own=self.recipe.filters)
        with k.when(self.exists(own, rest)):
            is_tap = k.let_condition("is_tap", entry < self.problem.taps)
            weight = k.widen("weight", k.load("weight", k.w, k.weight_index(self.first_filter + own, entry), 1, is_tap))
            k.store(self.scratch, flat, select(is_tap, weight, k.output.initial(self.first_filter + own)))

    def gather(self, flat: Int) -> None:
        k, problem, rows, cols = self.k, self.problem, self.problem.rows, self.problem.cols
        own, position, entry, rest = self.locate(flat, self.recipe.row_length)
        with k.when(self.exists(own, rest)):
            (ox, oy, image), (kx, ky) = self.place(position), k.unflatten(entry, kx=cols.taps)
            iy = k.let("iy", oy * rows.stride - rows.pad + ky * rows.dilation)
            ix = k.let("ix", ox * cols.stride - cols.pad + kx * cols.dilation)
            is_inside = k.let_condition("is_inside", all_of(ky < rows.taps, within(iy, k.height), within(ix, k.width)))
            source = (self.first_filter + own) // problem.multiplier
            raw = k.load("in", k.x, k.input.element(image, source, iy, ix), 1, is_inside)
            value = k.input.value("in", raw, Coord(image, k.input.for_channels(source), iy, ix), is_inside)
            one = k.widen("one", k.let("one", Const(1, Type("int32" if problem.scaling else "float32"))))
            k.store(self.patches, flat, select(ky < rows.taps, value, one))

    def multiply(self, flat: Int) -> None:
        k, length = self.k, self.recipe.row_length
        own, _, _, rest = self.locate(flat, 1)
        with k.when(self.exists(own, rest)):
            total = k.variable("acc", Const(0, Type(k.accumulator)))

            def add(entry: Int) -> None:
                value = k.load("patch", self.patches, entry * (self.count * self.recipe.filters) + flat)
                k.assign(total, multiply_add(value, k.load("weight", self.scratch, own * length + entry), total))

            add(length - 1)  # the bias comes first, as in the other schedules
            with k.loop("entry", 0, length - 1) as entry:
                add(entry)
            k.store(self.products, flat, total)

    def scatter(self, flat: Int) -> None:
        k = self.k
        own, position, _, rest = self.locate(flat, 1)
        with k.when(self.exists(own, rest)):
            (ox, oy, image), channel = self.place(position), k.let("channel", self.first_filter + own)
            k.output.write(k.load("product", self.products, flat), image, channel, oy, ox)
