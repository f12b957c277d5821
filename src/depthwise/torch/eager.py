"""The fast path around the registered operators, whose dispatch takes longer than many a kernel does.

It is taken only where nothing could tell: for plain tensors, with no mode, transform or tracer watching.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch._C import _get_deterministic_algorithms, _is_any_autocast_enabled

from depthwise.arrays.pytorch_storage import has_memory, holds, span
from depthwise.engine import specialize
from depthwise.engine.dispatch import Dispatcher
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.torch import autograd, derivatives, launches
from depthwise.torch.geometry import Signature
from depthwise.torch.launches import signature
from depthwise.torch.modes import PLAIN, is_watched

_LAUNCHES = derivatives.Operations(launches.convolution, launches.weight_gradient)
# Gives x the kernel's type and memory format. Autograd sees this, so the backward pass reads the same copy.
Prepare: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, slots=True)
class _Plan:
    convolution: launches.Operation
    call: Signature
    prepare: Prepare | None
    spans: tuple[int, int, int]  # of x, the weights and the bias, as they are given
    gradients: Dispatcher[launches.Operation]


_plans = Dispatcher[_Plan](4096)


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    place = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None


def key_of(options: Hashable, x: Any, w: Any, bias: Any) -> Hashable:
    """Return all that a plan depends on, or None if the call must go through the operator."""
    if is_watched() or type(x) not in PLAIN or type(w) not in PLAIN or type(bias) not in PLAIN:
        return None
    # Written out, since a function call for each tensor would show in the time of the whole.
    try:
        x_at, w_at, bias_at = x.data_ptr(), w.data_ptr(), bias is None or bias.data_ptr()
        return (
            options,
            _is_any_autocast_enabled() and autocast_type(x),
            _get_deterministic_algorithms(),
            (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x_at % FULL_ALIGNMENT),
            (w.shape, w.stride(), w.dtype, w.device, w.is_neg(), w_at % FULL_ALIGNMENT),
            bias is None
            or (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg(), bias_at % FULL_ALIGNMENT),
        )
    except (RuntimeError, AttributeError):  # no dense tensor
        return None


def repeat(key: Hashable, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
    """Return the result, if a call with this key has been planned and the tensors have memory."""
    plan = _plans.get(key)
    if plan is None:
        return None
    x_span, w_span, bias_span = plan.spans
    if not (holds(x, x_span) and holds(w, w_span) and holds(bias, bias_span)):
        return None
    if plan.prepare:
        x = plan.prepare(x)
    if torch.is_grad_enabled() and (w.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)):
        return _record(x, w, bias, plan)
    return plan.convolution.run(x, w, bias)[0]


def start(
    key: Hashable, call: Signature, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, prepare: Prepare | None
) -> torch.Tensor:
    """Plan a call on tensors that have memory, and make it."""
    spans, x = (span(x), span(w), span(bias)), prepare(x) if prepare else x
    convolution = launches.describe_convolution(call.is_transposed, x, w, bias, call.y_shape, call.geometry)
    plan = _Plan(convolution, call, prepare, spans, Dispatcher(64, follows_tuning=False))
    y = _record(x, w, bias, plan)
    if specialize.tuners and y.requires_grad:
        # The backward pass will come when tuning is over, so its kernels are met now.
        wanted = (x.requires_grad, w.requires_grad, bias is not None and bias.requires_grad)
        with torch.no_grad():
            derivatives.gradients(_LAUNCHES, call, x, w, torch.zeros_like(y), wanted)
    _plans.add(key, plan)
    return y


class DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, plan: _Plan) -> torch.Tensor:
        wanted, ctx.plan = ctx.needs_input_grad, plan
        ctx.save_for_backward(x if wanted[1] else None, w if wanted[0] else None)
        return plan.convolution.run(x, w, bias)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, w), wanted, plan = ctx.saved_tensors, ctx.needs_input_grad, ctx.plan
        is_plain = type(grad) in PLAIN and type(x) in PLAIN and type(w) in PLAIN
        is_direct = is_plain and not is_watched() and not torch.is_grad_enabled()
        # A batched gradient has no memory, nor has the zero that autograd passes back from functions such as `sgn`.
        if not (is_direct and has_memory(grad) and has_memory(x) and has_memory(w)):
            return *derivatives.gradients(autograd.OPERATIONS, plan.call, x, w, grad, wanted), None
        call, has_bias = plan.call, plan.call.weights.bias_dtype is not None
        if call.is_transposed or wanted[:3] != (True, True, has_bias):
            return *derivatives.gradients(_LAUNCHES, call, x, w, grad, wanted), None
        # Hooks on saved tensors may have moved x and the weights since the forward pass.
        key = (signature(x), signature(grad), signature(w))
        results = plan.gradients.find(key, launches.describe_gradients, call, x, grad, w).run(x, grad, w)
        return results[0], results[1], results[2] if has_bias else None, None


# `Function.apply` adds to this only a search for the tensors of `torch.func`, which never come this way.
_record: Callable[..., torch.Tensor] = super(torch.autograd.Function, DepthwiseConvolution).apply
