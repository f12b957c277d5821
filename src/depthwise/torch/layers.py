"""Checks an operator's tensors against its geometry, and describes the layer that they make."""

from dataclasses import replace

import torch

from depthwise import dtypes
from depthwise.errors import ArgumentError
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Layer, Settings, Spec
from depthwise.torch.geometry import Geometry, Sizes, WeightForm


def convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, geometry: Geometry
) -> Layer:
    _check_devices(x, weight=w, bias=bias)
    settings, data, weights = _settings(geometry), _image(x, geometry), _spec(w, "weight")
    biases, out_shape = None if bias is None else _spec(bias, "bias"), _ordered(shape, geometry)
    if not is_transposed:
        layer = arguments.describe(settings, data, weights, biases)
    elif w.shape[1] == 1:
        layer = gradient_arguments.input_gradient(settings, data, weights, out_shape, biases)
    else:
        stride, padding, dilation = geometry[:3]
        extra = [
            size + sum(padding[2 * axis : 2 * axis + 2]) - (inputs - 1) * stride[axis] - (taps - 1) * dilation[axis] - 1
            for axis, (size, inputs, taps) in enumerate(zip(shape[2:], x.shape[2:], w.shape[2:], strict=True))
        ]
        output_padding = arguments.per_axis("output_padding", extra, settings.rank, least=0)
        settings = replace(settings, weight_form="CMHW")
        layer = gradient_arguments.transposed(settings, data, weights, biases, output_padding, None)
    if layer.out_shape != out_shape:
        raise ArgumentError(f"shape is {shape}, which input {tuple(x.shape)} and weight {tuple(w.shape)} do not give")
    may_round = geometry.may_round_weights and w.dtype != x.dtype
    return replace(layer, problem=replace(layer.problem, may_round_weights=may_round))


def weight_gradient(x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry) -> Layer:
    _check_devices(x, grad=grad)
    weights = Spec(form.shape, dtypes.parse(form.dtype, "weight"))
    bias_dtype = None if form.bias_dtype is None else dtypes.parse(form.bias_dtype, "bias")
    return gradient_arguments.weight_gradient(
        _settings(geometry), _image(x, geometry), _image(grad, geometry), weights, bias_dtype
    )


def _check_devices(x: torch.Tensor, **others: torch.Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != x.device:
            raise ArgumentError(f"{name} is on {tensor.device} and input is on {x.device}; move {name} there")


def _settings(geometry: Geometry) -> Settings:
    rank = len(geometry.stride)
    layout = (("NCL", "NCHW", "NCDHW"), ("NLC", "NHWC", "NDHWC"))[geometry.channels_last][rank - 1]
    pads = list(zip(geometry.padding[::2], geometry.padding[1::2], strict=True))
    return arguments.parse_settings(rank, geometry.stride, pads, geometry.dilation, False, layout, "C1HW", None, None)


def _spec(tensor: torch.Tensor, name: str) -> Spec:
    return Spec(tuple(tensor.shape), dtypes.parse(tensor.dtype, name))


def _ordered(shape: Sizes, geometry: Geometry) -> Sizes:
    return (shape[0], *shape[2:], shape[1]) if geometry.channels_last else tuple(shape)


def _image(tensor: torch.Tensor, geometry: Geometry) -> Spec:
    return Spec(_ordered(tensor.shape, geometry), dtypes.parse(tensor.dtype, "input"))
