"""The gradients of a convolution, and transposed convolution, on any arrays."""

from typing import Any

import numpy as np

from depthwise import dtypes
from depthwise.activation import Activation
from depthwise.engine.functions import Options, convolve, correlate
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Layer, Spec
from depthwise.runtimes import Device


def conv_transpose2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    layout: str = "NHWC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """A depthwise transposed convolution: the input gradient of `conv2d` with the same weights and settings.

    Along each axis the result has (size − 1)·stride + (taps − 1)·dilation + 1 + output_padding values, less the
    padding; with "same", size·stride + output_padding.
    w: as for `conv2d`, and for NCHW also PyTorch's (C, M, KH, KW).
    groups: if fewer than x's channels, each run of channels / groups of them is summed into one output channel.
    """
    options = (2, stride, padding, dilation, False, layout, weight_layout, activation, None, output_padding, groups)
    return convolve(x, w, bias, out, _transposed, options, device)


def conv_transpose1d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    layout: str = "NLC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """As `conv_transpose2d`, along one axis."""
    options = (1, stride, padding, dilation, False, layout, weight_layout, activation, None, output_padding, groups)
    return convolve(x, w, bias, out, _transposed, options, device)


def conv2d_input_gradient(
    grad: Any,
    w: Any,
    input_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    weight_layout: str | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `conv2d`'s input, from `grad`, that of its result. The settings are the forward call's."""
    options = (2, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, input_shape)
    return _convolve_gradient(grad, w, out, options, device)


def conv1d_input_gradient(
    grad: Any,
    w: Any,
    input_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NLC",
    weight_layout: str | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """As `conv2d_input_gradient`, for `conv1d`."""
    options = (1, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, input_shape)
    return _convolve_gradient(grad, w, out, options, device)


def conv2d_weight_gradient(
    x: Any,
    grad: Any,
    weight_shape: Any,
    *,
    bias: bool = False,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    weight_layout: str | None = None,
    dtype: Any = None,
    device: str | Device | None = None,
) -> Any:
    """The gradient of `conv2d`'s weights; with `bias=True`, the pair of that and the bias's.

    The sums are made in float32 (for float64 data, float64) and in a fixed order, so every run gives the same bits.
    dtype: the results' type, which is x's by default; for 16-bit data it may be float32.
    """
    options = (2, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, weight_shape, bias, dtype)
    return correlate(x, grad, _weight_gradient, options, device)


def conv1d_weight_gradient(
    x: Any,
    grad: Any,
    weight_shape: Any,
    *,
    bias: bool = False,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NLC",
    weight_layout: str | None = None,
    dtype: Any = None,
    device: str | Device | None = None,
) -> Any:
    """As `conv2d_weight_gradient`, for `conv1d`."""
    options = (1, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, weight_shape, bias, dtype)
    return correlate(x, grad, _weight_gradient, options, device)


def _transposed(options: Options, x: Spec, w: Spec, bias: Spec | None) -> Layer:
    settings = arguments.parse_settings(*options[:-2])
    extra = arguments.per_axis("output_padding", options[-2], settings.rank, least=0)
    return gradient_arguments.transposed(settings, x, w, bias, extra, gradient_arguments.parse_groups(options[-1]))


def _convolve_gradient(grad: Any, w: Any, out: Any, options: Options, device: str | Device | None) -> Any:
    try:
        return convolve(grad, w, None, out, _input_gradient, options, device)
    except (ArgumentError, ArgumentTypeError) as error:
        gradient_arguments.reword(error, gradient_arguments.X_IS_GRAD)
        raise


def _input_gradient(options: Options, grad: Spec, w: Spec, bias: Spec | None) -> Layer:
    settings = arguments.parse_settings(*options[:-1])
    input_shape = gradient_arguments.parse_shape(options[-1], "input_shape")
    try:
        return gradient_arguments.input_gradient(settings, grad, w, input_shape)
    except ArgumentError as error:
        gradient_arguments.reword(error, gradient_arguments.X_IS_A_SHAPE)
        raise


def _weight_gradient(options: Options, x: Spec, grad: Spec) -> tuple[Layer, Spec]:
    settings, (weight_shape, bias, dtype) = arguments.parse_settings(*options[:-3]), options[-3:]
    if not isinstance(bias, bool | np.bool_):
        raise ArgumentTypeError(f"bias is of type {type(bias).__name__}; give True to get its gradient too, or False")
    wanted = x.dtype if dtype is None else dtypes.parse(dtype, "dtype")
    w = Spec(gradient_arguments.parse_shape(weight_shape, "weight_shape"), wanted)
    try:
        return gradient_arguments.weight_gradient(settings, x, grad, w, wanted if bias else None), w
    except ArgumentError as error:
        gradient_arguments.reword(error, gradient_arguments.W_IS_A_SHAPE)
        raise
