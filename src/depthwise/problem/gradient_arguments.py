"""Validates the arguments of transposed convolutions and gradients, and turns them into layers."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

from depthwise.activation import IDENTITY
from depthwise.dtypes import DType, accumulator
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem import arguments
from depthwise.problem.arguments import Layer, Names, PerAxis, Settings, Shape, Spec
from depthwise.problem.layer import Axis

# Gradients share the forward call's checks, but have other arguments.
INPUT_GRADIENT_NAMES = Names(x="grad", x_shape="input_shape is", x_owner="the input's")
WEIGHT_GRADIENT_NAMES = Names(w="weight_shape", w_shape="weight_shape is")


def parse_shape(shape: Any, name: str) -> Shape:
    # Calls are remembered by their options' text, which an iterator's would not tell apart.
    if not isinstance(shape, tuple | list):
        raise ArgumentTypeError(f"{name} is of type {type(shape).__name__}; give a tuple, such as an array's .shape")
    return arguments.parse_shape(shape, name)


def _check_gradient(layer: Layer, grad: Spec) -> None:
    if grad.shape != layer.out_shape:
        raise ArgumentError(
            f"grad has shape {grad.shape}, but the convolution's result has {layer.out_shape}; "
            "give the shapes, stride, padding, dilation and layout of the forward call"
        )


@functools.lru_cache(maxsize=1024)
def input_gradient(settings: Settings, grad: Spec, w: Spec, input_shape: Shape, bias: Spec | None = None) -> Layer:
    """The layer that takes the gradient of a convolution's result back to its input, and adds any bias."""
    forward = arguments.describe(replace(settings, activation=IDENTITY), Spec(input_shape, grad.dtype), w, None)
    _check_gradient(forward, grad)
    walks = [
        replace(axis, size=size, outputs=outputs).transposed()
        for axis, size, outputs in zip(forward.walks, forward.size, forward.out_size, strict=True)
    ]
    fan_in = forward.problem.multiplier
    return _flipped(arguments.assemble(settings, grad, w, bias, forward.reading, walks, fan_in))


@functools.lru_cache(maxsize=1024)
def weight_gradient(settings: Settings, x: Spec, grad: Spec, w: Spec, bias_dtype: DType | None) -> Layer:
    """`w` and `bias_dtype` describe the results."""
    if grad.dtype != x.dtype:
        raise ArgumentTypeError(f"grad has type {grad.dtype} and x has {x.dtype}; convert one to the other's")
    allowed = dict.fromkeys([x.dtype, accumulator(x.dtype)])
    for dtype in (w.dtype, bias_dtype or w.dtype):
        if dtype not in allowed:
            raise ArgumentTypeError(f"dtype is {dtype} and x has {x.dtype}; ask for {' or '.join(allowed)}")
    layer = arguments.describe(settings, x, w, None)
    _check_gradient(layer, grad)
    return replace(layer, problem=replace(layer.problem, bias_dtype=bias_dtype, computes="weight_gradient"))


def parse_groups(groups: Any) -> int | None:
    if isinstance(groups, bool) or not (groups is None or hasattr(groups, "__index__")):
        raise ArgumentTypeError(f"groups is {groups!r}; give an int, or None for one group for each input channel")
    return None if groups is None else operator.index(groups)


@functools.lru_cache(maxsize=1024)
def transposed(
    settings: Settings, x: Spec, w: Spec, bias: Spec | None, output_padding: PerAxis, groups: int | None
) -> Layer:
    if settings.padding == "causal":
        raise ArgumentError("padding is 'causal', which a transposed layer lacks; give the (left, right) to cut off")
    sizes = arguments.named_sizes(settings, x.shape, w.shape)[1]
    channels = sizes["C"]
    if groups is None:
        groups = channels
    if groups < 1 or channels % groups:
        raise ArgumentError(f"groups is {groups}; it must divide x's {channels} channels")
    is_channels_first = settings.layout == "NCHW" and len(w.shape) == settings.rank + 2
    if settings.weight_form is None and is_channels_first and w.shape[0] == channels and w.shape[1] > 1:
        settings = replace(settings, weight_form="CMHW")
    biases = math.prod(bias.shape) if bias and groups == channels else None
    reading = arguments.read_weights(settings, x, w, groups, biases)
    if groups < channels and reading.multiplier * groups != channels:
        raise ArgumentError(
            f"w has shape {w.shape}; with groups={groups} it must have one filter for each of x's {channels} channels"
        )
    walks = [
        _transposed_walk(settings, index, sizes[name], reading.taps[index], output_padding[index])
        for index, name in enumerate(settings.spatial_names)
    ]
    return _flipped(arguments.assemble(settings, x, w, bias, reading, walks, channels // groups))


def _transposed_walk(settings: Settings, index: int, size: int, taps: int, extra: int) -> Axis:
    stride, dilation = settings.stride[index], settings.dilation[index]
    if isinstance(settings.padding, str):
        forward = arguments.walk(settings, index, size * stride, taps)
        return replace(forward, size=size * stride + extra).transposed()
    whole, cut = (size - 1) * stride + (taps - 1) * dilation + 1 + extra, settings.padding[index]
    if sum(cut) >= whole:
        extent = settings.extent_name(index)
        raise ArgumentError(f"padding cuts {cut} from a result whose {extent} is {whole}; cut at most {whole - 1}")
    return Axis(whole - sum(cut), size, taps, stride, dilation if taps > 1 else 1, cut[0]).transposed()


def _flipped(layer: Layer) -> Layer:
    return replace(layer, problem=replace(layer.problem, is_flipped=True))
