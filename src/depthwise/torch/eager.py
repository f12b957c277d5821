"""The fast path around the registered operators, whose dispatch takes longer than many a kernel does.

It is taken only where nothing could tell: for plain tensors, with no mode, transform or tracer watching.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from depthwise.engine import specialize
from depthwise.torch import autograd, derivatives, launches, modes
from depthwise.torch.geometry import Geometry, Signature, Sizes, WeightForm
from depthwise.torch.native import Prepared

# Gives x the kernel's type and memory format. Autograd sees this, so the backward pass reads the same copy.
Convert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_CONVOLUTIONS = [calls.function() for calls in launches.CONVOLUTIONS]
_weight_gradient = launches.WEIGHT_GRADIENT.function()
_both_gradients = launches.GRADIENTS.function(otherwise=lambda *_: None)


def _convolution(is_transposed: bool, x: Any, w: Any, bias: Any, shape: Sizes, geometry: Geometry) -> Any:
    return _CONVOLUTIONS[is_transposed](x, w, bias, shape, *geometry)


def _correlation(x: Any, grad: Any, form: WeightForm, geometry: Geometry) -> tuple[Any, Any]:
    grad_w, grad_bias = _weight_gradient(x, grad, *form, *geometry)
    return grad_w, None if form.bias_dtype is None else grad_bias


_LAUNCHES = derivatives.Operations(_convolution, _correlation)


@dataclass(frozen=True, slots=True)
class _Recorded:
    """A call that autograd records."""

    call: Signature
    convolve: Callable[..., torch.Tensor]
    # What follows the tensors in a call of `convolve`, and in one of `_both_gradients` if that serves.
    forward_settings: tuple[Any, ...]
    backward_settings: tuple[Any, ...] | None


def plan(
    call: Signature, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, convert: Convert | None
) -> Prepared:
    """Return a function whose first arguments are tensors like these, which have memory."""
    settings, example = (call.y_shape, *call.geometry), convert(x) if convert else x
    wanted = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in (x, w, bias)]
    # A tuner sees only the layers that are described, so it must not be answered from the cache.
    if specialize.tuners:
        run = launches.describe_convolution(call.is_transposed, example, w, bias, *settings)
    else:
        with torch.no_grad():
            run = launches.CONVOLUTIONS[call.is_transposed].find(example, w, bias, *settings)
    if not any(wanted):
        return (lambda x, w, bias, *_: run(convert(x), w, bias)) if convert else run
    is_usual = not call.is_transposed and wanted == [True, True, bias is not None]
    backward_settings = (*call.weights, *call.geometry) if is_usual else None
    if specialize.tuners:  # the backward pass will come when tuning is over, so its kernels are met now
        with torch.no_grad():
            grad = torch.zeros_like(run(example, w, bias))
            if backward_settings:
                launches.describe_gradients(example, grad, w, *backward_settings)
            else:
                derivatives.gradients(_LAUNCHES, call, example, w, grad, wanted)
    recorded = _Recorded(call, _CONVOLUTIONS[call.is_transposed], settings, backward_settings)
    if convert:
        return lambda x, w, bias, *_: _record(convert(x), w, bias, recorded)
    return lambda x, w, bias, *_: _record(x, w, bias, recorded)


class DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, recorded: _Recorded) -> Any:
        ctx.recorded = recorded
        if recorded.backward_settings:
            ctx.save_for_backward(x, w)
        else:
            ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)
        return recorded.convolve(x, w, bias, *recorded.forward_settings)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, w), recorded = ctx.saved_tensors, ctx.recorded
        is_direct = not (modes.is_traced() or torch.is_grad_enabled())
        if is_direct and (settings := recorded.backward_settings) and (found := _both_gradients(x, grad, w, *settings)):
            return (*found, None, None)[:4]
        # A batched gradient has no memory, nor has the zero that autograd passes back from functions such as `sgn`.
        is_direct = is_direct and not modes.is_watched() and all(map(modes.is_plain, (x, w, grad)))
        operations = _LAUNCHES if is_direct else autograd.OPERATIONS
        return *derivatives.gradients(operations, recorded.call, x, w, grad, ctx.needs_input_grad), None


# `Function.apply` adds to this only a search for the tensors of `torch.func`, which never come this way.
_record: Callable[..., torch.Tensor] = super(torch.autograd.Function, DepthwiseConvolution).apply
