"""Runs one step of a batch norm beside a layer as a pass of its own over memory, on a CPU or a GPU.

The problem decides the step, in the order in which `problem/backward.py` splits them off: y's statistics, the norm's
gradient on y's side, or the way back through the prologue.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Self

from depthwise.ir import (
    GROUP,
    THREAD,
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
    cast,
    ceil_div,
    minimum,
)
from depthwise.kernels.common.accessors import Accessor, lanes_of
from depthwise.kernels.common.compound import CompoundBuilder, CompoundRecipe
from depthwise.kernels.common.norms import PIVOT_SAMPLES, PrologueGradient, Statistics, pivot_of, pivot_sample
from depthwise.kernels.recipe import Sizes, even_splits
from depthwise.problem.fused import chain_cost
from depthwise.problem.layer import Problem
from depthwise.problem.operands import Operand
from depthwise.target import CpuTarget, GpuTarget, Target

# A GPU's thread has so many vectors in flight, and a unit holds so many groups.
_VECTORS, _GROUPS_PER_UNIT = 4, 8
# On a CPU, so many pixels of NHWC, or elements of an NCHW plane, are summed in registers.
_RUN = {"NHWC": 8, "NCHW": 1024}
# These are enough items for many threads to share evenly, and the fewest elements that are worth one.
_ITEMS, _ITEM_ELEMENTS = 64, 65536
# These are the cycles of a GPU's unit, and of a CPU's core, for each byte that is read or written.
_GPU_BYTE, _CPU_BYTE = 0.095, 0.1
# A GPU takes so many cycles for each launch, however little it does.
_LAUNCH = 3500


@dataclass(frozen=True)
class NormPass(CompoundRecipe[Target]):
    """The norm's gradient goes to the array `staged`, whose images lie `staged_step` elements apart."""

    name = "norm_pass"
    summary = "one step of a batch norm, in a pass of its own over memory"
    layouts = ("NHWC", "NCHW")
    takes_volumes = True

    @classmethod
    def candidates(cls, problem: Problem, target: Target) -> Iterator[Self]:
        yield cls(problem, target)

    def invalid_reason(self) -> str | None:
        return None

    @property
    def step(self) -> type["_Step"]:
        if self.problem.task == "statistics":
            return _StatisticsStep
        return _NormGradientStep if self.problem.grad_prologue else _PrologueStep

    @property
    def is_on_input(self) -> bool:
        return self.step is _PrologueStep

    @property
    def totals(self) -> tuple[Operand, ...]:
        return tuple(each for each in super().totals if each.name.startswith(self.step.results))

    @property
    def channels(self) -> int:
        return self.problem.channels if self.is_on_input else self.problem.out_channels

    def pixels(self, sizes: Sizes) -> int:
        return sizes.pixels if self.is_on_input else sizes.out_pixels

    @cached_property
    def lanes(self) -> int:
        """Count the adjacent elements that a GPU's thread takes at once: channels in NHWC, and pixels in NCHW."""
        from depthwise.kernels.gpu.memory import access_width

        problem = self.problem
        if problem.layout == "NHWC":
            counts = [self.channels, problem.x_pitch if self.is_on_input else problem.y_pitch]
        else:
            counts = [math.prod((axis.size if self.is_on_input else axis.outputs) or 1 for axis in problem.axes)]
        return access_width(problem.itemsize, problem.access.alignment, *counts)

    @cached_property
    def group(self) -> tuple[int, int, int]:
        """Return a GPU group's threads along the channels and along the pixels, and the groups along the channels."""
        assert isinstance(self.target, GpuTarget)
        threads = min(256, self.target.max_group)
        if self.problem.layout == "NCHW":
            return 1, threads, self.channels
        vectors = self.channels // self.lanes
        span = even_splits(vectors, min(32, threads))[0]
        return span, threads // span, ceil_div(vectors, span)

    @property
    def parts(self) -> int:
        if isinstance(self.target, GpuTarget):
            return self.group[2]
        return self.channels if self.problem.layout == "NCHW" else 1

    def splits(self, sizes: Sizes) -> int:
        pixels, is_planar = sizes.batch * self.pixels(sizes), self.problem.layout == "NCHW"
        if isinstance(self.target, CpuTarget):
            return max(1, min(ceil_div(_ITEMS, self.parts), pixels * self.channels // self.parts // _ITEM_ELEMENTS))
        iterations = max(1, ceil_div(pixels, self.group[1] * _VECTORS * (self.lanes if is_planar else 1)))
        most = max(1, self.target.units * _GROUPS_PER_UNIT // self.parts)
        return ceil_div(iterations, ceil_div(iterations, most))

    def work(self, sizes: Sizes) -> int:
        return self.parts * self.splits(sizes)

    def staged_step(self, sizes: Sizes) -> int:
        """Return a distance between images that has the problem's alignment and leaves the least room."""
        problem = self.problem
        unit = max(1, problem.access.alignment // problem.itemsize)
        return ceil_div(sizes.out_pixels * problem.y_pitch, unit) * unit

    def integers(self, sizes: Sizes) -> tuple[int, ...]:
        return (self.staged_step(sizes),)

    def cost(self) -> float:
        problem = self.problem
        pixels = math.prod(axis.nominal_size for axis in problem.axes)
        elements = problem.channels * pixels if self.is_on_input else problem.outputs_per_image
        nbytes = elements * problem.itemsize * self.step.passes
        if isinstance(self.target, CpuTarget):
            instructions = 4 + chain_cost(problem.prologue if self.is_on_input else problem.grad_prologue)
            return nbytes * _CPU_BYTE + elements * instructions / 2 / self.target.sums_per_vector(problem.dtype)
        from depthwise.kernels.gpu.cost import NOMINAL_BATCH

        return nbytes * _GPU_BYTE / self.target.units + _LAUNCH * (1 + bool(self.totals)) / NOMINAL_BATCH

    def build(self) -> Kernel:
        k = CompoundBuilder(self, "int64")
        images = _Images(k, k.input if self.is_on_input else k.output if self.step is _StatisticsStep else k.grad)
        (_write_for_cpu if k.on_cpu else _write_for_gpu)(self, images)
        return k.kernel


class _Images:
    """Finds the elements of the tensors that a pass walks, whose pixels are numbered through a whole plane."""

    def __init__(self, k: CompoundBuilder, tensor: Accessor) -> None:
        self.k, self.tensor = k, tensor
        self.pixels = k.let("pixels", tensor.pixels)
        self.staged = k.pointer("staged", k.problem.dtype, writable=True)
        self.staged_step = k.integer("staged_step")

    def index(self, image: Int, channel: Int, pixel: Int, step: Int | None = None) -> Int:
        tensor = self.tensor
        return image * (tensor.step if step is None else step) + tensor.element(0, channel, 0, pixel)


class _Step(ABC):
    """Handles vectors of `lanes` elements, which belong to so many adjacent `channels` from the first."""

    # These are the tensors that it reads, what the names of its sums begin with, and the tensors that it moves in all.
    reads: tuple[str, ...]
    results: tuple[str, ...] = ()
    passes = 3
    sums: Mapping[str, Name] = {}

    def __init__(self, images: _Images, first: Int, channels: int, lanes: int) -> None:
        self.k, self.images, self.first, self.channels, self.lanes = images.k, images, first, channels, lanes
        self.begin()

    @abstractmethod
    def begin(self) -> None:
        """Load the per-channel operands, and declare the sums."""

    @abstractmethod
    def process(self, loaded: list[Expr], image: Int, pixel: Int, guard: Bool) -> None:
        """Handle the vectors that `load` returned for the same place."""

    def load(self, image: Int, pixel: Int, guard: Bool = True) -> list[Expr]:
        k, index = self.k, self.k.let("index", self.images.index(image, self.first, pixel))
        return [k.load(f"{name}_in", k.arrays[name], index, self.lanes, guard) for name in self.reads]

    def store(self, pointer: Pointer, index: Int, value: Expr, guard: Bool) -> None:
        self.k.store(pointer, index, cast(value, pointer.scalar), guard)

    def channel_sums(self) -> list[tuple[str, Expr]]:
        """Return each sum with a lane for each channel."""
        is_folded = self.channels < self.lanes
        return [(name, reduce(add, lanes_of(total)) if is_folded else total) for name, total in self.sums.items()]

    def publish(self, guard: Bool) -> None:
        """Store anything besides the sums that the last launch needs. One thread of each channel does so."""
        return


class _StatisticsStep(_Step):
    reads, results, passes = ("y",), ("output_",), 1

    def begin(self) -> None:
        k, tensor = self.k, self.images.tensor
        places = (pivot_sample(k, which) for which in range(PIVOT_SAMPLES))
        indices = (tensor.element(image, self.first, tensor.row_at(z, y), x) for image, z, y, x in places)
        samples = [k.widen("sample", k.load("sample", tensor.pointer, index, self.channels)) for index in indices]
        self.statistics = Statistics(k, pivot_of(k, samples), self.lanes)
        self.sums = self.statistics.sums

    def process(self, loaded: list[Expr], image: Int, pixel: Int, guard: Bool) -> None:
        self.statistics.add(loaded[0], guard)

    def publish(self, guard: Bool) -> None:
        for offset, pivot in enumerate(lanes_of(self.statistics.pivot)):
            self.k.put_pivot(self.first + offset, pivot, guard)


class _NormGradientStep(_Step):
    reads = ("grad_y", "output_saved")

    def begin(self) -> None:
        self.operands = self.k.grad.for_channels(self.first, self.channels)

    def process(self, loaded: list[Expr], image: Int, pixel: Int, guard: Bool) -> None:
        index = self.images.index(image, self.first, pixel, self.images.staged_step)
        self.store(self.images.staged, index, self.k.grad.apply(loaded, self.operands), guard)


class _PrologueStep(_Step):
    reads, results = ("grad_x", "x"), ("grad_input_",)

    def begin(self) -> None:
        self.prologue = PrologueGradient.of(self.k, self.first, self.channels, self.lanes)
        self.sums = self.prologue.sums

    def process(self, loaded: list[Expr], image: Int, pixel: Int, guard: Bool) -> None:
        result = self.prologue.backward(self.k.widen("grad", loaded[0]), self.prologue.forward(loaded[1]), guard)
        self.store(self.k.arrays["grad_x"], self.images.index(image, self.first, pixel), result, guard)


def _write_for_gpu(recipe: NormPass, images: _Images) -> None:
    """A thread keeps its channels, and takes vectors from all over the batch."""
    from depthwise.kernels.gpu.reduction import Reduction

    k, lanes, (span, members, parts) = images.k, recipe.lanes, recipe.group
    channels = lanes if k.problem.layout == "NHWC" else 1
    k.kernel.group_size = span * members
    part, split = k.unflatten(cast(GROUP, "int64"), part=parts)
    slot, member = k.unflatten(THREAD, slot=span)
    wanted = k.let("wanted", (part * span + slot) * channels)
    exists = recipe.channels % (span * channels) == 0 or wanted < recipe.channels
    step = recipe.step(images, k.let("channel", minimum(wanted, recipe.channels - channels)), channels, lanes)
    step.publish(all_of(exists, split < 1, member < 1))
    vectors = k.let("vectors", images.pixels // (lanes // channels))
    with k.loop("round", 0, ceil_div(ceil_div(k.batch * vectors, members * _VECTORS) - split, k.splits)) as round:
        places = []
        for ahead in range(_VECTORS):
            flat = k.let("flat", ((round * k.splits + split) * _VECTORS + ahead) * members + member)
            vector, image = k.unflatten(flat, vector=vectors)
            places.append(
                (image, vector * (lanes // channels), k.let_condition("is_real", all_of(exists, image < k.batch)))
            )
        for loaded, place in zip([step.load(*place) for place in places], places, strict=True):
            step.process(loaded, *place)
    sums = step.channel_sums()

    def put(owner: Int, index: Int, total: Expr) -> None:
        channel = k.let("own", (part * span + owner) * channels + index % channels)
        for which, (name, _) in enumerate(sums):
            is_named = all_of(index >= which * channels, index < (which + 1) * channels, channel < recipe.channels)
            k.put(split, name, channel, total, is_named)

    if values := [each for _, total in sums for each in lanes_of(total)]:
        Reduction(span, members, True, len(values), values[0].type.itemsize, span * members, channels).write(
            k, values, put
        )


def _write_for_cpu(recipe: NormPass, images: _Images) -> None:
    """An item takes runs of pixels: all the channels of each in NHWC, or one plane's in NCHW."""
    assert isinstance(recipe.target, CpuTarget)
    k, is_planar, run = images.k, images.k.problem.layout == "NCHW", _RUN[images.k.problem.layout]
    native, count = recipe.target.sums_per_vector(k.problem.dtype), 1 if is_planar else recipe.channels
    runs = k.let("runs", ceil_div(images.pixels, run))

    def walk(first: Int, channels: int, lanes: int, image: Int, start: Int, stop: Int, split: Int) -> None:
        step = recipe.step(images, first, channels, lanes)
        with k.loop("pixel", start, stop, lanes // channels) as pixel:
            step.process(step.load(image, pixel), image, pixel, True)
        for name, total in step.channel_sums():
            k.add_to(split, name, first, total)

    with k.loop("item", WORK_BEGIN, WORK_END) as item:
        part, split = k.unflatten(item, part=recipe.parts)
        with k.loop("cleared", part, part + count) as channel:
            for result in recipe.totals:
                k.put(split, result.name, channel, k.zero())
            recipe.step(images, channel, 1, 1).publish(split < 1)
        whole = as_expr(k.batch * runs)
        with k.loop("run", whole * split // k.splits, whole * (split + 1) // k.splits) as flat:
            start, image = k.unflatten(flat, start=runs)
            start, stop = k.let("start", start * run), k.let("stop", minimum((start + 1) * run, images.pixels))
            if is_planar:
                middle = k.let("middle", stop - (stop - start) % native)
                walk(part, 1, native, image, start, middle, split)
                walk(part, 1, 1, image, middle, stop, split)
            else:
                with k.loop("channel", 0, count - count % native, native) as channel:
                    walk(channel, native, native, image, start, stop, split)
                with k.loop("channel", count - count % native, count) as channel:
                    walk(channel, 1, 1, image, start, stop, split)
