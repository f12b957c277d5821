"""The rest of what `mamba_ssm` imports from the `causal_conv1d` package, and a way to let it import ours."""

import importlib.machinery
import importlib.util
import sys

import torch
from torch import Tensor

from depthwise.errors import Error
from depthwise.torch.causal import arguments, operators
from depthwise.torch.causal.functions import causal_conv1d_fn, causal_conv1d_update


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Return the result of `causal_conv1d_fn`, unseen by autograd, and fill `final_states_out` if it is given."""
    wants_final, activation = final_states_out is not None, "silu" if silu_activation else None
    result = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, wants_final, final_states_out, activation)
    return result if isinstance(result, Tensor) else result[0]


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of x, the weight, the bias and the initial states. That of x goes to `dx` if it is given."""
    arguments.check_convolution(x, weight, bias, seq_idx, initial_states, 1)
    arguments.check_backward_buffers(x, weight, dout, dfinal_states, dx)
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    inputs = (x, weight, bias, seq_idx, initial_states, bool(silu_activation))
    found, dweight, dbias, dinitial = operators.convolution_backward(dout, dfinal_states, *inputs)
    found = found if dx is None else dx.copy_(found)
    return found, dweight, None if bias is None else dbias, dinitial if return_dinitial_states else None


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """Return the result of `causal_conv1d_update`, unseen by autograd."""
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Return the last steps of each packed sequence as (batch, dim, state_len), after zeros if it is too short.

    x: (total_tokens, dim). cu_seqlens: (batch + 1,), where each sequence begins and the last one ends.
    """
    arguments.check_packed(x, cu_seqlens, state_len)
    rows = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if not x.shape[0]:
        return x.new_zeros(*rows.shape, x.shape[1]).mT
    return torch.where((rows >= cu_seqlens[:-1, None])[..., None], x.detach()[rows.clamp(min=0)], 0).mT


_MODULES = {
    "causal_conv1d": (causal_conv1d_fn, causal_conv1d_update),
    "causal_conv1d.causal_conv1d_interface": (causal_conv1d_fn, causal_conv1d_update),
    "causal_conv1d.causal_conv1d_varlen": (causal_conv1d_varlen_states,),
    "causal_conv1d.cpp_functions": (
        causal_conv1d_fwd_function,
        causal_conv1d_bwd_function,
        causal_conv1d_update_function,
    ),
}


def install_as_causal_conv1d() -> None:
    """Make `import causal_conv1d` give these functions, in this process. Call it before importing `mamba_ssm`."""
    if getattr(sys.modules.get("causal_conv1d"), "causal_conv1d_fn", None) is causal_conv1d_fn:
        return
    for name in ("mamba_ssm", "causal_conv1d"):
        if sys.modules.get(name):
            raise Error(f"{name} has been imported already; call install_as_causal_conv1d() before that")
    for name, functions in _MODULES.items():
        package, _, child = name.rpartition(".")
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=not package))
        vars(module).update({function.__name__: function for function in functions})
        sys.modules[name] = module
        if package:
            setattr(sys.modules[package], child, module)
