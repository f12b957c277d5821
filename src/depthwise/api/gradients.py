"""The gradients of a convolution, and transposed convolution, on any arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from depthwise import arrays, dtypes
from depthwise.activation import Activation
from depthwise.engine import calls
from depthwise.engine.calls import Call
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import choose_runtime
from depthwise.errors import ArgumentTypeError
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Spec
from depthwise.runtimes import Device

_transposed_calls, _input_gradient_calls, _weight_gradient_calls = (Dispatcher[calls.Entry]() for _ in range(3))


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
    """Return a transposed convolution: the input gradient of `conv2d` with the same weights and settings.

    Along each axis the result has (size − 1)·stride + (taps − 1)·dilation + 1 + output_padding values, less the
    padding; with "same", size·stride + output_padding.
    w: as for `conv2d`, and for NCHW also PyTorch's (C, M, KH, KW).
    groups: if fewer than x's channels, each run of channels / groups of them is summed into one output channel.
    """
    options = (2, stride, padding, dilation, False, layout, weight_layout, activation, None, output_padding, groups)
    return calls.run(_transposed_calls, _transposed, (*options, device), x, w, bias, out)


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
    """Do what `conv_transpose2d` does, along one axis."""
    options = (1, stride, padding, dilation, False, layout, weight_layout, activation, None, output_padding, groups)
    return calls.run(_transposed_calls, _transposed, (*options, device), x, w, bias, out)


def conv_transpose3d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    layout: str = "NDHWC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """Do what `conv_transpose2d` does, along three axes."""
    options = (3, stride, padding, dilation, False, layout, weight_layout, activation, None, output_padding, groups)
    return calls.run(_transposed_calls, _transposed, (*options, device), x, w, bias, out)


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
    """Return the gradient of `conv2d`'s input, from `grad`, that of its result. The settings are the forward call's."""
    options = (2, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, input_shape)
    return calls.run(_input_gradient_calls, _input_gradient, (*options, device), grad, w, out)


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
    """Do what `conv2d_input_gradient` does, for `conv1d`."""
    options = (1, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, input_shape)
    return calls.run(_input_gradient_calls, _input_gradient, (*options, device), grad, w, out)


def conv3d_input_gradient(
    grad: Any,
    w: Any,
    input_shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NDHWC",
    weight_layout: str | None = None,
    device: str | Device | None = None,
    out: Any = None,
) -> Any:
    """Do what `conv2d_input_gradient` does, for `conv3d`."""
    options = (3, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, input_shape)
    return calls.run(_input_gradient_calls, _input_gradient, (*options, device), grad, w, out)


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
    """Return the gradient of `conv2d`'s weights; with `bias=True`, the pair of that and the bias's.

    The sums are made in float32 (for float64 data, float64) and in a fixed order, so every run gives the same bits.
    dtype: the results' type, which is x's by default; for 16-bit data it may be float32.
    """
    options = (2, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, weight_shape, bias, dtype)
    return calls.run(_weight_gradient_calls, _weight_gradient, (*options, device), x, grad, None)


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
    """Do what `conv2d_weight_gradient` does, for `conv1d`."""
    options = (1, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, weight_shape, bias, dtype)
    return calls.run(_weight_gradient_calls, _weight_gradient, (*options, device), x, grad, None)


def conv3d_weight_gradient(
    x: Any,
    grad: Any,
    weight_shape: Any,
    *,
    bias: bool = False,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NDHWC",
    weight_layout: str | None = None,
    dtype: Any = None,
    device: str | Device | None = None,
) -> Any:
    """Do what `conv2d_weight_gradient` does, for `conv3d`."""
    options = (3, stride, padding, dilation, ceil_mode, layout, weight_layout, None, None, weight_shape, bias, dtype)
    return calls.run(_weight_gradient_calls, _weight_gradient, (*options, device), x, grad, None)


def _transposed(options: tuple[Any, ...], *given: Any) -> Call:
    x, w, bias = arrays.inspect_operands(*given)
    settings, (output_padding, groups, device) = arguments.parse_settings(*options[:-3]), options[-3:]
    extra = arguments.per_axis("output_padding", output_padding, settings.rank, least=0)
    count = gradient_arguments.parse_groups(groups)
    layer = gradient_arguments.transposed(settings, x.spec, w.spec, bias.spec if bias else None, extra, count)
    return calls.convolution(layer, device, x, w, bias)


def _input_gradient(options: tuple[Any, ...], given_grad: Any, given_w: Any) -> Call:
    grad, w, _ = arrays.inspect_operands(given_grad, given_w, None, "grad")
    settings = replace(arguments.parse_settings(*options[:-2]), names=gradient_arguments.INPUT_GRADIENT_NAMES)
    input_shape = gradient_arguments.parse_shape(options[-2], "input_shape")
    layer = gradient_arguments.input_gradient(settings, grad.spec, w.spec, input_shape)
    return calls.convolution(layer, options[-1], grad, w, None)


def _weight_gradient(options: tuple[Any, ...], given_x: Any, given_grad: Any) -> Call:
    if isinstance(given_x, list | tuple):  # lists take the type of the array beside them
        grad = arrays.inspect(given_grad, "grad", "float64")
        x = arrays.inspect(given_x, "x", grad.dtype)
    else:
        x = arrays.inspect(given_x, "x", "float64")
        grad = arrays.inspect(given_grad, "grad", x.dtype)
    settings = replace(arguments.parse_settings(*options[:-4]), names=gradient_arguments.WEIGHT_GRADIENT_NAMES)
    weight_shape, bias, dtype, device = options[-4:]
    if not isinstance(bias, bool | np.bool_):
        raise ArgumentTypeError(f"bias is of type {type(bias).__name__}; give True to get its gradient too, or False")
    wanted = x.dtype if dtype is None else dtypes.parse(dtype, "dtype")
    results = {"grad_w": Spec(gradient_arguments.parse_shape(weight_shape, "weight_shape"), wanted)}
    layer = gradient_arguments.weight_gradient(settings, x.spec, grad.spec, results["grad_w"], wanted if bias else None)
    if bias:
        results["grad_bias"] = Spec((layer.problem.filters,), wanted)
    return Call(layer, choose_runtime(x, device), {"x": x, "grad_y": grad}, results)
