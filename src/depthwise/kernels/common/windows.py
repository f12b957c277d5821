"""Works out where a filter's window meets the image."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from depthwise.ir import Bool, Builder, Expr, Int, all_of, cast, ceil_div, maximum, minimum, within
from depthwise.problem.layer import Axis


def origin(axis: Axis, first: Int) -> Int:
    """Return the input from which `Axis.place` counts, for a tile that begins on a multiple of the input dilation."""
    return first * axis.stride // axis.spread - axis.lead


def meets_tap(axis: Axis, reach: Int) -> Bool:
    """Test whether a tap lies so many inputs into a window."""
    return all_of(within(reach, axis.span), axis.dilation == 1 or reach % axis.dilation < 1)


def taps_inside(k: Builder, name: str, axis: Axis, size: Int, first: Int, count: int = 1) -> tuple[Int, Int]:
    """Return the range of taps that reach the image for any of `count` outputs from `first`."""
    if axis.pad <= 0 and axis.size and axis.reach(axis.nominal_outputs) - axis.pad <= axis.size and axis.spread == 1:
        return 0, axis.taps
    source, extent = first * axis.stride - axis.pad, (size - 1) * axis.spread + 1
    low = ceil_div(maximum(-source - (count - 1) * axis.stride, 0), axis.dilation)
    high = minimum(ceil_div(maximum(extent - source, 0), axis.dilation), axis.taps)
    return k.let(f"{name}_first", low), k.let(f"{name}_stop", high)


def taps_met(k: Builder, name: str, axis: Axis, size: Int, output: Int) -> tuple[Int, Int, int]:
    """Return the start, the stop and the step of the taps that meet an input for one output."""
    low, high = taps_inside(k, name, axis, size, output)
    if axis.spread == 1:
        return low, high, 1
    # Solve output − pad + tap·dilation ≡ 0 (mod spread), which only every `common`th output can.
    common = math.gcd(axis.spread, axis.dilation)
    step = axis.spread // common
    short = k.let(f"{name}_short", axis.spread - (output + -axis.pad % axis.spread) % axis.spread)
    wide = cast(short, "int64") if isinstance(short, Expr) and step > 2**15 else short
    phase = wide // common * pow(axis.dilation // common, -1, step) % step
    first = k.let_index(f"{name}_start", low + (phase + step - low % step) % step)
    return first, k.let(f"{name}_end", high * (1 - minimum(short % common, 1))), step


@contextmanager
def each_tap(k: Builder, name: str, axis: Axis, size: Int, output: Int) -> Iterator[tuple[Int, Int]]:
    """Loop over the taps that meet an input for one output, and yield each together with that input."""
    with k.loop(name, *taps_met(k, name, axis, size, output)) as tap:
        yield tap, k.let(f"{name}_input", (output * axis.stride - axis.pad + tap * axis.dilation) // axis.spread)


def outputs_inside(axis: Axis, size: Int, first_tap: Int, count: int = 1) -> tuple[Int, Int]:
    """Return the range of outputs for which any of `count` taps from `first_tap` reaches the image.

    The stop may lie beyond the last output.
    """
    shift = first_tap * axis.dilation - axis.pad
    low = ceil_div(maximum(-shift - (count - 1) * axis.dilation, 0), axis.stride)
    return low, ceil_div(maximum(size - shift, 0), axis.stride)
