"""The causal convolution as registered operators, and as a cheaper autograd function for eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.torch import modes, native
from depthwise.torch.causal import arguments, calls, composite


# An operator cannot return None, so these give an empty tensor for states that are absent.
@torch.library.custom_op("depthwise::causal_conv1d", mutates_args=())
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    wants_final: bool,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    y, final = calls.FORWARD.in_python(x, weight, bias, ids, initial, silu, wants_final, dilation)
    return y, final


@convolution.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    wants_final: bool,
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    final = calls.new_states(x, arguments.history_of(weight, dilation)) if wants_final else x.new_empty(0)
    return calls.new_result(x), final


@torch.library.custom_op("depthwise::causal_conv1d_backward", mutates_args=())
def convolution_backward(
    dy: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dilation: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dx, dweight, dbias, dinitial = calls.BACKWARD.in_python(dy, dfinal, x, weight, bias, ids, initial, silu, dilation)
    return dx, dweight, dbias, dinitial


@convolution_backward.register_fake
def _(
    dy: Tensor,
    dfinal: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dilation: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dbias = (weight if bias is None else bias).new_empty(weight.shape[0])
    return (
        calls.new_result(x),
        weight.new_empty(weight.shape),
        dbias,
        x.new_empty(0 if initial is None else initial.shape),
    )


@torch.library.custom_op("depthwise::causal_conv1d_update", mutates_args=("state",))
def update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
    dilation: int = 1,
) -> Tensor:
    y: Tensor = calls.UPDATE.in_python(x, state, weight, bias, positions, indices, silu, dilation)
    return y


@update.register_fake
def _(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
    dilation: int = 1,
) -> Tensor:
    return calls.new_result(x)


native.register(torch.ops.depthwise.causal_conv1d.default, calls.FORWARD)
native.register(torch.ops.depthwise.causal_conv1d_backward.default, calls.BACKWARD)
native.register(torch.ops.depthwise.causal_conv1d_update.default, calls.UPDATE)


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.silu, ctx.wants_final, ctx.dilation = inputs[5:]


def _composite_gradients(
    ctx: Any, saved: tuple[Any, ...], dy: Tensor, dfinal: Tensor | None
) -> tuple[Tensor | None, ...]:
    # Without fresh views, an input that was made from another would add to that one's gradient here too.
    inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
    x, weight, bias, ids, initial = inputs
    outputs, gradients = [composite.convolution(x, weight, bias, ids, initial, ctx.silu, ctx.dilation)], [dy]
    if dfinal is not None and (final := composite.final_states(x, ids, initial, dfinal.shape[2])).requires_grad:
        outputs, gradients = [*outputs, final], [dy, dfinal]
    needs = ctx.needs_input_grad[:5]
    wanted = [tensor for tensor, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(outputs, wanted, gradients, create_graph=True))
    return (*(next(found) if is_needed else None for is_needed in needs), None, None, None)


def _gradients(ctx: Any, dy: Tensor, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    dfinal = dfinal if ctx.wants_final else None
    _, _, bias, _, initial = saved = ctx.saved_tensors
    inputs = (dy, dfinal, *saved, ctx.silu, ctx.dilation)
    if torch.is_grad_enabled() or modes.is_traced() or not (found := calls.backward(*inputs)):
        arguments.check_storage(*saved)
        refuse_freed(dy=dy, dfinal=dfinal)
        if torch.is_grad_enabled():
            return _composite_gradients(ctx, saved, dy, dfinal)
        found = convolution_backward(*inputs)
    dx, dweight, dbias, dinitial = found
    return dx, dweight, None if bias is None else dbias, None, None if initial is None else dinitial, None, None, None


convolution.register_autograd(_gradients, setup_context=_save)


class CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        _save(ctx, inputs, None)
        y, final = calls.forward(*inputs)
        return y, final if ctx.wants_final else None

    backward = staticmethod(_gradients)


# `Function.apply` adds to this only a search for the tensors of `torch.func`, which never come this way.
record: Callable[..., Any] = super(torch.autograd.Function, CausalConvolution).apply
