"""Cuts a call into chunks that each fit one launch: OpenGL ES binds only so many bytes, and GPUs so many threads."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from depthwise.dtypes import ITEMSIZE
from depthwise.engine import specialize
from depthwise.errors import ArgumentError
from depthwise.executable import Ref
from depthwise.ir import ceil_div
from depthwise.kernels import Schedule, Sizes, TunableRecipe
from depthwise.kernels.common.fused import fusion_of
from depthwise.problem.layer import Axis, Problem
from depthwise.problem.operands import Extent, Operand
from depthwise.target import GpuTarget, Target

# Some drivers count a launch's threads in 32 bits.
_MOST_THREADS = 2**31 - 1


class Chunk(NamedTuple):
    recipe: TunableRecipe[Any]
    sizes: Sizes
    arrays: Mapping[str, Ref]


class _Cut(NamedTuple):
    problem: Problem
    sizes: Sizes
    skips: Mapping[Extent, int]  # the elements that it begins after, in the operands of each extent


def chunks(recipe: TunableRecipe[Any], sizes: Sizes, arrays: Mapping[str, Ref], target: Target) -> Iterator[Chunk]:
    """Yield the call itself if it fits, or else its parts. Part of an image keeps the schedule where it can."""
    cuts = _for_bindings(recipe.problem, sizes, target) or _for_scratch(recipe, sizes) or _halves(recipe, sizes)
    if not cuts:
        yield Chunk(recipe, sizes, arrays)
    for problem, part, skips in cuts:
        own, operands = recipe, recipe.problem.operands
        if problem != recipe.problem:
            schedule = None if recipe.unsupported_reason(problem, recipe.target) else Schedule(recipe.name)
            own = specialize.cheapest(problem, target, schedule)
        moved = {each.name: arrays[each.name].advanced(_skipped_bytes(each, skips)) for each in operands}
        yield from chunks(own, part, moved, target)


def span_bytes(operand: Operand, problem: Problem, sizes: Sizes) -> int:
    """Return the bytes that an operand spans in a call."""
    if operand.is_image:
        which = operand.extent == "output"
        between = abs((sizes.x_image, sizes.y_image)[which]) * problem.itemsize
        return (sizes.batch - 1) * between + _image_bytes(problem, sizes)[which] if sizes.batch else 0
    return problem.length(operand) * ITEMSIZE[operand.dtype]


def _skipped_bytes(operand: Operand, skips: Mapping[Extent, int]) -> int:
    return skips.get(operand.extent, 0) * ITEMSIZE[operand.dtype]


def _batches(problem: Problem, sizes: Sizes, count: int) -> list[_Cut]:
    return [
        _Cut(
            problem,
            sizes._replace(batch=min(count, sizes.batch - first)),
            {"input": first * sizes.x_image, "output": first * sizes.y_image},
        )
        for first in range(0, sizes.batch, count)
    ]


def _for_scratch(recipe: TunableRecipe[Any], sizes: Sizes) -> list[_Cut]:
    """Take overlapping or reversed images singly if a prologue must store its result with the strides of x."""
    problem = recipe.problem
    is_regular = sizes.batch == 1 or sizes.x_image * problem.itemsize >= _image_bytes(problem, sizes)[0]
    return [] if is_regular or not fusion_of(problem, recipe.target).before else _batches(problem, sizes, 1)


def _halves(recipe: TunableRecipe[Any], sizes: Sizes) -> list[_Cut]:
    """A weight gradient is never halved, since its recipe splits the batch among a bounded number of groups."""
    if sizes.batch == 1 or recipe.problem.computes != "output":
        return []
    group = recipe.target.max_group if isinstance(recipe.target, GpuTarget) else 1
    fits = sizes.batch <= recipe.largest_batch and recipe.work(sizes) * group <= _MOST_THREADS
    return [] if fits else _batches(recipe.problem, sizes, ceil_div(sizes.batch, 2))


def limit(target: Target) -> int | None:
    return target.array_bytes if isinstance(target, GpuTarget) else None


def check_size(name: str, nbytes: int, target: Target, advice: str = "use another device") -> None:
    most = limit(target)
    if most and nbytes > most:
        raise ArgumentError(f"{name} takes {nbytes} bytes, and a kernel on this device can reach {most}; {advice}")


def _image_bytes(problem: Problem, sizes: Sizes) -> tuple[int, int]:
    """Return the bytes that one image of x spans, and one of y."""
    x, y = sizes.pixels * problem.x_pitch, sizes.out_pixels * problem.y_pitch
    return x * problem.itemsize, y * problem.itemsize


def _images_at_once(problem: Problem, sizes: Sizes, most: int) -> int:
    counts = [sizes.batch]
    for nbytes, step in zip(_image_bytes(problem, sizes), (sizes.x_image, sizes.y_image), strict=True):
        if nbytes > most:
            return 0
        if step:  # a binding reaches only forwards
            counts.append(1 + max(0, (most - nbytes) // (step * problem.itemsize)))
    return min(counts)


def _check_geometry(problem: Problem, sizes: Sizes, target: Target) -> None:
    check_size("the filter", problem.filters * problem.taps * ITEMSIZE[problem.weight_dtype], target)
    terms, turns = problem.taps * problem.fan_in, target.loop_turns if isinstance(target, GpuTarget) else None
    if turns and terms > turns and problem.computes == "output":
        raise ArgumentError(f"each output sums {terms} taps, and this device's loops allow {turns}; use another device")
    for axis, outputs in zip(problem.axes, (sizes.out_depth, sizes.out_height, sizes.out_width), strict=True):
        # Finding a transposed layer's first tap multiplies two numbers below its stride, unless its dilation is 1.
        has_large_product = axis.spread > 2**16 and axis.dilation > 1
        if outputs * axis.stride + axis.span + abs(axis.pad) + axis.spread >= 2**31 or has_large_product:
            raise ArgumentError(f"an axis ({axis}) needs 64-bit integers, which this device lacks; use another device")


def _for_bindings(problem: Problem, sizes: Sizes, target: Target) -> list[_Cut]:
    """Return nothing if the device can bind the call's arrays as they are. A part may need cutting again."""
    most = limit(target)
    if not most:
        return []
    _check_geometry(problem, sizes, target)
    count = _images_at_once(problem, sizes, most)
    if count == sizes.batch:
        return []
    if sizes.batch > 1:
        return _batches(problem, sizes, max(1, count))
    cuts = list((_strips if problem.layout == "NHWC" else _planes)(problem, sizes, most))
    if not cuts:
        check_size(
            "one image", max(_image_bytes(problem, sizes)), target, "convolve it in parts, or use another device"
        )
    return cuts


def _within_image(problem: Problem, sizes: Sizes, skips: Mapping[Extent, int]) -> _Cut:
    """Return a part of an image, whose arrays may be less well aligned than the whole's."""
    images, others = (
        [_skipped_bytes(each, skips) for each in problem.operands if each.is_image == wanted]
        for wanted in (True, False)
    )
    access = replace(
        problem.access,
        alignment=math.gcd(problem.access.alignment, *images),
        weight_alignment=math.gcd(problem.access.weight_alignment, *others),
    )
    return _Cut(replace(problem, access=access), sizes, skips)


def _part(axis: Axis, size: int, first: int, outputs: int) -> tuple[Axis, int, int]:
    """Return the walk that gives some of an axis's outputs, its first input, and how many it reads."""
    start = first * axis.stride - axis.pad
    low = min(max(0, ceil_div(start, axis.spread)), size - 1)
    high = min(max(low, (start + (outputs - 1) * axis.stride + axis.span - 1) // axis.spread), size - 1)
    pad = low * axis.spread - start
    if pad < 0:  # every window lies beyond the image; they may as well lie before it, which more schedules take
        pad = (outputs - 1) * axis.stride + axis.span
    part = replace(axis, size=high + 1 - low, outputs=outputs, pad=pad)
    return part.with_runtime_size() if axis.size is None else part, low, high + 1 - low


def _strips(problem: Problem, sizes: Sizes, most: int) -> Iterator[_Cut]:
    """Cut an NHWC image along its outermost axis that has more than one input or output."""
    name, extent = ("cols", "width") if sizes.height == sizes.out_height == 1 else ("rows", "height")
    if max(sizes.depth, sizes.out_depth) > 1:
        name = extent = "depth"
    axis, size, outputs = getattr(problem, name), getattr(sizes, extent), getattr(sizes, f"out_{extent}")
    x_bytes, y_bytes = _image_bytes(problem, sizes)
    x_step, y_step = x_bytes // size, y_bytes // outputs
    count = min(most // y_step, ((most // x_step - 1) * axis.spread + 1 - axis.span) // axis.stride + 1)
    for first in range(0, outputs, count) if count > 0 else ():
        made = min(count, outputs - first)
        part, low, read = _part(axis, size, first, made)
        walk: dict[str, Any] = {name: part}
        strip = replace(problem, **walk), sizes._replace(**{extent: read, f"out_{extent}": made})
        yield _within_image(
            *strip, {"input": low * x_step // problem.itemsize, "output": first * y_step // problem.itemsize}
        )


def _planes(problem: Problem, sizes: Sizes, most: int) -> Iterator[_Cut]:
    """Cut an NCHW image by channels, if their weights lie together and they have no table."""
    if problem.weight_order != "channels" or problem.scaling or problem.computes == "weight_gradient":
        return
    runs = problem.channels // problem.fan_in
    x_step, y_step = (nbytes // runs for nbytes in _image_bytes(problem, sizes))
    steps: dict[Extent, int] = {
        "input": x_step // problem.itemsize,
        "output": y_step // problem.itemsize,
        "weights": problem.filters // runs * problem.taps,
        "input_channels": problem.fan_in,
        "output_channels": problem.multiplier,
    }
    count = most // max(x_step, y_step)
    for first in range(0, runs, count) if count else ():
        part = replace(problem, channels=min(count, runs - first) * problem.fan_in)
        yield _within_image(part, sizes, {extent: first * step for extent, step in steps.items()})
