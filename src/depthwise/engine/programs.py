"""Compiled convolutions and weight gradients: found or built for a problem, and bound to the sizes of a call."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from depthwise.dtypes import ITEMSIZE, DType, accumulator
from depthwise.engine import building, passes, pieces
from depthwise.engine.building import Written
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.ir import Kernel
from depthwise.kernels import GradientRecipe, Schedule, Sizes, TunableRecipe
from depthwise.kernels.common import partial_sums
from depthwise.kernels.portable.im2col import Im2col
from depthwise.printers import print_kernel
from depthwise.problem.layer import Problem
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Address, Job, Launch, Program, Stream
from depthwise.selection import results

_CACHED_KERNELS = 1024
# Some drivers count a launch's threads in 32 bits.
_MOST_THREADS = 2**31 - 1


def compile_kernel(kernel: Kernel, runtime: Runtime) -> tuple[str, Program]:
    source = print_kernel(kernel, runtime.language, runtime.target)
    return source, building.program(source, kernel, runtime)


@dataclass(frozen=True, eq=False)
class Convolution:
    """A problem's compiled kernel on one device."""

    runtime: Runtime
    recipe: TunableRecipe[Any]
    source: str
    program: Program
    group_size: int
    cycles_per_output: float

    def job(self, sizes: Sizes) -> Job | None:
        """A call with these sizes, less its addresses, if it is one launch."""
        problem, work = self.recipe.problem, self.recipe.work(sizes)
        fits = sizes.batch == 1 or (
            work * self.group_size <= _MOST_THREADS and sizes.batch <= self.recipe.largest_batch
        )
        if pieces.cut(problem, sizes, self.runtime.target) or isinstance(self.recipe, Im2col) or not fits:
            return None
        outputs = sizes.batch * problem.out_channels * sizes.out_height * sizes.out_width
        return Job(self.program, work, sizes, outputs * self.cycles_per_output, ())

    def bind(self, sizes: Sizes) -> Launch:
        """A function of (stream, x, w, bias, y) for calls with these sizes."""
        problem = self.recipe.problem
        if job := self.job(sizes):
            return self.program.bind(job.work, sizes, job.cycles)
        if parts := pieces.cut(problem, sizes, self.runtime.target):
            return self.bind_pieces(parts)
        if isinstance(self.recipe, Im2col):
            return passes.bind(self.runtime, self.recipe, self.program, sizes)
        half, advance = sizes.batch // 2, self.runtime.advance
        first, second = (self.bind(sizes._replace(batch=half)), self.bind(sizes._replace(batch=sizes.batch - half)))
        x_skip, y_skip = half * sizes.x_image * problem.itemsize, half * sizes.y_image * problem.itemsize

        def launch(stream: Stream, x: Address, w: Address, bias: Address, y: Address) -> None:
            first(stream, x, w, bias, y)
            second(stream, advance(x, x_skip), w, bias, advance(y, y_skip))

        return launch

    def bind_pieces(self, parts: list[pieces.Piece]) -> Launch:
        launches = [(_for_piece(self, part.problem, convolution).bind(part.sizes), part.skips) for part in parts]

        def launch(stream: Stream, *addresses: Address) -> None:
            for each, skips in launches:
                each(stream, *map(self.runtime.advance, addresses, skips))

        return launch


@dataclass(frozen=True, eq=False)
class WeightGradient:
    """A weight gradient's kernel, which leaves partial sums if it splits the batch, and the one that adds them."""

    runtime: Runtime
    recipe: GradientRecipe[Any]
    source: str
    program: Program
    cycles_per_output: float

    def bind(self, sizes: Sizes) -> tuple[Launch, int]:
        """A function of (stream, x, y's gradient, scratch, w's, bias's), and the elements of scratch it needs."""
        problem, (correlate, rows) = self.recipe.problem, self.bind_rows(sizes)
        if rows == 1 and self.recipe.writes_gradients:
            return correlate, 0
        weights, biases = problem.filters * problem.taps, problem.filters * bool(problem.bias_dtype)
        pieces.check_size("the gradient's scratch", rows * self.row_bytes, self.runtime.target)
        add = bind_partial_sums(self.runtime, problem.weight_dtype, problem.bias_dtype, rows, weights, biases)

        def launch(stream: Stream, x: Address, y: Address, scratch: Address, w: Address, bias: Address) -> None:
            if sizes.batch:
                correlate(stream, x, y, scratch, w, bias)
            add(stream, scratch, w, bias)

        return launch, rows * (weights + biases)

    @property
    def row_bytes(self) -> int:
        problem = self.recipe.problem
        return problem.filters * (problem.taps + bool(problem.bias_dtype)) * ITEMSIZE[accumulator(problem.dtype)]

    def bind_rows(self, sizes: Sizes) -> tuple[Launch, int]:
        """The first kernel alone, and the rows of partial sums that it leaves. Each piece of a call has its own."""
        problem, advance = self.recipe.problem, self.runtime.advance
        parts = pieces.cut(problem, sizes, self.runtime.target)
        if not parts:
            splits = self.recipe.splits(sizes) if sizes.batch else 0
            cycles = sizes.batch * problem.out_channels * sizes.out_height * sizes.out_width * self.cycles_per_output
            whole = self.program.bind(self.recipe.work(sizes), (*sizes, splits), cycles)
            return whole, self.recipe.partial_rows(splits)
        launches, rows = [], 0
        for part in parts:
            each, count = _for_piece(self, part.problem, weight_gradient).bind_rows(part.sizes)
            launches.append((each, (part.skips[0], part.skips[3], rows * self.row_bytes, 0, 0)))
            rows += count

        def launch(stream: Stream, *addresses: Address) -> None:
            for each, skips in launches:
                each(stream, *map(advance, addresses, skips))

        return launch, rows


CompiledT = TypeVar("CompiledT", Convolution, WeightGradient)


def _for_piece(
    whole: CompiledT, problem: Problem, compiler: Callable[[Problem, Runtime, Schedule | None], CompiledT]
) -> CompiledT:
    """Part of an image keeps the schedule where it can, with tiles of its own."""
    recipe = whole.recipe
    if problem == recipe.problem:
        return whole
    return compiler(
        problem, whole.runtime, None if recipe.unsupported_reason(problem, recipe.target) else Schedule(recipe.name)
    )


@functools.lru_cache(maxsize=64)
def _partial_sums(runtime: Runtime, weight_dtype: DType, bias_dtype: DType) -> Program:
    return compile_kernel(partial_sums.build(weight_dtype, bias_dtype, runtime.target), runtime)[1]


def bind_partial_sums(
    runtime: Runtime, weight_dtype: DType, bias_dtype: DType | None, rows: int, weights: int, biases: int
) -> Launch:
    """A function of (stream, partial, w, bias) that adds up `rows` rows, each of the weights and then the biases."""
    program = _partial_sums(runtime, weight_dtype, bias_dtype or weight_dtype)
    return program.bind(*partial_sums.arguments(rows, weights, biases, runtime.target), rows * (weights + biases) / 4)


def check_type(problem: Problem, runtime: Runtime) -> None:
    if problem.dtype not in runtime.device.dtypes:
        raise ArgumentTypeError(
            f"x has type {problem.dtype}, which {runtime.device} lacks; it has {', '.join(runtime.device.dtypes)}"
        )
    if problem.sums_halves and (fault := runtime.half_arithmetic_fault()):
        raise ArgumentError(f"accumulate is float16, which {runtime.device} cannot do: {fault}; omit it")


def link(recipe: TunableRecipe[Any], runtime: Runtime, written: Written) -> Convolution | WeightGradient:
    """Every kernel of a schedule is made ready here, the tuner's candidates too."""
    source, kernel, cycles, binary = written
    program = runtime.load(binary, kernel) if binary else building.program(source, kernel, runtime)
    cycles /= recipe.problem.outputs_per_image
    if isinstance(recipe, GradientRecipe):
        return WeightGradient(runtime, recipe, source, program, cycles)
    return Convolution(runtime, recipe, source, program, kernel.group_size, cycles)


def _compile(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> Convolution | WeightGradient:
    if schedule is None and (tuned := results.find(problem, runtime)):
        # A stored result is data from anywhere, so whatever is wrong with it, the default must still work.
        with suppress(Exception):
            return _compile(problem, runtime, tuned.schedule)
    recipe, written = building.choose_and_write(problem, runtime, schedule)
    return link(recipe, runtime, written)


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def convolution(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> Convolution:
    kernel = _compile(problem, runtime, schedule)
    assert isinstance(kernel, Convolution)
    return kernel


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def weight_gradient(problem: Problem, runtime: Runtime, schedule: Schedule | None) -> WeightGradient:
    kernel = _compile(problem, runtime, schedule)
    assert isinstance(kernel, WeightGradient)
    return kernel


# A model's layers are tuned in turn, and its untouched kernels come back from the cache on disk.
results.listeners += [convolution.cache_clear, weight_gradient.cache_clear]
