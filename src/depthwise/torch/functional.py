"""`conv1d` and `conv2d` on tensors. The forward pass is this library's, and the gradients are PyTorch's."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from depthwise import arguments, dtypes, functional
from depthwise.arguments import Spec
from depthwise.errors import ArgumentError, ArgumentTypeError


class _Options(NamedTuple):
    rank: int
    stride: Any
    padding: Any
    dilation: Any


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.conv2d` with one group for each channel, which is the default here.

    input: (N, C, H, W) or (C, H, W); the result keeps its memory format. weight: (C·M, 1, KH, KW).
    """
    return _convolve(input, weight, bias, _Options(2, stride, padding, dilation), groups)


def conv1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.conv1d` with one group for each channel, which is the default here.

    input: (N, C, L) or (C, L); if its channels are innermost in memory, so are the result's. weight: (C·M, 1, K).
    """
    return _convolve(input, weight, bias, _Options(1, stride, padding, dilation), groups)


def _convolve(x: Any, w: Any, bias: Any, options: _Options, groups: int | None) -> torch.Tensor:
    if torch.compiler.is_compiling():  # the compiler would trace planning and launching, piece by piece
        untraced = torch.compiler.disable(_convolve_now)  # type: ignore[no-untyped-call]
        result: torch.Tensor = untraced(x, w, bias, options, groups)
        return result
    return _convolve_now(x, w, bias, options, groups)


def _convolve_now(x: Any, w: Any, bias: Any, options: _Options, groups: int | None) -> torch.Tensor:
    rank = options.rank
    tensors = {"input": x, "weight": w} if bias is None else {"input": x, "weight": w, "bias": bias}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ArgumentTypeError(
                f"{name} is a {getattr(tensor, 'layout', type(tensor).__name__)}; give a dense torch.Tensor"
            )
        if tensor.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; give a dense torch.Tensor")
        if tensor.device != x.device:
            raise ArgumentError(f"{name} is on {tensor.device} and input is on {x.device}; move {name} there")
    if x.ndim not in (rank + 1, rank + 2):
        raise ArgumentError(
            f"input has shape {tuple(x.shape)}; it must have {rank + 2} axes, or {rank + 1} without the batch"
        )
    channels = x.shape[-rank - 1]
    if groups is not None and not (isinstance(groups, int | np.integer | torch.SymInt) and groups == channels):
        raise ArgumentError(
            f"groups is {groups!r}; a depthwise convolution has one for each of input's {channels} channels"
        )
    options = _Options(rank, *(_unwrapped(value) for value in options[1:]))

    place = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(place):
        low = torch.get_autocast_dtype(place)
        x, w, bias = (
            t.to(low) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
            for t in (x, w, bias)
        )
    if _is_differentiated(tensors.values()):
        result: torch.Tensor = _Convolution.apply(x, w, bias, options)  # type: ignore[no-untyped-call]
        return result
    return _forward(x, w, bias, options)


def _is_differentiated(tensors: Collection[torch.Tensor]) -> bool:
    """Whether autograd, in reverse or forward mode, must be told of the call."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)  # type: ignore[no-untyped-call]


def _unwrapped(value: Any) -> Any:
    """PyTorch lets a sequence of one value stand for every axis."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def _describe(x: torch.Tensor, w: torch.Tensor, options: _Options) -> arguments.Layer:
    rank, stride, padding, dilation = options
    settings = arguments.parse_settings(
        rank, stride, padding, dilation, False, ("NCL", "NCHW")[rank - 1], "C1HW", None, None
    )
    x_spec, w_spec = (Spec(tuple(t.shape), dtypes.parse(t.dtype, name)) for t, name in ((x, "input"), (w, "weight")))
    return arguments.describe(settings, x_spec, w_spec, None)


def _is_channels_last(x: torch.Tensor, w: torch.Tensor, rank: int) -> bool:
    """Whether the channels are innermost in memory. As in PyTorch, the strides of unit axes settle a tie."""
    channels, step = x.shape[-rank - 1], x.stride(-rank - 1)
    if x.is_contiguous() and (step != 1 or w.shape[:1] == (1,)):
        return False
    steps = [each for size, each in zip(x.shape[-rank:], x.stride()[-rank:], strict=True) if size > 1 and each]
    if not steps:
        return channels > 1 and 0 < channels * step <= min(x.stride()[-rank:])
    return 0 < step < min(steps) if channels > 1 else step == 1


def _forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, options: _Options) -> torch.Tensor:
    rank, stride, padding, dilation = options
    convolve = (functional.conv1d, functional.conv2d)[rank - 1]
    shared = {"stride": stride, "padding": padding, "dilation": dilation, "weight_layout": "C1HW"}
    if not _is_channels_last(x, w, rank):
        planes: torch.Tensor = convolve(x, w, bias, layout=("NCL", "NCHW")[rank - 1], **shared)
        return planes
    y: torch.Tensor = convolve(x.movedim(-rank - 1, -1), w, bias, layout=("NLC", "NHWC")[rank - 1], **shared)
    # Detached, the result is no view, which autograd would forbid changing in place.
    return y.movedim(-1, -rank - 1).detach()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, options: _Options
    ) -> torch.Tensor:
        ctx.save_for_backward(x, w)
        ctx.save_for_forward(x, w)
        ctx.options, ctx.bias_dtype = options, None if bias is None else bias.dtype
        return _forward(x, w, bias, options)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        (x, w), (dx, dw, dbias, _) = ctx.saved_tensors, tangents
        return _convolve(x, dw, None, ctx.options, None) + _convolve(dx, w, dbias, ctx.options, None)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, w), rank = ctx.saved_tensors, ctx.options.rank
        layer = _describe(x, w, ctx.options)
        axes = (layer.problem.rows, layer.problem.cols)[-rank:]
        # PyTorch pads both sides alike, so uneven padding is made explicit.
        sizes, outputs = layer.size[-rank:], layer.out_size[-rank:]
        near = [axis.pad for axis in axes]
        is_even = all(
            (size + 2 * axis.pad - axis.span) // axis.stride + 1 == count
            for axis, size, count in zip(axes, sizes, outputs, strict=True)
        )
        pads = []
        if not is_even:
            for axis, size, count in zip(axes[::-1], sizes[::-1], outputs[::-1], strict=True):
                pads += [axis.pad, axis.reach(count) - axis.pad - size]
            x, near = torch.nn.functional.pad(x, pads), [0] * rank
        is_single = x.ndim == rank + 1
        if is_single:
            x, grad = x[None], grad[None]
        grad_x, grad_w, grad_bias = torch.ops.aten.convolution_backward(
            grad,
            x,
            w.to(x.dtype),
            [w.shape[0]],
            [axis.stride for axis in axes],
            near,
            [axis.dilation for axis in axes],
            False,
            [0] * rank,
            x.shape[1],
            ctx.needs_input_grad[:3],
        )
        wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]
        if wants_x:
            grad_x = torch.nn.functional.pad(grad_x, [-pad for pad in pads]) if pads else grad_x
            grad_x = grad_x[0] if is_single else grad_x
        return (
            grad_x if wants_x else None,
            grad_w.to(w.dtype) if wants_w else None,
            grad_bias.to(ctx.bias_dtype) if wants_bias else None,
            None,
        )
