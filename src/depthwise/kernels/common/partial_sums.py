"""Adds up rows of partial sums, in a fixed order, into the gradients of the weights and the bias."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from depthwise import dtypes
from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import (
    GROUP,
    THREAD,
    WORK_BEGIN,
    WORK_END,
    Builder,
    Const,
    Expr,
    Int,
    Kernel,
    Pointer,
    Type,
    all_of,
    cast,
    ceil_div,
    minimum,
)
from depthwise.kernels.recipe import Recipe
from depthwise.target import GpuTarget, Target

_LOADS_IN_FLIGHT = 8
# The fewest columns that a GPU group takes: a sector's worth.
_NARROWEST = 8
_CPU_LANES = 32


def _group_size(target: GpuTarget) -> int:
    return 1 << (min(256, target.max_group).bit_length() - 1)


def columns_per_item(rows: int, target: Target) -> int:
    """Return the columns that a GPU's group or a CPU's item adds up. With more rows, a group takes fewer."""
    if not isinstance(target, GpuTarget):
        return _CPU_LANES
    size = _group_size(target)
    return max(min(size, _NARROWEST), size >> max(0, ceil_div(rows, _LOADS_IN_FLIGHT) - 1).bit_length())


@dataclass(frozen=True)
class PartialSums(Recipe[Target]):
    """Its sizes are (rows, weights, biases). A row of `partial` holds the weights' sums and then the biases'."""

    target: Target
    weight_dtype: DType
    bias_dtype: DType | None

    name = "partial_sums"

    def lower(self, sizes: tuple[int, int, int], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        (rows, weights, biases), across = sizes, columns_per_item(sizes[0], self.target)
        assert self.bias_dtype or not biases
        length, cycles = weights + biases, rows * (weights + biases) / 4
        into.launch(self, ceil_div(length, across), (rows, weights, length, across), cycles, arrays)

    def build(self) -> Kernel:
        return _build(self.weight_dtype, self.bias_dtype, self.target)


def _build(weight_dtype: DType, bias_dtype: DType | None, target: Target) -> Kernel:
    k = Builder(
        "depthwise_partial_sums", f"Adds partial sums into {weight_dtype} weights and {bias_dtype or 'no'} biases"
    )
    summed = dtypes.accumulator(weight_dtype)
    partial = k.pointer("partial", summed)
    w = k.pointer("grad_w", weight_dtype, writable=True)
    bias = k.pointer("grad_bias", bias_dtype, writable=True) if bias_dtype else None
    rows, weights, length, across = (k.integer(name) for name in ("rows", "weights", "row_length", "across"))

    def put(column: Int, total: Expr) -> None:
        with k.when(bias is None or column < weights):
            k.store(w, column, cast(total, weight_dtype))
        if bias:
            with k.otherwise():
                k.store(bias, column - weights, cast(total, bias.scalar))

    add_rows(k, target, partial, (rows, weights, length, across), put)
    return k.kernel


def add_rows(
    k: Builder,
    target: Target,
    partial: Pointer,
    sizes: tuple[Expr, Expr, Expr, Expr],
    put: Callable[..., None],
    paired_at: Expr | None = None,
) -> None:
    """Sum each column of `partial`, and call `put(column, total)`.

    `sizes` has the rows, the first columns of which a CPU may `put` a vector, a row's length and `columns_per_item`.
    With `paired_at`, the columns before it are each `put` with a second total, from so many columns further on.
    """
    (rows, in_vectors, length, across), summed = sizes, partial.scalar
    shifts: list[Int] = [0] if paired_at is None else [0, paired_at]
    columns = paired_at or length

    def add_on_cpu(column: Int, lanes: int) -> None:
        totals = [k.variable("total", Const(0.0, Type(summed, lanes))) for _ in shifts]
        with k.loop("row", 0, rows) as row:
            for total, shift in zip(totals, shifts, strict=True):
                k.assign(total, total + k.load("part", partial, row * length + column + shift, lanes))
        put(column, *totals)

    if not isinstance(target, GpuTarget):
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            first = k.let("first", item * _CPU_LANES)
            with k.when(first + _CPU_LANES <= in_vectors):
                add_on_cpu(first, _CPU_LANES)
            with k.otherwise(), k.loop("column", first, minimum(columns, first + _CPU_LANES)) as each:
                add_on_cpu(each, 1)
        return

    size = k.kernel.group_size = _group_size(target)
    shares = k.allocate("shares", summed, size * len(shifts), "shared")
    width = k.let("width", cast(across, "int32"))
    depth, level = k.let("depth", size // width), k.let("level", THREAD // width)
    column = k.let("column", GROUP * across + THREAD % width)
    totals = [k.variable("total", Const(0.0, Type(summed))) for _ in shifts]
    with k.loop("iteration", 0, ceil_div(cast(rows, "int32"), depth), _LOADS_IN_FLIGHT) as iteration:
        own = [k.let("row", (iteration + ahead) * depth + level) for ahead in range(_LOADS_IN_FLIGHT)]
        for total, part in [
            (total, k.load("part", partial, at * length + column + shift, 1, all_of(at < rows, column < columns)))
            for total, shift in zip(totals, shifts, strict=True)
            for at in own
        ]:
            k.assign(total, total + part)
    for which, total in enumerate(totals):
        k.store(shares, THREAD + which * size, total)
    k.barrier()
    with k.when(all_of(level < 1, column < columns)):
        levels = k.let("levels", minimum(cast(rows, "int32"), depth))
        with k.loop("other", 1, levels, _LOADS_IN_FLIGHT) as other:
            for which, total in enumerate(totals):
                run = k.offset("first_share", shares, other * width + THREAD + which * size)
                for share in [k.load("share", run, n * width, 1, other + n < levels) for n in range(_LOADS_IN_FLIGHT)]:
                    k.assign(total, total + share)
        put(column, *totals)
