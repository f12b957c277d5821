"""What a call computes apart from its tensors, and how those lie in memory. Any size here may be symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

Sizes: TypeAlias = tuple[int, ...]


class Geometry(NamedTuple):
    """The settings that a convolution shares with its gradients. They are every operator's last arguments."""

    stride: Sizes
    padding: Sizes  # before and after, for each axis in turn
    dilation: Sizes
    # The memory format in which the kernel works and writes; an input in the other one is copied.
    channels_last: bool
    may_round_weights: bool


class WeightForm(NamedTuple):
    """What the gradients of the weights and bias must look like."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    bias_dtype: torch.dtype | None

    @staticmethod
    def of(w: torch.Tensor, bias: torch.Tensor | None) -> "WeightForm":
        # Autograd and DistributedDataParallel copy a gradient whose strides are not its parameter's.
        strides = w.stride() if are_readable(w) else strides_of(w.shape, False)
        return WeightForm(tuple(w.shape), strides, w.dtype, None if bias is None else bias.dtype)


@dataclass(frozen=True)
class Signature:
    """All that a layer's gradients need to know of a call whose tensors may be gone."""

    is_transposed: bool
    x_shape: Sizes
    y_shape: Sizes
    weights: WeightForm
    geometry: Geometry


def strides_of(shape: Sequence[int], channels_last: bool) -> Sizes:
    """The strides of a dense tensor."""
    if len(shape) == 1:
        return (1,)
    inner_first = [*range(len(shape) - 1, 1, -1)]
    strides, step = [0] * len(shape), 1
    for axis in [1, *inner_first, 0] if channels_last else [*inner_first, 1, 0]:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def is_channels_last(x: torch.Tensor, out_channels: int) -> bool:
    """Whether the channels are innermost in memory. As in PyTorch, the strides of unit axes settle a tie."""
    channels, step, spatial = x.shape[1], x.stride(1), x.stride()[2:]
    if channels == 1:
        return step == 1 and out_channels != 1
    steps = [spatial[axis] for axis in range(len(spatial)) if x.shape[2 + axis] > 1 and spatial[axis] != 0]
    if not steps:
        return step > 0 and all(channels * step <= each for each in spatial)
    return step > 0 and all(step < each for each in steps)


def is_walkable(x: torch.Tensor, channels_last: bool) -> bool:
    """Whether kernels read it where it lies: it is dense in that format, or a slice of the batch or channels."""
    shape, strides, step = x.shape, x.stride(), 1
    if channels_last and shape[1] > 1 and strides[1] != 1:
        return False
    is_pitch = channels_last
    for axis in range(len(shape) - 1, 1 if channels_last else 0, -1):
        if shape[axis] > 1:
            if strides[axis] < shape[1] if is_pitch else strides[axis] != step:
                return False
            step, is_pitch = strides[axis] * shape[axis], False
    return True


def are_readable(w: torch.Tensor) -> bool:
    """Whether kernels read the weights where they lie: dense, with the channels or the taps outermost."""
    return w.is_contiguous() or (w.shape[1] == 1 and w.movedim(0, -1).is_contiguous())


def copy_as(x: torch.Tensor, dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    """A dense copy, made in one pass."""
    if channels_last and x.ndim == 3:
        return copy_as(x.mT, dtype, False).mT
    last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    return x.to(dtype, memory_format=last if channels_last else torch.contiguous_format, copy=True)


def dense(x: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()
