"""Where a filter's window meets the image."""

from depthwise.ir import Builder, Int, ceil_div, maximum, minimum
from depthwise.problem import Axis


def taps_inside(k: Builder, name: str, axis: Axis, size: Int, first: Int, count: int = 1) -> tuple[Int, Int]:
    """The range of taps that reach the image for any of `count` outputs from `first`."""
    if axis.pad == 0 and axis.size and axis.reach(axis.nominal_outputs) <= axis.size:
        return 0, axis.taps
    source = first * axis.stride - axis.pad
    low = ceil_div(maximum(-source - (count - 1) * axis.stride, 0), axis.dilation)
    high = minimum(ceil_div(maximum(size - source, 0), axis.dilation), axis.taps)
    return k.let(f"{name}_first", low), k.let(f"{name}_stop", high)
