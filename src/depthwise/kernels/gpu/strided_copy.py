"""Copies between two strided views on a GPU, for the few views that convolution kernels cannot read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import GROUP, THREAD, Builder, Kernel, Scalar, cast, ceil_div
from depthwise.kernels.recipe import Recipe
from depthwise.target import GpuTarget

# A view with few axes gets unit ones, so that one kernel serves all but volumes.
LEAST_RANK, MOST_RANK = 4, 5
_PER_THREAD = 8
_BITS: dict[int, Scalar] = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


@dataclass(frozen=True)
class StridedCopy(Recipe[GpuTarget]):
    """Its sizes are the shape, the source's strides and the destination's, each with `rank` values in elements."""

    target: GpuTarget
    itemsize: int
    rank: int = LEAST_RANK

    name = "copy"

    @property
    def group_size(self) -> int:
        return min(256, self.target.max_group)

    def lower(self, sizes: Sequence[int], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        into.launch(self, ceil_div(math.prod(sizes[: self.rank]), self.group_size * _PER_THREAD), sizes, 0, arrays)

    def build(self) -> Kernel:
        k = Builder("depthwise_copy", f"A strided copy of {self.itemsize}-byte elements")
        source = k.pointer("source", _BITS[self.itemsize])
        destination = k.pointer("destination", _BITS[self.itemsize], writable=True)
        shape, reads, writes = (
            [k.integer(f"{name}{axis}") for axis in range(self.rank)]
            for name in ("size", "source_step", "destination_step")
        )
        size = k.kernel.group_size = self.group_size
        elements = k.let("elements", reduce(mul, shape))
        with k.loop("iteration", 0, _PER_THREAD) as iteration:
            flat = k.let("flat", (cast(GROUP, "int64") * _PER_THREAD + iteration) * size + THREAD)
            with k.when(flat < elements):
                place = k.unflatten(flat, **{f"index{axis}": shape[axis] for axis in range(self.rank - 1, 0, -1)})[::-1]
                value = k.load("value", source, sum(map(mul, place, reads)))
                k.store(destination, sum(map(mul, place, writes)), value)
        return k.kernel
