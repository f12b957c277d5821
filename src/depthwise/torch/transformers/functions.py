"""What a converted mixer calls in place of transformers' convolution functions, with the same parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from depthwise.torch import causal, modules

Function = Callable[..., Any]

_FUSED_ACTIVATIONS = (None, "silu", "swish")


def _activate(y: Tensor, activation: str) -> Tensor:
    from transformers.activations import ACT2FN

    activated: Tensor = ACT2FN[activation](y)
    return activated


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, ids: Tensor | None = None, dilation: int = 1
) -> Tensor:
    if ids is not None and (earlier := x.shape[2] - ids.shape[1]) > 0:
        # The cache has put its steps, or zeros, before the input. They belong to the first sequence.
        ids = torch.cat([ids[:, :1].expand(-1, earlier), ids], dim=1)
    is_fused = activation in _FUSED_ACTIVATIONS
    y = causal.causal_conv1d_fn(x, weight, bias, ids, activation=activation if is_fused else None, dilation=dilation)
    assert isinstance(y, Tensor)
    return y if is_fused or activation is None else _activate(y, activation)


def _replace_convolution(stock: Function) -> Function:
    def convolution(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Any:
        ids = kwargs.get("seq_idx")
        is_packed_without_ids = ids is None and kwargs.get("cu_seqlens") is not None
        if is_packed_without_ids or not modules.can_take(hidden_states, weight, bias):
            if dilation != 1:  # older versions have no such parameter
                kwargs["dilation"] = dilation
            return stock(hidden_states, weight, bias, activation=activation, **kwargs)
        return _convolve(hidden_states, weight, bias, activation, ids, dilation)

    return convolution


def _replace_update(stock: Function) -> Function:
    def update(
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Any:
        if not modules.can_take(hidden_states, weight, bias):
            return stock(hidden_states, conv_state, weight, bias, activation=activation)
        if torch.is_grad_enabled() and (hidden_states.requires_grad or conv_state.requires_grad):
            # In transformers, gradients flow through the cache. The update kernel takes the state for a constant.
            steps = torch.cat([conv_state.to(hidden_states.dtype), hidden_states], dim=2)
            conv_state.copy_(steps[..., hidden_states.shape[2] :])
            return _convolve(steps, weight, bias, activation)[..., conv_state.shape[2] :]
        if activation is None or activation in _FUSED_ACTIVATIONS:
            return causal.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
        return _activate(causal.causal_conv1d_update(hidden_states, conv_state, weight, bias), activation)

    return update


def _decline(*args: Any, **kwargs: Any) -> None:
    """Stands for a function of `mamba_ssm` that runs a whole mixer, its convolution included.

    Given None, the mixer takes its steps one by one, as it does without that package.
    """


# Each makes a function's replacement, which leaves to that function the tensors that the kernels cannot take.
REPLACERS: dict[str, Callable[[Function], Function]] = {
    "causal_conv1d_fn": _replace_convolution,
    "causal_conv1d_update": _replace_update,
    "mamba_inner_fn": lambda stock: _decline,
    "mamba2_split_conv1d_scan_combined": lambda stock: _decline,
}

# The parameters that the replacements were written for. Any other may change what a function computes.
KNOWN_PARAMETERS = {
    "causal_conv1d_fn": (
        ("hidden_states", "weight", "bias", "activation", "kwargs"),
        ("hidden_states", "weight", "bias", "activation", "dilation", "kwargs"),
    ),
    "causal_conv1d_update": (("hidden_states", "conv_state", "weight", "bias", "activation"),),
}
