"""Norm, activation, depthwise layer, norm, activation and residual, as one step for autograd.

Only the input x and the layer's own result y are saved. The passes over memory in a compiled training step are:

    forward    x's statistics (1), the fused kernel from x to y and y's statistics (2), the second norm (2)
    backward   the second norm's sums (2), the fused kernel from the gradient, y and x (4), the first norm's part (3)
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from depthwise.activation import IDENTITY, Activation
from depthwise.torch import autograd
from depthwise.torch.fused import activations, norms, operators
from depthwise.torch.fused.norms import Affine, Norm
from depthwise.torch.geometry import Geometry, Sizes


@dataclass(frozen=True)
class Block:
    """A layer's settings and its neighbours, in the order in which they apply."""

    input_norm: Norm | None
    input_activation: Activation
    geometry: Geometry
    shape: Sizes
    norm: Norm | None
    activation: Activation
    # Whether a compiler will fuse the PyTorch operations around the kernels.
    is_compiled: bool

    @property
    def parameters(self) -> list[Tensor | None]:
        """List the weight and bias of each norm."""
        return [each for norm in (self.input_norm, self.norm) for each in (norm[2:4] if norm else (None, None))]

    def with_parameters(self, *parameters: Tensor | None) -> "Block":
        first = self.input_norm and self.input_norm._replace(weight=parameters[0], bias=parameters[1])
        second = self.norm and self.norm._replace(weight=parameters[2], bias=parameters[3])
        return replace(self, input_norm=first, norm=second)


def apply(x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, block: Block) -> Tensor:
    """Compute a block. x and the residual have the result's type, and the norms' tensors are no wider than its sums."""
    tensors = (x, w, bias, *block.parameters)
    is_recorded = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*tensors, residual)
    )
    if not is_recorded and not (block.norm and block.norm.training):
        second = block.norm and norms.from_running(block.norm, norms.summed_type(x))
        return _convolve(x, w, bias, _input_affine(x, block), block, second, block.activation, residual)[0]
    if block.is_compiled:
        z: Tensor = FusedConvolution.apply(*tensors, block)  # type: ignore[no-untyped-call]
    else:  # in eager code, the norm's sums would cost more with the activation inside than the kernel saves
        z = FusedConvolution.apply(*tensors, replace(block, activation=IDENTITY))  # type: ignore[no-untyped-call]
        z = activations.apply(block.activation, z)
    return z if residual is None else z + residual


def unfused(x: Tensor, w: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    """Compute a block in separate steps, each of which has every kind of derivative."""
    x = activations.apply(
        block.input_activation, functional.batch_norm(x, *block.input_norm) if block.input_norm else x
    )
    y = autograd.convolution(False, x, w, bias, block.shape, block.geometry)
    return activations.apply(block.activation, functional.batch_norm(y, *block.norm) if block.norm else y)


def _input_affine(x: Tensor, block: Block) -> Affine | None:
    norm = block.input_norm
    if norm and norm.training:
        return norms.from_batch(norm, *norms.moments(x, block.is_compiled), norms.count_of(x))
    return norm and norms.from_running(norm, norms.summed_type(x))


def _scale_and_shift(affine: Affine | None) -> tuple[Tensor | None, Tensor | None]:
    return (affine.scale, affine.shift) if affine else (None, None)


def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    first: Affine | None,
    block: Block,
    second: Affine | None = None,
    activation: Activation = IDENTITY,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = (x, w, bias, *_scale_and_shift(first), *_scale_and_shift(second), residual)
    texts = map(activations.to_text, (block.input_activation, activation))
    has_statistics = bool(block.norm and block.norm.training)
    return operators.CONVOLUTION(*tensors, block.shape, has_statistics, *texts, *block.geometry)  # type: ignore[no-any-return]


class FusedConvolution(torch.autograd.Function):
    """Takes x, the weights, the bias, the norms' four parameters and the `Block`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        block: Block = rest[-1]
        first, second = _input_affine(x, block), None
        y, mean, variance = _convolve(x, w, bias, first, block)
        if block.norm and block.norm.training:
            second = norms.from_batch(block.norm, mean, variance, norms.count_of(y))
        elif block.norm:
            second = norms.from_running(block.norm, norms.summed_type(y))
        elif block.activation != IDENTITY:  # the backward kernel takes an activation only after a norm
            zeros = y.new_zeros(y.shape[1], dtype=norms.summed_type(y))
            second = Affine(zeros, zeros + 1, zeros + 1, zeros)
        ctx.block, absent = block.with_parameters(None, None, None, None), (None,) * len(Affine._fields)
        ctx.save_for_backward(x, w, bias, *rest[:-1], second and y, *(first or absent), *(second or absent))
        return norms.normalize(y, second, block.activation, block.is_compiled) if second else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, saved, wanted = ctx.block, ctx.saved_tensors, ctx.needs_input_grad
        (x, w, bias), y = saved[:3], saved[7]
        first, second = (None if part[0] is None else Affine(*part) for part in (saved[8:12], saved[12:]))
        if torch.is_grad_enabled():
            return *_differentiable_gradients(saved[:7], block, first, second, grad, wanted[:7]), None

        grad_first = grad_second = slope = offset = None
        if second:
            is_training = bool(block.norm and block.norm.training)
            if is_training or any(wanted[5:7]):
                sums = norms.gradient_sums(grad, y, second, block.activation, block.is_compiled)
                grad_second = (sums[0] * second.inverse_deviation, sums[1])
            if is_training:
                slope, offset = norms.correction(second, *sums, norms.count_of(y))
            else:
                slope = offset = torch.zeros_like(second.scale)
        grad_x, grad_w, grad_bias, centered_sum, total = operators.GRADIENTS(
            *(x, grad, w, *_scale_and_shift(first), first and first.mean, y, *_scale_and_shift(second), slope, offset),
            bias.dtype if wanted[2] else None,
            *map(activations.to_text, (block.input_activation, block.activation)),
            *block.geometry,
        )
        if first:
            grad_first = (centered_sum * first.inverse_deviation, total)
            if block.input_norm.training and wanted[0]:
                slope, offset = norms.correction(first, centered_sum, total, norms.count_of(x))
                grad_x = norms.corrected(grad_x, x, slope, offset, block.is_compiled)
        found = (grad_x, grad_w, grad_bias, *(grad_first or (None, None)), *(grad_second or (None, None)), None)
        return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


def _differentiable_gradients(
    saved: tuple[Any, ...], block: Block, first: Affine | None, second: Affine | None, grad: Tensor, wanted: Any
) -> list[Tensor | None]:
    """Compute the block again in separate steps, and differentiate those."""

    def repeated(norm: Norm | None, affine: Affine | None) -> Norm | None:
        if not (norm and affine):
            return None
        weight, bias = (None if each is None else each.to(affine.mean.dtype) for each in (norm.weight, norm.bias))
        if norm.training:  # the running statistics have been updated already
            return Norm(None, None, weight, bias, True, 0.0, norm.eps)
        return Norm(affine.mean, affine.inverse_deviation**-2 - norm.eps, weight, bias, False, 0.0, norm.eps)

    # Without fresh views, an input that was made from another would add to that one's gradient here too.
    inputs: list[Any] = [None if each is None else each.view_as(each) for each in saved]
    block = block.with_parameters(*inputs[3:])
    block = replace(block, input_norm=repeated(block.input_norm, first), norm=repeated(block.norm, second))
    asked = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(unfused(inputs[0], inputs[1], inputs[2], block), asked, grad, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
