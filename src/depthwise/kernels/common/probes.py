"""Kernels that do nothing but copy, or nothing but multiply and add, to measure a device's ceilings.

The size of each is its work: a number of GPU groups, or of items on a CPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

from depthwise import dtypes, ir
from depthwise.dtypes import DType
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import GROUP, THREAD, WORK_BEGIN, WORK_END, Builder, Const, Kernel, Type, as_expr, cast
from depthwise.kernels.recipe import Recipe
from depthwise.target import CpuTarget, GpuTarget, Target

SINK_BYTES = 128
_CHAINS, _UNROLLED, _ITERATIONS = 12, 16, 64
_CPU_ELEMENTS = 256


def _group_size(target: GpuTarget) -> int:
    return min(256, target.max_group)


@dataclass(frozen=True)
class CopyProbe(Recipe[Target]):
    target: Target

    name = "copy_probe"

    @property
    def bytes_per_item(self) -> int:
        """Return the bytes that are read plus those that are written."""
        return 8 * (_CPU_ELEMENTS if isinstance(self.target, CpuTarget) else 4 * _group_size(self.target))

    def lower(self, sizes: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        into.launch(self, sizes, (), sizes * self.bytes_per_item / 32, arrays)

    def build(self) -> Kernel:
        k, elements = Builder("depthwise_copy_probe", "A plain copy"), self.bytes_per_item // 8
        source, destination = k.pointer("source", "float32"), k.pointer("destination", "float32", writable=True)
        if isinstance(self.target, CpuTarget):
            lanes = self.target.vector_bytes // 4
            with k.loop("item", WORK_BEGIN, WORK_END) as item:
                for start in range(0, elements, lanes):
                    value = k.load("value", source, item * elements + start, lanes)
                    k.store(destination, item * elements + start, value)
        else:
            k.kernel.group_size = _group_size(self.target)
            index = k.let("index", cast(GROUP, "int64") * elements + THREAD * 4)
            k.store(destination, index, k.load("value", source, index, 4))
        return k.kernel


@dataclass(frozen=True)
class MultiplyAddProbe(Recipe[Target]):
    target: Target
    dtype: DType

    name = "rate_probe"

    @property
    def _uses_matrices(self) -> bool:
        return isinstance(self.target, GpuTarget) and self.target.matrix_products and dtypes.ITEMSIZE[self.dtype] == 2

    @property
    def products_per_item(self) -> int:
        if isinstance(self.target, CpuTarget):
            each = self.target.sums_per_vector(self.dtype)
        else:
            each = _group_size(self.target) * (16 * 8 * 16 // 32 if self._uses_matrices else 1)
        return _CHAINS * _UNROLLED * _ITERATIONS * each

    def lower(self, sizes: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        # `keep` is always 0, but it hides the operands from the compiler.
        into.launch(self, sizes, [0], sizes * self.products_per_item, arrays)

    def build(self) -> Kernel:
        k, target = Builder("depthwise_rate_probe", "Independent chains of multiply-adds"), self.target
        scalar = dtypes.accumulator(self.dtype)
        sink, keep = k.pointer("sink", scalar, writable=True), k.integer("keep")
        if isinstance(target, CpuTarget):
            lanes, first, stop = target.sums_per_vector(self.dtype), WORK_BEGIN * _ITERATIONS, WORK_END * _ITERATIONS
        else:
            k.kernel.group_size = _group_size(target)
            lanes, first, stop = 4 if self._uses_matrices else 1, as_expr(0), as_expr(_ITERATIONS)
        factor = k.let("factor", ir.select(keep > 0, Const(0.25, Type(scalar, lanes)), 0.5))
        sums = [k.variable(f"acc{chain}", factor + float(chain)) for chain in range(_CHAINS)]
        word = k.let("word", THREAD + 0x3C003C00) if self._uses_matrices else factor
        with k.loop("iteration", first, stop):
            for total in sums * _UNROLLED:
                if self._uses_matrices:
                    k.matrix_product(total, [word] * 4, [word] * 2, self.dtype)
                else:
                    k.assign(total, ir.multiply_add(factor, factor, total))
        # The test depends on the sums, so they cannot be skipped; being positive, they are never stored.
        result = k.let("result", reduce(add, sums))
        k.store(sink, 0, result, ir.lane(result, 0) < ir.select(keep > 0, Const(1.0, Type(scalar)), -1.0))
        return k.kernel
