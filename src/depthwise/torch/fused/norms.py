"""A batch norm's arithmetic, in the parts that surround the fused kernels.

Each pass over a whole tensor is written twice. For a compiler it is a formula, which it fuses with what is nearby. In
eager code a formula would take a pass for each step, so there it is one of PyTorch's batch norm kernels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from depthwise.activation import IDENTITY, Activation
from depthwise.torch.fused import activations, barrier


class Norm(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm` that follow its input."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float


class Affine(NamedTuple):
    """A norm whose statistics are known. It maps x to `x * scale + shift`. All four have the type of sums."""

    mean: Tensor
    inverse_deviation: Tensor
    scale: Tensor
    shift: Tensor


def summed_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def count_of(x: Tensor) -> int:
    """Return the number of values in each channel."""
    return x.numel() // x.shape[1]


def _along(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def moments(x: Tensor, is_compiled: bool) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance."""
    if is_compiled:
        variance, mean = torch.var_mean(x.to(summed_type(x)), _other_axes(x), correction=0)
        return barrier.stored(mean, variance)
    # The running statistics are thrown away. They only set the results' type.
    running = x.new_zeros((2, x.shape[1]), dtype=summed_type(x))
    return torch.batch_norm_update_stats(x, running[0], running[1], 0.0)


def _affine(norm: Norm, mean: Tensor, variance: Tensor) -> Affine:
    inverse_deviation = torch.rsqrt(variance + norm.eps)
    scale = inverse_deviation if norm.weight is None else inverse_deviation * norm.weight
    return Affine(mean, inverse_deviation, scale, -mean * scale if norm.bias is None else norm.bias - mean * scale)


def from_running(norm: Norm, dtype: torch.dtype) -> Affine:
    assert norm.running_mean is not None and norm.running_var is not None
    # The mean is copied, since a later call may update it before this one's backward pass.
    return _affine(norm, norm.running_mean.to(dtype, copy=True), norm.running_var.to(dtype))


def from_batch(norm: Norm, mean: Tensor, variance: Tensor, count: int) -> Affine:
    """Normalize by a batch's statistics, and move the running ones towards them."""
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        if running is not None:
            # PyTorch's kernels leave the version counter alone, and its own backward passes rely on that.
            with _unsafe_preserve_version_counter(() if running.is_inference() else running):
                running.copy_(value * norm.momentum + running.to(value.dtype) * (1 - norm.momentum))
    return _affine(norm, mean, variance)


def _scaled(x: Tensor, affine: Affine) -> Tensor:
    return x * _along(affine.scale, x) + _along(affine.shift, x)


def _scaled_by_kernel(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.native_batch_norm(x, scale, shift, torch.zeros_like(scale), torch.ones_like(scale), False, 0.0, 0.0)[0]


def normalize(x: Tensor, affine: Affine, activation: Activation, is_compiled: bool) -> Tensor:
    scaled = _scaled(x, affine) if is_compiled else _scaled_by_kernel(x, affine.scale, affine.shift)
    return activations.apply(activation, scaled).to(x.dtype)


def gradient_sums(
    grad: Tensor, x: Tensor, affine: Affine, activation: Activation, is_compiled: bool
) -> tuple[Tensor, Tensor]:
    """Return the sums of d·(x − mean) and of d, where d is `grad` taken back through the activation."""
    if not is_compiled and activation == IDENTITY:
        ones = torch.ones_like(affine.mean)
        results = torch.ops.aten.native_batch_norm_backward(
            grad, x, ones, None, None, affine.mean, ones, True, 0.0, [False, True, True]
        )
        return results[1], results[2]
    inner = activations.backward(activation, grad.to(summed_type(x)), _scaled(x, affine))
    centered_sum, total = (inner * (x - _along(affine.mean, x))).sum(_other_axes(x)), inner.sum(_other_axes(x))
    if is_compiled:
        total, centered_sum = barrier.stored(total, centered_sum)
    return centered_sum, total


def correction(affine: Affine, centered_sum: Tensor, total: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the slope and offset of what a batch's statistics add to x's gradient, which is linear in x."""
    share = affine.scale / -count
    slope = share * (centered_sum * affine.inverse_deviation) * affine.inverse_deviation
    return slope, share * total - affine.mean * slope


def corrected(grad: Tensor, x: Tensor, slope: Tensor, offset: Tensor, is_compiled: bool) -> Tensor:
    """Return `grad + x * slope + offset`. It may be written over `grad`."""
    if is_compiled:
        return (grad + (x * _along(slope, x) + _along(offset, x))).to(x.dtype)
    return grad.add_(_scaled_by_kernel(x, slope, offset))
