"""The functions that a rewritten graph calls. AOTAutograd traces them once, so their Python costs nothing at run time.

Any size here may be symbolic. PyTorch has already checked the arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from depthwise.activation import IDENTITY
from depthwise.torch import autograd, formats, front
from depthwise.torch.fused import activations
from depthwise.torch.fused import layer as fused
from depthwise.torch.fused.norms import Norm
from depthwise.torch.geometry import Geometry, Sizes


def _per_axis(value: Any, rank: int) -> Sizes:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * (rank // len(values))


def _sides(padding: Any, spans: Sequence[int]) -> list[int]:
    """Return PyTorch's padding as the zeros before and after each axis."""
    if isinstance(padding, str):
        totals = [span - 1 if padding == "same" else 0 for span in spans]
        return [side for total in totals for side in (total // 2, total - total // 2)]
    return [side for each in _per_axis(padding, len(spans)) for side in (each, each)]


def _readable(weights: Any, dtype: torch.dtype) -> Any:
    """Kernels read float32 weights beside 16-bit data, so autocast converts only those of the other 16-bit type."""
    return weights if weights is None or weights.dtype in (dtype, torch.float32) else weights.to(dtype)


def layer(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    *,
    stride: Any,
    padding: Any,
    pads: Sequence[Sequence[int]],
    dilation: Any,
    input_norm: Sequence[Any] | None,
    input_activation: str,
    norm: Sequence[Any] | None,
    activation: str,
    residual: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    prefers_channels_last: bool,
) -> Tensor:
    """Compute a plain layer and its neighbours. The result has type `dtype`, and the format that `channels_last` says.

    Each of `pads` adds zeros before and after each axis, on top of `padding`.
    """
    rank, is_batched = w.ndim - 2, x.ndim == w.ndim
    x, w, bias = (x if is_batched else x.unsqueeze(0)).to(dtype), _readable(w, dtype), _readable(bias, dtype)
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilation, strict=True)]
    sides = tuple(map(sum, zip(_sides(padding, spans), *pads, strict=True)))
    size = [
        (x.shape[2 + axis] + sides[2 * axis] + sides[2 * axis + 1] - spans[axis]) // stride[axis] + 1
        for axis in range(rank)
    ]
    block = fused.Block(
        input_norm=Norm(*input_norm) if input_norm else None,
        input_activation=activations.from_text(input_activation),
        geometry=Geometry(stride, sides, dilation, channels_last or prefers_channels_last, w.dtype != dtype),
        shape=(x.shape[0], w.shape[0], *size),
        norm=Norm(*norm) if norm else None,
        activation=activations.from_text(activation),
        is_compiled=True,
    )
    is_plain = not input_norm and not norm and block.activation == IDENTITY and residual is None
    if is_plain and torch.is_grad_enabled() and x.requires_grad != w.requires_grad:
        # The fused backward kernel would compute a gradient that nobody wants.
        y = autograd.convolution(False, x, w, bias, block.shape, block.geometry._replace(channels_last=channels_last))
    else:
        y = fused.apply(x, w, bias, residual, block)
    y = y if channels_last else y.contiguous()
    return y if is_batched else y.squeeze(0)


def transposed_layer(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Compute a transposed layer, given its stride, padding, dilation, groups and output padding."""
    options = front.Options(True, w.ndim - 2, *settings)
    return front.call_operator(x, w, bias, options._replace(backends=formats.enabled_backends()))
