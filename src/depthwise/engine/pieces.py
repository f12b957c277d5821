"""Cuts a call into launches that each see no more of an array than a device can bind, which OpenGL ES limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from depthwise.dtypes import ITEMSIZE
from depthwise.errors import ArgumentError
from depthwise.ir import ceil_div
from depthwise.kernels import Sizes
from depthwise.problem.layer import Axis, Problem
from depthwise.target import GpuTarget, Target


class Piece(NamedTuple):
    problem: Problem
    sizes: Sizes
    skips: tuple[int, int, int, int]  # bytes into x, the weights, the bias and y


def limit(target: Target) -> int | None:
    return target.array_bytes if isinstance(target, GpuTarget) else None


def check_size(name: str, nbytes: int, target: Target, advice: str = "use another device") -> None:
    most = limit(target)
    if most and nbytes > most:
        raise ArgumentError(f"{name} takes {nbytes} bytes, and a kernel on this device can reach {most}; {advice}")


def _image_bytes(problem: Problem, sizes: Sizes) -> tuple[int, int]:
    """What one image of x spans, and one of y."""
    x, y = sizes.height * sizes.width * problem.x_pitch, sizes.out_height * sizes.out_width * problem.y_pitch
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
    for axis, outputs in ((problem.rows, sizes.out_height), (problem.cols, sizes.out_width)):
        # Finding a transposed layer's first tap multiplies two numbers below its stride, unless its dilation is 1.
        has_large_product = axis.spread > 2**16 and axis.dilation > 1
        if outputs * axis.stride + axis.span + abs(axis.pad) + axis.spread >= 2**31 or has_large_product:
            raise ArgumentError(f"an axis ({axis}) needs 64-bit integers, which this device lacks; use another device")


def cut(problem: Problem, sizes: Sizes, target: Target) -> list[Piece]:
    """The call's pieces, or none if it fits as it is. A piece may need cutting again."""
    most = limit(target)
    if not most or not sizes.batch:
        return []
    _check_geometry(problem, sizes, target)
    count = _images_at_once(problem, sizes, most)
    if count == sizes.batch:
        return []
    if sizes.batch > 1:
        x_step, y_step, count = sizes.x_image * problem.itemsize, sizes.y_image * problem.itemsize, max(1, count)
        return [
            Piece(problem, sizes._replace(batch=min(count, sizes.batch - at)), (at * x_step, 0, 0, at * y_step))
            for at in range(0, sizes.batch, count)
        ]
    pieces = list((_strips if problem.layout == "NHWC" else _planes)(problem, sizes, most))
    if not pieces:
        check_size(
            "one image", max(_image_bytes(problem, sizes)), target, "convolve it in parts, or use another device"
        )
    return pieces


def _piece(problem: Problem, sizes: Sizes, x: int, w: int, bias: int, y: int) -> Piece:
    access = replace(
        problem.access,
        alignment=math.gcd(problem.access.alignment, x, y),
        weight_alignment=math.gcd(problem.access.weight_alignment, w, bias),
    )
    return Piece(replace(problem, access=access), sizes, (x, w, bias, y))


def _part(axis: Axis, size: int, first: int, outputs: int) -> tuple[Axis, int, int]:
    """The walk that gives some of an axis's outputs, its first input, and how many it reads."""
    start = first * axis.stride - axis.pad
    low = min(max(0, ceil_div(start, axis.spread)), size - 1)
    high = min(max(low, (start + (outputs - 1) * axis.stride + axis.span - 1) // axis.spread), size - 1)
    pad = low * axis.spread - start
    if pad < 0:  # every window lies beyond the image; they may as well lie before it, which more schedules take
        pad = (outputs - 1) * axis.stride + axis.span
    part = replace(axis, size=high + 1 - low, outputs=outputs, pad=pad)
    return part.with_runtime_size() if axis.size is None else part, low, high + 1 - low


def _strips(problem: Problem, sizes: Sizes, most: int) -> Iterator[Piece]:
    """An NHWC image by rows, or by columns if it has one row."""
    is_line = sizes.height == sizes.out_height == 1
    axis, size, outputs = (
        (problem.cols, sizes.width, sizes.out_width) if is_line else (problem.rows, sizes.height, sizes.out_height)
    )
    x_bytes, y_bytes = _image_bytes(problem, sizes)
    x_step, y_step = x_bytes // size, y_bytes // outputs
    count = min(most // y_step, ((most // x_step - 1) * axis.spread + 1 - axis.span) // axis.stride + 1)
    for first in range(0, outputs, count) if count > 0 else ():
        made = min(count, outputs - first)
        part, low, read = _part(axis, size, first, made)
        if is_line:
            strip = replace(problem, cols=part), sizes._replace(width=read, out_width=made)
        else:
            strip = replace(problem, rows=part), sizes._replace(height=read, out_height=made)
        yield _piece(*strip, low * x_step, 0, 0, first * y_step)


def _planes(problem: Problem, sizes: Sizes, most: int) -> Iterator[Piece]:
    """An NCHW image by channels, if their weights lie together and they have no table."""
    if problem.weight_order != "channels" or problem.scaling or problem.computes == "weight_gradient":
        return
    runs = problem.channels // problem.fan_in
    x_step, y_step = (nbytes // runs for nbytes in _image_bytes(problem, sizes))
    w_step = problem.filters // runs * problem.taps * ITEMSIZE[problem.weight_dtype]
    bias_step = problem.multiplier * ITEMSIZE[problem.bias_dtype] if problem.bias_dtype else 0
    count = most // max(x_step, y_step)
    for first in range(0, runs, count) if count else ():
        part = replace(problem, channels=min(count, runs - first) * problem.fan_in)
        yield _piece(part, sizes, first * x_step, first * w_step, first * bias_step, first * y_step)
