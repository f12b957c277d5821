"""The public functions of the causal convolution."""

from typing import Any

import torch
from torch import Tensor

from depthwise.arrays.pytorch_storage import has_memory
from depthwise.torch.causal import arguments, calls, composite, operators
from depthwise.torch.modes import is_intercepted, is_traced, is_transformed
from depthwise.torch.native import Calls, Prepared


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    """Filter each channel over its present and past steps. The result has x's shape, type and memory format.

    x: (batch, dim, seqlen). weight: (dim, width). bias: (dim,). activation: None, "silu" or "swish".
    seq_idx: (batch, seqlen); a step reads only steps with its own id, and a negative id gives zero.
    dilation: the distance between the steps that the filter reads.
    initial_states: (batch, dim, (width - 1) * dilation), the steps before x.
    return_final_states: return (result, final states), the next chunk's initial states. They are written to
        `final_states_out` if that is given, which may be `initial_states` itself.
    """
    silu, wants_final = arguments.has_silu(activation), bool(return_final_states)
    if not (wants_final or is_traced()):
        result: Tensor | None = _repeat(x, weight, bias, seq_idx, initial_states, silu, False, dilation)
        if result is not None:
            return result
    out = final_states_out if wants_final else None
    arguments.check_convolution(x, weight, bias, seq_idx, initial_states, dilation, out)
    tensors = (x, weight, bias, seq_idx, initial_states)
    # The operator's dispatch unwraps what `torch.func` has left behind, and gives memory to zeros that have none.
    is_direct = not is_intercepted(*tensors) and all(map(has_memory, tensors))
    if not is_direct:
        arguments.check_storage(*tensors)
    needs_gradients = _needs_gradients(x, weight, bias, initial_states)
    if needs_gradients and out is not None and initial_states is not None:
        initial_states = initial_states.clone()  # the backward pass reads them, and `out` may be the same memory
    inputs = (x, weight, bias, seq_idx, initial_states, silu)

    final: Tensor | None
    if is_transformed():
        y = composite.convolution(*inputs, dilation)
        history = arguments.history_of(weight, dilation)
        final = composite.final_states(x, seq_idx, initial_states, history).clone() if wants_final else None
    elif not is_direct:
        y, final = operators.convolution(*inputs, wants_final, dilation)
    elif needs_gradients:
        y, final = operators.record(*inputs, wants_final, dilation)
    else:
        y, final = calls.forward(*inputs, wants_final, dilation)
    if final is None or not wants_final:
        return y
    if out is None:
        return y, final
    # As in the package, a buffer does not join the graph. One that is already in it must have its history replaced.
    if out.is_leaf and (final.requires_grad or out.requires_grad):
        out = out.detach()
        if torch.compiler.is_compiling():  # a compiled result that shares an input's memory would lose its gradient
            out.copy_(final.detach())
            return y, final.to(out.dtype)
    return y, out.copy_(final)


def _describe(x: Any, weight: Any, bias: Any, ids: Any, initial: Any, silu: bool, _: bool, dilation: Any) -> Prepared:
    arguments.check_convolution(x, weight, bias, ids, initial, dilation)
    run = operators.record if _needs_gradients(x, weight, bias, initial) else calls.forward
    return lambda *inputs: run(*inputs)[0]


# The fast path of a call with no final states. It gives None where that does not serve.
_repeat = Calls(_describe).function(otherwise=lambda *_: None)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    dilation: int = 1,
) -> Tensor:
    """Filter new steps after those in `conv_state`, and move them into it. The result has x's shape.

    x: (batch, dim) or (batch, dim, seqlen). dilation: the distance between the steps that the filter reads.
    conv_state: (batch, dim, state_len >= (width - 1) * dilation), newest last.
    weight: (dim, width). bias: (dim,). activation: None, "silu" or "swish".
    cache_seqlens: (batch,); makes the state a ring, which x enters at `cache_seqlens % state_len`.
    conv_state_indices: (batch,), each row's own entry of a larger `conv_state`. A row whose index is out of
        range, such as -1, gives zeros and changes no state. No entry may be named twice.
    """
    silu = arguments.has_silu(activation)
    arguments.check_dilation(dilation)
    if isinstance(conv_state, Tensor) and conv_state.requires_grad:
        conv_state = conv_state.detach()
    inputs = (x, conv_state, weight, bias, cache_seqlens, conv_state_indices)
    is_plain = not is_intercepted(*inputs) and conv_state is not None and weight is not None
    if is_plain and not _needs_gradients(x, weight, bias, None) and not is_transformed():
        y: Tensor = calls.update(*inputs, silu, dilation)
        if not conv_state.is_inference():
            torch.autograd.graph.increment_version(conv_state)
        return y
    arguments.check_update(*inputs, dilation)
    if not torch.compiler.is_compiling() and conv_state.is_neg():  # PyTorch resolves only what an operator reads
        state = conv_state.resolve_neg()
        y = causal_conv1d_update(x, state, weight, bias, activation, cache_seqlens, conv_state_indices, dilation)
        conv_state.copy_(state)
        return y
    if _needs_gradients(x, weight, bias, None) or is_transformed():
        return _differentiable_update(*inputs, activation, dilation)
    result: Tensor = operators.update(*inputs, silu, dilation)
    return result


def _differentiable_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    activation: str | None,
    dilation: int,
) -> Tensor:
    """The state is a constant to autograd, so the result is that of a chunk with initial states."""
    chunk, ids = x if x.ndim == 3 else x[..., None], None
    if indices is not None:
        is_real = (indices >= 0) & (indices < state.shape[0])
        ids = (is_real.to(torch.int32) - 1)[:, None].expand(-1, chunk.shape[2])
    history = composite.state_history(state, positions, indices, arguments.history_of(weight, dilation))
    y = causal_conv1d_fn(chunk, weight, bias, ids, history, activation=activation, dilation=dilation)
    assert isinstance(y, Tensor)
    operators.update(x.detach(), state, weight.detach(), None, positions, indices, False, dilation)
    return y if x.ndim == 3 else y[..., 0]


def _needs_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or (states is not None and states.requires_grad)
    )
