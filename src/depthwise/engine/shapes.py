"""Once a layer has met a few image sizes, any new one goes to a kernel that takes its size at run time."""

import itertools
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

from depthwise.engine import replay
from depthwise.errors import ArgumentError
from depthwise.problem.layer import FULL_ALIGNMENT, Axis, Problem
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Launch
from depthwise.selection import results
from depthwise.target import GpuTarget

SIZES_VARIABLE = "DEPTHWISE_SPECIALIZED_SIZES"
# With the four pads that "same" has under a stride of 2, a layer compiles eight kernels at most.
_SPECIALISED_SIZES = 4
_REMEMBERED_LAYERS = 4096
# After this many calls, a size has shown that it will repay a kernel of its own, as a feature pyramid's levels do.
_HOT_CALLS = 200
_MOST_HOT_SIZES = 32


@dataclass
class _Sizes:
    """What one layer has met."""

    # The (height, width, output height, output width) that have kernels of their own.
    own: list[tuple[int, ...]] = field(default_factory=list)
    # The outputs that its generic kernels are chosen for. It is settled once, as a change would compile them again.
    typical: tuple[float, ...] | None = None


_met: dict[tuple[Problem, Runtime], _Sizes] = {}


def forget() -> None:
    _met.clear()


def _most_sizes() -> int:
    text = os.environ.get(SIZES_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"{SIZES_VARIABLE} is {text!r}; set it to a whole number, or unset it")
    return int(text or _SPECIALISED_SIZES)


def _layer_of(problem: Problem) -> Problem:
    """Less all that the size of an image may decide."""
    rows, cols = (replace(axis.with_runtime_size(), pad=0) for axis in (problem.rows, problem.cols))
    return replace(problem, rows=rows, cols=cols, access=replace(problem.access, alignment=FULL_ALIGNMENT, wide=False))


def any_size(axis: Axis, outputs: float) -> Axis:
    # One of a few values, so that processes agree; and just past a round one, so that large tiles show their waste.
    power = min(max(round(math.log2(outputs / 1.25)), 3), 8)
    return replace(axis.with_runtime_size(), typical=5 * 2**power // 4 + 1)


def generic(problem: Problem, runtime: Runtime, out_height: float, out_width: float) -> Problem:
    """The layer for images of any size, with tiles that suit outputs of about this one."""
    access = problem.access
    if isinstance(runtime.target, GpuTarget):
        # Only the alignment that every size has, or each class of sizes would need a kernel.
        pixel = math.gcd(problem.x_pitch, problem.y_pitch) if problem.layout == "NHWC" else 1
        access = replace(access, alignment=math.gcd(access.alignment, pixel * problem.itemsize))
    rows, cols = any_size(problem.rows, out_height), any_size(problem.cols, out_width)
    return replace(problem, rows=rows, cols=cols, access=access)


def _size_of(problem: Problem) -> tuple[int, ...]:
    rows, cols = problem.rows, problem.cols
    return rows.nominal_size, cols.nominal_size, rows.nominal_outputs, cols.nominal_outputs


def watched(launch: Launch, problem: Problem, runtime: Runtime) -> Launch:
    """A generic kernel's launch for `problem`, which makes way for a specialised one if it is repeated often."""
    calls = itertools.count(1)

    def counted(*arguments: Any) -> None:
        launch(*arguments)
        if next(calls) == _HOT_CALLS and _most_sizes():
            met = _met.setdefault((_layer_of(problem), runtime), _Sizes()).own
            if len(met) < _most_sizes() + _MOST_HOT_SIZES:
                met.append(_size_of(problem))
                replay.forget()

    return counted


def meet(problem: Problem, runtime: Runtime) -> Problem:
    """Note a call's size, and give the problem whose kernel is to serve it."""
    if problem.cols.size is None:
        return problem
    if len(_met) >= _REMEMBERED_LAYERS:
        _met.clear()
    met, size = _met.setdefault((_layer_of(problem), runtime), _Sizes()), _size_of(problem)
    if size not in met.own and len(met.own) < _most_sizes():
        met.own.append(size)
    if size in met.own or results.find(problem, runtime):
        return problem
    if met.typical is None:
        known = met.own or [size]
        met.typical = tuple(math.exp(sum(math.log(each[axis]) for each in known) / len(known)) for axis in (2, 3))
    return generic(problem, runtime, *met.typical)
