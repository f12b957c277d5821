"""Causal depthwise 1-D convolution, with the arguments of the `causal_conv1d` package."""

from depthwise.torch.causal.functions import causal_conv1d_fn, causal_conv1d_update
from depthwise.torch.causal.package import (
    causal_conv1d_bwd_function,
    causal_conv1d_fwd_function,
    causal_conv1d_update_function,
    causal_conv1d_varlen_states,
    install_as_causal_conv1d,
)

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fn",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update",
    "causal_conv1d_update_function",
    "causal_conv1d_varlen_states",
    "install_as_causal_conv1d",
]
