"""A layer's gradients, in terms of the same three operations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.torch.geometry import Signature, dense, is_walkable, strides_of


class Operations(NamedTuple):
    """The two functions of `launches`, or the differentiable ones of `autograd`."""

    convolution: Callable[..., torch.Tensor]
    weight_gradient: Callable[..., tuple[torch.Tensor, torch.Tensor | None]]


def gradients(
    operations: Operations, call: Signature, x: Any, w: Any, grad: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """Those of x, the weights and the bias. Only x's reads `w`, and only the weights' reads `x`."""
    refuse_freed(input=x, weight=w, grad=grad)
    geometry, form = call.geometry, call.weights
    grad_x = grad_w = grad_bias = None
    if wanted[0] and wanted[1] and not is_walkable(grad, geometry.channels_last):
        grad = dense(grad, geometry.channels_last)  # once, for both kernels
    # The weights' comes first, so that its scratch memory is free again when x's is allocated.
    if call.is_transposed:
        grad_w = _transposed_weight_gradient(operations, call, x, grad) if wanted[1] else None
        grad_x = _transposed_input_gradient(operations, call, w, grad) if wanted[0] else None
    else:
        if wanted[1]:
            asked = form if wanted[2] or form.bias_dtype is None else form._replace(bias_dtype=None)
            grad_w, grad_bias = operations.weight_gradient(x, grad, asked, geometry)
        if wanted[0]:
            grad_x = operations.convolution(True, grad, w, None, call.x_shape, geometry)
    if wanted[2] and grad_bias is None:
        grad_bias = grad.sum([0, *range(2, grad.ndim)], dtype=form.bias_dtype)
    return grad_x, grad_w, grad_bias


def _transposed_input_gradient(
    operations: Operations, call: Signature, w: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    (batch, channels, *size), (_, multiplier, *taps) = call.x_shape, call.weights.shape
    if multiplier == 1:
        return operations.convolution(False, grad, w, None, call.x_shape, call.geometry)
    shape = (batch, channels * multiplier, *size)
    parts = operations.convolution(False, grad, w.reshape(-1, 1, *taps), None, shape, call.geometry)
    return parts.reshape(batch, channels, multiplier, *size).sum(2)


def _transposed_weight_gradient(
    operations: Operations, call: Signature, x: torch.Tensor, grad: torch.Tensor
) -> torch.Tensor:
    form = call.weights._replace(bias_dtype=None)
    channels, multiplier, *taps = form.shape
    if multiplier == 1:
        return operations.weight_gradient(grad, x, form, call.geometry)[0]
    shape = (channels * multiplier, 1, *taps)
    flat = form._replace(shape=shape, strides=strides_of(shape, False))
    return operations.weight_gradient(grad, x.repeat_interleave(multiplier, 1), flat, call.geometry)[0].view(form.shape)
