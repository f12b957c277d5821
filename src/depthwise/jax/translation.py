"""Finds the depthwise layer in one of `jax.lax`'s convolutions, and computes that convolution with the engine's calls.

JAX writes a layer's gradients as convolutions too. That of the input has `lhs_dilation` for the layer's stride, and
sums each group's channels into one. That of the weights has `batch_group_count` groups, and sums over the batch.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from depthwise import dtypes
from depthwise.jax.calls import LARGEST_RANK, Call, Computes
from depthwise.problem.arguments import LARGEST_STEP, Shape
from depthwise.problem.layer import WeightOrder

Params: TypeAlias = Mapping[str, Any]
Run: TypeAlias = Callable[[Call, Array, Array], Array]

# The most weights of one group where the filter is larger than the image. Beyond that, the "filter" is really a batch
# of images, as in JAX's derivative of a weight gradient, and nearly every product would be with padding.
_MOST_OVERHANGING_WEIGHTS = 4096


def is_depthwise(lhs: Any, rhs: Any, result: Any, params: Params) -> bool:
    """Say whether the kernels take a convolution, given the types of its arrays and the primitive's parameters."""
    sizes = (*lhs.shape, *rhs.shape, *result.shape)
    windows = [params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    steps = [step for window in windows for step in window]
    pads = [pad for pair in params["padding"] for pad in pair]
    # Sizes may be symbolic, for `jax.export`.
    if not all(isinstance(number, int | np.integer) for number in (*sizes, *steps, *pads)):
        return False
    if not 1 <= lhs.ndim - 2 <= LARGEST_RANK or 0 in sizes:
        return False
    # JAX finds these mistakes only when it lowers its own convolution.
    if any(len(window) != lhs.ndim - 2 for window in windows) or min(steps) < 1:
        return False
    if any(each.dtype.name not in dtypes.FLOATS for each in (lhs, rhs, result)):
        return False
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    spans = [rhs.shape[axis] * step for axis, step in zip(rhs_spec[2:], params["rhs_dilation"], strict=True)]
    if params["batch_group_count"] > 1:
        spans = [max(result.shape) * max(params["window_strides"])] if max(params["lhs_dilation"]) > 1 else []
    if max(*steps, max(map(abs, pads)) + max(spans, default=0)) > LARGEST_STEP:
        return False
    if params["batch_group_count"] > 1:
        return True
    groups = params["feature_group_count"]
    outputs, inputs = rhs.shape[rhs_spec[0]] // groups, rhs.shape[rhs_spec[1]]
    image, taps = (
        math.prod(each.shape[axis] for axis in spec[2:]) for each, spec in ((lhs, lhs_spec), (rhs, rhs_spec))
    )
    return groups > 1 and 1 in (inputs, outputs) and (taps <= image or taps * outputs <= _MOST_OVERHANGING_WEIGHTS)


class _Walk(NamedTuple):
    """How a forward layer's filter moves along each axis. The padding before the image may be negative."""

    size: Shape
    out_size: Shape
    taps: Shape
    stride: Shape
    dilation: Shape
    before: Shape

    def fitted(self) -> tuple[list[tuple[int, int]], tuple[tuple[int, int], ...]]:
        """Return the part of each axis that the engine is given, and that part's padding, which is not negative."""
        parts, padding = [], []
        for size, outputs, taps, stride, dilation, before in zip(*self, strict=True):
            reach = (outputs - 1) * stride + (taps - 1) * dilation + 1 - before
            # An unread edge may stay if it is too short for another output.
            parts.append((max(-before, 0), size if reach > size - stride else reach))
            padding.append((max(before, 0), max(reach - size, 0)))
        return parts, tuple(padding)


class _Engine(NamedTuple):
    """Makes calls in one layout, on arrays whose axes are those of `Call.shape`."""

    run: Run
    channels_last: bool
    weight_order: WeightOrder

    def compute(self, computes: Computes, first: Array, second: Array, channels: int, walk: _Walk) -> Array:
        filters, dtype = second.shape[computes == "weight_gradient"], dtypes.parse(first.dtype, "lhs")
        parts, padding = walk.fitted()
        counts = (first.shape[0], channels, filters // channels)
        whole = Call(computes, dtype, dtype, self.channels_last, self.weight_order, *counts, *walk[:5], padding)
        call = whole._replace(size=tuple(stop - start for start, stop in parts))
        if min(call.size) <= 0:
            return jnp.zeros(whole.shape(whole.roles[2]), first.dtype)
        if call == whole:
            return self.run(call, first, second)
        if computes == "input_gradient":
            edges = [(start, size - stop) for (start, stop), size in zip(parts, walk.size, strict=True)]
            return jnp.pad(self.run(call, first, second), [(0, 0), (0, 0), *edges])
        return self.run(call, first[(..., *(slice(*part) for part in parts))], second)


class _Window(NamedTuple):
    """The geometry of one of `jax.lax`'s convolutions."""

    out_size: Shape
    strides: Shape
    before: Shape
    lhs_dilation: Shape
    rhs_dilation: Shape


def convolve(run: Run, lhs: Array, rhs: Array, result: Any, params: Params) -> Array:
    """Compute a convolution that `is_depthwise`. `result` has the shape and the type that it must have."""
    # The transposes here and those around each call cancel, if the arrays lie in an order that the engine takes.
    order = np.argsort(params["dimension_numbers"].lhs_spec[2:])
    lhs_axes, rhs_axes, out_axes = ((*spec[:2], *(spec[2 + i] for i in order)) for spec in params["dimension_numbers"])
    before = [pair[0] for pair in params["padding"]]
    geometry = (params["window_strides"], before, params["lhs_dilation"], params["rhs_dilation"])
    out_size = tuple(int(result.shape[axis]) for axis in out_axes[2:])
    window = _Window(out_size, *(tuple(int(each[i]) for i in order) for each in geometry))
    dtype = lhs.dtype if lhs.dtype == result.dtype else _wider(lhs.dtype, result.dtype)
    lhs, rhs = lhs.astype(dtype).transpose(lhs_axes), rhs.astype(dtype).transpose(rhs_axes)
    if params["batch_group_count"] > 1:
        engine = _Engine(run, lhs_axes[0] > lhs_axes[2], "taps" if out_axes[1] > out_axes[2] else "channels")
        out = _by_batch_groups(engine, lhs.swapaxes(0, 1), rhs.swapaxes(0, 1), int(params["batch_group_count"]), window)
    else:
        engine = _Engine(run, lhs_axes[1] > lhs_axes[2], "taps" if rhs_axes[0] > rhs_axes[2] else "channels")
        out = _by_feature_groups(engine, lhs, rhs, window)
    return out.transpose(np.argsort(out_axes)).astype(result.dtype)


def _wider(first: Any, second: Any) -> Any:
    return np.float64 if np.float64 in (first, second) else np.float32


def _reversed(filters: Array) -> Array:
    return lax.rev(filters, range(2, filters.ndim))


def _mirrored(taps: Shape, dilation: Shape, before: Shape) -> Shape:
    """Return the padding before the image of a layer's transpose."""
    return tuple((count - 1) * step - pad for count, step, pad in zip(taps, dilation, before, strict=True))


def _by_feature_groups(engine: _Engine, lhs: Array, rhs: Array, window: _Window) -> Array:
    channels, (outputs, inputs), taps = lhs.shape[1], rhs.shape[:2], rhs.shape[2:]
    if inputs == 1 and max(window.lhs_dilation) == 1:
        walk = _Walk(lhs.shape[2:], window.out_size, taps, window.strides, window.rhs_dilation, window.before)
        return engine.compute("output", lhs, rhs, channels, walk)
    # This is the input gradient of a layer whose filters are these, reversed.
    if outputs > channels:
        lhs = jnp.repeat(lhs, outputs // channels, axis=1)
    unstrided = tuple((size - 1) * stride + 1 for size, stride in zip(window.out_size, window.strides, strict=True))
    before = _mirrored(taps, window.rhs_dilation, window.before)
    walk = _Walk(unstrided, lhs.shape[2:], taps, window.lhs_dilation, window.rhs_dilation, before)
    out = engine.compute("input_gradient", lhs, _reversed(rhs).reshape(-1, 1, *taps), outputs, walk)
    return lax.slice(out, (0,) * out.ndim, out.shape, (1, 1, *window.strides))


def _by_batch_groups(engine: _Engine, x: Array, grad: Array, groups: int, window: _Window) -> Array:
    taps, dilation = window.out_size, window.strides
    if max(window.lhs_dilation) > 1 and max(window.rhs_dilation) == 1:
        # A transposed layer's weight gradient is that of the plain layer, with the two arrays in each other's roles.
        before = _mirrored(taps, dilation, window.before)
        walk = _Walk(grad.shape[2:], x.shape[2:], taps, window.lhs_dilation, dilation, before)
        out = _reversed(_correlate(engine, grad, x, groups, walk))
        out = out.reshape(groups, -1, x.shape[1] // groups, *taps).swapaxes(1, 2)
    else:
        if max(window.lhs_dilation) > 1:
            gaps = [(0, 0, step - 1) for step in (1, 1, *window.lhs_dilation)]
            x = lax.pad(x, np.zeros((), x.dtype), gaps)
        walk = _Walk(x.shape[2:], grad.shape[2:], taps, window.rhs_dilation, dilation, window.before)
        out = _correlate(engine, x, grad, groups, walk)
    if x.shape[1] == groups:
        return out.reshape(-1, 1, *taps).swapaxes(0, 1)
    return out.reshape(groups, x.shape[1] // groups, -1, *taps).swapaxes(0, 1).reshape(-1, grad.shape[1], *taps)


def _correlate(engine: _Engine, x: Array, grad: Array, groups: int, walk: _Walk) -> Array:
    """Return the weight gradient for each of x's channels and each of the gradient's channels in the same group."""
    if x.shape[1] > groups:
        grouped = grad.reshape(len(grad), groups, 1, -1, *walk.out_size)
        grad = jnp.repeat(grouped, x.shape[1] // groups, axis=2).reshape(len(grad), -1, *walk.out_size)
    return engine.compute("weight_gradient", x, grad, x.shape[1], walk)
