"""The fused layer as a function for eager code."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from depthwise import activation as activation_names
from depthwise.activation import IDENTITY, Activation
from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.torch import front, modes, modules
from depthwise.torch.fused import activations, layer
from depthwise.torch.fused.norms import Norm, summed_type

# The class of batch norm for each number of spatial axes.
_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def fused_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    input_norm: nn.Module | None = None,
    input_activation: str | Activation | None = None,
    norm: nn.Module | None = None,
    activation: str | Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute `activation(norm(conv(input_activation(input_norm(input))))) + residual` in few passes over memory.

    The first six arguments are those of `conv1d`, `conv2d` or `conv3d`, and the weights' shape says which is meant.
    The norms are modules. PyTorch's own batch norms are fused, and update their running statistics as if they had
    been called. Any other module is simply called.
    """
    before, after = _parse("input_activation", input_activation), _parse("activation", activation)
    for name, given in (("input_norm", input_norm), ("norm", norm)):
        if given is not None and not isinstance(given, nn.Module):
            raise ArgumentTypeError(
                f"{name} is a {type(given).__name__}; give a module such as nn.BatchNorm2d, or None"
            )
    for name, tensor in (("input", input), ("weight", weight), ("residual", input if residual is None else residual)):
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}; give a torch.Tensor")
    if weight.ndim - 2 not in _NORMS:
        axes = " or ".join(str(rank + 2) for rank in _NORMS)
        raise ArgumentError(f"weight has shape {tuple(weight.shape)}; it must have {axes} axes")
    options = front.Options(False, weight.ndim - 2, stride, padding, dilation, None)
    refuse_freed(input=input, residual=residual)

    # Compilers and transforms get the separate steps. This library's back end fuses them again.
    if (
        modes.is_intercepted(input, weight, bias, residual)
        or modes.is_transformed()
        or not _is_batch(input, weight, bias)
    ):
        y = front.convolve(_step(input, input_norm, before), weight, bias, options)
        return _added(_step(y, norm, after), residual)

    is_cast = modes.autocast_type(input.device.type) not in (None, input.dtype) and input.dtype != torch.float64
    if is_cast or not _can_fuse(input_norm, input, input.shape):
        input, input_norm, before = _step(input, input_norm, before), None, IDENTITY
    x, w, bias, shape, geometry = front.operator_arguments(input, weight, bias, options)
    has_norm = _can_fuse(norm, x, shape)
    has_residual = residual is not None and (residual.shape, residual.dtype, residual.device) == (
        shape,
        x.dtype,
        x.device,
    )
    first = _arguments(input_norm)
    if not has_norm:
        y = layer.apply(x, w, bias, None, layer.Block(first, before, geometry, shape, None, IDENTITY, False))
        return _added(_step(y, norm, after), residual)
    block = layer.Block(first, before, geometry, shape, _arguments(norm), after, False)
    if has_residual:
        return layer.apply(x, w, bias, residual, block)
    return _added(layer.apply(x, w, bias, None, block), residual)


def _parse(name: str, given: Any) -> Activation:
    activation = activation_names.parse(given)
    if activation.name not in activations.NAMES:
        raise ArgumentError(f"{name} is {given!r}; a fused layer takes {', '.join(activations.NAMES)}")
    return activation


def _is_batch(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    return modules.can_take(x, w, bias) and x.ndim == w.ndim and x.numel() > 0


def _step(x: Tensor, norm: nn.Module | None, activation: Activation) -> Tensor:
    return activations.apply(activation, x if norm is None else norm(x))


def _added(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else y + residual


def _can_fuse(norm: Any, like: Tensor, shape: tuple[int, ...]) -> bool:
    """Say whether calling the module would surely do no more than normalize. Any error is left to that call."""
    if norm is None:
        return True
    if type(norm) is not _NORMS[len(shape) - 2] or "forward" in vars(norm) or norm.eps <= 0:
        return False
    if any(getattr(norm, f"_{name}") or getattr(module_hooks, f"_global_{name}") for name in _HOOKS):
        return False
    if (norm.running_mean is None) != (norm.running_var is None):
        return False
    if (norm.training or norm.running_mean is None) and torch.Size(shape).numel() == shape[1]:
        return False
    return all(
        type(each) in modes.PLAIN
        and (each.shape, each.device) == (shape[1:2], like.device)
        and each.dtype in (like.dtype, summed_type(like))
        for each in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        if each is not None
    )


def _arguments(norm: Any) -> Norm | None:
    """Count a batch as the module's `forward` does, and return what it would pass to `batch_norm`."""
    if norm is None:
        return None
    momentum = norm.momentum or 0.0
    if norm.training and norm.track_running_stats and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    mean, variance = (
        (norm.running_mean, norm.running_var) if norm.track_running_stats or not norm.training else (None, None)
    )
    return Norm(mean, variance, norm.weight, norm.bias, norm.training or norm.running_mean is None, momentum, norm.eps)
