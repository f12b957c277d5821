"""Kernels that do nothing but copy, or nothing but multiply and add, to measure a device's ceilings."""

from functools import reduce
from operator import add
from typing import NamedTuple

from depthwise import dtypes, ir
from depthwise.dtypes import DType
from depthwise.ir import GROUP, THREAD, WORK_BEGIN, WORK_END, Builder, Const, Kernel, Type, as_expr, cast
from depthwise.target import CpuTarget, Target

SINK_ELEMENTS = 16
_CHAINS, _UNROLLED, _TURNS = 12, 16, 64


class Probe(NamedTuple):
    kernel: Kernel
    amount: int  # bytes moved, or multiply-adds, for each index of work


def copy(target: Target) -> Probe:
    """A kernel of (source, destination)."""
    k = Builder("depthwise_copy_probe", "A plain copy")
    source, destination = k.pointer("source", "float32"), k.pointer("destination", "float32", writable=True)
    if isinstance(target, CpuTarget):
        elements, lanes = 256, target.vector_bytes // 4
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            for start in range(0, elements, lanes):
                k.store(destination, item * elements + start, k.load("value", source, item * elements + start, lanes))
    else:
        k.kernel.group_size = min(256, target.max_group)
        elements = 4 * k.kernel.group_size
        index = k.let("index", cast(GROUP, "int64") * elements + THREAD * 4)
        k.store(destination, index, k.load("value", source, index, 4))
    return Probe(k.kernel, 8 * elements)


def multiply_add(target: Target, dtype: DType) -> Probe:
    """A kernel of (sink, keep). Pass 0 for `keep`, which hides the operands from the compiler."""
    k = Builder("depthwise_rate_probe", "Independent chains of multiply-adds")
    scalar = dtypes.accumulator(dtype)
    sink, keep = k.pointer("sink", scalar, writable=True), k.integer("keep")
    if isinstance(target, CpuTarget):
        each = lanes = target.vector_bytes // dtypes.ITEMSIZE[scalar]
        first, stop, uses_matrices = WORK_BEGIN * _TURNS, WORK_END * _TURNS, False
    else:
        k.kernel.group_size = min(256, target.max_group)
        uses_matrices = target.matrix_products and dtypes.ITEMSIZE[dtype] == 2
        lanes, each = (4, k.kernel.group_size * 16 * 8 * 16 // 32) if uses_matrices else (1, k.kernel.group_size)
        first, stop = as_expr(0), as_expr(_TURNS)
    factor = k.let("factor", ir.select(keep > 0, Const(0.25, Type(scalar, lanes)), 0.5))
    sums = [k.variable(f"acc{chain}", factor + float(chain)) for chain in range(_CHAINS)]
    word = k.let("word", THREAD + 0x3C003C00) if uses_matrices else factor
    with k.loop("turn", first, stop):
        for total in sums * _UNROLLED:
            if uses_matrices:
                k.matrix_product(total, [word] * 4, [word] * 2, dtype)
            else:
                k.assign(total, ir.multiply_add(factor, factor, total))
    # The test depends on the sums, so they cannot be skipped; being positive, they are never stored.
    result = k.let("result", reduce(add, sums))
    k.store(sink, 0, result, ir.lane(result, 0) < ir.select(keep > 0, Const(1.0, Type(scalar)), -1.0))
    return Probe(k.kernel, _CHAINS * _UNROLLED * _TURNS * each)
