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

SINK_BYTES, LINE_BYTES = 128, 64
_CHAINS, _UNROLLED, _ITERATIONS = 12, 16, 64
_PREFETCHED_LINES = 32


def _group_size(target: GpuTarget) -> int:
    return min(256, target.max_group)


@dataclass(frozen=True)
class CopyProbe(Recipe[GpuTarget]):
    target: GpuTarget

    name = "copy_probe"

    @property
    def bytes_per_item(self) -> int:
        """Return the bytes that are read plus those that are written."""
        return 32 * _group_size(self.target) * self.vectors

    @property
    def vectors(self) -> int:
        """Count a thread's vectors. NVIDIA's OpenGL ES starts groups too slowly to keep memory busy with one."""
        return 4 if self.target.masks_loads else 1

    def lower(self, sizes: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        into.launch(self, sizes, (), sizes * self.bytes_per_item / 32, arrays)

    def build(self) -> Kernel:
        k = Builder("depthwise_copy_probe", "A plain copy")
        source, destination = k.pointer("source", "float32"), k.pointer("destination", "float32", writable=True)
        k.kernel.group_size = _group_size(self.target)
        index = k.let("index", cast(GROUP, "int64") * (self.bytes_per_item // 8) + THREAD * 4)
        starts = [index + 4 * k.kernel.group_size * vector for vector in range(self.vectors)]
        for start, value in zip(starts, [k.load("value", source, start, 4) for start in starts], strict=True):
            k.store(destination, start, value)
        return k.kernel


@dataclass(frozen=True)
class StreamProbe(Recipe[CpuTarget]):
    """Reads one array and writes another, in a layer's proportion. A CPU reads faster than it writes."""

    target: CpuTarget
    reads: int  # the cache lines that one item reads
    writes: int
    prefetches: bool

    name = "stream_probe"

    def lower(self, sizes: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        # So many cycles bring in every thread that is allowed.
        into.launch(self, sizes, (), 2**40, arrays)

    def build(self) -> Kernel:
        k, line = Builder("depthwise_stream_probe", "Reads and writes in order"), LINE_BYTES // 4
        source, destination = k.pointer("source", "int32"), k.pointer("destination", "int32", writable=True)
        lanes = self.target.integer_bytes // 4
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            read, written = k.offset("read", source, item * (self.reads * line)), item * (self.writes * line)
            values = [k.load("value", read, start, lanes) for start in range(0, self.reads * line, lanes)]
            starts = range(0, self.writes * line, lanes)
            for place, start in enumerate(starts):
                k.store(destination, written + start, reduce(add, values[place % len(values) :: len(starts)]))
            if self.prefetches:
                for pointer, first, count in ((read, 0, self.reads), (destination, written, self.writes)):
                    for start in range(0, count * line, line):
                        k.prefetch(pointer, first + start + _PREFETCHED_LINES * line)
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
