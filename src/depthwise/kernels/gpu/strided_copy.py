"""GPU: copies between two strided views, for the few that convolution kernels cannot walk."""

from functools import reduce
from operator import mul

from depthwise.ir import GROUP, THREAD, Builder, Kernel, Scalar, cast, ceil_div
from depthwise.target import GpuTarget, Target

RANK = 4
_PER_THREAD = 8
_BITS: dict[int, Scalar] = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def groups(elements: int, group_size: int) -> int:
    return ceil_div(elements, group_size * _PER_THREAD)


def build(itemsize: int, target: Target) -> Kernel:
    """A kernel of (source, destination, *shape, *source strides, *destination strides)."""
    assert isinstance(target, GpuTarget)
    k = Builder("depthwise_copy", f"A strided copy of {itemsize}-byte elements")
    source = k.pointer("source", _BITS[itemsize])
    destination = k.pointer("destination", _BITS[itemsize], writable=True)
    shape, reads, writes = (
        [k.integer(f"{name}{axis}") for axis in range(RANK)] for name in ("size", "source_step", "destination_step")
    )
    size = k.kernel.group_size = min(256, target.max_group)
    elements = k.let("elements", reduce(mul, shape))
    with k.loop("turn", 0, _PER_THREAD) as turn:
        flat = k.let("flat", (cast(GROUP, "int64") * _PER_THREAD + turn) * size + THREAD)
        with k.when(flat < elements):
            place = k.unflatten(flat, **{f"index{axis}": shape[axis] for axis in range(RANK - 1, 0, -1)})[::-1]
            value = k.load("value", source, sum(map(mul, place, reads)))
            k.store(destination, sum(map(mul, place, writes)), value)
    return k.kernel
