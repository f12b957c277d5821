"""Defines what the kernels with several results share. Each writes an image, and sums over the whole batch.

The batch is split by the sizes and the device alone. Each split writes a row of partial sums, and one more launch adds
the rows in order. So every run gives the same bits.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from depthwise import dtypes
from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import (
    Bool,
    Builder,
    Const,
    Expr,
    Int,
    Kernel,
    Pointer,
    Scalar,
    Type,
    all_of,
    as_expr,
    cast,
    ceil_div,
    maximum,
)
from depthwise.kernels.common.accessors import Input, Output
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.common.partial_sums import add_rows, columns_per_item
from depthwise.kernels.recipe import Recipe, Sizes, TargetT, TunableRecipe
from depthwise.problem.backward import backward_axis
from depthwise.problem.fused import with_operands
from depthwise.problem.layer import Axis, Problem
from depthwise.problem.operands import Operand
from depthwise.target import GpuTarget, Target

# These kernels bind about so many arrays, and their launches are never cut into chunks.
_ARRAYS = 16


def device_limit_reason(target: Target) -> str | None:
    """Say why a device cannot run kernels with several results, or return None."""
    if isinstance(target, GpuTarget) and (target.arrays < _ARRAYS or target.array_bytes or target.loop_turns):
        return "this device binds too few arrays, or too little of each"
    return None


def pixel_axes(problem: Problem) -> tuple[Axis, Axis]:
    """Return the walks whose outputs are the pixels of the image that a kernel writes: y, or x's gradient."""
    rows, cols = problem.rows, problem.cols
    return (rows, cols) if problem.computes == "output" else (backward_axis(rows), backward_axis(cols))


def _bias_tap(axis: Axis) -> int:
    """Return the first tap that pairs no output with the padding before x."""
    return ceil_div(axis.pad, axis.dilation)


def _reach_of_bias_tap(axis: Axis, outputs: Int) -> Int:
    return (outputs - 1) * axis.stride - axis.pad + _bias_tap(axis) * axis.dilation + 1


def bias_tap_index(problem: Problem) -> int:
    """Return the tap by which a walk over x's pixels meets each of y's gradients once, and so can sum the bias's."""
    return _bias_tap(problem.rows) * problem.cols.taps + _bias_tap(problem.cols)


def bias_reason(problem: Problem) -> str | None:
    """Say why a walk over x's pixels cannot sum the bias's gradient, or return None."""
    for axis in (problem.rows, problem.cols) if problem.computes != "output" and problem.bias_dtype else ():
        if _bias_tap(axis) >= axis.taps or (axis.size and _reach_of_bias_tap(axis, axis.nominal_outputs) > axis.size):
            return "the padding is too wide for it to sum the bias's gradient"
    return None


def pixel_extent(problem: Problem, height: Int, width: Int, out_height: Int, out_width: Int) -> tuple[Int, Int]:
    """Return the rows and columns of pixels. With run-time sizes, the bias may need some of the padding after x."""
    if problem.computes == "output":
        return out_height, out_width

    def extent(axis: Axis, size: Int, outputs: Int) -> Int:
        return maximum(size, _reach_of_bias_tap(axis, outputs)) if problem.bias_dtype and axis.size is None else size

    return extent(problem.rows, height, out_height), extent(problem.cols, width, out_width)


class CompoundRecipe(TunableRecipe[TargetT]):
    """Computes y with its statistics, or both gradients, or one step of those."""

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: TargetT) -> str | None:  # type: ignore[misc]
        return device_limit_reason(target) or super().unsupported_reason(problem, target)

    @abstractmethod
    def splits(self, sizes: Sizes) -> int:
        """Return the number of parts that the batch is split into."""

    @property
    def totals(self) -> tuple[Operand, ...]:
        """List the results that are sums over the batch, in their order within a row of partial sums."""
        return tuple(each for each in self.problem.operands if each.is_written and not each.is_image)

    def integers(self, sizes: Sizes) -> tuple[int, ...]:
        """Return the kernel's integer arguments beyond the sizes and the splits."""
        return ()

    def lower(self, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        problem, totals, rows = self.problem, self.totals, self.splits(sizes) if sizes.batch else 0
        ends, summed = list(accumulate(map(problem.length, totals))), dtypes.accumulator(problem.dtype)
        is_final = not totals or (rows == 1 and problem.task != "statistics")

        def launch(partial: Ref) -> None:
            if rows:
                integers = (*self.arguments(sizes), rows, *self.integers(sizes))
                into.launch(self, self.work(sizes), integers, self.cycles(sizes), {**arrays, "partial": partial})

        if is_final:  # the kernel writes the results themselves, and leaves `partial` alone
            launch(arrays[totals[0].name if totals else "x"])
            return
        with into.scratch(rows * ends[-1] * dtypes.ITEMSIZE[summed]) as partial:
            launch(partial)
            adder = _Totals(into.target, summed, tuple((each.name, each.dtype) for each in totals))
            count = sizes.batch * sizes.out_pixels
            adder.lower((rows, count, ends), {**arrays, "partial": partial}, into)


class CompoundBuilder(LayerBuilder):
    """Builds the kernel of a `CompoundRecipe`. It also takes the array `partial` and the number of splits."""

    def __init__(self, recipe: TunableRecipe[Any], index: Scalar) -> None:
        super().__init__(recipe, index)
        assert isinstance(recipe, CompoundRecipe)
        problem = self.problem
        self.partial = self.pointer("partial", self.accumulator, writable=True)
        self.splits = self.let_index("splits", self.integer("arg_splits"))
        *starts, self.row_length = accumulate(map(problem.length, recipe.totals), initial=0)
        self._starts = {each.name: start for each, start in zip(recipe.totals, starts, strict=True)}
        if problem.computes == "output":
            self.output = Output(self, self.arrays["y"], self.arrays.get("bias"))
        else:
            steps = with_operands(problem.grad_prologue, "output", problem.dtype)
            self.grad = Input(self, self.arrays["grad_y"], "output", steps)

    def zero(self, lanes: int = 1) -> Expr:
        return Const(0.0, Type(self.accumulator, lanes))

    def put(self, split: Int, name: str, index: Int, total: Expr, guard: Bool = True) -> None:
        """Store a split's sum for one element of a result. A gradient with only one split goes to the result itself."""
        for pointer, at, is_used in self._places(split, name, self.let("sum_index", index)):
            self.store(pointer, at, cast(total, pointer.scalar), all_of(guard, is_used))

    def add_to(self, split: Int, name: str, index: Int, total: Expr) -> None:
        """Add to sums that this thread has `put`, for a result that has the type of the sums."""
        for pointer, at, is_used in self._places(split, name, index):
            with self.when(is_used):
                self.store(pointer, at, self.load("earlier", pointer, at, total.type.lanes) + total)

    def _places(self, split: Int, name: str, index: Int) -> list[tuple[Pointer, Int, Bool]]:
        at = cast(as_expr(split), "int64") * self.row_length + self._starts[name] + index
        if self.problem.task == "statistics":
            return [(self.partial, at, True)]
        return [(self.partial, at, self.splits > 1), (self.arrays[name], index, self.splits < 2)]

    def put_pivot(self, channel: Int, pivot: Expr, guard: Bool) -> None:
        """Leave the value about which statistics are summed in the mean, where the last launch finds it."""
        self.store(self.arrays["output_mean"], channel, pivot, guard)


@dataclass(frozen=True)
class _Totals(Recipe[Target]):
    """Adds rows of partial sums into the named results, and turns sums about a pivot into a mean and a variance.

    Its sizes are the rows, the pixels that each sum covers, and the column at which each result ends.
    """

    target: Target
    summed: DType
    results: tuple[tuple[str, DType], ...]

    name = "totals"

    @property
    def is_statistics(self) -> bool:
        return self.results[0][0] == "output_mean"

    def lower(self, sizes: tuple[int, int, list[int]], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        rows, count, ends = sizes
        across, columns = columns_per_item(rows, self.target), ends[0 if self.is_statistics else -1]
        into.launch(self, ceil_div(columns, across), (rows, across, count, *ends), rows * ends[-1] / 4, arrays)

    def build(self) -> Kernel:
        k = Builder("depthwise_totals", f"Adds partial sums into {', '.join(name for name, _ in self.results)}")
        partial = k.pointer("partial", self.summed)
        results = [k.pointer(name, dtype, writable=True) for name, dtype in self.results]
        rows, across, count = (k.integer(name) for name in ("rows", "across", "count"))
        ends = [k.integer(f"{name}_end") for name, _ in self.results]

        def put_gradient(column: Int, total: Expr) -> None:
            starts: list[Int] = [0, *ends]
            for result, start, end in zip(results, starts, ends, strict=False):
                k.store(result, column - start, cast(total, result.scalar), all_of(column >= start, column < end))

        def put_statistics(column: Int, first: Expr, second: Expr) -> None:
            (mean, variance), pixels = results, k.let("pixels", cast(count, self.summed))
            shift = k.let("shift", first / pixels)
            k.store(mean, column, k.load("pivot", mean, column, first.type.lanes) + shift)
            k.store(variance, column, maximum(second / pixels - shift * shift, 0.0))

        if self.is_statistics:
            add_rows(k, self.target, partial, (rows, ends[0], ends[-1], across), put_statistics, paired_at=ends[0])
        else:
            add_rows(k, self.target, partial, (rows, ends[0], ends[-1], across), put_gradient)
        return k.kernel
