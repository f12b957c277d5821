"""Adds up rows of partial sums, in a fixed order, into the gradients of the weights and the bias."""

from collections.abc import Mapping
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


@dataclass(frozen=True)
class PartialSums(Recipe[Target]):
    """Its sizes are (rows, weights, biases). A row of `partial` holds the weights' sums and then the biases'."""

    target: Target
    weight_dtype: DType
    bias_dtype: DType | None

    name = "partial_sums"

    def lower(self, sizes: tuple[int, int, int], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        (rows, weights, biases), across = sizes, _CPU_LANES
        if isinstance(self.target, GpuTarget):  # the more rows there are, the fewer columns a group takes
            size = _group_size(self.target)
            across = max(min(size, _NARROWEST), size >> max(0, ceil_div(rows, _LOADS_IN_FLIGHT) - 1).bit_length())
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

    def add_rows(column: Int, lanes: int) -> None:
        total = k.variable("total", Const(0.0, Type(summed, lanes)))
        with k.loop("row", 0, rows) as row:
            k.assign(total, total + k.load("part", partial, row * length + column, lanes))
        put(column, total)

    if not isinstance(target, GpuTarget):
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            first = k.let("first", item * _CPU_LANES)
            with k.when(first + _CPU_LANES <= weights):
                add_rows(first, _CPU_LANES)
            with k.otherwise(), k.loop("column", first, minimum(length, first + _CPU_LANES)) as each:
                add_rows(each, 1)
        return k.kernel

    size = k.kernel.group_size = _group_size(target)
    shares = k.allocate("shares", summed, size, "shared")
    width = k.let("width", cast(across, "int32"))
    depth, level = k.let("depth", size // width), k.let("level", THREAD // width)
    column = k.let("column", GROUP * across + THREAD % width)
    total = k.variable("total", Const(0.0, Type(summed)))
    with k.loop("iteration", 0, ceil_div(cast(rows, "int32"), depth), _LOADS_IN_FLIGHT) as iteration:
        own = [k.let("row", (iteration + ahead) * depth + level) for ahead in range(_LOADS_IN_FLIGHT)]
        for part in [
            k.load("part", partial, at * length + column, 1, all_of(at < rows, column < length)) for at in own
        ]:
            k.assign(total, total + part)
    k.store(shares, THREAD, total)
    k.barrier()
    with k.when(all_of(level < 1, column < length)):
        with k.loop("other", 1, minimum(rows, depth)) as other:
            k.assign(total, total + k.load("share", shares, other * width + THREAD))
        put(column, total)
    return k.kernel
