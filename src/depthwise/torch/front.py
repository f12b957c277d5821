"""Turns `torch.nn.functional`'s arguments into a call of an operator, or of the fast path around it.

`torch.compile` traces this file, so sizes may be symbolic, and what needs their values is left to `layers`.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch

from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem import arguments
from depthwise.torch import autograd, eager, formats, modes, native
from depthwise.torch.geometry import (
    Geometry,
    Signature,
    Sizes,
    WeightForm,
    copy_as,
    dense,
    is_channels_last,
    is_walkable,
)


class Options(NamedTuple):
    """The arguments that are no tensors, as the caller gave them."""

    is_transposed: bool
    rank: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any = 0
    # With these, the result has the memory format that PyTorch's would have, and otherwise the input's.
    backends: formats.Backends | None = None


def convolve(x: Any, w: Any, bias: Any, options: Options) -> torch.Tensor:
    if modes.is_traced():
        return call_operator(x, w, bias, options)
    y: torch.Tensor = _repeat(x, w, bias, options[:])
    return y


def call_operator(x: Any, w: Any, bias: Any, options: Options) -> torch.Tensor:
    """Validate a call, and make it where every mode, transform and tracer sees it."""
    _check_tensors(x, w, bias, options.rank)
    if x.ndim == options.rank + 1:
        return convolve(x.unsqueeze(0), w, bias, options).squeeze(0)
    return autograd.convolution(options.is_transposed, *operator_arguments(x, w, bias, options))


def operator_arguments(x: Any, w: Any, bias: Any, options: Options) -> tuple[Any, Any, Any, Sizes, Geometry]:
    """Return a batched call's tensors as the kernel takes them, the result's shape and the geometry."""
    low = _autocast_type(x)
    w, bias = (each.to(low) if _needs_cast(each, low) else each for each in (w, bias))
    x, _, shape, geometry, convert = _analyse(x, w, options, low, is_planned=False)
    return convert(x) if convert else x, w, bias, shape, geometry


def plan(x: Any, w: Any, bias: Any, options: Options) -> native.Prepared | None:
    """Validate a call on plain tensors, and return its fast path. With None, it is left to `call_operator`."""
    _check_tensors(x, w, bias, options.rank)
    low = _autocast_type(x)
    if x.ndim == options.rank + 1 or _needs_cast(w, low) or _needs_cast(bias, low) or not x.numel():
        return None
    x, x_shape, shape, geometry, convert = _analyse(x, w, options, low, is_planned=True)
    call = Signature(options.is_transposed, x_shape, shape, WeightForm.of(w, bias), geometry)
    return eager.plan(call, x, w, bias, convert)


def _unplanned(x: Any, w: Any, bias: Any, options: tuple[Any, ...]) -> torch.Tensor:
    return call_operator(x, w, bias, Options(*options))


def _describe(x: Any, w: Any, bias: Any, options: tuple[Any, ...]) -> native.Prepared:
    return plan(x, w, bias, Options(*options)) or _unplanned


_repeat = native.Calls(_describe, reads_settings=True).function(otherwise=_unplanned)


def _autocast_type(x: torch.Tensor) -> torch.dtype | None:
    return None if x.is_meta else modes.autocast_type("cuda" if x.is_cuda else "cpu")


def _analyse(
    x: torch.Tensor, w: torch.Tensor, options: Options, low: torch.dtype | None, is_planned: bool
) -> tuple[torch.Tensor, Sizes, Sizes, Geometry, eager.Convert | None]:
    """Return x, the shapes of the kernel's input and result, its geometry, and what makes that input of x."""
    rank = options.rank
    stride = arguments.per_axis("stride", _unwrapped(options.stride), rank)[-rank:]
    dilation = arguments.per_axis("dilation", _unwrapped(options.dilation), rank)[-rank:]
    spans = [(w.shape[2 + axis] - 1) * dilation[axis] + 1 for axis in range(rank)]
    padding = _padding(options, x.shape[2:], spans, stride)
    margins = [padding[2 * axis] + padding[2 * axis + 1] - spans[axis] for axis in range(rank)]
    extra: Sizes | None
    if options.is_transposed:
        channels, extra = _transposed_channels(x, w, options.groups), _output_padding(options, stride, dilation)
        size = [(x.shape[2 + axis] - 1) * stride[axis] - margins[axis] + extra[axis] for axis in range(rank)]
    else:
        channels, extra = _channels(x, w, options.groups), None
        size = [(x.shape[2 + axis] + margins[axis]) // stride[axis] + 1 for axis in range(rank)]
    shape = (x.shape[0], channels, *size)
    if any(each < 1 for each in size):
        raise ArgumentError(
            f"input has shape {tuple(x.shape)}, weight {tuple(w.shape)}, padding is {options.padding!r} and dilation "
            f"{options.dilation!r}, which leave no outputs; pad {'less' if options.is_transposed else 'more'}"
        )

    dtype = low if low is not None and x.is_floating_point() and x.dtype != torch.float64 else x.dtype
    geometry = Geometry(stride, padding, dilation, is_channels_last(x, channels), low is not None)
    # This may change a view's strides. A planned call converts x by itself, and throws this copy away once.
    cast = x if x.dtype == dtype else x.to(dtype)
    # On CUDA, PyTorch pads x for an uneven "same" before autocast converts it, and that copy settles the format.
    is_padded_first = x.is_cuda and options.padding == "same" and padding[::2] != padding[1::2]
    judged = x if is_padded_first else cast
    x = x if is_planned else cast
    convert = None if x.dtype == dtype else functools.partial(torch.Tensor.to, dtype=dtype)
    if options.backends:
        wanted = formats.is_pytorchs_channels_last(judged, w, shape, geometry, extra, options.backends)
        if wanted != geometry.channels_last and not is_walkable(cast, wanted):
            # Converting the input takes one copy. Converting the result would take another, of its gradient.
            convert = functools.partial(copy_as, dtype=dtype, channels_last=wanted)
        geometry = geometry._replace(channels_last=wanted)
    del cast, judged
    # No convolution's input gradient has a whole stride of extra outputs; more inputs, all zero, give them.
    added = [extra[axis] // stride[axis] if extra else 0 for axis in range(rank)]
    if any(added):
        zeros = [count for axis in reversed(range(rank)) for count in (0, added[axis])]
        convert = functools.partial(_with_zeros, zeros=zeros, dtype=dtype, channels_last=geometry.channels_last)
    x_shape = (*x.shape[:2], *(x.shape[2 + axis] + added[axis] for axis in range(rank)))
    return x, x_shape, shape, geometry, convert


def _with_zeros(x: torch.Tensor, zeros: list[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    return dense(torch.nn.functional.pad(x.to(dtype), zeros), channels_last)


def _check_tensors(x: Any, w: Any, bias: Any, rank: int) -> None:
    for name, tensor in (("input", x), ("weight", w), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ArgumentTypeError(
                f"{name} is a {getattr(tensor, 'layout', type(tensor).__name__)}; give a dense torch.Tensor"
            )
        if tensor.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; give a dense torch.Tensor")
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ArgumentTypeError(
            "input is being traced by torch.jit.trace; use torch.export, or trace torch.nn.functional's convolution"
        )
    refuse_freed(input=x, weight=w, bias=bias)
    if x.ndim not in (rank + 1, rank + 2):
        raise ArgumentError(
            f"input has shape {tuple(x.shape)}; it must have {rank + 2} axes, or {rank + 1} without the batch"
        )
    if w.ndim != rank + 2:
        raise ArgumentError(f"weight has shape {tuple(w.shape)}; it must have {rank + 2} axes")


def _needs_cast(weights: torch.Tensor | None, low: torch.dtype | None) -> bool:
    """Kernels read float32 weights beside 16-bit data, so autocast converts only those of the other 16-bit type."""
    if weights is None or low is None:
        return False
    return weights.is_floating_point() and weights.dtype not in (low, torch.float32, torch.float64)


def _unwrapped(value: Any) -> Any:
    """PyTorch lets a sequence of one value stand for every axis."""
    return value[0] if isinstance(value, tuple | list) and len(value) == 1 else value


def _padding(options: Options, size: Sizes, spans: list[int], stride: Sizes) -> Sizes:
    rank = options.rank
    if options.is_transposed and isinstance(options.padding, str):
        raise ArgumentError(f"padding is {options.padding!r}; a transposed layer takes the sizes to cut off")
    given = _unwrapped(options.padding)
    axes = given if isinstance(given, tuple | list) else [given] * rank
    axes = [axes] if rank == 1 and len(axes) == 2 else axes
    if torch.compiler.is_dynamo_compiling() and len(axes) == rank and not isinstance(given, str):
        # Dynamo cannot follow the full parser through these forms.
        return tuple(side for axis in axes for side in arguments.per_axis("padding", axis, 2, least=0))
    padding = arguments.parse_padding(given, rank)
    if not isinstance(padding, str):
        return tuple(side for pair in padding[-rank:] for side in pair)
    if padding == "causal":
        return spans[0] - 1, 0
    totals = [torch.sym_max(0, spans[axis] - 1 - (size[axis] - 1) % stride[axis]) for axis in range(rank)]  # type: ignore[no-untyped-call]
    return tuple(side for total in totals for side in (total // 2, total - total // 2))


def _output_padding(options: Options, stride: Sizes, dilation: Sizes) -> Sizes:
    rank = options.rank
    extra = arguments.per_axis("output_padding", _unwrapped(options.output_padding), rank, least=0)[-rank:]
    if any(extra[axis] >= max(stride[axis], dilation[axis]) for axis in range(rank)):
        raise ArgumentError(f"output_padding is {options.output_padding!r}; keep it under the stride or the dilation")
    return extra


def _groups(groups: Any, channels: int) -> int | None:
    """None if it is no integer."""
    if groups is None:
        return channels
    if isinstance(groups, int | torch.SymInt):
        return groups  # type: ignore[return-value]
    return operator.index(groups) if hasattr(groups, "__index__") and not isinstance(groups, torch.Tensor) else None


def _channels(x: torch.Tensor, w: torch.Tensor, groups: Any) -> int:
    """The result's, as are `_transposed_channels`."""
    channels = x.shape[1]
    if _groups(groups, channels) != channels:
        raise ArgumentError(
            f"groups is {groups!r}; a depthwise convolution has one for each of input's {channels} channels"
        )
    return w.shape[0]


def _transposed_channels(x: torch.Tensor, w: torch.Tensor, groups: Any) -> int:
    channels, count = x.shape[1], _groups(groups, x.shape[1])
    if w.shape[0] != channels:
        raise ArgumentError(f"weight has shape {tuple(w.shape)}; it must begin with input's {channels} channels")
    if count is None or count < 1 or channels % count or (count != channels and w.shape[1] != 1):
        raise ArgumentError(
            f"groups is {groups!r} and weight has shape {tuple(w.shape)}; a depthwise transposed convolution has one "
            f"group for each of input's {channels} channels, or one for each of the result's"
        )
    return count * w.shape[1]
